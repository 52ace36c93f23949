"""`.npy` files, captures in paths, and the side files that captures pair with a sample's own."""

import json
import shutil
from dataclasses import astuple
from unittest import mock

import h5py
import numpy as np
import pytest
from support import close, indices, noise, one_epoch, write

from dali_cosmo import DataError, Samples, Spec, SpecError
from dali_cosmo._catalog.scan import saved_scans
from dali_cosmo._storage.stores.local import LOCAL
from dali_cosmo._storage.stores.path import StorePath
from dali_cosmo.torch import Loader

MAPS = {"x": {"axes": "nxy"}}
THREE_MAPS = np.ones((3, 4, 4))


@pytest.mark.parametrize("options", [{}, {"mmap": False}, {"cache": "ram"}, {"cache": "copies"}])
def test_npy_files_may_differ_in_memory_order_and_byte_order(
    tmp_path, monkeypatch, engine, options
):
    monkeypatch.chdir(tmp_path)
    stored = noise((4, 2, 5, 6, 2, 2), "f4")
    orders_and_types = [("F", "<f4"), ("C", "<f4"), ("F", ">f4"), ("C", ">f4")]
    for number, (order, dtype) in enumerate(orders_and_types):
        np.save(f"part{number}.npy", np.array(stored[number], dtype, order=order))
    field = {"axes": "nxycc", "layout": "cxy", "channels": [1, 2, 3]}
    for first_file in (0, 1):  # the first file decides the order in which all are read
        files = [f"part{number}.npy" for number in range(first_file, 4)]
        spec = Spec(files=files, fields={"x": field}, region={"y": [1, 6, 2]})
        epoch = one_epoch("torch", spec, 3, ["x"], train=False, **engine, **options)
        expected = stored[first_file:].reshape(-1, 5, 6, 4)[:, :, 1::2, 1:]
        assert np.array_equal(epoch["x"], expected.transpose(0, 3, 1, 2))
    assert astuple(Samples(spec).locate(3)) == (str(tmp_path / "part2.npy"), None, 1, None)


def save_truncated(path, size):
    np.save(path, THREE_MAPS)
    path.write_bytes(path.read_bytes()[:size])


def save_three_arrays(path):
    with open(path, "wb") as file:
        for _ in range(3):
            np.save(file, THREE_MAPS)


def save_with_bare_values_appended(path):
    with open(path, "wb") as file:
        np.save(file, THREE_MAPS)
        for _ in range(2):
            THREE_MAPS.tofile(file)


def save_archive(path):
    with open(path, "wb") as file:
        np.savez(file, THREE_MAPS)


@pytest.mark.parametrize(
    "name, save, message",
    [
        ("a.npy", lambda path: np.save(path, np.array([[[{}]]])), "object array.*unpickled"),
        ("a.npy", lambda path: np.save(path, np.full((1, 2, 2), "a")), "<U1, not numbers"),
        ("a.npy", save_three_arrays, "holds several arrays, saved one after another"),
        ("a.npy", save_with_bare_values_appended, "has 768 bytes more than its shape"),
        ("a.npy", THREE_MAPS.tofile, "no header. If it holds bare numbers"),
        (
            "a.npy",
            lambda path: save_truncated(path, 300),
            r"cut short: its shape \(3, 4, 4\) needs 512 bytes, but it has 300",
        ),
        ("a.npy", lambda path: save_truncated(path, 40), "cut short"),
        ("a.npy", lambda path: save_truncated(path, 0), "is empty"),
        ("a.npy", lambda path: path.write_text("1 2 3 4 5 6"), "not a .npy file"),
        ("a.npy", save_archive, "an .npz archive"),
    ],
)
def test_npy_files_that_cannot_be_read(tmp_path, name, save, message):
    save(tmp_path / name)
    with pytest.raises(DataError, match=f"{name}: .*{message}"):
        Samples({"files": tmp_path / name, "fields": MAPS})


def test_a_npy_file_that_changes_later_is_noticed(tmp_path):
    np.save(tmp_path / "a.npy", THREE_MAPS)
    samples = Samples({"files": tmp_path / "a.npy", "fields": MAPS})
    assert samples[2]["x"].all()
    save_truncated(tmp_path / "a.npy", 300)
    with pytest.raises(DataError, match="a.npy, row 2: .*has changed since it was catalogued"):
        samples[2]


