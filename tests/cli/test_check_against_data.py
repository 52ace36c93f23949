"""The warnings with which `dali-cosmo check` tests a spec against the data."""

import h5py
import numpy as np
import pytest
from support import ALL_48, noise, save_spec, with_dimensions, write

from dali_cosmo import presets
from pipelines.well.make_data import write_data_set


@pytest.fixture
def warnings_of(cli, tmp_path):
    """Gives the warnings for a spec's keys. Any `datasets` are written as the spec's only file."""

    def check(datasets=None, **keys):
        if datasets:
            keys["files"] = write(tmp_path / "a.h5", datasets)
        return cli("check", save_spec(tmp_path, **keys), "--json")["warnings"]

    return check


def assert_first_warning(warnings, expected):
    """Assert that the first warning holds a text or, given None, that there is no warning."""
    if expected is None:
        assert warnings == []
    else:
        assert expected in warnings[0]


def simulate_box(side=16, rank=3, seed=0):
    """A smooth periodic density, and then the components of its gradient, each with std 1."""
    frequencies = np.fft.fftfreq(side)
    wave_vectors = np.array(np.meshgrid(*[frequencies] * rank, indexing="ij"))
    white_noise = np.random.default_rng(seed).standard_normal((side,) * rank)
    density_modes = np.fft.fftn(white_noise) * np.exp(-30 * (wave_vectors**2).sum(axis=0))
    gradient_modes = 1j * wave_vectors * density_modes
    channels = [np.fft.ifftn(modes).real for modes in (density_modes, *gradient_modes)]
    return np.float32([channel / channel.std() for channel in channels])


@pytest.mark.parametrize("space, side, vector", [("xy", 64, [1, 2]), ("xyz", 16, [1, 2, 3])])
def test_a_vector_among_standardised_channels(warnings_of, space, side, vector):
    datasets = {"state": simulate_box(side, len(space))}
    field = {"dataset": "state", "axes": "c" + space}
    symmetry = {"flip": "x"}
    [warning] = warnings_of(datasets, fields={"f": field}, symmetry=symmetry)
    assert f"add `vectors: [{vector}]`" in warning
    assert not warnings_of(datasets, fields={"f": field})
    assert not warnings_of(datasets, fields={"f": {**field, "vectors": vector}}, symmetry=symmetry)


def test_a_velocity_at_three_redshifts_is_no_tensor(warnings_of):
    datasets = {"velocity": np.stack([simulate_box(seed=seed)[1:] for seed in range(3)])}
    field = {"dataset": "velocity", "axes": "ccxyz"}
    [warning] = warnings_of(datasets, fields={"f": field}, symmetry={"flip": "x"})
    assert "add `vectors: [[0, 1, 2], [3, 4, 5], [6, 7, 8]]`" in warning


def test_channels_that_are_no_vector_and_noise_that_may_be_one(warnings_of):
    keys = {"fields": {"f": {"dataset": "a", "axes": "cxyz"}}, "symmetry": ALL_48}
    perturbations = np.stack([simulate_box(seed=seed)[0] for seed in (1, 2, 3)])
    density_at_three_redshifts = simulate_box()[0] + 0.2 * perturbations
    assert not warnings_of({"a": density_at_three_redshifts}, **keys)

    colours = noise((3, 8, 8, 8), "f4")
    assert not warnings_of({"a": colours}, **keys)

    white_noise = np.random.default_rng(0).standard_normal((4, 8, 8, 8))
    white_noise[0] = np.exp(white_noise[0])
    assert "[[1, 2, 3]]" in warnings_of({"a": white_noise}, **keys)[0]


@pytest.mark.parametrize(
    "datasets_by_field, symmetry, advice",
    [
        ({"f": ["rho", "Bx", "By", "Bz"]}, ALL_48, "In f, add `pseudovectors: [[1, 2, 3]]`"),
        ({"f": ["vx3", "vx2", "vx1"]}, ALL_48, "In f, add `vectors: [[2, 1, 0]]`"),
        ({"a": "vx1", "b": "vx2", "c": "vx3"}, ALL_48, "in one field's `dataset`"),
        ({"f": "velocity_z"}, {"flip": "z"}, "velocity_z: named like a vector's"),
        ({"f": "velocity_z"}, {"flip": "xy", "permute": "xy"}, None),
        ({"f": ["flux", "density", "galaxy"]}, ALL_48, None),
        ({"f": "vorticity"}, {"flip": "x"}, "In f, add `pseudoscalars: [0]`"),
        ({"f": "vorticity"}, {"flip": "xy", "proper": True}, None),
        ({"f": ["P_xx", "P_xy"]}, ALL_48, "add `tensors`"),
    ],
)
def test_components_by_their_names(warnings_of, datasets_by_field, symmetry, advice):
    datasets = {}
    fields = {}
    for field, names in datasets_by_field.items():
        fields[field] = {"dataset": names, "axes": "xyz"}
        datasets |= dict.fromkeys(np.ravel(names).tolist(), noise((4, 4, 4), "f4"))
    assert_first_warning(warnings_of(datasets, fields=fields, symmetry=symmetry), advice)


