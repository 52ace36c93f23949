"""Zarr stores, against the libraries that wrote them."""

import math
import os
import shutil
import sys
import time

import h5py
import numpy as np
import pytest
from support import (
    as_slices,
    noise,
    one_epoch,
    overwrite,
    python_command,
    random_hyperslab,
    read_hyperslab,
    reader_of,
    run,
)

from dali_cosmo import DataError, Samples, SpecError
from dali_cosmo._formats.packing import UnpackOptions
from dali_cosmo._formats.registry import use_file
from dali_cosmo._read.routes import route_of
from dali_cosmo._storage.stores.local import LOCAL
from dali_cosmo._storage.stores.path import StorePath
from dali_cosmo.torch import Loader

zarr = pytest.importorskip("zarr")
numcodecs = pytest.importorskip("numcodecs")
pytestmark = pytest.mark.filterwarnings("ignore::zarr.errors.ZarrUserWarning")

FILE_CLOCK_TICK = 0.02  # seconds after which a change gives a file a later time
CRC = {"name": "crc32c"}
BLOSC = {"cname": "lz4", "clevel": 5, "shuffle": 1, "blocksize": 0}
VERSION_2_COMPRESSORS = [
    None,
    {"id": "gzip", "level": 1},
    {"id": "zlib", "level": 1},
    {"id": "zstd", "level": 1},
    {"id": "blosc", **BLOSC},
    {"id": "blosc", **BLOSC, "cname": "zstd", "shuffle": 2},
]


def pick(random, choices):
    return choices[random.integers(len(choices))]


def extension(name, **settings):
    """Give a codec, a grid or a key encoding as Zarr 3's metadata has it."""
    return {"name": name, "configuration": settings}


def random_metadata(random):
    """Draw the metadata of a small array, in either version of Zarr."""
    ndim = int(random.integers(1, 5))
    shape = random.integers(1, 14, ndim).tolist()
    chunks = random.integers(1, 6, ndim).tolist()
    dtype = np.dtype(pick(random, ["f4", "f8", "f2", "u1", "i2", "i8"]))
    endian = "big" if random.random() < 0.2 else "little"
    fill = pick(random, [0, 7, "NaN" if dtype.kind == "f" else 1])
    if random.random() < 0.4:
        metadata = random_version_2_encoding(random, chunks, dtype, endian)
    else:
        metadata = random_version_3_encoding(random, chunks, dtype, endian)
    return {"shape": shape, "fill_value": fill, **metadata}


def random_version_2_encoding(random, chunks, dtype, endian):
    long_axes = [size for size in chunks if size > 1]
    order = pick(random, "CF") if len(long_axes) > 1 else "C"  # tensorstore insists
    return {
        "zarr_format": 2,
        "chunks": chunks,
        "dtype": dtype.newbyteorder(endian).str,
        "filters": None,
        "compressor": pick(random, VERSION_2_COMPRESSORS),
        "order": order,
        "dimension_separator": pick(random, "./"),
    }


def random_version_3_encoding(random, chunks, dtype, endian):
    ndim = len(chunks)
    axis_order = random.permutation(ndim).tolist()
    codecs = []
    if random.random() < 0.4:
        codecs.append(extension("transpose", order=axis_order))
    codecs.append(extension("bytes", endian=endian))
    compressions = [
        [],
        [extension("gzip", level=1)],
        [extension("zstd", level=1, checksum=True)],
        [extension("blosc", **BLOSC | {"shuffle": "shuffle", "typesize": dtype.itemsize})],
    ]
    codecs += pick(random, compressions)
    codecs += pick(random, [[], [CRC]])

    file_shape = chunks
    if random.random() < 0.5:
        sharding = extension(
            "sharding_indexed",
            chunk_shape=chunks,
            codecs=codecs,
            index_codecs=[extension("bytes", endian="little"), *pick(random, [[], [CRC]])],
            index_location=pick(random, ["start", "end"]),
        )
        codecs = [sharding]
        file_shape = (chunks * random.integers(1, 4, ndim)).tolist()
    key_encoding = extension(pick(random, ["default", "v2"]), separator=pick(random, "./"))
    return {
        "zarr_format": 3,
        "node_type": "array",
        "data_type": dtype.name,
        "chunk_grid": extension("regular", chunk_shape=file_shape),
        "chunk_key_encoding": key_encoding,
        "codecs": codecs,
    }


