"""Which time windows there are, their labels, and what is refused."""

import itertools
import json
import tracemalloc

import h5py
import numpy as np
import pytest
from support import indices, noise, one_epoch, write

from dali_cosmo import DataError, Samples, Spec, SpecError
from dali_cosmo.torch import Loader

FILMS = {"dataset": "v", "axes": "ntxy"}


def films(folder, shapes, **keys):
    """Every value of frame t of trajectory i, and its `clock`, is 100 i + t."""
    first = 0
    for number, (count, length) in enumerate(shapes):
        runs = np.arange(first, first + count)
        clock = np.add.outer(100.0 * runs, np.arange(length))
        values = np.broadcast_to(clock[..., None, None], (count, length, 2, 2))
        parts = {"v": values, "clock": clock, "run": runs, "time": np.arange(length) / 2}
        write(folder / f"{number}.h5", parts)
        first += count
    fields = {"past": {**FILMS, "frames": [0, 2]}, "next": {**FILMS, "frames": 3}}
    return {"files": str(folder / "*.h5"), "fields": fields, **keys}


def first_frames(spec, split="train"):
    return [int(sample["past"][0, 0, 0]) for sample in Samples(spec, split)]


def test_windows_are_numbered_by_trajectory_then_first_frame(tmp_path):
    spec = films(tmp_path, [(2, 5), (1, 4), (1, 6)])
    assert first_frames(spec) == [0, 1, 100, 101, 200, 300, 301, 302]
    where = Samples(spec).locate(3)
    assert (where.dataset, where.row, where.frame) == ("v", 1, 1) and str(where).endswith(
        "v, row 1, frame 1"
    )
    assert len({Samples(spec).locate(index) for index in (2, 3, 3)}) == 2
    assert first_frames({**spec, "region": {"t": [1, 5]}, "select": {"rows": [1, 3]}}) == [101, 301]


def test_without_frames_a_trajectory_is_one_sample(tmp_path):
    spec = films(tmp_path, [(2, 5), (1, 4)], fields={"x": FILMS})
    with pytest.raises(DataError, match=r"1.h5: v .*4, 2, 2.*0.h5.*Add `frames`, or .*t: \[0, 4\]"):
        Samples(spec)
    spec["labels"] = {"y": {"dataset": "clock", "axes": "nt"}}
    last = Samples({**spec, "region": {"t": [0, 4, 2]}})[2]
    assert last["x"][:, 0, 0].tolist() == last["y"].tolist() == [200, 202]
    last = Samples({**spec, "region": {"t": 3}})[2]
    assert last["x"].tolist() == [[203] * 2] * 2 and last["y"].tolist() == 203


