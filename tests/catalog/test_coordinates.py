"""The files' coordinates decide what may be paired, put in one window, wrapped or mirrored."""

import warnings

import h5py
import numpy as np
import pytest
from support import one_epoch, with_dimensions, write

from dali_cosmo import DataError, Samples, SpecError
from dali_cosmo.torch import Loader

xr = pytest.importorskip("xarray")
zarr = pytest.importorskip("zarr")
pytestmark = pytest.mark.filterwarnings("ignore:.*(Zarr format 3|not currently part|data type)")

HOURS = {"units": "hours since 2000-01-01"}
EAST = {"units": "degrees_east"}
LAT = [0.0, 1, 2]
LON = [0.0, 1, 2, 3]
TWO_FRAMES = [0, 2]


class Store:
    """Writes files with xarray into one folder, as netCDF or as Zarr."""

    def __init__(self, folder, suffix):
        self.folder = folder
        self.suffix = suffix

    def path(self, name):
        return str(self.folder / f"{name}.{self.suffix}")

    def save(self, name, dataset):
        if self.suffix == "zarr":
            dataset.to_zarr(self.path(name), mode="w")
        else:
            dataset.to_netcdf(self.path(name))
        return self.path(name)

    def write(self, name, auxiliary=None, values=None, **dimensions):
        """Write a variable v, with zeros unless it has `values`.

        Each dimension is given its coordinate: values, (values, attributes), or None for two cells
        without any. `auxiliary` has further coordinates, as xarray takes them.
        """
        shape = []
        coordinates = {}
        for dimension, coordinate in dimensions.items():
            if coordinate is None:
                shape.append(2)
                continue
            if not isinstance(coordinate, tuple):
                coordinate = (coordinate, {})
            shape.append(len(coordinate[0]))
            coordinates[dimension] = (dimension, *coordinate)
        if values is None:
            values = np.zeros(shape)
        variable = (list(dimensions), np.asarray(values, "f4"))
        return self.save(name, xr.Dataset({"v": variable}, coordinates | (auxiliary or {})))


@pytest.fixture(params=["nc", "zarr"])
def store(request, tmp_path):
    return Store(tmp_path, request.param)


def grid(**changes):
    """Give the arguments of `Store.write` for four frames of a small map."""
    return {"time": ([0, 6, 12, 18], HOURS), "lat": LAT, "lon": (LON, EAST)} | changes


def snapshot(hour, **changes):
    """Give the arguments of `Store.write` for a map that holds its time as a single value."""
    return {"lat": LAT, "lon": LON, "auxiliary": {"time": ((), hour, HOURS)}} | changes


def write_pair(store, second, axes="tyx", first=None, **second_keys):
    """Make a spec whose field a is in one file, by default `grid()`, and field b in another."""
    fields = {
        "a": {"dataset": "v", "axes": axes},
        "b": {"dataset": "v", "axes": axes, "file": store.write("b", **second), **second_keys},
    }
    return {"files": store.write("a", **(first or grid())), "fields": fields}


def write_join(store, axis, *files, **field_keys):
    """Make a spec that joins the files along an axis."""
    for number, arguments in enumerate(files):
        store.write(f"part{number}", **arguments)
    fields = {"a": {"dataset": "v", "axes": "tyx", **field_keys}}
    return {"files": store.path("part{i}"), "join": {axis: "i"}, "fields": fields}


# The datasets of one sample


@pytest.mark.parametrize("axes", ["tyx", "nyx"])
@pytest.mark.parametrize(
    ("second", "message"),
    [
        (grid(time=([24, 30, 36, 42], HOURS)), "time is 24 hours since .* is 0 hours"),
        (grid(time=([0, 6, 12, 24], HOURS)), "at (frame|row) 3"),
        (grid(time=([0, 6, 12, 18], {"units": "hours since 2000-01-02"})), "2000-01-02"),
        (grid(time=([0, 6, 12, 18], HOURS | {"calendar": "noleap"})), "noleap"),
        (grid(lon=([20.0, 21, 22, 23], EAST)), "lon is 20 degrees_east .* lon is 0"),
        (grid(lon=([0.0, 2, 4, 6], EAST)), "at cell 1 of x"),
        (grid(lat=[1.0, 2, 3]), "at cell 0 of y"),
    ],
)
def test_a_field_from_another_time_or_place_is_refused(store, second, message, axes):
    with pytest.raises(DataError, match=f"{message}.*`align: position` in fields.b") as caught:
        Samples(write_pair(store, second, axes))
    assert store.path("a") in str(caught.value)
    assert store.path("b") in str(caught.value)
    by_position = Samples(write_pair(store, second, axes, align="position"))
    assert by_position[0]["b"].shape[-2:] == (3, 4)


