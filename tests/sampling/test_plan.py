"""Guarantees 1 to 4 and 6 of docs/api.md, on the plan alone."""

import collections
import itertools

import numpy as np
import pytest
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

from dali_cosmo import SpecError
from dali_cosmo._sampling import streams
from dali_cosmo._sampling.grids import Grids, Span
from dali_cosmo._sampling.plan import Cursor, EvaluationPlan, TrainingPlan

SPANS = (Span(5, 4, False), Span(3, 3, True))
samples, shards, batch_sizes = st.integers(1, 70), st.integers(1, 9), st.integers(1, 5)
epoch_sizes = st.none() | st.integers(1, 150)


def training(count, batch_size, num_shards, epoch_size=None, shuffle="global", runs=None):
    draws = 3, 48, {"y": 0.5}, shuffle, np.array(runs or [count])
    return [
        TrainingPlan(Grids.alike(count, SPANS), epoch_size, batch_size, shard, num_shards, *draws)
        for shard in range(num_shards)
    ]


def rows(plans, start=Cursor(0, 0), epochs=1):  # noqa: B008
    """The shards' rows, joined step by step."""
    assert len({tuple(plan.cursors(start, epochs)) for plan in plans}) == 1
    joined = []
    for cursor in plans[0].cursors(start, epochs):
        batches = [plan.draw(cursor) for plan in plans]
        assert len({len(batch.index) for batch in batches}) == 1
        for batch in batches:
            columns = (
                batch.index,
                batch.valid,
                batch.corner,
                batch.symmetry,
                *batch.dropped.values(),
            )
            joined += map(tuple, np.column_stack(columns).tolist())
    return joined


@settings(max_examples=150)
@given(samples, batch_sizes, shards, epoch_sizes, st.sampled_from(["global", False]))
@example(2, 1, 9, 40, "global")
def test_training_is_balanced_and_elastic(count, batch_size, num_shards, epoch_size, shuffle):
    size, global_batch = epoch_size or count, batch_size * num_shards
    assume(size >= global_batch)
    epoch = rows(training(count, batch_size, num_shards, epoch_size, shuffle))
    assert len(epoch) == size - size % global_batch
    visits = np.bincount([row[0] for row in epoch], minlength=count)
    assert len(visits) == count and np.ptp(visits) <= 1
    assert epoch == rows(training(count, global_batch, 1, epoch_size, shuffle))
    assert epoch == rows(training(count, 1, global_batch, epoch_size, shuffle))


@settings(max_examples=60)
@given(st.integers(20, 50), batch_sizes, st.integers(1, 4), batch_sizes, st.integers(1, 4))
def test_every_resume_point_under_any_new_sizes(
    count, batch_size, num_shards, new_size, new_shards
):
    whole = rows(training(count, 1, 1))
    plan, resumed = (
        training(count, batch_size, num_shards)[0],
        training(count, new_size, new_shards),
    )
    for steps in range(count // plan.global_batch):
        cursor, done = plan.after(Cursor(0, 0), steps), steps * plan.global_batch
        left = (count - done) // (new_size * new_shards) * (new_size * new_shards)
        assert rows(resumed, cursor) == whole[done : done + left]
    assert plan.after(Cursor(0, 0), 2 * (count // plan.global_batch)) == Cursor(2, 0)


@settings(max_examples=150)
@given(st.integers(1, 20), batch_sizes, shards, st.integers(1, 9), st.integers(1, 4))
@example(2, 3, 9, 4, 4)
def test_evaluation_is_every_tile_once_in_order(count, batch_size, num_shards, extent, crop):
    assume(crop <= extent)
    spans = (Span(extent, crop, False), Span(2, 1, True))
    plans = [
        EvaluationPlan(Grids.alike(count, spans), None, batch_size, s, num_shards)
        for s in range(num_shards)
    ]
    starts = range(extent % crop // 2, extent - crop + 1, crop)
    expected = [(i, 1, x, y, 0) for i, x, y in itertools.product(range(count), starts, range(2))]
    found = rows(plans)
    assert [row for row in found if row[1]] == expected
    assert len(found) - len(expected) < num_shards
    assert found == rows(plans, Cursor(5, 0))
    for steps in range(plans[0].steps_from(0)):
        cursor = plans[0].after(Cursor(0, 0), steps)
        assert rows(plans, cursor) == found[steps * batch_size * num_shards :]


def test_evaluation_with_an_epoch_size_takes_fixed_random_crops():
    one = rows([EvaluationPlan(Grids.alike(3, SPANS), 20, 4, 0, 1)])
    many = rows(
        [EvaluationPlan(Grids.alike(3, SPANS), 20, 2, shard, 3) for shard in range(3)], Cursor(7, 0)
    )
    assert one == [row for row in many if row[1]]
    assert sorted(collections.Counter(row[0] for row in one).values()) == [6, 7, 7]
    assert len({row[2:4] for row in one}) > 3


@given(st.lists(st.integers(0, 9), min_size=4, max_size=12), st.integers(1, 2), st.integers(1, 4))
def test_the_shard_shuffle_keeps_each_shard_to_its_own_run(runs, batch_size, num_shards):
    count = sum(runs)
    assume(count >= batch_size * num_shards)
    plans = training(count, batch_size, num_shards, shuffle="shard", runs=runs)
    own = [{row[0] for row in rows([plan], epochs=25)} for plan in plans]
    assert sorted(itertools.chain(*own)) == list(range(count))
    file_of = np.repeat(np.arange(len(runs)), runs)
    assert sum(len(set(file_of[list(each)])) for each in own) < len(runs) + num_shards
    epoch = [row[0] for row in rows(plans)]
    assert len(set(epoch)) == len(epoch) == count - count % (batch_size * num_shards)


@pytest.mark.parametrize("count", [5, 17, 300])
def test_each_epoch_has_a_new_and_unbiased_order(count):
    [plan] = training(count, count, 1)
    orders = np.array([plan.draw(Cursor(epoch, 0)).index for epoch in range(3000)])
    for values in (orders[:, 0], orders[:, -1], (orders[:, 1] - orders[:, 0]) % count - 1):
        counts = np.bincount(values)
        chi_squared = ((counts - counts.mean()) ** 2 / counts.mean()).sum()
        assert len(counts) >= count - 1 and chi_squared < count + 5 * (2 * count) ** 0.5


def test_the_generator_is_splitmix64():
    published = [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]  # for the seed 0
    assert streams.below(np.uint64(0), np.arange(3), 2**62).tolist() == [
        n % 2**62 for n in published
    ]


def test_fewer_samples_than_one_global_batch():
    with pytest.raises(SpecError, match="has 7 samples, fewer than one global batch of 8"):
        training(7, 2, 4)
