"""Runs the trained network over whole boxes, tile by tile, into one .npy file.

Run it alone, or on one node with: torchrun --standalone --nproc-per-node=4 whole_box.py
"""

import argparse

import numpy as np
import torch
import torch.distributed as dist
from rich.progress import track
from train import FINER, HERE, Network

from dali_cosmo import Samples
from dali_cosmo.torch import Loader


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--spec", default=HERE / "spec.yaml")
    parser.add_argument("--model", default=HERE / "data/model.pt")
    parser.add_argument("--out", default=HERE / "data/stitched.npy")
    parser.add_argument("--batch-size", type=int, default=8)
    args = parser.parse_args()

    if is_shared := dist.is_torchelastic_launched():
        dist.init_process_group("gloo")
    if is_first := not is_shared or dist.get_rank() == 0:
        samples = Samples(args.spec, "val")
        channels, *sides = np.load(samples.locate(0).file, mmap_mode="r").shape
        shape = (len(samples), channels, *(FINER * side for side in sides))
        np.lib.format.open_memmap(args.out, "w+", np.float32, shape)
    if is_shared:
        dist.barrier()
    out, model = np.load(args.out, mmap_mode="r+"), Network()
    model.load_state_dict(torch.load(args.model, map_location="cpu"))
    outputs = ["low", "index", "valid", "origin"]  # without "high", which is then not read
    with (
        Loader(args.spec, args.batch_size, split="val", outputs=outputs) as loader,
        torch.no_grad(),
    ):
        for batch in track(loader, "Stitching", transient=True, disable=not is_first):
            loader.stitch(out, model.to(batch[0].device)(batch[0]), batch, like="high")
    out.flush()
    if is_shared:
        dist.barrier()
        dist.destroy_process_group()
    if is_first:
        print(f"Wrote {args.out}, of shape {out.shape}.")


if __name__ == "__main__":
    main()
