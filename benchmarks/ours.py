"""dali_cosmo's contenders."""

import contextlib
import functools
from typing import Any

import numpy as np

from benchmarks.case import Draw
from benchmarks.contender import Batches, Delivery, Setup, to_numpy
from benchmarks.timing import endless
from dali_cosmo._loader.api.config import make_config
from dali_cosmo._loader.lifecycle.runner import Runner

_DRAWS = ["index", "origin", "symmetry"]


def _loader_options(setup: Setup, **others: Any) -> dict[str, Any]:
    spec = setup.case.spec()
    outputs = [*spec["fields"], *spec.get("labels", ())]
    if setup.is_checked:
        outputs += _DRAWS
    return {
        "spec": spec,
        "batch_size": setup.case.batch_size,
        "outputs": outputs,
        "device": setup.device,
        "threads": setup.cores,
        "seed": setup.first,
        "num_shards": 1,
        **others,
    }


def _as_draws(tensors: Any) -> list[Draw]:
    """Convert a batch's indices, origins and symmetry matrices to the benchmarks' draws."""
    draws = []
    indices, origins, symmetries = map(to_numpy, tensors)
    for index, origin, symmetry in zip(indices, origins, symmetries, strict=True):
        matrix = np.eye(3)
        matrix[: len(symmetry), : len(symmetry)] = symmetry
        order = tuple(abs(matrix).argmax(1).tolist())
        flips = tuple((matrix.sum(1) < 0).tolist())
        draws.append(Draw(int(index), tuple(origin.tolist()), order, flips))
    return draws


def _deliveries(setup: Setup, batches: Any) -> Batches:
    num_fields = len(setup.case.spec()["fields"])
    for batch in batches:
        yield Delivery(batch[:num_fields], functools.partial(_as_draws, batch[-len(_DRAWS) :]))
        del batch  # so that its memory can be used for the next


def in_torch(setup: Setup, _: None, **others: Any) -> Batches:
    from dali_cosmo.torch import Loader

    with Loader(**_loader_options(setup, **others)) as loader:
        yield from _deliveries(setup, endless(loader))


def through_dalis_iterator(setup: Setup, _: None) -> Batches:
    from nvidia.dali.plugin.pytorch import DALIGenericIterator

    from dali_cosmo import pipeline

    options = _loader_options(setup)
    with contextlib.closing(pipeline(**options)) as pipe:
        iterator = DALIGenericIterator(pipe, options["outputs"], auto_reset=True)
        batches = (list(batch.values()) for [batch] in endless(iterator))
        yield from _deliveries(setup, batches)


def in_jax(setup: Setup, _: None) -> Batches:
    from dali_cosmo.jax import Loader

    with Loader(**_loader_options(setup)) as loader:
        yield from _deliveries(setup, endless(loader))


def unmapped(setup: Setup, _: None) -> Batches:
    return in_torch(setup, None, mmap=False, cache=None)  # or later epochs could come from RAM


def in_tensorflow(setup: Setup, _: None) -> Batches:
    from dali_cosmo.tensorflow import Loader

    with Loader(**_loader_options(setup)) as loader:
        yield from _deliveries(setup, loader.dataset())


def host_feed(setup: Setup, _: None) -> Batches:
    """Only the host's part of the "dali" engine: reading cutouts into batch buffers."""
    options = _loader_options(setup, engine="dali")
    spec = options.pop("spec")
    batch_size = options.pop("batch_size")
    runner = Runner(make_config(spec, batch_size, options))
    try:
        for _batch in runner.batches():
            yield Delivery([], None)
    finally:
        runner.close()
