"""The exceptions that say why a file cannot be read, and their wording for users.

Each message continues a sentence that begins with the file's path, as in "a.h5: is denied".
"""

import errno
import os

CUT_SHORT = "the file ends before this data. It was cut short: copy it again."
# What a format's library raises for a damaged file depends on where the damage lies.
LIBRARY_ERRORS = (OSError, RuntimeError, KeyError, ValueError, TypeError, OverflowError)


class Unreadable(Exception):
    """Something cannot be read. Whoever catches this adds which file, dataset and row it was."""


class RequestFailed(OSError):
    """A server has refused a request, or has kept failing for too long.

    That says nothing about what the server holds, so it must never be taken for a missing file.
    """

    def __init__(self, cause: str) -> None:
        super().__init__(errno.EREMOTEIO, cause)

    def __str__(self) -> str:
        return str(self.strerror)


class Denied(RequestFailed):
    """A server has denied access.

    A bucket that may not be listed also gives this answer for a key that it does not have.
    """


class NoRanges(RequestFailed):
    """A server has not answered with the range of bytes that it was asked for.

    A server that does support ranges also gives this answer with the index page of a folder.
    """


def explain_error(error: BaseException) -> str:
    """Word an error as the rest of a message that begins with the file's path."""
    if isinstance(error, Unreadable | RequestFailed):
        return str(error)
    if isinstance(error, OSError) and error.errno:
        return f"cannot be read: {os.strerror(error.errno)}."
    return f"cannot be read: {error}. The file may be damaged."
