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

# Environment variables, as each launcher sets them.
TORCHRUN = "RANK=5 WORLD_SIZE=8 LOCAL_RANK=1 LOCAL_WORLD_SIZE=4"
OPEN_MPI = (
    "OMPI_COMM_WORLD_RANK=6 OMPI_COMM_WORLD_SIZE=8 "
    "OMPI_COMM_WORLD_LOCAL_RANK=2 OMPI_COMM_WORLD_LOCAL_SIZE=4"
)
SRUN = (
    "SLURM_PROCID=9 SLURM_NTASKS=64 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=11 SLURM_LOCALID=1 "
    "SLURM_NODEID=2 SLURM_STEP_TASKS_PER_NODE=4(x2),3"
)
DEEPSPEED = (  # started by srun, once on each node
    "RANK=6 WORLD_SIZE=8 LOCAL_RANK=2 LOCAL_SIZE=3 SLURM_PROCID=1 SLURM_STEP_ID=0 "
    "SLURM_STEP_NUM_TASKS=2 SLURM_LOCALID=0 SLURM_STEP_TASKS_PER_NODE=1(x2) SLURM_CPUS_ON_NODE=48"
)
TF_CLUSTER = {"chief": ["a:1"], "worker": ["a:2", "b:1", "b:2"]}


def tf_config(task_type, index):
    config = {"cluster": TF_CLUSTER, "task": {"type": task_type, "index": index}}
    return "TF_CONFIG=" + json.dumps(config, separators=(",", ":"))


@pytest.fixture
def detect(monkeypatch):
    """A function that sets variables, given as "A=1 B=2", and detects the rank under them."""

    def detect_under(variables, shard_id=None, num_shards=None):
        for assignment in variables.split():
            name, value = assignment.split("=", 1)
            monkeypatch.setenv(name, value)
        return ranks.detect(shard_id, num_shards)

    return detect_under


def pretend_to_be_rank_2_of_a_group_of_4(monkeypatch):
    monkeypatch.setattr(ranks, "running_group", lambda: ranks.Rank(2, 4, "torch.distributed"))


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
def test_the_shard_and_the_place_on_the_node_under_each_launcher(detect, variables, expected):
    rank = detect(variables)
    place = node.find_place(rank, gpus=4)
    assert (rank.shard_id, rank.num_shards, place.local_id, place.local_size) == expected


def test_an_old_jax_is_no_obstacle(detect, monkeypatch):
    monkeypatch.setitem(sys.modules, "jax.distributed", types.SimpleNamespace())
    rank = detect("")
    assert (rank.shard_id, rank.num_shards) == (0, 1)


def test_a_running_horovod_wins_and_arguments_win_over_that(detect, monkeypatch):
    horovod = types.SimpleNamespace(
        is_initialized=lambda: True,
        rank=lambda: 2,
        size=lambda: 3,
        local_rank=lambda: 0,
        local_size=lambda: 1,
    )
    monkeypatch.setitem(sys.modules, "horovod.tensorflow", horovod)
    assert detect(TORCHRUN) == ranks.Rank(2, 3, "Horovod", local_id=0, local_size=1)
    assert detect(TORCHRUN, shard_id=0, num_shards=2) == ranks.Rank(0, 2, "the arguments")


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
def test_half_given_or_contradictory_settings_are_refused(detect, variables, arguments, message):
    with pytest.raises(SpecError, match=message):
        detect(variables, *arguments)


@pytest.mark.parametrize(
    "variables, allowed_cores, expected",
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
    detect, monkeypatch, variables, allowed_cores, expected
):
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(allowed_cores)))
    place = node.find_place(detect(variables), gpus=0)
    assert node.default_threads(place) == expected


@pytest.mark.parametrize("address, gpus", [("127.0.0.1", 0), ("node17", 4)])
def test_lightning_names_no_rank_and_no_size_of_the_node(detect, monkeypatch, address, gpus):
    pretend_to_be_rank_2_of_a_group_of_4(monkeypatch)
    rank = detect(f"LOCAL_RANK=2 WORLD_SIZE=4 NODE_RANK=0 MASTER_ADDR={address}")
    place = node.find_place(rank, gpus)
    assert (place.local_id, place.local_size) == (2, 4)


@pytest.mark.parametrize(
    "variables, message",
    [("", "shard 0 of 1, .* all read the same"), (TORCHRUN, "shard 5 of 8, .* are 4 ranks")],
)
def test_a_detected_count_must_be_that_of_a_group_that_starts_later(
    detect, shards, monkeypatch, variables, message
):
    detect(variables)
    with_detected_count = Loader(shards, 1, device="cpu")
    with_given_count = Loader(shards, 1, device="cpu", num_shards=1)
    pretend_to_be_rank_2_of_a_group_of_4(monkeypatch)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        next(iter(with_given_count))
    with pytest.raises(SpecError, match=message):
        next(iter(with_detected_count))


@pytest.mark.parametrize(
    "device, visible, usable, expected",
    [
        (None, 0, [], None),
        (None, 1, [0], 0),
        (None, 4, range(4), 2),
        ("cpu", 4, range(4), None),
        ("gpu", 4, range(4), 2),
        ("gpu:3", 4, range(4), 3),
        (None, 8, [], None),
        (None, 8, [1], 1),
        (None, 8, [4, 5, 6], 6),
    ],
)
def test_the_gpu_of_local_rank_2(device, visible, usable, expected):
    assert choose_gpu(device, 2, visible, usable) == expected


@pytest.mark.parametrize("device, visible", [("gpu", 0), ("gpu:4", 4), (None, 2)])
def test_too_few_gpus_for_local_rank_2(device, visible):
    with pytest.raises(SpecError, match=f"but {visible} are visible"):
        choose_gpu(device, 2, visible, range(visible))


def test_one_line_says_what_was_chosen(detect, shards, caplog):
    detect(TORCHRUN)
    with caplog.at_level(logging.INFO, "dali_cosmo"):
        Loader(shards, 1, device="cpu", threads=3).close()
    assert caplog.messages == [
        "train: shard 5 of 8, from torchrun (RANK, WORLD_SIZE); device cpu, engine fused, 3 threads"
    ]
