"""`views`, in training and in evaluation, and `undo_symmetry`."""

import numpy as np
import pytest
import reference
from on_gpu import IS_SIMULATED
from support import (
    ALL_48,
    DRAWS,
    as_numpy,
    close,
    damage_chunk,
    loader_class,
    noise,
    one_epoch,
    write,
)

from dali_cosmo import SpecError
from dali_cosmo.torch import Loader

BOXES = noise((6, 4, 6, 6, 6), "f4") - 50  # a density, and then a velocity
STANDARDIZE = {"standardize": {"mean": [1, 2, 3, 4], "std": [5, 6, 7, 8]}}


@pytest.fixture
def spec(tmp_path):
    path = write(tmp_path / "a.h5", {"v": BOXES}, chunks=(1, 4, 6, 6, 6), compression="gzip")
    field = {"dataset": "v", "axes": "ncxyz", "vectors": [[1, 2, 3]]}
    return {"files": path, "fields": {"x": field}, "symmetry": ALL_48}


def check_rows(epoch, size=6, steps=()):
    draws = zip(epoch["index"], epoch["origin"], epoch["symmetry"], strict=True)
    for row, (index, origin, matrix) in zip(epoch["x"], draws, strict=True):
        crop = reference.cut(BOXES[index], origin, [size] * 3)
        turned = reference.apply_symmetry(crop, matrix, vectors=[[1, 2, 3]])
        close(row, reference.normalize(turned, steps), atol=1e-5)


def count_distinct(*columns):
    rows = np.hstack([column.reshape(len(column), -1) for column in columns])
    return len(np.unique(rows, axis=0))


@pytest.mark.parametrize("crop", [None, 3])
def test_each_visit_fills_neighbouring_rows_with_draws_of_their_own(spec, framework, engine, crop):
    spec |= {"crop": crop, "epoch_size": 12}
    epoch = one_epoch(framework, spec, 6, ["x"], views=3, **engine)
    check_rows(epoch, crop or 6)
    plain = one_epoch("torch", spec, 2, ["x"], device="cpu")
    np.testing.assert_array_equal(epoch["index"], plain["index"].repeat(3))
    np.testing.assert_array_equal(epoch["x"][::3], plain["x"])
    assert count_distinct(epoch["index"], epoch["symmetry"]) > 30
    if crop:
        assert count_distinct(epoch["index"], epoch["origin"]) > 30


@pytest.mark.parametrize("layout", ["cxyz", "xyzc"])
def test_views_of_a_field_that_would_only_be_copied(tmp_path, engine, layout):
    stored = np.einsum(f"ncxyz->n{layout}", BOXES)
    field = {"dataset": "v", "axes": f"n{layout}"}
    spec = {"files": write(tmp_path / "a.h5", {"v": stored}), "fields": {"x": field}}
    spec["fields"]["y"] = field | {"layout": "cxyz", "channels": [2, 0]}
    for names in (["x"], ["x", "y"]):
        epoch = one_epoch("torch", spec, 4, names, views=2, **engine)
        np.testing.assert_array_equal(epoch["x"], stored[epoch["index"]])
    np.testing.assert_array_equal(epoch["y"], BOXES[epoch["index"]][:, [2, 0]])


@pytest.mark.parametrize("batch_size", [96, 18])
def test_evaluation_has_each_tile_once_under_each_symmetry(spec, framework, engine, batch_size):
    spec |= {"crop": {"x": 3, "y": 3, "z": 3}, "region": {"y": [0, 3], "z": [0, 3]}}
    spec["select"] = {"first": 2}
    spec["fields"]["x"]["normalize"] = ["symlog"]
    epoch = one_epoch(framework, spec, batch_size, ["x"], views="all", train=False, **engine)
    check_rows(epoch, 3, ["symlog"])
    assert epoch["index"].tolist() == [0] * 96 + [1] * 96
    assert count_distinct(epoch["index"], epoch["origin"], epoch["symmetry"]) == 2 * 2 * 48
    assert (epoch["symmetry"][::48] == np.eye(3)).all()


@pytest.mark.parametrize("shuffle", ["global", "shard"])
@pytest.mark.parametrize("batch_size", [96, 48, 20])
def test_ranks_share_an_evaluation_and_keep_a_samples_views_together(spec, shuffle, batch_size):
    options = {"views": "all", "train": False, "device": "cpu", "shuffle": shuffle, "num_shards": 4}
    shards = [one_epoch("torch", spec, batch_size, [], shard_id=n, **options) for n in range(4)]
    index, symmetry, valid = (
        np.concatenate([shard[name] for shard in shards]) for name in ("index", "symmetry", "valid")
    )
    assert valid.sum() == count_distinct(index[valid], symmetry[valid]) == 6 * 48
    if batch_size % 48 == 0:
        assert not np.ptp(index.reshape(-1, 48), axis=1).any()


