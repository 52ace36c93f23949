"""Opens the arrays and groups of one Zarr store, and records every file that this looks at."""

import contextlib
import functools
import json
import math
import posixpath
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from dali_cosmo._errors import SpecError, missing_extra_error, suggest
from dali_cosmo._spec.paths import natural_sort_key
from dali_cosmo._storage.failures import Denied, Unreadable
from dali_cosmo._storage.stores.path import StorePath
from dali_cosmo._storage.versions import FileVersion

_METADATA_FILES = ("zarr.json", ".zarray", ".zgroup", ".zattrs", ".zmetadata")


class Hierarchy:
    """The nodes of a store, which are its arrays and groups, as zarr-python's objects.

    A node's path is relative to the store's root, whose own path is empty.
    """

    def __init__(self, path: StorePath) -> None:
        try:
            import zarr

            from dali_cosmo._formats.zarr.bridge import Bridge
        except ImportError as error:
            raise missing_extra_error(f"{path}: reading Zarr", "zarr", error) from None
        self.root = path.absolute()
        # Every file that was asked for. An absent one counts too, as it may be written later.
        self.file_versions: dict[StorePath, FileVersion] = {}
        # Once set, this is asked for each file's version instead, and nothing more is recorded.
        self.pinned_version_of: Callable[[StorePath], FileVersion | None] | None = None
        self._zarr = zarr
        self._store = Bridge(self.root, self.version_of)
        self._nodes: dict[str, Any] = {}
        self._denials: dict[StorePath, Denied] = {}  # those that were taken for absent files
        self._zarr_format = 3 if self.version_of(self.root / "zarr.json") else 2
        if self.find_node("") is None:
            self._raise_if_denied("")
            raise Unreadable("is no Zarr store: it has no zarr.json, .zgroup or .zarray.")

    def version_of(self, path: StorePath) -> FileVersion | None:
        """Give the version that a file had when it was first asked for. None if it was absent."""
        if self.pinned_version_of is not None:
            return self.pinned_version_of(path)
        if path not in self.file_versions:
            self.file_versions[path] = self._look_up_version(path)
        file_version = self.file_versions[path]
        if _is_absent(file_version):
            return None
        return file_version

    def metadata_version(self, path: str) -> FileVersion:
        """Give the version of the metadata file of an array that has been opened."""
        return self.file_versions[self._metadata_path(path)]

    def folder_of(self, path: str) -> StorePath:
        """Give the folder of a node, with a slash at its end."""
        return self.root / posixpath.join(path.lstrip("/"), "")

    def find_absent_chunk(self, path: str) -> StorePath | None:
        """Name a chunk file of an array that was asked for but is absent, if there is one."""
        folder = self.folder_of(path)
        for file_path, file_version in self.file_versions.items():
            is_chunk = file_path.key.startswith(folder.key) and file_path.key[-1].isdigit()
            if is_chunk and _is_absent(file_version):
                return file_path
        return None

    def find_node(self, path: str) -> Any:
        """Give the array or group at a path, or None. If it cannot be opened, give the error."""
        if path not in self._nodes:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # of codecs and types that other libraries may lack
                try:
                    self._nodes[path] = self._open_node(path)
                except FileNotFoundError:
                    self._nodes[path] = None
        return self._nodes[path]

    def find_array(self, path: str) -> Any:
        """Give the array at a path, or None if there is none that can be opened."""
        node = self.find_node(path)
        if isinstance(node, self._zarr.Array):
            return node
        return None

    def require_node(self, path: str) -> Any:
        """Give the array or group at a path, or raise why there is none."""
        node = self.find_node(path)
        if node is None:
            self._raise_if_denied(path)
            raise Unreadable(f"has no {path!r}. {suggest(path, self._paths_to_suggest())}")
        if isinstance(node, Unreadable):
            raise Unreadable(str(node))
        return node

    def require_array(self, path: str) -> Any:
        """Give the array at a path, or raise why there is none."""
        node = self.require_node(path)
        if isinstance(node, self._zarr.Array):
            return node
        below = [
            other for other in self._paths_to_suggest() if other.startswith(path) and other != path
        ]
        choices = suggest(path, below)
        if not path:
            raise Unreadable(f"is a group, so the spec must name a `dataset`. {choices}")
        raise Unreadable(f"{path} is not an array. {choices}")

    def list_paths(self, most_slashes: float = math.inf) -> list[str]:
        """List the nodes below the root: from its folders, or else from consolidated metadata."""
        if self.find_array("") is not None:
            return []
        if self.root.can_list():
            with contextlib.suppress(Denied):  # reading may be allowed nonetheless
                return list(self._list_group("", most_slashes))
        try:
            group = self._zarr.open_consolidated(
                self._store, mode="r", zarr_format=self._zarr_format
            )
        except (ValueError, FileNotFoundError):
            raise Unreadable(
                "is on a server that cannot list it, and has no consolidated metadata. Name its "
                "arrays in the spec, without `match`."
            ) from None
        return [path for path, _ in group.members(max_depth=None)]

    def _list_group(self, group: str, most_slashes: float) -> Iterator[str]:
        folder = self.folder_of(group)
        self.version_of(folder)  # so that a new member outdates a saved scan
        for name in folder.glob("*"):
            if name == "zarr.json":
                continue
            path = posixpath.join(group, name)
            node = self.find_node(path)
            if node is None:
                continue
            yield path
            if most_slashes > 0 and isinstance(node, self._zarr.Group):
                yield from self._list_group(path, most_slashes - 1)

    def _paths_to_suggest(self) -> list[str]:
        try:
            return sorted(self.list_paths(), key=natural_sort_key)
        except Unreadable:
            return []

    def _look_up_version(self, path: StorePath) -> FileVersion:
        try:
            return FileVersion.of(path)
        except (FileNotFoundError, NotADirectoryError):
            return FileVersion.of_absent(path)
        except Denied as denial:
            # zarr-python asks for several metadata files, most of which do not exist.
            is_metadata = path.name in _METADATA_FILES
            if not (is_metadata and self._denies_absent_files):
                raise
            self._denials[path] = denial
            return FileVersion.of_absent(path)

    @functools.cached_property
    def _denies_absent_files(self) -> bool:
        """Whether the server answers "denied" for a file that does not exist.

        A bucket that may not be listed does. On any other server, a denial hides a real file.
        """
        try:
            FileVersion.of(self.root / "no-such-file")
        except Denied:
            return True
        except FileNotFoundError:
            return False
        return False

    def _raise_if_denied(self, path: str) -> None:
        """Where a needed node seems absent, a denial of its metadata is the better error."""
        denial = self._denials.get(self._metadata_path(path))
        if denial is not None:
            raise denial

    def _metadata_path(self, path: str) -> StorePath:
        file_name = "zarr.json" if self._zarr_format == 3 else ".zarray"
        return self.folder_of(path) / file_name

    def _open_node(self, path: str) -> Any:
        """Open an array or a group, or give an `Unreadable` for metadata that cannot be used."""
        options = {
            "store": self._store,
            "path": path,
            "mode": "r",
            "zarr_format": self._zarr_format,
        }
        try:
            return self._zarr.open_array(**options)
        except (FileNotFoundError, self._zarr.errors.NodeTypeValidationError):
            return self._zarr.open_group(**options, use_consolidated=False)  # that may be stale
        except (SpecError, json.JSONDecodeError):
            raise
        except (ValueError, KeyError, TypeError) as error:
            return Unreadable(f"{path} {self._explain_open_failure(path, error)}".lstrip())

    def _explain_open_failure(self, path: str, error: Exception) -> str:
        file_version = self.metadata_version(path)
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


def _is_absent(file_version: FileVersion) -> bool:
    return file_version.size < 0
