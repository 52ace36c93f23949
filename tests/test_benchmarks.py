"""The benchmarks run, and their checks and counts can be trusted."""

import json
import os
import subprocess
import sys

import h5py
import numpy as np
import pytest
from support import environment, python_command, run

from benchmarks import caller, servers, starts
from benchmarks.measure import drop_from_page_cache
from benchmarks.once import data as once_data
from benchmarks.once.__main__ import WORKS
from benchmarks.once.epochs import time_epoch

needs_mount = pytest.mark.skipif(not servers.can_mount(), reason=servers.CANNOT_MOUNT)


@pytest.mark.slow
@pytest.mark.parametrize("benchmark", [caller, starts], ids=lambda module: module.__name__)
def test_a_program_prints_a_time(shards, benchmark):
    printed = subprocess.check_output(
        python_command(benchmark._PROGRAM),
        input=json.dumps([shards, 2]),
        env=environment(),
        text=True,
    )
    assert float(printed) > 0


# The rows of each work's table, for the cases below and without insitubatch.
ONCE_ROWS = {"ram": 2, "buffer": 4, "zarr": 4, "crops": 1, "staging": 2, "passes": 8, "mlperf": 3}
ONCE_CASES = "images|netcdf|blosc|universes|on 4"


@pytest.mark.slow
@pytest.mark.parametrize("work", WORKS)
def test_a_work_of_reading_once_prints_its_table(tmp_path_factory, work):
    if work == "mlperf":
        pytest.importorskip("tensorflow")
    if work == "zarr":
        pytest.importorskip("tensorstore")
    folder = tmp_path_factory.getbasetemp()  # shared, so that kernels are compiled once
    options = ["--works", work, "--cases", ONCE_CASES, "--data", folder, "--mount", folder]
    result = run([sys.executable, "-m", "benchmarks.once", "--small", "--rounds", 1, *options])
    head, _, *rows = [line for line in result.stdout.splitlines() if line.startswith("|")]
    assert [row.count("|") for row in rows] == [head.count("|")] * ONCE_ROWS[work]


@pytest.mark.slow
def test_the_benchmark_of_experiments_prints_its_tables(tmp_path):
    pytest.importorskip("astropy")
    options = ["--rounds", 1, "--seconds", 0.01, "--data", tmp_path, "--cases", "jitter|maps$"]
    result = run([sys.executable, "-m", "benchmarks.experiments", "--small", *options])
    rows = [line for line in result.stdout.splitlines() if line.startswith(("| jitter", "| 256²"))]
    assert len(rows) == 3


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    return once_data.IMAGES.small().written_in(tmp_path_factory.mktemp("once"))


def read_all(data):
    parts = []
    for path in data.paths(once_data.DEFAULT):
        with h5py.File(path) as file:
            parts.append(file[once_data.ARRAY][()])
    return np.concatenate(parts).astype(np.float32)


def epoch_of(samples, indices):
    return time_epoch([(samples[indices], indices)])


def test_the_check_of_an_epoch_notices_wrong_samples(images):
    samples = read_all(images)
    order = np.random.default_rng(0).permutation(len(samples))
    images.check([epoch_of(samples, order[:100]), epoch_of(samples, order[100:])])

    swapped = samples.copy()
    swapped[order[:2]] = samples[order[1::-1]]
    with pytest.raises(AssertionError, match="Not equal"):
        images.check([epoch_of(swapped, order)])
    one_cell_off = samples.copy()
    one_cell_off[order[-1], 0, 0, 0] += 1
    with pytest.raises(AssertionError, match="Not equal"):
        images.check([epoch_of(one_cell_off, order)])


def test_the_check_of_an_epoch_notices_repeated_and_missing_samples(images):
    samples = read_all(images)
    order = np.arange(len(samples))
    images.check([epoch_of(samples, order[images.batch_size - 1 :])])

    with pytest.raises(AssertionError, match="repeats"):
        images.check([epoch_of(samples, order[:101]), epoch_of(samples, order[100:])])
    with pytest.raises(AssertionError, match=f"252 of {len(samples)}"):
        images.check([epoch_of(samples, order[images.batch_size :])])
    with pytest.raises(AssertionError, match=f"255 of {len(samples)}"):
        images.check([epoch_of(samples, order[1:])], may_drop=False)


@pytest.mark.slow
@needs_mount
def test_the_mount_counts_uncached_reads_and_is_unmounted_after_an_error(tmp_path):
    content = np.random.default_rng(0).bytes(2**24)
    with pytest.raises(KeyError), servers.mount_seaweed(tmp_path) as mount:
        assert os.path.ismount(mount.path)
        path = mount.path / "file"
        path.write_bytes(content)
        for _ in range(2):
            drop_from_page_cache([path])
            bytes_before = mount.count_bytes()
            assert path.read_bytes() == content
            assert mount.count_bytes() - bytes_before == pytest.approx(len(content), rel=0.05)
        left_open = os.open(path, os.O_PATH)
        raise KeyError
    assert os.listdir(mount.path) == []
    assert not os.path.exists(f"/proc/{mount.process}")
    os.close(left_open)
