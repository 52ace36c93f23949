"""Augmented fields obey the laws that the stored ones obey."""

import itertools

import h5py
import numpy as np
import pytest
from support import ALL_48, one_epoch, write

from dali_cosmo import Spec


def derivative(field, axis):
    """Twice the central difference, on a periodic grid."""
    return np.roll(field, -1, axis) - np.roll(field, 1, axis)


def correlation(density, velocity):
    """How well the density follows the inflow, as the continuity equation says it should."""
    divergence = sum(derivative(velocity[axis].astype("f8"), axis) for axis in range(3))
    return np.corrcoef(density.ravel(), -divergence.ravel())[0, 1]


def curl(v):
    return np.stack(
        [
            derivative(v[2], 1) - derivative(v[1], 2),
            derivative(v[0], 2) - derivative(v[2], 0),
            derivative(v[1], 0) - derivative(v[0], 1),
        ]
    )


def gradient(v):
    """The nine components of the tensor dv_i / dx_j, row by row."""
    pairs = itertools.product(range(3), repeat=2)
    return np.stack([derivative(v[i], j) for i, j in pairs])


def all_48_matrices():
    matrices = []
    for order in itertools.permutations(range(3)):
        for signs in itertools.product((1, -1), repeat=3):
            matrices.append(np.eye(3, dtype=int)[list(order)] * signs)
    return matrices


def test_matter_flows_into_dense_regions_under_every_symmetry(real_data, framework, engine):
    path = real_data / "21cmfast/perturbed_field.h5"
    folder = "PerturbedField/OutputFields"
    components = [f"{folder}/velocity_{axis}" for axis in "xyz"]
    with h5py.File(path) as file:
        velocity = [file[component][()] for component in components]
        stored = correlation(file[f"{folder}/density"][()], velocity)
    assert stored == pytest.approx(0.983, abs=5e-4)
    fields = {
        "density": {"dataset": f"{folder}/density", "axes": "xyz"},
        "velocity": {"dataset": components, "axes": "xyz", "vectors": [[0, 1, 2]]},
        "as_scalars": {"dataset": components, "axes": "xyz"},
    }
    spec = Spec(files=path, fields=fields, crop=24, periodic="xyz", symmetry=ALL_48, epoch_size=320)
    out = one_epoch(framework, spec, 32, fields, **engine)
    assert len(np.unique(out["symmetry"], axis=0)) == 48
    assert len(np.unique(out["origin"])) == 24
    assert list(map(correlation, out["density"], out["velocity"])) == pytest.approx([stored] * 320)
    assert np.median(list(map(correlation, out["density"], out["as_scalars"]))) < 0.6


def test_a_curl_commutes_with_every_symmetry(tmp_path, framework, engine):
    velocity = np.random.default_rng(0).integers(-99, 99, (3, 6, 6, 6)).astype("f4")
    field = {"dataset": ["v", "w"], "axes": "cxyz"}
    spec = Spec(
        files=write(tmp_path / "a.h5", {"v": velocity, "w": curl(velocity)}),
        fields={"f": {**field, "vectors": [[0, 1, 2]], "pseudovectors": [[3, 4, 5]]}},
        crop=6,
        periodic="xyz",
        symmetry=ALL_48,
        epoch_size=320,
    )
    out = one_epoch(framework, spec, 32, ["f"], **engine)
    assert len(np.unique(out["symmetry"], axis=0)) == 48
    for sample in out["f"]:
        assert np.array_equal(curl(sample[:3]), sample[3:])


def test_a_gradient_commutes_with_every_symmetry(tmp_path, framework, engine):
    velocity = np.random.default_rng(0).integers(-99, 99, (3, 6, 6, 6)).astype("f4")
    tensor = np.moveaxis(gradient(velocity), 0, -1).reshape(6, 6, 6, 3, 3)
    joined = [{"dataset": "v", "axes": "cxyz"}, {"dataset": "dv", "axes": "xyzcc"}]
    spec = Spec(
        files=write(tmp_path / "a.h5", {"v": velocity, "dv": tensor}),
        fields={
            "f": {
                "dataset": joined,
                "vectors": [0, 1, 2],
                "tensors": range(3, 12),
                "layout": "cxyz",
            }
        },
        crop=6,
        periodic="xyz",
        symmetry=ALL_48,
        epoch_size=320,
    )
    out = one_epoch(framework, spec, 32, ["f"], **engine)
    assert len(np.unique(out["symmetry"], axis=0)) == 48
    for sample in out["f"]:
        assert np.array_equal(gradient(sample[:3]), sample[3:])


@pytest.mark.parametrize("space, missing", [("xy", 2), ("xz", 1)])
def test_three_components_on_a_plane(tmp_path, engine, space, missing):
    def curl_in_space(v):
        return curl(np.expand_dims(v, 1 + missing)).squeeze(1 + missing)

    velocity = np.random.default_rng(0).integers(1, 99, (3, 6, 6)).astype("f4")
    field = {"dataset": ["v", "b"], "axes": "c" + space}
    spec = Spec(
        files=write(tmp_path / "a.h5", {"v": velocity, "b": curl_in_space(velocity)}),
        fields={"f": {**field, "vectors": [[0, 1, 2]], "pseudovectors": [[3, 4, 5]]}},
        symmetry={"flip": space, "permute": space},
        epoch_size=64,
    )
    out = one_epoch("torch", spec, 64, ["f"], **engine)
    assert len(np.unique(out["symmetry"], axis=0)) == 8
    assert (out["f"][:, missing] > 0).all()
    for sample in out["f"]:
        assert np.array_equal(curl_in_space(sample[:3]), sample[3:])


@pytest.mark.parametrize(
    "symmetry, size, allows",
    [
        (None, 1, lambda m: (m == np.eye(3)).all()),
        ({"flip": "y"}, 2, lambda m: m[0, 0] == m[2, 2] == 1),
        ({"permute": "xyz"}, 6, lambda m: m.min() == 0),
        ({"flip": "xy", "permute": "xy"}, 8, lambda m: m[2, 2] == 1),
        ({"flip": "xy", "permute": "xy", "proper": True}, 4, lambda m: m[2, 2] == 1),
        ({**ALL_48, "proper": True}, 24, lambda m: True),
        (ALL_48, 48, lambda m: True),
    ],
)
def test_draws_are_uniform_over_the_group(tmp_path, symmetry, size, allows):
    expected = [matrix for matrix in all_48_matrices() if allows(matrix)]
    if symmetry and symmetry.get("proper"):
        expected = [matrix for matrix in expected if np.linalg.det(matrix) > 0]
    spec = Spec(
        files=write(tmp_path / "a.h5", {"v": np.ones((2, 2, 2))}),
        fields={"f": {"dataset": "v", "axes": "xyz"}},
        symmetry=symmetry,
        epoch_size=400 * size,
    )
    drawn = one_epoch("torch", spec, 400, [])["symmetry"]
    matrices, counts = np.unique(drawn, axis=0, return_counts=True)
    assert np.array_equal(matrices, np.unique(expected, axis=0))
    assert len(matrices) == size
    assert counts.min() > 320
    assert counts.max() < 480
