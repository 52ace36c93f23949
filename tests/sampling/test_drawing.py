"""Unequal grids, weights and focus: which samples are drawn, and where they are cropped."""

import ast
import collections
import itertools
import pickle

import h5py
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import damage_chunk, noise, numbered_shards, one_epoch, python_command, start, write

from dali_cosmo import DataError, Samples, Spec, SpecError
from dali_cosmo._read.focus import search as targets
from dali_cosmo._sampling.visits import Visits
from dali_cosmo.torch import Loader

SHAPES = [(4, 4), (9, 4), (8, 13)]  # 1, 2 and 6 whole crops


@pytest.fixture
def volumes(tmp_path):
    for number, shape in enumerate(SHAPES):
        values = np.full(shape, number, "f4")
        values[-1, 1] += 50 * (number > 0)
        write(tmp_path / f"{number}.h5", {"v": values, "rate": [3, 0, 1][number]})
    fields, labels = {"x": {"dataset": "v", "axes": "xy"}}, {"rate": {"dataset": "rate"}}
    return {"files": f"{tmp_path}/*.h5", "fields": fields, "labels": labels, "crop": 4}


def drawn(spec, batch_size=1, **options):
    return one_epoch("torch", spec, batch_size, ["x"], device="cpu", **options)


def rows_of(batches):
    return [tuple(row) for each in batches for row in torch.column_stack(each).tolist()]


def test_unequal_samples_are_visited_as_often_as_crops_fit(volumes):
    assert np.bincount(drawn(volumes)["index"]).tolist() == [1, 2, 6]
    epoch = drawn(volumes | {"epoch_size": 1800}, 100)
    assert np.bincount(epoch["index"]).tolist() == [200, 400, 1200]
    for number, shape in enumerate(SHAPES):
        corners = set(map(tuple, epoch["origin"][epoch["index"] == number].tolist()))
        assert corners == set(itertools.product(*(range(size - 3) for size in shape)))


def test_evaluation_tiles_each_by_its_own_size_and_ignores_weights_and_focus(volumes):
    spec = volumes | {"weights": "rate", "focus": {"field": "x", "above": 1e9}}
    epoch = drawn(spec, 2, train=False)
    tiles = [(0, 0, 0), (1, 0, 0), (1, 4, 0), *itertools.product([2], [0, 4], [0, 4, 8])]
    assert list(map(tuple, np.column_stack([epoch["index"], epoch["origin"]]))) == tiles
    assert [sample["x"].shape for sample in Samples(spec)] == SHAPES


def test_a_sample_smaller_than_the_crop_is_named_unless_it_is_left_out(volumes):
    with pytest.raises(DataError, match=r"0.h5: v has 4 cells on x, fewer than the crop of 5"):
        Loader(volumes | {"crop": {"x": 5, "y": 4}}, 1)
    assert len(drawn(volumes | {"crop": {"x": 5, "y": 4}, "select": {"last": 2}})["x"]) == 4
    with pytest.raises(DataError, match=r"2.h5: v has shape \(8, 13\).*give a `crop`"):
        Loader(volumes | {"crop": {"x": 4}}, 1)


def test_stitch_asks_for_a_list_of_the_right_arrays(volumes):
    with Loader(volumes | {"tiles": "cover"}, 16, train=False) as loader:
        [batch] = loader
        with pytest.raises(SpecError, match="must be a list"):
            loader.stitch(np.zeros((3, 9, 13)), batch["x"], batch, like="x")
        with pytest.raises(SpecError, match=r"`out\[1\]` has shape \(4, 4\), but needs \(9, 4\)"):
            loader.stitch([np.zeros((4, 4))] * 3, batch["x"], batch, like="x")


def test_a_stand_in_may_be_smaller_than_the_sample_it_replaces(volumes, tmp_path):
    path = write(tmp_path / "2.h5", {"v": noise((40, 40), "f4")}, chunks=(40, 40), fletcher32=True)
    damage_chunk(path, "v", 0)
    spec = volumes | {"labels": None, "focus": {"field": "x", "above": 9, "chance": 0.5}}
    epoch = drawn(spec, 10, skip_errors=1)
    for x, index, (a, b) in zip(epoch["x"], epoch["index"], epoch["origin"], strict=True):
        assert index < 2 and (x == Samples(spec)[index]["x"][a : a + 4, b : b + 4]).all()
    with pytest.raises(DataError, match=r"2\.h5"):
        Loader(spec, 1)


weight = st.sampled_from([0, 1, 1e-300, 1e308]) | st.floats(0, 9)


