"""Ranks stay in step, and evaluation counts each sample once, with no care from the user.

A *peek* is a loop over the loader that is left after one batch, as by `next(iter(loader))`.
"""

import itertools

import numpy as np
import pytest
from support import as_numpy, loader_class, numbered_shards

from dali_cosmo import SpecError
from dali_cosmo.torch import Loader


def list_batches(batches):
    """List the values of batches that have a single output."""
    return [as_numpy(values).tolist() for [values] in batches]


def list_epochs(spec, batch_size, num_epochs, **options):
    """List the indices of each batch in each epoch, as plain loops get them."""
    with Loader(spec, batch_size, outputs=["index"], device="cpu", **options) as loader:
        return [list_batches(loader) for _ in range(num_epochs)]


def peek(loader, times):
    return list_batches(next(iter(loader)) for _ in range(times))


@pytest.mark.parametrize("peeks", [1, 2, 5])
def test_peeks_use_up_no_epoch(tmp_path, framework, engine, peeks):
    spec = numbered_shards(tmp_path, [64], side=1)
    shard = {"shard_id": 1, "num_shards": 2}
    first_epoch, second_epoch = list_epochs(spec, 2, num_epochs=2, **shard)
    with loader_class(framework)(spec, 2, outputs=["index"], **shard, **engine) as loader:
        peek(loader, peeks)
        batches = list_batches(loader)
        assert sorted(batches) == sorted(first_epoch)
        assert batches[peeks:] == first_epoch[peeks:]
        assert (batches == first_epoch) == (peeks == 1)
        assert loader.state_dict()["epoch"] == 1
        assert list_batches(loader) == second_epoch


@pytest.mark.parametrize(("taken", "next_epoch"), [(1, 0), (2, 1)])
def test_tensorflow_counts_a_short_loop_whatever_it_has_pulled(
    shards, engine, monkeypatch, taken, next_epoch
):
    epochs = list_epochs(shards, 1, num_epochs=2)
    with loader_class("tensorflow")(shards, 1, outputs=["index"], **engine) as loader:
        with monkeypatch.context() as patch:
            patch.setattr(
                loader._runner, "batches_in_transit", 100
            )  # as if nothing more were pulled in time
            batches = iter(loader)
            for _ in range(taken):
                next(batches)
            assert loader.stats()["batches"] == taken
        assert list_batches(loader) == epochs[next_epoch]


def test_peeking_again_and_again_gives_new_batches_in_training(shards, framework):
    expected = list(itertools.chain(*list_epochs(shards, 4, num_epochs=3)))
    with loader_class(framework)(shards, 4, outputs=["index"], device="cpu") as loader:
        assert peek(loader, times=10) == [expected[0], *expected]
    with loader_class(framework)(shards, 4, outputs=["index"], train=False, device="cpu") as loader:
        assert peek(loader, times=3) == [[0, 1, 2, 3]] * 3


def test_a_peek_keeps_a_loaded_position(shards):
    with Loader(shards, 2, outputs=["index"]) as loader:
        batches = iter(loader)
        next(batches)
        next(batches)
        state = loader.state_dict()
        rest_of_epoch = list_batches(batches)

        loader.load_state_dict(state)
        peek(loader, times=1)
        assert list_batches(loader) == rest_of_epoch


@pytest.mark.parametrize("engine", ["fused", "dali"])
@pytest.mark.parametrize("prefetch", [0, 16])
def test_keras_under_a_strategy_begins_with_the_first_epoch(shards, engine, prefetch):
    tf = pytest.importorskip("tensorflow")
    keras = pytest.importorskip("keras")
    seen = []

    class Recorder(keras.Model):
        def call(self, x):
            return tf.zeros(tf.shape(x)[:1])

        def train_step(self, data):
            tf.numpy_function(lambda y: seen.append(y.tolist()), [data[1]], [])
            return {}

    with tf.distribute.MirroredStrategy(["/cpu:0"]).scope():
        model = Recorder()
        model.compile("sgd", "mae", jit_compile=False)
    with loader_class("tensorflow")(shards, 4, engine=engine, device="cpu") as loader:
        dataset = loader.dataset()
        if prefetch:
            dataset = dataset.prefetch(prefetch)
        model.fit(dataset, steps_per_epoch=len(loader), epochs=2, shuffle=False)
    first_epoch, second_epoch = list_epochs(shards, 4, num_epochs=2)
    assert seen == first_epoch + second_epoch


def test_each_iterator_of_a_dataset_is_a_new_epoch_however_short(shards):
    with loader_class("tensorflow")(shards, 2, outputs=["index"], device="cpu") as loader:
        dataset = loader.dataset()
        for epoch in list_epochs(shards, 2, num_epochs=3):
            assert list_batches(itertools.islice(dataset, 3)) == epoch[:3]


def test_evaluation_without_valid_has_no_padding(tmp_path, framework, engine):
    spec = numbered_shards(tmp_path, [25], side=1)
    batches_by_shard = []
    for shard_id in range(3):
        options = {"train": False, "shard_id": shard_id, "num_shards": 3, **engine}
        with loader_class(framework)(spec, 4, outputs=["y"], **options) as loader:
            batches = list_batches(loader)
            assert list_batches(loader) == batches
            assert len(loader) == 3
        batches_by_shard.append(batches)

    sizes = [list(map(len, batches)) for batches in batches_by_shard]
    assert sizes == [[4, 4, 1], [4, 3, 1], [4, 3, 1]]
    delivered = []
    for step in zip(*batches_by_shard, strict=True):
        delivered += itertools.chain(*step)
    assert delivered == list(range(25))


@pytest.mark.parametrize(
    ("num_samples", "batch_size", "steps_by_shard"), [(25, 1, [9, 8, 8]), (2, 4, [1, 1, 0])]
)
def test_only_tensorflow_allows_a_shard_to_miss_the_last_step(
    tmp_path, engine, num_samples, batch_size, steps_by_shard
):
    spec = numbered_shards(tmp_path, [num_samples], side=1)
    options = {"outputs": ["y"], "train": False, "num_shards": 3, **engine}
    with pytest.raises(SpecError, match="of the 3 shards have no sample left.* Add 'valid'"):
        Loader(spec, batch_size, shard_id=0, **options)

    all_batches = []
    for shard_id, steps in enumerate(steps_by_shard):
        with loader_class("tensorflow")(spec, batch_size, shard_id=shard_id, **options) as loader:
            batches = list_batches(loader.dataset(epochs=2))
            assert len(loader) == steps
            assert len(batches) == 2 * steps
        all_batches += batches
    assert sorted(np.concatenate(all_batches)) == sorted([*range(num_samples)] * 2)
