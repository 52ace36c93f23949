"""Warns of a dataset whose every value counts as missing, and names the attribute to blame."""

import contextlib
import dataclasses
from collections.abc import Iterator

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._catalog.catalog import Catalog
from dali_cosmo._catalog.fields.field import Field
from dali_cosmo._cli.field_reader import FieldReader, dataset_by_channel
from dali_cosmo._errors import DataError
from dali_cosmo._formats.packing import Packing
from dali_cosmo._formats.stored_array import StoredArray
from dali_cosmo._read.reader import Reader
from dali_cosmo._storage.failures import Unreadable

_CORNER_SIDE = 8  # in cells


def check_all_missing(catalog: Catalog, field: Field, max_subvolumes: int | None) -> Iterator[str]:
    """Warn of each packed dataset of the field that has only NaN in the subvolumes read.

    Reading stops as soon as each of those datasets has shown a value.
    """
    suspects = _packed_arrays(catalog, field)
    if not suspects:
        return
    datasets = dataset_by_channel(field)
    reader = FieldReader(catalog, dataclasses.replace(field, steps=()))
    has_read_any = False
    for subvolume in reader.subvolumes(max_subvolumes):
        try:
            values = reader.read_normalized(subvolume)
        except DataError:
            continue
        has_read_any = True
        for channel in _channels_with_values(values):
            suspects.pop(datasets[channel], None)
        if not suspects:
            return
    if not has_read_any:
        return

    for array in suspects.values():
        cause = _explain_missing_value(array)
        if cause:
            yield (
                f"{field.name}: every value of {array.name} that was read counts as missing. In "
                f"{array.path}, {cause}. Correct that attribute, or write `unpack: false` and undo "
                "any packing in `normalize`."
            )


def _packed_arrays(catalog: Catalog, field: Field) -> dict[int, StoredArray]:
    """The first sample's arrays in which a value can become NaN, by the number of their dataset."""
    if field.dtype.kind != "f":
        return {}
    array_numbers = field.cutout.field_datasets.array_numbers[catalog.trajectory_group[0]]
    packed_arrays = {}
    for dataset in dict.fromkeys(dataset_by_channel(field)):
        sources = catalog.arrays[array_numbers[dataset]].leaf_sources()
        if sources and sources[0].packing:
            packed_arrays[dataset] = sources[0]
    return packed_arrays


def _channels_with_values(values: Array) -> Array:
    """The numbers of the rows that are not all NaN."""
    return np.flatnonzero(~np.isnan(values).all(axis=1))


def _explain_missing_value(array: StoredArray) -> str | None:
    """Say which attribute makes the array's first stored number missing, if one does."""
    packing = array.packing
    assert packing
    corner = [range(min(length, _CORNER_SIDE)) for length in array.shape]
    stored = np.zeros([len(cells) for cells in corner], array.dtype)
    with contextlib.closing(Reader(array.list_with_sources())) as reader:
        try:
            reader.read_cells(0, corner, stored)
        except Unreadable:
            return None

    value = stored.view(packing.value_type(array.dtype)).flat[0]
    if value in packing.missing_values_as(value.dtype):
        attributes = _list_attributes(packing, "_FillValue", "missing_value")
        attributes = attributes or "netCDF's default `_FillValue`"
        return f"the stored {value:g} is what {attributes} calls missing"
    if value < packing.low:
        attributes = _list_attributes(packing, "valid_range", "valid_min")
    elif value > packing.high:
        attributes = _list_attributes(packing, "valid_range", "valid_max")
    else:
        return None
    return f"the stored {value:g} lies outside {attributes}, {packing.low:g} to {packing.high:g}"


def _list_attributes(packing: Packing, *names: str) -> str:
    """Quote those of the attributes that the dataset has."""
    return " or ".join(f"`{name}`" for name in names if name in packing.missing_attributes)
