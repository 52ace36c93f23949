"""Fields on finer grids, padding, a split's own region, and tiles that go back into a box."""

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


def finer(box, times):
    for axis in range(1, box.ndim):
        box = box.repeat(times, axis)
    return box


def padded_crop(box, origin, size, pads, wraps):
    """The expected padded crop of a (c, ...) array, made with `np.pad`."""
    for axis, (start, pad, is_periodic) in enumerate(zip(origin, pads, wraps, strict=True), 1):
        widths = [(pad, pad + size) if at == axis else (0, 0) for at in range(box.ndim)]
        box = np.pad(box, widths, "wrap" if is_periodic else "edge")
        box = box.take(range(start, start + size + 2 * pad), axis)
    return box


def check_pair(folder, framework, options, rank, side, crop, times, pads, periodic, margin, order):
    space, vectors = "xyz"[:rank], [list(range(rank))]
    margins = [0 if axis in periodic else margin for axis in space]
    low = noise((rank, *(side + 2 * each for each in margins)), "f4")
    high = noise(finer(low, times).shape, "f4", 1)
    np.save(folder / "low_1.npy", np.asarray(low, order=order))
    write(folder / "high_1.h5", {"v": high}, chunks=(1, *[side] * rank) if margin else None)
    field = {"axes": "c" + space, "vectors": vectors}
    own = {"file": folder / "high_{sim}.h5", "dataset": "v", "resolution": times, "pad": pads[1]}
    spec = Spec(
        files=folder / "low_{sim}.npy",
        fields={"low": {**field, "pad": pads[0]}, "high": {**field, **own}},
        region={axis: [at, at + side] for axis, at in zip(space, margins, strict=True)},
        crop=crop,
        periodic=periodic,
        symmetry={"flip": space, "permute": space * (rank > 1)},
        epoch_size=12,
    )
    out, wraps = (
        one_epoch(framework, spec, 6, ["low", "high"], **options),
        [a in periodic for a in space],
    )
    for name, stored, k, pad in (("low", low, 1, pads[0]), ("high", high, times, pads[1])):
        region = reference.cut(stored, np.multiply(margins, k), [side * k] * rank)
        assert np.array_equal(
            Samples(spec)[0][name], padded_crop(region, [0] * rank, side * k, [pad] * rank, wraps)
        )
        for actual, origin, matrix in zip(out[name], out["origin"], out["symmetry"], strict=True):
            cells = padded_crop(region, (origin - margins) * k, crop * k, [pad] * rank, wraps)
            assert np.array_equal(actual, reference.turn(cells, matrix, vectors))


@settings(max_examples=25)
@given(st.data())
def test_a_padded_crop_and_a_finer_one_against_numpy(tmp_path_factory, engine, data):
    rank, side = data.draw(st.integers(1, 3)), data.draw(st.integers(2, 9))
    check_pair(
        tmp_path_factory.mktemp("pair"),
        "torch",
        {**engine, "mmap": data.draw(st.booleans())},
        *(rank, side, data.draw(st.integers(1, side)), data.draw(st.integers(1, 4))),
        pads=(data.draw(st.integers(0, 11)), data.draw(st.integers(0, 2))),
        periodic="".join(data.draw(st.sets(st.sampled_from("xyz"[:rank])))),
        margin=data.draw(st.integers(0, 2)),
        order=data.draw(st.sampled_from("CF")),
    )


def test_pairs_that_are_cut_into_tiles(tmp_path, framework, engine):
    check_pair(tmp_path, framework, engine, 3, 18, 16, 3, (14, 0), "xz", 1, "C")


def test_both_crops_cover_the_same_place_under_every_symmetry(tmp_path, engine):
    low = noise((3, 5, 5, 5), "f4")
    field = {"axes": "cxyz", "vectors": [0, 1, 2]}
    spec = Spec(
        files=write(tmp_path / "a.h5", {"low": low, "high": finer(low, 2)}),
        fields={
            "low": {**field, "dataset": "low", "pad": 2},
            "high": {**field, "dataset": "high", "resolution": 2},
        },
        crop=3,
        periodic="xyz",
        symmetry=ALL_48,
        epoch_size=320,
    )
    out = one_epoch("torch", spec, 32, ["low", "high"], **engine)
    assert len(np.unique(out["symmetry"], axis=0)) == 48 and len(np.unique(out["origin"])) == 5
    for coarse, fine in zip(out["low"], out["high"], strict=True):
        assert np.array_equal(finer(coarse[:, 2:-2, 2:-2, 2:-2], 2), fine)


