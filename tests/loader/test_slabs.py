"""Samples that are split in space: the ranks' slabs, joined, are the whole batch bit for bit."""

import h5py
import numpy as np
import pytest
import reference
from support import ALL_48, DRAWS, as_numpy, indices, noise, one_epoch, wait_until, write

from dali_cosmo import DataError, Spec, SpecError
from dali_cosmo.torch import Loader

pytestmark = pytest.mark.slow

ONE_SHARD = {"shard_id": 0, "num_shards": 1}  # the option `slab` needs them given


def cut_slab(whole, field_keys, axis, number, parts):
    """Cut a slab out of a batch of whole samples, with the field's `pad` on either side of it."""
    dimension = 1 + field_keys["layout"].index(axis)
    pad = field_keys.get("pad", 0)
    resolution = field_keys.get("resolution", 1)
    crop = (whole.shape[dimension] - 2 * pad) // resolution
    coarse_cells = np.array_split(range(crop), parts)[number]
    start = coarse_cells[0] * resolution
    stop = (coarse_cells[-1] + 1) * resolution + 2 * pad
    return whole.take(range(start, stop), dimension)


def assert_slabs_match_whole(framework, spec, batch_size, axis, parts, **options):
    """Compare an epoch of each slab with an epoch of whole samples, and return the latter."""
    keys = spec.to_dict()
    labels = list(keys.get("labels", ()))
    names = [*keys["fields"], *labels]
    whole = one_epoch(framework, spec, batch_size, names, **options)
    for number in range(parts):
        slab_options = {"slab": (axis, number, parts), **ONE_SHARD, **options}
        slab = one_epoch(framework, spec, batch_size, names, **slab_options)
        for name in [*labels, *DRAWS]:
            np.testing.assert_array_equal(slab[name], whole[name])
        for name, field_keys in keys["fields"].items():
            expected = cut_slab(whole[name], field_keys, axis, number, parts)
            assert slab[name].shape == expected.shape
            assert slab[name].tobytes() == expected.tobytes(), f"{name}, part {number}"
    return whole


@pytest.mark.parametrize("axis, parts", [("x", 2), ("y", 3), ("z", 5)])
def test_under_all_48_symmetries(tmp_path, framework, engine, axis, parts):
    low = noise((2, 6, 4, 7, 7, 7), "f4")
    high = noise((2, 6, 14, 14, 14, 3), "u2", 1)
    coarse = {"dataset": "low", "axes": "ntcxyz", "vectors": [1, 2, 3], "layout": "tcxyz"}
    fine = {"dataset": "high", "axes": "ntxyzc", "resolution": 2, "frames": 1}
    is_thorough = framework == "torch" and engine["device"] == "cpu"
    spec = Spec(
        files=write(tmp_path / "a.h5", {"low": low, "high": high, "y": [[1.0], [2.0]]}),
        fields={
            "past": {**coarse, "frames": [0, 3], "pad": 2},
            "next": {**coarse, "frames": [1, 4], "pad": 2, "normalize": [{"scale": 3}]},
            "fine": {**fine, "layout": "cxyz", "pad": 1, "normalize": "log1p"},
            "spin": {**fine, "layout": "zyxc", "pseudovectors": [0, 1, 2], "dtype": "float64"},
            "mean": {**fine, "layout": "xyzc", "pad": 1, "normalize": "divide_by_mean"},
        },
        labels={"y": {"dataset": "y"}},
        crop=5,
        periodic="xyz",
        symmetry=ALL_48,
        epoch_size=288 if is_thorough else 16,
    )
    whole = assert_slabs_match_whole(framework, spec, 16, axis, parts, **engine)
    if is_thorough:
        assert len(np.unique(whole["symmetry"], axis=0)) == 48

    # The whole samples are right too.
    windows_per_trajectory = 3
    for row, index in enumerate(whole["index"]):
        trajectory, frame = divmod(index, windows_per_trajectory)
        cells = reference.cut(low[trajectory, frame], whole["origin"][row] - 2, [9] * 3)
        expected = reference.apply_symmetry(cells, whole["symmetry"][row], vectors=[[1, 2, 3]])
        np.testing.assert_array_equal(whole["past"][row, 0], expected)


