"""An open Zarr store, behind the seam that all formats share."""

import contextlib
import functools
import json
import math
import posixpath
import threading
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._errors import SpecError, in_units, needs_extra, suggest
from dali_cosmo._formats.cf.coordinates import NAMING_OTHERS
from dali_cosmo._formats.cf.packing import ATTRIBUTES
from dali_cosmo._formats.format import MOST_LABEL_BYTES, DatasetInfo, Format, only_dataset
from dali_cosmo._formats.packing import Unpacking
from dali_cosmo._formats.stored_array import WHOLE_FILE, StoredArray
from dali_cosmo._formats.tables.table import Selection, Table, selected
from dali_cosmo._formats.zarr.declared import Attributes, Dimensions, packing_of
from dali_cosmo._formats.zarr.decoding import decoded
from dali_cosmo._formats.zarr.describe import described
from dali_cosmo._formats.zarr.layout import FolderId
from dali_cosmo._formats.zarr.versions import Versions
from dali_cosmo._spec.paths import natural_order, scheme_of
from dali_cosmo._storage.failures import LIBRARY_ERRORS, Denied, Unreadable, explained
from dali_cosmo._storage.stores.registry import store_of
from dali_cosmo._storage.versions import FileVersion

_ANY_NUMBER = 2**30
_METADATA_FILES = ("zarr.json", ".zarray", ".zgroup", ".zattrs", ".zmetadata")


