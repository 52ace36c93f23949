"""`.npz` archives, against `np.load`."""

import io
import pickle
import struct
import zipfile

import numpy as np
import pytest
from support import noise, one_epoch, overwrite, save_spec

from dali_cosmo import DataError, Samples, SpecError

MAPS = noise((5, 6, 7), "f4")
TABLE = noise((5, 3), "f8")


class Pipe(io.RawIOBase):
    """A file that cannot seek, so that each member's checksum is written after its bytes."""

    def __init__(self, file):
        self.write = file.write

    def writable(self):
        return True


def save_through_a_pipe(path, **arrays):
    with open(path, "wb") as file:
        np.savez_compressed(Pipe(file), **arrays)


SAVERS = pytest.mark.parametrize("save", [np.savez, np.savez_compressed, save_through_a_pipe])


def spec_of(path, dataset="maps", **keys):
    return {"files": path, "fields": {"x": {"dataset": dataset, "axes": "nxy"}}, **keys}


def npy_bytes(shape, data=b""):
    file = io.BytesIO()
    header = {"descr": "<f4", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file, header)
    return file.getvalue() + data


@SAVERS
@pytest.mark.parametrize("options", [{}, {"mmap": False, "cache": None}, {"cache": "ram"}], ids=str)
def test_members_of_any_type_and_order(tmp_path, save, options):
    members = {
        "maps": MAPS,
        "fortran": np.asfortranarray(MAPS),
        "swapped": MAPS.astype(">f8"),
        "half": MAPS.astype("f2"),
        "short": MAPS.astype(">i2"),
    }
    save(tmp_path / "a.npz", **members, table=TABLE)
    spec = {
        "files": tmp_path / "a.npz",
        "fields": {name: {"dataset": name, "axes": "nxy"} for name in members},
        "labels": {"y": {"dataset": "table", "columns": [2, 0], "dtype": "float64"}},
        "crop": 4,
    }
    epoch = one_epoch("torch", spec, 5, [*members, "y"], device="cpu", **options)
    with np.load(tmp_path / "a.npz") as archive:
        np.testing.assert_array_equal(epoch["y"], archive["table"][epoch["index"]][:, [2, 0]])
        for name in members:
            for crop, index, (x, y) in zip(
                epoch[name], epoch["index"], epoch["origin"], strict=True
            ):
                np.testing.assert_array_equal(crop, archive[name][index, x : x + 4, y : y + 4])


def test_the_only_member_needs_no_name_and_match_finds_several(tmp_path):
    np.savez(tmp_path / "one.npz", MAPS)
    np.savez(tmp_path / "runs.npz", run_10=MAPS[:2], run_2=MAPS[2:], other=TABLE)
    np.testing.assert_array_equal(Samples(spec_of(tmp_path / "one.npz", None))[3]["x"], MAPS[3])
    samples = Samples(spec_of(tmp_path / "runs.npz", "run_{n}", match="run_(?P<n>[0-9]+)"))
    np.testing.assert_array_equal([sample["x"] for sample in samples], MAPS[[2, 3, 4, 0, 1]])
    with pytest.raises(DataError, match="must name a `dataset`. Choose from: run_10"):
        Samples(spec_of(tmp_path / "runs.npz", None))
    with pytest.raises(DataError, match="no array 'run2'. Did you mean 'run_2'"):
        Samples(spec_of(tmp_path / "runs.npz", "run2"))


@SAVERS
def test_nothing_is_unpickled(tmp_path, monkeypatch, cli, save):
    save(tmp_path / "a.npz", maps=MAPS, settings=np.array([{"seed": 1}] * 5))
    monkeypatch.setattr(pickle, "load", pytest.fail)
    assert len(Samples(spec_of(tmp_path / "a.npz"))) == 5
    assert "object array" in cli("inspect", tmp_path / "a.npz").out
    for keys in ({"dataset": "settings"}, {"labels": {"y": {"dataset": "settings"}}}):
        with pytest.raises(DataError, match="settings holds an object array"):
            Samples(spec_of(tmp_path / "a.npz", **keys))


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
@pytest.mark.parametrize("as_label", [False, True])
def test_absurd_sizes_are_refused(tmp_path, compression, as_label):
    def refuse(shape, message, claimed_bytes=None):
        with zipfile.ZipFile(tmp_path / "a.npz", "w", compression) as archive:
            archive.writestr("maps.npy", npy_bytes(MAPS.shape, MAPS.tobytes()))
            archive.writestr("huge.npy", npy_bytes(shape, bytes(64)))
            if claimed_bytes:
                archive.getinfo("huge.npy").file_size = claimed_bytes
        keys = {"labels": {"y": {"dataset": "huge"}}} if as_label else {"dataset": "huge"}
        with pytest.raises(DataError, match=f"a.npz: huge {message}"):
            Samples(spec_of(tmp_path / "a.npz", **keys))

    refuse((10**6, 10**6, 10**6), "claims the shape")
    refuse((-4, -4, 1), "claims the shape")
    refuse((2**7, 2**10, 2**10), "claims 512 MiB", claimed_bytes=2**29 + 128)
    refuse((2**20, 2**15, 2**15), "(claims|holds) 4,096.0 TiB", claimed_bytes=2**52 + 128)


