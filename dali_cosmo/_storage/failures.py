"""Why a file cannot be read, in words, and which failures are worth another try."""

import errno
import os
import time
from collections.abc import Callable
from typing import TypeVar

from dali_cosmo._errors import DataError, SpecError

Result = TypeVar("Result")

RETRY_PAUSES = (0.1, 0.3, 0.9)
CUT_SHORT = "the file ends before this data. It was cut short: copy it again."
# What a format's library raises for a damaged file depends on where the damage lies.
LIBRARY_ERRORS = (OSError, RuntimeError, KeyError, ValueError, TypeError, OverflowError)

_PASSING_ERRORS = (errno.EIO, errno.ESTALE)


class Unreadable(Exception):
    """Why something cannot be read. The catcher adds which file, dataset and row it was."""


class RequestFailed(OSError):
    """A server has refused, or failed for long enough. That says nothing of what it holds."""

    def __init__(self, cause: str) -> None:
        super().__init__(errno.EREMOTEIO, cause)

    def __str__(self) -> str:
        return str(self.strerror)


class Denied(RequestFailed):
    """A bucket that may not be listed also says this of a key that it lacks."""


class NoRanges(RequestFailed):
    """A server's page for a folder also comes whole."""


def is_passing(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in _PASSING_ERRORS


def with_retries(attempt: Callable[[], Result]) -> Result:
    """Try again, a few times, after the errors that network file systems recover from."""
    for pause in RETRY_PAUSES:
        try:
            return attempt()
        except OSError as error:
            if not is_passing(error):
                raise
        time.sleep(pause)
    return attempt()


def explained(error: BaseException) -> str:
    if isinstance(error, Unreadable | RequestFailed):
        return str(error)
    if isinstance(error, OSError) and error.errno:
        return f"cannot be read: {os.strerror(error.errno)}."
    return f"cannot be read: {error}. The file may be damaged."


def naming_the_file(path: str, attempt: Callable[[], Result]) -> Result:
    """Call `attempt` with retries, and turn any failure into a DataError that names the file."""
    try:
        return with_retries(attempt)
    except (DataError, SpecError):
        raise
    except (Unreadable, *LIBRARY_ERRORS) as error:
        raise DataError(f"{path}: {explained(error)}") from None
