"""Guarantees 1 to 4 and 6 of docs/api.md, on the plan alone."""

import collections
import itertools
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

from dali_cosmo import SpecError
from dali_cosmo._sampling.grids import Grids, Span
from dali_cosmo._sampling.plan import Cursor, EvaluationPlan, TrainingPlan

SPANS = (Span(extent=5, crop=4, is_periodic=False), Span(extent=3, crop=3, is_periodic=True))
START = Cursor(epoch=0, position=0)

sample_counts = st.integers(1, 70)
shard_counts = st.integers(1, 9)
batch_sizes = st.integers(1, 5)
epoch_sizes = st.none() | st.integers(1, 150)


class Row(NamedTuple):
    """All that was drawn for one row of a batch."""

    index: int
    valid: bool
    corner: tuple[int, ...]
    symmetry: int
    dropped: tuple[bool, ...]


def make_training_plans(
    num_samples, batch_size, num_shards, epoch_size=None, shuffle="global", samples_per_file=None
):
    """Make the plan of each shard."""
    return [
        TrainingPlan(
            grids=Grids.alike(num_samples, SPANS),
            epoch_size=epoch_size,
            batch_size=batch_size,
            shard_id=shard_id,
            num_shards=num_shards,
            seed=3,
            num_symmetries=48,
            dropout={"y": 0.5},
            shuffle=shuffle,
            samples_per_file=np.array(samples_per_file or [num_samples]),
        )
        for shard_id in range(num_shards)
    ]


def make_evaluation_plans(grids, batch_size, num_shards, epoch_size=None, is_padded=True):
    """Make the plan of each shard."""
    return [
        EvaluationPlan(grids, epoch_size, batch_size, shard_id, num_shards, "global", is_padded)
        for shard_id in range(num_shards)
    ]


def list_rows(draws):
    return [
        Row(
            index=int(draws.index[row]),
            valid=bool(draws.valid[row]),
            corner=tuple(draws.corner[row].tolist()),
            symmetry=int(draws.symmetry[row]),
            dropped=tuple(bool(is_dropped[row]) for is_dropped in draws.dropped.values()),
        )
        for row in range(len(draws.index))
    ]


def draw_rows(plans, start=START, epochs=1):
    """Join the shards' rows, step by step. All must have the same steps, of equal sizes."""
    assert len({tuple(plan.cursors(start, epochs)) for plan in plans}) == 1
    rows = []
    for cursor in plans[0].cursors(start, epochs):
        batches = [plan.draw(cursor) for plan in plans]
        assert len({len(batch.index) for batch in batches}) == 1
        for batch in batches:
            rows += list_rows(batch)
    return rows


@settings(max_examples=150)
@given(sample_counts, batch_sizes, shard_counts, epoch_sizes, st.sampled_from(["global", False]))
@example(2, 1, 9, 40, "global")
def test_training_is_even_and_depends_only_on_the_global_batch(
    num_samples, batch_size, num_shards, epoch_size, shuffle
):
    size = epoch_size or num_samples
    global_batch = batch_size * num_shards
    assume(size >= global_batch)

    def draw_epoch(batch_size, num_shards):
        plans = make_training_plans(num_samples, batch_size, num_shards, epoch_size, shuffle)
        return draw_rows(plans)

    epoch = draw_epoch(batch_size, num_shards)
    assert len(epoch) == size - size % global_batch
    visits = np.bincount([row.index for row in epoch], minlength=num_samples)
    assert len(visits) == num_samples
    assert np.ptp(visits) <= 1
    assert epoch == draw_epoch(batch_size=global_batch, num_shards=1)
    assert epoch == draw_epoch(batch_size=1, num_shards=global_batch)


@settings(max_examples=60)
@given(st.integers(20, 50), batch_sizes, st.integers(1, 4), batch_sizes, st.integers(1, 4))
def test_training_resumes_from_any_step_under_any_new_sizes(
    num_samples, batch_size, num_shards, new_batch_size, new_num_shards
):
    whole_epoch = draw_rows(make_training_plans(num_samples, batch_size=1, num_shards=1))
    plan = make_training_plans(num_samples, batch_size, num_shards)[0]
    resumed_plans = make_training_plans(num_samples, new_batch_size, new_num_shards)
    new_global_batch = new_batch_size * new_num_shards
    steps_per_epoch = num_samples // plan.global_batch
    for steps in range(steps_per_epoch):
        done = steps * plan.global_batch
        remaining = (num_samples - done) // new_global_batch * new_global_batch
        resumed = draw_rows(resumed_plans, plan.advance(START, steps))
        assert resumed == whole_epoch[done : done + remaining]
    assert plan.advance(START, 2 * steps_per_epoch) == Cursor(2, 0)


