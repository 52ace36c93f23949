"""This process's place among the ranks of its node, which picks its GPU and its share of cores.

It is found separately from the shard, since whatever gives the shard often knows nothing of nodes.
"""

import contextlib
import os
from typing import NamedTuple

from dali_cosmo._loader.distributed import ranks
from dali_cosmo._loader.distributed.ranks import Rank

_MAX_THREADS = 32
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_PMI_VARIABLES = (
    ("MPI_LOCALRANKID", "MPI_LOCALNRANKS"),  # MPICH, Intel MPI
    ("PMI_LOCAL_RANK", "PMI_LOCAL_SIZE"),  # Cray PALS
    ("PALS_LOCAL_RANKID", "PALS_LOCAL_SIZE"),
)


class Place(NamedTuple):
    local_id: int
    local_size: int
    is_forked: bool  # if so, the ranks share their parent's cores, not the node's


def _hint(name: str) -> int | None:
    text = os.environ.get(name, "").strip()
    return int(text) if text.isdecimal() else None


def place_of(rank: Rank, gpus: int) -> Place:
    launchers = list(ranks.found(strict=False))
    innermost = launchers[0] if launchers else rank
    count = max(innermost.num_shards, _hint("WORLD_SIZE") or 1)
    # Ignore outer launchers with another process count, such as an srun that started torchrun.
    told = [(each.local_id, each.local_size) for each in launchers if each.num_shards == count]
    if _hint("PMI_SIZE") in (None, count):
        told += [(_hint(own), _hint(size)) for own, size in _PMI_VARIABLES]
    forked = None
    if (own := _hint("LOCAL_RANK")) is not None:  # torchrun, DeepSpeed; Lightning gives no size
        forked = _hint("LOCAL_WORLD_SIZE") or _hint("LOCAL_SIZE")
        told.insert(0, (own, forked))
    size = next((size for _, size in told if size), None)
    # The node's ranks, if no launcher says: all if they meet on this machine, else one per GPU.
    guess = count if os.environ.get("MASTER_ADDR") in _LOOPBACK else min(count, max(1, gpus))
    in_turn = innermost.shard_id % min(size or guess, gpus or count) if launchers else 0
    local_id = next((own for own, _ in told if own is not None), in_turn)
    return Place(local_id, max(size or guess, local_id + 1), bool(forked or not size))


def default_threads(place: Place) -> int:
    """This rank's share of the cores: those it is bound to, or its part of those it shares."""
    own = len(os.sched_getaffinity(0))
    shared = _hint("SLURM_CPUS_ON_NODE") or os.cpu_count() or own
    if place.is_forked:
        with contextlib.suppress(OSError):
            shared = min(shared, len(os.sched_getaffinity(os.getppid())))
    return max(1, min(own, max(own, shared) // place.local_size, _MAX_THREADS))
