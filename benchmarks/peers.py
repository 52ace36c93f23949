"""What people use today: the frameworks' own loaders over h5py."""

import functools
import itertools
from typing import Any

import numpy as np

from benchmarks.contender import Batches, Delivery, Setup


class _Dataset:
    """Each worker opens the files once, at its first sample."""

    def __init__(self, setup: Setup, is_raw: bool = False) -> None:
        self.case, self.is_raw = setup.case.fresh(), is_raw

    def __getitem__(self, position: int) -> list[np.ndarray]:
        draw = self.case.draw(position)
        if not self.is_raw:
            return self.case.sample(draw)
        # The counts fit int16, for which torch has the operators.
        return [w.view(np.int16) if w.dtype == np.uint16 else w for w in self.case.read(draw)]


def _loaded(setup: Setup, dataset: _Dataset, workers: int) -> Batches:
    from torch.utils.data import DataLoader

    loader = DataLoader(
        dataset,
        setup.case.batch_size,
        sampler=range(setup.first, setup.first + 10**9),
        num_workers=workers,
        pin_memory=setup.gpu is not None,
    )
    for step, fields in enumerate(loader):
        on_device = [field.to(setup.device, non_blocking=True) for field in fields]
        yield Delivery(on_device, functools.partial(setup.draws, step))
        del fields, on_device


def dataloader(setup: Setup, workers: int) -> Batches:
    return _loaded(setup, _Dataset(setup), workers)


def dataloader_from_ram(setup: Setup, workers: int) -> Batches:
    dataset: Any = _Dataset(setup)
    dataset.case.load_into_ram()  # forked workers share it
    return _loaded(setup, dataset, workers)


def dataloader_with_torch_transforms(setup: Setup, workers: int) -> Batches:
    import torch

    case = setup.case

    def turned(window: torch.Tensor, draw: Any) -> torch.Tensor:
        return window.permute(case.transposition(draw.order)).flip(case.mirrored_axes(draw))

    for fields, draws in _loaded(setup, _Dataset(setup, is_raw=True), workers):
        if case.symmetric_axes and draws:
            fields = [torch.stack(list(map(turned, field, draws()))) for field in fields]
        yield Delivery([case.normalize(field.float(), torch) for field in fields], draws)


def tf_data(setup: Setup, workers: int) -> Batches:
    import tensorflow as tf

    dataset = _Dataset(setup)
    types = [tf.float32] * len(dataset[0])
    batches = (
        tf.data.Dataset.range(setup.first, setup.first + 10**9)
        .map(
            lambda at: tuple(tf.numpy_function(lambda p: dataset[int(p)], [at], types, False)),
            num_parallel_calls=workers or None,
        )
        .batch(setup.case.batch_size)
    )
    if setup.gpu is None:
        batches = batches.prefetch(2)
    else:
        batches = batches.apply(tf.data.experimental.prefetch_to_device(f"/gpu:{setup.gpu}", 2))
    for step, fields in zip(itertools.count(), batches):
        yield Delivery(fields, functools.partial(setup.draws, step))
        del fields
