"""The commands, on a spec with unequal grids, joins, frame steps, weights and focus."""

import itertools

import h5py
import numpy as np
import pytest
import yaml
from support import damage_chunk, noise, save_spec, write

from dali_cosmo import Samples

RUNS = [noise((4, 12, 8), "f4"), noise((4, 16, 12), "f4", seed=1)]  # (t, x, y)


@pytest.fixture
def spec(tmp_path):
    """A spec for the two runs, each stored as 4 snapshots that are split into 2 files along x."""
    for run, snapshots in enumerate(RUNS):
        for step, snapshot in enumerate(snapshots):
            for part, values in enumerate(np.split(snapshot, 2)):
                datasets = {"rho": values, "w": [2 - run, 1]}
                write(tmp_path / f"run{run}_snap{step}.{part}.h5", datasets)
    return {
        "files": tmp_path / "run{run}_snap{step}.{part}.h5",
        "join": {"t": "step", "x": "part"},
        "fields": {"x": {"dataset": "rho", "axes": "xy", "frames": [0, 2]}},
        "labels": {
            "w": {"dataset": "w", "axes": "c", "columns": 0},
            "u": {"dataset": "w", "axes": "c", "columns": 1},
        },
        "crop": 4,
        "frame_steps": [1, 2],
        "weights": "w",
        "focus": {"field": "x", "above": 99, "chance": 0.5},
    }


def test_check_counts_them_and_has_nothing_to_say(cli, spec, tmp_path):
    report = cli("check", save_spec(tmp_path, **spec), "--deep", "--json")
    train = report["splits"]["train"]
    assert train["files"] == 16
    assert train["samples"] == 10
    assert train["epoch_size"] == 5 * (6 + 12)  # windows times tiles
    assert train["batch"]["frame_step"]["dtype"] == "int64"
    assert report["warnings"] == []
    assert report["bad_samples"] == []


@pytest.mark.parametrize(
    "changed_keys, expected",
    [
        ({"weights": "u", "select": {"first": 1}}, "weights does nothing, since each"),
        ({"splits": {"train": {}, "val": {"weights": "w"}}}, "splits.val.weights does nothing"),
        ({"focus": {"field": "x", "above": 1}}, "focus does next to nothing"),
        ({"focus": {"field": "x", "above": 99, "chance": 0}}, "its `chance` is 0"),
        ({"crop": None, "region": {"x": [0, 4], "y": [0, 4]}}, "a sample is not cropped"),
        ({"frame_steps": [1, 5]}, "has a window at the steps [5]"),
        ({"weights": None, "labels": {"s": {"capture": "step"}}}, "labels.s has no `frames`"),
        ({"crop": 5, "splits": {"train": {}, "val": {}}}, "leave out 31% of the cells"),
    ],
)
def test_check_says_what_does_nothing(cli, spec, tmp_path, changed_keys, expected):
    spec_path = save_spec(tmp_path, **spec | changed_keys)
    warnings = cli("check", spec_path, "--batch-size=1", "--json")["warnings"]
    assert any(expected in warning for warning in warnings), warnings


@pytest.mark.parametrize("fault", ["NaN", "never written", "checksum"])
def test_a_deep_check_finds_the_windows_with_a_bad_file(cli, spec, tmp_path, fault):
    bad_path = tmp_path / "run1_snap2.1.h5"
    with h5py.File(bad_path, "a") as file:
        del file["rho"]
        dataset = file.create_dataset("rho", (8, 12), "f4", chunks=(4, 4), fletcher32=True)
        dataset[:4] = 1
        if fault == "NaN":
            dataset[4:] = np.nan
        elif fault == "checksum":
            dataset[4:] = 1
    if fault == "checksum":
        damage_chunk(bad_path, "rho", 0)

    bad_samples = cli("check", save_spec(tmp_path, **spec), "--deep", "--json", code=1)[
        "bad_samples"
    ]
    # These have the frames 1 and 2, 2 and 3, and 0 and 2.
    assert [sample["index"] for sample in bad_samples] == [6, 7, 8]
    assert all(fault in sample["cause"] for sample in bad_samples)


def test_stats_count_each_cell_once(cli, spec, tmp_path):
    stats = cli("stats", save_spec(tmp_path, **spec), "--json")
    cells = np.concatenate([run.ravel() for run in RUNS]).astype("f8")
    np.testing.assert_allclose(stats["x"]["mean"], [cells.mean()])
    np.testing.assert_allclose(stats["x"]["std"], [cells.std()])
    assert stats.keys() == {"x", "w", "u"}


def test_preview_names_each_fields_own_snapshot(cli, spec, tmp_path):
    matplotlib = pytest.importorskip("matplotlib")
    field = spec["fields"]["x"]
    spec["fields"] = {"x": field | {"frames": 0}, "y": field | {"frames": 1}}
    spec |= {"select": {"first": 1}, "frame_steps": [3]}
    with matplotlib.rc_context({"svg.fonttype": "none"}):  # keeps titles as text
        cli("preview", save_spec(tmp_path, **spec), "--output", tmp_path / "a.svg", "--samples=1")
    picture = (tmp_path / "a.svg").read_text()
    assert "run0_snap0.0.h5, frame step 3" in picture
    assert "run0_snap3.0.h5" in picture


def test_inspect_mentions_a_join_that_works(cli, tmp_path):
    for run, step in itertools.product(range(2), range(3)):
        write(tmp_path / f"run{run}_snap{step}.h5", {"rho": noise((16, 16, 16), "f4", step)})
    printed = cli("inspect", tmp_path, "--spec").out
    spec = yaml.safe_load(printed)
    assert "join" not in spec

    for line in printed.splitlines():
        if line.startswith(("# join:", "# files:")):
            spec |= yaml.safe_load(line.removeprefix("# "))
    spec["fields"]["rho"]["frames"] = [0, 2]
    assert spec["join"] == {"t": "snap"}
    assert len(Samples(spec)) == 4
    assert "join:" not in cli("inspect", tmp_path / "run0_snap0.h5", "--spec").out
