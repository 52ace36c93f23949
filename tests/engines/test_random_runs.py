"""Random combinations of unequal grids, joins, frame steps, weights and focus, against NumPy."""

import itertools
import math
from typing import NamedTuple

import h5py
import numpy as np
import pytest
import reference
from random_choices import STORAGE, full_symmetry, pick, shuffled
from support import as_numpy, loader_class, one_epoch

from dali_cosmo import Samples

pytestmark = pytest.mark.filterwarnings("ignore:.*(span a gap|are left out)")

NUM_RUNS = 3
EPOCH_SIZE = 24
HIGH = 50_000  # what a few cells of `rho` hold, and no others reach
# The datasets and their resolutions. `v` is a vector, and `phi` has no time.
RESOLUTIONS = {"rho": 1, "v": 1, "fine": 2, "phi": 1}


class Window(NamedTuple):
    """Where a sample lies."""

    run: int
    row: int
    frame_step: int
    frames: list[int]  # its three stored frames


def split_at_random(random, length, num_parts):
    cuts = np.sort(random.choice(np.arange(1, length), num_parts - 1, replace=False)).tolist()
    return [slice(*ends) for ends in itertools.pairwise([0, *cuts, length])]


def time_of(run, frame):
    return 100 * run + frame


class Runs:
    """Three runs of a simulation, cut into files at random, and what a spec should deliver."""

    def __init__(self, folder, seed, cells):
        random = np.random.default_rng(seed)
        self.random = random
        self.folder = folder
        self.space = pick(random, ["x", "xy", "xy", "xyz"])
        self.crop = max(3, round(cells ** (1 / len(self.space))))
        self.time_split = pick(random, ["", "single frames", "single frames", "three parts"])
        self.split_axis = pick(random, ["", "", *self.space])  # of space, along which files adjoin
        self.has_rows = random.random() < 0.5
        self.are_steps_groups = random.random() < 0.25  # of one file, and not files of their own
        are_grids_unequal = random.random() < 0.7
        self.grids = random.integers(self.crop + 2, 3 * self.crop, (NUM_RUNS, len(self.space)))
        if not are_grids_unequal:
            self.grids[:] = self.grids[0]
        self.num_frames = random.integers(6, 10, NUM_RUNS).tolist()
        self.num_rows = [1] * NUM_RUNS
        if self.has_rows:
            self.num_rows = random.integers(1, 3, NUM_RUNS).tolist()
        self.gap_before = None  # the frame before which the steps' numbers skip some
        if self.time_split == "single frames" and random.random() < 0.4:
            self.gap_before = 3
        self.storage = {name: pick(random, STORAGE) for name in RESOLUTIONS}
        self.axes = {name: self.draw_axes(name) for name in RESOLUTIONS}
        self.values = [self.draw_values(run) for run in range(NUM_RUNS)]
        self.rates = [random.integers(0, 4, num_rows) for num_rows in self.num_rows]
        for run in range(NUM_RUNS):
            self.rates[run][0] += 1  # they serve as weights, so not all may be zero
            self.write_run(run)

    def draw_axes(self, name):
        axes = ""
        if self.has_rows:
            axes += "n"
        if name != "phi" and self.time_split != "single frames":
            axes += "t"
        axes += self.space
        if name == "v":
            axes += "c"
        if self.random.random() < 0.3:
            return shuffled(self.random, axes)
        return axes

    def draw_values(self, run):
        """Each dataset of a whole run, with the axes (n, c, t, *space)."""
        values = {}
        for name, resolution in RESOLUTIONS.items():
            num_channels = len(self.space) if name == "v" else 1
            num_frames = 1 if name == "phi" else self.num_frames[run]
            shape = [self.num_rows[run], num_channels, num_frames, *self.grids[run] * resolution]
            values[name] = self.random.integers(1, 9999, shape).astype("f4")
        is_high = self.random.random(values["rho"].shape) < 1.5 / self.grids[run].prod()
        values["rho"][is_high] = HIGH
        return values

    def write_run(self, run):
        num_frames = self.num_frames[run]
        num_steps = {"": 1, "single frames": num_frames, "three parts": 3}[self.time_split]
        length = self.grids[run][self.space.index(self.split_axis)]
        num_parts = 3 if self.split_axis else 1
        for number, frames in enumerate(split_at_random(self.random, num_frames, num_steps)):
            step = 5 * number
            if self.gap_before is not None and number >= self.gap_before:
                step += 10
            for part, cells in enumerate(split_at_random(self.random, length, num_parts)):
                if self.are_steps_groups:
                    file_name = f"r{run}_p{part}.h5"
                    group_name = f"s{step}"
                else:
                    file_name = f"r{run}_s{step}_p{part}.h5"
                    group_name = "all"
                with h5py.File(self.folder / file_name, "a") as file:
                    self.write_group(file.create_group(group_name), run, frames, cells)

    def write_group(self, group, run, frames, cells):
        """Write some frames of a run, and some of its cells on the `split_axis`."""
        all_axes = "nct" + self.space
        for name, resolution in RESOLUTIONS.items():
            slices = dict.fromkeys(all_axes, slice(None))
            if name != "phi":
                slices["t"] = frames
            if self.split_axis:
                slices[self.split_axis] = slice(cells.start * resolution, cells.stop * resolution)
            part = self.values[run][name][tuple(slices.values())]
            part = np.einsum(f"{all_axes}->{self.axes[name]}", part)
            if name == "phi" and frames.start > 0:
                part = part + 1  # so that it shows if any but the first file's is used
            group.create_dataset(name, data=part, **self.storage[name])
        times = time_of(run, np.arange(self.num_frames[run])[frames])
        group["time"] = times[0] if self.time_split == "single frames" else times
        group["rate"] = self.rates[run] if self.has_rows else self.rates[run][0]

    def path_in_file(self, name):
        return f"s{{step}}/{name}" if self.are_steps_groups else f"all/{name}"

    def draw_field(self, name, **keys):
        cells = self.space
        if isinstance(keys.get("frames"), list):
            cells = "t" + cells
        return {
            "dataset": self.path_in_file(name),
            "axes": self.axes[name],
            "layout": pick(self.random, ["c" + cells, cells + "c"]),
            "resolution": RESOLUTIONS[name],
            "pad": pick(self.random, [0, 0, 1, 4]),
            **keys,
        }

    def draw_spec(self):
        random = self.random
        periodic = pick(random, ["", self.space, self.space[0]])
        region = {}
        for axis in self.space:
            if axis not in periodic:
                cells = pick(random, [None, None, [1, None], [1, -1], [-self.crop - 1, None]])
                if cells:
                    region[axis] = cells
        join = {}
        if self.time_split:
            join["t"] = "step"
        if self.split_axis:
            join[self.split_axis] = "part"
        file_names = "r*_p{part}.h5" if self.are_steps_groups else "r*_s{step}_p{part}.h5"
        time_axes = "" if self.time_split == "single frames" else "t"
        return {
            "files": self.folder / file_names,
            "match": r"s(?P<step>\d+)" if self.are_steps_groups else None,
            "join": join,
            "fields": {
                "now": self.draw_field("rho", frames=pick(random, [0, [0, 2]])),
                "later": self.draw_field(
                    "rho", frames=pick(random, [1, [1, 3]]), normalize=["log1p"]
                ),
                "v": self.draw_field("v", frames=[0, 3, 2], vectors=[list(range(len(self.space)))]),
                "fine": self.draw_field("fine", frames=1),
                "phi": self.draw_field("phi"),
            },
            "labels": {
                "time": {"dataset": self.path_in_file("time"), "frames": [0, 3], "axes": time_axes},
                "rate": {
                    "dataset": self.path_in_file("rate"),
                    "axes": "n" if self.has_rows else "",
                },
            },
            "region": region | pick(random, [{}, {}, {"t": [1, None]}]),
            "crop": self.crop,
            "tiles": "cover",
            "periodic": periodic,
            "symmetry": full_symmetry(self.space),
            "frame_steps": pick(random, [None, [1, 2], [3, 1], [2, 1]]),
            "weights": pick(random, [None, None, "rate", {"balance": "rate"}]),
            "focus": pick(random, [None, {"field": "now", "above": HIGH - 1, "chance": 1}]),
            "epoch_size": EPOCH_SIZE,
        }

    def list_windows(self, spec):
        """Each sample's window, in the order of their indices."""
        first_frame = spec["region"].get("t", [0])[0]
        windows = []
        for run in range(NUM_RUNS):
            rows = range(self.num_rows[run])
            for row, step in itertools.product(rows, spec["frame_steps"] or [1]):
                for start in range(first_frame, self.num_frames[run] - 2 * step):
                    frames = [start, start + step, start + 2 * step]
                    if self.gap_before is None or not start < self.gap_before <= frames[-1]:
                        windows.append(Window(run, row, step, frames))
        return windows

    def region_of(self, spec, run):
        """The cells of a run's region on each axis."""
        region = []
        for axis, length in zip(self.space, self.grids[run], strict=True):
            region.append(range(length)[slice(*spec["region"].get(axis, [None]))])
        return region

    def cut_crop(self, spec, name, window, origin, has_pad=True):
        return self.cut(spec, name, window, origin, [self.crop] * len(self.space), has_pad)

    def cut_region(self, spec, name, window, has_pad):
        region = self.region_of(spec, window.run)
        origin = [cells.start for cells in region]
        shape = [len(cells) for cells in region]
        return self.cut(spec, name, window, origin, shape, has_pad)

    def cut(self, spec, name, window, origin, shape, has_pad):
        """A field's stored values in a part of a window, with the axes (c, t, *space)."""
        keys = spec["fields"][name]
        resolution = keys["resolution"]
        pad = keys["pad"] if has_pad else 0
        dataset = keys["dataset"].split("/")[1]
        values = self.values[window.run][dataset][window.row]
        if isinstance(keys.get("frames"), list):
            values = values[:, window.frames[slice(*keys["frames"])]]
        elif "frames" in keys:
            values = values[:, [window.frames[keys["frames"]]]]
        for number, region in enumerate(self.region_of(spec, window.run)):
            start = origin[number]
            stop = start + shape[number]
            cells = np.arange(start * resolution - pad, stop * resolution + pad)
            if self.space[number] not in spec["periodic"]:  # the pad repeats the region's edge
                assert region.start <= start and stop <= region.stop
                cells = cells.clip(region.start * resolution, region.stop * resolution - 1)
            values = values.take(cells, 2 + number, mode="wrap")
        return values

    def transform(self, spec, name, stored, matrix=None):
        """What a field delivers for stored values that come from `cut`."""
        keys = spec["fields"][name]
        if matrix is not None:
            vectors = keys.get("vectors", ())
            frames = [
                reference.apply_symmetry(frame, matrix, vectors) for frame in stored.swapaxes(0, 1)
            ]
            stored = np.stack(frames, 1)
        values = reference.normalize(stored, keys.get("normalize", []))
        return np.einsum(f"ct{self.space}->{keys['layout']}", values)


