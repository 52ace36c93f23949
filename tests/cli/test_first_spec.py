"""`dali-cosmo inspect --spec`."""

import itertools

import h5py
import numpy as np
import pytest
import yaml
from support import noise, one_epoch, saved, write

from dali_cosmo import DataError, Samples
from dali_cosmo._cli.inspect.guess.assemble import guess_spec
from dali_cosmo._cli.inspect.survey import survey_files
from pipelines.well.make_data import write_data_set


@pytest.fixture
def guess(cli, tmp_path):
    """The spec with its suggested symmetry, if it has one; and its text."""

    def call(code=0):
        text = cli("inspect", tmp_path, "--spec", code=code).out
        return yaml.safe_load(text.replace("# symmetry:", "symmetry:")), text

    return call


def left_out(text):
    return " ".join(
        text.partition("# Left out:")[2].partition("# Next")[0].replace("#", "").split()
    )


def with_attributes(path, attributes):
    with h5py.File(path, "r+") as file:
        for holder, own in attributes.items():
            file[holder].attrs.update(own)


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
        (
            {f"g{n}/{k}": s for n in (1, 2, 10) for k, s in (("v", (5, 8, 8, 1)), ("t", (5,)))},
            ["nxyc"],
            ["t", "g"],
        ),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_the_starting_spec_loads(cli, tmp_path, shapes, axes, labels):
    for name in ("run [a] 1.h5", "run [a] 2.h5"):
        write(tmp_path / name, {path: np.ones(shape, "i2") for path, shape in shapes.items()})
    text = cli("inspect", tmp_path, "--spec").out
    (tmp_path / "spec.yaml").write_text(text)
    keys = yaml.safe_load(text)
    assert [field["axes"] for field in keys["fields"].values()] == axes
    assert list(keys.get("labels", [])) == labels and text.count("# guess") >= len(axes + labels)
    assert all((value > 0).all() for value in Samples(tmp_path / "spec.yaml")[-1].values())
    assert cli("inspect", tmp_path, "--spec", "--json") == keys


def test_the_starting_spec_keeps_splits_apart_and_says_what_it_leaves_out(cli, tmp_path):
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
    keys = yaml.safe_load(printed.out)
    assert (len(Samples(keys)), len(Samples(keys, "val")), list(keys["labels"])) == (6, 3, ["y"])
    assert "b.h5" in printed.err and "grams" in printed.err


def test_the_starting_specs_for_real_files(cli, real_data):
    keys = cli("inspect", real_data / "21cmfast", "--spec", "--json")
    assert len(Samples(keys)) == 4 and set(keys["labels"]) == {"ION_Tvir_MIN", "HII_EFF_FACTOR"}
    keys = cli("inspect", real_data / "21cmfast/perturbed_field.h5", "--spec", "--json")
    assert keys["fields"]["velocity"]["vectors"] == [[0, 1, 2]]


def test_components_and_numbered_steps_of_a_fortran_code(guess, tmp_path):
    names = ["rho", "vx1", "vx2", "vx3", "Bx1", "Bx2", "Bx3", "tr1", "tr2", "tr3"]
    for step in (3, 4):
        stored = {
            f"Timestep_{step}/vars/{name}": np.full((4, 6, 8), 100 * step + number)
            for number, name in enumerate(names)
        }
        path = write(tmp_path / f"{step}.h5", {**stored, "cell_coords/X": np.ones((4, 6, 8))})
        with_attributes(path, {f"Timestep_{step}": {"Time": step / 2}})
    keys, text = guess()
    first, last = ({k: np.unique(v).tolist() for k, v in each.items()} for each in Samples(keys))
    assert (first["rho"], first["Time"], last["Time"], last["tr3"]) == ([300], [1.5], [2], [409])
    assert (last["v"], last["B"]) == ([401, 402, 403], [404, 405, 406])
    assert keys["fields"]["v"]["vectors"] == keys["fields"]["B"]["pseudovectors"] == [[0, 1, 2]]
    assert "symmetry" not in keys and "axes unknown" in text and "needs zyx" in text
    assert left_out(text) == "- cell_coords/X: coordinates"


def test_groups_named_by_signed_numbers_and_exponents(guess, tmp_path):
    values = {"-1.5": -1.5, "1e-3": 0.001, "2": 2}
    stored = {f"w_{text}/state/density/data": np.full((8, 8), w) for text, w in values.items()}
    write(tmp_path / "a.h5", {**stored, "w_9/state/density/data": np.ones((4, 4))})
    keys, text = guess()
    found = sorted((each["density"][0, 0], each["w"]) for each in Samples(keys))
    np.testing.assert_allclose(found, [(w, w) for w in values.values()])
    assert "w_9/state/density/data" in left_out(text)


