"""Finds which shard this process reads, from its framework or its launcher's variables.

Launchers nest: srun may start mpirun, which starts torchrun, and each leaves its variables behind.
The innermost one counts, and a framework's running process group is the innermost of all.
Variables that are half set or contradict each other are an error, since a wrong guess would make
ranks repeat or miss samples.
"""

import json
import os
import re
import sys
from collections.abc import Callable, Iterator
from typing import NamedTuple

from dali_cosmo._errors import SpecError

# The values of `Rank.source` that name no launcher.
NO_LAUNCHER = "no launcher"
_FROM_ARGUMENTS = "the arguments"

_FIRST_SPECIAL_SLURM_STEP = 0xFFFFFFF0  # from here up: the batch script, or an interactive shell
# PALS, which is Cray's launcher, and launchers that speak PMIx need not set a count.
_RANK_VARIABLES_WITHOUT_SIZE = ("PALS_RANKID", "PMIX_RANK")
_HOROVOD_FRAMEWORKS = ("torch", "tensorflow", "tensorflow.keras", "keras")


class Rank(NamedTuple):
    """This process's number among all ranks and, if that is known, among those of its node."""

    shard_id: int
    num_shards: int
    source: str  # where the numbers come from, for messages
    local_id: int | None = None
    local_size: int | None = None

    @property
    def is_only_rank(self) -> bool:
        return self.shard_id == 0 and self.num_shards == 1


def detect(shard_id: int | None, num_shards: int | None) -> Rank:
    """Return the rank that these options give; without them, that of the innermost launcher."""
    is_half_given = (shard_id is None) != (num_shards is None)
    if is_half_given and num_shards != 1:  # `num_shards=1` alone asks to read everything
        raise SpecError(
            f"shard_id is {shard_id} and num_shards is {num_shards}. Give both, or neither."
        )
    if num_shards is None:
        return next(ask_launchers(strict=True), Rank(0, 1, NO_LAUNCHER))
    rank = Rank(shard_id or 0, num_shards, _FROM_ARGUMENTS)
    _require_consistent(rank)
    return rank


def running_group() -> Rank | None:
    """Return the rank in the process group of PyTorch, Horovod or JAX, if one has been started."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return Rank(distributed.get_rank(), distributed.get_world_size(), "torch.distributed")

    for framework in _HOROVOD_FRAMEWORKS:
        hvd = sys.modules.get(f"horovod.{framework}")
        if hvd and hvd.is_initialized():
            return Rank(hvd.rank(), hvd.size(), "Horovod", hvd.local_rank(), hvd.local_size())

    # TensorFlow imports any JAX that is installed, even one too old to have this function.
    is_jax_initialized = getattr(sys.modules.get("jax.distributed"), "is_initialized", None)
    if is_jax_initialized and is_jax_initialized():
        jax = sys.modules["jax"]
        return Rank(jax.process_index(), jax.process_count(), "jax.distributed")
    return None


def require_size_of_running_group(rank: Rank) -> None:
    """Refuse a loader's detected rank, if a process group of another size has started since."""
    group = running_group()
    if group is None or rank.source == _FROM_ARGUMENTS or group.num_shards == rank.num_shards:
        return
    effect = "repeat or miss samples"
    if rank.num_shards == 1:
        effect = "all read the same samples"
    raise SpecError(
        f"This loader was built before {group.source} started, and is shard "
        f"{rank.shard_id} of {rank.num_shards}, from {rank.source}. But there are "
        f"{group.num_shards} ranks, which would {effect}. Build it afterwards, or pass "
        "shard_id and num_shards."
    )