@settings(max_examples=300)
@given(st.lists(weight, min_size=1, max_size=40).filter(any), st.integers(1, 300), st.integers(0))
def test_each_count_is_within_one_of_its_share(weights, size, secret):
    weights = np.array(weights)
    found = Visits(weights, size).samples(secret % 2**64, np.arange(size))
    counts, scaled = np.bincount(found, minlength=len(weights)), weights / weights.max()
    assert (abs(counts - size * scaled / scaled.sum()) < 1).all() and not counts[weights == 0].any()


def test_shares_hold_on_average_and_pick_no_pattern():
    weights = np.random.default_rng(0).random(37) ** 3
    visits = Visits(weights, 11)
    found = np.concatenate([visits.samples(epoch, np.arange(11)) for epoch in range(4000)])
    np.testing.assert_allclose(np.bincount(found) / 4000, 11 * weights / weights.sum(), atol=0.03)
    assert len(set(Visits(np.ones(1000), 100).samples(0, np.arange(100)) % 10)) == 10


@pytest.mark.parametrize("shuffle", ["global", "shard", False])
def test_weights_from_a_label_an_array_or_a_balance(shards, shuffle):
    def visits(**keys):
        options = {"shuffle": shuffle, "num_shards": 2}
        epochs = [drawn(shards | keys, 3, shard_id=shard, **options) for shard in range(2)]
        return np.bincount(np.concatenate([e["index"] for e in epochs]), minlength=13).tolist()

    assert visits(weights="y", epoch_size=78) == list(range(13))
    given = torch.arange(13).flip(0)
    assert visits(weights="y", splits={"train": {"weights": given}}, epoch_size=78) == [*given]
    shards["labels"]["y"]["bin"] = {"width": 10}
    assert visits(weights={"balance": "y"}, epoch_size=60) == [3] * 10 + [10] * 3


def test_an_array_of_weights_is_copied_saved_and_part_of_the_state(shards, tmp_path):
    spec = Spec(**shards, weights=(given := np.arange(13.0)))
    given[:] = 1
    spec.save(tmp_path / "spec.yaml")
    assert spec == Spec.load(tmp_path / "spec.yaml") == pickle.loads(pickle.dumps(spec))
    assert spec.to_dict()["weights"] == list(range(13)) and "<13 numbers>" in repr(spec)
    with pytest.raises(SpecError, match="weights was"):
        Loader(spec.replace(weights=given), 1).load_state_dict(Loader(spec, 1).state_dict())


@pytest.mark.parametrize(
    ("weights", "steps", "message"),
    [
        ([1, -1], [], "sample 1 has the weight -1"),
        (np.array([1, 2, np.nan]), [], "sample 2 has the weight nan"),
        ([np.inf], [], "finite"),
        ([0] * 13, [], "all are 0"),
        ([1] * 12, [], "has 12 numbers, but train has 13 samples"),
        ([[1], [2, 3]], [], "one number for each"),
        ({"balanced": "y"}, [], "{balance: label}"),
        ("x", [], "'x' is no label"),
        ("y", [{"scale": -1}], r"y is -1.0 for sample 1, in .*rec0.h5"),
        ("y", ["log"], "y is -inf for sample 0"),
        ("y", [{"clip": [-1, 0]}], "all are 0"),
        ({"balance": "y"}, [{"scale": -1}, "log"], "y is nan for sample 1.*needs a class"),
    ],
)
def test_bad_weights(shards, weights, steps, message):
    shards["labels"]["y"]["normalize"] = steps
    with pytest.raises(SpecError, match=message):
        Loader(shards | {"weights": weights}, 1)


def halos(folder, cells, side=40, **storage):
    values = np.zeros((2, side, side, 3), "i2")
    values[..., 2] = 999  # in a channel that is not delivered
    for x, y, channel in cells:
        values[0, x, y, channel] = 300
    with h5py.File(folder / "box.h5", "w") as file:
        file.create_dataset("v", data=values, **storage).attrs["scale_factor"] = 0.5
    field = {"dataset": "v", "axes": "nxyc", "channels": [1, 0], "normalize": [{"scale": 9}]}
    focus = {"field": "x", "above": 149, "chance": 0.3}
    return {"files": folder / "box.h5", "fields": {"x": field}, "crop": 3, "focus": focus}


