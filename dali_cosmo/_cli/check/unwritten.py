"""Finds samples that were never written, as when the program that wrote a file was stopped.

HDF5 gives the dataset's fill value for them, usually 0, which looks like data. Integer fields are
passed over, since an empty mask is often left unwritten on purpose.
"""

import contextlib
from collections.abc import Iterator, Mapping

import numpy as np

from dali_cosmo._arrays import Array, int64_array
from dali_cosmo._catalog.catalog import Catalog
from dali_cosmo._catalog.fields.field import Field
from dali_cosmo._formats.chunk_table import chunk_table
from dali_cosmo._formats.stored_array import StoredArray
from dali_cosmo._formats.zarr.chunks import written_files
from dali_cosmo._formats.zarr.versions import count_files
from dali_cosmo._read.reader import Reader
from dali_cosmo._read.routes import route_of
from dali_cosmo._storage.failures import LIBRARY_ERRORS, Unreadable

_UNWRITTEN_CHUNK = "some of it was never written"
_ONLY_FILL_VALUES = "holds only the dataset's fill value, so it may never have been written"


def check_chunk_files(catalog: Catalog) -> Iterator[str]:
    """For each field, warn of the first Zarr array that lacks some of its chunks' files.

    That is no bad sample, since Zarr also leaves out a chunk that holds only the fill value.
    """
    for field in _float_fields(catalog):
        for array in _arrays_with_chunk_files(catalog, field):
            written = written_files(array)
            file_count = count_files(array)
            if written is not None and len(written) < file_count:
                yield (
                    f"{array.path}: {array.name} lacks {file_count - len(written):,} of the "
                    f"{file_count:,} files for its chunks, which read as its fill value. If its "
                    "writer was stopped, write it again."
                )
                break


def _float_fields(catalog: Catalog) -> list[Field]:
    return [field for field in catalog.fields.values() if field.dtype.kind == "f"]


def _arrays_with_chunk_files(catalog: Catalog, field: Field) -> list[StoredArray]:
    """The distinct arrays that keep each chunk in a file, among a field's and their sources."""
    arrays = {}
    for field_array in catalog.datasets_read_by(field.cutout):
        for array in field_array.list_with_sources():
            if array.chunk_files:
                arrays[array.key] = array
    return list(arrays.values())


def find_unwritten_samples(catalog: Catalog) -> dict[int, str]:
    """Find the samples that look unwritten, and give the place and cause of each, by its index."""
    causes: dict[int, str] = {}
    trajectories_by_group = catalog.trajectories_by_group()
    with contextlib.closing(Reader(catalog.arrays)) as reader:
        for field in _float_fields(catalog):
            for group, trajectories in enumerate(trajectories_by_group):
                for dataset in field.cutout.dataset_numbers:
                    samples = _find_in_dataset(catalog, reader, field, dataset, group, trajectories)
                    # The samples of an unreadable dataset are listed anyway.
                    with contextlib.suppress(Unreadable, *LIBRARY_ERRORS):
                        for index, cause in samples:
                            location = catalog.locate(index, (field.cutout.field_datasets, dataset))
                            causes.setdefault(index, f"{location}: {cause}.")
    return causes


def _find_in_dataset(
    catalog: Catalog, reader: Reader, field: Field, dataset: int, group: int, trajectories: Array
) -> Iterator[tuple[int, str]]:
    """Yield the index and cause of each sample that is unwritten in one dataset of one group."""
    array_number = int(field.cutout.field_datasets.array_numbers[group, dataset])
    array = catalog.arrays[array_number]
    axes = field.cutout.field_datasets.layouts[dataset].axes
    is_unwritten = _find_unwritten_frames(array, axes, _region_cells(field, group))
    # A row that shares its chunks with a written one leaves no hole in the chunk table.
    rows_share_chunks = "n" in axes and bool(array.chunks) and array.chunks[axes.index("n")] > 1
    if not is_unwritten.any() and not rows_share_chunks:
        return

    time_axis = field.geometry.time
    frame_offsets = int64_array(time_axis.offsets if time_axis else [0])
    for trajectory in trajectories.tolist():
        samples = int64_array(catalog.samples_of(trajectory))
        row = int(catalog.trajectory_row[trajectory]) if "n" in axes else 0
        # The stored frames that are read, with a row per sample.
        frames = catalog.timeline.stored_frame(
            group, catalog.windows_of(samples).frames(frame_offsets)
        )
        if "t" not in axes:
            frames = np.zeros_like(frames)
        lacks_chunk = is_unwritten[row, frames].any(axis=1)
        for index in samples[lacks_chunk].tolist():
            yield index, _UNWRITTEN_CHUNK

        needs_reading = rows_share_chunks and not lacks_chunk.all()
        if needs_reading and _row_is_all_fill(reader, array_number, axes, row):
            for index in samples.tolist():
                yield index, _ONLY_FILL_VALUES


