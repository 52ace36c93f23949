"""The store of files on a web server.

Every request is a GET for a range of bytes, even one for a file's status. Servers often treat HEAD
differently from GET, and a URL's signature may be valid for GET alone.
"""

import base64
import dataclasses
import functools
import hashlib
import re
import urllib.parse
from collections.abc import Mapping
from http import HTTPStatus

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._errors import SpecError
from dali_cosmo._spec.schema import StorageKeys
from dali_cosmo._storage.failures import RequestFailed
from dali_cosmo._storage.stores import http, request_errors
from dali_cosmo._storage.stores.backoff import request_with_backoff
from dali_cosmo._storage.stores.path import StorePath
from dali_cosmo._storage.stores.remote import RemoteStore, make_status
from dali_cosmo._storage.stores.store import Status, looks_like_pattern

# scheme://login@host/key?query, where the login and the query are optional.
_URL = re.compile(r"(\w+)://(?:([^/?]*)@)?([^/?]*)([^?]*)(?:\?(.*))?", re.S)
_HOST_AND_PORT = re.compile(r"(\[[^]]*\]|[^:]*)(:\d*)?")  # an IPv6 address is in brackets
# These parameters of a query choose no file, so caches stay valid when they are renewed.
_SIGNATURE_PARAMETER = re.compile(r"(x-amz-|x-goog-|(signature|expires|sig|se|st)=)", re.I)
_QUERY_HASH_BYTES = 10  # a multiple of 5, which base 32 writes without padding

_SAFE_IN_KEY = "/%:@!$&'()*+,;=~"
_PERCENT_THAT_ESCAPES_NOTHING = re.compile("%(?![0-9A-Fa-f]{2})")
_CONTENT_RANGE = re.compile(r"bytes (?:(?P<first>[0-9]+)-(?P<last>[0-9]+)|\*)/(?P<size>[0-9]+|\*)")

_ANSWERS_FROM_THE_FILE = (
    HTTPStatus.PARTIAL_CONTENT,
    HTTPStatus.OK,
    HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE,
)
_REDIRECTS = (301, 302, 303, 307, 308)
_MOST_REDIRECTS = 10
_MOST_REDIRECT_TARGETS_KEPT = 2**16
_ADVICE_IF_DENIED = "If its URL is signed, that may have expired."
_EMPTY_FILE = (np.empty(0, np.uint8), Status(size=0, modified=0, changed=0))

# Secrets stay in this process's memory and out of the stores, so they cannot reach a cache.
_logins: dict[str, str] = {}  # user:password, by the store's prefix
_queries: dict["WebStore", str] = {}
_redirect_targets: dict[StorePath, str] = {}  # the URL to which a file's redirects last led


@dataclasses.dataclass(frozen=True)
class WebStore(RemoteStore):
    """A web server, which cannot list its files.

    Attributes:
        scheme: "http" or "https".
        host: The server's name, with its port if the URL has one.
        query_hash: Stands for the query that is sent with each request, if there is one. A query
            may choose the file, so URLs with different queries are in different stores.
    """

    scheme: str
    host: str
    query_hash: str = ""

    @property
    def prefix(self) -> str:
        return f"{self.scheme}://{self.host}"

    @property
    def identity(self) -> str:
        if not self.query_hash:
            return self.prefix
        return f"{self.scheme}+{self.query_hash}://{self.host}"

    def exists(self, key: str) -> bool:
        return not looks_like_pattern(key) and super().exists(key)

    def is_folder(self, key: str) -> bool:
        return key in ("", "/")

    def can_list(self, key: str) -> bool:
        return False

    def glob(self, folder: str, pattern: str) -> list[str]:
        return []

    def list_recursively(self, folder: str) -> Mapping[str, Status]:
        return {}

    def fetch(self, key: str, start: int, stop: int) -> tuple[Array, Status]:
        attempt = functools.partial(self._attempt_fetch, key, start, stop)
        return request_with_backoff(self.host, self.prefix + key, attempt)

    def _request_status(self, key: str) -> Status:
        _redirect_targets.pop(StorePath(self, key), None)  # it may lead to a newer file by now
        _, status = self.fetch(key, 0, 1)
        return status

    def _attempt_fetch(
        self, key: str, start: int, stop: int, timeout: float
    ) -> tuple[Array, Status]:
        """Fetch a range from where the file was last redirected to, or else from its own URL."""
        path = StorePath(self, key)
        redirect_target = _redirect_targets.get(path)
        if redirect_target:
            try:
                return self._follow_redirects(path, redirect_target, start, stop, timeout)
            except OSError as error:
                if isinstance(error, request_errors.Transient) and error.retry_after:
                    raise
                _redirect_targets.pop(path, None)  # its signature may have expired
        return self._follow_redirects(path, self._url_with_query(key), start, stop, timeout)

    def _follow_redirects(
        self, path: StorePath, url: str, start: int, stop: int, timeout: float
    ) -> tuple[Array, Status]:
        """Fetch a range from `url`, and remember where any redirects have led for this path."""
        login = _logins.get(self.prefix)
        for redirect_count in range(_MOST_REDIRECTS):
            headers = {"Range": f"bytes={start}-{stop - 1}"}
            if login and url.startswith(f"{self.prefix}/"):  # it goes to no other server
                headers["Authorization"] = http.basic_authorization(login)
            with http.get(url, headers, timeout) as response:
                if response.status in _ANSWERS_FROM_THE_FILE:
                    if redirect_count > 0:
                        _remember_redirect(path, url)
                    return _read_range(response, start, stop)
            # An error is raised only after the `with`, so that the connection can be kept.
            if response.status not in _REDIRECTS or "Location" not in response.headers:
                raise http.error_for_response(response, _ADVICE_IF_DENIED)
            url = _resolve_redirect(url, response.headers["Location"])
        raise RequestFailed("is redirected over and over. Check its URL.")

    def _url_with_query(self, key: str) -> str:
        # What the user has escaped stays as it is, since a server may tell %2F from a slash.
        escaped_key = urllib.parse.quote(key or "/", safe=_SAFE_IN_KEY)
        escaped_key = _PERCENT_THAT_ESCAPES_NOTHING.sub("%25", escaped_key)
        query = _queries.get(self)
        if query:
            return f"{self.prefix}{escaped_key}?{query}"
        return f"{self.prefix}{escaped_key}"