def write_paired_files(folder):
    """Write files that pair by name, and load a spec for them.

    Simulation s has the value s as its gas, -s as its dark matter, and the year 2000 + s.
    """
    for sim in (1, 2, 10):
        run_folder = folder / f"runs/LH_{sim}"
        run_folder.mkdir(parents=True)
        np.save(run_folder / "gas.npy", np.full((2, 2), sim))
        np.savetxt(run_folder / "params.txt", [[sim, 0.5]])
    for sim in (0, 1, 2, 10):  # the extra one would shift a pairing by position
        write(folder / f"dark {sim}.h5", {f"LH/{sim}": np.full((2, 2), -sim)})
    shared_datasets = {"height": np.arange(4).reshape(2, 2), "years": 2000 + np.arange(11)}
    write(folder / "ground.h5", shared_datasets)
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
    spec = write_paired_files(tmp_path / "old {runs} [1]")  # a real name, and not a pattern
    epoch = one_epoch(framework, spec, 3, ["x", "dark", "sim", "suite", "params", "year"], **engine)
    sims = np.array([1, 2, 10])[epoch["index"]]
    assert (epoch["x"][:, 0] == [[0, 1], [2, 3]]).all()
    assert (epoch["x"][:, 1] == sims[:, None, None]).all()
    assert (epoch["dark"] == -sims[:, None, None]).all()
    assert (epoch["sim"] == sims).all()
    assert (epoch["suite"] == 1).all()
    assert epoch["params"].tolist() == [[sim, 0.5] for sim in sims]
    assert (epoch["year"] == 2000 + sims).all()


def test_specs_and_states_outlive_a_move_and_only_changed_files_are_scanned(tmp_path, monkeypatch):
    spec = write_paired_files(tmp_path / "a")
    spec.save(tmp_path / "a/saved.yaml")
    assert Spec.load(tmp_path / "a/saved.yaml") == spec
    with Loader(spec, 1) as loader:
        expected = indices(loader)
        state = json.loads(json.dumps(loader.state_dict()))

    shutil.move(tmp_path / "a", tmp_path / "b")
    monkeypatch.setattr(saved_scans, "_MANY_FILES", 1)  # so that these few scans are saved
    with Loader(tmp_path / "b/saved.yaml", 1) as loader:
        loader.load_state_dict(state)
        loader.set_epoch(0)
        assert indices(loader) == expected

    changed_file = tmp_path / "b/runs/LH_2/params.txt"
    np.savetxt(changed_file, [[7, 7.25]])
    with mock.patch.object(saved_scans, "scan_file", wraps=saved_scans.scan_file) as scan_file:
        sample = Samples(tmp_path / "b/saved.yaml")[1]
    assert sample["params"].tolist() == [7, 7.25]
    assert sample["dark"][0, 0] == -2
    scan_file.assert_called_once_with(StorePath(LOCAL, str(changed_file)), mock.ANY)


def test_braces_in_real_names_are_not_captures(tmp_path):
    for name in ("a{b}1.h5", "a{b}2.h5", "axy3.h5"):
        write(tmp_path / name, {"v": np.ones((2, 2))})
    fields = {"x": {"dataset": "v", "axes": "xy"}}
    assert len(Samples({"files": tmp_path / "a{b}*.h5", "fields": fields})) == 2
    assert len(Samples({"files": tmp_path / "a{c}*.h5", "fields": fields})) == 3
    labels = {"y": {"capture": "b"}}
    with pytest.raises(SpecError, match="labels.y.capture: needs the capture {b}"):
        Samples({"files": tmp_path / "a{b}1.h5", "fields": fields, "labels": labels})


