"""The store that holds a path, by the scheme that the path begins with."""

from dali_cosmo._errors import SpecError
from dali_cosmo._spec.paths import scheme_of
from dali_cosmo._storage.local import LocalStore
from dali_cosmo._storage.store import Store

STORES: dict[str, Store] = {
    "": LocalStore(),
}


def store_of(path: str) -> Store:
    if (scheme := scheme_of(path)) not in STORES:
        raise SpecError(f"{scheme}:// cannot be read in place. Download the files, and name those.")
    return STORES[scheme]
