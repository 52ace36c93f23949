"""Finding the shard, the device and the threads from what launchers set."""

import json
import logging
import os
import sys
import types
import warnings

import pytest

from dali_cosmo import SpecError
from dali_cosmo._loader.distributed import node, ranks
from dali_cosmo._loader.distributed.devices import choose_gpu
from dali_cosmo.torch import Loader

TORCHRUN = "RANK=5 WORLD_SIZE=8 LOCAL_RANK=1 LOCAL_WORLD_SIZE=4"
OPEN_MPI = " ".join(
    f"OMPI_COMM_WORLD_{pair}" for pair in ("RANK=6", "SIZE=8", "LOCAL_RANK=2", "LOCAL_SIZE=4")
)
SRUN = (
    "SLURM_PROCID=9 SLURM_NTASKS=64 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=11 SLURM_LOCALID=1 "
    "SLURM_NODEID=2 SLURM_STEP_TASKS_PER_NODE=4(x2),3"
)
DEEPSPEED = (  # started by srun, once on each node
    "RANK=6 WORLD_SIZE=8 LOCAL_RANK=2 LOCAL_SIZE=3 SLURM_PROCID=1 SLURM_STEP_ID=0 "
    "SLURM_STEP_NUM_TASKS=2 SLURM_LOCALID=0 SLURM_STEP_TASKS_PER_NODE=1(x2) SLURM_CPUS_ON_NODE=48"
)
CLUSTER = {"chief": ["a:1"], "worker": ["a:2", "b:1", "b:2"]}


def tf_config(kind, index):
    config = {"cluster": CLUSTER, "task": {"type": kind, "index": index}}
    return "TF_CONFIG=" + json.dumps(config, separators=(",", ":"))


@pytest.fixture
def detect(monkeypatch):
    def under(variables, shard_id=None, num_shards=None):
        for pair in variables.split():
            monkeypatch.setenv(*pair.split("=", 1))
        return ranks.detect(shard_id, num_shards)

    return under


@pytest.mark.parametrize(
    "variables, expected",
    [
        ("", (0, 1, 0, 1)),
        (TORCHRUN, (5, 8, 1, 4)),
        (OPEN_MPI, (6, 8, 2, 4)),
        ("PMI_RANK=3 PMI_SIZE=4 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2", (3, 4, 1, 2)),
        (SRUN, (9, 11, 1, 3)),
        (f"{SRUN} PMI_RANK=9 PMI_SIZE=11", (9, 11, 1, 3)),
        (f"{SRUN} {OPEN_MPI}", (6, 8, 2, 4)),
        (f"{SRUN} {OPEN_MPI} {TORCHRUN}", (5, 8, 1, 4)),
        ("JSM_NAMESPACE_RANK=7 JSM_NAMESPACE_SIZE=12 JSM_NAMESPACE_LOCAL_RANK=1", (7, 12, 1, 4)),
        (tf_config("chief", 0), (0, 4, 0, 2)),
        (tf_config("worker", 2), (3, 4, 1, 2)),
        ("PMI_RANK=6 PMI_SIZE=8 PMI_LOCAL_RANK=2 PMI_LOCAL_SIZE=3", (6, 8, 2, 3)),  # Cray PALS
        (OPEN_MPI.replace("OMPI", "MV2"), (6, 8, 2, 4)),
        (f"{SRUN} {OPEN_MPI.replace('OMPI_COMM_WORLD', 'HOROVOD')}", (6, 8, 2, 4)),
        (f"{SRUN} FLUX_TASK_RANK=5 FLUX_JOB_SIZE=8 FLUX_TASK_LOCAL_ID=1", (5, 8, 1, 4)),
        ("PALS_RANKID=6 PMI_SIZE=8 PALS_LOCAL_RANKID=2 PALS_LOCAL_SIZE=3", (6, 8, 2, 3)),
        (f"{SRUN} PMIX_RANK=9", (9, 11, 1, 3)),
        (f"{OPEN_MPI} PMIX_RANK=6", (6, 8, 2, 4)),
        (f"{TORCHRUN} PALS_RANKID=1", (5, 8, 1, 4)),
        ("SLURM_PROCID=0 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=1 PMIX_RANK=0", (0, 1, 0, 1)),
        (DEEPSPEED, (6, 8, 2, 3)),
        (f"{SRUN} RANK=9 WORLD_SIZE=11 LOCAL_RANK=1", (9, 11, 1, 3)),
        ("RANK=6 WORLD_SIZE=8", (6, 8, 2, 4)),  # one for each GPU
        ("RANK=6 WORLD_SIZE=8 MASTER_ADDR=localhost", (6, 8, 2, 8)),
        ("LOCAL_RANK=-1 LOCAL_SIZE=big", (0, 1, 0, 1)),
        (tf_config("evaluator", 0), (0, 1, 0, 1)),
        (f"PMI_RANK=0 PMI_SIZE=1 {tf_config('worker', 2)}", (3, 4, 1, 2)),  # Cray's srun -n 1
        ("SLURM_PROCID=0 SLURM_NTASKS=16 SLURM_STEP_ID=-5", (0, 1, 0, 1)),  # a batch script
        ("SLURM_JOB_ID=1 SLURM_NTASKS=16", (0, 1, 0, 1)),  # salloc
        ("SLURM_PROCID=0 SLURM_NTASKS=16 SLURM_LOCALID=0", (0, 1, 0, 1)),  # a batch script
        ("SLURM_PROCID=0 SLURM_NTASKS=16 SLURM_STEP_ID=4294967290", (0, 1, 0, 1)),  # a shell
    ],
)
def test_launchers(detect, variables, expected):
    rank = detect(variables)
    assert (*rank[:2], *node.place_of(rank, gpus=4)[:2]) == expected