def parse_web_url(url: str, storage: StorageKeys) -> StorePath:
    """Split a user's URL into a store and a key, and remember its login and query for requests.

    No key of `storage` applies to a web server.
    """
    parts = _URL.fullmatch(url)
    assert parts
    scheme, login, host, key, query = parts.groups("")
    if not _HOST_AND_PORT.fullmatch(host):
        raise SpecError(
            "files: a URL's port is no number. In a password, write / as %2F and ? as %3F."
        )
    if query:
        store = WebStore(scheme, host, _hash_query(key, query))
        _queries[store] = query
    else:
        store = WebStore(scheme, host)
    if login:
        _logins[store.prefix] = login
    return StorePath(store, key.rstrip("/"))


def _hash_query(key: str, query: str) -> str:
    """Hash the parameters that may choose the file, with the key, since each has its signature."""
    parameters = [part for part in query.split("&") if not _SIGNATURE_PARAMETER.match(part)]
    digest = hashlib.sha256(ascii([key, *parameters]).encode()).digest()
    return base64.b32encode(digest[:_QUERY_HASH_BYTES]).decode().lower()


def _remember_redirect(path: StorePath, target: str) -> None:
    if len(_redirect_targets) >= _MOST_REDIRECT_TARGETS_KEPT:
        _redirect_targets.clear()
    _redirect_targets[path] = target


def _resolve_redirect(url: str, location: str) -> str:
    """Return the URL that a Location header leads to, unless it is a folder or drops TLS."""
    target = urllib.parse.urljoin(url, location)
    old = urllib.parse.urlsplit(url)
    new = urllib.parse.urlsplit(target)
    if new.path == f"{old.path}/":  # servers redirect to a folder's name with a slash
        raise request_errors.not_found()
    if new.scheme not in ("https", old.scheme):
        raise RequestFailed(f"is redirected from {old.scheme} to {new.scheme:.20}. Check its URL.")
    return target


def _read_range(response: http.Response, start: int, stop: int) -> tuple[Array, Status]:
    """Read a response's body, after checking that it is exactly the range that was asked for."""
    if response.status == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
        if start > 0:
            raise RequestFailed("gets the answer 416, as if it were shorter.")
        return _EMPTY_FILE

    body_stop, file_size = _parse_extent(response, start)
    if body_stop != min(stop, file_size):
        raise request_errors.no_ranges()
    if response.headers.get("Content-Encoding", "identity") != "identity":
        raise RequestFailed("is on a server that compresses it in transit. Download it.")
    if file_size == 0:
        return _EMPTY_FILE

    last_modified = http.parse_date(response.headers.get("Last-Modified", ""))
    status = make_status(file_size, response.headers.get("ETag"), last_modified)
    content = np.empty(body_stop - start, np.uint8)
    if response.readinto(content.data) != len(content):
        raise request_errors.connection_failed()
    return content, status


def _parse_extent(response: http.Response, start: int) -> tuple[int, int]:
    """Return where in the file the body stops, and the file's size. It must begin at `start`."""
    content_range = _CONTENT_RANGE.fullmatch(response.headers.get("Content-Range", ""))
    if content_range is None:
        # A server may answer a range that covers the whole file as if none had been asked for.
        length = response.headers.get("Content-Length", "")
        if response.status == HTTPStatus.OK and start == 0 and length.isdecimal():
            return int(length), int(length)
        raise request_errors.no_ranges()

    first = content_range["first"]
    if response.status != HTTPStatus.PARTIAL_CONTENT or first is None or int(first) != start:
        raise request_errors.no_ranges()
    if content_range["size"] == "*":
        raise RequestFailed("is on a server that gives no size. Download it.")
    return int(content_range["last"]) + 1, int(content_range["size"])
