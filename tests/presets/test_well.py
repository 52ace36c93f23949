"""`presets.the_well`, against The Well's own loader."""

from typing import NamedTuple

import h5py
import numpy as np
import pytest
import yaml
from support import ALL_48, close, one_epoch, save_spec

from benchmarks import measure, ours
from benchmarks.cases import prepared
from benchmarks.contender import Setup
from dali_cosmo import DataError, Samples, Spec, SpecError, presets
from pipelines.well import make_data

pytestmark = pytest.mark.slow


class Quantity(NamedTuple):
    """How a field or scalar is stored."""

    by_sample: bool  # whether it varies between trajectories
    in_time: bool
    order: int = 0  # as a tensor
    varies_along: str = "xyz"

    def dim_varying(self, rank):
        return [axis in self.varies_along for axis in "xyz"[:rank]]


FIELDS = {
    "pressure": Quantity(by_sample=True, in_time=True),
    "walls": Quantity(by_sample=True, in_time=False),
    "heating": Quantity(by_sample=False, in_time=True, varies_along="xz"),
    "depth": Quantity(by_sample=False, in_time=False, varies_along="y"),
    "velocity": Quantity(by_sample=True, in_time=True, order=1),
    "gravity": Quantity(by_sample=False, in_time=False, order=1, varies_along=""),
    "wind": Quantity(by_sample=True, in_time=True, order=1, varies_along="yz"),
    "stress": Quantity(by_sample=True, in_time=True, order=2),
    "stiffness": Quantity(by_sample=True, in_time=False, order=2),
}
SCALARS = {
    "Re": Quantity(by_sample=False, in_time=False),
    "seed": Quantity(by_sample=True, in_time=False),
    "tide": Quantity(by_sample=False, in_time=True),
    "E": Quantity(by_sample=True, in_time=True),
}
COORDINATE = Quantity(by_sample=False, in_time=False)
# Each file's numbers of trajectories and frames. In The Well's order, 10 comes before 2.
FILES = {"train/run_2.hdf5": (2, 9), "train/run_10.h5": (3, 12), "valid/run_3.hdf5": (1, 10)}

in_2d_and_3d = pytest.mark.parametrize("grid", [(4, 6), (3, 4, 5)], ids=["2-D", "3-D"])


def write_file(path, trajectory_count, frame_count, grid, random):
    """Write all the fields and scalars, with random values, in The Well's layout."""

    def add(group, name, quantity, shape):
        if quantity.in_time:
            shape = [frame_count, *shape]
        if quantity.by_sample:
            shape = [trajectory_count, *shape]
        dataset = group.create_dataset(name, data=random.normal(3, 2, shape).astype("f4"))
        dataset.attrs.update(sample_varying=quantity.by_sample, time_varying=quantity.in_time)
        group.attrs["field_names"] = [*group.attrs["field_names"], name]
        return dataset

    rank = len(grid)
    dimensions = ["z", "east", "north"][:rank]
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file.attrs.update(dataset_name="test", grid_type="cartesian")
        file.attrs.update(n_spatial_dims=rank, n_trajectories=trajectory_count)
        for group in ("t0_fields", "t1_fields", "t2_fields", "scalars", "dimensions"):
            file.create_group(group).attrs["field_names"] = []

        add(file["dimensions"], "time", COORDINATE, [frame_count])
        for name, length in zip(dimensions, grid, strict=True):
            add(file["dimensions"], name, COORDINATE, [length])
        file["dimensions"].attrs["spatial_dims"] = dimensions
        for dimension, boundary_type in {"z": "WALL", "east": "periodic"}.items():
            boundary = file.create_group(f"boundary_conditions/{dimension}")
            boundary.attrs.update(bc_type=boundary_type, associated_dims=[dimension])

        for name, field in FIELDS.items():
            space_shape = np.where(field.dim_varying(rank), grid, 1).tolist()
            component_shape = [rank] * field.order
            dataset = add(
                file[f"t{field.order}_fields"], name, field, space_shape + component_shape
            )
            dataset.attrs["dim_varying"] = field.dim_varying(rank)
        for name, scalar in SCALARS.items():
            add(file["scalars"], name, scalar, [])


def write_data_set(folder, grid):
    random = np.random.default_rng(0)
    for name, (trajectory_count, frame_count) in FILES.items():
        write_file(folder / "data" / name, trajectory_count, frame_count, grid, random)
    stats = {}
    for statistic in ("mean", "mean_delta", "std", "std_delta", "rms", "rms_delta"):
        stats[statistic] = {
            name: random.uniform(1, 2, [len(grid)] * field.order).tolist()
            for name, field in FIELDS.items()
        }
    stats["std"]["walls"] = 0.0
    stats["rms"]["walls"] = 0.0
    (folder / "stats.yaml").write_text(yaml.safe_dump(stats))
    return folder


