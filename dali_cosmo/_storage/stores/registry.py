"""Turns what users write into paths, and batches the questions asked while files are found."""

import contextlib
from collections.abc import Callable, Iterable, Iterator

from dali_cosmo._errors import DataError, SpecError
from dali_cosmo._os.threads import map_concurrently
from dali_cosmo._spec.paths import expand_path, scheme_of
from dali_cosmo._spec.schema import Schema, StorageKeys
from dali_cosmo._storage.failures import Denied, NoRanges, RequestFailed
from dali_cosmo._storage.stores.bucket_requests import forget_clients
from dali_cosmo._storage.stores.buckets import parse_bucket_url, refuse_login
from dali_cosmo._storage.stores.http import forget_connections
from dali_cosmo._storage.stores.local import LOCAL
from dali_cosmo._storage.stores.path import StorePath
from dali_cosmo._storage.stores.remote import ANSWER_CACHE, RemoteStore
from dali_cosmo._storage.stores.web import parse_web_url

# For each scheme, the function that splits its URLs into a store and a key.
STORES: dict[str, Callable[[str, StorageKeys], StorePath]] = {
    "s3": parse_bucket_url,
    "gs": parse_bucket_url,
    "az": parse_bucket_url,
    "http": parse_web_url,
    "https": parse_web_url,
}


def parse_path(entry: str, storage: StorageKeys) -> StorePath:
    """Turn an entry of `files` or a `file` into a path, whose key may still be a pattern.

    A URL's login and query stay out of the path. This process remembers them for its requests.
    """
    text = expand_path(entry)
    scheme = scheme_of(text)
    if not scheme:
        return StorePath(LOCAL, text)
    if scheme not in STORES:
        refuse_login(text)
        choices = ", ".join(f"{known}://" for known in STORES)
        raise SpecError(
            f"{scheme}:// cannot be read in place. Use {choices}, or download the files."
        )
    return STORES[scheme](text, storage)


def identify_entry(entry: str, storage: StorageKeys) -> str:
    """Return a text that stands for an entry in a cache. A local entry stands for itself.

    It holds no secret, and stays the same when a signature is renewed. It cannot be parsed again.
    """
    scheme = scheme_of(expand_path(entry))
    if not scheme:
        return entry
    if scheme not in STORES:
        return scheme  # it is an error only in a split that is read
    return parse_path(entry, storage).identity


def with_entries_identified(schema: Schema) -> Schema:
    """Return a schema that may be hashed and saved: see `identify_entry`. It finds no files."""
    return schema.with_paths_changed(lambda entry: identify_entry(entry, schema.storage))


def remember_secrets(schema: Schema) -> None:
    """Tell a new process the logins and queries of a schema's URLs, which paths do not carry."""
    with_entries_identified(schema)  # which parses each URL


@contextlib.contextmanager
def finding_files() -> Iterator[None]:
    """Inside this context, ask servers about each file only once, and fail with a DataError.

    Credentials, proxies and certificates are read from the environment anew.
    """
    forget_clients()
    forget_connections()
    try:
        with ANSWER_CACHE.activated():
            yield
    except RequestFailed as error:
        raise DataError(f"{error.filename}: {error}") from None


def prefetch_statuses(paths: Iterable[StorePath]) -> None:
    """Inside `finding_files`, request the statuses of the remote paths among these at once.

    A missing file or a refusal is left to whoever needs that status, who knows what it means.
    """
    on_servers = [path for path in paths if path.store.is_on_server]  # quicker than `isinstance`
    remote_paths = [path for path in on_servers if isinstance(path.store, RemoteStore)]
    for result in map_concurrently(StorePath.status, remote_paths):
        if isinstance(result, RequestFailed) and not isinstance(result, Denied | NoRanges):
            raise result
