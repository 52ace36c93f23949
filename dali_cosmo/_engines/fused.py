"""The "fused" engine: the feed's threads write finished samples, and the graph passes them on."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from dali_cosmo._catalog.field import FieldForm
from dali_cosmo._catalog.geometry import Geometry
from dali_cosmo._engines.fused_kernel import Box, C, P, Q, R, Tiling, plan_tiling, transform
from dali_cosmo._feed.buffers import Pool, Slot
from dali_cosmo._feed.windows import Place, WindowReader
from dali_cosmo._hdf5.storage import c_strides
from dali_cosmo._native.memory import Array, address_of, integers
from dali_cosmo._steps import Affine, DivideByMean, Step, apply_all
from dali_cosmo._symmetry import Symmetry

Shape = tuple[int, ...]
Axes = tuple[int | None, ...]


class _Turn(NamedTuple):
    """One symmetry, as the kernel needs it. Axes are in the kernel's order; None pads to four."""

    source_axes: tuple[int | None, ...]
    target_axes: tuple[int | None, ...]
    mirrored: tuple[bool, ...]
    picks: Array
    numbers: Array


class _Job(NamedTuple):
    """A call of the kernel, with addresses counted from the window's and the sample's."""

    source: Box
    target: Box
    shape: tuple[int, ...]
    tiling: Tiling


def _tabulate(form: FieldForm) -> tuple[Array | bool | None, Sequence[Step]]:
    """For 8- and 16-bit values: a table of the first steps, and the steps that remain."""
    stored = form.window_dtype
    if stored.itemsize > 2 or form.dtype.kind != "f":
        return None, form.steps

    def is_same_everywhere(step: Step) -> bool:
        return step.channels == 1 and not isinstance(step, DivideByMean) and not form.vectors

    first = list(itertools.takewhile(is_same_everywhere, form.steps))
    if all(isinstance(step, Affine) for step in first):  # arithmetic is faster than looking up
        return (True if stored == np.float16 else None), form.steps
    every_value = np.arange(256**stored.itemsize, dtype=f"u{stored.itemsize}").view(stored)
    with np.errstate(all="ignore"):
        return apply_all(first, every_value).astype(np.float32), form.steps[len(first) :]


def _as_kernel_type(dtype: np.dtype[Any], as_bits: bool) -> Array:
    return np.empty(0, f"u{dtype.itemsize}" if as_bits else dtype)


