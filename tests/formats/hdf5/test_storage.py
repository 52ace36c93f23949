"""Every kind of storage that h5py can write, and the traps in reading its bytes directly."""

import sys

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    as_slices,
    assert_reads,
    describe_stored,
    noise,
    read_hyperslab,
    reader_of,
    write,
)

from dali_cosmo import DataError
from dali_cosmo._formats.hdf5.links import follow_link, list_paths
from dali_cosmo._storage.failures import LIBRARY_ERRORS, Unreadable

VALUES = noise((7, 10, 9), "i4") % 1000


def create(path, properties, stored_type=None, values=VALUES):
    """Write the dataset `v` with h5py's low-level calls, which allow any properties and type."""
    with h5py.File(path, "w") as file:
        stored_type = stored_type or h5py.h5t.py_create(values.dtype)
        space = h5py.h5s.create_simple(values.shape)
        dataset_id = h5py.h5d.create(file.id, b"v", stored_type, space, properties)
        h5py.Dataset(dataset_id)[...] = values
    return path


def new_properties(chunks=None):
    properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    if chunks:
        properties.set_chunk(chunks)
    return properties


@pytest.mark.parametrize(
    "storage, route",
    [
        ({}, "contiguous"),
        ({"dtype": ">f8"}, "contiguous"),
        ({"chunks": (2, 3, 4)}, "chunked"),
        ({"chunks": (8, 16, 16), "maxshape": (None,) * 3, "compression": "gzip"}, "chunked"),
        ({"chunks": (2, 3, 4), "compression": "gzip", "shuffle": True}, "chunked"),
        ({"chunks": (2, 3, 4), "shuffle": True, "dtype": ">i2"}, "chunked"),
        ({"chunks": (2, 3, 4), "fletcher32": True}, "chunked"),
        ({"compression": "gzip", "shuffle": True, "fletcher32": True}, "chunked"),
        ({"compression": "lzf"}, "chunked"),
        ({"compression": "szip"}, "h5py"),
        ({"scaleoffset": 0}, "h5py"),
    ],
    ids=str,
)
@pytest.mark.parametrize("libver", ["earliest", "latest"])
def test_common_storage(tmp_path, storage, route, libver):
    with h5py.File(tmp_path / "a.h5", "w", libver=libver) as file:
        file.create_dataset("v", data=VALUES, **storage)
    assert_reads(tmp_path / "a.h5", VALUES, route)


@settings(max_examples=150)
@given(
    axes=st.lists(st.tuples(st.integers(1, 9), st.integers(1, 11)), min_size=1, max_size=5),
    dtype=st.sampled_from(["u1", "i2", ">u2", "f2", "f4", ">f4", "i8", "f8"]),
    filters=st.none() | st.permutations(["deflate", "shuffle", "fletcher32"]),
    count=st.integers(0, 3),
)
def test_any_shape_chunks_filters_and_window(tmp_path_factory, axes, dtype, filters, count):
    shape, chunks = zip(*axes, strict=True)
    properties = new_properties()
    if filters:  # otherwise it is contiguous
        properties.set_chunk(tuple(map(min, shape, chunks)))
        for name in filters[:count]:
            getattr(properties, f"set_{name}")()
    values = noise(shape, dtype)
    path = create(tmp_path_factory.mktemp("case") / "a.h5", properties, values=values)
    assert_reads(path, values, "chunked" if filters else "contiguous")


def test_compact_storage(tmp_path):
    properties = new_properties()
    properties.set_layout(h5py.h5d.COMPACT)
    assert_reads(create(tmp_path / "a.h5", properties), VALUES, "h5py")


def test_n_bit_integers_are_not_taken_for_plain_ones(tmp_path):
    twelve_bits = h5py.h5t.STD_I16LE.copy()
    twelve_bits.set_precision(12)
    twelve_bits.set_offset(3)
    packed = new_properties((2, 3, 4))
    packed.set_filter(h5py.h5z.FILTER_NBIT)
    for name, properties in (("a.h5", new_properties()), ("b.h5", packed)):
        assert_reads(create(tmp_path / name, properties, stored_type=twelve_bits), VALUES, "h5py")


def test_bfloat16_is_not_taken_for_float16(tmp_path):
    bfloat16 = h5py.h5t.IEEE_F32LE.copy()
    bfloat16.set_fields(15, 7, 8, 0, 7)
    bfloat16.set_precision(16)
    bfloat16.set_size(2)
    values = (VALUES % 128).astype("f4")
    path = create(tmp_path / "a.h5", new_properties(), stored_type=bfloat16, values=values)
    assert_reads(path, values, "h5py")


def test_external_storage_and_its_loss(tmp_path):
    raw = tmp_path / "raw.bin"
    path = write(tmp_path / "a.h5", {"v": VALUES}, external=[(str(raw), 16, VALUES.nbytes)])
    assert_reads(path, VALUES, "h5py")
    raw.write_bytes(raw.read_bytes()[:-8])
    with pytest.raises(DataError, match="raw.bin, which is missing or shorter"):
        describe_stored(path)


