"""Runs the fused engine on random shapes, types, crops, symmetries and steps, for some seconds.

    python tests/fuzz/fused.py [--seconds 60 | --cases N] [--seed FIRST]

The source bytes, the work buffers and the batch each end, or in turn begin, at a page that may not
be touched. So a step out of bounds ends the run with a segmentation fault. The kernels are compiled
in their checked mode, and every value must equal that of `tests/reference.py`.

Each case's seed is printed before it runs, and `--seed SEED --cases 1` repeats it.
"""

import argparse
import contextlib
import ctypes
import dataclasses
import faulthandler
import itertools
import math
import mmap
import os
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

os.environ["DALI_COSMO_CHECK_KERNELS"] = "1"
sys.path.insert(0, str(Path(__file__).parents[1]))

import h5py
import numpy as np
import reference

from dali_cosmo._arrays import MAX_NDIM, address_of
from dali_cosmo._catalog.saved import get_catalog
from dali_cosmo._engines.engine import EngineOptions
from dali_cosmo._engines.fused import memory
from dali_cosmo._engines.fused.engine import FusedEngine
from dali_cosmo._engines.fused.recipes import make_copy_recipes
from dali_cosmo._engines.fused.writer import TransformingWriter
from dali_cosmo._read.cutouts import CutoutReader
from dali_cosmo._read.kernel.records import ChannelView, Patch
from dali_cosmo._read.reader import Reader
from dali_cosmo._sampling.plan import Draws
from dali_cosmo._spec.spec import schema_of

PROT_NONE = 0
POISON = 0x7B  # in every number type, such bytes make a value that no case stores
NUM_SAMPLES = 2
BATCH_SIZE = 3
CASES_PER_VARIANT = 6  # consecutive seeds share types and steps, since compiling takes longest
STORED_TYPES = ["u1", "i1", "u2", "i2", "i2", "i4", "f2", "f4", "f4", "f4", "f8"]
PACKING = {"scale_factor": 0.25, "add_offset": 1.5, "_FillValue": np.int16(7)}
TOLERANCES = {"float16": 2e-3, "float32": 3e-5, "float64": 1e-9, "int64": 0, "uint8": 0}

mprotect = ctypes.CDLL(None).mprotect
mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
TransformPatch = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)


class Dice:
    """One case's source of random choices, and of memory between guard pages."""

    def __init__(self, seed):
        self.generator = np.random.default_rng(seed)

    def between(self, low, high):
        """An integer, with both ends included."""
        return int(self.generator.integers(low, high + 1))

    def chance(self, probability):
        return self.generator.random() < probability

    def choose(self, choices):
        return choices[self.generator.integers(len(choices))]

    def shuffle(self, items):
        return [items[index] for index in self.generator.permutation(len(items))]

    def split(self, length, most_parts):
        """Cut `range(length)` into slices."""
        cuts = self.shuffle(range(1, length))[: self.between(0, most_parts - 1)]
        return [slice(*ends) for ends in itertools.pairwise([0, *sorted(cuts), length])]

    def guarded_bytes(self, size):
        """Poisoned bytes that end at an unreadable page, or else begin at one."""
        page = mmap.PAGESIZE
        usable = math.ceil(size / page) * page
        pages = np.frombuffer(mmap.mmap(-1, page + usable + page), np.uint8)
        pages[page : page + usable] = POISON
        assert mprotect(address_of(pages), page, PROT_NONE) == 0
        assert mprotect(address_of(pages) + page + usable, page, PROT_NONE) == 0
        start = self.choose([page, page + usable - size])
        return pages[start : start + size]

    def guarded_array(self, shape, dtype):
        nbytes = math.prod(shape) * np.dtype(dtype).itemsize
        return self.guarded_bytes(nbytes).view(dtype).reshape(shape)


