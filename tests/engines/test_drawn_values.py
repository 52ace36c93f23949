"""Random combinations of unequal grids, joins, frame steps, weights and focus, against NumPy."""

import itertools
import math

import h5py
import numpy as np
import pytest
import reference
from support import as_numpy, loader_class, one_epoch

from dali_cosmo import Samples

pytestmark = pytest.mark.filterwarnings("ignore:.*(span a gap|are left out)")

STORAGE = [{}, {}, {"chunks": True}, {"compression": "lzf", "shuffle": True}, {"scaleoffset": 0}]
HIGH = 50_000  # what a few cells of `rho` hold, and no others reach
FINER = {"rho": 1, "v": 1, "fine": 2, "phi": 1}


def pick(random, choices):
    return choices[random.integers(len(choices))]


def in_parts(random, size, count):
    cuts = np.sort(random.choice(np.arange(1, size), count - 1, replace=False)).tolist()
    return [slice(*pair) for pair in itertools.pairwise([0, *cuts, size])]


class Runs:
    """Three runs. `values[run][name]` is (n, c, t, x, y, z), however it is cut into files."""

    def __init__(self, folder, seed, side):
        self.folder, self.random = folder, np.random.default_rng(seed)
        random = self.random
        self.space = pick(random, ["x", "xy", "xy", "xyz"])
        self.crop = max(3, round(side ** (1 / len(self.space))))
        self.in_time = pick(random, ["", "frames", "frames", "stretches"])
        self.in_space = pick(random, ["", "", *self.space])
        self.has_rows, self.is_matched = (random.random(2) < [0.5, 0.25]).tolist()
        is_unequal = random.random() < 0.7
        sizes = random.integers(self.crop + 2, 3 * self.crop, (3, len(self.space)))
        self.extents = sizes if is_unequal else sizes[[0, 0, 0]]
        self.lengths = random.integers(6, 10, 3).tolist()
        self.counts = random.integers(1, 3, 3).tolist() if self.has_rows else [1] * 3
        self.gap = 3 if self.in_time == "frames" and random.random() < 0.4 else None
        self.storage = {name: pick(random, STORAGE) for name in FINER}
        self.axes = {name: self.some_axes(name) for name in FINER}
        self.values = [self.some_values(run) for run in range(3)]
        self.rates = [
            random.integers(0, 4, count) + (np.arange(count) == 0) for count in self.counts
        ]
        for run in range(3):
            self.write(run)

    def some_axes(self, name):
        has_time = name != "phi" and self.in_time != "frames"
        letters = "n" * self.has_rows + "t" * has_time + self.space + "c" * (name == "v")
        is_shuffled = self.random.random() < 0.3
        return "".join(self.random.permutation(list(letters))) if is_shuffled else letters

    def some_values(self, run):
        values = {}
        for name, finer in FINER.items():
            leading = [self.counts[run], len(self.space) if name == "v" else 1, self.lengths[run]]
            leading[2] = 1 if name == "phi" else leading[2]
            values[name] = self.random.integers(1, 9999, [*leading, *self.extents[run] * finer])
        values["rho"][self.random.random(values["rho"].shape) < 1.5 / self.extents[run].prod()] = (
            HIGH
        )
        return {name: own.astype("f4") for name, own in values.items()}

    def write(self, run):
        random, length = self.random, self.lengths[run]
        count = {"": 1, "frames": length, "stretches": 3}[self.in_time]
        for step, frames in enumerate(in_parts(random, length, count)):
            step = 5 * step + 10 * (self.gap is not None and step >= self.gap)
            extent = self.extents[run][self.space.index(self.in_space)]
            for part, cells in enumerate(in_parts(random, extent, 3 if self.in_space else 1)):
                file, inner = f"r{run}_s{step}_p{part}.h5", "all"
                if self.is_matched:
                    file, inner = f"r{run}_p{part}.h5", f"s{step}"
                with h5py.File(self.folder / file, "a") as opened:
                    self.fill(opened.create_group(inner), run, frames, cells)

    def fill(self, group, run, frames, cells):
        for name, finer in FINER.items():
            place = {"t": slice(None) if name == "phi" else frames}
            place[self.in_space] = slice(cells.start * finer, cells.stop * finer)
            letters = "nct" + self.space
            part = self.values[run][name][tuple(place.get(a, slice(None)) for a in letters)]
            part = np.einsum(f"{letters}->{self.axes[name]}", part)
            is_later = name == "phi" and frames.start > 0  # only the first file's may be used
            group.create_dataset(name, data=part + is_later, **self.storage[name])
        times = 100 * run + np.arange(self.lengths[run])[frames]
        group["time"] = times[0] if self.in_time == "frames" else times
        group["rate"] = self.rates[run] if self.has_rows else self.rates[run][0]

    def spec(self):
        random, space, inner = self.random, self.space, "s{step}" if self.is_matched else "all"

        def field(name, **keys):
            layout = "c" + "t" * isinstance(keys.get("frames"), list) + space
            layout = pick(random, [layout, layout[1:] + "c"])
            own = {"dataset": f"{inner}/{name}", "axes": self.axes[name], "layout": layout}
            return own | {"resolution": FINER[name], "pad": pick(random, [0, 0, 1, 4]), **keys}

        periodic = pick(random, ["", space, space[0]])
        regions = [None, None, [1, None], [1, -1], [-self.crop - 1, None]]
        region = {a: cells for a in space if a not in periodic and (cells := pick(random, regions))}
        spec = {
            "files": self.folder
            / ("r*_p{part}.h5" if self.is_matched else "r*_s{step}_p{part}.h5"),
            "match": r"s(?P<step>\d+)" if self.is_matched else None,
            "join": {"t": "step"} if self.in_time else {},
            "fields": {
                "now": field("rho", frames=pick(random, [0, [0, 2]])),
                "later": field("rho", frames=pick(random, [1, [1, 3]]), normalize=["log1p"]),
                "v": field("v", frames=[0, 3, 2], vectors=[list(range(len(space)))]),
                "fine": field("fine", frames=1),
                "phi": field("phi"),
            },
            "labels": {
                "time": {"dataset": f"{inner}/time", "frames": [0, 3]}
                | {"axes": "t" * (self.in_time != "frames")},
                "rate": {"dataset": f"{inner}/rate", "axes": "n" * self.has_rows},
            },
            "region": region | pick(random, [{}, {}, {"t": [1, None]}]),
            "crop": self.crop,
            "tiles": "cover",
            "periodic": periodic,
            "symmetry": {"flip": space, "permute": space * (len(space) > 1)},
            "frame_steps": pick(random, [None, [1, 2], [3, 1], [2, 1]]),
            "weights": pick(random, [None, None, "rate", {"balance": "rate"}]),
            "focus": pick(random, [None, {"field": "now", "above": HIGH - 1, "chance": 1}]),
            "epoch_size": 24,
        }
        spec["join"] |= {self.in_space: "part"} if self.in_space else {}
        return spec

    def windows(self, spec):
        """For each sample: its run, its row, its frame step and its three stored frames."""
        first = spec["region"].get("t", [0])[0]
        return [
            (run, row, step, frames)
            for run in range(3)
            for row, step in itertools.product(range(self.counts[run]), spec["frame_steps"] or [1])
            for start in range(first, self.lengths[run] - 2 * step)
            for frames in [[start, start + step, start + 2 * step]]
            if self.gap is None or not frames[0] < self.gap <= frames[-1]
        ]

    def cells(self, spec, run):
        sizes = zip(self.space, self.extents[run], strict=True)
        return [range(size)[slice(*spec["region"].get(axis, [None]))] for axis, size in sizes]

    def stored(self, spec, name, window, origin, sizes, has_pad=True):
        """With the axes (c, t, x, y, z)."""
        keys, (run, row, _, frames) = spec["fields"][name], window
        given, finer = keys.get("frames", 0), keys["resolution"]
        taken = frames[slice(*given)] if isinstance(given, list) else [frames[given]]
        values = self.values[run][keys["dataset"].split("/")[1]][row]
        values, pad = values[:, [0] if name == "phi" else taken], keys["pad"] * has_pad
        for at, (axis, cells) in enumerate(zip(self.space, self.cells(spec, run), strict=True)):
            wanted = np.arange(origin[at] * finer - pad, (origin[at] + sizes[at]) * finer + pad)
            if axis not in spec["periodic"]:
                assert cells.start <= origin[at] <= cells.stop - sizes[at]
                wanted = wanted.clip(cells.start * finer, cells.stop * finer - 1)
            values = values.take(wanted, 2 + at, mode="wrap")
        return values

    def delivered(self, spec, name, stored, matrix=None):
        keys = spec["fields"][name]
        if matrix is not None:
            frames = stored.swapaxes(0, 1)
            stored = np.stack(
                [reference.turn(f, matrix, keys.get("vectors", ())) for f in frames], 1
            )
        values = reference.normalize(stored, keys.get("normalize", []))
        return np.einsum(f"ct{self.space}->{keys['layout']}", values)


