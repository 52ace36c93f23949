"""Writes films of merging galaxies in DeepGalaxy's layout: gzip, one image to a chunk."""

import argparse
import itertools
from collections.abc import Sequence
from pathlib import Path

import h5py
import numpy as np
from rich.progress import track

RATIOS = [0.25, 0.5, 0.75, 1, 1.25, 1.5]


def frame(
    side: int, size: float, mass: float, angle: float, phase: float, random: np.random.Generator
) -> np.ndarray:
    """Two clouds of stars, which spiral together as `phase` goes from 0 to 1."""
    turn = angle + 3 * phase
    apart = 0.3 * (1 - phase) * np.array([np.cos(turn), np.sin(turn)])
    stars = side * side // 4
    first = random.normal(0.5 - apart, 0.06, (stars, 2))
    second = random.normal(0.5 + apart, 0.06 * size, (int(stars * mass), 2))
    pixels = (np.concatenate([first, second]) * side).astype(int).clip(0, side - 1)
    counts = np.bincount(pixels[:, 0] * side + pixels[:, 1], minlength=side * side)
    return (np.log1p(counts) / 5).reshape(side, side, 1).astype(np.float16)


def write_films(
    path: Path,
    ratios: Sequence[float],
    cameras: int,
    frames: int,
    side: int,
    frames_per_chunk: int = 1,
) -> None:
    random = np.random.default_rng(0)
    films = list(itertools.product(ratios, ratios, range(cameras)))
    with h5py.File(path, "w") as file:
        for size, mass, camera in track(films, "Writing films", transient=True):
            group = file.require_group(f"s_{size}_m_{mass}")
            images = [frame(side, size, mass, camera, at / frames, random) for at in range(frames)]
            group.create_dataset(
                f"images_camera_{camera:02d}",
                data=images,
                chunks=(frames_per_chunk, side, side, 1),
                compression="gzip",
            )
            group[f"t_myr_camera_{camera:02d}"] = 100 + 5.0 * np.arange(frames)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", default=Path(__file__).parent / "data")
    parser.add_argument("--cameras", type=int, default=4, help="14 in the real data")
    parser.add_argument("--frames", type=int, default=10, help="71 in the real data")
    parser.add_argument("--side", type=int, default=64, help="512 in the real data")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    write_films(args.folder / "galaxies.h5", RATIOS, args.cameras, args.frames, args.side)


if __name__ == "__main__":
    main()
