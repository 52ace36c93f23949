"""`focus` finds the targets, which are the cells above a number, and aims crops at them."""

import ast
import itertools

import h5py
import numpy as np
import pytest
from support import one_epoch, python_command, start, write

from dali_cosmo import Spec, SpecError
from dali_cosmo._loader.api.config import make_config
from dali_cosmo._read.focus import search
from dali_cosmo.torch import Loader


def draw_epoch(spec, batch_size=1):
    return one_epoch("torch", spec, batch_size, ["x"], device="cpu")


def find_targets(spec):
    """Give the targets that a loader keeps, as numbers of cells in C order."""
    return make_config(spec, 1, {"device": "cpu"}).plan.focus.targets.cells


def write_halos(folder, targets, side=40, **storage):
    """Write two packed samples. Only the first has targets, each at (x, y, channel)."""
    values = np.zeros((2, side, side, 3), "i2")
    values[..., 2] = 999  # in a channel that is not delivered
    for x, y, channel in targets:
        values[0, x, y, channel] = 300  # which unpacks to 150
    with h5py.File(folder / "box.h5", "w") as file:
        dataset = file.create_dataset("v", data=values, **storage)
        dataset.attrs["scale_factor"] = 0.5
    field = {"dataset": "v", "axes": "nxyc", "channels": [1, 0], "normalize": [{"scale": 9}]}
    focus = {"field": "x", "above": 149, "chance": 0.3}
    return {"files": folder / "box.h5", "fields": {"x": field}, "crop": 3, "focus": focus}


@pytest.mark.parametrize(
    ("periodic", "corners_at_edge"),
    [("", [(0, 37)]), ("xy", list(itertools.product([38, 39, 0], [37, 38, 39])))],
)
def test_a_share_of_crops_holds_a_target_in_any_of_its_cells(tmp_path, periodic, corners_at_edge):
    spec = write_halos(tmp_path, [(0, 39, 0), (20, 20, 1)])
    spec |= {"epoch_size": 8000, "periodic": periodic}
    aimed = draw_epoch(spec, 500)
    plain = draw_epoch(spec | {"focus": None}, 500)
    assert np.array_equal(aimed["index"], plain["index"])

    is_moved = (aimed["origin"] != plain["origin"]).any(axis=1)
    assert not is_moved[aimed["index"] == 1].any()
    assert abs(is_moved.sum() / 4000 - 0.3) < 0.03
    assert aimed["x"][is_moved].any(axis=(1, 2, 3)).all()
    corners = set(map(tuple, aimed["origin"][is_moved].tolist()))
    assert corners == {*corners_at_edge, *itertools.product([18, 19, 20], repeat=2)}


def test_a_number_that_no_cell_is_above_is_refused(tmp_path):
    spec = write_halos(tmp_path, [(0, 39, 0), (20, 20, 1)])
    with pytest.raises(SpecError, match="no sample of train has a cell of x above 150"):
        Loader(spec | {"focus": {"field": "x", "above": 150}}, 1)
    spec["fields"]["x"]["unpack"] = False
    with pytest.raises(SpecError, match="no sample"):
        Loader(spec | {"focus": {"field": "x", "above": 1e9}}, 1)


def test_a_target_counts_only_in_the_fields_own_frames_and_cells(tmp_path):
    values = np.zeros((5, 32), "f4")
    values[0, 4] = 1
    values[3, 21] = 1
    path = write(tmp_path / "run.h5", {"fine": values, "coarse": values[:, ::2]})
    fields = {
        "coarse": {"dataset": "coarse", "axes": "tx", "frames": 0},
        "x": {"dataset": "fine", "axes": "tx", "frames": 1, "resolution": 2},
    }
    spec = {"files": path, "fields": fields, "crop": 1, "focus": {"field": "x", "above": 0}}

    # Of the windows at step 1 and then at step 3, numbers 2 and 4 give frame 3 to x.
    epoch = draw_epoch(spec | {"region": {"x": [1, None]}, "frame_steps": [1, 3]})
    holds_target = epoch["x"].any(axis=1)
    assert holds_target.tolist() == np.isin(epoch["index"], [2, 4]).tolist()
    with pytest.raises(SpecError, match="no sample"):  # frame 0 is in no window of x
        Loader(spec | {"region": {"t": [0, 3]}}, 1)


