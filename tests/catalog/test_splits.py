"""Which samples a `fraction` or a `select` takes, as files and other splits come and go."""

import hashlib
import itertools
import os
import shutil

import numpy as np
import pytest
from support import indices, numbered_shards, one_epoch, save_spec, write

from dali_cosmo import Samples, Spec, SpecError
from dali_cosmo.torch import Loader

ROWS = [71, 3, 55, 4, 99, 30, 54, 0]


def locate_samples(spec, split="val", **val_keys):
    """Give the file's name, dataset and row of each sample of a split, if val takes a fifth."""
    samples = Samples(spec | {"splits": {"val": {"fraction": 0.2, **val_keys}}}, split)
    locations = [samples.locate(index) for index in range(len(samples))]
    return {(os.path.basename(place.file), place.dataset, place.row) for place in locations}


def list_labels(spec, split):
    return [int(sample["y"]) for sample in Samples(spec, split)]


def list_split(spec, split, **fractions):
    """List the numbers of a split's samples, given the fraction of each split."""
    splits = {name: {"fraction": fraction} for name, fraction in fractions.items()}
    return list_labels(spec | {"splits": splits}, split)


@pytest.mark.parametrize(
    ("by", "expected_size"),
    [(None, 206), ("y", 206), ("file", 210), ("group", 210), ("shard", 210)],
)
def test_one_more_file_moves_at_most_its_own_number_of_samples(tmp_path, by, expected_size):
    spec = numbered_shards(tmp_path, [10] * 103, side=1) | {"files": tmp_path / "rec{shard}.h5"}
    with_all_files = locate_samples(spec, by=by)
    assert len(with_all_files) == expected_size
    assert len(locate_samples(spec, "train", by=by)) == 1030 - expected_size
    for name in ("rec102.h5", "rec0.h5"):
        (tmp_path / name).rename(tmp_path / "aside")
        changed = locate_samples(spec, by=by) ^ with_all_files
        moved = [file for file, _, _ in changed if file != name]
        assert len(moved) <= 10
        (tmp_path / "aside").rename(tmp_path / name)


def test_the_folder_and_the_way_of_listing_do_not_matter(tmp_path):
    folder = tmp_path / "a"
    folder.mkdir()
    spec = numbered_shards(folder, [4] * 10, side=1)
    copy = shutil.copytree(folder, tmp_path / "b/c")
    expected = locate_samples(spec)
    assert locate_samples(spec | {"files": copy / "*.h5"}) == expected
    assert locate_samples(spec | {"files": sorted(copy.iterdir(), reverse=True)}) == expected


def test_files_of_one_name_in_several_folders_are_told_apart(tmp_path):
    for run in range(40):
        (tmp_path / f"run{run}").mkdir()
        write(tmp_path / f"run{run}/box.h5", {"v": [run]})

    def find_val_runs(runs):
        spec = {
            "files": [tmp_path / f"run{run}/box.h5" for run in runs],
            "fields": {"x": {"dataset": "v", "axes": "x"}},
            "splits": {"val": {"fraction": 0.5}},
        }
        return {int(sample["x"][0]) for sample in Samples(spec, "val")}

    of_all_runs = find_val_runs(range(40))
    changed = of_all_runs ^ find_val_runs(range(1, 40))
    assert len(changed - {0}) <= 1
    assert find_val_runs(reversed(range(40))) == of_all_runs


def test_the_ranking_by_name_never_changes(tmp_path):
    def hash_sample(sample):
        file, _, row = sample
        text = f"name/'{file}'/''".encode()
        key = int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), "little")
        bits = (key + (row + 1) * 0x9E3779B97F4A7C15) % 2**64  # SplitMix64
        bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9 % 2**64
        bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB % 2**64
        return bits ^ (bits >> 31)

    spec = numbered_shards(tmp_path, [6] * 5, side=1)
    files = [f"rec{number}.h5" for number in range(5)]
    ranking = sorted(itertools.product(files, ["cube"], range(6)), key=hash_sample)
    assert locate_samples(spec) == set(ranking[:6])


