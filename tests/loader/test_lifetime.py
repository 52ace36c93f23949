"""Processes end promptly, and loaders leave nothing behind."""

import contextlib
import gc
import json
import os
import shutil
import signal
import sys
import threading
from pathlib import Path

import pytest
import torch
from support import (
    ROOT,
    loader_class,
    numbered_shards,
    python_command,
    run,
    start,
    wait_until,
)

from dali_cosmo import Samples
from dali_cosmo._os.machine import user_cache

pytestmark = pytest.mark.slow


def measure_growth(spec, framework, work, folder):
    """Run `work` in another process, and return by how much each use of a resource has grown."""
    loader_class(framework)  # skips the test if the framework is missing
    program = [sys.executable, ROOT / "tests/programs/usage.py"]
    result = run([*program, json.dumps(spec), framework, work, folder])
    before, after = json.loads(result.stdout)
    return {resource: after[resource] - before[resource] for resource in before}


def list_our_threads():
    return {thread for thread in threading.enumerate() if thread.name.startswith("dali_cosmo")}


def test_a_hundred_loaders_leave_nothing(tmp_path, framework):
    spec = numbered_shards(tmp_path, [4, 4], side=48, compression="gzip")
    growth = measure_growth(spec, framework, "loaders", tmp_path / "cache")
    assert growth.pop("megabytes") < 100  # one loader's buffers are 6
    assert max(growth.values()) <= 0, growth


def test_a_hundred_thousand_batches_run_in_flat_memory(shards, tmp_path):
    growth = measure_growth(shards, "torch", "batches", tmp_path)
    assert growth["megabytes"] < 8


def test_an_abandoned_loader_stops_by_itself(shards, framework, tmp_path):
    threads_before = list_our_threads()
    batches = iter(loader_class(framework)(shards, 2, cache=tmp_path / "cache"))
    next(batches)
    assert list_our_threads() - threads_before
    del batches
    gc.collect()
    wait_until(lambda: list_our_threads() <= threads_before)


TRAINING = """
    import importlib, json, signal, sys, threading
    from dali_cosmo._read.reader import Reader
    from dali_cosmo._formats.hdf5 import libhdf5

    # As in a terminal: a background job inherits SIGINT as ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)

    spec, framework, situation = sys.argv[1:]

    def read_for_ever(*_, **__):
        if situation == "stuck in h5py":
            libhdf5.lock.acquire()
        print("running", flush=True)
        threading.Event().wait()

    Loader = importlib.import_module("dali_cosmo." + framework).Loader
    loader = Loader(json.loads(spec), 2, cache="ram", threads=1)
    if "stuck" in situation:
        Reader.read = read_for_ever
    for step, _ in enumerate(loader):
        if step == 3:
            print("running", flush=True)
            if situation == "raises":
                raise KeyError("the model failed")
"""


@pytest.mark.parametrize(
    "situation, sent_signal, cause",
    [
        ("running", signal.SIGINT, "KeyboardInterrupt"),
        ("running", signal.SIGTERM, ""),
        ("raises", None, "the model failed"),
        ("stuck", signal.SIGINT, "KeyboardInterrupt"),
        ("stuck in h5py", signal.SIGINT, "exiting now"),
    ],
)
def test_the_process_ends(shards, framework, situation, sent_signal, cause):
    loader_class(framework)  # skips the test if the framework is missing
    spec = json.dumps({**shards, "epoch_size": 10**9})
    failure_codes = [1]
    with start(python_command(TRAINING, spec, framework, situation)) as process:
        try:
            assert process.stdout.readline() == "running\n", process.stderr.read()
            if sent_signal:
                process.send_signal(sent_signal)
                failure_codes.append(-sent_signal)
            _, stderr = process.communicate(timeout=30)
        finally:
            process.kill()
    # Any tf.data loop can crash on Ctrl-C, also without this package. It must still end.
    may_crash = (framework, situation, sent_signal) == ("tensorflow", "running", signal.SIGINT)
    has_crashed = process.returncode in (-signal.SIGABRT, -signal.SIGSEGV)
    if not (may_crash and has_crashed):
        assert process.returncode in failure_codes
        assert cause in stderr
    assert ("exiting now" in stderr) == (situation == "stuck in h5py")


