"""Crops, symmetries, channels and layouts: both engines and frameworks, against the reference."""

import contextlib
import dataclasses
import re
from unittest import mock

import numpy as np
import pytest
import reference
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ALL_48, close, noise, numbered_shards, one_epoch, write

from dali_cosmo import DataError, Samples, Spec
from dali_cosmo._read.cache import entries, entry_shapes
from dali_cosmo._read.planning import patches, tasks

DTYPES = ["u1", "u2", "i2", "i4", "f2", "f4", "f8", ">u2", ">f4", ">f8"]
STANDARDIZE = {"standardize": {"mean": [1.0, 2.0, 3.0], "std": [0.5, 2.0, 4.0]}}


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_symmetry_layout_and_type(tmp_path, framework, engine, dtype):
    cubes = noise((3, 6, 7, 8, 3), dtype)
    last = {"dataset": "cubes", "axes": "nxyzc"}
    normalized = {**last, "normalize": ["log1p", STANDARDIZE]}
    fields = {
        "raw_last": last,
        "raw_first": {**last, "layout": "cxyz"},
        "last": normalized,
        "first": {**normalized, "layout": "cxyz"},
    }
    path = write(tmp_path / "a.h5", {"cubes": cubes})
    spec = Spec(files=path, fields=fields, crop=5, symmetry=ALL_48, epoch_size=320)
    out = one_epoch(framework, spec, 64, fields, **engine)
    assert len(np.unique(out["symmetry"], axis=0)) == 48
    for row, index in enumerate(out["index"]):
        crop = reference.cut(cubes[index].transpose(3, 0, 1, 2), out["origin"][row], [5] * 3)
        raw = reference.apply_symmetry(crop, out["symmetry"][row])
        expected = reference.normalize(raw, normalized["normalize"])
        assert np.array_equal(out["raw_first"][row], raw.astype("f4"))
        assert np.array_equal(out["raw_last"][row], raw.astype("f4").transpose(1, 2, 3, 0))
        close(out["first"][row], expected, atol=3e-6)
        close(out["last"][row], expected.transpose(1, 2, 3, 0), atol=3e-6)


@dataclasses.dataclass
class Grid:
    """A stored grid, and the spec's keys that say which of its cells a sample has."""

    space: str
    kept: str  # the axes of which the region has a range, and not a single cell
    permute: str
    lengths: dict = dataclasses.field(default_factory=dict)
    region: dict = dataclasses.field(default_factory=dict)
    crop: dict = dataclasses.field(default_factory=dict)
    periodic: str = ""


@dataclasses.dataclass
class Case:
    """Some datasets on a grid, a field that joins them, and how a loader reads it."""

    grid: Grid
    shape: list
    dtype: str
    num_datasets: int
    storage: dict  # keywords of `create_dataset`
    field: dict
    flip: str
    part_bytes: int  # of patches, read tasks and the cache's entries
    options: dict


@st.composite
def grids(draw):
    space = draw(st.sampled_from(["x", "xy", "yz", "xyz", "xyz", "xyz"]))
    dropped = draw(st.sampled_from(["", "", *space])) if len(space) > 1 else ""
    kept = space.replace(dropped, "")
    permute = draw(st.sampled_from(["", kept, kept[1:]]))
    grid = Grid(space, kept, permute if len(permute) > 1 else "")
    permuted_crop = draw(st.integers(1, 5))
    permuted_step = draw(st.integers(1, 2))
    for axis in kept:
        if axis in grid.permute:
            crop = permuted_crop
            step = permuted_step
        else:
            crop = draw(st.integers(1, 9))
            step = draw(st.integers(1, 3))
        num_cells = crop + draw(st.integers(0, 3))
        cells_before = draw(st.integers(0, 2))
        cells_after = draw(st.integers(0, 1))
        if draw(st.booleans()):
            grid.periodic += axis
            cells_before = 0
            cells_after = 0
        stop = cells_before + num_cells * step
        grid.lengths[axis] = stop + cells_after
        grid.region[axis] = [cells_before, stop, step]
        grid.crop[axis] = crop
    if dropped:
        grid.lengths[dropped] = 3
        grid.region[dropped] = draw(st.integers(0, 2))
    return grid


