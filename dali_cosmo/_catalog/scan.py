"""Looks into one file: its groups of samples, their arrays and their raw labels."""

import dataclasses
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import h5py
import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._errors import in_units, suggest
from dali_cosmo._formats import through_h5py
from dali_cosmo._formats.describe import describe
from dali_cosmo._formats.files import (
    H5PY_ERRORS,
    Stamp,
    Unreadable,
    explained,
    find,
    walk,
    with_file,
)
from dali_cosmo._formats.stored_array import StoredArray
from dali_cosmo._spec.paths import natural_order
from dali_cosmo._spec.schema import PLACEHOLDER, Schema
from dali_cosmo._spec.values import listed

_MAX_LABEL_BYTES = 2**30


class Request(NamedTuple):
    """All that a scan depends on, beside the file."""

    match: str | None
    fields: dict[str, list[str]]
    labels: dict[str, tuple[str, list[str]]]

    @classmethod
    def of(cls, schema: Schema, match: str | None) -> "Request":
        return cls(
            match,
            {name: field.paths for name, field in schema.fields.items()},
            {name: (label.kinds[0], listed(label.source)) for name, label in schema.labels.items()},
        )


@dataclasses.dataclass(frozen=True)
class Group:
    """The samples of one file, or of one match in it."""

    path: str
    fields: dict[str, list[StoredArray]]
    labels: dict[str, list[tuple[str, Array]]]  # where each part came from, and its values


class Scan(NamedTuple):
    stamps: list[Stamp]
    groups: list[Group]


def scan_file(path: str, request: Request) -> Scan:
    def scan(file: h5py.File) -> Scan:
        stamps = [Stamp.of(path)]
        matches = _matches(file, request.match)
        groups = [_scan_group(file, request, captures, stamps) for captures in matches]
        datasets = [array.name for g in groups for array in next(iter(g.fields.values()))[:1]]
        if len(set(datasets)) < len(datasets):
            repeated = max(set(datasets), key=datasets.count)
            raise Unreadable(
                f"several matches of `match` lead to {repeated}, so its samples would repeat. "
                "Make `match` narrower, or use all its captures in `dataset`."
            )
        return Scan(list(dict.fromkeys(stamps)), groups)

    return with_file(path, scan)


def _matches(file: h5py.File, match: str | None) -> list[dict[str, str]]:
    if match is None:
        return [{}]
    paths = sorted((path for path, _ in walk(file)), key=natural_order)
    found = [hit.groupdict("") for path in paths if (hit := re.fullmatch(match, path))]
    if not found:
        raise Unreadable(f"`match` {match!r} matches no whole path. {suggest(match, paths)}")
    return found


def _scan_group(
    file: h5py.File, request: Request, captures: dict[str, str], stamps: list[Stamp]
) -> Group:
    def filled(template: str) -> str:
        return PLACEHOLDER.sub(lambda hole: captures[hole[1]], template)

    def array(template: str, is_field: bool = True) -> StoredArray:
        found: StoredArray = _naming(filled(template), lambda name: describe(file, name, is_field))
        stamps.extend((*found.stamps, *found.other_stamps))
        return found

    def label(kind: str, source: str) -> tuple[str, Array]:
        if kind == "capture":
            return f"capture {source}", _as_number(captures[source], f"capture {source}")
        if kind == "dataset":
            return filled(source), _naming(
                filled(source), lambda _: _whole(file, array(source, False))
            )
        return filled(source), _naming(filled(source), lambda name: _attribute(file, name, stamps))

    return Group(
        file.filename,
        {name: [array(path) for path in paths] for name, paths in request.fields.items()},
        {
            name: [label(kind, s) for s in sources]
            for name, (kind, sources) in request.labels.items()
        },
    )


def _naming(name: str, read: Callable[[str], Any]) -> Any:
    try:
        return read(name)
    except H5PY_ERRORS as error:
        if isinstance(error, OSError) and error.errno:
            raise
        raise Unreadable(f"{name} {explained(error)}") from None


def _whole(file: h5py.File, array: StoredArray) -> Array:
    if array.nbytes > _MAX_LABEL_BYTES:
        raise Unreadable(
            f"{array.name} holds {in_units(array.nbytes)}, too much for a label. Make it a field."
        )
    values = np.empty(array.shape, array.dtype)
    if values.size:
        through_h5py.read(array, file[array.name], list(map(range, array.shape)), values)
        array.stamps[0].check()
    return values.astype(array.dtype.newbyteorder("="), copy=False)


def _attribute(file: h5py.File, path: str, stamps: list[Stamp]) -> Array:
    holder_path, _, name = path.rpartition("/")
    holder = find(file, holder_path or "/")
    if holder.file != file:
        stamps.append(Stamp.of(holder.file.filename))
    if name not in holder.attrs:
        raise Unreadable(f"/{holder_path} has no attribute {name!r}. {suggest(name, holder.attrs)}")
    values = np.asarray(holder.attrs[name])
    if values.dtype.kind not in "biuf":
        raise Unreadable(f"the attribute {path} is {values.tolist()!r:.60}, not a number.")
    return values.astype(values.dtype.newbyteorder("=").str)


def _as_number(text: str, what: str) -> Array:
    if re.fullmatch(r"[-+]?[0-9]{1,18}", text):
        return np.array(int(text))
    if re.fullmatch(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?", text):
        return np.array(float(text))
    raise Unreadable(f"{what} is {text!r:.60}, not a number. Capture only the digits.")
