"""Which failures are worth another try, and how often."""

import errno
import time
from collections.abc import Callable
from typing import TypeVar

from dali_cosmo._errors import DataError, SpecError
from dali_cosmo._storage.failures import LIBRARY_ERRORS, Unreadable, explained

Result = TypeVar("Result")

RETRY_PAUSES = (0.1, 0.3, 0.9)
_TRANSIENT_ERRNOS = (errno.EIO, errno.ESTALE)


def is_transient(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in _TRANSIENT_ERRNOS


def with_retries(attempt: Callable[[], Result]) -> Result:
    """Try again, a few times, after the errors that network file systems recover from."""
    for pause in RETRY_PAUSES:
        try:
            return attempt()
        except OSError as error:
            if not is_transient(error):
                raise
        time.sleep(pause)
    return attempt()


def reading_with_retries(path: str, attempt: Callable[[], Result]) -> Result:
    """Call `attempt` with retries, and turn any failure into a DataError that names the file."""
    try:
        return with_retries(attempt)
    except (DataError, SpecError):
        raise
    except (Unreadable, *LIBRARY_ERRORS) as error:
        raise DataError(f"{path}: {explained(error)}") from None