@st.composite
def cases(draw):
    grid = draw(grids())
    has_channel_axis = draw(st.booleans())
    num_datasets = draw(st.integers(1, 3))
    lengths = {"n": 2, **grid.lengths}
    if has_channel_axis:
        lengths["c"] = draw(st.integers(1, 4))
    axes = "".join(draw(st.permutations(list(lengths))))
    shape = [lengths[axis] for axis in axes]

    num_stored = lengths.get("c", 1) * num_datasets
    channels = draw(st.permutations(range(num_stored)))[: draw(st.integers(1, num_stored))]
    shuffled = draw(st.permutations(range(len(channels))))
    scale = {"scale": [channel + 1 for channel in shuffled]}
    field = {
        "axes": axes,
        "layout": "".join(draw(st.permutations("c" + grid.kept))),
        "channels": channels,
        "normalize": draw(st.sampled_from([[], ["asinh", scale]])),
    }
    if len(channels) >= len(grid.kept) and draw(st.booleans()):
        field[draw(st.sampled_from(["vectors", "pseudovectors"]))] = [shuffled[: len(grid.kept)]]

    storage = draw(st.sampled_from([{}, {}, {"compression": "gzip"}, {"fletcher32": False}]))
    if storage:
        storage = storage | {"chunks": tuple(draw(st.integers(1, length)) for length in shape)}
    return Case(
        grid=grid,
        shape=shape,
        dtype=draw(st.sampled_from(["u2", "f4", "f4", ">f4", "f8"])),
        num_datasets=num_datasets,
        storage=storage,
        field=field,
        flip="".join(draw(st.sets(st.sampled_from(grid.kept)))),
        part_bytes=draw(st.sampled_from([16, 64, 256, 2**19])),
        options={
            "mmap": draw(st.booleans()),
            "threads": draw(st.integers(1, 3)),
            "cache": draw(st.sampled_from([None, None, "ram"])),
        },
    )


def expect_sample(case, arrays, index, origin, matrix):
    grid = case.grid
    field = case.field
    single_cells = {"n": index}
    for axis in grid.space:
        if axis not in grid.kept:
            single_cells[axis] = grid.region[axis]
    selection = tuple(single_cells.get(axis, slice(None)) for axis in field["axes"])
    axes = "".join(axis for axis in field["axes"] if axis not in single_cells)
    parts = [reference.arrange(array[selection], axes, "c" + grid.kept) for array in arrays]
    volume = np.concatenate(parts)[field["channels"]].astype("f8")
    steps = [grid.region[axis][2] for axis in grid.kept]
    volume = reference.cut(volume, origin, grid.crop.values(), steps)
    volume = reference.apply_symmetry(
        volume, matrix, field.get("vectors", ()), field.get("pseudovectors", ())
    )
    volume = reference.normalize(volume, field["normalize"])
    return reference.arrange(volume, "c" + grid.kept, field["layout"])


@contextlib.contextmanager
def small_parts(nbytes):
    """Shrink patches, read tasks and the cache's entries, to cut small samples like large ones."""
    with contextlib.ExitStack() as stack:
        for module in (patches, tasks, entries, entry_shapes):
            names = [name for name in vars(module) if re.search("(PATCH|TASK|PART|SAMPLE)_B", name)]
            stack.enter_context(mock.patch.multiple(module, **dict.fromkeys(names, nbytes)))
        yield


