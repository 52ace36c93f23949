"""The spec that `dali-cosmo inspect --spec` guesses, for the layouts of many codes."""

import itertools

import h5py
import numpy as np
import pytest
import yaml
from support import noise, one_epoch, save_spec, write

from dali_cosmo import DataError, Samples
from dali_cosmo._cli.inspect.guess.assemble import guess_spec
from dali_cosmo._cli.inspect.survey import survey_files
from dali_cosmo._spec.schema import StorageKeys
from pipelines.well.make_data import write_data_set


@pytest.fixture
def guess(cli, tmp_path):
    """Inspects `tmp_path`. Gives the spec, with any symmetry that is suggested, and its text."""

    def inspect(code=0):
        text = cli("inspect", tmp_path, "--spec", code=code).out
        return yaml.safe_load(text.replace("# symmetry:", "symmetry:")), text

    return inspect


def left_out(text):
    """The list of what the spec leaves out, on one line and without the comment signs."""
    _, _, rest = text.partition("# Left out:")
    section, _, _ = rest.partition("# Next")
    return " ".join(section.replace("#", "").split())


def uncomment(text, *starts):
    """Parse the comments that begin in one of these ways as YAML."""
    lines = [line.removeprefix("# ") for line in text.splitlines() if line.startswith(starts)]
    return yaml.safe_load("\n".join(lines))


def axes_by_field(spec):
    return {name: field["axes"] for name, field in spec["fields"].items()}


def add_attributes(path, attributes_by_object):
    with h5py.File(path, "r+") as file:
        for name, attributes in attributes_by_object.items():
            file[name].attrs.update(attributes)


def write_netcdf(path, variables, coordinates, **attributes):
    """Write a file as the netCDF library lays it out.

    `variables` maps each name to its dimensions, such as "time y x", and its values. `coordinates`
    maps each dimension to its values, or to its length if it has no variable. Every variable gets
    the `attributes`.
    """
    with h5py.File(path, "w") as file:
        for name, values in coordinates.items():
            if isinstance(values, int):
                scale = file.create_dataset(name, data=np.zeros(values))
                scale.make_scale(
                    f"This is a netCDF dimension but not a netCDF variable.{values:>10}"
                )
            else:
                file.create_dataset(name, data=values).make_scale(name)
        for name, (dimensions, values) in variables.items():
            dataset = file.create_dataset(name, data=values)
            dataset.attrs.update(attributes)
            for axis, dimension in zip(dataset.dims, dimensions.split(), strict=True):
                axis.attach_scale(file[dimension])


FILMS_IN_NUMBERED_GROUPS = {
    "g1/v": (5, 8, 8, 1),
    "g1/t": (5,),
    "g2/v": (5, 8, 8, 1),
    "g2/t": (5,),
    "g10/v": (5, 8, 8, 1),
    "g10/t": (5,),
}


