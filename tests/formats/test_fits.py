"""FITS files that astropy wrote, against what astropy reads from them."""

import gzip
import sys

import numpy as np
import pytest
import reference
from support import close, noise, one_epoch, save_spec

from dali_cosmo import DataError, Samples, SpecError

fits = pytest.importorskip("astropy.io.fits")

MAPS = noise((3, 20, 24), "f4")
pytestmark = pytest.mark.filterwarnings("ignore:File may have been truncated")


def save(path, *hdus):
    fits.HDUList(list(hdus)).writeto(path)
    return path


def spec_of(path, labels=None, **field):
    return {"files": path, "fields": {"x": {"axes": "nyx", **field}}, "labels": labels}


def read_all(path, **field):
    return np.array([sample["x"] for sample in Samples(spec_of(path, **field))])


def whole_range(dtype):
    """Values from the least to the greatest that the type has, and that a float64 holds."""
    if np.dtype(dtype).kind == "f":
        values = (MAPS - 50).astype(dtype)
        values[0, 0, :4] = [np.nan, np.inf, -0.0, np.finfo(dtype).smallest_subnormal]
        return values
    limits = np.iinfo(dtype)
    low = max(limits.min, -(2**53))
    high = min(limits.max, 2**53)
    values = np.random.default_rng(0).integers(low, high, MAPS.shape, dtype)
    values[0, 0, :2] = [low, high]
    return values


def with_packing(stored, kind=fits.PrimaryHDU, **cards):
    hdu = kind(stored, do_not_scale_image_data=True)
    hdu.header.update(cards)
    return hdu


@pytest.mark.parametrize("dtype", ["u1", "i1", "i2", "u2", "i4", "u4", "i8", "u8", "f4", "f8"])
def test_every_type_has_astropys_values(tmp_path, dtype):
    path = save(tmp_path / "a.fits", fits.PrimaryHDU(whole_range(dtype)))
    expected = fits.getdata(path)
    assert read_all(path, dtype="float64").tobytes() == expected.astype("f8").tobytes()
    if dtype not in ("f8", "u4", "i4"):
        assert read_all(path).tobytes() == expected.astype("f4").tobytes()
    if "f" not in dtype:
        np.testing.assert_array_equal(read_all(path, dtype="int64"), expected)
        label = {"y": {"dataset": 0, "axes": "ncc"}}
        delivered = Samples(spec_of(path, label))[0]["y"]
        assert delivered.dtype == np.int64
        np.testing.assert_array_equal(delivered, expected[0])


@pytest.mark.parametrize("dtype", ["u1", "i2", "i4"])
@pytest.mark.parametrize(
    "cards", [{"BSCALE": 0.25, "BZERO": -3.5, "BLANK": 7}, {"BLANK": 7}, {"BSCALE": 0.1}], ids=str
)
def test_packing(tmp_path, dtype, cards):
    stored = noise(MAPS.shape, "u1").astype(dtype)
    stored[1, 2, 3] = 7
    path = save(tmp_path / "a.fits", with_packing(stored, **cards))
    expected = fits.getdata(path)
    assert np.isnan(expected[1, 2, 3]) == ("BLANK" in cards)
    close(read_all(path), expected, rtol=1.2e-7)  # astropy computes in float32
    close(Samples(spec_of(path, {"y": {"dataset": 0}}))[1]["y"], expected[1], rtol=1.2e-7)
    np.testing.assert_array_equal(read_all(path, unpack=False), stored)


def test_crops_and_symmetries_in_each_engine(tmp_path, engine):
    path = save(tmp_path / "a.fits", fits.PrimaryHDU(MAPS))
    spec = spec_of(path, layout="cxy") | {"crop": 8, "symmetry": {"flip": "xy", "permute": "xy"}}
    epoch = one_epoch("torch", spec, 6, ["x"], **engine)
    draws = zip(epoch["index"], epoch["origin"], epoch["symmetry"], strict=True)
    for sample, (index, origin, matrix) in zip(epoch["x"], draws, strict=True):
        crop = reference.cut(MAPS[index].T[None], origin, [8, 8])
        np.testing.assert_array_equal(sample, reference.apply_symmetry(crop, matrix))


