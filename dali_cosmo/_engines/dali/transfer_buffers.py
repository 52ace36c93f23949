"""Sends the bytes of some fields once, as they are stored, and lets DALI arrange them.

A *parcel* is one of a batch's arrays, with some channels and frames of the datasets. A *plane* is
one frame of one channel. The Well's density, and its velocity with the components interleaved:

    parcels     d d d d d    uvw uvw uvw uvw uvw        two copies on the host
    planes      d d d d d u v w u v w u v w ...         a transposition, then a join
    a field     d d d d w w w w u u u u v v v v         its frames, in a symmetry's order
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from nvidia.dali import fn

from dali_cosmo._catalog.checks.overflow import Limits, limits_as_stored
from dali_cosmo._catalog.fields.cutout import Channel, Cutout, Stretch, channel_runs
from dali_cosmo._catalog.fields.field import Field
from dali_cosmo._engines.dali.channels import with_channels_as_delivered
from dali_cosmo._engines.dali.steering import SymmetryArguments
from dali_cosmo._engines.dali.warp import Transposition, Warp

Plane = tuple[Channel, int | None]  # with its frame, if it has time


class TransferBuffers:
    def __init__(self, fields: Sequence[Field]) -> None:
        """The fields share one cutout."""
        self.fields, self._whole = fields, fields[0].cutout
        self.steering = SymmetryArguments(fields[0].name)
        self.parcels = [
            _as_field(self.steering[f"parcel {number}"], cutout, fields[0])
            for number, cutout in enumerate(_cutouts(fields))
        ]
        self.nbytes = sum(parcel.cutout.nbytes for parcel in self.parcels)
        self._splits = [_splitting(parcel.cutout) for parcel in self.parcels]
        self._joins = [_joining(with_channels_as_delivered(each, True)) for each in fields]
        planes = [plane for parcel in self.parcels for plane in _planes(parcel.cutout)]
        numbers, channels = {plane: at for at, plane in enumerate(planes)}, self._whole.channels
        for field in fields:
            frames = field.geometry.time.taken if field.geometry.time else [None]
            orders = [
                [numbers[channels[pick], frame] for pick in picks for frame in frames]
                for picks in field.channels_by_symmetry[0].tolist()
            ]
            if any(order != list(range(len(planes))) for order in orders):
                self.steering.add(f"planes of {field.name}", np.array(orders, "i4"))

    @property
    def warps(self) -> list[Warp]:
        return [each.warp for each in (*self._splits, *self._joins) if each]

    def limits_of(self, parcel: Field) -> Limits | None:
        """The range of stored values in which no field overflows."""
        whole, symmetries = self._whole.channels, len(parcel.geometry.symmetries)
        high = np.full((symmetries, len(whole)), np.inf)
        low = -high
        for field in self.fields:
            if limits := limits_as_stored(field):
                taken = np.arange(symmetries)[:, None], field.channels_by_symmetry[0]
                np.maximum.at(low, taken, limits[0])
                np.minimum.at(high, taken, limits[1])
        own = [whole.index(channel) for channel in parcel.cutout.channels]
        low, high = low[:, own], high[:, own]
        return None if np.isinf([low, high]).all() else (low, high)

    def unwrap(self, inputs: Mapping[str, Any], on_host: Mapping[str, Any]) -> dict[str, Any]:
        """Each field's cutout, with its channels first and in their delivered order."""
        whole, parts, cutouts = self._whole, [], {}
        for parcel, split in zip(self.parcels, self._splits, strict=True):
            node = split(inputs[parcel.name], whole.dtype) if split else inputs[parcel.name]
            parts.append(fn.reshape(node, shape=[-1, math.prod(whole.sizes(whole.space))]))
        planes = fn.cat(*parts) if parts[1:] else parts[0]
        for field, join in zip(self.fields, self._joins, strict=True):
            node = planes
            if (key := f"planes of {field.name}") in self.steering:
                node = fn.sequence_rearrange(node, new_order=on_host[self.steering[key]])
            cutouts[field.name] = join(node, whole.dtype) if join else node
        return cutouts


