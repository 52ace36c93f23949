"""`join` in time: many files or matches as one trajectory."""

from resource import RLIM_INFINITY, RLIMIT_NOFILE

import h5py
import numpy as np
import pytest
from support import damage_chunk, noise, one_epoch, with_dimensions, write

from dali_cosmo import DataError, Samples, Spec, SpecError
from dali_cosmo._catalog import saved


def write_snapshots(folder, steps, run="a", **other_datasets):
    """Write a file for each step, whose cells all hold that step. Returns a spec for all runs."""
    (folder / run).mkdir(exist_ok=True)
    for step in steps:
        datasets = {"rho": np.full((3, 4), float(step)), **other_datasets}
        write(folder / run / f"snap_{step}.h5", datasets)
    return {
        "files": f"{folder}/*/snap_{{step}}.h5",
        "join": {"t": "step"},
        "fields": {"x": {"dataset": "rho", "axes": "xy", "frames": [0, 2]}},
    }


def windows(spec, split="train"):
    """Return each sample as a list, with the value of each of its frames."""
    return [sample["x"][:, 0, 0].tolist() for sample in Samples(spec, split)]


def test_files_follow_their_numbers_and_a_star_keeps_runs_apart(tmp_path):
    write_snapshots(tmp_path, ["-0.5", "0", "0.5", "1e0"], "b")
    spec = write_snapshots(tmp_path, ["8", "09", "10"])
    assert windows(spec) == [[8, 9], [9, 10], [-0.5, 0], [0, 0.5], [0.5, 1]]
    location = Samples(spec).locate(1)
    assert location.file == f"{tmp_path}/a/snap_09.h5"
    assert location.dataset == "rho"
    assert location.frame is None


@pytest.mark.parametrize(
    "names",
    [
        "2019_9 2019_10 2019_11 2020_01",
        "2019-12-30 2019-12-31 2020-01-01 2020-01-03",
        "2019-12-31T12 2019-12-31T18 2020-01-01T00 2020-01-01T12",
        "20191231_2350 20191231_2355 20200101_0000 20200101_0010",
        "2020-02-28_12:00:00 2020-02-29_00:00:00 2020-02-29_12:00:00 2020-03-01_12:00:00",
        "000101-005012 005101-010012 010101-015012 020101-025012",
        "201911 201912 202001 202003",
        "20191030 20191031 20191101 20191103",
        "2019123112 2019123118 2020010100 2020010112",
        "20191231 20191231T12 20200101 20200102",
        "1979-01 1980 1981 1983",
        "000111 000112 000113 000201",
        "1980-1989 1990-1999 2000-2009 2020-2029",
    ],
)
def test_files_follow_their_dates_and_a_missing_one_is_a_gap(tmp_path, names):
    spec = write_snapshots(tmp_path, range(4))
    for step, name in enumerate(names.split()):
        (tmp_path / f"a/snap_{step}.h5").rename(tmp_path / f"a/snap_{name}.h5")
    with pytest.warns(UserWarning, match="gap"):
        assert windows(spec) == [[0, 1], [1, 2]]
    assert windows({**spec, "gaps": "ignore"}) == [[0, 1], [1, 2], [2, 3]]


def test_a_date_may_be_in_several_captures_also_in_a_side_file(tmp_path):
    for step, (year, month) in enumerate([(2019, 11), (2019, 12), (2020, 1)]):
        folder = tmp_path / str(year)
        folder.mkdir(exist_ok=True)
        write(folder / f"up_{month}.h5", {"rho": np.full((3, 4), step)})
        write(folder / f"down_{month}.h5", {"rho": np.full((3, 4), -step)})
    field = {"dataset": "rho", "axes": "xy", "frames": [0, 2]}
    spec = {"files": tmp_path / "{year}/up_{month}.h5", "join": {"t": ["year", "month"]}}
    Spec(**spec, fields={"x": field}).save(tmp_path / "spec.yaml")
    assert windows(tmp_path / "spec.yaml") == [[0, 1], [1, 2]]

    spec["fields"] = {"x": {**field, "file": tmp_path / "{year}/down_{month}.h5"}}
    assert windows(spec) == [[0, -1], [-1, -2]]

    with pytest.raises(DataError, match="month-year is '11-2019', not a number or a date"):
        windows({**spec, "join": {"t": ["month", "year"]}})


