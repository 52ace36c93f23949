"""What buckets and web servers have in common: each question about a file is a round trip."""

import contextlib
import hashlib
from abc import abstractmethod
from collections.abc import Iterator

from dali_cosmo._storage.failures import Denied, RequestFailed
from dali_cosmo._storage.stores import request_errors
from dali_cosmo._storage.stores.path import StorePath
from dali_cosmo._storage.stores.store import Status, Store

# A server's answer about a file. None means that there is no such file.
StatusAnswer = Status | Denied | None
# The status of each file in a folder, by its name. A subfolder has None.
FolderListing = dict[str, Status | None]

_NANOSECONDS_PER_SECOND = 10**9
_HASH_BYTES = 7  # so that a hash fits an int64


class AnswerCache:
    """Servers' answers, kept while a catalog is built so that each question is asked only once.

    At any other time nothing is kept, since a status is then asked for to notice a change.

    Another thread may replace the two dicts at any moment. So look an answer up in one step, or
    take the dict into a variable first.
    """

    def __init__(self) -> None:
        self.statuses: dict[StorePath, StatusAnswer] = {}
        self.listings: dict[StorePath, FolderListing] = {}
        self._activations: list[None] = []  # a counter that needs no lock

    @property
    def is_active(self) -> bool:
        return bool(self._activations)

    @contextlib.contextmanager
    def activated(self) -> Iterator[None]:
        """Keep answers inside this context. It begins with none, even if it is nested."""
        self._clear()
        self._activations.append(None)
        try:
            yield
        finally:
            self._activations.pop()
            self._clear()

    def _clear(self) -> None:
        self.statuses = {}
        self.listings = {}


ANSWER_CACHE = AnswerCache()


class RemoteStore(Store):
    """A store on a server, whose files' statuses go through `ANSWER_CACHE`."""

    @abstractmethod
    def _request_status(self, key: str) -> Status:
        """Ask the server for the status of a file."""

    def is_slow(self, key: str) -> bool:
        return True

    def exists(self, key: str) -> bool:
        if not key or key.endswith("/"):  # a folder
            return False
        try:
            self.status(key)
        except FileNotFoundError:
            return False
        return True

    def status(self, key: str) -> Status:
        # Servers answer for a folder with a redirect, a page or a denial, so never ask for one.
        if (self.prefix + key).lower().endswith(".zarr"):
            raise request_errors.not_found()
        answer = self._cached_or_requested_status(key)
        if answer is None:
            raise request_errors.not_found()
        if isinstance(answer, Denied):
            raise answer
        return answer

    def _cached_or_requested_status(self, key: str) -> StatusAnswer:
        path = StorePath(self, key)
        cached_statuses = ANSWER_CACHE.statuses
        if ANSWER_CACHE.is_active and path in cached_statuses:
            return cached_statuses[path]
        answer: StatusAnswer
        try:
            answer = self._request_status(key)
        except FileNotFoundError:
            answer = None
        except Denied as denial:
            answer = denial
        if ANSWER_CACHE.is_active:
            ANSWER_CACHE.statuses[path] = answer
        return answer


def make_status(size: int, etag: str | None, last_modified: float) -> Status:
    """Make a status of what a server says. `last_modified` is a Unix time, or 0 if unknown."""
    # Servers quote the same ETag in different ways.
    bare_etag = (etag or "").removeprefix("W/").strip('"')
    seconds = int(last_modified)
    version = bare_etag or seconds
    if not version:
        raise RequestFailed(
            "is on a server that gives neither an ETag nor a time, so a change to it could not be "
            "seen. Download it."
        )
    return Status(size, stable_hash(version), seconds * _NANOSECONDS_PER_SECOND)


def stable_hash(value: object) -> int:
    """Hash a value to a number that, unlike that of `hash`, is the same in every process."""
    digest = hashlib.sha256(ascii(value).encode()).digest()
    return int.from_bytes(digest[:_HASH_BYTES], "big")
