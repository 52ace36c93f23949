"""The store of files on web servers.

It only ever asks for a range of bytes. Servers often treat HEAD in other ways than GET, and a
signature may be for GET alone.
"""

import functools
import re
import urllib.parse
from collections.abc import Mapping

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._storage.failures import RequestFailed
from dali_cosmo._storage.stores import http, requests
from dali_cosmo._storage.stores.remote import RemoteStore, status_from
from dali_cosmo._storage.stores.store import Status
from dali_cosmo._storage.stores.urls import Url

_IF_DENIED = "If its URL is signed, that may have expired."
_CONTENT_RANGE = re.compile(r"bytes (?:([0-9]+)-([0-9]+)|\*)/([0-9]+|\*)")
_AS_WRITTEN = "/%:@!$&'()*+,;=~"
_MOST_REDIRECTS = 10
_MOST_TARGETS_KEPT = 2**16
_PARTIAL, _OK, _BEYOND_THE_END = 206, 200, 416
_REDIRECTS = (301, 302, 303, 307, 308)
_NOTHING = np.empty(0, np.uint8)


class WebStore(RemoteStore):
    def __init__(self) -> None:
        super().__init__()
        self._targets: dict[str, str] = {}  # where a file's redirects have led

    def can_list(self, path: str) -> bool:
        return False

    def is_folder(self, path: str) -> bool:
        return not Url.of(path).key

    def glob(self, folder: str, pattern: str) -> list[str]:
        return []

    def below(self, folder: str) -> Mapping[str, Status]:
        return {}

    def exists(self, path: str) -> bool:
        return not set("*{") & set(Url.of(path).key) and super().exists(path)

    def fetch(self, path: str, start: int, stop: int) -> tuple[Array, Status]:
        return requests.repeated(path, functools.partial(self._attempt, path, start, stop))

    def _asked_for(self, path: str) -> Status:
        self._targets.pop(path, None)  # the link may lead to a newer file by now
        return self.fetch(path, 0, 1)[1]

    def _start_afresh(self) -> None:
        http.forget_connections()

    def _attempt(self, path: str, start: int, stop: int, patience: float) -> tuple[Array, Status]:
        if target := self._targets.get(path):
            try:
                return self._follow(path, target, start, stop, patience)
            except OSError as error:
                if isinstance(error, requests.Transient) and error.retry_after:
                    raise
                self._targets.pop(path, None)  # its signature may have expired
        return self._follow(path, _address_of(Url.of(path)), start, stop, patience)

    def _follow(
        self, path: str, address: str, start: int, stop: int, patience: float
    ) -> tuple[Array, Status]:
        url = Url.of(path)
        for redirects in range(_MOST_REDIRECTS):
            headers = {"Range": f"bytes={start}-{stop - 1}"}
            if url.login and address.startswith(f"{url.scheme}://{url.host}/"):
                headers["Authorization"] = http.basic(url.login)
            # A failure is raised only afterwards, so that the connection can be kept.
            with http.get(address, headers, patience) as answer:
                if answer.status in (_PARTIAL, _OK, _BEYOND_THE_END):
                    if redirects:
                        self._remember(path, address)
                    return _content(answer, start, stop)
            if answer.status not in _REDIRECTS or "Location" not in answer.headers:
                raise http.failure_of(answer, _IF_DENIED)
            address = _redirected(address, answer.headers["Location"])
        raise RequestFailed("is redirected over and over. Check its URL.")

    def _remember(self, path: str, target: str) -> None:
        if len(self._targets) >= _MOST_TARGETS_KEPT:
            self._targets.clear()
        self._targets[path] = target


def _address_of(url: Url) -> str:
    """What the user has escaped stays as it is, since a server may tell %2F from a slash."""
    key = re.sub("%(?![0-9A-Fa-f]{2})", "%25", urllib.parse.quote(url.key, _AS_WRITTEN))
    return f"{url.scheme}://{url.host}/{key}" + f"?{url.query}" * bool(url.query)


def _redirected(address: str, location: str) -> str:
    target = urllib.parse.urljoin(address, location)
    old, new = urllib.parse.urlsplit(address), urllib.parse.urlsplit(target)
    if new.path == f"{old.path}/":  # it is a folder
        raise requests.not_found()
    if new.scheme not in ("https", old.scheme):
        raise RequestFailed(f"is redirected from {old.scheme} to {new.scheme:.20}. Check its URL.")
    return target


def _content(answer: http.Answer, start: int, stop: int) -> tuple[Array, Status]:
    headers = answer.headers
    found = _CONTENT_RANGE.fullmatch(headers.get("Content-Range", ""))
    if answer.status == _BEYOND_THE_END:
        if start:
            raise RequestFailed("gets the answer 416, as if it were shorter.")
        return _NOTHING, Status(0, 0, 0)
    length = headers.get("Content-Length", "")
    if answer.status == _OK and not found and not start and length.isdecimal():
        last, size = int(length) - 1, int(length)  # a range that holds all may be answered so
    elif answer.status == _PARTIAL and found and found[1] and int(found[1]) == start:
        if found[3] == "*":
            raise RequestFailed("is on a server that gives no size. Download it.")
        last, size = int(found[2]), int(found[3])
    else:
        raise requests.no_ranges()
    if last != min(stop, size) - 1:
        raise requests.no_ranges()
    if headers.get("Content-Encoding", "identity") != "identity":
        raise RequestFailed("is on a server that compresses it in transit. Download it.")
    if not size:
        return _NOTHING, Status(0, 0, 0)
    seconds = http.seconds_of(headers.get("Last-Modified", ""))
    status = status_from(size, headers.get("ETag"), seconds)
    content = np.empty(last + 1 - start, np.uint8)
    if answer.readinto(content.data) != len(content):
        raise requests.no_answer(has_timed_out=False)
    return content, status
