"""float64, complex data, pseudoscalars, and the digits of labels."""

import h5py
import numpy as np
import pytest
import reference
from support import ALL_48, close, describe_stored, noise, one_epoch, write

from dali_cosmo import Samples, Spec, SpecError
from dali_cosmo._read.routes import route_of


@pytest.mark.parametrize("stored", ["f8", "f4", "u2"])
def test_float64_keeps_every_digit(tmp_path, framework, engine, stored):
    cubes = noise((3, 3, 3, 3, 4), stored)
    times = 1.7e9 + np.arange(3) / 3
    steps = ["log1p", {"standardize": {"mean": 0.1, "std": [3, 7, 7, 7]}}]
    field = {"dataset": "v", "axes": "nxyzc", "layout": "cxyz", "dtype": "float64"}
    spec = Spec(
        files=write(tmp_path / "a.h5", {"v": cubes, "t": times}),
        fields={"plain": {**field, "vectors": [1, 2, 3]}, "log": {**field, "normalize": steps}},
        labels={"t": {"dataset": "t", "dtype": "float64"}},
        symmetry=ALL_48,
        epoch_size=12,
    )
    out = one_epoch(framework, spec, 4, ["plain", "log", "t"], **engine)
    assert {out[name].dtype.name for name in ("plain", "log", "t")} == {"float64"}
    assert np.array_equal(out["t"], times[out["index"]])
    for row, (index, matrix) in enumerate(zip(out["index"], out["symmetry"], strict=True)):
        cube = np.moveaxis(cubes[index], -1, 0).astype("f8")
        assert np.array_equal(
            out["plain"][row], reference.apply_symmetry(cube, matrix, [[1, 2, 3]])
        )
        close(
            out["log"][row],
            reference.normalize(reference.apply_symmetry(cube, matrix), steps),
            1e-13,
        )


@pytest.mark.parametrize("stored", ["f4", "i2"])
def test_a_vorticity_stays_the_curl_of_its_velocity(tmp_path, framework, engine, stored):
    def curl(u, v):
        return np.roll(v, -1, 0) - np.roll(v, 1, 0) - np.roll(u, -1, 1) + np.roll(u, 1, 1)

    u, v = noise((2, 5, 5), "u1").astype(stored)
    spec = Spec(
        files=write(tmp_path / "a.h5", {"u": u, "v": v, "w": curl(u, v)}),
        fields={
            "all": {
                "dataset": ["u", "v", "w"],
                "axes": "xy",
                "vectors": [0, 1],
                "pseudoscalars": [2],
            },
            "alone": {"dataset": "w", "axes": "xy", "pseudoscalars": [0], "normalize": "asinh"},
        },
        symmetry={"flip": "xy", "permute": "xy"},
        epoch_size=40,
    )
    out = one_epoch(framework, spec, 8, ["all", "alone"], **engine)
    assert len(np.unique(out["symmetry"], axis=0)) == 8
    for (u, v, w), alone in zip(out["all"], out["alone"], strict=True):
        assert np.array_equal(curl(u, v), w)
        close(alone, np.arcsinh(w))


WAVES = noise((3, 4, 6, 2), "f8")
COMPLEX = WAVES.view("c16")[..., 0]


@pytest.mark.parametrize(
    "values, storage, route",
    [
        (COMPLEX, {}, "contiguous"),
        (COMPLEX.astype(">c8"), {"compression": "gzip", "shuffle": True}, "chunked"),
        (COMPLEX.astype("c8"), {"chunks": (1, 3, 4), "fillvalue": 1j}, "h5py"),
        (WAVES.view([("real", "f8"), ("imag", "f8")])[..., 0], {}, "contiguous"),
        (COMPLEX.astype("c8"), None, None),
        (np.asfortranarray(COMPLEX), None, None),
    ],
)
def test_complex_numbers_are_a_last_axis_of_two(tmp_path, engine, values, storage, route):
    keys = {"axes": "nxyc", "layout": "cxy"}
    if storage is None:
        path = tmp_path / "a.npy"
        np.save(path, values)
    else:
        path = write(tmp_path / "a.h5", {"v": values}, **storage)
        keys["dataset"] = "v"
        assert route_of(describe_stored(path)).name == route
    spec = Spec(
        files=path, fields={"z": keys, "im": {**keys, "channels": [1]}}, region={"y": [1, 5]}
    )
    out = one_epoch("torch", spec, 3, ["z", "im"], train=False, **engine)
    expected = np.moveaxis(WAVES[:, :, 1:5], -1, 1).astype("f4")
    assert np.array_equal(out["z"], expected)
    assert np.array_equal(out["im"], expected[:, 1:])