@pytest.mark.parametrize(
    ("second", "keys"),
    [
        (grid(time=([1, 1.25, 1.5, 1.75], {"units": "days since 1999-12-31"})), {}),
        (grid(time=np.datetime64("2000-01-01", "ns") + np.arange(4) * np.timedelta64(6, "h")), {}),
        (grid(time=[0, 1, 2, 3]), {}),
        (grid(lon=([360.0, 361, 362, 363], EAST), lat=np.float32(LAT) + 1e-6), {}),
        (grid(lon=([0.5, 1.5, 2.5, 3.5], EAST)), {}),
        (grid(lat=np.arange(6) / 2 - 0.25, lon=(np.arange(8) / 2 - 0.25, EAST)), {"resolution": 2}),
        (grid(lat=np.arange(6) / 2, lon=(np.arange(8) / 2, EAST)), {"resolution": 2}),
    ],
)
def test_the_same_time_and_place_may_be_written_in_other_ways(store, second, keys):
    assert len(Samples(write_pair(store, second, **keys))) == 1


def test_a_finer_grid_of_another_place_is_refused(store):
    finer = grid(lat=np.arange(6) / 2, lon=(np.arange(8.0), EAST))
    with pytest.raises(DataError, match="of x, lon is"):
        Samples(write_pair(store, finer, resolution=2))


def test_grids_that_only_count_their_cells_are_not_compared(store):
    coarse = {"y": np.arange(4), "x": np.arange(4, dtype="f4")}
    fine = {"y": np.arange(8), "x": np.arange(8, dtype="f4")}
    assert len(Samples(write_pair(store, fine, "yx", first=coarse, resolution=2))) == 1


def test_only_the_region_must_agree_and_an_entry_may_be_excused(store):
    spec = write_pair(store, grid(time=([0, 6, 12, 24], HOURS)))
    assert len(Samples(spec | {"region": {"t": [0, 3]}})) == 1

    entry = {"dataset": "v", "file": store.path("b")}
    spec["fields"] = {"a": {"dataset": ["v", entry], "axes": "tyx"}}
    with pytest.raises(DataError, match="align: position"):
        Samples(spec)
    entry["align"] = "position"
    assert Samples(spec)[0]["a"].shape == (2, 4, 3, 4)


def test_align_changes_no_state(store):
    spec = write_pair(store, grid())
    state = Loader(spec, 1).state_dict()
    spec["fields"]["b"]["align"] = "position"
    Loader(spec, 1).load_state_dict(state)


@pytest.mark.parametrize(
    ("axis", "dimension", "of_field", "of_label"),
    [
        ("t", "time", ([0, 6], HOURS), ([6, 12], HOURS)),
        ("n", "sim", [7, 3], [3, 7]),
        ("n", "sim", ["LH_0", "LH_1"], ["LH_0", "LH_2"]),
    ],
)
def test_a_label_of_other_times_or_runs_is_refused(store, axis, dimension, of_field, of_label):
    label = {"file": store.write("b", **{dimension: of_label}), "dataset": "v", "axes": axis}
    spec = {
        "files": store.write("a", **{dimension: of_field}, x=None),
        "fields": {"a": {"dataset": "v", "axes": f"{axis}x"}},
        "labels": {"y": label},
    }
    with pytest.raises(DataError, match="`align: position` in labels.y"):
        Samples(spec)
    label["align"] = "position"
    assert len(Samples(spec))


def test_a_join_of_other_places_or_times_is_refused(store):
    later = grid(time=([24, 30, 36, 42], HOURS))
    later_elsewhere = later | {"lat": [40.0, 41, 42]}
    with pytest.raises(DataError, match="of y, lat is 40 for v in .*part1.* lat is 0 .*part0"):
        Samples(write_join(store, "t", grid(), later_elsewhere))
    with pytest.raises(DataError, match="of t, time is 24 hours"):
        Samples(write_join(store, "y", grid(), later | {"lat": [3.0, 4, 5]}))
    moving = write_join(store, "t", grid(), later_elsewhere, align="position")
    assert Samples(moving)[0]["a"].shape == (8, 3, 4)


