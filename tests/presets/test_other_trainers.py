"""How published training codes draw their samples, each from specs alone."""

import collections
import itertools

import h5py
import numpy as np
from support import noise, one_epoch, with_dimensions, write

from dali_cosmo import Mix
from dali_cosmo.torch import Loader


def test_makani_has_windows_across_years_with_times_statistics_and_its_part_of_the_globe(tmp_path):
    fields, hours = noise((12, 3, 5, 8), "f4"), 6.0 * np.arange(12)
    for year, frames in enumerate(np.split(np.arange(12), 3), 2016):
        with h5py.File(tmp_path / f"{year}.h5", "w") as file:
            file["fields"] = fields[frames]
            times = 1.45e9 + 3600 * hours[frames], "seconds since 1970-01-01"
            with_dimensions(file["fields"], timestamp=times, channel=None, lat=None, lon=None)
    np.save(tmp_path / "means.npy", mean := fields.mean((0, 2, 3), keepdims=True))
    np.save(tmp_path / "stds.npy", std := fields.std((0, 2, 3), keepdims=True))
    step = {"standardize": {"mean": tmp_path / "means.npy", "std": tmp_path / "stds.npy"}}
    stored = {"dataset": "fields", "axes": "tcyx", "normalize": [step]}
    spec = {
        "files": tmp_path / "{year}.h5",
        "join": {"t": "year"},
        "fields": {"inp": stored | {"frames": [0, 2]}, "tar": stored | {"frames": 2}},
        "labels": {"time": {"dataset": "timestamp", "axes": "t", "frames": 2, "dtype": "float64"}},
    }
    part = {"slab": ("x", 1, 2), "shard_id": 0, "num_shards": 1}
    epoch = one_epoch("torch", spec, 2, ["inp", "tar", "time"], **part)
    wanted, first = ((fields - mean) / std)[..., 4:], epoch["index"]
    assert sorted(first) == list(range(10))
    np.testing.assert_allclose(epoch["inp"], wanted[first[:, None] + [0, 1]], atol=1e-5)
    np.testing.assert_allclose(epoch["tar"], wanted[first + 2], atol=1e-5)
    assert (epoch["time"] == 1.45e9 + 3600 * hours[first + 2]).all()


def test_stormer_has_a_file_for_each_time_and_three_lead_times_in_equal_shares(tmp_path):
    state = noise((9, 2, 4, 8), "f4")
    for step, (t2m, z500) in enumerate(state):
        write(tmp_path / f"2019_{step:04}.h5", {"input/t2m": t2m, "input/z500": z500})
    stored = {"dataset": ["input/t2m", "input/z500"], "axes": "yx"}
    spec = {
        "files": tmp_path / "{year}_{step}.h5",
        "join": {"t": "step"},
        "fields": {"now": stored | {"frames": 0}, "later": stored | {"frames": 1}},
        "labels": {"step": {"capture": "step", "frames": 0}},
        "frame_steps": [1, 2, 4],
        "weights": {"balance": "frame_step"},
        "epoch_size": 840,
    }
    epoch = one_epoch("torch", spec, 40, ["now", "later", "step", "frame_step"])
    assert collections.Counter(6 * epoch["frame_step"]) == {6: 280, 12: 280, 24: 280}
    assert (epoch["now"] == state[epoch["step"]]).all()
    assert (epoch["later"] == state[epoch["step"] + epoch["frame_step"]]).all()


def test_poseidon_has_every_pair_of_times(tmp_path):
    solution = noise((3, 9, 2, 4, 4), "f4")
    stored = {"dataset": "solution", "axes": "ntcxy"}
    spec = {
        "files": write(tmp_path / "flow.nc", {"solution": solution}),
        "fields": {"start": stored | {"frames": 0}, "end": stored | {"frames": 1}},
        "region": {"t": [0, None, 2]},
        "frame_steps": range(1, 5),
    }
    epoch = one_epoch("torch", spec, 5, ["start", "end", "frame_step"])
    found = zip(epoch["start"], epoch["end"], 2 * epoch["frame_step"], strict=True)
    assert sorted((a.tobytes(), b.tobytes(), lead) for a, b, lead in found) == sorted(
        (run[i].tobytes(), run[j].tobytes(), j - i)
        for run, (i, j) in itertools.product(solution, itertools.combinations(range(0, 9, 2), 2))
    )


def test_mpp_takes_each_batch_from_one_of_several_grids(tmp_path):
    sets = {"swe": noise((4, 6, 8, 8, 1), "f4"), "cns": noise((2, 6, 4, 4, 4, 5), "f4")}
    loaders = {}
    for (name, values), axes, size in zip(sets.items(), ["ntxyc", "ntxyzc"], [4, 1], strict=True):
        stored = {"dataset": "v", "axes": axes}
        fields = {"history": stored | {"frames": [0, 3]}, "next": stored | {"frames": 3}}
        spec = {"files": write(tmp_path / f"{name}.h5", {"v": values}), "fields": fields}
        loaders[name] = Loader(spec, size, device="cpu")
    batches = list(Mix(loaders, weights={"swe": 2, "cns": 1}))
    assert collections.Counter(name for name, _ in batches) == {"swe": 6, "cns": 3}
    for name, batch in batches:
        run, first = np.divmod(batch["index"].numpy(), 3)
        assert (
            batch["history"].numpy() == sets[name][run[:, None], first[:, None] + range(3)]
        ).all()
        assert (batch["next"].numpy() == sets[name][run, first + 3]).all()


def test_a_third_of_the_crops_of_unequal_volumes_lie_on_the_foreground(tmp_path, engine):
    shapes, volumes = [(40, 30, 50), (64, 20, 33), (25, 60, 41)], []
    for case, shape in enumerate(shapes):
        volumes.append({"image": noise(shape, "f4", case), "mask": np.zeros(shape, "u1")})
        volumes[-1]["mask"][20:22, 7 * case : 7 * case + 2, -2:] = 1
        write(tmp_path / f"case{case}.h5", volumes[-1])
    fields = {"image": {"dtype": "float32"}, "mask": {"dtype": "uint8"}}
    spec = {
        "files": tmp_path / "case*.h5",
        "fields": {name: keys | {"dataset": name, "axes": "xyz"} for name, keys in fields.items()},
        "crop": 4,
        "focus": {"field": "mask", "above": 0, "chance": 0.33},
        "weights": [1, 1, 1],
        "epoch_size": 600,
    }
    epoch = one_epoch("torch", spec, 100, fields, **engine)
    assert np.bincount(epoch["index"]).tolist() == [200] * 3
    assert 0.28 < epoch["mask"].any((1, 2, 3)).mean() < 0.38
    for row, name in itertools.product(range(600), fields):
        cells = tuple(slice(start, start + 4) for start in epoch["origin"][row])
        assert (epoch[name][row] == volumes[epoch["index"][row]][name][cells]).all()
