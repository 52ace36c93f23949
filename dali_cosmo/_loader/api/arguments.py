"""Checks the arguments `batch` and `like`, which `stitch` and `undo_symmetry` both take."""

from collections.abc import Mapping
from typing import Any

from dali_cosmo._catalog.catalog import Catalog
from dali_cosmo._catalog.fields.field import Field
from dali_cosmo._errors import SpecError, short_repr, suggest
from dali_cosmo._loader.api.options import NestedNames


def find_field(method: str, catalog: Catalog, like: str) -> Field:
    if like not in catalog.fields:
        raise SpecError(
            f"{method}: `like` is {like!r}, which is no field. {suggest(like, catalog.fields)}"
        )
    return catalog.fields[like]


def batch_as_dict(method: str, names: NestedNames, batch: Any) -> Mapping[str, Any]:
    """Name the tensors of a batch: a dict, or tuples that nest as the names do."""
    if isinstance(batch, Mapping):
        return batch
    if not isinstance(batch, tuple | list) or len(batch) != len(names):
        raise SpecError(
            f"{method}: {short_repr(batch)} is not a batch of {names}. Pass it as it came."
        )
    tensors = {}
    for name, item in zip(names, batch, strict=True):
        if isinstance(name, str):
            tensors[name] = item
        else:
            tensors.update(batch_as_dict(method, name, item))
    return tensors