def test_a_compressed_member_that_is_too_large_for_a_chunk(tmp_path, monkeypatch):
    monkeypatch.setattr("dali_cosmo._formats.npz.MAX_CHUNK_BYTES", MAPS.nbytes - 1)
    np.savez_compressed(tmp_path / "a.npz", maps=MAPS)
    with pytest.raises(DataError, match="compressed as a whole.* np.savez"):
        Samples(spec_of(tmp_path / "a.npz"))


@pytest.mark.parametrize("save", [np.savez_compressed, save_through_a_pipe])
def test_damage_that_deflate_cannot_see_fails_the_checksum(tmp_path, save):
    incompressible = np.random.default_rng(0).integers(256, size=(3, 200, 200), dtype="u1")
    save(tmp_path / "a.npz", maps=incompressible)
    content = (tmp_path / "a.npz").read_bytes()
    overwrite(tmp_path / "a.npz", content.index(incompressible[2, 5, :16].tobytes()), b"damaged")
    with pytest.raises(DataError, match="a.npz: maps, row 0: .*CRC-32"):
        Samples(spec_of(tmp_path / "a.npz"))[0]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda whole: whole[:500], "is cut short"),
        (lambda whole: b"", "is empty"),
        (lambda whole: npy_bytes((1,), bytes(4)), "is a .npy file, despite its name"),
        (lambda whole: whole[:26] + struct.pack("<H", 60000) + whole[28:], "maps .*damaged"),
    ],
)
def test_archives_that_cannot_be_read(tmp_path, content, message):
    path = tmp_path / "a.npz"
    np.savez(path, maps=MAPS)
    path.write_bytes(content(path.read_bytes()))
    with pytest.raises(DataError, match=f"a.npz: {message}"):
        Samples(spec_of(path))


def test_a_member_without_cells_is_no_field(tmp_path):
    np.savez_compressed(tmp_path / "a.npz", number=1.0, empty=np.zeros((2, 0, 3)))
    with pytest.raises(SpecError, match="names 3 axes"):
        Samples(spec_of(tmp_path / "a.npz", "number"))
    with pytest.raises(DataError, match="samples are empty"):
        Samples(spec_of(tmp_path / "a.npz", "empty"))


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_the_commands(tmp_path, cli, save):
    cubes = noise((3, 12, 12, 12), "f4")
    (tmp_path / "data").mkdir()
    for number, cube in enumerate(cubes):
        save(tmp_path / f"data/run{number}.npz", image=cube, label=TABLE[number])
    [kind] = cli("inspect", tmp_path / "data", "--json")
    assert [dataset["shape"] for dataset in kind["datasets"]] == [[12, 12, 12], [3]]
    (tmp_path / "guess.yaml").write_text(cli("inspect", tmp_path / "data", "--spec").out)
    guessed = Samples(tmp_path / "guess.yaml")[1]
    np.testing.assert_array_equal(guessed["image"].squeeze(), cubes[1])
    np.testing.assert_allclose(guessed["label"], TABLE[1])

    field = {"dataset": "image", "axes": "xyz"}
    spec = save_spec(tmp_path, files=tmp_path / "data/*.npz", fields={"x": field})
    assert cli("check", spec, "--deep", "--json")["splits"]["train"]["samples"] == 3
    assert cli("stats", spec, "--json")["x"]["max"] == [cubes.max()]
    cli("preview", spec, "--output", tmp_path / "a.png")
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
