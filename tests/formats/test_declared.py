"""The dimensions, units and times that files declare are checked against each other."""

import h5py
import numpy as np
import pytest
from support import one_epoch, save_spec, with_dimensions

from dali_cosmo import DataError, Samples, SpecError
from dali_cosmo._catalog.scan import saved_scans
from dali_cosmo.torch import Loader

NORTHWARD = np.linspace(-35, 35, 4)
EASTWARD = np.arange(4)
MAPS = {"f": {"dataset": "v", "axes": "nyx"}}


def write_maps(path, units=None, **coordinates):
    """Write the dataset `v`, with four cells on each of these dimensions, or on those of `grid`."""
    coordinates = coordinates or grid()
    with h5py.File(path, "w") as file:
        file["v"] = np.ones((4,) * len(coordinates), "f4")
        if units:
            file["v"].attrs["units"] = units
        with_dimensions(file["v"], **coordinates)
    return path


def grid(**changes):
    """Give the usual keywords for `write_maps`, with some changed."""
    return {"time": None, "lat": NORTHWARD, "lon": EASTWARD, **changes}


@pytest.mark.parametrize(
    "first, other, message",
    [
        (grid(), grid(lat=-NORTHWARD), "lat falls for v in .*b.h5, but lat rises for v in .*a.h5"),
        (
            grid(),
            dict.fromkeys(["time", "longitude", "latitude"]),
            "b.h5 has the dim.*a.h5.*transposed",
        ),
        (grid(), dict.fromkeys(["lat", "time", "lon"]), "b.h5 has the dim.*a.h5.*transposed"),
        (dict.fromkeys("aij"), dict.fromkeys("aji"), r"\(a, j, i\), but .*\(a, i, j\)"),
        (grid(units="K"), grid(units="degC"), "b.h5 is in 'degC', but v in .*a.h5 is in 'K'"),
        (grid(units="m/s"), grid(units="km/s"), "is in 'km/s'"),
        (grid(units="mm"), grid(units="Mm"), "is in 'Mm'"),
        (grid(lon=EASTWARD * 90), grid(lon=EASTWARD * 90 - 180), "begins at 180 degrees .* at 0"),
    ],
)
@pytest.mark.parametrize("place", ["files", "splits", "sources"])
def test_files_that_disagree_are_refused(tmp_path, monkeypatch, first, other, message, place):
    monkeypatch.setattr(saved_scans, "_MANY_FILES", 1)
    first_path = write_maps(tmp_path / "a.h5", **first)
    other_path = write_maps(tmp_path / "b.h5", **other)
    spec = {"files": [first_path, other_path], "fields": MAPS, "splits": {"val": {}}}
    if place == "splits":
        spec["splits"] = {"train": {"files": first_path}, "val": {"files": other_path}}
    if place == "sources":
        layout = h5py.VirtualLayout((8, 4, 4), "f4")
        layout[:4] = h5py.VirtualSource(str(first_path), "v", (4, 4, 4))
        layout[4:] = h5py.VirtualSource(str(other_path), "v", (4, 4, 4))
        spec["files"] = tmp_path / "all.h5"
        with h5py.File(spec["files"], "w") as file:
            file.create_virtual_dataset("v", layout)
    for _ in range(2):  # the second time from the saved catalog
        with pytest.raises(DataError, match=message):
            Samples(spec, "val")


@pytest.mark.parametrize(
    "first, other",
    [
        (
            grid(),
            grid(lat=NORTHWARD + 50, lon=EASTWARD * 3 - 7, time=(range(4), "days since 1-1-1")),
        ),
        (grid(), {"valid_time": None, "latitude": NORTHWARD, "longitude": None}),
        (grid(), grid(lon=[350, 355, 0, 5])),
        (grid(units="K"), grid()),
        (grid(units="1e-3 PSU"), grid(units="0.001 psu")),
        (grid(units="kg/(m2 s)"), grid(units="kg m-2 s-1")),
        (grid(units="K"), grid(units="degrees Kelvin")),
        (grid(units="kg/m^2/s"), grid(units="kg m**-2 s-1")),
    ],
)
def test_other_places_times_and_spellings_are_fine(tmp_path, first, other):
    files = [write_maps(tmp_path / "a.h5", **first), write_maps(tmp_path / "b.h5", **other)]
    assert len(Samples({"files": files, "fields": MAPS})) == 8


