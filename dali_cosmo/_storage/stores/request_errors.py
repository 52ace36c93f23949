"""Makes the errors for failed requests, so that buckets and web servers word them alike."""

import errno
import os

from dali_cosmo._storage.failures import Denied, NoRanges, RequestFailed

_NOT_FOUND = "404"
_DENIED = ("401", "403")
_TRANSIENT = ("408", "429", "5")  # a timeout, too many requests, and any error of the server


class Transient(RequestFailed):
    """A request has failed, but may succeed if it is repeated.

    `retry_after` is the pause that the server has asked for, in seconds, or 0.
    """

    def __init__(self, cause: str, retry_after: float = 0) -> None:
        super().__init__(cause)
        self.retry_after = retry_after


def for_http_status(status: str, advice_if_denied: str, retry_after: float = 0) -> OSError:
    """Make the error for an HTTP status such as "503 Service Unavailable"."""
    if status.startswith(_NOT_FOUND):
        return not_found()
    if status.startswith(_DENIED):
        return denied(status, advice_if_denied)
    if status.startswith(_TRANSIENT):
        return Transient(f"gets the answer {status}", retry_after)
    return RequestFailed(f"gets the answer {status}.")


def not_found() -> FileNotFoundError:
    return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))


def denied(status: str, advice: str) -> Denied:
    return Denied(f"is denied ({status}). {advice}")


def no_ranges() -> NoRanges:
    return NoRanges(
        "is on a server that ignores requests for a range of bytes, so it cannot be read in "
        "place. Download it."
    )


def timed_out() -> Transient:
    return Transient("is on a server that has not answered in time")


def connection_failed() -> Transient:
    return Transient("is on a server that cannot be reached, or hangs up")


def untrusted_certificate() -> RequestFailed:
    return RequestFailed("is on a server whose certificate is not trusted.")
