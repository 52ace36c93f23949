"""What would take too many descriptors or too much memory is bounded, or refused quickly."""

import itertools
import tracemalloc

import h5py
import numpy as np
import pytest
from support import numbered_shards, python_command, run

from dali_cosmo import Mix, Spec, SpecError
from dali_cosmo._sampling import randomness
from dali_cosmo._sampling.mixing import MixingPlan
from dali_cosmo._sampling.plan import Cursor
from dali_cosmo.torch import Loader


@pytest.fixture
def little_memory():
    """Fails the test if Python and NumPy hold 64 MiB at any time during it."""
    tracemalloc.start()
    yield
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 64 * 2**20


@pytest.mark.slow
@pytest.mark.parametrize("mmap", [True, False])
def test_the_loaders_of_a_mixture_share_one_budget_of_open_files(tmp_path, mmap):
    spec = numbered_shards(tmp_path, [2] * 100, side=2)
    code = f"""
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
        from dali_cosmo import Mix
        from dali_cosmo.torch import Loader
        options = dict(mmap={mmap}, device="cpu")
        loaders = {{str(n): Loader({spec}, 8, seed=n, **options) for n in range(24)}}
        for _, batch in Mix(loaders):
            assert (batch["x"][:, 0, 0, 0] == batch["y"]).all()
    """
    run(python_command(code))


def test_a_mixture_draws_in_pages_what_one_whole_permutation_would_give():
    lengths = [6000, 3000, 1000]
    plan = MixingPlan(lengths, None, seed=3)
    positions_backwards = range(9999, 0, -997)
    positions_across_two_pages = range(4090, 4100)
    for epoch in (2, 0):
        order = randomness.shuffled_items(
            randomness.make_key("mixture", 3, epoch), np.arange(10000), 10000
        )
        loader_of_step = np.digitize(order, [6000, 9000])
        for position in [*positions_backwards, *positions_across_two_pages]:
            loader = loader_of_step[position]
            earlier_in_epoch = np.count_nonzero(loader_of_step[:position] == loader)
            batch_number = epoch * lengths[loader] + earlier_in_epoch
            assert plan.draw(Cursor(epoch, position)) == (loader, batch_number)


def test_a_mixture_with_an_immense_epoch(shards, little_memory):
    loaders = {name: Loader(shards | {"epoch_size": 25 * 10**6}, 1) for name in "ab"}
    with Mix(loaders) as mix:
        assert len(mix) == 50 * 10**6
        assert {name for name, _ in itertools.islice(mix, 20)} == {"a", "b"}


@pytest.mark.parametrize(
    "keys, message",
    [
        ({"weights": np.broadcast_to(1.0, 10**10)}, "has 10,000,000,000 numbers, but train has 13"),
        ({"weights": range(10**10)}, "too many for a spec"),
        ({"weights": [10**400] * 13}, "weights"),
        ({"select": {"rows": np.broadcast_to(1, 10**10)}}, "too many for a spec"),
        ({"focus": {"field": "x", "above": 10**400}}, "focus.above"),
        ({"splits": {"val": {"fraction": [0, 10**400]}}}, "is no share"),
        ({"files": "a\0.h5"}, "NUL"),
    ],
)
def test_absurd_keys_are_refused(shards, keys, message, little_memory):
    with pytest.raises(SpecError, match=message):
        Loader(shards | keys, 2)


def test_absurd_options_are_refused(shards):
    with pytest.raises(SpecError, match="cache: .* holds a NUL"):
        Loader(shards, 2, cache="a\0b")
    with pytest.raises(SpecError, match="Give a finite number"):
        Mix({"a": Loader(shards, 2)}, [10**400])


def test_focus_on_an_immense_dataset_that_was_never_written(tmp_path, little_memory):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("v", (2**20,) * 3, "u1", chunks=(64,) * 3)
    spec = Spec(
        files=tmp_path / "a.h5",
        fields={"x": {"dataset": "v", "axes": "xyz"}},
        crop=8,
        epoch_size=8,
        focus={"field": "x", "above": 0},
    )
    with pytest.raises(SpecError, match="focus: x has 1.15e.18 cells"):
        Loader(spec, 2)