def test_snapshots_that_hold_their_time_as_a_single_value(store):
    with pytest.raises(DataError, match="time is 6 hours"):
        Samples(write_join(store, "y", snapshot(0), snapshot(6, lat=[3.0, 4, 5]), axes="yx"))

    snapshots = [snapshot(hour) for hour in (0, 6, 18, 24)]
    spec = write_join(store, "t", *snapshots, axes="yx", frames=TWO_FRAMES)
    with pytest.warns(UserWarning, match="1 of the 3 windows .* before .*part2"):
        assert len(Samples(spec)) == 2

    for number in range(4):
        store.write(f"target{number}", **snapshot(99))
    spec["fields"]["b"] = spec["fields"]["a"] | {"file": store.path("target{i}")}
    with pytest.raises(DataError, match="time is 99 hours"):
        Samples(spec)


def test_a_virtual_dataset_is_a_join_too(tmp_path):
    def load(second_lat, second_hours):
        layout = h5py.VirtualLayout((4, 3), "f4")
        for number, (lat, hours) in enumerate([(LAT, [0, 6]), (second_lat, second_hours)]):
            with h5py.File(tmp_path / f"{number}.h5", "w") as file:
                file["v"] = np.zeros((2, 3), "f4")
                with_dimensions(file["v"], time=(hours, HOURS["units"]), lat=lat)
                layout[2 * number : 2 * number + 2] = h5py.VirtualSource(file["v"])
        with h5py.File(tmp_path / "all.h5", "w") as file:
            file.create_virtual_dataset("v", layout)
        fields = {"a": {"dataset": "v", "axes": "ty", "frames": TWO_FRAMES}}
        return Samples({"files": tmp_path / "all.h5", "fields": fields})

    with pytest.raises(DataError, match="lat is 40"):
        load([40.0, 41, 42], [12, 18])
    with pytest.warns(UserWarning, match="1 of the 3 windows"):
        load(LAT, [48, 54])


def test_a_forecast_is_compared_by_the_times_for_which_it_is_valid(store):
    def forecast(start):
        steps = np.array([0, 6, 12, 18])
        auxiliary = {"valid_time": ("step", start + steps, HOURS)}
        return {"auxiliary": auxiliary, "step": (steps, {"units": "hours"}), "y": LAT, "x": LON}

    assert len(Samples(write_pair(store, forecast(0)))) == 1
    with pytest.raises(DataError, match="is 24 hours since"):
        Samples(write_pair(store, forecast(24), first=forecast(0)))
    assert len(Samples(write_join(store, "t", forecast(0), forecast(24), frames=TWO_FRAMES))) == 7


def test_a_single_level_must_agree_in_a_join_but_not_between_fields(store):
    at_500 = grid(auxiliary={"level": 500})
    at_850 = grid(auxiliary={"level": 850})
    with pytest.raises(DataError, match="level is 850 .* level is 500"):
        Samples(write_join(store, "t", at_500, at_850))
    assert len(Samples(write_pair(store, at_850, first=at_500))) == 1


def test_a_single_latitude_is_compared_only_with_another_single_one(store):
    with pytest.raises(DataError, match="lat is 40"):
        Samples(write_pair(store, grid(lat=[40.0]), first=grid(lat=[0.0])))
    assert len(Samples(write_pair(store, grid(lat=[40.0])))) == 1


def test_an_auxiliary_coordinate_of_rows_is_compared_with_that_of_the_same_name(store):
    def load(first, second):
        fields = {
            "f": {"dataset": "v", "axes": "nx"},
            "g": {"dataset": "v", "axes": "nx", "file": store.path("b")},
        }
        write_auxiliaries(store, "sample", a=first, b=second)
        return Samples({"files": store.path("a"), "fields": fields})

    assert len(load({"om": [0.1, 0.2]}, {"seed": [7, 9]})) == 2
    with pytest.raises(DataError, match="at row 0 of n, seed is 7"):
        load({"om": [0.1, 0.2], "seed": [9, 7]}, {"seed": [7, 9]})


