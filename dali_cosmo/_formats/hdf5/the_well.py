"""What a file of The Well says about its own datasets."""

import os
from typing import Any, NamedTuple

import h5py
import numpy as np

from dali_cosmo._formats.hdf5.files import find, find_dataset
from dali_cosmo._storage.failures import Unreadable

FIELD_GROUPS = ("t0_fields", "t1_fields", "t2_fields")  # scalars, vectors and tensors


class Quantity(NamedTuple):
    group: str
    name: str
    axes: str
    components: tuple[int, ...]

    @property
    def path(self) -> str:
        return f"{self.group}/{self.name}"


class WellFile(NamedTuple):
    space: str
    periodic: set[str]
    quantities: list[Quantity]


def well_file(file: h5py.File) -> WellFile:
    dimensions = words(find(file, "dimensions"), "spatial_dims")
    letters = dict(zip(dimensions, "xyz", strict=False))
    space, quantities = "".join(letters.values()), []
    for order, group in [*enumerate(FIELD_GROUPS), (0, "scalars")]:
        for name in words(find(file, group), "field_names"):
            dataset = find_dataset(file, f"{group}/{name}")
            axes = leading_axes(dataset)
            if group in FIELD_GROUPS:
                axes += (
                    _stored_space(dataset, space, dataset.ndim - len(axes) - order) + "c" * order
                )
            quantities.append(Quantity(group, name, axes, dataset.shape[dataset.ndim - order :]))
    periodic = {
        letters[dimension]
        for boundary in file.get("boundary_conditions", {}).values()
        if words(boundary, "bc_type")[0].upper() == "PERIODIC"
        for dimension in words(boundary, "associated_dims")
        if dimension in letters
    }
    return WellFile(space, periodic, quantities)


def _stored_space(dataset: h5py.Dataset, space: str, count: int) -> str:
    """An axis on which a field does not vary has one cell, or is left out."""
    if count == len(space):
        return space
    varies = np.ravel(_attribute(dataset, "dim_varying"))
    return "".join(axis for axis, is_stored in zip(space, varies, strict=False) if is_stored)


def leading_axes(dataset: h5py.Dataset) -> str:
    flags = {"n": "sample_varying", "t": "time_varying"}
    return "".join(axis for axis, flag in flags.items() if _attribute(dataset, flag))


def words(holder: Any, name: str) -> list[str]:
    return list(map(os.fsdecode, np.ravel(_attribute(holder, name)).tolist()))


def _attribute(holder: Any, name: str) -> Any:
    if name not in holder.attrs:
        raise Unreadable(f"{holder.name} has no attribute {name!r}, which The Well's files have.")
    return holder.attrs[name]
