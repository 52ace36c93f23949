"""The "dali" engine: the feed copies stored windows, and DALI's operators do the rest."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from nvidia.dali import fn, types

from dali_cosmo._arrays import Array, Slot
from dali_cosmo._catalog.field import Field
from dali_cosmo._graph.steps import along_channels, normalize
from dali_cosmo._plan.plan import Draws
from dali_cosmo._plan.symmetry import Symmetry

_WHOLE_ROWS_FROM = 7 / 8
_MAX_PIXEL_BYTES = 512  # for flip on the CPU


class OperatorField:
    """Beside the window, each sample brings the few numbers that steer the operators."""

    def __init__(self, field: Field) -> None:
        self._field, geometry = field, field.geometry
        self._row_axis = geometry.names.index(field.window_space[-1])
        row = geometry.axes[self._row_axis]
        self._row_crop = row.crop
        # Where the crop holds most of each stored row, whole rows are read: they copy in long runs.
        is_most = _WHOLE_ROWS_FROM * len(row.cells) <= row.crop < len(row.cells)
        is_widened = is_most and row.cells.step == 1 and not row.is_periodic
        self.copied = field.cropped({row.name: len(row.cells)}) if is_widened else field
        self._orders = list(dict.fromkeys(symmetry.sources for symmetry in geometry.symmetries))
        needed = {
            "start": is_widened,
            "flips": any(-1 in symmetry.signs for symmetry in geometry.symmetries),
            "order": len(self._orders) > 1,
            "signs": bool(field.vectors),
        }
        # The NUL keeps these apart from the names in the spec.
        self._names = {key: f"{field.name}\0{key}" for key, is_it in needed.items() if is_it}
        steering = [self._steering(symmetry) for symmetry in geometry.symmetries]
        self._tables = {key: np.array([each[key] for each in steering]) for key in self._names}
        self.slots = [Slot(self._names[k], t.shape[1:], t.dtype) for k, t in self._tables.items()]

    def _steering(self, symmetry: Symmetry) -> dict[str, Array]:
        field = self._field
        mirrored = {field.geometry.names[a] for a, sign in zip(*symmetry, strict=True) if sign < 0}
        _, signs = field.turned_channels(symmetry)
        return {
            "start": np.array(0, np.int64),
            "flips": np.array([axis in mirrored for axis in field.window_space], np.int32),
            "order": np.array(self._orders.index(symmetry.sources), np.int32),
            "signs": np.array(signs, np.float32).reshape(along_channels(field, len(signs))),
        }

    def steer(self, arrays: Mapping[str, Array], draws: Draws) -> None:
        for key, name in self._names.items():
            starts, table = draws.corner[:, self._row_axis], self._tables[key]
            arrays[name][...] = starts if key == "start" else table[draws.symmetry]

    def graph(self, inputs: Mapping[str, Any], on_host: Mapping[str, Any]) -> Any:
        field, names = self._field, self._names
        node, axes = inputs[field.name], field.window_axes
        if "start" in names:
            start, before = on_host[names["start"]], axes.index(field.window_space[-1])
            node = node[(slice(None),) * before + (slice(start, start + self._row_crop),)]
        if "flips" in names:
            node, axes = self._flip(node, on_host[names["flips"]])
        order = on_host[names["order"]] if "order" in names else None
        branches = [functools.partial(self._reorder, axes, sources) for sources in self._orders]
        node = normalize(_switch(node, order, branches), field, inputs.get(names.get("signs", "")))
        return node if "c" in field.layout else fn.squeeze(node, axes=[0])

    def _flip(self, node: Any, flips: Any) -> tuple[Any, str]:
        """The mirrored window, and its axes.

        A subscript with negative steps would also crop in the same pass, but on the CPU, DALI 2.4
        then gives wrong values for any sample that it splits among threads.
        """
        field, axes = self._field, self._field.window_axes
        channels, itemsize = field.window_channels, field.window_dtype.itemsize
        is_last = axes.endswith("c") and channels * itemsize <= _MAX_PIXEL_BYTES
        if not is_last:
            node, axes = _transpose(node, axes, "c" + field.window_space), "c" + field.window_space
        sizes = {"c": channels, **{axis.name: axis.crop for axis in field.geometry.axes}}
        space = [1, 1, *(sizes[axis] for axis in field.window_space)][-3:]
        node = fn.reinterpret(
            node,
            dtype=types.to_dali_type(np.dtype(f"u{itemsize}")),  # flip takes no float16
            shape=[1, *space, channels] if is_last else [channels, *space, 1],
            layout="FDHWC",
        )
        directions = ("depthwise", "vertical", "horizontal")[-len(field.window_space) :]
        node = fn.flip(node, **{way: flips[number] for number, way in enumerate(directions)})
        shape = [sizes[axis] for axis in axes]
        return fn.reinterpret(node, dtype=types.to_dali_type(field.window_dtype), shape=shape), axes

    def _reorder(self, axes: str, sources: tuple[int, ...], node: Any) -> Any:
        field, names = self._field, self._field.geometry.names
        picks, _ = field.turned_channels(Symmetry(sources, (1,) * len(sources)))
        if picks != list(range(field.window_channels)):
            axis = axes.index("c")
            parts = [node[(slice(None),) * axis + (run,)] for run in _runs(picks)]
            node = fn.cat(*parts, axis=axis) if len(parts) > 1 else parts[0]
        source_of = {"c": "c", **{a: names[s] for a, s in zip(names, sources, strict=True)}}
        return _transpose(node, axes, "".join(source_of[axis] for axis in field.full_layout))


def _transpose(node: Any, axes: str, to: str) -> Any:
    return node if axes == to else fn.transpose(node, perm=[axes.index(axis) for axis in to])


def _runs(channels: Sequence[int]) -> list[slice]:
    runs: list[slice] = []
    for channel in channels:
        start = runs.pop().start if runs and runs[-1].stop == channel else channel
        runs.append(slice(start, channel + 1))
    return runs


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
