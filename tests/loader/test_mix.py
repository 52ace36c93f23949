"""`Mix`: several loaders as one."""

import collections
import itertools
import json
import pickle
import threading
import time

import numpy as np
import pytest
from support import TORCHRUN, as_numpy, loader_class, numbered_shards, run

from dali_cosmo import Mix, Spec, SpecError
from dali_cosmo._read.kernel import launch
from dali_cosmo.torch import Loader

GLOBAL_BATCH_SIZES = {"a": 2, "b": 4}
LENGTHS = [4, 6]  # the batches in an epoch of "a" and of "b"
STEPS_PER_EPOCH = sum(LENGTHS)


@pytest.fixture
def specs(tmp_path):
    """Two specs with cubes of different sides. In both, the label `y` is the sample's index."""
    (tmp_path / "a").mkdir()
    (tmp_path / "b").mkdir()
    return {
        "a": numbered_shards(tmp_path / "a", [8], side=4),
        "b": numbered_shards(tmp_path / "b", [25], side=2),
    }


def make_loaders(specs, framework="torch", num_shards=1, shard_id=0, **options):
    options |= {"outputs": ["y", "x"], "num_shards": num_shards, "shard_id": shard_id}
    loaders = {}
    for name, global_batch_size in GLOBAL_BATCH_SIZES.items():
        batch_size = global_batch_size // num_shards
        loaders[name] = loader_class(framework)(specs[name], batch_size, **options)
    return loaders


def list_steps(named_batches):
    """List each step's name and the indices of its samples."""
    return [(name, as_numpy(y).tolist()) for name, (y, _) in named_batches]


def join_ranks(steps_of_rank_0, steps_of_rank_1):
    """Join two ranks' steps into those of one. They must have the same names."""
    joined = []
    for (name_0, samples_0), (name_1, samples_1) in zip(
        steps_of_rank_0, steps_of_rank_1, strict=True
    ):
        assert name_0 == name_1
        joined.append((name_0, samples_0 + samples_1))
    return joined


def test_each_loader_gives_its_own_batches_in_order_across_epochs(specs, framework, engine):
    with Mix(make_loaders(specs, framework, **engine), {"b": 1, "a": 3}) as mix:
        first_epoch = list_steps(mix)
        second_epoch = list_steps(mix)
        assert {name: x.shape[1] for name, (_, x) in mix} == {"a": 4, "b": 2}
    assert len(first_epoch) == len(second_epoch) == len(mix) == STEPS_PER_EPOCH

    for name, loader in make_loaders(specs, device="cpu").items():
        mixed = [samples for step_name, samples in first_epoch + second_epoch if step_name == name]
        four_epochs = itertools.chain(loader, loader, loader, loader)
        unmixed = [y.tolist() for y, _ in four_epochs]
        assert mixed == unmixed[: len(mixed)]
    with pytest.raises(RuntimeError, match="closed"):
        list(mix)


@pytest.mark.parametrize("weights", [None, [0.03, 0.97], np.array([1, 2]), [0, 5]], ids=str)
def test_shares_are_within_one_in_each_epoch_and_even_out(specs, weights):
    weight_of_a, weight_of_b = LENGTHS if weights is None else weights
    exact_steps_of_a = STEPS_PER_EPOCH * weight_of_a / (weight_of_a + weight_of_b)
    name_orders = []
    with Mix(make_loaders(specs), weights) as mix:
        for _ in range(40):
            name_orders.append(tuple(name for name, _ in mix))

    deviations = np.array([names.count("a") for names in name_orders]) - exact_steps_of_a
    assert abs(deviations).max() < 1
    assert abs(deviations.sum()) < 3
    if weight_of_a:
        assert len(set(name_orders)) > 5


def test_ranks_agree_and_resume_from_every_step_on_other_ranks(specs):
    def make_mix(**shard):
        return Mix(make_loaders(specs, **shard), [2, 1], seed=5)

    single_rank = make_mix()
    steps = []
    state_after = {}  # by the number of steps taken
    for named_batch in itertools.chain(single_rank, single_rank, single_rank):
        steps += list_steps([named_batch])
        state_after[len(steps)] = json.loads(json.dumps(single_rank.state_dict()))

    two_ranks = [make_mix(num_shards=2, shard_id=shard_id) for shard_id in range(2)]

    def pass_of_two_ranks():
        return join_ranks(list_steps(two_ranks[0]), list_steps(two_ranks[1]))

    assert pass_of_two_ranks() == steps[:STEPS_PER_EPOCH]
    for steps_taken in range(1, 2 * STEPS_PER_EPOCH):
        epoch = steps_taken // STEPS_PER_EPOCH
        for mix in two_ranks:
            mix.load_state_dict(state_after[steps_taken])
            mix.set_epoch(epoch)
        end_of_next_epoch = (epoch + 2) * STEPS_PER_EPOCH
        assert pass_of_two_ranks() + pass_of_two_ranks() == steps[steps_taken:end_of_next_epoch]

    single_rank.set_epoch(2)
    copy = pickle.loads(pickle.dumps(single_rank))
    assert list_steps(copy) == list_steps(single_rank) == steps[2 * STEPS_PER_EPOCH :]

    with_other_seed = Mix(make_loaders(specs), [2, 1])
    assert list_steps(with_other_seed) != steps[:STEPS_PER_EPOCH]


