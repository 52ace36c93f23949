"""Attributes and fill values that would make true values missing, or other numbers."""

import json
import logging
import shutil
import zlib

import h5py
import numpy as np
import pytest
from support import one_epoch, save_spec, write

from dali_cosmo import DataError, Samples
from dali_cosmo.torch import Loader

xr = pytest.importorskip("xarray")
zarr = pytest.importorskip("zarr")
numcodecs = pytest.importorskip("numcodecs")
pytestmark = pytest.mark.filterwarnings("ignore:.*(Zarr format 3|not currently part)")

ROWS = {"x": {"dataset": "v", "axes": "nx"}}


def with_attributes(folder, stored, **attributes):
    """Write one dataset, and give a spec that reads it both as the field x and as the label y."""
    with h5py.File(folder / "a.h5", "w") as file:
        file["v"] = stored
        file["v"].attrs.update(attributes)
    return {"files": folder / "a.h5", "fields": ROWS, "labels": {"y": {"dataset": "v"}}}


def assert_gives(spec, expected, framework="torch", **engine):
    out = one_epoch(framework, spec, 2, ["x", "y"], train=False, **engine)
    for name in "xy":
        np.testing.assert_allclose(out[name], expected, rtol=1e-6, atol=1e-4)


@pytest.mark.parametrize(
    "bounds",
    [
        {"valid_range": np.float32([150, 350])},
        {"valid_range": np.float32([185.16, 331.16])},
        {"valid_min": 150.0, "valid_max": 350.0},
        {"valid_range": np.int16([-32000, -12000])},
        {"valid_range": [-32000.0, -12000.0]},
    ],
    ids=str,
)
def test_a_valid_range_in_physical_or_packed_units(tmp_path, framework, engine, bounds):
    stored = np.int16([[-20000, -18000], [-15000, 30000]])
    packing = {"scale_factor": np.float32(0.01), "add_offset": np.float32(477.66)}
    spec = with_attributes(tmp_path, stored, **packing, **bounds)
    is_packed = np.min(bounds.get("valid_range", 0)) < 0
    last = np.nan if is_packed else 777.66
    assert_gives(spec, [[277.66, 297.66], [327.66, last]], framework, **engine)


@pytest.mark.parametrize("copy", ["zarr 2", "zarr 3", "netcdf"])
def test_an_unpacked_copy_that_keeps_the_packed_range(tmp_path, engine, copy):
    attributes = {"scale_factor": 0.01, "add_offset": 280.0, "valid_range": np.int16([-200, 200])}
    packed = xr.Dataset({"v": (("n", "x"), np.int16([[-100, 0], [50, 200]]), attributes)})
    data = xr.decode_cf(packed).drop_encoding()
    if copy == "netcdf":
        path = tmp_path / "a.nc"
        data.to_netcdf(path)
    else:
        path = tmp_path / "a.zarr"
        data.to_zarr(path, zarr_format=int(copy[-1]))
    spec = {"files": path, "fields": ROWS, "labels": {"y": {"dataset": "v"}}}
    assert_gives(spec, [[279, 280], [280.5, 282]], **engine)


@pytest.mark.parametrize(
    "attributes, expected",
    [
        ({}, [[0, 1], [2, 0]]),
        ({"scale_factor": 2}, [[np.nan, 2], [4, np.nan]]),
        ({"_FillValue": 0}, [[np.nan, 1], [2, np.nan]]),
        ({"_FillValue": 2}, [[0, 1], [np.nan, 0]]),
    ],
    ids=str,
)
def test_the_default_fill_value_of_zarr_2(tmp_path, engine, attributes, expected):
    attributes = {"_ARRAY_DIMENSIONS": ["n", "x"], **attributes}
    stored = {"data": np.int16([[0, 1], [2, 0]]), "fill_value": 0, "zarr_format": 2}
    zarr.create_array(tmp_path / "a.zarr", name="v", attributes=attributes, **stored)
    spec = {"files": tmp_path / "a.zarr", "fields": ROWS, "labels": {"y": {"dataset": "v"}}}
    assert_gives(spec, expected, **engine)