def cut_slab(values, keys, crop, slab):
    """One rank's part of a field's sample, with its pad."""
    axis, number, num_parts = slab
    cells = np.array_split(np.arange(crop), num_parts)[number]
    start = cells[0] * keys["resolution"]
    stop = (cells[-1] + 1) * keys["resolution"] + 2 * keys["pad"]
    return values.take(range(start, stop), keys["layout"].index(axis))


def check_training(runs, spec, framework, options):
    """Compare every row of an epoch with NumPy, and how often each sample comes with its weight."""
    names = [*spec["fields"], "time"]
    if spec["frame_steps"]:
        names.append("frame_step")
    epoch = one_epoch(framework, spec, 3, names, **options)
    windows = runs.list_windows(spec)
    for row, index in enumerate(epoch["index"]):
        window = windows[index]
        origin = epoch["origin"][row]
        assert epoch["time"][row].tolist() == [time_of(window.run, t) for t in window.frames]
        if spec["frame_steps"]:
            assert epoch["frame_step"][row] == window.frame_step
        for name, keys in spec["fields"].items():
            stored = runs.cut_crop(spec, name, window, origin)
            expected = runs.transform(spec, name, stored, epoch["symmetry"][row])
            if "slab" in options:
                expected = cut_slab(expected, keys, runs.crop, options["slab"])
            np.testing.assert_allclose(epoch[name][row], expected, rtol=3e-6, err_msg=name)
        if spec["focus"]:
            region = runs.cut_region(spec, "now", window, has_pad=False)
            crop = runs.cut_crop(spec, "now", window, origin, has_pad=False)
            assert (crop == HIGH).any() == (region == HIGH).any()

    weights = expect_weights(runs, spec, windows)
    visits = np.bincount(epoch["index"], minlength=len(windows))
    assert (abs(visits - EPOCH_SIZE * weights / weights.sum()) < 1).all()


