"""Real processes under the real launchers, on loopback."""

import json
import os
import shutil
import sys

import numpy as np
import pytest
from support import (
    ALL_48,
    ROOT,
    TORCHRUN,
    free_addresses,
    indices,
    python_command,
    run,
    run_tensorflow_workers,
    run_together,
)

from dali_cosmo import Spec
from dali_cosmo.torch import Loader

pytestmark = pytest.mark.slow

PROGRAMS = ROOT / "tests/programs"
MPIS = ["Open MPI", "MPICH", "MVAPICH"]


@pytest.fixture
def spec(shards, tmp_path):
    Spec(**shards, crop=3, symmetry=ALL_48).save(tmp_path / "spec.yaml")
    return tmp_path / "spec.yaml"


def run_under_mpi(name, command):
    """Run two ranks. Open MPI is the system's; `make .venv/mpich .venv/mvapich` gets the others."""
    if name == "Open MPI":
        launcher = ["mpirun", "--oversubscribe"]
        if os.geteuid() == 0:
            launcher.append("--allow-run-as-root")
    else:
        launcher = [ROOT / ".venv" / name.lower() / "bin/mpiexec"]
    if not shutil.which(launcher[0]):
        pytest.skip(f"{name} is not installed")
    return run([*launcher, "-n", 2, *command])


def run_two_ranks(launcher, script_and_arguments):
    command = [sys.executable, *script_and_arguments]
    if launcher == "torchrun":
        run([*TORCHRUN, *script_and_arguments])
    elif launcher == "tensorflow":
        run_tensorflow_workers(command)
    elif launcher == "jax":  # with no launcher's variables, so that only JAX knows the ranks
        pytest.importorskip("jax")
        shared_variables = {"COORDINATOR": free_addresses(1)[0], "JAX_PLATFORMS": "cpu"}
        run_together(command, [{"PROCESS": "0"}, {"PROCESS": "1"}], **shared_variables)
    else:
        run_under_mpi(launcher, command)


@pytest.mark.parametrize("launcher", MPIS)
def test_each_rank_of_mpi_finds_its_place_on_the_node(launcher):
    program = """
        import os
        from dali_cosmo._loader.distributed import node, ranks
        rank = ranks.detect(None, None)
        place = node.find_place(rank, gpus=0)
        line = f"{rank.shard_id} of {rank.num_shards}, {place.local_id} of {place.local_size}\\n"
        os.write(1, line.encode())  # in one piece, so that the ranks' lines do not mix
    """
    printed = run_under_mpi(launcher, python_command(program)).stdout
    assert sorted(printed.splitlines()) == ["0 of 2, 0 of 2", "1 of 2, 1 of 2"]


@pytest.mark.parametrize("launcher", ["torchrun", *MPIS, "tensorflow", "jax"])
def test_two_ranks_take_equal_steps_disjoint_samples_and_the_exact_mean(spec, tmp_path, launcher):
    run_two_ranks(launcher, [PROGRAMS / "ranks.py", spec, tmp_path, launcher])
    # Each rank writes its training batches' indices, and its evaluation's sum and count.
    results = [json.loads(path.read_text()) for path in tmp_path.glob("*.json")]
    steps_of_ranks, sums_of_ranks = zip(*results, strict=True)

    global_batches = [batch["index"].tolist() for batch in Loader(spec, 4)]
    first_halves = [samples[:2] for samples in global_batches]
    second_halves = [samples[2:] for samples in global_batches]
    assert sorted(steps_of_ranks) == sorted([first_halves, second_halves])
    assert len(set(indices(Loader(spec, 4)))) == 12

    if launcher in MPIS:  # there the program has no group, in which to add them up
        total, count = np.sum(sums_of_ranks, axis=0)
    else:
        total, count = sums_of_ranks[0]
    assert count == 13
    assert total == sum(range(13))


def test_two_mirrored_replicas(spec):
    pytest.importorskip("tensorflow")
    steps = json.loads(run([sys.executable, PROGRAMS / "mirrored.py", spec]).stdout)
    assert steps == [batch["index"].tolist() for batch in Loader(spec, 4)]


def test_a_killed_ddp_run_resumes_on_one_process_with_twice_the_batch_size(spec, tmp_path):
    def training_script(batch_size, killed_after_step=0):
        return [PROGRAMS / "killed.py", spec, tmp_path, batch_size, killed_after_step]

    def read_steps(log_name):
        return [json.loads(line) for line in (tmp_path / log_name).read_text().splitlines()]

    killed = run([*TORCHRUN, *training_script(batch_size=2, killed_after_step=4)], check=False)
    assert "SIGKILL" in killed.stderr
    run([sys.executable, *training_script(batch_size=4)])

    steps_before_kill = []
    for batch_0, batch_1 in zip(read_steps("rank0.log"), read_steps("rank1.log"), strict=True):
        joined_outputs = [rows_0 + rows_1 for rows_0, rows_1 in zip(batch_0, batch_1, strict=True)]
        steps_before_kill.append(joined_outputs)
    assert len(steps_before_kill) == 4

    expected = []
    with Loader(spec, 4, outputs=["index", "origin", "symmetry"]) as unbroken:
        for batch in [*unbroken, *unbroken, *unbroken]:
            expected.append([tensor.tolist() for tensor in batch])
    assert steps_before_kill + read_steps("rank.log") == expected