def test_a_peek_uses_up_no_epoch_but_a_longer_pass_does(specs):
    mix = Mix(make_loaders(specs))
    first_epoch = list_steps(mix)
    second_epoch = list_steps(mix)
    mix.set_epoch(0)
    next(iter(mix))
    assert list_steps(itertools.islice(mix, 3)) == first_epoch[:3]
    assert list_steps(mix) == second_epoch


def test_a_far_epoch_is_reached_at_once(specs):
    mix = Mix(make_loaders(specs))
    list_steps(mix)
    unmixed = make_loaders(specs)["b"]
    mix.set_epoch(10**9)
    unmixed.set_epoch(10**9)
    batches_of_b = [samples for name, samples in list_steps(mix) if name == "b"]
    assert batches_of_b == [y.tolist() for y, _ in unmixed]


def test_a_state_of_another_mixture_is_refused(specs):
    state = Mix(make_loaders(specs)).state_dict()
    with_larger_batches = make_loaders(specs) | {"b": Loader(specs["b"], 5)}
    in_reverse_order = dict(reversed(make_loaders(specs).items()))
    mixes_by_message = {
        "weights was None": Mix(make_loaders(specs), [1, 1]),
        "a: seed was 0": Mix(make_loaders(specs, seed=1)),
        "b: batch size over all ranks was 4": Mix(with_larger_batches),
        "loaders was": Mix(in_reverse_order),
    }
    for message, mix in mixes_by_message.items():
        with pytest.raises(SpecError, match=message):
            mix.load_state_dict(state)


def test_bad_loaders_are_refused(specs):
    loaders = make_loaders(specs)
    for bad_loaders, message in [
        (list(loaders.values()), "Pass {name: loader"),
        ({"a": [1]}, "Pass a dali_cosmo Loader"),
        ({"a": loaders["a"], "b": loaders["a"]}, "are one loader"),
        (make_loaders(specs, train=False), "'a' evaluates"),
    ]:
        with pytest.raises(SpecError, match=message):
            Mix(bad_loaders)


@pytest.mark.parametrize(
    "weights, message",
    [
        ({"a": 1}, "'b' has none"),
        ({"a": 1, "b": 1, "c": 1}, "'c' is no loader"),
        ([1], "not one for each of 2"),
        ([1, -1], "'b' has -1"),
        ([float("nan"), 1], "'a' has nan"),
        ([0, 0], "all are 0"),
    ],
)
def test_bad_weights_are_refused(specs, weights, message):
    with pytest.raises(SpecError, match=message):
        Mix(make_loaders(specs), weights)


def test_its_loaders_keep_no_more_cores_busy_than_one_would(specs, monkeypatch):
    mix = Mix(make_loaders(specs, threads=1))
    read_hyperslabs = launch.read_hyperslabs
    busy_threads = set()
    busy_counts = []

    def read_slowly(work):
        busy_threads.add(threading.get_ident())
        time.sleep(0.005)
        busy_counts.append(len(busy_threads))
        busy_threads.remove(threading.get_ident())
        return read_hyperslabs(work)

    monkeypatch.setattr(launch, "read_hyperslabs", read_slowly)
    assert len(list(mix)) == STEPS_PER_EPOCH
    assert max(busy_counts) == 1


# Trains for four steps, goes on with a new mixture from the saved state, and writes all its steps.
DDP_PROGRAM = """
import itertools, json, pathlib, torch
from torch.nn.parallel import DistributedDataParallel
from dali_cosmo import Mix
from dali_cosmo.torch import Loader

torch.distributed.init_process_group("gloo")
# A model for each name, so that ranks that disagreed would hang or fail.
models = {
    "a": DistributedDataParallel(torch.nn.Linear(4, 1)),
    "b": DistributedDataParallel(torch.nn.Linear(2, 1)),
}
steps = []

def make_mix():
    return Mix({"a": Loader("a.yaml", 1, device="cpu"), "b": Loader("b.yaml", 2, device="cpu")})

def train(named_batches):
    for name, batch in named_batches:
        models[name](batch["x"]).sum().backward()
        steps.append((name, batch["index"].tolist()))

mix = make_mix()
train(itertools.islice(mix, 4))
resumed = make_mix()
resumed.load_state_dict(mix.state_dict())
train(resumed)
pathlib.Path(f"{torch.distributed.get_rank()}.json").write_text(json.dumps(steps))
"""


@pytest.mark.slow
def test_two_ranks_under_ddp_train_and_resume(specs, tmp_path):
    for name, spec in specs.items():
        Spec(**spec).save(tmp_path / f"{name}.yaml")
    (tmp_path / "train.py").write_text(DDP_PROGRAM)
    run([*TORCHRUN, "train.py"], cwd=tmp_path)
    steps_of_ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    steps = join_ranks(*steps_of_ranks)
    assert steps == list_steps(Mix(make_loaders(specs)))
    assert collections.Counter(name for name, _ in steps) == {"a": 4, "b": 6}
