"""Trains a small denoiser, conditioned on the astrophysical parameters, with PyTorch."""

import argparse
from pathlib import Path

import torch
from rich.progress import track
from torch import nn

from dali_cosmo import Spec
from dali_cosmo.torch import Loader


class Denoiser(nn.Module):
    """Predicts the noise, given its level and the parameters, which dropout may have zeroed."""

    def __init__(self, width: int = 16) -> None:
        super().__init__()
        self.enter = nn.Conv2d(1, width, 3, padding=1)
        self.condition = nn.Sequential(nn.Linear(3, width), nn.GELU(), nn.Linear(width, width))
        self.leave = nn.Sequential(
            *(nn.GELU(), nn.Conv2d(width, width, 3, padding=1)),
            *(nn.GELU(), nn.Conv2d(width, 1, 3, padding=1)),
        )

    def forward(
        self, image: torch.Tensor, level: torch.Tensor, params: torch.Tensor
    ) -> torch.Tensor:
        bias = self.condition(torch.cat([level.flatten(1), params], dim=1))
        return self.leave(self.enter(image) + bias[..., None, None])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--spec", default=Path(__file__).parent / "spec.yaml")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--batch-size", type=int, default=16)
    args = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    spec = Spec.load(args.spec)
    loader = Loader(spec, args.batch_size, device=device, outputs=["image", "params"])
    model = Denoiser().to(device)
    optimizer = torch.optim.Adam(model.parameters(), 0.005)
    for epoch in range(args.epochs):
        total = 0.0
        for image, params in track(loader, f"Epoch {epoch}", transient=True):
            noise = torch.randn_like(image)
            level = 0.9 * torch.rand(len(image), 1, 1, 1, device=device)
            noisy = (1 - level).sqrt() * image + level.sqrt() * noise
            predicted = model(noisy, level, params)
            loss = nn.functional.mse_loss(predicted, noise)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.item()
        denoised = spec.invert("image", (noisy - level.sqrt() * predicted) / (1 - level).sqrt())
        print(f"Epoch {epoch}: loss {total / len(loader):.4f}; denoised {denoised.mean():.1f} mK")


if __name__ == "__main__":
    main()
