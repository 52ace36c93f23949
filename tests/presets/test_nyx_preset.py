"""`presets.nyx` does what the old loader did, without that loader's faults."""

import numpy as np
import pytest
import reference
from presets_support import epochs_on_ranks
from support import noise, one_epoch, write

from dali_cosmo import presets
from dali_cosmo.torch import Loader

BOXES = {"Nbody": noise((4, 7, 7, 7), "f8"), "Hydro": noise((5, 7, 7, 7), "f4", seed=1)}
CONFIG = """\
base: &base
  train_path: {folder}/train.h5
  val_path: {folder}/val.h5
  data_size: 4
  Nsamples: 64
  Nsamples_val: 8
  box_size: [7, 6]
  lr: 2E-4
  data_loader_config: lowmem
  use_cache: None
long:
  <<: *base
  Nsamples: 512
small:
  <<: *base
  box_size: 5
"""


@pytest.fixture
def config(tmp_path):
    write(tmp_path / "train.h5", BOXES)
    write(tmp_path / "val.h5", {name: box[:, :6, :6, :6] for name, box in BOXES.items()})
    path = tmp_path / "old.yaml"
    path.write_text(CONFIG.format(folder=tmp_path))
    return path


@pytest.mark.parametrize("velocity_axes, vectors", [(None, []), ("zxy", [[2, 3, 1]])])
def test_values_and_velocities(config, framework, engine, velocity_axes, vectors):
    spec = presets.nyx(config, velocity_axes=velocity_axes)
    epoch = one_epoch(framework, spec, 16, ["inp", "tar"], **engine)
    for name, dataset in {"inp": "Nbody", "tar": "Hydro"}.items():
        for row, delivered in enumerate(epoch[name]):
            x, y, z = epoch["origin"][row]
            crop = BOXES[dataset][:, x : x + 4, y : y + 4, z : z + 4].astype("f4")
            assert np.array_equal(
                delivered, reference.apply_symmetry(crop, epoch["symmetry"][row], vectors)
            )


def test_all_48_symmetries_and_the_last_origin_are_drawn(config):
    epoch = one_epoch("torch", presets.nyx(config, "long"), 64, [])
    assert len(epoch["index"]) == 512
    assert len(np.unique(epoch["symmetry"], axis=0)) == 48
    assert epoch["origin"].min(axis=0).tolist() == [0, 0, 0]
    assert epoch["origin"].max(axis=0).tolist() == [3, 3, 3]


def test_crops_stay_within_box_size(config):
    epoch = one_epoch("torch", presets.nyx(config, "small"), 64, [])
    assert epoch["origin"].max() == 1


def test_validation_is_the_same_every_time(config):
    with Loader(presets.nyx(config), 8, split="val") as loader:
        [first] = loader
        [second] = loader
    with_other_seed = one_epoch("torch", presets.nyx(config), 8, ["inp"], split="val", seed=5)
    assert np.array_equal(first["inp"].cpu(), second["inp"].cpu())
    assert np.array_equal(first["inp"].cpu(), with_other_seed["inp"])


def test_ranks_draw_differently(config):
    first, second = epochs_on_ranks(2, presets.nyx(config), 8, [])
    assert len(first["origin"]) == 32
    origins_differ = (first["origin"] != second["origin"]).any(axis=1)
    assert origins_differ.mean() > 0.8
