"""A file that changes during a run gives an error, and never a batch with its new bytes."""

import json
import os
import signal
from pathlib import Path
from resource import RLIMIT_NOFILE

import h5py
import numpy as np
import pytest
from support import (
    as_numpy,
    error_of,
    loader_class,
    numbered_shards,
    overwrite,
    python_command,
    run,
)

from dali_cosmo import DataError, Samples
from dali_cosmo._read.concurrency import Concurrency
from dali_cosmo._read.kernel.launch import KernelLauncher
from dali_cosmo._storage import open_files, versions

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("options", [{}, {"mmap": False}, {"cache": "ram"}], ids=str)
@pytest.mark.parametrize("storage", [{}, {"chunks": (1, 32, 32, 32)}], ids=str)
def test_a_file_is_rewritten_in_place(tmp_path, monkeypatch, framework, engine, options, storage):
    monkeypatch.setattr(versions, "SECONDS_BETWEEN_CHECKS", 10**6)
    spec = numbered_shards(tmp_path, [64], side=32, **storage)
    os.utime(tmp_path / "rec0.h5", (1, 1))
    error = error_of(framework)
    options = {"outputs": ["x", "y"], "shuffle": False, **engine, **options}
    with loader_class(framework)(spec, 1, **options) as loader:  # noqa: SIM117
        with pytest.raises(error, match="rec0.h5 has changed"):
            for step, (x, y) in enumerate(loader):
                assert (as_numpy(x) == as_numpy(y)).all()
                if step == 2:
                    with h5py.File(tmp_path / "rec0.h5", "r+") as file:
                        file["cube"][...] = -1


def test_on_slow_storage_a_file_is_checked_once_a_batch_after_all_its_reads(tmp_path, monkeypatch):
    spec = numbered_shards(tmp_path, [4, 4], side=64)
    checks = []
    check = open_files.OpenFile.check

    def recording_check(file):
        checks.append(file)
        return check(file)

    always_true = property(lambda _: True, lambda *_: None)
    monkeypatch.setattr(Concurrency, "is_waiting", always_true, raising=False)
    monkeypatch.setattr(open_files.OpenFile, "check", recording_check)
    options = {"mmap": False, "prefetch": 0, "device": "cpu", "train": False, "skip_errors": 4}
    with loader_class("torch")(spec, 8, **options) as loader:
        assert next(iter(loader))["valid"].all()
        assert len(checks) == 2
        monkeypatch.setattr(versions.PathChecks, "check_if_due", lambda *_: None)
        os.utime(tmp_path / "rec1.h5", (1, 1))
        assert next(iter(loader))["valid"].tolist() == [True] * 4 + [False] * 4


def before_each_kernel(monkeypatch, action):
    run_kernel = KernelLauncher.run

    def act_and_run(*arguments):
        action()
        return run_kernel(*arguments)

    monkeypatch.setattr(KernelLauncher, "run", act_and_run)


@pytest.mark.parametrize("storage", [{}, {"compression": "gzip"}], ids=str)
def test_a_mapped_file_is_cut_short_during_the_copy(tmp_path, monkeypatch, engine, storage):
    spec = numbered_shards(tmp_path, [8], side=32, **storage)
    with loader_class("torch")(spec, 8, prefetch=0, mmap=True, threads=1, **engine) as loader:
        before_each_kernel(monkeypatch, lambda: os.truncate(tmp_path / "rec0.h5", 100))
        with pytest.raises(DataError, match="rec0.h5 has changed .*now 100"):
            next(iter(loader))


def allow_four_open_files(monkeypatch):
    """The package keeps a sixteenth of the process's limit open."""

    def getrlimit(kind):
        return (64, 64) if kind == RLIMIT_NOFILE else (-1, -1)

    monkeypatch.setattr("resource.getrlimit", getrlimit)


