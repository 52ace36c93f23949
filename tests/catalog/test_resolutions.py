"""Fields on finer grids, padding, a split's own region, and stitching tiles back into a box."""

import ctypes
import mmap
import tracemalloc

import h5py
import numpy as np
import pytest
import reference
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ALL_48, as_numpy, loader_class, noise, one_epoch, write

from dali_cosmo import DataError, Samples, Spec, SpecError
from dali_cosmo.torch import Loader


def refine(box, resolution):
    """Repeat each cell of a (c, ...) array on each spatial axis."""
    for axis in range(1, box.ndim):
        box = box.repeat(resolution, axis)
    return box


def padded_crop(box, origin, size, pad, is_periodic):
    """Cut a padded crop from a (c, ...) array with `np.pad`. `is_periodic` has a flag per axis."""
    for axis, (start, wraps) in enumerate(zip(origin, is_periodic, strict=True), start=1):
        widths = [(0, 0)] * box.ndim
        widths[axis] = (pad, pad + size)  # the crop itself may wrap around too
        box = np.pad(box, widths, "wrap" if wraps else "edge")
        box = box.take(range(start, start + size + 2 * pad), axis)
    return box


def check_low_and_high_resolution(
    folder,
    framework,
    options,
    *,
    rank,
    side,
    crop,
    resolution,
    low_pad,
    high_pad,
    periodic,
    margin,
    low_order,
):
    """Compare the padded crops of two vector fields with NumPy's, under every kind of symmetry.

    The region has `side` cells on each axis. Where an axis is not periodic, the files have a
    `margin` of further cells on both sides, which a pad must not show.
    """
    space = "xyz"[:rank]
    vectors = [list(range(rank))]
    is_periodic = [axis in periodic for axis in space]
    margins = [0 if wraps else margin for wraps in is_periodic]
    stored_sides = [side + 2 * axis_margin for axis_margin in margins]
    low = noise((rank, *stored_sides), "f4")
    high = noise(refine(low, resolution).shape, "f4", seed=1)
    np.save(folder / "low_1.npy", np.asarray(low, order=low_order))
    chunks = (1,) + (side,) * rank if margin else None
    write(folder / "high_1.h5", {"v": high}, chunks=chunks)

    vector_field = {"axes": "c" + space, "vectors": vectors}
    high_keys = {"file": folder / "high_{sim}.h5", "dataset": "v", "resolution": resolution}
    spec = Spec(
        files=folder / "low_{sim}.npy",
        fields={
            "low": {**vector_field, "pad": low_pad},
            "high": {**vector_field, **high_keys, "pad": high_pad},
        },
        region={axis: [start, start + side] for axis, start in zip(space, margins, strict=True)},
        crop=crop,
        periodic=periodic,
        symmetry={"flip": space, "permute": space if rank > 1 else ""},
        epoch_size=12,
    )
    epoch = one_epoch(framework, spec, 6, ["low", "high"], **options)
    uncropped_sample = Samples(spec)[0]
    for name, stored, scale, pad in (
        ("low", low, 1, low_pad),
        ("high", high, resolution, high_pad),
    ):
        region = reference.cut(stored, np.multiply(margins, scale), [side * scale] * rank)
        padded_region = padded_crop(region, [0] * rank, side * scale, pad, is_periodic)
        assert np.array_equal(uncropped_sample[name], padded_region)
        for row, delivered in enumerate(epoch[name]):
            corner = (epoch["origin"][row] - margins) * scale
            cells = padded_crop(region, corner, crop * scale, pad, is_periodic)
            assert np.array_equal(
                delivered, reference.apply_symmetry(cells, epoch["symmetry"][row], vectors)
            )


@settings(max_examples=25)
@given(st.data())
def test_a_padded_crop_and_a_finer_one_against_numpy(tmp_path_factory, engine, data):
    rank = data.draw(st.integers(1, 3))
    side = data.draw(st.integers(2, 9))
    check_low_and_high_resolution(
        tmp_path_factory.mktemp("pair"),
        "torch",
        {**engine, "mmap": data.draw(st.booleans())},
        rank=rank,
        side=side,
        crop=data.draw(st.integers(1, side)),
        resolution=data.draw(st.integers(1, 4)),
        low_pad=data.draw(st.integers(0, 11)),
        high_pad=data.draw(st.integers(0, 2)),
        periodic="".join(data.draw(st.sets(st.sampled_from("xyz"[:rank])))),
        margin=data.draw(st.integers(0, 2)),
        low_order=data.draw(st.sampled_from("CF")),
    )


