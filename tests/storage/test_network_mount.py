"""The main ways of reading, on a real network file system: SeaweedFS, mounted through FUSE."""

import functools
import os
import shutil

import numpy as np
import pytest
from support import noise, write

from benchmarks import servers
from benchmarks.measure import drop_from_page_cache
from dali_cosmo import DataError
from dali_cosmo.torch import Loader as AnyLoader

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not servers.can_mount(), reason=servers.CANNOT_MOUNT),
]

Loader = functools.partial(AnyLoader, device="cpu")
MAPS = noise((1024, 128, 128), "f4").round()
BOX = noise((256, 256, 256), "u2")


@pytest.fixture(scope="module")
def mount(tmp_path_factory):
    local = tmp_path_factory.mktemp("files")
    write(local / "maps.h5", {"v": MAPS}, chunks=(32, 16, 32), compression=1)
    np.save(local / "box.npy", BOX)
    with servers.mount_seaweed(tmp_path_factory.mktemp("seaweed")) as mount:
        for file in local.iterdir():
            shutil.copyfile(file, mount.path / file.name)
        yield mount


def maps_in(path):
    return {"files": str(path), "fields": {"x": {"dataset": "v", "axes": "nxy"}}}


def read_cold_epochs(loader, path, epochs):
    for _ in range(epochs):
        drop_from_page_cache([path])
        for batch in loader:
            assert np.array_equal(batch["x"], MAPS[batch["index"]])
    return loader.stats()


@pytest.mark.parametrize(
    ("options", "passes"),
    [
        ({}, 1),
        ({"train": False}, 1),
        ({"train": False, "cache_size": MAPS.nbytes // 8}, 2),
        ({"cache": None, "shuffle_buffer": MAPS.nbytes // 8}, 2),
    ],
    ids=str,
)
def test_two_epochs_over_default_chunks(mount, options, passes):
    path = mount.path / "maps.h5"
    with Loader(maps_in(path), 16, **options) as loader:
        stats = read_cold_epochs(loader, path, epochs=2)
    assert stats["bytes_decoded"] <= passes * MAPS.nbytes
    assert stats["bytes_fetched"] <= 1.1 * passes * path.stat().st_size


@pytest.mark.parametrize("train", [True, False])
def test_a_shard_is_staged_once(mount, tmp_path, train):
    path = mount.path / "maps.h5"
    options = {"shuffle": "shard", "shard_id": 1, "num_shards": 2, "train": train}
    with Loader(maps_in(path), 16, cache=tmp_path, shuffle_buffer="8 MB", **options) as loader:
        first_stats = read_cold_epochs(loader, path, epochs=1)
        bytes_from_server = mount.count_bytes()
        later_stats = read_cold_epochs(loader, path, epochs=2)
        assert mount.count_bytes() - bytes_from_server < 2**16  # only questions about the file
    assert later_stats["bytes_fetched"] == first_stats["bytes_fetched"]
    assert later_stats["bytes_fetched"] <= path.stat().st_size / 2 + 2**20


@pytest.mark.parametrize("options", [{}, {"shuffle_buffer": BOX.nbytes // 4}], ids=str)
def test_crops_of_a_box_that_is_found_to_be_remote(mount, options):
    spec = {"files": str(mount.path / "box.npy"), "fields": {"x": {"axes": "xyz"}}, "crop": 16}
    with Loader(spec, 64, outputs=["x", "origin"], **options) as loader:
        for crops, origins in loader:
            for crop, (x, y, z) in zip(crops, origins.tolist(), strict=True):
                assert np.array_equal(crop, BOX[x : x + 16, y : y + 16, z : z + 16])
        assert loader.stats()["bytes_fetched"] <= 2 * BOX.nbytes


def test_a_file_that_changes_there_is_noticed(mount):
    path = mount.path / "changing.h5"
    shutil.copyfile(mount.path / "maps.h5", path)
    with Loader(maps_in(path), 16, shuffle_buffer="8 MB") as loader:
        read_cold_epochs(loader, path, epochs=1)
        os.truncate(path, 2**20)
        with pytest.raises(DataError, match="has changed"):
            list(loader)