def test_complex_labels_and_inspect(cli, tmp_path):
    path = write(tmp_path / "a.h5", {"v": COMPLEX, "y": COMPLEX[:, 0, 0]})
    with h5py.File(path, "r+") as file:
        file.attrs["a"] = 1 - 2j
    labels = {"y": {"dataset": "y"}, "a": {"attribute": "a"}}
    fields = {"z": {"dataset": "v", "axes": "nxyc"}}
    sample = Samples({"files": path, "fields": fields, "labels": labels})[1]
    assert sample["a"].tolist() == [1, -2]
    assert np.array_equal(sample["y"], WAVES[1, 0, 0].astype("f4"))
    assert cli("inspect", path, "--spec", "--json")["fields"]["v"]["axes"] == "nxyc"


def label_of(folder, values, **keys):
    """Store the values as a label with these keys, and give what the samples deliver for it."""
    spec = {
        "files": write(folder / "a.h5", {"v": np.ones((len(values), 2)), "y": values}),
        "fields": {"x": {"dataset": "v", "axes": "nx"}},
        "labels": {"y": {"dataset": "y", **keys}},
    }
    return [sample["y"].tolist() for sample in Samples(spec)]


@pytest.mark.parametrize(
    "values",
    [
        1.7e9 + np.array([0, 60, 120, 180]),
        [[0.5, 1], [0.1, 2.0**24 + 1]],
        [np.nan, 1.7e9 + 60],
        60000 + np.array([0.001, 0.002, 0.003]),
    ],
    ids=["seconds", "one column", "beside NaN", "days"],
)
def test_a_label_that_float32_would_blur_asks_for_a_dtype(tmp_path, values):
    with pytest.raises(SpecError, match="labels.y.dtype: float32 would turn .*`dtype: float64`"):
        label_of(tmp_path, values)
    with pytest.raises(SpecError, match="float32 would turn"):
        label_of(tmp_path, values, normalize={"clip": [0, 1e10]})
    np.testing.assert_array_equal(label_of(tmp_path, values, dtype="float64"), values)
    np.testing.assert_array_equal(label_of(tmp_path, values, dtype="float32"), np.float32(values))


@pytest.mark.parametrize("values", [[0.1, 0.3], [0.3, 0.1 + 0.2], [1.234e30, 5e33], [2.0**40, 3]])
def test_ordinary_rounding_of_a_label_is_no_error(tmp_path, values):
    assert label_of(tmp_path, values) == np.float32(values).tolist()


@pytest.mark.parametrize("dtype", ["f8", "f4"])
def test_bins_from_the_least_have_exact_edges(tmp_path, dtype):
    times = np.arange(10) / 10
    keys = {"width": 0.1, "origin": "group_min"}
    assert label_of(tmp_path, times.astype(dtype), bin=keys) == list(range(10))
    assert label_of(tmp_path, -times.astype(dtype), bin=keys) == list(range(10))[::-1]


def test_a_steps_numbers_come_from_files_beside_the_spec(tmp_path, monkeypatch):
    folder = tmp_path / "run"
    folder.mkdir()
    values = noise((2, 3), "f4")
    write(folder / "a.h5", {"v": values})
    np.save(folder / "mean.npy", np.reshape([1, 2], (1, 2, 1, 1)))
    np.save(folder / "std.npy", np.float32(4))
    text = "{files: a.h5, fields: {x: {dataset: v, axes: cx, normalize: [{standardize: %s}]}}}"
    path = folder / "spec.yaml"
    path.write_text(text % "{mean: mean.npy, std: std.npy}")
    monkeypatch.chdir(tmp_path)
    spec = Spec.load(path)
    close(Samples(spec)[0]["x"], (values - [[1], [2]]) / 4)
    close(spec.invert("x", Samples(spec)[0]["x"]), values)
    np.save(folder / "objects.npy", np.array([{}]))
    for name, message in {"gone": "no such file", "objects": "cannot be read"}.items():
        path.write_text(text % f"{{mean: {name}.npy, std: 1}}")
        with pytest.raises(
            SpecError, match=f"line 1: fields.x.normalize.0: .*{name}.npy.* {message}"
        ):
            Spec.load(path)
