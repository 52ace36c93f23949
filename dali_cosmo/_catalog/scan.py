"""Looks into one file: its groups of samples, their arrays and their raw labels."""

import collections
import dataclasses
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import h5py
import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._errors import in_units, suggest
from dali_cosmo._formats import through_h5py
from dali_cosmo._formats.describe import described
from dali_cosmo._formats.files import (
    H5PY_ERRORS,
    Stamp,
    Unreadable,
    explained,
    file_name_of,
    find,
    find_dataset_id,
    is_passing,
    paths_in,
    with_file,
)
from dali_cosmo._formats.stored_array import StoredArray
from dali_cosmo._spec.paths import most_slashes, natural_order
from dali_cosmo._spec.schema import PLACEHOLDER, Schema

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
            {name: (label.kinds[0], label.paths) for name, label in schema.labels.items()},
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
        scanner = _Scanner(file, request)
        groups = scanner.groups()
        datasets = [tuple(a.name for own in g.fields.values() for a in own) for g in groups]
        if len(set(datasets)) < len(datasets):
            repeated = collections.Counter(datasets).most_common(1)[0][0][0]
            raise Unreadable(
                f"several matches of `match` lead to {repeated}, so its samples would repeat. "
                "Make `match` narrower, or use all its captures in `dataset`."
            )
        for stamp in scanner.stamps.values():
            stamp.check()  # HDF5 reads zeros from a file that was cut short
        return Scan(list(scanner.stamps.values()), groups)

    return with_file(path, scan)


class _Scanner:
    def __init__(self, file: h5py.File, request: Request) -> None:
        self._file, self._request, self._path = file, request, file_name_of(file.id)
        self.stamps = {self._path: Stamp.of(self._path)}  # of every file that was looked into

    def groups(self) -> list[Group]:
        if (match := self._request.match) is None:
            return [self._group({})]
        # Each as soon as it is found, while HDF5 still has its metadata at hand.
        paths = paths_in(self._file, most_slashes(match))
        hits = filter(None, map(re.compile(match).fullmatch, paths))
        found = {hit[0]: self._group(hit.groupdict("")) for hit in hits}
        if not found:
            near = suggest(match, sorted(paths_in(self._file), key=natural_order))
            raise Unreadable(f"`match` {match!r} matches no whole path. {near}")
        return [found[path] for path in sorted(found, key=natural_order)]

    def _group(self, captures: dict[str, str]) -> Group:
        def filled(template: str) -> str:
            return PLACEHOLDER.sub(lambda hole: captures[hole[1]], template)

        def label(kind: str, source: str) -> tuple[str, Array]:
            if kind == "capture":
                return f"capture {source}", _as_number(captures[source], f"capture {source}")
            name = filled(source)
            return name, _naming(name, self._table if kind == "dataset" else self._attribute)

        fields, labels = self._request.fields.items(), self._request.labels.items()
        return Group(
            self._path,
            {name: [_naming(filled(p), self._field) for p in paths] for name, paths in fields},
            {name: [label(kind, each) for each in sources] for name, (kind, sources) in labels},
        )

    def _stamp_of(self, path: str) -> Stamp:
        if path not in self.stamps:
            self.stamps[path] = Stamp.of(path)
        return self.stamps[path]

    def _field(self, name: str) -> StoredArray:
        return described(self._path, name, find_dataset_id(self._file, name), True, self._stamp_of)

    def _table(self, name: str) -> Array:
        stored = find_dataset_id(self._file, name)
        array = described(self._path, name, stored, False, self._stamp_of)
        if array.nbytes > _MAX_LABEL_BYTES:
            raise Unreadable(
                f"{name} holds {in_units(array.nbytes)}, too much for a label. Make it a field."
            )
        values = np.empty(array.shape, array.dtype)
        if array.offset:  # all its bytes are there
            stored.read(h5py.h5s.ALL, h5py.h5s.ALL, values, stored.get_type())
        elif values.size:
            through_h5py.read(array, h5py.Dataset(stored), list(map(range, array.shape)), values)
        return values.astype(array.dtype.newbyteorder("="), copy=False)

    def _attribute(self, path: str) -> Array:
        holder, _, name = path.rpartition("/")
        try:  # several times as fast as through `attrs`
            owner = h5py.h5o.open(self._file.id, f"/{holder}".encode())
            found = h5py.h5a.open(owner, name.encode())
            shape, dtype = found.shape, found.dtype
            if shape is not None and dtype.base.kind in "biuf":
                found.read(values := np.empty(shape, dtype), h5py.h5t.py_create(dtype))
                self._stamp_of(file_name_of(owner))
                return values.astype(values.dtype.newbyteorder("=").str)
        except H5PY_ERRORS as error:
            if is_passing(error):
                raise
        attributes = find(self._file, holder or "/").attrs
        if name not in attributes:
            raise Unreadable(f"/{holder} has no attribute {name!r}. {suggest(name, attributes)}")
        value = np.asarray(attributes[name]).tolist()
        raise Unreadable(f"the attribute {path} is {value!r:.60}, not a number.")


def _naming(name: str, read: Callable[[str], Any]) -> Any:
    try:
        return read(name)
    except H5PY_ERRORS as error:
        if isinstance(error, OSError) and error.errno:
            raise
        raise Unreadable(f"{name} {explained(error)}") from None


def _as_number(text: str, what: str) -> Array:
    if re.fullmatch(r"[-+]?[0-9]{1,20}", text) and -(2**63) <= int(text) < 2**64:
        return np.array(int(text))
    if re.fullmatch(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?", text):
        return np.array(float(text))
    raise Unreadable(f"{what} is {text!r:.60}, not a number. Capture only the digits.")
