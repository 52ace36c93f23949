"""Trains a small U-Net to paint gas onto dark matter, with PyTorch."""

import argparse
from pathlib import Path

import torch
from rich.progress import track
from torch import nn

from dali_cosmo.torch import Loader


class UNet(nn.Module):
    def __init__(self, width: int = 8) -> None:
        super().__init__()
        self.enter = nn.Sequential(nn.Conv3d(4, width, 3, padding=1), nn.GELU())
        self.below = nn.Sequential(
            *(nn.Conv3d(width, 2 * width, 4, stride=2, padding=1), nn.GELU()),
            *(nn.ConvTranspose3d(2 * width, width, 2, stride=2), nn.GELU()),
        )
        self.leave = nn.Conv3d(2 * width, 5, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        skip = self.enter(x)
        return self.leave(torch.cat([skip, self.below(skip)], dim=1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--spec", default=Path(__file__).parent / "spec.yaml")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=8)
    args = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    train = Loader(args.spec, args.batch_size, device=device, outputs=["inp", "tar"])
    val = Loader(args.spec, args.batch_size, device=device, outputs=["inp", "tar"], split="val")
    model = UNet().to(device)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for epoch in range(args.epochs):
        for dark, gas in track(train, f"Epoch {epoch}", transient=True):
            optimizer.zero_grad()
            nn.functional.l1_loss(model(dark), gas).backward()
            optimizer.step()
        with torch.no_grad():
            errors = torch.cat([(model(dark) - gas).abs().flatten(1).mean(1) for dark, gas in val])
        print(f"Epoch {epoch}: validation loss {errors.mean():.4f}")


if __name__ == "__main__":
    main()
