"""Parses URLs into a store and a key, and converts those to and from single strings.

The rest of the package passes remote paths around as *tagged URLs*, which are the `identity` of a
`StorePath`. One carries its store's settings in its scheme, as in s3+pmrgc...://bucket/key, so that
it means the same in any process and beside any other spec. For a bucket the tag is the spec's
`storage`, and for a web server it is a hash of the URL's query. A tagged URL holds no password and
no query. `_errors.shown` removes the tag from messages.
"""

import base64
import functools
import json
import re
from collections.abc import Mapping

from dali_cosmo._arrays import Array
from dali_cosmo._errors import DataError, SpecError
from dali_cosmo._spec.paths import expanded, scheme_of
from dali_cosmo._spec.schema import StorageKeys
from dali_cosmo._storage.stores.bucket_credentials import Bucket
from dali_cosmo._storage.stores.buckets import BucketStore
from dali_cosmo._storage.stores.path import StorePath
from dali_cosmo._storage.stores.store import Status, Store
from dali_cosmo._storage.stores.web import WebStore, parse_web_url

BUCKET_SCHEMES = ("s3", "gs", "az")
WEB_SCHEMES = ("http", "https")

# scheme+tag://host/key, where the tag and the key are optional.
_TAGGED_URL = re.compile(r"([a-z0-9]+)(?:\+([a-z2-7]+))?://([^/]*)(.*)", re.S)
_BASE32_GROUP = 8  # characters, to a multiple of which base 32 is padded
_MOST_STORES_KEPT = 1024


def parse_url(url: str, storage: StorageKeys) -> StorePath:
    """Return the store and the key of a bucket's or a web server's URL, as a user writes it."""
    scheme, _, host, key = _split_url(url)
    if scheme in WEB_SCHEMES:
        return parse_web_url(url)
    if "@" in host:
        raise SpecError(f"files: {url} has a login. Put credentials in the provider's variables.")
    bucket = Bucket(scheme, host, storage.endpoint, storage.region, storage.anonymous)
    return StorePath(BucketStore(bucket), key)


def located(entry: str, storage: StorageKeys) -> str:
    """Turn an entry of `files` or `file` into a tagged URL. Local paths stay as they are."""
    url = expanded(entry)
    if not scheme_of(url):
        return entry
    _, tag, _, _ = _split_url(url)
    if tag:
        return entry
    return parse_url(url, storage).identity


def parse_tagged_url(url: str) -> StorePath:
    """Return the store and the key that a tagged URL stands for."""
    scheme, tag, host, key = _split_url(url)
    return StorePath(_make_store(scheme, tag, host), key)


class TaggedUrlStore(Store):
    """All buckets and web servers as one store, whose keys are whole tagged URLs.

    It passes each call on to the store that the URL stands for.
    """

    @property
    def prefix(self) -> str:
        return ""

    def exists(self, url: str) -> bool:
        store, key = parse_tagged_url(url)
        return store.exists(key)

    def is_folder(self, url: str) -> bool:
        store, key = parse_tagged_url(url)
        return store.is_folder(key)

    def can_list(self, url: str) -> bool:
        store, key = parse_tagged_url(url)
        return store.can_list(key)

    def glob(self, folder: str, pattern: str) -> list[str]:
        store, key = parse_tagged_url(folder)
        return store.glob(key, pattern)

    def below(self, folder: str) -> Mapping[str, Status]:
        store, folder_key = parse_tagged_url(folder)
        tagged_prefix = folder.removesuffix(folder_key)
        return {tagged_prefix + key: status for key, status in store.below(folder_key).items()}

    def status(self, url: str) -> Status:
        return parse_tagged_url(url).status()

    def is_slow(self, url: str) -> bool:
        return True

    def fetch(self, url: str, start: int, stop: int) -> tuple[Array, Status]:
        return parse_tagged_url(url).fetch(start, stop)


@functools.lru_cache(_MOST_STORES_KEPT)
def _make_store(scheme: str, tag: str, host: str) -> Store:
    if scheme in WEB_SCHEMES:
        return WebStore(scheme, host, query_hash=tag)
    try:
        storage = _decode_settings(tag)
    except (ValueError, TypeError):  # the user has written something like s3+http://
        raise DataError(
            f"{scheme}://{host}: its scheme has a plus. Put the server's address in `storage`."
        ) from None
    return BucketStore(Bucket(scheme, host, storage.endpoint, storage.region, storage.anonymous))


def _split_url(url: str) -> tuple[str, str, str, str]:
    """Return a URL's scheme, tag, host and key."""
    parts = _TAGGED_URL.fullmatch(url)
    assert parts
    scheme, tag, host, key = parts.groups("")
    return scheme, tag, host, key


def _decode_settings(tag: str) -> StorageKeys:
    if not tag:
        return StorageKeys()
    padding = "=" * (-len(tag) % _BASE32_GROUP)
    return StorageKeys(**json.loads(base64.b32decode(tag.upper() + padding)))
