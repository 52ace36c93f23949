"""What the "dali" engine sends to its device: each stored byte once, as it is stored."""

import contextlib
import time

import h5py
import numpy as np
import pytest
import reference
from support import ALL_48, as_numpy, close, loader_class, noise, one_epoch, write

from dali_cosmo import DataError, Spec
from dali_cosmo._catalog.saved import get_catalog
from dali_cosmo._engines.dali.engine import DaliEngine
from dali_cosmo._engines.engine import EngineOptions
from dali_cosmo._read.reader import Reader
from dali_cosmo._sampling.plan import Draws
from dali_cosmo._spec.spec import schema_of

SIDE = 12


def arrays_sent(spec, index=1):
    """What the host writes for one sample's fields, under the last of the spec's symmetries."""
    catalog = get_catalog(schema_of(spec), "train")
    geometry = catalog.geometry
    draws = Draws.single(index, [0] * len(geometry.space), len(geometry.symmetries) - 1)
    engine = DaliEngine(catalog, list(catalog.fields.values()), EngineOptions(batch_size=1))
    arrays = {}
    with contextlib.closing(Reader(catalog.arrays)) as reader:
        for writer in engine.make_writers(reader):
            for name, shape, dtype in writer.array_specs:
                arrays[name] = np.empty((1, *shape), dtype)
            for task in writer.cutout_reader.make_tasks(draws):
                assert not writer.write(task, draws, arrays)
    return [array[0] for array in arrays.values()]


@pytest.fixture
def well(tmp_path):
    """Interleaved vectors beside a scalar, and two fields that share frames, as in The Well."""
    frames_of_cubes = (6, SIDE, SIDE, SIDE)
    stored = {
        "rho": noise(frames_of_cubes, "f4", seed=1),
        "b": noise((*frames_of_cubes, 3), "f4", seed=2),
        "v": noise((*frames_of_cubes, 3), "f4", seed=3),
    }
    field = {
        "dataset": [
            {"dataset": "rho", "axes": "txyz"},
            {"dataset": "b", "axes": "txyzc"},
            {"dataset": "v", "axes": "txyzc"},
        ],
        "pseudovectors": [1, 2, 3],
        "vectors": [4, 5, 6],
        "normalize": {"standardize": {"mean": 0, "std": 0.5}},  # which could overflow
    }
    fields = {"x": {**field, "frames": [0, 3]}, "y": {**field, "frames": [1, 4]}}
    return Spec(files=write(tmp_path / "a.h5", stored), fields=fields, symmetry=ALL_48), stored


def test_interleaved_datasets_and_shared_frames_are_sent_once_as_stored(well):
    spec, stored = well
    for first_frame in (0, 2):
        for array, dataset in zip(arrays_sent(spec, first_frame), stored.values(), strict=True):
            assert array.tobytes() == dataset[first_frame : first_frame + 4].tobytes()


@pytest.mark.parametrize("layout", ["txyzc", "tcxyz", "cxyzt", "zyxtc"])
def test_the_device_arranges_them(well, framework, device, layout):
    spec, stored = well
    keys = spec.to_dict()
    for field in keys["fields"].values():
        field["layout"] = layout
    out = one_epoch(framework, {**keys, "epoch_size": 6}, 3, "xy", engine="dali", device=device)
    joined = np.concatenate([stored["rho"][..., None], stored["b"], stored["v"]], -1)
    for row, (index, matrix) in enumerate(zip(out["index"], out["symmetry"], strict=True)):
        frames = [
            reference.apply_symmetry(np.moveaxis(frame, -1, 0), matrix, [[4, 5, 6]], [[1, 2, 3]])
            for frame in joined[index : index + 4]
        ]
        expected = np.einsum(f"tcxyz->{layout}", 2 * np.array(frames))
        close(out["x"][row], expected.take([0, 1, 2], layout.index("t")))
        close(out["y"][row], expected.take([1, 2, 3], layout.index("t")))


def test_a_channel_is_sent_for_only_the_frames_that_need_it(tmp_path):
    field = {"dataset": "v", "axes": "tcx"}
    fields = {"x": {**field, "frames": 0}, "y": {**field, "frames": [0, 8], "channels": [2]}}
    spec = Spec(files=write(tmp_path / "a.h5", {"v": noise((9, 5, 16), "f4")}), fields=fields)
    assert sum(array.size for array in arrays_sent(spec)) == (4 + 8) * 16


def test_a_few_channels_of_many_interleaved_are_picked_by_the_host(tmp_path):
    fields = {"x": {"dataset": "v", "axes": "nxc", "channels": [11, 0]}}
    spec = Spec(files=write(tmp_path / "a.h5", {"v": noise((2, 16, 12), "f4")}), fields=fields)
    assert [array.shape for array in arrays_sent(spec)] == [(16, 2)]


