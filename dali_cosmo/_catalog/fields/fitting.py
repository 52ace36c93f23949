"""Makes a `Field` from its keys in the spec and the datasets that the files hold.

This is where the channels to read and the type to read them in are chosen, and where the keys are
checked that need the stored shapes.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._catalog.fields.components import Components
from dali_cosmo._catalog.fields.cutout import (
    Channel,
    Cutout,
    cutout_axis_order,
    list_channels,
    make_channel_runs,
)
from dali_cosmo._catalog.fields.datasets import DatasetLayout, FieldDatasets
from dali_cosmo._catalog.fields.field import Field
from dali_cosmo._catalog.fields.geometry import Geometry
from dali_cosmo._catalog.fields.timeline import Timeline
from dali_cosmo._catalog.scan.entries import unpacking_of
from dali_cosmo._errors import SpecError, format_bytes, short_repr
from dali_cosmo._formats.packing import Packing, UnpackOptions
from dali_cosmo._formats.stored_array import StoredArray
from dali_cosmo._os.machine import available_memory
from dali_cosmo._spec.entries import Entry
from dali_cosmo._spec.keys import TENSOR_RANKS, FieldKeys
from dali_cosmo._spec.schema import Schema
from dali_cosmo._spec.steps import rewrite_for_engines
from dali_cosmo._storage.stores.registry import identify_entry

_MAX_BOX_COPIES = 2**16  # of a periodic box in one padded sample; each is a hyperslab to read
_FLOAT32_SAFE_STEP = 2.0**-20  # relative to a value; float32 has 4 bits to spare for such a step
_LARGEST_PACKED_INTEGER = 2.0**16  # that float32 is chosen for; wider types unpack to float64
_MAX_ITEMSIZE = 8  # long doubles are read as float64


def fit_field(
    schema: Schema,
    name: str,
    base_geometry: Geometry,
    timeline: Timeline,
    arrays: Sequence[StoredArray],
    array_numbers: Array,
) -> Field:
    """Describe how the field `name` is stored, read and delivered.

    `array_numbers` holds indices into `arrays`: a row for each group of samples, and a column for
    each of the field's datasets.
    """
    keys = schema.fields[name]
    geometry = base_geometry.for_field(
        keys.resolution, schema.pad_of(keys), timeline.time_axis_of(keys)
    )

    layouts = []
    for entry, numbers in zip(keys.entries, array_numbers.T.tolist(), strict=True):
        shapes = {arrays[number].shape for number in numbers}
        layouts.append(_describe_dataset(entry, schema, unpacking_of(keys), shapes, geometry))
    stored_axes = _order_axes_as_stored(schema, keys, arrays[array_numbers[0, 0]])

    delivered_channels = _choose_channels(name, keys, layouts)
    _check_channel_count(schema, name, len(delivered_channels))
    runs = make_channel_runs(delivered_channels, layouts)
    index_in_cutout = {channel: index for index, channel in enumerate(list_channels(runs))}

    datasets_read = sorted({run.dataset for run in runs})
    arrays_read = [arrays[number] for number in array_numbers[:, datasets_read].ravel().tolist()]
    axes = {axis.name: axis for axis in geometry.axes}
    cutout = Cutout(
        field_datasets=FieldDatasets(array_numbers, tuple(layouts), stored_axes),
        axis_order=cutout_axis_order(stored_axes, axes),
        axes=axes,
        fixed_cells=geometry.fixed_cells,
        dtype=_choose_cutout_dtype(arrays_read, keys.dtype),
        channel_runs=runs,
    )
    field = Field(
        name=name,
        cutout=cutout,
        geometry=geometry,
        cutout_channels=tuple(index_in_cutout[channel] for channel in delivered_channels),
        components=tuple(
            _make_components(schema, key, channels) for key, channels in keys.directed_channels
        ),
        steps=tuple(rewrite_for_engines(keys.steps)),
        layout=schema.layout(keys),
        dtype=np.dtype(keys.dtype),
    )
    _require_room_for_pad(field, keys)
    return field


# Axes.


def _describe_dataset(
    entry: Entry,
    schema: Schema,
    unpacking: UnpackOptions,
    shapes: set[tuple[int, ...]],
    geometry: Geometry,
) -> DatasetLayout:
    """Describe one of a field's datasets, given the shapes that it has in all the groups."""
    axes = entry.axes or ""
    largest_shape = [max(sizes) for sizes in zip(*shapes, strict=True)]
    channel_shape = [size for axis, size in zip(axes, largest_shape, strict=True) if axis == "c"]
    dataset_sizes = dict(zip(axes, largest_shape, strict=True))

    # Time counts as 1 here, so it is broadcast only if the dataset has no such axis at all.
    field_sizes = {axis.name: 1 for axis in geometry.axes}
    field_sizes.update(geometry.extents)
    for axis in geometry.space:
        if axis.group_regions:
            field_sizes[axis.name] = axis.region.stop
    broadcast = ""
    for name, field_size in field_sizes.items():
        if name not in dataset_sizes or (dataset_sizes[name] == 1 and field_size > 1):
            broadcast += name

    file = None
    if entry.file:  # a catalog may be saved, so it must not hold a URL's secrets
        file = identify_entry(entry.file, schema.storage)
    return DatasetLayout(
        identity=(file, entry.path, entry.raw, unpacking.is_on, unpacking.keeps_missing),
        axes=axes,
        channels=math.prod(channel_shape),
        row_length=channel_shape[-1] if channel_shape else 1,
        broadcast=broadcast,
    )


