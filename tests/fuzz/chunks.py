"""Lies to the chunk kernels for some seconds: about bytes, addresses, sizes, masks and filters.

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

import h5py
import numpy as np
from dali_cosmo._formats.chunk_index import chunk_index
from dali_cosmo._formats.handles import RawFile
from dali_cosmo._formats.storage import describe, slices

from dali_cosmo._formats import chunked
from dali_cosmo._formats.files import Unreadable, with_file
from dali_cosmo._native.memory import address_of

dice = np.random.default_rng()
EXTREMES = [0, 1, -1, 3, 4, 2**31 - 1, 2**32 - 1, 2**62, 2**63 - 1, -(2**63)]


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
    properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    for name in dice.permutation(["deflate", "shuffle", "fletcher32"])[: dice.integers(4)]:
        getattr(properties, f"set_{name}")()
    with h5py.File(path, "w") as file:
        chunks = tuple(dice.integers(1, shape + 1))
        file.create_dataset("v", data=values, chunks=chunks, dcpl=properties)
    return values, with_file(str(path), lambda file: describe(file, "v"))


def falsify(storage, index, content):
    row, kind = dice.integers(len(index)), dice.integers(5)
    if kind == 0:
        content[dice.integers(index[:, 0].min(), len(content), 4)] = dice.integers(0, 256, 4)
    elif kind == 1:
        index[row, 0] = dice.choice([*EXTREMES, *(len(content) - dice.integers(0, 40, 9))])
    elif kind == 2 and storage.filters:
        size = dice.choice([*EXTREMES[:2], *EXTREMES[3:7], *dice.integers(0, len(content), 9)])
        index[row, 1] = size | dice.integers(8) << 32
    elif kind == 3 and storage.filters:
        filters = dice.permutation([1, 2, 3])[: dice.integers(1, 4)]
        return dataclasses.replace(storage, filters=tuple(filters.tolist()))
    else:
        return dataclasses.replace(
            storage, chunks=tuple(c + int(dice.integers(9)) for c in storage.chunks)
        )
    return storage


def attempt(values, true_storage, true_index, is_honest):
    file, index = RawFile(true_storage.stamps[0], True), true_index.copy()
    content = guarded(len(file.mapped))
    content[:] = file.mapped
    storage = true_storage if is_honest else falsify(true_storage, index, content)
    file.mapped = content if dice.integers(3) else None
    chunked.chunk_index = lambda _: index
    window = tuple(range(dice.integers(n), n, dice.integers(1, 4)) for n in values.shape)
    expected = values[slices(window)]
    out = guarded(expected.nbytes).view(values.dtype).reshape(expected.shape)
    try:
        chunked.ChunkReader().read(file, storage, window, out)
    except Unreadable:
        assert not is_honest
        return "refused"
    assert not is_honest or np.array_equal(out, expected)
    return "read"


def main(seconds):
    faulthandler.enable()
    chunked.aligned_bytes, chunked._MAX_SLOTS = guarded, 1
    counts, end = {"read": 0, "refused": 0}, time.monotonic() + seconds
    with tempfile.TemporaryDirectory() as folder:
        while time.monotonic() < end:
            values, storage = random_file(Path(folder, "a.h5"))
            index = chunk_index(storage)
            for number in range(50):
                counts[attempt(values, storage, index, is_honest=number < 3)] += 1
    print(counts)


if __name__ == "__main__":
    main(float(sys.argv[1]) if sys.argv[1:] else 60)