def list_ram_caches():
    """The names of our memory files that this process has mapped or open."""
    lines = Path("/proc/self/maps").read_text().splitlines()
    for descriptor in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            lines.append(os.readlink(descriptor))
    return {line[line.index("/memfd") :] for line in lines if "/memfd:dali_cosmo" in line}


def test_closing_frees_the_ram_cache(shards, framework):
    caches_before = list_ram_caches()
    with loader_class(framework)(shards, 2, cache="ram") as loader:
        assert len(list(loader)) == 6
        assert list_ram_caches() - caches_before
    assert list_ram_caches() <= caches_before


def test_two_thousand_files_under_a_limit_of_128_descriptors(tmp_path):
    # The first files are written again, so that there are three ways to read them.
    spec = numbered_shards(tmp_path, [1] * 2000, side=2)
    numbered_shards(tmp_path, [1] * 600, side=2, scaleoffset=2)
    numbered_shards(tmp_path, [1] * 300, side=2, compression="gzip")
    program = """
        import json, resource, sys
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        from dali_cosmo.torch import Loader

        spec = json.loads(sys.argv[1])
        total = 0
        for pair in zip(Loader(spec, 50, threads=8), Loader(spec, 50, train=False)):
            for batch in pair:
                total += int(batch["x"][:, 0, 0, 0].sum())
        print(total)
    """
    cache_home = make_cache_home(tmp_path)
    result = run(python_command(program, json.dumps(spec)), XDG_CACHE_HOME=cache_home)
    assert int(result.stdout) == 2 * sum(range(2000))


def make_cache_home(folder):
    """Make a cache folder with the compiled kernels, in which catalogs can be forgotten."""
    shutil.copytree(user_cache("kernels"), folder / "caches/dali_cosmo/kernels")
    return str(folder / "caches")


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_samples_work_in_workers(tmp_path, method):
    samples = Samples(numbered_shards(tmp_path, [3, 3], scaleoffset=2))
    assert samples[0]["x"].mean() == 0
    loader = torch.utils.data.DataLoader(samples, 2, num_workers=2, multiprocessing_context=method)
    assert [batch["x"].mean().item() for batch in loader] == [0.5, 2.5, 4.5]


def test_ranks_compile_at_once_from_an_install_that_they_never_write_to(shards, tmp_path):
    site = tmp_path / "site"
    without_bytecode = shutil.ignore_patterns("__pycache__")
    shutil.copytree(ROOT / "dali_cosmo", site / "dali_cosmo", ignore=without_bytecode)
    installed_files = sorted(site.rglob("*"))
    program = """
        import json, sys
        site = sys.argv[2]
        sys.path.insert(0, site)
        import dali_cosmo
        from dali_cosmo import _notice

        _notice._PATIENCE_SECONDS = 3600
        samples = dali_cosmo.Samples(json.loads(sys.argv[1]))
        print(dali_cosmo.__file__.startswith(site), samples[8]["x"].mean())
    """
    command = python_command(program, json.dumps(shards), site)
    shared_home = tmp_path / "home"
    unwritable_home = "/proc/nowhere"
    ranks = [
        start(command, XDG_CACHE_HOME=str(home), PYTHONDONTWRITEBYTECODE="1")
        for home in (shared_home, shared_home, unwritable_home)
    ]
    assert [rank.communicate() for rank in ranks] == [("True 8.0\n", "")] * 3
    assert sorted(site.rglob("*")) == installed_files
    assert list(shared_home.glob("*/kernels/*"))
    assert run(command, XDG_CACHE_HOME=str(shared_home)).stdout == "True 8.0\n"
