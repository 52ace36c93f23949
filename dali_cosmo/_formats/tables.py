"""A label's values as columns, whether they come from text, `.npy` or HDF5."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._errors import suggest
from dali_cosmo._formats.files import Unreadable

Column = int | str


class Selection(NamedTuple):
    """What a label takes from a table."""

    axes: str | None = None
    columns: tuple[Column, ...] | None = None
    as_words: bool = False


class Table(NamedTuple):
    parts: list[Array]  # to be joined as columns; each keeps its own type
    axes: str | None  # the axes of each part, if they are known


def selected(values: Array, selection: Selection) -> Table:
    axes, columns, as_words = selection
    if names := values.dtype.names:
        parts = [values[names[at]] for at in places_of(columns, names, len(names))]
        axes = "n" if axes is None and values.ndim == 1 and parts[0].ndim == 1 else axes
    elif columns is None:
        parts = [values]
    else:
        has_columns = "c" in axes and len(axes) == values.ndim if axes is not None else values.ndim
        if not has_columns:
            raise Unreadable(
                f"has shape {values.shape}, with no columns. Check `axes` and `columns`."
            )
        by_column = np.moveaxis(values, axes.rindex("c") if axes else -1, 0)
        parts = [np.asarray(by_column[at]) for at in places_of(columns, (), len(by_column))]
        axes = axes and axes.replace("c", "", 1)
    return Table([_words(part) if as_words else _numbers(part) for part in parts], axes)


def places_of(columns: Sequence[Column] | None, names: Sequence[str], count: int) -> list[int]:
    for column in columns or ():
        if isinstance(column, int) and column >= count:
            raise Unreadable(f"has {count} columns, so no column {column}. They count from 0.")
        if isinstance(column, str) and not names:
            raise Unreadable(f"names no columns, so has no {column!r}. Give `columns` as numbers.")
        if isinstance(column, str) and column not in names:
            raise Unreadable(f"has no column {column!r}. {suggest(column, names)}")
        if isinstance(column, str) and names.count(column) > 1:
            raise Unreadable(f"has several columns called {column!r}. Give it as a number.")
    return [c if isinstance(c, int) else names.index(c) for c in columns or range(count)]


def _numbers(values: Array) -> Array:
    if values.dtype.kind not in "biuf":
        raise Unreadable(
            f"holds {values.ravel()[:1].tolist()!r:.60}, not numbers. Choose other `columns`, or "
            "list its words in `classes`."
        )
    return values.astype(values.dtype.newbyteorder("=").str, copy=False)


def _words(values: Array) -> Array:
    """The values as text, without the spaces that pad a Fortran string."""
    cells = values.ravel().tolist()
    words = [(cell.decode() if isinstance(cell, bytes) else str(cell)).strip() for cell in cells]
    return np.array(words, str).reshape(values.shape)
