"""What only the TensorFlow loader has."""

import gc
import json
import sys

import numpy as np
import pytest
from support import ROOT, indices, python_command, run

from dali_cosmo import SpecError
from dali_cosmo.torch import Loader as TorchLoader

tf = pytest.importorskip("tensorflow")
keras = pytest.importorskip("keras")

from dali_cosmo.tensorflow import Loader  # noqa: E402


class Recorder(keras.Model):
    """Notes the labels that training steps get. Its loss is their mean."""

    def __init__(self):
        super().__init__()
        self.seen = []
        self.compile("sgd", "mae", run_eagerly=True)

    def call(self, x):
        return tf.zeros(tf.shape(x)[:1])

    def train_step(self, data):
        self.seen += data[1].numpy().tolist()
        return {}


def test_fit_sees_each_epoch_whole_and_evaluate_is_exact(shards):
    with TorchLoader(shards, 4) as unbroken:
        expected = indices(unbroken) + indices(unbroken) + indices(unbroken)
    model, train, val = Recorder(), Loader(shards, 4), Loader(shards, 5, train=False)
    history = model.fit(
        train.dataset(), steps_per_epoch=len(train), epochs=3, validation_data=val.dataset()
    )
    assert model.seen == expected
    assert history.history["val_loss"] == pytest.approx([np.mean(range(13))] * 3)


@pytest.mark.parametrize("engine", ["fused", "dali"])
def test_a_model_of_two_inputs(shards, engine):
    inputs = [keras.Input((4, 4, 4)), keras.Input((), dtype="int64")]
    total = keras.ops.mean(inputs[0], (1, 2, 3)) + keras.ops.cast(inputs[1], "float32")
    model = keras.Model(inputs, total)
    model.compile(loss="mae")
    options = {"outputs": [["x", "index"], "y"], "engine": engine, "device": "cpu"}
    with tf.device("/cpu:0"), Loader(shards, 5, train=False, **options) as loader:
        assert model.evaluate(loader.dataset()) == pytest.approx(np.mean(range(13)))


def test_a_dataset_keeps_its_loader_alive(shards):
    dataset = Loader(shards, 5, train=False).dataset(epochs=2)
    gc.collect()
    assert [len(y) for _, y in dataset] == [5, 5, 3] * 2


def test_tensorflow_adds_no_reading_ahead_to_the_fused_engine(shards):
    with Loader(shards, 2, device="cpu") as loader:
        for step, _ in zip(range(1, 200), loader.dataset(), strict=False):
            assert loader.stats()["batches"] == step


def test_without_outputs_there_are_at_most_two(shards):
    spec = {**shards, "labels": {name: {"dataset": "number"} for name in "yw"}}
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
    assert command in run(python_command(program), check=False).stderr.splitlines()[-1]
