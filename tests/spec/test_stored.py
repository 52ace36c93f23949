"""Specs and states that earlier releases saved, with the batches that those releases gave.

Never edit the files in tests/stored/: users have saved files just like them.
"""

import json
import re
import shutil

import pytest
from support import ROOT, indices, numbered_shards, packed_runs_with_a_gap

from dali_cosmo import Mix, Samples, Spec, SpecError
from dali_cosmo.torch import Loader

STORED = ROOT / "tests/stored"
# Each case has a spec's "keys", and its "runs": for each split a "state", and the labels that 0.2.0
# gave after it, as "rest". The case "mix" is one such run.
CASES_OF_0_2_0 = json.loads((STORED / "states-0.2.0.json").read_text())
CASES_THAT_NEED_NO_NEW_KEYS = ("val alone", "sorted rows")


def load_stored_spec(name, folder):
    """The keys of a stored spec, with its relative paths taken to begin in `folder`."""
    return Spec.load(shutil.copy(STORED / name, folder)).to_dict()


def load_stored_state(name):
    return json.loads((STORED / name).read_text())


def test_a_spec_and_state_of_the_first_release(tmp_path):
    numbered_shards(tmp_path, [5, 2, 6])
    spec = load_stored_spec("spec-1.yaml", tmp_path)
    state = load_stored_state("state-1.json")
    with pytest.raises(SpecError, match="To resume it, write `identity: order` in splits.val, or"):
        Loader(spec, 2, seed=7).load_state_dict(state)

    spec["splits"]["val"]["identity"] = "order"
    with Loader(spec, 2, seed=7) as loader:
        loader.load_state_dict(state)
        assert indices(loader) == [7, 2, 0, 5, 4, 2, 1, 6, 0, 3, 7, 5, 2, 7, 1, 0]
    samples = Samples(spec)
    assert [samples.locate(index).row for index in range(8)] == [4, 0, 1, 0, 1, 2, 3, 4]


@pytest.mark.filterwarnings("ignore:.*span a gap")
def test_each_key_that_a_refusal_names_brings_the_old_batches_closer(tmp_path):
    packed_runs_with_a_gap(tmp_path)
    spec = load_stored_spec("spec-1-runs.yaml", tmp_path)
    state = load_stored_state("state-1-runs.json")
    remedies = [
        (spec["splits"]["val"], "by", "sample"),
        (spec["splits"]["val"], "identity", "order"),
        (spec, "gaps", "ignore"),
        (spec["fields"]["now"], "unpack", False),
    ]
    for section, key, value in remedies:
        with pytest.raises(SpecError, match=f"To resume it.*`{key}: {str(value).lower()}`"):
            Loader(spec, 4, seed=7).load_state_dict(state)
        section[key] = value

    with Loader(spec, 4, seed=7, outputs=["now", "next"]) as loader:
        loader.load_state_dict(state)
        first_cells = [(now[:, 0].tolist(), later[:, 0].tolist()) for now, later in loader]
    assert first_cells == [
        ([157, 73, 81, 272], [80.5, 38.5, 42.5, 138]),
        ([177, 209, 133, 109], [90.5, 106.5, 68.5, 56.5]),
    ]


@pytest.fixture
def files_of_0_2_0(tmp_path):
    """A spec for the files on which the states of 0.2.0 were saved."""
    return numbered_shards(tmp_path, [9, 7, 9], side=1)


def spec_of_case(files, case):
    return Spec(**files, **CASES_OF_0_2_0[case]["keys"]).to_dict()


def list_runs_of_0_2_0():
    """Each saved run, as its case and its split."""
    runs = []
    for name, case in CASES_OF_0_2_0.items():
        runs += [(name, split) for split in case.get("runs", ())]
    return runs


def apply_remedies(spec, refusal):
    """Change the spec as the text of a refusal says."""
    for interval, split in re.findall(r"`fraction: (\[.*?\])` in splits\.(\w+)", refusal):
        spec["splits"][split]["fraction"] = json.loads(interval)
    if "the same list sorted" in refusal:
        spec["select"]["rows"].sort()


@pytest.mark.parametrize(("case", "split"), list_runs_of_0_2_0())
def test_a_state_of_0_2_0_resumes_exactly_with_the_keys_that_it_asks_for(
    files_of_0_2_0, case, split
):
    run = CASES_OF_0_2_0[case]["runs"][split]
    spec = spec_of_case(files_of_0_2_0, case)
    options = {"split": split, "seed": 7, "outputs": ["y"], "device": "cpu"}
    if case.startswith("three"):
        with pytest.raises(SpecError, match="calib and val would both take the start"):
            Loader(spec, 1, **options)
        spec["splits"]["val"]["fraction"] = [0.1, 0.24]

    try:
        Loader(spec, 1, **options).load_state_dict(run["state"])
    except SpecError as refusal:
        assert case not in CASES_THAT_NEED_NO_NEW_KEYS
        assert "To resume it, write" in str(refusal)
        apply_remedies(spec, str(refusal))
    with Loader(spec, 1, **options) as loader:
        loader.load_state_dict(run["state"])
        assert [int(y) for [y] in loader] == run["rest"]


def test_the_intervals_of_the_changelog_restore_test_and_val(files_of_0_2_0):
    splits = {"test": {"fraction": [0, 0.1]}, "val": {"fraction": [0.9, 1]}}
    spec = {**files_of_0_2_0, "splits": splits}
    for split, run in CASES_OF_0_2_0["test and val"]["runs"].items():
        with Loader(spec, 1, split=split, seed=7, outputs=["y"]) as loader:
            loader.load_state_dict(run["state"])
            assert [int(y) for [y] in loader] == run["rest"]


def test_other_rows_do_not_pass_for_the_sorted_ones(files_of_0_2_0):
    spec = {**files_of_0_2_0, "select": {"rows": [0, 3, 7, 11, 15, 22]}}
    state = CASES_OF_0_2_0["rows"]["runs"]["train"]["state"]
    with pytest.raises(SpecError, match="select was"):
        Loader(spec, 1, seed=7).load_state_dict(state)


def test_a_mixture_of_0_2_0(files_of_0_2_0):
    run = CASES_OF_0_2_0["mix"]
    spec_a = spec_of_case(files_of_0_2_0, "test alone")
    spec_b = spec_of_case(files_of_0_2_0, "val alone")

    def make_mix():
        return Mix({"a": Loader(spec_a, 4), "b": Loader(spec_b, 5)})

    with pytest.raises(SpecError, match="in splits.test of 'a'") as refusal:
        make_mix().load_state_dict(run["state"])
    apply_remedies(spec_a, str(refusal.value))
    with make_mix() as mix:
        mix.load_state_dict(run["state"])
        assert [[name, batch["y"].tolist()] for name, batch in mix] == run["rest"]
