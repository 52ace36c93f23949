"""DALI as it comes: a parallel external source over h5py, and its own reader on .npy copies.

Each tries two ways to apply a symmetry: `warp_affine`, and `flip` with branches of `transpose`.
"""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from nvidia.dali import Pipeline, fn, math, types

from benchmarks.case import Case
from benchmarks.cases import Nyx
from benchmarks.contender import Batches, Delivery, Setup


class _Math:
    log = staticmethod(math.log)

    @staticmethod
    def log1p(x: Any) -> Any:
        return math.log(x + 1.0)  # accurate enough, as the values are integer counts


def _steering(setup: Setup, size: tuple[int, ...], step: int) -> list[np.ndarray]:
    draws, orders = setup.draws(step), setup.case.orders()
    matrices = np.zeros((len(draws), 3, 4), np.float32)  # delivered to stored, in z, y, x order
    flips = np.zeros((len(draws), 3), np.int32)
    for row, draw in enumerate(draws):
        for axis, (source, is_flipped) in enumerate(zip(draw.order, draw.flips, strict=True)):
            matrices[row, 2 - source, 2 - axis] = -1 if is_flipped else 1
            matrices[row, 2 - source, 3] = size[source] * is_flipped
            flips[row, source] = is_flipped
    cases = np.array([orders.index(draw.order) for draw in draws], np.int32)
    return [matrices, flips, cases, np.array([draw.origin for draw in draws], np.int32)]


def _switch(node: Any, case: Any, branches: Sequence[Callable[[Any], Any]]) -> Any:
    """Send each sample through the branch for its case. Splitting and merging copy nothing.

    These are the operators behind `enable_conditionals`, without its rewriting of source code.
    """
    *earlier, last = branches
    if not earlier:
        return last(node)
    is_last = case == len(earlier)
    chosen, others = fn._conditional.split(node, predicate=is_last)
    _, other_cases = fn._conditional.split(case, predicate=is_last)
    rest = _switch(others, other_cases, earlier)
    return fn._conditional.merge(last(chosen), rest, predicate=is_last)


def _turn(case: Case, node: Any, like: np.ndarray, route: str, steering: Any) -> Any:
    matrices, flips, cases, _ = steering
    if route == "warp_affine":
        node = fn.reinterpret(
            node,
            dtype=types.INT16 if like.itemsize == 2 else types.FLOAT,  # particle counts fit int16
            shape=like.shape if case.is_channels_last else (*like.shape, 1),
            layout="DHWC" if case.is_channels_last else "FDHWC",
        )
        node = fn.warp_affine(node, matrix=matrices, interp_type=types.INTERP_NN)
        return fn.reshape(node, shape=like.shape)
    node = fn.reshape(node, layout="DHWC" if case.is_channels_last else "CDHW")
    node = fn.flip(node, depthwise=flips[0], vertical=flips[1], horizontal=flips[2])
    branches = [
        functools.partial(fn.transpose, perm=case.transposition(order), transpose_layout=False)
        for order in case.orders()
    ]
    return _switch(node, cases, [lambda unchanged: unchanged, *branches[1:]])


def _run(setup: Setup, route: str, read: Callable[[Any], Any], **workers: Any) -> Batches:
    from nvidia.dali.plugin.pytorch import DALIGenericIterator

    case = setup.case
    windows = case.fresh().read(case.draw(0))
    size = windows[0].shape[:3] if case.is_channels_last else windows[0].shape[1:]
    with Pipeline(case.batch_size, setup.cores, setup.gpu, **workers) as pipeline:
        steering = fn.external_source(lambda step: _steering(setup, size, step), num_outputs=4)
        fields = []
        for node, like in zip(read(steering[3]), windows, strict=True):
            node = node if setup.gpu is None else node.gpu()
            node = _turn(case, node, like, route, steering) if case.symmetric_axes else node
            node = node if like.dtype == np.float32 else fn.cast(node, dtype=types.FLOAT)
            fields.append(case.normalize(node, _Math))
        pipeline.set_outputs(*fields)
    try:
        iterator = DALIGenericIterator(pipeline, list(map(str, range(len(fields)))))
        for step, [batch] in enumerate(iterator):
            yield Delivery(list(batch.values()), functools.partial(setup.draws, step))
            del batch
    finally:
        pipeline._shutdown()
        if pipeline._py_pool:
            pipeline._py_pool.close()


class _SampleReader:
    def __init__(self, setup: Setup) -> None:
        self.case, self.first = setup.case.fresh(), setup.first

    def __call__(self, info: Any) -> list[np.ndarray]:
        return self.case.read(self.case.draw(self.first + info.idx_in_epoch))


def external_source(setup: Setup, setting: tuple[int, str]) -> Batches:
    workers, route = setting
    callback = _SampleReader(setup)
    count = len(setup.case.spec()["fields"])
    return _run(
        setup,
        route,
        lambda _: fn.external_source(callback, num_outputs=count, batch=False, parallel=True),
        py_num_workers=workers,
        py_start_method="spawn",
    )


def _npy(case: Case, part: object) -> Path:
    return case.folder / f"{case.name}-{part}.npy"


def convert_to_npy(case: Case) -> None:
    source, draw = case.fresh(), case.fresh().draw(0)
    if isinstance(case, Nyx):
        arrays = {name: lambda name=name: source.dataset(case.path(), name) for name in case.FIELDS}
    else:
        draws = (draw._replace(index=index) for index in range(case.count()))
        arrays = {each.index: lambda each=each: source.read(each)[0] for each in draws}
    for part, array in arrays.items():
        if not _npy(case, part).exists():
            np.save(_npy(case, "partial"), array()[()])
            _npy(case, "partial").rename(_npy(case, part))


def npy_reader(setup: Setup, route: str) -> Batches:
    case = setup.case

    def read(origins: Any) -> list[Any]:
        if isinstance(case, Nyx):
            box = {"roi_start": origins, "roi_shape": [case.sizes[1]] * 3, "roi_axes": [1, 2, 3]}
            return [fn.readers.numpy(files=[str(_npy(case, name))], **box) for name in case.FIELDS]
        # The order of the draws repeats after one pass.
        indices = (case.draw(setup.first + position).index for position in range(case.count()))
        return [fn.readers.numpy(files=[str(_npy(case, index)) for index in indices])]

    return _run(setup, route, read)