def check_training(runs, spec, framework, options):
    names = [*spec["fields"], "time", *["frame_step"] * bool(spec["frame_steps"])]
    epoch, windows = one_epoch(framework, spec, 3, names, **options), runs.windows(spec)
    crop = [runs.crop] * len(runs.space)
    for row, index in enumerate(epoch["index"]):
        (run, _, step, frames), origin = (window := windows[index]), epoch["origin"][row]
        assert epoch["time"][row].tolist() == [100 * run + frame for frame in frames]
        assert not spec["frame_steps"] or epoch["frame_step"][row] == step
        for name in spec["fields"]:
            stored = runs.stored(spec, name, window, origin, crop)
            wanted = runs.delivered(spec, name, stored, epoch["symmetry"][row])
            if slab := options.get("slab"):
                wanted = part_of(wanted, spec["fields"][name], runs.crop, *slab)
            np.testing.assert_allclose(epoch[name][row], wanted, rtol=3e-6, err_msg=name)
        if spec["focus"]:
            cells = runs.cells(spec, run)
            whole = runs.stored(
                spec, "now", window, [c[0] for c in cells], [*map(len, cells)], False
            )
            held = runs.stored(spec, "now", window, origin, crop, has_pad=False)
            assert (held == HIGH).any() == (whole == HIGH).any()
    weights = np.array([runs.rates[run][row] for run, row, *_ in windows], float)
    if spec["weights"] is None:
        tiles = [math.prod(len(c) // runs.crop for c in runs.cells(spec, run)) for run in range(3)]
        weights = np.array([tiles[run] for run, *_ in windows])
    elif spec["weights"] != "rate":
        weights = 1 / (weights[:, None] == weights).sum(1)
    visits = np.bincount(epoch["index"], minlength=len(windows))
    assert (abs(visits - 24 * weights / weights.sum()) < 1).all()


def part_of(values, keys, crop, axis, number, parts):
    cells = np.array_split(np.arange(crop), parts)[number]
    stop = (cells[-1] + 1) * keys["resolution"] + 2 * keys["pad"]
    return values.take(range(cells[0] * keys["resolution"], stop), keys["layout"].index(axis))


def check_whole_samples(runs, spec, framework, options):
    spec = spec | {"select": {"last": 2}}
    kept = sorted({window[:2] for window in runs.windows(spec)})[-2:]
    windows, samples = [each for each in runs.windows(spec) if each[:2] in kept], Samples(spec)
    assert len(samples) == len(windows)

    def whole(name, window, has_pad):
        cells = runs.cells(spec, window[0])
        stored = runs.stored(spec, name, window, [c[0] for c in cells], [*map(len, cells)], has_pad)
        return runs.delivered(spec, name, stored)

    for index, name in itertools.product([0, -1], spec["fields"]):
        np.testing.assert_allclose(samples[index][name], whole(name, windows[index], True), 3e-6)
    spec["fields"] = spec["fields"] | {"fine": spec["fields"]["fine"] | {"pad": 0}}
    wanted = [whole("fine", window, False) for window in windows]
    out, outputs = [np.zeros_like(each) for each in wanted], ["fine", "index", "valid", "origin"]
    options = {key: value for key, value in options.items() if key != "slab"}
    for shard in range(2):
        options |= {"shard_id": shard, "num_shards": 2, "train": False, "outputs": outputs}
        with loader_class(framework)(spec, 32, **options) as loader:
            for batch in loader:
                loader.stitch(out, as_numpy(batch[0]), batch, like="fine")
    for own, theirs in zip(out, wanted, strict=True):
        np.testing.assert_array_equal(own, theirs)


def check(folder, seed, framework, engine, side=30):
    runs = Runs(folder, seed, side)
    spec, random = runs.spec(), runs.random
    options = engine | pick(
        random, [{}, {}, {"mmap": False}, {"cache": "ram"}, {"cache": folder / "c"}]
    )
    if random.random() < 0.25:
        options |= {"slab": (pick(random, runs.space), 1, 2), "shard_id": 0, "num_shards": 1}
    check_training(runs, spec, framework, options)
    check_whole_samples(runs, spec, framework, options)


@pytest.mark.parametrize("seed", range(8))
def test_random_combinations(tmp_path, seed, engine):
    check(tmp_path, seed + 100 * (engine["engine"] == "dali"), "torch", engine)


@pytest.mark.parametrize("seed", [200, 201])
def test_random_combinations_in_tensorflow(tmp_path, seed, engine):
    check(tmp_path, seed, "tensorflow", engine)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(300, 360))
def test_many_more_and_larger_ones(tmp_path, seed):
    engine = {"engine": "dali" if seed % 3 == 0 else "fused", "device": "cpu"}
    check(tmp_path, seed, "torch", engine, side=30_000 if seed % 10 == 0 else 30)