def test_labels_follow_the_window(tmp_path, framework, engine):
    both = [{"dataset": "clock", "axes": "nt"}, {"dataset": "run", "axes": "n"}, "time"]
    labels = {
        "run": {"dataset": "run"},
        "clock": {"dataset": "clock", "axes": "nt", "frames": 4},
        "times": {"dataset": "time", "axes": "t", "frames": [0, 3, 2], "normalize": {"scale": 2}},
        "all": {"dataset": both, "axes": "t", "frames": [1, 3]},
    }
    spec = films(tmp_path, [(3, 7), (2, 8)], labels=labels, region={"t": [1, 8]})
    spec["select"] = {"rows": [1, 2, 4]}
    out = one_epoch(framework, spec, 7, ["past", *labels], **engine)
    first = out["past"][:, 0, 0, 0]
    assert sorted(first) == [101, 102, 201, 202, 401, 402, 403]
    assert (out["run"] == first // 100).all() and (out["clock"] == first + 4).all()
    assert np.array_equal(out["times"], first[:, None] % 100 + [0, 2])
    clock = first[:, None] + [1, 2]
    assert np.array_equal(out["all"], np.stack([clock, clock // 100, clock % 100 / 2], -1))


def test_splits_and_keep_take_whole_trajectories(tmp_path):
    spec = films(tmp_path, [(10, 6)], splits={"val": {"fraction": 0.3}})
    train, val = ({first // 100 for first in first_frames(spec, s)} for s in ("train", "val"))
    assert len(val) == 3 and train == set(range(10)) - val and len(Samples(spec, "val")) == 9
    label = {"dataset": "clock", "axes": "nt", "frames": 0, "keep": [100, 304]}
    kept = {**spec, "splits": None, "labels": {"y": label}}
    assert [sample["y"] for sample in Samples(kept)] == first_frames(kept)
    assert first_frames(kept) == [100, 101, 102, 200, 201, 202]


def test_short_trajectories_are_left_out_with_one_warning(tmp_path):
    spec = films(tmp_path, [(2, 3), (1, 4), (3, 0), (1, 5)], labels={"y": {"dataset": "run"}})
    with pytest.warns(
        UserWarning, match="5 of the 7 trajectories .* needs 4 .*0.h5, has 3"
    ) as seen:
        out = one_epoch("torch", spec, 2, ["past", "y"], train=False)
    assert len(seen) == 1 and out["y"].tolist() == [2, 6, 6]
    assert out["past"][:, 0, 0, 0].tolist() == [200, 600, 601]


def test_shards_and_resume(tmp_path):
    spec = films(tmp_path, [(2, 9), (3, 7)])
    shards = [
        one_epoch("torch", spec, 2, ["next"], train=False, shard_id=shard, num_shards=5)
        for shard in range(5)
    ]
    seen = np.concatenate([out["next"][out["valid"], 0, 0] for out in shards])
    assert sorted(seen - 3) == first_frames(spec)
    with Loader(spec, 4) as whole, Loader(spec, 4) as first, Loader(spec, 2) as second:
        before = indices(itertools.islice(first, 2))
        second.load_state_dict(state := json.loads(json.dumps(first.state_dict())))
        assert before + indices(second) == indices(whole)
    spec["fields"]["past"]["frames"] = [1, 3]
    with pytest.raises(SpecError, match="fields.past.frames"):
        Loader(spec, 4).load_state_dict(state)


def test_ten_million_windows_take_no_row_each(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("v", (1000, 10_003, 2, 2), "f4", chunks=(1, 10_003, 2, 2))[-1, -1] = 7
        file["time"] = np.arange(10_003)
    spec = films(tmp_path, [], labels={"time": {"dataset": "time", "axes": "t", "frames": 3}})
    tracemalloc.start()
    samples = Samples(spec)
    count, peak = len(samples), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 10**7 and peak < 2 * 10**6
    assert samples[-1]["next"].tolist() == [[7, 7]] * 2 and samples[-1]["time"] == 10_002
    with Loader(spec, 64) as loader:
        batch = next(iter(loader))
    assert (batch["time"] == batch["index"] % 10_000 + 3).all()


@pytest.mark.parametrize(
    "keys, message",
    [
        ({"frames": [2, 7]}, r"x.frames: \[2, 7\] needs 7 frames.* has 6. Use earlier"),
        ({"frames": None}, "x.frames: is missing, but fields.past has `frames: .0, 2.`.* Give"),
        ({"frames": [3, 1]}, r"x.frames: \[3, 1\] is empty"),
        ({"frames": [0, 1, 2]}, r"x.frames: .* frame 0 alone.* as in \[0, 3\]"),
        ({"frames": -1}, "x.frames: -1 must count from a window's first frame"),
        ({"axes": "ncxy"}, "x.frames: 0 needs a time axis. Put t in `axes`"),
        ({"tensors": [0, 1, 2]}, r"x.tensors: \[0, 1, 2\] is not D x D .* List 4 or 9"),
        ({"vectors": [0]}, r"x.vectors: \[0\] needs one channel for each .* List 2 or 3"),
        ({"vectors": [0, 1], "tensors": [1, 2, 3, 4]}, "x.tensors: a channel stands twice"),
        ({"layout": "txy"}, "x.layout: 'txy' must hold the delivered axes xy"),
        ({"frames": [0, 1], "layout": "xy"}, "x.layout: 'xy' must hold the delivered axes txy"),
        ({"axes": "ntcxyc"}, "x.axes: 'ntcxyc' is not a row of axes.* cc for a tensor"),
        ({"axes": "ntxyccc"}, "x.axes: 'ntxyccc' is not a row of axes"),
        ({"axes": None}, "x.axes: this key is required"),
        ({"dataset": ["v", {"dataset": "v", "axis": "nxy"}]}, "x.dataset: .*Did you mean 'axes'"),
        (
            {"dataset": ["v", {"dataset": "clock", "axes": "nx"}]},
            "x.dataset: clock .* 5 cells on x",
        ),
    ],
)
def test_fields_that_cannot_work(tmp_path, keys, message):
    spec = films(tmp_path, [(1, 5), (1, 6)])
    spec["fields"]["x"] = {**FILMS, "frames": 0, **keys}
    with pytest.raises(SpecError, match=f"^fields.{message}"):
        Samples(spec)


@pytest.mark.parametrize(
    "keys, message",
    [
        ({"symmetry": {"flip": "txy"}}, "symmetry.flip: 'txy' has t, but time is never.* Drop it"),
        ({"symmetry": {"permute": "tx"}}, "symmetry.permute: 'tx' has t"),
        ({"periodic": "t"}, "periodic: 't' has t"),
        ({"crop": {"t": 2}}, "crop: has t, .*`frames` cuts windows"),
        ({"region": {"t": 1}}, "region.t: 1 drops time, but fields.past has `frames"),
        ({"region": {"t": [0, 7]}}, r"region.t: \[0, 7\] reaches past the 6 frames of v in .*1.h5"),
        ({"region": {"t": [3, 6]}}, "fields.next.frames: 3 needs 4 frames.* 3 in the region"),
        ({"select": {"first": 3}}, "select.first: asks for 3, but there are 2 trajectories"),
        ({"labels": {"y": {"dataset": "time", "axes": "t"}}}, "labels.y.frames: is missing"),
        ({"labels": {"y": {"dataset": "time"}}}, r"labels.y.axes: .*\(5,\).* `axes: t`"),
        ({"labels": {"y": {"dataset": "run", "axes": "nc"}}}, "labels.y.axes: .*names 2 axes"),
        (
            {"labels": {"y": {"dataset": "run", "axes": "t", "frames": 0}}},
            r"labels.y.axes: .*run has shape \(1,\), but the fields have 5 frames",
        ),
    ],
)
def test_specs_that_cannot_work(tmp_path, keys, message):
    with pytest.raises(SpecError, match=f"^{message}"):
        Samples(films(tmp_path, [(1, 5), (1, 6)], **keys))


def test_datasets_of_one_trajectory_need_equal_lengths(tmp_path):
    path = write(tmp_path / "a.h5", {"u": np.ones((5, 2)), "v": np.ones((6, 2))})
    spec = Spec(files=path, fields={"x": {"dataset": ["u", "v"], "axes": "tx", "frames": 0}})
    with pytest.raises(DataError, match=r"v has shape \(6, 2\), but .*: u .* number of frames"):
        Samples(spec)
    assert len(Samples(spec.replace(region={"t": [0, 5]}))) == 5


@pytest.mark.parametrize("name", ["time", "clock"])
def test_a_label_as_long_as_a_trajectory_needs_its_axes(tmp_path, name):
    with pytest.raises(SpecError, match="y.axes: .* has 5 frames, so it may run along time"):
        Samples(films(tmp_path, [(5, 5)], labels={"y": {"dataset": name}}))


def test_a_mask_is_checked_only_where_it_is_delivered(tmp_path):
    values = np.ones((3, 4, 2), "f4")
    values[0, :, 1] = 0.5
    mask = {"dataset": "v", "axes": "txc", "dtype": "uint8"}
    fields = {"a": {**mask, "channels": [0], "frames": [0, 2]}, "b": {**mask, "frames": [1, 3]}}
    [sample] = Samples({"files": write(tmp_path / "a.h5", {"v": values}), "fields": fields})
    assert (sample["a"] == 1).all() and (sample["b"] == 1).all()


@pytest.mark.parametrize("shape, axes", [((3, 3), "cn"), ((3, 4), "cn"), ((3, 2, 3), "ccn")])
def test_a_label_table_with_its_samples_last(tmp_path, shape, axes):
    table, count = noise(shape, "f4"), shape[-1]
    path = write(tmp_path / "a.h5", {"v": noise((2, 2, count), "f4"), "p": table})
    spec = Spec(files=path, fields={"x": {"dataset": "v", "axes": "xyn"}})
    with pytest.raises(SpecError, match=f"labels.y.* has shape .*`axes: {axes}`"):
        Samples(spec.replace(labels={"y": {"dataset": "p"}}))
    samples = Samples(spec.replace(labels={"y": {"dataset": "p", "axes": axes}}))
    assert np.array_equal([sample["y"] for sample in samples], np.moveaxis(table, -1, 0))


@pytest.mark.parametrize(
    "storage", [{}, {"chunks": (2, 3, 4), "compression": "gzip"}, {"shuffle": True}]
)
def test_an_array_type_is_a_last_axis(tmp_path, storage):
    values, table = noise((3, 5, 4, 2, 2), "f4"), noise((3, 2), "f8")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("v", (3, 5, 4), np.dtype(("f4", (2, 2))), **storage)[...] = values
        file.create_dataset("p", (3,), np.dtype(("f8", (2,))))[...] = table
    field = {"dataset": "v", "axes": "nxycc", "channels": [3, 0]}
    spec = Spec(files=tmp_path / "a.h5", fields={"x": field}, labels={"y": {"dataset": "p"}})
    for row, sample in enumerate(Samples(spec.replace(region={"x": [1, 5, 2]}))):
        assert np.array_equal(sample["x"], values[row, 1::2].reshape(2, 4, 4)[..., [3, 0]])
        assert np.array_equal(sample["y"], table[row].astype("f4"))
