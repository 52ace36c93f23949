"""`.npz`, FITS and raw planes are read in place from a web server too."""

import numpy as np
import pytest
from support import noise, one_epoch

MAPS = noise((4, 30, 20), "i2")


def save_fits(path):
    pytest.importorskip("astropy.io.fits").writeto(path, MAPS)


def save_tiles(path):
    fits = pytest.importorskip("astropy.io.fits")
    fits.HDUList([fits.PrimaryHDU(), fits.CompImageHDU(MAPS)]).writeto(path)


def save_planes(path):
    path.write_bytes(b"gap".join(plane.tobytes() for plane in MAPS))


@pytest.mark.parametrize(
    ("name", "save", "keys"),
    [
        ("a.npz", lambda path: np.savez(path, MAPS), {}),
        ("b.npz", lambda path: np.savez_compressed(path, MAPS), {}),
        ("a.fits", save_fits, {}),
        ("b.fits", save_tiles, {}),
        ("a.bin", save_planes, {"raw": {"dtype": "i2", "shape": [-1, 30, 20], "gap": 3}}),
    ],
)
def test_a_file_on_a_server(web, tmp_path, name, save, keys):
    save(web.folder / name)
    spec = {"files": f"{web.url}/{name}", "fields": {"x": {"axes": "nxy", **keys}}}
    for cache in (None, tmp_path / "cache"):
        epoch = one_epoch("torch", spec, 2, ["x"], device="cpu", cache=cache)
        np.testing.assert_array_equal(epoch["x"], MAPS[epoch["index"]])


def test_views_fetch_what_their_crops_share_once(web):
    maps = noise((8, 256, 256), "f4")
    np.save(web.folder / "a.npy", maps)
    spec = {"files": f"{web.url}/a.npy", "fields": {"x": {"axes": "nxy"}}, "crop": 240}
    options = {"views": 4, "device": "cpu", "cache": None, "prefetch": 0}
    one_epoch("torch", spec, 8, ["x"], **options)
    sent_before = web.bytes_sent
    one_epoch("torch", spec, 8, ["x"], **options)
    assert web.bytes_sent - sent_before < 1.2 * maps.nbytes
