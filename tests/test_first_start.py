"""Ranks that share a cache folder share the work of a first start, and survive its damage."""

import importlib.metadata
import json
import os
import re
import signal
import sys
import time

import pytest
from support import ROOT, noise, numbered_shards, python_command, run, start, write

from dali_cosmo import Spec

pytestmark = pytest.mark.slow

# A rank prints how many files it opened, how many kernels it compiled, and its samples' files.
# It hangs in the function that its second argument names. Its kernels are small ones.
RANK = """
    import errno, fcntl, json, sys, time
    from dali_cosmo import Samples, _sharing
    from dali_cosmo._formats.hdf5 import format
    from dali_cosmo._jit.compiler import _Linker

    def no_locks(*_):
        raise OSError(524, "Unknown error 524")

    def counted(module, name, calls):
        original = getattr(module, name)

        def call(*arguments, **keywords):
            calls.append(arguments)
            if name == sys.argv[2]:
                print("busy", flush=True)
                time.sleep(600)
            return original(*arguments, **keywords)

        setattr(module, name, call)

    fcntl.flock = no_locks
    opened = []
    compiled = []
    _sharing._SECONDS_UNTIL_DEAD = 5
    counted(format, "open_file", opened)
    counted(_Linker, "_compile", compiled)
    print("ready", flush=True)
    sys.stdin.readline()
    samples = Samples(json.loads(sys.argv[1]))
    kernels = [call for call in compiled if call[1].startswith("_shuffle_in_place")]
    num_opened = len(opened)
    files = [str(samples.locate(index).file) for index in range(len(samples))]
    print(json.dumps([num_opened, len(kernels), files]))
"""


@pytest.fixture
def rank(tmp_path):
    """A function that starts a rank, which then waits for a line on its stdin."""
    spec = json.dumps({**numbered_shards(tmp_path, [1] * 300, side=1), "select": {"random": 5}})

    def started(stuck_in=""):
        process = start(python_command(RANK, spec, stuck_in), XDG_CACHE_HOME=str(tmp_path / "home"))
        assert process.stdout.readline() == "ready\n", process.stderr.read()
        return process

    return started


def results_of(processes):
    """Let ranks go. Give their total opens and compilations, and the samples they agree on."""
    for process in processes:
        process.stdin.write("go\n")
        process.stdin.flush()
    outputs = [process.communicate(timeout=120) for process in processes]
    assert [process.returncode for process in processes] == [0] * len(processes), outputs
    opens, kernels, samples = zip(*(json.loads(output) for output, _ in outputs), strict=True)
    assert len(set(map(tuple, samples))) == 1
    return sum(opens), sum(kernels), samples[0]


def test_ranks_open_each_file_and_compile_each_kernel_once_without_locks(rank):
    opens, kernels, samples = results_of([rank() for _ in range(4)])
    assert (opens, kernels) == (300, 1)
    assert results_of([rank()]) == (0, 0, samples)


@pytest.mark.parametrize(("work", "opens_left"), [("open_file", 300), ("_compile", 0)])
def test_a_killed_rank_holds_nobody_up_for_good(rank, work, opens_left):
    with rank(work) as doomed:
        doomed.stdin.write("go\n")
        doomed.stdin.flush()
        assert doomed.stdout.readline() == "busy\n"
        survivor = rank()
        doomed.send_signal(signal.SIGKILL)
    assert results_of([survivor])[:2] == (opens_left, 1)


def test_damaged_kernels_are_rebuilt_and_unused_ones_removed(rank, tmp_path):
    home = tmp_path / "home/dali_cosmo/kernels"
    home.mkdir(parents=True)
    for days in (31, 29):
        (home / f"old{days}").touch()
        os.utime(home / f"old{days}", (time.time() - days * 86_400,) * 2)
    samples = results_of([rank()])[2]
    assert [path.name for path in home.glob("old*")] == ["old29"]
    for damage in (
        lambda whole: b"",
        lambda whole: whole[: len(whole) // 2],
        lambda whole: whole[:200] + bytes(200) + whole[400:],
    ):
        for path in home.iterdir():
            path.write_bytes(damage(path.read_bytes()))
        assert results_of([rank()]) == (0, 1, samples)
    assert results_of([rank()]) == (0, 0, samples)


def test_check_leaves_a_job_nothing_to_compile_scan_or_list(tmp_path):
    for number in range(50):
        rows = 1101 if number == 37 else 1  # one chunk table is too long to be saved with a scan
        shape = (rows, 2, 2, 2)
        write(tmp_path / f"{number}.h5", {"v": noise(shape, "f4")}, chunks=(1, 2, 2, 2))
    field = {"dataset": "v", "axes": "nxyc", "vectors": [0, 1]}
    spec = Spec(files=tmp_path / "*.h5", fields={"x": field}, symmetry={"permute": "xy"})
    spec.save(tmp_path / "spec.yaml")
    job = """
        import h5py
        from dali_cosmo._jit.compiler import _Linker
        from dali_cosmo.torch import Loader
        _Linker._compile = h5py.h5f.open = None
        for options in ({}, {"engine": "dali", "mmap": False}, {"cache": "ram"}):
            print(len(list(Loader("spec.yaml", 100, **options))))
    """
    home = {"XDG_CACHE_HOME": str(tmp_path / "home"), "cwd": tmp_path}
    run(
        python_command("from dali_cosmo._cli.app import main; main()", "check", "spec.yaml"), **home
    )
    assert run(python_command(job), **home).stdout.split() == ["11"] * 3


def test_all_that_the_package_imports_is_declared():
    sources = "".join(path.read_text() for path in ROOT.glob("dali_cosmo/**/*.py"))
    imported = set(re.findall(r"^ *import (\w+)[\w.]*(?: as \w+)?$", sources, re.M))
    imported |= set(re.findall(r"^ *from (\w+)[\w.]* import ", sources, re.M))
    third_party = imported - sys.stdlib_module_names
    third_party -= {"dali_cosmo", "typing_extensions"}  # the second only for type checkers
    assert "llvmlite" in third_party

    requirements = importlib.metadata.requires("dali-cosmo")
    required = {re.match(r"[\w-]+", requirement)[0].lower() for requirement in requirements}
    providers = importlib.metadata.packages_distributions()
    for module in third_party - required:
        assert required & {name.lower() for name in providers[module]}, module
