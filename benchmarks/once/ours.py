"""Our loader, as a contender that gives epochs of NumPy arrays."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from benchmarks.once.data import ARRAY, Data
from benchmarks.once.epochs import Batches, Run, run_steadily
from benchmarks.once.turns import CORES

Options = dict[str, Any]


def build_loader(spec: dict[str, Any], batch_size: int, options: Options) -> Any:
    """A loader on all cores. Ranks run one after another, so each of them has all too."""
    from dali_cosmo.torch import Loader

    defaults = {"outputs": [ARRAY, "index"], "device": "cpu", "threads": CORES, "num_shards": 1}
    return Loader(spec, batch_size, **(defaults | options))


def next_epoch(loader: Any) -> Batches:
    for samples, indices in loader:
        yield samples.numpy(), indices.numpy()


def as_rank(rank: int, num_ranks: int) -> Options:
    return {"shard_id": rank, "num_shards": num_ranks}


@contextlib.contextmanager
def _start(data: Data, copy: str, options: Options) -> Iterator[Callable[[], Batches]]:
    with build_loader(data.spec(copy), data.batch_size, options) as loader:
        yield functools.partial(next_epoch, loader)


def run(data: Data, copy: str, options: Options, epochs: int) -> Run:
    return run_steadily(functools.partial(_start, data, copy, options), epochs)