def test_a_large_padded_crop_and_a_finer_one_against_numpy(tmp_path, framework, engine):
    check_low_and_high_resolution(
        tmp_path,
        framework,
        engine,
        rank=3,
        side=18,
        crop=16,
        resolution=3,
        low_pad=14,
        high_pad=0,
        periodic="xz",
        margin=1,
        low_order="C",
    )


def test_both_crops_cover_the_same_place_under_every_symmetry(tmp_path, engine):
    low = noise((3, 5, 5, 5), "f4")
    field = {"axes": "cxyz", "vectors": [0, 1, 2]}
    spec = Spec(
        files=write(tmp_path / "a.h5", {"low": low, "high": refine(low, 2)}),
        fields={
            "low": {**field, "dataset": "low", "pad": 2},
            "high": {**field, "dataset": "high", "resolution": 2},
        },
        crop=3,
        periodic="xyz",
        symmetry=ALL_48,
        epoch_size=320,
    )
    epoch = one_epoch("torch", spec, 32, ["low", "high"], **engine)
    assert len(np.unique(epoch["symmetry"], axis=0)) == 48
    assert len(np.unique(epoch["origin"])) == 5
    for coarse, fine in zip(epoch["low"], epoch["high"], strict=True):
        without_pad = coarse[:, 2:-2, 2:-2, 2:-2]
        assert np.array_equal(refine(without_pad, 2), fine)


def test_a_pad_for_each_axis_with_a_step_and_a_broadcast_dataset(tmp_path, engine):
    values = noise((9, 8), "f4")
    profile = noise((1, 8), "f4", seed=1)
    spec = Spec(
        files=write(tmp_path / "a.h5", {"v": values, "p": profile}),
        fields={"x": {"dataset": ["v", "p"], "axes": "xy", "pad": [2, 5]}},
        region={"x": [1, 8, 3], "y": [1, 8, 2]},
        periodic="y",
    )
    region = np.stack([values, profile.repeat(9, axis=0)])[:, 1:8:3, 1::2]
    padded_on_x = np.pad(region, [(0, 0), (2, 2), (0, 0)], "edge")
    expected = np.pad(padded_on_x, [(0, 0), (0, 0), (5, 5)], "wrap")
    assert np.array_equal(one_epoch("torch", spec, 1, ["x"], **engine)["x"][0], expected)


def test_shapes_need_to_agree_only_within_the_region(tmp_path):
    for number, depth in enumerate((9, 7)):
        datasets = {"cells": noise((4, depth), "f4"), "faces": noise((5, depth), "f4")}
        write(tmp_path / f"{number}.h5", datasets)
    field = {"dataset": ["cells", "faces"], "axes": "xz"}
    spec = Spec(files=tmp_path / "*.h5", fields={"x": field}, region={"x": [0, 4], "z": [0, 7]})
    assert np.array_equal(Samples(spec)[1]["x"][1], noise((5, 7), "f4")[:4])

    message = r"region.z: \[0, 8\] reaches past .* 7 cells on z in .*1.h5"
    with pytest.raises(DataError, match=message):
        Samples(spec.replace(region={"x": [0, 4], "z": [0, 8]}))
    with pytest.raises(SpecError, match="periodic: z can wrap around only"):
        Samples(spec.replace(periodic="z"))


def test_splits_divide_one_box_and_one_run(tmp_path):
    stored = noise((10, 8, 4), "f4")
    spec = Spec(
        files=write(tmp_path / "a.h5", {"v": stored}),
        fields={"x": {"dataset": "v", "axes": "txy", "frames": 0, "pad": 1}},
        region={"t": [2, 10]},
        periodic="xy",
        splits={"train": {"region": {"x": [0, 6]}}, "late": {"region": {"t": [8, 10]}}},
    )
    # `train` has only a part of the box on x, so its pad does not wrap around there.
    train = Samples(spec)
    assert len(train) == 8
    padded_on_x = np.pad(stored[2, :6], [(1, 1), (0, 0)], "edge")
    assert np.array_equal(train[0]["x"], np.pad(padded_on_x, [(0, 0), (1, 1)], "wrap"))

    late = Samples(spec, "late")
    assert len(late) == 2
    assert np.array_equal(late[1]["x"], np.pad(stored[9], 1, "wrap"))