@pytest.mark.parametrize(
    "field_keys, advice",
    [
        ({"vectors": [[0, 2, 4], [1, 3, 5]]}, None),
        ({"vectors": [[0, 1, 2], [3, 4, 5]]}, "several come from vx"),
        ({"channels": [1, 4, 5], "vectors": [[0, 1, 2]]}, "several come from vz"),
        ({}, "add `vectors: [[0, 2, 4]]`"),
    ],
)
def test_components_with_several_levels_each(warnings_of, field_keys, advice):
    datasets = dict.fromkeys(["vx", "vy", "vz"], noise((2, 4, 4, 4), "f4"))
    field = {"dataset": list(datasets), "axes": "cxyz", **field_keys}
    assert_first_warning(warnings_of(datasets, fields={"f": field}, symmetry=ALL_48), advice)


def test_a_mesh_that_is_stored_z_y_x(warnings_of):
    datasets = {"v": simulate_box()[1:].transpose(0, 3, 2, 1)}
    field = {"dataset": "v", "vectors": [0, 1, 2]}
    [warning] = warnings_of(datasets, fields={"f": field | {"axes": "cxyz"}}, symmetry=ALL_48)
    assert "point along z, y and x" in warning
    assert not warnings_of(datasets, fields={"f": field | {"axes": "czyx"}}, symmetry=ALL_48)


@pytest.mark.parametrize(
    "symmetry, idle_keys",
    [
        ({}, ["fields.x.vectors", "fields.x.pseudoscalars"]),
        ({"flip": "xy", "proper": True}, ["fields.x.pseudoscalars"]),
    ],
)
def test_marked_channels_that_no_symmetry_changes(warnings_of, symmetry, idle_keys):
    datasets = {"v": noise((4, 3, 6, 6), "f4")}
    field = {"dataset": "v", "axes": "ncxy", "vectors": [0, 1], "pseudoscalars": [2]}
    warnings = warnings_of(datasets, fields={"x": field}, symmetry=symmetry)
    assert [warning.split()[0] for warning in warnings] == idle_keys


def test_ends_that_do_not_join(warnings_of):
    keys = {"fields": {"f": {"dataset": "v", "axes": "xyz"}}, "periodic": "xyz", "crop": 4}
    lognormal = np.exp(1.5 * simulate_box(24)[0])
    assert not warnings_of({"v": lognormal}, **keys)
    [warning] = warnings_of({"v": lognormal[:, :16]}, **keys)
    assert "Take y out of `periodic`" in warning

    two_layers = np.zeros((12, 12, 12))
    two_layers[..., :6] = 1  # their second interface lies on the edge
    assert not warnings_of({"v": two_layers}, **keys)


def test_the_real_box_is_periodic_and_a_part_of_it_is_not(warnings_of, real_data):
    path = real_data / "21cmfast/perturbed_field.h5"
    group = "PerturbedField/OutputFields"
    density = {"dataset": f"{group}/density", "axes": "xyz"}
    velocity = {
        "dataset": [f"{group}/velocity_{axis}" for axis in "xyz"],
        "axes": "xyz",
        "vectors": [0, 1, 2],
        "normalize": {"scale": 1e17},
    }
    keys = {"periodic": "xyz", "symmetry": ALL_48, "crop": 12}
    assert not warnings_of(files=path, fields={"d": density, "v": velocity}, **keys)

    with h5py.File(path) as file:
        corner = {density["dataset"]: file[density["dataset"]][:16, :16, :16]}
        unnamed = {"a": np.stack([file[name][()] * 1e17 for name in velocity["dataset"]])}
    assert len(warnings_of(corner, fields={"d": density}, **keys)) == 3
    [warning] = warnings_of(unnamed, fields={"v": {"dataset": "a", "axes": "cxyz"}}, **keys)
    assert "`vectors: [[0, 1, 2]]`" in warning


def test_the_wells_preset_gets_no_warning(warnings_of, tmp_path):
    write_data_set(tmp_path, {"train": 2, "valid": 1}, 5, 16)
    spec = presets.the_well(tmp_path, normalization="zscore").replace(symmetry=ALL_48)
    assert not warnings_of(**spec.to_dict())


