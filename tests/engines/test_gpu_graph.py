"""The graph on a GPU: against the CPU for random specs, and at the sizes where DALI stops."""

from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import noise, one_epoch, write

from dali_cosmo import Spec
from dali_cosmo.torch import Loader

MASK_TYPES = ["uint8", "int16", "int64"]
STORED_TYPES = ["u1", "i1", "u2", "i2", "i4", "i8", "f2", "f4", "f4", "f8"]


class FieldCase(NamedTuple):
    """A field's keys, and what its datasets hold."""

    keys: dict
    stored_type: str
    channels_per_dataset: int


class Case(NamedTuple):
    """A spec, the lengths of its stored axes, and a loader's arguments."""

    spec_keys: dict
    lengths: dict
    fields: dict
    batch_size: int
    options: dict


@st.composite
def steps(draw, num_channels):
    """Some steps that are defined, and well conditioned, for values of either sign."""

    def numbers(*choices):
        number = st.sampled_from(choices)
        return draw(number | st.lists(number, min_size=num_channels, max_size=num_channels))

    makers = [
        lambda: [{"scale": numbers(0.5, -3, 1e-3)}],
        lambda: [{"standardize": {"mean": numbers(0, 1.5, -7), "std": numbers(2, 30)}}],
        lambda: [{"rescale": {"src": [numbers(-4, 0), numbers(9, 100)], "dst": [-1, 1]}}],
        lambda: ["asinh"],
        lambda: ["asinh", {"yeo_johnson": numbers(-0.5, 0, 0.7, 2, 2.3)}, {"scale": 0.01}],
    ]
    drawn_steps = []
    for make_steps in draw(st.lists(st.sampled_from(makers), max_size=2)):
        drawn_steps += make_steps()
    return drawn_steps


@st.composite
def fields(draw, name, space):
    channels_per_dataset = draw(st.sampled_from([1, 1, 2, 3, 3, 5]))
    num_datasets = draw(st.integers(1, 2))
    order = draw(st.permutations(range(channels_per_dataset * num_datasets)))
    channels = draw(st.sampled_from([sorted(order), order, order[: 1 + len(order) // 2]]))
    keys = {
        "dataset": [f"{name}{number}" for number in range(num_datasets)],
        "axes": "n" + "".join(draw(st.permutations(space + "c"))),
        "layout": "".join(draw(st.permutations(space + "c"))),
        "channels": channels,
        "dtype": draw(st.sampled_from(["float32", "float32", "float16", "float16", *MASK_TYPES])),
    }
    if keys["dtype"] in MASK_TYPES:
        return FieldCase(keys, "u1", channels_per_dataset)
    # These need positive values, which a vector's components do not stay.
    first_steps = draw(st.sampled_from([[], [], ["log"], ["log1p"], ["divide_by_mean"]]))
    if not first_steps and len(channels) >= len(space) and draw(st.booleans()):
        components = draw(st.permutations(range(len(channels))))[: len(space)]
        keys[draw(st.sampled_from(["vectors", "pseudovectors"]))] = [components]
    keys["normalize"] = first_steps + draw(steps(len(channels)))
    return FieldCase(keys, draw(st.sampled_from(STORED_TYPES)), channels_per_dataset)


@st.composite
def cases(draw):
    space = draw(st.sampled_from(["x", "xy", "xy", "xyz", "xyz"]))
    permute = draw(st.sampled_from(["", space, space[:2]])) if len(space) > 1 else ""
    permuted_crop = draw(st.integers(1, 9))
    crop = {axis: permuted_crop if axis in permute else draw(st.integers(1, 17)) for axis in space}
    return Case(
        spec_keys={
            "crop": crop,
            "periodic": "".join(sorted(draw(st.sets(st.sampled_from(space))))),
            "symmetry": {"flip": space[: draw(st.integers(0, 3))], "permute": permute},
        },
        lengths={axis: crop[axis] + draw(st.sampled_from([0, 1, 1, 4])) for axis in space},
        fields={name: draw(fields(name, space)) for name in "fg"[: draw(st.integers(1, 2))]},
        options={
            "train": draw(st.sampled_from([True, True, False])),
            "seed": draw(st.integers(0, 9)),
        },
        batch_size=draw(st.sampled_from([1, 3, 8, 70])),
    )


def write_case(folder, case):
    """Write a case's datasets, with values that every type holds, and return its spec."""
    arrays = {}
    for field in case.fields.values():
        lengths = {"n": 3, "c": field.channels_per_dataset, **case.lengths}
        shape = [lengths[axis] for axis in field.keys["axes"]]
        for dataset in field.keys["dataset"]:
            arrays[dataset] = noise(shape, field.stored_type, seed=len(arrays)) % 119 + 1
    return Spec(
        files=write(folder / "a.h5", arrays),
        fields={name: field.keys for name, field in case.fields.items()},
        epoch_size=2 * case.batch_size,
        **case.spec_keys,
    )


def compare(folder, framework, device, case):
    """Compare the graph on a GPU with the same on the CPU, or that with the fused engine."""
    spec = write_case(folder, case)

    def run_epoch(framework, **engine):
        return one_epoch(framework, spec, case.batch_size, case.fields, **engine, **case.options)

    expected = run_epoch("torch", device="cpu", engine="fused" if device == "cpu" else "dali")
    actual = run_epoch(framework, device=device, engine="dali")
    for name, values in expected.items():
        assert actual[name].dtype == values.dtype
        assert actual[name].shape == values.shape
        if name in case.fields and case.fields[name].keys.get("normalize"):
            rtol = 1e-3 if values.dtype == np.float16 else 1e-5
            np.testing.assert_allclose(actual[name], values, rtol=rtol, atol=1e-5)
        else:
            np.testing.assert_array_equal(actual[name], values)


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
    values = noise(shape, "f4")
    axes = "cxyz"[: len(shape)]
    spec = Spec(
        files=write(tmp_path / "a.h5", {"v": values}),
        fields={"f": {"dataset": "v", "axes": axes}},
        symmetry={"flip": "x"},
        epoch_size=batch_size,
    )
    out = one_epoch("torch", spec, batch_size, ["f"], device="gpu")
    assert ("The fused engine takes f" not in caplog.text) == fits
    for sample, matrix in zip(out["f"], out["symmetry"], strict=True):
        assert np.array_equal(sample, values[:, :: matrix[0, 0]])


@pytest.mark.parametrize("length, fits", [(2**23, True), (2**23 + 3, False)])
def test_the_longest_axis_that_float32_can_address(tmp_path, caplog, length, fits):
    values = np.arange(length, dtype="i4")
    spec = Spec(
        files=write(tmp_path / "a.h5", {"v": values}),
        fields={"f": {"dataset": "v", "axes": "x", "dtype": "int32"}},
        symmetry={"flip": "x"},
        epoch_size=4,
    )
    signs = set()
    with Loader(spec, 1, outputs=["f", "symmetry"], engine="dali", device="cpu") as loader:
        for batch, matrix in loader:
            sign = int(matrix)
            signs.add(sign)
            assert np.array_equal(batch[0], values[::sign])
    assert signs == {1, -1}
    assert ("The fused engine takes f" not in caplog.text) == fits
