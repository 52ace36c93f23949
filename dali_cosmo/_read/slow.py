"""Reads what the kernel cannot: arrays that need their format's library, and rare number types."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dali_cosmo._arrays import RANK, Array, address_of
from dali_cosmo._formats.formats import format_holding
from dali_cosmo._formats.stored_array import StoredArray
from dali_cosmo._formats.zarr.format import Zarr
from dali_cosmo._read.chunk_versions import ChunkVersions
from dali_cosmo._read.faults import Faults
from dali_cosmo._read.kernel.records import Patch
from dali_cosmo._read.planning.hyperslabs import Hyperslabs
from dali_cosmo._storage.failures import LIBRARY_ERRORS, Unreadable
from dali_cosmo._storage.open_files import OpenFiles
from dali_cosmo._storage.versions import FileVersion


class Gathered:
    """The values of some boxes of one array, end to end in memory."""

    def __init__(self, hyperslabs: Hyperslabs, array: StoredArray) -> None:
        self._boxes, self._array = hyperslabs, array
        sizes = hyperslabs["count"][:, ::-1].cumprod(1)[:, ::-1]
        self._starts, self._strides = (
            sizes[:, 0].cumsum() - sizes[:, 0],
            sizes // hyperslabs["count"],
        )
        self.values = np.empty(sizes[:, 0].sum(), array.dtype)

    def fill_by_kernel(self, read: Callable[[Hyperslabs, Array], Faults]) -> Faults:
        patches, apart = np.zeros(len(self._boxes), Patch.dtype), self._boxes.copy()
        patches["address"] = address_of(self.values) + self._starts * self.values.itemsize
        patches["strides"] = self._strides * self.values.itemsize
        apart["patch"], apart["fills"] = np.arange(len(apart)), range(RANK)
        apart["corner"], apart["repeats"] = 0, 1
        return read(apart, patches)

    def fill_by_library(self, read: Callable[[Sequence[range], Array], None]) -> Faults:
        faults: Faults = {}
        own, outs = slice(RANK - len(self._array.shape), None), self._starts[1:]
        for place, (hyperslab, out) in enumerate(
            zip(self._boxes, np.split(self.values, outs), strict=True)
        ):
            axes = zip(
                *(hyperslab[key][own].tolist() for key in ("start", "step", "count")), strict=True
            )
            cells = [range(at, at + (count - 1) * step + 1, step) for at, step, count in axes]
            try:
                read(cells, out.reshape(hyperslab["count"][own]))
            except (Unreadable, *LIBRARY_ERRORS) as error:
                faults[place] = error.with_traceback(None)
        return faults

    def convert(self, dtype: np.dtype[Any]) -> Faults:
        """Unpack and cast the values, with a fault for each box that does not fit the type."""
        packing = self._array.packing
        exact = packing.unpacked(self.values) if packing else self.values
        with np.errstate(all="ignore"):
            self.values = cast = exact.astype(dtype)
        if np.can_cast(exact.dtype, dtype):
            return {}
        is_lost = np.isinf(cast) & np.isfinite(exact) if dtype.kind == "f" else cast != exact
        strays = np.flatnonzero(is_lost)
        hyperslabs, firsts = np.unique(
            self._starts.searchsorted(strays, "right") - 1, return_index=True
        )
        return {
            hyperslab: Unreadable(f"holds {value}, which is no {dtype}. Choose another `dtype`.")
            for hyperslab, value in zip(hyperslabs.tolist(), exact[strays[firsts]], strict=True)
        }

    def hyperslabs(self) -> Hyperslabs:
        """The same boxes, in the array that `holders.flat` makes of the values."""
        hyperslabs = self._boxes.copy()
        hyperslabs["start"], hyperslabs["step"] = 0, self._strides
        hyperslabs["start"][:, -1] = self._starts
        return hyperslabs


class Libraries:
    """Reads through the formats' libraries, until it is stopped."""

    def __init__(self, files: OpenFiles, ledger: ChunkVersions) -> None:
        self._files, self._ledger, self.is_stopped = files, ledger, False

    def read(
        self, array: StoredArray, home: FileVersion, cells: Sequence[range], out: Array
    ) -> None:
        """`home` is the file that holds the bytes, or its copy."""
        kind, kept = format_holding(array), None
        if array.obstacle == "never written":
            self._ledger.note_unwritten(array)
        # An open virtual dataset never closes the source files it has read, so it is not kept open.
        if array.chunk_files:
            versions = self._ledger.versions_of(array)
            kept = self._files.kept(
                home, array.name, lambda: Zarr(array.path).held(array, versions)
            )
        elif array.is_self_contained:
            kept = self._files.kept(home, array.name, lambda: kind(home.path))
        with kind.lock:
            if self.is_stopped:  # checked under the lock, since the wait for it may take seconds
                raise Unreadable("the loader was closed.")
            with (
                contextlib.nullcontext(kept) if kept else contextlib.closing(kind(array.path)) as f
            ):
                f.read(array, cells, out)
