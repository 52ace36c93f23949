"""What the "dali" engine sends to its device: each stored byte once, as it is stored."""

import time

import h5py
import numpy as np
import pytest
import reference
from support import ALL_48, as_numpy, close, loader_class, noise, one_epoch, write

from dali_cosmo import DataError, Spec
from dali_cosmo._loader.api.config import make_config
from dali_cosmo._loader.lifecycle.runner import Runner

SIDE = 12


def sent(spec, batch_size=2):
    """The fields' arrays of the first batch, as the host has written them, and its draws."""
    runner = Runner(make_config(spec, batch_size, {"engine": "dali", "device": "cpu"}))
    batch, writers = runner.stream().next(), runner.prefetcher.contents.writers
    runner.close()
    return [batch.arrays[slot.name] for each in writers for slot in each.array_specs], batch.draws


@pytest.fixture
def well(tmp_path):
    """Interleaved vectors beside a scalar, and two fields that share frames."""
    shapes = {"rho": (), "b": (3,), "v": (3,)}
    stored = {k: noise((6, SIDE, SIDE, SIDE, *c), "f4", ord(k[0])) for k, c in shapes.items()}
    datasets = [{"dataset": k, "axes": "txyz" + "c" * len(c)} for k, c in shapes.items()]
    field = {"dataset": datasets, "pseudovectors": [1, 2, 3], "vectors": [4, 5, 6]}
    field["normalize"] = {"standardize": {"mean": 0, "std": 0.5}}  # which could overflow
    fields = {"x": {**field, "frames": [0, 3]}, "y": {**field, "frames": [1, 4]}}
    return Spec(files=write(tmp_path / "a.h5", stored), fields=fields, symmetry=ALL_48), stored


def test_interleaved_datasets_and_shared_frames_are_sent_once_as_stored(well):
    spec, stored = well
    arrays, draws = sent(spec)
    for array, dataset in zip(arrays, stored.values(), strict=True):
        for row, first in enumerate(draws.index):
            assert array[row].tobytes() == dataset[first : first + 4].tobytes()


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
            reference.turn(np.moveaxis(frame, -1, 0), matrix, [[4, 5, 6]], [[1, 2, 3]])
            for frame in joined[index : index + 4]
        ]
        for name, own in (("x", frames[:3]), ("y", frames[1:])):
            close(out[name][row], np.einsum(f"tcxyz->{layout}", 2 * np.array(own)))


def test_a_channel_is_sent_for_only_the_frames_that_need_it(tmp_path):
    field = {"dataset": "v", "axes": "tcx"}
    fields = {"x": {**field, "frames": 0}, "y": {**field, "frames": [0, 8], "channels": [2]}}
    spec = Spec(files=write(tmp_path / "a.h5", {"v": noise((9, 5, 16), "f4")}), fields=fields)
    assert sum(array[0].size for array in sent(spec)[0]) == (4 + 8) * 16


def test_a_few_channels_of_many_interleaved_are_picked_by_the_host(tmp_path):
    fields = {"x": {"dataset": "v", "axes": "nxc", "channels": [11, 0]}}
    spec = Spec(files=write(tmp_path / "a.h5", {"v": noise((2, 16, 12), "f4")}), fields=fields)
    assert [array[0].shape for array in sent(spec)[0]] == [(16, 2)]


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


@pytest.fixture
def packed(tmp_path):
    """Each file and dataset has its own numbers. Gives the spec and the values, in float64."""
    random, values = np.random.default_rng(0), np.empty((4, 2, 160, 160))
    for number, own in enumerate(values):
        with h5py.File(tmp_path / f"{number}.h5", "w") as file:
            for channel, name in enumerate("uv"):
                stored = random.integers(-(2**15), 2**15, (160, 160)).astype("i2")
                stored.flat[:6] = -32767, -32766, 5, 6, 7, 20001
                file[name], told = stored, PACKINGS[(number + channel) % 4]
                file[name].attrs.update(told)
                low, high = told.get("valid_range", (-np.inf, np.inf))
                marks = np.append(told.get("_FillValue", []), told.get("missing_value", []))
                own[channel] = stored * told.get("scale_factor", 1.0) + told.get("add_offset", 0)
                own[channel][np.isin(stored, marks) | (stored < low) | (stored > high)] = np.nan
    field = {"dataset": ["u", "v"], "axes": "xy", "vectors": [0, 1]}
    keys = {"symmetry": {"flip": "xy", "permute": "xy"}, "epoch_size": 16}
    return {"files": tmp_path / "*.h5", "fields": {"x": field}, **keys}, values


def test_packed_integers_are_sent_as_they_are(packed):
    assert [(array.dtype, array.shape) for array in sent(packed[0])[0]] == [
        ("i2", (2, 2, 160, 160))
    ]


@pytest.mark.parametrize(
    "dtype, layout", [("float32", "cxy"), ("float32", "yxc"), ("float64", "cxy")]
)
def test_each_is_unpacked_with_its_files_numbers(packed, framework, engine, dtype, layout):
    spec, values = packed
    spec["fields"]["x"] |= {"dtype": dtype, "layout": layout}
    out = one_epoch(framework, spec, 4, ["x"], **engine)
    for found, index, matrix in zip(out["x"], out["index"], out["symmetry"], strict=True):
        cells, taken = reference.turn(values[index], matrix), abs(matrix).argmax(1)
        expected = cells[taken] * matrix.sum(1)[:, None, None]  # a product would spread NaN
        np.testing.assert_array_equal(found, np.einsum(f"cxy->{layout}", expected).astype(dtype))


def test_packed_values_that_could_overflow_are_watched_on_the_host(packed, device):
    spec, _ = packed
    spec["fields"]["x"] |= {"dtype": "float16", "normalize": {"scale": 1.5}}
    assert sent(spec)[0][0].dtype == np.int16
    spec["fields"]["x"]["normalize"] = {"scale": 3}
    with pytest.raises(DataError, match="float16 cannot hold that"):
        one_epoch("torch", spec, 4, ["x"], engine="dali", device=device)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case, stored_bytes", [("well", 4 * 7 * SIDE**3 * 4), ("packed", 2 * 160**2 * 2)]
)
def test_the_link_carries_no_more(simulator, request, case, stored_bytes):
    spec, _ = request.getfixturevalue(case)
    keys = {**(spec if isinstance(spec, dict) else spec.to_dict()), "epoch_size": 64}
    with loader_class("torch")(keys, 16, outputs=list(keys["fields"])) as loader:
        before = simulator.counts()
        assert len([as_numpy(batch[0]) for batch in loader]) == 4
        time.sleep(1)  # the simulator then runs the three batches that DALI has queued ahead
        used = simulator.counts() - before
    assert 1 <= used["bytes_pinned_to_device"] / (7 * 16 * stored_bytes) < 1.1
