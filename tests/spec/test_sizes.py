"""Specs that are very large, or ask for very much."""

import cProfile
import pstats

import numpy as np
import pytest
from support import write

from dali_cosmo import Samples, SpecError
from dali_cosmo.torch import Loader


def one_field_of_all(datasets):
    return {"joined": {"dataset": datasets, "axes": "nx"}}


def a_field_for_each(datasets):
    return {name: {"dataset": name, "axes": "nx"} for name in datasets}


@pytest.mark.parametrize("make_fields", [one_field_of_all, a_field_for_each])
def test_the_work_grows_with_the_number_of_datasets_and_no_faster(tmp_path, make_fields):
    datasets = {f"d{number}": np.full((2, 2), number, "f4") for number in range(400)}
    path = write(tmp_path / "a.h5", datasets)

    def count_python_calls(dataset_count):
        fields = make_fields(list(datasets)[:dataset_count])
        with cProfile.Profile() as profile:
            Loader({"files": path, "fields": fields}, 1, device="cpu").close()
        return pstats.Stats(profile).total_calls

    count_python_calls(2)  # the first loader also imports and compiles
    assert count_python_calls(400) < 11 * count_python_calls(40)


@pytest.mark.parametrize(
    ("pad", "periodic"), [(10**9, ""), (10**9, "xyz"), (10**5, ""), (200, "xyz")]
)
def test_a_pad_far_wider_than_the_field_is_refused(shards, pad, periodic):
    shards["fields"]["x"]["pad"] = pad
    shards["periodic"] = periodic
    message = "fields.x.pad: .* Lower it"
    with pytest.raises(SpecError, match=message):
        Samples(shards)
    with pytest.raises(SpecError, match=message):
        Loader(shards, 1)


def test_frames_far_beyond_the_trajectories_are_refused(tmp_path):
    frames = [0, 10**12]
    spec = {
        "files": write(tmp_path / "a.h5", {"v": np.ones((3, 2)), "t": np.ones(3)}),
        "fields": {"f": {"dataset": "v", "axes": "tx", "frames": frames}},
        "labels": {"t": {"dataset": "t", "axes": "t", "frames": frames}},
    }
    with pytest.raises(SpecError, match="needs 1000000000000 frames"):
        Samples(spec)
