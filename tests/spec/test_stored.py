"""Specs and states that earlier releases saved, with the batches that those releases gave.

Never edit the files in stored/: users have saved files just like them.
"""

import json
import re
import shutil

import pytest
from support import ROOT, indices, numbered_shards, packed_runs_with_a_gap

from dali_cosmo import Mix, Samples, Spec, SpecError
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


OF_0_2_0 = json.loads((ROOT / "tests/stored/states-0.2.0.json").read_text())
UNCHANGED = ("val alone", "sorted rows")


def follow(spec, message):
    """Write the keys that a refusal names."""
    for interval, split in re.findall(r"`fraction: (\[.*?\])` in splits\.(\w+)", message):
        spec["splits"][split]["fraction"] = json.loads(interval)
    if "the same list sorted" in message:
        spec["select"]["rows"].sort()


@pytest.mark.parametrize(
    "case, split",
    [(case, split) for case, own in OF_0_2_0.items() for split in own.get("runs", ())],
)
def test_a_state_of_0_2_0_resumes_exactly_with_the_keys_that_it_asks_for(tmp_path, case, split):
    saved = OF_0_2_0[case]["runs"][split]
    spec = Spec(**numbered_shards(tmp_path, [9, 7, 9], side=1), **OF_0_2_0[case]["keys"]).to_dict()
    options = {"split": split, "seed": 7, "outputs": ["y"], "device": "cpu"}
    if case.startswith("three"):
        with pytest.raises(SpecError, match="calib and val would both take the start"):
            Loader(spec, 1, **options)
        spec["splits"]["val"]["fraction"] = [0.1, 0.24]
    try:
        Loader(spec, 1, **options).load_state_dict(saved["state"])
    except SpecError as error:
        assert case not in UNCHANGED and "To resume it, write" in str(error)
        follow(spec, str(error))
    with Loader(spec, 1, **options) as loader:
        loader.load_state_dict(saved["state"])
        assert [int(y) for [y] in loader] == saved["rest"]


def test_the_intervals_of_the_changelog_restore_test_and_val(tmp_path):
    splits = {"test": {"fraction": [0, 0.1]}, "val": {"fraction": [0.9, 1]}}
    spec = {**numbered_shards(tmp_path, [9, 7, 9], side=1), "splits": splits}
    for split, saved in OF_0_2_0["test and val"]["runs"].items():
        with Loader(spec, 1, split=split, seed=7, outputs=["y"]) as loader:
            loader.load_state_dict(saved["state"])
            assert [int(y) for [y] in loader] == saved["rest"]


def test_other_rows_do_not_pass_for_the_sorted_ones(tmp_path):
    spec = {
        **numbered_shards(tmp_path, [9, 7, 9], side=1),
        "select": {"rows": [0, 3, 7, 11, 15, 22]},
    }
    with pytest.raises(SpecError, match="select was"):
        Loader(spec, 1, seed=7).load_state_dict(OF_0_2_0["rows"]["runs"]["train"]["state"])


def test_a_mixture_of_0_2_0(tmp_path):
    files = numbered_shards(tmp_path, [9, 7, 9], side=1)
    a, b = (
        Spec(**files, **OF_0_2_0[case]["keys"]).to_dict() for case in ("test alone", "val alone")
    )
    with pytest.raises(SpecError, match="in splits.test of 'a'") as refusal:
        Mix({"a": Loader(a, 4), "b": Loader(b, 5)}).load_state_dict(OF_0_2_0["mix"]["state"])
    follow(a, str(refusal.value))
    with Mix({"a": Loader(a, 4), "b": Loader(b, 5)}) as mix:
        mix.load_state_dict(OF_0_2_0["mix"]["state"])
        assert [[name, batch["y"].tolist()] for name, batch in mix] == OF_0_2_0["mix"]["rest"]
