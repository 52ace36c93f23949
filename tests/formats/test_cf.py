"""CF's attributes mean the same in netCDF-4 and in both versions of Zarr."""

import numpy as np
import pytest

from dali_cosmo import DataError, Samples

xr = pytest.importorskip("xarray")
pytest.importorskip("zarr")
pytestmark = pytest.mark.filterwarnings("ignore::zarr.errors.ZarrUserWarning")

HOURS = {"units": "hours since 2000-01-01"}


@pytest.fixture(params=["netcdf", "zarr 2", "zarr 3"])
def save(request, tmp_path):
    """A function that saves one of xarray's data sets in the format, and gives its path."""

    def save_as(name, data):
        if request.param == "netcdf":
            path = tmp_path / f"{name}.nc"
            data.to_netcdf(path)
        else:
            path = tmp_path / f"{name}.zarr"
            data.to_zarr(path, zarr_format=int(request.param[-1]))
        return path

    return save_as


def test_an_auxiliary_time_shows_a_gap(save):
    frames = np.arange(5, dtype="f4").repeat(2).reshape(5, 2)
    valid_time = ("step", [0, 6, 12, 48, 54], HOURS)
    data = xr.Dataset({"v": (("step", "x"), frames)}, {"valid_time": valid_time})
    field = {"dataset": "v", "axes": "tx", "frames": [0, 2]}
    with pytest.warns(UserWarning, match="span a gap"):
        samples = Samples({"files": save("a", data), "fields": {"f": field}})
    assert [sample["f"][:, 0].tolist() for sample in samples] == [[0, 1], [1, 2], [3, 4]]


def test_an_auxiliary_latitude_shows_a_reversed_axis(save):
    def maps(latitudes):
        return xr.Dataset({"v": (("y", "x"), np.ones((3, 2)))}, {"lat": ("y", latitudes)})

    files = [save("a", maps([10.0, 20.0, 30.0])), save("b", maps([30.0, 20.0, 10.0]))]
    with pytest.raises(DataError, match="reversed on y"):
        Samples({"files": files, "fields": {"f": {"dataset": "v", "axes": "yx"}}})


def test_bounds_have_the_units_of_their_coordinate(save):
    def day(number):
        attributes = {"units": f"hours since 2000-01-0{number}", "bounds": "edges"}
        variables = {"v": (("time", "x"), np.ones((1, 2))), "edges": (("time", "ends"), [[0, 6]])}
        return save(f"day{number}", xr.Dataset(variables, {"time": ("time", [3], attributes)}))

    spec = {
        "files": [day(1), day(2)],
        "fields": {"f": {"dataset": "v", "axes": "tx", "frames": 0}},
        "labels": {"edges": {"dataset": "edges", "axes": "tc", "frames": 0}},
    }
    assert [sample["edges"].tolist() for sample in Samples(spec)] == [[0, 6], [24, 30]]
