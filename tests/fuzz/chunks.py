"""Fuzzes the read kernel and the codecs with false bytes, addresses, sizes, masks and filters.

    python tests/fuzz/chunks.py [SECONDS] [SEED]

The kernels are compiled in the checked mode. Every buffer ends, or else begins, at a guard page
that may not be touched, so a step out of bounds ends the run with a segmentation fault. With
nothing falsified, the values must be right.
"""

import collections
import ctypes
import dataclasses
import faulthandler
import logging
import mmap
import os
import sys
import tempfile
import time
from pathlib import Path

import h5py
import hdf5plugin
import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))

from support import reader_of

from dali_cosmo._arrays import address_of, aligned_bytes
from dali_cosmo._formats.chunk_table import chunk_table
from dali_cosmo._formats.hdf5.describe import describe_by_name
from dali_cosmo._formats.hdf5.files import with_file
from dali_cosmo._formats.stored_array import Filter
from dali_cosmo._jit.compiler import Kernel
from dali_cosmo._os.mapped_files import FileMapping
from dali_cosmo._read.codecs import registry as codec_table
from dali_cosmo._read.codecs.chain import Decoder, buffer_size_for_chunk, decode_chunk
from dali_cosmo._storage.failures import Unreadable

HONEST_READS_PER_FILE = 3
FALSIFIED_READS_PER_FILE = 47

EXTREME_SIZES = [0, 1, 3, 4, 2**31 - 1, 2**32 - 1]
EXTREME_ADDRESSES = [*EXTREME_SIZES, -1, 2**62, 2**63 - 1, -(2**63)]
COMPRESSIONS = [
    {},
    {},
    {"compression": "lzf"},
    hdf5plugin.Zstd(),
    hdf5plugin.LZ4(nbytes=64),
    hdf5plugin.Blosc(),
    hdf5plugin.Bitshuffle(nelems=0, cname="none"),
    hdf5plugin.Bitshuffle(nelems=8, cname="lz4"),
    hdf5plugin.Bitshuffle(nelems=16, cname="zstd"),
]
# The columns of a chunk table. The second has the filter mask in its upper half.
ADDRESS = 0
SIZE_AND_MASK = 1
PROT_NONE = 0

seed = int(sys.argv[2]) if sys.argv[2:] else int.from_bytes(os.urandom(4), "little")
random = np.random.default_rng(seed)
libc = ctypes.CDLL(None)


def pick(options):
    return options[random.integers(len(options))]


# Guard pages


def guarded_bytes(size):
    """Bytes that lie between two guard pages, and touch one of them."""
    size = int(size)
    page = mmap.PAGESIZE
    usable_size = size + -size % page
    memory = np.frombuffer(mmap.mmap(-1, page + usable_size + page), np.uint8)
    for guard_offset in (0, page + usable_size):
        guard = ctypes.c_void_p(address_of(memory) + guard_offset)
        assert libc.mprotect(guard, page, PROT_NONE) == 0
    start = pick([page, page + usable_size - size])
    return memory[start : start + size]


def guarded_copy(content):
    copy = guarded_bytes(len(content))
    copy[:] = content
    return copy


class GuardedMapping:
    """Stands in for a `FileMapping`, with a copy of the file between guard pages."""

    has_failed = False

    def __init__(self, descriptor, size):
        self._content = guarded_copy(np.frombuffer(os.pread(descriptor, size, 0), np.uint8))
        self._failure = np.zeros(1, np.int64)
        self.size = size
        self.address = address_of(self._content)
        self.failure_address = address_of(self._failure)


def replace_in_package(original, replacement):
    """Replace a function or class in every module that has imported it."""
    for name, module in list(sys.modules.items()):
        if name.startswith("dali_cosmo") and vars(module).get(original.__name__) is original:
            setattr(module, original.__name__, replacement)


# Files, true and false


def write_random_file(path):
    """Write a small dataset with random chunks and filters, and return its values."""
    shape = random.integers(1, 12, size=random.integers(1, 5))
    values = random.integers(pick([3, 255]), size=shape).astype(pick(["u1", "i2", "f8"]))
    compression = pick(COMPRESSIONS)
    properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    for name in random.permutation(["deflate", "shuffle", "fletcher32"])[: random.integers(4)]:
        if not compression or name == "shuffle":
            getattr(properties, f"set_{name}")()
    chunks = tuple(random.integers(1, shape + 1))
    with h5py.File(path, "w") as file:
        file.create_dataset("v", data=values, chunks=chunks, dcpl=properties, **compression)
    return values


def overwrite_unnoticed(path, content):
    """Change a file's bytes, but not its size or its time."""
    status = os.stat(path)
    with open(path, "r+b") as file:
        file.write(content)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def random_filters(itemsize):
    names = random.permutation(list(codec_table.CODECS))[: random.integers(1, 4)].tolist()
    bitshuffle_settings = (itemsize, 0, pick([0, 2, 3]))  # shuffle takes the first
    return tuple(Filter(name, bitshuffle_settings) for name in names)


