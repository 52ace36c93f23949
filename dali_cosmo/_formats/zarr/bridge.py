"""Lets zarr-python read through our stores, with their retries and their guard against changes."""

import asyncio
from collections.abc import Callable, Iterable
from typing import Any

from zarr.abc import store as abstract

from dali_cosmo._formats.zarr.decoding import with_element_sizes
from dali_cosmo._storage.stamps import Stamp


class Bridge(abstract.Store):  # type: ignore[misc]
    supports_writes = supports_deletes = supports_listing = False

    def __init__(self, root: str, stamp_of: Callable[[str], Stamp | None]) -> None:
        super().__init__(read_only=True)
        self._root, self._stamp_of = root, stamp_of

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
        return await asyncio.to_thread(self._stamp_of, f"{self._root}/{key}") is not None

    def _bytes(self, key: str, wanted: Any) -> Any:
        if (stamp := self._stamp_of(f"{self._root}/{key}")) is None:
            return None
        if isinstance(wanted, abstract.SuffixByteRequest):
            return stamp.fetch(max(0, stamp.size - wanted.suffix), stamp.size)
        if isinstance(wanted, abstract.RangeByteRequest):
            return stamp.fetch(wanted.start, wanted.end)
        found = stamp.fetch(wanted.offset if wanted else 0, stamp.size)
        return with_element_sizes(found) if key.endswith(".zarray") else found

    def _refuse(self, *_: Any) -> Any:
        raise NotImplementedError("It only reads files.")

    set = delete = list = list_prefix = list_dir = _refuse
