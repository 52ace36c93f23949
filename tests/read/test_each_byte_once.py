"""How much is read and decoded, with the automatic cache and with a `shuffle_buffer`."""

import functools
import os
import warnings
from pathlib import Path

import h5py
import numpy as np
import pytest
from support import damage_chunk, indices, noise, save_spec, write

from dali_cosmo import DataError
from dali_cosmo._os import machine
from dali_cosmo._read.reader import Reader
from dali_cosmo.torch import Loader as AnyLoader

Loader = functools.partial(AnyLoader, device="cpu")
MAPS = noise((1024, 32, 32), "f4").round()
CHUNKS = {"chunks": (16, 8, 16), "compression": "gzip"}


@pytest.fixture
def maps(tmp_path):
    path = write(tmp_path / "a.h5", {"v": MAPS}, **CHUNKS)
    return {"files": path, "fields": {"x": {"dataset": "v", "axes": "nxy"}}}


def bytes_read_by_process():
    """As the system counts them."""
    return int(Path("/proc/self/io").read_text().split()[1])


def read_epochs(loader, epochs=1):
    for _ in range(epochs):
        for batch in loader:
            assert np.array_equal(batch["x"], MAPS[batch["index"]])
    return loader.stats()


@pytest.mark.parametrize("train", [True, False])
@pytest.mark.parametrize("mmap", [True, False])
def test_by_default_each_chunk_is_decoded_once_in_all_epochs(maps, train, mmap):
    with Loader(maps, 8, train=train, mmap=mmap) as loader:
        stats = read_epochs(loader, epochs=3)
    assert stats["bytes_decoded"] == MAPS.nbytes
    assert 0.9 < stats["bytes_fetched"] / os.path.getsize(maps["files"]) < 1.05
    assert stats["cache_hit_share"] > 0.9


def test_ranks_and_splits_share_the_work(maps):
    spec = maps | {"splits": {"train": {}, "val": {"fraction": 0.2}}}
    loaders = [Loader(spec, 8, shard_id=shard, num_shards=2) for shard in range(2)]
    loaders.append(Loader(spec, 8, split="val"))
    for _ in zip(*loaders, strict=False):
        pass
    for loader in loaders:
        list(loader)
    assert sum(loader.stats()["bytes_decoded"] for loader in loaders) == MAPS.nbytes


@pytest.mark.parametrize("storage", [{}, {"chunks": (1, 32, 32), "compression": "gzip"}], ids=str)
@pytest.mark.parametrize("mmap", [True, False])
def test_nothing_is_kept_where_samples_read_only_what_they_need(tmp_path, maps, storage, mmap):
    write(tmp_path / "a.h5", {"v": MAPS}, **storage)
    with Loader(maps, 8, mmap=mmap, prefetch=0) as loader:
        stats = read_epochs(loader, epochs=2)
    assert stats["cache_hit_share"] == 0
    assert stats["bytes_decoded"] == (2 * MAPS.nbytes if storage else 0)
    if mmap and not storage:
        assert stats["bytes_fetched"] == 2 * MAPS.nbytes


def test_none_keeps_nothing_and_does_not_warn(maps):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with Loader(maps, 8, cache=None) as loader:
            stats = read_epochs(loader)
    assert stats["cache_hit_share"] == 0
    assert stats["bytes_decoded"] > 2 * MAPS.nbytes


