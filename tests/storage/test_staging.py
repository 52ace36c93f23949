"""How a loader fills `cache=folder`: each byte once, ahead of the batches, shared among ranks."""

import collections
import contextlib
import functools
import os
import pty
import subprocess
import threading
import time

import numpy as np
import pytest
from support import environment, indices, noise, overwrite, python_command, wait_until, write

from dali_cosmo import DataError
from dali_cosmo._storage.versions import FileVersion
from dali_cosmo.torch import Loader as AnyLoader

Loader = functools.partial(AnyLoader, device="cpu", mmap=False)
VALUES = noise((128, 256, 256), "f4")  # 32 MiB, in four files


def write_files(folder, kind):
    for number, part in enumerate(np.split(VALUES, 4)):
        if kind == "zarr":
            zarr = pytest.importorskip("zarr")
            zarr.create_array(
                folder / f"{number}.zarr", data=part, chunks=(4, 256, 256), compressors=None
            )
        elif kind == "npy":
            np.save(folder / f"{number}.npy", part)
        else:
            write(folder / f"{number}.h5", {"v": part}, chunks=(4, 64, 256), fletcher32=True)
    field = {"axes": "nxy", "dataset": "v"} if kind == "h5" else {"axes": "nxy"}
    return {"files": str(folder / f"*.{kind}"), "fields": {"x": field}}


@pytest.fixture
def spec(tmp_path):
    return write_files(tmp_path, "npy")


@pytest.fixture
def fetches(monkeypatch):
    """Every range that Python fetches from an original, as (file's name, start, stop)."""
    ranges = []
    fetch = FileVersion.fetch

    def noted_fetch(version, start, stop, *file):
        ranges.append((version.path.key, start, stop))
        return fetch(version, start, stop, *file)

    monkeypatch.setattr(FileVersion, "fetch", noted_fetch)
    return ranges


def count_bytes(fetches):
    return sum(stop - start for _, start, stop in fetches)


def read_epochs(loader, epochs=1):
    for _ in range(epochs):
        for batch in loader:
            assert np.array_equal(batch["x"], VALUES[batch["index"]])
    return loader.stats()


@pytest.mark.parametrize("kind", ["npy", "h5", "zarr"])
def test_ranks_together_fetch_each_byte_once(tmp_path, kind, fetches):
    spec = write_files(tmp_path, kind)
    loaders = [Loader(spec, 4, cache=tmp_path / "c", shard_id=n, num_shards=3) for n in range(3)]
    threads = [threading.Thread(target=read_epochs, args=(loader, 3)) for loader in loaders]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert all(loader.stats()["batches"] == 3 * len(loader) for loader in loaders)
    data_fetches = [fetch for fetch in fetches if not fetch[0].endswith(".json")]
    assert max(collections.Counter(data_fetches).values()) == 1
    bytes_fetched = sum(loader.stats()["bytes_fetched"] for loader in loaders)
    assert VALUES.nbytes <= bytes_fetched <= count_bytes(fetches) < 1.01 * VALUES.nbytes


@pytest.mark.parametrize("train", [True, False])
def test_each_node_fetches_only_its_shard(tmp_path, spec, train):
    for node in range(2):
        rank = {"shard_id": node, "num_shards": 2, "shuffle": "shard", "train": train}
        with Loader(spec, 4, cache=tmp_path / f"node{node}", **rank) as loader:
            assert read_epochs(loader, 3)["bytes_fetched"] < 1.01 * VALUES.nbytes / 2


@pytest.mark.parametrize("kind", ["npy", "zarr"])
def test_it_begins_when_the_loader_is_built(tmp_path, kind):
    with Loader(write_files(tmp_path, kind), 4, cache=tmp_path / "c") as loader:
        wait_until(lambda: loader.stats()["bytes_fetched"] >= VALUES.nbytes)
        stats = read_epochs(loader)
    assert stats["cache_hit_share"] > 0.9
    assert stats["bytes_fetched"] < 1.01 * VALUES.nbytes


