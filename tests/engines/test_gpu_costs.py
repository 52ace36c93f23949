"""What the GPU path costs, in a simulator's exact counts: traffic, launches and memory."""

import json
import time
from typing import NamedTuple

import numpy as np
import pytest
from support import ALL_48, as_numpy, loader_class, python_command, run, wait_until, write

from dali_cosmo import Spec

pytestmark = pytest.mark.gpu

CUBE = {"n": 2, "c": 4, "x": 24, "y": 24, "z": 24}
HALF = {"layout": "cxyz", "dtype": "float16"}
VECTOR = {"vectors": [1, 2, 3]}
RESCALE = {"rescale": {"src": [-250, 50], "dst": [-1, 1]}}


def standardize(mean):
    return {"standardize": {"mean": mean, "std": 3}}


def write_cubes(folder, stored, axes, field, sizes=CUBE, **keys):
    """Write a dataset of ones, and return a spec with the field f of it."""
    return Spec(
        files=write(folder / "a.h5", {"v": np.ones([sizes[axis] for axis in axes], stored)}),
        fields={"f": {"dataset": "v", "axes": axes, **field}},
        **{"symmetry": ALL_48, **keys},
    )


class Cost(NamedTuple):
    """What the GPU does for one batch."""

    traffic: float  # 1 is to read the input once and write the output once
    launches: float


def measure_batch(simulator, framework, spec, batch_size, stored, **options):
    """Run an epoch of three batches, check what is sent to the GPU, and return a batch's cost."""
    spec = spec.replace(epoch_size=3 * batch_size)
    with loader_class(framework)(spec, batch_size, outputs=["f"], **options) as loader:
        before = simulator.counts()
        for [field] in loader:
            output = as_numpy(field)
        time.sleep(1)  # the simulator then runs what DALI has queued ahead
        used = simulator.counts() - before
    input_bytes = output.size * np.dtype(stored).itemsize
    batches = 3 if framework == "tensorflow" else 6  # the others go on into the next epoch
    assert batches <= used["bytes_pinned_to_device"] / input_bytes < 1.5 * batches
    # Only a lookup table and small arguments may come from pageable memory.
    assert used["bytes_pageable_to_device"] < 2**19 + batches * 2**14
    traffic = used["bytes_touched_by_kernels"] / batches / (input_bytes + output.nbytes)
    return Cost(traffic, launches=used["launches"] / batches)


@pytest.mark.parametrize(
    "stored, axes, field, keys, most_traffic",
    [
        ("u2", "nxyzc", {"normalize": ["log1p"]}, {}, 1.7),
        ("u2", "nxyzc", {"normalize": ["log1p", standardize(2)], **HALF}, {}, 3.05),
        ("u2", "nxyzc", {"normalize": ["log1p", standardize([1, 2, 3, 4])], **HALF}, {}, 4.05),
        ("f4", "ncxyz", VECTOR, {"crop": 16}, 2.05),
        ("f4", "nxyzc", {**VECTOR, "layout": "cxyz"}, {"crop": 16}, 4.05),
        ("f4", "nxyz", {"normalize": RESCALE}, {"symmetry": {"flip": "xy", "permute": "xy"}}, 2.05),
        ("f4", "ncxyz", {"normalize": ["log1p"]}, {}, 8.05),
        ("f4", "ncxyz", {"normalize": [{"yeo_johnson": 0.5}]}, {}, 19.4),
    ],
)
def test_traffic(simulator, tmp_path, stored, axes, field, keys, most_traffic):
    spec = write_cubes(tmp_path, stored, axes, field, **keys)
    cost = measure_batch(simulator, "torch", spec, 8, stored)
    assert 1 <= cost.traffic <= most_traffic
    assert cost.launches <= 24


