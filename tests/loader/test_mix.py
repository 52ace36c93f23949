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


@pytest.fixture
def specs(tmp_path):
    (tmp_path / "a").mkdir(), (tmp_path / "b").mkdir()
    return {
        "a": numbered_shards(tmp_path / "a", [8]),
        "b": numbered_shards(tmp_path / "b", [25], 2),
    }


def loaders_of(specs, kind=Loader, num_shards=1, shard_id=0, **options):
    """Of 4 and 6 batches."""
    options |= {"outputs": ["y", "x"], "num_shards": num_shards, "shard_id": shard_id}
    sizes = {"a": 2 // num_shards, "b": 4 // num_shards}
    return {name: kind(specs[name], size, **options) for name, size in sizes.items()}


def seen(batches):
    return [(name, as_numpy(y).tolist()) for name, (y, _) in batches]


def test_each_loader_gives_its_own_batches_in_order_across_epochs(specs, framework, engine):
    with Mix(loaders_of(specs, loader_class(framework), **engine), {"b": 1, "a": 3}) as mix:
        epochs = [seen(mix) for _ in range(2)]
        assert {name: x.shape[1] for name, (_, x) in mix} == {"a": 4, "b": 2}
    assert [len(epoch) for epoch in epochs] == [len(mix)] * 2 == [10, 10]
    for name, loader in loaders_of(specs, device="cpu").items():
        own = [y for epoch in epochs for each, y in epoch if each == name]
        assert own == [y.tolist() for _ in range(4) for y, _ in loader][: len(own)]
    with pytest.raises(RuntimeError, match="closed"):
        list(mix)


@pytest.mark.parametrize("weights", [None, [0.03, 0.97], np.array([1, 2]), [0, 5]], ids=str)
def test_shares_are_within_one_in_each_epoch_and_even_out(specs, weights):
    shares = np.array([4, 6] if weights is None else weights)
    with Mix(loaders_of(specs), weights) as mix:
        names = [tuple(name for name, _ in mix) for _ in range(40)]
    counts = np.array([own.count("a") for own in names]) - 10 * shares[0] / shares.sum()
    assert abs(counts).max() < 1 and abs(counts.sum()) < 3
    assert len(set(names)) > 5 or not shares[0]


def test_ranks_agree_and_resume_from_every_step_on_other_ranks(specs):
    def joined(mixes):
        steps = list(zip(*map(seen, mixes), strict=True))
        assert all(one[0] == other[0] for one, other in steps)
        return [(one[0], one[1] + other[1]) for one, other in steps]

    alone, batches, states = Mix(loaders_of(specs), [2, 1], seed=5), [], []
    for batch in itertools.chain(alone, alone, alone):
        batches += seen([batch])
        states.append(json.loads(json.dumps(alone.state_dict())))
    two = [Mix(loaders_of(specs, num_shards=2, shard_id=i), [2, 1], seed=5) for i in range(2)]
    assert joined(two) == batches[:10]
    for done, state in enumerate(states[:19], 1):
        for mix in two:
            mix.load_state_dict(state), mix.set_epoch(done // 10)
        assert joined(two) + joined(two) == batches[done : done // 10 * 10 + 20]
    alone.set_epoch(2)
    assert seen(pickle.loads(pickle.dumps(alone))) == seen(alone) == batches[20:]
    assert seen(Mix(loaders_of(specs), [2, 1])) != batches[:10]


def test_far_epochs_a_look_and_a_break(specs):
    mix, plain = Mix(loaders_of(specs)), loaders_of(specs)["b"]
    first, second = seen(mix), seen(mix)
    mix.set_epoch(0), next(iter(mix))
    assert seen(itertools.islice(mix, 3)) == first[:3] and seen(mix) == second
    mix.set_epoch(10**9), plain.set_epoch(10**9)
    assert [y for name, y in seen(mix) if name == "b"] == [y.tolist() for y, _ in plain]


def test_a_state_of_another_mixture_is_refused(specs):
    state = Mix(loaders_of(specs)).state_dict()
    others = {
        "weights was None": Mix(loaders_of(specs), [1, 1]),
        "a: seed was 0": Mix(loaders_of(specs, seed=1)),
        "b: batch size over all ranks was 4": Mix(loaders_of(specs) | {"b": Loader(specs["b"], 5)}),
        "loaders was": Mix(dict(reversed(loaders_of(specs).items()))),
    }
    for message, mix in others.items():
        with pytest.raises(SpecError, match=message):
            mix.load_state_dict(state)


def test_bad_arguments(specs):
    two = loaders_of(specs)
    for arguments, message in [
        ([list(two.values())], "Pass {name: loader"),
        ([{"a": [1]}], "Pass a dali_cosmo Loader"),
        ([{"a": two["a"], "b": two["a"]}], "are one loader"),
        ([loaders_of(specs, train=False)], "'a' evaluates"),
        ([two, {"a": 1}], "'b' has none"),
        ([two, {"a": 1, "b": 1, "c": 1}], "'c' is no loader"),
        ([two, [1]], "not one for each of 2"),
        ([two, [1, -1]], "'b' has -1"),
        ([two, [float("nan"), 1]], "'a' has nan"),
        ([two, [0, 0]], "all are 0"),
    ]:
        with pytest.raises(SpecError, match=message):
            Mix(*arguments)


def test_its_loaders_keep_no_more_cores_busy_than_one_would(specs, monkeypatch):
    mix, kernel, busy, counts = Mix(loaders_of(specs, threads=1)), launch.read_hyperslabs, set(), []

    def slowly(work):
        busy.add(threading.get_ident()), time.sleep(0.005)
        counts.append(len(busy)), busy.remove(threading.get_ident())
        return kernel(work)

    monkeypatch.setattr(launch, "read_hyperslabs", slowly)
    assert len(list(mix)) == 10 and max(counts) == 1


@pytest.mark.slow
def test_under_ddp(specs, tmp_path):
    for name, spec in specs.items():
        Spec(**spec).save(tmp_path / f"{name}.yaml")
    (tmp_path / "train.py").write_text("""
import json, torch
from dali_cosmo import Mix
from dali_cosmo.torch import Loader
torch.distributed.init_process_group("gloo")
heads = {name: torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(side, 1))
         for name, side in (("a", 4), ("b", 2))}  # ranks that disagreed would hang or fail
def new():
    return Mix({n: Loader(f"{n}.yaml", size, device="cpu") for n, size in (("a", 1), ("b", 2))})
def train(batches):
    for name, batch in batches:
        heads[name](batch["x"]).sum().backward()
        yield name, batch["index"].tolist()
mix, resumed = new(), new()
seen = [each for _, each in zip(range(4), train(mix))]
resumed.load_state_dict(mix.state_dict())
seen += train(resumed)
open(f"{torch.distributed.get_rank()}.json", "w").write(json.dumps(seen))
""")
    run([*TORCHRUN, "train.py"], cwd=tmp_path)
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    joined = [(name, own + theirs) for (name, own), (_, theirs) in zip(*ranks, strict=True)]
    assert joined == seen(Mix(loaders_of(specs)))
    assert collections.Counter(name for name, _ in ranks[1]) == {"a": 4, "b": 6}
