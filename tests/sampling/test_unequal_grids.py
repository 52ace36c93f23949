"""Samples of unequal size: how often each is drawn, and where it is cropped."""

import itertools

import numpy as np
import pytest
from support import damage_chunk, noise, one_epoch, write

from dali_cosmo import DataError, Samples, SpecError
from dali_cosmo.torch import Loader

SHAPES = [(4, 4), (9, 4), (8, 13)]  # 1, 2 and 6 whole crops
RATES = [3, 0, 1]
CROP = 4


@pytest.fixture
def spec(tmp_path):
    """A file for each shape. All but the first have one bright cell."""
    for number, shape in enumerate(SHAPES):
        values = np.full(shape, number, "f4")
        if number > 0:
            values[-1, 1] += 50
        write(tmp_path / f"{number}.h5", {"v": values, "rate": RATES[number]})
    return {
        "files": f"{tmp_path}/*.h5",
        "fields": {"x": {"dataset": "v", "axes": "xy"}},
        "labels": {"rate": {"dataset": "rate"}},
        "crop": CROP,
    }


def draw_epoch(spec, batch_size=1, **options):
    return one_epoch("torch", spec, batch_size, ["x"], device="cpu", **options)


def test_a_sample_is_visited_as_often_as_crops_fit(spec):
    assert np.bincount(draw_epoch(spec)["index"]).tolist() == [1, 2, 6]
    epoch = draw_epoch(spec | {"epoch_size": 1800}, 100)
    assert np.bincount(epoch["index"]).tolist() == [200, 400, 1200]
    for number, (size_x, size_y) in enumerate(SHAPES):
        corners = epoch["origin"][epoch["index"] == number].tolist()
        possible = itertools.product(range(size_x - CROP + 1), range(size_y - CROP + 1))
        assert set(map(tuple, corners)) == set(possible)


def test_evaluation_tiles_each_by_its_own_size_and_ignores_weights_and_focus(spec):
    spec |= {"weights": "rate", "focus": {"field": "x", "above": 1e9}}
    epoch = draw_epoch(spec, 2, train=False)
    tiles = np.column_stack([epoch["index"], epoch["origin"]]).tolist()
    tiles_of_largest = itertools.product([2], [0, 4], [0, 4, 8])
    assert list(map(tuple, tiles)) == [(0, 0, 0), (1, 0, 0), (1, 4, 0), *tiles_of_largest]
    assert [sample["x"].shape for sample in Samples(spec)] == SHAPES


def test_a_sample_smaller_than_the_crop_is_named_unless_it_is_left_out(spec):
    spec["crop"] = {"x": 5, "y": 4}
    with pytest.raises(DataError, match=r"0.h5: v has 4 cells on x, fewer than the crop of 5"):
        Loader(spec, 1)
    assert len(draw_epoch(spec | {"select": {"last": 2}})["x"]) == 4


def test_sizes_may_differ_only_on_axes_that_are_cropped(spec):
    with pytest.raises(DataError, match=r"2.h5: v has shape \(8, 13\).*give a `crop`"):
        Loader(spec | {"crop": {"x": 4}}, 1)


def test_stitch_asks_for_a_list_of_the_right_arrays(spec):
    with Loader(spec | {"tiles": "cover"}, 16, train=False) as loader:
        [batch] = loader
        with pytest.raises(SpecError, match="must be a list"):
            loader.stitch(np.zeros((3, 9, 13)), batch["x"], batch, like="x")
        with pytest.raises(SpecError, match=r"`out\[1\]` has shape \(4, 4\), but needs \(9, 4\)"):
            loader.stitch([np.zeros((4, 4))] * 3, batch["x"], batch, like="x")


def test_a_replacement_may_be_smaller_than_the_unreadable_sample(spec, tmp_path):
    path = write(tmp_path / "2.h5", {"v": noise((40, 40), "f4")}, chunks=(40, 40), fletcher32=True)
    damage_chunk(path, "v", 0)
    spec |= {"labels": None, "focus": {"field": "x", "above": 9, "chance": 0.5}}
    epoch = draw_epoch(spec, 10, skip_errors=1)
    samples = Samples(spec)
    for crop, index, (x, y) in zip(epoch["x"], epoch["index"], epoch["origin"], strict=True):
        assert index < 2
        assert np.array_equal(crop, samples[index]["x"][x : x + CROP, y : y + CROP])
    with pytest.raises(DataError, match=r"2\.h5"):
        Loader(spec, 1)


def test_a_state_is_refused_after_a_sample_has_grown(spec, tmp_path):
    state = Loader(spec, 1).state_dict()
    write(tmp_path / "1.h5", {"v": np.ones((10, 4)), "rate": 1})
    with pytest.raises(SpecError, match="extents on x was"):
        Loader(spec, 1).load_state_dict(state)
