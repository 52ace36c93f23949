"""HDF5's filters: their names, and loading the plugins that some need."""

import contextlib
import importlib
from typing import NamedTuple

import h5py

from dali_cosmo._hdf5.files import Unreadable

GZIP, SHUFFLE, FLETCHER32 = 1, 2, 3
_NAMES = {
    GZIP: "gzip", SHUFFLE: "shuffle", FLETCHER32: "fletcher32", 4: "szip", 5: "n-bit",
    6: "scale-offset", 307: "bzip2", 32000: "lzf", 32001: "blosc", 32004: "lz4",
    32008: "bitshuffle", 32013: "zfp", 32015: "zstd", 32026: "blosc2",
}  # fmt: skip


class Filter(NamedTuple):
    id: int
    name: str
    settings: tuple[int, ...]


def filters_of(dataset: h5py.Dataset) -> list[Filter]:
    """In the order in which they were applied. `dataset.compression` misses plugins."""
    properties = dataset.id.get_create_plist()
    stored = (properties.get_filter(place) for place in range(properties.get_nfilters()))
    return [
        Filter(code, _NAMES.get(code) or name.decode(errors="replace") or "unnamed", settings)
        for code, _, settings, name in stored
    ]


def load_filters(dataset: h5py.Dataset) -> None:
    def missing() -> list[Filter]:
        return [each for each in filters_of(dataset) if not h5py.h5z.filter_avail(each.id)]

    if missing():
        with contextlib.suppress(ImportError):
            importlib.import_module("hdf5plugin")
    for each in missing():
        try:  # a writer that lacked an optional filter skipped it, and then so can we
            dataset[(slice(1),) * dataset.ndim]
        except OSError:
            raise Unreadable(
                f"needs the HDF5 filter {each.name} (id {each.id}). Run `pip install hdf5plugin`; "
                "if that lacks it, put the filter's own plugin on HDF5_PLUGIN_PATH."
            ) from None
