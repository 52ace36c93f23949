"""Regions whose bounds are open, or count from the end."""

import numpy as np
import pytest
from support import noise, one_epoch, write

from dali_cosmo import Samples, Spec, SpecError


@pytest.mark.parametrize(
    "region", [[2, None], [None, -2], [-4, None], [-5, -1], [-5, 6], [1, None, 2], -1, -7], ids=str
)
def test_a_region_is_a_python_slice_or_index(tmp_path, engine, region):
    values = noise((2, 3, 7), "f4")
    spec = Spec(
        files=write(tmp_path / "a.h5", {"v": values}),
        fields={"f": {"dataset": "v", "axes": "nxy"}},
        region={"y": region},
    )
    spec.save(tmp_path / "spec.yaml")
    epoch = one_epoch("torch", tmp_path / "spec.yaml", 2, ["f"], train=False, **engine)
    index = region if isinstance(region, int) else slice(*region)
    assert np.array_equal(epoch["f"], values[..., index])


@pytest.mark.parametrize(
    "region, frames, expected",
    [
        (-1, None, [3, 15]),
        ([-2, None], None, [[2, 3], [14, 15]]),
        ([-3, None], [0, 2], [[1, 2], [2, 3], [13, 14], [14, 15]]),
        ([1, -2], 0, [1, 11, 12, 13]),
    ],
)
def test_a_region_in_time_counts_from_each_trajectorys_own_end(tmp_path, region, frames, expected):
    for name, times in (("a.h5", np.arange(4)), ("b.h5", np.arange(10, 16))):
        write(tmp_path / name, {"v": times[:, None], "time": times})
    spec = Spec(
        files=tmp_path / "*.h5",
        fields={"f": {"dataset": "v", "axes": "tx", "frames": frames}},
        labels={"t": {"dataset": "time", "axes": "t", "frames": frames}},
        region={"t": region},
    )
    samples = Samples(spec)
    assert [sample["f"][..., 0].tolist() for sample in samples] == expected
    assert [sample["t"].tolist() for sample in samples] == expected
    last_start_time = np.ravel(expected[-1])[0]
    assert samples.locate(-1).frame == last_start_time - 10  # b.h5 begins at time 10


@pytest.mark.parametrize(
    "region, message",
    [
        ([-2, None], r"counts from the end, but .*b.h5: v has shape \(6,\), and .*a.h5"),
        ([-5, None], "reaches past the end"),
        ([2, -2], "reaches past the end"),
        ([-2, 0], "is empty.* For the end, write null"),
        ([-2, -3], "is empty"),
    ],
)
def test_regions_that_cannot_work(tmp_path, region, message):
    files = [
        write(tmp_path / "a.h5", {"v": np.ones(4)}),
        write(tmp_path / "b.h5", {"v": np.ones(6)}),
    ]
    spec = {"files": files, "fields": {"f": {"dataset": "v", "axes": "x"}}, "region": {"x": region}}
    with pytest.raises(SpecError, match=f"region.x: .*{message}"):
        Samples(spec)


def test_a_layout_cannot_add_an_axis_that_nothing_stores():
    with pytest.raises(SpecError, match="layout: 'xy' must hold the delivered axes x, and may"):
        Spec(files="a.npy", fields={"f": {"axes": "nx", "layout": "xy"}})