def falsify(array, content):
    """Falsify either the file's `content`, in place, or the copy of `array` that is returned."""
    table = chunk_table(array).copy()
    array = dataclasses.replace(array, chunk_table=table)
    chunk = random.integers(len(table))
    file_size = len(content)
    kind = pick(["bytes", "header", "address", "size", "filters", "chunk shape"])

    if kind == "bytes":
        offsets = random.integers(table[:, ADDRESS].min(), file_size, size=4)
        content[offsets] = random.integers(256, size=4)
    elif kind == "header":
        offset = table[chunk, ADDRESS] + random.integers(20)
        content[min(offset, file_size - 1)] = random.integers(256)
    elif kind == "address":
        near_the_end = file_size - random.integers(40, size=9)
        table[chunk, ADDRESS] = pick([*EXTREME_ADDRESSES, *near_the_end])
    elif kind == "size" and array.filters:
        size = pick([*EXTREME_SIZES, *random.integers(file_size, size=9)])
        filter_mask = random.integers(8)
        table[chunk, SIZE_AND_MASK] = size | (filter_mask << 32)
    elif kind == "filters" and array.filters:
        array = dataclasses.replace(array, filters=random_filters(array.dtype.itemsize))
    else:
        larger_chunks = tuple(size + int(random.integers(9)) for size in array.chunks)
        array = dataclasses.replace(array, chunks=larger_chunks)
    return array


# What is tried on them


def read_random_cells(array, values):
    """Read through the read kernel, and say whether the result is "right", "wrong" or "refused"."""
    cells = [range(random.integers(size), size, random.integers(1, 4)) for size in values.shape]
    expected = values[np.ix_(*cells)]
    out = guarded_bytes(expected.nbytes).view(values.dtype).reshape(expected.shape)
    reader = reader_of(array, mmap=pick([True, True, False]))
    try:
        reader.read_cells(0, cells, out)
    except Unreadable:
        return "refused"
    finally:
        reader.close()
    return "right" if np.array_equal(out, expected) else "wrong"


@Kernel
def decode(
    decoders: Decoder,
    num_decoders: int,
    source: int,
    size: int,
    result: int,
    chunk_bytes: int,
    spares: int,
    capacity: int,
):
    decode_chunk(
        decoders, num_decoders, 0, source, size, result, capacity, chunk_bytes, spares, capacity
    )


def decode_random_chunk(array, true_table, content):
    """Run the codecs alone, with guard pages around the one chunk and around each buffer."""
    address, size_and_mask = pick(true_table)
    size = size_and_mask & 0xFFFFFFFF
    size = pick([size, size, random.integers(size)])
    source = guarded_copy(content[address : address + size])
    chunk_bytes = int(np.prod(array.chunks)) * array.dtype.itemsize
    capacity = buffer_size_for_chunk(chunk_bytes)
    result = guarded_bytes(capacity)
    spares = guarded_bytes(2 * capacity)
    decoders = codec_table.decoders_for(array.filters)
    decode(
        address_of(decoders),
        len(decoders),
        address_of(source),
        len(source),
        address_of(result),
        chunk_bytes,
        address_of(spares),
        capacity,
    )


def fuzz_file(path, outcomes):
    values = write_random_file(path)
    true_array = with_file(str(path), lambda file: describe_by_name(file, "v", with_chunks=True))
    true_array = dataclasses.replace(true_array, chunk_table=chunk_table(true_array))
    true_table = true_array.chunk_table
    true_content = np.fromfile(path, np.uint8)

    for _ in range(HONEST_READS_PER_FILE):
        assert read_random_cells(true_array, values) == "right"
    for _ in range(FALSIFIED_READS_PER_FILE):
        content = true_content.copy()
        array = falsify(true_array, content)
        overwrite_unnoticed(path, content)
        outcomes[read_random_cells(array, values)] += 1  # "wrong" if no checksum could tell
        if array.filters:
            decode_random_chunk(array, true_table, content)


def main(seconds):
    print(f"seed {seed}", flush=True)
    faulthandler.enable()
    logging.disable(logging.WARNING)  # of the chunks whose false address is 0, for unwritten
    os.environ["DALI_COSMO_CHECK_KERNELS"] = "1"
    replace_in_package(aligned_bytes, guarded_bytes)
    replace_in_package(FileMapping, GuardedMapping)
    codec_table._SMALL_CHUNK = 64  # so that Blosc's chunks are decoded in parts

    outcomes = collections.Counter()
    deadline = time.monotonic() + seconds
    with tempfile.TemporaryDirectory() as folder:
        while time.monotonic() < deadline:
            path = Path(folder, f"{outcomes.total()}.h5")
            fuzz_file(path, outcomes)
            path.unlink()
    print(dict(outcomes))


if __name__ == "__main__":
    main(float(sys.argv[1]) if sys.argv[1:] else 60)