class Zarr(Format):
    suffixes = (".zarr",)
    has_paths, library, lock = True, "zarr-python", threading.Semaphore(_ANY_NUMBER)

    def __init__(self, path: str) -> None:
        try:
            import zarr

            from dali_cosmo._formats.zarr.bridge import Bridge
        except ImportError as error:
            raise needs_extra(f"{path}: reading Zarr", "zarr", error) from None
        self.path, self.file_versions = store_of(path).absolute(path), {}
        self._zarr, self._store = zarr, Bridge(self.path, self._version_of)
        self._versions: Versions | None = None  # of the array that is being read
        self._nodes: dict[str, Any] = {}
        self._denials: dict[str, Denied] = {}  # which were taken for absent files
        self._version = 3 if self._version_of(f"{self.path}/zarr.json") else 2
        self._dimensions = Dimensions(self._array_at)
        if self._node("") is None:
            raise self._denials.get(self._metadata_of("")) or Unreadable(
                "is no Zarr store: it has no zarr.json, .zgroup or .zarray."
            )

    def paths(self, most_slashes: float = math.inf) -> Iterator[str]:
        if self._array_at("") is not None:
            return iter(())
        if store_of(self.path).can_list(self.path):
            with contextlib.suppress(Denied):  # reading may be allowed nonetheless
                return iter(list(self._listed("", most_slashes)))
        try:
            group = self._zarr.open_consolidated(self._store, mode="r", zarr_format=self._version)
        except (ValueError, FileNotFoundError):
            raise Unreadable(
                "is on a server that cannot list it, and has no consolidated metadata. Name its "
                "arrays in the spec, without `match`."
            ) from None
        return (path for path, _ in group.members(max_depth=None))

    def array(self, name: str, unpacking: Unpacking) -> StoredArray:
        name = name or self._only_array()
        own, shown = self._dataset(name), name or WHOLE_FILE
        array, order = described(self.path, shown, own, self.file_versions[self._metadata_of(name)])
        if array.chunk_files and not scheme_of(self.path):
            # As a stamp, the folder also makes a saved scan of another one outdated.
            folder = posixpath.join(self.path, name, "")
            self._version_of(folder)
            array = array.but(chunk_files=array.chunk_files._replace(folder=FolderId.of(folder)))
        packing, declared = packing_of(shown, own, unpacking), self._dimensions.declared(name, own)
        array = array.but(packing=packing, declared=declared)
        return array if array.obstacle else array.stored_in_order(order)

    def table(self, name: str, selection: Selection, unpacking: Unpacking) -> Table:
        name = name or self._only_array()
        own = self._dataset(name)
        if (size := own.size * np.dtype(own.dtype).itemsize) > MOST_LABEL_BYTES:
            raise Unreadable(
                f"{name} holds {in_units(size)}, too much for a label. Make it a field."
            )
        table = _selected(name, decoded(own), selection)
        table = table._replace(
            declared=self._dimensions.declared(name, own), absent_chunk=self._absent_chunk(name)
        )
        return table.unpacked(packing_of(name, own, unpacking))

    def attribute(self, path: str, selection: Selection) -> Table:
        holder, _, name = path.rpartition("/")
        if name not in (attributes := self._found(holder).attrs):
            raise Unreadable(f"/{holder} has no attribute {name!r}. {suggest(name, attributes)}")
        return _selected(f"the attribute {path}", np.asarray(attributes[name]), selection)

    def numbers_at(self, path: str) -> dict[str, bytes]:
        attributes = self._found(path).attrs.asdict().items()
        return {
            name: repr(value).encode()
            for name, value in attributes
            if isinstance(value, int | float)
            and "/" not in name
            and name.encode() not in ATTRIBUTES
        }

    def walk(self) -> Iterator[DatasetInfo]:
        paths = sorted(self.paths(), key=natural_order) or [""]
        arrays = {path: own for path in paths if (own := self._array_at(path)) is not None}
        describing = {
            posixpath.join(posixpath.dirname(path), name)
            for path, own in arrays.items()
            for name in " ".join(map(Attributes(own).text, NAMING_OTHERS)).split()
        }
        for path in paths:
            if isinstance(node := self._node(path), Unreadable):
                yield DatasetInfo(path, str(node).removeprefix(f"{path} ").split(". ")[0])
        for path, own in arrays.items():
            clues = self._dimensions.clues(path, own)
            clues = clues._replace(is_coordinate=True) if path in describing else clues
            listed = DatasetInfo(
                path or WHOLE_FILE, "", own.shape, str(own.dtype), own.chunks, (), clues
            )
            try:
                array = self.array(path, Unpacking(True, True))
            except (Unreadable, *LIBRARY_ERRORS) as error:
                yield listed._replace(
                    array=explained(error).removeprefix(f"{path} ").split(". ")[0]
                )
                continue
            filters = tuple(each.name for each in array.leaf_sources()[0].filters)
            is_packed = bool(array.packing)
            yield listed._replace(
                array=array, shape=array.shape, filters=filters, is_packed=is_packed
            )

    def held(self, array: StoredArray, versions: Versions) -> "Zarr":
        self._dataset(array.dataset or "")
        self._versions = versions
        return self

    def read(self, array: StoredArray, cells: Sequence[range], out: Array) -> None:
        own = self._dataset(array.dataset or "")
        selection = tuple(slice(each.start, each.stop, each.step) for each in cells)
        values = decoded(own, selection[: own.ndim])
        if values.dtype.kind == "c":
            values = np.stack([values.real, values.imag], -1)[..., selection[-1]]
        out[...] = values

    def _version_of(self, path: str) -> FileVersion | None:
        if self._versions:
            return self._versions.file_version(path)
        if path not in self.file_versions:
            try:
                self.file_versions[path] = FileVersion.of(path)
            except (FileNotFoundError, NotADirectoryError):
                self.file_versions[path] = FileVersion.of_absent(path)
            except Denied as denial:
                if posixpath.basename(path) not in _METADATA_FILES or not self._denies_absent_files:
                    raise
                self.file_versions[path] = FileVersion.of_absent(path)
                self._denials[path] = denial
        return self.file_versions[path] if self.file_versions[path].size >= 0 else None

    @functools.cached_property
    def _denies_absent_files(self) -> bool:
        """A bucket that may not be listed does. On any other server a denial hides a file."""
        try:
            FileVersion.of(f"{self.path}/no-such-file")
        except (Denied, FileNotFoundError) as error:
            return isinstance(error, Denied)
        return False

    def _node(self, path: str) -> Any:
        """The array or group there, why zarr-python cannot open it, or None.

        Consolidated metadata may be stale, so it is not used.
        """
        if path not in self._nodes:
            where = {"store": self._store, "path": path, "mode": "r", "zarr_format": self._version}
            node = None
            with warnings.catch_warnings(), contextlib.suppress(FileNotFoundError):
                warnings.simplefilter("ignore")  # of codecs and types that other libraries may lack
                try:
                    node = self._zarr.open_array(**where)
                except (FileNotFoundError, self._zarr.errors.NodeTypeValidationError):
                    node = self._zarr.open_group(**where, use_consolidated=False)
                except (ValueError, KeyError, TypeError) as error:
                    if isinstance(error, SpecError | json.JSONDecodeError):
                        raise
                    node = Unreadable(f"{path} {self._why_not_open(path, error)}".lstrip())
            self._nodes[path] = node
        return self._nodes[path]

    def _why_not_open(self, path: str, error: Exception) -> str:
        file_version = self.file_versions[self._metadata_of(path)]
        metadata = json.loads(file_version.fetch(0, file_version.size).tobytes())
        codecs = [codec.get("name") for codec in metadata.get("codecs", ())]
        if codecs[:2] == ["transpose", "sharding_indexed"]:
            return (
                "has a transpose codec before its sharding, which zarr-python cannot open. Write "
                "it with the transpose inside the shards."
            )
        if metadata.get("dtype") == "|O":
            return "holds Python objects, not numbers. Name a numeric array."
        return f"has metadata that zarr-python cannot open: {error!s:.200}"

    def _metadata_of(self, path: str) -> str:
        return posixpath.join(self.path, path, "zarr.json" if self._version == 3 else ".zarray")

    def _only_array(self) -> str:
        """The path of the store's one array that is no coordinate, if it has just one."""
        if self._array_at("") is not None:
            return ""
        self._found("")
        with contextlib.suppress(Unreadable):
            return only_dataset(self.walk())
        return ""

    def _absent_chunk(self, name: str) -> str | None:
        """One of those that were asked for."""
        folder = posixpath.join(self.path, name, "")
        paths = (path for path, file_version in self.file_versions.items() if file_version.size < 0)
        return next((own for own in paths if own.startswith(folder) and own[-1].isdigit()), None)

    def _array_at(self, path: str) -> Any:
        return node if isinstance(node := self._node(path), self._zarr.Array) else None

    def _found(self, path: str) -> Any:
        if (node := self._node(path)) is None:
            if denial := self._denials.get(self._metadata_of(path)):
                raise denial
            raise Unreadable(f"has no {path!r}. {suggest(path, self._paths_if_known())}")
        if isinstance(node, Unreadable):
            raise Unreadable(str(node))
        return node

    def _dataset(self, name: str) -> Any:
        if (array := self._array_at(name)) is not None:
            return array
        self._found(name)
        choices = suggest(
            name, [p for p in self._paths_if_known() if p.startswith(name) and p != name]
        )
        cause = (
            f"{name} is not an array." if name else "is a group, so the spec must name a `dataset`."
        )
        raise Unreadable(f"{cause} {choices}")

    def _paths_if_known(self) -> list[str]:
        with contextlib.suppress(Unreadable):
            return sorted(self.paths(), key=natural_order)
        return []

    def _listed(self, group: str, most_slashes: float) -> Iterator[str]:
        folder = posixpath.join(self.path, group, "")
        self._version_of(folder)
        for name in store_of(folder).glob(folder, "*"):
            if name != "zarr.json" and self._node(path := posixpath.join(group, name)) is not None:
                yield path
                if most_slashes > 0 and isinstance(self._node(path), self._zarr.Group):
                    yield from self._listed(path, most_slashes - 1)


def _selected(name: str, values: Array, selection: Selection) -> Table:
    try:
        return selected(values, selection)
    except Unreadable as error:
        raise Unreadable(f"{name} {error}".lstrip()) from None