def write_auxiliaries(store, dimension, **coordinates_by_file):
    """Write files whose first dimension has only auxiliary coordinates."""
    for file, coordinates in coordinates_by_file.items():
        auxiliary = {name: (dimension, values) for name, values in coordinates.items()}
        store.write(file, auxiliary, **{dimension: None}, x=None)


# Channels

NAMES = np.array(["t2m", "u10", "v10"])
SWAPPED_NAMES = NAMES[[0, 2, 1]]
MANY_NAMES = [f"c{number}" for number in range(2000)]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"level": [500, 700, 850]}, {"level": [250, 500, 1000]}),
        ({"level": ([5, 7, 8], {"units": "hPa"})}, {"level": ([5, 7, 8], {"units": "Pa"})}),
        ({"band": NAMES}, {"band": SWAPPED_NAMES}),
        ({"band": NAMES.astype("S")}, {"band": SWAPPED_NAMES.astype("S")}),
        ({"band": NAMES.astype(object)}, {"band": SWAPPED_NAMES.astype(object)}),
        (
            {"band": [0, 1, 2], "auxiliary": {"name": ("band", NAMES)}},
            {"band": [0, 1, 2], "auxiliary": {"name": ("band", NAMES[::-1])}},
        ),
        ({"band": MANY_NAMES}, {"band": MANY_NAMES[-1:] + MANY_NAMES[:-1]}),
    ],
)
def test_channels_that_mean_something_else_are_refused(store, first, second):
    files = [store.write("a", **first, x=None), store.write("b", **second, x=None)]
    fields = {"f": {"dataset": "v", "axes": "cx"}}
    with pytest.raises(DataError, match=r"b\.\w+ has the channels .* but v in .*a\.\w+ has"):
        Samples({"files": files, "fields": fields})
    splits = {"train": {"files": files[0]}, "val": {"files": files[1]}}
    with pytest.raises(DataError, match="has the channels"):
        Samples({"splits": splits, "fields": fields}, "val")


def test_an_auxiliary_coordinate_of_channels_may_differ_if_it_does_not_name_them(store):
    stacked = {"level": [500, 500], "variable": ["u", "v"], "mean": [0.1, 0.2]}

    def load(change):
        write_auxiliaries(store, "band", a=stacked, b=stacked | change)
        return Samples({"files": store.path("?"), "fields": {"f": {"dataset": "v", "axes": "cx"}}})

    assert len(load({"mean": [0.3, 0.7]})) == 2
    for change in ({"variable": ["v", "u"]}, {"level": [850, 850]}, {"mean": [0.2, 0.1]}):
        with pytest.raises(DataError, match="has the channels"):
            load(change)


def test_levels_may_be_in_other_units_or_paired_by_position(store):
    files = [
        store.write("a", level=([500, 850], {"units": "millibars"}), x=None),
        store.write("b", level=([50000, 85000], {"units": "Pa"}), x=None),
    ]
    field = {"dataset": "v", "axes": "cx"}
    assert len(Samples({"files": files, "fields": {"f": field}})) == 2
    files.append(store.write("c", level=[1, 3], x=None))
    assert len(Samples({"files": files, "fields": {"f": field | {"align": "position"}}})) == 3


# Gaps in time


def list_windows(store, *times_by_file, join=False, **keys):
    """List the stored times in each window of two frames.

    A file's times are hours, or (times, attributes). Its values are those times too, so that a
    window shows what it holds.
    """
    for number, coordinate in enumerate(times_by_file):
        if not isinstance(coordinate, tuple):
            coordinate = (coordinate, HOURS)
        times, _ = coordinate
        store.write(
            f"part{number}", values=np.column_stack([times, times]), time=coordinate, x=None
        )
    spec = {
        "files": store.path("part{i}"),
        "fields": {"a": {"dataset": "v", "axes": "tx", "frames": TWO_FRAMES}},
        **keys,
    }
    if join:
        spec["join"] = {"t": "i"}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*span a gap")
        return [tuple(sample["a"][:, 0].tolist()) for sample in Samples(spec)]


