"""Packed and missing values against netCDF4-python, on files that it wrote."""

import os
import warnings
from unittest import mock

import numpy as np
import pytest
from support import close, one_epoch, save_spec

from dali_cosmo import DataError, Samples

with mock.patch.dict(os.environ):  # it sets HDF5_PLUGIN_PATH, which other tests need unset
    netCDF4 = pytest.importorskip("netCDF4")

i2 = np.int16
f4 = np.float32
# For each variable: its type, the options of `createVariable`, and its attributes.
CASES = {
    "packed": ("i2", {}, {"scale_factor": 0.01, "add_offset": 280}),
    "packed in float32": ("i2", {"fill_value": 9}, {"scale_factor": f4(0.5), "add_offset": f4(3)}),
    "big-endian": (">i2", {"endian": "big"}, {"scale_factor": 2.0, "valid_min": i2(5)}),
    "compressed": ("i2", {"zlib": True, "chunksizes": (2, 3)}, {"add_offset": -4.5}),
    "valid range": ("u1", {}, {"scale_factor": 0.1, "valid_range": np.uint8([2, 100])}),
    "range before ends": ("i4", {}, {"valid_range": [5, 120], "valid_max": 10}),
    "range in other units": ("i2", {}, {"scale_factor": 0.1, "valid_range": f4([0.5, 9.5])}),
    "float ends": ("f4", {}, {"valid_min": f4(0.5), "valid_max": f4(100)}),
    "several missing": ("i2", {"fill_value": 1}, {"missing_value": i2([9, 100, 127])}),
    "missing and default": ("f4", {}, {"missing_value": f4(9)}),
    "fill is NaN": ("f4", {"fill_value": np.nan}, {}),
    "unsigned": ("i1", {"fill_value": -1}, {"_Unsigned": "true", "valid_range": np.int8([1, -2])}),
    "unsigned default": ("i2", {}, {"_Unsigned": "true"}),
    "byte without filling": ("u1", {"fill_value": False}, {}),
    "short without filling": ("u2", {"fill_value": False}, {}),
}
for dtype in ("i1", "u1", "u2", "i4", "u4", "i8", "u8", "f4", "f8"):
    CASES[f"default {dtype}"] = (dtype, {}, {})


def write_cases(path):
    """Write all the cases, and give what netCDF4-python reads for each.

    Row 2 is left unwritten wherever netCDF fills it.
    """
    with netCDF4.Dataset(path, "w") as file:
        file.createDimension("sample", 3)
        file.createDimension("x", 8)
        for name, (dtype, options, attributes) in CASES.items():
            variable = file.createVariable(name, dtype, ("sample", "x"), **options)
            variable.setncatts(attributes)
            variable.set_auto_maskandscale(False)
            rows = 3 if options.get("fill_value") is False else 2
            variable[:rows] = np.array([0, 1, 9, 100, 101, 127, -2, -1]).astype(dtype)
    with netCDF4.Dataset(path) as file, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return {name: file[name][:].astype("f8").filled(np.nan) for name in CASES}


@pytest.mark.parametrize("options", [{}, {"mmap": False}, {"cache": "ram"}], ids=str)
def test_fields_and_labels_equal_netcdf4s(tmp_path, engine, options):
    expected = write_cases(tmp_path / "a.nc")
    spec = {
        "files": tmp_path / "a.nc",
        "fields": {name: {"dataset": name, "axes": "nx"} for name in CASES},
        "labels": {f"{name} label": {"dataset": name, "dtype": "float64"} for name in CASES},
    }
    names = [*spec["fields"], *spec["labels"]]
    out = one_epoch("torch", spec, 3, names, train=False, **engine, **options)
    for name in names:
        case = name.removesuffix(" label")
        np.testing.assert_allclose(out[name], expected[case], rtol=2e-7, err_msg=name)
    assert np.isnan(out["packed"][2]).all()
    assert out["packed"][0, 3] == 281


def test_unwritten_cells_are_left_out_of_stats_and_listed_by_check(cli, tmp_path):
    expected = write_cases(tmp_path / "a.nc")["packed"]
    fields = {"f": {"dataset": "packed", "axes": "nx"}}
    spec = save_spec(tmp_path, files=tmp_path / "a.nc", fields=fields)
    stats = cli("stats", spec, "--json")["f"]
    assert stats["mean"] == pytest.approx([np.nanmean(expected)])
    assert stats["not_finite"] == [8]
    report = cli("check", spec, "--deep", "--json", code=1)
    assert [bad["index"] for bad in report["bad_samples"]] == [2]