@pytest.mark.parametrize("dtype", ["f4", "f8", "i2"])
def test_zarr_as_netcdf_c_shuffles_it(tmp_path, engine, dtype):
    values = (np.arange(8).reshape(4, 2) * 100.1).astype(dtype)
    store = tmp_path / "a.zarr"
    (store / "v").mkdir(parents=True)
    (store / ".zgroup").write_text('{"zarr_format": 2}')
    metadata = {
        "zarr_format": 2,
        "shape": [4, 2],
        "chunks": [4, 2],
        "dtype": values.dtype.str,
        "fill_value": None,
        "order": "C",
        "compressor": {"id": "zlib", "level": 4},
        "filters": [{"id": "shuffle", "elementsize": 0}],
    }
    (store / "v/.zarray").write_text(json.dumps(metadata))
    shuffled = values.view("u1").reshape(values.size, values.itemsize).T.tobytes()
    (store / "v/0.0").write_bytes(zlib.compress(shuffled))
    spec = {"files": store, "fields": ROWS, "labels": {"y": {"dataset": "v"}}}
    assert_gives(spec, values, **engine)


def test_unsigned_bytes_that_stand_for_signed_ones(tmp_path, framework, engine):
    attributes = {"_Unsigned": "false", "scale_factor": 0.01, "_FillValue": np.uint8(128)}
    spec = with_attributes(tmp_path, np.uint8([[200, 100], [128, 255]]), **attributes)
    assert_gives(spec, [[-0.56, 1], [np.nan, -0.01]], framework, **engine)


@pytest.mark.parametrize("steps", [[], [{"fill_nan": 0}]], ids=str)
@pytest.mark.parametrize(
    "attributes, cause",
    [
        ({"valid_range": [0.0, 100.0]}, "the stored 280 lies outside `valid_range`, 0 to 100"),
        ({"valid_min": 0.0, "valid_max": 1.0}, "outside `valid_max`"),
        ({"missing_value": 280.0, "valid_min": 0.0}, "280 is what `missing_value` calls missing"),
    ],
)
def test_check_names_what_makes_a_whole_dataset_missing(tmp_path, cli, attributes, cause, steps):
    path = with_attributes(tmp_path, np.full((3, 4), 280, "f4"), **attributes)["files"]
    with h5py.File(path, "r+") as file:
        file["good"] = np.ones((3, 4))
    fields = {"x": {"dataset": ["good", "v"], "axes": "nx", "normalize": steps}}
    [warning] = cli("check", save_spec(tmp_path, files=path, fields=fields), "--json")["warnings"]
    assert cause in warning
    assert "every value of v" in warning
    assert "fill_nan" not in warning


@pytest.mark.parametrize("codec", ["Zlib", "LZMA", "BZ2", "GZip", "Zstd"])
def test_a_cut_chunk_that_zarr_python_decodes(tmp_path, codec):
    stored = {"filters": [numcodecs.Delta("i4")], "compressors": getattr(numcodecs, codec)()}
    values = np.arange(1, 257, dtype="i4").reshape(4, 64)
    zarr.create_array(tmp_path / "a.zarr", data=values, chunks=(1, 64), zarr_format=2, **stored)
    chunk = tmp_path / "a.zarr/2.0"
    chunk.write_bytes(chunk.read_bytes()[:-9])
    spec = {"files": tmp_path / "a.zarr", "fields": {"x": {"axes": "nx"}}}
    with pytest.raises(DataError, match="row 2: a chunk cannot be decoded"):
        Samples(spec)[2]
    out = one_epoch("torch", spec, 4, ["x"], train=False, skip_errors=1)
    assert out["valid"].tolist() == [True, True, False, True]


@pytest.mark.parametrize("dataset, output", [("v", "x"), ("y", "y")], ids=["field", "label"])
def test_absent_zarr_chunks_are_reported_once(tmp_path, caplog, dataset, output):
    store = tmp_path / "a.zarr"
    zarr.create_array(store, name="v", data=np.ones((6, 2)), chunks=(1, 2), zarr_format=2)
    zarr.create_array(store, name="y", data=np.ones(6), chunks=(1,), zarr_format=2)
    for chunk in (store / dataset).glob("[24]*"):
        chunk.unlink()
    spec = {"files": store, "fields": ROWS, "labels": {"y": {"dataset": "y"}}}
    with caplog.at_level(logging.WARNING), Loader(spec, 6, train=False, device="cpu") as loader:
        [batch] = list(loader)
        list(loader)  # a second epoch must not warn again
    assert batch[output].reshape(6, -1)[:, 0].tolist() == [1, 1, 0, 1, 0, 1]
    [record] = caplog.records
    assert f"a.zarr/{dataset}/" in record.message
    assert "incomplete copy" in record.message