@pytest.mark.slow
@settings(max_examples=120)
@given(case=cases())
def test_any_shape_region_crop_and_channels(tmp_path_factory, engine, case):
    arrays = {f"d{seed}": noise(case.shape, case.dtype, seed) for seed in range(case.num_datasets)}
    spec = Spec(
        files=write(tmp_path_factory.mktemp("case") / "a.h5", arrays, **case.storage),
        fields={"f": {**case.field, "dataset": list(arrays)}},
        region=case.grid.region,
        crop=case.grid.crop,
        periodic=case.grid.periodic,
        symmetry={"flip": case.flip, "permute": case.grid.permute},
        epoch_size=12,
    )
    with small_parts(case.part_bytes):
        out = one_epoch("torch", spec, 4, ["f"], **engine, **case.options)
    for row, index in enumerate(out["index"]):
        origin = out["origin"][row]
        matrix = out["symmetry"][row]
        close(out["f"][row], expect_sample(case, arrays.values(), index, origin, matrix))


@pytest.mark.parametrize("axes, layout", [("xyzc", "xyzc"), ("xyzc", "cxyz"), ("cxyz", "xyzc")])
@pytest.mark.parametrize("storage", [{}, {"chunks": (8, 3, 20, 3)}], ids=["contiguous", "chunked"])
def test_one_large_sample_shared_by_threads(tmp_path, engine, axes, layout, storage):
    volume = noise((3, 101, 96, 104), "f4")
    stored = reference.arrange(volume, "cxyz", axes)
    if storage:
        storage = {"chunks": tuple(np.minimum(storage["chunks"], stored.shape))}
    spec = Spec(
        files=write(tmp_path / "a.h5", {"v": stored}, **storage),
        fields={"f": {"dataset": "v", "axes": axes, "layout": layout}},
        crop=93,
        symmetry=ALL_48,
        epoch_size=4,
    )
    out = one_epoch("torch", spec, 1, ["f"], threads=5, **engine)
    for cube, origin, matrix in zip(out["f"], out["origin"], out["symmetry"], strict=True):
        expected = reference.apply_symmetry(reference.cut(volume, origin, [93] * 3), matrix)
        assert np.array_equal(cube, reference.arrange(expected, "cxyz", layout))


@pytest.mark.parametrize("storage", [{}, {"chunks": (7, 50, 50, 2)}], ids=["contiguous", "chunked"])
def test_large_crops_that_wrap_around_under_every_symmetry(tmp_path, engine, storage):
    volume = noise((2, 100, 100, 100), "f4")
    spec = Spec(
        files=write(tmp_path / "a.h5", {"v": volume.transpose(1, 2, 3, 0)}, **storage),
        fields={"f": {"dataset": "v", "axes": "xyzc", "layout": "cxyz"}},
        crop=90,
        periodic="xyz",
        symmetry=ALL_48,
        epoch_size=10,
    )
    out = one_epoch("torch", spec, 2, ["f"], threads=2, **engine)
    for cube, origin, matrix in zip(out["f"], out["origin"], out["symmetry"], strict=True):
        assert np.array_equal(
            cube, reference.apply_symmetry(reference.cut(volume, origin, [90] * 3), matrix)
        )


def test_long_rows_and_large_planes_span_several_subpatches(tmp_path, engine):
    image = noise((2, 2100, 2100), "u2")
    spec = Spec(
        files=write(tmp_path / "a.h5", {"v": image}),
        fields={"f": {"dataset": "v", "axes": "cxy"}},
        symmetry={"flip": "xy", "permute": "xy"},
        epoch_size=5,
    )
    out = one_epoch("torch", spec, 1, ["f"], **engine)
    assert 0 in out["symmetry"][:, 0, 0]  # some are transposed
    for plane, matrix in zip(out["f"], out["symmetry"], strict=True):
        expected = image if matrix[0, 0] else image.transpose(0, 2, 1)
        x_sign, y_sign = matrix.sum(axis=1)
        assert np.array_equal(plane, expected[:, ::x_sign, ::y_sign])


@pytest.mark.parametrize("dtype, channels", [("f4", 33), ("f4", 128), ("u1", 129), ("f8", 70)])
def test_flips_of_many_interleaved_channels(tmp_path, engine, dtype, channels):
    image = noise((channels, 4, 5), dtype)
    spec = Spec(
        files=write(tmp_path / "a.h5", {"v": image.transpose(1, 2, 0)}),
        fields={"f": {"dataset": "v", "axes": "xyc"}},
        symmetry={"flip": "xy"},
        epoch_size=8,
    )
    out = one_epoch("torch", spec, 8, ["f"], **engine)
    for sample, matrix in zip(out["f"], out["symmetry"], strict=True):
        expected = reference.apply_symmetry(image, matrix).transpose(1, 2, 0)
        assert np.array_equal(sample, expected.astype("f4"))


