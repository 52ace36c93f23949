"""`axes: nn`, against NumPy's `reshape`."""

import h5py
import numpy as np
import pytest
from support import noise, one_epoch, save_spec, with_dimensions, write

from dali_cosmo import DataError, Samples, SpecError

MAPS = noise((5, 3, 6, 4), "f4")  # cosmology, realisation, x, y
PARAMETERS = noise((5, 2), "f4")
SEEDS = noise((5, 3), "i4")


def spec_of(path, labels=None, **field):
    return {
        "files": path,
        "fields": {"x": {"dataset": "v", "axes": "nnxy"} | field},
        "labels": labels,
    }


@pytest.fixture
def path(tmp_path):
    datasets = {"v": MAPS, "p": PARAMETERS, "pt": PARAMETERS.T, "s": SEEDS, "flat": SEEDS.ravel()}
    return write(tmp_path / "a.h5", datasets | {"st": SEEDS.T, "vt": MAPS.swapaxes(0, 1)})


@pytest.mark.parametrize("axes", ["nnxy", "xnny", "yxnn"])
@pytest.mark.parametrize("storage", ["plain", "gzip", "scaleoffset", "fortran", "npz"])
@pytest.mark.filterwarnings("ignore:About .* times the bytes")
def test_samples_are_numbered_row_by_row(tmp_path, axes, storage):
    stored = np.einsum(f"abxy->{axes.replace('nn', 'ab')}", MAPS.round()).copy()
    field = {"axes": axes, "layout": "xy"}
    if storage == "fortran":
        np.save(tmp_path / "a.npy", np.asfortranarray(stored))
        spec = spec_of(tmp_path / "a.npy", dataset=None, **field)
    elif storage == "npz":
        np.savez_compressed(tmp_path / "a.npz", v=stored)
        spec = spec_of(tmp_path / "a.npz", **field)
    else:
        filters = {"gzip": {"compression": "gzip"}, "scaleoffset": {"scaleoffset": 0}}
        keys = {"chunks": (2, 2, 2, 2), **filters[storage]} if storage in filters else {}
        spec = spec_of(write(tmp_path / "a.h5", {"v": stored}, **keys), **field)
    expected = MAPS.round().reshape(15, 6, 4)
    for options in ({}, {"mmap": False, "shuffle_buffer": "1 MB"}, {"cache": tmp_path / "cache"}):
        epoch = one_epoch("torch", spec, 5, ["x"], device="cpu", **options)
        assert sorted(epoch["index"]) == list(range(15))
        np.testing.assert_array_equal(epoch["x"], expected[epoch["index"]])
    assert Samples(spec).locate(7).row == (2, 1)


