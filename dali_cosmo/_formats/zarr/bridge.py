"""Lets zarr-python read through our stores, with their retries and their guard against changes."""

import asyncio
from collections.abc import Callable, Iterable
from typing import Any

from zarr.abc import store as zarr_store

from dali_cosmo._arrays import Array
from dali_cosmo._formats.zarr.decoding import correct_shuffle_size
from dali_cosmo._storage.stores.path import StorePath
from dali_cosmo._storage.versions import FileVersion


class Bridge(zarr_store.Store):  # type: ignore[misc]
    """A read-only store for zarr-python, whose keys are the paths of files below `root`."""

    supports_writes = False
    supports_deletes = False
    supports_listing = False

    def __init__(
        self, root: StorePath, version_of: Callable[[StorePath], FileVersion | None]
    ) -> None:
        """`version_of` gives the version in which a file is to be read, or None if it is absent."""
        super().__init__(read_only=True)
        self._root = root
        self._version_of = version_of

    def __eq__(self, other: object) -> bool:
        return self is other

    def __repr__(self) -> str:
        return str(self._root)  # for zarr-python's error messages

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        content = await asyncio.to_thread(self._fetch, key, byte_range)
        if content is None:
            return None
        return prototype.buffer.from_array_like(content)

    async def get_partial_values(self, prototype: Any, key_ranges: Iterable[Any]) -> list[Any]:
        return [await self.get(key, prototype, byte_range) for key, byte_range in key_ranges]

    async def exists(self, key: str) -> bool:
        file_version = await asyncio.to_thread(self._version_of, self._root / key.lstrip("/"))
        return file_version is not None

    def _fetch(self, key: str, byte_range: Any) -> Array | None:
        """Fetch a file, or the range of it that zarr-python asks for. None if it is absent."""
        file_version = self._version_of(self._root / key.lstrip("/"))
        if file_version is None:
            return None
        size = file_version.size
        if isinstance(byte_range, zarr_store.SuffixByteRequest):
            return file_version.fetch(max(0, size - byte_range.suffix), size)
        if isinstance(byte_range, zarr_store.RangeByteRequest):
            return file_version.fetch(byte_range.start, byte_range.end)
        start = byte_range.offset if byte_range else 0
        content = file_version.fetch(start, size)
        if key.endswith(".zarray"):
            return correct_shuffle_size(content)
        return content

    def _refuse(self, *_: Any) -> Any:
        raise NotImplementedError("It only reads files.")

    # zarr-python requires every store to have these methods.
    set = _refuse
    delete = _refuse
    list = _refuse
    list_prefix = _refuse
    list_dir = _refuse
