"""The statistics that `dali-cosmo stats` measures, and the steps that it suggests."""

import h5py
import numpy as np
import pytest
import yaml
from cli_support import MAPS, one_field_spec, windowed_spec
from support import noise, save_spec, write

from dali_cosmo import Samples
from dali_cosmo._cli import field_reader

TWO_NUMBERS_AND_NAN = np.float32([10, 12, np.nan]).reshape(3, 1, 1, 1)


def values_with_suggested_steps(cli, folder, spec):
    """Each sample's only value, once the steps that `stats` suggests are in the spec."""
    stats = cli("stats", save_spec(folder, **spec), "--json")
    spec["fields"]["x"]["normalize"] = stats["x"]["normalize"]
    return [sample["x"].item() for sample in Samples(spec)]


def test_they_equal_numpys_and_their_step_standardises(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(field_reader, "_VALUES_PER_SUBVOLUME", 50)  # so that many parts are merged
    values = noise((6, 7, 9, 3), "f8") + np.array([0, 1e9, 5])
    steps = [{"scale": 2}, {"standardize": {"mean": 9, "std": 9}}]
    spec = one_field_spec(tmp_path, values, normalize=steps)
    spec["select"] = {"first": 5}
    spec_path = save_spec(tmp_path, **spec)

    stats = cli("stats", spec_path, "--json")["x"]
    scaled = 2 * values[:5].reshape(-1, 3)
    for name, statistic in {"mean": np.mean, "std": np.std, "min": np.min, "max": np.max}.items():
        np.testing.assert_allclose(stats[name], statistic(scaled, axis=0), rtol=1e-8)

    lines = cli("stats", spec_path).out.splitlines()
    [line_to_paste] = [line for line in lines if "normalize" in line]
    spec["fields"]["x"] |= yaml.safe_load(line_to_paste)
    delivered = np.stack([sample["x"] for sample in Samples(spec)]).reshape(-1, 3)
    np.testing.assert_allclose(delivered.mean(axis=0), 0, atol=1e-4)
    np.testing.assert_allclose(delivered.std(axis=0) - 1, 0, atol=1e-4)


def test_a_vector_stays_a_vector(cli, tmp_path):
    spec = one_field_spec(tmp_path, MAPS, vectors=[0, 1])
    [step] = cli("stats", save_spec(tmp_path, **spec), "--json")["x"]["normalize"]
    rms = np.sqrt(np.mean(MAPS.astype("f8") ** 2))
    assert step["standardize"] == {"mean": [0, 0], "std": pytest.approx([rms, rms], rel=1e-5)}


def test_each_frame_counts_once_and_a_tensor_stays_a_tensor(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(field_reader, "_VALUES_PER_SUBVOLUME", 200)
    growth_in_time = np.arange(9).reshape(-1, 1, 1, 1)
    values = noise((3, 9, 4, 4, 4), "f8") * growth_in_time
    spec = windowed_spec(tmp_path, values, tensors=[0, 1, 2, 3])
    spec_path = save_spec(tmp_path, **spec, region={"t": [1, 9]})

    stats = cli("stats", spec_path, "--json")
    cells = values[:, 1:].reshape(-1, 4)
    np.testing.assert_allclose(stats["x"]["mean"], cells.mean(axis=0))
    np.testing.assert_allclose(stats["x"]["std"], cells.std(axis=0))
    assert stats["next"] == stats["x"]
    assert "24 training frames" in cli("stats", spec_path).out

    isotropic_mean = cells[:, [0, 3]].mean() * np.eye(2).ravel()
    shared_std = np.sqrt(np.mean((cells - isotropic_mean) ** 2))
    step = stats["x"]["normalize"][0]["standardize"]
    np.testing.assert_allclose(step["mean"], isotropic_mean, rtol=1e-5)
    np.testing.assert_allclose(step["std"], [shared_std] * 4, rtol=1e-5)


def test_standardize_goes_before_a_last_fill(cli, tmp_path):
    spec = one_field_spec(tmp_path, TWO_NUMBERS_AND_NAN, normalize=[{"fill_nan": 0}])
    assert values_with_suggested_steps(cli, tmp_path, spec) == [-1, 1, 0]


def test_a_mask_is_left_alone(cli, tmp_path):
    steps = [{"clip": [1, 1]}, {"fill_nan": 0}]
    spec = one_field_spec(tmp_path, TWO_NUMBERS_AND_NAN, normalize=steps)
    assert values_with_suggested_steps(cli, tmp_path, spec) == [1, 1, 0]


@pytest.mark.parametrize("constant", [0.1, 1 / 3, 288.15])
def test_a_constant_channel_gets_std_1_and_not_its_rounding_error(cli, tmp_path, constant):
    values = np.full((7, 7, 2, 2), constant, "f8")
    values[..., 0] = [17, 23]
    stats = cli("stats", save_spec(tmp_path, **one_field_spec(tmp_path, values)), "--json")["x"]
    assert stats["std"] == [3, 0]
    assert stats["normalize"][0]["standardize"]["std"] == [3, 1]


@pytest.mark.parametrize("unpack, mean", [(True, 280), (False, 20)])
def test_fill_values_are_neither_counted_nor_bad(cli, tmp_path, unpack, mean):
    values = np.empty((3, 4, 4, 1), "f4")
    values[:, ::2] = 17
    values[:, 1::2] = 23
    values[:, :2, 0, 0] = [1e20, np.nan]
    fill_step = {"fill_nan": 0}
    steps = [{"standardize": {"mean": 1, "std": 2}}, fill_step]
    spec_path = save_spec(
        tmp_path, **one_field_spec(tmp_path, values, unpack=unpack, normalize=steps)
    )
    with h5py.File(tmp_path / "a.h5", "r+") as file:
        file["v"].attrs.update(_FillValue=1e20, add_offset=260)

    stats = cli("stats", spec_path, "--json")["x"]
    assert stats["mean"] == [mean]
    assert stats["max"] == [mean + 3]
    assert stats["not_finite"] == [6]
    assert stats["normalize"] == [{"standardize": {"mean": mean, "std": 3}}, fill_step]
    assert cli("check", spec_path, "--deep", "--json")["bad_samples"] == []


def test_the_labels_of_the_training_split_are_measured(cli, tmp_path):
    params = noise((6, 2), "f8")
    energy = noise((6, 5), "f4", seed=1)
    datasets = {
        "v": np.ones((6, 5, 3)),
        "params": params,
        "kind": [2, 0, 2, 2, 0, 1],
        "energy": energy,
        "halo": np.arange(6) + 2**60,
    }
    old_steps = ["log", {"standardize": {"mean": 1, "std": 2}}]
    rows = [1, 2, 3]
    spec_path = save_spec(
        tmp_path,
        files=write(tmp_path / "a.h5", datasets),
        fields={"x": {"dataset": "v", "axes": "ntx", "frames": 0}},
        labels={
            "params": {"dataset": "params", "normalize": old_steps},
            "kind": {"dataset": "kind", "classes": [0, 1, 2]},
            "halo": {"dataset": "halo"},
            "energy": {"dataset": "energy", "axes": "nt", "frames": 1},
        },
        select={"rows": rows},
    )

    stats = cli("stats", spec_path, "--json")
    _, step = stats["params"]["normalize"]
    log_params = np.log(params[rows])
    np.testing.assert_allclose(step["standardize"]["mean"], log_params.mean(axis=0), rtol=1e-5)
    np.testing.assert_allclose(step["standardize"]["std"], log_params.std(axis=0), rtol=1e-5)
    np.testing.assert_allclose(stats["energy"]["std"], [energy[rows].std()], rtol=1e-5)
    assert stats["kind"]["class_counts"] == [1, 0, 2]
    assert "normalize" not in stats["kind"]
    assert "class_counts" not in stats["halo"]
    assert "energy, over 15 training frames" in cli("stats", spec_path).out


def test_a_finer_field_begins_where_its_region_does(cli, tmp_path):
    spec_path = save_spec(
        tmp_path,
        files=write(tmp_path / "a.h5", {"v": np.arange(16.0)}),
        fields={"x": {"dataset": "v", "axes": "x", "resolution": 2}},
        region={"x": [3, 6]},
    )
    stats = cli("stats", spec_path, "--json")["x"]
    assert stats["min"] == [6]
    assert stats["max"] == [11]
