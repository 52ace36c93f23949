"""Trains an emulator that predicts the density 1, 2 or 4 snapshots ahead, with PyTorch."""

import argparse
from pathlib import Path

import torch
from rich.progress import track
from torch import nn

from dali_cosmo.torch import Loader


class Emulator(nn.Module):
    """The wind and the lead time weigh some filters of the density, to give its change."""

    def __init__(self, width: int = 8) -> None:
        super().__init__()
        self.filters = nn.Conv3d(1, width, 5, bias=False)  # uses up the pad
        self.weights = nn.Sequential(nn.Conv3d(4, 16, 1), nn.GELU(), nn.Conv3d(16, width, 1))

    def forward(self, now: torch.Tensor, wind: torch.Tensor, lead: torch.Tensor) -> torch.Tensor:
        lead = lead.view(-1, 1, 1, 1, 1).expand_as(wind[:, :1])
        weights = self.weights(torch.cat([wind * lead, lead / 4], dim=1))
        return without_pad(now) + (self.filters(now) * weights).sum(1, keepdim=True) / 4


def without_pad(now: torch.Tensor) -> torch.Tensor:
    return now[..., 2:-2, 2:-2, 2:-2]


@torch.no_grad()
def report(model: Emulator, val: Loader) -> None:
    rows = []
    for now, wind, lead, later in val:
        guesses = model(now, wind, lead), without_pad(now)
        errors = [(guess - later).square().flatten(1).mean(1) for guess in guesses]
        rows.append(torch.column_stack([lead, *errors]))
    table = torch.cat(rows)
    for lead in table[:, 0].unique():
        _, loss, unchanged = table[table[:, 0] == lead].mean(0)
        print(f"Lead time {lead:.0f}: validation loss {loss:.5f}; no change gives {unchanged:.5f}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--spec", default=Path(__file__).parent / "spec.yaml")
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--batch-size", type=int, default=8)
    args = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    options = {"device": device, "outputs": ["now", "wind", "frame_step", "later"]}
    train, val = (Loader(args.spec, args.batch_size, split=s, **options) for s in ("train", "val"))
    model = Emulator().to(device)
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, args.epochs * len(train))
    for epoch in range(args.epochs):
        for now, wind, lead, later in track(train, f"Epoch {epoch}", transient=True):
            optimizer.zero_grad()
            nn.functional.mse_loss(model(now, wind, lead), later).backward()
            optimizer.step()
            schedule.step()
    report(model, val)


if __name__ == "__main__":
    main()
