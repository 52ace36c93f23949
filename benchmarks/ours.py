"""dali_cosmo's contenders, and the limits of the hardware."""

import functools
import itertools
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from benchmarks.cases import Draw
from benchmarks.contender import Batches, Delivery, Setup
from dali_cosmo._loading.assembly import Assembly
from dali_cosmo._plan.plan import Cursor

_DRAWS = ["index", "origin", "symmetry"]
_LARGER_THAN_CACHES = 2**30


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


def in_torch(setup: Setup, _: None) -> Batches:
    from dali_cosmo.torch import Loader

    with Loader(**options(setup)) as loader:
        yield from _deliveries(setup, itertools.chain.from_iterable(itertools.repeat(loader)))


def in_tensorflow(setup: Setup, _: None) -> Batches:
    from dali_cosmo.tensorflow import Loader

    with Loader(**options(setup)) as loader:
        yield from _deliveries(setup, loader.dataset())


def host_feed(setup: Setup, _: None) -> Batches:
    """The "dali" engine up to the hand-over: stored windows in batch buffers."""
    given = options(setup, engine="dali")
    assembly = Assembly(given.pop("spec"), given.pop("batch_size"), given)
    stream = assembly.stream(assembly.plan.cursors(Cursor(0, 0)))
    try:
        while batch := stream.next():
            yield Delivery([], None)
            batch.release()
    finally:
        assembly.close()


def stored_bytes(setup: Setup) -> int:
    return sum(window.nbytes for window in setup.case.fresh().read(setup.case.draw(0)))


def _threaded_copies(setup: Setup, copy: Any, like: list[np.ndarray]) -> Batches:
    """Run `copy(position, targets)` for each sample, into a ring as long as the feed's."""
    size = setup.case.batch_size
    ring = [[np.ones_like(each, order="C") for each in like] for _ in range(3 * size)]

    def copy_share(step: int, thread: int) -> None:
        for position in range(step * size + thread, (step + 1) * size, threads):
            copy(position, ring[position % len(ring)])

    threads = min(setup.cores, size)
    with ThreadPoolExecutor(setup.cores) as pool:
        pending: list[Any] = []
        for step in itertools.count():
            pending.append([pool.submit(copy_share, step, thread) for thread in range(threads)])
            if len(pending) == 3:
                for future in pending.pop(0):
                    future.result()
                yield Delivery([], None)


def memory_copy(setup: Setup, _: None) -> Batches:
    """As many bytes as the samples store, each in one run."""
    size = stored_bytes(setup)
    samples = 8 if setup.case.is_small else _LARGER_THAN_CACHES // size
    source = np.ones((samples, size), np.uint8)
    yield from _threaded_copies(
        setup, lambda position, out: np.copyto(out[0], source[position % samples]), [source[0]]
    )


def crop_copy(setup: Setup, _: None) -> Batches:
    """The very crops, from arrays in RAM."""
    case: Any = setup.case.fresh()
    case.load_into_ram()
    crops = [case.read(case.draw(position)) for position in range(4096)]

    def copy(position: int, targets: list[np.ndarray]) -> None:
        for target, window in zip(targets, crops[position % len(crops)], strict=True):
            np.copyto(target, window)

    yield from _threaded_copies(setup, copy, crops[0])


def host_to_device(setup: Setup, _: None) -> Batches:
    import torch

    size = setup.case.batch_size * stored_bytes(setup)
    pinned = torch.ones(size, dtype=torch.uint8).pin_memory()
    target = torch.empty_like(pinned, device=setup.device)
    while True:
        target.copy_(pinned, non_blocking=True)
        torch.cuda.synchronize(setup.device)
        yield Delivery([], None)
