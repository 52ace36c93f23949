"""The commands, on unequal grids, joins, frame steps, weights and focus."""

import itertools

import h5py
import numpy as np
import pytest
import yaml
from support import damage_chunk, noise, saved, write

from dali_cosmo import Samples


@pytest.fixture
def runs(tmp_path):
    """Two runs of unequal grids, as 4 snapshots in 2 slabs each; and their values."""
    values = [noise((4, 12, 8), "f4"), noise((4, 16, 12), "f4", seed=1)]
    for run, step, part in itertools.product(range(2), range(4), range(2)):
        slab = np.split(values[run][step], 2)[part]
        write(tmp_path / f"run{run}_snap{step}.{part}.h5", {"rho": slab, "w": [2 - run, 1]})
    keys = {
        "files": tmp_path / "run{run}_snap{step}.{part}.h5",
        "join": {"t": "step", "x": "part"},
        "fields": {"x": {"dataset": "rho", "axes": "xy", "frames": [0, 2]}},
        "labels": {
            name: {"dataset": "w", "axes": "c", "columns": at} for at, name in enumerate("wu")
        },
        "crop": 4,
        "frame_steps": [1, 2],
        "weights": "w",
        "focus": {"field": "x", "above": 99, "chance": 0.5},
    }
    return keys, values


def test_check_counts_them_and_has_nothing_to_say(cli, runs, tmp_path):
    report = cli("check", saved(tmp_path, **runs[0]), "--deep", "--json")
    train = report["splits"]["train"]
    assert [train[key] for key in ("files", "samples", "epoch_size")] == [16, 10, 5 * (6 + 12)]
    assert train["batch"]["frame_step"]["dtype"] == "int64"
    assert report["warnings"] == report["bad_samples"] == []


@pytest.mark.parametrize(
    ("change", "warning"),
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
def test_check_says_what_does_nothing(cli, runs, tmp_path, change, warning):
    found = cli("check", saved(tmp_path, **runs[0] | change), "--batch-size=1", "--json")
    assert any(warning in each for each in found["warnings"]), found["warnings"]


@pytest.mark.parametrize(
    ("symmetry", "idle"),
    [({}, ["vectors", "pseudoscalars"]), ({"flip": "xy", "proper": True}, ["pseudoscalars"])],
)
def test_check_says_which_marks_do_nothing(cli, tmp_path, symmetry, idle):
    path = write(tmp_path / "a.h5", {"v": noise((4, 3, 6, 6), "f4")})
    field = {"dataset": "v", "axes": "ncxy", "vectors": [0, 1], "pseudoscalars": [2]}
    found = cli(
        "check", saved(tmp_path, files=path, fields={"x": field}, symmetry=symmetry), "--json"
    )
    assert [each.split()[0] for each in found["warnings"]] == [f"fields.x.{key}" for key in idle]


@pytest.mark.parametrize("fault", ["NaN", "never written", "checksum"])
def test_a_deep_check_finds_the_windows_with_a_bad_slab(cli, runs, tmp_path, fault):
    with h5py.File(tmp_path / "run1_snap2.1.h5", "a") as file:
        del file["rho"]
        file.create_dataset("rho", (8, 12), "f4", chunks=(4, 4), fletcher32=True)[:4] = 1
        if fault != "never written":
            file["rho"][4:] = np.nan if fault == "NaN" else 1
    if fault == "checksum":
        damage_chunk(tmp_path / "run1_snap2.1.h5", "rho", 0)
    bad = cli("check", saved(tmp_path, **runs[0]), "--deep", "--json", code=1)["bad_samples"]
    assert [each["index"] for each in bad] == [6, 7, 8]  # the frames 1 and 2, 2 and 3, 0 and 2
    assert all(fault in each["cause"] for each in bad)


def test_stats_count_each_cell_once(cli, runs, tmp_path):
    keys, values = runs
    found = cli("stats", saved(tmp_path, **keys), "--json")
    cells = np.concatenate([each.ravel() for each in values]).astype("f8")
    np.testing.assert_allclose(found["x"]["mean"] + found["x"]["std"], [cells.mean(), cells.std()])
    assert found.keys() == {"x", "w", "u"}


def test_stats_of_a_finer_field_begin_where_its_region_does(cli, tmp_path):
    path = write(tmp_path / "a.h5", {"v": np.arange(16.0)})
    fields = {"x": {"dataset": "v", "axes": "x", "resolution": 2}}
    found = cli("stats", saved(tmp_path, files=path, fields=fields, region={"x": [3, 6]}), "--json")
    assert (found["x"]["min"], found["x"]["max"]) == ([6], [11])


def test_preview_names_each_fields_own_snapshot(cli, runs, tmp_path):
    matplotlib = pytest.importorskip("matplotlib")
    keys = runs[0] | {"select": {"first": 1}, "frame_steps": [3]}
    keys["fields"] = {name: keys["fields"]["x"] | {"frames": at} for at, name in enumerate("xy")}
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        cli("preview", saved(tmp_path, **keys), "--output", tmp_path / "a.svg", "--samples=1")
    shown = (tmp_path / "a.svg").read_text()
    assert "run0_snap0.0.h5, frame step 3" in shown and "run0_snap3.0.h5" in shown


def test_inspect_mentions_a_join_that_works(cli, tmp_path):
    for run, step in itertools.product(range(2), range(3)):
        write(tmp_path / f"run{run}_snap{step}.h5", {"rho": noise((16, 16, 16), "f4", step)})
    printed = cli("inspect", tmp_path, "--spec").out
    keys = yaml.safe_load(printed)
    assert "join" not in keys
    for line in printed.splitlines():
        keys |= yaml.safe_load(line[2:]) if line.startswith(("# join:", "# files:")) else {}
    keys["fields"]["rho"]["frames"] = [0, 2]
    assert keys["join"] == {"t": "snap"} and len(Samples(keys)) == 4
    assert "join:" not in cli("inspect", tmp_path / "run0_snap0.h5", "--spec").out
