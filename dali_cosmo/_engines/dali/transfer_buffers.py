"""Sends the stored bytes of some fields just once, as they are, and lets DALI arrange them.

That serves fields that share frames, and interleaved channels that the host would have to take
apart. A *transfer buffer* is one of a batch's arrays, with some channels and frames of the
datasets. A *plane* is one frame of one channel. For five frames of a density d, and of a velocity
whose components u, v and w are interleaved:

    buffers     d d d d d    uvw uvw uvw uvw uvw        two plain copies on the host
    planes      d d d d d u v w u v w u v w ...         a transposition, then a concatenation
    a field     d d d d w w w w u u u u v v v v         its frames, in a symmetry's order
"""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np
from nvidia.dali import fn

from dali_cosmo._catalog.checks.overflow import Limits, compute_stored_limits
from dali_cosmo._catalog.fields.cutout import CellRun, Channel, Cutout, make_channel_runs
from dali_cosmo._catalog.fields.field import Field
from dali_cosmo._engines.dali.arguments import SymmetryArguments, internal_name
from dali_cosmo._engines.dali.channels import with_channels_as_delivered
from dali_cosmo._engines.dali.warp import Transposition, Warp
from dali_cosmo._engines.engine import Node, Nodes

Plane = tuple[Channel, int | None]  # a channel, and a frame if there is time


class TransferBuffers:
    """The transfer buffers of fields that share a cutout, and the operators that split them up."""

    def __init__(self, fields: Sequence[Field]) -> None:
        self.fields = fields
        first = fields[0]
        self._shared_cutout = first.cutout
        # Each buffer is described as a field with no steps, so that any writer can fill it.
        self.buffers: list[Field] = []
        for number, cutout in enumerate(_split_into_buffers(fields)):
            name = internal_name(first.name, f"transfer buffer {number}")
            self.buffers.append(_make_plain_field(name, cutout, first))
        self.nbytes = sum(buffer.cutout.nbytes for buffer in self.buffers)  # for one sample

        self._deinterleavings = [_plan_deinterleaving(buffer.cutout) for buffer in self.buffers]
        self._frame_interleavings = [_plan_frame_interleaving(field) for field in fields]
        self.arguments = SymmetryArguments(first.name)
        self._add_plane_orders()

    @property
    def warps(self) -> list[Warp]:
        """The warps that its operators run."""
        transpositions = self._deinterleavings + self._frame_interleavings
        return [transposition.warp for transposition in transpositions if transposition]

    def safe_limits(self, buffer: Field) -> Limits | None:
        """The range of a buffer's values in which no field overflows. None if it is all values."""
        shared_channels = self._shared_cutout.channels
        num_symmetries = len(buffer.geometry.symmetries)
        low = np.full((num_symmetries, len(shared_channels)), -np.inf)
        high = np.full((num_symmetries, len(shared_channels)), np.inf)
        symmetry_numbers = np.arange(num_symmetries)[:, None]
        for field in self.fields:
            limits = compute_stored_limits(field)
            if limits:
                field_low, field_high = limits
                cutout_channels, _signs = field.channels_by_symmetry
                np.maximum.at(low, (symmetry_numbers, cutout_channels), field_low)
                np.minimum.at(high, (symmetry_numbers, cutout_channels), field_high)
        columns = [shared_channels.index(channel) for channel in buffer.cutout.channels]
        low = low[:, columns]
        high = high[:, columns]
        if np.isinf([low, high]).all():
            return None
        return low, high

    def extract_fields(self, inputs: Nodes, on_host: Nodes) -> dict[str, Node]:
        """Add the operators that give each field its cutout, with its channels first, in order."""
        cutout = self._shared_cutout
        cells_per_plane = math.prod(cutout.sizes(cutout.space))
        planes_by_buffer = []
        for buffer, deinterleaving in zip(self.buffers, self._deinterleavings, strict=True):
            node = inputs[buffer.name]
            if deinterleaving:
                node = deinterleaving.apply(node, cutout.dtype)
            planes_by_buffer.append(fn.reshape(node, shape=[-1, cells_per_plane]))
        all_planes = planes_by_buffer[0]
        if len(planes_by_buffer) > 1:
            all_planes = fn.cat(*planes_by_buffer)

        nodes = {}
        for field, interleaving in zip(self.fields, self._frame_interleavings, strict=True):
            node = all_planes
            key = _plane_order_key(field)
            if key in self.arguments:
                plane_order = on_host[self.arguments.array_name(key)]
                node = fn.sequence_rearrange(node, new_order=plane_order)
            if interleaving:
                node = interleaving.apply(node, cutout.dtype)
            nodes[field.name] = node
        return nodes

    def _add_plane_orders(self) -> None:
        """Note which planes each field takes under each symmetry, unless it is all, in order."""
        planes: list[Plane] = []
        for buffer in self.buffers:
            planes += _list_planes(buffer.cutout)
        number_of_plane = {plane: number for number, plane in enumerate(planes)}
        all_in_order = list(range(len(planes)))
        shared_channels = self._shared_cutout.channels
        for field in self.fields:
            frames = field.geometry.time.offsets if field.geometry.time else [None]
            channels_by_symmetry, _signs = field.channels_by_symmetry
            orders = []
            for cutout_channels in channels_by_symmetry.tolist():
                order = []
                for cutout_channel in cutout_channels:
                    channel = shared_channels[cutout_channel]
                    order += [number_of_plane[channel, frame] for frame in frames]
                orders.append(order)
            if any(order != all_in_order for order in orders):
                self.arguments.add(_plane_order_key(field), np.array(orders, np.int32))


def _plane_order_key(field: Field) -> str:
    return f"planes of {field.name}"


