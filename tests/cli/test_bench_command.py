"""What `dali-cosmo bench` concludes from a loader whose costs are known."""

import time

import h5py
import numpy as np
import pytest
from support import save_spec, write

from dali_cosmo._engines.copying import CopyingWriter
from dali_cosmo._engines.fused.writer import TransformingWriter
from dali_cosmo._loader.prefetch.prefetcher import Prefetcher

BRIEFLY_ON_THE_CPU = ("--seconds", 0.01, "--device", "cpu")


def slow_down(monkeypatch, writer_class):
    """Make each of a writer's writes take 0.1 s longer."""
    original_write = writer_class.write

    def slow_write(*args):
        time.sleep(0.1)
        return original_write(*args)

    monkeypatch.setattr(writer_class, "write", slow_write)


@pytest.mark.parametrize("slow_stage", ["reading", "transforming"])
def test_it_names_the_slowest_stage(cli, shards, tmp_path, monkeypatch, slow_stage):
    slow_down(monkeypatch, TransformingWriter)  # it reads too, so it is slow in both cases
    if slow_stage == "reading":
        slow_down(monkeypatch, CopyingWriter)
    shards["fields"]["x"]["normalize"] = "asinh"

    report = cli("bench", save_spec(tmp_path, **shards), *BRIEFLY_ON_THE_CPU, "--json")
    assert report["limited_by"] == slow_stage
    assert len(report["stages"]) == 2
    sample_gb = 4**3 * 4 / 1e9
    assert report["gb_per_second"] == pytest.approx(report["samples_per_second"] * sample_gb)


def test_it_counts_the_cores_that_fill_a_link(cli, tmp_path, monkeypatch):
    """Each sample sends 1 MB of int16, and costs 1 ms by a made-up clock: 1 GB/s for each core."""
    path = write(tmp_path / "a.h5", {"v": np.ones((8, 500_000), "i2")})
    with h5py.File(path, "r+") as file:
        file["v"].attrs["scale_factor"] = 0.5
    spec_path = save_spec(tmp_path, files=path, fields={"x": {"dataset": "v", "axes": "nx"}})
    seconds_by_batch = []
    batch_at = Prefetcher.batch_at

    def take_and_charge(prefetcher, cursor):
        batch = batch_at(prefetcher, cursor)
        seconds_by_batch.append(len(batch.draws.index) * 1e-3)
        return batch

    monkeypatch.setattr(Prefetcher, "batch_at", take_and_charge)
    monkeypatch.setattr("time.process_time", lambda: sum(seconds_by_batch))

    report = cli("bench", spec_path, *BRIEFLY_ON_THE_CPU, "--json")
    assert report["cores_to_fill_link"] == pytest.approx(25, rel=1e-4)
    printed = cli("bench", spec_path, *BRIEFLY_ON_THE_CPU, "--link", 50).out
    assert "link of 50 GB/s to a GPU, reading needs 50.0 cores" in " ".join(printed.split())