def ask_launchers(strict: bool) -> Iterator[Rank]:
    """Yield the rank that each launcher of this process reports, the innermost first.

    A launcher with faulty variables raises a SpecError if `strict`, and is passed over otherwise.
    Only the choice of a shard is strict, since only there a wrong guess changes the batches.
    The first rank gives the shard. The others may know more of this node: see `node.py`.
    """
    detectors: list[Callable[[], Rank | None]] = [
        running_group,
        _from_torchrun,
        lambda: _from_prefixed_variables("horovodrun", "HOROVOD_"),
        lambda: _from_prefixed_variables("Open MPI", "OMPI_COMM_WORLD_"),
        lambda: _from_prefixed_variables("MVAPICH", "MV2_COMM_WORLD_"),
        _from_pmi,
        _refuse_rank_without_size,
        _from_flux,
        _from_slurm,
        _from_lsf,
        _from_tf_config,
    ]
    for detector in detectors:
        try:
            rank = detector()
            if rank is None:
                continue
            if rank.is_only_rank and detector is not running_group:
                # TensorFlow's workers may each be launched alone, as rank 0 of 1. Only TF_CONFIG
                # then knows of the others.
                rank = _from_tf_config() or rank
            _require_consistent(rank)
        except SpecError:
            if strict:
                raise
        else:
            yield rank


def _require_consistent(rank: Rank) -> None:
    """Refuse a number that is not below its count, or more ranks on one node than in all."""
    if not 0 <= rank.shard_id < rank.num_shards:
        raise SpecError(
            f"shard_id is {rank.shard_id} but num_shards is {rank.num_shards}, from "
            f"{rank.source}. Shards count from 0 to num_shards - 1."
        )
    if rank.local_size is None:
        return
    local_id = rank.local_id or 0
    if not local_id < rank.local_size <= rank.num_shards:
        raise SpecError(
            f"{rank.source} makes this rank {rank.local_id} of {rank.local_size} on its node, but "
            f"{rank.shard_id} of {rank.num_shards} in all. Mend the variables, or pass shard_id "
            "and num_shards."
        )


def _read_number(variable: str) -> int | None:
    """Read a whole number from the environment. None if the variable is empty or not set."""
    text = os.environ.get(variable, "").strip()
    if not text:
        return None
    if not text.isdecimal():
        raise SpecError(f"The environment variable {variable} is {text!r}. Make it a whole number.")
    return int(text)


def _from_variables(
    launcher: str,
    rank_variable: str,
    size_variable: str,
    local_rank_variable: str | None = None,
    local_size_variable: str | None = None,
) -> Rank | None:
    """Read a rank from a launcher's environment variables. None if the first two are not set."""
    shard_id = _read_number(rank_variable)
    num_shards = _read_number(size_variable)
    if shard_id is None and num_shards is None:
        return None
    if num_shards is None:
        raise _half_set_error(rank_variable, size_variable)
    if shard_id is None:
        raise _half_set_error(size_variable, rank_variable)

    rank = Rank(shard_id, num_shards, f"{launcher} ({rank_variable}, {size_variable})")
    if local_rank_variable:
        rank = rank._replace(local_id=_read_number(local_rank_variable))
    if local_size_variable:
        rank = rank._replace(local_size=_read_number(local_size_variable))
    return rank


def _half_set_error(set_variable: str, missing_variable: str) -> SpecError:
    return SpecError(
        f"The environment variable {set_variable} is set, but {missing_variable} is not. Set both "
        "or neither, start torch.distributed before building the loader, or pass shard_id and "
        "num_shards."
    )


def _from_prefixed_variables(launcher: str, prefix: str) -> Rank | None:
    return _from_variables(
        launcher, f"{prefix}RANK", f"{prefix}SIZE", f"{prefix}LOCAL_RANK", f"{prefix}LOCAL_SIZE"
    )