def test_time_comes_first_unless_the_layout_says_otherwise(tmp_path):
    spec = write_snapshots(tmp_path, [0, 1], v=noise((5, 3, 4), "f4"))
    spec["fields"] = {
        "list": {"dataset": ["rho", "rho"], "axes": "xy", "frames": [0, 2]},
        "channels": {"dataset": "v", "axes": "cxy", "frames": [0, 2]},
        "last": {"dataset": "v", "axes": "cxy", "frames": [0, 2], "layout": "cxyt"},
        "one": {"dataset": "v", "axes": "cxy", "frames": 1},
    }
    shapes = [values.shape for values in Samples(spec)[0].values()]
    assert shapes == [(2, 2, 3, 4), (2, 5, 3, 4), (5, 3, 4, 2), (5, 3, 4)]


def test_labels_come_from_each_file_and_static_ones_from_the_first_alone(tmp_path):
    spec = write_snapshots(tmp_path, [1, 2, 3])
    start = noise((3, 4), "f4")
    for step in (1, 2, 3):
        with h5py.File(tmp_path / f"a/snap_{step}.h5", "a") as file:
            file.attrs["z"] = 1 / step
            if step == 1:
                file["start"] = start
                file["params"] = [4.0, 5.0, 6.0]
    (tmp_path / "ages.csv").write_text("snap,age\n3,30\n1,10\n2,20\n")
    spec["fields"]["start"] = {"dataset": "start", "axes": "xy"}
    age = {"file": tmp_path / "ages.csv", "row": "{step}", "key": "snap", "columns": "age"}
    spec["labels"] = {
        "z": {"attribute": "z", "frames": 1},
        "step": {"capture": "step", "frames": [0, 2]},
        "age": {**age, "frames": [0, 2]},
        "params": {"dataset": "params"},
    }
    last = Samples(spec)[1]
    assert last["z"] == np.float32(1 / 3)
    assert last["step"].tolist() == [2, 3]
    assert last["age"].tolist() == [20, 30]
    assert last["params"].tolist() == [4, 5, 6]
    assert np.array_equal(last["start"], start)

    (tmp_path / "a/snap_1.h5").unlink()
    with pytest.raises(DataError, match=r"snap_2.h5: has no 'start'"):
        Samples(spec)


def write_years(folder, first_hours, frame_counts=(4, 4, 4)):
    """Write 2000.h5, 2001.h5 and so on, with frames 6 hours apart. Each cell holds its time."""
    for number, (first_hour, frame_count) in enumerate(zip(first_hours, frame_counts, strict=True)):
        hours = first_hour + 6 * np.arange(frame_count)
        with h5py.File(folder / f"{2000 + number}.h5", "w") as file:
            file["v"] = np.broadcast_to(hours[:, None, None], (frame_count, 2, 2)).astype("f4")
            with_dimensions(file["v"], time=(hours, "hours since 2000-01-01"), x=None, y=None)
    return {
        "files": f"{folder}/{{year}}.h5",
        "join": {"t": "year"},
        "fields": {"x": {"dataset": "v", "axes": "txy", "frames": [0, 2]}},
    }


