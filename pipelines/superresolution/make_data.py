"""Writes periodic displacement fields at two resolutions, in map2map's layout.

Each is the Zel'dovich displacement of a random density field. A coarse cell is the mean of the fine
cells in it.
"""

import argparse
from pathlib import Path

import numpy as np

FINER = 2


def displacement(side: int, seed: int) -> np.ndarray:
    shape, axes = (side,) * 3, (0, 1, 2)
    k = np.fft.fftfreq(side)
    waves = [k[:, None, None], k[:, None], np.abs(k[: side // 2 + 1])]
    k_squared = sum(wave**2 for wave in waves)
    k_squared[0, 0, 0] = np.inf
    white = np.fft.rfftn(np.random.default_rng(seed).standard_normal(shape))
    potential = white * np.exp(-20 * k_squared) / k_squared
    field = np.stack([np.fft.irfftn(1j * wave * potential, shape, axes) for wave in waves])
    return (field / field.std()).astype(np.float32)


def write_pairs(folder: Path, simulations: int, side: int) -> None:
    for name in ("low", "high"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    for number in range(simulations):
        high = displacement(FINER * side, number)
        np.save(folder / f"high/sim_{number}.npy", high)
        np.save(
            folder / f"low/sim_{number}.npy", high.reshape(3, *[side, FINER] * 3).mean((2, 4, 6))
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", default=Path(__file__).parent / "data")
    parser.add_argument("--simulations", type=int, default=8)
    parser.add_argument("--side", type=int, default=50, help="of the coarse box")
    args = parser.parse_args()
    write_pairs(args.folder, args.simulations, args.side)


if __name__ == "__main__":
    main()
