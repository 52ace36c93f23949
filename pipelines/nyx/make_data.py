"""Writes periodic boxes in Nyx's layout. The gas is a smoothed, heated copy of the dark matter."""

import argparse
from pathlib import Path

import h5py
import numpy as np


def write_box(path: Path, side: int, seed: int) -> None:
    shape, axes = (side,) * 3, (0, 1, 2)
    k = np.fft.fftfreq(side).astype(np.float32)
    waves = [k[:, None, None], k[:, None], np.abs(k[: side // 2 + 1])]
    k_squared = sum(wave**2 for wave in waves)
    k_squared[0, 0, 0] = np.inf
    white = np.random.default_rng(seed).standard_normal(shape, np.float32)
    modes = np.fft.rfftn(white) / np.sqrt(k_squared)
    with h5py.File(path, "w") as file:
        for name, channels, smoothing in (("Nbody", 4, 1e-3), ("Hydro", 5, 20)):
            box = file.create_dataset(name, (channels, *shape), np.float32)
            smoothed = modes * np.exp(-smoothing * k_squared)
            density = np.fft.irfftn(smoothed, shape, axes)
            box[0] = density = density / density.std()
            # Matter flows towards dense regions. One scale for all components keeps it a vector.
            scale = None
            for axis, wave in enumerate(waves):
                velocity = np.fft.irfftn(1j * wave / k_squared * smoothed, shape, axes)
                scale = scale or velocity.std()
                box[1 + axis] = velocity / scale
        box[4] = np.tanh(density)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", default=Path(__file__).parent / "data")
    parser.add_argument("--side", type=int, default=128, help="1024 in the real data")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    write_box(args.folder / "train.h5", args.side, seed=0)
    write_box(args.folder / "val.h5", args.side // 2, seed=1)


if __name__ == "__main__":
    main()
