"""What the stores on servers share: each question is a round trip, so answers are remembered."""

import contextlib
import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterator

from dali_cosmo._storage.failures import Denied, RequestFailed
from dali_cosmo._storage.stores.requests import not_found
from dali_cosmo._storage.stores.store import Status
from dali_cosmo._storage.stores.urls import Url


class RemoteStore(ABC):
    def __init__(self) -> None:
        self._remembering: list[object] = []
        self._statuses: dict[str, Status | Denied | None] = {}

    @abstractmethod
    def _asked_for(self, path: str) -> Status:
        """The status of a file, from the server."""

    @abstractmethod
    def _start_afresh(self) -> None:
        """Read the environment again at the next request."""

    def _forget(self) -> None:
        self._statuses = {}

    @contextlib.contextmanager
    def remembering(self) -> Iterator[None]:
        """While a catalogue is made, ask only once about each file and folder."""
        self._forget()
        self._start_afresh()
        self._remembering.append(self)
        try:
            yield
        finally:
            self._remembering.pop()
            self._forget()

    def absolute(self, path: str) -> str:
        return path

    def is_slow(self, path: str) -> bool:
        return True

    def exists(self, path: str) -> bool:
        if not Url.of(path).key or path.endswith("/"):
            return False
        with contextlib.suppress(FileNotFoundError):
            return bool(self.status(path))
        return False

    def status(self, path: str) -> Status:
        # Servers answer for a folder with a redirect, a page or a denial, so never ask for one.
        if path.lower().endswith(".zarr"):
            raise not_found()
        found: Status | Denied | None
        statuses = self._statuses  # another thread may replace them
        if self._remembering and path in statuses:
            found = statuses[path]
        else:
            try:
                found = self._asked_for(path)
            except FileNotFoundError:
                found = None
            except Denied as denial:
                found = denial
            if self._remembering:
                self._statuses[path] = found
        if not isinstance(found, Status):
            raise found or not_found()
        return found


def status_from(size: int, etag: str | None, seconds: float) -> Status:
    """`seconds` is the time of its last change, or 0. Servers quote an ETag in different ways."""
    tag = (etag or "").removeprefix("W/").strip('"')
    if not (version := tag or int(seconds)):
        raise RequestFailed(
            "is on a server that gives neither an ETag nor a time, so a change to it could not be "
            "seen. Download it."
        )
    return Status(size, number_for(version), int(seconds) * 10**9)


def number_for(value: object) -> int:
    return int.from_bytes(hashlib.sha256(ascii(value).encode()).digest()[:7], "big")