def test_stored_numbers_have_no_units_and_another_split_may_be_absent(tmp_path):
    files = [write_maps(tmp_path / f"{units}.h5", units) for units in ("K", "degC")]
    assert len(Samples({"files": files, "fields": {"f": {**MAPS["f"], "unpack": False}}})) == 8
    splits = {"train": {"files": tmp_path / "gone/*.h5"}, "val": {"files": files[0]}}
    assert len(Samples({"splits": splits, "fields": MAPS}, "val")) == 4


def test_a_partner_file(tmp_path):
    def load(axes, **coordinates):
        partner = {
            "file": write_maps(tmp_path / "b.h5", **coordinates),
            "dataset": "v",
            "axes": axes,
        }
        return Samples({"files": write_maps(tmp_path / "a.h5"), "fields": {**MAPS, "g": partner}})

    with pytest.raises(DataError, match="lat falls for v in .*b.h5, but .*a.h5.*reversed on y"):
        load("yx", lat=-NORTHWARD, lon=EASTWARD)
    with pytest.raises(DataError, match=r"b.h5 has the dimensions \(lon, lat\), and `axes: yx`"):
        load("yx", lon=EASTWARD, lat=NORTHWARD)
    assert len(load("xy", lon=EASTWARD, lat=NORTHWARD)) == 4


@pytest.mark.parametrize(
    "axes, other_axes, other, message",
    [
        ("zyx", "yx", {"lon": None, "lat": None}, "transposed"),
        ("tyx", "tyx", dict.fromkeys(["lat", "time", "lon"]), "transposed"),
        ("tyx", "tyx", grid(time=[3, 2, 1, 0]), "time falls .* reversed on t"),
        ("tyx", "yx", {"lat": None, "lon": np.arange(4) * 120 - 180}, "begins at 180 degrees"),
    ],
)
def test_a_partner_with_other_axes(tmp_path, axes, other_axes, other, message):
    path = write_maps(tmp_path / "a.h5", **grid(time=range(4), lon=np.arange(4) * 120))
    partner = {"file": write_maps(tmp_path / "b.h5", **other), "dataset": "v", "axes": other_axes}
    with pytest.raises(DataError, match=message):
        Samples({"files": path, "fields": {"f": {"dataset": ["v", partner], "axes": axes}}})


def test_channels_that_are_named_in_another_order(tmp_path):
    for name in ("tuvw", "tvuw"):
        write_maps(tmp_path / f"{name}.h5", variable=np.array(list(name), "S1"), x=None)
    with pytest.raises(DataError, match=r"the channels \(t, v, u, w\), but .* \(t, u, v, w\)"):
        Samples({"files": tmp_path / "*.h5", "fields": {"f": {"dataset": "v", "axes": "cx"}}})


def test_openpmd_labels(tmp_path):
    for name, labels in (("a.h5", "zyx"), ("b.h5", "xyz")):
        with h5py.File(tmp_path / name, "w") as file:
            file.attrs["openPMD"] = "1.1.0"
            file["E/x"] = np.ones((2, 2, 2))
            file["E"].attrs["axisLabels"] = np.array(list(labels), "S1")
            file["E/x"].attrs["position"] = [0.5] * 3
    with pytest.raises(DataError, match=r"\(x, y, z\), but .*\(z, y, x\)"):
        Samples({"files": tmp_path / "*.h5", "fields": {"f": {"dataset": "E/x", "axes": "zyx"}}})


