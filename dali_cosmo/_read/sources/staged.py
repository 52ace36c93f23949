"""Sends the reads of a local file to its copy in the disk cache, once that is complete."""

from dali_cosmo._arrays import Array
from dali_cosmo._read.attempt import ReadAttempt
from dali_cosmo._storage.cache.stager import Stager
from dali_cosmo._storage.retry import CopyLost
from dali_cosmo._storage.versions import FileVersion


def file_to_read(
    stager: Stager, original: FileVersion, attempt: ReadAttempt, indices: Array
) -> FileVersion:
    """The copy if there is one, or else the original. A copy in which a read fails is given up."""
    copy = stager.complete_copy(original)
    if copy is None:
        return original

    def give_up_copy() -> CopyLost:
        stager.distrust(original)
        return CopyLost()

    attempt.failure_handlers.append((indices, give_up_copy))
    return copy
