"""The URLs that the package works with.

Each carries its spec's `storage` in its scheme, as in s3+pmrgc...://bucket/key, so that it means
the same in any process, and beside any other spec. None holds a password or a query: those stay in
this process's memory, so they cannot reach a cache. A web address has a hash of its query there
instead, since that may choose the file. `_errors.shown` gives the plain URL back.
"""

import base64
import functools
import hashlib
import json
import re
from typing import NamedTuple

from dali_cosmo._errors import SpecError
from dali_cosmo._spec.paths import expanded, scheme_of
from dali_cosmo._spec.schema import StorageKeys

WEB = ("http", "https")

_PARTS = re.compile(r"([a-z0-9]+)(?:\+([a-z2-7]+))?://([^/]*)/?(.*)", re.S)
_SECRETS = re.compile(r"(\w+://)(?:([^/?]*)@)?([^/?]*)([^?]*)(?:\?(.*))?", re.S)
_SERVER = re.compile(r"(\[[^]]*\]|[^:]*)(:\d*)?")
# These parts of a query choose no file, so caches outlast their renewal.
_SIGNATURE = re.compile(r"(x-amz-|x-goog-|(signature|expires|sig|se|st)=)", re.I)
_logins: dict[str, str] = {}  # user:password, by the server that it is for
_queries: dict[str, str] = {}  # by the scheme, with its hash, and the server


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
        return _queries.get(f"{self.scheme}+{self.settings}://{self.host}", "")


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
    return f"{scheme}+{_in_letters(json.dumps(keys).encode())}{url[len(scheme) :]}"


def _without_secrets(url: str) -> str:
    parts = _SECRETS.fullmatch(url)
    assert parts
    scheme, login, host, path, query = parts.groups("")
    if not _SERVER.fullmatch(host):
        raise SpecError(
            "files: a URL's port is no number. In a password, write / as %2F and ? as %3F."
        )
    if login:
        _logins[scheme + host] = login
    if query:
        choice = [path, *(part for part in query.split("&") if not _SIGNATURE.match(part))]
        tag = _in_letters(hashlib.sha256(ascii(choice).encode()).digest()[:10])
        _queries[(scheme := scheme.replace(":", f"+{tag}:")) + host] = query
    return scheme + host + path.rstrip("/")


def _in_letters(content: bytes) -> str:
    return base64.b32encode(content).decode().rstrip("=").lower()


@functools.cache
def _decoded(settings: str) -> StorageKeys:
    text = base64.b32decode(settings.upper() + "=" * (-len(settings) % 8))
    return StorageKeys(**json.loads(text or "{}"))