def test_every_dataset_and_file_is_used_or_named(guess, tmp_path):
    faces = {f"magnetic_{a}": np.ones(8 + np.eye(3, dtype=int)[n]) for n, a in enumerate("xyz")}
    odd = {"PartType1/Velocities": np.ones((5000, 3)), "profile": np.ones(99), "log": [b"a"]}
    write(tmp_path / "a1.h5", {"density": np.ones((8, 8, 8)), **faces, **odd})
    write(tmp_path / "a2.h5", {"density": np.ones((8, 8, 8)), "extra": np.ones((8, 8, 8))})
    write(tmp_path / "other.h5", {"halos": np.ones((7, 7))})
    for name in ("broken.h5", "notes.md", "table.txt"):
        (tmp_path / name).write_text("words")
    keys, text = guess(code=1)
    assert list(keys["fields"]) == ["density"] and len(Samples(keys)) == 2
    for name in (*faces, *odd, "extra", "other.h5", "broken.h5", "notes.md", "table.txt"):
        assert name in left_out(text)


def divergence(vectors, axes):
    return sum(np.gradient(own, axis=axes.index(a)) for a, own in zip("xyz", vectors, strict=True))


@pytest.mark.parametrize("labels, order", [("zyx", "C"), ("xyz", "F")])
def test_openpmd_keeps_a_divergence_and_a_curl_under_its_symmetries(guess, tmp_path, labels, order):
    z, y, x = np.indices((6, 6, 6), "f4")
    meshes = {"E": (x, y, z), "A": (-y, x, 0 * z), "B": (0 * x, 0 * x, 0 * x + 2)}  # B = curl A
    record = {"axisLabels": np.array(list(labels), "S"), "dataOrder": order}
    for step in (100, 200):
        groups = {f"data/{step}/meshes/{name}": own for name, own in meshes.items()}
        stored = {f"{g}/{a}": own[n] for g, own in groups.items() for n, a in enumerate("xyz")}
        path = write(tmp_path / f"data_{step}.h5", stored)
        with_attributes(path, {"/": {"openPMD": "1.1.0"}, **dict.fromkeys(groups, record)})
    keys, _ = guess()
    assert keys["symmetry"] == {"flip": "xyz", "permute": "xyz"}
    out = one_epoch("torch", {**keys, "epoch_size": 64}, 8, list(meshes))
    for e, a, b in zip(*map(out.get, meshes), strict=True):
        assert (divergence(e, "zyx") == 3).all()
        assert (np.gradient(a[1], axis=2) - np.gradient(a[0], axis=1) == b[2]).all()
    with_attributes(path, {"data/200/meshes/E/x": {"position": [0, 0, 0.5]}})
    (tmp_path / "data_100.h5").unlink()
    keys, text = guess()
    assert "symmetry" not in keys and "staggered" in text


def test_the_wells_attributes(guess, tmp_path):
    write_data_set(tmp_path, {"train": 2, "valid": 1}, 5, 8)
    keys, _ = guess()
    assert {name: field["axes"] for name, field in keys["fields"].items()} == {
        "density": "ntxyz",
        "velocity": "ntxyzc",
        "magnetic_field": "ntxyzc",
    }
    assert keys["fields"]["magnetic_field"]["pseudovectors"] == [[0, 1, 2]]
    assert keys["periodic"] == keys["symmetry"]["flip"] == "xyz"
    last = Samples(keys, "val")[-1]
    with h5py.File(tmp_path / "data/valid/waves_c_0.7.hdf5") as file:
        assert np.array_equal(last["velocity"], file["t1_fields/velocity"][0, 4])
    assert (len(Samples(keys)), last["time"], last["c"]) == (20, 4, np.float32(0.7))


def write_netcdf(path, variables, coordinates, **attributes):
    """As the netCDF library lays a file out. A dimension with a size has no variable."""
    with h5py.File(path, "w") as file:
        for name, values in coordinates.items():
            is_empty = isinstance(values, int)
            scale = file.create_dataset(name, data=np.zeros(values) if is_empty else values)
            no_variable = f"This is a netCDF dimension but not a netCDF variable.{values!s:>10}"
            scale.make_scale(no_variable if is_empty else name)
        for name, (dimensions, values) in variables.items():
            file.create_dataset(name, data=values).attrs.update(attributes)
            for axis, dimension in zip(file[name].dims, dimensions.split(), strict=True):
                axis.attach_scale(file[dimension])


