"""Writes shards in CosmoFlow's layout: particle counts in a log-normal field, at 12 redshifts."""

import argparse
from pathlib import Path

import h5py
import numpy as np
from rich.progress import track

EPOCHS = 12


def universe(side: int, parameters: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """The parameters, each in [-1, 1], set the spectrum, the contrast, its growth and the mean."""
    slope, contrast, growth, density = parameters
    k = np.fft.fftfreq(side) ** 2
    k_squared = k[:, None, None] + k[:, None] + k[: side // 2 + 1]
    k_squared[0, 0, 0] = np.inf
    white = np.fft.rfftn(random.standard_normal((side,) * 3))
    field = np.fft.irfftn(white * k_squared ** (-0.5 - 0.3 * slope), (side,) * 3, (0, 1, 2))
    sigma = (1 + 0.3 * contrast) * np.linspace(0.4, 1, EPOCHS) ** (1 + 0.6 * growth)
    mean = (8 + 3 * density) * np.exp(field[..., None] / field.std() * sigma - sigma**2 / 2)
    return random.poisson(mean).clip(max=2**16 - 1).astype(np.uint16)


def write_shard(path: Path, samples: int, side: int, seed: int) -> None:
    random = np.random.default_rng(seed)
    parameters = random.uniform(-1, 1, (samples, 4)).astype(np.float32)
    with h5py.File(path, "w") as file:
        file["unitPar"] = parameters
        cubes = file.create_dataset("3Dmap", (samples, side, side, side, EPOCHS), np.uint16)
        for row in range(samples):
            cubes[row] = universe(side, parameters[row], random)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", default=Path(__file__).parent / "data")
    parser.add_argument("--side", type=int, default=32, help="128 in the real data")
    parser.add_argument("--samples", type=int, default=64, help="per shard; 128 in the real data")
    parser.add_argument("--shards", type=int, default=5, help="the last is for validation")
    args = parser.parse_args()
    for number in track(range(args.shards), "Writing shards"):
        folder = args.folder / ("val" if number == args.shards - 1 else "train")
        folder.mkdir(parents=True, exist_ok=True)
        samples = args.samples - args.samples // 4 * (number == 1)  # some real shards are short
        write_shard(folder / f"PeterA_2019_05_4parE-rec{number}.h5", samples, args.side, number)


if __name__ == "__main__":
    main()
