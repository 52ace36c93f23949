"""Stores that xarray wrote: their values, what they declare, and the commands."""

import numpy as np
import pytest
import yaml
from support import noise, one_epoch, save_spec

from dali_cosmo import DataError, Samples

zarr = pytest.importorskip("zarr")
pytestmark = pytest.mark.filterwarnings("ignore::zarr.errors.ZarrUserWarning")


def write_weather(
    path,
    version,
    hours=(0, 6, 12, 18, 24, 30),
    latitudes=(60, 30, 0, -30),
    units="K",
    order=("time", "lat", "lon"),
):
    """Write the same maps, with one missing cell, packed as `t2m` and as floats in `plain`."""
    xarray = pytest.importorskip("xarray")
    values = noise((len(hours), 4, 8), "f4", seed=hours[0]) + 200
    values[1, 2, 3] = np.nan
    coordinates = {
        "time": np.datetime64("2020-01-01", "ns") + np.array(hours, "m8[h]"),
        "lat": list(latitudes),
        "lon": 45.0 * np.arange(8),
    }
    variable = (tuple(coordinates), values, {"units": units})
    data = xarray.Dataset(
        {"t2m": variable, "plain": variable}, coordinates, {"co2": 400 + hours[0]}
    )
    packing = {"dtype": "i2", "scale_factor": 0.01, "add_offset": 250.0, "_FillValue": -32768}
    encoding = {"t2m": packing | {"chunks": (2, 4, 8)}, "plain": {"_FillValue": -999.0}}
    data.transpose(*order).to_zarr(path, zarr_format=version, encoding=encoding)
    field = {"axes": "tyx", "frames": [0, 2]}
    return {"files": path, "fields": {name: field | {"dataset": name} for name in data}}


@pytest.mark.parametrize("version", [2, 3])
def test_values_and_labels_equal_xarrays(tmp_path, version, engine):
    spec = write_weather(tmp_path / "a.zarr", version)
    by_xarray = pytest.importorskip("xarray").open_zarr(tmp_path / "a.zarr", decode_times=False)
    spec["labels"] = {
        "time": {"dataset": "time", "axes": "t", "frames": 1},
        "co2": {"attribute": "co2"},
    }
    epoch = one_epoch("torch", spec, 5, [*spec["fields"], "time", "co2"], **engine)
    for name in spec["fields"]:
        wanted = by_xarray[name].values[epoch["index"][:, None] + [0, 1]]
        assert np.isnan(wanted).sum() == 2
        np.testing.assert_allclose(epoch[name], wanted, rtol=1e-7)
    assert (epoch["time"] == by_xarray["time"].values[epoch["index"] + 1]).all()
    assert (epoch["co2"] == 400).all()


def test_a_fill_value_is_missing_only_where_xarray_would_say_so(tmp_path):
    zarr.create_array(tmp_path / "a.zarr", data=np.arange(4.0), fill_value=0, zarr_format=2)
    assert Samples({"files": tmp_path / "a.zarr", "fields": {"x": {"axes": "x"}}})[0]["x"][0] == 0


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"order": ["time", "lon", "lat"]}, "transposed"),
        ({"latitudes": (-30, 0, 30, 60)}, "reversed on y"),
        ({"units": "degC"}, "is in 'degC'"),
    ],
)
def test_stores_that_declare_other_things_are_refused(tmp_path, version, other, message):
    spec = write_weather(tmp_path / "a.zarr", version)
    write_weather(tmp_path / "b.zarr", version, **other)
    with pytest.raises(DataError, match=message):
        Samples(spec | {"files": tmp_path / "*.zarr", "crop": 2})


def test_gaps_within_and_between_joined_stores(tmp_path):
    write_weather(tmp_path / "1.zarr", 2, hours=(0, 6, 12, 30, 36))
    spec = write_weather(tmp_path / "2.zarr", 3, hours=(42, 48))
    spec |= {"files": tmp_path / "{n}.zarr", "join": {"t": "n"}}
    spec["labels"] = {"time": {"dataset": "time", "axes": "t", "frames": 0}}
    with pytest.warns(UserWarning, match="1 of the 6 windows"):
        assert [sample["time"] for sample in Samples(spec)] == [0, 6, 30, 36, 42]


@pytest.mark.parametrize("version", [2, 3])
def test_from_a_folder_of_stores_through_every_command(tmp_path, cli, version):
    for year in range(2):
        hours = [hour + year for hour in (0, 6, 12)]
        write_weather(tmp_path / "data" / f"{year}.zarr", version, hours)
    assert "(3, 4, 8)" in cli("inspect", tmp_path / "data").out
    keys = yaml.safe_load(cli("inspect", tmp_path / "data", "--spec").out)
    assert {field["axes"] for field in keys["fields"].values()} == {"tyx"}
    assert "co2" in keys["labels"]
    spec = save_spec(tmp_path, **keys)
    assert cli("check", spec, "--json")["splits"]["train"]["samples"] == 6
    assert 200 < cli("stats", spec, "--json")["t2m"]["mean"][0] < 300
    assert cli("bench", spec, "--seconds=0.01", "--json")["samples_per_second"] > 0
    cli("preview", spec, "-o", tmp_path / "a.png")


def test_inspect_takes_one_array_and_check_counts_absent_chunks(tmp_path, cli):
    keys = {"shape": (6, 16, 16), "chunks": (1, 16, 16), "dimension_names": ["sample", "y", "x"]}
    zarr.create_array(tmp_path / "maps.zarr", dtype="f4", **keys)[:4] = noise((4, 16, 16), "f4")
    guessed = yaml.safe_load(cli("inspect", tmp_path / "maps.zarr", "--spec").out)
    assert list(guessed["fields"].values()) == [{"axes": "nyx"}]
    [warning] = cli("check", save_spec(tmp_path, **guessed), "--deep", "--json")["warnings"]
    assert "2 of the 6 files" in warning
    assert Samples(guessed)[5]["x"].sum() == 0
