"""Finds a dataset of which every value counts as missing, and the attribute that says so."""

import contextlib
import dataclasses
from collections.abc import Iterator

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._catalog.catalog import Catalog
from dali_cosmo._catalog.fields.field import Field
from dali_cosmo._cli.field_reader import FieldReader
from dali_cosmo._errors import DataError
from dali_cosmo._formats.packing import Packing
from dali_cosmo._formats.stored_array import StoredArray
from dali_cosmo._read.reader import Reader
from dali_cosmo._storage.failures import Unreadable

_CELLS_ON_A_SIDE = 8


def causes(catalog: Catalog, field: Field, most_blocks: int | None) -> Iterator[str]:
    """It stops reading once each of the field's datasets has shown a value."""
    numbers = field.cutout.stored.arrays[catalog.group[0]].tolist()
    dataset_of = np.array([field.cutout.channels[pick][0] for pick in field.picks])
    suspects = {
        dataset: packed
        for dataset in dict.fromkeys(dataset_of.tolist())
        for packed in catalog.arrays[numbers[dataset]].leaf_sources()[:1]
        if packed.packing and field.dtype.kind == "f"
    }
    if not suspects:
        return
    blocks = FieldReader(catalog, dataclasses.replace(field, steps=()))
    has_read = False
    for block in blocks.subvolumes(most_blocks):
        [(_, has_values)] = blocks.summarize([block], _has_values)
        if not isinstance(has_values, DataError):
            has_read = True
            suspects = {at: own for at, own in suspects.items() if at not in dataset_of[has_values]}
        if not suspects:
            return
    for array in suspects.values() if has_read else ():
        if cause := _cause(array):
            yield (
                f"{field.name}: every value of {array.name} that was read counts as missing. In "
                f"{array.path}, {cause}. Correct that attribute, or write `unpack: false` and undo "
                "any packing in `normalize`."
            )


def _has_values(values: Array) -> Array:
    """For each channel."""
    return np.asarray(~np.isnan(values).reshape(len(values), -1).all(1))


def _cause(array: StoredArray) -> str | None:
    """From a corner of its stored numbers."""
    packing = array.packing
    assert packing
    cells = [range(min(size, _CELLS_ON_A_SIDE)) for size in array.shape]
    stored = np.zeros(list(map(len, cells)), array.dtype)
    with contextlib.closing(Reader(array.with_sources())) as reader:
        try:
            reader.read_cells(0, cells, stored)
        except Unreadable:
            return None
    value = stored.view(packing.type_of(array.dtype)).flat[0]
    if value in packing.missing_in(value.dtype):
        names = _named(packing, "_FillValue", "missing_value") or "netCDF's default `_FillValue`"
        return f"the stored {value:g} is what {names} calls missing"
    if value < packing.low or value > packing.high:
        names = _named(packing, "valid_range", "valid_min" if value < packing.low else "valid_max")
        return f"the stored {value:g} lies outside {names}, {packing.low:g} to {packing.high:g}"
    return None


def _named(packing: Packing, *names: str) -> str:
    return " or ".join(f"`{name}`" for name in names if name in packing.named_by)
