"""A Zarr store that is replaced by older files during a run, and other upsets in mid-run."""

import os
import shutil
import time

import numpy as np
import pytest
from storage.served import cpu_loader
from support import numbered_shards, python_command, run

from dali_cosmo import DataError, Samples
from dali_cosmo._formats.zarr import versions
from dali_cosmo._storage.stores import local

zarr = pytest.importorskip("zarr")

FIELDS = {"x": {"dataset": "v", "axes": "nx"}}


def write_store(path, first_number, zarr_format):
    """Write 32 consecutive numbers as the label y, and each as a chunk of 4 values in v."""
    numbers = np.arange(first_number, first_number + 32, dtype="f4")
    options = {"zarr_format": zarr_format, "compressors": None}
    zarr.create_array(path, name="y", data=numbers, **options)
    zarr.create_array(path, name="v", data=np.stack([numbers] * 4, 1), chunks=(1, 4), **options)
    for file in (path, *path.rglob("*")):
        os.utime(file, (1e9, 1e9))  # so that sizes and times are the same in all stores
    return path


def chunk_files(store):
    return [path for path in (store / "v").rglob("*") if path.is_file() and path.name[-1].isdigit()]


# Each of these puts the values of `replacement` in the place of those of `live`.


def move_the_folder(live, replacement):
    live.rename(live.with_name("aside"))
    replacement.rename(live)


def move_the_array(live, replacement):
    move_the_folder(live / "v", replacement / "v")


def move_the_chunks(live, replacement):
    if (live / "v/c").is_dir():  # Zarr 3 has a folder for them
        move_the_folder(live / "v/c", replacement / "v/c")
        return
    for chunk in chunk_files(replacement):
        chunk.rename(live / chunk.relative_to(replacement))


def copy_the_chunks(live, replacement):
    for chunk in chunk_files(replacement):
        shutil.copy2(chunk, live / chunk.relative_to(replacement))


def link_the_folder(live, replacement):
    live.rename(live.with_name("aside"))
    live.symlink_to(replacement)


def link_the_chunks(live, replacement):
    for chunk in chunk_files(replacement):
        live_chunk = live / chunk.relative_to(replacement)
        live_chunk.unlink()
        live_chunk.symlink_to(chunk)


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize(
    "replace",
    [
        move_the_folder,
        move_the_array,
        move_the_chunks,
        copy_the_chunks,
        link_the_folder,
        link_the_chunks,
    ],
)
@pytest.mark.parametrize("is_networked", [False, True])
def test_no_batch_holds_new_fields_with_old_labels(
    tmp_path, monkeypatch, replace, zarr_format, is_networked
):
    monkeypatch.setattr(local, "is_network_file_system", lambda device: is_networked)
    monkeypatch.setattr(versions, "_CLOCK_SKEW", 10**6)
    replacement = write_store(tmp_path / "replacement.zarr", 100, zarr_format)
    live = write_store(tmp_path / "live.zarr", 1, zarr_format)
    spec = {"files": live, "fields": FIELDS, "labels": {"y": {"dataset": "y"}}}
    with cpu_loader(spec, 2) as loader:
        batches = iter(loader)
        next(batches)
        time.sleep(0.02)  # a file's times are coarser than the clock
        replace(live, replacement)
        with pytest.raises(DataError, match="has changed|was deleted"):
            for batch in batches:
                assert batch["x"][:, 0].tolist() == batch["y"].tolist()


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("replace", [move_the_folder, link_the_folder])
def test_a_version_that_shares_its_metadata_through_hard_links(tmp_path, replace, zarr_format):
    live = tmp_path / "live"
    replacement = tmp_path / "replacement"
    live.mkdir()
    write_store(live / "a.zarr", 1, zarr_format)
    shutil.copytree(live, replacement, copy_function=os.link)
    zarr.open_array(replacement / "a.zarr/v")[...] = -1
    spec = {"files": live / "a.zarr", "fields": FIELDS}
    samples = Samples(spec)

    (live / "a.zarr/v/.DS_Store").touch()  # which changes no chunk
    assert samples[0]["x"][0] == 1

    replace(live, replacement)
    with pytest.raises(DataError, match="has changed"):
        samples[1]
    assert Samples(spec)[1]["x"][0] == -1


def test_a_whole_store_that_is_swapped_on_the_web(nginx):
    live = write_store(nginx.folder / "live.zarr", 1, zarr_format=3)
    replacement = write_store(nginx.folder / "replacement.zarr", 100, zarr_format=3)
    os.utime(replacement / "v/zarr.json", (9e8, 9e8))
    samples = Samples({"files": f"{nginx.url}/live.zarr", "fields": FIELDS})
    assert samples[0]["x"][0] == 1
    move_the_folder(live, replacement)
    with pytest.raises(DataError, match="has changed"):
        samples[1]


def test_a_chunk_on_the_web_that_is_newer_than_the_loader(nginx, monkeypatch):
    monkeypatch.setattr(versions, "_CLOCK_SKEW", 0)
    write_store(nginx.folder / "a.zarr", 1, zarr_format=2)
    samples = Samples({"files": f"{nginx.url}/a.zarr", "fields": FIELDS})
    time.sleep(1.1)  # a server gives whole seconds
    os.utime(nginx.folder / "a.zarr/v/3.0")
    assert samples[2]["x"][0] == 3
    with pytest.raises(DataError, match="3.0 has changed since the loader was built"):
        samples[3]


def test_nothing_is_saved_from_a_search_for_focus_that_failed(web):
    def refuse_data_of_second_file(request):
        asks_for_data = request.headers["Range"] != "bytes=0-0"
        return 400 if asks_for_data and "b.npy" in request.path else None

    values = np.zeros((8, 512, 512), "u1")
    values[:, 100, 200] = 1
    np.save(web.folder / "a.npy", values)
    np.save(web.folder / "b.npy", values)
    spec = {
        "files": [f"{web.url}/a.npy", f"{web.url}/b.npy"],
        "fields": {"x": {"axes": "nxy"}},
        "crop": 4,
        "focus": {"field": "x", "above": 0},
        "epoch_size": 64,
    }
    Samples(spec)  # which saves the files' headers, so that only the search fails
    web.fault = refuse_data_of_second_file
    cpu_loader(spec, skip_errors=99).close()

    web.fault = lambda request: None
    with cpu_loader(spec, 64, skip_errors=99) as loader:
        batch = next(iter(loader))
        assert batch["x"].sum() == 64  # every crop holds its sample's one bright cell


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