def _cutouts(fields: Sequence[Field]) -> Iterator[Cutout]:
    """One for each interleaved dataset, and one for all other channels with the same frames."""
    whole, forms = fields[0].cutout, fields[0].cutout.stored.forms
    channels, is_last = whole.channels, whole.order.endswith("c")
    interleaved = {at for at, form in enumerate(forms) if is_last and form.axes.endswith("c")}
    groups: dict[int | tuple[Stretch, ...], list[Channel]] = {}
    for place, channel in enumerate(channels):
        if channel[0] in interleaved:
            groups.setdefault(channel[0], []).append(channel)
        elif stretches := _stretches_of(fields, {place}):
            groups.setdefault(stretches, []).append(channel)
    for key, own in groups.items():
        order = _order(whole, is_planar=key not in interleaved)
        cutout = dataclasses.replace(whole, order=order, runs=channel_runs(own, forms))
        yield _with_only(cutout, _stretches_of(fields, set(map(channels.index, own))))


def _order(whole: Cutout, is_planar: bool) -> str:
    """As stored, if no other axis lies among those in space."""
    order = "c" + whole.order[:-1] if is_planar and whole.order.endswith("c") else whole.order
    others = "".join(axis for axis in order if axis not in whole.space)
    return order if whole.space in order else others + whole.space


def _stretches_of(fields: Sequence[Field], places: set[int]) -> tuple[Stretch, ...]:
    """Those in which some field needs any of these channels of the cutout."""
    users = [field.geometry.time for field in fields if not places.isdisjoint(field.picks)]
    return tuple(
        stretch
        for stretch in fields[0].cutout.stretches
        if any(not (time and stretch.axis) or stretch.taken[0] in time.taken for time in users)
    )


def _with_only(cutout: Cutout, stretches: Sequence[Stretch]) -> Cutout:
    if not (name := stretches[0].axis):
        return cutout
    places = itertools.accumulate((len(stretch.taken) for stretch in stretches), initial=0)
    own = tuple(Stretch(name, each.taken, at) for each, at in zip(stretches, places, strict=False))
    taken = tuple(cell for stretch in stretches for cell in stretch.taken)
    axes = {**cutout.axes, name: cutout.axes[name]._replace(taken=taken)}
    return dataclasses.replace(cutout, axes=axes, stretches=own)


def _as_field(name: str, cutout: Cutout, like: Field) -> Field:
    """The field that delivers a cutout as it is."""
    geometry = dataclasses.replace(like.geometry, axes=tuple(cutout.axes.values()))
    picks = tuple(range(len(cutout.channels)))
    return Field(name, cutout, geometry, picks, (), (), cutout.order, cutout.dtype, like.band)


def _planes(cutout: Cutout) -> list[Plane]:
    frames = cutout.axes["t"].taken if "t" in cutout.axes else [None]
    if cutout.order.find("t") < cutout.order.find("c"):
        return [(channel, frame) for frame in frames for channel in cutout.channels]
    return [(channel, frame) for channel in cutout.channels for frame in frames]


def _around_space(
    cutout: Cutout, sizes: Callable[[str], Sequence[int]]
) -> tuple[int, int, int, int]:
    """The cells before space, on its first axis, on its others, and after it."""
    before, after = cutout.order.split(cutout.space)
    parts = before, cutout.space[:1], cutout.space[1:], after
    planes, first, others, values = (math.prod(sizes(axes)) for axes in parts)
    return planes, first, others, values


def _splitting(cutout: Cutout) -> Transposition | None:
    """Makes planes of the values that a parcel has in each cell."""
    planes, first, others, values = _around_space(cutout, cutout.sizes)
    return Transposition(planes, (first, others, values), (2, 0, 1)) if values > 1 else None


def _joining(field: Field) -> Transposition | None:
    """Puts the frames back in each cell, for a layout with time after space."""
    planes, first, others, frames = _around_space(field.cutout, field.sizes)
    return Transposition(planes, (frames, first, others), (1, 2, 0)) if frames > 1 else None
