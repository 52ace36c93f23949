"""Writes maps and a parameter table in the layout of the CAMELS Multifield Dataset.

The maps are periodic and log-normal. Omega_m sets the slope of their power spectrum and sigma_8 its
height; the four feedback parameters have no effect.
"""

import argparse
from pathlib import Path

import numpy as np

MAPS_PER_SIMULATION = 15
RANGES = [(0.1, 0.5), (0.6, 1.0), (0.25, 4), (0.25, 4), (0.5, 2), (0.5, 2)]
MAPS, TABLE = "Maps_Mgas_IllustrisTNG_LH_z=0.00.npy", "params_LH_IllustrisTNG.txt"


def write_suite(folder: Path, simulations: int, side: int) -> None:
    random = np.random.default_rng(0)
    params = random.uniform(*np.transpose(RANGES), (simulations, len(RANGES)))
    np.savetxt(folder / TABLE, params, "%.5f")
    shape = (simulations * MAPS_PER_SIMULATION, side, side)
    maps = np.lib.format.open_memmap(folder / MAPS, "w+", np.float32, shape)
    k = np.hypot(np.fft.fftfreq(side)[:, None], np.fft.rfftfreq(side))
    k[0, 0] = np.inf
    for own, (omega_m, sigma_8, *_) in zip(np.split(maps, simulations), params, strict=True):
        white = np.fft.rfft2(random.standard_normal(own.shape))
        field = np.fft.irfft2(white / k ** (1.5 - 2 * omega_m), own.shape[1:])
        own[...] = 10 ** (10.4 + 0.6 * sigma_8 * field / field.std())
    maps.flush()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", default=Path(__file__).parent / "data")
    parser.add_argument("--simulations", type=int, default=200, help="1000 in the real data")
    parser.add_argument("--side", type=int, default=64, help="256 in the real data")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    write_suite(args.folder, args.simulations, args.side)


if __name__ == "__main__":
    main()
