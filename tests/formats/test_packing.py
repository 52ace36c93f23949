"""Packed values are unpacked, each by its own file's attributes, and survive the steps."""

import h5py
import numpy as np
import pytest
import reference
from support import close, noise, one_epoch, write

from dali_cosmo import DataError, Samples, Spec


def write_packed(path, stored, storage=None, **attributes):
    """Write the dataset `t2m` with these attributes."""
    write(path, {"t2m": stored}, **(storage or {}))
    with h5py.File(path, "r+") as file:
        file["t2m"].attrs.update(attributes)
    return path


def write_two_months(folder, storage=None):
    """Write two files that are packed differently, each with 280 K and one missing cell."""
    packings = [(0.002, 260, "_FillValue"), (0.001, 285, "missing_value")]
    files = []
    for month, (scale, offset, missing_attribute) in enumerate(packings):
        stored = np.full((2, 3, 4), round((280 - offset) / scale), "i2")
        stored[1, 2, 3] = -32767
        attributes = {"scale_factor": [scale], "add_offset": offset}
        attributes[missing_attribute] = np.int16([-32767])
        files.append(write_packed(folder / f"{month}.nc", stored, storage, **attributes))
    return {"files": files, "fields": {"x": {"dataset": "t2m", "axes": "nxy"}}}


TWO_MONTHS = np.full((4, 3, 4), 280.0)
TWO_MONTHS[1::2, 2, 3] = np.nan


@pytest.mark.parametrize("storage", [{}, {"compression": "gzip"}, {"scaleoffset": 16}])
@pytest.mark.parametrize("cache", [None, "ram"])
def test_each_file_has_its_own_packing(tmp_path, engine, storage, cache):
    spec = write_two_months(tmp_path, storage)
    spec["fields"]["raw"] = {"dataset": "t2m", "axes": "nxy", "unpack": False}
    out = one_epoch("torch", spec, 4, ["x", "raw"], train=False, cache=cache, **engine)
    close(out["x"], TWO_MONTHS)
    assert out["raw"][:, 0, 0].tolist() == [10000, 10000, -5000, -5000]


def test_each_source_of_a_virtual_dataset_has_its_own_packing(tmp_path):
    spec = write_two_months(tmp_path)
    layout = h5py.VirtualLayout((4, 3, 4), "i2")
    for month, path in enumerate(spec["files"]):
        layout[2 * month : 2 * month + 2] = h5py.VirtualSource(str(path), "t2m", (2, 3, 4))
    with h5py.File(tmp_path / "all.h5", "w") as file:
        file.create_virtual_dataset("t2m", layout)
    samples = Samples({**spec, "files": tmp_path / "all.h5"})
    close(np.stack([sample["x"] for sample in samples]), TWO_MONTHS)


@pytest.mark.parametrize(
    "stored, attributes, expected",
    [
        (
            np.float32([1, 1e20, -9]),
            {"_FillValue": 1e20, "missing_value": [-9, -8]},
            [1, np.nan, np.nan],
        ),
        (np.float32([1, np.nan, 3]), {"_FillValue": np.nan, "add_offset": 1}, [2, np.nan, 4]),
        (np.int8([1, -2, -1]), {"_Unsigned": "true", "_FillValue": np.int8(-1)}, [1, 254, np.nan]),
        (np.array([1, 2, 3], ">i4"), {"scale_factor": 0.5}, [0.5, 1, 1.5]),
        (np.int16([1, 2, 3]), {}, [1, 2, 3]),
        (np.int16([1, -999, 3]), {"_FillValue": "N/A", "missing_value": "-999"}, [1, np.nan, 3]),
    ],
)
def test_kinds_of_packing(tmp_path, stored, attributes, expected):
    field = {"dataset": "t2m", "axes": "x"}
    spec = Spec(files=write_packed(tmp_path / "a.nc", stored, **attributes), fields={"x": field})
    close(Samples(spec)[0]["x"], np.array(expected))


