"""Which shard this process is, as its launcher tells."""

import json
import os
import re
import sys
from collections.abc import Callable, Iterator
from typing import NamedTuple

from dali_cosmo._errors import SpecError

_SLURM_SPECIAL_STEPS = 0xFFFFFFF0  # from here up: the batch script, or an interactive shell
_LONE_RANKS = ("PALS_RANKID", "PMIX_RANK")  # these launchers need not set a count

ALONE, GIVEN = "no launcher", "the arguments"


class Rank(NamedTuple):
    shard_id: int
    num_shards: int
    told_by: str
    local_id: int | None = None
    local_size: int | None = None


def detect(shard_id: int | None, num_shards: int | None) -> Rank:
    if (shard_id is None) != (num_shards is None) and num_shards != 1:
        raise SpecError(
            f"shard_id is {shard_id} and num_shards is {num_shards}. Give both, or neither."
        )
    if num_shards is None:
        return next(found(strict=True), Rank(0, 1, ALONE))
    return _checked(Rank(shard_id or 0, num_shards, GIVEN))


def running_group() -> Rank | None:
    """The process group of PyTorch, Horovod or JAX, if the program has started one."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return Rank(distributed.get_rank(), distributed.get_world_size(), "torch.distributed")
    for name in ("torch", "tensorflow", "tensorflow.keras", "keras"):
        hvd = sys.modules.get(f"horovod.{name}")
        if hvd and hvd.is_initialized():
            return Rank(hvd.rank(), hvd.size(), "Horovod", hvd.local_rank(), hvd.local_size())
    # TensorFlow imports any JAX that is installed, even one too old to have this function.
    if getattr(sys.modules.get("jax.distributed"), "is_initialized", bool)():
        jax = sys.modules["jax"]
        return Rank(jax.process_index(), jax.process_count(), "jax.distributed")
    return None


def found(strict: bool) -> Iterator[Rank]:
    """The rank that each launcher of this process reports, the innermost first."""
    askers: list[Callable[[], Rank | None]] = [
        running_group,
        lambda: _from_variables("torchrun", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
        lambda: _from_variables("horovodrun", *_named("HOROVOD_")),
        lambda: _from_variables("Open MPI", *_named("OMPI_COMM_WORLD_")),
        lambda: _from_variables("MVAPICH", *_named("MV2_COMM_WORLD_")),
        _from_pmi,
        _without_count,
        _from_flux,
        _from_slurm,
        _from_lsf,
        _from_tf_config,
    ]
    for ask in askers:
        try:
            if rank := ask():
                # TensorFlow's workers may each be launched on their own.
                is_lone = rank[:2] == (0, 1) and ask is not running_group
                yield _checked((is_lone and _from_tf_config()) or rank)
        except SpecError:
            if strict:
                raise


def _named(prefix: str) -> list[str]:
    return [prefix + name for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")]


def _checked(rank: Rank) -> Rank:
    if not 0 <= rank.shard_id < rank.num_shards:
        raise SpecError(
            f"shard_id is {rank.shard_id} but num_shards is {rank.num_shards}, from "
            f"{rank.told_by}. Shards count from 0 to num_shards - 1."
        )
    if (
        rank.local_size is not None
        and not (rank.local_id or 0) < rank.local_size <= rank.num_shards
    ):
        raise SpecError(
            f"{rank.told_by} makes this rank {rank.local_id} of {rank.local_size} on its node, but "
            f"{rank.shard_id} of {rank.num_shards} in all. Mend the variables, or pass shard_id "
            "and num_shards."
        )
    return rank


def _number(name: str) -> int | None:
    text = os.environ.get(name, "").strip()
    if text and not text.isdecimal():
        raise SpecError(f"The environment variable {name} is {text!r}. Make it a whole number.")
    return int(text) if text else None


def _from_variables(launcher: str, *names: str) -> Rank | None:
    """Read a rank from variables that hold: rank, size, and perhaps local rank and local size."""
    rank, size = _number(names[0]), _number(names[1])
    if rank is None and size is None:
        return None
    if rank is None or size is None:
        given, missing = names[:2] if size is None else names[1::-1]
        raise SpecError(
            f"The environment variable {given} is set, but {missing} is not. Set both or neither, "
            "start torch.distributed before building the loader, or pass shard_id and num_shards."
        )
    return Rank(rank, size, f"{launcher} ({names[0]}, {names[1]})", *map(_number, names[2:]))


def _from_pmi() -> Rank | None:
    name = next((name for name in ("PMI_RANK", *_LONE_RANKS) if _number(name) is not None), None)
    if name in _LONE_RANKS and _number("PMI_SIZE") is None:
        return None
    return _from_variables("PMI", name or "PMI_RANK", "PMI_SIZE")


def _without_count() -> None:
    """Refuse a rank that comes with no count, unless the scheduler gives that same rank."""
    for name in _LONE_RANKS:
        if (rank := _number(name)) is None:
            continue
        told = _from_flux() or _slurm_task() or _from_lsf() or _from_tf_config()
        if told is None or told.shard_id != rank:
            raise SpecError(
                f"The environment variable {name} makes this rank {rank}, but nothing says of how "
                "many. Set PMI_SIZE, start torch.distributed before building the loader, or pass "
                "shard_id and num_shards."
            )


def _from_flux() -> Rank | None:
    return _from_variables("Flux", "FLUX_TASK_RANK", "FLUX_JOB_SIZE", "FLUX_TASK_LOCAL_ID")


def _from_lsf() -> Rank | None:
    return _from_variables("LSF", *_named("JSM_NAMESPACE_"))


def _slurm_task() -> Rank | None:
    # A batch script has SLURM_PROCID=0 and SLURM_NTASKS too, but only srun starts the other tasks.
    if os.environ.get("SLURM_STEP_ID", "").strip().startswith("-"):  # a negative special step
        return None
    step = _number("SLURM_STEP_ID")
    is_task = step is not None or _number("SLURM_STEP_NUM_TASKS") or _number("SLURM_PROCID")
    if not is_task or (step or 0) >= _SLURM_SPECIAL_STEPS:
        return None
    size = "SLURM_STEP_NUM_TASKS" if "SLURM_STEP_NUM_TASKS" in os.environ else "SLURM_NTASKS"
    return _from_variables("Slurm", "SLURM_PROCID", size, "SLURM_LOCALID")


def _from_slurm() -> Rank | None:
    rank = _slurm_task()
    if rank is None or rank[:2] == (0, 1):
        return None
    # Such as "4(x2),3": two nodes with four tasks, then one with three.
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    per_node = [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))]
    node = _number("SLURM_NODEID") or 0
    return rank._replace(local_size=per_node[node] if node < len(per_node) else None)


def _from_tf_config() -> Rank | None:
    text = os.environ.get("TF_CONFIG")
    try:
        config = json.loads(text or "{}")
        if not config.get("cluster"):
            return None
        cluster, kind, index = config["cluster"], config["task"]["type"], config["task"]["index"]
        if kind not in ("chief", "worker"):  # an evaluator reads everything itself
            return Rank(0, 1, "TF_CONFIG")
        chiefs = list(cluster.get("chief", []))
        hosts = [address.rpartition(":")[0] for address in chiefs + list(cluster.get("worker", []))]
        rank = range(len(cluster[kind])).index(int(index)) + len(chiefs) * (kind == "worker")
    except (ValueError, LookupError, TypeError, AttributeError):
        raise SpecError(
            f"TF_CONFIG is {text!r:.300}. It needs a `cluster`, and a `task` with a `type` and an "
            "`index` in that cluster."
        ) from None
    own = hosts[rank]
    return Rank(rank, len(hosts), "TF_CONFIG", hosts[:rank].count(own), hosts.count(own))
