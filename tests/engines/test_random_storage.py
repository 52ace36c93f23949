"""Every way to store channels, through every way to keep them, against plain NumPy."""

import itertools

import h5py
import numpy as np
import pytest
from random_choices import pick
from support import make_entries_small

from dali_cosmo.torch import Loader

pytestmark = pytest.mark.filterwarnings("ignore:.*(times the bytes|never written|no bytes)")

AXES = "ncxy"
CROP = 4
TYPES = ["u1", "<i2", ">i2", "f2", "<f4", ">f4", "f8"]


def draw_chunks(random, axes, shape):
    chunks = []
    for axis, length in zip(axes, shape, strict=True):
        part = 1 if axis == "c" else int(random.integers(-(-length // 4), length + 1))
        chunks.append(pick(random, [part, part, length]))
    return tuple(chunks)


def write_hdf5(random, path, stored, chunks):
    """Each writer returns what the file then holds."""
    hdf5plugin = pytest.importorskip("hdf5plugin")
    filters = [
        {},
        {"compression": "gzip", "shuffle": True},
        {"compression": "lzf"},
        {"fletcher32": True},
        hdf5plugin.Blosc(),
        hdf5plugin.Zstd(),
        hdf5plugin.BZip2(),  # which only h5py decodes
        hdf5plugin.BZip2(),
    ]
    storage = {"chunks": chunks, **pick(random, filters)}
    kind = pick(random, ["chunks", "chunks", "chunks", "contiguous", "virtual", "half written"])
    with h5py.File(path, "w") as file:
        if kind == "contiguous":
            file["v"] = stored
        elif kind == "virtual":
            layout = h5py.VirtualLayout(stored.shape, stored.dtype)
            layout[...] = h5py.VirtualSource(file.create_dataset("source", data=stored, **storage))
            file.create_virtual_dataset("v", layout)
        else:
            dataset = file.create_dataset("v", stored.shape, stored.dtype, fillvalue=3, **storage)
            stop = stored.shape[-1] // 2 + 1 if kind == "half written" else None
            dataset[..., :stop] = stored[..., :stop]
        return file["v"][...]


def write_zarr(random, path, stored, chunks):
    zarr = pytest.importorskip("zarr")
    codecs = zarr.codecs
    zarr.create_array(
        path,
        data=stored,
        chunks=chunks,
        filters=pick(random, [None, [codecs.TransposeCodec(order=(3, 2, 1, 0))]]),
        compressors=pick(random, [None, codecs.ZstdCodec(), codecs.BloscCodec()]),
    )
    return stored


def write_npz(random, path, stored, chunks):
    save = pick(random, [np.savez, np.savez_compressed])
    save(path, v=pick(random, [stored, np.asfortranarray(stored)]))
    return stored


def write_fits(random, path, stored, chunks):
    fits = pytest.importorskip("astropy.io.fits")
    values = stored.astype("i2")
    image = pick(random, [fits.ImageHDU(values), fits.CompImageHDU(values, tile_shape=chunks)])
    fits.HDUList([fits.PrimaryHDU(), image]).writeto(path)
    return stored


WRITERS = {"h5": write_hdf5, "zarr": write_zarr, "npz": write_npz, "fits": write_fits}


def make_case(random, folder):
    """Write some files. Returns a spec, and the whole samples that it should give."""
    suffix = pick(random, ["h5", "h5", "h5", *WRITERS])
    axes = pick(random, ["nxyc", "nxyc", "ncxy", "xycn", "cxyn", "xnyc"])
    shape = [pick(random, lengths) for lengths in ([1, 2, 3, 4, 6, 9], [5, 16, 33], [7, 16, 40])]
    types = random.choice(TYPES, pick(random, [1, 2]))
    samples = []
    for number in range(pick(random, [1, 2, 3])):
        values = random.integers(1, 100, (pick(random, [3, 4, 9]), *shape))
        stored = np.einsum(f"{AXES}->{axes}", values).astype(random.choice(types), order="C")
        chunks = draw_chunks(random, axes, stored.shape)
        stored = WRITERS[suffix](random, folder / f"{number}.{suffix}", stored, chunks)
        samples.extend(np.einsum(f"{axes}->{AXES}", stored))

    some_channels = random.permutation(shape[0])[: random.integers(1, shape[0] + 1)]
    channels = pick(random, [list(range(shape[0])), some_channels.tolist()])
    field = {"axes": axes, "layout": pick(random, ["cxy", "xyc"]), "dtype": "float32"}
    field["channels"] = channels
    if suffix == "h5":
        field["dataset"] = "v"
    spec = {"files": folder / f"*.{suffix}", "fields": {"x": field}}
    spec["crop"] = pick(random, [None, CROP])
    return spec, [sample[channels] for sample in samples]


def draw_options(random, folder):
    ways_to_keep = [
        {},
        {"cache": "ram"},
        {"cache": "ram", "cache_size": 20_000},
        {"cache": folder / "cache"},
        {"cache": folder / "cache", "shuffle_buffer": "2 MB"},
        {"cache": None, "shuffle_buffer": "2 MB"},
    ]
    return pick(random, ways_to_keep) | {
        "mmap": pick(random, [None, False]),
        "engine": pick(random, ["fused", "fused", "dali"]),
        "train": pick(random, [True, False]),
        "threads": pick(random, [1, 3]),
    }


SEEDS_WITH_CUT_PARTS = [1639, 2191]  # an entry's edge cuts through the channels of a cache's part
SLOW_SEEDS = [pytest.param(seed, marks=pytest.mark.slow) for seed in range(12, 200)]


@pytest.mark.parametrize("seed", [*range(12), *SEEDS_WITH_CUT_PARTS, *SLOW_SEEDS])
def test_a_random_case(tmp_path, monkeypatch, seed):
    if seed % 2:
        make_entries_small(monkeypatch)
    random = np.random.default_rng(seed)
    spec, samples = make_case(random, tmp_path)
    layout = spec["fields"]["x"]["layout"]
    for _ in range(3):
        options = draw_options(random, tmp_path)
        with Loader(spec, 3, device="cpu", outputs=["x", "index", "origin"], **options) as loader:
            for batch in itertools.chain(loader, loader):
                for actual, index, (x, y) in zip(*batch, strict=True):
                    expected = samples[index]
                    if spec["crop"]:
                        expected = expected[:, x : x + CROP, y : y + CROP]
                    np.testing.assert_array_equal(actual, np.einsum(f"cxy->{layout}", expected))
