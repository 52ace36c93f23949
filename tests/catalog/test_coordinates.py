"""What is put into one sample agrees on every axis, and no window spans a gap in time."""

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
LAT, LON = [0.0, 1, 2], [0.0, 1, 2, 3]


@pytest.fixture(params=["nc", "zarr"])
def store(request, tmp_path):
    """Writes a variable v with xarray. A coordinate is None, values, or (values, attributes)."""

    def store(name, beside=None, values=None, **coordinates):
        given = {k: v if isinstance(v, tuple) else (v, {}) for k, v in coordinates.items()}
        shape = [2 if own is None else len(own) for own, _ in given.values()]
        values = np.zeros(shape, "f4") if values is None else np.asarray(values, "f4")
        known = {k: (k, *own) for k, own in given.items() if own[0] is not None}
        return save(xr.Dataset({"v": (list(given), values)}, known | (beside or {})), name)

    def save(data, name):
        path = tmp_path / f"{name}.{request.param}"
        data.to_zarr(path, mode="w") if request.param == "zarr" else data.to_netcdf(path)
        return str(path)

    store.save, store.path = save, lambda name: str(tmp_path / f"{name}.{request.param}")
    return store


def grid(**changes):
    return {"time": ([0, 6, 12, 18], HOURS), "lat": LAT, "lon": (LON, EAST)} | changes


def pair(store, other, axes="tyx", first=None, **keys):
    fields = {
        "a": {"dataset": "v", "axes": axes},
        "b": {"dataset": "v", "axes": axes, "file": store("b", **other), **keys},
    }
    return {"files": store("a", **first or grid()), "fields": fields}


