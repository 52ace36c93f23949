"""A loader on a GPU in a larger program: its inputs, its pinned memory, forks and warnings."""

import contextlib
import json
import os
import re
from pathlib import Path

import numpy as np
import pytest
from support import ALL_48, numbered_shards, python_command, run

from dali_cosmo._arrays import address_of
from dali_cosmo._graph import cuda, pinned
from dali_cosmo._loader.api.config import make_config
from dali_cosmo._loader.lifecycle.runner import Runner

pytestmark = pytest.mark.gpu
HUGE_PAGE_BYTES = 2**21


@pytest.fixture
def cubes(tmp_path):
    return {**numbered_shards(tmp_path, [40, 40], side=16), "symmetry": ALL_48}


def test_labels_draws_and_matrices_are_one_input(cubes):
    outputs = ["x", "y", "index", "valid", "origin", "symmetry"]
    config = make_config(cubes, 4, {"outputs": outputs})
    with contextlib.closing(Runner(config)) as runner:
        assert len(runner.graph.inputs) == 2  # the field is the other


@pytest.mark.parametrize("options", ["", "transform=lambda s: {**s, 'x': s['x'].gpu()}"])
def test_a_program_may_fork_after_building_a_loader(cubes, options):
    program = f"""
        import json, multiprocessing, os, sys, torch
        from dali_cosmo._graph import cuda
        from dali_cosmo.torch import Loader

        def train(rank):
            os.environ.update(RANK=str(rank), WORLD_SIZE="2")
            labels = []
            for batch in list(loader):
                assert batch["x"].is_cuda
                assert (batch["x"].cpu().numpy().T == batch["y"].cpu().numpy()).all()
                labels += batch["y"].cpu().tolist()
            return labels

        loader = Loader(json.loads(sys.argv[1]), 4, device="gpu:0", {options})
        repr(loader)
        len(loader)
        loader.state_dict()
        assert not torch.cuda.is_initialized()
        assert cuda._driver.cache_info().currsize == 0  # we have not even loaded the driver
        with multiprocessing.get_context("fork").Pool(2, maxtasksperchild=1) as pool:
            first_labels, second_labels = pool.map(train, [0, 1], chunksize=1)
        print(sorted(first_labels + second_labels) == list(range(80)))
    """
    assert run(python_command(program, json.dumps(cubes))).stdout == "True\n"


def test_a_fork_after_the_first_batch_is_named_as_the_cause(cubes):
    program = """
        import json, multiprocessing, sys
        from dali_cosmo.torch import Loader

        loader = Loader(json.loads(sys.argv[1]), 4)
        next(iter(loader))
        child = multiprocessing.get_context("fork").Process(target=list, args=[loader])
        child.start()
        child.join()
    """
    result = run(python_command(program, json.dumps(cubes)))
    assert "fork" in result.stderr.splitlines()[-1]


def describe_mapping(array, table):
    """The text that a table in /proc/self has for the memory mapping in which an array lies."""
    text = Path("/proc/self", table).read_text()
    entries_by_start = {}
    for entry in re.split(r"^(?=[0-9a-f]{8,}[- ])", text, flags=re.M):  # each begins at an address
        if entry:
            start = int(re.match(r"\w+", entry)[0], 16)
            entries_by_start[start] = entry
    nearest_start = max(start for start in entries_by_start if start <= address_of(array))
    return entries_by_start[nearest_start]


def test_pinned_pages_are_huge_and_stay_out_of_a_fork():
    memory = pinned.allocate_pinned(0, 3 * 2**20)
    assert address_of(memory) % HUGE_PAGE_BYTES == 0
    flags = describe_mapping(memory, "smaps").partition("VmFlags:")[2].split()
    assert "dc" in flags  # do not copy on fork
    if os.path.exists("/sys/kernel/mm/transparent_hugepage"):
        assert "hg" in flags  # huge pages were asked for


@pytest.mark.parametrize(
    "numa_node, policy", [("0\n", "prefer:0"), ("-1\n", "default"), ("", "default")]
)
def test_pinned_pages_lie_on_the_gpus_numa_node(tmp_path, monkeypatch, numa_node, policy):
    if not os.path.exists("/proc/self/numa_maps"):
        pytest.skip("this kernel has no NUMA")
    monkeypatch.setattr(pinned, "_PCI_DEVICES", tmp_path)
    assert re.fullmatch(r"[0-9a-f]{4}:[0-9a-f]{2}:[0-9a-f]{2}\.\d", cuda.bus_id(0))
    if numa_node:
        device_folder = tmp_path / cuda.bus_id(0)
        device_folder.mkdir()
        (device_folder / "numa_node").write_text(numa_node)
    memory = pinned.allocate_pinned(0, 2**22)
    memory[:] = np.uint8(1)
    assert describe_mapping(memory, "numa_maps").split()[1] == policy


def test_no_warning_of_libraries_that_no_operator_uses(cubes):
    """DALI 2.4 has such a warning, but asks whether it needs a GPU before it has any operator."""
    program = """
        import json, sys
        from nvidia.dali import backend
        from dali_cosmo import pipeline
        from dali_cosmo.torch import Loader

        backend.GetCufftVersion = backend.GetNppVersion = lambda: -1
        next(iter(Loader(json.loads(sys.argv[1]), 4)))
        pipeline(json.loads(sys.argv[1]), 4).run()
    """
    printed = run(python_command(program, json.dumps(cubes)), PYTHONWARNINGS="always").stderr
    assert "cuFFT" not in printed
    assert "NPP" not in printed


@pytest.mark.parametrize(
    "options, expected",
    [
        ({"threads": 8}, 4),
        ({"threads": 7}, 2),
        ({"threads": 8, "prefetch": 2}, 2),
        ({"threads": 8, "device": "cpu"}, 2),
    ],
)
def test_many_threads_read_further_ahead_for_a_gpu(cubes, options, expected):
    config = make_config(cubes, 4, options)
    assert config.options.prefetch == expected
