"""What zarr-python needs beside it, to decode an array rightly or to fail as others do."""

import json
from typing import Any

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._errors import SpecError
from dali_cosmo._storage.failures import Unreadable


def decoded(array: Any, selection: Any = ...) -> Array:
    try:
        return np.asarray(array[selection])
    except (Unreadable, SpecError, MemoryError):
        raise
    except Exception as error:  # each codec has errors of its own, such as zlib.error
        if isinstance(error, OSError) and error.errno:
            raise
        cause = f"a chunk cannot be decoded ({error!s:.200})"
        raise Unreadable(f"{cause}. The file is damaged: copy it again.") from None


def with_element_sizes(metadata: Array) -> Array:
    """A `.zarray` from netCDF-C gives shuffle the size 0 for an item's. numcodecs would skip it."""
    if b'"shuffle"' not in (text := metadata.tobytes()):
        return metadata
    keys = json.loads(text)
    for codec in (*(keys.get("filters") or ()), keys.get("compressor") or {}):
        if codec.get("id") == "shuffle":
            size = int(codec.get("elementsize", 4))
            codec["elementsize"] = size or np.dtype(keys["dtype"]).itemsize
    return np.frombuffer(json.dumps(keys).encode(), np.uint8)
