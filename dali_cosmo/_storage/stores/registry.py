"""The store that holds a path, by the scheme that the path begins with."""

import contextlib
from collections.abc import Iterable, Iterator

from dali_cosmo._errors import DataError, SpecError
from dali_cosmo._os.threads import map_concurrently
from dali_cosmo._spec.paths import scheme_of
from dali_cosmo._storage.failures import Denied, NoRanges, RequestFailed
from dali_cosmo._storage.stores.buckets import BucketStore
from dali_cosmo._storage.stores.local import LocalStore
from dali_cosmo._storage.stores.remote import RemoteStore
from dali_cosmo._storage.stores.store import Store
from dali_cosmo._storage.stores.web import WebStore

LOCAL = LocalStore()
_BUCKETS = BucketStore()
_WEB = WebStore()
STORES: dict[str, Store] = {
    "": LOCAL,
    **dict.fromkeys(["s3", "gs", "az"], _BUCKETS),
    **dict.fromkeys(["http", "https"], _WEB),
}


def store_of(path: str) -> Store:
    if (scheme := scheme_of(path)) not in STORES:
        known = ", ".join(f"{each}://" for each in STORES if each)
        raise SpecError(f"{scheme}:// cannot be read in place. Use {known}, or download the files.")
    return STORES[scheme]


@contextlib.contextmanager
def looking_for_files() -> Iterator[None]:
    """Meanwhile servers are asked about each object only once, and a failure is a DataError."""
    try:
        with _BUCKETS.remembering(), _WEB.remembering():
            yield
    except RequestFailed as error:
        raise DataError(f"{error.filename}: {error}") from None


def ask_ahead(paths: Iterable[str]) -> None:
    """While `looking_for_files`, ask for the statuses that will be needed, all at once."""
    far = [path for path in paths if isinstance(STORES.get(scheme_of(path)), RemoteStore)]
    for result in map_concurrently(lambda path: store_of(path).status(path), far):
        if isinstance(result, RequestFailed) and not isinstance(result, Denied | NoRanges):
            raise result
