"""The order of a `shuffle_buffer`: the same draws as without, close together by their chunks."""

import collections
import hashlib

import numpy as np
import pytest
from support import joined, noise, one_epoch, write

from dali_cosmo import SpecError
from dali_cosmo._sampling import buffered
from dali_cosmo.torch import Loader

ROWS_PER_CHUNK = 8
BLOCK_BYTES = ROWS_PER_CHUNK * 16 * 16 * 4


@pytest.fixture
def maps(tmp_path):
    """Three files of maps, with 48 rows of chunks in all."""
    for number, rows in enumerate([128, 64, 192]):
        values = noise((rows, 16, 16), "f4", number)
        storage = {"chunks": (ROWS_PER_CHUNK, 4, 16), "compression": "gzip"}
        write(tmp_path / f"{number}.h5", {"v": values}, **storage)
    return {
        "files": str(tmp_path / "*.h5"),
        "fields": {"x": {"dataset": "v", "axes": "nxy"}},
        "symmetry": {"flip": "xy"},
    }


def draws_of_shards(spec, num_shards, batch_size=4, epoch=0, **options):
    """For each shard: its epoch's draws, as (index, origin, symmetry)."""
    all_draws = []
    for shard in range(num_shards):
        rank = {"shard_id": shard, "num_shards": num_shards}
        outputs = ["index", "origin", "symmetry"]
        with Loader(spec, batch_size, outputs=outputs, device="cpu", **rank, **options) as loader:
            loader.set_epoch(epoch)
            draws = []
            for batch in loader:
                for index, origin, symmetry in zip(*batch, strict=True):
                    draws.append((int(index), str(origin.tolist()), str(symmetry.tolist())))
        all_draws.append(draws)
    return all_draws


def count_open_blocks(blocks):
    """At each step of a sequence: how many blocks have been drawn from, and will be again."""
    changes = np.zeros(len(blocks) + 1, int)
    for block in set(blocks):
        visits = np.flatnonzero(np.equal(blocks, block))
        changes[visits[0]] += 1
        changes[visits[-1] + 1] -= 1
    return changes.cumsum()[:-1]


@pytest.mark.parametrize("shuffle", ["global", "shard"])
@pytest.mark.parametrize("num_shards", [1, 3])
@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"epoch_size": 600},
        {"crop": 8, "periodic": "xy", "epoch_size": 300},
        {"weights": np.arange(384) % 5},
        {"crop": 4, "epoch_size": 120, "focus": {"field": "x", "above": 99, "chance": 0.5}},
    ],
    ids=lambda keys: " ".join(keys),
)
def test_it_only_reorders_an_epochs_draws(maps, keys, num_shards, shuffle):
    plain = draws_of_shards(maps | keys, num_shards, shuffle=shuffle)
    reordered = draws_of_shards(maps | keys, num_shards, shuffle=shuffle, shuffle_buffer=50_000)
    assert reordered != plain
    assert sorted(joined(reordered)) == sorted(joined(plain))
    if shuffle == "shard":
        assert [sorted(draws) for draws in reordered] == [sorted(draws) for draws in plain]


