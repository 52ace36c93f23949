"""The "fused" engine: the feed's threads write finished samples, and the graph passes them on."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from dali_cosmo._catalog.field import FieldForm
from dali_cosmo._catalog.geometry import Geometry
from dali_cosmo._engines.fused_kernel import Box, Q, plan_tiling, transform
from dali_cosmo._feed.buffers import Pool, Slot
from dali_cosmo._feed.windows import Place, WindowReader
from dali_cosmo._native.memory import Array, address_of, integers
from dali_cosmo._steps import Affine, DivideByMean, Step, apply_all
from dali_cosmo._symmetry import Symmetry


class _Turn(NamedTuple):
    """One symmetry, as the kernel needs it. Axes are in the kernel's order; None pads to four."""

    source_axes: list[int | None]
    target_axes: list[int | None]
    mirrored: list[bool]
    picks: Array
    numbers: Array


def _tabulate(form: FieldForm) -> tuple[Array | None, Sequence[Step]]:
    """For 8- and 16-bit values: a table of the first steps, and the steps that remain."""
    stored = form.window_dtype
    if stored.itemsize > 2 or form.dtype.kind != "f":
        return None, form.steps

    def is_same_everywhere(step: Step) -> bool:
        return step.channels == 1 and not isinstance(step, DivideByMean) and not form.vectors

    first = list(itertools.takewhile(is_same_everywhere, form.steps))
    if stored != np.float16 and all(isinstance(step, Affine) for step in first):
        return None, form.steps  # arithmetic is faster than looking up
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
        out = arrays[self._form.name][row].reshape(self._full_shape)
        turn = self._turns[symmetry]
        if not self._windows.visit(place, lambda window: self._apply(window, out, turn)):
            scratch = self._scratch.take()
            window = scratch.view(self._form.window_dtype).reshape(self._windows.shape)
            self._windows.read(place, window)
            self._apply(window, out, turn)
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
        fastest_stored = form.window_axes.replace("c", "")[-1]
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
            source_axes=[form.window_axes.index(source_of[a]) if a else None for a in order],
            target_axes=[form.full_layout.index(a) if a else None for a in order],
            mirrored=[sign_of.get(axis) == -1 for axis in order],
            picks=integers(picks),
            numbers=numbers,
        )

    def _apply(self, window: Array, out: Array, turn: _Turn) -> None:
        shape = tuple(1 if axis is None else out.shape[axis] for axis in turn.target_axes)
        source = _box(window, turn.source_axes, turn.mirrored)
        target = _box(out, turn.target_axes, [False] * 4)
        numbers = turn.numbers.copy() if self._means else turn.numbers
        for at in self._means:
            total = self._run(source, target, shape, turn.picks, numbers[:at], only_sum=True)
            with np.errstate(all="ignore"):
                numbers[at, 1] = np.float64(out.size) / total
        # Threads share the outermost axis that has the room.
        axis = next((a for a in (Q, 2) if shape[a] >= self._windows.pieces), 3)
        pieces = min(self._windows.pieces, shape[axis])

        def run_piece(piece: int) -> None:
            start, stop = (shape[axis] * (piece + i) // pieces for i in (0, 1))
            boxes = (Box(b.address + start * b.strides[axis], b.strides) for b in (source, target))
            smaller = (*shape[:axis], stop - start, *shape[axis + 1 :])
            self._run(next(boxes), next(boxes), smaller, turn.picks, numbers, only_sum=False)

        self._windows.workers.map(run_piece, range(pieces))

    def _run(
        self,
        source: Box,
        target: Box,
        shape: tuple[int, ...],
        picks: Array,
        numbers: Array,
        only_sum: bool,
    ) -> float:
        channels = self._form.window_channels
        tiling = plan_tiling(shape, channels, self._form.window_dtype.itemsize, source, target)
        return transform(
            source,
            target,
            shape,
            channels,
            picks,
            tiling,
            *self._types,
            self._table,
            None if self._codes is None else self._codes[: len(numbers)],
            numbers,
            True if self._form.dtype == np.float16 else None,
            only_sum,
        )

    def _compile(self) -> None:
        """Now, on the caller's thread, where Ctrl-C can reach it."""
        form = self._form
        window = np.ones([form.window_channels if a == "c" else 1 for a in form.window_axes])
        out = np.empty([len(form.picks) if a == "c" else 1 for a in form.full_layout], form.dtype)
        self._apply(window.astype(form.window_dtype), out, self._turns[0])


def _box(array: Array, axes: Sequence[int | None], mirrored: Sequence[bool]) -> Box:
    address, strides = address_of(array), []
    for axis, is_mirrored in zip(axes, mirrored, strict=True):
        size, stride = (1, 0) if axis is None else (array.shape[axis], array.strides[axis])
        address += (size - 1) * stride * is_mirrored
        strides.append(0 if size == 1 else -stride if is_mirrored else stride)
    return Box(address, tuple(strides))
