"""What a loader costs its GPU: the time of each of DALI's kernels and copies, and memory."""

import collections
import itertools
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks.case import Case
from benchmarks.cases import GPU_CASES
from benchmarks.gpu.data import case_called, parser_with_files
from benchmarks.gpu.findings import record
from benchmarks.timing import endless, time_call
from dali_cosmo.torch import Loader

WARM_BATCHES = 10
PROFILED_BATCHES = 40


def skip(batches: Iterator[Any], count: int) -> None:
    collections.deque(itertools.islice(batches, count), maxlen=1)


def time_kernels(case: Case) -> None:
    """Time DALI's kernels with PyTorch's profiler, which sees all the process's GPU work."""
    with Loader(case.spec(), case.batch_size, device="gpu:0") as loader:
        batches = endless(loader)
        skip(batches, WARM_BATCHES)
        with profile(activities=[ProfilerActivity.CUDA]) as profiler:
            skip(batches, PROFILED_BATCHES)
            torch.cuda.synchronize()
    events = [event for event in profiler.key_averages() if event.device_time_total]
    for event in sorted(events, key=lambda event: -event.device_time_total):
        row = {
            "Case": case.name,
            "Kernel or copy": re.sub(r"^void |\w+::|<.*", "", event.key),
            "Calls": round(event.count / PROFILED_BATCHES, 1),
            "ms": round(event.device_time_total / PROFILED_BATCHES / 1e3, 2),
        }
        record("The GPU's work for a batch", row)


def used_gb() -> float:
    free, total = torch.cuda.mem_get_info()
    return (total - free) / 1e9


def measure_memory(case: Case) -> None:
    before = used_gb()
    with Loader(case.spec(), case.batch_size, device="gpu:0") as loader:
        batches = endless(loader)
        skip(batches, WARM_BATCHES)
        running = used_gb() - before
        del batches
        restart = min(time_call(lambda: next(iter(loader))) for _ in range(3))
    row = {
        "Case": case.name,
        "GB while it runs": round(running, 2),
        "GB after close()": round(used_gb() - before, 2),
        "ms to a batch after a break": round(1e3 * restart),
    }
    record("The loader's memory on the GPU", row)


def main() -> None:
    args = parser_with_files(__doc__).parse_args()
    cases = [case_called(name, args) for name in GPU_CASES]
    for case in cases:
        measure_memory(case)
    if not args.small:  # last, since the profiler keeps memory of its own
        for case in cases:
            time_kernels(case)


if __name__ == "__main__":
    main()
