"""Finds samples that were never written, as when the program that wrote a file was stopped.

HDF5 gives the dataset's fill value for them, usually 0, which looks like data. Masks are
passed over, since an empty one is often left unwritten on purpose.
"""

import contextlib
import itertools
from collections.abc import Iterator

import numpy as np

from dali_cosmo._arrays import Array, integers
from dali_cosmo._catalog.catalog import Catalog
from dali_cosmo._catalog.field import Field
from dali_cosmo._formats.chunk_table import chunk_table
from dali_cosmo._formats.stored_array import StoredArray
from dali_cosmo._read.reader import Reader
from dali_cosmo._read.routes import route_of
from dali_cosmo._storage.failures import LIBRARY_ERRORS, Unreadable


def samples(catalog: Catalog) -> dict[int, str]:
    found: dict[int, str] = {}
    ends, reader = catalog.trajectories_per_group().cumsum().tolist(), Reader(catalog.arrays)
    for field in (each for each in catalog.fields.values() if each.dtype.kind == "f"):
        datasets = field.cutout.datasets
        for (group, span), dataset in itertools.product(
            enumerate(itertools.pairwise([0, *ends])), datasets
        ):
            with contextlib.suppress(Unreadable, *LIBRARY_ERRORS):  # such samples are listed anyway
                for index, cause in _in_dataset(
                    catalog, reader, field, dataset, group, range(*span)
                ):
                    found.setdefault(
                        index, f"{catalog.locate(index, (field.cutout.stored, dataset))}: {cause}."
                    )
    reader.close()
    return found


def _in_dataset(
    catalog: Catalog, reader: Reader, field: Field, dataset: int, group: int, trajectories: range
) -> Iterator[tuple[int, str]]:
    number, axes = (
        int(field.cutout.stored.arrays[group, dataset]),
        field.cutout.stored.forms[dataset].axes,
    )
    array = catalog.arrays[number]
    absent = _absent(array, axes, field)
    # A row that shares its chunks with a written one leaves no hole in the chunk table.
    shares_chunks = "n" in axes and array.chunks and array.chunks[axes.index("n")] > 1
    chunk = dict(zip(axes, array.chunks or array.shape, strict=True))
    for trajectory in trajectories if absent.any() or shares_chunks else ():
        row, own = int(catalog.row[trajectory]), integers(catalog.samples_of(trajectory))
        taken = time.taken if (time := field.geometry.time) else [0]
        frames = catalog.timeline.stored(group, np.add.outer(catalog.windows_of(own)[1], taken))
        by_frame = absent[row // chunk["n"] if "n" in axes else 0]
        lacking = by_frame[frames // chunk["t"] if "t" in axes else frames * 0].any(1)
        yield from ((index, "some of it was never written") for index in own[lacking].tolist())
        if shares_chunks and not lacking.all() and _is_all_fill(reader, number, axes, row):
            cause = "holds only the dataset's fill value, so it may never have been written"
            yield from ((index, cause) for index in own.tolist())


def _absent(array: StoredArray, axes: str, field: Field) -> Array:
    """For each chunk along n and t: whether a chunk inside the region is missing."""
    if route_of(array).name != "chunked":
        counts = dict(zip(axes, array.grid if array.chunks else (), strict=False))
        return np.full((counts.get("n", 1), counts.get("t", 1)), array.obstacle == "never written")
    absent = (chunk_table(array)[:, 0] == 0).reshape(array.grid)
    cells = {axis.name: axis.cells for axis in field.geometry.space}
    cells |= {name: range(at, at + 1) for name, at in field.geometry.dropped.items()}
    for place, name in enumerate(axes):
        if name in cells and array.shape[place] > 1:
            absent = absent.take(np.unique(integers(cells[name]) // array.chunks[place]), place)
    absent = absent.any(tuple(place for place, name in enumerate(axes) if name not in "nt"))
    kept = "".join(name for name in axes if name in "nt")
    absent = absent.T if kept == "tn" else absent
    return np.asarray(absent.reshape(len(absent) if "n" in kept else 1, -1))


def _is_all_fill(reader: Reader, number: int, axes: str, row: int) -> bool:
    array = reader.arrays[number]
    fill = np.frombuffer(bytes.fromhex(array.fill), array.dtype)
    for sizes in (array.chunks, array.shape):  # most rows differ in their first chunk
        cells = [range(min(pair)) for pair in zip(sizes, array.shape, strict=True)]
        cells[axes.index("n")] = range(row, row + 1)
        reader.read_cells(number, cells, values := np.empty(list(map(len, cells)), array.dtype))
        if (values != fill).any():
            return False
    return True