@pytest.mark.parametrize("options", [{"views": 2}, {"views": "all", "train": False}], ids=str)
def test_any_number_of_ranks_and_a_resume_give_the_same_rows(spec, options):
    spec |= {"crop": 3, "symmetry": {"flip": "x"}}
    options = options | {"device": "cpu", "outputs": ["x"]}
    whole = Loader(spec, 8, **options)
    batches = iter(whole)
    next(batches)
    next(batches)
    state = whole.state_dict()
    ranks = [Loader(spec, 4, shard_id=n, num_shards=2, **options) for n in range(2)]
    for loader in ranks:
        loader.load_state_dict(state)
    for [x], [first], [second] in zip(batches, *ranks, strict=True):
        np.testing.assert_array_equal(x, np.concatenate([first, second]))
    with pytest.raises(SpecError, match="views was .* and is now not set"):
        Loader(spec, 8, **options | {"views": 1}).load_state_dict(state)


@pytest.mark.parametrize("mmap", [True, False])
@pytest.mark.parametrize(
    ("crop", "options"),
    [(None, {"views": "all", "train": False}), (None, {"views": 48}), (5, {"views": 48})],
)
def test_a_samples_bytes_are_read_once_for_all_its_views(spec, engine, mmap, crop, options):
    with Loader(
        spec | {"crop": crop}, 48, mmap=mmap, cache=None, prefetch=0, **options, **engine
    ) as loader:
        assert len(list(loader)) == 6
        batches_read_ahead = 0 if engine == {"engine": "fused", "device": "cpu"} else 5
        assert loader.stats()["bytes_decoded"] <= (6 + batches_read_ahead) * BOXES[0].nbytes


def test_views_with_slabs_a_buffer_and_dropout(spec):
    spec |= {"crop": 4, "epoch_size": 24, "labels": {"y": {"dataset": "v", "dropout": 0.5}}}
    options = {"views": 2, "device": "cpu", "shuffle_buffer": 3 * BOXES[0].nbytes, "num_shards": 1}
    epoch = one_epoch("torch", spec, 4, ["x", "y"], **options)
    check_rows(epoch, 4)
    assert (epoch["index"][::2] == epoch["index"][1::2]).all()
    is_dropped = ~epoch["y"].reshape(48, -1).any(axis=1)
    assert (is_dropped[::2] != is_dropped[1::2]).any()
    for more in ({}, {"views": "all", "train": False}):
        whole = one_epoch("torch", spec, 4, ["x"], **options | more)
        slab = one_epoch("torch", spec, 4, ["x"], slab=("y", 1, 2), **options | more)
        np.testing.assert_array_equal(slab["x"], whole["x"][:, :, :, 2:])


@pytest.mark.parametrize("crop", [None, 4])
def test_an_unreadable_sample_is_replaced_in_all_its_views(spec, crop):
    damage_chunk(spec["files"], "v", 2)
    epoch = one_epoch(
        "torch", spec | {"crop": crop}, 6, ["x"], views=3, skip_errors=1, device="cpu"
    )
    check_rows(epoch, crop or 6)
    assert 2 not in epoch["index"]
    assert not np.ptp(epoch["index"].reshape(-1, 3), axis=1).any()
    assert sorted(epoch["valid"].reshape(-1, 3).sum(axis=1)) == [0, 3, 3, 3, 3, 3]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"views": 3}, "4 rows cannot hold 3 views"),
        ({"views": "all"}, "'all' is for evaluation"),
        ({"views": 2, "train": False}, "are for training"),
        ({"views": 0}, "no number of views"),
        ({"views": True}, "no number of views"),
        ({"views": "ALL"}, "no number of views"),
    ],
)
def test_views_that_cannot_work(spec, options, message):
    with pytest.raises(SpecError, match=message):
        Loader(spec, 4, **options)


# undo_symmetry