def _from_torchrun() -> Rank | None:
    return _from_variables("torchrun", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")


def _from_pmi() -> Rank | None:
    """Read the rank of an MPI that speaks PMI, such as MPICH, Intel MPI or Cray's."""
    if _read_number("PMI_RANK") is None:
        for variable in _RANK_VARIABLES_WITHOUT_SIZE:
            if _read_number(variable) is None:
                continue
            if _read_number("PMI_SIZE") is None:
                return None  # `_refuse_rank_without_size` looks for the size elsewhere
            return _from_variables("PMI", variable, "PMI_SIZE")
    return _from_variables("PMI", "PMI_RANK", "PMI_SIZE")


def _refuse_rank_without_size() -> None:
    """Refuse a rank that comes with no count, unless the scheduler gives that same rank.

    This never finds a rank. The scheduler's own detector comes later, and gives it with its count.
    """
    for variable in _RANK_VARIABLES_WITHOUT_SIZE:
        shard_id = _read_number(variable)
        if shard_id is None:
            continue
        scheduler_rank = _from_flux() or _from_slurm_task() or _from_lsf() or _from_tf_config()
        if scheduler_rank is None or scheduler_rank.shard_id != shard_id:
            raise SpecError(
                f"The environment variable {variable} makes this rank {shard_id}, but nothing says "
                "of how many. Set PMI_SIZE, start torch.distributed before building the loader, or "
                "pass shard_id and num_shards."
            )


def _from_flux() -> Rank | None:
    return _from_variables("Flux", "FLUX_TASK_RANK", "FLUX_JOB_SIZE", "FLUX_TASK_LOCAL_ID")


def _from_lsf() -> Rank | None:
    """Read the rank from jsrun, the launcher of LSF's Job Step Manager (JSM)."""
    return _from_prefixed_variables("LSF", "JSM_NAMESPACE_")


def _from_slurm() -> Rank | None:
    """Read the rank, with the size of its node, if srun has started several tasks."""
    rank = _from_slurm_task()
    if rank is None or rank.is_only_rank:
        return None
    # Such as "4(x2),3": two nodes with four tasks, then one with three.
    text = os.environ.get("SLURM_STEP_TASKS_PER_NODE", "")
    tasks_per_node = []
    for num_tasks, num_nodes in re.findall(r"(\d+)(?:\(x(\d+)\))?", text):
        tasks_per_node += [int(num_tasks)] * int(num_nodes or 1)
    node_number = _read_number("SLURM_NODEID") or 0
    if node_number < len(tasks_per_node):
        return rank._replace(local_size=tasks_per_node[node_number])
    return rank


def _from_slurm_task() -> Rank | None:
    """Read the rank of a task that srun has started, even if it is the only one."""
    if not _is_started_by_srun():
        return None
    size_variable = "SLURM_NTASKS"  # of the whole job, which may have more than this step
    if "SLURM_STEP_NUM_TASKS" in os.environ:
        size_variable = "SLURM_STEP_NUM_TASKS"
    return _from_variables("Slurm", "SLURM_PROCID", size_variable, "SLURM_LOCALID")


def _is_started_by_srun() -> bool:
    """Tell a task from a batch script, which has SLURM_PROCID=0 and SLURM_NTASKS but runs alone."""
    if os.environ.get("SLURM_STEP_ID", "").strip().startswith("-"):
        return False  # a special step, printed with a sign
    step = _read_number("SLURM_STEP_ID")
    if step is not None:
        return step < _FIRST_SPECIAL_SLURM_STEP
    # With no step's number, look for what a batch script lacks: a step's size, or a rank above 0.
    return bool(_read_number("SLURM_STEP_NUM_TASKS") or _read_number("SLURM_PROCID"))


def _from_tf_config() -> Rank | None:
    """Read the rank from TensorFlow's JSON in TF_CONFIG. The chief comes before the workers."""
    text = os.environ.get("TF_CONFIG")
    try:
        config = json.loads(text or "{}")
        cluster = config.get("cluster")
        if not cluster:
            return None
        task_type = config["task"]["type"]
        task_index = config["task"]["index"]
        if task_type not in ("chief", "worker"):  # an evaluator reads everything itself
            return Rank(0, 1, "TF_CONFIG")
        chiefs = list(cluster.get("chief", []))
        workers = list(cluster.get("worker", []))
        hosts = [address.rpartition(":")[0] for address in chiefs + workers]
        shard_id = int(task_index)
        if not 0 <= shard_id < len(cluster[task_type]):
            raise IndexError(shard_id)
        if task_type == "worker":
            shard_id += len(chiefs)
    except (ValueError, LookupError, TypeError, AttributeError):
        raise SpecError(
            f"TF_CONFIG is {text!r:.300}. It needs a `cluster`, and a `task` with a `type` and an "
            "`index` in that cluster."
        ) from None
    host = hosts[shard_id]
    local_id = hosts[:shard_id].count(host)
    return Rank(shard_id, len(hosts), "TF_CONFIG", local_id, local_size=hosts.count(host))