@pytest.fixture
def loader_over_the_limit(tmp_path, monkeypatch):
    """A loader of 20 files that may keep 4 open, after it has read them all twice."""
    monkeypatch.setattr(versions, "SECONDS_BETWEEN_CHECKS", 10**6)
    spec = numbered_shards(tmp_path, [1] * 20, side=16)
    with monkeypatch.context() as patched:
        allow_four_open_files(patched)
        loader = loader_class("torch")(spec, 20, prefetch=0, threads=1, train=False, device="cpu")
    with loader:
        for _ in range(2):
            assert [batch["x"][:, 9, 9, 9].tolist() for batch in loader] == [list(range(20))]
        yield loader


def test_files_beyond_the_limit_keep_a_mapping_and_no_descriptor(
    loader_over_the_limit, tmp_path, monkeypatch
):
    def mapped():
        return Path("/proc/self/maps").read_text().count(f"{tmp_path}/rec")

    links = [os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()]
    assert mapped() == 20
    assert sum(str(tmp_path) in link for link in links) == 4
    monkeypatch.setattr(open_files.OpenFile, "__init__", None)  # so none is opened again
    assert len(list(loader_over_the_limit)) == 1
    loader_over_the_limit.close()
    assert mapped() == 0


@pytest.mark.parametrize("change", ["rewritten", "cut short", "deleted"])
def test_a_file_that_keeps_only_its_mapping_changes_during_the_read(
    loader_over_the_limit, tmp_path, monkeypatch, change
):
    path = tmp_path / "rec15.h5"
    actions = {
        "rewritten": lambda: overwrite(path, path.stat().st_size - 99, b"new"),
        "cut short": lambda: os.truncate(path, 100),
        "deleted": lambda: path.unlink(missing_ok=True),
    }
    before_each_kernel(monkeypatch, actions[change])
    with pytest.raises(DataError, match="rec15.h5 (has changed|was deleted)"):
        list(loader_over_the_limit)


def test_without_room_for_mappings_files_take_turns(tmp_path, monkeypatch):
    monkeypatch.setattr(open_files, "_MAX_RESTING_BYTES", 60_000)
    allow_four_open_files(monkeypatch)
    samples = Samples(numbered_shards(tmp_path, [1] * 20, side=16))
    for _ in range(2):
        assert [sample["x"][9, 9, 9] for sample in samples] == list(range(20))
    assert Path("/proc/self/maps").read_text().count(f"{tmp_path}/rec") <= 4 + 3


@pytest.mark.parametrize("storage", [{}, {"shuffle": True, "chunks": (8, 16, 16, 16)}], ids=str)
def test_a_page_that_fails_once_is_read_again(tmp_path, monkeypatch, storage):
    """As after a transient disk error: the size and the time are as they were.

    The zeros of the failed page unshuffle without an error, and must not be kept as the chunk.
    """
    samples = Samples(numbered_shards(tmp_path, [8], side=16, **storage))
    path = tmp_path / "rec0.h5"
    content = path.read_bytes()
    times = path.stat()
    check = open_files.OpenFile.check
    has_failed = False

    def fail_once():
        nonlocal has_failed
        if not has_failed:
            has_failed = True
            os.truncate(path, 100)

    def restored_first(file):
        path.write_bytes(content)
        os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
        check(file)

    before_each_kernel(monkeypatch, fail_once)
    monkeypatch.setattr(open_files.OpenFile, "check", restored_first)
    assert np.array_equal(samples[7]["x"], np.full((16,) * 3, 7))
    assert has_failed


@pytest.mark.parametrize("fault", ["mapping[8192]", "os.kill(os.getpid(), signal.SIGBUS)"])
def test_other_bus_errors_go_to_the_handler_that_was_there(shards, tmp_path, fault):
    program = f"""
        import faulthandler, json, mmap, os, signal, sys
        from dali_cosmo import Samples
        samples = Samples(json.loads(sys.argv[1]))
        samples[0]
        faulthandler.enable()
        samples[1]
        with open(sys.argv[2], "w+b") as file:
            file.truncate(2**16)
            mapping = mmap.mmap(file.fileno(), 0)
            file.truncate(0)
        {fault}
    """
    result = run(python_command(program, json.dumps(shards), tmp_path / "own"), check=False)
    assert result.returncode == -signal.SIGBUS
    assert "Fatal Python error: Bus error" in result.stderr
