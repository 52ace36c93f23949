"""Trains a small network to double the resolution of a displacement field, with PyTorch."""

import argparse
from pathlib import Path

import torch
from rich.progress import track
from torch import nn

from dali_cosmo.torch import Loader

HERE = Path(__file__).parent
PAD, FINER = 2, 2  # as in the spec


def upsampled(low: torch.Tensor) -> torch.Tensor:
    inside = slice(PAD * FINER, -PAD * FINER)
    fine = nn.functional.interpolate(low, scale_factor=FINER, mode="trilinear")
    return fine[..., inside, inside, inside]


class Network(nn.Module):
    """Corrects the interpolation. It adds no padding of its own, so tiles join without seams."""

    def __init__(self, width: int = 24) -> None:
        super().__init__()
        self.correction = nn.Sequential(
            *(nn.Conv3d(3, width, 3), nn.GELU(), nn.Conv3d(width, width, 3)),
            nn.ConvTranspose3d(width, 3, FINER, stride=FINER),
        )

    def forward(self, low: torch.Tensor) -> torch.Tensor:
        return upsampled(low) + self.correction(low)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--spec", default=HERE / "spec.yaml")
    parser.add_argument("--model", default=HERE / "data/model.pt", help="where to save it")
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--batch-size", type=int, default=8)
    args = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    options = {"batch_size": args.batch_size, "device": device, "outputs": ["low", "high"]}
    train, val = Loader(args.spec, **options), Loader(args.spec, split="val", **options)
    model = Network().to(device)
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.005, args.epochs * len(train))
    for epoch in range(args.epochs):
        for low, high in track(train, f"Epoch {epoch}", transient=True):
            optimizer.zero_grad()
            nn.functional.mse_loss(model(low), high).backward()
            optimizer.step()
            schedule.step()
        with torch.no_grad():
            errors = [
                torch.stack(
                    [(f(low) - high).square().flatten(1).mean(1) for f in (model, upsampled)]
                )
                for low, high in val
            ]
        loss, plain = torch.cat(errors, 1).mean(1)
        print(f"Epoch {epoch}: validation loss {loss:.5f}; interpolating gives {plain:.5f}.")
    torch.save(model.state_dict(), args.model)


if __name__ == "__main__":
    main()
