"""`.npy` files, captures in paths, and files that pair with them."""

import json
import shutil
from dataclasses import astuple

import h5py
import numpy as np
import pytest
from support import close, indices, noise, one_epoch, write

from dali_cosmo import DataError, Samples, Spec, SpecError
from dali_cosmo._catalog.scan import saved_scans
from dali_cosmo.torch import Loader

MAPS = {"x": {"axes": "nxy"}}


@pytest.mark.parametrize("options", [{}, {"mmap": False}, {"cache": "ram"}, {"cache": "copies"}])
def test_npy_in_any_order_and_type(tmp_path, monkeypatch, engine, options):
    monkeypatch.chdir(tmp_path)
    stored = noise((4, 2, 5, 6, 2, 2), "f4")
    for number, (order, dtype) in enumerate(zip("FCFC", ("<f4", "<f4", ">f4", ">f4"), strict=True)):
        np.save(f"part{number}.npy", np.array(stored[number], dtype, order=order))
    for first in (0, 1):
        files = [f"part{number}.npy" for number in range(first, 4)]
        field = {"axes": "nxycc", "layout": "cxy", "channels": [1, 2, 3]}
        spec = Spec(files=files, fields={"x": field}, region={"y": [1, 6, 2]})
        out = one_epoch("torch", spec, 3, ["x"], train=False, **engine, **options)
        expected = stored[first:].reshape(-1, 5, 6, 4)[:, :, 1::2, 1:]
        assert np.array_equal(out["x"], expected.transpose(0, 3, 1, 2))
    assert astuple(Samples(spec).locate(3)) == (str(tmp_path / "part2.npy"), None, 1, None)


def cut_to(size):
    def save(path):
        np.save(path, np.ones((3, 4, 4)))
        path.write_bytes(path.read_bytes()[:size])

    return save


def appended(append):
    def save(path):
        with open(path, "wb") as file:
            for write_one in (np.save, append, append):
                write_one(file, np.ones((3, 4, 4)))

    return save


def save_archive(path):
    with open(path, "wb") as file:
        np.savez(file, np.ones((3, 4, 4)))


@pytest.mark.parametrize(
    "name, save, message",
    [
        ("a.npy", lambda path: np.save(path, np.array([[[{}]]])), "object array.*unpickled"),
        ("a.npy", lambda path: np.save(path, np.full((1, 2, 2), "a")), "<U1, not numbers"),
        ("a.npy", appended(np.save), "holds several arrays, saved one after another"),
        (
            "a.npy",
            appended(lambda file, more: more.tofile(file)),
            "has 768 bytes more than its shape",
        ),
        ("a.npy", np.ones((3, 4, 4)).tofile, "no header. If it holds bare numbers"),
        ("a.npy", cut_to(300), r"cut short: its shape \(3, 4, 4\) needs 512 bytes, but it has 300"),
        ("a.npy", cut_to(40), "cut short"),
        ("a.npy", cut_to(0), "is empty"),
        ("a.npy", lambda path: path.write_text("1 2 3 4 5 6"), "not a .npy file"),
        ("a.npz", save_archive, "an .npz archive.* Unzip it"),
        ("a.npy", save_archive, "an .npz archive"),
    ],
)
def test_npy_files_that_cannot_be_read(tmp_path, name, save, message):
    save(tmp_path / name)
    with pytest.raises(DataError, match=f"{name}: .*{message}"):
        Samples({"files": tmp_path / name, "fields": MAPS})


def test_a_npy_file_that_changes_later(tmp_path):
    np.save(tmp_path / "a.npy", np.ones((3, 4, 4)))
    samples = Samples({"files": tmp_path / "a.npy", "fields": MAPS})
    assert samples[2]["x"].all()
    cut_to(300)(tmp_path / "a.npy")
    with pytest.raises(DataError, match="a.npy, row 2: .*has changed since it was catalogued"):
        samples[2]


