"""Reads what a file of The Well, a collection of physics simulations, says about its datasets."""

import os
from typing import Any, NamedTuple

import h5py
import numpy as np

from dali_cosmo._formats.hdf5.links import find_dataset, find_object
from dali_cosmo._storage.failures import Unreadable

# The groups of scalar, vector and tensor fields. Each one's index is the order of its tensors.
FIELD_GROUPS = ("t0_fields", "t1_fields", "t2_fields")


class Quantity(NamedTuple):
    """A field, or one of the `scalars`, which have no spatial axes."""

    group: str
    name: str
    axes: str  # a letter for each stored axis
    components: tuple[int, ...]  # the sizes of its c axes

    @property
    def path(self) -> str:
        return f"{self.group}/{self.name}"


class WellFile(NamedTuple):
    """The contents of one file."""

    space: str  # the letters of the spatial axes: x, y and z in order, whatever their names are
    periodic: set[str]  # the letters of those with periodic boundaries
    quantities: list[Quantity]


def read_well_file(file: h5py.File) -> WellFile:
    """Read a file's spatial axes, its boundaries and its list of quantities."""
    dimension_names = read_words(find_object(file, "dimensions"), "spatial_dims")
    letters = dict(zip(dimension_names, "xyz", strict=False))
    space = "".join(letters.values())

    quantities = []
    for group in (*FIELD_GROUPS, "scalars"):
        for name in read_words(find_object(file, group), "field_names"):
            quantities.append(_read_quantity(file, group, name, space))

    periodic = set()
    for boundary in file.get("boundary_conditions", {}).values():
        if read_words(boundary, "bc_type")[0].upper() != "PERIODIC":
            continue
        for dimension_name in read_words(boundary, "associated_dims"):
            if dimension_name in letters:
                periodic.add(letters[dimension_name])
    return WellFile(space, periodic, quantities)


def _read_quantity(file: h5py.File, group: str, name: str, space: str) -> Quantity:
    """Work out a dataset's axes: samples and time if it varies in them, space, then components."""
    dataset = find_dataset(file, f"{group}/{name}")
    axes = ""
    if _read_attribute(dataset, "sample_varying"):
        axes += "n"
    if _read_attribute(dataset, "time_varying"):
        axes += "t"
    if group not in FIELD_GROUPS:
        return Quantity(group, name, axes, components=())

    tensor_order = FIELD_GROUPS.index(group)
    spatial_axes = dataset.ndim - len(axes) - tensor_order
    if spatial_axes == len(space):
        axes += space
    else:  # an axis along which a field does not vary has one cell, or as here is left out
        varies = np.ravel(_read_attribute(dataset, "dim_varying"))
        axes += "".join(
            letter for letter, is_stored in zip(space, varies, strict=False) if is_stored
        )
    axes += "c" * tensor_order
    return Quantity(group, name, axes, components=dataset.shape[dataset.ndim - tensor_order :])


def read_words(owner: Any, name: str) -> list[str]:
    """Read an attribute of a group or dataset that holds one word or several."""
    words = np.ravel(_read_attribute(owner, name)).tolist()
    return [os.fsdecode(word) for word in words]


def _read_attribute(owner: Any, name: str) -> Any:
    if name not in owner.attrs:
        raise Unreadable(f"{owner.name} has no attribute {name!r}, which The Well's files have.")
    return owner.attrs[name]