@pytest.mark.parametrize(
    "field, keys, message",
    [
        ({"resolution": 3}, {}, r"high.resolution: .*high.npy has 16 .*low.npy has 4 .* needs 12"),
        ({"resolution": 1}, {}, r"high.dataset: .*high.npy has 16 .*low.npy has 4 .*`resolution`"),
        ({}, {"region": {"x": [0, 4, 2]}}, "high.resolution: 4 cannot follow the step"),
        ({"pad": {"z": 1}}, {}, "high.pad: .* does not fit the delivered axes, xy"),
        ({"pad": [1, 1, 1]}, {}, "high.pad: .* does not fit"),
        ({"pad": -1}, {}, "high.pad: -1 is not a size"),
        ({"pad": [1, 2]}, {"symmetry": {"permute": "xy"}}, r"high.pad: \[1, 2\] differs"),
        ({}, {"splits": {"train": {"region": {"x": 1}}}}, "splits.train.region.x: 1 would give"),
        ({}, {"tiles": "all"}, "tiles: should be 'centred' or 'cover'"),
        ({}, {"symmetry": {"permute": "xyz"}}, "symmetry.permute: z is not among the delivered"),
        ({}, {"fields": {"f": {"axes": "xyz", "pad": [1, 1]}}, "symmetry": ALL_48}, "does not fit"),
    ],
)
def test_resolutions_and_pads_that_cannot_work(tmp_path, field, keys, message):
    np.save(tmp_path / "low.npy", np.ones((4, 4)))
    np.save(tmp_path / "high.npy", np.ones((16, 16)))
    fields = {
        "low": {"axes": "xy"},
        "high": {"file": tmp_path / "high.npy", "axes": "xy", "resolution": 4, **field},
    }
    with pytest.raises(SpecError, match=message):
        Samples({"files": tmp_path / "low.npy", "fields": fields, **keys})


# Small integers, so that sums are exact: 2 output channels, 3 input channels, and 5 cells a side.
WEIGHTS = np.random.default_rng(0).integers(-9, 9, (2, 3, 5, 5, 5)).astype("f8")


def convolve(padded):
    """Convolve an (n, c, x, y, z) array with `WEIGHTS`, which takes 2 cells off each side."""
    windows = np.lib.stride_tricks.sliding_window_view(padded, (5, 5, 5), axis=(-3, -2, -1))
    return np.einsum("ncxyzijk,ocijk->noxyz", windows, WEIGHTS)


class WriteCountingArray:
    """Stands in for an array, and counts how often each of its cells is written."""

    def __init__(self, shape):
        self.shape = shape
        self.values = np.zeros(shape)
        self.write_counts = np.zeros(shape, int)

    def __setitem__(self, index, values):
        self.values[index] = values
        self.write_counts[index] += 1


def write_boxes_to_tile(folder):
    """Write two periodic boxes whose sides the crop does not divide. Returns them and a spec."""
    boxes = np.random.default_rng(1).integers(0, 99, (2, 3, 11, 9, 7)).astype("f4")
    np.save(folder / "boxes.npy", boxes)
    spec = Spec(
        files=folder / "boxes.npy",
        fields={"x": {"axes": "ncxyz", "pad": 2}},
        crop=4,
        periodic="xyz",
        tiles="cover",
    )
    return boxes, spec


@pytest.mark.parametrize("shards", [1, 3, 4, 5])
def test_a_convolution_tile_by_tile_equals_that_of_the_box(tmp_path, framework, engine, shards):
    boxes, spec = write_boxes_to_tile(tmp_path)
    out = WriteCountingArray((2, 2, 11, 9, 7))
    options = {"outputs": [["x", "origin"], "valid", "index"], "num_shards": shards, **engine}
    for shard in range(shards):
        with loader_class(framework)(spec, 5, train=False, shard_id=shard, **options) as loader:
            for batch in loader:
                tiles = as_numpy(batch[0][0])
                loader.stitch(out, convolve(tiles), batch, "x")
    assert (out.write_counts == 1).all()
    padded_boxes = np.pad(boxes, [(0, 0), (0, 0), (2, 2), (2, 2), (2, 2)], "wrap")
    assert np.array_equal(out.values, convolve(padded_boxes))


def test_stitching_a_finer_field_of_a_region_into_hdf5(tmp_path):
    high = noise((2, 24, 20), "f4")
    fields = {
        "low": {"dataset": "low", "axes": "nxy"},
        "high": {"dataset": "high", "axes": "nxy", "resolution": 2, "layout": "ycx"},
    }
    path = write(tmp_path / "a.h5", {"low": np.ones((2, 12, 10)), "high": high})
    spec = Spec(files=path, fields=fields, region={"x": [1, 12]}, crop=4, tiles="cover")
    with (
        h5py.File(tmp_path / "out.h5", "w") as file,
        Loader(spec, 4, train=False, device="cpu") as loader,
    ):
        out = file.create_dataset("out", (2, 20, 1, 22), "f4")
        for batch in loader:
            loader.stitch(out, batch["high"].requires_grad_(), batch, like="high")
        assert np.array_equal(out[:, :, 0], high[:, 2:].transpose(0, 2, 1))
    assert len(Loader(spec, 1)) == 2 * 2 * 2  # a training epoch counts whole tiles only