def test_integers_stay_integers_where_they_can(tmp_path):
    write_cases(tmp_path / "a.nc")

    def last(kind, name, **keys):
        """Give the unwritten row of a variable, read as one of the "fields" or the "labels"."""
        spec = {
            "files": tmp_path / "a.nc",
            "fields": {"x": {"dataset": "default f4", "axes": "nx"}},
        }
        axes = "nx" if kind == "fields" else "nc"
        spec[kind] = {"y": {"dataset": name, "axes": axes, **keys}}
        return Samples(spec)[-1]["y"]

    for kind in ("fields", "labels"):
        assert last(kind, "several missing", dtype="int16").tolist() == [1] * 8
        assert last(kind, "unsigned", dtype="uint8").tolist() == [255] * 8
        assert last(kind, "packed", unpack=False).tolist() == [-32767] * 8
    assert last("labels", "default i4").dtype == "float32"
    assert last("labels", "default i4", keep=[-5, 200]).dtype == "int64"
    assert last("labels", "default u1").dtype == "int64"
    close(last("fields", "packed in float32", dtype="int16"), np.full(8, 9))
    spec = {"files": tmp_path / "a.nc", "fields": {"x": {"dataset": "packed", "axes": "nx"}}}
    spec["fields"]["x"]["dtype"] = "int16"
    with pytest.raises(DataError, match="row 0: holds 280.01.*, which is no int16"):
        Samples(spec)[0]


def write_map(path, dimensions=("time", "lat", "lon"), **coordinates):
    with netCDF4.Dataset(path, "w") as file:
        for name in dimensions:
            file.createDimension(name, 4)
        for name, values in coordinates.items():
            file.createVariable(name, "f8", (name,))[:] = values
        file.createVariable("v", "f4", dimensions)[:] = 1
    return path


@pytest.mark.parametrize(
    "first, other, message",
    [
        (
            {},
            {"dimensions": ("time", "lon", "lat")},
            r"\(time, lon, lat\), but .*\(time, lat, lon\)",
        ),
        ({"lat": range(4)}, {"lat": range(4, 0, -1)}, "lat falls for v in .*b.nc, but lat rises"),
    ],
    ids=["without", "with"],
)
def test_dimensions_are_known_with_or_without_coordinates(tmp_path, first, other, message):
    files = [write_map(tmp_path / "a.nc", **first), write_map(tmp_path / "b.nc", **other)]
    with pytest.raises(DataError, match=message):
        Samples({"files": files, "fields": {"f": {"dataset": "v", "axes": "tyx"}}})


def test_inspect_finds_the_data_among_nemos_coordinates(cli, tmp_path):
    sizes = {"time_counter": 2, "y": 20, "x": 24, "nvertex": 4, "axis_nbounds": 2}
    with netCDF4.Dataset(tmp_path / "nemo.nc", "w") as file:
        for name, size in sizes.items():
            file.createDimension(name, size)
        for name in ("lat", "lon"):
            file.createVariable(f"nav_{name}", "f4", ("y", "x")).bounds = f"bounds_{name}"
            file.createVariable(f"bounds_{name}", "f4", ("y", "x", "nvertex"))[:] = 1
        for name in ("time_counter", "time_centered"):
            time = file.createVariable(name, "f8", ("time_counter",))
            time.setncatts({"units": "seconds since 1900-01-01", "bounds": f"{name}_bounds"})
            time[:] = 3.7e9 + np.array([1, 61])
            file.createVariable(f"{name}_bounds", "f8", ("time_counter", "axis_nbounds"))[:] = 0
        for name in ("tos", "sos"):
            data = file.createVariable(name, "f4", ("time_counter", "y", "x"))
            data.coordinates = "time_centered nav_lat nav_lon"
            data[:] = 1
    keys = cli("inspect", tmp_path, "--spec", "--json")
    assert keys["fields"] == {
        name: {"dataset": name, "axes": "tyx", "frames": 0} for name in ("sos", "tos")
    }
    assert Samples(keys)[1]["time_counter"] == 3_700_000_061
