"""Repeats a request to a server while it may yet work."""

import errno
import math
import os
import random
import re
import time
from collections.abc import Callable
from typing import TypeVar

from dali_cosmo._errors import SpecError, log
from dali_cosmo._storage.failures import Denied, NoRanges, RequestFailed
from dali_cosmo._storage.stores.urls import Url

Result = TypeVar("Result")
_SECONDS_VARIABLE = "DALI_COSMO_RETRY_SECONDS"
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 4
_LONGEST_WAIT_ASKED = 500  # seconds for one request, so that it ends before a read's timeout
_SECONDS_BETWEEN_WARNINGS = 30
_WORTH_RETRYING = ("408", "429", "5")
_quiet_until: dict[str, float] = {}  # for each server that has asked for a pause


class Transient(RequestFailed):
    """A failure that may pass."""

    def __init__(self, cause: str, retry_after: float = 0) -> None:
        super().__init__(cause)
        self.retry_after = retry_after


def not_found() -> FileNotFoundError:
    return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))


def no_ranges() -> RequestFailed:
    cause = "is on a server that ignores requests for a range of bytes"
    return NoRanges(f"{cause}, so it cannot be read in place. Download it.")


def no_answer(has_timed_out: bool) -> Transient:
    cause = "has not answered in time" if has_timed_out else "cannot be reached, or hangs up"
    return Transient(f"is on a server that {cause}")


def untrusted() -> RequestFailed:
    return RequestFailed("is on a server whose certificate is not trusted.")


def of_status(status: str, if_denied: str, retry_after: float = 0) -> OSError:
    """For an answer such as "503 Service Unavailable"."""
    if status.startswith("404"):
        return not_found()
    if status.startswith(("401", "403")):
        return Denied(f"is denied ({status}). {if_denied}")
    if status.startswith(_WORTH_RETRYING):
        return Transient(f"gets the answer {status}", retry_after)
    return RequestFailed(f"gets the answer {status}.")


def repeated(path: str, attempt: Callable[[float], Result]) -> Result:
    """`attempt` takes the seconds for which the server may be silent, and raises OSError."""
    server = Url.of(path).host
    seconds = _seconds()
    began = time.monotonic()
    pause = _FIRST_PAUSE
    waited = 0.0
    is_first_refusal = True
    while True:
        if (asked := _quiet_until.get(server, 0) - time.monotonic()) > 0:
            time.sleep(asked)
            waited += asked
        try:
            return attempt(seconds / 2)
        except OSError as error:
            failure = error
        if isinstance(failure, FileNotFoundError | Denied) and is_first_refusal:
            is_first_refusal = False  # a proxy may say so once, and we would take it for absent
            continue
        spent = time.monotonic() - began
        if isinstance(failure, Transient) and failure.retry_after:
            failure = _note_pause(server, failure, spent)
        elif isinstance(failure, Transient) and spent > seconds + waited:
            remedy = f"Try later, or raise {_SECONDS_VARIABLE}."
            failure = RequestFailed(f"{failure}, for {seconds:g} s. {remedy}")
        if not isinstance(failure, Transient):
            failure.filename = path
            raise failure
        time.sleep(pause * random.uniform(0.5, 1))  # so that ranks do not return in step
        pause = min(2 * pause, _LONGEST_PAUSE)


def _note_pause(server: str, failure: Transient, spent: float) -> RequestFailed:
    """Make all requests to the server wait as it asks, unless that is too long."""
    asked, now = failure.retry_after, time.monotonic()
    if spent + asked > max(_LONGEST_WAIT_ASKED, _seconds()):
        return RequestFailed(
            f"{failure}, and the server asks for a pause of {spent + asked:.0f} s in all. Try "
            f"later, or raise {_SECONDS_VARIABLE} and DALI_COSMO_READ_TIMEOUT."
        )
    was_quiet_until = _quiet_until.get(server, -math.inf)
    _quiet_until[server] = max(was_quiet_until, now + asked)
    if now - was_quiet_until > _SECONDS_BETWEEN_WARNINGS:
        log.warning("%s asks for a pause, so its files wait for %.3g s.", server, asked)
    return failure


def _seconds() -> float:
    text = os.environ.get(_SECONDS_VARIABLE, "30")
    if not re.fullmatch(r"[0-9]{1,6}(\.[0-9]+)?", text) or not float(text):
        raise SpecError(f"{_SECONDS_VARIABLE} is {text!r}. Set it to a positive number of seconds.")
    return float(text)