@pytest.mark.parametrize("shuffle", ["global", "shard"])
@pytest.mark.parametrize(("blocks_in_buffer", "mixed"), [(2, 1), (4, 3), (12, 9)])
def test_blocks_enter_and_leave_one_at_a_time(maps, blocks_in_buffer, mixed, shuffle):
    options = {"shuffle": shuffle, "shuffle_buffer": blocks_in_buffer * BLOCK_BYTES}
    shards = draws_of_shards(maps | {"epoch_size": 384 * 8}, 2, batch_size=64, **options)
    blocks = [[index // ROWS_PER_CHUNK for index, *_ in draws] for draws in shards]
    assert len(set(blocks[0]) & set(blocks[1])) <= 1
    for sequence in blocks:
        num_open = count_open_blocks(sequence)
        assert num_open.max() == mixed
        assert num_open[30:-30].min() >= mixed - 1  # also near the epoch's ends


def test_blocks_come_in_a_new_order_and_go_to_other_shards_in_each_epoch(maps):
    first_blocks = collections.Counter()
    for epoch in range(12):
        [draws, _] = draws_of_shards(maps, 2, 48, epoch, shuffle_buffer=2 * BLOCK_BYTES)
        first_blocks.update({index // ROWS_PER_CHUNK for index, *_ in draws})
    assert len(first_blocks) == 48
    assert max(first_blocks.values()) < 12


def test_the_order_follows_from_the_seed_and_the_size_alone(maps):
    spec = maps | {"labels": {"y": {"dataset": "v"}}}
    [expected] = draws_of_shards(spec, 1, shuffle_buffer=50_000)
    for options in ({"threads": 5, "prefetch": 0}, {"mmap": False}, {"cache": "ram"}):
        epoch = one_epoch("torch", spec, 16, ["x"], shuffle_buffer="50 kB", **options)
        assert epoch["index"].tolist() == [index for index, *_ in expected]
    assert draws_of_shards(spec, 1, shuffle_buffer=50_000, seed=1) != [expected]


def test_crops_of_a_few_boxes_are_even_over_boxes_and_corners(tmp_path):
    storage = {"chunks": (1, 8, 8), "compression": 1}
    path = write(tmp_path / "a.h5", {"v": np.zeros((3, 64, 64), "f4")}, **storage)
    spec = {"files": path, "fields": {"x": {"dataset": "v", "axes": "nxy"}}, "crop": 5}
    epoch = one_epoch("torch", spec | {"epoch_size": 60_001}, 60_001, [], shuffle_buffer=10_000)
    assert sorted(np.bincount(epoch["index"])) == [20_000, 20_000, 20_001]
    for corners in epoch["origin"].T:
        counts = np.bincount(corners)
        assert len(counts) == 60
        assert ((counts - 1000) ** 2 / 1000).sum() < 100  # chi squared, of 59 degrees of freedom


def test_a_buffer_that_holds_everything_mixes_everything(maps):
    [draws] = draws_of_shards(maps, 1, shuffle_buffer=48 * BLOCK_BYTES)
    assert count_open_blocks([index // ROWS_PER_CHUNK for index, *_ in draws]).max() == 48


def test_a_long_epoch_is_ordered_in_rounds(maps, monkeypatch):
    monkeypatch.setattr(buffered, "_LEAST_VISITS_PER_ROUND", 500)
    spec = maps | {"epoch_size": 2003}
    for shuffle in ("global", "shard"):
        shards = draws_of_shards(spec, 3, 1, shuffle=shuffle, shuffle_buffer=50_000)
        visits = np.bincount([index for index, *_ in joined(shards)])
        assert visits.sum() == 2001
        assert np.count_nonzero((visits < 5) | (visits > 6)) <= 2  # of the dropped remainder


def test_an_immense_epoch_begins_at_once(maps):
    with Loader(maps | {"epoch_size": 10**12}, 4, shuffle_buffer=50_000, device="cpu") as loader:
        assert next(iter(loader))["x"].shape == (4, 16, 16)


def test_a_size_below_two_blocks_is_refused_with_the_least(maps):
    with pytest.raises(SpecError, match=f"shuffle_buffer: .* at least {2 * BLOCK_BYTES} bytes"):
        Loader(maps, 4, shuffle_buffer=2 * BLOCK_BYTES - 1)
    with pytest.raises(SpecError, match="shuffle_buffer: 'much' is not a size"):
        Loader(maps, 4, shuffle_buffer="much")


def test_a_state_is_refused_with_another_size_or_other_chunks(maps, tmp_path):
    state = Loader(maps, 4, shuffle_buffer=50_000).state_dict()
    with pytest.raises(SpecError, match="shuffle_buffer was 50000 and is now not set"):
        Loader(maps, 4).load_state_dict(state)
    write(tmp_path / "1.h5", {"v": noise((64, 16, 16), "f4")}, chunks=(4, 16, 16), compression=1)
    with pytest.raises(SpecError, match="chunks"):
        Loader(maps, 4, shuffle_buffer=50_000).load_state_dict(state)


@pytest.mark.parametrize(
    ("keys", "storage", "expected"),
    [
        ({}, {"chunks": (3, 2, 16, 16), "compression": "gzip"}, "d28ebf4798ec"),
        ({"crop": 16, "periodic": "x"}, {}, "2a979c6de865"),
        ({"crop": 16}, {"chunks": (1, 1, 8, 8), "compression": "gzip"}, "0f4dbca493ce"),
    ],
)
def test_the_order_is_that_of_the_release_that_brought_it(tmp_path, keys, storage, expected):
    """These hashes record behaviour. If they change, users' states resume wrongly or not at all."""
    path = write(tmp_path / "a.h5", {"v": np.zeros((12, 9, 96, 96), "f4")}, **storage)
    spec = {"files": path, "fields": {"x": {"dataset": "v", "axes": "ntxy", "frames": [0, 2]}}}
    draws = draws_of_shards(spec | keys, 2, 6, shuffle_buffer=2 * 10**6 if not keys else 10**6)
    assert hashlib.sha256(repr(draws).encode()).hexdigest()[:12] == expected