@pytest.mark.parametrize("layout", ["cxyz", "zxyc"])
def test_undoing_gives_the_stored_orientation_in_the_same_kind_of_array(
    spec, framework, device, layout
):
    if device == "gpu" and IS_SIMULATED:
        pytest.skip("the simulation runs only DALI's kernels, and not the frameworks'")
    steps = ["asinh", STANDARDIZE]
    spec["fields"]["x"] |= {"layout": layout, "normalize": steps}
    spec["select"] = {"first": 1}
    options = {"views": "all", "train": False, "device": device, "outputs": [["x"], *DRAWS]}
    expected = reference.arrange(reference.normalize(BOXES[0], steps), "cxyz", layout)
    with loader_class(framework)(spec, 48, **options) as loader:
        [batch] = loader
        [x] = batch[0]
        for values in (x, as_numpy(x)):
            undone = loader.undo_symmetry(values, batch, "x")
            assert type(undone) is type(values)
            assert undone.dtype == values.dtype
            assert str(undone.device) == str(values.device)
            close(as_numpy(undone), np.stack([expected] * 48), atol=1e-6)


def test_undoing_tensors_spin_2_and_pseudoscalars_in_training(tmp_path):
    maps = noise((4, 3, 9, 5, 5), "f4")
    field = {"dataset": "v", "axes": "ntcxy", "layout": "tcyx", "channels": list(range(9))[::-1]}
    field |= {
        "tensors": [[0, 1, 2, 3]],
        "spin2": [[5, 4]],
        "pseudoscalars": [6],
        "vectors": [[7, 8]],
    }
    spec = {
        "files": write(tmp_path / "a.h5", {"v": maps}),
        "fields": {"x": field},
        "symmetry": {"flip": "xy", "permute": "xy"},
        "epoch_size": 32,
    }
    loader = Loader(spec, 32, device="cpu", outputs=["x", "index", "symmetry"])
    [batch] = loader
    x = batch[0].requires_grad_()
    undone = loader.undo_symmetry(x, batch, "x")
    np.testing.assert_array_equal(undone.detach(), maps[batch[1]][:, :, ::-1].swapaxes(3, 4))
    undone.square().sum().backward()
    np.testing.assert_array_equal(x.grad, 2 * x.detach())


def test_undoing_passes_over_filled_gaps(spec):
    steps = [{"standardize": {"mean": 0.5, "std": 2}}, {"fill_nan": 0}]
    spec["fields"]["x"]["normalize"] = steps
    loader = Loader(spec, 48, views="all", train=False, device="cpu")
    batch = next(iter(loader))
    undone = loader.undo_symmetry(batch["x"], batch, "x")
    close(undone.numpy(), np.stack([(BOXES[0] - 0.5) / 2] * 48), atol=1e-5)


def test_undoing_while_jax_traces_says_to_do_it_outside(spec):
    jax = pytest.importorskip("jax")
    loader = loader_class("jax")(spec, 48, views="all", train=False, device="cpu")
    undo = jax.jit(lambda batch: loader.undo_symmetry(batch["x"], batch, "x"))
    with pytest.raises(SpecError, match="outside `jax.jit`"):
        undo(next(iter(loader)))


def test_the_mean_over_all_views_is_stitched_into_whole_boxes(spec):
    spec |= {"crop": 4, "tiles": "cover", "symmetry": {"flip": "x", "permute": "xy"}}
    loader = Loader(spec, 24, views="all", train=False, device="cpu")
    out = np.zeros(BOXES.shape)
    for batch in loader:
        undone = loader.undo_symmetry(batch["x"], batch, "x")
        loader.stitch(out, undone.unflatten(0, (-1, 8)).mean(1), batch, "x")
    close(out, BOXES)
    with pytest.raises(SpecError, match="each tile has 8 rows"):
        loader.stitch(out, undone, batch, "x")


def test_what_cannot_be_undone(spec):
    def undo(values=lambda x: x, like="x", **options):
        loader = Loader(spec, 48, views="all", train=False, device="cpu", **options)
        batch = next(iter(loader))
        x = batch[0] if "outputs" in options else batch["x"]
        return loader.undo_symmetry(values(x), batch, like)

    assert undo(lambda x: x[..., 1:-1, 1:-1, 1:-1]).shape == (48, 4, 4, 4, 4)
    for values in (lambda x: x[:4], lambda x: x[:, :3], lambda x: x[:, 0], lambda x: x[..., 1:]):
        with pytest.raises(SpecError, match="`values` has shape"):
            undo(values)
    with pytest.raises(SpecError, match="which is no field"):
        undo(like="y")
    with pytest.raises(SpecError, match="has no symmetry"):
        undo(outputs=["x", "valid"])
    with pytest.raises(SpecError, match="a slab"):
        undo(slab=("x", 0, 2), num_shards=1)
    spec["fields"]["x"]["normalize"] = [{"shift": 1}, "asinh"]
    with pytest.raises(SpecError, match="otherwise than its negative"):
        undo()
