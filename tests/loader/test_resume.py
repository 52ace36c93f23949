"""Saved states: guarantee 6 of docs/api.md."""

import itertools
import json
import shutil

import pytest
from support import ALL_48, as_numpy, loader_class, numbered_shards

from dali_cosmo import SpecError
from dali_cosmo.torch import Loader

OUTPUTS = ["index", "origin", "symmetry", "valid"]


@pytest.fixture
def spec(shards):
    return {**shards, "crop": 3, "symmetry": ALL_48}


def rows(batches):
    columns = ([as_numpy(tensor).tolist() for tensor in batch] for batch in batches)
    return [row for batch in columns for row in zip(*batch, strict=True)]


def state_after(loader, steps):
    if hasattr(loader, "dataset"):
        assert len(list(loader.dataset(3).take(steps))) == steps
        return loader.state_dict(steps=steps)
    list(itertools.islice(itertools.chain(loader, loader, loader), steps))
    return loader.state_dict()


@pytest.mark.parametrize("train", [True, False])
def test_resume_from_every_step(spec, framework, train):
    def new(kind=framework):
        return loader_class(kind)(spec, 4, outputs=OUTPUTS, train=train)

    with new("torch") as unbroken:
        batches = [*unbroken, *unbroken, *unbroken]
    for steps in range(2 * len(unbroken)):
        with new() as first, new() as second:
            state = json.loads(json.dumps(state_after(first, steps)))
            assert state["epoch"] == steps // len(first)
            second.load_state_dict(state)
            end = (state["epoch"] + 2) * len(first)
            assert rows(second) + rows(second) == rows(batches[steps:end])


def test_resume_under_other_shards_after_the_files_have_moved(spec, framework, tmp_path):
    expected = rows(Loader(spec, 1, outputs=OUTPUTS))
    states = [Loader(spec, 2, shard_id=rank, num_shards=2) for rank in range(2)]
    states = [state_after(loader, 1) for loader in states]
    assert states[0] == states[1] and len(json.dumps(states[0])) < 1000
    moved = shutil.copytree(tmp_path, tmp_path.with_name(tmp_path.name + "-moved"))
    for rank in range(3):
        options = {"outputs": OUTPUTS, "shard_id": rank, "num_shards": 3}
        with loader_class(framework)({**spec, "files": moved / "*.h5"}, 1, **options) as loader:
            loader.load_state_dict(states[0])
            assert rows(loader) == expected[4 + rank :: 3]


def test_set_epoch_keeps_a_loaded_position_only_inside_that_epoch(spec, framework):
    with loader_class(framework)(spec, 4, outputs=OUTPUTS) as loader:
        epochs = [rows(loader) for _ in range(3)]
        state = state_after(Loader(spec, 4), 4)
        for epoch, expected in ((1, epochs[1][4:]), (2, epochs[2]), (0, epochs[0])):
            loader.load_state_dict(state)
            loader.set_epoch(epoch)
            assert rows(loader) == expected


def test_a_state_with_less_than_one_new_batch_left_goes_on_to_the_next_epoch(spec, framework):
    with Loader(spec, 6, outputs=OUTPUTS) as unbroken:
        unbroken.set_epoch(1)
        expected = rows(unbroken)
    with loader_class(framework)(spec, 6, outputs=OUTPUTS) as loader:
        loader.load_state_dict(state_after(Loader(spec, 1), 11))
        assert rows(loader) == [] and rows(loader) == expected


@pytest.mark.parametrize(
    "keys, options, message",
    [
        ({}, {"seed": 1}, "seed was 0 and is now 1"),
        ({"crop": 2}, {}, "crop was 3 and is now 2"),
        ({"symmetry": None}, {}, "symmetry was .* and is now not set"),
        ({"select": {"first": 12}}, {}, "samples was 13 and is now 12"),
        ({}, {"shuffle": False}, 'shuffle was "global" and is now false'),
    ],
)
def test_a_state_for_another_stream_is_refused(spec, keys, options, message):
    with pytest.raises(SpecError, match=message):
        Loader({**spec, **keys}, 2, **options).load_state_dict(Loader(spec, 2).state_dict())


@pytest.mark.parametrize(
    "lengths, side, message",
    [([5, 3, 5], 4, r"was \[5, 2, 6\] and is now \[5, 3, 5\]"), ([5, 2, 6], 5, "stored shape")],
)
def test_a_state_for_other_files_is_refused(spec, tmp_path, lengths, side, message):
    with Loader(spec, 2) as loader:
        state = loader.state_dict()
    numbered_shards(tmp_path, lengths, side)
    with pytest.raises(SpecError, match=message):
        Loader(spec, 2).load_state_dict(state)


def test_the_shard_shuffle_resumes_only_under_the_same_shards(spec):
    options = {"shuffle": "shard", "shard_id": 1, "outputs": OUTPUTS}
    expected = rows(Loader(spec, 2, num_shards=2, **options))
    state = state_after(Loader(spec, 2, num_shards=2, **options), 1)
    resumed = Loader(spec, 1, num_shards=2, **options)
    resumed.load_state_dict(state)
    assert rows(resumed) == expected[2:]
    with pytest.raises(SpecError, match="num_shards.* was 2 and is now 3"):
        Loader(spec, 2, num_shards=3, **options).load_state_dict(state)


@pytest.mark.parametrize(
    "change, message",
    [({"version": 2}, "Upgrade"), ({"epoch": -1}, "damaged"), ({"position": 13}, "damaged")],
)
def test_a_damaged_or_newer_state_is_refused(spec, change, message):
    with Loader(spec, 2) as loader, pytest.raises(SpecError, match=message):
        loader.load_state_dict({**loader.state_dict(), **change})


def test_a_pass_that_goes_on_does_not_undo_set_epoch_or_a_load(spec, framework):
    with loader_class(framework)(spec, 2, outputs=OUTPUTS) as loader:
        epochs = [rows(loader) for _ in range(4)]
        state = state_after(Loader(spec, 2), 7)
        for move, expected in (
            (lambda: loader.set_epoch(3), epochs[3]),
            (lambda: loader.load_state_dict(state), epochs[1][2:]),
        ):
            for step, _ in enumerate(loader):
                if step == 1:
                    move()
            assert rows(loader) == expected


def test_an_older_iterator_does_not_rewind_the_loader(spec):
    with Loader(spec, 2) as loader:
        older = iter(loader)
        next(older), next(older), list(loader), list(older), next(iter(loader))
        assert loader.state_dict()["epoch"] == 2


def test_a_resumed_evaluation_that_needs_padding_asks_for_valid(spec):
    options = {"train": False, "outputs": ["x"]}
    spec = {**spec, "select": {"first": 10}}
    state = state_after(Loader(spec, 3, **options), 1)
    with pytest.raises(SpecError, match="need padding. Add 'valid'"):
        Loader(spec, 1, shard_id=0, num_shards=2, **options).load_state_dict(state)
