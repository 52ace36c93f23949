"""Feeds the chunk kernels false bytes, addresses, sizes, masks and filters, for some seconds.

Every buffer ends, or in turn begins, at a page that may not be touched, so a step out of bounds
ends the run with a segmentation fault. With nothing falsified, the values must be right.
"""

import ctypes
import dataclasses
import faulthandler
import mmap
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import h5py
import hdf5plugin
import numpy as np

from dali_cosmo._arrays import address_of
from dali_cosmo._formats.chunk_table import chunk_table
from dali_cosmo._formats.hdf5.describe import describe
from dali_cosmo._formats.hdf5.files import with_file
from dali_cosmo._formats.stored_array import Filter
from dali_cosmo._read.codecs import table as codecs
from dali_cosmo._read.kernel import scratch
from dali_cosmo._read.reader import Reader
from dali_cosmo._storage.failures import Unreadable

dice = np.random.default_rng()
EXTREMES = [0, 1, -1, 3, 4, 2**31 - 1, 2**32 - 1, 2**62, 2**63 - 1, -(2**63)]
CODECS = [{}, {}, {"compression": "lzf"}, hdf5plugin.Zstd(), hdf5plugin.LZ4(nbytes=64)]
CODECS += [hdf5plugin.Blosc(), *map(hdf5plugin.Bitshuffle, (0, 8, 16), ("none", "lz4", "zstd"))]


def guarded(size):
    size, page = int(size), mmap.PAGESIZE
    inner = -(-size // page) * page
    memory = np.frombuffer(mmap.mmap(-1, inner + 2 * page), np.uint8)
    for at in (0, page + inner):
        assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(address_of(memory) + at), page, 0)
    start = page + (inner - size) * dice.integers(2)
    return memory[start : start + size]


def random_file(path):
    shape = dice.integers(1, 12, dice.integers(1, 5))
    values = dice.integers(0, dice.choice([3, 255]), shape).astype(dice.choice(["u1", "i2", "f8"]))
    properties, codec = h5py.h5p.create(h5py.h5p.DATASET_CREATE), CODECS[dice.integers(len(CODECS))]
    for name in dice.permutation(["deflate", "shuffle", "fletcher32"])[: dice.integers(4)]:
        if not codec or name == "shuffle":
            getattr(properties, f"set_{name}")()
    with h5py.File(path, "w") as file:
        chunks = tuple(dice.integers(1, shape + 1))
        file.create_dataset("v", data=values, chunks=chunks, dcpl=properties, **codec)
    return values, with_file(str(path), lambda file: describe(file, "v", with_chunks=True))


def falsified(array, content):
    table, kind = chunk_table(array).copy(), dice.integers(6)
    row, array = dice.integers(len(table)), dataclasses.replace(array, chunk_table=table)
    if kind == 0:
        content[dice.integers(table[:, 0].min(), len(content), 4)] = dice.integers(0, 256, 4)
    elif kind == 1:  # damage the header of a compressed chunk
        content[min(table[row, 0] + dice.integers(20), len(content) - 1)] = dice.integers(256)
    elif kind == 2:
        table[row, 0] = dice.choice([*EXTREMES, *(len(content) - dice.integers(0, 40, 9))])
    elif kind == 3 and array.filters:
        size = dice.choice([*EXTREMES[:2], *EXTREMES[3:7], *dice.integers(0, len(content), 9)])
        table[row, 1] = size | dice.integers(8) << 32
    elif kind == 4 and array.filters:
        names = dice.permutation(list(codecs.CODECS))[: dice.integers(1, 4)].tolist()
        settings = (array.dtype.itemsize, 0, int(dice.choice([0, 2, 3])))
        return dataclasses.replace(array, filters=tuple(Filter(n, settings) for n in names))
    else:
        chunks = tuple(size + int(dice.integers(9)) for size in array.chunks)
        return dataclasses.replace(array, chunks=chunks)
    return array


def attempt(values, true_array, is_honest):
    content = guarded(true_array.file_versions[0].size)
    content[:] = np.fromfile(true_array.path, np.uint8)
    array = true_array if is_honest else falsified(true_array, content)
    reader = Reader([array], mmap=False)
    if dice.integers(3):  # as if the file were memory-mapped
        handle = mock.Mock(address=address_of(content), descriptor=-1)
        reader.files.file = lambda file_version: mock.Mock(
            handle=handle, file_version=file_version, notes={}, resting=None
        )
    window = [range(dice.integers(n), n, dice.integers(1, 4)) for n in values.shape]
    expected = values[np.ix_(*window)]
    out = guarded(expected.nbytes).view(values.dtype).reshape(expected.shape)
    try:
        reader.read_cells(0, window, out)
    except Unreadable:
        assert not is_honest
        return "refused"
    assert not is_honest or np.array_equal(out, expected)
    return "read"


def main(seconds):
    faulthandler.enable()
    scratch.aligned_bytes, scratch._MAX_KEPT = guarded, 1
    codecs._SMALL_CHUNK = 64  # so that Blosc's chunks are decoded in parts
    counts, end = {"read": 0, "refused": 0}, time.monotonic() + seconds
    with tempfile.TemporaryDirectory() as folder:
        while time.monotonic() < end:
            values, storage = random_file(Path(folder, "a.h5"))
            for number in range(50):
                counts[attempt(values, storage, is_honest=number < 3)] += 1
    print(counts)


if __name__ == "__main__":
    main(float(sys.argv[1]) if sys.argv[1:] else 60)
