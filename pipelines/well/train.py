"""Trains an emulator of the next frame on a periodic 3-D data set of The Well, and rolls it out."""

import argparse
from pathlib import Path

import torch
from rich.progress import track
from torch import nn

from dali_cosmo import Samples, presets
from dali_cosmo.torch import Loader

PAST = 4  # frames that the emulator sees
OUTPUTS = ["input_fields", "output_fields"]


class Emulator(nn.Module):
    """Predicts the next frame from (batch, frames, x, y, z, channels), as a change to the last."""

    def __init__(self, channels: int, width: int = 16) -> None:
        super().__init__()
        self.linear = nn.Conv3d(PAST * channels, channels, 1)
        self.local = nn.Sequential(
            *(nn.Conv3d(PAST * channels, width, 1), nn.GELU()),
            nn.Conv3d(width, channels, 3, padding=1, padding_mode="circular"),
        )
        for parameter in (*self.linear.parameters(), *self.local[-1].parameters()):
            nn.init.zeros_(parameter)  # so that it starts by repeating the last frame

    def forward(self, past: torch.Tensor) -> torch.Tensor:
        x = torch.cat([past.diff(dim=1), past[:, -1:]], 1).movedim(-1, 2).flatten(1, 2)
        return past[:, -1:] + (self.linear(x) + self.local(x)).movedim(1, -1)[:, None]


@torch.no_grad()
def rollout_errors(model: Emulator, loader: Loader) -> list[list[float]]:
    """For each step ahead: the mean squared error of the emulator, and of assuming no change."""
    errors = []
    for past, future in loader:
        frames = past
        for _ in range(future.shape[1]):
            frames = torch.cat([frames, model(frames[:, -PAST:])], 1)
        guesses = frames[:, PAST:], past[:, -1:]
        errors.append(torch.stack([(g - future).square().flatten(2).mean(2) for g in guesses], 2))
    return torch.cat(errors).mean(0).tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", default=Path(__file__).parent / "data")
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--crop", type=int, help="default: the whole box, shifted at random")
    parser.add_argument("--rollout", type=int, default=8, help="steps ahead, on the test split")
    args = parser.parse_args()

    spec = presets.the_well(args.folder, PAST, normalization="zscore")
    far = presets.the_well(args.folder, PAST, args.rollout, normalization="zscore")
    _, side, *_, channels = Samples(spec)[0]["input_fields"].shape
    augmented = spec.replace(crop=args.crop or side, symmetry={"flip": "xyz", "permute": "xyz"})
    device = "cuda" if torch.cuda.is_available() else "cpu"
    options = {"batch_size": args.batch_size, "device": device, "outputs": OUTPUTS}
    train, valid = Loader(augmented, **options), Loader(spec, split="valid", **options)
    model = Emulator(channels).to(device)
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, args.epochs * len(train))
    for epoch in range(args.epochs):
        for past, future in track(train, f"Epoch {epoch}", transient=True):
            optimizer.zero_grad()
            nn.functional.mse_loss(model(past), future).backward()
            optimizer.step()
            schedule.step()
        [[loss, repeating]] = rollout_errors(model, valid)
        print(f"Epoch {epoch}: validation loss {loss:.5f}; the last frame gives {repeating:.5f}.")
    errors = rollout_errors(model, Loader(far, split="test", **options))
    for step, (loss, repeating) in enumerate(errors, 1):
        print(f"Rollout step {step}: test loss {loss:.5f}; the last frame gives {repeating:.5f}.")


if __name__ == "__main__":
    main()