@dataclasses.dataclass
class Numerics:
    """The choices that decide which kernels are compiled."""

    stored_type: str
    is_packed: bool
    delivered_type: str
    first_step: str | None  # one that needs positive values, and so rules out vectors
    later_steps: list[str]

    @classmethod
    def draw(cls, dice):
        stored_type = dice.choose(STORED_TYPES)
        is_packed = stored_type == "i2" and dice.chance(0.6)
        if stored_type[0] != "f" and not is_packed and dice.chance(0.25):  # a mask
            return cls(stored_type, False, dice.choose(["uint8", "int64"]), None, [])
        delivered_type = dice.choose(["float32", "float32", "float16", "float64"])
        first_step = dice.choose([None, None, None, "log", "log1p", "divide_by_mean"])
        names = ["scale", "standardize", "asinh", "yeo_johnson", "clip", "fill_nan"]
        later_steps = dice.shuffle(names)[: dice.between(0, 2)]
        return cls(stored_type, is_packed, delivered_type, first_step, later_steps)

    def draw_steps(self, dice, num_channels):
        """A field's `normalize`, with one number for all channels or one for each."""

        def numbers(low, high):
            shape = dice.choose([(), (num_channels,)])
            return dice.generator.uniform(low, high, shape).tolist()

        steps = {
            "scale": {"scale": numbers(0.5, 2)},
            "standardize": {"standardize": {"mean": numbers(-1, 1), "std": 2}},
            "asinh": "asinh",
            "yeo_johnson": {"yeo_johnson": numbers(0.7, 1.3)},
            "clip": {"clip": [numbers(-90, -80), numbers(80, 90)]},
            "fill_nan": {"fill_nan": numbers(1, 2)},
        }
        later_steps = [steps[name] for name in self.later_steps]
        if self.first_step:
            return [self.first_step, *later_steps]
        return later_steps


