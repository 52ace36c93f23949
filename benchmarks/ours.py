"""dali_cosmo's contenders."""

import contextlib
import functools
from typing import Any

import numpy as np

from benchmarks.case import Draw
from benchmarks.contender import Batches, Delivery, Setup
from benchmarks.timing import endless
from dali_cosmo._loader.api.config import make_config
from dali_cosmo._loader.lifecycle.runner import Runner

_DRAWS = ["index", "origin", "symmetry"]


def options(setup: Setup, **others: Any) -> dict[str, Any]:
    spec = setup.case.spec()
    return {
        "spec": spec,
        "batch_size": setup.case.batch_size,
        "outputs": [*spec["fields"], *spec.get("labels", ()), *_DRAWS * setup.is_checked],
        "device": setup.device,
        "threads": setup.cores,
        "seed": setup.first,
        "num_shards": 1,
        **others,
    }


def _as_draws(tensors: Any) -> list[Draw]:
    draws = []
    on_host = (np.asarray(each.cpu() if hasattr(each, "detach") else each) for each in tensors)
    for index, origin, turn in zip(*on_host, strict=True):
        matrix = np.eye(3)
        matrix[: len(turn), : len(turn)] = turn
        order, flips = abs(matrix).argmax(1), matrix.sum(1) < 0
        draws.append(Draw(int(index), *(tuple(each.tolist()) for each in (origin, order, flips))))
    return draws


def _deliveries(setup: Setup, batches: Any) -> Batches:
    count = len(setup.case.spec()["fields"])
    for batch in batches:
        yield Delivery(batch[:count], functools.partial(_as_draws, batch[-len(_DRAWS) :]))
        del batch


def in_torch(setup: Setup, _: None, **others: Any) -> Batches:
    from dali_cosmo.torch import Loader

    with Loader(**options(setup, **others)) as loader:
        yield from _deliveries(setup, endless(loader))


def through_dalis_iterator(setup: Setup, _: None) -> Batches:
    from nvidia.dali.plugin.pytorch import DALIGenericIterator

    from dali_cosmo import pipeline

    given = options(setup)
    with contextlib.closing(pipeline(**given)) as pipe:
        iterator = DALIGenericIterator(pipe, given["outputs"], auto_reset=True)
        batches = (list(batch.values()) for [batch] in endless(iterator))
        yield from _deliveries(setup, batches)


def in_jax(setup: Setup, _: None) -> Batches:
    from dali_cosmo.jax import Loader

    with Loader(**options(setup)) as loader:
        yield from _deliveries(setup, endless(loader))


def unmapped(setup: Setup, _: None) -> Batches:
    return in_torch(setup, None, mmap=False)


def in_tensorflow(setup: Setup, _: None) -> Batches:
    from dali_cosmo.tensorflow import Loader

    with Loader(**options(setup)) as loader:
        yield from _deliveries(setup, loader.dataset())


def host_feed(setup: Setup, _: None) -> Batches:
    """Only the host's part of the "dali" engine: reading cutouts into batch buffers."""
    given = options(setup, engine="dali")
    runner = Runner(make_config(given.pop("spec"), given.pop("batch_size"), given))
    try:
        for _batch in runner.batches():
            yield Delivery([], None)
    finally:
        runner.close()
