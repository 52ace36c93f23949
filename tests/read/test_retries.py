"""What is read again after a transient error, and how often."""

import errno

import numpy as np
import pytest
from support import noise, write

from dali_cosmo import DataError
from dali_cosmo._read import reader
from dali_cosmo._read.concurrency import Concurrency
from dali_cosmo._read.kernel.launch import KernelLauncher
from dali_cosmo.torch import Loader

VALUES = noise((16, 512, 512), "f4")
OPTIONS = {"mmap": False, "prefetch": 0, "train": False, "device": "cpu"}


@pytest.fixture
def spec(tmp_path, monkeypatch):
    """One file on storage that counts as slow, so that a batch's tasks share a check."""
    always_waiting = property(lambda _: True, lambda *_: None)
    monkeypatch.setattr(Concurrency, "is_waiting", always_waiting, raising=False)
    monkeypatch.setattr(reader, "RETRY_PAUSES", (0, 0, 0))
    path = write(tmp_path / "a.h5", {"v": VALUES})
    return {"files": path, "fields": {"x": {"dataset": "v", "axes": "nxy"}}}


def fail_kernel_runs(monkeypatch, should_fail):
    """Gives a list with an entry for each run. `should_fail` takes the run's first hyperslab."""
    runs = []
    run_kernel = KernelLauncher.run

    def run_or_fail(launcher, hyperslabs, supplies, *others):
        runs.append(None)
        if should_fail(hyperslabs[0]):
            supplies["status"] = errno.EIO
            return True
        return run_kernel(launcher, hyperslabs, supplies, *others)

    monkeypatch.setattr(KernelLauncher, "run", run_or_fail)
    return runs


def is_first_of_batch(hyperslab):
    return hyperslab["row"] == 0 and not hyperslab["corner"].any()


def test_only_the_task_that_failed_is_read_again(spec, monkeypatch):
    failures_left = []

    def should_fail(hyperslab):
        return is_first_of_batch(hyperslab) and failures_left and failures_left.pop()

    runs = fail_kernel_runs(monkeypatch, should_fail)
    with Loader(spec, 16, **OPTIONS) as loader:
        list(loader)
        num_tasks = len(runs)
        assert num_tasks > 8
        failures_left += [True, True]
        assert np.array_equal(next(iter(loader))["x"], VALUES)
    assert len(runs) == 2 * num_tasks + 2


@pytest.mark.parametrize(
    ("options", "dtype", "fills"),
    [({}, "float32", 0), ({}, "float16", 0), ({"cache": "ram"}, "float32", 1)],
    ids=["plain", "converted", "cached"],
)
def test_a_read_is_tried_four_times_and_no_more(spec, monkeypatch, options, dtype, fills):
    """With a cache, the first try also fails to fill it. The others go past it."""
    spec["fields"]["x"]["dtype"] = dtype
    spec["region"] = {"x": [0, 8]}
    runs = fail_kernel_runs(monkeypatch, lambda _: True)
    with Loader(spec, 1, **OPTIONS, **options) as loader:  # noqa: SIM117
        with pytest.raises(DataError, match="Input/output error"):
            next(iter(loader))
    assert len(runs) == 4 + fills
