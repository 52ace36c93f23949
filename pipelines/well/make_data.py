"""Writes a data set in The Well's format, with the fields of its MHD_64.

Each trajectory solves linear equations exactly, mode by mode: sound waves cross a periodic box,
while viscosity damps the flow and resistivity the magnetic field.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import h5py
import numpy as np
import yaml

FIELDS = {"density": "t0_fields", "magnetic_field": "t1_fields", "velocity": "t1_fields"}
DAMPING = 0.02  # cells squared per frame


def evolve(side: int, frames: int, sound_speed: float, seed: int) -> Iterator[list[np.ndarray]]:
    """Each frame's fields, with their components last. Speeds are in cells per frame."""
    axes, shape = (0, 1, 2), (side,) * 3
    line = 2 * np.pi * np.fft.fftfreq(side)
    waves = np.stack(np.meshgrid(line, line, line[: side // 2 + 1], indexing="ij"), -1)
    k = np.linalg.norm(waves, axis=-1, keepdims=True)
    along = waves / np.where(k > 0, k, 1)
    white = np.random.default_rng(seed).standard_normal((*shape, 7))
    modes = np.fft.rfftn(white, axes=axes) * np.exp(-((k / 0.8) ** 2)) * (k > 0)
    modes /= np.fft.irfftn(modes, shape, axes).std()
    contrast, magnetic, velocity = np.split(modes, [1, 4], -1)
    inflow = (velocity * along).sum(-1, keepdims=True)
    eddies = velocity - inflow * along
    magnetic = magnetic - (magnetic * along).sum(-1, keepdims=True) * along
    for frame in range(frames):
        cos, sin = np.cos(sound_speed * k * frame), np.sin(sound_speed * k * frame)
        now = contrast * cos - 1j * inflow * sin, inflow * cos - 1j * contrast * sin
        damped = np.exp(-DAMPING * k**2 * frame)
        density, field, flow = (
            np.fft.irfftn((each * damped).astype(np.complex64), shape, axes)
            for each in (now[0], magnetic, eddies + now[1] * along)
        )
        yield [1 + 0.05 * density[..., 0], field, 0.05 * sound_speed * flow]


def write_file(
    path: Path, count: int, frames: int, side: int, sound_speed: float, seed: int
) -> None:
    with h5py.File(path, "w") as file:
        _describe(file, count, frames, side, sound_speed)
        datasets = []
        for name, group in FIELDS.items():
            shape = (count, frames, side, side, side) + (3,) * (group == "t1_fields")
            datasets.append(file[group].create_dataset(name, shape, np.float32))
            datasets[-1].attrs.update(
                sample_varying=True, time_varying=True, dim_varying=[True] * 3
            )
        for row in range(count):
            for frame, fields in enumerate(evolve(side, frames, sound_speed, seed + row)):
                for dataset, values in zip(datasets, fields, strict=True):
                    dataset[row, frame] = values


def _describe(file: h5py.File, count: int, frames: int, side: int, sound_speed: float) -> None:
    fixed = {"sample_varying": False, "time_varying": False}
    file.attrs.update(dataset_name="waves", grid_type="cartesian", n_spatial_dims=3)
    file.attrs.update(n_trajectories=count, simulation_parameters=["c"], c=sound_speed)
    file.create_group("dimensions").attrs["spatial_dims"] = list("xyz")
    for name, size in {"time": frames, **dict.fromkeys("xyz", side)}.items():
        file.create_dataset(f"dimensions/{name}", data=np.arange(size, dtype="f4")).attrs.update(
            fixed
        )
    for axis in "xyz":
        boundary = file.create_group(f"boundary_conditions/{axis}_periodic")
        boundary.attrs.update(
            fixed, bc_type="PERIODIC", associated_dims=[axis], associated_fields=[]
        )
        boundary["mask"] = np.isin(np.arange(side), [0, side - 1])
    file.create_group("scalars").attrs["field_names"] = ["c"]
    file.create_dataset("scalars/c", data=np.float32(sound_speed)).attrs.update(fixed)
    for group in ("t0_fields", "t1_fields", "t2_fields"):
        file.create_group(group).attrs["field_names"] = [n for n in FIELDS if FIELDS[n] == group]


def write_stats(folder: Path) -> None:
    """Write the training files' statistics: of the fields, and of their change per frame."""
    sums: dict[tuple[str, str], list[np.ndarray]] = {}
    for path in sorted(folder.glob("data/train/*.hdf5")):
        with h5py.File(path) as file:
            for name, group in FIELDS.items():
                dataset = file[group][name]
                for row, frame in np.ndindex(dataset.shape[0], dataset.shape[1] - 1):
                    now, then = dataset[row, frame : frame + 2].astype(np.float64)
                    for suffix, values in (("", now), ("_delta", then - now)):
                        powers = np.array([values, values**2]).mean((1, 2, 3))
                        sums.setdefault((name, suffix), []).append(powers)
    stats: dict[str, dict[str, object]] = {}
    for (name, suffix), each in sums.items():
        mean, square = np.mean(each, 0)
        for key, value in (
            ("mean", mean),
            ("std", (square - mean**2) ** 0.5),
            ("rms", square**0.5),
        ):
            stats.setdefault(key + suffix, {})[name] = value.tolist()
    (folder / "stats.yaml").write_text(yaml.safe_dump(stats))


def write_data_set(folder: Path, counts: dict[str, int], frames: int, side: int) -> None:
    """Write a file per split and sound speed. `counts` has each split's trajectories per file."""
    for number, (split, count) in enumerate(counts.items()):
        (folder / "data" / split).mkdir(parents=True, exist_ok=True)
        for which, sound_speed in enumerate((0.5, 0.7)):
            path = folder / "data" / split / f"waves_c_{sound_speed}.hdf5"
            write_file(path, count, frames, side, sound_speed, seed=1000 * (2 * number + which))
    write_stats(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", default=Path(__file__).parent / "data")
    parser.add_argument("--side", type=int, default=32, help="64 in the real data")
    parser.add_argument("--frames", type=int, default=40, help="100 in the real data")
    args = parser.parse_args()
    write_data_set(args.folder, {"train": 3, "valid": 1, "test": 1}, args.frames, args.side)


if __name__ == "__main__":
    main()
