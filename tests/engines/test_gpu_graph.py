"""The graph on a GPU: against the CPU for random specs, and at the sizes where DALI stops."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import noise, one_epoch, write

from dali_cosmo import Spec
from dali_cosmo.torch import Loader

MASKS = ["uint8", "int16", "int64"]


@st.composite
def steps(draw, channels):
    """Those that are defined, and well conditioned, for values of either sign."""

    def numbers(*choices):
        one = st.sampled_from(choices)
        return draw(one | st.lists(one, min_size=channels, max_size=channels))

    makers = [
        lambda: [{"scale": numbers(0.5, -3, 1e-3)}],
        lambda: [{"standardize": {"mean": numbers(0, 1.5, -7), "std": numbers(2, 30)}}],
        lambda: [{"rescale": {"src": [numbers(-4, 0), numbers(9, 100)], "dst": [-1, 1]}}],
        lambda: ["asinh"],
        lambda: ["asinh", {"yeo_johnson": numbers(-0.5, 0, 0.7, 2, 2.3)}, {"scale": 0.01}],
    ]
    return [step for make in draw(st.lists(st.sampled_from(makers), max_size=2)) for step in make()]


@st.composite
def fields(draw, name, space):
    """A field's keys, and its datasets' number type and channels."""
    per_dataset, datasets = draw(st.sampled_from([1, 1, 2, 3, 3, 5])), draw(st.integers(1, 2))
    order = draw(st.permutations(range(per_dataset * datasets)))
    channels = draw(st.sampled_from([sorted(order), order, order[: 1 + len(order) // 2]]))
    keys = {
        "dataset": [f"{name}{number}" for number in range(datasets)],
        "axes": "n" + "".join(draw(st.permutations(space + "c"))),
        "layout": "".join(draw(st.permutations(space + "c"))),
        "channels": channels,
        "dtype": draw(st.sampled_from(["float32", "float32", "float16", "float16", *MASKS])),
    }
    if keys["dtype"] in MASKS:
        return keys, "u1", per_dataset
    first = draw(st.sampled_from([[], [], ["log"], ["log1p"], ["divide_by_mean"]]))
    if not first and len(channels) >= len(space) and draw(st.booleans()):
        components = draw(st.permutations(range(len(channels))))[: len(space)]
        keys[draw(st.sampled_from(["vectors", "pseudovectors"]))] = [components]
    keys["normalize"] = first + draw(steps(len(channels)))
    stored = draw(st.sampled_from(["u1", "i1", "u2", "i2", "i4", "i8", "f2", "f4", "f4", "f8"]))
    return keys, stored, per_dataset


@st.composite
def cases(draw):
    space = draw(st.sampled_from(["x", "xy", "xy", "xyz", "xyz"]))
    permute = draw(st.sampled_from(["", space, space[:2]])) if space[1:] else ""
    shared = draw(st.integers(1, 9))
    crop = {axis: shared if axis in permute else draw(st.integers(1, 17)) for axis in space}
    keys = {
        "crop": crop,
        "periodic": "".join(sorted(draw(st.sets(st.sampled_from(space))))),
        "symmetry": {"flip": space[: draw(st.integers(0, 3))], "permute": permute},
    }
    sizes = {axis: size + draw(st.sampled_from([0, 1, 1, 4])) for axis, size in crop.items()}
    parts = {name: draw(fields(name, space)) for name in "fg"[: draw(st.integers(1, 2))]}
    options = {"train": draw(st.sampled_from([True, True, False])), "seed": draw(st.integers(0, 9))}
    return keys, sizes, parts, draw(st.sampled_from([1, 3, 8, 70])), options


def compare(folder, framework, device, case):
    """A GPU against the same graph on the CPU, and that against the fused engine."""
    keys, sizes, parts, batch_size, options = case
    arrays = {}
    for field, dtype, channels in parts.values():
        shape = [{"n": 3, "c": channels, **sizes}[axis] for axis in field["axes"]]
        for path in field["dataset"]:
            arrays[path] = noise(shape, dtype, len(arrays)) % 119 + 1
    spec = Spec(
        files=write(folder / "a.h5", arrays),
        fields={name: field for name, (field, _, _) in parts.items()},
        epoch_size=2 * batch_size,
        **keys,
    )
    engine = "fused" if device == "cpu" else "dali"
    expected = one_epoch("torch", spec, batch_size, parts, device="cpu", engine=engine, **options)
    found = one_epoch(framework, spec, batch_size, parts, device=device, engine="dali", **options)
    for name, values in expected.items():
        assert (found[name].dtype, found[name].shape) == (values.dtype, values.shape)
        if name in parts and parts[name][0].get("normalize"):
            relative = 1e-3 if values.dtype == np.float16 else 1e-5
            np.testing.assert_allclose(found[name], values, rtol=relative, atol=1e-5)
        else:
            np.testing.assert_array_equal(found[name], values)


@settings(max_examples=25)  # each pair of number types compiles a kernel
@given(case=cases())
def test_random_specs_in_both_engines(tmp_path_factory, case):
    compare(tmp_path_factory.mktemp("case"), "torch", "cpu", case)


@pytest.mark.gpu
@settings(max_examples=150)
@given(case=cases())
def test_random_specs_on_a_gpu(tmp_path_factory, framework, case):
    compare(tmp_path_factory.mktemp("case"), framework, "gpu", case)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "shape, batch_size, fits",
    [
        ((255, 2, 2), 257, True),  # 65,535 planes
        ((256, 2, 2), 256, False),
        ((63, 32, 1, 2), 130, True),
        ((63, 33, 1, 2), 130, False),
    ],
)
def test_the_largest_batches_that_cuda_launches(tmp_path, caplog, shape, batch_size, fits):
    values, axes = noise(shape, "f4"), "cxyz"[: len(shape)]
    spec = Spec(
        files=write(tmp_path / "a.h5", {"v": values}),
        fields={"f": {"dataset": "v", "axes": axes}},
        symmetry={"flip": "x"},
        epoch_size=batch_size,
    )
    out = one_epoch("torch", spec, batch_size, ["f"], device="gpu")
    assert ("The fused engine takes f" not in caplog.text) == fits
    for found, matrix in zip(out["f"], out["symmetry"], strict=True):
        assert np.array_equal(found, values[:, :: matrix[0, 0]])


@pytest.mark.parametrize("length, fits", [(2**23, True), (2**23 + 3, False)])
def test_the_longest_axis_that_float32_can_address(tmp_path, caplog, length, fits):
    values = np.arange(length, dtype="i4")
    spec = Spec(
        files=write(tmp_path / "a.h5", {"v": values}),
        fields={"f": {"dataset": "v", "axes": "x", "dtype": "int32"}},
        symmetry={"flip": "x"},
        epoch_size=4,
    )
    with Loader(spec, 1, outputs=["f", "symmetry"], engine="dali", device="cpu") as loader:
        signs = [(int(sign), np.array_equal(f[0], values[:: int(sign)])) for f, sign in loader]
    assert set(signs) == {(1, True), (-1, True)}
    assert ("The fused engine takes f" not in caplog.text) == fits