def test_labels_have_both_axes_the_first_alone_or_a_row_for_each_sample(path, tmp_path):
    np.savetxt(tmp_path / "p.txt", PARAMETERS)
    labels = {
        "first": {"dataset": "p"},
        "last": {"dataset": "pt", "axes": "cn"},
        "table": {"file": tmp_path / "p.txt"},
        "repeated": {"dataset": "p", "repeat": 3},
        "both": {"dataset": "s", "axes": "nn"},
        "flat": {"dataset": "flat"},
    }
    epoch = one_epoch("torch", spec_of(path, labels), 5, labels, device="cpu")
    for name in ("first", "last", "table", "repeated"):
        np.testing.assert_array_equal(epoch[name], PARAMETERS[epoch["index"] // 3])
    for name in ("both", "flat"):
        np.testing.assert_array_equal(epoch[name], SEEDS.ravel()[epoch["index"]])


def test_a_fraction_keeps_the_first_axis_together(path):
    def rows(split, **keys):
        samples = Samples(spec_of(path) | {"splits": {"val": {"fraction": 0.4, **keys}}}, split)
        return {samples.locate(index).row for index in range(len(samples))}

    cosmologies = {first for first, _ in rows("val")}
    assert len(cosmologies) == 2
    assert rows("val") == {(first, second) for first in cosmologies for second in range(3)}
    assert rows("train") == set(np.ndindex(5, 3)) - rows("val")
    assert len({first for first, _ in rows("val", by="sample")}) > 2


def test_a_fraction_keeps_a_cosmology_together_in_files_that_share_a_table(tmp_path):
    for redshift, realisations in enumerate([5, 5, 3]):
        np.save(tmp_path / f"z{redshift}.npy", np.zeros((20, realisations, 4), "f4"))
    np.savetxt(tmp_path / "params.txt", np.arange(20))
    spec = {
        "files": tmp_path / "z*.npy",
        "fields": {"x": {"axes": "nnx"}},
        "labels": {"y": {"file": tmp_path / "params.txt"}},
        "splits": {"val": {"fraction": 0.25}},
    }
    val, train = ({s["y"].item() for s in Samples(spec, split)} for split in ("val", "train"))
    assert len(val) == 5
    assert train == set(range(20)) - val


def test_with_joins_windows_and_files_of_other_lengths(tmp_path):
    runs = [noise((2, 3, 4, 5), "f4"), noise((3, 2, 4, 5), "f4", seed=1)]  # n, n, t, x
    for run, values in enumerate(runs):
        for step in range(4):
            datasets = {"v": values[:, :, step], "p": np.arange(len(values)) + 10 * run}
            write(tmp_path / f"run{run}_{step}.h5", datasets)
    labels = {"y": {"dataset": "p", "axes": "n"}}
    spec = spec_of(tmp_path / "run{run}_{step}.h5", labels, axes="nnx", frames=[0, 3])
    spec["join"] = {"t": "step"}
    epoch = one_epoch("torch", spec, 4, ["x", "y"], device="cpu")
    trajectory, first_frame = np.divmod(epoch["index"], 2)
    trajectories = np.concatenate([values.reshape(6, 4, 5) for values in runs])
    frames = first_frame[:, None] + np.arange(3)
    np.testing.assert_array_equal(epoch["x"], trajectories[trajectory[:, None], frames])
    np.testing.assert_array_equal(
        epoch["y"], np.array([0, 0, 0, 1, 1, 1, 10, 10, 11, 11, 12, 12])[trajectory]
    )

    write(tmp_path / "run0_2.h5", {"v": runs[1][:, :, 0]})
    with pytest.raises(DataError, match="run0_2.h5: v .* the same two sample axes"):
        Samples(spec)


@pytest.mark.parametrize(
    ("labels", "field", "message"),
    [
        ({"y": {"dataset": "s"}}, {}, "Write `axes: nn` if it has both"),
        ({"y": {"dataset": "st", "axes": "nn"}}, {}, "the same two sample axes"),
        ({"y": {"dataset": "st"}}, {}, "may have both or the first alone.$"),
        (None, {"dataset": ["v", "vt"]}, "the same two sample axes"),
        (None, {"axes": "nnx"}, "'nnx' names 3 axes"),
        (None, {"axes": "nxny"}, "nn for two axes of samples"),
    ],
)
def test_axes_that_cannot_work(path, labels, field, message):
    with pytest.raises((SpecError, DataError), match=message):
        Samples(spec_of(path, labels, **field))


@pytest.mark.parametrize("keys", [{"dataset": "v", "axes": "nnc"}, {"dataset": "p"}])
def test_coordinates_on_the_two_axes_are_compared(tmp_path, keys):
    def write_suite(name, cosmologies):
        with h5py.File(tmp_path / name, "w") as file:
            file["v"] = MAPS[..., 0]
            file["p"] = PARAMETERS
            with_dimensions(file["v"], cosmology=cosmologies, seed=[7, 8, 9], x=None)
            with_dimensions(file["p"], cosmology=cosmologies, parameter=None)

    write_suite("a.h5", [10, 20, 30, 40, 50])
    write_suite("b.h5", [10, 20, 30, 40, 50])
    spec = spec_of(tmp_path / "a.h5", {"y": keys | {"file": tmp_path / "b.h5"}}, axes="nnx")
    assert len(Samples(spec)) == 15
    write_suite("b.h5", [10, 30, 20, 40, 50])
    with pytest.raises(DataError, match="at row 3 of n, cosmology is 30"):
        Samples(spec)


def test_the_commands_measure_them_and_find_an_unwritten_sample(tmp_path, cli):
    spec = save_spec(tmp_path, **spec_of(write(tmp_path / "a.h5", {"v": MAPS}, compression="gzip")))
    assert cli("stats", spec, "--json")["x"]["max"] == [MAPS.max()]
    cli("preview", spec, "--output", tmp_path / "a.png")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        dataset = file.create_dataset("v", MAPS.shape, "f4", chunks=(1, 1, 6, 4))
        for row in set(np.ndindex(5, 3)) - {(3, 1)}:
            dataset[row] = MAPS[row]
    printed = cli("check", spec, "--deep", code=1)
    assert "row (3, 1): some of it was never written" in " ".join(
        (printed.out + printed.err).split()
    )
