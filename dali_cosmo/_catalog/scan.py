"""Looks into one file, for the arrays and label values that are wanted from it."""

import re
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

import h5py

from dali_cosmo._errors import suggest
from dali_cosmo._formats import label_values, npy, tables, text_table
from dali_cosmo._formats.attributes import Attributes
from dali_cosmo._formats.describe import described
from dali_cosmo._formats.dimensions import Declaration, Dimensions
from dali_cosmo._formats.elsewhere import opened_source, source_names
from dali_cosmo._formats.files import (
    H5PY_ERRORS,
    Stamp,
    Unreadable,
    explained,
    file_name_of,
    find_dataset_id,
    naming_the_file,
    paths_in,
    with_file,
)
from dali_cosmo._formats.measures import are_same
from dali_cosmo._formats.packing import (
    Unpacking,
    is_netcdf,
    of_virtual_label,
    packing_of,
    with_packing,
)
from dali_cosmo._formats.stored_array import StoredArray
from dali_cosmo._formats.tables import Selection, Table
from dali_cosmo._spec.paths import filled, most_slashes, natural_order


class Wanted(NamedTuple):
    kind: Literal["field", "table", "attribute"]
    name: str  # with {captures}; empty where the file is one array or table
    unpacking: Unpacking
    selection: Selection = Selection()


class Request(NamedTuple):
    """What to look for in a file. With the file itself, this decides the result of a scan."""

    match: str | None
    wanted: tuple[Wanted, ...]
    captures: dict[str, str]  # from the file's path


class Match(NamedTuple):
    path: str  # what `match` matched
    captures: dict[str, str]
    found: list[Any]  # a `StoredArray` or a `Table` for each thing wanted


class Scan(NamedTuple):
    stamps: list[Stamp]
    matches: list[Match]  # without `match`, the whole file is one match


def scan_file(path: str, request: Request) -> Scan:
    def hdf5(file: h5py.File) -> Scan:
        scanner = _Scanner(file, request)
        return _checked(Scan(matches=scanner.matches(), stamps=list(scanner.stamps.values())))

    def other() -> Scan:
        stamp = Stamp.of(path)
        if request.match:
            raise Unreadable("is not HDF5, so it has no paths for `match`. Drop that key.")
        found = [_whole_file(stamp, wanted) for wanted in request.wanted]
        return _checked(Scan([stamp], [Match("", request.captures, found)]))

    is_hdf5 = not (npy.is_npy(path) or text_table.is_text(path))
    # Despite its extension, the file may be HDF5 if the spec names a path inside it.
    if is_hdf5 or (any(wanted.name for wanted in request.wanted) and h5py.is_hdf5(path)):
        return with_file(path, hdf5)
    return naming_the_file(path, other)


def _checked(scan: Scan) -> Scan:
    for stamp in scan.stamps:
        stamp.check()  # HDF5 reads zeros from a file that was cut short
    return scan


def _whole_file(stamp: Stamp, wanted: Wanted) -> StoredArray | Table:
    is_text, is_label = text_table.is_text(stamp.path), wanted.kind in ("table", "attribute")
    if is_text and not is_label:
        raise Unreadable("is not HDF5 or .npy, which a field needs. Text serves for labels only.")
    found: StoredArray | Table
    if is_text:
        found = text_table.read(stamp.path, wanted.selection)
    elif is_label:
        found = tables.selected(npy.load(stamp, label_values.MAX_BYTES), wanted.selection)
    else:
        found = npy.describe(stamp)
    if wanted.name:
        key = "attribute" if wanted.kind == "attribute" else "dataset"
        raise Unreadable(f"is not HDF5, so it has no {key} {wanted.name!r}. Drop `{key}`.")
    return found


