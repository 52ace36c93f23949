"""Times two things on a GPU: handing pinned memory to DALI, and building a new pipeline.

For `warp_affine` against transposes, see the "tried" rates of DALI in the main benchmark.
"""

import argparse
import itertools
from pathlib import Path

import torch
from nvidia.dali import Pipeline, fn
from nvidia.dali.tensors import TensorListCPU

from benchmarks.cases import prepared
from benchmarks.timing import medians, seconds
from dali_cosmo._graph.pinned import pinned_bytes
from dali_cosmo.torch import Loader

BATCHES = 20


def handing_over(size: int, is_pinned: bool) -> Pipeline:
    batch = pinned_bytes(0, size)[:size].reshape(4, -1)
    with Pipeline(4, 2, 0) as pipeline:
        source = fn.external_source(lambda: TensorListCPU(batch, "", is_pinned), no_copy=True)
        pipeline.set_outputs(source.gpu())
    return pipeline


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("data"))
    parser.add_argument("--small", action="store_true", help="tiny samples, to see that it runs")
    args = parser.parse_args()
    case = prepared("cosmoflow", args.data.resolve(), args.small)
    size = case.batch_size * case.fresh().read(case.draw(0))[0].nbytes
    pipelines = {
        "flagged as pinned": handing_over(size, True),
        "not flagged": handing_over(size, False),
    }
    works = {
        name: lambda pipeline=pipeline: [pipeline.run() and None for _ in range(BATCHES)]
        for name, pipeline in pipelines.items()
    }
    for name, taken in medians(works).items():
        print(f"Hand-over, {name}: {size * BATCHES / taken / 1e9:.1f} GB/s")

    with Loader(case.spec(), case.batch_size, device="gpu") as loader:
        batches = itertools.chain.from_iterable(itertools.repeat(loader))

        def step() -> None:
            next(batches)
            torch.cuda.synchronize()

        running = medians({"step": step}, rounds=20)["step"]
        rebuilt = min(seconds(lambda: next(iter(loader))) for _ in range(5))
        print(f"A batch takes {running * 1e3:.0f} ms; after a `break`, {rebuilt * 1e3:.0f} ms")


if __name__ == "__main__":
    main()
