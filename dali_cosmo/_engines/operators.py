"""The "dali" engine: the feed copies stored windows, and DALI's operators do the rest."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from nvidia.dali import fn, math, types

from dali_cosmo._catalog.field import FieldForm
from dali_cosmo._catalog.geometry import Geometry
from dali_cosmo._feed.buffers import Slot
from dali_cosmo._feed.windows import Place, WindowReader
from dali_cosmo._native.memory import Array
from dali_cosmo._symmetry import Symmetry

_WHOLE_ROWS_FROM = 7 / 8
_MAX_PIXEL_BYTES = 512  # for flip on the CPU


def dali_type(dtype: np.dtype[Any]) -> Any:
    return types.to_dali_type(dtype)


def cheapest_window(form: FieldForm, geometry: Geometry) -> Geometry:
    """The crop; or, where it holds most of each stored row, whole rows, which copy in long runs."""
    fastest = form.window_space[-1]
    axes = tuple(
        axis._replace(crop=len(axis.cells))
        if axis.name == fastest
        and axis.cells.step == 1
        and not axis.is_periodic
        and axis.crop >= _WHOLE_ROWS_FROM * len(axis.cells)
        else axis
        for axis in geometry.axes
    )
    return dataclasses.replace(geometry, axes=axes)


class OperatorField:
    """Beside the window, each sample brings the few numbers that steer the operators."""

    def __init__(self, form: FieldForm, geometry: Geometry, windows: WindowReader) -> None:
        self._form, self._geometry, self._windows = form, geometry, windows
        self.bytes_read = windows.nbytes
        self._stored_space = form.window_space
        self._row_axis = geometry.names.index(self._stored_space[-1])
        self._row_crop = geometry.axes[self._row_axis].crop
        self._orders = list(dict.fromkeys(symmetry.sources for symmetry in geometry.group))
        self._steering = [self._steer(symmetry) for symmetry in geometry.group]
        needed = {
            "start": self._row_crop < windows.shape[form.window_axes.index(self._stored_space[-1])],
            "flips": any(-1 in symmetry.signs for symmetry in geometry.group),
            "order": len(self._orders) > 1,
            "signs": bool(form.vectors),
        }
        # The NUL keeps these apart from the names in the spec.
        self._names = {key: f"{form.name}\0{key}" for key, is_needed in needed.items() if is_needed}
        first = self._steering[0]
        self.slots = [
            Slot(form.name, windows.shape, form.window_dtype),
            *(Slot(name, first[key].shape, first[key].dtype) for key, name in self._names.items()),
        ]

    def _steer(self, symmetry: Symmetry) -> dict[str, Array]:
        mirrored = {self._geometry.names[a] for a, sign in zip(*symmetry, strict=True) if sign < 0}
        _, signs = self._form.turned_channels(symmetry)
        return {
            "start": np.array(0, np.int64),
            "flips": np.array([axis in mirrored for axis in self._stored_space], np.int32),
            "order": np.array(self._orders.index(symmetry.sources), np.int32),
            "signs": np.array(signs, np.float32).reshape(_along_channels(self._form, len(signs))),
        }

    def write(self, arrays: dict[str, Array], row: int, place: Place, symmetry: int) -> None:
        for key, name in self._names.items():
            arrays[name][row] = self._steering[symmetry][key]
        if "start" in self._names:
            corner = list(place.corner)
            arrays[self._names["start"]][row], corner[self._row_axis] = corner[self._row_axis], 0
            place = place._replace(corner=corner)
        self._windows.read(place, arrays[self._form.name][row])

    def graph(self, inputs: Mapping[str, Any], on_host: Mapping[str, Any]) -> Any:
        form, names = self._form, self._names
        node, axes = inputs[form.name], form.window_axes
        if "start" in names:
            start, before = on_host[names["start"]], axes.index(self._stored_space[-1])
            node = node[(slice(None),) * before + (slice(start, start + self._row_crop),)]
        if "flips" in names:
            node, axes = self._flip(node, on_host[names["flips"]])
        order = on_host[names["order"]] if "order" in names else None
        branches = [functools.partial(self._reorder, axes, sources) for sources in self._orders]
        node = self._normalize(_switch(node, order, branches), inputs)
        return node if "c" in form.layout else fn.squeeze(node, axes=[0])

    def _flip(self, node: Any, flips: Any) -> tuple[Any, str]:
        """The mirrored window, and its axes.

        A subscript with negative steps would also crop in the same pass, but on the CPU, DALI 2.4
        then gives wrong values for any sample that it splits among threads.
        """
        form, axes = self._form, self._form.window_axes
        channels, itemsize = form.window_channels, form.window_dtype.itemsize
        is_last = axes.endswith("c") and channels * itemsize <= _MAX_PIXEL_BYTES
        if not is_last:
            node, axes = _transpose(node, axes, "c" + self._stored_space), "c" + self._stored_space
        sizes = {"c": channels, **{axis.name: axis.crop for axis in self._geometry.axes}}
        space = [1, 1, *(sizes[axis] for axis in self._stored_space)][-3:]
        node = fn.reinterpret(
            node,
            dtype=dali_type(np.dtype(f"u{itemsize}")),  # flip takes no float16
            shape=[1, *space, channels] if is_last else [channels, *space, 1],
            layout="FDHWC",
        )
        directions = ("depthwise", "vertical", "horizontal")[-len(self._stored_space) :]
        node = fn.flip(node, **{way: flips[number] for number, way in enumerate(directions)})
        shape = [sizes[axis] for axis in axes]
        return fn.reinterpret(node, dtype=dali_type(form.window_dtype), shape=shape), axes

    def _reorder(self, axes: str, sources: tuple[int, ...], node: Any) -> Any:
        form, names = self._form, self._geometry.names
        picks, _ = form.turned_channels(Symmetry(sources, (1,) * len(sources)))
        if picks != list(range(form.window_channels)):
            axis = axes.index("c")
            parts = [node[(slice(None),) * axis + (run,)] for run in _runs(picks)]
            node = fn.cat(*parts, axis=axis) if len(parts) > 1 else parts[0]
        source_of = {"c": "c", **{a: names[s] for a, s in zip(names, sources, strict=True)}}
        return _transpose(node, axes, "".join(source_of[axis] for axis in form.full_layout))

    def _normalize(self, node: Any, inputs: Mapping[str, Any]) -> Any:
        form, dtype = self._form, self._form.window_dtype
        steps = list(form.steps)
        if steps or form.vectors:
            if steps and dtype.kind in "iu":
                steps[:1] = steps[0].on_integers()
            node, dtype = _cast(node, dtype, form.work_dtype), form.work_dtype
            if form.vectors:
                node = node * inputs[self._names["signs"]]
            operators = _Operators(form, node.device)
            for step in steps:
                node = step.graph(node, operators)
        return _cast(node, dtype, form.dtype)


class _Operators:
    math = math

    def __init__(self, form: FieldForm, device: str) -> None:
        self._form, self._device = form, device

    def per_channel(self, numbers: Array) -> Any:
        shape = _along_channels(self._form, numbers.size)
        values = numbers.astype(self._form.work_dtype).reshape(shape)
        if values.dtype == np.float32:
            return types.Constant(values, device=self._device)
        # DALI rounds constants to float32, so these travel as their bits.
        bits = types.Constant(values.view(np.int32), device=self._device)
        return fn.reinterpret(bits, dtype=types.FLOAT64)

    def mean(self, node: Any) -> Any:
        # DALI's reductions take no float64.
        return fn.reductions.mean(_cast(node, self._form.work_dtype, np.dtype(np.float32)))


def _along_channels(form: FieldForm, count: int) -> tuple[int, ...]:
    return tuple(count if axis == "c" else 1 for axis in form.full_layout)


def _transpose(node: Any, axes: str, to: str) -> Any:
    return node if axes == to else fn.transpose(node, perm=[axes.index(axis) for axis in to])


def _runs(channels: Sequence[int]) -> list[slice]:
    runs: list[slice] = []
    for channel in channels:
        start = runs.pop().start if runs and runs[-1].stop == channel else channel
        runs.append(slice(start, channel + 1))
    return runs


def _cast(node: Any, dtype: np.dtype[Any], to: np.dtype[Any]) -> Any:
    return node if dtype == to else fn.cast(node, dtype=dali_type(to))


def _switch(node: Any, case: Any, branches: Sequence[Callable[[Any], Any]]) -> Any:
    """Send each sample through the branch for its case. Splitting and merging copy nothing.

    These are the operators behind `enable_conditionals`, without its rewriting of source code.
    """
    *earlier, last = branches
    if not earlier:
        return last(node)
    is_last = case == len(earlier)
    chosen, others = fn._conditional.split(node, predicate=is_last)
    _, other_cases = fn._conditional.split(case, predicate=is_last)
    rest = _switch(others, other_cases, earlier)
    return fn._conditional.merge(last(chosen), rest, predicate=is_last)
