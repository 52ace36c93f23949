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


class Place(NamedTuple):
    """Where a window lies."""

    group: Group
    row: int
    corner: Sequence[int]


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
        # Indexing a stored box with `_to_window` gives it the window's axes, and the reverse.
        stored, window = form.stored_axes, form.window_axes
        self._to_window = (None,) * ("c" not in stored) + tuple(
            slice(None) if axis in window else 0 for axis in stored
        )
        self._to_stored = (0,) * ("c" not in stored) + tuple(
            slice(None) if axis in window else None for axis in stored
        )

    def read(self, place: Place, out: Array) -> None:
        pieces = [
            _Piece(storage, window, out[where][self._to_stored])
            for storage, window, where in self._boxes(place)
        ]
        if self.pieces == 1:
            for piece in pieces:
                self._read_piece(piece, place)
            return
        parts = -(-self.pieces // len(pieces))
        pieces = [part for piece in pieces for part in _split(piece, parts)]
        self.workers.map(lambda piece: self._read_piece(piece, place), pieces)

    def visit(self, place: Place, use: Callable[[Array], object]) -> bool:
        """Call `use` on the window where it lies, if it lies anywhere in one piece."""
        (storage, window, _), *others = self._boxes(place)
        if others or storage.dtype != self._form.window_dtype:
            return False
        try:
            return self._reader.visit(storage, window, lambda view: use(view[self._to_window]))
        except Unreadable as error:
            raise self._failure(storage, place, error) from None

    def _boxes(self, place: Place) -> Iterator[tuple[Storage, Window, tuple[slice, ...]]]:
        """Each stored box of the window, and where in the window it belongs."""
        form, axes = self._form, self._geometry.axes
        cells = {name: range(at, at + 1) for name, at in self._geometry.dropped.items()}
        cells["n"] = range(place.row, place.row + 1)
        where = {}
        boxes = itertools.product(*map(_stretches, axes, place.corner))
        for run, stretches in itertools.product(form.runs, boxes):
            for name, (stored, start) in zip(
                "c" + self._geometry.names, [(run.channels, run.place), *stretches], strict=True
            ):
                cells[name], where[name] = stored, slice(start, start + len(stored))
            yield (
                place.group.fields[form.name][run.dataset],
                tuple(cells[axis] for axis in form.stored_axes),
                tuple(where[axis] for axis in form.window_axes),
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


def _stretches(axis: Axis, corner: int) -> list[tuple[range, int]]:
    """The stored cells of a crop, each run with its place in the crop: two if it wraps around."""
    first = axis.cells[corner : corner + axis.crop]
    if len(first) == axis.crop:
        return [(first, 0)]
    return [(first, 0), (axis.cells[: axis.crop - len(first)], len(first))]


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