def test_netcdfs_dimensions_and_a_later_files_packing(guess, cli, tmp_path):
    for month, packing in enumerate([{}, {"scale_factor": 0.5, "add_offset": 275}]):
        stored = np.full((3 + month, 2, 5, 8), 10 if packing else 280, "i2" if month else "f4")
        coordinates = {"time": np.arange(3 + month), "level": 2, "lat": 5, "lon": np.arange(8)}
        variables = {"T": ("time level lat lon", stored), "t2m": ("time lat lon", stored[:, 0])}
        write_netcdf(tmp_path / f"{month}.nc", variables, coordinates, **packing)
    keys, _ = guess()
    assert [field["axes"] for field in keys["fields"].values()] == ["tcyx", "tyx"]
    assert [(s["T"].mean(), s["t2m"].mean()) for s in Samples(keys)] == [(280, 280)] * 7
    assert list(keys["labels"]) == ["time"] and "symmetry" not in keys
    assert "time, level, lat, lon" in cli("inspect", tmp_path).out
    assert "level is c" in cli("inspect", tmp_path, "--spec").out


def test_monthly_files_of_winds_on_levels(guess, cli, tmp_path):
    for step, name in enumerate(["2019_11", "2019_12", "2020_01"]):
        winds = {own: ("time level y x", np.full((1, 2, 4, 4), step, "f4")) for own in "uv"}
        coordinates = {"time": np.array([step]), "level": np.array([850, 500]), "y": 4, "x": 4}
        write_netcdf(tmp_path / f"winds_{name}.nc", winds, coordinates, units="m/s")
    assert {"level: 850, 500", "Units: u in m/s, v in m/s"} <= {
        *cli("inspect", tmp_path).out.splitlines()
    }
    keys, _ = guess()
    assert keys["fields"]["velocity"]["vectors"] == [[0, 2], [1, 3]]
    hints = cli("inspect", tmp_path, "--spec").out.splitlines()
    keys |= yaml.safe_load("\n".join(h[2:] for h in hints if h.startswith(("# files:", "# join:"))))
    keys["fields"]["velocity"]["frames"] = [0, 2]
    assert [s["velocity"].mean((1, 2, 3)).tolist() for s in Samples(keys)] == [[0, 1], [1, 2]]
    assert cli("check", saved(tmp_path, **keys), "--json")["splits"]["train"]["runs"] == 1
    keys |= yaml.safe_load(next(h[2:] for h in hints if h.startswith("#   splits:")))
    keys["fields"]["velocity"]["frames"] = 0
    found = [[s["velocity"].mean() for s in Samples(keys, split)] for split in ("train", "val")]
    assert found == [[0, 1], [2]]


@pytest.mark.parametrize(
    "dimensions, words, axes, vectors",
    [
        ("redshift component", "xyz", "tc", [[0, 1, 2]]),
        ("snapshot component", "ZYX", "tc", [[2, 1, 0]]),
        ("level component", "xyz", "cc", [[0, 1, 2], [3, 4, 5], [6, 7, 8]]),
        ("component level", "yzx", "cc", [[6, 0, 3], [7, 1, 4], [8, 2, 5]]),
        ("redshift component", "rgb", "tc", None),
    ],
)
def test_a_suite_whose_components_are_named(guess, tmp_path, dimensions, words, axes, vectors):
    sizes = {"sim": 2, **dict.fromkeys(dimensions.split(), 3), "z": 4, "y": 4, "x": 4}
    variables = {"flow": (" ".join(sizes), np.ones(list(sizes.values())))}
    write_netcdf(tmp_path / "a.nc", variables, sizes | {"component": np.array(list(words), "O")})
    field = guess()[0]["fields"]["flow"]
    assert (field["axes"], field.get("vectors")) == (f"n{axes}zyx", vectors)


def test_the_redshift_of_a_lightcone_is_no_time(guess, tmp_path):
    sizes = {"x": 4, "y": 4, "redshift": 8}
    write_netcdf(tmp_path / "a.nc", {"T": (" ".join(sizes), np.ones((4, 4, 8)))}, sizes)
    assert "t" not in guess()[0]["fields"]["T"]["axes"]


def test_a_netcdf_dimension_with_no_variable_is_no_label(guess, tmp_path):
    variables = {name: ("sample y x", noise((6, 4, 4), "f4")) for name in "uv"}
    variables["Re"] = "sample", np.arange(6.0)
    write_netcdf(tmp_path / "a.nc", variables, {"sample": 6, "y": 4, "x": 4}, _FillValue=np.nan)
    keys, _ = guess()
    assert keys["fields"] == {
        "velocity": {"dataset": ["u", "v"], "axes": "nyx", "vectors": [[0, 1]]}
    }
    assert list(keys["labels"]) == ["Re"] and keys["symmetry"]["permute"] == "xy"


