"""Splits by `where`, `exclude` and dates."""

import datetime

import h5py
import numpy as np
import pytest
from support import one_epoch, save_spec, with_dimensions, write

from dali_cosmo import DataError, Samples, Spec, SpecError
from dali_cosmo.torch import Loader

OM = np.linspace(0.1, 0.5, 41).astype("f4")  # in steps of 0.01
S8 = np.tile([0.7, 0.9], 21)[:41]


@pytest.fixture
def suite(tmp_path):
    path = write(tmp_path / "a.h5", {"v": np.arange(41.0)[:, None], "om": OM, "s8": S8})
    return {
        "files": path,
        "fields": {"x": {"dataset": "v", "axes": "nx"}},
        "labels": {"om": {"dataset": "om", "normalize": ["log"]}, "s8": {"dataset": "s8"}},
    }


def numbers(spec, split="train"):
    return [int(sample["x"].flat[0]) for sample in Samples(spec, split)]


def test_where_takes_stored_values_with_both_ends_out_of_train(suite):
    suite["splits"] = {"test": {"where": {"om": [0.3, 0.35]}}}
    assert numbers(suite, "test") == list(range(20, 26))
    assert numbers(suite) == [*range(20), *range(26, 41)]
    suite["splits"]["test"]["where"]["s8"] = [0.8, np.inf]
    assert numbers(suite, "test") == [21, 23, 25]
    assert len(numbers(suite)) == 38


def test_where_takes_its_samples_from_fractions_and_moves_no_other(suite):
    suite["splits"] = {"val": {"fraction": 0.3}}
    before = {split: set(numbers(suite, split)) for split in ("train", "val")}
    suite["splits"]["test"] = {"where": {"om": [0.2, 0.35]}}
    held_out = set(range(10, 26))
    assert set(numbers(suite, "test")) == held_out
    for split, samples in before.items():
        assert samples & held_out
        assert set(numbers(suite, split)) == samples - held_out


def test_where_takes_its_samples_from_splits_by_region_or_select(suite):
    held_out = {"where": {"om": [0.1, 0.12]}}
    suite["splits"] = {
        "train": {"select": {"first": 30}},
        "val": {"select": {"range": [30, 41]}},
        "part": {"region": {"x": [0, 1]}},
        "test": held_out,
    }
    assert numbers(suite) == list(range(3, 30))
    assert numbers(suite, "val") == list(range(30, 41))
    assert numbers(suite, "part") == list(range(3, 41))


def test_ranges_that_touch_warn_of_the_samples_that_they_share(suite):
    suite["splits"] = {"val": {"where": {"om": [0.2, 0.3]}}, "test": {"where": {"om": [0.3, 0.4]}}}
    with pytest.warns(UserWarning, match="1 of its samples also lie in the `where` of test"):
        assert numbers(suite, "val") == list(range(10, 21))


def test_where_takes_the_ends_of_a_computed_grid(suite):
    grid = np.arange(41) * 0.1 - 1
    assert grid[13] > 0.3 and grid[12] != 0.2
    ids = 2**60 + np.arange(41)
    write(suite["files"], {"v": np.arange(41.0)[:, None], "om": grid, "s8": ids})
    suite["labels"] = {"om": {"dataset": "om"}, "s8": {"dataset": "s8"}}
    for ranges in ({"om": [0, 0.3]}, {"s8": ids[[10, 13]].tolist()}):
        assert numbers(suite | {"splits": {"test": {"where": ranges}}}, "test") == [10, 11, 12, 13]


def test_where_beside_keep_select_and_files_of_its_own(suite):
    suite["labels"]["s8"]["keep"] = [0.6, 0.8]
    suite["splits"] = {
        "train": {"where": {"om": [0.1, 0.3]}},
        "test": {"where": {"om": [0.3, 0.5]}, "select": {"first": 3}},
        "other": {"files": suite["files"], "where": {"om": [0.1, 0.13]}},
    }
    assert numbers(suite) == list(range(0, 20, 2))
    assert numbers(suite, "test") == [20, 22, 24]
    assert numbers(suite, "other") == [0, 2]


@pytest.mark.parametrize(
    ("keys", "split", "message"),
    [
        ({"where": {"omega": [0, 1]}}, "test", "is no label"),
        ({"where": {"om": [0.4, 0.3]}}, "test", "not a range"),
        ({"where": {"om": [0.3, None]}}, "test", "For an open end"),
        ({"where": {"om": 0.3}}, "test", "not a range"),
        (
            {"where": {"om": [-2, -1]}},
            "test",
            "takes no sample; before normalising, om runs from 0.1",
        ),
        ({"where": {"om": [0, 1]}}, "train", "leaves nothing for train"),
        ({"where": {"om": [0, 1]}, "fraction": 0.1}, "test", "cannot stand beside"),
    ],
)
def test_a_where_that_cannot_work(suite, keys, split, message):
    with pytest.raises(SpecError, match=message):
        Samples(suite | {"splits": {"test": keys}}, split)


