"""Where each chunk of an array lies, within its one file.

The table is an int64 array with a row for each chunk, in C order. Its columns are:

0. the chunk's offset, or 0 if it was never written and the array `may_lack_chunks`;
1. only if the array has filters: the stored size, plus the filter mask times 2**32.
"""

import contextlib
import functools

from dali_cosmo import _sharing
from dali_cosmo._arrays import Array, int64_array
from dali_cosmo._formats.absent_chunks import AbsentChunkWarning
from dali_cosmo._formats.registry import format_of_array
from dali_cosmo._formats.stored_array import StoredArray
from dali_cosmo._notice import slow_work

_VERSION = 4


def chunk_table(array: StoredArray, warning: AbsentChunkWarning | None = None) -> Array:
    """The catalog holds short tables. Long ones are listed when first needed, and saved."""
    if not array.chunks:
        return int64_array([[array.offset]])
    table = array.chunk_table
    if table is None:
        path = _sharing.cache_path("chunks", _VERSION, array.identity)
        with slow_work("Listing the chunks of the files"):
            table = _sharing.load_or_make(path, functools.partial(_list_chunks, array))
    if warning and not warning.is_given and array.may_lack_chunks and not table[:, 0].all():
        warning.note_unwritten(array)
    return table


def _list_chunks(array: StoredArray) -> Array:
    """Open the file again, and ask its format: for HDF5, `list_chunks` in `hdf5/chunks.py`."""
    format_class = format_of_array(array)
    try:
        with contextlib.closing(format_class(array.path)) as file:
            return file.chunk_table(array)
    finally:  # a change to the file is the better explanation for any error
        for version in array.file_versions:
            version.check()