def test_it_goes_in_the_order_of_the_plan(tmp_path, fetches, monkeypatch):
    monkeypatch.setattr("dali_cosmo._loader.prefetch.stager._BYTES_PER_DEMAND", 1)
    monkeypatch.setattr("dali_cosmo._loader.prefetch.stager._READS_IN_FLIGHT", 1)
    VALUES.tofile(tmp_path / "a.bin")
    raw = {"dtype": "float32", "shape": [32, 1024, 256]}  # a block for each sample
    spec = {"files": str(tmp_path / "a.bin"), "fields": {"x": {"axes": "nxy", "raw": raw}}}
    with Loader(spec, 1, cache=tmp_path / "c") as loader:
        wait_until(lambda: loader.stats()["bytes_fetched"] == VALUES.nbytes)
        assert [start // 2**20 for _, start, _ in fetches[-32:]] == indices(loader)


@pytest.mark.parametrize("keys", [{}, {"crop": 200}], ids=str)
def test_a_small_cache_keeps_a_useful_part_in_all_epochs_and_runs(tmp_path, spec, keys):
    def list_copies():
        return {(copy.name, copy.stat().st_blocks) for copy in (tmp_path / "c").rglob("*.copy")}

    options = {"cache": tmp_path / "c", "cache_size": VALUES.nbytes // 2}
    with Loader(spec | keys, 4, **options) as loader:
        list(loader)
    copies = list_copies()
    time.sleep(0.02)  # a file's times are coarse
    with Loader(spec | keys, 4, seed=1, **options) as loader:
        for _ in range(3):
            list(loader)
        stats = loader.stats()
    assert list_copies() == copies
    assert 0.35 < stats["cache_hit_share"] < 0.55
    assert stats["bytes_fetched"] < 3 * 0.7 * VALUES.nbytes


def test_validation_does_not_displace_what_training_has_staged(tmp_path, spec):
    splits = {
        "train": {"files": str(tmp_path / "[01].npy")},
        "val": {"files": str(tmp_path / "[23].npy")},
    }
    spec = {"splits": splits, "fields": spec["fields"]}
    options = {"cache": tmp_path / "c", "cache_size": int(0.55 * VALUES.nbytes)}
    with Loader(spec, 4, **options) as training:
        read_epochs(training)
        time.sleep(0.02)
        with Loader(spec, 4, split="val", **options) as validation:
            list(validation)
        assert read_epochs(training)["bytes_fetched"] < 1.01 * VALUES.nbytes / 2


@pytest.mark.parametrize("kind", ["npy", "zarr"])
@pytest.mark.parametrize("when", ["between runs, unseen", "in a run"])
def test_a_damaged_block_is_noticed_and_fetched_again(tmp_path, kind, when):
    def damage():
        copy = max((tmp_path / "c").rglob("*.copy"))
        before = copy.stat()
        overwrite(copy, 500_000, b"damage")
        if when != "in a run":  # as a failing disk would
            os.utime(copy, ns=(before.st_atime_ns, before.st_mtime_ns))

    spec = write_files(tmp_path, kind)
    with Loader(spec, 4, cache=tmp_path / "c", prefetch=0) as loader:
        read_epochs(loader)
        damage()
        if when == "in a run":
            assert read_epochs(loader, 2)["bytes_fetched"] < VALUES.nbytes + 3 * 2**20
    with Loader(spec, 4, cache=tmp_path / "c") as loader:
        expected = 0 if when == "in a run" else 2**20
        assert read_epochs(loader)["bytes_fetched"] == expected


def test_a_damaged_original_is_reported_as_such(tmp_path):
    spec = write_files(tmp_path, "h5")
    overwrite(tmp_path / "2.h5", 4_000_000, b"damage")
    with (
        Loader(spec, 4, cache=tmp_path / "c") as loader,
        pytest.raises(DataError, match="2.h5.*checksum"),
    ):
        list(loader)


@pytest.mark.slow
def test_a_terminal_shows_the_progress(tmp_path, spec):
    program = f"""
        import time
        from dali_cosmo import _notice
        from dali_cosmo._storage.versions import FileVersion
        from dali_cosmo._loader.prefetch import stager
        from dali_cosmo.torch import Loader
        _notice._PATIENCE_SECONDS = 0
        stager._READS_IN_FLIGHT = 1
        fetch = FileVersion.fetch
        FileVersion.fetch = lambda *arguments: time.sleep(0.1) or fetch(*arguments)
        with Loader({spec}, 4, device="cpu", cache={str(tmp_path / "c")!r}) as loader:
            while loader.stats()["bytes_fetched"] < {VALUES.nbytes}:
                time.sleep(0.01)
    """
    screen, terminal = pty.openpty()
    with subprocess.Popen(python_command(program), stderr=terminal, env=environment(TERM="xterm")):
        os.close(terminal)
        shown = b""
        with contextlib.suppress(OSError):  # once the program has ended
            while output := os.read(screen, 4096):
                shown += output
    os.close(screen)
    assert b"Copying samples to the cache folder" in shown
    assert b"%" in shown