@pytest.mark.parametrize("units", [HOURS["units"], "s", "Myr", "months since 1900-01", None])
@pytest.mark.parametrize(
    ("times_by_file", "expected"),
    [
        ([[0, 6, 12, 12, 18]], [(0, 6), (6, 12), (12, 18)]),
        ([[0, 12, 24, 12, 24]], [(0, 12), (12, 24), (12, 24)]),
        ([[0, 12, 24], [12, 24]], [(0, 12), (12, 24), (12, 24)]),
        ([[0, 6, 18], [24, 30, 36, 42]], [(0, 6), (18, 24), (24, 30), (30, 36), (36, 42)]),
        ([[0, 12], [18, 24, 30]], [(12, 18), (18, 24), (24, 30)]),
        ([[0, 6, 12, 18], [24, 25, 26]], [(0, 6), (6, 12), (12, 18), (18, 24)]),
        ([[0, 2, 4, 6], [8, 11, 14]], [(0, 2), (2, 4), (4, 6), (6, 8)]),
        ([[0, 4, 8, 12], [16, 19, 22]], [(0, 4), (4, 8), (8, 12), (12, 16)]),
        ([[30, 24, 18, 0]], [(30, 24), (24, 18)]),
    ],
)
def test_gaps_are_judged_over_the_whole_run_in_any_unit(store, times_by_file, expected, units):
    attributes = {"units": units} if units else {}
    coordinates = [(times, attributes) for times in times_by_file]
    assert list_windows(store, *coordinates, join=True) == expected


def test_runs_with_other_lead_times_are_refused(store):
    message = "part1.*1 hours apart, but .*part0.* 6 hours.*gaps: ignore"
    with pytest.raises(DataError, match=message):
        list_windows(store, [0, 6, 12], [0, 1, 2])
    with pytest.raises(DataError, match="mix lead times"):
        list_windows(store, ([0, 6, 12], {}), ([0, 1, 2], {}))
    assert len(list_windows(store, [0, 6, 12], [0, 1, 2], gaps="ignore")) == 4
    in_minutes = ([0, 360, 720], {"units": "minutes since 1970-01-01"})
    assert len(list_windows(store, [0, 6, 12], in_minutes)) == 4


@pytest.mark.parametrize(
    ("times", "attributes"),
    [
        ([2019103112, 2019103118, 2019110100, 2019110112], {}),
        ([20191031.5, 20191031.75, 20191101.0, 20191101.5], {"units": "day as %Y%m%d.%f"}),
    ],
)
def test_dates_that_are_packed_into_numbers(store, times, attributes):
    assert len(list_windows(store, (times, attributes))) == 2


def test_redshifts_may_be_uneven_but_not_go_back(store):
    def load(name, redshifts):
        path = store.write(name, redshift=redshifts, x=None)
        return Samples({"files": path, "fields": {"a": {"axes": "tx", "frames": TWO_FRAMES}}})

    assert len(load("a", [127, 6, 3, 0.5, 0])) == 4
    with pytest.warns(UserWarning, match="1 of the 4 windows"):
        load("b", [127, 6, 3, 6, 0])


def test_time_that_stands_still_is_a_gap_unless_it_was_never_written(store):
    assert len(list_windows(store, [0, 0, 0])) == 2
    with pytest.raises(SpecError, match="1 of the 1 windows"):
        list_windows(store, [12, 12])


def test_another_coordinate_along_time_is_no_time(store):
    path = store.write("a", {"energy": ("time", [1.0, 9, 2, 5])}, time=[0, 1, 2, 3], x=None)
    fields = {"a": {"axes": "tx", "frames": TWO_FRAMES}}
    assert len(Samples({"files": path, "fields": fields})) == 3


def test_a_label_with_the_times_of_each_run(tmp_path):
    def load(times):
        path = write(tmp_path / "a.h5", {"v": np.ones((2, 4, 2)), "time": times})
        fields = {"a": {"dataset": "v", "axes": "ntx", "frames": TWO_FRAMES}}
        labels = {"t": {"dataset": "time", "axes": "nt", "frames": TWO_FRAMES}}
        return Samples({"files": path, "fields": fields, "labels": labels})

    with pytest.warns(UserWarning, match="span a gap"):
        samples = load([[0, 6, 12, 18], [0, 6, 6, 12]])
    assert {int(sample["t"][1] - sample["t"][0]) for sample in samples} == {6}
    with pytest.raises(DataError, match="mix lead times"):
        load([[0, 6, 12, 18], [0, 1, 2, 3]])


