"""Where a Zarr array's chunks are."""

import os
from typing import NamedTuple


class FolderId(NamedTuple):
    """Tells a folder from a copy of it, even one made of hard links."""

    inode: int
    changed: int

    @classmethod
    def of(cls, path: str) -> "FolderId":
        status = os.stat(path)
        return cls(status.st_ino, status.st_ctime_ns)

    def is_same(self, other: "FolderId") -> bool:
        """A new entry changes its time, and some file systems renumber their inodes."""
        return self.inode == other.inode or self.changed == other.changed


class ChunkFiles(NamedTuple):
    """Where a Zarr array's chunks are: each in a file of its own, or several in a *shard*."""

    start: str  # of each file's path, which the file's place in the grid follows
    separator: str
    axes: tuple[int, ...]  # the array's axis for each number of that place
    shard: tuple[int, ...] = ()  # the chunks in one, for each of those numbers
    index_is_last: bool = True
    index_has_checksum: bool = True
    folder: FolderId | None = None  # the array's own, if it is local