@given(st.lists(st.integers(0, 9), min_size=4, max_size=12), st.integers(1, 2), st.integers(1, 4))
def test_the_shard_shuffle_keeps_each_shard_to_its_own_files(
    samples_per_file, batch_size, num_shards
):
    num_samples = sum(samples_per_file)
    global_batch = batch_size * num_shards
    assume(num_samples >= global_batch)
    plans = make_training_plans(
        num_samples, batch_size, num_shards, shuffle="shard", samples_per_file=samples_per_file
    )

    samples_by_shard = []
    for plan in plans:
        samples_by_shard.append({row.index for row in draw_rows([plan], epochs=25)})
    assert sorted(itertools.chain(*samples_by_shard)) == list(range(num_samples))

    # Only a file at the border between two shards is read by both.
    file_of_sample = np.repeat(np.arange(len(samples_per_file)), samples_per_file)
    files_by_shard = [set(file_of_sample[list(samples)]) for samples in samples_by_shard]
    assert sum(map(len, files_by_shard)) < len(samples_per_file) + num_shards

    epoch = [row.index for row in draw_rows(plans)]
    assert len(set(epoch)) == len(epoch) == num_samples - num_samples % global_batch


@pytest.mark.parametrize("num_samples", [5, 17, 300])
def test_each_epoch_has_a_new_and_unbiased_order(num_samples):
    [plan] = make_training_plans(num_samples, batch_size=num_samples, num_shards=1)
    orders = np.array([plan.draw(Cursor(epoch, 0)).index for epoch in range(3000)])
    distances_to_second = (orders[:, 1] - orders[:, 0]) % num_samples
    for values in (orders[:, 0], orders[:, -1], distances_to_second - 1):
        counts = np.bincount(values)
        chi_squared = ((counts - counts.mean()) ** 2 / counts.mean()).sum()
        assert len(counts) >= num_samples - 1
        assert chi_squared < num_samples + 5 * (2 * num_samples) ** 0.5  # 5 standard deviations


def test_training_refuses_fewer_samples_than_one_global_batch():
    with pytest.raises(SpecError, match="has 7 samples, fewer than one global batch of 8"):
        make_training_plans(7, batch_size=2, num_shards=4)


@settings(max_examples=150)
@given(st.integers(1, 20), batch_sizes, shard_counts, st.integers(1, 9), st.integers(1, 4))
@example(2, 3, 9, 4, 4)
def test_evaluation_is_every_tile_once_in_order(num_samples, batch_size, num_shards, extent, crop):
    assume(crop <= extent)
    spans = (Span(extent, crop, is_periodic=False), Span(extent=2, crop=1, is_periodic=True))
    plans = make_evaluation_plans(Grids.alike(num_samples, spans), batch_size, num_shards)
    x_corners = range(extent % crop // 2, extent - crop + 1, crop)
    expected = [
        Row(index, valid=True, corner=(x, y), symmetry=0, dropped=())
        for index, x, y in itertools.product(range(num_samples), x_corners, range(2))
    ]

    rows = draw_rows(plans)
    assert [row for row in rows if row.valid] == expected
    assert len(rows) - len(expected) < num_shards
    assert draw_rows(plans, Cursor(5, 0)) == rows
    for steps in range(plans[0].steps_from(0)):
        resumed = draw_rows(plans, plans[0].advance(START, steps))
        assert resumed == rows[steps * batch_size * num_shards :]


def test_evaluation_with_an_epoch_size_takes_fixed_random_crops():
    grids = Grids.alike(3, SPANS)
    alone = draw_rows(make_evaluation_plans(grids, batch_size=4, num_shards=1, epoch_size=20))
    plans = make_evaluation_plans(grids, batch_size=2, num_shards=3, epoch_size=20)
    sharded = draw_rows(plans, Cursor(7, 0))
    assert alone == [row for row in sharded if row.valid]
    assert sorted(collections.Counter(row.index for row in alone).values()) == [6, 7, 7]
    assert len({row.corner for row in alone}) > 3


@pytest.mark.parametrize("num_shards", [1, 2, 3, 5])
@pytest.mark.parametrize("batch_size", [1, 2, 3])
def test_evaluation_without_padding_gives_equal_steps_wherever_it_can(batch_size, num_shards):
    for num_samples in range(1, 20):
        grids = Grids.alike(num_samples, [Span(extent=1, crop=1, is_periodic=False)])
        plans = make_evaluation_plans(grids, batch_size, num_shards, is_padded=False)
        for position in range(num_samples):
            start = Cursor(0, position)
            cursors_by_shard = [list(plan.cursors(start, epochs=1)) for plan in plans]

            delivered = []
            for step in itertools.zip_longest(*cursors_by_shard):
                for plan, cursor in zip(plans, step, strict=True):
                    if cursor is not None:
                        draws = plan.draw(cursor)
                        assert draws.valid.all()
                        assert len(draws.index) <= batch_size
                        delivered += draws.index.tolist()
            assert delivered == list(range(position, num_samples))

            remaining = num_samples - position
            divides_evenly = remaining % num_shards == 0
            can_be_equal = remaining >= num_shards and (batch_size > 1 or divides_evenly)
            has_equal_steps = len(set(map(len, cursors_by_shard))) == 1
            assert has_equal_steps == can_be_equal
            assert (plans[0].count_idle_shards(position) == 0) == can_be_equal
            for steps, cursor in enumerate(cursors_by_shard[0]):
                assert plans[0].advance(start, steps) == cursor
