"""Writes maps of weak-lensing shear as FITS files, with each map's cosmology in its header.

The convergence is log-normal and periodic. Omega_m sets the slope of its power spectrum, and S_8
its height. The HDU `SHEAR` follows from it. `OBSERVED` is that with one draw of shape noise, as a
survey would see it.
"""

import argparse
from pathlib import Path

import numpy as np
from astropy.io import fits

RANGES = {"OMEGA_M": (0.15, 0.45), "S_8": (0.6, 1.0)}
SHAPE_NOISE = 0.0125  # of a component in a pixel: an ellipticity of 0.25, over 400 galaxies


def make_shear(rng: np.random.Generator, side: int, omega_m: float, s_8: float) -> np.ndarray:
    """The two components of one map's shear, on the axes (component, y, x)."""
    ky, kx = np.meshgrid(np.fft.fftfreq(side), np.fft.fftfreq(side), indexing="ij")
    k_squared = kx**2 + ky**2
    k_squared[0, 0] = np.inf
    white = np.fft.fft2(rng.standard_normal((side, side)))
    gaussian = np.fft.ifft2(white / k_squared ** (1.2 - 2 * omega_m)).real
    convergence = 0.06 * s_8**2 * np.expm1(0.6 * gaussian / gaussian.std())
    shear = np.fft.ifft2((kx + 1j * ky) ** 2 / k_squared * np.fft.fft2(convergence))
    return np.stack([shear.real, shear.imag]).astype(np.float32)


def write_suite(folder: Path, cosmologies: int, realisations: int, side: int) -> None:
    rng = np.random.default_rng(0)
    for cosmology in range(cosmologies):
        parameters = {name: rng.uniform(*bounds) for name, bounds in RANGES.items()}
        header = fits.Header(parameters)
        for realisation in range(realisations):
            shear = make_shear(rng, side, *parameters.values())
            observed = shear + SHAPE_NOISE * rng.standard_normal(shear.shape, np.float32)
            hdus = [
                fits.PrimaryHDU(header=header),
                fits.ImageHDU(shear, name="SHEAR"),
                fits.ImageHDU(observed, name="OBSERVED"),
            ]
            path = folder / f"shear_{cosmology}_{realisation}.fits"
            fits.HDUList(hdus).writeto(path, overwrite=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", default=Path(__file__).parent / "data")
    parser.add_argument("--cosmologies", type=int, default=100)
    parser.add_argument("--realisations", type=int, default=10, help="of each cosmology")
    parser.add_argument("--side", type=int, default=64)
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    write_suite(args.folder, args.cosmologies, args.realisations, args.side)


if __name__ == "__main__":
    main()
