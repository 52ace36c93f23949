"""Normalising and rounding: both engines and frameworks, against the reference."""

import numpy as np
import pytest
import reference
from support import close, noise, one_epoch, write

from dali_cosmo import Samples, Spec, SpecError

STEPS = {
    "log": ["log"],
    "log1p": ["log1p"],
    "asinh": [{"standardize": {"mean": 50, "std": 0.1}}, "asinh"],
    "shift": [{"shift": [1, 0.5, 30]}, "log10"],
    "symlog": [{"shift": -40}, "symlog", {"scale": 2}],
    "mean": ["log1p", "divide_by_mean", {"scale": [1, 2, -3]}],
    "rescale": [{"rescale": {"src": [[0, 1, 2], [100, 200, 300]], "dst": [-1, 1]}}],
    "yeo_johnson": [{"standardize": {"mean": 64, "std": 16}}, {"yeo_johnson": [0, 0.7, 2]}],
}


@pytest.mark.parametrize("dtype", ["u1", ">i2", "f4", "f8"])
def test_every_step_and_its_inverse(tmp_path, framework, engine, dtype):
    cubes = noise((2, 3, 5, 6), dtype.replace(">i2", "u1")).astype(dtype)
    fields = {
        name: {"dataset": "v", "axes": "ncxy", "layout": "xyc", "normalize": steps}
        for name, steps in STEPS.items()
    }
    spec = Spec(files=write(tmp_path / "a.h5", {"v": cubes}), fields=fields)
    out = one_epoch(framework, spec, 2, fields, train=False, **engine)
    for name, steps in STEPS.items():
        expected = np.stack([reference.normalize(cube, steps) for cube in cubes])
        close(out[name], expected.transpose(0, 2, 3, 1), atol=1e-6)
        if name != "mean":
            close(spec.invert(name, out[name]), cubes.transpose(0, 2, 3, 1), 1e-5, 1e-4)


@pytest.mark.parametrize("step", ["log", "log1p", "asinh", "symlog", {"yeo_johnson": 0.3}], ids=str)
def test_steps_are_accurate_over_the_whole_float_range(tmp_path, engine, step):
    sizes = np.concatenate([np.logspace(-30, 18, 4000), 1 + np.linspace(-0.999, 1, 2000), [0, 1]])
    values = np.concatenate([sizes, -sizes, [np.nan, np.inf]]).astype("f4")
    spec = Spec(
        files=write(tmp_path / "a.h5", {"v": values}),
        fields={"f": {"dataset": "v", "axes": "x", "normalize": [step]}},
    )
    with np.errstate(all="ignore"):
        expected = reference.normalize(values[None], [step])
    rtol = 5e-7 if isinstance(step, str) else 2e-5  # a power magnifies the logarithm's rounding
    close(one_epoch("torch", spec, 1, ["f"], **engine)["f"], expected, rtol)


@pytest.mark.parametrize("power", [-4, -0.5, 0, 1, 2, 2.5, 6])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_yeo_johnson_with_any_power(tmp_path, engine, power, dtype):
    sizes = np.concatenate([np.logspace(-24, 4, 500), [0]])
    # Huge values, of the sign whose power is negative or small, so the result fits in float32.
    far = np.array([1e20, 3e38]) * np.sign(1 - power)
    values = np.concatenate([sizes, -sizes, far, [np.nan]]).astype(dtype)
    field = {"dataset": "v", "axes": "x", "normalize": [{"yeo_johnson": power}]}
    spec = Spec(files=write(tmp_path / "a.h5", {"v": values}), fields={"f": field})
    with np.errstate(all="ignore"):
        expected = reference.normalize(values[None], field["normalize"])
    close(one_epoch("torch", spec, 1, ["f"], **engine)["f"], expected, 2e-5)


