"""A second store, format or engine is one class, and one line where it is listed."""

import fnmatch
import pickle
from pathlib import Path

import numpy as np
import pytest
from support import ALL_48, noise, one_epoch, write

from dali_cosmo import DataError, Samples
from dali_cosmo._engines import registry as engines
from dali_cosmo._engines.engine import Engine
from dali_cosmo._formats import registry as formats
from dali_cosmo._formats.format import Format
from dali_cosmo._formats.stored_array import StoredArray
from dali_cosmo._loader.api.config import make_config
from dali_cosmo._loader.lifecycle.runner import Runner
from dali_cosmo._read.cutouts import CutoutReader
from dali_cosmo._storage.file_objects import open_binary
from dali_cosmo._storage.stores import registry as stores
from dali_cosmo._storage.stores.path import StorePath
from dali_cosmo._storage.stores.store import Status, Store

CUBES = noise((6, 4, 4, 4), "f4")


class Dictionary(Store):
    """A store in memory."""

    prefix = "memory://set"

    def __init__(self, files):
        self.files = files

    def parse(self, url, storage):
        return StorePath(self, url.removeprefix(self.prefix))

    def list_recursively(self, folder):
        return {key: self.status(key) for key in self.files if key.startswith(f"{folder}/")}

    def exists(self, key):
        return key in self.files

    def is_folder(self, key):
        return any(file.startswith(key.rstrip("/") + "/") for file in self.files)

    def glob(self, folder, pattern):
        return fnmatch.filter([key.removeprefix(folder + "/") for key in self.files], pattern)

    def status(self, key):
        if key not in self.files:
            raise FileNotFoundError(2, "No such file", key)
        return Status(len(self.files[key]), hash(self.files[key]), 0)

    def is_slow(self, key):
        return True

    def can_list(self, key):
        return True

    def fetch(self, key, start, stop):
        return np.frombuffer(self.files[key][start:stop], "u1"), self.status(key)


@pytest.fixture
def store(tmp_path, monkeypatch):
    write(tmp_path / "a.h5", {"v": CUBES[:2]})
    write(tmp_path / "b.h5", {"v": CUBES[2:4]}, chunks=(1, 2, 4, 3), compression="gzip")
    write(tmp_path / "c.h5", {"v": CUBES[4:]}, chunks=True, fletcher32=True)
    np.save(tmp_path / "cubes.npy", CUBES)
    for name, rows in {"a": [0, 1], "b": [2, 3], "c": [4, 5], "cubes": range(6)}.items():
        np.savetxt(tmp_path / f"{name}.txt", np.array(rows) / 2)
    files = {f"/{path.name}": path.read_bytes() for path in tmp_path.iterdir()}
    store = Dictionary(files)
    monkeypatch.setitem(stores.STORES, "memory", store.parse)
    return store


@pytest.mark.parametrize("cache", [None, "ram", "folder"])
@pytest.mark.parametrize(("files", "keys"), [("{name}.h5", {"dataset": "v"}), ("{name}.npy", {})])
def test_a_second_store_serves_every_format(store, files, keys, cache, tmp_path):
    spec = {"files": f"memory://set/{files}", "fields": {"x": {"axes": "nxyz", **keys}}}
    spec["labels"] = {"y": {"file": "memory://set/{name}.txt"}}
    cache = str(tmp_path / cache) if cache == "folder" else cache
    got = one_epoch("torch", spec, 2, ["x", "y"], cache=cache)
    np.testing.assert_array_equal(got["x"], CUBES[got["index"]])
    np.testing.assert_array_equal(got["y"], got["index"] / 2)
    assert sorted(got["index"]) == list(range(6))


def test_a_second_store_gets_the_guard_against_changes(store):
    samples = Samples({"files": "memory://set/cubes.npy", "fields": {"x": {"axes": "nxyz"}}})
    np.testing.assert_array_equal(samples[5]["x"], CUBES[5])
    store.files["/cubes.npy"] = store.files["/cubes.npy"][:-4] + bytes(4)
    with pytest.raises(DataError, match="has changed since it was catalogued"):
        samples[5]