@pytest.mark.parametrize("seed", range(12))
def test_on_any_storage_and_region(tmp_path, engine, seed):
    random = np.random.default_rng(seed)

    def pick(*choices):
        return choices[random.integers(len(choices))]

    space, side = pick(("x", 300), ("xy", 45), ("xyz", 20), ("xyz", 70))
    stored_axes = "".join(random.permutation([*space, "c"]))
    layout = "".join(random.permutation([*space, "c"]))
    sample_shape = [2 if axis == "c" else side for axis in stored_axes]
    chunks = (1, *(min(7, size) for size in sample_shape))
    storage = pick({}, {"chunks": chunks}, {"compression": "lzf"})
    field = {"dataset": "v", "axes": "n" + stored_axes, "layout": layout, "pad": pick(0, 0, 3)}
    field |= pick({}, {"dtype": "float16"}, {"normalize": "divide_by_mean"}, {"channels": [1, 0]})
    permuted_axes = pick("", space, space)
    if len(space) == 1:
        permuted_axes = ""
    every_other_cell = {axis: [1, side, 2] for axis in space}
    spec = Spec(
        files=write(tmp_path / "a.h5", {"v": noise([3, *sample_shape], "f4")}, **storage),
        fields={"f": field},
        symmetry={"flip": space, "permute": permuted_axes},
        epoch_size=6,
        **pick({}, {"crop": side - 1}, {"crop": 4, "region": every_other_cell}),
    )
    options = pick({}, {"mmap": False}, {"cache": "ram"}, {"train": False})
    assert_slabs_match_whole("torch", spec, 3, pick(*space), pick(1, 2, 4), **options, **engine)


def test_a_mean_in_float64_has_the_same_bits_in_every_slab_and_batch_size(tmp_path):
    field = {"dataset": "v", "axes": "nxyzc", "layout": "cxyz", "dtype": "float64"}
    spec = Spec(
        files=write(tmp_path / "a.h5", {"v": noise((12, 5, 5, 21, 3), "f8")}),
        fields={"f": {**field, "normalize": "divide_by_mean"}},
    )
    distinct_results = set()
    for batch_size in (1, 3, 4):
        whole = assert_slabs_match_whole("torch", spec, batch_size, "x", 2, train=False)
        distinct_results.add(whole["f"].tobytes())
    assert len(distinct_results) == 1


@pytest.fixture
def cubes(tmp_path):
    """A spec of four large samples, and their values."""
    values = noise((4, 2, 64, 64, 64), "f4")
    field = {"dataset": "v", "axes": "ncxyz", "layout": "cxyz"}
    return Spec(files=write(tmp_path / "a.h5", {"v": values}), fields={"f": field}), values


def bytes_read_by_system_calls():
    with open("/proc/self/io") as counters:
        return int(counters.readline().split()[1])


@pytest.mark.parametrize("engine_name, batches_taken_ahead", [("fused", 0), ("dali", 1)])
def test_a_slab_reads_its_share_of_the_bytes(cubes, engine_name, batches_taken_ahead):
    spec, values = cubes
    slab_bytes = values.nbytes / 4
    options = {"device": "cpu", "engine": engine_name, "mmap": False, "prefetch": 0, **ONE_SHARD}
    with Loader(spec.replace(symmetry={"flip": "xyz"}), 4, slab=("x", 1, 4), **options) as loader:

        def read_epoch(epochs_so_far):
            list(loader)  # one batch
            expected_bytes = (epochs_so_far + 1 + batches_taken_ahead) * slab_bytes
            wait_until(lambda: loader.stats()["bytes_read"] == expected_bytes)

        read_epoch(epochs_so_far=0)
        before = bytes_read_by_system_calls()
        read_epoch(epochs_so_far=1)
        assert slab_bytes <= bytes_read_by_system_calls() - before < 1.05 * slab_bytes


