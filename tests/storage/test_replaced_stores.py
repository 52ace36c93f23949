"""A store that is replaced during a run by older files, and other upsets in the middle of one."""

import os
import shutil
import time

import numpy as np
import pytest
from storage.served import loader_of
from support import numbered_shards, python_command, run

from dali_cosmo import DataError, Samples
from dali_cosmo._formats.zarr import versions
from dali_cosmo._storage.stores import local
from dali_cosmo.torch import Loader

zarr = pytest.importorskip("zarr")


def store(path, first, version):
    numbers = np.arange(first, first + 32, dtype="f4")
    options = {"zarr_format": version, "compressors": None}
    zarr.create_array(path, name="y", data=numbers, **options)
    zarr.create_array(path, name="v", data=np.stack([numbers] * 4, 1), chunks=(1, 4), **options)
    for file in (path, *path.rglob("*")):
        os.utime(file, (1e9, 1e9))  # so that sizes and times are the same in both stores
    return path


def chunks_of(path):
    return [each for each in (path / "v").rglob("*") if each.is_file() and each.name[-1].isdigit()]


def move(live, other):
    live.rename(live.with_name("aside"))
    other.rename(live)


def move_the_array(live, other):
    move(live / "v", other / "v")


def move_the_chunks(live, other):
    if (live / "v/c").is_dir():
        return move(live / "v/c", other / "v/c")
    for chunk in chunks_of(other):
        chunk.rename(live / chunk.relative_to(other))


def copy_the_chunks(live, other):
    for chunk in chunks_of(other):
        shutil.copy2(chunk, live / chunk.relative_to(other))


def link(live, other):
    live.rename(live.with_name("aside"))
    live.symlink_to(other)


def link_the_chunks(live, other):
    for chunk in chunks_of(other):
        (own := live / chunk.relative_to(other)).unlink()
        own.symlink_to(chunk)


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize(
    "replace", [move, move_the_array, move_the_chunks, copy_the_chunks, link, link_the_chunks]
)
@pytest.mark.parametrize("is_networked", [False, True])
def test_no_batch_holds_new_fields_with_old_labels(
    tmp_path, monkeypatch, replace, version, is_networked
):
    monkeypatch.setattr(local, "is_remote", lambda _: is_networked)
    monkeypatch.setattr(versions, "_CLOCK_SKEW", 10**6)
    other, live = (store(tmp_path / f"{n}.zarr", n, version) for n in (100, 1))
    fields, labels = {"x": {"dataset": "v", "axes": "nx"}}, {"y": {"dataset": "y"}}
    with Loader({"files": live, "fields": fields, "labels": labels}, 2, device="cpu") as loader:
        batches = iter(loader)
        next(batches)
        time.sleep(0.02)  # a file's times are coarser than the clock
        replace(live, other)
        with pytest.raises(DataError, match="has changed|was deleted"):
            for batch in batches:
                assert batch["x"][:, 0].tolist() == batch["y"].tolist()


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("replace", [move, link])
def test_a_version_that_shares_its_metadata_through_hard_links(tmp_path, replace, version):
    (tmp_path / "live").mkdir()
    store(tmp_path / "live/a.zarr", 1, version)
    shutil.copytree(tmp_path / "live", tmp_path / "other", copy_function=os.link)
    zarr.open_array(tmp_path / "other/a.zarr/v")[...] = -1
    spec = {"files": tmp_path / "live/a.zarr", "fields": {"x": {"dataset": "v", "axes": "nx"}}}
    samples = Samples(spec)
    (tmp_path / "live/a.zarr/v/.DS_Store").touch()  # which changes no chunk
    assert samples[0]["x"][0] == 1
    replace(tmp_path / "live", tmp_path / "other")
    with pytest.raises(DataError, match="has changed"):
        samples[1]
    assert Samples(spec)[1]["x"][0] == -1


def test_a_whole_store_that_is_swapped_on_the_web(nginx):
    live, other = (store(nginx.folder / f"{n}.zarr", n, 3) for n in (1, 100))
    os.utime(other / "v/zarr.json", (9e8, 9e8))
    fields = {"x": {"dataset": "v", "axes": "nx"}}
    samples = Samples({"files": f"{nginx.url}/1.zarr", "fields": fields})
    assert samples[0]["x"][0] == 1
    move(live, other)
    with pytest.raises(DataError, match="has changed"):
        samples[1]


def test_a_chunk_on_the_web_that_is_newer_than_the_loader(nginx, monkeypatch):
    monkeypatch.setattr(versions, "_CLOCK_SKEW", 0)
    store(nginx.folder / "a.zarr", 1, 2)
    fields = {"x": {"dataset": "v", "axes": "nx"}}
    samples = Samples({"files": f"{nginx.url}/a.zarr", "fields": fields})
    time.sleep(1.1)  # a server gives whole seconds
    os.utime(nginx.folder / "a.zarr/v/3.0")
    assert samples[2]["x"][0] == 3
    with pytest.raises(DataError, match="3.0 has changed since the loader was built"):
        samples[3]


def test_nothing_is_saved_from_a_search_for_focus_that_failed(web):
    values = np.zeros((8, 512, 512), "u1")
    values[:, 100, 200] = 1
    np.save(web.folder / "a.npy", values)
    spec = {"files": f"{web.url}/a.npy", "fields": {"x": {"axes": "nxy"}}, "crop": 4}
    spec |= {"focus": {"field": "x", "above": 0}, "epoch_size": 64}
    np.save(web.folder / "b.npy", values)
    spec["files"] = [spec["files"], f"{web.url}/b.npy"]
    Samples(spec)
    web.fault = lambda r: 400 if "b.npy" in r.path and r.headers["Range"] != "bytes=0-0" else None
    loader_of(spec, skip_errors=99).close()
    web.fault = lambda _: None
    with loader_of(spec, 64, skip_errors=99) as loader:
        assert next(iter(loader))["x"].sum() == 64


@pytest.mark.slow
def test_a_mapped_file_that_shrinks_after_the_handler_for_sigbus_was_reset(tmp_path):
    spec = numbered_shards(tmp_path, [64], side=32)
    code = f"""
        import os, signal, pytest
        from dali_cosmo import DataError
        from dali_cosmo.torch import Loader
        batches = iter(Loader({spec}, 2, prefetch=0, mmap=True, device="cpu"))
        next(batches)
        signal.signal(signal.SIGBUS, signal.SIG_DFL)  # as Lightning's teardown does
        os.truncate("rec0.h5", 4096)
        with pytest.raises(DataError, match="has changed"):
            list(batches)
    """
    run(python_command(code), cwd=tmp_path)
