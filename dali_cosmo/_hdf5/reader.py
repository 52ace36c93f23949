"""Reads a window of any dataset: picks the route and the cache, and checks the files."""

import contextlib
import os
from collections.abc import Callable, Iterable

import numpy as np

from dali_cosmo._hdf5 import contiguous, through_h5py
from dali_cosmo._hdf5.chunked import ChunkReader
from dali_cosmo._hdf5.disk_cache import DiskCache
from dali_cosmo._hdf5.files import H5PY_ERRORS, Stamp, Unreadable, explained, with_retries
from dali_cosmo._hdf5.handles import Handles, RawFile
from dali_cosmo._hdf5.ram_cache import RamCache
from dali_cosmo._hdf5.storage import Storage, Window
from dali_cosmo._native.memory import Array, copy

Use = Callable[[Array], object]


class Reader:
    """Safe to use from many threads. Every failure is an `Unreadable`."""

    def __init__(
        self,
        storages: Iterable[Storage] = (),
        cache: str | None = None,
        mmap: bool | None = None,
    ) -> None:
        self._mmap = mmap
        self._handles = Handles()
        self._chunks = ChunkReader()
        self._ram = RamCache(storages) if cache == "ram" else None
        self._disk = DiskCache(os.path.expanduser(cache)) if cache not in (None, "ram") else None

    def read(self, storage: Storage, window: Window, out: Array) -> None:
        """Fill `out`, which has the window's shape, any strides and any number type."""
        if not self.visit(storage, window, lambda view: copy(out, view)):
            self._read_file(storage, window, out)

    def has_views(self, storage: Storage) -> bool:
        """Whether `visit` is worth trying."""
        return self._ram is not None or storage.route.name == "contiguous"

    def visit(self, storage: Storage, window: Window, use: Use) -> bool:
        """Call `use` on a view of the window, if one can be had without copying."""
        _require_inside(storage, window)
        if ram := self._ram:
            # A damaged chunk in a block must not take the block's other samples with it.
            with contextlib.suppress(Unreadable):
                if (view := ram.view(storage, window, self._read_file)) is not None:
                    self._guarded(storage, lambda _: True)
                    use(view)
                    return True
        if storage.route.name != "contiguous":
            return False
        return self._guarded(storage, lambda stamp: self._visit_file(stamp, storage, window, use))

    def close(self) -> None:
        if self._disk:
            self._disk.close()
        self._ram = None
        self._chunks = ChunkReader()
        self._handles.clear()

    def _guarded(self, storage: Storage, action: Callable[[Stamp], bool]) -> bool:
        """Run `action` on the file that holds the bytes, or on its local copy."""
        source = storage.stamps[0]

        def attempt() -> bool:
            for stamp in storage.stamps:
                stamp.check()
            can_use_copy = storage.is_self_contained or storage.route.name != "h5py"
            if self._disk and can_use_copy and (local := self._disk.copy_of(source)):
                try:
                    local.check()
                    return action(local)
                except (Unreadable, OSError):
                    self._disk.forget(source)
            return action(source)

        try:
            return with_retries(attempt, self._handles.clear)
        except OSError as error:
            raise Unreadable(explained(error)) from None

    def _raw(self, stamp: Stamp) -> RawFile:
        return self._handles.get((stamp, None), lambda: RawFile(stamp, self._mmap))

    def _visit_file(self, stamp: Stamp, storage: Storage, window: Window, use: Use) -> bool:
        file = self._raw(stamp)
        if file.mapped is None:
            return False
        contiguous.ask_to_read_ahead(file, storage, window)
        use(contiguous.view_in(file.mapped, storage.offset, storage, window))
        file.check()  # a file cut within its last page reads as zeros, with no signal
        return True

    def _read_file(self, storage: Storage, window: Window, out: Array) -> None:
        if out.shape != tuple(len(cells) for cells in window):
            raise ValueError(f"{out.shape} is not the shape of {window}")

        def action(stamp: Stamp) -> bool:
            try:
                if storage.route.name == "h5py":
                    self._read_through_h5py(stamp, storage, window, out)
                else:
                    self._read_directly(self._raw(stamp), storage, window, out)
            except OSError:
                raise
            except H5PY_ERRORS as error:
                raise Unreadable(explained(error)) from error
            return True

        self._guarded(storage, action)

    def _read_directly(self, file: RawFile, storage: Storage, window: Window, out: Array) -> None:
        stored = out if out.dtype == storage.dtype else np.empty(out.shape, storage.dtype)
        if storage.route.name == "chunked":
            self._chunks.read(file, storage, window, stored)
        else:
            contiguous.read(file, storage, window, stored)
        file.check()
        if stored is not out:
            copy(out, stored)

    def _read_through_h5py(
        self, stamp: Stamp, storage: Storage, window: Window, out: Array
    ) -> None:
        is_copy = stamp != storage.stamps[0]
        values = through_h5py.read(self._handles, stamp, storage, window)
        for used in [stamp] if is_copy else storage.stamps:
            used.check()  # HDF5 reads zeros from a file that was cut short
        copy(out, values)


def _require_inside(storage: Storage, window: Window) -> None:
    """The kernels rely on this."""
    for cells, size in zip(window, storage.shape, strict=True):
        if not (cells and cells.step > 0 and cells[0] >= 0 and cells[-1] < size):
            raise ValueError(f"{window} is not a window of {storage.shape}")