@pytest.mark.parametrize(
    "shapes, axes, labels",
    [
        ({"3Dmap": (3, 16, 16, 16, 12), "unitPar": (3, 4)}, ["nxyzc"], ["unitPar"]),
        ({"Nbody": (4, 20, 20, 20), "Hydro": (5, 20, 20, 20)}, ["cxyz", "cxyz"], []),
        ({"t": (5, 8, 8, 40), "params/values": (5, 2)}, ["nxyz"], ["params"]),
        ({"full": (20, 20, 20, 4), "unitPar": (4,)}, ["xyzc"], ["unitPar"]),
        ({"climate/data": (24, 36, 16), "climate/labels_0": (24, 36)}, ["xyc", "xy"], []),
        ({"kappa": (24, 24), "edges": (24,)}, ["xy"], []),
        ({"kappa": (18, 36), "dec": (18,), "ra": (36,)}, ["xy"], []),
        ({"spectra": (50, 8), "errors": (50, 8), "age": (50,)}, ["nx", "nx"], ["age"]),
        ({"u": (2, 5, 6, 6, 6, 3), "p": (2, 5, 6, 6, 6), "nu": (2,)}, ["ntxyzc", "ntxyz"], ["nu"]),
        ({"rho": (2, 9, 6, 6), "t-coordinate": (10,), "x-coordinate": (6,)}, ["ntxy"], []),
        ({f"species_{name}": (6, 6, 6) for name in "abcdefghijkl"}, ["xyz"] * 12, []),
        ({"grid/density": (6, 6, 6), "grid/x": (6,)}, ["xyz"], []),
        ({"images": (30, 8, 8, 3), "index": (30,)}, ["nxyc"], ["index_"]),
        (FILMS_IN_NUMBERED_GROUPS, ["nxyc"], ["t", "g"]),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_a_spec_from_shapes_alone_loads(cli, tmp_path, shapes, axes, labels):
    for name in ("run [a] 1.h5", "run [a] 2.h5"):
        write(tmp_path / name, {path: np.ones(shape, "i2") for path, shape in shapes.items()})
    text = cli("inspect", tmp_path, "--spec").out
    spec = yaml.safe_load(text)
    assert list(axes_by_field(spec).values()) == axes
    assert list(spec.get("labels", [])) == labels
    assert text.count("# guess") >= len(axes) + len(labels)

    (tmp_path / "spec.yaml").write_text(text)
    last_sample = Samples(tmp_path / "spec.yaml")[-1]
    assert all((values > 0).all() for values in last_sample.values())
    assert cli("inspect", tmp_path, "--spec", "--json") == spec


def test_it_keeps_splits_apart_and_says_what_it_leaves_out(cli, tmp_path):
    for name, dtype, side in [
        ("train/a0", "f4", 6),
        ("train/a1", "f8", 6),
        ("val/a0", "f4", 6),
        ("train/b", "f4", 5),
    ]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        datasets = {"x": np.ones((3, side, side), dtype), "y": np.ones(3), "grams": [1e45] * 3}
        write(tmp_path / f"{name}.h5", datasets)
    printed = cli("inspect", tmp_path, "--spec")
    spec = yaml.safe_load(printed.out)
    assert len(Samples(spec)) == 6
    assert len(Samples(spec, "val")) == 3
    assert list(spec["labels"]) == ["y"]
    assert "b.h5" in printed.err
    assert "grams" in printed.err


def test_real_files_of_21cmfast(cli, real_data):
    spec = cli("inspect", real_data / "21cmfast", "--spec", "--json")
    assert len(Samples(spec)) == 4
    assert set(spec["labels"]) == {"ION_Tvir_MIN", "HII_EFF_FACTOR"}
    spec = cli("inspect", real_data / "21cmfast/perturbed_field.h5", "--spec", "--json")
    assert spec["fields"]["velocity"]["vectors"] == [[0, 1, 2]]


def test_components_and_numbered_steps_of_a_fortran_code(guess, tmp_path):
    names = ["rho", "vx1", "vx2", "vx3", "Bx1", "Bx2", "Bx3", "tr1", "tr2", "tr3"]
    for step in (3, 4):
        datasets = {
            f"Timestep_{step}/vars/{name}": np.full((4, 6, 8), 100 * step + number)
            for number, name in enumerate(names)
        }
        path = write(tmp_path / f"{step}.h5", {**datasets, "cell_coords/X": np.ones((4, 6, 8))})
        add_attributes(path, {f"Timestep_{step}": {"Time": step / 2}})
    spec, text = guess()

    def distinct_values(name):
        return [np.unique(sample[name]).tolist() for sample in Samples(spec)]

    assert distinct_values("rho") == [[300], [400]]
    assert distinct_values("v") == [[301, 302, 303], [401, 402, 403]]
    assert distinct_values("B") == [[304, 305, 306], [404, 405, 406]]
    assert distinct_values("tr3") == [[309], [409]]
    assert distinct_values("Time") == [[1.5], [2]]
    assert spec["fields"]["v"]["vectors"] == [[0, 1, 2]]
    assert spec["fields"]["B"]["pseudovectors"] == [[0, 1, 2]]
    assert "symmetry" not in spec
    assert "axes unknown" in text
    assert "needs zyx" in text
    assert left_out(text) == "- cell_coords/X: coordinates"


def test_groups_named_by_signed_numbers_and_exponents(guess, tmp_path):
    numbers = ["-1.5", "1e-3", "2"]
    datasets = {f"w_{w}/state/density/data": np.full((8, 8), float(w)) for w in numbers}
    write(tmp_path / "a.h5", {**datasets, "w_9/state/density/data": np.ones((4, 4))})
    spec, text = guess()
    densities_and_labels = sorted(
        (sample["density"][0, 0], sample["w"]) for sample in Samples(spec)
    )
    np.testing.assert_allclose(densities_and_labels, [(float(w), float(w)) for w in numbers])
    assert "w_9/state/density/data" in left_out(text)


def test_every_dataset_and_file_is_used_or_named(guess, tmp_path):
    unusable = {
        "magnetic_x": np.ones((9, 8, 8)),
        "magnetic_y": np.ones((8, 9, 8)),
        "magnetic_z": np.ones((8, 8, 9)),
        "PartType1/Velocities": np.ones((5000, 3)),
        "profile": np.ones(99),
        "log": [b"a"],
    }
    write(tmp_path / "a1.h5", {"density": np.ones((8, 8, 8)), **unusable})
    write(tmp_path / "a2.h5", {"density": np.ones((8, 8, 8)), "extra": np.ones((8, 8, 8))})
    write(tmp_path / "other.h5", {"halos": np.ones((7, 7))})
    text_files = ["broken.h5", "notes.md", "table.txt"]
    for name in text_files:
        (tmp_path / name).write_text("words")

    spec, text = guess(code=1)
    assert list(spec["fields"]) == ["density"]
    assert len(Samples(spec)) == 2
    for name in (*unusable, "extra", "other.h5", *text_files):
        assert name in left_out(text)


def derivative(values, direction):
    """Differentiate an array with the axes (z, y, x)."""
    return np.gradient(values, axis="zyx".index(direction))


@pytest.mark.parametrize("labels, order", [("zyx", "C"), ("xyz", "F")])
def test_openpmd_keeps_a_divergence_and_a_curl_under_its_symmetries(guess, tmp_path, labels, order):
    z, y, x = np.indices((6, 6, 6), "f4")
    zero = np.zeros_like(x)
    meshes = {"E": (x, y, z), "A": (-y, x, zero), "B": (zero, zero, zero + 2)}  # B = curl A
    for step in (100, 200):
        with h5py.File(tmp_path / f"data_{step}.h5", "w") as file:
            file.attrs["openPMD"] = "1.1.0"
            for name, components in meshes.items():
                mesh = file.create_group(f"data/{step}/meshes/{name}")
                mesh.attrs.update(axisLabels=np.array(list(labels), "S"), dataOrder=order)
                mesh.update(zip("xyz", components, strict=True))
    spec, _ = guess()
    assert spec["symmetry"] == {"flip": "xyz", "permute": "xyz"}
    epoch = one_epoch("torch", {**spec, "epoch_size": 64}, 8, list(meshes))
    for e, a, b in zip(epoch["E"], epoch["A"], epoch["B"], strict=True):
        assert (derivative(e[0], "x") + derivative(e[1], "y") + derivative(e[2], "z") == 3).all()
        assert (derivative(a[1], "x") - derivative(a[0], "y") == b[2]).all()

    add_attributes(tmp_path / "data_200.h5", {"data/200/meshes/E/x": {"position": [0, 0, 0.5]}})
    (tmp_path / "data_100.h5").unlink()
    spec, text = guess()
    assert "symmetry" not in spec
    assert "staggered" in text


def test_openpmds_constant_component_is_named(guess, tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.attrs["openPMD"] = "1.1.0"
        mesh = file.create_group("data/0/meshes/E")
        mesh.attrs["axisLabels"] = list("xyz")
        mesh["x"] = np.ones((4, 4, 4))
        mesh["y"] = np.ones((4, 4, 4))
        mesh.create_group("z").attrs.update(value=0, shape=[4, 4, 4])
    spec, text = guess()
    assert list(spec["fields"]) == ["E_x", "E_y"]
    assert "symmetry" not in spec
    assert "E/z: a constant" in left_out(text)


def test_the_wells_attributes(guess, tmp_path):
    write_data_set(tmp_path, {"train": 2, "valid": 1}, 5, 8)
    spec, _ = guess()
    expected_axes = {"density": "ntxyz", "velocity": "ntxyzc", "magnetic_field": "ntxyzc"}
    assert axes_by_field(spec) == expected_axes
    assert spec["fields"]["magnetic_field"]["pseudovectors"] == [[0, 1, 2]]
    assert spec["periodic"] == "xyz"
    assert spec["symmetry"]["flip"] == "xyz"
    assert len(Samples(spec)) == 20

    last_sample = Samples(spec, "val")[-1]
    with h5py.File(tmp_path / "data/valid/waves_c_0.7.hdf5") as file:
        assert np.array_equal(last_sample["velocity"], file["t1_fields/velocity"][0, 4])
    assert last_sample["time"] == 4
    assert last_sample["c"] == np.float32(0.7)


def test_netcdfs_dimensions_and_a_later_files_packing(guess, cli, tmp_path):
    def write_month(name, values, **packing):
        coordinates = {"time": np.arange(len(values)), "level": 2, "lat": 5, "lon": np.arange(8)}
        variables = {"T": ("time level lat lon", values), "t2m": ("time lat lon", values[:, 0])}
        write_netcdf(tmp_path / name, variables, coordinates, **packing)

    write_month("0.nc", np.full((3, 2, 5, 8), 280, "f4"))
    write_month("1.nc", np.full((4, 2, 5, 8), 10, "i2"), scale_factor=0.5, add_offset=275)
    spec, text = guess()
    assert list(axes_by_field(spec).values()) == ["tcyx", "tyx"]
    means = [(sample["T"].mean(), sample["t2m"].mean()) for sample in Samples(spec)]
    assert means == [(280, 280)] * 7
    assert list(spec["labels"]) == ["time"]
    assert "symmetry" not in spec
    assert "level is c" in text
    assert "time, level, lat, lon" in cli("inspect", tmp_path).out


def test_monthly_files_of_winds_on_levels(guess, cli, tmp_path):
    for step, month in enumerate(["2019_11", "2019_12", "2020_01"]):
        wind = ("time level y x", np.full((1, 2, 4, 4), step, "f4"))
        coordinates = {"time": np.array([step]), "level": np.array([850, 500]), "y": 4, "x": 4}
        path = tmp_path / f"winds_{month}.nc"
        write_netcdf(path, {"u": wind, "v": wind}, coordinates, units="m/s")
    listing = cli("inspect", tmp_path).out.splitlines()
    assert "level: 850, 500" in listing
    assert "Units: u in m/s, v in m/s" in listing
    spec, text = guess()
    assert spec["fields"]["velocity"]["vectors"] == [[0, 2], [1, 3]]

    spec |= uncomment(text, "# files:", "# join:")
    spec["fields"]["velocity"]["frames"] = [0, 2]
    windows = [sample["velocity"].mean((1, 2, 3)).tolist() for sample in Samples(spec)]
    assert windows == [[0, 1], [1, 2]]
    assert cli("check", save_spec(tmp_path, **spec), "--json")["splits"]["train"]["runs"] == 1

    spec |= uncomment(text, "#   splits:")
    spec["fields"]["velocity"]["frames"] = 0
    assert [sample["velocity"].mean() for sample in Samples(spec, "train")] == [0, 1]
    assert [sample["velocity"].mean() for sample in Samples(spec, "val")] == [2]


@pytest.mark.parametrize(
    "dimensions, components, axes, vectors",
    [
        ("redshift component", "xyz", "ntczyx", [[0, 1, 2]]),
        ("snapshot component", "ZYX", "ntczyx", [[2, 1, 0]]),
        ("level component", "xyz", "ncczyx", [[0, 1, 2], [3, 4, 5], [6, 7, 8]]),
        ("component level", "yzx", "ncczyx", [[6, 0, 3], [7, 1, 4], [8, 2, 5]]),
        ("redshift component", "rgb", "ntczyx", None),
    ],
)
def test_a_suite_whose_components_are_named(guess, tmp_path, dimensions, components, axes, vectors):
    lengths = {"sim": 2, **dict.fromkeys(dimensions.split(), 3), "z": 4, "y": 4, "x": 4}
    variables = {"flow": (" ".join(lengths), np.ones(list(lengths.values())))}
    coordinates = lengths | {"component": np.array(list(components), object)}
    write_netcdf(tmp_path / "a.nc", variables, coordinates)
    spec, _ = guess()
    assert spec["fields"]["flow"]["axes"] == axes
    assert spec["fields"]["flow"].get("vectors") == vectors


def test_the_redshift_of_a_lightcone_is_no_time(guess, tmp_path):
    variables = {"T": ("x y redshift", np.ones((4, 4, 8)))}
    write_netcdf(tmp_path / "a.nc", variables, {"x": 4, "y": 4, "redshift": 8})
    spec, _ = guess()
    assert "t" not in spec["fields"]["T"]["axes"]


def test_a_netcdf_dimension_with_no_variable_is_no_label(guess, tmp_path):
    component = ("sample y x", noise((6, 4, 4), "f4"))
    variables = {"u": component, "v": component, "Re": ("sample", np.arange(6.0))}
    write_netcdf(tmp_path / "a.nc", variables, {"sample": 6, "y": 4, "x": 4}, _FillValue=np.nan)
    spec, _ = guess()
    velocity = {"dataset": ["u", "v"], "axes": "nyx", "vectors": [[0, 1]]}
    assert spec["fields"] == {"velocity": velocity}
    assert list(spec["labels"]) == ["Re"]
    assert spec["symmetry"]["permute"] == "xy"


@pytest.mark.parametrize(
    "extra_variables, y, attributes, symmetry",
    [
        ({}, [0, 1, 2, 3], {}, {"flip": "xy", "permute": "xy"}),
        ({}, [3, 2, 1, 0], {}, {"flip": "xy"}),
        ({}, [0, 2, 4, 6], {}, {"flip": "xy"}),
        ({}, [0, 1, 3, 9], {}, {"flip": "x"}),
        ({"vorticity": "time x y"}, [0, 1, 2, 3], {}, None),
        ({"velocity": "time level x y"}, [0, 1, 2, 3], {}, None),
        ({"uo": "time x y"}, [0, 1, 2, 3], {"standard_name": "sea_water_x_velocity"}, None),
    ],
)
def test_only_safe_symmetries_are_suggested(
    guess, tmp_path, extra_variables, y, attributes, symmetry
):
    lengths = {"time": 8, "level": 2, "x": 4, "y": 4}
    variables = {}
    for name, dimensions in {"u": "time x y", "v": "time x y", **extra_variables}.items():
        shape = [lengths[dimension] for dimension in dimensions.split()]
        variables[name] = (dimensions, np.ones(shape))
    write_netcdf(tmp_path / "a.nc", variables, {**lengths, "x": [0, 1, 2, 3], "y": y}, **attributes)
    spec, text = guess()
    assert spec.get("symmetry") == symmetry
    assert text.count("vectors:") == 1
    spec_with_splits = yaml.safe_load(text) | uncomment(text, "# splits:")
    assert len(Samples(spec_with_splits, "val")) == 2


def test_concentrations_named_u_and_v_are_no_velocity(guess, tmp_path):
    variables = {name: ("x y", np.ones((4, 4))) for name in "uv"}
    write_netcdf(tmp_path / "a.nc", variables, {"x": 4, "y": 4}, units="mol m-3")
    spec, _ = guess()
    assert spec["fields"] == {name: {"dataset": name, "axes": "xy"} for name in "uv"}


def test_netcdf_variables_with_numbers_are_quantities_and_not_samples(guess, tmp_path):
    for level in (500, 700, 850):
        variables = {f"z{level}": ("time lat lon", np.full((2, 3, 4), level))}
        write_netcdf(tmp_path / f"z{level}.nc", variables, {"time": 2, "lat": 3, "lon": 4})
    spec, _ = guess()
    samples = Samples(spec)
    assert len(samples) == 2
    for sample in samples:
        means = {name: values.mean() for name, values in sample.items()}
        assert means == {"z500": 500, "z700": 700, "z850": 850}


def test_npy_files_of_two_quantities_beside_a_table(guess, tmp_path):
    temperature = noise((60, 8, 8), "f4", seed=1)
    np.save(tmp_path / "Maps_Mgas_LH_z=0.00.npy", noise((60, 8, 8), "f4"))
    np.save(tmp_path / "Maps_T_LH_z=0.00.npy", temperature)
    np.savetxt(tmp_path / "params_LH.txt", np.arange(24).reshape(4, 6))  # a row for 15 maps
    np.savetxt(tmp_path / "params_CV.txt", np.ones((3, 6)))
    spec, text = guess()
    sample = Samples(spec)[31]
    assert np.array_equal(sample["T"], temperature[31])
    assert "Mgas" in sample
    assert sample["params"][0] == 12
    assert "by: params" in text
    assert "_CV.txt" in left_out(text)


def test_npy_files_pair_by_name_in_each_split(guess, tmp_path):
    sets = [("train", 1), ("train", 2), ("val", 7)]
    grids = [("LR", 4), ("HR", 8)]
    for (split, number), (grid, side) in itertools.product(sets, grids):
        folder = tmp_path / split / grid / f"set{number}"
        folder.mkdir(parents=True)
        for offset, name in enumerate(["rho", "vx1", "vx2", "vx3"]):
            np.save(folder / f"{name}.npy", np.full((side, side, side), 10.0 * number + offset))
    spec, text = guess()
    assert spec["fields"]["HR_v"]["resolution"] == 2
    assert left_out(text) == ""
    assert [sample["LR_rho"].mean() for sample in Samples(spec)] == [10, 20]
    [held_out] = Samples(spec, "val")
    assert held_out["LR_v"][:, 0, 0, 0].tolist() == [71, 72, 73]
    assert held_out["HR_rho"].mean() == 70


def test_other_projects_files_give_a_spec_that_loads_or_a_plain_error(real_data):
    loadable_count = 0
    for path in sorted(real_data.glob("hdf5-samples/*/*")):
        survey = survey_files([str(path)], StorageKeys())
        if not survey.kinds:
            continue
        try:
            spec = guess_spec(survey).spec
        except DataError as error:
            assert "no grid of numbers" in str(error)
            continue
        if len(Samples(spec)) > 0:
            loadable_count += 1
    assert loadable_count > 30
