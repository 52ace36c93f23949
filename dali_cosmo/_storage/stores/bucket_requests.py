"""Makes one request to a bucket through obstore, and words its failure."""

import re
from collections.abc import Callable
from typing import Any, TypeVar

from dali_cosmo._errors import SpecError
from dali_cosmo._storage.failures import Denied, RequestFailed
from dali_cosmo._storage.stores import requests
from dali_cosmo._storage.stores.bucket_clients import Client, client_for, renewed
from dali_cosmo._storage.stores.requests import Transient
from dali_cosmo._storage.stores.urls import Url

Result = TypeVar("Result")
_STATUS = re.compile(r"status code: (\d{3}[A-Za-z ]*)")
_NAMES = re.compile(r'path: ".*"|\S*/\S*')  # a file may be called anything
_SILENCE = re.compile(r"timed? ?out", re.I)
_NO_RANGES = re.compile(
    r"non-partial response|Content-Range|Requested \d+\.\.\d+, got|ranges? not sup", re.I
)
_NO_CREDENTIALS = re.compile(
    r"/latest/api/token|/metadata/identity|computeMetadata|token request", re.I
)


class StrayKey(RequestFailed):
    """obstore lists no folder that holds a key such as runs//log.txt."""


def request(path: str, ask: Callable[[Any, str], Result]) -> Result:
    """`ask` takes obstore's store and a key."""
    url = Url.of(path)

    def attempt(patience: float) -> Result:
        client = None
        try:
            client = client_for(url, patience)
            return ask(client.store, url.key)
        except SpecError:
            raise
        except Exception as error:
            failure = _understood(error, client)
        if client and isinstance(failure, RequestFailed) and renewed(url, client):
            return attempt(patience)
        raise failure  # outside the handler, since obstore's error may quote a token

    return requests.repeated(path, attempt)


def _understood(error: Exception, client: Client | None) -> OSError:
    """In our own words, since a server may echo what it was sent."""
    if isinstance(error, RequestFailed):
        return error
    text, kind = str(error), type(error).__name__
    words = _NAMES.sub("", text)
    status = found[1].strip() if (found := _STATUS.search(text)) else ""
    if client is None:
        cause = re.sub(r'".*"', "...", text.partition("\n")[0])
        return RequestFailed(
            f"cannot be asked for: {cause}. Check `storage`, and your credentials."
        )
    if kind == "InvalidPathError":
        key = found[0] if (found := re.search(r'".*?"', text)) else "a key"
        return StrayKey(
            f"cannot be listed, since {key:.200} is no path. Delete it, or name each file."
        )
    if _NO_CREDENTIALS.search(text):
        return RequestFailed(f"needs credentials, and none were found. {client.if_denied}")
    if "NoSuchBucket" in text:
        return RequestFailed("is in no bucket that the server knows. Check its name.")
    if isinstance(error, FileNotFoundError):
        return requests.not_found()
    if kind in ("PermissionDeniedError", "UnauthenticatedError"):
        return Denied(f"is denied ({status or 'not allowed'}). {client.if_denied}")
    if kind == "NotSupportedError" or _NO_RANGES.search(words):
        return requests.no_ranges()
    failure = requests.of_status(status, client.if_denied) if status else None
    if "redirect" in words.lower() and not isinstance(failure, Transient | Denied):
        return RequestFailed("is in another region. Name it in `storage`, as its `region`.")
    if failure:
        return failure
    if kind != "GenericError" or "Content-Length" in text:
        cause = "gives no size" if "Content-Length" in text else f"cannot be asked ({kind})"
        return RequestFailed(f"is on a server that {cause}. Check its URL.")
    if "certificate" in words.lower():
        return requests.untrusted()
    return requests.no_answer(bool(_SILENCE.search(words)))