@pytest.mark.parametrize("target", ["array", "memmap", "h5py"])
def test_each_slab_stitches_its_own_cells_once(cubes, tmp_path, target):
    spec, values = cubes
    spec = spec.replace(crop={"x": 60, "y": 24}, tiles="cover")
    with h5py.File(tmp_path / "out.h5", "w") as file:
        if target == "array":
            out = np.zeros_like(values)
        elif target == "memmap":
            out = np.lib.format.open_memmap(tmp_path / "out.npy", "w+", "f4", values.shape)
        else:
            out = file.create_dataset("out", values.shape, "f4")
        total = np.zeros_like(values)
        for number in range(3):
            out[...] = 0
            with Loader(spec, 5, train=False, slab=("x", number, 3), **ONE_SHARD) as loader:
                for batch in loader:
                    loader.stitch(out, batch["f"], batch, "f")
            total += out[...]
    np.testing.assert_array_equal(total, values)


def test_a_state_suits_any_slab_and_the_whole(shards):
    with Loader(shards, 2, slab=("x", 0, 2), **ONE_SHARD) as first:
        expected = indices(first)
        first.set_epoch(0)
        batches = iter(first)
        next(batches)
        next(batches)
        state = first.state_dict()
    for options in ({}, {"slab": ("z", 2, 3), **ONE_SHARD}):
        with Loader(shards, 2, **options) as other:
            other.load_state_dict(state)
            assert indices(other) == expected[4:]


def test_an_overflow_is_found_by_the_slab_that_holds_it(tmp_path, engine):
    values = np.ones((1, 4, 4), "f4")
    values[0, 0, 3] = 1e6
    direction_from_center = [-1, 1]  # of that cell
    spec = Spec(
        files=write(tmp_path / "a.h5", {"v": values}),
        fields={"f": {"dataset": "v", "axes": "nxy", "dtype": "float16"}},
        symmetry={"flip": "xy", "permute": "xy"},
    )

    def first_batch(seed, slab_number):
        loader = Loader(spec, 1, seed=seed, slab=("x", slab_number, 2), **ONE_SHARD, **engine)
        return next(iter(loader))

    for seed in range(8):
        [[matrix]] = next(iter(Loader(spec, 1, seed=seed, outputs=["symmetry"])))
        delivered_x, _ = as_numpy(matrix) @ direction_from_center
        slab_with_overflow = 1 if delivered_x > 0 else 0
        assert (as_numpy(first_batch(seed, 1 - slab_with_overflow)["f"]) == 1).all()
        with pytest.raises(DataError, match="f has the value 1e.06"):
            first_batch(seed, slab_with_overflow)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"slab": ("x", 0, 2)}, "slab: the 2 ranks .* Pass shard_id and num_shards"),
        (
            {"slab": ("c", 0, 2), **ONE_SHARD},
            "slab: 'c' is not a delivered axis in space. Use x or y",
        ),
        ({"slab": ("x", 2, 2), **ONE_SHARD}, "slab: there is no part 2 of 2"),
        ({"slab": ("x", -1, 2), **ONE_SHARD}, "slab: there is no part -1 of 2"),
        ({"slab": ("x", 0, 5), **ONE_SHARD}, "slab: a sample has 4 cells on x, too few for 5"),
        ({"slab": (0, 2), **ONE_SHARD}, r"slab: \[0, 2\] is not an axis, a part and the number"),
        ({"slab": ("x", 0.5, 2), **ONE_SHARD}, "is not an axis, a part and the number"),
        ({"slab": ("x", 0, 2), "skip_errors": 1, **ONE_SHARD}, "skip_errors: .* would not match"),
    ],
)
def test_slabs_that_cannot_work(shards, options, message):
    with pytest.raises(SpecError, match=message):
        Loader(shards, 2, **options)
