"""Warns of chunks that were never written: their fill value may be meant, or may hide a loss."""

from collections.abc import Hashable

from dali_cosmo._errors import log
from dali_cosmo._formats.stored_array import StoredArray
from dali_cosmo._storage.stores.path import StorePath

_reported_arrays: set[Hashable] = set()


def tell_of_absent_chunk(chunk: StorePath | str, array: Hashable = None) -> None:
    """Warn once for each array, however many loaders read it."""
    key = array or chunk
    if key not in _reported_arrays:
        _reported_arrays.add(key)
        log.warning(
            "%s is not there, so the fill value stands for its cells. That is right if they hold "
            "nothing else, but not for an incomplete copy, or if its writer was stopped. Others "
            "are not reported; `dali-cosmo check --deep` looks for them.",
            chunk,
        )


class AbsentChunkWarning:
    """One reader's warning. It tells of one absent chunk, though a thousand files may lack some."""

    def __init__(self) -> None:
        self.is_given = False

    def note_absent(self, chunk: StorePath | str, array: Hashable) -> None:
        if not self.is_given:
            self.is_given = True
            tell_of_absent_chunk(chunk, array)

    def note_unwritten(self, array: StoredArray) -> None:
        """For an array in one file, whose chunks have no paths to name."""
        self.note_absent(f"A chunk of {array.name} in {array.path}", array.key)
