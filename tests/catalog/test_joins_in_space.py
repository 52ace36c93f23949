"""`join` in space: many files as one simulation box."""

import h5py
import numpy as np
import pytest
from support import noise, with_dimensions, write

from dali_cosmo import DataError, Samples


def write_in_parts(folder, box, x_numbers, y_numbers):
    """Cut a 2-D box into a grid of files with these numbers. Returns a spec that joins them."""
    for i, strip in zip(x_numbers, np.split(box, len(x_numbers)), strict=True):
        for j, part in zip(y_numbers, np.split(strip, len(y_numbers), axis=1), strict=True):
            write(folder / f"box.{i}.{j}.h5", {"v": part})
    return {
        "files": f"{folder}/box.{{i}}.{{j}}.h5",
        "join": {"x": "i", "y": "j"},
        "fields": {"x": {"dataset": "v", "axes": "xy"}},
    }


def test_a_box_is_joined_on_two_axes_unless_a_file_is_missing(tmp_path):
    box = noise((8, 6), "f4")
    spec = write_in_parts(tmp_path, box, [0, 1, 2, 3], [0, 3])
    [sample] = Samples(spec)
    assert np.array_equal(sample["x"], box)

    (tmp_path / "box.2.0.h5").unlink()
    with pytest.raises(DataError, match=r"box.2.3.h5: v has shape \(2, 3\), but"):
        Samples(spec)

    (tmp_path / "box.2.3.h5").unlink()
    with pytest.raises(DataError, match=r"box.3.0.h5: v follows .*box.1.0.h5: v, so a \w+ on x"):
        Samples(spec)


def test_files_may_be_numbered_by_their_first_cell(tmp_path):
    for start, stop in [(0, 4), (4, 7), (7, 16), (16, 18)]:
        datasets = {"lo": np.arange(start, stop), "hi": np.ones(2 * (stop - start))}
        write(tmp_path / f"b.{start}.h5", datasets)
    fields = {
        "lo": {"dataset": "lo", "axes": "x"},
        "hi": {"dataset": "hi", "axes": "x", "resolution": 2},
    }
    spec = {"files": f"{tmp_path}/b.{{i}}.h5", "join": {"x": "i"}, "fields": fields}
    assert Samples(spec)[0]["lo"].tolist() == list(range(18))

    # Even between just two files, it shows that one is missing.
    (tmp_path / "b.4.h5").unlink()
    (tmp_path / "b.16.h5").unlink()
    with pytest.raises(DataError, match="seems to be missing"):
        Samples(spec)


def write_latitude_bands(folder, first_latitudes):
    """Write three unevenly numbered files, each of four falling latitudes, 5 degrees apart."""
    for number, first_latitude in zip((1, 2, 9), first_latitudes, strict=True):
        latitudes = first_latitude - 5.0 * np.arange(4)
        with h5py.File(folder / f"{number}.h5", "w") as file:
            file["v"] = latitudes
            with_dimensions(file["v"], lat=latitudes)
    return {
        "files": f"{folder}/{{n}}.h5",
        "join": {"y": "n"},
        "fields": {"v": {"dataset": "v", "axes": "y"}},
    }


def test_coordinates_that_continue_overrule_the_files_numbers(tmp_path):
    spec = write_latitude_bands(tmp_path, (60, 40, 20))
    assert Samples(spec)[0]["v"].tolist() == list(range(60, 0, -5))


@pytest.mark.parametrize("first_latitudes", [(20, 40, 60), (60, 40, 0)], ids=["reversed", "gap"])
def test_coordinates_that_do_not_continue_are_refused(tmp_path, first_latitudes):
    spec = write_latitude_bands(tmp_path, first_latitudes)
    with pytest.raises(DataError, match=r"but the \w+ before it runs from"):
        Samples(spec)


def test_only_the_first_file_of_a_join_needs_what_does_not_vary_along_it(tmp_path):
    # The 6 cells are in two files at step 0, and in three at step 1.
    for step, file_count in enumerate([2, 3]):
        folder = tmp_path / f"step{step}"
        folder.mkdir()
        for part in range(file_count):
            datasets = {"v": np.full(6 // file_count, step)}
            if part == 0:
                datasets["z"] = 9 - step
            if step == 0:
                datasets["start"] = np.full(3, part)
            write(folder / f"{part}.h5", datasets)
    np.save(tmp_path / "step0/ic.npy", np.arange(6))
    spec = {
        "files": f"{tmp_path}/step{{s}}/{{p}}.h5",
        "join": {"t": "s", "x": "p"},
        "fields": {
            "v": {"dataset": "v", "axes": "x", "frames": 0},
            "start": {"dataset": "start", "axes": "x"},
            "ic": {"file": "{dir}/ic.npy", "axes": "x"},
        },
        "labels": {"z": {"dataset": "z", "frames": 0}},
    }
    last = Samples(spec)[1]
    assert list(last) == ["v", "start", "ic", "z"]
    assert last["v"].tolist() == [1] * 6
    assert last["start"].tolist() == [0, 0, 0, 1, 1, 1]
    assert last["ic"].tolist() == list(range(6))
    assert last["z"] == 8

    write(tmp_path / "step1/0.h5", {"v": np.ones(2)})
    with pytest.raises(DataError, match="step1/0.h5: has no 'z'"):
        Samples(spec)