def test_files_of_several_frames_with_a_capture_and_one_side_file_for_all(tmp_path):
    spec = write_years(tmp_path, [0, 12, 30], [2, 3, 1])
    height = noise((2, 2), "f4")
    side_file = write(tmp_path / "all.hdf5", {"height": height, "sun": np.arange(6.0)})
    spec["fields"]["x"]["dataset"] = ["v", {"file": side_file, "dataset": "height", "axes": "xy"}]
    spec["labels"] = {
        "year": {"capture": "year", "frames": [0, 2]},
        "sun": {"file": side_file, "dataset": "sun", "axes": "t", "frames": 1},
    }
    samples = Samples(spec)
    assert len(samples) == 5
    years = [2000, 2000, 2001, 2001, 2001, 2002]
    for frame, sample in enumerate(samples):
        assert sample["x"][0, :, 0, 0].tolist() == [6 * frame, 6 * frame + 6]
        assert (sample["x"][1] == height).all()
        assert sample["year"].tolist() == years[frame : frame + 2]
        assert sample["sun"] == frame + 1
    location = samples.locate(3)
    assert (location.file, location.frame) == (f"{tmp_path}/2001.h5", 1)


def test_a_missing_snapshot_is_a_gap(tmp_path):
    spec = write_snapshots(tmp_path, [0, 10, 20, 40, 50])
    with pytest.warns(UserWarning, match=r"1 of the 4 windows .* before .*snap_40.h5") as caught:
        assert windows(spec) == [[0, 10], [10, 20], [40, 50]]
    assert caught[0].filename == __file__  # the warning points at the user's code
    assert len(windows(spec | {"gaps": "ignore"})) == 4

    # Three snapshots are enough to show it.
    (tmp_path / "a/snap_0.h5").unlink()
    (tmp_path / "a/snap_50.h5").unlink()
    with pytest.warns(UserWarning, match="span a gap"):
        assert windows(spec) == [[10, 20]]


@pytest.mark.parametrize("first_hour", [54, 42, 30], ids=["late", "repeated", "earlier"])
def test_time_coordinates_show_a_gap_between_files(tmp_path, first_hour):
    spec = write_years(tmp_path, [0, 24, first_hour])  # the second file ends at hour 42
    with pytest.warns(UserWarning, match=r"1 of the 11 windows .* frame 0 of .*2002.h5"):
        assert [42, first_hour] not in windows(spec)


@pytest.mark.filterwarnings("error")
def test_time_coordinates_overrule_dates_in_names_and_may_differ_in_units(tmp_path):
    for number, (month, day) in enumerate([("01", "30"), ("01", "31"), ("02", "01"), ("02", "02")]):
        with h5py.File(tmp_path / f"{month}{day}.h5", "w") as file:
            file["v"] = np.full((1, 2, 2), number, "f4")
            units = f"days since 2000-{month}-{day}"
            with_dimensions(file["v"], time=([0], units), x=None, y=None)
    fields = {"x": {"dataset": "v", "axes": "txy", "frames": [0, 2]}}
    spec = {"files": f"{tmp_path}/{{day}}.h5", "join": {"t": "day"}, "fields": fields}
    assert windows(spec) == [[0, 1], [1, 2], [2, 3]]


def test_each_file_keeps_its_own_type_packing_and_order(tmp_path, engine):
    values = noise((4, 6, 6), "i2") % 1000
    types_and_orders = [(">f8", "F"), ("i2", "F"), ("i2", "F"), ("i2", "C")]
    for step, (dtype, order) in enumerate(types_and_orders):
        np.save(tmp_path / f"{step}.npy", values[step].astype(dtype, order=order))
        with h5py.File(tmp_path / f"{step}.h5", "w") as file:
            file["v"] = values[step]
            file["v"].attrs.update({"scale_factor": step + 1.0, "add_offset": 0.5})
    fields = {
        "packed": {"dataset": "v", "axes": "xy", "frames": [0, 4]},
        "npy": {"file": f"{tmp_path}/{{step}}.npy", "axes": "xy", "frames": [0, 4]},
    }
    spec = {"files": f"{tmp_path}/{{step}}.h5", "join": {"t": "step"}, "fields": fields}
    epoch = one_epoch("torch", spec, 1, fields, **engine)
    assert (epoch["npy"][0] == values).all()
    scale_factors = np.arange(1, 5)[:, None, None]
    assert (epoch["packed"][0] == values * scale_factors + 0.5).all()


