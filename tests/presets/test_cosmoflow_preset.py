"""`presets.cosmoflow` does what the old loader did, without that loader's faults."""

import contextlib

import h5py
import numpy as np
import pytest
from presets_support import epochs_on_ranks, gather
from support import noise, one_epoch, write

from dali_cosmo import DataError, SpecError, presets
from dali_cosmo._loader.api.config import make_config
from dali_cosmo._loader.lifecycle.runner import Runner
from dali_cosmo.torch import Loader

SHARD_LENGTHS = (4, 4, 3, 4, 4, 2, 4, 4, 3, 4, 5)
TRAINING_SHARDS = [9, 8, 7, 6, 5, 4, 3, 2, 1, 0]


def shard_path(folder, shard):
    return folder / f"cubes/PeterA_2019_05_4parE-rec{shard}.h5"


def read_shards(folder, dataset, shards):
    parts = []
    for shard in shards:
        with h5py.File(shard_path(folder, shard)) as file:
            parts.append(file[dataset][()])
    return np.concatenate(parts)


@pytest.fixture
def config(tmp_path):
    """The path of a configuration for 10 shards of training and one of validation."""
    (tmp_path / "cubes").mkdir()
    for shard, length in enumerate(SHARD_LENGTHS):
        datasets = {
            "3Dmap": noise((length, 4, 4, 4, 12), "u2", shard),
            "unitPar": noise((length, 4), "f4", shard),
        }
        write(shard_path(tmp_path, shard), datasets)
    path = tmp_path / "old.yaml"
    path.write_text(
        "splitIdx:\n"
        "  val: [10]\n"
        f"  train: {TRAINING_SHARDS}\n"
        "subDir: /cubes/\n"
        "frameCnt: 128\n"
        "parNames: [a, b]\n"
        f"sourceDir: {{cfs: /other, prj: {tmp_path}}}\n"
    )
    return path


def test_values(config, tmp_path, framework, engine):
    epoch = one_epoch(framework, presets.cosmoflow(config), 4, ["x", "y"], **engine)
    for name, dataset in {"x": "3Dmap", "y": "unitPar"}.items():
        expected = read_shards(tmp_path, dataset, TRAINING_SHARDS).astype("f4")
        assert epoch[name].dtype == "f4"
        assert np.array_equal(epoch[name], expected[epoch["index"]])


def test_ten_files_on_four_ranks_are_read_once_in_equal_steps(config):
    epochs = epochs_on_ranks(4, presets.cosmoflow(config), 3, [])
    assert [len(epoch["index"]) for epoch in epochs] == [9] * 4
    assert sorted(gather(epochs, "index")) == list(range(36))


def test_one_validation_file_on_four_ranks_gives_the_true_mean(config, tmp_path):
    epochs = epochs_on_ranks(4, presets.cosmoflow(config), 2, ["y"], split="val")
    true_mean = read_shards(tmp_path, "unitPar", [10]).mean()
    assert gather(epochs, "y").mean() == pytest.approx(true_mean)


def test_an_empty_subdir_is_the_root(config):
    expected = presets.cosmoflow(config)
    without_subdir = config.read_text().replace("/cubes/", "")
    config.write_text(without_subdir.replace("}\n", "/cubes}\n"))
    assert presets.cosmoflow(config) == expected


def test_another_empty_key_is_named(config, tmp_path):
    config.write_text(config.read_text().replace(str(tmp_path), ""))
    with pytest.raises(SpecError, match="line 7: sourceDir.prj is empty"):
        presets.cosmoflow(config)


def test_a_deleted_shard_is_an_error(config, tmp_path):
    with Loader(presets.cosmoflow(config), 4) as loader:
        shard_path(tmp_path, 3).unlink()
        with pytest.raises(DataError, match="rec3.h5: 3Dmap, row .* was deleted"):
            list(loader)


def test_the_host_hands_over_the_stored_type(config):
    loader_config = make_config(presets.cosmoflow(config), 4, {"engine": "dali"})
    with contextlib.closing(Runner(loader_config)) as runner:
        assert runner.graph.array_specs[0] == ("x", (4, 4, 4, 12), np.uint16)


def test_a_shard_in_two_splits_warns(config):
    config.write_text(config.read_text().replace("[10]", "[10, 3]"))
    with pytest.warns(UserWarning, match=r"shards \[3\] are in both val and train"):
        presets.cosmoflow(config)