@pytest.mark.parametrize("keys", [{"normalize": {"scale": -3}}, {"classes": list(range(10))[::-1]}])
def test_normalising_a_label_or_reordering_its_classes_moves_nothing(tmp_path, keys):
    spec = numbered_shards(tmp_path, [10], side=1)
    changed = spec | {"labels": {"y": {"dataset": "number", **keys}}}
    assert locate_samples(changed, by="y") == locate_samples(spec, by="y")


def test_two_fractions_share_nothing_and_take_one_by(tmp_path):
    splits = {"val": {"fraction": 0.2, "by": "file"}, "test": {"fraction": 0.3}}
    spec = numbered_shards(tmp_path, [3] * 10, side=1) | {"splits": splits}
    files_by_split = []
    for split in ("train", "val", "test"):
        files_by_split.append({number // 3 for number in list_labels(spec, split)})
    assert list(map(len, files_by_split)) == [5, 2, 3]
    assert len(set.union(*files_by_split)) == 10

    splits["val"]["identity"] = "name"
    splits["test"]["identity"] = "order"
    with pytest.raises(SpecError, match="fractions differ in `identity`"):
        Samples(spec)


@pytest.mark.parametrize(
    ("label_keys", "num_files", "maps_per_file"),
    [({"repeat": 15}, 2, 150), ({"row": "{sim}"}, 10, 15)],
    ids=["two files share a table", "a row for each file"],
)
def test_samples_that_share_a_table_row_stay_together(
    tmp_path, label_keys, num_files, maps_per_file
):
    for number in range(num_files):
        np.save(tmp_path / f"maps{number}.npy", np.ones((maps_per_file, 2), "f4"))
    np.savetxt(tmp_path / "params.txt", np.arange(10))

    def find_table_rows(split, **val_keys):
        spec = {
            "files": tmp_path / "maps{sim}.npy",
            "fields": {"x": {"axes": "nx"}},
            "labels": {"y": {"file": tmp_path / "params.txt", "columns": 0, **label_keys}},
            "splits": {"val": {"fraction": 0.2, **val_keys}},
        }
        return set(list_labels(spec, split))

    assert len(find_table_rows("val")) == 2
    assert not find_table_rows("val") & find_table_rows("train")
    assert find_table_rows("val", by="sample") & find_table_rows("train", by="sample")


def test_a_state_is_refused_once_a_new_name_has_changed_the_split(tmp_path):
    spec = numbered_shards(tmp_path, [50], side=1) | {"splits": {"val": {"fraction": 0.2}}}
    with Loader(spec, 2) as loader:
        state = loader.state_dict()
    (tmp_path / "rec0.h5").rename(tmp_path / "rec_local.h5")
    with pytest.raises(SpecError, match="chose by their files' names was"):
        Loader(spec, 2).load_state_dict(state)


@pytest.mark.parametrize(("num_samples", "tenth"), [(10, 1), (25, 3), (47, 5)])
def test_no_split_moves_when_another_comes_goes_or_grows(tmp_path, num_samples, tenth):
    spec = numbered_shards(tmp_path, [num_samples], side=1)
    val = list_split(spec, "val", val=0.1)
    test = list_split(spec, "test", test=0.1)
    assert len(val) == len(test) == tenth
    assert not set(val) & set(test)
    for others in ({}, {"calib": [0.4, 0.5]}, {"a": [0.3, 0.4], "z": [0.5, 0.7]}):
        assert list_split(spec, "val", val=0.1, test=0.3, **others) == val
        assert list_split(spec, "test", val=0.3, test=0.1, **others) == test
        train = list_split(spec, "train", val=0.1, test=0.1, **others)
        assert not set(train) & set(val + test)
    assert list_split(spec, "a", a=[0, 0.1]) == val
    assert list_split(spec, "a", a=[0.9, 1]) == test


@pytest.mark.parametrize("num_folds", [2, 3, 5, 7, 10])
def test_folds_share_no_sample_and_miss_none(tmp_path, num_folds):
    spec = numbered_shards(tmp_path, [45], side=1)
    edges = np.linspace(0, 1, num_folds + 1).tolist()
    for num_samples in (10, 15, 22, 45):
        spec["select"] = {"first": num_samples}
        all_folds = []
        for start, stop in itertools.pairwise(edges):
            fold = list_split(spec, "val", val=[start, stop])
            train = list_split(spec, "train", val=[start, stop])
            assert sorted(fold + train) == list(range(num_samples))
            assert abs(len(fold) - num_samples / num_folds) <= 1
            all_folds += fold
        assert sorted(all_folds) == list(range(num_samples))


def test_fractions_that_would_share_samples_are_refused(tmp_path):
    spec = numbered_shards(tmp_path, [20], side=1)
    both_at_start = Spec(**spec, splits={"val": {"fraction": 0.1}, "calib": {"fraction": 0.2}})
    with pytest.raises(SpecError, match=r"both take the start.*`calib: {fraction: \[0.1, 0.3\]}`"):
        Loader(both_at_start, 1)
    with pytest.raises(SpecError, match=r"takes \[0.5, 0.95\] .* test takes \[0.9, 1.0\]"):
        list_split(spec, "val", test=0.1, val=[0.5, 0.95])


@pytest.mark.parametrize("fraction", [0, 1, [0.2], [0.4, 0.2], [0, 2], "10%", [True, 1]], ids=str)
def test_a_fraction_that_is_no_share_is_refused(shards, fraction):
    with pytest.raises(SpecError, match="is no share of the samples"):
        list_split(shards, "val", val=fraction)


def test_rows_come_in_the_order_given(tmp_path, framework, engine):
    spec = numbered_shards(tmp_path, [30, 30, 40], side=2) | {"select": {"rows": ROWS}}
    for options in ({"train": False}, {}, {"shuffle": "shard"}):
        epoch = one_epoch(framework, spec, 4, ["x", "y"], **options, **engine)
        assert sorted(epoch["index"]) == list(range(8))
        expected = [ROWS[index] for index in epoch["index"]]
        assert epoch["y"].tolist() == expected
        assert epoch["x"][:, 0, 0, 0].tolist() == expected


@pytest.mark.parametrize("val_keys", [{}, {"identity": "order", "by": "y"}], ids=str)
def test_the_order_of_rows_moves_no_sample_to_another_split(tmp_path, val_keys):
    spec = numbered_shards(tmp_path, [30, 30, 40], side=1)
    spec["splits"] = {"val": {"fraction": 0.5, **val_keys}}
    as_given = list_labels(spec | {"select": {"rows": ROWS}}, "val")
    as_sorted = list_labels(spec | {"select": {"rows": sorted(ROWS)}}, "val")
    assert len(as_given) == 4
    assert as_given == [row for row in ROWS if row in as_sorted]


def test_the_order_of_rows_does_not_spread_a_file_over_the_shards(tmp_path):
    rows = [0, 30, 1, 31, 2, 32]  # from two files in turn
    spec = numbered_shards(tmp_path, [30, 30, 40], side=1) | {"select": {"rows": rows}}
    for shard_id in (0, 1):
        with Loader(spec, 3, shuffle="shard", shard_id=shard_id, num_shards=2) as loader:
            files = {rows[index] // 30 for index in indices(loader)}
        assert len(files) == 1


def test_rows_from_files_of_unequal_size(tmp_path, cli):
    for number, side in enumerate([2, 6]):
        values = np.arange(2 * side).reshape(2, side) + 100 * number
        write(tmp_path / f"{number}.h5", {"v": values})
    spec = {
        "files": tmp_path / "*.h5",
        "fields": {"x": {"dataset": "v", "axes": "nx"}},
        "crop": 2,
        "select": {"rows": [3, 0, 2]},
    }
    epoch = one_epoch("torch", spec, 7, ["x"], train=False)
    assert epoch["x"][:, 0].tolist() == [106, 108, 110, 0, 100, 102, 104]
    assert not cli("check", save_spec(tmp_path, **spec), "--deep", "--json")["bad_samples"]