def paired(folder):
    """Write files that pair by name. Simulation s has the value s as gas, and -s as dark matter."""
    for sim in (1, 2, 10):
        (run := folder / f"runs/LH_{sim}").mkdir(parents=True)
        np.save(run / "gas.npy", np.full((2, 2), sim))
        np.savetxt(run / "params.txt", [[sim, 0.5]])
    for sim in (0, 1, 2, 10):
        write(folder / f"dark {sim}.h5", {f"LH/{sim}": np.full((2, 2), -sim)})
    write(
        folder / "ground.h5", {"height": np.arange(4).reshape(2, 2), "years": np.arange(11) + 2000}
    )
    (folder / "spec.yaml").write_text(
        """
        files: runs/{suite}_{sim}/gas.npy
        fields:
          x:
            axes: xy
            dataset: [{file: ground.h5, dataset: height}, {file: "{dir}/gas.npy"}]
          dark: {file: "dark {sim}.h5", dataset: "{suite}/{sim}", axes: xy}
        labels:
          sim: {capture: sim}
          suite: {capture: suite, classes: [CV, LH]}
          params: {file: "{dir}/params.txt"}
          year: {file: ground.h5, dataset: years, row: "{sim}"}
        """
    )
    return Spec.load(folder / "spec.yaml")


def test_files_pair_by_name(tmp_path, framework, engine):
    spec = paired(tmp_path / "old {runs} [1]")
    out = one_epoch(framework, spec, 3, ["x", "dark", "sim", "suite", "params", "year"], **engine)
    sim = np.array([1, 2, 10])[out["index"]]
    assert (sim == out["x"][:, 1].T).all() and (-sim == out["dark"].T).all()
    assert (out["x"][:, 0] == [[0, 1], [2, 3]]).all() and (out["year"] == 2000 + sim).all()
    assert (out["sim"] == sim).all() and (out["suite"] == 1).all()
    assert out["params"].tolist() == [[each, 0.5] for each in sim]


def test_specs_states_and_scans_outlive_a_move(tmp_path, monkeypatch):
    spec = paired(tmp_path / "a")
    spec.save(tmp_path / "a/saved.yaml")
    assert Spec.load(tmp_path / "a/saved.yaml") == spec
    with Loader(spec, 1) as loader:
        expected, state = indices(loader), json.loads(json.dumps(loader.state_dict()))
    shutil.move(tmp_path / "a", tmp_path / "b")
    monkeypatch.setattr(saved_scans, "_MANY_FILES", 1)
    with Loader(tmp_path / "b/saved.yaml", 1) as loader:
        loader.load_state_dict(state)
        loader.set_epoch(0)
        assert indices(loader) == expected
    np.savetxt(tmp_path / "b/runs/LH_2/params.txt", [[7, 7.25]])
    scan_file, scanned = saved_scans.scan_file, []
    monkeypatch.setattr(saved_scans, "scan_file", lambda *a: scanned.append(a[0]) or scan_file(*a))
    sample = Samples(tmp_path / "b/saved.yaml")[1]
    assert sample["params"].tolist() == [7, 7.25] and sample["dark"][0, 0] == -2
    assert scanned == [str(tmp_path / "b/runs/LH_2/params.txt")]


def test_braces_in_real_names_stay_names(tmp_path):
    for name in ("a{b}1.h5", "a{b}2.h5", "axy3.h5"):
        write(tmp_path / name, {"v": np.ones((2, 2))})
    fields = {"x": {"dataset": "v", "axes": "xy"}}
    assert len(Samples({"files": tmp_path / "a{b}*.h5", "fields": fields})) == 2
    assert len(Samples({"files": tmp_path / "a{c}*.h5", "fields": fields})) == 3
    with pytest.raises(SpecError, match="labels.y.capture: needs the capture {b}"):
        Samples(
            {"files": tmp_path / "a{b}1.h5", "fields": fields, "labels": {"y": {"capture": "b"}}}
        )


def test_a_capture_that_stands_twice(tmp_path):
    for name in ("1/box_1", "1/box_2", "2/box_2", "deep/3/box_3"):
        (tmp_path / name).parent.mkdir(exist_ok=True, parents=True)
        np.save(tmp_path / name, np.ones((1, 2, 2)))
    spec = {
        "files": tmp_path / "**/{n}/b?[x]_{n}.npy",
        "fields": MAPS,
        "labels": {"n": {"capture": "n"}},
    }
    assert [sample["n"] for sample in Samples(spec)] == [1, 2, 3]


