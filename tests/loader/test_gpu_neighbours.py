"""A loader on a GPU as a neighbour: its inputs, its pinned memory, forks and warnings."""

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
from dali_cosmo.torch import Loader

pytestmark = pytest.mark.gpu


@pytest.fixture
def cubes(tmp_path):
    return {**numbered_shards(tmp_path, [40, 40], side=16), "symmetry": ALL_48}


def test_labels_draws_and_matrices_are_one_input(cubes):
    outputs = ["x", "y", "index", "valid", "origin", "symmetry"]
    with Loader(cubes, 4, outputs=outputs) as loader:
        assert len(loader._runner.graph.inputs) == 2


@pytest.mark.parametrize("options", ["", "transform=lambda s: {**s, 'x': s['x'].gpu()}"])
def test_a_program_may_fork_after_building_a_loader(cubes, options):
    program = f"""
        import json, multiprocessing, os, sys, torch
        from dali_cosmo._graph import cuda
        from dali_cosmo.torch import Loader

        def train(rank):
            os.environ.update(RANK=str(rank), WORLD_SIZE="2")
            batches = [(batch["x"], batch["y"]) for batch in loader]
            for x, y in batches:
                assert x.is_cuda and (x.cpu().numpy().T == y.cpu().numpy()).all()
            return [each for _, y in batches for each in y.cpu().tolist()]

        loader = Loader(json.loads(sys.argv[1]), 4, device="gpu:0", {options})
        repr(loader), len(loader), loader.state_dict()
        assert not (torch.cuda.is_initialized() or cuda._driver.cache_info().currsize)
        with multiprocessing.get_context("fork").Pool(2, maxtasksperchild=1) as pool:
            print(sorted(sum(pool.map(train, [0, 1], 1), [])) == list(range(80)))
    """
    assert run(python_command(program, json.dumps(cubes))).stdout == "True\n"


def test_a_fork_after_the_first_batch_is_named_as_the_cause(cubes):
    program = """
        import json, multiprocessing, sys
        from dali_cosmo.torch import Loader

        next(iter(loader := Loader(json.loads(sys.argv[1]), 4)))
        child = multiprocessing.get_context("fork").Process(target=list, args=[loader])
        child.start(), child.join()
    """
    assert "fork" in run(python_command(program, json.dumps(cubes))).stderr.splitlines()[-1]


def mapping_of(array, table):
    """The text that a table in /proc/self has for the mapping in which an array lies."""
    entries = re.split(r"^(?=[0-9a-f]{8,}[- ])", Path("/proc/self", table).read_text(), flags=re.M)
    starts = {int(re.match(r"\w+", entry)[0], 16): entry for entry in entries if entry}
    return starts[max(start for start in starts if start <= address_of(array))]


def test_pinned_pages_are_huge_and_stay_out_of_a_fork():
    memory = pinned.pinned_bytes(0, 3 * 2**20)
    flags = mapping_of(memory, "smaps").partition("VmFlags:")[2].split()
    assert "dc" in flags and address_of(memory) % 2**21 == 0
    assert "hg" in flags or not os.path.exists("/sys/kernel/mm/transparent_hugepage")


@pytest.mark.parametrize(
    "told, policy", [("0\n", "prefer:0"), ("-1\n", "default"), ("", "default")]
)
def test_pinned_pages_lie_on_the_gpus_numa_node(tmp_path, monkeypatch, told, policy):
    if not os.path.exists("/proc/self/numa_maps"):
        pytest.skip("this kernel has no NUMA")
    monkeypatch.setattr(pinned, "_PCI_DEVICES", tmp_path)
    assert re.fullmatch(r"[0-9a-f]{4}:[0-9a-f]{2}:[0-9a-f]{2}\.\d", cuda.bus_id(0))
    if told:
        (tmp_path / cuda.bus_id(0)).mkdir()
        (tmp_path / cuda.bus_id(0) / "numa_node").write_text(told)
    memory = pinned.pinned_bytes(0, 2**22)
    memory[:] = np.uint8(1)
    assert mapping_of(memory, "numa_maps").split()[1] == policy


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
    assert make_config(cubes, 4, options).options.prefetch == expected
