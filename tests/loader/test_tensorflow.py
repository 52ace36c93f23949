"""What only the TensorFlow loader has."""

import gc
import json
import sys

import numpy as np
import pytest
from support import ROOT, indices, python_command, run, write

from dali_cosmo import SpecError
from dali_cosmo.torch import Loader as TorchLoader

tf = pytest.importorskip("tensorflow")
keras = pytest.importorskip("keras")

from dali_cosmo.tensorflow import Loader  # noqa: E402

MEAN_LABEL = np.mean(range(13))  # of the fixture `shards`


class Recorder(keras.Model):
    """Notes the labels that training steps get. Its loss is their mean."""

    def __init__(self):
        super().__init__()
        self.seen = []
        self.compile("sgd", "mae", run_eagerly=True)

    def call(self, x):
        return tf.zeros(tf.shape(x)[:1])

    def train_step(self, data):
        _, labels = data
        self.seen += labels.numpy().tolist()
        return {}


def test_fit_sees_each_epoch_whole_and_evaluate_is_exact(shards):
    expected = []
    with TorchLoader(shards, 4) as reference:
        for _ in range(3):
            expected += indices(reference)
    model = Recorder()
    train = Loader(shards, 4)
    validation = Loader(shards, 5, train=False)
    history = model.fit(
        train.dataset(), steps_per_epoch=len(train), epochs=3, validation_data=validation.dataset()
    )
    assert model.seen == expected
    assert history.history["val_loss"] == pytest.approx([MEAN_LABEL] * 3)


@pytest.mark.parametrize("engine_name", ["fused", "dali"])
def test_a_model_of_two_inputs(shards, engine_name):
    x = keras.Input((4, 4, 4))
    index = keras.Input((), dtype="int64")
    twice_the_label = keras.ops.mean(x, (1, 2, 3)) + keras.ops.cast(index, "float32")
    model = keras.Model([x, index], twice_the_label)
    model.compile(loss="mae")
    options = {"outputs": [["x", "index"], "y"], "engine": engine_name, "device": "cpu"}
    with tf.device("/cpu:0"), Loader(shards, 5, train=False, **options) as loader:
        assert model.evaluate(loader.dataset()) == pytest.approx(MEAN_LABEL)


def test_float64_keeps_every_bit(tmp_path, engine):
    """DALI's plugin refuses that type, so it travels as another."""
    values = np.array([0.1, -1 / 3, 1e300])
    spec = {
        "files": write(tmp_path / "a.h5", {"x": np.ones((3, 4), "f4"), "y": values}),
        "fields": {"x": {"dataset": "x", "axes": "nx"}},
        "labels": {"y": {"dataset": "y", "dtype": "float64"}},
    }
    with Loader(spec, 3, train=False, **engine) as loader:
        [(x, y)] = loader
    assert x.dtype == tf.float32
    assert y.dtype == tf.float64
    np.testing.assert_array_equal(y.numpy(), values)


def test_a_dataset_keeps_its_loader_alive(shards):
    dataset = Loader(shards, 5, train=False).dataset(epochs=2)
    gc.collect()
    assert [len(y) for _, y in dataset] == [5, 5, 3] * 2


def test_tensorflow_adds_no_reading_ahead_to_the_fused_engine(shards):
    with Loader(shards, 2, device="cpu") as loader:
        for step, _ in zip(range(1, 200), loader.dataset(), strict=False):
            assert loader.stats()["batches"] == step


def test_without_outputs_there_are_at_most_two(shards):
    spec = {**shards, "labels": {"y": {"dataset": "number"}, "w": {"dataset": "number"}}}
    with pytest.warns(UserWarning, match="not w, since Keras"):
        assert len(Loader(spec, 2).dataset().element_spec) == 2


def test_a_state_in_the_middle_of_a_dataset_needs_the_steps(shards):
    with Loader(shards, 2) as loader:
        next(iter(loader.dataset()))
        with pytest.raises(SpecError, match=r"state_dict\(steps=n\)"):
            loader.state_dict()


@pytest.mark.slow
def test_a_strategys_iterator_may_be_dropped_while_it_reads_ahead(shards):
    program = ROOT / "tests/programs/dropped_iterator.py"
    # That variable has glibc overwrite freed memory, so that a use of it crashes.
    run([sys.executable, program, json.dumps(shards)], MALLOC_PERTURB_="165")


def test_no_thread_looks_at_the_frames_of_others(shards, monkeypatch):
    """A collection inside that call, of a loader whose threads then end, hangs Python 3.11."""
    monkeypatch.delattr(sys, "_current_frames")
    with Loader(shards, 5, train=False, device="cpu") as loader:
        assert [len(y) for _, y in loader.dataset()] == [5, 5, 3]


@pytest.mark.slow
@pytest.mark.parametrize(
    "module, absent, command",
    [
        ("torch", "torch", "pip install torch"),
        ("jax", "jax", "pip install 'jax[cuda12]'"),
        ("tensorflow", "tensorflow", "pip install tensorflow && pip install setuptools wheel"),
        ("tensorflow", "nvidia.dali_tf_plugin", "nvidia-dali-tf-plugin-cuda120==2.4.0"),
    ],
)
def test_a_missing_framework_gives_the_install_command(module, absent, command):
    program = f"import sys; sys.modules[{absent!r}] = None; import dali_cosmo.{module}"
    result = run(python_command(program), check=False)
    assert command in result.stderr.splitlines()[-1]
