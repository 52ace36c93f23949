"""Orders in which each shard has a part of its own, and resuming on other numbers of shards."""

import collections
import itertools
import json
import pickle

import numpy as np
import pytest
from support import indices, joined, numbered_shards

from dali_cosmo import Mix, SpecError
from dali_cosmo.torch import Loader

IN_PARTS = [
    {"shuffle": "shard"},
    {"shuffle_buffer": 6000},
    {"shuffle": "shard", "shuffle_buffer": 6000},
]


@pytest.fixture
def spec(tmp_path):
    return numbered_shards(tmp_path, [40, 24, 56], chunks=(4, 4, 4, 4), compression="gzip")


def run_shards(make_loader, num_shards, state=None, steps=None):
    """Take some steps, or the rest of the epoch. Returns each shard's batches, and the state."""
    all_batches = []
    states = []
    for shard in range(num_shards):
        with make_loader(shard_id=shard, num_shards=num_shards, device="cpu") as loader:
            if state:
                loader.load_state_dict(json.loads(json.dumps(state)))
            all_batches.append(list(itertools.islice(loader, steps)))
            states.append(loader.state_dict())
    assert all(other == states[0] for other in states)
    assert len({len(batches) for batches in all_batches}) == 1
    return all_batches, states[0]


def valid_samples(batches):
    for batch in batches:
        assert (batch["x"][:, 0, 0, 0] == batch["index"]).all()
    return [number for batch in batches for number in batch["index"][batch["valid"]].tolist()]


@pytest.mark.parametrize("options", IN_PARTS, ids=str)
@pytest.mark.parametrize("epoch_size", [120, 132])
def test_the_rest_of_an_epoch_holds_exactly_what_was_not_visited(spec, options, epoch_size):
    spec = spec | {"crop": 2, "epoch_size": epoch_size}

    def draws(shards):
        batches = joined(shards)
        return collections.Counter(
            (int(index), *origin.tolist())
            for batch in batches
            for index, origin in zip(*batch, strict=True)
        )

    def make_loader(**rank):
        return Loader(spec, 2, outputs=["index", "origin"], **options, **rank)

    whole_epoch, _ = run_shards(make_loader, 3)
    first, state = run_shards(make_loader, 3, steps=4)
    second, state = run_shards(make_loader, 4, state, steps=3)
    third, state = run_shards(make_loader, 1, state, steps=6)
    rest, state = run_shards(make_loader, 2, state)
    assert draws(first + second + third + rest) == draws(whole_epoch)

    def make_fresh_loader(**rank):
        loader = make_loader(**rank)
        loader.set_epoch(1)
        return loader

    assert "earlier_deals" not in state
    next_epoch, _ = run_shards(make_loader, 2, state)
    assert repr(next_epoch) == repr(run_shards(make_fresh_loader, 2)[0])


@pytest.mark.parametrize("options", IN_PARTS, ids=str)
@pytest.mark.parametrize(("before", "after"), [(7, 1), (7, 11), (2, 9)])
def test_no_sample_comes_twice_where_the_numbers_do_not_divide(spec, options, before, after):
    def make_loader(**rank):
        return Loader(spec, 1, **options, **rank)

    first, state = run_shards(make_loader, before, steps=5)
    rest, _ = run_shards(make_loader, after, state)
    samples = valid_samples(joined(first + rest))
    assert len(set(samples)) == len(samples) > 120 - after