@pytest.mark.parametrize(
    "field, launches",
    [
        ({"normalize": ["log1p"], "layout": "cxyz"}, 3),
        ({"normalize": ["log"]}, 2),
        ({"normalize": ["asinh", standardize([1, 2, 3, 4])]}, 3),
    ],
)
def test_no_table_is_uploaded_where_arithmetic_takes_as_few_passes(
    simulator, tmp_path, field, launches
):
    before = simulator.counts()
    spec = write_cubes(tmp_path, "u2", "nxyzc", field)
    assert measure_batch(simulator, "torch", spec, 8, "u2").launches == launches
    assert (simulator.counts() - before)["bytes_pageable_to_device"] == 0


@pytest.mark.parametrize("field", [{"dtype": "float16"}, {"normalize": ["log", standardize(2)]}])
def test_a_table_stays_where_it_saves_a_pass(simulator, tmp_path, field):
    spec = write_cubes(tmp_path, "u2", "nxyzc", {"normalize": ["log"], **field})
    assert measure_batch(simulator, "torch", spec, 8, "u2").launches == 2


def test_evaluation_needs_no_pass_for_symmetries(simulator, tmp_path):
    spec = write_cubes(tmp_path, "u2", "nxyzc", {"normalize": ["log1p"]}, {**CUBE, "n": 24})
    assert measure_batch(simulator, "torch", spec, 8, "u2", train=False).launches == 1


def test_launches_do_not_grow_with_the_batch(simulator, tmp_path, framework):
    field = {**VECTOR, "normalize": [standardize(1), "asinh", {"scale": 2}], **HALF}
    spec = write_cubes(tmp_path, "f4", "nxyzc", field, crop=8)
    small_batch = measure_batch(simulator, framework, spec, 4, "f4")
    large_batch = measure_batch(simulator, framework, spec, 256, "f4")
    assert small_batch.launches == large_batch.launches <= 24


def test_tensorflow_sends_from_pinned_memory_and_reads_three_batches_ahead(simulator, tmp_path):
    spec = write_cubes(tmp_path, "f4", "ncxyz", {}, epoch_size=400)
    batch_bytes = 4 * CUBE["c"] * 24**3 * np.dtype("f4").itemsize
    before = simulator.counts()

    def batches_sent():
        return (simulator.counts() - before)["bytes_pinned_to_device"] // batch_bytes

    with loader_class("tensorflow")(spec, 4, outputs=["f"]) as loader:
        for step, _ in zip(range(1, 41), loader.dataset(), strict=False):
            if step % 10 == 0:
                wait_until(lambda step=step: batches_sent() >= step + 3)
                time.sleep(0.5)
                assert batches_sent() == step + 3
                assert loader.stats()["batches"] == step
    assert (simulator.counts() - before)["bytes_pageable_to_device"] < batch_bytes


@pytest.mark.parametrize(
    "stored, field",
    [
        ("u2", {"normalize": ["log1p"]}),
        ("u2", {"normalize": ["log1p", standardize([1, 2, 3, 4])], **HALF}),
        ("f4", {"normalize": ["log1p"]}),
        ("f4", {"normalize": [{"yeo_johnson": 0.5}]}),
    ],
)
def test_check_gives_the_peak_of_device_memory(simulator, tmp_path, stored, field):
    path = tmp_path / "spec.yaml"
    write_cubes(tmp_path, stored, "nxyzc", field, epoch_size=128).save(path)
    program = """
        import sys, gpu_sim
        from dali_cosmo.torch import Loader
        for batch in Loader(sys.argv[1], 16):
            pass
        print(gpu_sim.counts()["device_memory_peak"])
    """
    # DALI's pool would grow in steps of 64 MiB.
    peak = int(run(python_command(program, path), DALI_USE_DEVICE_MEM_POOL="0").stdout)
    check = python_command("from dali_cosmo._cli.app import main; main()", "check", path, "--json")
    report = json.loads(run([*check, "--batch-size", 16]).stdout)
    estimate = report["splits"]["train"]["gpu_bytes"]
    assert estimate / 2 <= peak <= estimate
