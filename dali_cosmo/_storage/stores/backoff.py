"""Repeats a failed request to a server, with growing pauses, for as long as it may yet succeed."""

import math
import os
import random
import re
import time
from collections.abc import Callable
from typing import TypeVar

from dali_cosmo._errors import SpecError, log
from dali_cosmo._storage.failures import Denied, RequestFailed
from dali_cosmo._storage.stores.request_errors import Transient

Result = TypeVar("Result")

_RETRY_SECONDS_VARIABLE = "DALI_COSMO_RETRY_SECONDS"
_DEFAULT_RETRY_SECONDS = "30"
_FIRST_PAUSE_SECONDS = 0.1
_LONGEST_PAUSE_SECONDS = 4
# How long a server may ask one request to wait in all, so that it ends before a read's timeout.
_LONGEST_REQUESTED_WAIT_SECONDS = 500
_SECONDS_BETWEEN_WARNINGS = 30

# When each server that has asked for a pause may be sent requests again, by `time.monotonic`.
_paused_until: dict[str, float] = {}


def request_with_backoff(server: str, url: str, attempt: Callable[[float], Result]) -> Result:
    """Call `attempt` until it succeeds, fails for good, or DALI_COSMO_RETRY_SECONDS have passed.

    Args:
        server: The host or bucket. If it asks for a pause, all requests to it wait, and that time
            does not count against the limit.
        url: What is asked for, without secrets. It becomes the error's `filename`.
        attempt: Makes the request once, or raises OSError. It is given a timeout: the seconds for
            which the server may be silent.
    """
    retry_seconds = _read_retry_seconds()
    timeout = retry_seconds / 2  # which leaves time for a second attempt
    started = time.monotonic()
    pause = _FIRST_PAUSE_SECONDS
    seconds_paused_by_server = 0.0
    was_refused_before = False
    while True:
        seconds_paused_by_server += _wait_out_pause(server)
        try:
            return attempt(timeout)
        except OSError as error:
            failure = error

        if isinstance(failure, FileNotFoundError | Denied) and not was_refused_before:
            # A proxy may say so once by mistake, and we would take the file for absent.
            was_refused_before = True
            continue
        if not isinstance(failure, Transient):
            break

        elapsed = time.monotonic() - started
        if failure.retry_after:
            total_wait = elapsed + failure.retry_after
            if total_wait > max(_LONGEST_REQUESTED_WAIT_SECONDS, retry_seconds):
                failure = RequestFailed(
                    f"{failure}, and the server asks for a pause of {total_wait:.0f} s in all. Try "
                    f"later, or raise {_RETRY_SECONDS_VARIABLE} and DALI_COSMO_READ_TIMEOUT."
                )
                break
            _begin_pause(server, failure.retry_after)
        elif elapsed > retry_seconds + seconds_paused_by_server:
            failure = RequestFailed(
                f"{failure}, for {retry_seconds:g} s. "
                f"Try later, or raise {_RETRY_SECONDS_VARIABLE}."
            )
            break

        time.sleep(pause * random.uniform(0.5, 1))  # so that ranks do not all return at once
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    failure.filename = url
    raise failure


def _begin_pause(server: str, seconds: float) -> None:
    """Make all requests to the server wait for as long as it has asked."""
    now = time.monotonic()
    end_of_last_pause = _paused_until.get(server, -math.inf)
    _paused_until[server] = max(end_of_last_pause, now + seconds)
    if now - end_of_last_pause > _SECONDS_BETWEEN_WARNINGS:
        log.warning("%s asks for a pause, so its files wait for %.3g s.", server, seconds)


def _wait_out_pause(server: str) -> float:
    """Sleep until any pause that the server has asked for is over, and return the seconds slept."""
    remaining = _paused_until.get(server, 0) - time.monotonic()
    if remaining <= 0:
        return 0
    time.sleep(remaining)
    return remaining


def _read_retry_seconds() -> float:
    text = os.environ.get(_RETRY_SECONDS_VARIABLE, _DEFAULT_RETRY_SECONDS)
    if not re.fullmatch(r"[0-9]{1,6}(\.[0-9]+)?", text) or float(text) == 0:
        raise SpecError(
            f"{_RETRY_SECONDS_VARIABLE} is {text!r}. Set it to a positive number of seconds."
        )
    return float(text)
