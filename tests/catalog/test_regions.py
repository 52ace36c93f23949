"""Regions whose bounds are open, or count from the end."""

import numpy as np
import pytest
from support import noise, one_epoch, write

from dali_cosmo import Samples, Spec, SpecError


@pytest.mark.parametrize(
    "window", [[2, None], [None, -2], [-4, None], [-5, -1], [-5, 6], [1, None, 2], -1, -7], ids=str
)
def test_a_region_is_a_python_slice(tmp_path, engine, window):
    values, field = noise((2, 3, 7), "f4"), {"dataset": "v", "axes": "nxy"}
    spec = Spec(files=write(tmp_path / "a.h5", {"v": values}), fields={"f": field})
    spec.replace(region={"y": window}).save(tmp_path / "spec.yaml")
    found = one_epoch("torch", tmp_path / "spec.yaml", 2, ["f"], train=False, **engine)["f"]
    assert np.array_equal(found, values[..., window if type(window) is int else slice(*window)])


@pytest.mark.parametrize(
    "window, frames, expected",
    [
        (-1, None, [3, 15]),
        ([-2, None], None, [[2, 3], [14, 15]]),
        ([-3, None], [0, 2], [[1, 2], [2, 3], [13, 14], [14, 15]]),
        ([1, -2], 0, [1, 11, 12, 13]),
    ],
)
def test_in_time_it_counts_from_each_trajectorys_own_end(tmp_path, window, frames, expected):
    for name, times in (("a.h5", np.arange(4)), ("b.h5", np.arange(10, 16))):
        write(tmp_path / name, {"v": times[:, None], "time": times})
    spec = Spec(
        files=tmp_path / "*.h5",
        fields={"f": {"dataset": "v", "axes": "tx", "frames": frames}},
        labels={"t": {"dataset": "time", "axes": "t", "frames": frames}},
        region={"t": window},
    )
    samples = Samples(spec)
    assert [s["f"][..., 0].tolist() for s in samples] == [s["t"].tolist() for s in samples]
    assert [s["t"].tolist() for s in samples] == expected
    assert samples.locate(-1).frame == np.ravel(expected[-1])[0] - 10


@pytest.mark.parametrize(
    "window, message",
    [
        ([-2, None], r"counts from the end, but .*b.h5: v has shape \(6,\), and .*a.h5"),
        ([-5, None], "reaches past the end"),
        ([2, -2], "reaches past the end"),
        ([-2, 0], "is empty.* For the end, write null"),
        ([-2, -3], "is empty"),
    ],
)
def test_regions_that_cannot_work(tmp_path, window, message):
    files = [write(tmp_path / name, {"v": np.ones(n)}) for name, n in (("a.h5", 4), ("b.h5", 6))]
    with pytest.raises(SpecError, match=f"region.x: .*{message}"):
        Samples(
            {
                "files": files,
                "fields": {"f": {"dataset": "v", "axes": "x"}},
                "region": {"x": window},
            }
        )


def test_a_layout_cannot_add_an_axis_that_nothing_stores():
    with pytest.raises(SpecError, match="layout: 'xy' must hold the delivered axes x, and may"):
        Spec(files="a.npy", fields={"f": {"axes": "nx", "layout": "xy"}})
