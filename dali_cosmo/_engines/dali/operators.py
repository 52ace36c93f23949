"""One field's operators.

Most fields take three passes at most: one for the geometry, one for a function such as the
logarithm, and one for the last scaling, the number type and the place of the channel axis.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from nvidia.dali import fn, types

from dali_cosmo._arrays import Array, Slot
from dali_cosmo._catalog.field import Field
from dali_cosmo._catalog.overflow import can_be_guarded
from dali_cosmo._engines.dali.channels import with_channels_as_delivered
from dali_cosmo._engines.dali.steps import Steps, cast
from dali_cosmo._engines.dali.warp import Warp, matrix
from dali_cosmo._plan.plan import Draws
from dali_cosmo._plan.symmetry import Symmetry
from dali_cosmo._spec.values import spatial

_WHOLE_ROWS_FROM = 7 / 8
_NORMALIZABLE = ("uint8", "int16", "uint16", "int32", "float16", "float32")
_MAX_GRID = 65_535  # CUDA's limit on the second and third axes of a launch grid
_ARITHMETIC_BLOCK = 65_536


class OperatorField:
    """Each sample brings its cutout, and arguments that *steer* them."""

    def __init__(self, stored: Field) -> None:
        self.field = field = with_channels_as_delivered(stored)
        geometry = field.geometry
        self._row_axis = geometry.names.index(field.cutout.space[-1])
        row = geometry.space[self._row_axis]
        # Where the crop holds most of each stored row, whole rows are read: they copy in long runs.
        is_most = _WHOLE_ROWS_FROM * len(row.cells) <= row.crop < len(row.cells)
        self._is_widened = is_most and row.cells.step == 1 and not (row.is_shifted or row.pad)
        # The field as our threads read it, and as they hand it to DALI.
        self.read = stored.uncropped(row.name * self._is_widened)
        self.copied = copied = with_channels_as_delivered(self.read).cutout
        # Whether reading it so still copies contiguous cells together.
        sorts_cells = copied.stored.axes.endswith("c") and len(copied.runs) > len(
            stored.cutout.runs
        )
        self.is_copied_in_runs = (
            not sorts_cells and copied.fastest_axis == self.read.cutout.fastest_axis
        )
        self._space = spatial(field.layout)
        self._steps, self._channels = Steps(field), _ChannelMove(field)
        self._turn, tables = None, {}
        if self._is_widened or len(geometry.symmetries) > 1 or self._space != field.cutout.space:
            # Channel and time axes before space are planes; those after it are a cell's values.
            planes, cell = (
                math.prod(field.sizes(axes))
                for axes in field.cutout.order.split(field.cutout.space)
            )
            shape = planes, *self.read.sizes(field.cutout.space), cell
            self._turn = Warp(shape, field.sizes(self._space))
            tables["matrix"] = np.array([self._matrix(each) for each in geometry.symmetries])
        if field.components:
            signs = field.turned_channels[1]
            tables |= self._steps.steering(signs)
        self._tables = {key: table.astype(np.float32) for key, table in tables.items()}
        # The NUL keeps these apart from the names in the spec.
        self._names = {key: f"{field.name}\0{key}" for key in tables}
        self.slots = [Slot(self._names[k], t.shape[1:], t.dtype) for k, t in self._tables.items()]

    @property
    def working_bytes(self) -> int:
        """The peak bytes of one sample's intermediate arrays."""
        values = math.prod(self.field.shape) * self.field.work_dtype.itemsize
        return self.field.cutout.nbytes + self._steps.arrays_alive * values

    def obstacle(self, batch_size: int, is_on_gpu: bool) -> str | None:
        """Why DALI cannot take this field, or None if it can."""
        warps = [warp for warp in (self._turn, self._channels.warp) if warp]
        if self._space not in self.field.layout.replace("c", ""):
            return "warp_affine cannot put time between two spatial axes"
        if not all(warp.is_exact for warp in warps):
            return "warp_affine cannot address all its cells"
        if not can_be_guarded(self.field):
            return "operators cannot tell whether it overflows"
        blocks = -(-math.prod(self.field.shape) // _ARITHMETIC_BLOCK) * self._steps.has_arithmetic
        if is_on_gpu and batch_size * max([blocks, *(warp.blocks for warp in warps)]) > _MAX_GRID:
            return "GPU operators cannot launch so large a batch of it"
        return None

    def steer(self, arrays: Mapping[str, Array], draws: Draws) -> None:
        for key, name in self._names.items():
            arrays[name][...] = self._tables[key][draws.symmetry]
        if self._is_widened:
            resolution = self.field.geometry.space[self._row_axis].resolution
            arrays[self._names["matrix"]][:, 0, -1] += draws.corner[:, self._row_axis] * resolution

    def graph(self, inputs: Mapping[str, Any], on_host: Mapping[str, Any]) -> Any:
        field, names, steps = self.field, self._names, self._steps
        node = inputs[field.name]
        if self._turn:
            node = self._turn(node, field.cutout.dtype, on_host[names["matrix"]])
        node, dtype = steps.before_last(node, inputs[names["signs"]] if "signs" in names else None)
        arguments = steps.last and steps.last | {
            key: on_host[names[key]] for key in ("mean", "std") if key in names
        }
        return fn.reshape(self._channels.finish(node, dtype, arguments), shape=field.shape)

    def _matrix(self, symmetry: Symmetry) -> Array:
        field, names = self.field, self.field.geometry.names
        delivered = [names.index(axis) for axis in self._space]
        return matrix(
            [field.cutout.space.index(names[symmetry.order[axis]]) for axis in delivered],
            [symmetry.signs[axis] for axis in delivered],
            field.sizes(self._space),
        )


class _ChannelMove:
    """The last pass. Space and time are flattened to H and W, split where the channel axis goes."""

    def __init__(self, field: Field) -> None:
        self._dtype = field.dtype
        place, cells = max(0, field.layout.find("c")), field.sizes(field.layout.replace("c", ""))
        cut = place if 0 < place < len(cells) else len(cells) - 1
        sizes = {"C": len(field.picks), "H": math.prod(cells[:cut]), "W": math.prod(cells[cut:])}
        self._given = "HWC" if field.cutout.order.endswith("c") else "CHW"
        self._wanted = "CHW" if place == 0 else "HWC" if place == len(cells) else "HCW"
        self._shape = [sizes[axis] for axis in self._given]
        self._is_needed = self._given != self._wanted and sizes["C"] > 1
        self.warp = None  # for the types that `crop_mirror_normalize` cannot deliver
        if self._is_needed and field.dtype not in (np.float32, np.float16):
            self.warp = Warp([1, *self._shape, 1], [sizes[axis] for axis in self._wanted])

    def finish(self, node: Any, dtype: np.dtype[Any], scaling: dict[str, Any]) -> Any:
        if self.warp:
            order = [self._given.index(axis) for axis in self._wanted]
            node = self.warp(node, dtype, matrix(order, [1] * 3, [0] * 3).ravel().tolist())
        elif scaling or self._is_needed:
            # For bytes in three channels that stay last, DALI would work in float16 on a GPU.
            is_rgb = dtype == np.uint8 and self._wanted == "HWC" and self._shape[-1] == 3
            if dtype.name not in _NORMALIZABLE or (is_rgb and self._dtype == np.float16):
                node = cast(node, dtype, np.dtype("f4"))
            return fn.crop_mirror_normalize(
                fn.reshape(node, shape=self._shape, layout=self._given),
                output_layout=self._wanted,
                dtype=types.to_dali_type(self._dtype),
                **scaling,
            )
        return cast(node, dtype, self._dtype)
