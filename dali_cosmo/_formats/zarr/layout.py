"""How a Zarr array's chunks are laid out in files."""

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
        """Either suffices: a new entry changes the time, and some file systems renumber inodes."""
        return self.inode == other.inode or self.changed == other.changed


class ChunkFiles(NamedTuple):
    """Where a Zarr array's chunks are: each in a file of its own, or several in a *shard*.

    A file's key is `start`, then its place in the grid of files, as in "/a.zarr/c/" + "3/0/1".
    The files are in the same store as the array's metadata.
    """

    start: str
    separator: str  # between the numbers of that place
    axes: tuple[int, ...]  # the array's axis for each of those numbers
    shard: tuple[int, ...] = ()  # how many chunks a file has, for each of those numbers
    index_is_last: bool = True  # or else a shard's index comes first
    index_has_checksum: bool = True
    folder: FolderId | None = None  # the array's own, if it is local
