"""Lets zarr-python read through our stores, with their retries and their guard against changes."""

import asyncio
from collections.abc import Callable, Iterable
from typing import Any

from zarr.abc import store as abstract

from dali_cosmo._formats.zarr.decoding import with_element_sizes
from dali_cosmo._storage.versions import FileVersion


class Bridge(abstract.Store):  # type: ignore[misc]
    supports_writes = supports_deletes = supports_listing = False

    def __init__(self, root: str, version_of: Callable[[str], FileVersion | None]) -> None:
        super().__init__(read_only=True)
        self._root, self._version_of = root, version_of

    def __eq__(self, other: object) -> bool:
        return self is other

    def __repr__(self) -> str:
        return self._root

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        found = await asyncio.to_thread(self._bytes, key, byte_range)
        return None if found is None else prototype.buffer.from_array_like(found)

    async def get_partial_values(self, prototype: Any, key_ranges: Iterable[Any]) -> list[Any]:
        return [await self.get(key, prototype, wanted) for key, wanted in key_ranges]

    async def exists(self, key: str) -> bool:
        return await asyncio.to_thread(self._version_of, f"{self._root}/{key}") is not None

    def _bytes(self, key: str, wanted: Any) -> Any:
        if (file_version := self._version_of(f"{self._root}/{key}")) is None:
            return None
        if isinstance(wanted, abstract.SuffixByteRequest):
            return file_version.fetch(max(0, file_version.size - wanted.suffix), file_version.size)
        if isinstance(wanted, abstract.RangeByteRequest):
            return file_version.fetch(wanted.start, wanted.end)
        found = file_version.fetch(wanted.offset if wanted else 0, file_version.size)
        return with_element_sizes(found) if key.endswith(".zarray") else found

    def _refuse(self, *_: Any) -> Any:
        raise NotImplementedError("It only reads files.")

    set = delete = list = list_prefix = list_dir = _refuse