class Cubes(Format):
    """A format of four bytes that give the side, and then big-endian cubes."""

    suffixes = (".cubes",)

    def array(self, name, unpacking):
        file_version = self.file_versions[self.path]
        with open_binary(self.path) as file:
            side = int.from_bytes(file.read(4), "big")
        shape = ((file_version.size - 4) // (4 * side**3), side, side, side)
        return StoredArray(
            self.path, "cubes", (file_version,), shape, ">f4", None, 4, True, "00" * 4
        )


def test_a_second_format_serves_loaders_and_commands(tmp_path, monkeypatch, engine, cli):
    monkeypatch.setattr(formats, "FORMATS", [*formats.FORMATS, Cubes])
    path = tmp_path / "six.cubes"
    path.write_bytes(b"\0\0\0\4" + CUBES.astype(">f4").tobytes())
    got = one_epoch("torch", {"files": path, "fields": {"x": {"axes": "nxyz"}}}, 3, ["x"], **engine)
    np.testing.assert_array_equal(got["x"], CUBES[got["index"]])
    assert "(6, 4, 4, 4)" in cli("inspect", tmp_path).out


class InNumpy(Engine):
    """An engine that only applies symmetries."""

    name = "numpy"

    def make_writers(self, reader):
        return [
            NumpyWriter(field, CutoutReader(field.cutout, self.catalog, reader))
            for field in self.fields
        ]


class NumpyWriter:
    """Reads one field's cutouts, and writes them into a batch."""

    def __init__(self, field, cutouts):
        self.field = field
        self.cutout_reader = cutouts
        self.array_specs = [field.array_spec]
        self.working_bytes = 0

    def write(self, task, draws, arrays):
        stored = np.empty((len(draws.index), *self.cutout_reader.cutout.shape), "f4")
        errors = self.cutout_reader.copy(task, draws, stored)
        for row in set(task.hyperslabs["row"].tolist()):
            symmetry = self.field.geometry.symmetries[draws.symmetry[row]]
            transposed = stored[row].squeeze().transpose(symmetry.order)
            flips = tuple(np.s_[::sign] for sign in symmetry.signs)
            arrays[self.field.name][row] = transposed[flips]
        return errors


@pytest.fixture
def symmetric_spec(tmp_path):
    files = write(tmp_path / "cubes.h5", {"v": CUBES})
    return {"files": files, "fields": {"x": {"dataset": "v", "axes": "nxyz"}}, "symmetry": ALL_48}


def test_a_second_engine_serves_both_frameworks(symmetric_spec, monkeypatch, framework):
    monkeypatch.setattr(engines, "ENGINES", [*engines.ENGINES, InNumpy])
    got = one_epoch(framework, symmetric_spec, 3, ["x"], engine="numpy", device="cpu")
    usual = one_epoch(framework, symmetric_spec, 3, ["x"], device="cpu")
    np.testing.assert_array_equal(got["x"], usual["x"])
    assert not np.array_equal(got["x"], CUBES[got["index"]])


def test_a_loader_config_pickles_and_starts_nothing(symmetric_spec, engine):
    threads = set(Path("/proc/self/task").iterdir())
    config = make_config(symmetric_spec, 3, engine)
    if engine["device"] == "cpu":
        assert set(Path("/proc/self/task").iterdir()) <= threads
    original = Runner(config)
    unpickled = Runner(pickle.loads(pickle.dumps(config)))
    expected = next(original.batches()).arrays
    actual = next(unpickled.batches()).arrays
    for array_spec in original.graph.array_specs:
        np.testing.assert_equal(actual[array_spec.name], expected[array_spec.name])
    original.close()
    unpickled.close()