@pytest.mark.parametrize("periodic", ["", "xy"])
def test_a_share_of_crops_holds_a_target_in_any_of_its_cells(tmp_path, periodic):
    spec = halos(tmp_path, [(0, 39, 0), (20, 20, 1)]) | {"epoch_size": 8000, "periodic": periodic}
    epoch, plain = drawn(spec, 500), drawn(spec | {"focus": None}, 500)
    is_moved = (epoch["origin"] != plain["origin"]).any(1)
    assert (epoch["index"] == plain["index"]).all() and not is_moved[epoch["index"] == 1].any()
    assert abs(is_moved.sum() / 4000 - 0.3) < 0.03 and epoch["x"][is_moved].any((1, 2, 3)).all()
    corners = collections.Counter(map(tuple, epoch["origin"][is_moved].tolist()))
    at_edge = itertools.product([38, 39, 0], [37, 38, 39]) if periodic else [(0, 37)]
    assert corners.keys() == {*at_edge, *itertools.product([18, 19, 20], repeat=2)}
    with pytest.raises(SpecError, match="no sample of train has a cell of x above 150"):
        Loader(spec | {"focus": {"field": "x", "above": 150}}, 1)
    spec["fields"]["x"]["unpack"] = False
    with pytest.raises(SpecError, match="no sample"):
        Loader(spec | {"focus": {"field": "x", "above": 1e9}}, 1)


def test_a_target_counts_only_in_the_fields_own_frames_and_cells(tmp_path):
    values = np.zeros((5, 32), "f4")
    values[0, 4], values[3, 21] = 1, 1
    path = write(tmp_path / "run.h5", {"fine": values, "coarse": values[:, ::2]})
    fields = {
        "coarse": {"dataset": "coarse", "axes": "tx", "frames": 0},
        "x": {"dataset": "fine", "axes": "tx", "frames": 1, "resolution": 2},
    }
    spec = {"files": path, "fields": fields, "crop": 1, "focus": {"field": "x", "above": 0}}
    epoch = drawn(spec | {"region": {"x": [1, None]}, "frame_steps": [1, 3]})
    held = epoch["x"].any(1)
    assert held.tolist() == np.isin(epoch["index"], [2, 4]).tolist()
    with pytest.raises(SpecError, match="no sample"):  # frame 0 is in no window of x
        Loader(spec | {"region": {"t": [0, 3]}}, 1)


@pytest.mark.parametrize("dtype", ["f2", ">f4", "f8", "u1", "i2", "u8", "?"])
@pytest.mark.parametrize(("axes", "storage"), [("cyx", {}), ("xyc", {"compression": "lzf"})])
def test_exactly_the_cells_above_are_found_in_any_type(tmp_path, dtype, axes, storage):
    random = np.random.default_rng(0)
    choices = [-3, -0.0, 0, 0.1, 1, 2, np.nan, -np.nan, np.inf] if "f" in dtype else [0, 0, 1, 2]
    values = random.choice(choices, (2, 37, 70)).astype(dtype)
    path = write(tmp_path / "a.h5", {"v": np.einsum(f"cyx->{axes}", values)}, **storage)
    spec = {"files": path, "fields": {"x": {"dataset": "v", "axes": axes}}, "crop": 2}
    for above in (-1e30, -1, -0.0, 0.1, 0.5):
        with Loader(spec | {"focus": {"field": "x", "above": above}}, 1) as loader:
            found = loader._config.plan.focus.targets.cells
        exact = np.array(above).astype(dtype) if "f" in dtype and above > 0 else above
        assert sorted(found) == np.flatnonzero((values.astype("f8") > exact).any(0).T).tolist()


def test_the_summary_is_bounded_even_and_the_same_however_it_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr(targets, "_MOST_KEPT", 512)

    def kept(**storage):
        spec = halos(tmp_path, itertools.product(range(60), range(50), [0]), 100, **storage)
        with Loader(spec, 1) as loader:
            return loader._config.plan.focus.targets.cells

    x, y = np.divmod(cells := kept(), 100)
    assert 200 < len(cells) <= 256 and x.max() < 60 and y.max() < 50
    assert np.histogram2d(x, y, 2)[0].min() > 40
    monkeypatch.setattr(targets, "_BLOCK_VALUES", 200)
    monkeypatch.setattr(targets, "_LEAST_LOT_VALUES", 1000)
    assert (kept(chunks=(1, 7, 9, 3), compression="gzip") == cells).all()


def test_targets_are_found_once_and_again_when_the_file_changes(tmp_path, monkeypatch):
    spec = halos(tmp_path, [(5, 5, 0)])
    before = drawn(spec)["origin"]
    with monkeypatch.context() as patched:
        patched.setattr(targets._Scan, "_of_lot", None)
        assert (drawn(spec)["origin"] == before).all()
    halos(tmp_path, [(30, 30, 0)])
    assert drawn(spec)["x"].any((1, 2, 3)).mean() > 0.1


