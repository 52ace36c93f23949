"""`presets.lightcones` does what the old loader did, without that loader's faults."""

import h5py
import numpy as np
import pytest
import reference
from support import noise, one_epoch

from dali_cosmo import Samples, SpecError, presets
from dali_cosmo.torch import Loader

CONES = noise((6, 8, 8, 20), "f4")
PARAMS = np.linspace([4, 10], [6, 250], 6)
REGION_ARGUMENTS = {"HII_DIM": 6, "num_redshift": 12, "startat": 5}
CUBES = CONES[:, :6, :6, 5:17]  # what those arguments select
IMAGES = CUBES[:, 0]


@pytest.fixture
def path(tmp_path):
    with h5py.File(tmp_path / "LEN128-DIM64-Tvir[4, 6]-zeta[10, 250].h5", "w") as file:
        file.create_dataset("brightness_temp", data=CONES, chunks=(1, 8, 8, 7))
        file["params/values"] = PARAMS
        file["params/keys"] = ["Tvir", "zeta"]
        return file.filename


@pytest.mark.parametrize(
    "dim, stored, symmetry_count", [(2, IMAGES, 2), (3, CUBES, 8)], ids=["2-D", "3-D"]
)
def test_values(path, framework, engine, dim, stored, symmetry_count):
    ranges = {"images": {0: [0, 80]}, "params": {0: [4, 6], 1: [10, 250]}}
    spec = presets.lightcones(path, dim=dim, ranges_dict=ranges, **REGION_ARGUMENTS)
    epoch = one_epoch(framework, spec.replace(epoch_size=64), 16, ["image", "params"], **engine)
    assert len(np.unique(epoch["symmetry"], axis=0)) == symmetry_count
    assert (epoch["symmetry"][:, -1, -1] == 1).all()  # the redshift stays as it is
    for image, index, matrix in zip(epoch["image"], epoch["index"], epoch["symmetry"], strict=True):
        expected_image = reference.apply_symmetry(stored[index][None], matrix) / 80 * 2 - 1
        np.testing.assert_allclose(image, expected_image, atol=1e-6)
    expected_params = (PARAMS[epoch["index"]] - [4, 10]) / [2, 240]
    np.testing.assert_allclose(epoch["params"], expected_params, atol=1e-6)


def test_choosing_samples(path):
    def chosen_rows(**arguments):
        samples = Samples(presets.lightcones(path, **REGION_ARGUMENTS, **arguments))
        rows = [samples.locate(index).row for index in range(len(samples))]
        assert np.array_equal(samples[0]["image"][0], IMAGES[rows[0]])
        return rows

    assert chosen_rows() == [0, 1, 2, 3, 4, 5]
    assert chosen_rows(num_image=2) == [0, 1]
    assert chosen_rows(idx=[1, 4]) == [1, 4]
    assert len(set(chosen_rows(num_image=4, idx="random"))) == 4


def test_flips_and_dropout_are_drawn_at_each_visit(path):
    spec = presets.lightcones(path, num_image=1, drop_prob=0.5, **REGION_ARGUMENTS)
    outcomes = set()
    with Loader(spec, 1, outputs=["symmetry", "params"]) as loader:
        for _ in range(30):
            [(matrices, params)] = loader
            is_flipped = bool(matrices[0, 0, 0] < 0)
            is_dropped = not params.any()
            outcomes.add((is_flipped, is_dropped))
    assert len(outcomes) == 4


def test_redshifts_past_the_end_are_an_error(path):
    with pytest.raises(SpecError, match=r"region.z: \[9, 21\] reaches past the end"):
        Samples(presets.lightcones(path, **REGION_ARGUMENTS | {"startat": 9}))


def test_under_srun_and_torchrun_rank_wins(path, monkeypatch):
    from_srun = {"SLURM_PROCID": "0", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "2"}
    from_torchrun = {"RANK": "2", "WORLD_SIZE": "3"}
    for name, value in (from_srun | from_torchrun).items():
        monkeypatch.setenv(name, value)
    spec = presets.lightcones(path, **REGION_ARGUMENTS)
    assert one_epoch("torch", spec, 1, [], train=False)["index"].tolist() == [2, 5]