@pytest.mark.parametrize("order", ["C", "F"])
def test_stitching_into_a_memmap_writes_only_its_own_bytes(tmp_path, order):
    values = noise((2, 10, 7), "f4")
    fields = {"f": {"dataset": "v", "axes": "nxy"}}
    spec = Spec(files=write(tmp_path / "a.h5", {"v": values}), fields=fields, crop=4, tiles="cover")
    out = np.lib.format.open_memmap(
        tmp_path / "out.npy", "w+", ">f8", (3, 10, 7), fortran_order=order == "F"
    )
    # The mapped file moves away, and another takes its name.
    (tmp_path / "out.npy").rename(tmp_path / "moved.npy")
    (tmp_path / "out.npy").write_text("another file")
    # With its pages read-only, a write through the mapping would crash the test.
    first_page = ctypes.c_void_p(out.ctypes.data - out.offset)
    assert ctypes.CDLL(None).mprotect(first_page, out.offset + out.nbytes, mmap.PROT_READ) == 0

    for shard in range(2):
        with Loader(spec, 4, train=False, device="cpu", shard_id=shard, num_shards=2) as loader:
            for batch in loader:
                loader.stitch(out[1:], batch["f"], batch, like="f")
    assert np.array_equal(out[1:], values)
    assert not out[0].any()
    assert np.array_equal(np.load(tmp_path / "moved.npy")[1:], values)
    assert (tmp_path / "out.npy").read_text() == "another file"


@pytest.mark.slow
def test_memory_does_not_grow_with_the_box(tmp_path):
    def peak_bytes_of_stitching(side):
        path = tmp_path / f"{side}.npy"
        shape = (side, side, side)
        np.lib.format.open_memmap(path, "w+", "f4", shape)[-1, -1, -1] = 7
        out = np.lib.format.open_memmap(tmp_path / "out.npy", "w+", "f4", (1, *shape))
        spec = Spec(files=path, fields={"x": {"axes": "xyz", "pad": 1}}, crop=48, tiles="cover")
        tracemalloc.start()
        with Loader(spec, 1, train=False, device="cpu", threads=1) as loader:
            for batch in loader:
                loader.stitch(out, batch["x"][:, 1:-1, 1:-1, 1:-1], batch, "x")
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert out.sum() == out[0, -1, -1, -1] == 7
        return peak_bytes

    peak_bytes_of_stitching(50)  # loads the kernels
    # A box of 108 MB against one of 4 MB.
    assert peak_bytes_of_stitching(300) < peak_bytes_of_stitching(100) + 4 * 2**20


def stitch_one_batch(
    spec, out_shape=(2, 3, 11, 9, 7), out_dtype="f4", cells=slice(2, -2), like="x", **options
):
    """Stitch the first batch of `write_boxes_to_tile`. The defaults work."""
    options = {"train": False, "device": "cpu", **options}
    with Loader(spec, 2, **options) as loader:
        batch = next(iter(loader))
        tiles = batch["x"] if isinstance(batch, dict) else batch[0]
        out = np.zeros(out_shape, out_dtype)
        loader.stitch(out, tiles[:, :, cells, cells, cells], batch, like)


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"train": True}, "draws random crops"),
        ({"like": "y"}, "'y', which is no field"),
        ({"cells": slice(None)}, r"`values` has shape \(2, 3, 8, 8, 8\).* \(2, 3, 4, 4, 4\)"),
        (
            {"out_shape": (3, 11, 9, 7)},
            r"`out` has shape \(3, 11, 9, 7\), but needs \(2, 3, 11, 9, 7\)",
        ),
        ({"out_dtype": "i2"}, "holds int16, which would cut off the fractions"),
        ({"outputs": ["x", "valid"]}, "has no index or origin"),
    ],
)
def test_what_cannot_be_stitched(tmp_path, arguments, message):
    _, spec = write_boxes_to_tile(tmp_path)
    with pytest.raises(SpecError, match=message):
        stitch_one_batch(spec, **arguments)


def test_tiles_that_leave_cells_out_cannot_be_stitched(tmp_path):
    _, spec = write_boxes_to_tile(tmp_path)
    with pytest.raises(SpecError, match="leave out 3 of the 11 cells on x. Add `tiles: cover`"):
        stitch_one_batch(spec.replace(tiles=None))
