"""Files of bare numbers."""

import numpy as np
import pytest
from support import noise, one_epoch, save_spec

from dali_cosmo import DataError, Samples, Spec, SpecError


@pytest.mark.parametrize("dtype", ["<f4", ">f8", "u1", ">i2"])
@pytest.mark.parametrize("order", "CF")
def test_values_equal_numpys(tmp_path, dtype, order, engine):
    values = noise((5, 6, 7), dtype)
    (tmp_path / "a.dat").write_bytes(values.tobytes(order))
    slowest_axis_free = {"C": [-1, 6, 7], "F": [5, 6, -1]}
    raw = {"dtype": dtype, "shape": slowest_axis_free[order], "order": order}
    spec = {"files": tmp_path / "a.dat", "fields": {"x": {"raw": raw, "axes": "nxy"}}, "crop": 4}
    epoch = one_epoch("torch", spec, 5, ["x"], **engine)
    for crop, index, (x, y) in zip(epoch["x"], epoch["index"], epoch["origin"], strict=True):
        assert (crop == values[index, x : x + 4, y : y + 4].astype("f4")).all()


@pytest.mark.parametrize("cache", [None, "ram"])
def test_records_of_one_file_as_entries_and_snapshots(tmp_path, cache):
    values = noise((3, 2, 4, 4), "f4")
    marker = np.int32(64).tobytes()  # Fortran encloses each record in its length
    for step, records in enumerate(values):
        content = b"".join(marker + record.tobytes() + marker for record in records)
        (tmp_path / f"{step}.bin").write_bytes(content)
    raw = {"dtype": "float32", "shape": [4, 4]}
    entries = [
        {"raw": raw | {"offset": 4, "trailer": 76}},
        {"raw": raw | {"offset": 76, "trailer": 4}},
    ]
    field = {"dataset": entries, "axes": "xy", "frames": [0, 2]}
    path = save_spec(
        tmp_path, files=tmp_path / "{step}.bin", join={"t": "step"}, fields={"x": field}
    )
    epoch = one_epoch("torch", path, 1, ["x"], cache=cache, train=False)
    assert (epoch["x"] == [values[:2], values[1:]]).all()
    assert Samples(path).locate(1).dataset is None


def test_complex_numbers_in_a_side_file(tmp_path):
    np.save(tmp_path / "a.npy", noise((2, 3), "f4"))
    values = np.arange(6).reshape(2, 3) * (1 + 2j)
    values.tofile(tmp_path / "a")
    side = {"file": tmp_path / "a", "raw": {"dtype": "complex128", "shape": [2, 3]}, "axes": "xyc"}
    sample = Samples({"files": tmp_path / "a.npy", "fields": {"x": {"axes": "xy"}, "k": side}})[0]
    assert (sample["k"] @ [1, 1j] == values).all()


@pytest.mark.parametrize(
    ("size", "shape", "message"),
    [
        (72, [4, 4], "has 72 bytes, but `raw` describes 64. .* add offset: 4 and trailer: 4"),
        (60, [4, 4], "has 60 bytes, but `raw` describes 64. Check"),
        (128, [4, 4], "has 128 bytes"),
        (100, [-1, 4], "describes a multiple of 16"),
        (0, [-1, 4], "has 0 bytes"),
    ],
)
def test_any_other_size_is_an_error(tmp_path, size, shape, message):
    (tmp_path / "a.bin").write_bytes(bytes(size))
    field = {"raw": {"dtype": "f4", "shape": shape}, "axes": "xy"}
    with pytest.raises(DataError, match=message):
        Samples({"files": tmp_path / "a.bin", "fields": {"x": field}})


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"dtype": "U3"}, "no number type"),
        ({"dtype": None}, "no number type"),
        ({"shape": [4, -1]}, "only the slowest axis, the first"),
        ({"shape": [-1, 4], "order": "F"}, "the last"),
        ({"shape": [2.5]}, "no shape"),
        ({"order": "c"}, "no order"),
        ({"offset": -1}, "no number of bytes"),
        ({"ofset": 1}, "Did you mean 'offset'"),
    ],
)
def test_keys_that_cannot_work(keys, message):
    with pytest.raises(SpecError, match=message):
        Spec(files="a", fields={"x": {"raw": {"dtype": "f4", "shape": [4]} | keys, "axes": "x"}})


def test_the_commands_take_a_raw_file(tmp_path, cli):
    values = noise((4, 8, 8), "f4")
    values.tofile(tmp_path / "a.bin")
    field = {"raw": {"dtype": "f4", "shape": [-1, 8, 8]}, "axes": "nxy"}
    spec = save_spec(tmp_path, files=tmp_path / "a.bin", fields={"x": field})
    assert "1,024 bytes with no header" in cli("inspect", tmp_path / "a.bin").out
    assert cli("check", spec, "--deep", "--json")["splits"]["train"]["samples"] == 4
    assert cli("stats", spec, "--json")["x"]["max"] == [values.max()]
    with pytest.raises(DataError, match="add `raw`"):
        Samples({"files": tmp_path / "a.bin", "fields": {"x": {"axes": "x"}}})


@pytest.mark.parametrize("options", [{}, {"mmap": False}, {"cache": "ram"}], ids=str)
def test_initial_conditions_with_a_fortran_record_for_each_plane(tmp_path, options):
    """As MUSIC writes them for RAMSES."""
    fortran = pytest.importorskip("scipy.io").FortranFile
    delta = noise((6, 5, 4), "f4")
    with fortran(tmp_path / "ic_deltab", "w") as file:
        file.write_record(np.array(delta.shape, "i4"), np.ones(8, "f4"))
        for z in range(4):
            file.write_record(delta[:, :, z].T)
    raw = {"dtype": "f4", "shape": [6, 5, -1], "order": "F", "offset": 56, "gap": 8, "trailer": 4}
    spec = {"files": tmp_path / "ic_deltab", "fields": {"x": {"raw": raw, "axes": "xyz"}}}
    np.testing.assert_array_equal(Samples(spec)[0]["x"], delta)
    crops = one_epoch("torch", spec | {"crop": 3, "epoch_size": 8}, 4, ["x"], **options)
    for crop, (x, y, z) in zip(crops["x"], crops["origin"], strict=True):
        np.testing.assert_array_equal(crop, delta[x : x + 3, y : y + 3, z : z + 3])


@pytest.mark.parametrize("dtype", ["<f8", ">i2", "c8"])
def test_a_gap_of_any_size_after_a_plane_at_the_very_start(tmp_path, cli, dtype):
    values = noise((3, 4, 5), "u1").astype(dtype)
    (tmp_path / "a.bin").write_bytes(b"gap".join(plane.tobytes() for plane in values))
    field = {"raw": {"dtype": dtype, "shape": [3, 4, 5], "gap": 3}, "axes": "nxy"}
    if dtype == "c8":
        field["axes"] += "c"
        values = np.stack([values.real, values.imag], -1)
    spec = save_spec(tmp_path, files=tmp_path / "a.bin", fields={"x": field})
    np.testing.assert_array_equal([sample["x"] for sample in Samples(spec)], values)
    assert "written" not in cli("check", spec, "--deep").out

    field["raw"]["gap"] = 4
    with pytest.raises(DataError, match="but `raw` describes"):
        Samples({"files": tmp_path / "a.bin", "fields": {"x": field}})
