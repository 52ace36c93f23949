"""netCDF's attributes for packed and missing values."""

import dataclasses

import h5py
import numpy as np

from dali_cosmo._formats.elsewhere import opened_source, source_names
from dali_cosmo._formats.files import Unreadable
from dali_cosmo._formats.stored_array import Packing, StoredArray

ATTRIBUTES = ("scale_factor", "add_offset", "_FillValue", "missing_value")


def with_packing(array: StoredArray, dataset: h5py.Dataset) -> StoredArray:
    """The array with its packing. A virtual dataset's applies to its sources that have none."""
    own, of_sources = packing_of(dataset), []
    for file_name, name in source_names(dataset, None):
        with opened_source(dataset, file_name, name, 0) as source:
            of_sources.append(packing_of(source) or own)
    if array.route.name == "h5py" and len(set(of_sources)) > 1:
        raise Unreadable(
            f"{array.name} is a {array.obstacle}, and its sources are packed in different ways. "
            "Name their files in `files`."
        )
    if not array.sources:
        return dataclasses.replace(array, packing=next(iter(of_sources), own))
    pairs = zip(array.sources, of_sources, strict=True)
    sources = tuple(dataclasses.replace(source, packing=packing) for source, packing in pairs)
    return dataclasses.replace(array, packing=own, sources=sources)


def packing_of(dataset: h5py.Dataset) -> Packing | None:
    scales, offsets, *fills = (_numbers(dataset, name) for name in ATTRIBUTES)
    if len(scales) > 1 or len(offsets) > 1 or not np.isfinite(scales + offsets).all():
        raise Unreadable(
            f"{dataset.name} has scale_factor {scales} and add_offset {offsets}, but each must be "
            "one finite number. Use `normalize` steps instead of `unpack`."
        )
    flag = [str(each).lower() for each in np.ravel(dataset.attrs.get("_Unsigned", "")).astype(str)]
    is_unsigned = dataset.dtype.kind == "i" and flag == ["true"]
    missing = tuple(value for value in fills[0] + fills[1] if not np.isnan(value))
    packing = Packing((*scales, 1.0)[0], (*offsets, 0.0)[0], missing, is_unsigned)
    return None if packing == Packing() else packing


def _numbers(dataset: h5py.Dataset, name: str) -> list[float]:
    values = np.ravel(dataset.attrs.get(name, []))
    if values.dtype.kind not in "biuf":
        raise Unreadable(f"the {name} of {dataset.name} is {values.tolist()!r:.60}, not a number.")
    return list(values.tolist())
