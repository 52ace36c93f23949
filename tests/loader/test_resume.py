"""Saved states: a loader that is given one goes on with the same batches.

This is guarantee 6 of docs/api.md. `shards` has 13 samples.
"""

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


def list_samples(batches):
    """List each sample of the batches as a tuple of its `OUTPUTS`."""
    samples = []
    for batch in batches:
        columns = [as_numpy(tensor).tolist() for tensor in batch]
        samples += zip(*columns, strict=True)
    return samples


def state_after(loader, steps):
    """Take so many batches, from up to three epochs, and return the state."""
    if hasattr(loader, "dataset"):  # TensorFlow's must be told how many were used
        assert len(list(loader.dataset(3).take(steps))) == steps
        return loader.state_dict(steps=steps)
    three_epochs = itertools.chain(loader, loader, loader)
    list(itertools.islice(three_epochs, steps))
    return loader.state_dict()


@pytest.mark.parametrize("train", [True, False])
def test_resume_from_every_step(spec, framework, train):
    def make_loader(framework):
        return loader_class(framework)(spec, 4, outputs=OUTPUTS, train=train)

    with make_loader("torch") as unbroken:
        batches = [*unbroken, *unbroken, *unbroken]
    steps_per_epoch = len(unbroken)
    for steps in range(2 * steps_per_epoch):
        with make_loader(framework) as stopped, make_loader(framework) as resumed:
            state = json.loads(json.dumps(state_after(stopped, steps)))
            assert state["epoch"] == steps // steps_per_epoch
            resumed.load_state_dict(state)
            two_passes = list_samples(resumed) + list_samples(resumed)
            end_of_next_epoch = (state["epoch"] + 2) * steps_per_epoch
            assert two_passes == list_samples(batches[steps:end_of_next_epoch])


def test_resume_under_other_shards_after_the_files_have_moved(spec, framework, tmp_path):
    expected = list_samples(Loader(spec, 1, outputs=OUTPUTS))
    state = state_after(Loader(spec, 2, shard_id=0, num_shards=2), steps=1)
    assert state == state_after(Loader(spec, 2, shard_id=1, num_shards=2), steps=1)
    assert len(json.dumps(state)) < 1000
    samples_used = 4

    new_folder = shutil.copytree(tmp_path, tmp_path.with_name(tmp_path.name + "-moved"))
    moved_spec = {**spec, "files": new_folder / "*.h5"}
    for shard_id in range(3):
        options = {"outputs": OUTPUTS, "shard_id": shard_id, "num_shards": 3}
        with loader_class(framework)(moved_spec, 1, **options) as loader:
            loader.load_state_dict(state)
            assert list_samples(loader) == expected[samples_used + shard_id :: 3]


def test_set_epoch_keeps_a_loaded_position_only_inside_that_epoch(spec, framework):
    with loader_class(framework)(spec, 4, outputs=OUTPUTS) as loader:
        epochs = [list_samples(loader) for _ in range(3)]
        state = state_after(Loader(spec, 4), steps=4)  # one batch into epoch 1
        expected_by_epoch = {1: epochs[1][4:], 2: epochs[2], 0: epochs[0]}
        for epoch, expected in expected_by_epoch.items():
            loader.load_state_dict(state)
            loader.set_epoch(epoch)
            assert list_samples(loader) == expected


def test_a_state_with_less_than_one_new_batch_left_goes_on_to_the_next_epoch(spec, framework):
    with Loader(spec, 6, outputs=OUTPUTS) as unbroken:
        unbroken.set_epoch(1)
        next_epoch = list_samples(unbroken)
    with loader_class(framework)(spec, 6, outputs=OUTPUTS) as loader:
        loader.load_state_dict(state_after(Loader(spec, 1), steps=11))
        assert list_samples(loader) == []
        assert list_samples(loader) == next_epoch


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
    state = Loader(spec, 2).state_dict()
    changed = Loader({**spec, **keys}, 2, **options)
    with pytest.raises(SpecError, match=message):
        changed.load_state_dict(state)


@pytest.mark.parametrize(
    "lengths, side, message",
    [([5, 3, 5], 4, r"was \[5, 2, 6\] and is now \[5, 3, 5\]"), ([5, 2, 6], 5, "stored shape")],
)
def test_a_state_for_other_files_is_refused(spec, tmp_path, lengths, side, message):
    with Loader(spec, 2) as loader:
        state = loader.state_dict()
    numbered_shards(tmp_path, lengths, side)  # overwrites the files
    with pytest.raises(SpecError, match=message):
        Loader(spec, 2).load_state_dict(state)


def test_the_shard_shuffle_resumes_with_another_batch_size(spec):
    options = {"shuffle": "shard", "shard_id": 1, "outputs": OUTPUTS}
    expected = list_samples(Loader(spec, 2, num_shards=2, **options))
    state = state_after(Loader(spec, 2, num_shards=2, **options), steps=1)
    resumed = Loader(spec, 1, num_shards=2, **options)
    resumed.load_state_dict(state)
    assert list_samples(resumed) == expected[2:]


@pytest.mark.parametrize(
    "change, message",
    [({"version": 2}, "Upgrade"), ({"epoch": -1}, "damaged"), ({"position": 13}, "damaged")],
)
def test_a_damaged_or_newer_state_is_refused(spec, change, message):
    with Loader(spec, 2) as loader, pytest.raises(SpecError, match=message):
        loader.load_state_dict({**loader.state_dict(), **change})


def test_a_pass_that_goes_on_does_not_undo_set_epoch_or_a_load(spec, framework):
    with loader_class(framework)(spec, 2, outputs=OUTPUTS) as loader:
        epochs = [list_samples(loader) for _ in range(4)]
        state = state_after(Loader(spec, 2), steps=7)  # one batch into epoch 1

        for step, _ in enumerate(loader):
            if step == 1:
                loader.set_epoch(3)
        assert list_samples(loader) == epochs[3]

        for step, _ in enumerate(loader):
            if step == 1:
                loader.load_state_dict(state)
        assert list_samples(loader) == epochs[1][2:]


def test_an_older_iterator_does_not_rewind_the_loader(spec):
    with Loader(spec, 2) as loader:
        epoch_0 = iter(loader)
        next(epoch_0)
        next(epoch_0)
        list(loader)  # epoch 1
        list(epoch_0)
        next(iter(loader))
        assert loader.state_dict()["epoch"] == 2


def test_a_resumed_evaluation_that_needs_padding_asks_for_valid(spec):
    options = {"train": False, "outputs": ["x"]}
    spec = {**spec, "select": {"first": 10}}
    state = state_after(Loader(spec, 3, **options), steps=1)  # 7 are left, for 2 shards
    with pytest.raises(SpecError, match="need padding. Add 'valid'"):
        Loader(spec, 1, shard_id=0, num_shards=2, **options).load_state_dict(state)
