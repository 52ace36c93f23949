"""Where each chunk of an array lies.

The table is one int64 array with a row per chunk, in C order: the address, 0 for a chunk that was
never written; and, if the array has filters, the stored size plus the filter mask times 2**32.
"""

import contextlib

from dali_cosmo import _sharing
from dali_cosmo._arrays import Array, integers
from dali_cosmo._formats.formats import format_holding
from dali_cosmo._formats.stored_array import StoredArray
from dali_cosmo._notice import slow_work

_VERSION = 3


def chunk_table(array: StoredArray) -> Array:
    """The catalogue holds short tables. Long ones are listed when first needed, and saved."""
    if not array.chunks:
        return integers([[array.offset]])
    if array.chunk_table is not None:
        return array.chunk_table

    def listed() -> Array:
        try:
            with contextlib.closing(format_holding(array)(array.path)) as file:
                return file.chunk_table(array)
        finally:  # a change to the file is the better explanation for any error
            for file_version in array.file_versions:
                file_version.check()

    with slow_work("Listing the chunks of the files"):
        return _sharing.made_once(_sharing.cache_path("chunks", _VERSION, array.identity), listed)