@pytest.mark.parametrize(
    ("method", "dtype", "cards"),
    [
        ("RICE_1", "i2", {}),
        ("RICE_1", "u2", {}),
        ("RICE_1", "f4", {}),
        ("RICE_1", "i2", {"BSCALE": 0.5, "BZERO": 2, "BLANK": 7}),
        ("GZIP_2", "f8", {}),
        ("HCOMPRESS_1", "i4", {}),
    ],
)
def test_a_tile_compressed_image_reads_through_astropy(tmp_path, cli, method, dtype, cards):
    values = MAPS.astype(dtype)
    values[1, 2, 3] = np.nan if "f" in dtype else 7
    hdu = fits.CompImageHDU(values, compression_type=method, tile_shape=(1, 10, 8))
    hdu.header.update(cards)
    path = save(tmp_path / "a.fits.fz", fits.PrimaryHDU(), hdu)
    expected = fits.getdata(path, 1).astype("f4")
    np.testing.assert_array_equal(read_all(path), expected)
    spec = spec_of(path, dataset=1) | {"region": {"x": [3, 20, 2], "y": [5, 16]}}
    for cache in (None, "ram", tmp_path / "cache"):
        epoch = one_epoch("torch", spec, 2, ["x"], train=False, device="cpu", cache=cache)
        np.testing.assert_array_equal(epoch["x"], expected[:, 5:16, 3:20:2])
    [kind] = cli("inspect", path, "--json")
    assert kind["datasets"][0]["read_path"] == "astropy"


@pytest.fixture
def several(tmp_path):
    table = fits.BinTableHDU.from_columns([fits.Column("z", "E", array=[0.5])], name="SOURCES")
    primary = fits.PrimaryHDU()
    primary.header.update({"OM": 0.3, "HIERARCH sigma 8": 0.8, "MODEL": "wCDM", "NONE": None})
    images = [fits.ImageHDU(MAPS + shift, name=name) for shift, name in enumerate(["E1", "S", "S"])]
    images[0].header.update(Z=1, OM=0.5)
    return save(tmp_path / "a.fits", primary, table, *images)


@pytest.mark.parametrize(("dataset", "shift"), [(None, 0), ("E1", 0), ("e1", 0), (3, 1), ("4", 2)])
def test_an_hdu_by_name_by_number_or_the_first_image(several, dataset, shift):
    np.testing.assert_array_equal(read_all(several, dataset=dataset), MAPS + shift)


def test_hdus_as_channels_or_matches(several):
    close(read_all(several, dataset=[4, "E1"]), np.stack([MAPS + 2, MAPS], 1))
    samples = Samples(spec_of(several, dataset="{n}") | {"match": "(?P<n>[0-9])"})
    close(samples[5]["x"], MAPS[2] + 2)


def test_a_card_that_differs_between_images_must_name_one(tmp_path):
    images = [fits.ImageHDU(MAPS, name=name) for name in ("NEAR", "FAR")]
    for redshift, image in enumerate(images):
        image.header.update(Z=redshift, OM=0.25)
    path = save(tmp_path / "a.fits", fits.PrimaryHDU(), *images)
    samples = Samples(spec_of(path, {"y": {"attribute": ["OM", "FAR/Z"]}}, dataset="FAR"))
    assert samples[0]["y"].tolist() == [0.25, 1]
    with pytest.raises(DataError, match="other values of 'Z' in different HDUs"):
        Samples(spec_of(path, {"y": {"attribute": "Z"}}, dataset="FAR"))
    with pytest.raises(DataError, match="For a label, write `attribute`"):
        Samples(spec_of(path, {"y": {"dataset": "Z"}}))


def test_texts_without_quotes_in_cards(tmp_path):
    path = save(tmp_path / "a.fits", with_packing(MAPS, BUNIT="Jy/beam", MODEL="wCDM"))
    content = path.read_bytes().replace(b"'Jy/beam '", b" Jy/beam  ")
    path.write_bytes(content.replace(b"'wCDM    '", b" wCDM     "))
    sample = Samples(spec_of(path, {"y": {"attribute": "MODEL", "classes": ["LCDM", "wCDM"]}}))[1]
    np.testing.assert_array_equal(sample["x"], MAPS[1])
    assert sample["y"] == 1


@pytest.mark.parametrize(
    ("shape", "axes"),
    [((20, 24), "yx"), ((2, 20, 24), "cyx"), ((40, 20, 24), "nyx"), ((20, 20, 20), "zyx")],
)
def test_inspect_takes_the_last_axis_for_x(tmp_path, cli, shape, axes):
    path = save(tmp_path / "a.fits", fits.PrimaryHDU(noise(shape, "f4")))
    assert f"axes: {axes}" in cli("inspect", path, "--spec").out


