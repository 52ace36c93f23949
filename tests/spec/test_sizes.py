"""Specs that are very large, or ask for very much."""

import cProfile
import pstats

import numpy as np
import pytest
from support import write

from dali_cosmo import Samples, Spec, SpecError
from dali_cosmo.torch import Loader


@pytest.mark.parametrize("kind", ["datasets", "fields"])
def test_the_work_grows_with_the_number_of_datasets_and_no_faster(tmp_path, kind):
    path = write(tmp_path / "a.h5", {f"d{n}": np.full((2, 2), n, "f4") for n in range(400)})

    def calls(count):
        names = [f"d{n}" for n in range(count)]
        own = {"f": names} if kind == "datasets" else dict(zip(names, names, strict=True))
        fields = {name: {"dataset": dataset, "axes": "nx"} for name, dataset in own.items()}
        with cProfile.Profile() as profile:
            Loader({"files": path, "fields": fields}, 1, device="cpu").close()
        return pstats.Stats(profile).total_calls

    calls(2)
    assert calls(400) < 11 * calls(40)


@pytest.mark.parametrize("pad, periodic", [(10**9, ""), (10**9, "xyz"), (10**5, ""), (200, "xyz")])
def test_a_pad_far_wider_than_the_field(shards, pad, periodic):
    shards["fields"]["x"]["pad"], shards["periodic"] = pad, periodic
    for build in (Samples, lambda spec: Loader(spec, 1)):
        with pytest.raises(SpecError, match="fields.x.pad: .* Lower it"):
            build(shards)


def test_frames_far_beyond_the_trajectories(tmp_path):
    path = write(tmp_path / "a.h5", {"v": np.ones((3, 2)), "t": np.ones(3)})
    part = {"frames": [0, 10**12]}
    fields, labels = (
        {"f": {"dataset": "v", "axes": "tx", **part}},
        {"t": {"dataset": "t", "axes": "t", **part}},
    )
    with pytest.raises(SpecError, match="needs 1000000000000 frames"):
        Samples({"files": path, "fields": fields, "labels": labels})


@pytest.mark.parametrize(
    "text, message",
    [
        ("files: [&a LONG" + ", *a" * 100 + "]", "line 2: over the limit of 8 MiB, with aliases"),
        ("files: [&a LONG, *a]", "has 1,000,000 characters"),
        ("files: a.npy\n? LONG\n: 1", "unknown key"),
        ("files: a.npy\nlabels: {y: {capture: c, normalize: LONG}}", "is not a step"),
    ],
    ids=["aliases", "path", "key", "step"],
)
def test_a_huge_string_gets_a_short_error(tmp_path, text, message):
    (path := tmp_path / "spec.yaml").write_text(
        "fields: {x: {axes: x}}\n" + text.replace("LONG", "a" * 10**6)
    )
    with pytest.raises(SpecError, match=message) as raised:
        Spec.load(path)
    assert len(str(raised.value)) < 2100