@pytest.mark.parametrize("limit", ["cache_size", "free memory"])
def test_a_cache_that_holds_a_part_keeps_it_and_warns_once(maps, monkeypatch, limit):
    options = {"cache_size": MAPS.nbytes // 2}
    if limit == "free memory":
        options = {}
        monkeypatch.setattr(machine, "memory_domain", lambda: maps["files"])
        monkeypatch.setattr(machine, "available_memory", lambda: 1.5 * MAPS.nbytes)
    with pytest.warns(UserWarning, match=r"About (8|10) times .* shuffle_buffer=") as caught:
        loader = Loader(maps, 8, **options)
    assert len(caught) == 1
    with loader:
        assert 0.3 < read_epochs(loader, epochs=4)["cache_hit_share"] <= 0.5


@pytest.mark.parametrize("shuffle", ["global", "shard"])
@pytest.mark.parametrize("num_shards", [1, 4])
@pytest.mark.parametrize("options", [{}, {"threads": 5}, {"prefetch": 0}, {"mmap": False}], ids=str)
def test_with_a_buffer_each_chunk_is_read_about_once_an_epoch(maps, shuffle, num_shards, options):
    options = options | {"shuffle": shuffle, "shuffle_buffer": MAPS.nbytes // 8, "cache": None}
    totals = {"bytes_decoded": 0, "bytes_fetched": 0}
    for shard in range(num_shards):
        with Loader(maps, 8, shard_id=shard, num_shards=num_shards, **options) as loader:
            stats = read_epochs(loader, epochs=2)
        for name in totals:
            totals[name] += stats[name]
    assert totals["bytes_decoded"] <= 2 * 1.05 * MAPS.nbytes
    assert totals["bytes_fetched"] <= 2 * 1.25 * os.path.getsize(maps["files"])


def test_a_batch_larger_than_the_buffer_is_still_right(maps):
    with Loader(maps, 128, shuffle_buffer=MAPS.nbytes // 32) as loader:
        assert read_epochs(loader)["bytes_decoded"] <= 2 * MAPS.nbytes


@pytest.mark.parametrize("periodic", ["", "xyz"])
def test_crops_of_an_unmapped_box_read_at_most_twice_their_bytes(tmp_path, periodic):
    box = noise((256, 256, 256), "u2")
    np.save(tmp_path / "box.npy", box)
    spec = {"files": str(tmp_path / "box.npy"), "fields": {"x": {"axes": "xyz"}}, "crop": 16}
    if periodic:
        spec["periodic"] = periodic
    wrapped = np.pad(box, (0, 16), "wrap")
    options = {"mmap": False, "cache": None, "outputs": ["x", "origin"]}
    with Loader(spec, 64, shuffle_buffer=box.nbytes // 4, **options) as loader:
        bytes_before = bytes_read_by_process()
        for crops, origins in loader:
            x, y, z = origins[0].tolist()
            assert np.array_equal(crops[0], wrapped[x : x + 16, y : y + 16, z : z + 16])
        bytes_read = bytes_read_by_process() - bytes_before
        assert bytes_read <= 2 * box.nbytes
        assert loader.stats()["bytes_fetched"] == pytest.approx(bytes_read, rel=0.05)


@pytest.mark.parametrize("options", [{"shuffle_buffer": 400_000}, {"train": False}], ids=str)
def test_windows_over_snapshots_decode_each_about_once(tmp_path, options):
    for step in range(64):
        write(tmp_path / f"{step}.h5", {"v": MAPS[step]}, chunks=(32, 32), compression=1)
    field = {"dataset": "v", "axes": "xy", "frames": [0, 8]}
    spec = {"files": str(tmp_path / "{step}.h5"), "join": {"t": "step"}, "fields": {"x": field}}
    with Loader(spec, 1, **options) as loader:
        for batch in loader:
            assert np.array_equal(batch["x"][0], MAPS[int(batch["index"][0]) :][:8])
        assert loader.stats()["bytes_decoded"] == MAPS[:64].nbytes


@pytest.mark.parametrize("options", [{"shuffle_buffer": 2_000_000}, {"train": False}], ids=str)
def test_a_field_that_all_samples_share_is_decoded_once(tmp_path, maps, options):
    storage = {"chunks": (1, 32, 32), "compression": 1}
    write(tmp_path / "a.h5", {"v": MAPS[:64], "mask": MAPS[:256]}, **storage)
    maps["fields"]["mask"] = {"dataset": "mask", "axes": "cxy"}
    with Loader(maps, 2, **options) as loader:
        assert read_epochs(loader)["bytes_decoded"] <= MAPS[: 64 + 256].nbytes


def test_a_virtual_dataset_is_judged_by_all_its_sources(tmp_path, maps):
    layout = h5py.VirtualLayout(MAPS.shape, MAPS.dtype)
    layout[:16] = h5py.VirtualSource(write(tmp_path / "b.h5", {"v": MAPS[:16]}), "v", (16, 32, 32))
    layout[16:] = h5py.VirtualSource(maps["files"], "v", MAPS.shape)[16:]
    with h5py.File(tmp_path / "all.h5", "w") as file:
        file.create_virtual_dataset("v", layout)
    with Loader(maps | {"files": str(tmp_path / "all.h5")}, 8) as loader:
        assert read_epochs(loader, 2)["bytes_decoded"] <= MAPS.nbytes


@pytest.mark.parametrize(
    ("keys", "options", "cure"),
    [
        ({"select": {"rows": [*range(0, 1024, 16), *range(1, 1024, 16)]}}, {}, "Sort the `rows`"),
        ({}, {"cache_size": 1000}, "shuffle_buffer='1 GB'"),
    ],
)
def test_an_evaluation_that_no_buffer_helps_is_told_why(maps, keys, options, cure):
    with pytest.warns(UserWarning, match=cure):
        Loader(maps | keys, 1, train=False, **{"cache_size": 100_000} | options).close()


@pytest.mark.parametrize("options", [{"shuffle_buffer": 400_000}, {"train": False}], ids=str)
def test_windows_over_joined_files_decode_each_frame_about_once(tmp_path, options):
    for part in range(8):  # their chunks do not line up with the joined axis
        write(
            tmp_path / f"{part}.h5",
            {"v": MAPS[part * 100 :][:100]},
            chunks=(7, 32, 32),
            compression=1,
        )
    spec = {
        "files": str(tmp_path / "{part}.h5"),
        "join": {"t": "part"},
        "fields": {"x": {"dataset": "v", "axes": "txy", "frames": [0, 4]}},
    }
    with Loader(spec, 4, **options) as loader:
        for batch in loader:
            assert np.array_equal(batch["x"][0], MAPS[int(batch["index"][0]) :][:4])
        assert loader.stats()["bytes_decoded"] <= 1.6 * MAPS[:840].nbytes


@pytest.mark.parametrize(("shuffle", "num_shards"), [("global", 1), ("shard", 4)])
def test_evaluation_decodes_each_chunk_once_where_only_some_rows_fit(maps, shuffle, num_shards):
    bytes_decoded = 0
    for shard in range(num_shards):
        rank = {"shuffle": shuffle, "shard_id": shard, "num_shards": num_shards}
        with Loader(maps, 4, train=False, cache_size=MAPS.nbytes // 5, **rank) as loader:
            bytes_decoded += read_epochs(loader)["bytes_decoded"]
    assert bytes_decoded == MAPS.nbytes


def test_a_scattered_split_that_does_not_fit_is_told_what_it_costs(maps):
    spec = maps | {"select": {"rows": list(range(0, 1024, 8))}}
    with pytest.warns(UserWarning, match="About 8 times"):
        loader = Loader(spec, 16, train=False, cache_size=MAPS.nbytes // 2)
    with loader:
        list(loader)
        assert loader.stats()["bytes_decoded"] == 8 * loader.stats()["bytes_read"]


def test_ranks_that_evaluate_in_turn_are_told_of_the_cure(maps):
    rank = {"shard_id": 0, "num_shards": 8}
    with pytest.warns(UserWarning, match="About 8 times .* shuffle='shard'"):
        Loader(maps, 2, train=False, cache_size=MAPS.nbytes // 5, **rank).close()


@pytest.mark.parametrize("work", ["stats", "check --deep", "focus"])
def test_work_on_every_cell_decodes_each_chunk_about_once(tmp_path, cli, monkeypatch, work):
    values = (
        noise((48, 64, 64, 64), "u2") % 100
    )  # a row of chunks is larger than a thread's buffers
    path = write(tmp_path / "a.h5", {"v": values}, chunks=(24, 16, 16, 16), compression=1)
    spec = {"files": path, "fields": {"x": {"dataset": "v", "axes": "nxyz"}}}
    readers = []
    init = Reader.__init__
    monkeypatch.setattr(Reader, "__init__", lambda *a, **k: readers.append(a[0]) or init(*a, **k))
    if work == "focus":
        monkeypatch.setattr("dali_cosmo._read.focus.search._VALUES_PER_STEP", 2**18)
        Loader(spec | {"crop": 8, "focus": {"field": "x", "above": 98, "chance": 1}}, 1).close()
    else:
        command, *flags = work.split()
        cli(command, save_spec(tmp_path, **spec), *flags)
    assert max(reader.stats()["bytes_decoded"] for reader in readers) == values.nbytes


@pytest.mark.parametrize("options", [{}, {"shuffle_buffer": 500_000}, {"train": False}], ids=str)
def test_a_damaged_chunk_fails_only_its_own_samples(maps, options):
    damage_chunk(maps["files"], "v", 9)  # of the second row of chunks
    with Loader(maps, 8, **options) as loader, pytest.raises(DataError, match="damaged"):
        list(loader)
    with Loader(maps, 8, skip_errors=16, **options) as loader:
        batches = list(loader)
    for batch in batches:
        assert np.array_equal(batch["x"], MAPS[batch["index"]])
    assert set(indices(batches)) == set(range(1024)) - set(range(16, 32))


def test_jumps_and_peeks_leave_a_buffer_right(maps):
    with Loader(maps, 8, shuffle_buffer=300_000) as loader:
        for epoch in (3, 0, 3):
            next(iter(loader))
            loader.load_state_dict(loader.state_dict() | {"epoch": epoch, "position": 520})
            before = loader.stats()["bytes_decoded"]
            assert read_epochs(loader)["bytes_decoded"] - before < 0.7 * MAPS.nbytes
