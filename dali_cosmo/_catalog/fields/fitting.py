"""Fits a field's keys to the datasets that the files hold."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._catalog.fields.components import Components
from dali_cosmo._catalog.fields.cutout import Cutout, channel_runs, order_of
from dali_cosmo._catalog.fields.datasets import DatasetLayout, FieldDatasets
from dali_cosmo._catalog.fields.field import Field
from dali_cosmo._catalog.fields.geometry import Geometry
from dali_cosmo._catalog.fields.timeline import Timeline
from dali_cosmo._catalog.scan.groups import unpacking_of
from dali_cosmo._errors import SpecError, brief, in_units
from dali_cosmo._formats.packing import Packing, Unpacking
from dali_cosmo._formats.stored_array import StoredArray
from dali_cosmo._os.machine import available_memory
from dali_cosmo._spec.entries import Entry
from dali_cosmo._spec.keys import RANKS
from dali_cosmo._spec.schema import Schema
from dali_cosmo._spec.steps import for_engines

_MOST_LAPS = 2**16


def fit_field(
    schema: Schema,
    name: str,
    geometry: Geometry,
    timeline: Timeline,
    arrays: Sequence[StoredArray],
    numbers: Array,
) -> Field:
    field = schema.fields[name]
    geometry = geometry.refined(field.resolution, schema.pad_of(field), timeline.axes_of(field))
    unpacking = unpacking_of(field)
    forms = tuple(
        _form(entry, unpacking, {arrays[number].shape for number in own}, geometry)
        for entry, own in zip(field.entries, numbers.T.tolist(), strict=True)
    )
    # The cutout keeps the order of the bytes in the file, which makes the copy fast.
    axes = field.joined_axes[:: -1 if arrays[numbers[0, 0]].is_fortran else 1]
    if "t" in schema.join and "t" in axes and arrays[numbers[0, 0]].is_fortran:
        axes = "t" + axes.replace("t", "")  # its files are still the slowest axis
    stored = [(dataset, c) for dataset, form in enumerate(forms) for c in range(form.channels)]
    if field.channels and max(field.channels) >= len(stored):
        raise SpecError(
            f"fields.{name}.channels: {field.channels} reaches past the {len(stored)} stored "
            f"channels. Use 0 to {len(stored) - 1}."
        )
    wanted = [stored[channel] for channel in field.channels] if field.channels else stored
    _check_channel_count(schema, name, len(wanted))
    runs = channel_runs(wanted, forms)
    in_cutout = [(run.dataset, channel) for run in runs for channel in run.channels]
    places = {channel: place for place, channel in enumerate(in_cutout)}
    used = (arrays[n] for run in runs for n in numbers[:, run.dataset].tolist())
    kinds = {
        (each.typestr, each.packing) for array in used for each in (array, *array.leaf_sources())
    }
    stored_types = {_read_as(*kind, field.dtype) for kind in kinds}
    named = {axis.name: axis for axis in geometry.axes}
    cutout = Cutout(
        stored=FieldDatasets(numbers, forms, axes),
        order=order_of(axes, named),
        axes=named,
        dropped=geometry.dropped,
        dtype=_cutout_dtype(stored_types, np.dtype(field.dtype)),
        runs=runs,
    )
    fitted = Field(
        name=name,
        cutout=cutout,
        geometry=geometry,
        picks=tuple(places[channel] for channel in wanted),
        components=tuple(_components(schema, *marked) for marked in field.marked),
        steps=tuple(for_engines(field.steps)),
        layout=schema.layout(field),
        dtype=np.dtype(field.dtype),
    )
    _require_room_for_pad(fitted, field.pad)
    return fitted


def _require_room_for_pad(field: Field, pad: object) -> None:
    axes = field.geometry.axes
    if any(axis.pad > axis.fewest_cells for axis in axes):
        laps = math.prod(2 * a.pad // a.fewest_cells + 2 for a in axes if a.is_periodic)
        needed = field.cutout.nbytes + field.array_spec.nbytes
        if needed > (available := available_memory()) or laps > _MOST_LAPS:
            raise SpecError(
                f"fields.{field.name}.pad: {pad} is far wider than the field. A sample would take "
                f"{in_units(needed)} of the {in_units(available)} available"
                f"{f', and hold the box {laps:,} times' * (laps > 1)}. Lower it."
            )


def _read_as(typestr: str, packing: Packing | None, delivered: str) -> np.dtype[Any]:
    dtype = np.dtype(typestr)
    if not packing:
        return dtype
    if packing[:2] == (1, 0):
        stored = packing.type_of(dtype)
        return stored if "int" in delivered else np.result_type(stored, np.float32)
    scale, offset = abs(packing.scale), abs(packing.offset)
    # Beside a large offset, float32 could not tell neighbouring packed values apart.
    is_too_fine = offset * 2.0**-20 > scale or delivered == "float64"
    largest = float(np.finfo(dtype).max) if dtype.kind == "f" else 2.0**16
    is_too_large = largest * scale + offset > float(np.finfo(np.float32).max)
    return np.result_type(dtype, np.float64 if is_too_fine or is_too_large else np.float32)


def _form(
    entry: Entry, unpacking: Unpacking, shapes: set[tuple[int, ...]], geometry: Geometry
) -> DatasetLayout:
    axes = entry.axes or ""
    shape = list(map(max, zip(*shapes, strict=True)))
    channels = [size for axis, size in zip(axes, shape, strict=True) if axis == "c"] or [1]
    sizes = dict(zip(axes, shape, strict=True))
    extents = {axis.name: 1 for axis in geometry.axes} | geometry.extents
    extents |= {axis.name: axis.cells.stop for axis in geometry.space if axis.unequal}
    thin = "".join(a for a in extents if a not in sizes or sizes[a] == 1 < extents[a])
    return DatasetLayout(
        (entry.file, entry.path, entry.raw, unpacking.is_on, unpacking.keeps_missing),
        axes,
        math.prod(channels),
        channels[-1],
        thin,
    )


def _components(schema: Schema, key: str, channels: list[int]) -> Components:
    rank = RANKS[key]
    if key == "spin2":
        directions = schema.sky_plane
    elif rank:
        directions = schema.directions[round(len(channels) ** (1 / rank))]
    else:
        directions = ""
    return Components(tuple(channels), directions, rank, key.startswith("pseudo"))


def _check_channel_count(schema: Schema, name: str, count: int) -> None:
    field = schema.fields[name]
    if count > 1 and "c" not in schema.layout(field):
        raise SpecError(
            f"fields.{name}.layout: {schema.layout(field)!r} has no c for the {count} "
            "channels. Add it."
        )
    for key, channels in field.marked:
        if max(channels) >= count:
            raise SpecError(
                f"fields.{name}.{key}: {channels} reaches past the {count} delivered channels. "
                f"Use 0 to {count - 1}."
            )
    for entry, step in zip(field.normalize, field.steps, strict=True):
        if step.channels not in (1, count):
            raise SpecError(
                f"fields.{name}.normalize: {brief(entry)} has numbers for {step.channels} "
                f"channels, but {count} are delivered. Give one number, or {count}."
            )


def _cutout_dtype(stored: set[np.dtype[Any]], delivered: np.dtype[Any]) -> np.dtype[Any]:
    common = np.result_type(np.bool_, *stored).newbyteorder("=")
    if common.kind == "b":
        common = np.dtype(np.uint8)
    if delivered.kind != "f" and not np.can_cast(common, delivered):
        return delivered  # narrowed while reading, where each value can be checked
    return np.dtype(common.str if common.itemsize <= 8 else np.float64)
