"""Crops, symmetries, channels and layouts: both engines and frameworks, against the reference."""

import contextlib
import re
from unittest import mock

import numpy as np
import pytest
import reference
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ALL_48, close, noise, numbered_shards, one_epoch, write

from dali_cosmo import DataError, Samples, Spec
from dali_cosmo._read import ram_cache
from dali_cosmo._read.planning import patches as patches_module
from dali_cosmo._read.planning import tasks as slices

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
    for row, (index, origin, matrix) in enumerate(
        zip(out["index"], out["origin"], out["symmetry"], strict=True)
    ):
        raw = reference.turn(
            reference.cut(cubes[index].transpose(3, 0, 1, 2), origin, [5] * 3), matrix
        )
        expected = reference.normalize(raw, normalized["normalize"])
        assert np.array_equal(out["raw_first"][row], raw.astype("f4"))
        assert np.array_equal(out["raw_last"][row], raw.astype("f4").transpose(1, 2, 3, 0))
        close(out["first"][row], expected, atol=3e-6)
        close(out["last"][row], expected.transpose(1, 2, 3, 0), atol=3e-6)


@st.composite
def cases(draw):
    space = draw(st.sampled_from(["x", "xy", "yz", "xyz", "xyz", "xyz"]))
    dropped = draw(st.sampled_from(["", "", *space])) if len(space) > 1 else ""
    kept = space.replace(dropped, "")
    permute = draw(st.sampled_from(["", kept, kept[1:]]))
    permute = permute if len(permute) > 1 else ""
    shared = draw(st.integers(1, 5)), draw(st.integers(1, 2))
    case = {"kept": kept, "permute": permute, "sizes": {}, "crop": {}, "region": {}}
    case["periodic"], case["steps"] = "", []
    for axis in kept:
        crop, step = (
            shared if axis in permute else (draw(st.integers(1, 9)), draw(st.integers(1, 3)))
        )
        cells = crop + draw(st.integers(0, 3))
        start, spare = draw(st.integers(0, 2)), draw(st.integers(0, 1))
        if draw(st.booleans()):
            start = spare = 0
            case["periodic"] += axis
        case["sizes"][axis], case["crop"][axis] = start + cells * step + spare, crop
        case["region"][axis] = [start, start + cells * step, step]
        case["steps"].append(step)
    if dropped:
        case["sizes"][dropped], case["region"][dropped] = 3, draw(st.integers(0, 2))
    has_channels, case["datasets"] = draw(st.booleans()), draw(st.integers(1, 3))
    case["sizes"] |= {"n": 2, "c": draw(st.integers(1, 4)) if has_channels else 1}
    case["axes"] = "".join(draw(st.permutations("n" + space + "c" * has_channels)))
    case["layout"] = "".join(draw(st.permutations("c" + kept)))
    total = case["sizes"]["c"] * case["datasets"]
    case["channels"] = draw(st.permutations(range(total)))[: draw(st.integers(1, total))]
    order = draw(st.permutations(range(len(case["channels"]))))
    case["vectors"] = (
        [order[: len(kept)]] if len(order) >= len(kept) and draw(st.booleans()) else []
    )
    case["kind"] = draw(st.sampled_from(["vectors", "pseudovectors"]))
    case["dtype"] = draw(st.sampled_from(["u2", "f4", "f4", ">f4", "f8"]))
    case["normalize"] = draw(st.sampled_from([[], ["asinh", {"scale": [i + 1 for i in order]}]]))
    case["flip"] = "".join(draw(st.sets(st.sampled_from(kept))))
    case["storage"] = draw(
        st.sampled_from([{}, {}, {"compression": "gzip"}, {"fletcher32": False}])
    )
    if case["storage"]:
        chunks = tuple(draw(st.integers(1, case["sizes"][axis])) for axis in case["axes"])
        case["storage"] = {**case["storage"], "chunks": chunks}
    case["tile_bytes"] = draw(st.sampled_from([16, 64, 256, 2**19]))
    case["options"] = {"mmap": draw(st.booleans()), "threads": draw(st.integers(1, 3))}
    case["options"]["cache"] = draw(st.sampled_from([None, None, "ram"]))
    return case


def with_sizes_of(nbytes):
    """Shrink patches, slices and cache blocks, so that small samples are cut up like large ones."""
    patches = contextlib.ExitStack()
    for module in (patches_module, slices, ram_cache):
        sizes = {name: nbytes for name in vars(module) if re.search("(PATCH|SLICE|BLOCK)_B", name)}
        patches.enter_context(mock.patch.multiple(module, **sizes))
    return patches


