"""Writes runs of a gas that flows and diffuses in a periodic box, with a file for each snapshot."""

import argparse
from pathlib import Path

import h5py
import numpy as np

_DIFFUSION = 0.03  # in cells squared for each snapshot


def write_run(folder: Path, side: int, snapshots: int, seed: int) -> None:
    """The wind is the same all over the box, so each snapshot has an exact solution."""
    random, shape = np.random.default_rng(seed), (side,) * 3
    waves = np.array(np.meshgrid(*[2 * np.pi * np.fft.fftfreq(side)] * 3, indexing="ij"))
    k_squared, wind = (waves**2).sum(0), random.normal(0, 0.15, 3)
    modes = np.fft.fftn(random.standard_normal(shape)) * np.exp(-2 * k_squared)
    modes /= np.fft.ifftn(modes).real.std()
    rate = -1j * np.tensordot(wind, waves, 1) - _DIFFUSION * k_squared
    folder.mkdir(parents=True, exist_ok=True)
    for step in range(snapshots):
        with h5py.File(folder / f"snapshot_{step:03}.h5", "w") as file:
            file["density"] = np.fft.ifftn(modes * np.exp(rate * step)).real.astype(np.float32)
            if step == 0:  # as many codes do with what never changes
                file["wind"] = np.multiply.outer(wind, np.ones(shape)).astype(np.float32)


def write_runs(folder: Path, runs: int, side: int, snapshots: int) -> None:
    for run in range(runs):
        write_run(folder / f"run{run}", side + run % 2 * side // 2, snapshots, seed=run)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", default=Path(__file__).parent / "data")
    parser.add_argument("--runs", type=int, default=16)
    parser.add_argument(
        "--side", type=int, default=32, help="every other run is half as wide again"
    )
    parser.add_argument("--snapshots", type=int, default=12)
    args = parser.parse_args()
    write_runs(args.folder, args.runs, args.side, args.snapshots)


if __name__ == "__main__":
    main()