def test_virtual_datasets_can_be_joined(tmp_path):
    values = noise((2, 3, 4), "f4")
    for step in range(2):
        layout = h5py.VirtualLayout((3, 4), "f4")
        for row in range(2):  # the third is left to the fill value
            source = write(tmp_path / f"row{step}{row}.h5", {"v": values[step, row]})
            layout[row] = h5py.VirtualSource(source, "v", (4,))
        with h5py.File(tmp_path / f"snap_{step}.h5", "w") as file:
            file.create_virtual_dataset("v", layout, fillvalue=step + 7)
        values[step, 2] = step + 7
    fields = {"x": {"dataset": "v", "axes": "xy", "frames": [0, 2]}}
    spec = {"files": f"{tmp_path}/snap_{{step}}.h5", "join": {"t": "step"}, "fields": fields}
    assert (Samples(spec)[0]["x"] == values).all()


@pytest.mark.parametrize(
    ("section", "keys", "message"),
    [
        ("labels", {"dataset": "edges", "axes": "t"}, "has 5 frames, but .* 4 in that file"),
        ("labels", {"file": "all.npy", "axes": "t"}, "has 13 frames, but .* 12 in the join"),
        ("fields", {"dataset": "longer", "axes": "txy"}, "has 5 frames, but .* has 4"),
        ("fields", {"file": "whole.npy", "axes": "txy"}, "13 frames in all, but v has 12"),
    ],
)
def test_datasets_that_would_drift_apart_are_refused_whatever_the_region(
    tmp_path, monkeypatch, section, keys, message
):
    """Each has one frame more than `v`: in each of the three files, or in a side file for all."""
    monkeypatch.chdir(tmp_path)
    spec = write_years(tmp_path, [0, 24, 48]) | {"region": {"t": [0, 12]}, "labels": {}}
    np.save("all.npy", np.arange(13))
    np.save("whole.npy", np.ones((13, 2, 2)))
    for year in range(2000, 2003):
        with h5py.File(f"{year}.h5", "a") as file:
            file["edges"] = np.arange(5)
            file["longer"] = np.ones((5, 2, 2))
    spec[section]["other"] = {**keys, "frames": 0}
    with pytest.raises(DataError, match=message):
        Samples(spec)


def test_a_dataset_without_time_stands_for_each_frame_of_its_file(tmp_path):
    spec = write_years(tmp_path, [0, 12, 30], [2, 3, 1])
    for year in range(2000, 2003):
        with h5py.File(tmp_path / f"{year}.h5", "a") as file:
            file["mask"] = np.full((2, 2), year)
    spec["fields"]["x"] |= {"dataset": [{"dataset": "mask", "axes": "xy"}, "v"], "frames": 0}
    channels = [sample["x"][:, 0, 0].tolist() for sample in Samples(spec)]
    assert channels == [[2000, 0], [2000, 6], [2001, 12], [2001, 18], [2001, 24], [2002, 30]]


def test_a_transform_takes_a_label_of_several_frames(tmp_path):
    spec = write_snapshots(tmp_path, range(6))
    spec["labels"] = {"steps": {"capture": "step", "frames": [0, 2]}}
    epoch = one_epoch("torch", spec, 4, ["steps"], transform=lambda sample: sample, device="cpu")
    assert (epoch["steps"] == epoch["index"][:, None] + [0, 1]).all()


def test_a_sample_may_span_more_files_than_are_kept_open(tmp_path, monkeypatch):
    def low_file_limit(resource):
        limit = 64 if resource == RLIMIT_NOFILE else RLIM_INFINITY
        return limit, limit

    monkeypatch.setattr("resource.getrlimit", low_file_limit)
    spec = write_snapshots(tmp_path, range(30))
    spec["fields"]["x"]["frames"] = [0, 30]
    assert windows(spec) == [list(range(30))]