@pytest.mark.parametrize("dtype", ["f2", ">f4", "f8", "u1", "i2", "u8", "?"])
@pytest.mark.parametrize(("axes", "storage"), [("cyx", {}), ("xyc", {"compression": "lzf"})])
def test_exactly_the_cells_above_are_found_in_any_type(tmp_path, dtype, axes, storage):
    is_float = np.dtype(dtype).kind == "f"
    choices = [-3, -0.0, 0, 0.1, 1, 2, np.nan, -np.nan, np.inf] if is_float else [0, 0, 1, 2]
    values = np.random.default_rng(0).choice(choices, (2, 37, 70)).astype(dtype)
    path = write(tmp_path / "a.h5", {"v": np.einsum(f"cyx->{axes}", values)}, **storage)
    spec = {"files": path, "fields": {"x": {"dataset": "v", "axes": axes}}, "crop": 2}
    for above in (-1e30, -1, -0.0, 0.1, 0.5):
        targets = find_targets(spec | {"focus": {"field": "x", "above": above}})
        threshold = above
        if is_float and above > 0:  # a stored 0.1 is not above 0.1
            threshold = np.array(above).astype(dtype)
        is_target = (values.astype("f8") > threshold).any(axis=0)
        assert sorted(targets) == np.flatnonzero(is_target.T).tolist()


def test_the_kept_targets_are_bounded_even_and_the_same_however_they_are_read(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(search, "_MAX_SLOTS", 512)
    many_targets = list(itertools.product(range(60), range(50), [0]))
    kept = find_targets(write_halos(tmp_path, many_targets, side=100))
    x, y = np.divmod(kept, 100)
    assert 200 < len(kept) <= 256
    assert x.max() < 60
    assert y.max() < 50
    counts_by_quarter, _, _ = np.histogram2d(x, y, bins=2)
    assert counts_by_quarter.min() > 40

    monkeypatch.setattr(search, "_VALUES_PER_STEP", 200)
    monkeypatch.setattr(search, "_MIN_VALUES_PER_LOT", 1000)
    chunked = write_halos(tmp_path, many_targets, side=100, chunks=(1, 7, 9, 3), compression="gzip")
    assert np.array_equal(find_targets(chunked), kept)


def test_targets_are_found_once_and_again_when_the_file_changes(tmp_path, monkeypatch):
    spec = write_halos(tmp_path, [(5, 5, 0)])
    corners = draw_epoch(spec)["origin"]
    with monkeypatch.context() as patch:
        patch.setattr(search.TargetSearch, "_search_lot", None)  # a second search would fail
        assert np.array_equal(draw_epoch(spec)["origin"], corners)
    write_halos(tmp_path, [(30, 30, 0)])
    assert draw_epoch(spec)["x"].any(axis=(1, 2, 3)).mean() > 0.1


def test_targets_of_a_field_that_is_repeated_are_found_again_on_another_grid(tmp_path):
    mask = write(tmp_path / "m.h5", {"m": np.diag(np.arange(16) == 9)})
    for depth in (8, 32):
        spec = {
            "files": write(tmp_path / f"{depth}.h5", {"u": np.ones((16, 16, depth))}),
            "fields": {
                "u": {"dataset": "u", "axes": "xyz"},
                "x": {"file": mask, "dataset": "m", "axes": "xy", "layout": "xyz"},
            },
            "crop": 4,
            "focus": {"field": "x", "above": 0},
        }
        assert draw_epoch(spec)["x"].any(axis=(1, 2, 3)).all()


@pytest.mark.slow
def test_ranks_share_the_search(tmp_path):
    Spec(**write_halos(tmp_path, [(5, 5, 0)])).save(tmp_path / "spec.yaml")
    code = """
        import sys, time
        from dali_cosmo._read.focus import search
        from dali_cosmo.torch import Loader

        search._VALUES_PER_STEP = 480
        search._MIN_VALUES_PER_LOT = 480
        search_quickly = search.TargetSearch._search_lot
        searched = []

        def search_slowly(self, tasks, tally):
            searched.extend((task.frames[0], task.corner[0]) for task in tasks)
            time.sleep(0.3)
            return search_quickly(self, tasks, tally)

        search.TargetSearch._search_lot = search_slowly
        print("ready", flush=True)
        input()  # so that both ranks begin together
        Loader(sys.argv[1], 1, threads=1, device="cpu")
        print(searched)
    """
    command = python_command(code, tmp_path / "spec.yaml")
    ranks = [start(command, XDG_CACHE_HOME=str(tmp_path / "cache")) for _ in range(2)]
    for rank in ranks:
        assert rank.stdout.readline(), rank.stderr.read()
    for rank in ranks:
        print(file=rank.stdin, flush=True)
    first_share, second_share = (ast.literal_eval(rank.communicate()[0]) for rank in ranks)
    assert first_share
    assert second_share
    assert sorted(first_share + second_share) == list(itertools.product([0, 1], range(0, 40, 6)))
