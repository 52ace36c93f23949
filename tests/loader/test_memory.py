"""The buffer stays within its size, and the automatic cache gets no job killed."""

import contextlib
import itertools
import json
import os
import sys
import zlib
from pathlib import Path

import h5py
import numpy as np
import pytest
from support import ROOT, python_command, run, start, wait_until

from dali_cosmo import SpecError
from dali_cosmo._os import machine
from dali_cosmo.torch import Loader

MIB = 2**20
MAP_BYTES = 256 * 256 * 4


def write_maps(path, count):
    """Every value of map i is i, so the file is small and quick to decode."""
    with h5py.File(path, "w") as file:
        maps = file.create_dataset(
            "v", (count, 256, 256), "f4", chunks=(16, 128, 128), compression=1
        )
        for first in range(0, count, 16):
            numbers = np.arange(first, first + 16, dtype="f4").repeat(128 * 128)
            chunk = zlib.compress(numbers.tobytes(), 1)
            for corner in itertools.product((0, 128), repeat=2):
                maps.id.write_direct_chunk((first, *corner), chunk)
    return str(path)


def spec_of(**keys):
    return {"fields": {"x": {"dataset": "v", "axes": "nxy"}}, **keys}


@pytest.fixture
def control_group():
    """A new group below this process's own, of version 1. Making one takes root's rights."""
    lines = Path("/proc/self/cgroup").read_text().splitlines()
    own_paths = [line.split(":")[2] for line in lines if line.split(":")[1] == "memory"]
    try:
        folder = Path(f"/sys/fs/cgroup/memory{own_paths[0]}", f"dali_cosmo-test-{os.getpid()}")
        folder.mkdir()
    except (IndexError, OSError):
        pytest.skip("no control group for memory can be made")
    yield folder
    wait_until(lambda: not (folder / "cgroup.procs").read_text())
    folder.rmdir()


def read_counter(control_group, name):
    counters = dict(
        line.split() for line in (control_group / "memory.stat").read_text().splitlines()
    )
    return int(counters[name])


@pytest.mark.slow
def test_ranks_that_train_and_validate_under_a_limit_are_not_killed(tmp_path, control_group):
    limit = 1200 * MIB
    (control_group / "memory.limit_in_bytes").write_text(str(limit))
    splits = {
        "train": {"files": write_maps(tmp_path / "train.h5", 4800)},  # as much as the limit
        "val": {"files": write_maps(tmp_path / "val.h5", 1600)},
    }
    program = [sys.executable, str(ROOT / "tests/programs/under_memory_limit.py")]
    in_group = ["sh", "-c", 'echo $$ > "$0"/cgroup.procs && exec "$@"', str(control_group)]
    with contextlib.ExitStack() as stack:
        ranks = []
        for shard in range(3):
            command = [*in_group, *program, json.dumps(spec_of(splits=splits)), str(shard), "3"]
            ranks.append(stack.enter_context(start(command)))
            stack.callback(ranks[-1].kill)

        def wait_for(word):
            for rank in ranks:
                assert rank.stdout.readline() == f"{word}\n", rank.stderr.read()

        def tell_all(line):
            for rank in ranks:
                print(line, file=rank.stdin, flush=True)

        wait_for("built")
        used_at_start = read_counter(control_group, "rss")
        free = limit - used_at_start
        tell_all("")
        wait_for("filled")
        assert 0.05 * free < read_counter(control_group, "shmem") < 0.25 * free
        batches_and_threads = 3 * 50 * MIB
        used = read_counter(control_group, "rss") + read_counter(control_group, "shmem")
        assert used - used_at_start < 0.25 * free + batches_and_threads

        # The job now takes more than the caches have left it.
        left_by_caches = limit - used
        tell_all(int(left_by_caches + 0.1 * free) // 3)
        wait_for("done")
        tell_all("")
        assert [rank.wait() for rank in ranks] == [0, 0, 0]


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"mmap": False}], ids=str)
def test_the_buffer_stays_within_its_size_at_ten_times_the_data(tmp_path, options):
    program = """
        import json, sys
        from pathlib import Path
        from dali_cosmo.torch import Loader

        def memory():
            lines = Path("/proc/self/status").read_text().splitlines()
            status = dict(line.split(":") for line in lines)
            return sum(int(status[key].split()[0]) for key in ("RssAnon", "RssShmem")) * 1024

        with Loader(json.loads(sys.argv[1]), 4, device="cpu", **json.loads(sys.argv[2])) as loader:
            before = memory()
            print(max(memory() for _ in range(2) for _ in loader) - before)
    """
    buffer_bytes = 48 * MIB
    batches_and_threads = 24 * MIB
    for count in (320, 3200):
        spec = spec_of(files=write_maps(tmp_path / f"{count}.h5", count))
        arguments = [json.dumps(spec), json.dumps(options | {"shuffle_buffer": buffer_bytes})]
        growth = int(run(python_command(program, *arguments)).stdout)
        assert 0.9 * buffer_bytes < growth < buffer_bytes + batches_and_threads


def test_a_buffer_beyond_the_free_memory_is_refused_if_the_data_would_fill_it(
    tmp_path, monkeypatch
):
    spec = spec_of(files=write_maps(tmp_path / "a.h5", 160))
    monkeypatch.setattr(machine, "available_memory", lambda: 2 * 160 * MAP_BYTES)
    Loader(spec, 1, shuffle_buffer="1 TB").close()
    monkeypatch.setattr(machine, "available_memory", lambda: 160 * MAP_BYTES)
    with pytest.raises(SpecError, match="shuffle_buffer: it takes 40 MiB"):
        Loader(spec, 1, shuffle_buffer="1 TB")