@pytest.mark.parametrize("stored, delivered", [("u1", "int64"), ("i8", "int64"), ("i8", "uint8")])
def test_masks_follow_the_geometry_untouched(tmp_path, framework, engine, stored, delivered):
    mask = noise((7, 7), "u1").astype(stored)
    if stored == "i8" and delivered == "int64":
        mask += 2**60  # which no float holds exactly
    spec = Spec(
        files=write(tmp_path / "a.h5", {"m": mask}),
        fields={"m": {"dataset": "m", "axes": "xy", "dtype": delivered}},
        crop=5,
        symmetry={"flip": "xy", "permute": "xy"},
        epoch_size=16,
    )
    out = one_epoch(framework, spec, 8, ["m"], **engine)
    assert out["m"].dtype == delivered
    for crop, origin, matrix in zip(out["m"], out["origin"], out["symmetry"], strict=True):
        expected = reference.apply_symmetry(reference.cut(mask[None], origin, [5, 5]), matrix)
        assert np.array_equal(crop, expected[0])


@pytest.mark.parametrize("value", [300, -1, 0.5])
def test_a_mask_value_that_does_not_fit_is_an_error(tmp_path, value):
    field = {"dataset": "m", "axes": "x", "dtype": "uint8"}
    spec = Spec(files=write(tmp_path / "a.h5", {"m": [1, value]}), fields={"m": field})
    with pytest.raises(DataError, match=f"holds {value}, which is no uint8"):
        Samples(spec)[0]


def test_the_component_across_a_slice_changes_only_in_a_pseudovector(tmp_path, engine):
    volume = noise((3, 2, 4, 4), "f4")
    field = {"dataset": "v", "axes": "cxyz"}
    spec = Spec(
        files=write(tmp_path / "a.h5", {"v": volume}),
        fields={"v": {**field, "vectors": [0, 1, 2]}, "b": {**field, "pseudovectors": [0, 1, 2]}},
        region={"x": 1},
        symmetry={"flip": "yz", "permute": "yz"},
        epoch_size=32,
    )
    out = one_epoch("torch", spec, 32, ["v", "b"], **engine)
    for v, b, matrix in zip(out["v"], out["b"], out["symmetry"], strict=True):
        matrix_3d = np.eye(3)
        matrix_3d[1:, 1:] = matrix
        close(v, reference.apply_symmetry(volume[:, 1:], matrix_3d, vectors=[[0, 1, 2]])[:, 0])
        close(
            b, reference.apply_symmetry(volume[:, 1:], matrix_3d, pseudovectors=[[0, 1, 2]])[:, 0]
        )


def test_a_large_batch_of_small_images(tmp_path, engine, caplog):
    images = noise((256, 32, 32), "f4")
    spec = Spec(
        files=write(tmp_path / "a.h5", {"v": images}),
        fields={"f": {"dataset": "v", "axes": "nxy", "layout": "cxy"}},
        symmetry={"flip": "xy", "permute": "xy"},
    )
    out = one_epoch("torch", spec, 256, ["f"], **engine)
    assert not caplog.messages  # no warning, such as that the fused engine takes over
    for image, index, matrix in zip(out["f"], out["index"], out["symmetry"], strict=True):
        assert np.array_equal(image, reference.apply_symmetry(images[index][None], matrix))


def test_labels_stay_with_large_fields_while_buffers_are_reused(tmp_path, framework, engine):
    spec = {**numbered_shards(tmp_path, [6], side=128), "epoch_size": 24}
    out = one_epoch(framework, spec, 2, ["x", "y"], prefetch=1, **engine)
    assert (out["y"] == out["x"].T).all()
    assert (out["y"] == out["index"]).all()
