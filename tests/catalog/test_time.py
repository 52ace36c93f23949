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

MOVIE = {"dataset": "v", "axes": "ntxy"}


def write_trajectories(folder, shapes, **keys):
    """Write a file for each (number of trajectories, number of frames), and return a spec.

    In frame t of trajectory i, every value of `v` and the `clock` are 100 i + t. The `run` is i,
    and the `time` is t / 2. A window is 4 frames: `past` has the first two, and `next` the last.
    """
    first_run = 0
    for number, (count, length) in enumerate(shapes):
        runs = np.arange(first_run, first_run + count)
        clock = np.add.outer(100.0 * runs, np.arange(length))
        values = np.broadcast_to(clock[..., None, None], (count, length, 2, 2))
        datasets = {"v": values, "clock": clock, "run": runs, "time": np.arange(length) / 2}
        write(folder / f"{number}.h5", datasets)
        first_run += count
    fields = {"past": {**MOVIE, "frames": [0, 2]}, "next": {**MOVIE, "frames": 3}}
    return {"files": str(folder / "*.h5"), "fields": fields, **keys}


def first_frames(spec, split="train"):
    """Return 100 i + t for each sample, which begins at frame t of trajectory i."""
    return [int(sample["past"][0, 0, 0]) for sample in Samples(spec, split)]


def test_windows_are_numbered_by_trajectory_then_first_frame(tmp_path):
    spec = write_trajectories(tmp_path, [(2, 5), (1, 4), (1, 6)])
    assert first_frames(spec) == [0, 1, 100, 101, 200, 300, 301, 302]
    narrowed = {**spec, "region": {"t": [1, 5]}, "select": {"rows": [1, 3]}}
    assert first_frames(narrowed) == [101, 301]


def test_a_location_names_the_row_and_the_first_frame(tmp_path):
    spec = write_trajectories(tmp_path, [(2, 5), (1, 4), (1, 6)])
    location = Samples(spec).locate(3)
    assert (location.dataset, location.row, location.frame) == ("v", 1, 1)
    assert str(location).endswith("v, row 1, frame 1")
    distinct_locations = {Samples(spec).locate(index) for index in (2, 3, 3)}
    assert len(distinct_locations) == 2


def test_without_frames_a_trajectory_is_one_sample(tmp_path):
    spec = write_trajectories(tmp_path, [(2, 5), (1, 4)], fields={"x": MOVIE})
    with pytest.raises(DataError, match=r"1.h5: v .*4, 2, 2.*0.h5.*Add `frames`, or .*t: \[0, 4\]"):
        Samples(spec)

    spec["labels"] = {"y": {"dataset": "clock", "axes": "nt"}}
    last = Samples({**spec, "region": {"t": [0, 4, 2]}})[2]
    assert last["x"][:, 0, 0].tolist() == [200, 202]
    assert last["y"].tolist() == [200, 202]

    last = Samples({**spec, "region": {"t": 3}})[2]  # an index drops the time axis
    assert last["x"].tolist() == [[203, 203], [203, 203]]
    assert last["y"].tolist() == 203


