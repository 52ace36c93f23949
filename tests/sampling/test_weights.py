"""Training visits each sample as often as its weight says."""

import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import damage_chunk, numbered_shards, one_epoch

from dali_cosmo import Spec, SpecError
from dali_cosmo._sampling.visits import Visits
from dali_cosmo.torch import Loader

any_weight = st.sampled_from([0, 1, 1e-300, 1e308]) | st.floats(0, 9)
any_weights = st.lists(any_weight, min_size=1, max_size=40).filter(any).map(np.array)


def draw_indices(spec, batch_size=1, **options):
    return one_epoch("torch", spec, batch_size, ["x"], device="cpu", **options)["index"]


@settings(max_examples=300)
@given(any_weights, st.integers(1, 300), st.integers(0, 2**64 - 1))
def test_each_count_is_within_one_of_its_share(weights, num_visits, key):
    samples = Visits(weights, num_visits).samples(key, np.arange(num_visits))
    counts = np.bincount(samples, minlength=len(weights))
    scaled = weights / weights.max()  # so that their sum does not overflow
    shares = num_visits * scaled / scaled.sum()
    assert (abs(counts - shares) < 1).all()
    assert not counts[weights == 0].any()


def test_shares_hold_on_average():
    weights = np.random.default_rng(0).random(37) ** 3
    visits = Visits(weights, num_visits=11)
    epochs = [visits.samples(key, np.arange(11)) for key in range(4000)]
    mean_counts = np.bincount(np.concatenate(epochs)) / len(epochs)
    np.testing.assert_allclose(mean_counts, 11 * weights / weights.sum(), atol=0.03)


def test_a_short_epoch_does_not_take_every_tenth_sample():
    samples = Visits(np.ones(1000), num_visits=100).samples(0, np.arange(100))
    assert len(set(samples % 10)) == 10


@pytest.mark.parametrize("shuffle", ["global", "shard", False])
def test_weights_from_a_label_an_array_or_a_balance(shards, shuffle):
    def count_visits(**keys):
        indices = [
            draw_indices(shards | keys, 3, shuffle=shuffle, shard_id=shard_id, num_shards=2)
            for shard_id in range(2)
        ]
        return np.bincount(np.concatenate(indices), minlength=13).tolist()

    # The label y counts the 13 samples from 0, so its sum is 78.
    assert count_visits(weights="y", epoch_size=78) == list(range(13))

    falling = torch.arange(13).flip(0)
    splits = {"train": {"weights": falling}}
    assert count_visits(weights="y", splits=splits, epoch_size=78) == falling.tolist()

    shards["labels"]["y"]["bin"] = {"width": 10}  # classes of 10 and of 3 samples
    assert count_visits(weights={"balance": "y"}, epoch_size=60) == [3] * 10 + [10] * 3


def test_an_array_of_weights_is_copied_saved_and_part_of_the_state(shards, tmp_path):
    weights = np.arange(13.0)
    spec = Spec(**shards, weights=weights)
    weights[:] = 1
    spec.save(tmp_path / "spec.yaml")
    assert spec == Spec.load(tmp_path / "spec.yaml") == pickle.loads(pickle.dumps(spec))
    assert spec.to_dict()["weights"] == list(range(13))
    assert "<13 numbers>" in repr(spec)

    state = Loader(spec, 1).state_dict()
    with pytest.raises(SpecError, match="weights was"):
        Loader(spec.replace(weights=weights), 1).load_state_dict(state)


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
def test_bad_weights_are_refused(shards, weights, steps, message):
    shards["labels"]["y"]["normalize"] = steps
    with pytest.raises(SpecError, match=message):
        Loader(shards | {"weights": weights}, 1)


def test_a_sample_of_weight_0_replaces_no_unreadable_one(tmp_path):
    spec = numbered_shards(tmp_path, [20], chunks=(1, 4, 4, 4), fletcher32=True)
    damage_chunk(tmp_path / "rec0.h5", "cube", 0)
    spec["weights"] = [1, 1] + [0] * 18
    assert set(draw_indices(spec, skip_errors=1)) == {1}
