"""HDF5's filters: the codec that each number stands for, and the plugins that some need."""

import contextlib
import importlib
from typing import NamedTuple

import h5py

from dali_cosmo._formats.stored_array import Filter
from dali_cosmo._storage.failures import Unreadable

# By the numbers that the HDF Group has registered. The name that a file gives could be anything.
_FILTER_NAMES = {
    1: "gzip",
    2: "shuffle",
    3: "fletcher32",
    4: "szip",
    5: "n-bit",
    6: "scale-offset",
    307: "bzip2",
    32000: "lzf",
    32001: "blosc",
    32004: "lz4",
    32008: "bitshuffle",
    32013: "zfp",
    32015: "zstd",
    32026: "blosc2",
}
_BITSHUFFLE_COMPRESSIONS = (0, 2, 3)  # none, LZ4 and zstd
_BITSHUFFLE_BLOCK_MULTIPLE = 8  # values


class StoredFilter(NamedTuple):
    """A filter as a dataset records it."""

    id: int
    name: str
    settings: tuple[int, ...]  # HDF5's "client data"

    def as_filter(self) -> Filter:
        """Give it as the read kernel's codec takes it."""
        if self.name == "bitshuffle":  # its first two settings are its version
            return Filter(self.name, self.settings[2:5])
        return Filter(self.name, self.settings)

    def matches_codec(self, cell_bytes: int) -> bool:
        """Whether our codec of this name, if we have one, undoes it for cells of this size."""
        if self.id not in _FILTER_NAMES:
            return False
        if self.name == "shuffle":
            return self.settings == (cell_bytes,)
        if self.name == "bitshuffle":
            settings = (*self.as_filter().settings, 0, 0, 0)  # those left out default to 0
            element_bytes, block_size, compression = settings[:3]
            return (
                element_bytes == cell_bytes
                and block_size % _BITSHUFFLE_BLOCK_MULTIPLE == 0
                and compression in _BITSHUFFLE_COMPRESSIONS
            )
        return True


def list_filters(properties: h5py.h5p.PropDCID) -> list[StoredFilter]:
    """List a dataset's filters, in the order applied. h5py's `compression` misses plugins."""
    filters = []
    for index in range(properties.get_nfilters()):
        filter_id, _flags, settings, stored_name = properties.get_filter(index)
        name = _FILTER_NAMES.get(filter_id) or stored_name.decode(errors="replace") or "unnamed"
        filters.append(StoredFilter(filter_id, name, settings))
    return filters


def load_filters(dataset: h5py.Dataset) -> None:
    """Make sure that HDF5 can decode the dataset. This imports hdf5plugin only if it is needed."""
    if not _list_unavailable_filters(dataset):
        return
    with contextlib.suppress(ImportError):
        importlib.import_module("hdf5plugin")
    unavailable = _list_unavailable_filters(dataset)
    if not unavailable:
        return
    # A writer that lacked an optional filter skipped it, and then so can we. One cell tells.
    first_cell = (slice(1),) * dataset.ndim
    try:
        dataset[first_cell]
    except OSError:
        needed = unavailable[0]
        raise Unreadable(
            f"needs the HDF5 filter {needed.name} (id {needed.id}). Run `pip install hdf5plugin`; "
            "if that lacks it, put the filter's own plugin on HDF5_PLUGIN_PATH."
        ) from None


def _list_unavailable_filters(dataset: h5py.Dataset) -> list[StoredFilter]:
    filters = list_filters(dataset.id.get_create_plist())
    return [stored for stored in filters if not h5py.h5z.filter_avail(stored.id)]
