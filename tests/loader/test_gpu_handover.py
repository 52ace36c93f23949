"""A batch in use is never overwritten, the loop never waits for the device, and memory returns."""

import gc
import itertools
import json
import math
import sys
import time

import pytest
import torch
from on_gpu import (
    INTERFACES,
    IS_SIMULATED,
    NEVER_BY_ITSELF,
    delay,
    endless,
    external_stream,
    is_on_the_device,
)
from support import ROOT, as_numpy, numbered_shards, python_command, run

from dali_cosmo import pipeline
from dali_cosmo._graph.pinned import allocate_pinned
from dali_cosmo._torch_streams import get_borrower
from dali_cosmo.torch import Loader

pytestmark = pytest.mark.gpu
SIDE = 64
FLOAT32_BYTES = 4
POOL_STEP_BYTES = 2**26  # DALI's pool of GPU memory grows by so much at a time
SETTLING_STEPS = 11  # after these, the batches that earlier tests have left are gone


@pytest.fixture
def cubes(tmp_path):
    """Batches of 4 MiB, whose memory DALI's pool soon gives out again. That of small ones waits."""
    return numbered_shards(tmp_path, [40, 40], side=SIDE)


@pytest.fixture
def large_cubes(tmp_path):
    """For batches of 32 MiB, since DALI's pool grows by 64 at a time."""
    return {**numbered_shards(tmp_path, [8], side=64), "epoch_size": 320}


@pytest.fixture(params=INTERFACES)
def interface(request):
    return request.param


@pytest.fixture(params=["default", "low", "high", "external"])
def stream(request):
    """The default stream, one of each priority, and one that PyTorch has not made."""
    if request.param == "external":
        with external_stream() as stream:
            yield stream
    elif request.param == "default":
        yield torch.cuda.default_stream()
    elif request.param == "low":
        yield torch.cuda.Stream(priority=0)
    else:
        yield torch.cuda.Stream(priority=-1)


def let_dali_catch_up(loader):
    """A simulated DALI would write a batch only when it is asked for, too late to spoil one."""
    if IS_SIMULATED:
        time.sleep(0.002)  # for our thread to give it the next one
        with loader.paused():
            pass


def make_pinned_batches(count):
    """Make host tensors to copy batches of 4 into.

    They are not PyTorch's own, since to free those it records events on streams that may be gone.
    """
    shape = (count, 4, SIDE, SIDE, SIDE)
    memory = allocate_pinned(0, math.prod(shape) * FLOAT32_BYTES)
    return list(torch.from_numpy(memory.view("f4").reshape(shape)))


def assert_copies_hold_their_samples(copies, indices_of_batches):
    """Every value of a sample is its index."""
    for copy, indices in zip(copies, indices_of_batches, strict=True):
        assert (indices == copy.numpy().T).all()


def reuse_free_memory(spec):
    """Run another loader, which overwrites any GPU memory that was freed too early."""
    list(Loader(spec, 4, seed=1))


def count_held_batches(batch):
    """How many batches like this one PyTorch has dropped, and DALI has not got back yet."""
    return len(get_borrower(0).held) // len(batch)


@pytest.mark.parametrize("is_closed_early", [False, True])
def test_queued_work_reads_a_dropped_batch_on_any_stream(cubes, interface, stream, is_closed_early):
    copies = make_pinned_batches(20)
    expected = [as_numpy(index) for [index] in Loader(cubes, 4, outputs=["index"], device="cpu")]
    loader, batches = endless(interface, cubes, 4)
    for copy, batch in zip(copies, batches, strict=False):
        let_dali_catch_up(loader)
        with torch.cuda.stream(stream):
            delay()
            copy.copy_(batch["x"], non_blocking=True)
    if is_closed_early:
        loader.close()
    del batch
    gc.collect()
    reuse_free_memory(cubes)
    stream.synchronize()
    assert_copies_hold_their_samples(copies, expected)


def test_a_dropped_batch_is_held_for_the_work_behind_it(cubes, interface):
    _, batches = endless(interface, cubes, 4)
    for _ in range(10):
        address = next(batches)["x"].data_ptr()
    next(batches)
    assert address in [held.tensor.data_ptr() for held in get_borrower(0).held]