def their_loader(folder, split, input_steps, output_steps, stride, normalization, **options):
    data = pytest.importorskip("the_well.data")
    normalization_types = {
        None: None,
        "zscore": data.normalization.ZScoreNormalization,
        "rms": data.normalization.RMSNormalization,
    }
    return data.WellDataset(
        str(folder),
        well_split_name=split,
        n_steps_input=input_steps,
        n_steps_output=output_steps,
        min_dt_stride=stride,
        max_dt_stride=stride,
        use_normalization=normalization is not None,
        normalization_type=normalization_types[normalization],
        return_grid=False,
        boundary_return_type=None,
        **options,
    )


def tolerance_for(output, normalization):
    if normalization is None:
        return {"rtol": 0}
    if "constant" in output:  # the walls' std of 0 is raised only to 1e-4, so they become large
        return {"rtol": 1e-5, "atol": 1e-2}
    return {"rtol": 1e-5, "atol": 1e-5}


@in_2d_and_3d
@pytest.mark.parametrize(
    "steps, normalization", [((1, 1, 1), None), ((4, 1, 1), "zscore"), ((2, 2, 2), "rms")]
)
def test_it_equals_their_loader(tmp_path, framework, engine, grid, steps, normalization):
    spec = presets.the_well(write_data_set(tmp_path, grid), *steps, normalization)
    for split in ("train", "valid"):
        theirs = their_loader(tmp_path, split, *steps, normalization)
        samples = Samples(spec, split)
        assert len(samples) == len(theirs)
        assert samples[0].keys() == theirs[0].keys()
        epoch = one_epoch(framework, spec, 4, list(theirs[0]), split=split, train=False, **engine)
        for index in range(len(theirs)):
            for name, expected in theirs[index].items():
                tolerance = tolerance_for(name, normalization)
                assert epoch[name].dtype == np.float32
                close(epoch[name][index], expected.numpy(), **tolerance)
                close(samples[index][name], expected.numpy(), **tolerance)


def test_symmetries_equal_their_flips_and_permutations(tmp_path, engine):
    augmentation = pytest.importorskip("the_well.data.augmentation")
    torch = pytest.importorskip("torch")

    def apply_current_symmetry(data, _metadata):
        permutation = torch.tensor(abs(matrix).argmax(axis=1))
        is_flipped = torch.tensor(matrix.sum(axis=1) < 0)
        data = augmentation.RandomAxisPermute.permute(data, permutation)
        return augmentation.RandomAxisFlip.flip(data, is_flipped)

    spec = presets.the_well(write_data_set(tmp_path, (4, 4, 4)), 2).replace(symmetry=ALL_48)
    theirs = their_loader(tmp_path, "train", 2, 1, 1, None, transform=apply_current_symmetry)
    names = ["input_fields", "constant_fields"]
    epoch = one_epoch("torch", spec, 4, names, **engine)
    for row, index in enumerate(epoch["index"]):
        matrix = epoch["symmetry"][row]
        expected = theirs[int(index)]
        for name in names:
            assert np.array_equal(epoch[name][row], expected[name])


def unlist_other_constants(file, kept_names):
    """Take the fields without time out of a file's lists, but for those named."""
    for name, field in FIELDS.items():
        if not field.in_time and name not in kept_names:
            attributes = file[f"t{field.order}_fields"].attrs
            attributes["field_names"] = [
                other for other in attributes["field_names"] if other != name
            ]


def drop_unvarying_axes(file, rank):
    """Store each field without the axes in space on which it has one cell."""
    for name, field in FIELDS.items():
        group = file[f"t{field.order}_fields"]
        values = group[name][()]
        attributes = dict(group[name].attrs)
        first_space_axis = values.ndim - field.order - rank
        unvarying = first_space_axis + np.flatnonzero(np.logical_not(field.dim_varying(rank)))
        del group[name]
        group[name] = values.squeeze(tuple(unvarying))
        group[name].attrs.update(attributes)


@in_2d_and_3d
@pytest.mark.parametrize(
    "constants", [["walls", "depth", "gravity"], ["depth"], ["gravity"]], ids=str
)
def test_a_field_may_leave_out_an_axis_on_which_it_does_not_vary(tmp_path, engine, grid, constants):
    def load_epoch(folder, drops_axes):
        for path in write_data_set(folder, grid).glob("data/*/*"):
            with h5py.File(path, "r+") as file:
                unlist_other_constants(file, constants)
                if drops_axes:
                    drop_unvarying_axes(file, len(grid))
        spec = presets.the_well(folder, 2).replace(crop=3, symmetry={"flip": "xy", "permute": "xy"})
        return one_epoch("torch", spec, 4, ["input_fields", "constant_fields"], **engine)

    without_axes = load_epoch(tmp_path / "without", drops_axes=True)
    with_axes = load_epoch(tmp_path / "with", drops_axes=False)
    np.testing.assert_equal(without_axes, with_axes)


