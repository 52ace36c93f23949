"""A label's values as columns, whether they come from text, `.npy`, HDF5 or Zarr."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._errors import suggest
from dali_cosmo._formats.declaration import Declaration
from dali_cosmo._formats.packing import Packing
from dali_cosmo._storage.failures import Unreadable
from dali_cosmo._storage.stores.path import StorePath

Column = int | str  # a column's position, from 0, or its name


class ColumnSelection(NamedTuple):
    """What a label takes from a table."""

    axes: str | None = None  # the letters of the table's axes, if the spec gives them
    columns: tuple[Column, ...] | None = None  # None for all but the key
    as_words: bool = False  # whether the cells are taken as text, to be looked up in `classes`
    key: Column | None = None  # the column in which rows are looked up

    @property
    def is_by_name(self) -> bool:
        """Whether it names each of its columns, so that their order in a file does not matter."""
        if not self.columns:
            return False
        return all(isinstance(column, str) for column in self.columns)


class OmittedLine(NamedTuple):
    """A line of a text table that stands where a row could, but gives none."""

    row: int  # the index of the row that follows it
    line: int  # its number in the file
    is_comment: bool  # or else it is empty


class ColumnNames(NamedTuple):
    """The names of columns that are taken by position, to check that all files agree on them."""

    all: tuple[str, ...]
    taken: tuple[str, ...]

    @classmethod
    def of(cls, selection: ColumnSelection, names: Sequence[str]) -> "ColumnNames | None":
        """Record a table's names. None if it has none, or if all columns are taken by name."""
        if not names or selection.is_by_name:
            return None
        normalized = tuple(_normalize_name(name) for name in names)
        positions, _ = locate_columns(selection, names, len(names))
        return cls(normalized, tuple(normalized[position] for position in positions))


class Table(NamedTuple):
    """The values that a label takes from one file."""

    parts: list[Array]  # to be joined as columns; each keeps its own type
    axes: str | None  # the axes of each part, if they are known
    keys: Array | None = None  # the key column, as words
    declaration: Declaration | None = None
    is_packed: bool = False  # whether its attributes make it differ from the stored numbers
    holds_integers: bool = False  # whether it holds integers, even where it is float to hold a NaN
    column_names: ColumnNames | None = None
    omitted: tuple[OmittedLine, ...] = ()
    # A chunk file that Zarr lacks, and gave its fill value for
    absent_chunk: StorePath | None = None

    def unpack(self, packing: Packing | None) -> "Table":
        """Give the table with physical values in place of the stored numbers."""
        if packing is None:
            return self
        stores_integers = all(part.dtype.kind in "biu" for part in self.parts)
        return self._replace(
            parts=[_unpack_part(part, packing) for part in self.parts],
            is_packed=packing.is_declared,
            holds_integers=stores_integers and not packing.is_scaled,
        )


def _unpack_part(stored: Array, packing: Packing) -> Array:
    """Unpack one part. Its type matters: `keep` and `classes` are rounded to it, to be compared."""
    if packing.is_scaled:
        return packing.unpack(stored, is_decimal=True).astype(np.float64)
    values = stored.view(packing.value_type(stored.dtype))
    needs_nan = packing.is_missing(values).any() and not packing.keeps_missing
    if not needs_nan:
        return values
    with_nan = packing.unpack(stored, is_decimal=True)
    if stored.dtype.kind == "f":
        return with_nan.astype(stored.dtype)
    return with_nan  # a long double, which holds every integer


def select_columns(values: Array, selection: ColumnSelection) -> Table:
    """Take a label's columns from an array: a record's fields, or positions along its c axis."""
    if values.dtype.kind == "c":
        values = np.stack([values.real, values.imag], -1)
    names = values.dtype.names or ()
    axes = selection.axes
    if names:
        parts, keys = _take_columns([values[name] for name in names], names, selection)
        if axes is None and values.ndim == 1 and parts[0].ndim == 1:
            axes = "n"
    elif selection.columns is None and selection.key is None:
        parts = [values]
        keys = None
    else:
        columns = np.moveaxis(values, _find_column_axis(values, axes), 0)
        parts, keys = _take_columns(columns, names, selection)
        if axes:
            axes = axes.replace("c", "", 1)

    convert = _as_words if selection.as_words else _as_native_numbers
    parts = [convert(np.asarray(part)) for part in parts]
    if keys is not None:
        keys = _as_words(np.asarray(keys))
    return Table(parts, axes, keys, column_names=ColumnNames.of(selection, names))