class _Scanner:
    def __init__(self, file: h5py.File, request: Request) -> None:
        self._file, self._request, self._path = file, request, file_name_of(file.id)
        self.stamps = {self._path: Stamp.of(self._path)}  # for every file that the scan opens
        self._dimensions, self._is_netcdf = Dimensions(file), is_netcdf(file.id)

    def matches(self) -> list[Match]:
        if (match := self._request.match) is None:
            return [self._match("", {})]
        # Look into each match as it is found, while HDF5 still has its metadata cached.
        paths = paths_in(self._file, most_slashes(match))
        hits = filter(None, map(re.compile(match).fullmatch, paths))
        found = {hit[0]: self._match(hit[0], hit.groupdict("")) for hit in hits}
        if not found:
            near = suggest(match, sorted(paths_in(self._file), key=natural_order))
            raise Unreadable(f"`match` {match!r} matches no whole path. {near}")
        return [found[path] for path in sorted(found, key=natural_order)]

    def _match(self, path: str, own: Mapping[str, str]) -> Match:
        captures = {**self._request.captures, **own}
        return Match(
            path,
            captures,
            [
                _naming(filled(wanted.name, captures), wanted, self._look_up)
                for wanted in self._request.wanted
            ],
        )

    def _stamp_of(self, path: str) -> Stamp:
        if path not in self.stamps:
            self.stamps[path] = Stamp.of(path)
        return self.stamps[path]

    def _look_up(self, name: str, wanted: Wanted) -> StoredArray | Table:
        if not name:
            choices = suggest("", sorted(paths_in(self._file), key=natural_order))
            raise Unreadable(f"is HDF5, so the spec must name a `dataset` in it. {choices}")
        if wanted.kind == "attribute":
            return label_values.attribute(self._file, name, wanted.selection, self._stamp_of)
        stored = find_dataset_id(self._file, name)
        attributes = Attributes(stored)
        declared = self._dimensions.declared(name, stored, attributes)
        packing = packing_of(stored, attributes, self._is_netcdf, wanted.unpacking)
        if wanted.kind == "table":
            table = label_values.dataset(self._path, name, stored, wanted.selection, self._stamp_of)
            if _is_virtual(stored) and wanted.unpacking.is_on:
                packing = packing or of_virtual_label(stored, wanted.unpacking)
                declared = _with_sources_units(declared, stored)
            return (table._replace(declared=declared) if declared else table).unpacked(packing)
        array = described(self._path, name, stored, True, self._stamp_of)
        if wanted.unpacking.is_on and array.obstacle and _is_virtual(stored):
            declared = _with_sources_units(declared, stored)
        array = array.but(declared=declared) if declared else array
        if not wanted.unpacking.is_on:
            return array
        return with_packing(array, stored, packing, wanted.unpacking)


def _with_sources_units(own: Declaration | None, stored: h5py.h5d.DatasetID) -> Declaration | None:
    """For a virtual dataset whose sources HDF5 joins, so that none can be converted."""
    dataset, first = h5py.Dataset(stored), None
    for file_name, name in source_names(dataset, None):
        with opened_source(dataset, file_name, name, 0) as source:
            found = Dimensions(source.file).declared(name, source.id, Attributes(source.id))
        if not found or not found.units:
            continue
        first = first or found
        if not are_same(first, found):
            raise Unreadable(
                f"{dataset.name} is virtual, and joins sources in {first.units!r:.80} and "
                f"{found.units!r:.80}. Name their files in `files`."
            )
    if first is None or (own and own.units):
        return own
    return Declaration(first.units, first.calendar, own.dimensions if own else ())


def _is_virtual(stored: h5py.h5d.DatasetID) -> bool:
    return not stored.get_offset() and stored.get_create_plist().get_layout() == h5py.h5d.VIRTUAL


def _naming(name: str, wanted: Wanted, look_up: Callable[[str, Wanted], Any]) -> Any:
    try:
        return look_up(name, wanted)
    except H5PY_ERRORS as error:
        if isinstance(error, OSError) and error.errno:
            raise
        raise Unreadable(f"{name} {explained(error)}") from None