def test_labels_that_validation_shares_with_training(warnings_of):
    datasets = {
        "v": noise((50, 4), "f4"),
        "params": noise((10, 2), "f4").repeat(5, axis=0),  # 5 samples of each simulation
        "kind": np.arange(50.0) % 5,  # whole numbers
        "redshift": np.arange(50) % 2 / 2,  # only two values
    }
    keys = {
        "fields": {"x": {"dataset": "v", "axes": "nx"}},
        "labels": {name: {"dataset": name} for name in ("params", "kind", "redshift")},
    }
    splits = {"train": {"select": {"first": 42}}, "val": {"select": {"rows": range(42, 50)}}}
    [warning] = warnings_of(datasets, **keys, splits=splits)
    assert warning.startswith("3 of the 8 samples of val")
    assert "by: params" in warning
    assert not warnings_of(datasets, **keys, splits={"val": {"fraction": 0.2, "by": "params"}})


def test_cells_that_the_tiles_leave_out(warnings_of):
    datasets = {"v": noise((4, 10, 10, 10), "f4")}
    keys = {
        "fields": {"x": {"dataset": "v", "axes": "nxyz"}},
        "crop": 4,
        "splits": {"val": {"fraction": 0.25}},
    }
    [warning] = warnings_of(datasets, **keys)
    assert "leave out 49% of the cells" in warning  # 1 - 0.8**3
    assert "`tiles: cover`" in warning
    assert not warnings_of(datasets, **keys, tiles="cover")


def test_an_overlap_through_a_link(warnings_of, shards, tmp_path):
    (tmp_path / "link.h5").symlink_to(tmp_path / "rec1.h5")
    [warning] = warnings_of(**shards, splits={"train": {}, "val": {"files": tmp_path / "link.h5"}})
    assert "train and val share 2 samples" in warning


def test_a_region_that_hides_a_wrong_resolution(warnings_of):
    def warnings_at(resolution):
        datasets = {"low": noise(8, "f4"), "high": noise(32, "f4")}
        fields = {
            "low": {"dataset": "low", "axes": "x"},
            "high": {"dataset": "high", "axes": "x", "resolution": resolution},
        }
        return warnings_of(datasets, fields=fields, region={"x": [0, 4]})

    [warning] = warnings_at(resolution=2)
    assert "high has 32 cells on x" in warning
    assert not warnings_at(resolution=4)


@pytest.mark.parametrize(
    "storage, cause",
    [
        ({"chunks": (1, 4, 4)}, "some of it was never written"),
        ({"chunks": (1, 2, 4), "compression": "gzip"}, "some of it was never written"),
        ({"chunks": (4, 4, 4), "fillvalue": 5}, "holds only the dataset's fill value"),
    ],
)
def test_a_row_that_was_never_written(cli, tmp_path, storage, cause):
    path = tmp_path / "a.h5"
    with h5py.File(path, "w") as file:
        dataset = file.create_dataset("v", (5, 4, 4), "f4", **storage)
        dataset[[0, 1, 3, 4]] = noise((4, 4, 4), "f4")
    spec_path = save_spec(tmp_path, files=path, fields={"f": {"dataset": "v", "axes": "nxy"}})
    [sample] = cli("check", spec_path, "--deep", "--json", code=1)["bad_samples"]
    assert sample["index"] == 2
    assert f"a.h5: v, row 2: {cause}" in sample["cause"]


def test_an_unwritten_frame_counts_only_inside_the_region(cli, tmp_path):
    path = tmp_path / "a.h5"
    with h5py.File(path, "w") as file:
        # Nothing is written from x = 4 on, nor the frame 3 of row 1.
        dataset = file.create_dataset("v", (6, 2, 8), "f4", chunks=(1, 1, 4))
        dataset[:, 0, :4] = 1
        dataset[:3, 1, :4] = 1
        dataset[4:, 1, :4] = 1
    fields = {"f": {"dataset": "v", "axes": "tnx", "frames": [0, 2]}}
    spec_path = save_spec(tmp_path, files=path, fields=fields, region={"x": [0, 4]})
    report = cli("check", spec_path, "--deep", "--json", code=1)
    assert [sample["index"] for sample in report["bad_samples"]] == [5 + 2, 5 + 3]


@pytest.mark.parametrize(
    "dimensions, axes, message",
    [
        ("time level lat lon", "tcyx", None),
        ("time level lat lon", "nzyx", None),
        ("time lead lat lon", "ntyx", None),
        ("a b j i", "tcxy", None),
        ("time level lat lon", "tcxy", "makes lon the axis y, and not lat"),
        ("time level lat lon", "ctyx", "makes level the axis t, and not time"),
        ("run z y x", "nxyz", "makes x the axis z, and not z"),
    ],
)
def test_axes_that_contradict_the_dimensions(warnings_of, tmp_path, dimensions, axes, message):
    path = tmp_path / "a.h5"
    with h5py.File(path, "w") as file:
        file["v"] = noise((4, 4, 4, 4), "f4")
        with_dimensions(file["v"], **dict.fromkeys(dimensions.split()))
    warnings = warnings_of(files=path, fields={"f": {"dataset": "v", "axes": axes}})
    assert len(warnings) <= 1
    assert_first_warning(warnings, message)
