"""Finds samples that were never written, as when the program that wrote a file was stopped.

HDF5 gives the dataset's fill value for them, usually 0, which looks like data. Masks are
passed over, since an empty one is often left unwritten on purpose.
"""

import contextlib
import itertools
from collections.abc import Iterator, Mapping

import numpy as np

from dali_cosmo._arrays import Array, integers
from dali_cosmo._catalog.catalog import Catalog
from dali_cosmo._catalog.fields.field import Field
from dali_cosmo._formats.chunk_table import chunk_table
from dali_cosmo._formats.stored_array import StoredArray
from dali_cosmo._read.chunk_versions import count_files, written_files
from dali_cosmo._read.reader import Reader
from dali_cosmo._read.routes import route_of
from dali_cosmo._storage.failures import LIBRARY_ERRORS, Unreadable


def samples(catalog: Catalog) -> dict[int, str]:
    found: dict[int, str] = {}
    reader = Reader(catalog.arrays)
    by_group = [own.tolist() for own in catalog.trajectories_by_group()]
    for field in (each for each in catalog.fields.values() if each.dtype.kind == "f"):
        datasets = field.cutout.datasets
        for (group, trajectories), dataset in itertools.product(enumerate(by_group), datasets):
            with contextlib.suppress(Unreadable, *LIBRARY_ERRORS):  # such samples are listed anyway
                for index, cause in _in_dataset(
                    catalog, reader, field, dataset, group, trajectories
                ):
                    found.setdefault(
                        index, f"{catalog.locate(index, (field.cutout.stored, dataset))}: {cause}."
                    )
    reader.close()
    return found


def chunk_files(catalog: Catalog) -> Iterator[str]:
    """Zarr leaves out a chunk that holds only the fill value, so its absence need be no fault."""
    for field in (each for each in catalog.fields.values() if each.dtype.kind == "f"):
        arrays = {
            a.key: a
            for own in catalog.arrays_of(field.cutout)
            for a in own.with_sources()
            if a.chunk_files
        }
        for array in arrays.values():
            if (found := written_files(array)) is not None and len(found) < count_files(array):
                yield (
                    f"{array.path}: {array.name} lacks {count_files(array) - len(found):,} of the "
                    f"{count_files(array):,} files for its chunks, which read as its fill value. "
                    "If its writer was stopped, write it again."
                )
                break


def _in_dataset(
    catalog: Catalog,
    reader: Reader,
    field: Field,
    dataset: int,
    group: int,
    trajectories: list[int],
) -> Iterator[tuple[int, str]]:
    number, axes = (
        int(field.cutout.stored.arrays[group, dataset]),
        field.cutout.stored.forms[dataset].axes,
    )
    array = catalog.arrays[number]
    cells = {axis.name: integers(axis.of_group(group).cells) for axis in field.geometry.space}
    cells |= {name: integers([at]) for name, at in field.geometry.dropped.items()}
    absent = _absent(array, axes, cells)
    # A row that shares its chunks with a written one leaves no hole in the chunk table.
    shares_chunks = "n" in axes and array.chunks and array.chunks[axes.index("n")] > 1
    for trajectory in trajectories if absent.any() or shares_chunks else ():
        row, own = int(catalog.row[trajectory]), integers(catalog.samples_of(trajectory))
        taken = integers(time.taken if (time := field.geometry.time) else [0])
        frames = catalog.timeline.stored(group, catalog.windows_of(own).frames(taken))
        lacking = absent[row * ("n" in axes), frames * ("t" in axes)].any(1)
        yield from ((index, "some of it was never written") for index in own[lacking].tolist())
        if shares_chunks and not lacking.all() and _is_all_fill(reader, number, axes, row):
            cause = "holds only the dataset's fill value, so it may never have been written"
            yield from ((index, cause) for index in own.tolist())


def _absent(array: StoredArray, axes: str, cells: Mapping[str, Array]) -> Array:
    """For each row and frame: whether a chunk that holds some of these cells is missing."""
    if array.joined_on is not None:
        return _absent_in_join(array, axes, axes[array.joined_on], cells)
    sizes = dict(zip(axes, array.shape, strict=True))
    rows, frames = (np.arange(sizes.get(name, 1)) for name in "nt")
    if array.chunk_files or route_of(array).name != "chunked":
        return np.full((len(rows), len(frames)), array.obstacle == "never written")
    absent, chunk = (
        (chunk_table(array)[:, 0] == 0).reshape(array.grid),
        dict(zip(axes, array.chunks, strict=True)),
    )
    for place, name in enumerate(axes):
        if name in cells and sizes[name] > 1:
            absent = absent.take(np.unique(cells[name] // chunk[name]), place)
    absent = absent.any(tuple(place for place, name in enumerate(axes) if name not in "nt"))
    kept = "".join(name for name in axes if name in "nt")
    absent = absent.T if kept == "tn" else absent
    absent = absent.reshape(len(absent) if "n" in kept else 1, -1)
    return np.asarray(absent[np.ix_(rows // chunk.get("n", 1), frames // chunk.get("t", 1))])


def _absent_in_join(array: StoredArray, axes: str, axis: str, cells: Mapping[str, Array]) -> Array:
    if axis == "t":
        axes = axes if len(array.sources[0].shape) == len(axes) else axes.replace("t", "")
        return np.hstack([_absent(source, axes, cells) for source in array.sources])
    found, own = [], cells[axis]
    for source in array.sources:
        size = source.shape[axes.index(axis)]
        if len(inside := own[(own >= 0) & (own < size)]):
            found.append(_absent(source, axes, {**cells, axis: inside}))
        own = own - size
    return np.asarray(np.any(found, 0))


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