def write_with(library, path, metadata):
    """Write the first two thirds of an array. Give its values, as both libraries read them."""
    tensorstore = pytest.importorskip("tensorstore")
    driver = "zarr3" if metadata["zarr_format"] == 3 else "zarr"
    location = {"driver": driver, "kvstore": {"driver": "file", "path": str(path)}}
    tensorstore_array = tensorstore.open(location | {"metadata": metadata}, create=True).result()
    zarr_array = zarr.open_array(path)
    rows = math.ceil(metadata["shape"][0] * 2 / 3)
    values = noise(zarr_array.shape, zarr_array.dtype.newbyteorder("="))[:rows]
    if library == "zarr":
        zarr_array[:rows] = values
    else:
        tensorstore_array[:rows].write(values).result()
    np.testing.assert_array_equal(zarr_array[...], tensorstore_array.read().result())
    return zarr_array[...]


def assert_reads(path, expected, name="", routes=("chunked", "virtual"), options=None):
    """Read an array whole and in random parts, once with each set of the reader's `options`."""
    array = use_file(StorePath(LOCAL, str(path)), lambda file: file.array(name, UnpackOptions()))
    random = np.random.default_rng(0)
    assert route_of(array).name in routes, route_of(array)
    if options is None:
        options = [{}, {"mmap": False}, {"cache": "ram"}, {"cache": f"{path}.cache"}]
    for reader_options in options:
        reader = reader_of(array, **reader_options)
        for window in [None, *(random_hyperslab(expected.shape, random) for _ in range(3))]:
            wanted = expected[as_slices(window)] if window else expected
            np.testing.assert_array_equal(read_hyperslab(reader, array, window), wanted)
        reader.close()


@pytest.mark.parametrize("library", ["zarr", "tensorstore"])
@pytest.mark.parametrize("seeds", [range(20), pytest.param(range(20, 200), marks=pytest.mark.slow)])
def test_random_arrays_go_through_our_kernel(tmp_path, library, seeds):
    for seed in seeds:
        metadata = random_metadata(np.random.default_rng([seed, len(library)]))
        print(seed, metadata)
        path = tmp_path / f"{seed}.zarr"
        assert_reads(path, write_with(library, path, metadata))


@pytest.mark.parametrize(
    ("keys", "route"),
    [
        ({"zarr_format": 2, "compressors": numcodecs.LZ4()}, "chunked"),
        ({"zarr_format": 2, "filters": [numcodecs.Shuffle(4)], "fill_value": None}, "chunked"),
        ({"compressors": [zarr.codecs.numcodecs.LZ4(), zarr.codecs.numcodecs.Zlib()]}, "chunked"),
        ({"zarr_format": 2, "compressors": numcodecs.BZ2()}, "zarr-python"),
        ({"zarr_format": 2, "filters": [numcodecs.Delta("i4")]}, "zarr-python"),
        ({"zarr_format": 2, "compressors": numcodecs.CRC32C()}, "zarr-python"),
        ({"compressors": zarr.codecs.numcodecs.LZMA(), "shards": (4, 6)}, "zarr-python"),
    ],
)
def test_other_codecs(tmp_path, keys, route):
    array = zarr.create_array(tmp_path / "a.zarr", shape=(9, 7), chunks=(2, 3), dtype="i4", **keys)
    array[:6] = noise((6, 7), "i4")
    assert_reads(tmp_path / "a.zarr", array[...], routes=[route])


@pytest.mark.parametrize(("fill", "route"), [(0, "virtual"), (1 + 2j, "zarr-python")])
def test_complex_numbers(tmp_path, fill, route):
    keys = {"dtype": "c8", "fill_value": fill, "zarr_format": 2, "order": "F"}
    array = zarr.create_array(tmp_path / "a.zarr", shape=(5, 4), chunks=(2, 3), **keys)
    array[:2] = noise((2, 4), "f4") * (1 - 3j)
    expected = np.stack([array[...].real, array[...].imag], -1)
    assert_reads(tmp_path / "a.zarr", expected, routes=[route])


@pytest.mark.parametrize(
    "keys",
    [{}, {"clevel": 0}, {"cname": "zstd", "shuffle": 2}, {"cname": "zlib", "blocksize": 5000}],
)
def test_parts_of_large_blosc_chunks_in_zarr_and_hdf5(tmp_path, keys):
    hdf5plugin = pytest.importorskip("hdf5plugin")
    values = noise((7, 301, 1203), "f4").round()
    stored = {"chunks": (5, 300, 1001), "compressors": numcodecs.Blosc(**BLOSC | keys)}
    zarr.create_array(tmp_path / "a.zarr", data=values, zarr_format=2, **stored)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("v", data=values, chunks=stored["chunks"], **hdf5plugin.Blosc())
    assert_reads(tmp_path / "a.zarr", values, options=[{}, {"mmap": False}])
    assert_reads(tmp_path / "a.h5", values, "v", options=[{}, {"mmap": False}])