def test_after_a_new_deal_a_buffer_still_decodes_each_chunk_about_once(spec):
    _, state = run_shards(lambda **rank: Loader(spec, 1, shuffle_buffer=4096, **rank), 4, steps=6)
    with Loader(spec, 1, shuffle_buffer=4096, device="cpu") as loader:
        loader.load_state_dict(state)
        chunks = {number // 4 for number in indices(loader)}
        assert loader.stats()["bytes_decoded"] <= (len(chunks) + 3) * 1024


@pytest.mark.parametrize("num_shards", [1, 2, 7, 16])
@pytest.mark.parametrize("batch_size", [1, 5, 64])
def test_in_evaluation_each_shard_takes_one_contiguous_part(spec, num_shards, batch_size):
    def make_loader(**rank):
        return Loader(spec, batch_size, train=False, shuffle="shard", **rank)

    shards, _ = run_shards(make_loader, num_shards)
    expected = np.array_split(np.arange(120), num_shards)
    assert [valid_samples(batches) for batches in shards] == [part.tolist() for part in expected]


@pytest.mark.parametrize(("num_shards", "batch_size"), [(7, 2), (9, 13), (17, 7)])
def test_so_it_does_without_padding(spec, num_shards, batch_size):
    def make_loader(**rank):
        return Loader(spec, batch_size, train=False, shuffle="shard", outputs=["index"], **rank)

    shards, _ = run_shards(make_loader, num_shards)
    samples = [np.concatenate([index for (index,) in batches]).tolist() for batches in shards]
    assert samples == [part.tolist() for part in np.array_split(np.arange(120), num_shards)]


@pytest.mark.parametrize("first_shuffle", ["shard", "global"])
@pytest.mark.parametrize(("before", "steps", "after"), [(3, 2, 5), (7, 3, 2), (2, 11, 16)])
def test_a_resumed_evaluation_counts_each_sample_once(spec, first_shuffle, before, steps, after):
    """A state saved with "global" is what an earlier release saved with "shard"."""

    def loader_with(shuffle):
        return lambda **rank: Loader(spec, 5, train=False, shuffle=shuffle, **rank)

    first, state = run_shards(loader_with(first_shuffle), before, steps=steps)
    rest, _ = run_shards(loader_with("shard"), after, state)
    assert sorted(valid_samples(joined(first + rest))) == list(range(120))


def test_an_evaluation_in_parts_does_not_resume_in_the_plain_order(spec):
    _, state = run_shards(
        lambda **rank: Loader(spec, 5, train=False, shuffle="shard", **rank), 2, steps=2
    )
    with pytest.raises(SpecError, match="shuffle='shard' was 2"):
        Loader(spec, 5, train=False).load_state_dict(state)


def test_a_mixture_resumes_its_loaders_on_other_numbers_of_shards(spec):
    def make_mix(**rank):
        batch_size = 12 // rank["num_shards"]
        loaders = {
            str(n): Loader(spec, batch_size, **options, **rank)
            for n, options in enumerate(IN_PARTS)
        }
        return Mix(loaders)

    first, state = run_shards(make_mix, 3, steps=8)
    second, state = run_shards(make_mix, 2, state, steps=9)
    rest, _ = run_shards(make_mix, 4, state)
    for name in "012":
        batches = [batch for source, batch in joined(first + second + rest) if source == name]
        assert sorted(valid_samples(batches)) == list(range(120))


def test_a_mixture_that_goes_back_forgets_the_deals(spec):
    def make_mix(**rank):
        return Mix({"a": Loader(spec, 12 // rank["num_shards"], shuffle="shard", **rank)})

    _, state = run_shards(make_mix, 3, steps=3)
    with make_mix(shard_id=0, num_shards=2) as mix, make_mix(shard_id=0, num_shards=2) as fresh:
        mix.load_state_dict(state)
        list(mix)
        mix.set_epoch(0)
        for mixture in (mix, fresh):
            list(itertools.islice(mixture, 5))
        assert mix.state_dict() == fresh.state_dict()


@pytest.mark.parametrize("options", IN_PARTS, ids=str)
def test_a_copy_that_finds_more_ranks_saves_the_new_deal(spec, options, monkeypatch):
    loader = Loader(spec, 2, **options)
    state = loader.state_dict() | {"position": 24}
    loader.load_state_dict(state)
    pickled = pickle.dumps(loader)
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "4")
    resumed = Loader(spec, 2, **options)
    resumed.load_state_dict(state)
    assert pickle.loads(pickled).state_dict() == resumed.state_dict()


@pytest.mark.parametrize(
    "deals", [[[0, 4]], [[2, 400]], [[2, 8], [2, 4]], [[2]], "x", [[2.0, 4]], 3]
)
def test_damaged_deals_are_refused(spec, deals):
    loader = Loader(spec, 2, shuffle="shard")
    with pytest.raises(SpecError, match="damaged"):
        loader.load_state_dict(loader.state_dict() | {"position": 12, "earlier_deals": deals})
