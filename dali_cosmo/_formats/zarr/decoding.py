"""Reads values through zarr-python, so that it decodes rightly and fails as other formats do."""

import json
from typing import Any

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._errors import SpecError
from dali_cosmo._storage.failures import Unreadable

DEFAULT_SHUFFLE_BYTES = 4  # numcodecs' default for the `elementsize` of its shuffle


def read_values(array: Any, selection: Any = ...) -> Array:
    """Read from one of zarr-python's arrays. A chunk that cannot be decoded raises `Unreadable`."""
    try:
        return np.asarray(array[selection])
    except (Unreadable, SpecError, MemoryError):
        raise
    except Exception as error:  # each codec has errors of its own, such as zlib.error
        if isinstance(error, OSError) and error.errno:  # from the storage, so perhaps transient
            raise
        cause = f"a chunk cannot be decoded ({error!s:.200})"
        raise Unreadable(f"{cause}. The file is damaged: copy it again.") from None


def correct_shuffle_size(zarray: Array) -> Array:
    """Correct the bytes of a `.zarray` file that netCDF-C wrote, and leave others as they are.

    netCDF-C gives shuffle an `elementsize` of 0 to mean the size of one value. numcodecs takes
    that to mean no shuffle at all, and would silently give wrong values.
    """
    text = zarray.tobytes()
    if b'"shuffle"' not in text:
        return zarray
    metadata = json.loads(text)
    for codec in list_version_2_codecs(metadata):
        if codec.get("id") == "shuffle":
            element_bytes = int(codec.get("elementsize", DEFAULT_SHUFFLE_BYTES))
            codec["elementsize"] = element_bytes or np.dtype(metadata["dtype"]).itemsize
    return np.frombuffer(json.dumps(metadata).encode(), np.uint8)


def list_version_2_codecs(metadata: dict[str, Any]) -> list[dict[str, Any]]:
    """List the filters and then the compressor of a Zarr 2 array, as the writer applied them."""
    codecs = list(metadata.get("filters") or ())
    if metadata.get("compressor"):
        codecs.append(metadata["compressor"])
    return codecs
