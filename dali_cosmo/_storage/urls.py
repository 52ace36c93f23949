"""The URLs that the package works with.

Each carries its spec's `storage` in its scheme, as in s3+pmrgc...://bucket/key, so that it means
the same in any process, and beside any other spec. None holds a password or a query: those stay in
this process's memory, so they cannot reach a cache. `_errors.shown` gives the plain URL back.
"""

import base64
import functools
import json
import re
from typing import NamedTuple

from dali_cosmo._errors import SpecError
from dali_cosmo._spec.paths import expanded, scheme_of
from dali_cosmo._spec.schema import StorageKeys

WEB = ("http", "https")

_PARTS = re.compile(r"([a-z0-9]+)(?:\+([a-z2-7]+))?://([^/]*)/?(.*)", re.S)
_SECRETS = re.compile(r"(\w+://)(?:([^/?]*)@)?([^/?]*)([^?]*)(?:\?(.*))?", re.S)
_logins: dict[str, str] = {}  # user:password, by the server that it is for
_queries: dict[str, str] = {}  # by the URL, or the start of one, that it is for


class Url(NamedTuple):
    scheme: str
    settings: str
    host: str  # or bucket
    key: str

    @classmethod
    def of(cls, path: str) -> "Url":
        parts = _PARTS.fullmatch(path)
        assert parts
        return cls(*parts.groups(""))

    @property
    def storage(self) -> StorageKeys:
        return _decoded(self.settings)

    @property
    def login(self) -> str:
        return _logins.get(f"{self.scheme}://{self.host}", "")

    @property
    def query(self) -> str:
        """That of the nearest URL which this one is, lies below, or matches."""
        own = f"{self.scheme}://{self.host}/{self.key}/"
        starts = (own[:end] for end in range(len(own), 0, -1)) if _queries else ()
        return next((_queries[start] for start in starts if start in _queries), "")


def located(entry: str, storage: StorageKeys) -> str:
    """An entry of `files` or `file` in our form, if it is a URL."""
    if not (scheme := scheme_of(url := expanded(entry))) or Url.of(url).settings:
        return entry
    if scheme in WEB:
        return _without_secrets(url)
    if "@" in Url.of(url).host:
        raise SpecError(f"files: {url} has a login. Put credentials in the provider's variables.")
    if not (keys := storage.model_dump(exclude_defaults=True)):
        return url
    settings = base64.b32encode(json.dumps(keys).encode()).decode().rstrip("=").lower()
    return f"{scheme}+{settings}{url[len(scheme) :]}"


def _without_secrets(url: str) -> str:
    parts = _SECRETS.fullmatch(url)
    assert parts
    scheme, login, host, path, query = parts.groups("")
    if login:
        _logins[scheme + host] = login
    if query:
        _queries[(scheme + host + path.rstrip("/") + "/").partition("{")[0]] = query
    return scheme + host + path


@functools.cache
def _decoded(settings: str) -> StorageKeys:
    text = base64.b32decode(settings.upper() + "=" * (-len(settings) % 8))
    return StorageKeys(**json.loads(text or "{}"))
