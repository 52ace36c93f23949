"""Reads one field's window of one sample, in as many pieces as threads can use."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from dali_cosmo._catalog.catalog import location
from dali_cosmo._catalog.field import FieldForm
from dali_cosmo._catalog.geometry import Axis, Geometry
from dali_cosmo._catalog.scan import Group
from dali_cosmo._errors import DataError
from dali_cosmo._feed.workers import Workers
from dali_cosmo._hdf5.files import Unreadable
from dali_cosmo._hdf5.reader import Reader
from dali_cosmo._hdf5.storage import Storage, Window
from dali_cosmo._native.memory import Array

_LEAST_PIECE_BYTES = 2**19
_BAND_BYTES = 2**21


class Place(NamedTuple):
    """Where a window lies."""

    group: Group
    row: int
    corner: Sequence[int]


_Box = tuple[Storage, Window, tuple[slice, ...]]


class _Piece(NamedTuple):
    storage: Storage
    window: Window
    out: Array


class WindowReader:
    """`max_pieces` is how many threads one sample should keep busy."""

    def __init__(
        self, form: FieldForm, geometry: Geometry, reader: Reader, workers: Workers, max_pieces: int
    ) -> None:
        self._form, self._geometry, self._reader, self.workers = form, geometry, reader, workers
        sizes = {"c": form.window_channels, **{axis.name: axis.crop for axis in geometry.axes}}
        self.shape = tuple(sizes[axis] for axis in form.window_axes)
        self.nbytes = math.prod(self.shape) * form.window_dtype.itemsize
        self.pieces = max(1, min(max_pieces, self.nbytes // _LEAST_PIECE_BYTES))
        self.band_axis = int(form.window_axes.startswith("c"))
        self._dropped = {name: range(at, at + 1) for name, at in geometry.dropped.items()}
        # Indexing a stored box with `_to_window` gives it the window's axes, and the reverse.
        stored, window = form.stored_axes, form.window_axes
        self._to_window = (None,) * ("c" not in stored) + tuple(
            slice(None) if axis in window else 0 for axis in stored
        )
        self._to_stored = (0,) * ("c" not in stored) + tuple(
            slice(None) if axis in window else None for axis in stored
        )

    def read(self, place: Place, out: Array, band: range | None = None) -> None:
        """Read the window, or on this thread alone one band of it."""
        pieces = [
            _Piece(storage, window, out[where][self._to_stored])
            for storage, window, where in self._boxes(place, band)
        ]
        if self.pieces == 1 or band:
            for piece in pieces:
                self._read_piece(piece, place)
            return
        parts = -(-self.pieces // len(pieces))
        pieces = [part for piece in pieces for part in _split(piece, parts)]
        self.workers.map(lambda piece: self._read_piece(piece, place), pieces)

    def visit(self, place: Place, use: Callable[[Array], object]) -> bool:
        """Call `use` on the window where it lies, if it lies anywhere in one piece."""
        storage = self._first_storage(place)
        if not self._reader.has_views(storage) or storage.dtype != self._form.window_dtype:
            return False
        (_, window, _), *others = self._boxes(place, None)
        try:
            return not others and self._reader.visit(
                storage, window, lambda view: use(view[self._to_window])
            )
        except Unreadable as error:
            raise self._failure(storage, place, error) from None

    def bands(self, place: Place) -> list[range]:
        """The window's slowest spatial axis, cut between chunks into parts that fit the cache."""
        storage, name = self._first_storage(place), self._form.window_axes[self.band_axis]
        if self.nbytes < 2 * _BAND_BYTES or storage.route.name == "h5py":
            return []
        number = self._geometry.names.index(name)
        axis, corner = self._geometry.axes[number], place.corner[number]
        chunk = storage.chunks[self._form.stored_axes.index(name)] if storage.chunks else 1
        thickness = axis.cells.step * axis.crop * _BAND_BYTES // self.nbytes
        thickness = max(1, thickness // chunk) * chunk
        cells = (np.arange(axis.crop) + corner) % len(
            axis.cells
        ) * axis.cells.step + axis.cells.start
        cuts = np.flatnonzero(np.diff(cells // thickness)) + 1
        return list(itertools.starmap(range, itertools.pairwise([0, *cuts.tolist(), axis.crop])))

    def _first_storage(self, place: Place) -> Storage:
        return place.group.fields[self._form.name][self._form.runs[0].dataset]

    def _boxes(self, place: Place, band: range | None) -> Iterator[_Box]:
        """Each stored box of the window or band, and where in that it belongs."""
        form, storages = self._form, place.group.fields[self._form.name]
        cells = {**self._dropped, "n": range(place.row, place.row + 1)}
        where: dict[str, slice] = {}
        banded = form.window_axes[self.band_axis]
        per_axis = [
            _stretches(axis, corner, band if band and axis.name == banded else range(axis.crop))
            for axis, corner in zip(self._geometry.axes, place.corner, strict=True)
        ]
        for stretches in itertools.product(*per_axis):
            for name, stored, part in stretches:
                cells[name], where[name] = stored, part
            for dataset, channels, start in form.runs:
                cells["c"], where["c"] = channels, slice(start, start + len(channels))
                yield (
                    storages[dataset],
                    tuple([cells[a] for a in form.stored_axes]),
                    tuple([where[a] for a in form.window_axes]),
                )

    def _read_piece(self, piece: _Piece, place: Place) -> None:
        storage, window, out = piece
        try:
            if out.dtype.kind == "f" or np.can_cast(storage.dtype, out.dtype):
                self._reader.read(storage, window, out)
            else:
                stored = np.empty(out.shape, storage.dtype)
                self._reader.read(storage, window, stored)
                _narrow(out, stored)
        except Unreadable as error:
            raise self._failure(storage, place, error) from None

    def _failure(self, storage: Storage, place: Place, error: Unreadable) -> DataError:
        return DataError(f"{location(storage, self._form, place.row)}: {error}")


def _stretches(axis: Axis, corner: int, part: range) -> list[tuple[str, range, slice]]:
    """The stored cells of part of a crop, and their place in that part: two runs if it wraps."""
    start = (corner + part.start) % len(axis.cells)
    first = axis.cells[start : start + len(part)]
    stretches = [(axis.name, first, slice(len(first)))]
    if len(first) < len(part):
        stretches.append((axis.name, axis.cells[: len(part) - len(first)], slice(len(first), None)))
    return stretches


def _narrow(out: Array, values: Array) -> None:
    with np.errstate(invalid="ignore"):
        out[...] = values
    if (strays := values[out != values]).size:
        raise Unreadable(f"holds {strays[0]}, which is no {out.dtype}. Choose another `dtype`.")


def _split(piece: _Piece, parts: int) -> list[_Piece]:
    """Cut along the slowest axes, and only between chunks, so that none is decoded twice."""
    storage, window, out = piece
    for axis, cells in enumerate(window if parts > 1 else ()):
        size = storage.chunks[axis] if storage.route.name == "chunked" else 1
        starts = np.unique(np.array(cells) // size, return_index=True)[1]
        if len(starts) > 1:
            count = min(parts, len(starts))
            cuts = [*starts[np.arange(count) * len(starts) // count].tolist(), len(cells)]
            smaller = (
                _Piece(
                    storage,
                    (*window[:axis], cells[start:stop], *window[axis + 1 :]),
                    out[(slice(None),) * axis + (slice(start, stop),)],
                )
                for start, stop in itertools.pairwise(cuts)
            )
            return [part for each in smaller for part in _split(each, -(-parts // count))]
    return [piece]