def test_a_pad_for_each_axis_with_a_step_and_a_thin_dataset(tmp_path, engine):
    values, profile = noise((9, 8), "f4"), noise((1, 8), "f4", 1)
    field = {"dataset": ["v", "p"], "axes": "xy", "pad": [2, 5]}
    keys = {"region": {"x": [1, 8, 3], "y": [1, 8, 2]}, "periodic": "y"}
    spec = Spec(
        files=write(tmp_path / "a.h5", {"v": values, "p": profile}), fields={"x": field}, **keys
    )
    region = np.stack([values, profile.repeat(9, 0)])[:, 1:8:3, 1::2]
    expected = np.pad(
        np.pad(region, [(0, 0), (2, 2), (0, 0)], "edge"), [(0, 0), (0, 0), (5, 5)], "wrap"
    )
    assert np.array_equal(one_epoch("torch", spec, 1, ["x"], **engine)["x"][0], expected)


def test_extents_need_be_equal_only_after_the_region(tmp_path):
    for number, depth in enumerate((9, 7)):
        write(
            tmp_path / f"{number}.h5",
            {"cells": noise((4, depth), "f4"), "faces": noise((5, depth), "f4")},
        )
    field = {"dataset": ["cells", "faces"], "axes": "xz"}
    spec = Spec(files=tmp_path / "*.h5", fields={"x": field}, region={"x": [0, 4], "z": [0, 7]})
    assert np.array_equal(Samples(spec)[1]["x"][1], noise((5, 7), "f4")[:4])
    with pytest.raises(
        DataError, match=r"region.z: \[0, 8\] reaches past .* 7 cells on z in .*1.h5"
    ):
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
    train, late = Samples(spec), Samples(spec, "late")
    assert (len(train), len(late)) == (8, 2)
    walled = np.pad(stored[2, :6], [(1, 1), (0, 0)], "edge")
    assert np.array_equal(train[0]["x"], np.pad(walled, [(0, 0), (1, 1)], "wrap"))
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
def test_what_cannot_work(tmp_path, field, keys, message):
    np.save(tmp_path / "low.npy", np.ones((4, 4)))
    np.save(tmp_path / "high.npy", np.ones((16, 16)))
    high = {"file": tmp_path / "high.npy", "axes": "xy", "resolution": 4, **field}
    with pytest.raises(SpecError, match=message):
        Samples(
            {"files": tmp_path / "low.npy", "fields": {"low": {"axes": "xy"}, "high": high}, **keys}
        )


KERNEL = np.random.default_rng(0).integers(-9, 9, (2, 3, 5, 5, 5)).astype("f8")


def convolved(padded):
    windows = np.lib.stride_tricks.sliding_window_view(padded, (5, 5, 5), (-3, -2, -1))
    return np.einsum("ncxyzijk,ocijk->noxyz", windows, KERNEL)


class Counting:
    """Adds where it should assign, so a cell that is written twice shows."""

    def __init__(self, shape):
        self.shape, self.values, self.writes = shape, np.zeros(shape), np.zeros(shape, int)

    def __setitem__(self, place, values):
        self.values[place] += values
        self.writes[place] += 1


def boxes_to_tile(folder, **keys):
    boxes = np.random.default_rng(1).integers(0, 99, (2, 3, 11, 9, 7)).astype("f4")
    np.save(folder / "boxes.npy", boxes)
    keys = {"crop": 4, "periodic": "xyz", "tiles": "cover", **keys}
    return boxes, Spec(
        files=folder / "boxes.npy", fields={"x": {"axes": "ncxyz", "pad": 2}}, **keys
    )