def test_a_state_is_refused_once_another_range_is_held_out(suite):
    def make_loader(bounds):
        return Loader(suite | {"splits": {"test": {"where": {"om": bounds}}}}, 5, device="cpu")

    state = make_loader([0.3, 0.35]).state_dict()
    make_loader([0.3, 0.35]).load_state_dict(state)
    with pytest.raises(SpecError, match="splits.test.where was"):
        make_loader([0.2, 0.25]).load_state_dict(state)


def test_excluded_samples_are_in_no_split_of_those_files(suite):
    suite["select"] = {"exclude": [40, 3, 3]}
    remaining = [0, 1, 2, *range(4, 40)]
    assert numbers(suite) == remaining
    assert numbers(suite | {"select": {"exclude": []}}) == list(range(41))

    suite["splits"] = {"val": {"fraction": 0.2}}
    assert sorted(numbers(suite) + numbers(suite, "val")) == remaining
    suite["splits"] = {
        "train": {"select": {"first": 5}},
        "val": {"select": {"exclude": list(range(38))}},
        "other": {"files": suite["files"]},
    }
    assert numbers(suite) == [0, 1, 2, 4]
    assert numbers(suite, "val") == [38, 39]
    assert len(numbers(suite, "other")) == 41


def test_excluding_samples_moves_no_other(suite):
    suite["splits"] = {"val": {"fraction": 0.3, "identity": "order"}}
    for split in ("train", "val"):
        expected = [number for number in numbers(suite, split) if number > 9]
        assert numbers(suite | {"select": {"exclude": range(10)}}, split) == expected


def test_check_gives_the_numbers_that_exclude_bad_samples(suite, cli, tmp_path):
    with h5py.File(suite["files"], "r+") as file:
        for row in (8, 30, 40):
            file["v"][row] = np.nan
    suite["labels"]["s8"]["keep"] = [0.6, 0.8]  # the even rows
    suite |= {"splits": {"val": {"fraction": 0.5}}, "select": {"exclude": [4]}}
    output = cli("check", save_spec(tmp_path, **suite), "--deep", code=1).out
    assert "`select: {exclude: [4, 15, 20]}`" in output
    suite["select"] = {"exclude": [4, 15, 20]}
    assert "0 bad samples" in cli("check", save_spec(tmp_path, **suite), "--deep").out


@pytest.mark.parametrize(
    ("rows", "message"), [([41], "all but row 41, but there are 41"), (range(41), "leaves none")]
)
def test_an_exclude_that_cannot_work(suite, rows, message):
    with pytest.raises(SpecError, match=message):
        Samples(suite | {"select": {"exclude": rows}})


# Dates


def write_run(path, frames, times=None, units=None, calendar=None):
    """Each frame holds its number in `frames`."""
    with h5py.File(path, "w") as file:
        file["v"] = np.array(frames, float)[:, None].repeat(2, axis=1)
        if units:
            with_dimensions(file["v"], time=(times, units), x=None)
        if calendar:
            file["time"].attrs["calendar"] = calendar


def between(files, *dates, **keys):
    field = {"dataset": "v", "axes": "tx", "frames": 0}
    return {"files": files, "fields": {"x": field}, "region": {"t": dates}, **keys}


def test_dates_in_a_coordinate_with_the_end_left_out(tmp_path):
    path = tmp_path / "a.nc"
    write_run(path, range(12), 6 * np.arange(12), "hours since 2018-12-31")
    assert numbers(between(path, "2019-01-01", "2019-01-02")) == [4, 5, 6, 7]
    assert numbers(between(path, "2019-1-1T00:01", None)) == list(range(5, 12))
    assert numbers(between(path, None, "2019", 3)) == [0, 3]
    from_xarray = np.array(["2019-01-01", "2019-01-01T12"], "datetime64[ns]")
    assert numbers(between(path, *from_xarray)) == [4, 5]
    noon_in_paris = datetime.datetime.fromisoformat("2019-01-01T13:00+01:00")
    assert numbers(between(path, datetime.date(2019, 1, 1), noon_in_paris)) == [4, 5]

    (tmp_path / "spec.yaml").write_text(
        "{files: a.nc, fields: {x: {dataset: v, axes: tx}}, region: {t: [2019-01-02, 2030-01-01]},"
        " labels: {hour: {dataset: time, axes: t}}}"
    )
    Spec.load(tmp_path / "spec.yaml").save(tmp_path / "saved.yaml")
    [sample] = Samples(tmp_path / "saved.yaml")
    assert sample["x"][:, 0].tolist() == [8, 9, 10, 11]
    assert sample["hour"].tolist() == [48, 54, 60, 66]