@pytest.mark.parametrize("axes", ["tyx", "nyx"])
@pytest.mark.parametrize(
    "other, message",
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
def test_a_partner_from_another_time_or_place(store, other, message, axes):
    with pytest.raises(DataError, match=f"{message}.*`align: position` in fields.b") as caught:
        Samples(pair(store, other, axes))
    assert store.path("a") in str(caught.value) and store.path("b") in str(caught.value)
    assert Samples(pair(store, other, axes, align="position"))[0]["b"].shape[-2:] == (3, 4)


@pytest.mark.parametrize(
    "other, keys",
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
def test_the_same_time_and_place_in_other_words(store, other, keys):
    assert len(Samples(pair(store, other, **keys))) == 1


def test_a_finer_grid_of_another_place_and_one_that_only_counts_its_cells(store):
    finer = grid(lat=np.arange(6) / 2, lon=(np.arange(8.0), EAST))
    with pytest.raises(DataError, match="of x, lon is"):
        Samples(pair(store, finer, resolution=2))
    coarse, fine = ({"y": np.arange(n), "x": np.arange(n, dtype="f4")} for n in (4, 8))
    assert len(Samples(pair(store, fine, "yx", coarse, resolution=2))) == 1


def test_only_the_region_must_agree_and_an_entry_may_be_excused(store):
    spec = pair(store, grid(time=([0, 6, 12, 24], HOURS)))
    assert len(Samples(spec | {"region": {"t": [0, 3]}})) == 1
    entry = {"dataset": "v", "file": store.path("b")}
    spec["fields"] = {"a": {"dataset": ["v", entry], "axes": "tyx"}}
    with pytest.raises(DataError, match="align: position"):
        Samples(spec)
    entry["align"] = "position"
    assert Samples(spec)[0]["a"].shape == (2, 4, 3, 4)


def test_align_changes_no_state(store):
    spec = pair(store, grid())
    state = Loader(spec, 1).state_dict()
    spec["fields"]["b"]["align"] = "position"
    Loader(spec, 1).load_state_dict(state)


@pytest.mark.parametrize(
    "axis, name, own, theirs",
    [
        ("t", "time", ([0, 6], HOURS), ([6, 12], HOURS)),
        ("n", "sim", [7, 3], [3, 7]),
        ("n", "sim", ["LH_0", "LH_1"], ["LH_0", "LH_2"]),
    ],
)
def test_a_label_of_other_times_or_runs(store, axis, name, own, theirs):
    label = {"file": store("b", **{name: theirs}), "dataset": "v", "axes": axis}
    fields = {"a": {"dataset": "v", "axes": f"{axis}x"}}
    spec = {"files": store("a", **{name: own}, x=None), "fields": fields, "labels": {"y": label}}
    with pytest.raises(DataError, match="`align: position` in labels.y"):
        Samples(spec)
    label["align"] = "position"
    assert len(Samples(spec))


def joined(store, axis, *files, **field):
    for number, own in enumerate(files):
        store(f"part{number}", **own)
    fields = {"a": {"dataset": "v", "axes": "tyx", **field}}
    return {"files": store.path("part{i}"), "join": {axis: "i"}, "fields": fields}


def test_a_join_of_other_places_or_times(store):
    later = grid(time=([24, 30, 36, 42], HOURS))
    with pytest.raises(DataError, match="of y, lat is 40 for v in .*part1.* lat is 0 .*part0"):
        Samples(joined(store, "t", grid(), later | {"lat": [40.0, 41, 42]}))
    with pytest.raises(DataError, match="of t, time is 24 hours"):
        Samples(joined(store, "y", grid(), later | {"lat": [3.0, 4, 5]}))
    moving = joined(store, "t", grid(), later | {"lat": [40.0, 41, 42]}, align="position")
    assert Samples(moving)[0]["a"].shape == (8, 3, 4)


def snapshot(hour, **coordinates):
    return {"lat": LAT, "lon": LON, "beside": {"time": ((), hour, HOURS)}, **coordinates}


def test_snapshots_that_hold_their_time_as_a_single_value(store):
    with pytest.raises(DataError, match="time is 6 hours"):
        Samples(joined(store, "y", snapshot(0), snapshot(6, lat=[3.0, 4, 5]), axes="yx"))
    spec = joined(store, "t", *map(snapshot, [0, 6, 18, 24]), axes="yx", frames=[0, 2])
    with pytest.warns(UserWarning, match="1 of the 3 windows .* before .*part2"):
        assert len(Samples(spec)) == 2
    for number in range(4):
        store(f"target{number}", **snapshot(99))
    spec["fields"]["b"] = spec["fields"]["a"] | {"file": store.path("target{i}")}
    with pytest.raises(DataError, match="time is 99 hours"):
        Samples(spec)


def test_a_virtual_dataset_is_a_join_too(tmp_path):
    def load(lat, hours):
        layout = h5py.VirtualLayout((4, 3), "f4")
        for number, own in enumerate([(LAT, [0, 6]), (lat, hours)]):
            with h5py.File(tmp_path / f"{number}.h5", "w") as file:
                file["v"] = np.zeros((2, 3), "f4")
                with_dimensions(file["v"], time=(own[1], HOURS["units"]), lat=own[0])
                layout[2 * number : 2 * number + 2] = h5py.VirtualSource(file["v"])
        with h5py.File(tmp_path / "all.h5", "w") as file:
            file.create_virtual_dataset("v", layout)
        fields = {"a": {"dataset": "v", "axes": "ty", "frames": [0, 2]}}
        return Samples({"files": tmp_path / "all.h5", "fields": fields})

    with pytest.raises(DataError, match="lat is 40"):
        load([40.0, 41, 42], [12, 18])
    with pytest.warns(UserWarning, match="1 of the 3 windows"):
        load(LAT, [48, 54])


NAMES = np.array(["t2m", "u10", "v10"])


@pytest.mark.parametrize(
    "first, other",
    [
        ({"level": [500, 700, 850]}, {"level": [250, 500, 1000]}),
        ({"level": ([5, 7, 8], {"units": "hPa"})}, {"level": ([5, 7, 8], {"units": "Pa"})}),
        *(
            ({"band": NAMES.astype(kind)}, {"band": NAMES[[0, 2, 1]].astype(kind)})
            for kind in ("U", "S", object)
        ),
        tuple(
            {"band": [0, 1, 2], "beside": {"name": ("band", own)}} for own in (NAMES, NAMES[::-1])
        ),
        tuple({"band": [f"c{n}" for n in np.roll(range(2000), by)]} for by in (0, 1)),
    ],
)
def test_channels_that_mean_something_else(store, first, other):
    files = [store("a", **first, x=None), store("b", **other, x=None)]
    fields = {"f": {"dataset": "v", "axes": "cx"}}
    with pytest.raises(DataError, match=r"b\.\w+ has the channels .* but v in .*a\.\w+ has"):
        Samples({"files": files, "fields": fields})
    splits = {"train": {"files": files[0]}, "val": {"files": files[1]}}
    with pytest.raises(DataError, match="has the channels"):
        Samples({"splits": splits, "fields": fields}, "val")


def test_each_auxiliary_coordinate_is_held_against_its_like(store):
    def load(first, other, axes="cx", name="band"):
        for file, own in (("a", first), ("b", other)):
            store(
                file, {key: (name, values) for key, values in own.items()}, **{name: None}, x=None
            )
        fields = {"f": {"dataset": "v", "axes": axes}}
        if axes == "cx":
            return Samples({"files": store.path("?"), "fields": fields})
        fields["g"] = fields["f"] | {"file": store.path("b")}
        return Samples({"files": store.path("a"), "fields": fields})

    stacked = {"level": [500, 500], "variable": ["u", "v"], "mean": [0.1, 0.2]}
    assert len(load(stacked, stacked | {"mean": [0.3, 0.7]})) == 2
    for change in ({"variable": ["v", "u"]}, {"level": [850, 850]}, {"mean": [0.2, 0.1]}):
        with pytest.raises(DataError, match="has the channels"):
            load(stacked, stacked | change)
    assert len(load({"om": [0.1, 0.2]}, {"seed": [7, 9]}, "nx", "sample")) == 2
    with pytest.raises(DataError, match="at row 0 of n, seed is 7"):
        load({"om": [0.1, 0.2], "seed": [9, 7]}, {"seed": [7, 9]}, "nx", "sample")


def test_a_forecast_is_compared_by_the_times_for_which_it_is_valid(store):
    def forecast(start):
        beside = {"valid_time": ("step", start + np.array([0, 6, 12, 18]), HOURS)}
        return {"beside": beside, "step": ([0, 6, 12, 18], {"units": "hours"}), "y": LAT, "x": LON}

    assert len(Samples(pair(store, forecast(0)))) == 1
    with pytest.raises(DataError, match="is 24 hours since"):
        Samples(pair(store, forecast(24), first=forecast(0)))
    assert len(Samples(joined(store, "t", forecast(0), forecast(24), frames=[0, 2]))) == 7


def test_a_single_level_or_latitude(store):
    files = [grid(beside={"level": level}) for level in (500, 850)]
    with pytest.raises(DataError, match="level is 850 .* level is 500"):
        Samples(joined(store, "t", *files))
    assert len(Samples(pair(store, files[1], first=files[0]))) == 1
    with pytest.raises(DataError, match="lat is 40"):
        Samples(pair(store, grid(lat=[40.0]), first=grid(lat=[0.0])))
    assert len(Samples(pair(store, grid(lat=[40.0])))) == 1


def test_levels_in_other_units_or_by_position(store):
    files = [
        store("a", level=([500, 850], {"units": "millibars"}), x=None),
        store("b", level=([50000, 85000], {"units": "Pa"}), x=None),
    ]
    assert len(Samples({"files": files, "fields": {"f": {"dataset": "v", "axes": "cx"}}})) == 2
    files.append(store("c", level=[1, 3], x=None))
    by_position = {"f": {"dataset": "v", "axes": "cx", "align": "position"}}
    assert len(Samples({"files": files, "fields": by_position})) == 3


def windows(store, *files, join=False, **keys):
    """Each file's values are its times as stored, so that a window shows what it holds."""
    for number, times in enumerate(files):
        times, attributes = times if isinstance(times, tuple) else (times, HOURS)
        values = np.repeat(np.array(times, "f4")[:, None], 2, 1)
        store(f"part{number}", values=values, time=(times, attributes), x=None)
    spec = {"files": store.path("part{i}"), "join": {"t": "i"} if join else None, **keys}
    spec["fields"] = {"a": {"dataset": "v", "axes": "tx", "frames": [0, 2]}}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*span a gap")
        return [tuple(sample["a"][:, 0].tolist()) for sample in Samples(spec)]


@pytest.mark.parametrize("units", [HOURS["units"], "s", "Myr", "months since 1900-01", None])
@pytest.mark.parametrize(
    "files, expected",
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
def test_gaps_over_the_whole_run_in_any_unit(store, files, expected, units):
    files = [(own, {"units": units} if units else {}) for own in files]
    assert windows(store, *files, join=True) == expected


def test_runs_with_other_lead_times(store):
    with pytest.raises(
        DataError, match="part1.*1 hours apart, but .*part0.* 6 hours.*gaps: ignore"
    ):
        windows(store, [0, 6, 12], [0, 1, 2])
    with pytest.raises(DataError, match="mix lead times"):
        windows(store, ([0, 6, 12], {}), ([0, 1, 2], {}))
    assert len(windows(store, [0, 6, 12], [0, 1, 2], gaps="ignore")) == 4
    in_minutes = [0, 360, 720], {"units": "minutes since 1970-01-01"}
    assert len(windows(store, [0, 6, 12], in_minutes)) == 4


@pytest.mark.parametrize(
    "times, units",
    [
        ([2019103112, 2019103118, 2019110100, 2019110112], {}),
        ([20191031.5, 20191031.75, 20191101.0, 20191101.5], {"units": "day as %Y%m%d.%f"}),
    ],
)
def test_dates_that_are_packed_into_numbers(store, times, units):
    assert len(windows(store, (times, units))) == 2


def test_redshifts_may_be_uneven_but_not_go_back(store):
    fields = {"a": {"axes": "tx", "frames": [0, 2]}}
    path = store("a", redshift=[127, 6, 3, 0.5, 0], x=None)
    assert len(Samples({"files": path, "fields": fields})) == 4
    with pytest.warns(UserWarning, match="1 of the 4 windows"):
        Samples({"files": store("b", redshift=[127, 6, 3, 6, 0], x=None), "fields": fields})


def test_time_that_stands_still(store):
    assert len(windows(store, [0, 0, 0])) == 2  # it was never written
    with pytest.raises(SpecError, match="1 of the 1 windows"):
        windows(store, [12, 12])


def test_another_coordinate_along_time_is_no_time(store):
    path = store("a", {"energy": ("time", [1.0, 9, 2, 5])}, time=[0, 1, 2, 3], x=None)
    assert len(Samples({"files": path, "fields": {"a": {"axes": "tx", "frames": [0, 2]}}})) == 3


def test_a_label_with_the_times_of_each_run(tmp_path):
    def load(times):
        write(tmp_path / "a.h5", {"v": np.ones((2, 4, 2)), "time": times})
        fields = {"a": {"dataset": "v", "axes": "ntx", "frames": [0, 2]}}
        labels = {"t": {"dataset": "time", "axes": "nt", "frames": [0, 2]}}
        return Samples({"files": tmp_path / "a.h5", "fields": fields, "labels": labels})

    with pytest.warns(UserWarning, match="span a gap"):
        assert {int(np.diff(own["t"])[0]) for own in load([[0, 6, 12, 18], [0, 6, 6, 12]])} == {6}
    with pytest.raises(DataError, match="mix lead times"):
        load([[0, 6, 12, 18], [0, 1, 2, 3]])


def test_names_that_give_the_first_of_unequally_many_frames(tmp_path):
    for start, frames in ((0, 8), (8, 8), (16, 2), (18, 8), (40, 8)):
        np.save(tmp_path / f"{start}.npy", np.ones((frames, 2)))
    spec = {"files": tmp_path / "{start}.npy", "join": {"t": "start"}}
    with pytest.warns(UserWarning, match="1 of the 33 windows .*40.npy"):
        Samples(spec | {"fields": {"a": {"axes": "tx", "frames": [0, 2]}}})


def test_files_that_count_their_own_frames_are_joined_by_their_names(store):
    assert len(windows(store, *[([0, 1, 2], {})] * 2, join=True)) == 5


@pytest.mark.parametrize(
    "units, calendar",
    [
        ("days since 0001-01-01", "standard"),
        ("days since 1850-01-01", "julian"),
        ("hours since 1999-12-31 18:00:00 -06:00", "gregorian"),
        ("seconds since 1970-01-01T00:00:00Z", "proleptic_gregorian"),
    ],
)
@pytest.mark.parametrize("start, count", [(18, 5), (24, 4)])
def test_times_as_cftime_reads_them(store, units, calendar, start, count):
    cftime = pytest.importorskip("cftime")
    hours = start + np.array([0, 6, 12])
    dates = [each.change_calendar(calendar) for each in cftime.num2date(hours, HOURS["units"])]
    times = cftime.date2num(dates, units, calendar).astype("f8")
    assert (
        len(windows(store, [0, 6, 12], (times, {"units": units, "calendar": calendar}), join=True))
        == count
    )
    spec = {"files": store.path("part*"), "fields": {"a": {"dataset": "v", "axes": "nx"}}}
    samples = Samples(spec | {"labels": {"t": {"dataset": "time"}}})
    assert [sample["t"] for sample in samples] == pytest.approx([0, 6, 12, *hours])


@pytest.mark.parametrize("unit", ["ns", "s", "h"])
@pytest.mark.parametrize("kind", ["zarr 2", "zarr 3", "hdf5"])
def test_times_stored_as_datetime64(tmp_path, kind, unit):
    times = (np.datetime64("2000-01-01T00") + np.array([0, 6, 12, 48, 54])).astype(f"M8[{unit}]")
    if kind == "hdf5":
        with h5py.File(path := tmp_path / "a.h5", "w") as file:
            file["v"] = np.zeros((5, 2))
            with_dimensions(file["v"], time=times.astype(h5py.opaque_dtype(times.dtype)))
    else:
        group = zarr.open_group(path := tmp_path / "a.zarr", zarr_format=int(kind[-1]))
        for name, values, names in (
            ("v", np.ones((5, 2)), ["time", "x"]),
            ("time", times, ["time"]),
        ):
            group.create_array(name, data=values, attributes={"_ARRAY_DIMENSIONS": names})
    fields = {"a": {"dataset": "v", "axes": "tx", "frames": [0, 2]}}
    with pytest.warns(UserWarning, match="1 of the 4 windows"):
        Samples({"files": path, "fields": fields})


def test_a_plain_dataset_of_times_that_a_label_reads(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["v"], file["time"], file["dt"] = np.ones((4, 2)), [0.0, 12, 24, 12], [1.0, 9, 1, 4]
    spec = {
        "files": tmp_path / "a.h5",
        "fields": {"a": {"dataset": "v", "axes": "tx", "frames": 1}},
    }
    for name, count in (("time", 2), ("dt", 3)):
        labels = {"y": {"dataset": name, "axes": "t", "frames": 0}}
        with warnings.catch_warnings(record=True):
            assert len(Samples(spec | {"labels": labels})) == count


def test_a_meridian_that_is_stored_twice(store, framework, engine):
    values = np.tile([0, 1, 2, 3, 4, 5, 0], (3, 1))
    path = store("a", values=values, lat=LAT, lon=(np.linspace(-180, 180, 7), EAST))
    spec = {"files": path, "fields": {"a": {"dataset": "v", "axes": "yx", "pad": {"x": 1}}}}
    spec |= {"crop": {"x": 4}, "periodic": "x", "epoch_size": 32}
    with pytest.raises(SpecError, match="Write `periodic: {x: 6}`"):
        Samples(spec)
    out = one_epoch(framework, spec | {"periodic": {"x": 6}}, 8, ["a"], **engine)
    assert set(out["origin"][:, 0]) == set(range(6))
    assert (out["a"][:, 0] == (out["origin"][:, :1] + np.arange(-1, 5)) % 6).all()


def test_a_period_leaves_an_ffts_padding_out(tmp_path, engine):
    box = np.arange(16, dtype="f4").reshape(4, 4)
    fine = box.repeat(2, 0).repeat(2, 1)
    for name, values in {"a": box, "b": fine}.items():
        np.save(tmp_path / name, np.pad(values, [(0, 0), (0, 2)], constant_values=-1))
    fields = {"a": {"axes": "xy"}, "b": {"file": tmp_path / "b.npy", "axes": "xy", "resolution": 2}}
    spec = {"files": tmp_path / "a.npy", "fields": fields, "periodic": {"x": None, "y": 4}}
    assert np.array_equal(Samples(spec)[0]["b"], fine)
    out = one_epoch("torch", spec | {"crop": 4, "epoch_size": 16}, 8, ["a", "b"], **engine)
    for a, b, origin in zip(out["a"], out["b"], out["origin"], strict=True):
        assert np.array_equal(a, np.roll(box, -origin, (0, 1))) and np.array_equal(b[::2, ::2], a)
    with pytest.raises(SpecError, match="periodic.y: 7 needs 7 cells"):
        Samples(spec | {"periodic": {"y": 7}})
    one = {"files": spec["files"], "fields": {"a": fields["a"]}}
    state = Loader(one | {"periodic": "y"}, 1).state_dict()
    Loader(one | {"periodic": {"y": 6}}, 1).load_state_dict(state)
    with pytest.raises(SpecError, match="periodic was"):
        Loader(one | {"periodic": {"y": 4}}, 1).load_state_dict(state)


def c_grid(store, names=("x", "xf", "y", "yf"), has_coordinates=True):
    x, xf, y, yf = names
    cells = np.arange(4.0)
    known = {x: cells + 0.5, y: cells + 0.5, xf: cells, yf: cells} if has_coordinates else {}
    ones = np.ones((4, 4), "f4")
    data = xr.Dataset({"u": ((y, xf), ones), "v": ((yf, x), ones), "p": ((y, x), ones)}, known)
    flow = {"dataset": ["u", "v"], "axes": "yx", "vectors": [[0, 1]]}
    return {"files": store.save(data, "a"), "fields": {"flow": flow}}


@pytest.mark.parametrize("axis", "xy")
def test_values_on_the_faces_of_cells_cannot_be_mirrored(store, axis):
    wrf = "west_east", "west_east_stag", "south_north", "south_north_stag"
    for arguments in ((), (wrf, False)):
        spec = c_grid(store, *arguments)
        assert len(Samples(spec)) == len(Samples(spec | {"symmetry": {"permute": "xy"}})) == 1
        with pytest.raises(
            SpecError, match=f"symmetry: on {axis}, .* 0.5 cells .* Take {axis} out"
        ):
            Samples(spec | {"symmetry": {"flip": axis}})
    spec["fields"]["flow"]["align"] = "position"
    assert len(Samples(spec | {"symmetry": {"flip": axis}})) == 1


@pytest.mark.parametrize(
    "centres, faces, attributes",
    [("xi_rho", "xi_u", {}), ("i", "i_g", {"c_grid_axis_shift": -0.5})],
)
def test_faces_that_only_a_convention_declares(store, centres, faces, attributes):
    cells, ones = np.arange(4, dtype="f8" if faces == "xi_u" else "i8"), np.ones(4, "f4")
    known = {centres: cells, faces: (faces, cells, attributes)}
    path = store.save(xr.Dataset({"p": (centres, ones), "u": (faces, ones)}, known), "a")
    fields = {"f": {"dataset": ["p", "u"], "axes": "x"}}
    with pytest.raises(SpecError, match="symmetry: on x"):
        Samples({"files": path, "fields": fields, "symmetry": {"flip": "x"}})


def test_one_staggered_field_may_be_mirrored_along_its_faces_but_not_swapped(store):
    spec = c_grid(store) | {"fields": {"f": {"dataset": ["p", "u"], "axes": "yx"}}}
    assert len(Samples(spec | {"symmetry": {"flip": "y"}})) == 1
    with pytest.raises(SpecError, match="symmetry: on x"):
        Samples(spec | {"symmetry": {"permute": "xy"}})


def test_the_first_spec_knows_wrfs_dimensions(store, cli):
    dimensions = "Time", "south_north", "west_east"
    data = xr.Dataset(dict.fromkeys(["U10", "V10"], (dimensions, np.ones((3, 8, 8), "f4"))))
    fields = cli("inspect", store.save(data, "wrfout"), "--spec", "--json")["fields"]
    assert [(each["axes"], each["vectors"]) for each in fields.values()] == [("tyx", [[0, 1]])]


def slabs(folder, **boxes):
    for box, numbers in boxes.items():
        for number, thickness in numbers.items():
            np.save(folder / f"{box[1:]}.{number}.npy", np.ones((thickness, 4)))
    return {"files": folder / "{box}.{i}.npy", "join": {"x": "i"}, "crop": 2, "periodic": "xy"}


def test_a_box_that_lacks_its_last_slab(tmp_path):
    whole = dict.fromkeys(range(3), 2)
    spec = slabs(tmp_path, b0=whole, b1={0: 2, 1: 2}, b2=whole) | {"fields": {"a": {"axes": "xy"}}}
    with pytest.raises(DataError, match=r"1.0.npy: its box has no slab 2 on x.*`gaps: ignore`"):
        Samples(spec)
    assert len(Samples(spec | {"gaps": "ignore"})) == 3
    np.save(tmp_path / "1.1.npy", np.ones((4, 4)))  # cut in its own way
    assert len(Samples(spec)) == 3


def test_snapshots_that_are_a_slab_apart(tmp_path):
    spec = slabs(tmp_path, t0={0: 2, 1: 2}, t1={1: 2, 2: 2})
    spec |= {"join": {"x": "i", "t": "box"}, "fields": {"a": {"axes": "xy", "frames": [0, 2]}}}
    with pytest.raises(DataError, match="its box has no slab 0 on x"):
        Samples(spec)
    assert len(Samples(spec | {"gaps": "ignore"})) == 1


def test_samples_of_which_some_are_one_cell_wide(tmp_path, engine):
    for number, width in enumerate([1, 4]):
        values = np.arange(8 * width, dtype="f4").reshape(8, width) + 100 * number
        with h5py.File(tmp_path / f"{number}.h5", "w") as file:
            file["v"], file["profile"] = values, values[:, :1]
    fields = {"a": {"dataset": ["v", "profile"], "axes": "xy"}}
    spec = {"files": tmp_path / "*.h5", "fields": fields, "crop": {"x": 4, "y": 1}}
    out = one_epoch("torch", spec, 5, ["a"], train=False, **engine)
    assert out["a"][:, 0, 0, 0].tolist() == [0, 4, 100, 101, 102, 103, 116, 117, 118, 119]
    assert out["a"][:, 1, 0, 0].tolist() == [0, 4, *[100] * 4, *[116] * 4]