def test_names_that_give_the_first_of_unequally_many_frames(tmp_path):
    for start, frames in ((0, 8), (8, 8), (16, 2), (18, 8), (40, 8)):
        np.save(tmp_path / f"{start}.npy", np.ones((frames, 2)))
    spec = {
        "files": tmp_path / "{start}.npy",
        "join": {"t": "start"},
        "fields": {"a": {"axes": "tx", "frames": TWO_FRAMES}},
    }
    with pytest.warns(UserWarning, match="1 of the 33 windows .*40.npy"):
        Samples(spec)


def test_files_that_count_their_own_frames_are_joined_by_their_names(store):
    counting = ([0, 1, 2], {})
    assert len(list_windows(store, counting, counting, join=True)) == 5


@pytest.mark.parametrize(
    ("units", "calendar"),
    [
        ("days since 0001-01-01", "standard"),
        ("days since 1850-01-01", "julian"),
        ("hours since 1999-12-31 18:00:00 -06:00", "gregorian"),
        ("seconds since 1970-01-01T00:00:00Z", "proleptic_gregorian"),
    ],
)
@pytest.mark.parametrize(("first_hour", "num_windows"), [(18, 5), (24, 4)])
def test_times_mean_what_they_do_to_cftime(store, units, calendar, first_hour, num_windows):
    cftime = pytest.importorskip("cftime")
    hours = first_hour + np.array([0, 6, 12])
    dates = [date.change_calendar(calendar) for date in cftime.num2date(hours, HOURS["units"])]
    times = cftime.date2num(dates, units, calendar).astype("f8")
    second_file = (times, {"units": units, "calendar": calendar})
    assert len(list_windows(store, [0, 6, 12], second_file, join=True)) == num_windows

    spec = {
        "files": store.path("part*"),
        "fields": {"a": {"dataset": "v", "axes": "nx"}},
        "labels": {"t": {"dataset": "time"}},
    }
    assert [sample["t"] for sample in Samples(spec)] == pytest.approx([0, 6, 12, *hours])


@pytest.mark.parametrize("unit", ["ns", "s", "h"])
@pytest.mark.parametrize("zarr_format", [2, 3, None], ids=["zarr 2", "zarr 3", "hdf5"])
def test_times_stored_as_datetime64(tmp_path, zarr_format, unit):
    times = (np.datetime64("2000-01-01T00") + np.array([0, 6, 12, 48, 54])).astype(f"M8[{unit}]")
    if zarr_format is None:
        path = tmp_path / "a.h5"
        with h5py.File(path, "w") as file:
            file["v"] = np.zeros((5, 2))
            with_dimensions(file["v"], time=times.astype(h5py.opaque_dtype(times.dtype)))
    else:
        path = tmp_path / "a.zarr"
        group = zarr.open_group(path, zarr_format=zarr_format)
        values = np.ones((5, 2))
        group.create_array("v", data=values, attributes={"_ARRAY_DIMENSIONS": ["time", "x"]})
        group.create_array("time", data=times, attributes={"_ARRAY_DIMENSIONS": ["time"]})
    fields = {"a": {"dataset": "v", "axes": "tx", "frames": TWO_FRAMES}}
    with pytest.warns(UserWarning, match="1 of the 4 windows"):
        Samples({"files": path, "fields": fields})


@pytest.mark.parametrize(("dataset", "num_windows"), [("time", 2), ("dt", 3)])
def test_a_plain_dataset_that_a_label_reads_shows_gaps_if_it_is_times(
    tmp_path, dataset, num_windows
):
    datasets = {"v": np.ones((4, 2)), "time": [0.0, 12, 24, 12], "dt": [1.0, 9, 1, 4]}
    spec = {
        "files": write(tmp_path / "a.h5", datasets),
        "fields": {"a": {"dataset": "v", "axes": "tx", "frames": 1}},
        "labels": {"y": {"dataset": dataset, "axes": "t", "frames": 0}},
    }
    with warnings.catch_warnings(record=True):
        assert len(Samples(spec)) == num_windows


# Periods