@pytest.mark.parametrize("chunks, mmap", [((1, 2), True), ((1, 2), False), (None, True)])
def test_what_hdf5_never_wrote_is_reported_once(tmp_path, caplog, chunks, mmap):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("v", (4, 2), "f4", chunks=chunks)
        if chunks:
            file["v"][:3] = 1
    spec = {"files": tmp_path / "a.h5", "fields": ROWS}
    for _ in range(2):
        assert one_epoch("torch", spec, 2, ["x"], train=False, mmap=mmap)["x"][3, 0] == 0
    [record] = caplog.records
    assert "A chunk of v in" in record.message


def test_an_unrelated_array_of_objects_is_passed_over(tmp_path, cli):
    group = zarr.open_group(tmp_path / "a.zarr", zarr_format=2)
    for name in ("run1", "run2", "notes"):
        group.create_array(name, data=np.ones((4, 4), "f4"), compressors=None)
    metadata = tmp_path / "a.zarr/notes/.zarray"
    objects = {"dtype": "|O", "filters": [{"id": "pickle", "protocol": 5}], "fill_value": None}
    metadata.write_text(json.dumps(json.loads(metadata.read_text()) | objects))
    spec = {"files": tmp_path / "a.zarr", "match": r"run(?P<n>\d)"}
    assert len(Samples(spec | {"fields": {"x": {"dataset": "run{n}", "axes": "xy"}}})) == 2
    assert "Python objects" in cli("inspect", tmp_path / "a.zarr").out
    with pytest.raises(DataError, match="notes holds Python objects"):
        Samples({"files": spec["files"], "fields": {"x": {"dataset": "notes", "axes": "xy"}}})


def test_a_transpose_before_sharding_is_read_or_named(tmp_path):
    tensorstore = pytest.importorskip("tensorstore")
    values = np.arange(4 * 6 * 8, dtype="f4").reshape(4, 6, 8)

    def write_store(shard, transposed_chunk):
        shutil.rmtree(tmp_path / "a.zarr", ignore_errors=True)
        codecs = [
            {"name": "transpose", "configuration": {"order": [2, 1, 0]}},
            {"name": "sharding_indexed", "configuration": {"chunk_shape": transposed_chunk}},
        ]
        grid = {"name": "regular", "configuration": {"chunk_shape": shard}}
        metadata = {"shape": values.shape, "data_type": "float32", "chunk_grid": grid}
        where = {"driver": "zarr3", "kvstore": f"file://{tmp_path}/a.zarr"}
        array = tensorstore.open(where | {"metadata": metadata | {"codecs": codecs}}, create=True)
        array.result().write(values).result()
        return {"files": tmp_path / "a.zarr", "fields": {"x": {"axes": "nxy"}}}

    for shapes in ([[4, 4, 4], [4, 2, 1]], [[2, 6, 8], [2, 3, 2]], [[4, 6, 8], [4, 2, 2]]):
        samples = Samples(write_store(*shapes))
        assert np.array_equal([sample["x"] for sample in samples], values)
    with pytest.raises(DataError, match="has a transpose codec before its sharding"):
        Samples(write_store([2, 6, 8], [4, 3, 1]))


@pytest.mark.parametrize("name", ["a.h5", "a.nc", "a.zarr"])
def test_a_file_of_one_dataset_needs_no_name(tmp_path, name):
    values = np.arange(6, dtype="f4").reshape(3, 2)
    path = tmp_path / name
    data = xr.Dataset({"v": (("n", "x"), values)}, {"x": [0.5, 1.5]})
    if name == "a.h5":
        write(path, {"deep/down/v": values})
    elif name == "a.nc":
        data.to_netcdf(path)
    else:
        data.to_zarr(path)
    spec = {"files": path, "fields": {"x": {"axes": "nx"}}, "labels": {"y": {"file": path}}}
    assert_gives(spec, values)
    with pytest.raises(DataError, match="must name a `dataset`. Choose from: u, v"):
        Samples(spec | {"files": write(tmp_path / "b.h5", {"u": values, "v": values})})