def write_runs(folder, *time_axes, frames=0):
    """Write a file of two runs for each (times, units) or (times, units, calendar).

    A frame's values are its number in its file.
    """
    for number, (times, units, *calendar) in enumerate(time_axes):
        frame_numbers = np.arange(len(times), dtype="f4")
        with h5py.File(folder / f"{number}.h5", "w") as file:
            file["v"] = np.broadcast_to(frame_numbers[:, None], (2, len(times), 3))
            with_dimensions(file["v"], run=None, time=(times, units), x=None)
            if calendar:
                file["time"].attrs["calendar"] = calendar[0]
    return {
        "files": folder / "*.h5",
        "fields": {"f": {"dataset": "v", "axes": "ntx", "frames": frames}},
        "labels": {"t": {"dataset": "time", "axes": "t", "frames": frames}},
    }


@pytest.mark.parametrize(
    "calendar, units, expected",
    [
        ("standard", "hours since 2000-02-01", [744, 750]),
        ("gregorian", "days since 2000-3-1 12:00:00.0 UTC", [1452, 1596]),
        ("noleap", "minutes since 2001-01-01T00:30", [8760.5, 8760.6]),
        ("360_day", "hours since 2000-02-01", [720, 726]),
    ],
)
def test_times_are_counted_as_in_the_first_file(tmp_path, calendar, units, expected):
    spec = write_runs(
        tmp_path, ([0, 6], "hours since 2000-01-01", calendar), ([0, 6], units, calendar)
    )
    assert [sample["t"] for sample in Samples(spec)][-2:] == pytest.approx(expected)

    stored_times = {**spec["labels"]["t"], "unpack": False}
    state = Loader({**spec, "labels": {"t": stored_times}}, 1).state_dict()
    with pytest.raises(SpecError, match="write `unpack: false` in labels.t"):
        Loader(spec, 1).load_state_dict(state)

    splits = {"train": {"files": tmp_path / "0.h5"}, "val": {"files": tmp_path / "1.h5"}}
    assert Samples({**spec, "splits": splits}, "val")[0]["t"] == pytest.approx(expected[0])


@pytest.mark.parametrize(
    "other", [("months since 2000-01-01",), ("days since 2000-01-01", "noleap")]
)
def test_times_that_cannot_be_related(tmp_path, other):
    with pytest.raises(DataError, match=f"labels.t: time in .*1.h5 is in '{other[0]}.*0.h5"):
        Samples(write_runs(tmp_path, ([0, 6], "days since 2000-01-01"), ([0, 6], *other)))


@pytest.mark.parametrize("key", ["vectors", "pseudovectors"])
def test_vectors_follow_an_axis_that_falls(tmp_path, framework, engine, key):
    """The field (u, v) = (x, y) has a divergence of 2, which no symmetry of a vector changes."""
    x = np.arange(5.0) - 2
    y = 2 - np.arange(5.0)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for name, values in zip("uv", np.meshgrid(x, y), strict=True):
            file[name] = values.astype("f4")
            with_dimensions(file[name], y=y, x=x)
    spec = {
        "files": tmp_path / "a.h5",
        "fields": {"f": {"dataset": ["u", "v"], "axes": "yx", key: [0, 1]}},
        "symmetry": {"flip": "xy", "permute": "xy"},
        "epoch_size": 40,
    }
    out = one_epoch(framework, spec, 8, ["f"], **engine)
    assert len(np.unique(out["symmetry"], axis=0)) == 8
    for (u, v), matrix in zip(out["f"], out["symmetry"], strict=True):
        sign = round(np.linalg.det(matrix)) if key == "pseudovectors" else 1
        assert (np.gradient(u, x, axis=1) + np.gradient(v, y, axis=0) == 2 * sign).all()


HOURS = "hours since 2000-01-01"
GAPPY = ([0, 6, 12, 48, 54, 60], HOURS)
EVEN = ([0, 6, 12], HOURS)