def test_targets_of_a_field_that_is_repeated_are_found_again_on_another_grid(tmp_path):
    mask = write(tmp_path / "m.h5", {"m": np.diag(np.arange(16) == 9)})
    for depth in (8, 32):
        fields = {"u": {"dataset": "u", "axes": "xyz"}}
        fields["x"] = {"file": mask, "dataset": "m", "axes": "xy", "layout": "xyz"}
        spec = {
            "files": write(tmp_path / f"{depth}.h5", {"u": np.ones((16, 16, depth))}),
            "fields": fields,
        }
        assert (
            drawn(spec | {"crop": 4, "focus": {"field": "x", "above": 0}})["x"].any((1, 2, 3)).all()
        )


def test_a_sample_of_weight_0_stands_in_for_none(tmp_path):
    spec = numbered_shards(tmp_path, [20], chunks=(1, 4, 4, 4), fletcher32=True)
    damage_chunk(tmp_path / "rec0.h5", "cube", 0)
    assert set(drawn(spec | {"weights": [1, 1] + [0] * 18}, skip_errors=1)["index"]) == {1}


@pytest.mark.slow
def test_ranks_share_the_scan(tmp_path):
    Spec(**halos(tmp_path, [(5, 5, 0)])).save(tmp_path / "spec.yaml")
    code = """
        import sys, time
        from dali_cosmo._read import targets
        from dali_cosmo.torch import Loader
        targets._BLOCK_VALUES = targets._LEAST_LOT_VALUES = 480
        scan, done = targets._Scan._of_lot, []
        def slowly(self, tasks, tally):
            done.extend((task.frames[0], task.corner[0]) for task in tasks), time.sleep(0.3)
            return scan(self, tasks, tally)
        targets._Scan._of_lot = slowly
        print(flush=True), input()
        Loader(sys.argv[1], 1, threads=1, device="cpu")
        print(done)
    """
    command = python_command(code, tmp_path / "spec.yaml")
    ranks = [start(command, XDG_CACHE_HOME=str(tmp_path / "cache")) for _ in range(2)]
    for rank in ranks:
        rank.stdout.readline()
    for rank in ranks:
        print(file=rank.stdin, flush=True)
    one, other = (ast.literal_eval(rank.communicate()[0]) for rank in ranks)
    assert one and other and sorted(one + other) == [*itertools.product([0, 1], range(0, 40, 6))]


@pytest.fixture
def everything(tmp_path):
    random = np.random.default_rng(0)
    for run, step in itertools.product(range(2), range(4)):
        write(tmp_path / f"{run}_{step}.h5", {"v": random.random((6 + 3 * run, 7))})
    return {
        "files": f"{tmp_path}/{{run}}_{{step}}.h5",
        "join": {"t": "step"},
        "fields": {"x": {"dataset": "v", "axes": "xy", "frames": [0, 2]}},
        "crop": 3,
        "frame_steps": [1, 2],
        "weights": {"balance": "frame_step"},
        "focus": {"field": "x", "above": 0.97, "chance": 0.5},
    }


@pytest.mark.parametrize("train", [True, False])
def test_the_same_batches_on_any_number_of_ranks_and_after_any_resume(everything, train):
    def loaders(count):
        options = {"outputs": ["valid", "index", "origin", "frame_step"], "num_shards": count}
        return [
            Loader(everything, 6 // count, shard_id=i, train=train, **options) for i in range(count)
        ]

    def joined(some):
        rows = rows_of(batch for step in zip(*some, strict=True) for batch in step)
        return [row for row in rows if row[0]]

    [alone], states, rows = loaders(1), [], []
    for batch in alone:
        rows += rows_of([batch])
        states.append((len(rows), alone.state_dict()))
    assert len(rows) == (48 if train else 50) and (train or len(set(rows)) == 50)
    three = loaders(3)
    assert joined(loaders(2)) == joined(three) == rows
    for done, state in states[:-1]:
        for loader in three:
            loader.load_state_dict(state)
        assert joined(three) == rows[done:]


@pytest.mark.parametrize(
    "change", [{"frame_steps": [2, 1]}, {"weights": None}, {"focus": {"field": "x", "above": 0.5}}]
)
def test_a_state_is_refused_after_a_change(everything, change):
    with pytest.raises(SpecError, match=f"{next(iter(change))} was"):
        Loader(everything | change, 1).load_state_dict(Loader(everything, 1).state_dict())


def test_a_state_is_refused_after_a_sample_has_grown(volumes, tmp_path):
    state = Loader(volumes, 1).state_dict()
    write(tmp_path / "1.h5", {"v": np.ones((10, 4)), "rate": 1})
    with pytest.raises(SpecError, match="extents on x was"):
        Loader(volumes, 1).load_state_dict(state)


def test_a_label_may_be_called_frame_step_where_there_are_none(tmp_path):
    spec = numbered_shards(tmp_path, [2])
    assert Samples(spec | {"labels": {"frame_step": {"dataset": "number"}}})[1]["frame_step"] == 1
