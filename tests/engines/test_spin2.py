"""Shear under the symmetries of the square, against that of the potential under the same."""

import h5py
import numpy as np
import pytest
import reference
from support import one_epoch, save_spec, with_dimensions, write

from dali_cosmo import Spec, SpecError

ALL_8 = {"flip": "xy", "permute": "xy"}
POTENTIAL = np.random.default_rng(0).normal(size=(8, 8))


def shear_of(potential):
    """(psi_xx - psi_yy) / 2 and psi_xy, by central differences on a periodic grid."""

    def along(axis, values):
        return (np.roll(values, -1, axis) - np.roll(values, 1, axis)) / 2

    plus = (along(0, along(0, potential)) - along(1, along(1, potential))) / 2
    return np.stack([plus, along(0, along(1, potential))])


@pytest.mark.parametrize("stored", ["cxy", "yxc", "two datasets"])
@pytest.mark.parametrize("steps", [[], ["asinh", {"scale": [2, 3]}]], ids=["plain", "steps"])
def test_shear_commutes_with_every_symmetry(tmp_path, framework, engine, stored, steps):
    shear = shear_of(POTENTIAL).astype("f4")
    datasets = {"cxy": shear, "yxc": shear.T, "g1": shear[0], "g2": shear[1]}
    if stored == "two datasets":
        source = {"dataset": ["g1", "g2"], "axes": "xy"}
    else:
        source = {"dataset": stored, "axes": stored}
    spec = {
        "files": write(tmp_path / "a.h5", datasets),
        "fields": {"g": {**source, "layout": "cxy", "spin2": [[0, 1]], "normalize": steps}},
        "symmetry": ALL_8,
        "epoch_size": 48,
    }
    out = one_epoch(framework, spec, 16, ["g"], **engine)
    assert len(np.unique(out["symmetry"], axis=0)) == 8
    for sample, matrix in zip(out["g"], out["symmetry"], strict=True):
        [potential] = reference.apply_symmetry(POTENTIAL[None], matrix)
        expected = reference.normalize(shear_of(potential), steps)
        np.testing.assert_allclose(sample, expected, atol=1e-5)


def test_on_a_y_that_falls_and_along_a_line_of_sight(tmp_path, engine):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["g"] = np.stack([shear_of(POTENTIAL)[:, :, ::-1]] * 3, -1).astype("f4")
        with_dimensions(file["g"], part=None, x=np.arange(8.0), y=-np.arange(8.0), z=None)
    field = {"dataset": "g", "axes": "cxyz", "spin2": [0, 1]}
    spec = {"files": tmp_path / "a.h5", "fields": {"g": field}, "symmetry": ALL_8, "epoch_size": 48}
    out = one_epoch("torch", spec, 16, ["g"], **engine)
    for sample, matrix in zip(out["g"], out["symmetry"], strict=True):
        potential = reference.apply_symmetry(POTENTIAL[None, :, ::-1], matrix[:2, :2])[0, :, ::-1]
        np.testing.assert_allclose(sample[:, :, ::-1, 2], shear_of(potential), atol=1e-5)


@pytest.mark.parametrize(
    "field, message",
    [
        ({"axes": "cxy", "spin2": [[0, 1, 2]]}, "is not a pair"),
        ({"axes": "cx", "spin2": [[0, 1]]}, "needs a 2-D grid"),
        ({"axes": "cxyz", "spin2": [[0, 1]]}, "z is the line of sight"),
        ({"axes": "cxy", "spin2": [[0, 1]], "vectors": [[0, 1]]}, "a channel stands twice"),
    ],
)
def test_pairs_that_cannot_work(field, message):
    with pytest.raises(SpecError, match=message):
        Spec(files="a.npy", fields={"g": field}, symmetry={"flip": field["axes"][1:]})


@pytest.mark.parametrize(
    "names",
    [
        ("gamma1", "gamma2"),
        ("e1", "e2"),
        ("maps/g_1", "maps/g_2"),
        ("Q", "U"),
        ("shear1", "shear2"),
    ],
    ids=str,
)
def test_the_commands_know_its_names(tmp_path, cli, names):
    maps = np.stack([shear_of(POTENTIAL)] * 20, 1).astype("f4")
    path = write(tmp_path / "a.h5", dict(zip(names, maps, strict=True)))
    [guessed] = cli("inspect", path, "--spec", "--json")["fields"].values()
    assert guessed["dataset"] == list(names)
    assert guessed["spin2"] == [[0, 1]]

    def warnings(**marks):
        fields = {"g": {"dataset": list(names), "axes": "nxy", **marks}}
        spec = save_spec(tmp_path, files=path, fields=fields, symmetry=ALL_8)
        return " ".join(cli("check", spec, "--json")["warnings"])

    assert "add `spin2: [[0, 1]]`" in warnings()
    assert "vectors" not in warnings()
    assert "write `spin2: [[0, 1]]`" in warnings(vectors=[[0, 1]])
    assert not warnings(spin2=[[0, 1]])
    stats = cli("stats", tmp_path / "spec.yaml", "--json")["g"]["normalize"][0]["standardize"]
    assert stats["mean"] == [0, 0]
    assert stats["std"][0] == stats["std"][1]


def test_names_that_only_look_like_a_pair(tmp_path, cli):
    for names in (["q", "u", "v"], ["E1", "E2", "E3"]):
        path = write(tmp_path / "a.h5", dict.fromkeys(names, np.ones((20, 8, 8), "f4")))
        fields = cli("inspect", path, "--spec", "--json")["fields"].values()
        assert any("vectors" in field for field in fields)
        assert not any("spin2" in field for field in fields)
