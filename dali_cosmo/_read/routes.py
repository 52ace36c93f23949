"""How an array is read, and why: its "read path" in the manual and in `dali-cosmo inspect`."""

from typing import NamedTuple

from dali_cosmo._formats.registry import format_of_array
from dali_cosmo._formats.stored_array import StoredArray
from dali_cosmo._read.codecs.registry import CODECS, find_c_functions


class Route(NamedTuple):
    """A read path, in words for the user."""

    name: str  # "contiguous", "chunked", "virtual", or the library of its format
    reason: str


def obstacle_of(array: StoredArray) -> str | None:
    """Why only its format's library can read the array. None if the read kernel can."""
    if array.needs_library_because:
        return array.needs_library_because
    for codec_name, _ in array.filters:
        if codec_name not in CODECS:
            return f"{codec_name} filter"
        if find_c_functions(codec_name) is None:
            return f"{codec_name} filter, whose decoder was not found"
    return None


def route_of(array: StoredArray) -> Route:
    """Name the array's read path, with the reason for it."""
    needs_library_because = obstacle_of(array)
    if needs_library_because:
        return Route(format_of_array(array).library, needs_library_because)
    if array.join_axis is not None or array.merged_axis is not None:
        return route_of(array.sources[0])
    if array.mappings is not None:
        return Route("virtual", _why_virtual(array))

    reason = "read in place"
    if array.filters:
        reason = " + ".join(codec.name for codec in array.filters) + " decoded by the loader"
    if array.chunks:
        return Route("chunked", reason)
    return Route("contiguous", reason)


def _why_virtual(array: StoredArray) -> str:
    """An array that is stored in another order of axes is read as a virtual one too."""
    if not array.is_transposed:
        return "read from its sources"
    if array.sources[0].chunks:
        return "transposed chunks"
    return "Fortran order"
