"""Finds the store that holds a path, and batches the questions asked while files are found."""

import contextlib
from collections.abc import Iterable, Iterator

from dali_cosmo._errors import DataError, SpecError
from dali_cosmo._os.threads import map_concurrently
from dali_cosmo._spec.paths import scheme_of
from dali_cosmo._storage.failures import Denied, NoRanges, RequestFailed
from dali_cosmo._storage.stores.bucket_requests import forget_clients
from dali_cosmo._storage.stores.http import forget_connections
from dali_cosmo._storage.stores.local import LOCAL as LOCAL
from dali_cosmo._storage.stores.remote import ANSWER_CACHE
from dali_cosmo._storage.stores.store import Store
from dali_cosmo._storage.stores.urls import BUCKET_SCHEMES, WEB_SCHEMES, TaggedUrlStore

_SERVERS = TaggedUrlStore()

# The store for each scheme. Each of these takes whole paths as its keys.
STORES: dict[str, Store] = {
    "": LOCAL,
    **dict.fromkeys(BUCKET_SCHEMES + WEB_SCHEMES, _SERVERS),
}


def store_of(path: str) -> Store:
    """Return the store for a path's scheme. The path itself is its key in that store."""
    scheme = scheme_of(path)
    if scheme not in STORES:
        choices = ", ".join(f"{known}://" for known in STORES if known)
        raise SpecError(
            f"{scheme}:// cannot be read in place. Use {choices}, or download the files."
        )
    return STORES[scheme]


@contextlib.contextmanager
def looking_for_files() -> Iterator[None]:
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


def ask_ahead(paths: Iterable[str]) -> None:
    """Inside `looking_for_files`, request the statuses of the remote paths among these at once.

    A missing file or a refusal is left to whoever needs that status, who knows what it means.
    """
    urls = [path for path in paths if STORES.get(scheme_of(path)) is _SERVERS]
    for result in map_concurrently(_SERVERS.status, urls):
        if isinstance(result, RequestFailed) and not isinstance(result, Denied | NoRanges):
            raise result