def test_an_old_jax_is_no_obstacle(detect, monkeypatch):
    monkeypatch.setitem(sys.modules, "jax.distributed", types.SimpleNamespace())
    assert detect("")[:2] == (0, 1)


def test_a_running_horovod_wins_and_arguments_win_over_that(detect, monkeypatch):
    answers = {"is_initialized": True, "rank": 2, "size": 3, "local_rank": 0, "local_size": 1}
    horovod = types.SimpleNamespace(**{name: lambda v=v: v for name, v in answers.items()})
    monkeypatch.setitem(sys.modules, "horovod.tensorflow", horovod)
    assert detect(TORCHRUN)[:3] == (2, 3, "Horovod")
    assert detect(TORCHRUN, 0, 2)[:2] == (0, 2)


@pytest.mark.parametrize(
    "variables, arguments, message",
    [
        ("RANK=1", (), "RANK is set, but WORLD_SIZE is not"),
        ("MV2_COMM_WORLD_RANK=1", (), "is set, but MV2_COMM_WORLD_SIZE is not"),
        ("FLUX_TASK_RANK=0", (), "is set, but FLUX_JOB_SIZE is not"),
        ("PALS_RANKID=0 SLURM_PROCID=0 SLURM_NTASKS=8", (), "rank 0, but nothing says of how many"),
        ("FLUX_TASK_RANK=0 FLUX_JOB_SIZE=1 PALS_RANKID=2", (), "PALS_RANKID makes this rank 2"),
        ("PMIX_RANK=3", (), "PMIX_RANK makes this rank 3"),
        (f"{SRUN} PMIX_RANK=3", (), "PMIX_RANK makes this rank 3"),
        ("PMI_SIZE=2", (), "PMI_SIZE is set, but PMI_RANK is not"),
        ("RANK=2 WORLD_SIZE=2", (), "shard_id is 2 but num_shards is 2, from torchrun"),
        ("RANK=0 WORLD_SIZE=2 LOCAL_RANK=0 LOCAL_WORLD_SIZE=4", (), "0 of 4 on its node"),
        ("RANK=one WORLD_SIZE=2", (), "RANK is 'one'"),
        (tf_config("worker", 3), (), "TF_CONFIG is"),
        ("", (1, None), "Give both"),
        ("", (None, 2), "Give both"),
    ],
)
def test_half_given_or_contradictory_settings(detect, variables, arguments, message):
    with pytest.raises(SpecError, match=message):
        detect(variables, *arguments)


@pytest.mark.parametrize(
    "variables, bound_to, expected",
    [
        ("", 64, 32),
        ("", 6, 6),
        (OPEN_MPI, 64, 16),
        (OPEN_MPI, 8, 8),
        (TORCHRUN, 32, 8),
        (DEEPSPEED, 48, 16),
        ("PMI_RANK=6 PMI_SIZE=8 PMI_LOCAL_RANK=2 PMI_LOCAL_SIZE=4", 64, 16),
    ],
)
def test_threads_follow_the_affinity_and_the_ranks(
    detect, monkeypatch, variables, bound_to, expected
):
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(bound_to)))
    assert node.default_threads(node.place_of(detect(variables), gpus=0)) == expected


@pytest.mark.parametrize("address, gpus", [("127.0.0.1", 0), ("node17", 4)])
def test_lightning_names_no_rank_and_no_size_of_the_node(detect, monkeypatch, address, gpus):
    monkeypatch.setattr(ranks, "running_group", lambda: ranks.Rank(2, 4, "torch.distributed"))
    rank = detect(f"LOCAL_RANK=2 WORLD_SIZE=4 NODE_RANK=0 MASTER_ADDR={address}")
    assert node.place_of(rank, gpus)[:2] == (2, 4)


@pytest.mark.parametrize(
    "variables, message",
    [("", "shard 0 of 1, .* all read the same"), (TORCHRUN, "shard 5 of 8, .* are 4 ranks")],
)
def test_a_count_that_differs_from_the_running_group(
    detect, shards, monkeypatch, variables, message
):
    detect(variables)
    detected, given = Loader(shards, 1, device="cpu"), Loader(shards, 1, device="cpu", num_shards=1)
    monkeypatch.setattr(ranks, "running_group", lambda: ranks.Rank(2, 4, "torch.distributed"))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        next(iter(given))
    with pytest.raises(SpecError, match=message):
        next(iter(detected))


def test_the_device():
    def chosen(device, visible, usable=None):
        return choose_gpu(device, 2, visible, range(visible) if usable is None else usable)

    assert [chosen(None, visible) for visible in (0, 1, 4)] == [None, 0, 2]
    assert [chosen(device, 4) for device in ("cpu", "gpu", "gpu:3")] == [None, 2, 3]
    assert [chosen(None, 8, usable) for usable in ([], [1], [4, 5, 6])] == [None, 1, 6]
    for device, visible in (("gpu", 0), ("gpu:4", 4), (None, 2)):
        with pytest.raises(SpecError, match=f"but {visible} are visible"):
            chosen(device, visible)


def test_one_line_says_what_was_chosen(detect, shards, caplog):
    detect(TORCHRUN)
    with caplog.at_level(logging.INFO, "dali_cosmo"):
        Loader(shards, 1, device="cpu", threads=3).close()
    assert caplog.messages == [
        "train: shard 5 of 8, from torchrun (RANK, WORLD_SIZE); device cpu, engine fused, 3 threads"
    ]
