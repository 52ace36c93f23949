"""Which errors are transient, and so worth another try, and how often to try."""

import errno
import os
import time
from collections.abc import Callable
from typing import TypeVar

from dali_cosmo._errors import DataError, SpecError
from dali_cosmo._storage.failures import LIBRARY_ERRORS, Unreadable, explain_error
from dali_cosmo._storage.stores.path import StorePath

Result = TypeVar("Result")

RETRY_PAUSES = (0.1, 0.3, 0.9)  # seconds
_TRANSIENT_ERRNOS = (errno.EIO, errno.ESTALE)


class CopyLost(OSError):
    """A cache's copy was evicted or damaged during a read, which can be tried again at once."""

    def __init__(self) -> None:
        super().__init__(errno.ESTALE, os.strerror(errno.ESTALE))


def is_transient(error: BaseException) -> bool:
    """Whether it is one of the errors that network file systems recover from."""
    return isinstance(error, OSError) and error.errno in _TRANSIENT_ERRNOS


def reading_with_retries(path: StorePath, read: Callable[[], Result]) -> Result:
    """Read a file's metadata, with retries. Any failure becomes a DataError that names the file.

    Samples are retried by `Reader.read` instead.
    """
    pauses = iter(RETRY_PAUSES)
    while True:
        try:
            return read()
        except (DataError, SpecError):
            raise
        except (Unreadable, *LIBRARY_ERRORS) as error:
            pause = next(pauses, None)
            if pause is None or not is_transient(error):
                raise DataError(f"{path}: {explain_error(error)}") from None
        time.sleep(pause)