@pytest.mark.parametrize(
    "dtype, sizes",
    [("f4", [1e34, -3e38, 1e-40, 1e-45]), ("f8", [1e34, 1e-50, -1e308, 1e-310])],
)
def test_divide_by_mean_at_any_magnitude(tmp_path, engine, dtype, sizes):
    pattern = np.random.default_rng(0).integers(1, 5, (64, 64, 64)) / 4
    cubes = []
    for size in sizes:
        cubes += [np.full_like(pattern, size), size * pattern]
    cubes = np.array(cubes, dtype)
    field = {"dataset": "v", "axes": "nxyz", "normalize": ["divide_by_mean"]}
    spec = Spec(files=write(tmp_path / "a.h5", {"v": cubes}), fields={"f": field})
    out = one_epoch("torch", spec, 8, ["f"], train=False, **engine)["f"]
    wide = cubes.astype(np.longdouble)
    close(out, (wide / wide.mean((1, 2, 3), keepdims=True)).astype("f8"))
    close(out[::2], np.ones_like(out[::2]))


def test_the_fused_engine_keeps_subnormals_that_tensorflow_would_flush(tmp_path, framework, device):
    values = np.float32([[1e-45, 1e-40, 1e-38, 1]])
    field = {"dataset": "v", "axes": "nx", "normalize": "log"}
    spec = Spec(files=write(tmp_path / "a.h5", {"v": values}), fields={"f": field})
    out = one_epoch(framework, spec, 1, ["f"], engine="fused", device=device)
    close(out["f"], np.log(values.astype("f8")))


def test_the_mean_of_float64_keeps_small_fluctuations(tmp_path, engine):
    values = 1e9 + np.random.default_rng(0).normal(size=(1, 4096))
    steps = ["divide_by_mean", {"standardize": {"mean": 1, "std": 1e-9}}]
    field = {"dataset": "v", "axes": "nx", "normalize": steps}
    spec = Spec(files=write(tmp_path / "a.h5", {"v": values}), fields={"f": field})
    close(one_epoch("torch", spec, 1, ["f"], **engine)["f"], values - values.mean(), atol=1e-5)


def test_float64_is_normalised_before_it_is_rounded(tmp_path, framework, engine):
    masses = np.logspace(40, 50, 8)
    offsets = 1e9 + np.arange(8.0)
    fields = {
        "m": {"dataset": "m", "axes": "x", "normalize": [{"scale": 1e-60}, "log"]},
        "o": {
            "dataset": "o",
            "axes": "x",
            "normalize": {"standardize": {"mean": 1e9 + 1, "std": 1}},
        },
    }
    spec = Spec(files=write(tmp_path / "a.h5", {"m": masses, "o": offsets}), fields=fields)
    out = one_epoch(framework, spec, 1, fields, **engine)
    close(out["m"][0], np.log(masses * 1e-60))
    close(out["o"][0], np.arange(8.0) - 1)


def test_float16_is_rounded_last(tmp_path, framework, engine):
    counts = np.arange(1, 65536, dtype="u2")
    field = {"dataset": "v", "axes": "x", "dtype": "float16", "normalize": [{"scale": 0.75}]}
    spec = Spec(files=write(tmp_path / "a.h5", {"v": counts}), fields={"f": field})
    [delivered] = one_epoch(framework, spec, 1, ["f"], **engine)["f"]
    assert delivered.dtype == np.float16
    # DALI's CPU cast breaks ties away from zero, so compare the errors and not the values.
    exact = counts * 0.75
    assert (abs(delivered - exact) <= abs(exact.astype("f2") - exact)).all()


@pytest.mark.parametrize("layout", ["xyc", "cxy"])
@pytest.mark.parametrize("mean, std", [(123.675, 58.395), (200.06, 2), (128, 0.004)])
def test_rgb_bytes_are_normalised_before_they_become_float16(tmp_path, engine, layout, mean, std):
    image = (np.arange(768) % 256).astype("u1").reshape(16, 16, 3)
    steps = [{"standardize": {"mean": mean, "std": std}}]
    field = {
        "dataset": "v",
        "axes": "xyc",
        "layout": layout,
        "dtype": "float16",
        "normalize": steps,
    }
    spec = Spec(files=write(tmp_path / "a.h5", {"v": image}), fields={"f": field})
    [sample] = one_epoch("torch", spec, 1, ["f"], **engine)["f"]
    close(sample, reference.arrange((image - float(mean)) / std, "xyc", layout), 5e-4, 1e-5 / std)


def test_a_mean_of_zero_gives_infinities(tmp_path, engine):
    field = {"dataset": "v", "axes": "x", "normalize": "divide_by_mean"}
    spec = Spec(files=write(tmp_path / "a.h5", {"v": np.float32([2, -2])}), fields={"f": field})
    assert one_epoch("torch", spec, 1, ["f"], **engine)["f"].tolist() == [[np.inf, -np.inf]]