@pytest.mark.parametrize("shards", [1, 3, 4, 5])
def test_a_convolution_tile_by_tile_equals_that_of_the_box(tmp_path, framework, engine, shards):
    boxes, spec = boxes_to_tile(tmp_path)
    out = Counting((2, 2, 11, 9, 7))
    options = {"outputs": [["x", "origin"], "valid", "index"], "num_shards": shards, **engine}
    for shard in range(shards):
        with loader_class(framework)(spec, 5, train=False, shard_id=shard, **options) as loader:
            for batch in loader:
                loader.stitch(out, convolved(as_numpy(batch[0][0])), batch, "x")
    assert (out.writes == 1).all()
    assert np.array_equal(out.values, convolved(np.pad(boxes, [(0, 0)] * 2 + [(2, 2)] * 3, "wrap")))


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
    """A write through the mapping would end the test, since its pages are made read-only."""
    values = noise((2, 10, 7), "f4")
    fields = {"f": {"dataset": "v", "axes": "nxy"}}
    spec = Spec(files=write(tmp_path / "a.h5", {"v": values}), fields=fields, crop=4, tiles="cover")
    whole = np.lib.format.open_memmap(tmp_path / "out.npy", "w+", ">f8", (3, 10, 7), order == "F")
    (tmp_path / "out.npy").rename(tmp_path / "moved.npy")
    (tmp_path / "out.npy").write_text("another file")
    page = ctypes.c_void_p(whole.ctypes.data - whole.offset)
    assert ctypes.CDLL(None).mprotect(page, whole.offset + whole.nbytes, mmap.PROT_READ) == 0
    for shard in range(2):
        with Loader(spec, 4, train=False, device="cpu", shard_id=shard, num_shards=2) as loader:
            for batch in loader:
                loader.stitch(whole[1:], batch["f"], batch, like="f")
    assert np.array_equal(whole[1:], values) and not whole[0].any()
    assert np.array_equal(np.load(tmp_path / "moved.npy")[1:], values)
    assert (tmp_path / "out.npy").read_text() == "another file"


@pytest.mark.slow
def test_memory_does_not_grow_with_the_box(tmp_path):
    def peak(side):
        path, shape = tmp_path / f"{side}.npy", (side,) * 3
        np.lib.format.open_memmap(path, "w+", "f4", shape)[-1, -1, -1] = 7
        out = np.lib.format.open_memmap(tmp_path / "out.npy", "w+", "f4", (1, *shape))
        spec = Spec(files=path, fields={"x": {"axes": "xyz", "pad": 1}}, crop=48, tiles="cover")
        tracemalloc.start()
        with Loader(spec, 1, train=False, device="cpu", threads=1) as loader:
            for batch in loader:
                loader.stitch(out, batch["x"][:, 1:-1, 1:-1, 1:-1], batch, "x")
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert out.sum() == out[0, -1, -1, -1] == 7
        return most

    peak(50)  # loads the kernels
    assert peak(300) < peak(100) + 2**22  # a box of 108 MB against one of 4 MB


def test_what_cannot_be_stitched(tmp_path):
    def attempt(spec, out=(2, 3, 11, 9, 7), cells=slice(2, -2), like="x", dtype="f4", **options):
        with Loader(spec, 2, **{"train": False, "device": "cpu", **options}) as loader:
            batch = next(iter(loader))
            x = batch["x"] if isinstance(batch, dict) else batch[0]
            loader.stitch(np.zeros(out, dtype), x[:, :, cells, cells, cells], batch, like)

    _, spec = boxes_to_tile(tmp_path)
    for message, arguments in {
        "draws random crops": {"train": True},
        "'y', which is no field": {"like": "y"},
        r"`values` has shape \(2, 3, 8, 8, 8\).* \(2, 3, 4, 4, 4\)": {"cells": slice(None)},
        r"`out` has shape \(3, 11, 9, 7\), but needs \(2, 3, 11, 9, 7\)": {"out": (3, 11, 9, 7)},
        "holds int16, which would cut off the fractions": {"dtype": "i2"},
        "has no index or origin": {"outputs": ["x", "valid"]},
    }.items():
        with pytest.raises(SpecError, match=message):
            attempt(spec, **arguments)
    with pytest.raises(SpecError, match="leave out 3 of the 11 cells on x. Add `tiles: cover`"):
        attempt(spec.replace(tiles=None))
