"""Finds this process's place among the ranks of its node, and its share of the node's cores.

The place also decides its GPU. It is found separately from the shard, since whatever gives the
shard often knows nothing of nodes. A wrong guess here changes no batch, so malformed variables are
ignored.
"""

import contextlib
import os
from typing import NamedTuple

from dali_cosmo._loader.distributed import ranks
from dali_cosmo._loader.distributed.ranks import Rank

_MAX_DEFAULT_THREADS = 32
_LOOPBACK_ADDRESSES = ("localhost", "127.0.0.1", "::1")
# The variables with the local rank and the local size, of launchers that speak PMI.
_PMI_LOCAL_VARIABLES = (
    ("MPI_LOCALRANKID", "MPI_LOCALNRANKS"),  # MPICH, Intel MPI
    ("PMI_LOCAL_RANK", "PMI_LOCAL_SIZE"),  # Cray PALS
    ("PALS_LOCAL_RANKID", "PALS_LOCAL_SIZE"),
)


class NodePlace(NamedTuple):
    """This process is number `local_id` of the `local_size` ranks on its node."""

    local_id: int
    local_size: int
    # Whether a process such as torchrun has started them. If so, they share only its cores.
    is_forked: bool


class _Report(NamedTuple):
    """What one launcher says of this process's place. It may leave out either number."""

    local_id: int | None
    local_size: int | None


def find_place(rank: Rank, gpus: int) -> NodePlace:
    """Find the place on the node from the launchers, or else guess it from the count of `gpus`."""
    launcher_ranks = list(ranks.ask_launchers(strict=False))
    innermost = launcher_ranks[0] if launcher_ranks else rank
    world_size = max(innermost.num_shards, _read_hint("WORLD_SIZE") or 1)

    parent_report = _report_of_parent()
    reports = [parent_report, *_reports_of_launchers(launcher_ranks, world_size)]
    reported_ids = [report.local_id for report in reports if report.local_id is not None]
    reported_sizes = [report.local_size for report in reports if report.local_size]

    if reported_sizes:
        local_size = reported_sizes[0]
    elif os.environ.get("MASTER_ADDR") in _LOOPBACK_ADDRESSES:
        local_size = world_size  # the ranks meet on this machine, so they are all here
    else:
        local_size = min(world_size, max(1, gpus))  # one for each GPU

    if reported_ids:
        local_id = reported_ids[0]
    elif launcher_ranks:
        # Assume that consecutive ranks share a node, and take its GPUs one after another.
        local_id = innermost.shard_id % min(local_size, gpus or world_size)
    else:
        local_id = 0

    # A launcher that gives no size, such as Lightning, is taken to fork.
    is_forked = bool(parent_report.local_size) or not reported_sizes
    return NodePlace(local_id, max(local_size, local_id + 1), is_forked)


def default_threads(place: NodePlace) -> int:
    """Count this rank's cores: those that it is bound to, or its part of those that it shares."""
    allowed_cores = len(os.sched_getaffinity(0))
    # The cores of all the node's ranks together.
    total_cores = _read_hint("SLURM_CPUS_ON_NODE") or os.cpu_count() or allowed_cores
    if place.is_forked:
        with contextlib.suppress(OSError):
            parent_cores = len(os.sched_getaffinity(os.getppid()))
            total_cores = min(total_cores, parent_cores)
    total_cores = max(total_cores, allowed_cores)
    fair_share = total_cores // place.local_size
    return max(1, min(allowed_cores, fair_share, _MAX_DEFAULT_THREADS))


def _report_of_parent() -> _Report:
    """Read what torchrun, DeepSpeed or Lightning sets for its children. Lightning gives no size."""
    local_id = _read_hint("LOCAL_RANK")
    if local_id is None:
        return _Report(None, None)
    return _Report(local_id, _read_hint("LOCAL_WORLD_SIZE") or _read_hint("LOCAL_SIZE"))


def _reports_of_launchers(launcher_ranks: list[Rank], world_size: int) -> list[_Report]:
    """List the reports of the launchers that count `world_size` processes, the innermost first.

    One with another count, such as an srun that started torchrun, speaks of other processes.
    """
    reports = []
    for rank in launcher_ranks:
        if rank.num_shards == world_size:
            reports.append(_Report(rank.local_id, rank.local_size))
    if _read_hint("PMI_SIZE") in (None, world_size):
        for id_variable, size_variable in _PMI_LOCAL_VARIABLES:
            reports.append(_Report(_read_hint(id_variable), _read_hint(size_variable)))
    return reports


def _read_hint(variable: str) -> int | None:
    """Read a whole number from the environment. None if it is not set, or is anything else."""
    text = os.environ.get(variable, "").strip()
    if text.isdecimal():
        return int(text)
    return None