def expect_weights(runs, spec, windows):
    if spec["weights"] is None:  # then a sample counts as many crops as fit side by side in it
        regions = [runs.region_of(spec, window.run) for window in windows]
        return np.array([count_tiles(region, runs.crop) for region in regions])
    rates = np.array([runs.rates[window.run][window.row] for window in windows], float)
    if spec["weights"] == "rate":
        return rates
    num_with_same_rate = (rates[:, None] == rates).sum(1)
    return 1 / num_with_same_rate


def count_tiles(region, crop):
    return math.prod(len(cells) // crop for cells in region)


def check_whole_samples(runs, spec, framework, options):
    """Compare the last two trajectories with NumPy: as `Samples`, and stitched from their tiles."""
    spec = spec | {"select": {"last": 2}}
    windows = runs.list_windows(spec)
    trajectories = sorted({(window.run, window.row) for window in windows})[-2:]
    windows = [window for window in windows if (window.run, window.row) in trajectories]

    def expect_whole(name, window, has_pad):
        return runs.transform(spec, name, runs.cut_region(spec, name, window, has_pad))

    samples = Samples(spec)
    assert len(samples) == len(windows)
    for index, name in itertools.product([0, -1], spec["fields"]):
        expected = expect_whole(name, windows[index], has_pad=True)
        np.testing.assert_allclose(samples[index][name], expected, rtol=3e-6)

    spec["fields"] = spec["fields"] | {"fine": spec["fields"]["fine"] | {"pad": 0}}
    wholes = [expect_whole("fine", window, has_pad=False) for window in windows]
    stitched = [np.zeros_like(whole) for whole in wholes]
    options = options | {"train": False, "outputs": ["fine", "index", "valid", "origin"]}
    options.pop("slab", None)
    for shard in range(2):
        options |= {"shard_id": shard, "num_shards": 2}
        with loader_class(framework)(spec, 32, **options) as loader:
            for batch in loader:
                loader.stitch(stitched, as_numpy(batch[0]), batch, like="fine")
    for actual, expected in zip(stitched, wholes, strict=True):
        np.testing.assert_array_equal(actual, expected)


def check_runs(folder, seed, framework, engine, cells=30):
    """`cells` is about the number in a crop."""
    runs = Runs(folder, seed, cells)
    spec = runs.draw_spec()
    ways_to_read = [{}, {}, {"mmap": False}, {"cache": "ram"}, {"cache": folder / "c"}]
    options = engine | pick(runs.random, ways_to_read)
    if runs.random.random() < 0.25:
        options |= {"slab": (pick(runs.random, runs.space), 1, 2), "shard_id": 0, "num_shards": 1}
    check_training(runs, spec, framework, options)
    check_whole_samples(runs, spec, framework, options)


@pytest.mark.parametrize("seed", range(8))
def test_random_combinations(tmp_path, seed, engine):
    if engine["engine"] == "dali":
        seed += 100
    check_runs(tmp_path, seed, "torch", engine)


@pytest.mark.parametrize("seed", [200, 201])
def test_random_combinations_in_tensorflow(tmp_path, seed, engine):
    check_runs(tmp_path, seed, "tensorflow", engine)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(300, 360))
def test_many_more_and_larger_ones(tmp_path, seed):
    engine = {"engine": "dali" if seed % 3 == 0 else "fused", "device": "cpu"}
    check_runs(tmp_path, seed, "torch", engine, cells=30_000 if seed % 10 == 0 else 30)