@pytest.fixture
def magnetized(tmp_path):
    """A data set whose magnetic field, the channels 1 to 3, has the mean 3 along x."""
    make_data.write_data_set(tmp_path, {"train": 1}, 3, 8)
    for path in tmp_path.glob("data/train/*"):
        with h5py.File(path, "r+") as file:
            file["t1_fields/magnetic_field"][..., 0] += 3
    make_data.write_stats(tmp_path)
    return tmp_path


def test_a_magnetic_field_is_a_pseudovector(magnetized):
    spec = presets.the_well(magnetized).replace(symmetry={"flip": "x"}, epoch_size=16)
    epoch = one_epoch("torch", spec, 4, ["input_fields"])
    assert set(epoch["symmetry"][:, 0, 0]) == {1, -1}
    mean_along_x = epoch["input_fields"][..., 1].mean(axis=(1, 2, 3, 4))
    close(mean_along_x, np.full(16, 3), rtol=1e-4)


def test_check_sees_a_mean_that_breaks_the_symmetry_and_its_numbers_mend_it(cli, magnetized):
    spec = presets.the_well(magnetized, normalization="zscore").to_dict()
    spec |= {"symmetry": ALL_48, "epoch_size": 2000}
    warnings = cli("check", save_spec(magnetized, **spec), "--json")["warnings"]
    [warning] = [text for text in warnings if text.startswith("input_fields: by its `standardize`")]
    assert "the data lacks this `symmetry`. Channels [1, 2, 3" in warning

    _, _, suggested_step = warning.partition("share the numbers: ")
    for field in spec["fields"].values():
        field["normalize"] = yaml.safe_load(suggested_step)
    assert "lacks this" not in str(
        cli("check", save_spec(magnetized, **spec), "--json")["warnings"]
    )
    epoch = one_epoch("torch", spec, 100, ["input_fields"])
    magnetic = epoch["input_fields"][..., 1:4].reshape(-1, 3)
    close(magnetic.mean(axis=0), np.zeros(3), rtol=0, atol=0.07)
    close(magnetic.std(axis=0), np.ones(3), rtol=0, atol=0.07)


def test_their_own_dummy_file(tmp_path):
    dummy_data = pytest.importorskip("the_well.utils.dummy_data")
    (tmp_path / "data/test").mkdir(parents=True)
    dummy_data.write_dummy_data(str(tmp_path / "data/test/a.hdf5"))
    theirs = their_loader(tmp_path, "test", 3, 2, 1, None)
    spec = presets.the_well(tmp_path, 3, 2)
    samples = Samples(spec, "test")
    assert spec.to_dict()["periodic"] == "xy"
    assert len(samples) == len(theirs)
    for index, sample in enumerate(samples):
        for name, expected in theirs[index].items():
            close(sample[name], expected.numpy())


def test_only_periodic_axes_are_marked_and_the_spec_can_be_saved(tmp_path):
    spec = presets.the_well(write_data_set(tmp_path, (3, 4, 5)), normalization="zscore")
    assert spec.to_dict()["periodic"] == "y"
    spec.save(tmp_path / "spec.yaml")
    assert Spec.load(tmp_path / "spec.yaml") == spec


def test_wrong_arguments_are_errors(tmp_path):
    write_data_set(tmp_path, (4, 4))
    with pytest.raises(DataError, match="no .h5 or .hdf5 file in data/train.*one data set"):
        presets.the_well(tmp_path / "data/train")
    with pytest.raises(SpecError, match="dt_stride: 0 is not a whole number from 1"):
        presets.the_well(tmp_path, dt_stride=0)
    with pytest.raises(SpecError, match="normalization: 'z' is not 'zscore'"):
        presets.the_well(tmp_path, normalization="z")


def test_wrong_or_missing_statistics_are_errors(tmp_path):
    write_data_set(tmp_path, (4, 4))
    (tmp_path / "stats.yaml").write_text("rms: {pressure: 1, heating: 1, velocity: [1, 2, 3]}")
    with pytest.raises(SpecError, match=r"line 1: rms.velocity is \[1, 2, 3\].* its 2 components"):
        presets.the_well(tmp_path, normalization="rms")
    with pytest.raises(SpecError, match="stats.yaml.*std is missing"):
        presets.the_well(tmp_path, normalization="zscore")


def test_files_that_list_other_quantities_are_an_error(tmp_path):
    write_data_set(tmp_path, (4, 4))
    with h5py.File(tmp_path / "data/valid/run_3.hdf5", "r+") as file:
        file["scalars/seed"].attrs["time_varying"] = True
    with pytest.raises(DataError, match="lists scalars/seed with the axes 'n', but .*run_3"):
        presets.the_well(tmp_path)


def test_the_benchmark_case_agrees_with_numpy(tmp_path):
    assert measure.check(ours.in_torch, Setup(prepared("well", tmp_path, True), None, 2, 0), None)
