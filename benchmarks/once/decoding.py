"""The limit for compressed data: the codec's C function alone, once on each chunk, on all cores.

The chunks are in RAM, and a thread decodes all of its own into one buffer. It is the library that
the loader calls. HDF5's shuffle is not undone.
"""

import ctypes
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import h5py
import numpy as np

from benchmarks.once.data import ARRAY, DEFAULT, Data
from benchmarks.once.turns import CORES
from benchmarks.timing import time_call
from dali_cosmo._arrays import address_of
from dali_cosmo._jit.compiler import Kernel
from dali_cosmo._jit.memory import Numbers, as_c_int, call
from dali_cosmo._read.codecs.registry import find_c_functions

_NUM_ARGUMENTS = 6  # C ignores those that a function does not take
_LEAST_SECONDS = 0.5


@Kernel
def _call_on_rows(function: int, arguments: Numbers, num_rows: int, results: Numbers) -> None:
    """Call a C function on each row of arguments. A loop in Python would contend for the GIL."""
    for row in range(num_rows):
        at = row * _NUM_ARGUMENTS
        result = call(
            function,
            arguments[at],
            arguments[at + 1],
            arguments[at + 2],
            arguments[at + 3],
            arguments[at + 4],
            arguments[at + 5],
        )
        results[row] = as_c_int(result)


class _Share:
    """One thread's chunks, with the arguments that decode them."""

    def __init__(self, codec: str, chunks: Sequence[bytes]) -> None:
        functions = find_c_functions(codec)
        self._function = functions[0]
        self._chunks = [np.frombuffer(chunk, np.uint8) for chunk in chunks]
        self._last_decoded = _find_other_decoder(codec)(chunks[-1])
        size = len(self._last_decoded)
        self._target = np.ones(size, np.uint8)
        target = address_of(self._target)
        sources = [(address_of(chunk), len(chunk)) for chunk in self._chunks]
        self._success = size
        if codec == "gzip":
            decompressor = ctypes.CFUNCTYPE(ctypes.c_void_p)(functions[1])()
            rows = [(decompressor, source, length, target, size, 0) for source, length in sources]
            self._success = 0
        elif codec == "zstd":
            rows = [(target, size, source, length, 0, 0) for source, length in sources]
        else:
            num_threads = 1
            rows = [(source, target, size, num_threads, 0, 0) for source, _ in sources]
        self._arguments = np.array(rows, np.int64)
        self._results = np.full(len(rows), -1, np.int64)

    def decode(self) -> None:
        arguments = address_of(self._arguments)
        _call_on_rows(self._function, arguments, len(self._results), address_of(self._results))

    def check(self) -> None:
        if (self._results != self._success).any() or self._target.tobytes() != self._last_decoded:
            raise AssertionError("A chunk did not decode.")


def _find_other_decoder(codec: str) -> Callable[[bytes], bytes]:
    if codec == "gzip":
        return zlib.decompress
    import numcodecs

    return numcodecs.get_codec({"id": codec}).decode


def _read_hdf5_chunks(path: Path) -> list[bytes]:
    places = []
    with h5py.File(path) as file:
        file[ARRAY].id.chunk_iter(places.append)
    stored = path.read_bytes()
    return [stored[place.byte_offset : place.byte_offset + place.size] for place in places]


def samples_per_second(data: Data, copy: str) -> float:
    """The speed of decoding a copy: that in default chunks, or one that is named for its codec."""
    if copy == DEFAULT:
        codec = "gzip"
        chunks = [chunk for path in data.paths(copy) for chunk in _read_hdf5_chunks(path)]
    else:
        codec = copy
        chunks = [path.read_bytes() for path in data.files(copy) if path.suffix != ".json"]
    num_threads = min(CORES, len(chunks))
    shares = [_Share(codec, chunks[thread::num_threads]) for thread in range(num_threads)]
    _call_on_rows(0, 0, 0, 0)  # loads the kernel
    passes = 0
    seconds = 0.0
    with ThreadPoolExecutor(num_threads) as pool:
        while seconds < _LEAST_SECONDS:
            seconds += time_call(lambda: list(pool.map(_Share.decode, shares)))
            passes += 1
    for share in shares:
        share.check()
    return passes * data.num_samples / seconds
