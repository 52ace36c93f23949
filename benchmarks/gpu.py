"""Two questions that only a GPU can settle: pinned hand-over, and the cost of a new pipeline.

The third, `warp_affine` against transposes, is in the main benchmark's "tried" rates for DALI.
"""

import itertools

import torch
from nvidia.dali import Pipeline, fn
from nvidia.dali.tensors import TensorListCPU

from benchmarks.cases import prepared
from benchmarks.timing import data_folder, medians, seconds
from dali_cosmo._graph import cuda
from dali_cosmo.torch import Loader

BATCH_BYTES, BATCHES = 4 * 48 * 2**20, 20


def handing_over(is_pinned: bool) -> Pipeline:
    batch = cuda.pinned_bytes(0, BATCH_BYTES).reshape(4, -1)
    with Pipeline(4, 2, 0) as pipeline:
        source = fn.external_source(lambda: TensorListCPU(batch, "", is_pinned), no_copy=True)
        pipeline.set_outputs(source.gpu())
    return pipeline


def main() -> None:
    case = prepared("cosmoflow", data_folder(__doc__), False)
    pipelines = {"flagged as pinned": handing_over(True), "not flagged": handing_over(False)}
    works = {
        name: lambda pipeline=pipeline: [pipeline.run() and None for _ in range(BATCHES)]
        for name, pipeline in pipelines.items()
    }
    for name, taken in medians(works).items():
        print(f"Hand-over, {name}: {BATCH_BYTES * BATCHES / taken / 1e9:.1f} GB/s")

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