def _split_into_buffers(fields: Sequence[Field]) -> list[Cutout]:
    """Split the fields' shared cutout into those of the buffers.

    Each interleaved dataset has one. Other channels go together if the same frames are needed.
    """
    shared = fields[0].cutout
    shared_channels = shared.channels
    layouts = shared.field_datasets.layouts
    interleaved_datasets = set()
    if shared.axis_order.endswith("c"):
        interleaved_datasets = {n for n, layout in enumerate(layouts) if layout.axes.endswith("c")}

    # The key is an interleaved dataset's number, or else the frames that are needed.
    channels_by_buffer: dict[int | tuple[CellRun, ...], list[Channel]] = {}
    for channel_number, channel in enumerate(shared_channels):
        dataset, _ = channel
        if dataset in interleaved_datasets:
            channels_by_buffer.setdefault(dataset, []).append(channel)
        else:
            frame_runs = _needed_frame_runs(fields, {channel_number})
            if frame_runs:
                channels_by_buffer.setdefault(frame_runs, []).append(channel)

    cutouts = []
    for key, channels in channels_by_buffer.items():
        order = _choose_axis_order(shared, is_planar=key not in interleaved_datasets)
        cutout = dataclasses.replace(
            shared, axis_order=order, channel_runs=make_channel_runs(channels, layouts)
        )
        channel_numbers = {shared_channels.index(channel) for channel in channels}
        cutouts.append(_with_only_frames(cutout, _needed_frame_runs(fields, channel_numbers)))
    return cutouts


def _choose_axis_order(shared: Cutout, is_planar: bool) -> str:
    """A buffer's axis order: as stored, except that no other axis may lie among those of space."""
    order = shared.axis_order
    if is_planar and order.endswith("c"):
        order = "c" + order[:-1]
    if shared.space in order:
        return order
    other_axes = "".join(axis for axis in order if axis not in shared.space)
    return other_axes + shared.space


def _needed_frame_runs(fields: Sequence[Field], channel_numbers: set[int]) -> tuple[CellRun, ...]:
    """The shared cutout's runs of frames in which some field needs any of these channels."""
    users = [field for field in fields if not channel_numbers.isdisjoint(field.cutout_channels)]
    needed = []
    for frame_run in fields[0].cutout.cell_runs:
        if any(_needs_frames(field, frame_run) for field in users):
            needed.append(frame_run)
    return tuple(needed)


def _needs_frames(field: Field, frame_run: CellRun) -> bool:
    """Whether a field needs a run of frames; never just some. A run with no axis is all frames."""
    time = field.geometry.time
    if not time or not frame_run.axis:
        return True
    return frame_run.offsets[0] in time.offsets


def _with_only_frames(cutout: Cutout, frame_runs: Sequence[CellRun]) -> Cutout:
    """The same cutout, with just these of its runs of frames, one after the other."""
    axis = frame_runs[0].axis
    if not axis:
        return cutout
    frames: list[int] = []
    moved_runs = []
    for frame_run in frame_runs:
        moved_runs.append(CellRun(axis, frame_run.offsets, cutout_index=len(frames)))
        frames += frame_run.offsets
    axes = {**cutout.axes, axis: cutout.axes[axis]._replace(offsets=tuple(frames))}
    return dataclasses.replace(cutout, axes=axes, cell_runs=tuple(moved_runs))


def _make_plain_field(name: str, cutout: Cutout, like: Field) -> Field:
    """Make a field that delivers a cutout as it is, with the symmetries and slab of another."""
    return Field(
        name=name,
        cutout=cutout,
        geometry=dataclasses.replace(like.geometry, axes=tuple(cutout.axes.values())),
        cutout_channels=tuple(range(len(cutout.channels))),
        components=(),
        steps=(),
        layout=cutout.axis_order,
        dtype=cutout.dtype,
        slab_cells=like.slab_cells,
    )


def _list_planes(cutout: Cutout) -> list[Plane]:
    """A buffer's planes, in the order that they have once it is deinterleaved."""
    frames = cutout.axes["t"].offsets if "t" in cutout.axes else [None]
    planes: list[Plane] = []
    if cutout.axis_order.find("t") < cutout.axis_order.find("c"):
        for frame in frames:
            planes += [(channel, frame) for channel in cutout.channels]
    else:
        for channel in cutout.channels:
            planes += [(channel, frame) for frame in frames]
    return planes


def _plan_deinterleaving(cutout: Cutout) -> Transposition | None:
    """The transposition that makes planes of the values in a buffer's cells, if it has several."""
    axes_before, axes_after = cutout.axis_order.split(cutout.space)
    values_per_cell = math.prod(cutout.sizes(axes_after))
    if values_per_cell == 1:
        return None
    first_length, *other_lengths = cutout.sizes(cutout.space)
    return Transposition(
        num_planes=math.prod(cutout.sizes(axes_before)),
        input_shape=(first_length, math.prod(other_lengths), values_per_cell),
        order=(2, 0, 1),
    )


def _plan_frame_interleaving(field: Field) -> Transposition | None:
    """The transposition that puts a field's frames in each cell, if its layout has time last."""
    planar = with_channels_as_delivered(field, is_planar=True)
    space = planar.cutout.space
    axes_before, axes_after = planar.cutout.axis_order.split(space)
    num_frames = math.prod(planar.sizes(axes_after))
    if num_frames == 1:
        return None
    first_length, *other_lengths = planar.sizes(space)
    return Transposition(
        num_planes=math.prod(planar.sizes(axes_before)),
        input_shape=(num_frames, first_length, math.prod(other_lengths)),
        order=(1, 2, 0),
    )
