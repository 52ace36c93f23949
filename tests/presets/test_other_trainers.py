"""How published training codes draw their samples, each from specs alone."""

import collections
import itertools

import h5py
import numpy as np
from support import noise, one_epoch, with_dimensions, write

from dali_cosmo import Mix
from dali_cosmo.torch import Loader


def test_makani_has_windows_across_years_with_times_statistics_and_its_part_of_the_globe(tmp_path):
    weather = noise((12, 3, 5, 8), "f4")
    timestamps = 1.45e9 + 6 * 3600 * np.arange(12)
    for year, frames in enumerate(np.split(np.arange(12), 3), start=2016):
        with h5py.File(tmp_path / f"{year}.h5", "w") as file:
            file["fields"] = weather[frames]
            times = (timestamps[frames], "seconds since 1970-01-01")
            with_dimensions(file["fields"], timestamp=times, channel=None, lat=None, lon=None)
    mean = weather.mean(axis=(0, 2, 3), keepdims=True)
    std = weather.std(axis=(0, 2, 3), keepdims=True)
    np.save(tmp_path / "means.npy", mean)
    np.save(tmp_path / "stds.npy", std)

    step = {"standardize": {"mean": tmp_path / "means.npy", "std": tmp_path / "stds.npy"}}
    field = {"dataset": "fields", "axes": "tcyx", "normalize": [step]}
    spec = {
        "files": tmp_path / "{year}.h5",
        "join": {"t": "year"},
        "fields": {"inp": field | {"frames": [0, 2]}, "tar": field | {"frames": 2}},
        "labels": {"time": {"dataset": "timestamp", "axes": "t", "frames": 2, "dtype": "float64"}},
    }
    eastern_half = {"slab": ("x", 1, 2), "shard_id": 0, "num_shards": 1}
    epoch = one_epoch("torch", spec, 2, ["inp", "tar", "time"], **eastern_half)

    expected = ((weather - mean) / std)[..., 4:]
    first_frames = epoch["index"]
    assert sorted(first_frames) == list(range(10))
    np.testing.assert_allclose(epoch["inp"], expected[first_frames[:, None] + [0, 1]], atol=1e-5)
    np.testing.assert_allclose(epoch["tar"], expected[first_frames + 2], atol=1e-5)
    assert np.array_equal(epoch["time"], timestamps[first_frames + 2])


def test_stormer_has_a_file_for_each_time_and_three_lead_times_in_equal_shares(tmp_path):
    weather = noise((9, 2, 4, 8), "f4")
    for step, (t2m, z500) in enumerate(weather):
        write(tmp_path / f"2019_{step:04}.h5", {"input/t2m": t2m, "input/z500": z500})
    field = {"dataset": ["input/t2m", "input/z500"], "axes": "yx"}
    spec = {
        "files": tmp_path / "{year}_{step}.h5",
        "join": {"t": "step"},
        "fields": {"now": field | {"frames": 0}, "later": field | {"frames": 1}},
        "labels": {"step": {"capture": "step", "frames": 0}},
        "frame_steps": [1, 2, 4],
        "weights": {"balance": "frame_step"},
        "epoch_size": 840,
    }
    epoch = one_epoch("torch", spec, 40, ["now", "later", "step", "frame_step"])
    lead_hours = 6 * epoch["frame_step"]
    assert collections.Counter(lead_hours) == {6: 280, 12: 280, 24: 280}
    assert np.array_equal(epoch["now"], weather[epoch["step"]])
    assert np.array_equal(epoch["later"], weather[epoch["step"] + epoch["frame_step"]])


def test_poseidon_has_every_pair_of_times(tmp_path):
    solutions = noise((3, 9, 2, 4, 4), "f4")
    field = {"dataset": "solution", "axes": "ntcxy"}
    spec = {
        "files": write(tmp_path / "flow.nc", {"solution": solutions}),
        "fields": {"start": field | {"frames": 0}, "end": field | {"frames": 1}},
        "region": {"t": [0, None, 2]},
        "frame_steps": range(1, 5),
    }
    epoch = one_epoch("torch", spec, 5, ["start", "end", "frame_step"])

    delivered = []
    for start, end, step in zip(epoch["start"], epoch["end"], epoch["frame_step"], strict=True):
        delivered.append((start.tobytes(), end.tobytes(), 2 * step))
    expected = []
    for solution in solutions:
        for start, end in itertools.combinations(range(0, 9, 2), 2):
            expected.append((solution[start].tobytes(), solution[end].tobytes(), end - start))
    assert sorted(delivered) == sorted(expected)


def test_mpp_takes_each_batch_from_one_of_several_grids(tmp_path):
    data_sets = {"swe": noise((4, 6, 8, 8, 1), "f4"), "cns": noise((2, 6, 4, 4, 4, 5), "f4")}

    def make_loader(name, axes, batch_size):
        field = {"dataset": "v", "axes": axes}
        spec = {
            "files": write(tmp_path / f"{name}.h5", {"v": data_sets[name]}),
            "fields": {"history": field | {"frames": [0, 3]}, "next": field | {"frames": 3}},
        }
        return Loader(spec, batch_size, device="cpu")

    loaders = {"swe": make_loader("swe", "ntxyc", 4), "cns": make_loader("cns", "ntxyzc", 1)}
    batches = list(Mix(loaders, weights={"swe": 2, "cns": 1}))
    assert collections.Counter(name for name, _ in batches) == {"swe": 6, "cns": 3}
    for name, batch in batches:
        runs, first_frames = np.divmod(batch["index"].numpy(), 3)  # each run has 3 windows
        history = data_sets[name][runs[:, None], first_frames[:, None] + [0, 1, 2]]
        assert np.array_equal(batch["history"].numpy(), history)
        assert np.array_equal(batch["next"].numpy(), data_sets[name][runs, first_frames + 3])


def test_a_third_of_the_crops_of_unequal_volumes_lie_on_the_foreground(tmp_path, engine):
    cases = []
    for number, shape in enumerate([(40, 30, 50), (64, 20, 33), (25, 60, 41)]):
        mask = np.zeros(shape, "u1")
        mask[20:22, 7 * number : 7 * number + 2, -2:] = 1
        case = {"image": noise(shape, "f4", number), "mask": mask}
        write(tmp_path / f"case{number}.h5", case)
        cases.append(case)
    spec = {
        "files": tmp_path / "case*.h5",
        "fields": {
            "image": {"dataset": "image", "axes": "xyz", "dtype": "float32"},
            "mask": {"dataset": "mask", "axes": "xyz", "dtype": "uint8"},
        },
        "crop": 4,
        "focus": {"field": "mask", "above": 0, "chance": 0.33},
        "weights": [1, 1, 1],
        "epoch_size": 600,
    }
    epoch = one_epoch("torch", spec, 100, ["image", "mask"], **engine)
    assert np.bincount(epoch["index"]).tolist() == [200] * 3
    has_foreground = epoch["mask"].any(axis=(1, 2, 3))
    assert 0.28 < has_foreground.mean() < 0.38
    for row, index in enumerate(epoch["index"]):
        crop = tuple(slice(start, start + 4) for start in epoch["origin"][row])
        for name, volume in cases[index].items():
            assert np.array_equal(epoch[name][row], volume[crop])