def test_a_scale_factor_that_is_no_number_is_an_error(tmp_path):
    path = write_packed(tmp_path / "a.nc", [1], scale_factor="half")
    with pytest.raises(DataError, match="a.nc: the scale_factor of /t2m is .*half.*not a number"):
        Samples({"files": path, "fields": {"x": {"dataset": "t2m", "axes": "x"}}})


@pytest.mark.parametrize("dtype", ["f4", "f2", "f8"])
@pytest.mark.parametrize(
    "steps",
    [
        [{"fill_nan": [5, 6]}],
        [{"clip": [[1, 2], 50]}],
        [{"clip": [0.5, float("inf")]}, "log10", {"fill_nan": 0}],
        ["log10", {"standardize": {"mean": np.ones((1, 2, 1, 1)), "std": np.array([[2], [3]])}}],
    ],
)
def test_steps_beside_nan_and_infinity(tmp_path, engine, dtype, steps):
    stored = noise((1, 2, 4, 4), dtype)
    stored[0, :, 0] = [np.nan, np.inf, -np.inf, 0]
    field = {"dataset": "v", "axes": "ncxy", "normalize": steps}
    spec = Spec(files=write(tmp_path / "a.h5", {"v": stored}), fields={"x": field})
    [actual] = one_epoch("torch", spec, 1, ["x"], **engine)["x"]
    with np.errstate(all="ignore"):
        close(actual, reference.normalize(stored[0], steps), atol=1e-6)
    is_kept = (stored[0] > 2) & (stored[0] < 50)
    close(spec.invert("x", actual)[is_kept], stored[0][is_kept], 1e-5)


def test_fine_steps_beside_a_large_offset_survive(tmp_path, engine):
    attributes = {"scale_factor": 1e-3, "add_offset": 1e5, "_Unsigned": "True"}
    path = write_packed(tmp_path / "a.nc", np.int8([[0, 1, 2, -1]]), **attributes)
    steps = {"standardize": {"mean": 1e5, "std": 1e-3}}
    field = {"dataset": "t2m", "axes": "nx", "normalize": steps}
    out = one_epoch("torch", Spec(files=path, fields={"x": field}), 1, ["x"], **engine)
    close(out["x"], np.array([[0, 1, 2, 255]]), atol=1e-5)


def test_the_universes_scale_factor_is_not_taken_for_packing(cli, tmp_path):
    path = write_packed(tmp_path / "a.h5", np.ones((20, 20), "f4"), scale_factor=0.5)

    def first_value(**keys):
        field = {"dataset": "t2m", "axes": "xy", **keys}
        samples = Samples({"files": path, "fields": {"x": field}})
        return samples[0]["x"][0, 0]

    with pytest.raises(DataError, match="scale_factor 0.5, which may be the universe's"):
        first_value()
    assert first_value(unpack=False) == 1
    assert first_value(unpack=True) == 0.5
    assert cli("inspect", path, "--spec", "--json")["fields"]["t2m"]["unpack"] is False


@pytest.mark.parametrize("scale", [np.float32(0.01), 0.01])
def test_a_packed_label_meets_the_numbers_in_a_spec(tmp_path, scale):
    path = write_packed(tmp_path / "a.nc", np.arange(0, 110, 10, "i2"), scale_factor=scale)
    np.save(tmp_path / "b.npy", np.ones((11, 2)))

    def values(**keys):
        fields = {"x": {"file": tmp_path / "b.npy", "axes": "nx"}}
        labels = {"y": {"dataset": "t2m", **keys}}
        samples = Samples({"files": path, "fields": fields, "labels": labels})
        return [sample["y"] for sample in samples]

    assert values(bin={"width": 0.1}) == list(range(11))
    assert values(keep=[0.1, 0.3], classes=[0.3, 0.2, 0.1]) == [2, 1, 0]
    assert values(keep=[1, 1], dtype="int64") == [1]
