"""What `dali-cosmo check` counts, and what it finds in the values that it reads."""

import h5py
import numpy as np
import pytest
from cli_support import MAPS, one_field_spec, windowed_spec
from support import damage_chunk, noise, numbered_shards, save_spec, write


def test_it_counts_samples_and_steps(cli, shards, tmp_path):
    spec_path = save_spec(tmp_path, **shards, crop=2, splits={"val": {"fraction": 0.3}})
    report = cli("check", spec_path, "--batch-size", 5, "--shards", 2, "--json")
    counts = {
        split: (summary["samples"], summary["epoch_size"], summary["steps"])
        for split, summary in report["splits"].items()
    }
    assert counts == {"train": (9, 72, 7), "val": (4, 32, 4)}
    assert report["splits"]["val"]["batch"]["x"] == {"shape": [5, 2, 2, 2], "dtype": "float32"}
    assert report["warnings"] == []
    assert report["bad_samples"] == []
    assert "(5, 2, 2, 2)" in cli("check", spec_path, "--batch-size", 5).out


@pytest.mark.parametrize(
    "values, storage, field_keys, warning",
    [
        (MAPS, {"chunks": MAPS.shape, "compression": "gzip"}, {}, None),
        (MAPS, {"chunks": MAPS.shape}, {}, None),
        (MAPS - 50, {}, {"normalize": "log"}, "x has NaN or infinity after normalising, in 8"),
        (MAPS * 1e-17, {}, {}, "channels [0, 1] would fade to zero"),
        (MAPS * 1e-17, {}, {"normalize": {"scale": 1e15}}, None),
        (MAPS * [1, 1e4], {}, {}, "channels [1] would overflow"),
        (MAPS + 3e4, {}, {}, "would blur"),
        ((MAPS * 99).astype("u2"), {}, {"dtype": "float16"}, "rounded above 2048"),
    ],
)
def test_it_warns_of_lost_values(cli, tmp_path, values, storage, field_keys, warning):
    spec = one_field_spec(tmp_path, values, storage, **field_keys)
    stderr = cli("check", save_spec(tmp_path, **spec)).err
    if warning:
        assert warning in stderr
    else:
        assert stderr == ""


def test_a_deep_check_lists_every_bad_sample(cli, tmp_path):
    spec = numbered_shards(tmp_path, [90], fletcher32=True, chunks=(1, 4, 4, 4))
    with h5py.File(tmp_path / "rec0.h5", "r+") as file:
        file["cube"][88, 3, 3, 3] = np.nan  # outside the centred tile
    damage_chunk(tmp_path / "rec0.h5", "cube", 41)
    report = cli("check", save_spec(tmp_path, **spec, crop=3), "--deep", "--json", code=1)
    assert [sample["index"] for sample in report["bad_samples"]] == [41, 88]
    assert "checksum" in report["bad_samples"][0]["cause"]


def test_only_the_first_of_many_bad_samples_are_printed(cli, tmp_path):
    spec = one_field_spec(tmp_path, np.full((23, 1, 1, 1), np.nan))
    stderr = cli("check", save_spec(tmp_path, **spec), "--deep", code=1).err
    assert stderr.count("train sample ") == 20
    assert "and 3 more" in stderr


def test_a_deep_check_lists_the_windows_that_hold_a_bad_frame(cli, tmp_path):
    values = noise((3, 10, 4, 4, 1), "f4")  # so each row has 7 windows
    values[1, 4, 0, 0] = np.nan
    spec = windowed_spec(tmp_path, values, {"chunks": (1, 1, 4, 4, 1), "fletcher32": True})
    damage_chunk(tmp_path / "a.h5", "v", 29)  # the last frame of the last row
    too_short = write(tmp_path / "short.h5", {"v": values[:, :3]})
    spec["files"] = [spec["files"], too_short]

    report = cli("check", save_spec(tmp_path, **spec), "--deep", "--json", code=1)
    bad_samples = report["bad_samples"]
    assert [sample["index"] for sample in bad_samples] == [7 + 1, 7 + 3, 7 + 4, 20]
    assert all("row 1, frame 4: NaN" in sample["cause"] for sample in bad_samples[:3])
    assert "row 2, frame 9: the chunk" in bad_samples[3]["cause"]
    assert "3 of the 6 trajectories of train are left out" in report["warnings"][0]
    assert report["splits"]["train"]["batch"]["x"]["shape"][1:] == [2, 4, 4, 1]


def test_it_gives_what_reading_costs_with_the_options_at_hand(cli, tmp_path):
    values = np.zeros((1024, 32, 32), "f4")
    spec = {
        "files": write(tmp_path / "a.h5", {"v": values}, chunks=(16, 8, 8), compression="gzip"),
        "fields": {"x": {"dataset": "v", "axes": "nxy"}},
    }
    spec_path = save_spec(tmp_path, **spec)

    def cost(command, *flags):
        report = cli(command, spec_path, "--batch-size", 8, "--json", *flags)
        summary = report["splits"]["train"] if command == "check" else report
        return summary["read_amplification"], summary["blocks_in_batch"]

    for command, *flags in (["check"], ["bench", "--seconds", 0.01]):
        assert cost(command, *flags) == (1, 8)
        assert cost(command, *flags, "--cache", "none") == (16, 8)
        assert cost(command, *flags, "--shuffle-buffer", 8 * 16 * 4096) == (1, 6)
    printed = cli("check", spec_path, "--cache-size", values.nbytes // 4)
    assert "train reads about 12.0 times" in printed.out
    assert printed.err.count("About 12 times") == 1
    assert "shuffle_buffer" in printed.err
