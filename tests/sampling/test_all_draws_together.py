"""Unequal grids, frame steps, weights and `focus` at once: on any ranks, and in saved states."""

import itertools

import numpy as np
import pytest
import torch
from support import numbered_shards, write

from dali_cosmo import Samples, SpecError
from dali_cosmo.torch import Loader

GLOBAL_BATCH = 6


@pytest.fixture
def spec(tmp_path):
    """Two runs of unequal size, each with a file for each of its four frames."""
    random = np.random.default_rng(0)
    for run, step in itertools.product(range(2), range(4)):
        write(tmp_path / f"{run}_{step}.h5", {"v": random.random((6 + 3 * run, 7))})
    return {
        "files": f"{tmp_path}/{{run}}_{{step}}.h5",
        "join": {"t": "step"},
        "fields": {"x": {"dataset": "v", "axes": "xy", "frames": [0, 2]}},
        "crop": 3,
        "frame_steps": [1, 2],
        "weights": {"balance": "frame_step"},
        "focus": {"field": "x", "above": 0.97, "chance": 0.5},
    }


def make_loaders(spec, num_shards, train):
    """Make the loader of each shard. `valid` is the first of their outputs."""
    options = {
        "outputs": ["valid", "index", "origin", "frame_step"],
        "num_shards": num_shards,
        "train": train,
    }
    batch_size = GLOBAL_BATCH // num_shards
    return [Loader(spec, batch_size, shard_id=shard, **options) for shard in range(num_shards)]


def list_rows(batch):
    return [tuple(row) for row in torch.column_stack(batch).tolist()]


def join_valid_rows(loaders):
    """Run all shards through an epoch, and join their rows step by step."""
    rows = []
    for step in zip(*loaders, strict=True):
        for batch in step:
            rows += list_rows(batch)
    return [row for row in rows if row[0]]


@pytest.mark.parametrize(("train", "num_rows"), [(True, 48), (False, 50)])
def test_the_same_batches_on_any_number_of_ranks_and_after_any_resume(spec, train, num_rows):
    [alone] = make_loaders(spec, 1, train)
    rows = []
    state_by_rows_done = {}
    for batch in alone:
        rows += list_rows(batch)
        state_by_rows_done[len(rows)] = alone.state_dict()
    assert len(rows) == num_rows
    if not train:
        assert len(set(rows)) == num_rows

    three_loaders = make_loaders(spec, 3, train)
    assert join_valid_rows(make_loaders(spec, 2, train)) == rows
    assert join_valid_rows(three_loaders) == rows
    del state_by_rows_done[num_rows]  # which begins the next epoch
    for rows_done, state in state_by_rows_done.items():
        for loader in three_loaders:
            loader.load_state_dict(state)
        assert join_valid_rows(three_loaders) == rows[rows_done:]


@pytest.mark.parametrize(
    ("key", "value"),
    [("frame_steps", [2, 1]), ("weights", None), ("focus", {"field": "x", "above": 0.5})],
)
def test_a_state_is_refused_after_a_change(spec, key, value):
    state = Loader(spec, 1).state_dict()
    with pytest.raises(SpecError, match=f"{key} was"):
        Loader(spec | {key: value}, 1).load_state_dict(state)


def test_a_label_may_be_called_frame_step_where_there_are_none(tmp_path):
    spec = numbered_shards(tmp_path, [2]) | {"labels": {"frame_step": {"dataset": "number"}}}
    assert Samples(spec)[1]["frame_step"] == 1
