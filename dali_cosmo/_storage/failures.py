"""Why a file cannot be read: the exceptions, and their messages."""

import errno
import os

CUT_SHORT = "the file ends before this data. It was cut short: copy it again."
# What a format's library raises for a damaged file depends on where the damage lies.
LIBRARY_ERRORS = (OSError, RuntimeError, KeyError, ValueError, TypeError, OverflowError)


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


def explained(error: BaseException) -> str:
    if isinstance(error, Unreadable | RequestFailed):
        return str(error)
    if isinstance(error, OSError) and error.errno:
        return f"cannot be read: {os.strerror(error.errno)}."
    return f"cannot be read: {error}. The file may be damaged."
