"""Writes one file of 21 cm lightcones in the real layout. Parameters set when the gas ionises."""

import argparse
from pathlib import Path

import h5py
import numpy as np
from rich.progress import track


def lightcone(
    shape: tuple[int, int, int], log_tvir: float, zeta: float, random: np.random.Generator
) -> np.ndarray:
    density = random.standard_normal(shape, np.float32)
    for axis in range(3):
        density = sum(np.roll(density, shift, axis) for shift in (-1, 0, 1)) / 3**0.5
    half_ionised = 0.2 + 0.5 * zeta / 250 + 0.1 * (6 - log_tvir)
    is_neutral = density < 8 * (np.linspace(0, 1, shape[2]) - half_ionised)
    return is_neutral * (25 + 4 * density).clip(0, 40)


def write_lightcones(path: Path, samples: int, side: int, depth: int) -> None:
    random = np.random.default_rng(0)
    parameters = random.uniform([4, 10], [6, 250], (samples, 2))
    shape = (side, side, depth)
    with h5py.File(path, "w") as file:
        file["params/keys"] = ["ION_Tvir_MIN", "HII_EFF_FACTOR"]
        file["params/values"] = parameters
        cones = file.create_dataset(
            "brightness_temp", (samples, *shape), np.float32, chunks=(1, 8, 8, 129)
        )
        for row in track(range(samples), "Writing lightcones", transient=True):
            cones[row] = lightcone(shape, *parameters[row], random)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", default=Path(__file__).parent / "data")
    parser.add_argument("--samples", type=int, default=128, help="25600 in the real data")
    parser.add_argument("--side", type=int, default=32, help="64 in the real data")
    parser.add_argument("--depth", type=int, default=132, help="1028 in the real data")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    name = f"LEN{2 * args.side}-DIM{args.side}-Tvir[4, 6]-zeta[10, 250].h5"
    write_lightcones(args.folder / name, args.samples, args.side, args.depth)


if __name__ == "__main__":
    main()
