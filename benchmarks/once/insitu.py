"""insitubatch as a contender. It needs Python 3.12, so another interpreter runs this module.

The arguments of `run` come pickled on stdin, and its result goes pickled to stdout.
"""

import contextlib
import functools
import itertools
import pickle
import sys
from collections.abc import Callable, Iterator
from typing import Any

import insitubatch

from benchmarks.once.epochs import Batches, Run, run_steadily


@contextlib.contextmanager
def _start(
    path: str, array: str, decode_threads: int, settings: dict[str, Any]
) -> Iterator[Callable[[], Batches]]:
    store = insitubatch.obstore_store(f"file://{path}")
    geometries = insitubatch.open_geometries(store, [array])
    manifest = insitubatch.split_by_chunk(geometries[array], fractions=(1, 0, 0))
    dataset = insitubatch.InSituDataset(store, manifest, geometries, **settings)
    dataset.scheduler_config.decode_threads = decode_threads
    epochs = itertools.count()

    def next_epoch() -> Batches:
        dataset.set_epoch(next(epochs))
        for batch in dataset.train:
            yield batch.arrays[array], batch.sample_indices

    with contextlib.closing(dataset):
        yield next_epoch


def run(path: str, array: str, decode_threads: int, settings: dict[str, Any], epochs: int) -> Run:
    return run_steadily(functools.partial(_start, path, array, decode_threads, settings), epochs)


if __name__ == "__main__":
    pickle.dump(run(*pickle.load(sys.stdin.buffer)), sys.stdout.buffer)
