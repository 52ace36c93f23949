"""Random simulations in time, with scalars, vectors and tensors that are joined, against NumPy."""

import itertools
import math
from typing import NamedTuple

import h5py
import numpy as np
import pytest
import reference
from random_choices import STORAGE, full_symmetry, pick, shuffled
from support import one_epoch

from dali_cosmo import Samples, Spec

DATASETS = "pqrs"  # p has every axis; the others may be constant along some
COMPONENT_KEYS = ("vectors", "pseudovectors", "tensors")
DROPPED_AT = 1  # the cell that a region keeps of an axis that it drops


class Window(NamedTuple):
    """Where a sample lies."""

    file: int
    row: int
    frames: range  # the stored frames from its first on


class Simulation:
    """Two files with the same random datasets, and what any spec of them should deliver."""

    def __init__(self, folder, random, cells):
        self.random = random
        self.space = pick(random, ["x", "xy", "xz", "xyz", "xyz"])
        self.side = max(5, math.ceil(cells ** (1 / len(self.space))))
        self.has_rows = random.random() < 0.8
        self.vector_length = pick(random, [len(self.space), 3])
        self.frames_by_file = random.integers(9, 13, 2).tolist()
        self.rows_by_file = random.integers(1, 3, 2).tolist() if self.has_rows else [1, 1]
        self.axes = {}
        self.ranks = {}  # 0 for a scalar, 1 for a vector, 2 for a tensor
        self.values = [{}, {}]  # by file and dataset, broadcast to the axes (n, c, t, *space)
        self.paths = [folder / "a.h5", folder / "b.h5"]
        with h5py.File(self.paths[0], "w") as first, h5py.File(self.paths[1], "w") as second:
            for name in DATASETS:
                self.add_dataset(name, [first, second])

    def add_dataset(self, name, files):
        random = self.random
        rank = int(random.integers(3))
        varying = [axis for axis in "nt" + self.space if name == "p" or random.random() < 0.75]
        letters = ""
        if "n" in varying and self.has_rows:
            letters += "n"
        if "t" in varying:
            letters += "t"
        letters += self.space
        if rank > 0:
            letters += "c"
        if random.random() < 0.4:
            letters = shuffled(random, letters)
        self.ranks[name] = rank
        self.axes[name] = letters.replace("c", "c" * rank)

        storage = dict(pick(random, STORAGE))
        for number, file in enumerate(files):
            full_lengths = {
                "n": self.rows_by_file[number],
                "c": self.num_channels(name),
                "t": self.frames_by_file[number],
                **dict.fromkeys(self.space, self.side),
            }
            lengths = dict.fromkeys(full_lengths, 1)
            for axis in ["c", *varying]:
                lengths[axis] = full_lengths[axis]
            values = random.integers(1, 9999, list(lengths.values())).astype("f4")
            self.values[number][name] = np.broadcast_to(values, list(full_lengths.values()))
            stored_lengths = lengths | {"c": self.vector_length}  # a tensor has two such axes
            shape = [stored_lengths[axis] for axis in self.axes[name]]
            stored = np.einsum(f"nct{self.space}->{letters}", values).reshape(shape)
            if storage.get("chunks"):
                chunks = [random.integers(math.ceil(length / 4), length + 1) for length in shape]
                storage["chunks"] = tuple(chunks)
            file.create_dataset(name, data=stored, **storage)

    def num_channels(self, name):
        return self.vector_length ** self.ranks[name]

    def kept_space(self, region):
        return "".join(axis for axis in self.space if axis not in region)

    def draw_spec(self):
        random = self.random
        region = pick(random, [{}, {}, {"t": [1, 9]}, {"t": [1, 9, 2]}])
        if len(self.space) > 1 and random.random() < 0.2:
            region[self.space[0]] = DROPPED_AT
        space = self.kept_space(region)
        datasets_by_field = ["p"]
        for _ in range(2):
            datasets_by_field.append(shuffled(random, DATASETS)[: random.integers(1, 4)])
        fields = {}
        for number, datasets in enumerate(datasets_by_field):
            fields[f"f{number}"] = self.draw_field(datasets, space)
        return {
            "files": self.paths,
            "fields": fields,
            "region": region,
            "crop": pick(random, [None, self.side - 1, self.side // 2]),
            "periodic": pick(random, ["", space]),
            "symmetry": full_symmetry(space),
        }

    def draw_field(self, datasets, space):
        """The keys of a field that joins these datasets."""
        random = self.random
        num_channels = sum(self.num_channels(name) for name in datasets)
        channels = np.arange(num_channels)
        if random.random() < 0.3:
            channels = random.permutation(num_channels)
        keys = {
            "dataset": [{"dataset": name, "axes": self.axes[name]} for name in datasets],
            "channels": channels.tolist(),
            **self.draw_components(datasets, channels),
        }
        if any("t" in self.axes[name] for name in datasets):
            start = int(random.integers(3))
            step = int(random.integers(1, 3))
            keys["frames"] = pick(random, [start, [start, start + 2, step], [0, 4, step], [1, 4]])
        time = "t" if isinstance(keys.get("frames"), list) else ""
        keys["layout"] = pick(random, [time + space + "c", shuffled(random, time + space + "c")])
        scale = {"scale": random.uniform(1, 2, num_channels).tolist()}
        keys["normalize"] = pick(random, [[], [], [scale], ["asinh", scale]])
        if random.random() < 0.15 and keys.keys().isdisjoint(COMPONENT_KEYS):
            keys["normalize"] = ["divide_by_mean"]
        return keys

    def draw_components(self, datasets, channels):
        """The keys that mark each dataset's delivered channels as a vector or a tensor."""
        delivered_as = channels.argsort().tolist()  # for each joined channel
        keys = {}
        first = 0
        for name in datasets:
            components = delivered_as[first : first + self.num_channels(name)]
            first += len(components)
            if self.ranks[name] == 1:
                key = pick(self.random, ["vectors", "pseudovectors"])
                keys.setdefault(key, []).append(components)
            elif self.ranks[name] == 2:
                keys.setdefault("tensors", []).append(components)
        return keys

    def list_windows(self, spec):
        """Each sample's window, in the order of their indices."""
        span = 1 + max(max(frames_of(keys)) for keys in spec["fields"].values())
        windows = []
        for file, num_frames in enumerate(self.frames_by_file):
            frames = range(*spec["region"].get("t", [num_frames]))
            rows = range(self.rows_by_file[file])
            for row, first in itertools.product(rows, range(len(frames) - span + 1)):
                windows.append(Window(file, row, frames[first:]))
        return windows

    def expect(self, spec, name, window, origin, matrix, crop):
        """One field of one sample."""
        keys = spec["fields"][name]
        values = self.values[window.file]
        joined = np.concatenate([values[entry["dataset"]][window.row] for entry in keys["dataset"]])
        space = self.kept_space(spec["region"])
        if space != self.space:
            joined = joined[:, :, DROPPED_AT]

        # A vector may have components along axes that the sample lacks. Those stay as they are.
        directions = self.space if self.vector_length == len(self.space) else "xyz"
        moved = [directions.index(axis) for axis in space]
        component_matrix = np.eye(self.vector_length)
        component_matrix[np.ix_(moved, moved)] = matrix
        components = {key: keys.get(key, ()) for key in COMPONENT_KEYS}

        frames = []
        for frame in frames_of(keys):
            volume = joined[keys["channels"], window.frames[frame]]
            volume = reference.apply_symmetry(
                reference.cut(volume, origin, [crop] * len(space)), matrix
            )
            frames.append(
                reference.apply_symmetry_to_components(volume, component_matrix, **components)
            )
        normalized = reference.normalize(np.stack(frames, 1), keys["normalize"])
        return np.einsum(f"ct{space}->{keys['layout']}", normalized)


def frames_of(keys):
    frames = keys.get("frames", 0)
    return range(*frames) if isinstance(frames, list) else [frames]


def check_simulation(folder, seed, cells, framework, engine):
    """Compare the last of `Samples`, and an epoch of a loader, with NumPy."""
    random = np.random.default_rng(seed)
    simulation = Simulation(folder, random, cells)
    spec = simulation.draw_spec()
    windows = simulation.list_windows(spec)
    samples = Samples(spec)
    assert len(samples) == len(windows)

    options = pick(random, [{}, {}, {"mmap": False}, {"cache": "ram"}]) | engine
    out = one_epoch(framework, Spec(**spec, epoch_size=6), 3, spec["fields"], threads=2, **options)
    rank = out["origin"].shape[1]
    crop = spec["crop"] or simulation.side
    last_sample = samples[-1]
    for name in spec["fields"]:
        whole = simulation.expect(
            spec, name, windows[-1], [0] * rank, np.eye(rank), simulation.side
        )
        np.testing.assert_allclose(last_sample[name], whole, rtol=3e-6)
        for row, index in enumerate(out["index"]):
            origin = out["origin"][row]
            matrix = out["symmetry"][row]
            expected = simulation.expect(spec, name, windows[index], origin, matrix, crop)
            assert out[name][row].shape == expected.shape
            np.testing.assert_allclose(out[name][row], expected, rtol=3e-6, err_msg=f"seed {seed}")


@pytest.mark.slow
def test_small_frames(tmp_path, framework, engine):
    seeds = range(30) if framework == "torch" else range(30, 35)
    for seed in seeds:
        folder = tmp_path / str(seed)
        folder.mkdir()
        check_simulation(folder, seed, 30, framework, engine)


@pytest.mark.parametrize("seed", range(40, 44))
def test_frames_that_are_cut_into_patches(tmp_path, engine, seed):
    check_simulation(tmp_path, seed, 30_000, "torch", engine)
