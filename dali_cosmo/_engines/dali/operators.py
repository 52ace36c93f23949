"""One field's operators.

Most fields take three passes at most: one for the geometry, one for a function such as the
logarithm, and one for the last scaling, the number type and the place of the channel axis.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from nvidia.dali import fn, types

from dali_cosmo._arrays import Array
from dali_cosmo._catalog.checks.overflow import can_be_guarded
from dali_cosmo._catalog.fields.field import Field
from dali_cosmo._engines.dali.channels import with_channels_as_delivered
from dali_cosmo._engines.dali.steering import SymmetryArguments
from dali_cosmo._engines.dali.steps import Steps, cast
from dali_cosmo._engines.dali.unpacking import Unpacker
from dali_cosmo._engines.dali.warp import Transposition, Warp, launch_obstacle, matrix
from dali_cosmo._engines.engine import Arrays, EngineOptions
from dali_cosmo._engines.packed import Packed
from dali_cosmo._sampling.plan import Draws
from dali_cosmo._sampling.symmetry import Symmetry
from dali_cosmo._spec.values import spatial

_WHOLE_ROWS_FROM = 7 / 8
_NORMALIZABLE = ("uint8", "int16", "uint16", "int32", "float16", "float32")
_UNPACKING_BYTES = 16  # for each value: two arrays of float64


class OperatorField:
    """Each sample brings its cutout, with the channels in order, and arguments that steer them."""

    def __init__(self, delivered: Field, packed: Packed | None, is_planar: bool = False) -> None:
        self.delivered, self.packed, stored = delivered, packed, delivered.before_cut()
        self.field = field = with_channels_as_delivered(stored, is_planar)
        geometry = field.geometry
        self._row_axis = geometry.names.index(field.cutout.space[-1])
        row = geometry.space[self._row_axis]
        # Where the crop holds most of each stored row, whole rows are read: they copy in long runs.
        is_most = _WHOLE_ROWS_FROM * len(row.cells) <= row.crop < len(row.cells)
        is_plain = row.cells.step == 1 and not (
            row.is_shifted or row.pad or row.unequal or field.band
        )
        self._is_widened = is_most and is_plain
        read = stored.uncropped(row.name * self._is_widened)
        # The field as our threads read it, and as these operators get it.
        if packed:  # its values cannot overflow, so leave the host no steps to watch
            read = dataclasses.replace(packed.as_stored(read), steps=(), dtype=np.dtype("f8"))
        self.read = read
        self.given = with_channels_as_delivered(self.read, is_planar).cutout
        self._space, self.steering = spatial(field.layout), SymmetryArguments(field.name)
        self._channels = _ChannelMove(field)
        self._steps = Steps(field, has_free_pass=self._channels.is_a_pass)
        is_turned = len(geometry.symmetries) > 1 or self._space != field.cutout.space
        self._turn = self._steered_warp() if self._is_widened or is_turned else None
        if field.components:
            for key, table in self._steps.steering(field.channels_by_symmetry[1]).items():
                self.steering.add(key, table.astype(np.float32))
        per_channel = self._steps.along_channels(len(field.picks), 1)
        self._unpack = packed and Unpacker(packed, self.steering, per_channel)
        self.array_specs = self.steering.array_specs + (
            self._unpack.array_specs if self._unpack else []
        )

    @property
    def working_bytes(self) -> int:
        """The peak bytes of one sample's intermediate arrays."""
        normalizing = self._steps.arrays_alive * self.field.work_dtype.itemsize
        unpacking = _UNPACKING_BYTES if self.packed else 0
        uncut = self.field.dtype.itemsize * (self.field.band != self.delivered.band)
        values = math.prod(self.field.shape)
        return values * (self.given.dtype.itemsize + max(normalizing, unpacking) + uncut)

    def obstacle(self, task: EngineOptions) -> str | None:
        """Why DALI cannot take this field, or None if it can."""
        if self._space not in self.field.layout.replace("c", ""):
            return "warp_affine cannot put time between two spatial axes"
        if not can_be_guarded(self.field):
            return "operators cannot tell whether it overflows"
        warps = filter(None, [self._turn, self._channels.move and self._channels.move.warp])
        has_arithmetic = self._steps.has_arithmetic or self.packed is not None
        return launch_obstacle(list(warps), math.prod(self.field.shape) * has_arithmetic, task)

    def write_arguments(self, arrays: Arrays, draws: Draws) -> None:
        self.steering.write(arrays, draws)
        if self._unpack:
            self._unpack.write_arguments(arrays, draws)
        if self._is_widened:
            resolution = self.field.geometry.space[self._row_axis].resolution
            arrays[self.steering["matrix"]][:, 0, -1] += (
                draws.corner[:, self._row_axis] * resolution
            )

    def graph(self, node: Any, inputs: Mapping[str, Any], on_host: Mapping[str, Any]) -> Any:
        field, names, steps = self.field, self.steering, self._steps
        if self._turn:
            words = on_host[names["words"]] if "words" in names else None
            node = self._turn(node, self.given.dtype, on_host[names["matrix"]], words)
        if self._unpack:
            node = fn.reshape(node, shape=steps.along_channels(len(field.picks), -1))
            node = self._unpack(node, inputs, field.cutout.dtype)
        node, dtype = steps.before_last(node, inputs[names["signs"]] if "signs" in names else None)
        arguments = steps.last and steps.last | {
            key: on_host[names[key]] for key in ("mean", "std") if key in names
        }
        node = steps.after_last(self._channels.finish(node, dtype, arguments))
        return fn.reshape(self._cut(node), shape=self.delivered.shape)

    def _cut(self, node: Any) -> Any:
        """A slab of a field that needed its whole crop."""
        if self.field.band or not (band := self.delivered.band):
            return node
        parts = self.field.layout.partition(band.axis)
        node = fn.reshape(node, shape=[math.prod(self.field.sizes(axes)) for axes in parts])
        return node[:, band.cells.start : band.cells.stop]

    def _steered_warp(self) -> Warp:
        given, symmetries = self.given, self.field.geometry.symmetries
        # Channel and time axes before space are planes; those after it are a cell's values.
        planes, cell = (math.prod(given.sizes(axes)) for axes in given.order.split(given.space))
        warps = [
            Warp((planes, *given.sizes(given.space, number), cell), self.field.sizes(self._space))
            for number in range(len(symmetries))
        ]
        self.steering.add("matrix", np.array(list(map(self._matrix, symmetries))))
        if any(warp != warps[0] for warp in warps):
            words = [warp.words(given.dtype) for warp in warps]
            self.steering.add("words", np.array(words, np.int32))
        return warps[0]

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
        self.move = None  # for the types that `crop_mirror_normalize` cannot deliver
        if self._is_needed and field.dtype not in (np.float32, np.float16):
            self.move = Transposition(1, self._shape, list(map(self._given.index, self._wanted)))
        self.is_a_pass = self._is_needed and not self.move

    def finish(self, node: Any, dtype: np.dtype[Any], scaling: dict[str, Any]) -> Any:
        if self.move:
            node = self.move(node, dtype)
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