def test_fractions_keep_runs_whole_and_stay_when_snapshots_are_added(tmp_path):
    for run in range(10):
        spec = write_snapshots(tmp_path, range(100 * run + 1, 100 * run + 4), f"run{run}")
    spec["splits"] = {"val": {"fraction": 0.3}}

    def runs_in(split):
        return {first_step // 100 for first_step, _ in windows(spec, split)}

    held_out = runs_in("val")
    assert len(held_out) == 3
    assert held_out.isdisjoint(runs_in("train"))
    for run in range(10):
        write_snapshots(tmp_path, [100 * run], f"run{run}")
    assert runs_in("val") == held_out


def test_a_saved_join_is_used_until_a_file_changes(tmp_path, monkeypatch):
    monkeypatch.setattr(saved, "_MANY_GROUPS", 4)
    spec = write_snapshots(tmp_path, range(4))
    before = windows(spec)
    with monkeypatch.context() as patch:
        patch.setattr(saved, "build_catalog", None)  # building it again would fail
        assert windows(spec | {"weights": [1, 2, 3]}) == before
    write(tmp_path / "a/snap_3.h5", {"rho": np.full((3, 4), 9.0)})
    assert windows(spec)[-1] == [2, 9]


def test_an_error_names_the_file_that_failed(tmp_path):
    spec = write_snapshots(tmp_path, range(3))
    path = write(tmp_path / "a/snap_2.h5", {"rho": noise((3, 4), "f8")}, fletcher32=True)
    damage_chunk(path, "rho", 0)
    with pytest.raises(DataError, match=r"snap_1.h5: rho, from .*snap_2.h5: rho"):
        Samples(spec)[1]


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("snap_02.h5", np.ones((3, 4)), r"snap_02.h5 and .*snap_2.h5 both have step = 2"),
        ("snap_3.h5", np.ones((3, 5)), r"snap_3.h5: rho has shape \(3, 5\), but .*snap_0.h5"),
        ("snap_3.h5", np.ones((1, 3, 4)), r"snap_3.h5: rho has shape \(1, 3, 4\)"),
        ("snap_last.h5", np.ones((3, 4)), "capture step is 'last', not a number"),
        ("snap_2019-10.h5", np.ones((3, 4)), "capture step is '0', not a date like the others"),
    ],
)
def test_files_that_cannot_be_joined(tmp_path, name, values, message):
    spec = write_snapshots(tmp_path, range(3))
    write(tmp_path / "a" / name, {"rho": values})
    with pytest.raises(DataError, match=message):
        Samples(spec | {"crop": 2})


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"join": {"t": "stp"}}, "join.t: .*Did you mean 'step'"),
        ({"join": {"t": {"step": None}}}, "not the name of a capture"),
        ({"join": {"t": "step", "x": "step"}}, "names a capture twice"),
        ({"join": None}, "needs a time axis.*add `join`"),
        ({"fields": {"x": {"dataset": "rho", "axes": "xy"}}}, "only the first file"),
        ({"fields": {"x": {"dataset": "rho", "axes": "xy"}}, "join": {"z": "step"}}, "has z"),
        ({"splits": {"val": {"fraction": 0.5, "by": "step"}}}, "never divided"),
        ({"frame_steps": [1, 1]}, "twice"),
        ({"frame_steps": [0]}, "greater than or equal to 1"),
        ({"frame_steps": 2, "labels": {"frame_step": {"capture": "step"}}}, "Rename it"),
    ],
)
def test_keys_that_cannot_work(tmp_path, keys, message):
    spec = write_snapshots(tmp_path, [0]) | keys
    with pytest.raises(SpecError, match=message):
        Spec(**spec)


def test_frame_steps_are_numbered_by_trajectory_then_step_then_frame(tmp_path):
    write_snapshots(tmp_path, range(10, 12), "b")
    spec = write_snapshots(tmp_path, range(4)) | {"frame_steps": [3, 1, 9]}
    assert windows(spec) == [[0, 3], [0, 1], [1, 2], [2, 3], [10, 11]]
    assert [sample["frame_step"] for sample in Samples(spec)] == [3, 1, 1, 1, 1]
    with pytest.raises(SpecError, match="needs 10 frames at the least of the `frame_steps`"):
        Samples(spec | {"frame_steps": [9]})