def _region_cells(field: Field, group: int) -> dict[str, Array]:
    """The stored cells that the field may read from a group, on each axis in space."""
    cells = {axis.name: int64_array(axis.of_group(group).region) for axis in field.geometry.space}
    for name, cell in field.geometry.fixed_cells.items():
        cells[name] = int64_array([cell])
    return cells


def _find_unwritten_frames(array: StoredArray, axes: str, cells: Mapping[str, Array]) -> Array:
    """For each row and frame: whether a chunk that holds some of these cells was never written.

    The result has the axes (n, t), of length 1 where the array lacks one.
    """
    if array.join_axis is not None:
        return _find_unwritten_frames_in_join(array, axes, axes[array.join_axis], cells)
    lengths = dict(zip(axes, array.shape, strict=True))
    result_shape = (lengths.get("n", 1), lengths.get("t", 1))
    if array.merged_axis is not None:
        [array] = array.sources
        axes = axes.replace("n", "nn")
    if array.chunk_files or not array.may_lack_chunks or route_of(array).name != "chunked":
        return np.full(result_shape, array.needs_library_because == "never written")

    chunk_offsets = chunk_table(array)[:, 0]
    is_absent = (chunk_offsets == 0).reshape(array.chunk_grid)
    for position, name in enumerate(axes):
        if name in cells and lengths[name] > 1:
            is_absent = is_absent.take(np.unique(cells[name] // array.chunks[position]), position)

    # Reduce the grid of chunks to the axes n and t, and then expand it from chunks to cells.
    other_positions = tuple(position for position, name in enumerate(axes) if name not in "nt")
    is_absent = is_absent.any(axis=other_positions, keepdims=True)
    for position, name in enumerate(axes):
        if name in "nt":
            chunk_of_cell = np.arange(array.shape[position]) // array.chunks[position]
            is_absent = is_absent.take(chunk_of_cell, position)
    if "t" in axes:
        is_absent = np.moveaxis(is_absent, axes.index("t"), -1)
    return np.asarray(is_absent.reshape(result_shape))


def _find_unwritten_frames_in_join(
    array: StoredArray, axes: str, joined_axis: str, cells: Mapping[str, Array]
) -> Array:
    """Combine `_find_unwritten_frames` of the sources that lie end to end on `joined_axis`."""
    if joined_axis == "t":
        if len(array.sources[0].shape) != len(axes):  # snapshots, which have no t of their own
            axes = axes.replace("t", "")
        return np.hstack([_find_unwritten_frames(source, axes, cells) for source in array.sources])

    by_source = []
    source_start = 0
    for source in array.sources:
        source_length = source.shape[axes.index(joined_axis)]
        shifted = cells[joined_axis] - source_start
        inside = shifted[(shifted >= 0) & (shifted < source_length)]
        if len(inside):
            by_source.append(_find_unwritten_frames(source, axes, {**cells, joined_axis: inside}))
        source_start += source_length
    return np.asarray(np.any(by_source, axis=0))


def _row_is_all_fill(reader: Reader, array_number: int, axes: str, row: int) -> bool:
    """Whether a row holds nothing but the dataset's fill value."""
    array = reader.arrays[array_number]
    fill_value = np.frombuffer(bytes.fromhex(array.fill_hex), array.dtype)
    first_chunk_shape = np.minimum(array.chunks, array.shape).tolist()
    # Most rows show another value in their first chunk, which saves reading the rest.
    for shape in (first_chunk_shape, array.shape):
        selection = [range(length) for length in shape]
        selection[axes.index("n")] = range(row, row + 1)
        values = np.empty([len(cells) for cells in selection], array.dtype)
        reader.read_cells(array_number, selection, values)
        if (values != fill_value).any():
            return False
    return True