def test_the_fused_engine_rounds_to_float16_as_numpy_does(tmp_path):
    spread = np.arange(0, 2**32, 4093, dtype=np.uint64).astype("u4")
    ties = np.arange(2**19, dtype="u4") << 13 | 0x1000  # halfway between two float16
    values = np.concatenate([spread, ties]).view("f4")
    values = values[~(np.isfinite(values) & (abs(values) >= 65520))]  # those are an error
    field = {"dataset": "v", "axes": "x", "dtype": "float16"}
    spec = Spec(files=write(tmp_path / "a.h5", {"v": values}), fields={"f": field})
    with np.errstate(all="ignore"):
        assert np.array_equal(Samples(spec)[0]["f"], values.astype("f2"), equal_nan=True)


def test_negative_16_bit_values_and_mixed_files(tmp_path, framework, engine):
    first = (noise((2, 7), "i2") - 20000).astype("i2")
    second = noise((3, 7), ">f4")
    fields = {"f": {"dataset": "v", "axes": "nx", "normalize": "asinh"}}
    files = [write(tmp_path / "a.h5", {"v": first}), write(tmp_path / "b.h5", {"v": second})]
    for paths, stored in ((files[:1], first), (files, np.concatenate([first, second]))):
        spec = Spec(files=paths, fields=fields)
        out = one_epoch(framework, spec, 4, ["f"], train=False, **engine)
        close(out["f"], np.arcsinh(stored.astype("f8")))


def spec_with_a_table(folder, table, **label):
    path = write(folder / "a.h5", {"v": np.ones((len(table), 2)), "p": table})
    fields = {"x": {"dataset": "v", "axes": "nx"}}
    return Spec(files=path, fields=fields, labels={"y": {"dataset": "p", **label}})


def test_only_gives_some_columns_steps_of_their_own(tmp_path):
    table = noise((5, 4), "f8")
    steps = [
        {"only": [2], "steps": ["log10"]},
        {"only": [3, 0], "steps": [{"shift": [1, 2]}, "log"]},
        {"scale": 3},
    ]
    spec = spec_with_a_table(tmp_path, table, normalize=steps)
    first, second, third, fourth = table.T
    expected = 3 * np.transpose([np.log(first + 2), second, np.log10(third), np.log(fourth + 1)])
    delivered = one_epoch("torch", spec, 5, ["y"], train=False, device="cpu")["y"]
    close(delivered, expected)
    close(spec.invert("y", delivered), table, rtol=1e-5)
    close(spec.invert("y", delivered[0]), table[0], rtol=1e-5)
    with pytest.raises(SpecError, match="Pass all its columns"):
        spec.invert("y", delivered[:, :2])


@pytest.mark.parametrize(
    ("step", "columns", "message"),
    [
        ({"only": [4], "steps": ["log"]}, None, "names the columns .4., but the label has 4"),
        ({"only": [0], "steps": ["log"]}, 1, "a single number"),
        ({"only": ["om"], "steps": ["log"]}, None, "numbers of delivered columns"),
        ({"only": [0]}, None, "needs the keys only and steps"),
        ({"only": [0, 1], "steps": [{"scale": [1, 2, 3]}]}, None, "numbers for 3 columns"),
        ({"only": [0], "steps": ["divide_by_mean"]}, None, "cannot stand inside"),
    ],
)
def test_an_only_that_cannot_work(tmp_path, step, columns, message):
    with pytest.raises(SpecError, match=message):
        Samples(spec_with_a_table(tmp_path, noise((4, 4), "f8"), normalize=[step], columns=columns))


def test_only_is_not_for_fields():
    field = {"axes": "cx", "normalize": [{"only": [0], "steps": ["log"]}]}
    with pytest.raises(SpecError, match="for the columns of a label"):
        Spec(files="a.npy", fields={"x": field})


def test_an_identifier_beside_only_is_not_rounded(tmp_path):
    table = np.array([[0.5, 1], [0.7, 2**24 + 1]])
    with pytest.raises(SpecError, match="would turn 16777217"):
        Samples(spec_with_a_table(tmp_path, table, normalize=[{"only": 0, "steps": "log"}]))