@pytest.mark.parametrize("storage", [{}, {"chunks": (2, 3, 4)}], ids=["contiguous", "chunked"])
def test_offsets_behind_links_are_into_the_other_file(tmp_path, storage):
    write(tmp_path / "home.h5", {"padding": np.ones((9, 9, 9)), "real": VALUES}, **storage)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["decoy"] = np.zeros(10_000)
        file["outside"] = h5py.ExternalLink("home.h5", "/")
        file["v"] = h5py.SoftLink("/outside/real")
    assert_reads(tmp_path / "a.h5", VALUES, "chunked" if storage else "contiguous")


@pytest.mark.parametrize("storage", [{}, {"chunks": (2, 3, 4), "compression": "gzip"}], ids=str)
def test_a_user_block(tmp_path, storage):
    with h5py.File(tmp_path / "a.h5", "w", userblock_size=1024) as file:
        file.create_dataset("v", data=VALUES, **storage)
        file.create_dataset("unwritten", (5, 6), "i4", fillvalue=7, **dict.fromkeys(storage, True))
    assert_reads(tmp_path / "a.h5", VALUES)
    assert_reads(tmp_path / "a.h5", np.full((5, 6), 7), name="unwritten")


def test_one_unlimited_axis_that_is_not_the_first(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w", libver="latest") as file:
        file.create_dataset("v", data=VALUES, chunks=(2, 3, 4), maxshape=(7, None, 9))
    assert_reads(tmp_path / "a.h5", VALUES, "h5py")


@pytest.mark.parametrize("compression", [None, "gzip", "lzf"])
@pytest.mark.parametrize("fill_time", ["ifset", "never"])
def test_missing_chunks_hold_the_fill_value(tmp_path, compression, fill_time):
    expected = np.full((6, 6), -5, ">i2")
    expected[2:4, :3] = 1
    storage = {"chunks": (2, 3), "compression": compression, "fill_time": fill_time}
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("v", (6, 6), ">i2", fillvalue=-5, **storage)[2:4, :3] = 1
    assert_reads(tmp_path / "a.h5", expected)


def test_a_dataset_that_was_shrunk(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("v", data=VALUES, chunks=(2, 3, 4)).resize((3, 4, 5))
    assert_reads(tmp_path / "a.h5", VALUES[:3, :4, :5], "chunked")


@pytest.mark.parametrize("compression", [None, "lzf"])
def test_more_chunks_than_the_kernel_takes_at_once(tmp_path, compression):
    values = noise((110, 10, 18), "i2")
    path = write(tmp_path / "a.h5", {"v": values}, chunks=(1, 1, 2), compression=compression)
    assert_reads(path, values, "chunked")


def test_a_column_that_spans_more_than_one_system_call_takes(tmp_path):
    values = noise((3000, 2, 3000), "u1")
    array = describe_stored(write(tmp_path / "a.h5", {"v": values}))
    window = (range(3000), range(1), range(5, 9))
    column = read_hyperslab(reader_of(array, mmap=False), array, window)
    assert np.array_equal(column, values[:, :1, 5:9])


def test_large_strided_windows_at_any_alignment(tmp_path):
    values = noise((3, 100, 100, 160), "f4")
    storage = describe_stored(write(tmp_path / "a.h5", {"v": values}))
    window = (range(3), range(3, 99), range(1, 97), range(7, 71))
    size = 3 * 96 * 96 * 64
    for shift in range(17):  # through a whole cache line
        out = np.zeros(size + 17, "f4")[shift : shift + size]
        reader_of(storage).read_cells(0, window, out.reshape(3, 96, 96, 64))
        assert np.array_equal(out, values[as_slices(window)].ravel())


def read_with_h5py(dataset):
    """The dataset's values as h5py reads them, or None where it gives no real numbers."""
    try:
        if dataset.dtype.kind not in "biuf" or dataset.shape is None:
            return None
        values = np.zeros(dataset.shape, dataset.dtype)
        if dataset.id.get_create_plist().fill_value_defined():
            values[...] = dataset.fillvalue
        if values.size:
            dataset.read_direct(values)
    except LIBRARY_ERRORS:
        return None
    return values


def read_all_with_h5py(path):
    """Give `read_with_h5py` of each small dataset by name, and the names of the virtual ones."""
    values = {}
    virtual_names = set()
    try:
        with h5py.File(path) as file:
            for name in list_paths(file):
                dataset = follow_link(file, name)
                if not isinstance(dataset, h5py.Dataset):
                    continue
                if (dataset.size or 0) < 2**24:
                    values[name] = read_with_h5py(dataset)
                if dataset.is_virtual:
                    virtual_names.add(name)
    except LIBRARY_ERRORS:  # then any name must be refused
        return {"v": None}, set()
    return values, virtual_names


@pytest.mark.slow
def test_other_projects_files(real_data, monkeypatch):
    pytest.importorskip("hdf5plugin")
    compared = 0
    refused = 0
    for path in sorted((real_data / "hdf5-samples").glob("*/*")):
        monkeypatch.chdir(path.parent)  # external storage is found from here
        expected, virtual_names = read_all_with_h5py(path)
        for name, values in expected.items():
            print(path, name, file=sys.stderr)
            if values is None:
                with pytest.raises((DataError, Unreadable)):
                    array = describe_stored(path, name)
                    read_hyperslab(reader_of(array), array)
                refused += 1
            elif values.size:
                try:
                    assert_reads(path, values, name=name)
                    compared += 1
                except DataError as error:  # a source is missing, so h5py gave fill values
                    assert name in virtual_names
                    assert "its source" in str(error)
    assert compared > 200
    assert refused > 10