@pytest.mark.parametrize(
    "frames, region, expected",
    [
        ([0, 2], None, [[0, 6], [6, 12], [48, 54], [54, 60]]),
        ([0, 3, 2], None, [[0, 12], [48, 60]]),
        ([0, 2], [1, None, 2], [[48, 60]]),
        ([0, 2], [2, 5], [[48, 54]]),
    ],
)
def test_no_window_spans_a_gap(tmp_path, engine, frames, region, expected):
    spec = {**write_runs(tmp_path, GAPPY, frames=frames), "region": region and {"t": region}}
    with pytest.warns(UserWarning, match="windows of train span a gap.* before frame 3 of .*0.h5"):
        out = one_epoch("torch", spec, 3, ["f", "t"], train=False, **engine)
    assert out["t"].tolist() == expected * 2
    assert np.array_equal(np.take(GAPPY[0], out["f"][..., 0].astype(int)), out["t"])


def test_gaps_among_files_and_in_the_commands(cli, tmp_path):
    spec = write_runs(tmp_path, EVEN, GAPPY, EVEN, frames=[0, 2])
    with h5py.File(tmp_path / "1.h5", "r+") as file:
        file["v"][1, 3] = np.nan
    with pytest.warns(UserWarning, match="2 of the 18 windows") as caught:
        samples = Samples({**spec, "labels": None})
    assert len(caught) == 1
    assert len(Samples({**spec, "gaps": "ignore"})) == 18
    even_starts = [0, 1] * 2  # of the windows in a file's two runs
    gappy_starts = [0, 1, 3, 4] * 2
    starts = [samples.locate(index).frame for index in range(16)]
    assert starts == even_starts + gappy_starts + even_starts
    report = cli("check", save_spec(tmp_path, **spec), "--deep", "--json", code=1)
    assert [bad["index"] for bad in report["bad_samples"]] == [10]
    with pytest.raises(SpecError, match="6 of the 6 windows"):
        Samples(write_runs(tmp_path, GAPPY, frames=[0, 4]) | {"files": tmp_path / "0.h5"})


def test_a_step_backwards_is_a_gap(tmp_path):
    with pytest.warns(UserWarning, match="span a gap"):
        samples = Samples(write_runs(tmp_path, ([0, 6, 12, 6, 12], HOURS), frames=[0, 2]))
    assert [sample["t"].tolist() for sample in samples] == [[0, 6], [6, 12], [6, 12]] * 2


def test_times_behind_bounds_and_virtual_datasets(tmp_path):
    spec = write_runs(tmp_path, *(([0, 1], f"days since 2001-{month}-1") for month in (1, 2)))
    layout = h5py.VirtualLayout((2,), "i8")
    for number in range(2):
        layout[number] = h5py.VirtualSource(str(tmp_path / f"{number}.h5"), "time", (2,))[0]
        with h5py.File(tmp_path / f"{number}.h5", "r+") as file:
            file["edges"] = [[0, 1], [1, 2]]
            file["time"].attrs["bounds"] = "edges"
            with_dimensions(file["edges"], time=[], ends=None)
    spec["labels"]["edges"] = {"dataset": "edges", "axes": "tc", "frames": 0}
    assert Samples(spec)[-1]["edges"].tolist() == [32, 33]
    with h5py.File(tmp_path / "joined.nc", "w") as file:
        file.create_virtual_dataset("time", layout)
    spec["labels"]["t"]["file"] = tmp_path / "joined.nc"
    with pytest.raises(DataError, match="joins sources in 'days since 2001-1-1' and"):
        Samples(spec)


def test_a_label_may_be_the_time_coordinate(tmp_path):
    spec = write_runs(tmp_path, GAPPY, frames=[0, 2])
    with h5py.File(tmp_path / "0.h5", "r+") as file:
        file["v"].dims[1].detach_scale(file["time"])
    with pytest.warns(UserWarning, match="span a gap"):
        assert len(Samples(spec)) == 8


def test_keep_counts_the_trajectories_that_it_cuts_through(tmp_path):
    spec = write_runs(tmp_path, EVEN, GAPPY, ([90, 96], HOURS))
    spec["labels"]["t"]["keep"] = [0, 50]
    with pytest.warns(UserWarning, match="2 trajectories lie only partly inside .*1.h5.*`region`"):
        assert len(Samples(spec)) == 6