def test_dates_in_a_models_calendar_and_in_float32(tmp_path):
    write_run(tmp_path / "a.nc", range(70), np.arange(70), "days since 2000-01-01", "360_day")
    assert numbers(between(tmp_path / "a.nc", "2000-02-30", "2000-03-02")) == [59, 60]
    days = (60000 + np.arange(48) / 24).astype("f4")  # some are rounded down
    write_run(tmp_path / "b.nc", range(48), days, "days since 1858-11-17")
    for hour in range(1, 20):
        spec = between(tmp_path / "b.nc", f"2023-02-25 {hour}:00", f"2023-02-25 {hour + 2}:00")
        assert numbers(spec) == [hour, hour + 1]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("join", [None, {"t": "year"}])
def test_each_file_has_its_own_frames_between_the_dates(tmp_path, cli, join):
    for number, year in enumerate((2017, 2018, 2019)):
        frames = range(5 * number, 5 * number + 5)
        write_run(tmp_path / f"{year}.nc", frames, 73 * np.arange(5), f"days since {year}-01-01")
    spec = between(tmp_path / "{year}.nc", "2017-06-01", "2018-06-01", join=join)
    spec["splits"] = {"train": {}, "val": {"region": {"t": ["2018-06-01", None]}}}
    assert numbers(spec) == [3, 4, 5, 6, 7]
    assert numbers(spec, "val") == list(range(8, 15))
    assert not cli("check", save_spec(tmp_path, **spec), "--deep", "--json")["warnings"]
    assert cli("stats", save_spec(tmp_path, **spec), "--json")["x"]["mean"] == [5]

    spec["fields"]["x"]["frames"] = [0, 2]
    windows = one_epoch("torch", spec, 1, ["x"], train=False, device="cpu", shuffle_buffer="1 MB")
    assert windows["x"][:, 0, 0].tolist() == ([3, 4, 5, 6] if join else [3, 5, 6])
    spec["splits"]["val"]["region"]["t"][0] = "2018-03-01"
    [warning] = cli("check", save_spec(tmp_path, **spec), "--json")["warnings"]
    assert "train and val share" in warning


def test_dates_in_the_captures_of_a_join(tmp_path):
    for month in range(1, 13):
        write_run(tmp_path / f"2019_{month}.h5", [2 * month, 2 * month + 1])
        write(tmp_path / f"snap201901{month:02}.h5", {"v": np.full(2, month)})
    months = {"files": tmp_path / "{y}_{m}.h5", "join": {"t": ["y", "m"]}}
    assert numbers(between(None, "2019-11-01", "2020-01-01") | months) == [22, 23, 24, 25]
    for date in ("2019-11-15", "2019-12-30"):
        with pytest.raises(SpecError, match=f"{date} may lie among the 2 frames"):
            Samples(between(None, "2019-01-01", date) | months)

    days = between(tmp_path / "snap{day}.h5", "2019-01-02 12:00", "2019-01-05", join={"t": "day"})
    days["fields"]["x"]["axes"] = "x"
    assert numbers(days) == [3, 4]


@pytest.mark.parametrize(
    ("times", "units", "dates", "message"),
    [
        (None, None, ["2019", "2020"], "declares none"),
        ([0, 1, 2], "days", ["2019", "2020"], "declares none"),
        ([0, 1, 2], "days since 2000-01-01", ["2019", "2020"], "no frame lies in .* 2000-01-01"),
        ([0, 1, 2], "days since 2019-01-01", ["2019-02-30", None], "cannot be put in"),
        ([0, 9, 1], "days since 2019-01-01", ["2019", "2019-01-05"], "frame 1 of .* lies outside"),
        (None, None, ["2020", "2019"], "is empty"),
        (None, None, ["2019", 5], "is no part of an axis"),
        (None, None, ["2019-13-01", None], "is no part of an axis"),
        (None, None, ["2019-01-01"], "is no part of an axis"),
    ],
)
def test_dates_that_cannot_work(tmp_path, times, units, dates, message):
    write_run(tmp_path / "a.h5", range(3), times, units)
    with pytest.raises((SpecError, DataError), match=message):
        Samples(between(tmp_path / "a.h5", *dates))