def test_a_meridian_that_is_stored_twice_needs_a_period(store, framework, engine):
    values = np.tile([0, 1, 2, 3, 4, 5, 0], (3, 1))
    spec = {
        "files": store.write("a", values=values, lat=LAT, lon=(np.linspace(-180, 180, 7), EAST)),
        "fields": {"a": {"dataset": "v", "axes": "yx", "pad": {"x": 1}}},
        "crop": {"x": 4},
        "periodic": "x",
        "epoch_size": 32,
    }
    with pytest.raises(SpecError, match="Write `periodic: {x: 6}`"):
        Samples(spec)

    epoch = one_epoch(framework, spec | {"periodic": {"x": 6}}, 8, ["a"], **engine)
    corners = epoch["origin"][:, 0]
    assert set(corners) == set(range(6))
    padded_cells = corners[:, None] + np.arange(-1, 5)
    assert np.array_equal(epoch["a"][:, 0], padded_cells % 6)


def test_a_period_leaves_an_ffts_padding_out(tmp_path, engine):
    box = np.arange(16, dtype="f4").reshape(4, 4)
    fine_box = box.repeat(2, axis=0).repeat(2, axis=1)
    for name, values in {"a": box, "b": fine_box}.items():
        np.save(tmp_path / name, np.pad(values, [(0, 0), (0, 2)], constant_values=-1))
    fields = {"a": {"axes": "xy"}, "b": {"file": tmp_path / "b.npy", "axes": "xy", "resolution": 2}}
    spec = {"files": tmp_path / "a.npy", "fields": fields, "periodic": {"x": None, "y": 4}}
    assert np.array_equal(Samples(spec)[0]["b"], fine_box)

    epoch = one_epoch("torch", spec | {"crop": 4, "epoch_size": 16}, 8, ["a", "b"], **engine)
    for coarse, fine, origin in zip(epoch["a"], epoch["b"], epoch["origin"], strict=True):
        assert np.array_equal(coarse, np.roll(box, -origin, axis=(0, 1)))
        assert np.array_equal(fine[::2, ::2], coarse)
    with pytest.raises(SpecError, match="periodic.y: 7 needs 7 cells"):
        Samples(spec | {"periodic": {"y": 7}})


def test_a_period_changes_a_state_only_if_it_leaves_cells_out(tmp_path):
    np.save(tmp_path / "a.npy", np.ones((4, 6), "f4"))
    spec = {"files": tmp_path / "a.npy", "fields": {"a": {"axes": "xy"}}}
    state = Loader(spec | {"periodic": "y"}, 1).state_dict()
    Loader(spec | {"periodic": {"y": 6}}, 1).load_state_dict(state)
    with pytest.raises(SpecError, match="periodic was"):
        Loader(spec | {"periodic": {"y": 4}}, 1).load_state_dict(state)


# Staggered grids


def write_c_grid(store, is_from_wrf=False):
    """Write an Arakawa C grid: u and v on the cells' faces, and p on their centres.

    WRF writes no coordinates, so there only the dimensions' names tell.
    """
    if is_from_wrf:
        names = ["west_east", "west_east_stag", "south_north", "south_north_stag"]
        coordinates = {}
    else:
        names = ["x", "xf", "y", "yf"]
        faces = np.arange(4.0)
        coordinates = {"x": faces + 0.5, "y": faces + 0.5, "xf": faces, "yf": faces}
    x, x_faces, y, y_faces = names
    ones = np.ones((4, 4), "f4")
    variables = {"u": ((y, x_faces), ones), "v": ((y_faces, x), ones), "p": ((y, x), ones)}
    return {
        "files": store.save("a", xr.Dataset(variables, coordinates)),
        "fields": {"flow": {"dataset": ["u", "v"], "axes": "yx", "vectors": [[0, 1]]}},
    }


@pytest.mark.parametrize("is_from_wrf", [False, True])
@pytest.mark.parametrize("axis", "xy")
def test_values_on_the_faces_of_cells_cannot_be_mirrored(store, axis, is_from_wrf):
    spec = write_c_grid(store, is_from_wrf)
    assert len(Samples(spec)) == 1
    assert len(Samples(spec | {"symmetry": {"permute": "xy"}})) == 1

    spec["symmetry"] = {"flip": axis}
    with pytest.raises(SpecError, match=f"symmetry: on {axis}, .* 0.5 cells .* Take {axis} out"):
        Samples(spec)
    spec["fields"]["flow"]["align"] = "position"
    assert len(Samples(spec)) == 1


