"""Trains a small CNN to infer Omega_m and sigma_8 from a map, with PyTorch."""

import argparse
from pathlib import Path

import numpy as np
import torch
from rich.progress import track
from torch import nn

from dali_cosmo import Spec
from dali_cosmo.torch import Loader


def regressor(width: int = 16) -> nn.Module:
    periodic = {"padding": 1, "padding_mode": "circular"}
    return nn.Sequential(
        *(nn.Conv2d(1, width, 3, **periodic), nn.GELU()),
        *(nn.Conv2d(width, width, 4, stride=2, **periodic), nn.GELU()),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.BatchNorm1d(width)),
        *(nn.Linear(width, width), nn.GELU(), nn.Linear(width, 2)),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--spec", default=Path(__file__).parent / "spec.yaml")
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--batch-size", type=int, default=32)
    args = parser.parse_args()

    spec, device = Spec.load(args.spec), "cuda" if torch.cuda.is_available() else "cpu"
    options = {"batch_size": args.batch_size, "device": device, "outputs": ["gas", "cosmology"]}
    train, val = Loader(spec, **options), Loader(spec, split="val", **options)
    model = regressor().to(device)
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, args.epochs * len(train))
    for epoch in range(args.epochs):
        model.train()
        for maps, cosmology in track(train, f"Epoch {epoch}", transient=True):
            optimizer.zero_grad()
            nn.functional.mse_loss(model(maps), cosmology).backward()
            optimizer.step()
            schedule.step()
        model.eval()
        with torch.no_grad():
            pairs = torch.cat([torch.stack([model(maps), truth], 1) for maps, truth in val])
        print(f"Epoch {epoch}: validation loss {pairs.diff(dim=1).square().mean():.4f}")
    guess, truth = spec.invert("cosmology", pairs).transpose(1, 2, 0)
    for name, own, true in zip(("Omega_m", "sigma_8"), guess, truth, strict=True):
        error = np.sqrt(np.mean((own - true) ** 2))
        print(f"{name}: error {error:.4f}; guessing the mean gives {true.std():.4f}.")


if __name__ == "__main__":
    main()
