"""Which samples a fraction takes, as files come and go."""

import hashlib
import itertools
import shutil

import numpy as np
import pytest
from support import indices, numbered_shards, one_epoch, saved, write

from dali_cosmo import Samples, Spec, SpecError
from dali_cosmo.torch import Loader


def members(spec, split="val", **keys):
    samples = Samples({**spec, "splits": {"val": {"fraction": 0.2, **keys}}}, split)
    places = map(samples.locate, range(len(samples)))
    return {(where.file.rpartition("/")[2], where.dataset, where.row) for where in places}


@pytest.mark.parametrize("by", [None, "file", "group", "y", "shard"])
def test_one_more_file_moves_at_most_its_own_number_of_samples(tmp_path, by):
    spec = {**numbered_shards(tmp_path, [10] * 103, side=1), "files": tmp_path / "rec{shard}.h5"}
    everything, train = members(spec, by=by), members(spec, "train", by=by)
    assert len(everything) == (206 if by in (None, "y") else 210) == 1030 - len(train)
    for name in ("rec102.h5", "rec0.h5"):
        (tmp_path / name).rename(tmp_path / "aside")
        moved = {each for each in members(spec, by=by) ^ everything if each[0] != name}
        assert len(moved) <= 10
        (tmp_path / "aside").rename(tmp_path / name)


def test_the_folder_and_the_way_of_listing_do_not_matter(tmp_path):
    (first := tmp_path / "a").mkdir()
    spec = numbered_shards(first, [4] * 10, side=1)
    moved = shutil.copytree(first, tmp_path / "b/c")
    assert members(spec) == members({**spec, "files": moved / "*.h5"})
    assert members(spec) == members({**spec, "files": sorted(moved.iterdir(), reverse=True)})


def test_files_of_one_name_in_several_folders_are_told_apart(tmp_path):
    for run in range(40):
        (tmp_path / f"run{run}").mkdir()
        write(tmp_path / f"run{run}/box.h5", {"v": [run]})

    def val(runs):
        files = [tmp_path / f"run{run}/box.h5" for run in runs]
        fields, splits = {"x": {"dataset": "v", "axes": "x"}}, {"val": {"fraction": 0.5}}
        samples = Samples({"files": files, "fields": fields, "splits": splits}, "val")
        return {int(sample["x"][0]) for sample in samples}

    assert len((val(range(40)) ^ val(range(1, 40))) - {0}) <= 1
    assert val(range(40)) == val(range(40)[::-1])


def test_the_ranking_by_name_never_changes(tmp_path):
    def rank(name, row):
        text = f"name/'{name}'/''".encode()
        z = int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), "little")
        z = (z + (row + 1) * 0x9E3779B97F4A7C15) % 2**64  # SplitMix64
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        return z ^ z >> 31

    ranked = sorted((rank(f"rec{f}.h5", r), f"rec{f}.h5", r) for f in range(5) for r in range(6))
    spec = numbered_shards(tmp_path, [6] * 5, side=1)
    assert members(spec) == {(name, "cube", row) for _, name, row in ranked[:6]}


def test_normalising_a_label_or_reordering_its_classes_moves_nothing(tmp_path):
    spec = numbered_shards(tmp_path, [10], side=1)
    for keys in ({"normalize": {"scale": -3}}, {"classes": list(range(10))[::-1]}):
        changed = {**spec, "labels": {"y": {"dataset": "number", **keys}}}
        assert members(changed, by="y") == members(spec, by="y")


