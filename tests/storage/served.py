"""Puts a file of each format on a test's server, and checks the batches that are read from it."""

import numpy as np
import pytest
from support import noise, write

from dali_cosmo.torch import Loader

zarr = pytest.importorskip("zarr")

VALUES = noise((8, 64, 512), "f4")  # 128 KiB a sample
_CHUNKS = (1, 32, 512)


def serve_file(server, name, values=VALUES):
    """Write the values into the server's folder, and return a spec whose field x reads them.

    The name chooses the format:

        gzip.h5         chunked and compressed
        scaleoffset.h5  with a filter that only h5py can decode
        any other .h5   contiguous
        shards.zarr     Zarr 3, with shards
        any other .zarr Zarr 2
        .npy            NumPy's
        anything else   raw bytes
    """
    path = server.folder / name
    field = {"axes": "nxy"}
    if name.endswith(".h5"):
        _write_hdf5(path, values)
        field["dataset"] = "v"
    elif name == "shards.zarr":
        zarr.create_array(path, data=values, chunks=_CHUNKS, shards=(4, 64, 512), overwrite=True)
    elif name.endswith(".zarr"):
        zarr.create_array(path, data=values, chunks=_CHUNKS, zarr_format=2, overwrite=True)
    elif name.endswith(".npy"):
        np.save(path, values)
    else:
        values.tofile(path)
        field["raw"] = {"dtype": "f4", "shape": [-1, *values.shape[1:]]}
    return {"files": f"{server.url}/{name}", "fields": {"x": field}}


def _write_hdf5(path, values):
    if path.name == "gzip.h5":
        write(path, {"v": values}, chunks=_CHUNKS, compression=1)
    elif path.name == "scaleoffset.h5":
        write(path, {"v": values.astype("f8")}, chunks=_CHUNKS, scaleoffset=9)
    else:
        write(path, {"v": values})


def write_with_xarray(path, zarr_format):
    """Write a Zarr group as xarray does: VALUES as `v`, and the numbers 1 to 8 as `number`."""
    xarray = pytest.importorskip("xarray")
    dataset = xarray.Dataset({"v": (("n", "x", "y"), VALUES), "number": ("n", np.arange(8) + 1)})
    dataset.to_zarr(path, zarr_format=zarr_format, encoding={"v": {"chunks": _CHUNKS}})


def assert_batches_hold(batches, values=VALUES):
    """Run through an epoch, and check that it is not empty and that each row of x is right."""
    row_count = 0
    for batch in batches:
        np.testing.assert_allclose(batch["x"], values[batch["index"].numpy()], rtol=1e-7)
        row_count += len(batch["x"])
    assert row_count > 0


def cpu_loader(spec, batch_size=4, **options):
    return Loader(spec, batch_size, device="cpu", **options)
