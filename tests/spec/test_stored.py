"""Specs and states that earlier releases saved, with the batches that those releases gave.

Never edit the files in stored/: users have saved files just like them.
"""

import json
import shutil

import pytest
from support import ROOT, indices, numbered_shards, packed_runs_with_a_gap

from dali_cosmo import Samples, Spec, SpecError
from dali_cosmo.torch import Loader


def stored(folder, spec, state):
    keys = Spec.load(shutil.copy(ROOT / "tests/stored" / spec, folder)).to_dict()
    return keys, json.loads((ROOT / "tests/stored" / state).read_text())


def test_those_of_the_first_release(tmp_path):
    numbered_shards(tmp_path, [5, 2, 6])
    spec, state = stored(tmp_path, "spec-1.yaml", "state-1.json")
    with pytest.raises(SpecError, match="To resume it, write `identity: order` in splits.val, or"):
        Loader(spec, 2, seed=7).load_state_dict(state)
    spec["splits"]["val"]["identity"] = "order"
    with Loader(spec, 2, seed=7) as loader:
        loader.load_state_dict(state)
        assert indices(loader) == [7, 2, 0, 5, 4, 2, 1, 6, 0, 3, 7, 5, 2, 7, 1, 0]
    assert [Samples(spec).locate(index).row for index in range(8)] == [4, 0, 1, 0, 1, 2, 3, 4]


@pytest.mark.filterwarnings("ignore:.*span a gap")
def test_each_key_that_a_refusal_names_brings_the_old_batches_closer(tmp_path):
    packed_runs_with_a_gap(tmp_path)
    spec, state = stored(tmp_path, "spec-1-runs.yaml", "state-1-runs.json")
    for holder, key, value in [
        (spec["splits"]["val"], "by", "sample"),
        (spec["splits"]["val"], "identity", "order"),
        (spec, "gaps", "ignore"),
        (spec["fields"]["now"], "unpack", False),
    ]:
        with pytest.raises(SpecError, match=f"To resume it.*`{key}: {str(value).lower()}`"):
            Loader(spec, 4, seed=7).load_state_dict(state)
        holder[key] = value
    with Loader(spec, 4, seed=7, outputs=["now", "next"]) as loader:
        loader.load_state_dict(state)
        assert [[each[:, 0].tolist() for each in batch] for batch in loader] == [
            [[157, 73, 81, 272], [80.5, 38.5, 42.5, 138]],
            [[177, 209, 133, 109], [90.5, 106.5, 68.5, 56.5]],
        ]