@pytest.mark.parametrize(
    ("centres", "faces", "dtype", "attributes"),
    [("xi_rho", "xi_u", "f8", {}), ("i", "i_g", "i8", {"c_grid_axis_shift": -0.5})],
)
def test_faces_that_only_a_convention_declares(store, centres, faces, dtype, attributes):
    cells = np.arange(4, dtype=dtype)
    ones = np.ones(4, "f4")
    coordinates = {centres: cells, faces: (faces, cells, attributes)}
    path = store.save("a", xr.Dataset({"p": (centres, ones), "u": (faces, ones)}, coordinates))
    fields = {"f": {"dataset": ["p", "u"], "axes": "x"}}
    with pytest.raises(SpecError, match="symmetry: on x"):
        Samples({"files": path, "fields": fields, "symmetry": {"flip": "x"}})


def test_one_staggered_field_may_be_mirrored_along_its_faces_but_not_swapped(store):
    spec = write_c_grid(store) | {"fields": {"f": {"dataset": ["p", "u"], "axes": "yx"}}}
    assert len(Samples(spec | {"symmetry": {"flip": "y"}})) == 1
    with pytest.raises(SpecError, match="symmetry: on x"):
        Samples(spec | {"symmetry": {"permute": "xy"}})


def test_the_first_spec_knows_wrfs_dimensions(store, cli):
    variable = (("Time", "south_north", "west_east"), np.ones((3, 8, 8), "f4"))
    path = store.save("wrfout", xr.Dataset({"U10": variable, "V10": variable}))
    [field] = cli("inspect", path, "--spec", "--json")["fields"].values()
    assert field["axes"] == "tyx"
    assert field["vectors"] == [[0, 1]]


# Boxes that are joined from segments


def write_segments(folder, *boxes):
    """Write boxes in segments along x. Each box is given as {a segment's number: its thickness}."""
    for box, thicknesses in enumerate(boxes):
        for number, thickness in thicknesses.items():
            np.save(folder / f"{box}.{number}.npy", np.ones((thickness, 4)))
    return {"files": folder / "{box}.{i}.npy", "join": {"x": "i"}, "crop": 2, "periodic": "xy"}


def test_a_box_that_lacks_its_last_segment_is_refused(tmp_path):
    whole = {0: 2, 1: 2, 2: 2}
    spec = write_segments(tmp_path, whole, {0: 2, 1: 2}, whole)
    spec["fields"] = {"a": {"axes": "xy"}}
    with pytest.raises(DataError, match=r"1.0.npy: its box has no segment 2 on x.*`gaps: ignore`"):
        Samples(spec)
    assert len(Samples(spec | {"gaps": "ignore"})) == 3
    np.save(tmp_path / "1.1.npy", np.ones((4, 4)))  # that box is whole, but cut in its own way
    assert len(Samples(spec)) == 3


def test_snapshots_that_are_a_segment_apart_are_refused(tmp_path):
    spec = write_segments(tmp_path, {0: 2, 1: 2}, {1: 2, 2: 2})
    spec["join"] = {"x": "i", "t": "box"}
    spec["fields"] = {"a": {"axes": "xy", "frames": TWO_FRAMES}}
    with pytest.raises(DataError, match="its box has no segment 0 on x"):
        Samples(spec)
    assert len(Samples(spec | {"gaps": "ignore"})) == 1


def test_samples_of_which_some_are_one_cell_wide(tmp_path, engine):
    for number, width in enumerate([1, 4]):
        values = np.arange(8 * width, dtype="f4").reshape(8, width) + 100 * number
        write(tmp_path / f"{number}.h5", {"v": values, "profile": values[:, :1]})
    fields = {"a": {"dataset": ["v", "profile"], "axes": "xy"}}
    spec = {"files": tmp_path / "*.h5", "fields": fields, "crop": {"x": 4, "y": 1}}
    epoch = one_epoch("torch", spec, 5, ["a"], train=False, **engine)
    assert epoch["a"][:, 0, 0, 0].tolist() == [0, 4, 100, 101, 102, 103, 116, 117, 118, 119]
    assert epoch["a"][:, 1, 0, 0].tolist() == [0, 4, 100, 100, 100, 100, 116, 116, 116, 116]