def test_an_overflow_in_shared_frames_names_its_field(well, device):
    spec, _ = well
    with h5py.File(spec.to_dict()["files"][0], "r+") as file:
        file["v"][3, 1, 2, 3, 1] = -3e38
    with pytest.raises(DataError, match="y has the value -3e.38"):
        one_epoch("torch", spec, 1, "xy", train=False, engine="dali", device=device)


PACKINGS = [
    {"scale_factor": 0.001, "add_offset": 3.3, "_FillValue": np.int16(-32767)},
    {"scale_factor": 7e-7, "add_offset": 0.0229369, "missing_value": np.int16([5, 6, 7])},
    {"scale_factor": -0.5, "valid_range": np.int16([-30000, 20000])},
    {},
]


def unpack(stored, attributes):
    """The values that CF's attributes give to stored integers."""
    values = stored * attributes.get("scale_factor", 1.0) + attributes.get("add_offset", 0)
    low, high = attributes.get("valid_range", (-np.inf, np.inf))
    missing = np.append(attributes.get("_FillValue", []), attributes.get("missing_value", []))
    values[np.isin(stored, missing) | (stored < low) | (stored > high)] = np.nan
    return values


@pytest.fixture
def packed(tmp_path):
    """A spec in which each file and dataset has its own packing, and the values in float64."""
    random = np.random.default_rng(0)
    values = np.empty((4, 2, 160, 160))
    for number in range(4):
        with h5py.File(tmp_path / f"{number}.h5", "w") as file:
            for channel, name in enumerate("uv"):
                stored = random.integers(-(2**15), 2**15, (160, 160)).astype("i2")
                stored.flat[:6] = [-32767, -32766, 5, 6, 7, 20001]
                attributes = PACKINGS[(number + channel) % len(PACKINGS)]
                file[name] = stored
                file[name].attrs.update(attributes)
                values[number, channel] = unpack(stored, attributes)
    field = {"dataset": ["u", "v"], "axes": "xy", "vectors": [0, 1]}
    keys = {"symmetry": {"flip": "xy", "permute": "xy"}, "epoch_size": 16}
    return {"files": tmp_path / "*.h5", "fields": {"x": field}, **keys}, values


def test_packed_integers_are_sent_as_they_are(packed):
    spec, _ = packed
    [array] = arrays_sent(spec)
    assert array.dtype == np.int16
    assert array.shape == (2, 160, 160)


@pytest.mark.parametrize(
    "dtype, layout", [("float32", "cxy"), ("float32", "yxc"), ("float64", "cxy")]
)
def test_each_is_unpacked_with_its_files_numbers(packed, framework, engine, dtype, layout):
    spec, values = packed
    spec["fields"]["x"] |= {"dtype": dtype, "layout": layout}
    out = one_epoch(framework, spec, 4, ["x"], **engine)
    for sample, index, matrix in zip(out["x"], out["index"], out["symmetry"], strict=True):
        # A product with the matrix would spread NaN from one component to the other.
        components = abs(matrix).argmax(axis=1)
        signs = matrix.sum(axis=1)
        expected = (
            reference.apply_symmetry(values[index], matrix)[components] * signs[:, None, None]
        )
        np.testing.assert_array_equal(sample, np.einsum(f"cxy->{layout}", expected).astype(dtype))


def test_packed_values_that_could_overflow_are_checked_on_the_host(packed, device):
    spec, _ = packed
    spec["fields"]["x"] |= {"dtype": "float16", "normalize": {"scale": 1.5}}
    assert arrays_sent(spec)[0].dtype == np.int16
    spec["fields"]["x"]["normalize"] = {"scale": 3}
    with pytest.raises(DataError, match="float16 cannot hold that"):
        one_epoch("torch", spec, 4, ["x"], engine="dali", device=device)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case, stored_bytes", [("well", 4 * 7 * SIDE**3 * 4), ("packed", 2 * 160**2 * 2)]
)
def test_the_link_carries_no_more(simulator, request, case, stored_bytes):
    spec, _ = request.getfixturevalue(case)
    keys = spec if isinstance(spec, dict) else spec.to_dict()
    keys["epoch_size"] = 64
    with loader_class("torch")(keys, 16, outputs=list(keys["fields"])) as loader:
        before = simulator.counts()
        assert len([as_numpy(batch[0]) for batch in loader]) == 4
        time.sleep(1)  # the simulator then runs the three batches that DALI has queued ahead
        used = simulator.counts() - before
    batches_sent = 4 + 3
    assert 1 <= used["bytes_pinned_to_device"] / (batches_sent * 16 * stored_bytes) < 1.1
