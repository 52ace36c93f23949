"""A label's values as columns, whether they come from text, `.npy` or HDF5."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._errors import suggest
from dali_cosmo._formats.declaration import Declaration
from dali_cosmo._formats.packing import Packing
from dali_cosmo._storage.failures import Unreadable

Column = int | str


class Selection(NamedTuple):
    """What a label takes from a table."""

    axes: str | None = None
    columns: tuple[Column, ...] | None = None
    as_words: bool = False
    key: Column | None = None  # the column in which rows are looked up


class Omitted(NamedTuple):
    """A line of a text table that stands where a row could, but gives none."""

    row: int  # the one that follows it
    line: int
    is_comment: bool  # or else it is empty


class ColumnNames(NamedTuple):
    all: tuple[str, ...]
    taken: tuple[str, ...]

    @classmethod
    def of(cls, selection: Selection, names: Sequence[str]) -> "ColumnNames | None":
        """None unless the table has names, and some columns are taken by their places."""
        if not names or all(isinstance(each, str) for each in selection.columns or [0]):
            return None
        plain = tuple(map(_plain, names))
        return cls(plain, tuple(taken(selection, names, plain)[0]))


class Table(NamedTuple):
    parts: list[Array]  # to be joined as columns; each keeps its own type
    axes: str | None  # the axes of each part, if they are known
    keys: Array | None = None  # the key column, as words
    declared: Declaration | None = None
    is_packed: bool = False  # whether its attributes make it differ from the stored numbers
    is_whole: bool = False  # whether it holds integers, even where it is float to hold a NaN
    column_names: ColumnNames | None = None
    omitted: tuple[Omitted, ...] = ()
    absent_chunk: str | None = None  # a file that Zarr lacks, and has given its fill value for

    def unpacked(self, packing: Packing | None) -> "Table":
        if packing is None:
            return self
        parts, is_scaled = [], packing[:2] != (1, 0)
        for part in self.parts:
            values = part.view(packing.type_of(part.dtype))
            if is_scaled or (packing.is_missing(values).any() and not packing.keeps_missing):
                values = packing.unpacked(part, is_decimal=True)
                # `keep` and `classes` are rounded to this type before they are compared.
                if is_scaled or part.dtype.kind == "f":
                    values = values.astype(np.float64 if is_scaled else part.dtype)
            parts.append(values)
        is_whole = not is_scaled and all(part.dtype.kind in "biu" for part in self.parts)
        return self._replace(parts=parts, is_packed=packing.is_declared, is_whole=is_whole)


def selected(values: Array, selection: Selection) -> Table:
    axes, columns, as_words, key = selection
    if values.dtype.kind == "c":
        values = np.stack([values.real, values.imag], -1)
    if names := values.dtype.names:
        parts, keys = taken(selection, names, [values[name] for name in names])
        axes = "n" if axes is None and values.ndim == 1 and parts[0].ndim == 1 else axes
    elif columns is None and key is None:
        parts, keys = [values], None
    else:
        has_columns = "c" in axes and len(axes) == values.ndim if axes is not None else values.ndim
        if not has_columns:
            raise Unreadable(
                f"has shape {values.shape}, with no columns. Check `axes` and `columns`."
            )
        by_column = np.moveaxis(values, axes.rindex("c") if axes else -1, 0)
        parts, keys = taken(selection, (), by_column)
        axes = axes and axes.replace("c", "", 1)
    parts = [(_words if as_words else _numbers)(np.asarray(part)) for part in parts]
    keys = None if keys is None else _words(np.asarray(keys))
    return Table(parts, axes, keys, column_names=ColumnNames.of(selection, names or ()))


def taken(selection: Selection, names: Sequence[str], columns: Any) -> tuple[list[Any], Any]:
    """The columns that are wanted, by default all but the key; and the key's column, or None."""
    count = len(columns)
    key = None if selection.key is None else _place_of(selection.key, names, count)
    wanted = selection.columns or [place for place in range(count) if place != key]
    if not wanted:
        raise Unreadable("has no other column than its `key`. Name another table.")
    parts = [columns[_place_of(column, names, count)] for column in wanted]
    return parts, None if key is None else columns[key]


def places_named(column: str, names: Sequence[str]) -> list[int]:
    """The columns of exactly this name, or else those that differ in letter case or a #."""
    exact = [place for place, name in enumerate(names) if name == column]
    return exact or [at for at, name in enumerate(names) if _plain(name) == _plain(column)]


def _plain(name: str) -> str:
    return name.lstrip("# ").casefold()


def _place_of(column: Column, names: Sequence[str], count: int) -> int:
    if isinstance(column, int):
        if column >= count:
            raise Unreadable(f"has {count} columns, so no column {column}. They count from 0.")
        return column
    if not names:
        raise Unreadable(
            f"names no columns, so has no {column!r}. Give `columns` as numbers, or a header with "
            f"one name for each of its {count} columns."
        )
    if not (places := places_named(column, names)):
        raise Unreadable(f"has no column {column!r}. {suggest(column, names)}")
    if places[1:]:
        raise Unreadable(f"has several columns called {column!r}. Give it as a number.")
    return places[0]


def _numbers(values: Array) -> Array:
    if values.dtype.kind in "mM":
        raise Unreadable(f"holds {values.dtype}, not numbers. Store it with CF's `units` instead.")
    if values.dtype.kind not in "biuf":
        raise Unreadable(
            f"holds {values.ravel()[:1].tolist()!r:.60}, not numbers. Choose other `columns`, or "
            "list its words in `classes`."
        )
    return values.astype(values.dtype.newbyteorder("=").str, copy=False)


def _words(values: Array) -> Array:
    """The values as text, without the spaces that pad a Fortran string."""
    cells = (values.astype(str) if values.dtype.kind == "f" else values).ravel().tolist()
    words = [(cell.decode() if isinstance(cell, bytes) else str(cell)).strip() for cell in cells]
    return np.array(words, str).reshape(values.shape)
