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
    """DALI as the `math` of `Case.normalize`."""

    log = staticmethod(math.log)

    @staticmethod
    def log1p(x: Any) -> Any:
        return math.log(x + 1.0)  # accurate enough, as the values are integer counts


def _make_arguments(setup: Setup, size: tuple[int, ...], step: int) -> list[np.ndarray]:
    """A batch's draws for DALI's operators: matrices, flips, the orders' numbers, and origins."""
    draws = setup.draws(step)
    orders = setup.case.orders()
    matrices = np.zeros((len(draws), 3, 4), np.float32)  # delivered to stored, in z, y, x order
    flips = np.zeros((len(draws), 3), np.int32)
    for row, draw in enumerate(draws):
        for axis, (source, is_flipped) in enumerate(zip(draw.order, draw.flips, strict=True)):
            matrices[row, 2 - source, 2 - axis] = -1 if is_flipped else 1
            matrices[row, 2 - source, 3] = size[source] if is_flipped else 0
            flips[row, source] = is_flipped
    order_numbers = np.array([orders.index(draw.order) for draw in draws], np.int32)
    origins = np.array([draw.origin for draw in draws], np.int32)
    return [matrices, flips, order_numbers, origins]


def _switch(node: Any, number: Any, branches: Sequence[Callable[[Any], Any]]) -> Any:
    """Send each sample through the branch of its number. Splitting and merging copy nothing.

    These are the operators behind `enable_conditionals`, without its rewriting of source code.
    """
    *earlier, last = branches
    if not earlier:
        return last(node)
    is_last = number == len(earlier)
    chosen, others = fn._conditional.split(node, predicate=is_last)
    _, other_numbers = fn._conditional.split(number, predicate=is_last)
    rest = _switch(others, other_numbers, earlier)
    return fn._conditional.merge(last(chosen), rest, predicate=is_last)


def _apply_symmetry(case: Case, node: Any, like: np.ndarray, method: str, arguments: Any) -> Any:
    """`like` has the shape and the type of one of the node's samples."""
    matrices, flips, order_numbers, _ = arguments
    if method == "warp_affine":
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
    return _switch(node, order_numbers, [lambda unchanged: unchanged, *branches[1:]])


def _run(setup: Setup, method: str, read: Callable[[Any], Any], **workers: Any) -> Batches:
    """Build a pipeline and run it. `read` makes a node for each field from the crops' origins."""
    from nvidia.dali.plugin.pytorch import DALIGenericIterator

    case = setup.case
    cutouts = case.fresh().read(case.draw(0))
    size = cutouts[0].shape[:3] if case.is_channels_last else cutouts[0].shape[1:]
    with Pipeline(case.batch_size, setup.cores, setup.gpu, **workers) as pipeline:
        arguments = fn.external_source(
            lambda step: _make_arguments(setup, size, step), num_outputs=4
        )
        *_, origins = arguments
        fields = []
        for node, like in zip(read(origins), cutouts, strict=True):
            if setup.gpu is not None:
                node = node.gpu()
            if case.symmetric_axes:
                node = _apply_symmetry(case, node, like, method, arguments)
            if like.dtype != np.float32:
                node = fn.cast(node, dtype=types.FLOAT)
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
    """The external source's callback, which is sent to its worker processes."""

    def __init__(self, setup: Setup) -> None:
        self.case = setup.case.fresh()
        self.first = setup.first

    def __call__(self, info: Any) -> list[np.ndarray]:
        return self.case.read(self.case.draw(self.first + info.idx_in_epoch))


def external_source(setup: Setup, setting: tuple[int, str]) -> Batches:
    workers, method = setting
    callback = _SampleReader(setup)
    count = len(setup.case.spec()["fields"])
    return _run(
        setup,
        method,
        lambda _: fn.external_source(callback, num_outputs=count, batch=False, parallel=True),
        py_num_workers=workers,
        py_start_method="spawn",
    )


def _npy_path(case: Case, part: object) -> Path:
    return case.folder / f"{case.name}-{part}.npy"


def convert_to_npy(case: Case) -> None:
    """Copy each sample to a .npy file; or for Nyx, which is cropped, each field."""
    source = case.fresh()

    def save(part: object, array: np.ndarray) -> None:
        partial = _npy_path(case, "partial")
        np.save(partial, array)
        partial.rename(_npy_path(case, part))

    if isinstance(case, Nyx):
        for name in case.FIELDS:
            if not _npy_path(case, name).exists():
                save(name, source.dataset(case.path(), name)[()])
        return
    first_draw = source.draw(0)
    for index in range(case.count()):
        if not _npy_path(case, index).exists():
            save(index, source.read(first_draw._replace(index=index))[0])


def npy_reader(setup: Setup, method: str) -> Batches:
    case = setup.case

    def read(origins: Any) -> list[Any]:
        if isinstance(case, Nyx):
            crop = {"roi_start": origins, "roi_shape": [case.crop_side] * 3, "roi_axes": [1, 2, 3]}
            paths = [str(_npy_path(case, name)) for name in case.FIELDS]
            return [fn.readers.numpy(files=[path], **crop) for path in paths]
        # The order of the draws repeats after one pass.
        indices = (case.draw(setup.first + position).index for position in range(case.count()))
        return [fn.readers.numpy(files=[str(_npy_path(case, index)) for index in indices])]

    return _run(setup, method, read)
