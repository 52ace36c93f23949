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


def growth(spec, framework, work, folder):
    loader_class(framework)
    program = [sys.executable, ROOT / "tests/programs/usage.py", json.dumps(spec)]
    before, after = json.loads(run([*program, framework, work, folder]).stdout)
    return {key: after[key] - before[key] for key in before}


def our_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("dali_cosmo")]


def test_a_hundred_loaders_leave_nothing(tmp_path, framework):
    spec = numbered_shards(tmp_path, [4, 4], side=48, compression="gzip")
    grown = growth(spec, framework, "loaders", tmp_path / "cache")
    assert grown.pop("megabytes") < 100  # one loader's buffers are 6
    assert max(grown.values()) <= 0, grown


def test_a_hundred_thousand_batches_run_in_flat_memory(shards, tmp_path):
    assert growth(shards, "torch", "batches", tmp_path)["megabytes"] < 8


def test_an_abandoned_loader_stops_by_itself(shards, framework, tmp_path):
    before = set(our_threads())
    batches = iter(loader_class(framework)(shards, 2, cache=tmp_path / "cache"))
    next(batches)
    assert set(our_threads()) - before
    del batches
    gc.collect()
    wait_until(lambda: set(our_threads()) <= before)


TRAINING = """
    import importlib, json, signal, sys, threading
    from dali_cosmo._read.reader import Reader
    from dali_cosmo._formats.hdf5 import libhdf5

    # As in a terminal: a background job inherits SIGINT as ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)

    def stuck(*_, **__):
        if sys.argv[3] == "stuck in h5py":
            libhdf5.lock.acquire()
        print("running", flush=True)
        threading.Event().wait()

    Loader = importlib.import_module("dali_cosmo." + sys.argv[2]).Loader
    loader = Loader(json.loads(sys.argv[1]), 2, cache="ram", threads=1)
    if "stuck" in sys.argv[3]:
        Reader.read = stuck
    for step, _ in enumerate(loader):
        if step == 3:
            print("running", flush=True)
            if sys.argv[3] == "raises":
                raise KeyError("the model failed")
"""


@pytest.mark.parametrize(
    "state, sent, cause",
    [
        ("running", signal.SIGINT, "KeyboardInterrupt"),
        ("running", signal.SIGTERM, ""),
        ("raises", None, "the model failed"),
        ("stuck", signal.SIGINT, "KeyboardInterrupt"),
        ("stuck in h5py", signal.SIGINT, "exiting now"),
    ],
)
def test_the_process_ends(shards, framework, state, sent, cause):
    loader_class(framework)
    spec = json.dumps({**shards, "epoch_size": 10**9})
    with start(python_command(TRAINING, spec, framework, state)) as process:
        try:
            assert process.stdout.readline() == "running\n", process.stderr.read()
            if sent:
                process.send_signal(sent)
            _, complaints = process.communicate(timeout=30)
        finally:
            process.kill()
    # Any tf.data loop can crash on Ctrl-C, also without this package. It must still end.
    may_crash = (framework, state, sent) == ("tensorflow", "running", signal.SIGINT)
    if not (may_crash and -process.returncode in (signal.SIGABRT, signal.SIGSEGV)):
        assert process.returncode in (1, -(sent or 0)) and process.returncode
        assert cause in complaints
    assert ("exiting now" in complaints) == (state == "stuck in h5py")


def test_closing_frees_the_ram_cache(shards, framework):
    def ram_caches():
        lines = Path("/proc/self/maps").read_text().splitlines()
        for descriptor in Path("/proc/self/fd").iterdir():
            with contextlib.suppress(OSError):
                lines.append(os.readlink(descriptor))
        return {line[line.index("/memfd") :] for line in lines if "/memfd:dali_cosmo" in line}

    before = ram_caches()
    with loader_class(framework)(shards, 2, cache="ram") as loader:
        assert len(list(loader)) == 6 and ram_caches() - before
    assert ram_caches() <= before


def test_two_thousand_files_under_a_limit_of_128_descriptors(tmp_path):
    spec = numbered_shards(tmp_path, [1] * 2000, side=2)
    numbered_shards(tmp_path, [1] * 600, side=2, scaleoffset=2)
    numbered_shards(tmp_path, [1] * 300, side=2, compression="gzip")
    program = """
        import json, resource, sys
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        from dali_cosmo.torch import Loader
        spec = json.loads(sys.argv[1])
        both = zip(Loader(spec, 50, threads=8), Loader(spec, 50, train=False))
        print(sum(int(batch["x"][:, 0, 0, 0].sum()) for pair in both for batch in pair))
    """
    result = run(python_command(program, json.dumps(spec)), XDG_CACHE_HOME=caches_beside(tmp_path))
    assert int(result.stdout) == 2 * sum(range(2000))


def caches_beside(folder):
    """A cache folder with the compiled kernels, in which catalogues can be forgotten."""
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
    shutil.copytree(ROOT / "dali_cosmo", site / "dali_cosmo", ignore=lambda *_: ["__pycache__"])
    installed = sorted(site.rglob("*"))
    program = """
        import json, sys
        sys.path.insert(0, sys.argv[2])
        from dali_cosmo import Samples, __file__, _notice
        _notice._PATIENCE_SECONDS = 3600
        print(__file__.startswith(sys.argv[2]), Samples(json.loads(sys.argv[1]))[8]["x"].mean())
    """
    command = python_command(program, json.dumps(shards), site)
    homes = [tmp_path / "home", tmp_path / "home", "/proc/nowhere"]
    ranks = [start(command, XDG_CACHE_HOME=str(h), PYTHONDONTWRITEBYTECODE="1") for h in homes]
    assert [rank.communicate() for rank in ranks] == [("True 8.0\n", "")] * 3
    assert sorted(site.rglob("*")) == installed and list(homes[0].glob("*/kernels/*"))
    assert run(command, XDG_CACHE_HOME=str(homes[0])).stdout == "True 8.0\n"
