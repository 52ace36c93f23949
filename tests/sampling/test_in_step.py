"""Ranks stay in step, and evaluation counts each sample once, with no care from the user."""

import itertools

import numpy as np
import pytest
from support import as_numpy, loader_class, numbered_shards

from dali_cosmo import SpecError
from dali_cosmo._sampling.grids import Grids, Span
from dali_cosmo._sampling.plan import Cursor, EvaluationPlan
from dali_cosmo.torch import Loader


def batches_of(loader):
    return [as_numpy(index).tolist() for [index] in loader]


@pytest.mark.parametrize("looks", [1, 2, 5])
def test_looks_at_one_batch_use_up_no_epoch(tmp_path, framework, engine, looks):
    spec = numbered_shards(tmp_path, [64], side=1)
    options = {"outputs": ["index"], "shard_id": 1, "num_shards": 2}
    with Loader(spec, 2, device="cpu", **options) as plain:
        first, second = batches_of(plain), batches_of(plain)
    with loader_class(framework)(spec, 2, **options, **engine) as loader:
        for _ in range(looks):
            next(iter(loader))
        found = batches_of(loader)
        assert sorted(found) == sorted(first) and found[looks:] == first[looks:]
        assert (found == first) == (looks == 1)
        assert loader.state_dict()["epoch"] == 1 and batches_of(loader) == second


@pytest.mark.parametrize("taken", [1, 2])
def test_tensorflow_counts_a_short_loop_whatever_it_has_pulled(shards, engine, monkeypatch, taken):
    loader = loader_class("tensorflow")(shards, 1, outputs=["index"], **engine)
    with loader:
        monkeypatch.setattr(loader._runner, "lead", 100)  # as if nothing more were pulled in time
        batches = iter(loader)
        for _ in range(taken):
            next(batches)
        assert loader.stats()["batches"] == taken
        assert loader._progress.next_start.epoch == taken - 1


def test_looking_again_and_again_gives_new_batches(shards, framework):
    with Loader(shards, 4, outputs=["index"]) as plain:
        expected = batches_of(itertools.chain(plain, plain, plain))
    with loader_class(framework)(shards, 4, outputs=["index"], device="cpu") as loader:
        assert batches_of(next(iter(loader)) for _ in range(10)) == [expected[0], *expected]
    with loader_class(framework)(shards, 4, outputs=["index"], train=False, device="cpu") as loader:
        assert batches_of(next(iter(loader)) for _ in range(3)) == [[0, 1, 2, 3]] * 3


def test_a_look_keeps_a_loaded_position(shards):
    with Loader(shards, 2, outputs=["index"]) as loader:
        batches = iter(loader)
        next(batches), next(batches)
        state, rest = loader.state_dict(), batches_of(batches)
        loader.load_state_dict(state)
        next(iter(loader))
        assert batches_of(loader) == rest


@pytest.mark.parametrize("engine", ["fused", "dali"])
@pytest.mark.parametrize("ahead", [0, 16])
def test_keras_under_a_strategy_begins_with_the_first_epoch(shards, engine, ahead):
    tf, keras = pytest.importorskip("tensorflow"), pytest.importorskip("keras")
    seen = []

    class Recorder(keras.Model):
        def call(self, x):
            return tf.zeros(tf.shape(x)[:1])

        def train_step(self, data):
            tf.numpy_function(lambda y: seen.append(y.tolist()), [data[1]], [])
            return {}

    with tf.distribute.MirroredStrategy(["/cpu:0"]).scope():
        (model := Recorder()).compile("sgd", "mae", jit_compile=False)
    with loader_class("tensorflow")(shards, 4, engine=engine, device="cpu") as loader:
        dataset = loader.dataset().prefetch(ahead) if ahead else loader.dataset()
        model.fit(dataset, steps_per_epoch=len(loader), epochs=2, shuffle=False)
    with Loader(shards, 4, outputs=["index"]) as plain:
        assert seen == batches_of(itertools.chain(plain, plain))


def test_each_iterator_of_a_dataset_is_a_new_epoch_however_short(shards):
    with Loader(shards, 2, outputs=["index"]) as plain:
        expected = [batches_of(plain)[:3] for _ in range(3)]
    with loader_class("tensorflow")(shards, 2, outputs=["index"], device="cpu") as loader:
        dataset = loader.dataset()
        assert [batches_of(itertools.islice(dataset, 3)) for _ in range(3)] == expected


def test_evaluation_without_valid_has_no_padding(tmp_path, framework, engine):
    spec, found = numbered_shards(tmp_path, [25], side=1), []
    for shard in range(3):
        options = {"train": False, "shard_id": shard, "num_shards": 3, **engine}
        with loader_class(framework)(spec, 4, outputs=["y"], **options) as loader:
            found.append(batches_of(loader))
            assert batches_of(loader) == found[-1] and len(loader) == 3
    assert [list(map(len, each)) for each in found] == [[4, 4, 1], [4, 3, 1], [4, 3, 1]]
    assert [y for step in zip(*found, strict=True) for batch in step for y in batch] == list(
        range(25)
    )


@pytest.mark.parametrize("count, batch_size, steps", [(25, 1, [9, 8, 8]), (2, 4, [1, 1, 0])])
def test_where_a_shard_must_go_without(tmp_path, engine, count, batch_size, steps):
    spec, found = numbered_shards(tmp_path, [count], side=1), []
    options = {"outputs": ["y"], "train": False, "num_shards": 3, **engine}
    with pytest.raises(SpecError, match="of the 3 shards have no sample left.* Add 'valid'"):
        Loader(spec, batch_size, shard_id=0, **options)
    for shard in range(3):
        with loader_class("tensorflow")(spec, batch_size, shard_id=shard, **options) as loader:
            found += (own := batches_of(loader.dataset(epochs=2)))
            assert len(own) == 2 * len(loader) == 2 * steps[shard]
    assert sorted(np.concatenate(found)) == sorted([*range(count)] * 2)


def test_every_size_and_every_place_to_resume_from():
    for count, batch_size, shards in itertools.product(range(1, 20), (1, 2, 3), (1, 2, 3, 5)):
        spans = (Span(1, 1, False),)
        plans = [
            EvaluationPlan(Grids.alike(count, spans), None, batch_size, s, shards, False)
            for s in range(shards)
        ]
        for start in (Cursor(0, position) for position in range(count)):
            cursors = [list(plan.cursors(start, epochs=1)) for plan in plans]
            steps = itertools.zip_longest(*cursors)
            draws = [p.draw(c) for step in steps for p, c in zip(plans, step, strict=True) if c]
            assert all(each.valid.all() and len(each.index) <= batch_size for each in draws)
            assert [i for each in draws for i in each.index] == list(range(start.position, count))
            left = count - start.position
            can_be_equal = left >= shards and (batch_size > 1 or left % shards == 0)
            assert (len(set(map(len, cursors))) == 1) == can_be_equal
            assert can_be_equal == (plans[0].idle_shards(start.position) == 0)
            assert [plans[0].after(start, n) for n in range(len(cursors[0]))] == cursors[0]