def test_a_capture_that_appears_twice_must_match_the_same_text(tmp_path):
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
        (
            {"file": "low_{sim}.npy", "dataset": "v"},
            DataError,
            "no named datasets.* Drop `dataset`",
        ),
        ({"file": "a.h5"}, DataError, "a.h5: no such file"),
        ({"file": "$NOT_SET/a.npy"}, SpecError, "needs the environment variable NOT_SET"),
        ({"file": ["a.npy", "b.npy"]}, SpecError, r"fields.y.file: .*dataset: \[{file: a.npy}"),
    ],
)
def test_side_files_that_cannot_work(tmp_path, monkeypatch, field, error, message):
    monkeypatch.chdir(tmp_path)
    for name, rows in {"low_1": 3, "low_2": 3, "high_1": 5}.items():
        np.save(name, np.ones((rows, 2, 2)))
    fields = {**MAPS, "y": {"axes": "nxy", **field}}
    with pytest.raises(error, match=message):
        Samples({"files": "low_{sim}.npy", "fields": fields})


def test_samples_must_not_all_come_from_one_side_file(tmp_path):
    for name in ("low_1", "low_2", "high"):
        np.save(tmp_path / name, np.ones((3, 2, 2)))
    field = {"axes": "nxy", "file": tmp_path / "high.npy"}
    with pytest.raises(DataError, match="low_1.npy and .*low_2.npy both lead to .*high.npy"):
        Samples({"files": tmp_path / "low_*.npy", "fields": {"x": field}})


@pytest.mark.parametrize("by", ["params", "sim"])
def test_no_simulation_is_in_two_splits(tmp_path, by):
    """There are 20 simulations of 15 maps each. A map's values are its simulation's number."""
    params = noise((20, 6), "f8")
    np.savetxt(tmp_path / "params.txt", params)
    if by == "params":  # all in one file, where only the label tells them apart
        np.save(tmp_path / "maps_all_0.npy", np.arange(20.0).repeat(15 * 4).reshape(300, 2, 2))
        label = {"file": tmp_path / "params.txt", "repeat": 15}
    else:  # three files for each, with its number in their names
        for sim, part in np.ndindex(20, 3):
            np.save(tmp_path / f"maps_{part}_{sim}.npy", np.full((5, 2, 2), sim))
        label = {"file": tmp_path / "params.txt", "row": "{sim}"}
    spec = Spec(
        files=tmp_path / "maps_*_{sim}.npy",
        fields=MAPS,
        labels={"params": label},
        splits={"val": {"fraction": 0.2, "by": by}, "test": {"fraction": 0.2, "by": by}},
    )
    sims_by_split = {}
    for split in ("train", "val", "test"):
        epoch = one_epoch("torch", spec, 15, ["x", "params"], split=split, train=False)
        sims = epoch["x"][:, 0, 0].astype(int)
        close(epoch["params"], params[sims])
        sims_by_split[split] = sims.tolist()
    assert [len(sims) for sims in sims_by_split.values()] == [180, 60, 60]
    assert sum(len(set(sims)) for sims in sims_by_split.values()) == 20

    # Normalising the label moves no simulation to another split.
    negated = spec.replace(labels={"params": {**label, "normalize": {"scale": -1}}})
    assert [sample["x"][0, 0] for sample in Samples(negated, "val")] == sims_by_split["val"]

    with pytest.raises(SpecError, match="splits.val.by: 'parms' is no label .*'params'"):
        spec.replace(splits={"val": {"fraction": 0.2, "by": "parms"}})
    by_group = {"val": {"fraction": 0.2, "by": "group"}}
    with pytest.raises(SpecError, match="`by: group` has a meaning of its own"):
        Samples(Spec(files=tmp_path / "maps_*_{group}.npy", fields=MAPS, splits=by_group))


def test_each_match_looks_up_its_own_path_in_a_side_file(tmp_path):
    write(tmp_path / "a.h5", {"run1/v": np.full((2, 2), 1), "run2/v": np.full((2, 2), 2)})
    with h5py.File(tmp_path / "kinds.h5", "w") as file:
        file.create_group("1").attrs["kind"] = "spiral"
        file.create_group("2").attrs["kind"] = "disc"
    label = {"file": tmp_path / "kinds.h5", "attribute": "{n}/kind", "classes": ["disc", "spiral"]}
    spec = Spec(
        files=tmp_path / "a.h5",
        match=r"run(?P<n>\d)",
        fields={"x": {"dataset": "run{n}/v", "axes": "xy"}},
        labels={"y": label},
    )
    samples = Samples(spec)
    assert [sample["y"] for sample in samples] == [1, 0]
    assert samples.num_classes("y") == 2