class Case:
    """A random file, a spec with one or two fields of it, and what their samples should be."""

    def __init__(self, dice, numerics, path):
        self.dice = dice
        self.numerics = numerics
        self.space = dice.choose(["x", "xy", "xy", "xyz", "xyz"])
        self.num_frames = dice.choose([0, 0, 0, 2, 3])  # 0 means that there is no time axis
        channels_per_dataset = dice.choose([1, 1, 2, 3, 4, 5, 9, 12, 33])
        datasets = ["a", "b"][: dice.between(1, 2)]
        self.num_channels = channels_per_dataset * len(datasets)

        permute = self.draw_permuted_axes()
        self.crop = self.draw_crop(permute)
        self.shape = [length + dice.choose([0, 0, 1, 5]) for length in self.crop]
        self.periodic = dice.choose(["", "", self.space])
        stored_axes = self.draw_axis_order("t" if self.num_frames else "")
        self.values = self.write_file(path, datasets, channels_per_dataset, "n" + stored_axes)

        fields = {}
        for name in ["f", "g"][: dice.between(1, 2)]:
            fields[name] = {"dataset": datasets, "axes": "n" + stored_axes}
            fields[name] |= self.draw_field(has_all_frames=name == "f")
        self.spec = {
            "files": str(path),
            "fields": fields,
            "crop": dict(zip(self.space, self.crop, strict=True)),
            "periodic": self.periodic,
            "symmetry": {"flip": dice.choose(["", self.space, self.space]), "permute": permute},
        }

    def draw_permuted_axes(self):
        if len(self.space) == 1:
            return ""
        return self.dice.choose(["", self.space, self.space, self.space[-2:]])

    def draw_crop(self, permute):
        """Lengths from one cell to enough for several subpatches, often near a vector's."""
        most_values = self.dice.choose([300, 10_000, 200_000])
        most_cells = max(1, most_values // (self.num_channels * max(1, self.num_frames)))

        def draw_length(longest):
            lengths = [1, 7, 8, 15, 16, 17, 32, 64, 65, self.dice.between(1, longest), longest]
            return min(longest, self.dice.choose([*lengths, longest, longest]))

        lengths = {}
        if permute:
            side = draw_length(max(1, int(most_cells ** (1 / len(permute)))))
            lengths = dict.fromkeys(permute, side)
        for axis in self.dice.shuffle(self.space):
            if axis not in lengths:
                lengths[axis] = draw_length(max(1, most_cells // math.prod(lengths.values())))
        return [lengths[axis] for axis in self.space]

    def draw_axis_order(self, time):
        axes = time + self.space
        return self.dice.choose(["c" + axes, axes + "c", "".join(self.dice.shuffle("c" + axes))])

    def write_file(self, path, datasets, channels_per_dataset, stored_axes):
        """Write the datasets, and return their values joined, with the axes (n, c, t, *space)."""
        shape = [NUM_SAMPLES, channels_per_dataset, max(1, self.num_frames), *self.shape]
        values = []
        with h5py.File(path, "w") as file:
            for name in datasets:
                stored = self.dice.generator.integers(1, 120, shape)
                in_order = np.einsum(f"nct{self.space}->{stored_axes}", stored)
                chunks = None
                if self.dice.chance(0.3):
                    chunks = tuple(self.dice.between(-(-n // 3), n) for n in in_order.shape)
                file.create_dataset(
                    name, data=in_order, dtype=self.numerics.stored_type, chunks=chunks
                )
                if self.numerics.is_packed:
                    file[name].attrs.update(PACKING)
                    unpacked = stored * PACKING["scale_factor"] + PACKING["add_offset"]
                    values.append(np.where(stored == PACKING["_FillValue"], np.nan, unpacked))
                else:
                    values.append(stored)
        return np.concatenate(values, axis=1, dtype=np.float64)

    def draw_field(self, has_all_frames):
        """A field's keys, other than where it is stored."""
        dice = self.dice
        channels = list(range(self.num_channels))
        if dice.chance(0.4):
            channels = dice.shuffle(channels)[: dice.between(1, self.num_channels)]
        keys = {
            "channels": channels,
            "layout": self.draw_axis_order("t" if self.num_frames else ""),
            "dtype": self.numerics.delivered_type,
            "normalize": self.numerics.draw_steps(dice, len(channels)),
        }
        if self.num_frames:
            keys["frames"] = [0 if has_all_frames else 1, self.num_frames]
        # The reference turns vectors by a product, which would spread a packed field's NaN.
        can_be_negative = "float" in keys["dtype"] and not self.numerics.first_step
        can_have_vectors = can_be_negative and not self.numerics.is_packed
        if can_have_vectors and len(channels) >= len(self.space) and dice.chance(0.5):
            keys["vectors"] = [dice.shuffle(range(len(channels)))[: len(self.space)]]
        return keys

    def draw_batch(self, num_symmetries):
        generator = self.dice.generator
        num_corners = np.subtract(self.shape, self.crop) + 1
        if self.periodic:
            num_corners = self.shape
        return Draws(
            index=generator.integers(NUM_SAMPLES, size=BATCH_SIZE),
            corner=generator.integers(num_corners, size=(BATCH_SIZE, len(self.space))),
            symmetry=generator.integers(num_symmetries, size=BATCH_SIZE),
            dropped={},
            valid=np.ones(BATCH_SIZE, bool),
            position=np.arange(BATCH_SIZE),
        )

    def expect(self, name, index, corner, matrix, only_copies):
        """A sample of a field. A mere copy has its vectors' components exchanged, and no more."""
        keys = self.spec["fields"][name]
        vectors = keys.get("vectors", [])
        frames = []
        for frame in range(*keys.get("frames", [0, 1])):
            crop = reference.cut(self.values[index, keys["channels"], frame], corner, self.crop)
            if only_copies:
                frames.append(reference.apply_symmetry_to_components(crop, abs(matrix), vectors))
            else:
                frames.append(reference.apply_symmetry(crop, matrix, vectors))
        sample = np.stack(frames, axis=1)
        if not only_copies:
            sample = reference.normalize(sample, keys["normalize"])
        return np.einsum(f"ct{self.space}->{keys['layout']}", sample)


class GuardedReads:
    """Stands in for the read kernel, and hands the engine patches that lie between guard pages.

    It cuts each cutout at random. A patch's channels lie in its own buffer, or in channel views
    that have strides of their own. Memory is poisoned as soon as the engine may no longer use it.
    """

    def __init__(self, dice, cutouts, draws, are_patches_whole):
        self.dice = dice
        self.cutout = cutouts.cutout
        self.are_patches_whole = are_patches_whole
        self.rows = []
        for index, corner, symmetry in zip(draws.index, draws.corner, draws.symmetry, strict=True):
            self.rows.append(cutouts.read_sample(Draws.single(index, corner, symmetry)))

    def read(self, task, draws, destination):
        """As `CutoutReader.read`, but it reads all rows, whatever the task."""
        transform_patch = TransformPatch(destination.transform)
        lasting_memory = []
        for row, values in enumerate(self.rows):
            for slices in self.dice.shuffle(self.cut(values.shape)):
                patch, buffer, view_memory = self.make_patch(row, values, slices)
                do_views_last = self.dice.chance(0.7)
                transform_patch(destination.job, address_of(patch), do_views_last)
                poison(buffer)
                if do_views_last:
                    lasting_memory += view_memory
                else:
                    for array in view_memory:
                        poison(array)
        transform_patch(destination.job, 0, False)
        return {}

    def cut(self, shape):
        """Each patch's slices. A patch has all channels, and a field needs all of it or none."""
        slices_by_axis = []
        for axis, length in zip(self.cutout.axis_order, shape, strict=True):
            if axis == "c" or self.are_patches_whole:
                slices_by_axis.append([slice(0, length)])
            elif axis == "t" and len(self.cutout.cell_runs) > 1:
                slices_by_axis.append([slice(frame, frame + 1) for frame in range(length)])
            else:
                slices_by_axis.append(self.dice.split(length, self.dice.choose([1, 1, 3])))
        return list(itertools.product(*slices_by_axis))

    def make_patch(self, row, cutout_values, slices):
        """A `Patch` record, its buffer, and the arrays that its channel views are made of."""
        values = cutout_values[slices]
        buffer = self.dice.guarded_array(values.shape, values.dtype)
        channel_axis = self.cutout.axis_order.index("c")
        view_memory = []
        first_view = 0
        for channels in self.dice.split(values.shape[channel_axis], 3):
            part = (slice(None),) * channel_axis + (channels,)
            if self.dice.chance(0.35):
                buffer[part] = values[part]
                continue
            source = self.copy_with_other_strides(values[part])
            strides = np.where(np.equal(source.shape, 1), 0, source.strides)
            view = ChannelView.new(
                first=channels.start,
                channels=channels.stop - channels.start,
                address=address_of(source),
                following=first_view,
                strides=self.on_patch_axes(strides, filler=0),
            )
            first_view = address_of(view)
            view_memory += [source, view]
        patch = Patch.new(
            row=row,
            address=address_of(buffer),
            channel_views=first_view,
            corner=self.on_patch_axes([cells.start for cells in slices], filler=0),
            shape=self.on_patch_axes(values.shape, filler=1),
            strides=self.on_patch_axes(buffer.strides, filler=0),
        )
        return patch, buffer, view_memory

    def copy_with_other_strides(self, values):
        """A guarded copy. Its axes may be in any order, and one may skip every other cell."""
        order = list(range(values.ndim))
        if self.dice.chance(0.3):
            order = self.dice.shuffle(order)
        steps = [1] * values.ndim
        if self.dice.chance(0.2):
            steps[self.dice.between(0, values.ndim - 1)] = 2
        shape = [(values.shape[axis] - 1) * steps[axis] + 1 for axis in order]
        whole = self.dice.guarded_array(shape, values.dtype).transpose(np.argsort(order))
        copy = whole[tuple(slice(None, None, step) for step in steps)]
        copy[...] = values
        return copy

    def on_patch_axes(self, numbers, filler):
        """Spread a number for each of the cutout's axes over the axes of a `Patch`."""
        spread = [filler] * MAX_NDIM
        for axis, number in zip(self.cutout.axis_order, numbers, strict=True):
            spread[self.cutout.field_datasets.hyperslab_dimension[axis]] = number
        return spread


def poison(array):
    array[...] = np.full(array.itemsize, POISON, np.uint8).view(array.dtype)[0]


def write_batch(dice, writer, draws, spec, has_guarded_source):
    """Have a writer fill guarded arrays, from the read kernel or else from `GuardedReads`."""
    arrays = {}
    for name, shape, dtype in writer.array_specs:
        arrays[name] = dice.guarded_array((BATCH_SIZE, *shape), dtype)
    tasks = writer.cutout_reader.make_tasks(draws)
    if has_guarded_source:
        steps = spec["fields"][writer.array_specs[0].name]["normalize"]
        reads = GuardedReads(dice, writer.cutout_reader, draws, "divide_by_mean" in steps)
        with mock.patch.object(CutoutReader, "read", reads.read):
            assert not writer.write(tasks[0], draws, arrays)
    else:
        for task in tasks:
            assert not writer.write(task, draws, arrays)
    return arrays


def check_writer(case, writer, symmetries, only_copies=False):
    """Compare some batches of a writer with the reference."""
    tolerance = 0 if only_copies else TOLERANCES[case.numerics.delivered_type]
    for has_guarded_source in (False, True, True):
        if has_guarded_source and not isinstance(writer, TransformingWriter):
            return
        draws = case.draw_batch(len(symmetries))
        arrays = write_batch(case.dice, writer, draws, case.spec, has_guarded_source)
        for name, row in itertools.product(arrays, range(BATCH_SIZE)):
            matrix = np.array(symmetries[draws.symmetry[row]].matrix)
            expected = case.expect(name, draws.index[row], draws.corner[row], matrix, only_copies)
            np.testing.assert_allclose(
                arrays[name][row], expected, tolerance, tolerance, err_msg=str(case.spec)
            )


def run_case(seed, folder):
    numerics = Numerics.draw(Dice([seed // CASES_PER_VARIANT, 0]))
    case = Case(Dice([seed, 1]), numerics, Path(folder, f"{seed}.h5"))
    catalog = get_catalog(schema_of(case.spec), "train")
    fields = list(catalog.fields.values())
    symmetries = catalog.geometry.symmetries
    with (
        contextlib.closing(Reader(catalog.arrays, mmap=case.dice.chance(0.5))) as reader,
        mock.patch.object(memory, "aligned_bytes", case.dice.guarded_bytes),
    ):
        for writer in FusedEngine(catalog, fields, EngineOptions(BATCH_SIZE)).make_writers(reader):
            check_writer(case, writer, symmetries)
        if not numerics.is_packed:  # the kernels also copy channels for the "dali" engine
            recipes = make_copy_recipes(fields[0], fields[0].layout, None, [])
            writer = TransformingWriter([recipes], catalog, reader, EngineOptions(BATCH_SIZE))
            check_writer(case, writer, symmetries, only_copies=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--cases", type=int, help="run so many, however long they take")
    parser.add_argument("--seed", type=int, default=np.random.default_rng().integers(2**31))
    options = parser.parse_args()

    faulthandler.enable()
    deadline = time.monotonic() + options.seconds
    for num_cases, seed in enumerate(itertools.count(options.seed), start=1):
        print(f"\rseed {seed}", end="", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            run_case(seed, folder)
        is_out_of_time = options.cases is None and time.monotonic() > deadline
        if is_out_of_time or num_cases == options.cases:
            break
    print(f"\n{num_cases} cases passed")


if __name__ == "__main__":
    main()
