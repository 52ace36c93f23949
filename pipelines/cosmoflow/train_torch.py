"""Trains a small 3-D CNN on CosmoFlow shards with PyTorch, alone or under torchrun."""

import argparse
import os
import time
from collections.abc import Iterable
from pathlib import Path

import torch
import torch.distributed as dist
from rich.progress import track
from torch import nn

from dali_cosmo.torch import Loader


class Network(nn.Sequential):
    def __init__(self) -> None:
        super().__init__(
            *(nn.Conv3d(12, 16, 2, stride=2), nn.GELU()),
            *(nn.Conv3d(16, 32, 3, stride=2), nn.GELU()),
            *(nn.AdaptiveAvgPool3d(1), nn.Flatten()),
            *(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 4)),
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return super().forward(x.movedim(-1, 1))  # a view, in channels_last_3d memory format


@torch.no_grad()
def validate(
    network: nn.Module, batches: Iterable[dict[str, torch.Tensor]], device: torch.device
) -> tuple[float, float]:
    """The mean squared error of the network, and of always guessing the mean."""
    sums = torch.zeros(4, 4, dtype=torch.float64, device=device)
    for batch in batches:
        y, error = batch["y"], network(batch["x"]) - batch["y"]
        sums += torch.stack([torch.ones_like(y), error**2, y, y**2])[:, batch["valid"]].sum(1)
    if dist.is_initialized():
        dist.all_reduce(sums)
    _, loss, mean, square = sums / sums[0]
    return loss.mean().item(), (square - mean**2).mean().item()


def parse_arguments(description: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--spec", default=Path(__file__).parent / "spec.yaml")
    parser.add_argument("--epochs", type=int, default=12)
    parser.add_argument("--batch-size", type=int, default=8, help="per rank")
    parser.add_argument("--checkpoint", type=Path, help="resumed from, if it exists")
    parser.add_argument("--checkpoint-every", type=int, default=100, help="steps")
    return parser.parse_args()


def join_ranks() -> torch.device:
    """Start the process group, if there are several ranks, and give this one's device."""
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    if "WORLD_SIZE" in os.environ:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    return device


def main() -> None:
    args = parse_arguments(__doc__)
    device = join_ranks()
    is_first = not dist.is_initialized() or dist.get_rank() == 0

    train = Loader(args.spec, args.batch_size, device=str(device), engine="dali")
    val = Loader(args.spec, args.batch_size, device=str(device), engine="dali", split="val")
    torch.manual_seed(0)
    network = Network().to(device)
    optimizer = torch.optim.Adam(network.parameters())
    parts = {"network": network, "optimizer": optimizer, "loader": train}
    if args.checkpoint and args.checkpoint.exists():
        for name, state in torch.load(args.checkpoint, map_location=device).items():
            parts[name].load_state_dict(state)
    model = nn.parallel.DistributedDataParallel(network) if dist.is_initialized() else network

    def save() -> None:
        if args.checkpoint and is_first:
            partial = args.checkpoint.with_suffix(".part")
            torch.save({name: part.state_dict() for name, part in parts.items()}, partial)
            partial.replace(args.checkpoint)

    samples, seconds = 0, 1e-9
    for epoch in range(train.state_dict()["epoch"], args.epochs):
        train.set_epoch(epoch)
        optimizer.param_groups[0]["lr"] = 0.01 * 0.85**epoch
        started = time.perf_counter()
        bar = track(train, f"Epoch {epoch}", transient=True, disable=not is_first)
        for step, batch in enumerate(bar, 1):
            optimizer.zero_grad()
            nn.functional.mse_loss(model(batch["x"]), batch["y"]).backward()
            optimizer.step()
            samples += len(batch["y"])
            if step % args.checkpoint_every == 0:
                save()
        seconds += time.perf_counter() - started
        save()
        loss, _ = validate(network, val, device)
        if is_first:
            print(f"Epoch {epoch}: validation loss {loss:.4f}")

    loss, guessing = validate(network, val, device)
    if is_first:
        print(f"Validation loss {loss:.4f}; guessing the mean gives {guessing:.4f}.")
        print(f"Trained at {samples / seconds:.0f} samples/s per rank on {device}.")
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
