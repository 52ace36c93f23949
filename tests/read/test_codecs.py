"""Filters that are undone without h5py, on sound chunks and on damaged ones."""

import zlib

import h5py
import numpy as np
import pytest
from support import (
    assert_reads,
    describe_stored,
    noise,
    python_command,
    read_hyperslab,
    reader_of,
    run,
    write,
)

from dali_cosmo._read.codecs import registry
from dali_cosmo._storage.failures import Unreadable

# For each case, the class in hdf5plugin and its settings. LZF comes with h5py.
PLUGINS = {
    "zstd": ("Zstd", {}),
    "lz4": ("LZ4", {}),
    "lz4 in blocks": ("LZ4", {"nbytes": 1000}),
    "blosc": ("Blosc", {}),
    "blosc with zstd and bits": ("Blosc", {"cname": "zstd", "shuffle": 2}),
    "bitshuffle": ("Bitshuffle", {"cname": "none"}),
    "bitshuffle with lz4": ("Bitshuffle", {}),
    "bitshuffle with zstd in blocks": ("Bitshuffle", {"cname": "zstd", "nelems": 64}),
}
CODECS = ["lzf", *PLUGINS]


def compression(name):
    """The keywords for h5py's `create_dataset`."""
    if name == "lzf":
        return {"compression": "lzf"}
    class_name, settings = PLUGINS[name]
    plugin = getattr(pytest.importorskip("hdf5plugin"), class_name)
    return dict(plugin(**settings))


def varied_rows(dtype):
    """Rows that compress differently: noise, zeros, long runs and a short pattern."""
    cells = np.arange(3 * 3001)
    rows = [noise(len(cells), dtype), np.zeros_like(cells), cells // 300, cells % 5]
    stacked = np.stack([row.astype(dtype) for row in rows])
    return stacked.astype(dtype)  # stacking drops the byte order


@pytest.mark.parametrize("name", CODECS)
@pytest.mark.parametrize("dtype", ["u1", ">i2", "f4", "f8"])
@pytest.mark.parametrize("other_filters", [{}, {"shuffle": True, "fletcher32": True}], ids=str)
def test_each_codec(tmp_path, name, dtype, other_filters):
    values = varied_rows(dtype)
    path = write(
        tmp_path / "a.h5", {"v": values}, chunks=(1, 4003), **compression(name), **other_filters
    )
    assert_reads(path, values, "chunked")


@pytest.mark.parametrize("name", CODECS)
@pytest.mark.parametrize("damage", ["cut", "from a longer chunk", "from a shorter chunk"])
def test_a_stream_of_the_wrong_length_is_refused(tmp_path, name, damage):
    """The stream of the dataset "donor" is put in place of that of "v"."""
    donor_size = {"cut": 4096, "from a longer chunk": 9000, "from a shorter chunk": 2048}[damage]
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for dataset, size in (("v", 4096), ("donor", donor_size)):
            values = np.arange(size, dtype="i4") // 64
            file.create_dataset(dataset, data=values, chunks=(size,), **compression(name))
        filter_mask, stream = file["donor"].id.read_direct_chunk((0,))
        if damage == "cut":
            stream = stream[:-5]
        file["v"].id.write_direct_chunk((0,), stream, filter_mask)
    array = describe_stored(tmp_path / "a.h5")
    with pytest.raises(Unreadable, match=r"the chunk at \(0,\)"):
        read_hyperslab(reader_of(array), array)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["zstd", "blosc"])
def test_plugin_filters_load_their_plugin_or_name_it(tmp_path, name):
    values = np.arange(4096, dtype="i4") // 64
    path = write(tmp_path / "a.h5", {"v": values}, **compression(name))
    program = """
        import sys
        if sys.argv[2] == "without":
            sys.modules["hdf5plugin"] = None
        from support import read_hyperslab, reader_of, describe_stored
        array = describe_stored(sys.argv[1])
        print(read_hyperslab(reader_of(array), array).sum())
    """
    assert int(run(python_command(program, path, "with")).stdout) == values.sum()
    complaint = run(python_command(program, path, "without"), check=False).stderr
    assert f"filter {name}" in complaint
    assert "pip install hdf5plugin" in complaint


@pytest.mark.parametrize(
    "change", [{"functions": ("renamed_function",)}, {"library": "renamed.so"}], ids=str
)
def test_a_library_without_our_functions_means_h5py(tmp_path, monkeypatch, request, change):
    monkeypatch.setitem(registry.CODECS, "gzip", registry.CODECS["gzip"]._replace(**change))
    registry.find_c_functions.cache_clear()
    request.addfinalizer(registry.find_c_functions.cache_clear)
    values = varied_rows("f4")
    assert_reads(write(tmp_path / "a.h5", {"v": values}, compression="gzip"), values, "h5py")


def write_chunks(path, chunks, **filters):
    """Write a row of 64 uint16 for each pair of stored bytes and filter mask."""
    with h5py.File(path, "w") as file:
        dataset = file.create_dataset("v", (len(chunks), 64), "u2", chunks=(1, 64), **filters)
        for row, (stored, filter_mask) in enumerate(chunks):
            dataset.id.write_direct_chunk((row, 0), stored, filter_mask)
    return path


def test_filter_masks_are_per_chunk(tmp_path):
    row = noise(64, "u2")
    shuffled = row.view("u1").reshape(-1, 2).T.tobytes()
    without_shuffle = 0b01
    without_gzip = 0b10
    chunks = [
        (zlib.compress(shuffled), 0),
        (zlib.compress(row.tobytes()), without_shuffle),
        (shuffled, without_gzip),
        (row.tobytes(), without_shuffle | without_gzip),
    ]
    path = write_chunks(tmp_path / "a.h5", chunks, shuffle=True, compression="gzip")
    assert_reads(path, np.tile(row, (4, 1)), "chunked")


@pytest.mark.parametrize(
    "stream",
    [
        zlib.compress(bytes(range(128)))[:-9],
        zlib.compress(bytes(100)),
        zlib.compress(bytes(130)),
        zlib.compress(bytes(10**7)),
        b"\x78",
    ],
    ids=["cut", "short", "long", "bomb", "one byte"],
)
@pytest.mark.parametrize("mmap", [True, False])
def test_a_gzip_stream_of_the_wrong_length_is_refused(tmp_path, stream, mmap):
    chunks = [(zlib.compress(bytes(128)), 0), (stream, 0)]
    array = describe_stored(write_chunks(tmp_path / "a.h5", chunks, compression="gzip"))
    reader = reader_of(array, mmap=mmap)
    assert not read_hyperslab(reader, array, (range(1), range(64))).any()  # chunk 0 is sound
    with pytest.raises(Unreadable, match=r"the chunk at \(1, 0\)"):
        read_hyperslab(reader, array)


@pytest.mark.parametrize("size", [1, 2, 7, 720, 8193, 100_001])
def test_fletcher32_folds_as_hdf5_does(tmp_path, size):
    values = np.stack([np.full(size, 255, "u1"), np.zeros(size, "u1"), noise(size, "u1")])
    path = write(tmp_path / "a.h5", {"v": values}, chunks=(1, size), fletcher32=True)
    assert_reads(path, values, "chunked")