def select_from_dataset(name: str, values: Array, selection: ColumnSelection) -> Table:
    """Call `select_columns`, and put the name of the dataset or attribute before any error."""
    try:
        return select_columns(values, selection)
    except Unreadable as error:
        raise Unreadable(f"{name} {error}".lstrip()) from None


def _find_column_axis(values: Array, axes: str | None) -> int:
    """Find the axis along which the columns lie: the last c, or without `axes` the last of all."""
    if axes is None and values.ndim:
        return -1
    if axes is not None and "c" in axes and len(axes) == values.ndim:
        return axes.rindex("c")
    raise Unreadable(f"has shape {values.shape}, with no columns. Check `axes` and `columns`.")


def _take_columns(
    columns: Sequence[Array] | Array, names: Sequence[str], selection: ColumnSelection
) -> tuple[list[Any], Any]:
    """Give the selected columns, and the key's column or None."""
    positions, key_position = locate_columns(selection, names, len(columns))
    parts = [columns[position] for position in positions]
    if key_position is None:
        return parts, None
    return parts, columns[key_position]


def locate_columns(
    selection: ColumnSelection, names: Sequence[str], count: int
) -> tuple[list[int], int | None]:
    """Find the positions of the selected columns among `count`, and that of the key or None."""
    key_position = None
    if selection.key is not None:
        key_position = _locate_column(selection.key, names, count)
    if selection.columns:
        positions = [_locate_column(column, names, count) for column in selection.columns]
    else:
        positions = [position for position in range(count) if position != key_position]
    if not positions:
        raise Unreadable("has no other column than its `key`. Name another table.")
    return positions, key_position


def _locate_column(column: Column, names: Sequence[str], count: int) -> int:
    if isinstance(column, int):
        if column >= count:
            raise Unreadable(f"has {count} columns, so no column {column}. They count from 0.")
        return column
    if not names:
        raise Unreadable(
            f"names no columns, so has no {column!r}. Give `columns` as numbers, or a header with "
            f"one name for each of its {count} columns."
        )
    positions = find_columns_named(column, names)
    if not positions:
        raise Unreadable(f"has no column {column!r}. {suggest(column, names)}")
    if len(positions) > 1:
        raise Unreadable(f"has several columns called {column!r}. Give it as a number.")
    return positions[0]


def find_columns_named(wanted: str, names: Sequence[str]) -> list[int]:
    """Find the columns of exactly this name, or else those that differ in letter case or a #."""
    exact = [position for position, name in enumerate(names) if name == wanted]
    if exact:
        return exact
    wanted = _normalize_name(wanted)
    return [position for position, name in enumerate(names) if _normalize_name(name) == wanted]


def _normalize_name(name: str) -> str:
    return name.lstrip("# ").casefold()


def _as_native_numbers(values: Array) -> Array:
    """Give the values in this machine's byte order, or raise if they are not numbers."""
    if values.dtype.kind in "mM":
        raise Unreadable(f"holds {values.dtype}, not numbers. Store it with CF's `units` instead.")
    if values.dtype.kind not in "biuf":
        raise Unreadable(
            f"holds {values.ravel()[:1].tolist()!r:.60}, not numbers. Choose other `columns`, or "
            "list its words in `classes`."
        )
    return values.astype(values.dtype.newbyteorder("=").str, copy=False)


def _as_words(values: Array) -> Array:
    """Give the values as text, without the spaces that pad a Fortran string."""
    if values.dtype.kind == "f":
        values = values.astype(str)  # as a Python float, a float32 of 0.1 would gain digits
    words = []
    for cell in values.ravel().tolist():
        text = cell.decode() if isinstance(cell, bytes) else str(cell)
        words.append(text.strip())
    return np.array(words, str).reshape(values.shape)
