"""Infers Omega_m and S_8 from noisy maps of shear, with PyTorch, and cross-validates that.

Each fold trains a new CNN, with new shape noise at every visit of a map. It then predicts from each
held-out observation, as the mean over all its symmetries. Those views must share one draw of the
noise, or their mean would beat it down as no survey could. So they are read with the noise in them.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import torch
from rich.progress import track
from torch import nn

from dali_cosmo import Spec
from dali_cosmo.torch import Loader

PARAMETERS = ("Omega_m", "S_8")
NUM_SYMMETRIES = 8
OUTPUTS = ["shear", "cosmology"]


def add_shape_noise(sample: dict[str, Any], rng: np.random.Generator) -> dict[str, Any]:
    sample["shear"] += rng.standard_normal(sample["shear"].shape, np.float32)
    return sample


def make_regressor(width: int = 16) -> nn.Module:
    periodic = {"padding": 1, "padding_mode": "circular"}
    return nn.Sequential(
        *(nn.Conv2d(2, width, 3, **periodic), nn.GELU()),
        *(nn.Conv2d(width, width, 4, stride=2, **periodic), nn.GELU()),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.BatchNorm1d(width)),
        *(nn.Linear(width, width), nn.GELU(), nn.Linear(width, len(PARAMETERS))),
    )


def train(spec: Spec, epochs: int, batch_size: int, device: str) -> nn.Module:
    model = make_regressor().to(device)
    optimizer = torch.optim.Adam(model.parameters())
    with Loader(
        spec, batch_size, map_sample=add_shape_noise, device=device, outputs=OUTPUTS
    ) as loader:
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, epochs * len(loader))
        for _ in track(range(epochs), "Training", transient=True):
            for shear, cosmology in loader:
                optimizer.zero_grad()
                nn.functional.mse_loss(model(shear), cosmology).backward()
                optimizer.step()
                schedule.step()
    return model.eval()


@torch.no_grad()
def predict(model: nn.Module, spec: Spec, device: str) -> tuple[np.ndarray, np.ndarray]:
    """Give the predictions by held-out map, view and parameter; and each map's true parameters."""
    keys = spec.to_dict()
    keys["fields"]["shear"]["dataset"] = "OBSERVED"
    predictions = []
    truths = []
    with Loader(
        keys, 8 * NUM_SYMMETRIES, split="val", views="all", device=device, outputs=OUTPUTS
    ) as loader:
        for shear, cosmology in loader:
            predictions.append(model(shear).unflatten(0, (-1, NUM_SYMMETRIES)))
            truths.append(cosmology[::NUM_SYMMETRIES])
    return (
        spec.invert("cosmology", torch.cat(predictions)),
        spec.invert("cosmology", torch.cat(truths)),
    )


def root_mean_square(errors: np.ndarray) -> float:
    return float(np.sqrt(np.mean(errors**2)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--spec", default=Path(__file__).parent / "spec.yaml")
    parser.add_argument("--folds", type=int, default=5)
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--batch-size", type=int, default=32)
    args = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)

    results = []
    for fold in range(args.folds):
        held_out = {"fraction": [fold / args.folds, (fold + 1) / args.folds], "by": "sim"}
        spec = Spec.load(args.spec).replace(splits={"val": held_out})
        model = train(spec, args.epochs, args.batch_size, device)
        predictions, truths = predict(model, spec, device)
        print(f"Fold {fold}: {len(truths)} maps were held out.")
        results.append((predictions, truths))

    predictions, truths = map(np.concatenate, zip(*results, strict=True))
    for column, name in enumerate(PARAMETERS):
        errors = predictions[..., column] - truths[:, None, column]
        print(
            f"{name}: error {root_mean_square(errors.mean(axis=1)):.4f}, or "
            f"{root_mean_square(errors):.4f} from one view; guessing the mean gives "
            f"{truths[:, column].std():.4f}."
        )


if __name__ == "__main__":
    main()
