"""CUDA graphs are captured beside running loaders. Only hardware can capture one."""

import gc
import json
import threading

import pytest
import torch
from on_gpu import INTERFACES, IS_SIMULATED, endless
from support import ALL_48, as_numpy, numbered_shards, python_command, run

from dali_cosmo._graph import captures
from dali_cosmo.torch import Loader

pytestmark = pytest.mark.gpu
on_hardware = pytest.mark.skipif(IS_SIMULATED, reason="the simulator runs no model")


@pytest.fixture
def cubes(tmp_path):
    """80 samples. Every value of a sample, and its label, is its index."""
    return {**numbered_shards(tmp_path, [40, 40], side=16), "symmetry": ALL_48}


@pytest.fixture(params=INTERFACES)
def interface(request):
    return request.param


def test_nothing_is_sent_or_freed_during_a_pause(simulator, cubes, interface):
    loader, batches = endless(interface, cubes, 4)
    loader_to_close, batches_to_close = endless(interface, cubes, 4)
    loader_to_collect, batches_to_collect = endless(interface, cubes, 4)
    next(batches_to_close)
    next(batches_to_collect)
    next(batches)
    with loader.paused():
        before = simulator.counts()
        asking_thread = threading.Thread(target=next, args=[batches])
        asking_thread.start()
        loader_to_close.close()
        del loader_to_collect, batches_to_collect
        gc.collect()
        asking_thread.join(0.5)
        assert simulator.counts() == before
    asking_thread.join()
    # Two of the three have graph_input their memory back.
    assert simulator.counts()["pinned_memory"] < before["pinned_memory"] / 2 + 2**24


def test_no_finalizer_unpins_during_a_capture_without_a_pause(simulator, cubes, monkeypatch):
    """The simulator captures nothing, so the driver's answer is faked."""
    running_batches = iter(Loader(cubes, 4))
    loader_to_collect = Loader(cubes, 4)
    next(running_batches)
    next(iter(loader_to_collect))
    gc.collect()
    pinned_before = simulator.counts()["pinned_memory"]
    with monkeypatch.context() as patch:
        patch.setattr("dali_cosmo._graph.cuda.is_capturing", lambda _: True)
        del loader_to_collect
        gc.collect()
        assert simulator.counts()["pinned_memory"] >= pinned_before
    next(running_batches)  # any loader's next batch catches up with the clean-up
    assert simulator.counts()["pinned_memory"] < pinned_before


def test_a_finalizer_that_interrupts_the_gate_is_put_off():
    """The garbage collector may run on a thread while that holds the lock of the pauses' gate."""
    has_cleaned_up = threading.Event()
    with captures._gate.changed:
        captures.run_outside_captures(has_cleaned_up.set)
        assert not has_cleaned_up.is_set()
    captures.run_postponed()
    assert has_cleaned_up.is_set()


@on_hardware
def test_a_graph_is_captured_in_the_default_mode_after_every_batch(cubes, interface):
    loader, batches = endless(interface, cubes, 4)
    _, other_batches = endless("Loader", cubes, 4, seed=1)
    graph_input = torch.zeros(4, 16, 16, 16, device="cuda")
    for _, batch, _ in zip(range(45), batches, other_batches, strict=False):
        graph = torch.cuda.CUDAGraph()
        graph_input.copy_(batch["x"])
        # Unlike `torch.cuda.graph`, this waits for nothing, which leaves our threads no time.
        with loader.paused(), torch.cuda.stream(torch.cuda.Stream()):
            graph.capture_begin()
            doubled = 2 * graph_input
            del batch["x"]
            threading.Event().wait(0.005)
            graph.capture_end()
        graph.replay()
        assert (2 * as_numpy(batch["index"]) == as_numpy(doubled).T).all()


@on_hardware
def test_make_graphed_callables_trains(cubes, interface):
    loader, batches = endless(interface, cubes, 4)
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(16**3, 1, bias=False)).cuda()
    example = next(batches)["x"].clone()
    with loader.paused():
        graphed = torch.cuda.make_graphed_callables(model, (example,))
    for _, batch in zip(range(25), batches, strict=False):
        model.zero_grad()
        graphed(batch["x"]).sum().backward()
        assert (model[1].weight.grad == batch["index"].sum()).all()


@on_hardware
@pytest.mark.parametrize("mode", ["global", "thread_local"])
def test_a_loader_is_collected_during_a_capture(cubes, interface, mode):
    """In a process of its own, since DALI aborts if it is shut down then."""
    program = f"""
        import gc, json, sys, time, torch
        from on_gpu import endless

        loader, batches = endless({interface!r}, json.loads(sys.argv[1]), 4)
        graph_input = next(batches)["x"].clone()
        graph = torch.cuda.CUDAGraph()
        time.sleep(1)  # until it has read ahead
        with torch.cuda.graph(graph, capture_error_mode={mode!r}):
            doubled = 2 * graph_input
            del loader, batches
            gc.collect()
            time.sleep(0.2)
        graph.replay()
        print(torch.equal(doubled, graph_input + graph_input))
    """
    assert run(python_command(program, json.dumps(cubes))).stdout == "True\n"


@on_hardware
def test_a_thread_local_capture_needs_no_pause(cubes, interface):
    capture_step = 6
    graph_input = torch.zeros(4, 16, 16, 16, device="cuda")
    graph = torch.cuda.CUDAGraph()
    _, batches = endless(interface, cubes, 4)
    for step, batch in zip(range(20), batches, strict=False):
        graph_input.copy_(batch.pop("x"))
        if step == capture_step:
            with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                doubled = 2 * graph_input
                del batch["index"]  # so a tensor is freed during the capture
        if step > capture_step:
            graph.replay()
            assert (doubled[:, 0, 0, 0] == 2 * batch["y"]).all()


@on_hardware
def test_compiled_code_may_change_streams(cubes):
    stream = torch.cuda.Stream()

    @torch.compile(backend="eager")
    def double(x):
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            doubled = 2 * x
        torch.cuda.current_stream().wait_stream(stream)
        return doubled

    for batch in Loader(cubes, 4):
        assert (2 * as_numpy(batch["index"]) == as_numpy(double(batch["x"])).T).all()