@pytest.mark.parametrize(
    "field, error, message",
    [
        (
            {"file": "high_{sim}.npy"},
            DataError,
            "high_2.npy: no such file, but fields.y.file .*low_2.npy",
        ),
        ({"file": "high_{run}.npy"}, SpecError, "fields.y.file: needs the capture {run}"),
        (
            {"file": "high_1.npy"},
            DataError,
            r"high_1.npy: .*\(5, 2, 2\), but .*low_1.npy: .*\(3, 2, 2\)",
        ),
        ({"file": "low_{sim}.npy", "dataset": "v"}, DataError, "not HDF5.* Drop `dataset`"),
        ({"file": "a.h5"}, DataError, "a.h5: no such file"),
        ({"file": "$NOT_SET/a.npy"}, SpecError, "needs the environment variable NOT_SET"),
        ({"file": ["a.npy", "b.npy"]}, SpecError, r"fields.y.file: .*dataset: \[{file: a.npy}"),
    ],
)
def test_partners_that_cannot_work(tmp_path, monkeypatch, field, error, message):
    monkeypatch.chdir(tmp_path)
    for name, rows in {"low_1": 3, "low_2": 3, "high_1": 5}.items():
        np.save(name, np.ones((rows, 2, 2)))
    with pytest.raises(error, match=message):
        Samples({"files": "low_{sim}.npy", "fields": {**MAPS, "y": {"axes": "nxy", **field}}})


def test_samples_must_not_all_come_from_one_side_file(tmp_path):
    for name in ("low_1", "low_2", "high"):
        np.save(tmp_path / name, np.ones((3, 2, 2)))
    field = {"axes": "nxy", "file": tmp_path / "high.npy"}
    with pytest.raises(DataError, match="low_1.npy and .*low_2.npy both lead to .*high.npy"):
        Samples({"files": tmp_path / "low_*.npy", "fields": {"x": field}})


@pytest.mark.parametrize("by", ["params", "sim"])
def test_no_simulation_is_on_both_sides(tmp_path, by):
    params = noise((20, 6), "f8")
    if by == "params":
        np.save(tmp_path / "maps_all_0.npy", np.arange(20.0).repeat(15 * 4).reshape(300, 2, 2))
    for sim, part in np.ndindex(20 * (by == "sim"), 3):
        np.save(tmp_path / f"maps_{part}_{sim}.npy", np.full((5, 2, 2), sim))
    np.savetxt(tmp_path / "params.txt", params)
    label = {
        "file": tmp_path / "params.txt",
        **({"repeat": 15} if by == "params" else {"row": "{sim}"}),
    }
    splits = {name: {"fraction": 0.2, "by": by} for name in ("val", "test")}
    spec = Spec(
        files=tmp_path / "maps_*_{sim}.npy", fields=MAPS, labels={"params": label}, splits=splits
    )
    sides = {}
    for split in ("train", "val", "test"):
        out = one_epoch("torch", spec, 15, ["x", "params"], split=split, train=False)
        sides[split] = out["x"][:, 0, 0].astype(int)
        close(out["params"], params[sides[split]])
    assert [len(side) for side in sides.values()] == [180, 60, 60]
    assert sum(len(set(side)) for side in sides.values()) == 20
    negated = spec.replace(labels={"params": {**label, "normalize": {"scale": -1}}})
    assert [sample["x"][0, 0] for sample in Samples(negated, "val")] == sides["val"].tolist()
    with pytest.raises(SpecError, match="splits.val.by: 'parms' is no label .*'params'"):
        spec.replace(splits={"val": {"fraction": 0.2, "by": "parms"}})
    with pytest.raises(SpecError, match="`by: group` has a meaning of its own"):
        splits = {"val": {"fraction": 0.2, "by": "group"}}
        Samples(Spec(files=tmp_path / "maps_*_{group}.npy", fields=MAPS, splits=splits))


def test_a_side_file_for_each_match(tmp_path):
    write(tmp_path / "a.h5", {f"run{n}/v": np.full((2, 2), n) for n in (1, 2)})
    with h5py.File(tmp_path / "kinds.h5", "w") as file:
        for number, kind in ((1, "spiral"), (2, "disc")):
            file.create_group(f"{number}").attrs["kind"] = kind
    label = {"file": tmp_path / "kinds.h5", "attribute": "{n}/kind", "classes": ["disc", "spiral"]}
    spec = Spec(
        files=tmp_path / "a.h5",
        match=r"run(?P<n>\d)",
        fields={"x": {"dataset": "run{n}/v", "axes": "xy"}},
        labels={"y": label},
    )
    assert [sample["y"] for sample in Samples(spec)] == [1, 0] and Samples(spec).num_classes(
        "y"
    ) == 2
