"""Makes one request through obstore, retries it while it may yet work, and words its failure."""

import errno
import os
import random
import re
import time
import urllib.parse
from collections.abc import Callable
from typing import Any, TypeVar

from dali_cosmo._errors import SpecError
from dali_cosmo._storage.clients import Client, client_for
from dali_cosmo._storage.failures import RequestFailed
from dali_cosmo._storage.urls import WEB, Url

Result = TypeVar("Result")

_SECONDS_VARIABLE = "DALI_COSMO_RETRY_SECONDS"
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 4
_STATUS = re.compile(r"status code: (\d{3}[A-Za-z ]*)")
_NAMES = re.compile(r'path: ".*"|\S*/\S*')  # a file may be called anything
_WORTH_RETRYING = ("408", "429", "5")
_SILENCE = re.compile(r"timed? ?out", re.I)
_NO_RANGES = re.compile(
    r"non-partial response|Content-Range|Requested \d+\.\.\d+, got|ranges? not sup", re.I
)
_NO_CREDENTIALS = re.compile(
    r"/latest/api/token|/metadata/identity|computeMetadata|token request", re.I
)


def request(path: str, ask: Callable[[Any, str], Result]) -> Result:
    """`ask` takes obstore's store and a key."""
    url, seconds = Url.of(path), _seconds()
    key = urllib.parse.unquote(url.key) if url.scheme in WEB else url.key
    deadline, pause, client = time.monotonic() + seconds, _FIRST_PAUSE, None
    while True:
        try:
            client = client or client_for(url, patience=seconds / 2)
            return ask(client.store, key)
        except SpecError:
            raise
        except Exception as error:
            failure, may_pass = _understood(error, client)
        # Outside the handler, since obstore's error quotes the URL with its query.
        if may_pass and time.monotonic() > deadline:
            remedy = f"Try later, or raise {_SECONDS_VARIABLE}."
            failure, may_pass = RequestFailed(f"{failure}, for {seconds:g} s. {remedy}"), False
        if not may_pass:
            failure.filename = path
            raise failure
        time.sleep(pause * random.uniform(0.5, 1))  # so that ranks do not return in step
        pause = min(2 * pause, _LONGEST_PAUSE)


def _seconds() -> float:
    text = os.environ.get(_SECONDS_VARIABLE, "30")
    if not re.fullmatch(r"[0-9]{1,6}(\.[0-9]+)?", text) or not float(text):
        raise SpecError(f"{_SECONDS_VARIABLE} is {text!r}. Set it to a positive number of seconds.")
    return float(text)


def _understood(error: Exception, client: Client | None) -> tuple[OSError, bool]:
    """In our own words, since a server may echo what it was sent; and whether it may pass."""
    if isinstance(error, RequestFailed):
        return error, False
    text, kind = str(error), type(error).__name__
    words = _NAMES.sub("", text)
    status = found[1].strip() if (found := _STATUS.search(text)) else ""
    if client is None:
        cause = re.sub(r'".*"', "...", text.partition("\n")[0])
        return RequestFailed(
            f"cannot be asked for: {cause}. Check `storage`, and your credentials."
        ), False
    if _NO_CREDENTIALS.search(text):
        return RequestFailed(f"needs credentials, and none were found. {client.if_denied}"), False
    if "NoSuchBucket" in text:
        return RequestFailed("is in no bucket that the server knows. Check its name."), False
    if isinstance(error, FileNotFoundError):
        return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT)), False
    if kind in ("PermissionDeniedError", "UnauthenticatedError") or status[:3] in ("401", "403"):
        return RequestFailed(f"is denied ({status or 'not allowed'}). {client.if_denied}"), False
    if kind == "NotSupportedError" or _NO_RANGES.search(words):
        cause = "is on a server that ignores requests for a range of bytes"
        return RequestFailed(f"{cause}, so it cannot be read in place. Download it."), False
    if "redirect" in words.lower() and not status.startswith(_WORTH_RETRYING):
        return RequestFailed("is in another region. Name it in `storage`, as its `region`."), False
    if status:
        may_pass = status.startswith(_WORTH_RETRYING)
        return RequestFailed(f"gets the answer {status}" + "." * (not may_pass)), may_pass
    if kind != "GenericError" or "Content-Length" in text:
        cause = "gives no size" if "Content-Length" in text else f"cannot be asked ({kind})"
        return RequestFailed(f"is on a server that {cause}. Check its URL."), False
    if "certificate" in words.lower():
        return RequestFailed("is on a server whose certificate is not trusted."), False
    cause = (
        "has not answered in time" if _SILENCE.search(words) else "cannot be reached, or hangs up"
    )
    return RequestFailed(f"is on a server that {cause}"), True