def _order_axes_as_stored(schema: Schema, keys: FieldKeys, first_array: StoredArray) -> str:
    """Return the field's axes in the order of the file's bytes, which makes copying fast."""
    if not first_array.is_transposed:
        return keys.joined_axes
    axes = keys.joined_axes[::-1]
    if "t" in schema.join and "t" in axes:
        return "t" + axes.replace("t", "")  # time runs from file to file, so it stays the slowest
    return axes


def _require_room_for_pad(field: Field, keys: FieldKeys) -> None:
    """Raise if a pad that is wider than the field itself would make a sample too large to read."""
    axes = field.geometry.axes
    if all(axis.pad <= axis.fewest_cells for axis in axes):
        return
    box_copies = 1
    for axis in axes:
        if axis.is_periodic:
            box_copies *= 2 * axis.pad // axis.fewest_cells + 2
    needed = field.cutout.nbytes + field.array_spec.nbytes
    available = available_memory()
    if needed > available or box_copies > _MAX_BOX_COPIES:
        repeats = f", and hold the box {box_copies:,} times" if box_copies > 1 else ""
        raise SpecError(
            f"fields.{field.name}.pad: {keys.pad} is far wider than the field. A sample would take "
            f"{format_bytes(needed)} of the {format_bytes(available)} available{repeats}. Lower it."
        )


# Channels.


def _choose_channels(name: str, keys: FieldKeys, layouts: Sequence[DatasetLayout]) -> list[Channel]:
    """Return the stored channels to deliver: those that `channels` lists, or else all."""
    stored_channels = []
    for dataset, layout in enumerate(layouts):
        for channel in range(layout.channels):
            stored_channels.append((dataset, channel))
    if not keys.channels:
        return stored_channels
    count = len(stored_channels)
    if max(keys.channels) >= count:
        raise SpecError(
            f"fields.{name}.channels: {keys.channels} reaches past the {count} stored channels. "
            f"Use 0 to {count - 1}."
        )
    return [stored_channels[number] for number in keys.channels]


def _check_channel_count(schema: Schema, name: str, count: int) -> None:
    """Check a field's layout, vectors and steps against the number of channels it delivers."""
    keys = schema.fields[name]
    if count > 1 and "c" not in schema.layout(keys):
        raise SpecError(
            f"fields.{name}.layout: {schema.layout(keys)!r} has no c for the {count} "
            "channels. Add it."
        )
    for key, channels in keys.directed_channels:
        if max(channels) >= count:
            raise SpecError(
                f"fields.{name}.{key}: {channels} reaches past the {count} delivered channels. "
                f"Use 0 to {count - 1}."
            )
    for step_as_written, step in zip(keys.normalize, keys.steps, strict=True):
        if step.channels not in (1, count):
            raise SpecError(
                f"fields.{name}.normalize: {short_repr(step_as_written)} has numbers for "
                f"{step.channels} channels, but {count} are delivered. Give one number, or {count}."
            )


def _make_components(schema: Schema, key: str, channels: list[int]) -> Components:
    """Describe the channels that a field lists under `key`, such as `vectors` or `tensors`."""
    rank = TENSOR_RANKS[key]
    if key == "spin2":
        directions = schema.sky_plane
    elif rank == 0:
        directions = ""
    else:
        dimensions = round(len(channels) ** (1 / rank))  # it has dimensions ** rank channels
        directions = schema.directions[dimensions]
    return Components(tuple(channels), directions, rank, is_pseudo=key.startswith("pseudo"))


# Number types.


def _choose_cutout_dtype(arrays: Iterable[StoredArray], delivered: str) -> np.dtype[Any]:
    """Choose the type to read in: a native one that holds the unpacked values of all the arrays."""
    encodings = set()
    for array in arrays:
        encodings.add((array.typestr, array.packing))
        if array.sources:  # those of a virtual dataset may each have their own
            for source in array.leaf_sources():
                encodings.add((source.typestr, source.packing))
    value_dtypes = {
        _unpacked_dtype(np.dtype(typestr), packing, delivered) for typestr, packing in encodings
    }
    common = np.result_type(np.bool_, *value_dtypes).newbyteorder("=")
    if common.kind == "b":
        common = np.dtype(np.uint8)
    delivered_dtype = np.dtype(delivered)
    if delivered_dtype.kind != "f" and not np.can_cast(common, delivered_dtype):
        return delivered_dtype  # narrow the values while reading, where each can be checked
    if common.itemsize > _MAX_ITEMSIZE:
        return np.dtype(np.float64)
    return np.dtype(common.str)


def _unpacked_dtype(
    stored: np.dtype[Any], packing: Packing | None, delivered: str
) -> np.dtype[Any]:
    """Return the type that holds a dataset's values once its scale and offset are applied."""
    if packing is None:
        return stored
    if packing.scale == 1 and packing.offset == 0:
        unscaled = packing.value_type(stored)
        if "int" in delivered:
            return unscaled
        return np.result_type(unscaled, np.float32)  # missing values become NaN

    scale = abs(packing.scale)
    offset = abs(packing.offset)
    # Beside a large offset, float32 could not tell neighbouring packed values apart.
    is_too_fine = offset * _FLOAT32_SAFE_STEP > scale
    largest_stored = _LARGEST_PACKED_INTEGER
    if stored.kind == "f":
        largest_stored = float(np.finfo(stored).max)
    may_overflow = largest_stored * scale + offset > float(np.finfo(np.float32).max)
    if is_too_fine or may_overflow or delivered == "float64":
        return np.result_type(stored, np.float64)
    return np.result_type(stored, np.float32)