def test_two_fractions_share_nothing_and_take_one_by(tmp_path):
    splits = {"val": {"fraction": 0.2, "by": "file"}, "test": {"fraction": 0.3}}
    spec = {**numbered_shards(tmp_path, [3] * 10, side=1), "splits": splits}
    files = [{s["y"] // 3 for s in Samples(spec, name)} for name in ("train", "val", "test")]
    assert list(map(len, files)) == [5, 2, 3] and len(set.union(*files)) == 10
    splits["val"]["identity"], splits["test"]["identity"] = "name", "order"
    with pytest.raises(SpecError, match="fractions differ in `identity`"):
        Samples(spec)


@pytest.mark.parametrize("label", [{"repeat": 15}, {"row": "{sim}"}], ids=str)
def test_samples_that_share_a_table_row_stay_together(tmp_path, label):
    for sim in range(2 if "repeat" in label else 10):  # with `repeat`, two files share one table
        np.save(tmp_path / f"maps{sim}.npy", np.ones((150 if "repeat" in label else 15, 2), "f4"))
    np.savetxt(tmp_path / "params.txt", np.arange(10))

    def simulations(split, **keys):
        spec = {
            "files": tmp_path / "maps{sim}.npy",
            "fields": {"x": {"axes": "nx"}},
            "labels": {"y": {"file": tmp_path / "params.txt", "columns": 0, **label}},
            "splits": {"val": {"fraction": 0.2, **keys}},
        }
        return {int(sample["y"]) for sample in Samples(spec, split)}

    assert len(simulations("val")) == 2 and not simulations("val") & simulations("train")
    assert simulations("val", by="sample") & simulations("train", by="sample")


def test_a_state_is_refused_once_a_new_name_has_changed_the_split(tmp_path):
    spec = {**numbered_shards(tmp_path, [50], side=1), "splits": {"val": {"fraction": 0.2}}}
    with Loader(spec, 2) as loader:
        state = loader.state_dict()
    (tmp_path / "rec0.h5").rename(tmp_path / "rec_local.h5")
    with pytest.raises(SpecError, match="chose by their files' names was"):
        Loader(spec, 2).load_state_dict(state)


def numbers(spec, split, **fractions):
    splits = {name: {"fraction": own} for name, own in fractions.items()}
    return [int(sample["y"]) for sample in Samples({**spec, "splits": splits}, split)]


@pytest.mark.parametrize("count", [10, 25, 47])
def test_no_split_moves_when_another_comes_goes_or_grows(tmp_path, count):
    spec = numbered_shards(tmp_path, [count], side=1)
    val, test = numbers(spec, "val", val=0.1), numbers(spec, "test", test=0.1)
    assert len(val) == len(test) == int(count / 10 + 0.5) and not set(val) & set(test)
    for others in ({}, {"calib": [0.4, 0.5]}, {"a": [0.3, 0.4], "z": [0.5, 0.7]}):
        assert numbers(spec, "val", val=0.1, test=0.3, **others) == val
        assert numbers(spec, "test", val=0.3, test=0.1, **others) == test
        assert not set(numbers(spec, "train", val=0.1, test=0.1, **others)) & {*val, *test}
    assert numbers(spec, "a", a=[0, 0.1]) == val and numbers(spec, "a", a=[0.9, 1]) == test


@pytest.mark.parametrize("folds", [2, 3, 5, 7, 10])
def test_folds_share_no_sample_and_miss_none(tmp_path, folds):
    spec = numbered_shards(tmp_path, [45], side=1)
    for count in (10, 15, 22, 45):
        own, found = {**spec, "select": {"first": count}}, []
        for interval in itertools.pairwise(np.linspace(0, 1, folds + 1).tolist()):
            fold = numbers(own, "val", val=list(interval))
            assert sorted(fold + numbers(own, "train", val=list(interval))) == list(range(count))
            assert abs(len(fold) - count / folds) <= 1
            found += fold
        assert sorted(found) == list(range(count))


def test_fractions_that_would_share_samples(tmp_path):
    spec = numbered_shards(tmp_path, [20], side=1)
    both_at_start = Spec(**spec, splits={"val": {"fraction": 0.1}, "calib": {"fraction": 0.2}})
    with pytest.raises(SpecError, match=r"both take the start.*`calib: {fraction: \[0.1, 0.3\]}`"):
        Loader(both_at_start, 1)
    with pytest.raises(SpecError, match=r"takes \[0.5, 0.95\] .* test takes \[0.9, 1.0\]"):
        numbers(spec, "val", test=0.1, val=[0.5, 0.95])
    for wrong in (0, 1, [0.2], [0.4, 0.2], [0, 2], "10%", [True, 1]):
        with pytest.raises(SpecError, match="is no share of the samples"):
            numbers(spec, "val", val=wrong)


ROWS = [71, 3, 55, 4, 99, 30, 54, 0]


def test_rows_come_in_the_order_given(tmp_path, framework, engine):
    spec = {**numbered_shards(tmp_path, [30, 30, 40], side=2), "select": {"rows": ROWS}}
    for options in ({"train": False}, {}, {"shuffle": "shard"}):
        out = one_epoch(framework, spec, 4, ["x", "y"], **options, **engine)
        assert sorted(out["index"]) == list(range(8))
        assert out["y"].tolist() == out["x"][:, 0, 0, 0].tolist() == [ROWS[i] for i in out["index"]]


def test_the_order_of_rows_moves_no_sample_to_another_split_or_shard(tmp_path):
    spec = numbered_shards(tmp_path, [30, 30, 40], side=1)
    for keys in ({}, {"identity": "order", "by": "y"}):
        given, in_order = (
            [int(sample["y"]) for sample in Samples(own, "val")]
            for rows in (ROWS, sorted(ROWS))
            for own in [
                spec | {"select": {"rows": rows}, "splits": {"val": {"fraction": 0.5, **keys}}}
            ]
        )
        assert given == [row for row in ROWS if row in in_order] and len(given) == 4
    rows = [0, 30, 1, 31, 2, 32]
    for shard in (0, 1):
        options = {"shuffle": "shard", "shard_id": shard, "num_shards": 2}
        with Loader(spec | {"select": {"rows": rows}}, 3, **options) as loader:
            assert len({rows[index] // 30 for index in indices(loader)}) == 1


def test_rows_from_files_of_unequal_size(tmp_path, cli):
    for number, side in enumerate([2, 6]):
        write(tmp_path / f"{number}.h5", {"v": np.arange(2 * side).reshape(2, side) + 100 * number})
    spec = {"files": tmp_path / "*.h5", "fields": {"x": {"dataset": "v", "axes": "nx"}}}
    spec |= {"crop": 2, "select": {"rows": [3, 0, 2]}}
    out = one_epoch("torch", spec, 7, ["x"], train=False)
    assert out["x"][:, 0].tolist() == [106, 108, 110, 0, 100, 102, 104]
    assert not cli("check", saved(tmp_path, **spec), "--deep", "--json")["bad_samples"]
