"""A running loader leaves the model's GPU alone, and never overwrites what the model may read."""

import gc
import json
import os
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from support import ALL_48, as_numpy, numbered_shards, python_command, run

from dali_cosmo._arrays import address_of
from dali_cosmo._graph import cuda, pinned
from dali_cosmo.torch import Loader

pytestmark = pytest.mark.gpu


@pytest.fixture
def cubes(tmp_path):
    return {**numbered_shards(tmp_path, [40, 40], side=16), "symmetry": ALL_48}


@pytest.mark.parametrize("options", ["", "engine='fused'", "transform=dict", "mmap=False"])
def test_no_wait_for_the_device_and_no_new_memory(simulator, tmp_path, options):
    """Batches of 32 MiB, since DALI's pool grows by 64 at a time. The loop waits for nothing."""
    program = f"""
        import itertools, json, sys, time, gpu_sim, torch
        from dali_cosmo.torch import Loader

        host, counts = torch.empty(32, 64, 64, 64).pin_memory(), []
        loader = Loader(json.loads(sys.argv[1]), 32, {options})
        for step, batch in zip(range(60), itertools.chain.from_iterable(itertools.repeat(loader))):
            host.copy_(batch["x"], non_blocking=True)
            time.sleep(0.4 * (step % 13 == 12))
            if step in (5, 59):
                counts.append(gpu_sim.counts())
        keys = "pinned_memory", "device_memory", "bytes_pageable_to_device"
        print(counts[1]["device_waits"], *(counts[1][key] - counts[0][key] for key in keys))
    """
    spec = {**numbered_shards(tmp_path, [8], side=64), "epoch_size": 320}
    assert run(python_command(program, json.dumps(spec))).stdout.split() == ["0"] * 4


@pytest.mark.parametrize("priority", [None, 0, -1])
@pytest.mark.parametrize("is_closed_early", [False, True])
def test_queued_work_reads_a_dropped_batch_on_any_stream(cubes, priority, is_closed_early):
    stream = torch.cuda.default_stream() if priority is None else torch.cuda.Stream(None, priority)
    copies = [torch.empty(4, 16, 16, 16).pin_memory() for _ in range(20)]
    loader, expected = Loader(cubes, 4), []
    for copy, batch in zip(copies, loader, strict=True):
        expected.append(as_numpy(batch["index"]))
        with torch.cuda.stream(stream):
            if not os.environ.get("GPU_SIM_HOME"):  # the simulator is slow by itself
                torch.cuda._sleep(10**7)
            copy.copy_(batch["x"], non_blocking=True)
    if is_closed_early:
        loader.close()
    del batch
    gc.collect()
    list(Loader(cubes, 4, seed=1))
    stream.synchronize()
    for copy, index in zip(copies, expected, strict=True):
        assert (index == copy.numpy().T).all()


def test_a_model_on_another_stream_holds_few_batches(cubes):
    host, stream, most = torch.empty(4, 16, 16, 16).pin_memory(), torch.cuda.Stream(), 0
    with Loader(cubes, 4) as loader:
        for batch in loader:
            with torch.cuda.stream(stream):
                host.copy_(batch["x"], non_blocking=True)
            most = max(most, len(loader._dispenser._outlets[0]._handover._held))
    assert 1 <= most <= 3


def test_short_loops_leave_nothing_behind(simulator, tmp_path):
    spec, taken = {**numbered_shards(tmp_path, [8], side=64), "epoch_size": 320}, []
    for _ in range(20):
        with Loader(spec, 32) as loader:
            next(iter(loader))
        taken.append(simulator.counts()["device_memory"])
    assert taken[-1] - taken[2] <= 2**27  # a batch left by each would be over 2**29


def test_kept_batches_and_their_views_outlive_the_loader(cubes):
    with Loader(cubes, 4) as loader:
        kept = [(batch["x"][1], batch["index"]) for batch in loader]
    gc.collect()
    list(Loader(cubes, 4, seed=1))
    assert all((as_numpy(x) == as_numpy(index)[1]).all() for x, index in kept)


def test_a_model_captures_and_replays_a_cuda_graph(cubes):
    if os.environ.get("GPU_SIM_HOME"):
        pytest.skip("the simulator runs no model")
    given, graph = torch.zeros(4, 16, 16, 16, device="cuda"), torch.cuda.CUDAGraph()
    with Loader(cubes, 4) as loader:
        for step, batch in enumerate(loader):
            given.copy_(batch.pop("x"))
            if step == 6:
                with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                    doubled = 2 * given
                    index = batch.pop("index").device  # so a tensor is freed during the capture
            if step > 6:
                graph.replay()
                assert doubled.device == index and (doubled[:, 0, 0, 0] == 2 * batch["y"]).all()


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