@pytest.mark.parametrize(
    "extra, y, attributes, symmetry",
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
def test_only_safe_symmetries_are_suggested(guess, tmp_path, extra, y, attributes, symmetry):
    sizes = {"time": 8, "level": 2, "x": 4, "y": 4}
    variables = {
        name: (dimensions, np.ones([sizes[each] for each in dimensions.split()]))
        for name, dimensions in {"u": "time x y", "v": "time x y", **extra}.items()
    }
    write_netcdf(tmp_path / "a.nc", variables, {**sizes, "x": [0, 1, 2, 3], "y": y}, **attributes)
    keys, text = guess()
    assert keys.get("symmetry") == symmetry and text.count("vectors:") == 1
    assert len(Samples(yaml.safe_load(text.replace("# splits:", "splits:")), "val")) == 2


def test_concentrations_named_u_and_v_are_no_velocity(guess, tmp_path):
    variables = {name: ("x y", np.ones((4, 4))) for name in "uv"}
    write_netcdf(tmp_path / "a.nc", variables, {"x": 4, "y": 4}, units="mol m-3")
    assert guess()[0]["fields"] == {name: {"dataset": name, "axes": "xy"} for name in "uv"}


def test_openpmds_constant_component_is_named(guess, tmp_path):
    path = write(tmp_path / "a.h5", {f"data/0/meshes/E/{a}": np.ones((4, 4, 4)) for a in "xy"})
    with h5py.File(path, "r+") as file:
        file.attrs["openPMD"], file["data/0/meshes/E"].attrs["axisLabels"] = "1.1.0", list("xyz")
        file.create_group("data/0/meshes/E/z").attrs.update(value=0, shape=[4, 4, 4])
    keys, text = guess()
    assert list(keys["fields"]) == ["E_x", "E_y"] and "symmetry" not in keys
    assert "E/z: a constant" in left_out(text)


def test_netcdf_variables_with_numbers_are_quantities_and_not_samples(guess, tmp_path):
    for level in (500, 700, 850):
        variables = {f"z{level}": ("time lat lon", np.full((2, 3, 4), level))}
        write_netcdf(tmp_path / f"z{level}.nc", variables, {"time": 2, "lat": 3, "lon": 4})
    found = [{name: values.mean() for name, values in each.items()} for each in Samples(guess()[0])]
    assert found == [{"z500": 500, "z700": 700, "z850": 850}] * 2


def test_npy_files_of_two_quantities_beside_a_table(guess, tmp_path):
    for seed, name in enumerate(["Mgas", "T"]):
        np.save(tmp_path / f"Maps_{name}_LH_z=0.00.npy", noise((60, 8, 8), "f4", seed))
    np.savetxt(tmp_path / "params_LH.txt", np.arange(24).reshape(4, 6))
    np.savetxt(tmp_path / "params_CV.txt", np.ones((3, 6)))
    keys, text = guess()
    sample = Samples(keys)[31]
    assert np.array_equal(sample["T"], noise((60, 8, 8), "f4", 1)[31]) and "Mgas" in sample
    assert sample["params"][0] == 12 and "by: params" in text and "_CV.txt" in left_out(text)


def test_npy_files_pair_by_name_in_each_split(guess, tmp_path):
    sides = {"LR": 4, "HR": 8}
    for (split, number), grid in itertools.product([("train", 1), ("train", 2), ("val", 7)], sides):
        (folder := tmp_path / split / grid / f"set{number}").mkdir(parents=True)
        for at, name in enumerate(["rho", "vx1", "vx2", "vx3"]):
            np.save(folder / f"{name}.npy", np.full([sides[grid]] * 3, 10.0 * number + at))
    keys, text = guess()
    [sample] = Samples(keys, "val")
    assert sample["LR_v"][:, 0, 0, 0].tolist() == [71, 72, 73] and sample["HR_rho"].mean() == 70
    assert keys["fields"]["HR_v"]["resolution"] == 2 and not left_out(text)
    assert [each["LR_rho"].mean() for each in Samples(keys)] == [10, 20]


def test_other_projects_files_give_a_spec_that_loads_or_a_plain_error(real_data):
    guessed = 0
    for path in sorted(real_data.glob("hdf5-samples/*/*")):
        found = survey_files([str(path)])
        try:
            spec = found.kinds and guess_spec(found).spec
        except DataError as error:
            assert "no grid of numbers" in str(error)
        else:
            guessed += bool(spec and len(Samples(spec)))
    assert guessed > 30