def test_cards_as_labels(several):
    labels = {
        "y": {"attribute": ["om", "sigma 8", "Z", "E1/OM", "2/OM"]},
        "model": {"attribute": "MODEL", "classes": ["LCDM", "wCDM"]},
    }
    sample = Samples(spec_of(several, labels))[2]
    close(sample["y"], np.array([0.3, 0.8, 1, 0.5, 0.5]))
    assert sample["model"] == 1
    for card, message in {"MODLE": "Did you mean 'MODEL'", "NONE": "has no value"}.items():
        with pytest.raises(DataError, match=message):
            Samples(spec_of(several, {"y": {"attribute": card}}))


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        ("S", "several HDUs called 'S'. Name one by its number: .3, 4."),
        ("SOURCES", "SOURCES is a table"),
        (0, "PRIMARY is only a header, with no image. Choose from: E1, 3, 4"),
        (5, "no HDU '5'"),
        ("E2", "no HDU 'E2'"),
    ],
)
def test_hdus_that_are_no_field(several, dataset, message):
    with pytest.raises(DataError, match=message):
        Samples(spec_of(several, dataset=dataset))


def test_a_healpix_map_and_a_table_are_called_by_name(tmp_path, cli):
    columns = [fits.Column("T", "E", array=np.ones(12))]
    sphere = fits.BinTableHDU.from_columns(columns)
    sphere.header.update(PIXTYPE="HEALPIX", ORDERING="RING", NSIDE=1)
    for name, hdu in {"HEALPix map": sphere, "table": fits.TableHDU.from_columns(columns)}.items():
        path = save(tmp_path / f"{name[0]}.fits", fits.PrimaryHDU(), hdu)
        with pytest.raises(DataError, match=f"HDU 1 is a {name}"):
            Samples(spec_of(path))
        [kind] = cli("inspect", path, "--json")
        assert f"is a {name}" in kind["datasets"][0]["reason"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda whole: whole[:4000], "cut short"),
        (lambda whole: whole[:1000], "damaged"),
        (lambda whole: b"", "is empty"),
        (gzip.compress, "compressed with gzip"),
        (lambda whole: whole.replace(b"  -32", b"  -33"), "damaged"),
        (lambda whole: whole.replace(b"          24", b"999999999999"), "cut short|damaged"),
    ],
)
@pytest.mark.filterwarnings("ignore::astropy.utils.exceptions.AstropyUserWarning")
def test_files_that_cannot_be_read(tmp_path, content, message):
    path = save(tmp_path / "a.fits", fits.PrimaryHDU(MAPS))
    path.write_bytes(content(path.read_bytes()))
    with pytest.raises(DataError, match=f"a.fits: .*({message})"):
        Samples(spec_of(path))


def test_files_in_other_units_are_refused(tmp_path):
    for unit in ("K", "mK"):
        save(tmp_path / f"{unit}.fits", with_packing(MAPS, BUNIT=unit))
    with pytest.raises(DataError, match="is in 'mK', but .* is in 'K'"):
        Samples(spec_of(tmp_path / "*.fits"))


def test_without_astropy_the_extra_is_named(tmp_path, monkeypatch):
    path = save(tmp_path / "a.fits", fits.PrimaryHDU(MAPS))
    monkeypatch.setitem(sys.modules, "astropy.io", None)
    with pytest.raises((SpecError, DataError), match="pip install 'dali-cosmo.astropy.'.?$"):
        Samples(spec_of(path))


def test_the_commands(tmp_path, cli):
    (tmp_path / "data").mkdir()
    for number, kappa in enumerate(MAPS):
        save(tmp_path / f"data/kappa_{number}.fits", with_packing(kappa, OM=number / 10))
        save(tmp_path / f"data/noise_{number}.fits", with_packing(-kappa, OM=number / 10))
    assert "differ between files: OM" in cli("inspect", tmp_path / "data").out
    (tmp_path / "guess.yaml").write_text(cli("inspect", tmp_path / "data", "--spec").out)
    guessed = Samples(tmp_path / "guess.yaml")[2]
    np.testing.assert_array_equal(guessed["kappa"].squeeze(), MAPS[2])
    np.testing.assert_array_equal(guessed["noise"].squeeze(), -MAPS[2])
    assert guessed["OM"] == np.float32(0.2)

    spec = save_spec(tmp_path, files=tmp_path / "data/kappa*", fields={"x": {"axes": "yx"}})
    assert cli("check", spec, "--deep", "--json")["splits"]["train"]["samples"] == 3
    assert cli("stats", spec, "--json")["x"]["max"] == [MAPS.max()]
    cli("preview", spec, "--output", tmp_path / "a.png")
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
