"""HDF5's filters: the codec that each number stands for, and the plugins that some need."""

import contextlib
import importlib
from typing import NamedTuple

import h5py

from dali_cosmo._formats.stored_array import Filter
from dali_cosmo._storage.failures import Unreadable

_CODECS = {
    1: "gzip", 2: "shuffle", 3: "fletcher32", 4: "szip", 5: "n-bit", 6: "scale-offset",
    307: "bzip2", 32000: "lzf", 32001: "blosc", 32004: "lz4", 32008: "bitshuffle", 32013: "zfp",
    32015: "zstd", 32026: "blosc2",
}  # fmt: skip
_BITSHUFFLE_PACKINGS = (0, 2, 3)  # none, LZ4 and zstd


class StoredFilter(NamedTuple):
    id: int
    name: str
    settings: tuple[int, ...]

    def as_filter(self) -> Filter:
        """Bitshuffle's settings begin with its version."""
        return Filter(self.name, self.settings[2:5] if self.name == "bitshuffle" else self.settings)

    def is_plain(self, cell_bytes: int) -> bool:
        """Whether the codec of this name undoes it."""
        element, block, packing, *_ = (*self.as_filter().settings, 0, 0, 0)
        if self.id in _CODECS and self.name == "bitshuffle":
            return element == cell_bytes and block % 8 == 0 and packing in _BITSHUFFLE_PACKINGS
        return self.id in _CODECS and (self.name != "shuffle" or self.settings == (cell_bytes,))


def filters_in(properties: h5py.h5p.PropDCID) -> list[StoredFilter]:
    """A dataset's filters, in the order applied. `dataset.compression` misses plugins."""
    stored = (properties.get_filter(place) for place in range(properties.get_nfilters()))
    return [
        StoredFilter(code, _CODECS.get(code) or name.decode(errors="replace") or "unnamed", own)
        for code, _, own, name in stored
    ]


def load_filters(dataset: h5py.Dataset) -> None:
    def missing() -> list[StoredFilter]:
        applied = filters_in(dataset.id.get_create_plist())
        return [each for each in applied if not h5py.h5z.filter_avail(each.id)]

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