@pytest.mark.slow
@settings(max_examples=120)
@given(case=cases())
def test_any_shape_region_crop_and_channels(tmp_path_factory, engine, case):
    shape = [case["sizes"][axis] for axis in case["axes"]]
    arrays = {f"d{i}": noise(shape, case["dtype"], i) for i in range(case["datasets"])}
    field = {key: case[key] for key in ("axes", "layout", "channels", "normalize")}
    spec = Spec(
        files=write(tmp_path_factory.mktemp("case") / "a.h5", arrays, **case["storage"]),
        fields={"f": {**field, "dataset": list(arrays), case["kind"]: case["vectors"]}},
        symmetry={"flip": case["flip"], "permute": case["permute"]},
        epoch_size=12,
        **{key: case[key] for key in ("region", "crop", "periodic")},
    )
    with with_sizes_of(case["tile_bytes"]):
        out = one_epoch("torch", spec, 4, ["f"], **engine, **case["options"])
    for row, index in enumerate(out["index"]):
        fixed = {"n": index} | {a: at for a, at in case["region"].items() if isinstance(at, int)}
        where = tuple(fixed.get(axis, slice(None)) for axis in case["axes"])
        axes = "".join(axis for axis in case["axes"] if axis not in fixed)
        parts = [reference.arrange(a[where], axes, "c" + case["kept"]) for a in arrays.values()]
        volume = np.concatenate(parts)[case["channels"]].astype("f8")
        volume = reference.cut(volume, out["origin"][row], case["crop"].values(), case["steps"])
        volume = reference.turn(volume, out["symmetry"][row], **{case["kind"]: case["vectors"]})
        volume = reference.normalize(volume, case["normalize"])
        close(out["f"][row], reference.arrange(volume, "c" + case["kept"], case["layout"]))


@pytest.mark.parametrize("axes, layout", [("xyzc", "xyzc"), ("xyzc", "cxyz"), ("cxyz", "xyzc")])
@pytest.mark.parametrize("storage", [{}, {"chunks": (8, 3, 20, 3)}], ids=["contiguous", "chunked"])
def test_one_large_sample_shared_by_threads(tmp_path, engine, axes, layout, storage):
    volume = noise((3, 101, 96, 104), "f4")
    stored = reference.arrange(volume, "cxyz", axes)
    storage = {key: tuple(np.minimum(value, stored.shape)) for key, value in storage.items()}
    spec = Spec(
        files=write(tmp_path / "a.h5", {"v": stored}, **storage),
        fields={"f": {"dataset": "v", "axes": axes, "layout": layout}},
        crop=93,
        symmetry=ALL_48,
        epoch_size=4,
    )
    out = one_epoch("torch", spec, 1, ["f"], threads=5, **engine)
    for cube, origin, matrix in zip(out["f"], out["origin"], out["symmetry"], strict=True):
        expected = reference.turn(reference.cut(volume, origin, [93] * 3), matrix)
        assert np.array_equal(cube, reference.arrange(expected, "cxyz", layout))


@pytest.mark.parametrize("storage", [{}, {"chunks": (7, 50, 50, 2)}], ids=["contiguous", "chunked"])
def test_large_wrapping_windows_are_turned_band_by_band(tmp_path, engine, storage):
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
        assert np.array_equal(cube, reference.turn(reference.cut(volume, origin, [90] * 3), matrix))


def test_long_rows_and_large_planes_span_several_tiles(tmp_path, engine):
    image = noise((2, 2100, 2100), "u2")
    spec = Spec(
        files=write(tmp_path / "a.h5", {"v": image}),
        fields={"f": {"dataset": "v", "axes": "cxy"}},
        symmetry={"flip": "xy", "permute": "xy"},
        epoch_size=5,
    )
    out = one_epoch("torch", spec, 1, ["f"], **engine)
    assert set(out["symmetry"][:, 0, 0]) >= {0}
    for plane, matrix in zip(out["f"], out["symmetry"], strict=True):
        expected = image if matrix[0, 0] else image.transpose(0, 2, 1)
        assert np.array_equal(plane, expected[:, :: matrix[0].sum(), :: matrix[1].sum()])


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
    for found, matrix in zip(out["f"], out["symmetry"], strict=True):
        assert np.array_equal(found, reference.turn(image, matrix).transpose(1, 2, 0).astype("f4"))


@pytest.mark.parametrize("stored, delivered", [("u1", "int64"), ("i8", "int64"), ("i8", "uint8")])
def test_masks_follow_the_geometry_untouched(tmp_path, framework, engine, stored, delivered):
    mask = noise((7, 7), "u1").astype(stored) + (2**60 if stored + delivered == "i8int64" else 0)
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
        assert np.array_equal(
            crop, reference.turn(reference.cut(mask[None], origin, [5, 5]), matrix)[0]
        )


@pytest.mark.parametrize("value", [300, -1, 0.5])
def test_a_mask_value_that_does_not_fit_is_an_error(tmp_path, value):
    field = {"dataset": "m", "axes": "x", "dtype": "uint8"}
    spec = Spec(files=write(tmp_path / "a.h5", {"m": [1, value]}), fields={"m": field})
    with pytest.raises(DataError, match=f"holds {value}, which is no uint8"):
        Samples(spec)[0]


def test_the_component_across_a_slice_turns_only_as_a_pseudovector(tmp_path, engine):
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
        whole = np.eye(3)
        whole[1:, 1:] = matrix
        close(v, reference.turn(volume[:, 1:], whole, vectors=[[0, 1, 2]])[:, 0])
        close(b, reference.turn(volume[:, 1:], whole, pseudovectors=[[0, 1, 2]])[:, 0])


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
        assert np.array_equal(image, reference.turn(images[index][None], matrix))


def test_labels_stay_with_large_fields_while_buffers_are_reused(tmp_path, framework, engine):
    spec = {**numbered_shards(tmp_path, [6], side=128), "epoch_size": 24}
    out = one_epoch(framework, spec, 2, ["x", "y"], prefetch=1, **engine)
    assert (out["y"] == out["x"].T).all() and (out["y"] == out["index"]).all()