def test_a_stream_may_be_destroyed_before_its_work_has_run(cubes):
    copies = make_pinned_batches(20)
    expected = []
    for copy, batch in zip(copies, Loader(cubes, 4), strict=True):
        expected.append(as_numpy(batch["index"]))
        with external_stream() as stream, torch.cuda.stream(stream):
            delay()
            copy.copy_(batch["x"], non_blocking=True)
    torch.cuda.synchronize()
    assert_copies_hold_their_samples(copies, expected)


def run_beside_a_stalled_stream(spec, interface, way, reading_steps, seconds=30):
    """Loop while a stream stalls, and return the program's report.

    At each of `reading_steps` it selects that stream in this `way`, and queues a read of the batch.
    """
    program = [sys.executable, ROOT / "tests/programs/stalled_stream.py"]
    arguments = [json.dumps(spec), interface, way, seconds, *reading_steps]
    result = run([*program, *arguments], **NEVER_BY_ITSELF)
    return json.loads(result.stdout)


def test_a_stalled_stream_neither_stops_the_loop_nor_holds_its_batches(cubes, interface):
    report = run_beside_a_stalled_stream(cubes, interface, "context", [])
    assert report["stalled"]
    assert report["held"] <= 8


@pytest.mark.parametrize("way", ["context", "with", "accelerator", "thread", "external"])
def test_a_batch_that_is_queued_on_a_long_stalled_stream_is_kept(cubes, way):
    report = run_beside_a_stalled_stream(cubes, "Loader", way, [20, 35])
    assert report["stalled"]
    assert report["freed"] == []
    assert report["wrong"] == []
    assert report["held"] <= 14


@pytest.mark.parametrize("way", ["context", "external", "worker"])
def test_the_loop_waits_for_a_stalled_stream_that_is_given_every_batch(cubes, way):
    report = run_beside_a_stalled_stream(cubes, "Loader", way, range(50), seconds=1)
    assert report["wrong"] == []
    assert report["held"] <= 8


def test_a_new_lagging_stream_at_each_step_holds_few_batches(cubes):
    [host] = make_pinned_batches(1)
    held_counts = []
    _, batches = endless("Loader", cubes, 4)
    for batch in itertools.islice(batches, 60):
        with torch.cuda.stream(torch.cuda.Stream()):
            delay(10)
            host.copy_(batch["x"], non_blocking=True)
        held_counts.append(count_held_batches(batch))
    assert 1 <= max(held_counts[SETTLING_STEPS:]) <= 32  # those that were alive at any of 8 steps


def test_a_model_on_another_stream_holds_few_batches(cubes, interface):
    [host] = make_pinned_batches(1)
    stream = torch.cuda.Stream()
    held_counts = []
    _, batches = endless(interface, cubes, 4)
    for batch in itertools.islice(batches, 30):
        with torch.cuda.stream(stream):
            delay()
            host.copy_(batch["x"], non_blocking=True)
        held_counts.append(count_held_batches(batch))
    assert 1 <= max(held_counts[SETTLING_STEPS:]) <= 5


@pytest.mark.parametrize(
    "interface, options",
    [
        ("Loader", ""),
        ("Loader", "engine='fused'"),
        ("Loader", "transform=dict"),
        ("Loader", "mmap=False"),
        ("DALIGenericIterator", ""),
    ],
)
def test_no_wait_for_the_device_and_no_new_memory(simulator, large_cubes, interface, options):
    """The loop itself waits for nothing."""
    program = f"""
        import json, sys, time, gpu_sim, torch
        from on_gpu import endless

        host = torch.empty(32, 64, 64, 64).pin_memory()
        loader, batches = endless({interface!r}, json.loads(sys.argv[1]), 32, {options})
        for step, batch in zip(range(60), batches):
            host.copy_(batch["x"], non_blocking=True)
            if step % 13 == 4:
                time.sleep(0.4)  # a slow step, in which the queues fill
            if step == 5:
                early = gpu_sim.counts()
        late = gpu_sim.counts()
        print(late["device_waits"])
        for key in ("pinned_memory", "device_memory", "bytes_pageable_to_device"):
            print(late[key] - early[key])
    """
    printed = run(python_command(program, json.dumps(large_cubes))).stdout
    device_waits, new_pinned, new_on_device, sent_from_pageable = map(int, printed.split())
    assert device_waits == 0
    assert new_pinned == 0
    assert sent_from_pageable == 0
    assert new_on_device <= POOL_STEP_BYTES  # if DALI once has all its inputs at a time