@pytest.mark.parametrize("mmap", [None, False])
def test_only_the_blocks_that_are_needed_are_decoded(tmp_path, mmap):
    values = noise((8, 512, 512), "f4").round()
    stored = {"chunks": values.shape, "compressors": numcodecs.Blosc(**BLOSC), "zarr_format": 2}
    zarr.create_array(tmp_path / "a.zarr", data=values, **stored)
    # Damage the last block. Blosc's header is four words, and each block's offset follows it.
    chunk = tmp_path / "a.zarr/0.0.0"
    block_bytes = np.fromfile(chunk, "<i4", 4)[2]
    block_offsets = np.fromfile(chunk, "<i4", values.nbytes // block_bytes, offset=16)
    overwrite(chunk, block_offsets[-1], b"\xff" * 64)
    spec = {"files": tmp_path / "a.zarr", "fields": {"x": {"axes": "nxy"}}}
    batches = iter(Loader(spec, 1, train=False, mmap=mmap, device="cpu"))
    assert all((next(batches)["x"].numpy() == frame).all() for frame in values[:7])
    with pytest.raises(DataError, match=r"row 7: the chunk at \(0, 0, 0\) is not a whole blosc"):
        next(batches)


@pytest.mark.slow
@pytest.mark.parametrize("mmap", [None, False])
def test_a_chunk_of_154_mb_takes_little_memory(tmp_path, mmap):
    values = noise((1, 37, 721, 1440), "f4")
    stored = {"chunks": values.shape, "compressors": numcodecs.Blosc(**BLOSC), "zarr_format": 2}
    zarr.create_array(tmp_path / "a.zarr", data=values, **stored)
    code = f"""
        import re, zarr
        from dali_cosmo.torch import Loader
        def used():
            return int(re.search(r"RssAnon:(.*)kB", open("/proc/self/status").read())[1]) >> 10
        field = {{"axes": "ncyx", "channels": [3, 12, 20, 36]}}
        spec = {{"files": "a.zarr", "fields": {{"x": field}}, "crop": 256, "epoch_size": 24}}
        loader = Loader(spec, 1, threads=2, mmap={mmap}, device="cpu")
        before = used()
        print(max(used() for _ in loader) - before)
    """
    assert int(run(python_command(code), cwd=tmp_path).stdout) < 128


@pytest.fixture
def runs(tmp_path):
    root = zarr.open_group(tmp_path / "runs", mode="w")  # with no suffix
    for run_number in range(3):
        group = root.create_group(f"run{run_number}", attributes={"mass": run_number / 2})
        group.create_array(
            "rho", data=noise((4, 8, 8), "f4", run_number), chunks=(1, 4, 8), shards=(2, 8, 8)
        )
        group.create_array("y", data=np.arange(4) + 4 * run_number)
    return {
        "files": f"{tmp_path}/runs/",
        "match": r"run(?P<n>\d)",
        "fields": {"x": {"dataset": "run{n}/rho", "axes": "nxy"}},
        "labels": {"y": {"dataset": "run{n}/y"}, "mass": {"attribute": "run{n}/mass"}},
    }


def test_matches_with_crops_symmetries_and_focus(runs, framework, engine):
    spec = runs | {"crop": 5, "periodic": "xy", "focus": {"field": "x", "above": 95}}
    epoch = one_epoch(framework, spec, 4, ["x", "y", "mass"], **engine)
    assert (epoch["y"] == epoch["index"]).all()
    assert (epoch["mass"] == epoch["y"] // 4 / 2).all()
    for crop, index, origin in zip(epoch["x"], epoch["index"], epoch["origin"], strict=True):
        run_number, row = divmod(index, 4)
        whole = noise((4, 8, 8), "f4", run_number)[row]
        assert (crop == np.roll(whole, -origin, (0, 1))[:5, :5]).all()
        if whole.max() > 95:
            assert crop.max() > 95


def test_what_was_saved_or_cached_is_not_used_after_a_change(runs, tmp_path, monkeypatch):
    monkeypatch.setattr("dali_cosmo._catalog.saved._MANY_GROUPS", 1)
    with Loader(runs, 12, cache="ram", train=False, device="cpu") as first:
        list(first)
        root = zarr.open_group(tmp_path / "runs")
        root["run0/rho"][0] = 5
        root["run1/y"][0] = 99
        epoch = one_epoch("torch", runs, 12, ["x", "y"], cache="ram", train=False)
    assert (epoch["x"][0] == 5).all()
    assert epoch["y"][4] == 99
    shutil.copytree(tmp_path / "runs/run0", tmp_path / "runs/run3")
    assert len(Samples(runs)) == 16


@pytest.mark.parametrize("was_read", [False, True])
@pytest.mark.parametrize("change", ["rewritten", "deleted", "all deleted"])
def test_a_chunk_that_changes_during_a_run_is_an_error(runs, tmp_path, was_read, change):
    with Loader(runs, 12, prefetch=0, device="cpu") as loader:
        if was_read:
            list(loader)
        time.sleep(FILE_CLOCK_TICK)
        if change == "rewritten":
            zarr.open_array(tmp_path / "runs/run1/rho")[0] = 5
        elif change == "deleted":
            os.unlink(tmp_path / "runs/run1/rho/c/0/0/0")
        else:
            shutil.rmtree(tmp_path / "runs/run1")
        with pytest.raises(DataError, match="run1/rho.* (has changed|was deleted)"):
            list(loader)


@pytest.mark.parametrize("codec", [None, numcodecs.BZ2()])
@pytest.mark.parametrize("build", [Samples, lambda spec: Loader(spec, 2, prefetch=0)])
def test_a_chunk_that_is_deleted_before_the_first_read(tmp_path, codec, build):
    stored = {"chunks": (1, 4), "compressors": codec, "zarr_format": 2}
    zarr.create_array(tmp_path / "a.zarr", data=noise((4, 4), "f4"), **stored)
    built = build({"files": tmp_path / "a.zarr", "fields": {"x": {"axes": "nx"}}})
    time.sleep(FILE_CLOCK_TICK)
    os.unlink(tmp_path / "a.zarr/2.0")
    time.sleep(FILE_CLOCK_TICK)
    with pytest.raises(DataError, match="has changed"):
        list(built)


@pytest.mark.parametrize("mmap", [None, False])
@pytest.mark.parametrize(
    ("damaged_byte", "message", "spares_next_chunk"),
    [
        (-10, "index of the shard .* fails its CRC-32C", False),
        (5, "chunk at .* fails its CRC-32C", True),
        (None, "index|ends", False),
    ],
    ids=["index", "chunk", "cut short"],
)
def test_damage_is_an_error_for_the_samples_that_it_touches(
    tmp_path, damaged_byte, message, spares_next_chunk, mmap
):
    values = noise((4, 4, 4), "f4")
    stored = {"chunks": (1, 4, 4), "shards": (2, 4, 4), "compressors": zarr.codecs.Crc32cCodec()}
    zarr.create_array(tmp_path / "a.zarr", data=values, **stored)
    shard = tmp_path / "a.zarr/c/1/0/0"  # of rows 2 and 3
    if damaged_byte is None:
        os.truncate(shard, 20)
    else:
        overwrite(shard, damaged_byte % shard.stat().st_size, b"\x5a")

    spec = {"files": tmp_path / "a.zarr", "fields": {"x": {"axes": "nxy"}}}
    with pytest.raises(DataError, match=f"row 2: .*({message})"):
        one_epoch("torch", spec, 4, ["x"], train=False, mmap=mmap)
    epoch = one_epoch("torch", spec, 4, ["x"], train=False, mmap=mmap, skip_errors=2)
    assert epoch["valid"].tolist() == [True, True, False, spares_next_chunk]
    assert (epoch["x"] == values[epoch["index"]]).all()


@pytest.mark.parametrize("size", [0, 60, 68])
def test_a_plain_chunk_of_the_wrong_size(tmp_path, size):
    zarr.create_array(tmp_path / "a.zarr", data=noise((4, 4), "f4"), compressors=None)
    os.truncate(tmp_path / "a.zarr/c/0/0", size)
    with pytest.raises(DataError, match="wrong size"):
        Samples({"files": tmp_path / "a.zarr", "fields": {"x": {"axes": "xy"}}})[0]


def test_mistakes_name_their_cause(runs, tmp_path, monkeypatch):
    def build(dataset, files="runs"):
        Samples({"files": tmp_path / files, "fields": {"x": {"dataset": dataset, "axes": "nxy"}}})

    (tmp_path / "empty.zarr").mkdir()
    for arguments, message in [
        (["run0/rh"], "has no 'run0/rh'. Did you mean 'run0/rho'"),
        (["run0"], "run0 is not an array"),
        ([None], "is a group, so the spec must name a `dataset`"),
        (["v", "*.zarr"], "is no Zarr store"),
    ]:
        with pytest.raises(DataError, match=message):
            build(*arguments)
    (tmp_path / "runs/run0/rho/zarr.json").write_text("{")
    with pytest.raises(DataError, match="run0/rho cannot be read"):
        build("run0/rho")
    monkeypatch.setitem(sys.modules, "zarr", None)
    with pytest.raises(SpecError, match=r"pip install 'dali-cosmo\[zarr\]'"):
        build("run1/rho")


def test_hdf5_users_import_neither_extra(tmp_path, shards):
    code = f"""
        import sys, dali_cosmo
        dali_cosmo.Samples({shards})[0]
        assert not {{"zarr", "obstore", "numcodecs"}} & set(sys.modules)
    """
    run(python_command(code))