def test_labels_follow_the_window(tmp_path, framework, engine):
    columns = [{"dataset": "clock", "axes": "nt"}, {"dataset": "run", "axes": "n"}, "time"]
    labels = {
        "run": {"dataset": "run"},
        "clock": {"dataset": "clock", "axes": "nt", "frames": 4},
        "times": {"dataset": "time", "axes": "t", "frames": [0, 3, 2], "normalize": {"scale": 2}},
        "all": {"dataset": columns, "axes": "t", "frames": [1, 3]},
    }
    spec = write_trajectories(tmp_path, [(3, 7), (2, 8)], labels=labels, region={"t": [1, 8]})
    spec["select"] = {"rows": [1, 2, 4]}
    epoch = one_epoch(framework, spec, 7, ["past", *labels], **engine)
    first_clock = epoch["past"][:, 0, 0, 0]
    assert sorted(first_clock) == [101, 102, 201, 202, 401, 402, 403]
    assert (epoch["run"] == first_clock // 100).all()
    assert (epoch["clock"] == first_clock + 4).all()
    assert np.array_equal(epoch["times"], first_clock[:, None] % 100 + [0, 2])
    clock = first_clock[:, None] + [1, 2]
    assert np.array_equal(epoch["all"], np.stack([clock, clock // 100, clock % 100 / 2], axis=-1))


def test_fractions_take_whole_trajectories(tmp_path):
    spec = write_trajectories(tmp_path, [(10, 6)], splits={"val": {"fraction": 0.3}})
    train_runs = {clock // 100 for clock in first_frames(spec, "train")}
    val_runs = {clock // 100 for clock in first_frames(spec, "val")}
    assert len(val_runs) == 3
    assert train_runs == set(range(10)) - val_runs
    assert len(Samples(spec, "val")) == 9


def test_keep_takes_whole_trajectories(tmp_path):
    label = {"dataset": "clock", "axes": "nt", "frames": 0, "keep": [100, 304]}
    spec = write_trajectories(tmp_path, [(10, 6)], labels={"y": label})
    with pytest.warns(UserWarning, match="only partly inside"):  # trajectory 3 reaches 305
        samples = list(Samples(spec))
    expected = [100, 101, 102, 200, 201, 202]
    assert [sample["past"][0, 0, 0] for sample in samples] == expected
    assert [sample["y"] for sample in samples] == expected


def test_short_trajectories_are_left_out_with_one_warning(tmp_path):
    shapes = [(2, 3), (1, 4), (3, 0), (1, 5)]
    spec = write_trajectories(tmp_path, shapes, labels={"y": {"dataset": "run"}})
    message = "5 of the 7 trajectories .* needs 4 .*0.h5, has 3"
    with pytest.warns(UserWarning, match=message) as caught:
        epoch = one_epoch("torch", spec, 2, ["past", "y"], train=False)
    assert len(caught) == 1
    assert epoch["y"].tolist() == [2, 6, 6]
    assert epoch["past"][:, 0, 0, 0].tolist() == [200, 600, 601]


def test_shards_deliver_each_window_once(tmp_path):
    spec = write_trajectories(tmp_path, [(2, 9), (3, 7)])
    delivered = []
    for shard in range(5):
        epoch = one_epoch("torch", spec, 2, ["next"], train=False, shard_id=shard, num_shards=5)
        last_frames = epoch["next"][epoch["valid"], 0, 0]
        delivered.extend(last_frames - 3)
    assert sorted(delivered) == first_frames(spec)


def test_a_state_resumes_only_with_the_same_frames(tmp_path):
    spec = write_trajectories(tmp_path, [(2, 9), (3, 7)])
    with Loader(spec, 4) as uninterrupted, Loader(spec, 4) as stopped, Loader(spec, 2) as resumed:
        before_stop = indices(itertools.islice(stopped, 2))
        state = json.loads(json.dumps(stopped.state_dict()))
        resumed.load_state_dict(state)
        assert before_stop + indices(resumed) == indices(uninterrupted)
    spec["fields"]["past"]["frames"] = [1, 3]
    with pytest.raises(SpecError, match="fields.past.frames"):
        Loader(spec, 4).load_state_dict(state)


def test_memory_does_not_grow_with_the_number_of_windows(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        dataset = file.create_dataset("v", (1000, 10_003, 2, 2), "f4", chunks=(1, 10_003, 2, 2))
        dataset[-1, -1] = 7
        file["time"] = np.arange(10_003)
    labels = {"time": {"dataset": "time", "axes": "t", "frames": 3}}
    spec = write_trajectories(tmp_path, [], labels=labels)

    tracemalloc.start()
    samples = Samples(spec)
    sample_count = len(samples)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert sample_count == 10**7
    assert peak_bytes < 2 * 10**6

    assert samples[-1]["next"].tolist() == [[7, 7], [7, 7]]
    assert samples[-1]["time"] == 10_002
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
    spec = write_trajectories(tmp_path, [(1, 5), (1, 6)])
    spec["fields"]["x"] = {**MOVIE, "frames": 0, **keys}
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
    spec = write_trajectories(tmp_path, [(1, 5), (1, 6)], **keys)
    with pytest.raises(SpecError, match=f"^{message}"):
        Samples(spec)


def test_datasets_of_one_trajectory_need_equal_lengths(tmp_path):
    path = write(tmp_path / "a.h5", {"u": np.ones((5, 2)), "v": np.ones((6, 2))})
    spec = Spec(files=path, fields={"x": {"dataset": ["u", "v"], "axes": "tx", "frames": 0}})
    with pytest.raises(DataError, match=r"v has shape \(6, 2\), but .*: u .* number of frames"):
        Samples(spec)
    assert len(Samples(spec.replace(region={"t": [0, 5]}))) == 5


@pytest.mark.parametrize("name", ["time", "clock"])
def test_a_label_as_long_as_a_trajectory_needs_its_axes(tmp_path, name):
    spec = write_trajectories(tmp_path, [(5, 5)], labels={"y": {"dataset": name}})
    with pytest.raises(SpecError, match="y.axes: .* has 5 frames, so it may run along time"):
        Samples(spec)


def test_a_mask_is_checked_only_where_it_is_delivered(tmp_path):
    values = np.ones((3, 4, 2), "f4")
    values[0, :, 1] = 0.5  # uint8 cannot hold this, but neither field takes channel 1 of frame 0
    mask = {"dataset": "v", "axes": "txc", "dtype": "uint8"}
    fields = {"a": {**mask, "channels": [0], "frames": [0, 2]}, "b": {**mask, "frames": [1, 3]}}
    [sample] = Samples({"files": write(tmp_path / "a.h5", {"v": values}), "fields": fields})
    assert (sample["a"] == 1).all()
    assert (sample["b"] == 1).all()


@pytest.mark.parametrize("shape, axes", [((3, 3), "cn"), ((3, 4), "cn"), ((3, 2, 3), "ccn")])
def test_a_label_table_with_its_samples_last(tmp_path, shape, axes):
    table = noise(shape, "f4")
    sample_count = shape[-1]
    path = write(tmp_path / "a.h5", {"v": noise((2, 2, sample_count), "f4"), "p": table})
    spec = Spec(files=path, fields={"x": {"dataset": "v", "axes": "xyn"}})
    with pytest.raises(SpecError, match=f"labels.y.* has shape .*`axes: {axes}`"):
        Samples(spec.replace(labels={"y": {"dataset": "p"}}))
    samples = Samples(spec.replace(labels={"y": {"dataset": "p", "axes": axes}}))
    assert np.array_equal([sample["y"] for sample in samples], np.moveaxis(table, -1, 0))


@pytest.mark.parametrize(
    "storage", [{}, {"chunks": (2, 3, 4), "compression": "gzip"}, {"shuffle": True}]
)
def test_an_hdf5_array_type_counts_as_the_last_axes(tmp_path, storage):
    values = noise((3, 5, 4, 2, 2), "f4")
    table = noise((3, 2), "f8")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("v", (3, 5, 4), np.dtype(("f4", (2, 2))), **storage)[...] = values
        file.create_dataset("p", (3,), np.dtype(("f8", (2,))))[...] = table
    spec = Spec(
        files=tmp_path / "a.h5",
        fields={"x": {"dataset": "v", "axes": "nxycc", "channels": [3, 0]}},
        labels={"y": {"dataset": "p"}},
        region={"x": [1, 5, 2]},
    )
    for row, sample in enumerate(Samples(spec)):
        assert np.array_equal(sample["x"], values[row, 1::2].reshape(2, 4, 4)[..., [3, 0]])
        assert np.array_equal(sample["y"], table[row].astype("f4"))