def test_run_on_a_stream_waits_for_no_other(cubes):
    program = """
        import json, sys, torch
        from on_gpu import Stall
        from dali_cosmo import pipeline

        pipe = pipeline(json.loads(sys.argv[1]), 4)
        stall = Stall()
        loop_stream = torch.cuda.Stream()
        stalled_stream = torch.cuda.Stream()
        for step in range(18):
            if step == 6:
                stall.begin(stalled_stream)
            pipe.run(loop_stream)
        print(not stall.has_ended and not stalled_stream.query())
        stall.end()
    """
    assert run(python_command(program, json.dumps(cubes)), **NEVER_BY_ITSELF).stdout == "True\n"


@pytest.mark.parametrize("pauses", [False, True])
@pytest.mark.parametrize("new_stream_at", [None, 8])
def test_run_on_a_stream_gives_the_right_values_there(cubes, pauses, new_stream_at):
    expected = [as_numpy(batch["index"]) for batch in Loader(cubes, 4, device="cpu")]
    pipe = pipeline(cubes, 4, prefetch=0)
    stream = torch.cuda.Stream()
    copies = make_pinned_batches(20)
    for step, copy in enumerate(copies):
        if step == new_stream_at:
            stream = torch.cuda.Stream()
        if pauses:
            with pipe.paused():
                pass
        x, _ = pipe.run(stream)
        with torch.cuda.stream(stream):
            delay()
            copy.copy_(torch.as_tensor(x.as_tensor(), device="cuda"), non_blocking=True)
        del x
    torch.cuda.synchronize()
    assert_copies_hold_their_samples(copies, expected)


@pytest.mark.parametrize("ending", ["close", "collect"])
def test_the_gpus_memory_is_given_back(large_cubes, interface, ending):
    gc.collect()
    # A batch is two of the pool's steps, so its middle shares an allocation with nothing else.
    loader, batches = endless(interface, large_cubes, 128)
    middles = {batch["x"].data_ptr() + POOL_STEP_BYTES for batch in itertools.islice(batches, 6)}
    assert all(is_on_the_device(address) for address in middles)
    if ending == "close":
        loader.close()
    else:
        del loader, batches
        gc.collect()
    assert not any(is_on_the_device(address) for address in middles)


def test_closing_leaves_no_memory_at_all(simulator, large_cubes, interface):
    program = f"""
        import itertools, json, sys, gpu_sim
        from on_gpu import endless

        loader, batches = endless({interface!r}, json.loads(sys.argv[1]), 32)
        assert len(list(itertools.islice(batches, 8))) == 8
        loader.close()
        print(gpu_sim.counts()["device_memory"], gpu_sim.counts()["pinned_memory"])
    """
    assert run(python_command(program, json.dumps(large_cubes))).stdout == "0 0\n"


def test_short_loops_leave_nothing_behind(simulator, large_cubes):
    device_bytes = []
    with Loader(large_cubes, 32) as loader:
        for epoch in range(20):
            loader.set_epoch(epoch)
            next(iter(loader))
            device_bytes.append(simulator.counts()["device_memory"])
    growth = device_bytes[-1] - device_bytes[2]
    assert growth <= 2 * POOL_STEP_BYTES  # a batch left by each loop would make over 8 steps


def test_kept_batches_and_their_views_outlive_the_loader(cubes, interface):
    loader, batches = endless(interface, cubes, 4)
    kept = [(batch["x"][1], batch["index"]) for batch in itertools.islice(batches, 20)]
    loader.close()
    gc.collect()
    reuse_free_memory(cubes)
    for second_sample, indices in kept:
        assert (as_numpy(second_sample) == as_numpy(indices)[1]).all()