class FusedField:
    def __init__(self, form: FieldForm, geometry: Geometry, windows: WindowReader) -> None:
        self._form, self._geometry, self._windows = form, geometry, windows
        self.slots = [Slot(form.name, form.shape(geometry), form.dtype)]
        self.bytes_read = windows.nbytes
        self._full_shape = form.shape(geometry, form.full_layout)
        self._channels = form.window_channels
        self._as_float16 = True if form.dtype == np.float16 else None
        self._scratch = Pool(windows.nbytes)
        self._table, steps = _tabulate(form)
        self._steps = [Affine(), *steps] if form.vectors else steps  # the first takes the signs
        self._codes = integers([step.code for step in self._steps]) if self._steps else None
        self._means = [at for at, step in enumerate(self._steps) if isinstance(step, DivideByMean)]
        self._types = (
            _as_kernel_type(form.window_dtype, as_bits=self._table is not None),
            np.empty(0, form.work_dtype),
            _as_kernel_type(form.dtype, as_bits=form.dtype == np.float16),
        )
        self._turns = [self._prepare(symmetry) for symmetry in geometry.group]
        self._compile()

    def write(self, arrays: dict[str, Array], row: int, place: Place, symmetry: int) -> None:
        out, windows = arrays[self._form.name][row], self._windows
        if windows.visit(place, lambda window: self._apply(window, out, symmetry, windows.pieces)):
            return
        # A band stays in the cache between reading and turning. But bands of the output's fastest
        # axis would be short rows, and a mean needs the whole crop.
        is_across_rows = self._turns[symmetry].source_axes[R] == windows.band_axis
        bands = [] if is_across_rows or self._means else windows.bands(place)
        if len(bands) < max(2, windows.pieces):
            self._write_band(out, place, symmetry, None)
        elif windows.pieces > 1:
            windows.workers.map(functools.partial(self._write_band, out, place, symmetry), bands)
        else:
            for band in bands:
                self._write_band(out, place, symmetry, band)

    def _write_band(self, out: Array, place: Place, symmetry: int, band: range | None) -> None:
        scratch, shape = self._scratch.take(), list(self._windows.shape)
        if band:
            shape[self._windows.band_axis] = len(band)
        window: Array = np.ndarray(shape, self._form.window_dtype, scratch)
        self._windows.read(place, window, band)
        pieces = 1 if band else self._windows.pieces
        self._apply(window, out, symmetry, pieces, band.start if band else 0)
        self._scratch.give_back(scratch)

    def graph(self, inputs: Mapping[str, Any], on_host: Mapping[str, Any]) -> Any:
        return inputs[self._form.name]

    def _prepare(self, symmetry: Symmetry) -> _Turn:
        form, names = self._form, self._geometry.names
        source_of = {
            "c": "c",
            **{a: names[s] for a, s in zip(names, symmetry.sources, strict=True)},
        }
        sign_of = dict(zip(names, symmetry.signs, strict=True))
        *slower, fastest = list(form.layout.replace("c", ""))
        fastest_stored = form.window_space[-1]
        slower.sort(key=lambda axis: source_of[axis] == fastest_stored)
        order = ["c", *[""] * (2 - len(slower)), *slower, fastest]
        picks, signs = form.turned_channels(symmetry)
        numbers = np.zeros((len(self._steps), 3, len(picks)), form.work_dtype)
        for place, step in enumerate(self._steps):
            for which, number in enumerate(step.numbers):
                numbers[place, which] = number
        if form.vectors:
            numbers[0, 1] = signs
        return _Turn(
            source_axes=tuple(form.window_axes.index(source_of[a]) if a else None for a in order),
            target_axes=tuple(form.full_layout.index(a) if a else None for a in order),
            mirrored=tuple(sign_of.get(axis) == -1 for axis in order),
            picks=integers(picks),
            numbers=numbers,
        )

    def _apply(
        self, window: Array, out: Array, symmetry: int, pieces: int, band_start: int = 0
    ) -> None:
        turn = self._turns[symmetry]
        addresses = address_of(window), address_of(out)
        numbers = turn.numbers.copy() if self._means else turn.numbers
        place = symmetry, window.shape, window.strides, band_start
        for at in self._means:
            [job] = self._jobs(*place, 1)
            total = self._run(addresses, turn.picks, numbers[:at], True, job)
            with np.errstate(all="ignore"):
                numbers[at, 1] = np.float64(out.size) / total
        run = functools.partial(self._run, addresses, turn.picks, numbers, False)
        self._windows.workers.map(run, self._jobs(*place, pieces))

    def _jobs(
        self, symmetry: int, shape: Shape, strides: Shape, band_start: int, pieces: int
    ) -> list[_Job]:
        turn, form = self._turns[symmetry], self._form
        return _plan_jobs(
            (shape, strides, form.window_dtype.itemsize, turn.source_axes),
            (self._full_shape, form.dtype.itemsize, turn.target_axes),
            turn.mirrored,
            (self._windows.band_axis, band_start),
            pieces,
        )

    def _run(
        self, addresses: tuple[int, int], picks: Array, numbers: Array, only_sum: bool, job: _Job
    ) -> float:
        return transform(
            Box(addresses[0] + job.source.address, job.source.strides),
            Box(addresses[1] + job.target.address, job.target.strides),
            job.shape,
            self._channels,
            picks,
            job.tiling,
            *self._types,
            self._table,
            None if self._codes is None else self._codes[: len(numbers)],
            numbers,
            self._as_float16,
            only_sum,
        )

    def _compile(self) -> None:
        """With no cells to work on. Now, on the caller's thread, where Ctrl-C can reach it."""
        nowhere, turn = Box(0, (0,) * 4), self._turns[0]
        job = _Job(nowhere, nowhere, (1, 0, 1, 1), plan_tiling((1,) * 4, 1, 1, nowhere, nowhere))
        self._run((0, 0), turn.picks, turn.numbers, False, job)


@functools.lru_cache(maxsize=4096)
def _plan_jobs(
    window: tuple[Shape, Shape, int, Axes],
    sample: tuple[Shape, int, Axes],
    mirrored: tuple[bool, ...],
    band: tuple[int, int],
    pieces: int,
) -> list[_Job]:
    """Jobs that put a window, or the band of it that starts at some cell, in its place."""
    window_shape, window_strides, itemsize, source_axes = window
    sample_shape, sample_itemsize, target_axes = sample
    sample_strides = c_strides(sample_shape, sample_itemsize)
    start = to = 0
    shape, strides, to_strides = [1] * 4, [0] * 4, [0] * 4
    for axis, (source, target) in enumerate(zip(source_axes, target_axes, strict=True)):
        if source is None or target is None:
            continue
        size = window_shape[source]
        shape[axis], to_strides[axis] = sample_shape[target], sample_strides[target]
        strides[axis] = window_strides[source] * (size > 1) * (-1 if mirrored[axis] else 1)
        start -= (size - 1) * strides[axis] * mirrored[axis]
        if source == band[0]:
            to += to_strides[axis] * (shape[axis] - band[1] - size if mirrored[axis] else band[1])
            shape[axis] = size
    channels = window_shape[source_axes[C] or 0]
    # Threads share the outermost axis that has the room.
    shared = next((axis for axis in (Q, P) if shape[axis] >= pieces), R)
    pieces = min(pieces, shape[shared])
    jobs = []
    for first, stop in itertools.pairwise(shape[shared] * i // pieces for i in range(pieces + 1)):
        boxes = (
            Box(start + first * strides[shared], tuple(strides)),
            Box(to + first * to_strides[shared], tuple(to_strides)),
        )
        part = (*shape[:shared], stop - first, *shape[shared + 1 :])
        jobs.append(_Job(*boxes, part, plan_tiling(part, channels, itemsize, *boxes)))
    return jobs
