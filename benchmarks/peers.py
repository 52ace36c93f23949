"""The *peers* that we compare with: the frameworks' own loaders over h5py."""

import functools
from typing import Any

import numpy as np

from benchmarks.case import Case, Draw
from benchmarks.contender import Batches, Delivery, Setup

ENDLESS = 10**9  # more samples than any timing takes


class Transformed:
    """A map-style dataset of finished samples. A worker opens the files at its first sample."""

    def __init__(self, setup: Setup) -> None:
        self.case = setup.case.fresh()
        self.case.draw(0)  # makes the table of draws, which the workers inherit

    def __getitem__(self, position: int) -> list[Any]:
        return self.case.sample(self.case.draw(position))


class Stored(Transformed):
    """A dataset of the samples as they are stored."""

    def __getitem__(self, position: int) -> list[Any]:
        cutouts = self.case.read(self.case.draw(position))
        # torch lacks operators for uint16, and CosmoFlow's particle counts fit int16.
        return [array.view(np.int16) if array.dtype == np.uint16 else array for array in cutouts]


class _TransformedByTorch(Stored):
    """A dataset of finished samples, for which torch does the work instead of NumPy."""

    def __getitem__(self, position: int) -> list[Any]:
        import torch

        draw = self.case.draw(position)
        fields = []
        for cutout in super().__getitem__(position):
            tensor = _apply_symmetry(self.case, torch.from_numpy(cutout), draw)
            fields.append(self.case.normalize(tensor.float(), torch))
        return fields


def _apply_symmetry(case: Case, tensor: Any, draw: Draw) -> Any:
    tensor = tensor.permute(case.transposition(draw.order))
    mirrored = case.mirrored_axes(draw)
    return tensor.flip(mirrored) if mirrored else tensor


def _run_dataloader(setup: Setup, dataset: Transformed, workers: int) -> Batches:
    from torch.utils.data import DataLoader

    loader = DataLoader(
        dataset,
        setup.case.batch_size,
        sampler=range(setup.first, setup.first + ENDLESS),
        num_workers=workers,
        pin_memory=setup.gpu is not None,
    )
    for step, fields in enumerate(loader):
        on_device = [field.to(setup.device, non_blocking=True) for field in fields]
        yield Delivery(on_device, functools.partial(setup.draws, step))
        del fields, on_device


def dataloader(setup: Setup, workers: int) -> Batches:
    return _run_dataloader(setup, Transformed(setup), workers)


def dataloader_from_ram(setup: Setup, workers: int) -> Batches:
    dataset: Any = Transformed(setup)
    dataset.case = dataset.case.in_ram()  # forked workers share it
    return _run_dataloader(setup, dataset, workers)


def dataloader_with_torch_in_workers(setup: Setup, workers: int) -> Batches:
    return _run_dataloader(setup, _TransformedByTorch(setup), workers)


def dataloader_with_torch_in_loop(setup: Setup, workers: int) -> Batches:
    import torch

    case = setup.case
    apply_symmetry = functools.partial(_apply_symmetry, case)
    for fields, draws in _run_dataloader(setup, Stored(setup), workers):
        if case.symmetric_axes and draws:
            fields = [torch.stack(list(map(apply_symmetry, field, draws()))) for field in fields]
        yield Delivery([case.normalize(field.float(), torch) for field in fields], draws)


def tf_data(setup: Setup, workers: int) -> Batches:
    import tensorflow as tf

    dataset = Transformed(setup)
    types = [tf.float32] * len(dataset[0])

    def load_sample(position: Any) -> tuple[Any, ...]:
        fields = tf.numpy_function(lambda at: dataset[int(at)], [position], types, stateful=False)
        return tuple(fields)

    positions = tf.data.Dataset.range(setup.first, setup.first + ENDLESS)
    samples = positions.map(load_sample, num_parallel_calls=workers or None)
    batches = samples.batch(setup.case.batch_size)
    if setup.gpu is None:
        batches = batches.prefetch(2)
    else:
        batches = batches.apply(tf.data.experimental.prefetch_to_device(f"/gpu:{setup.gpu}", 2))
    for step, fields in enumerate(batches):
        yield Delivery(fields, functools.partial(setup.draws, step))
        del fields
