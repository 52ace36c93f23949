"""What a *contender* is given and gives back. It is our loader, a peer, or a hardware limit."""

import importlib.util
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from benchmarks.case import Case, Draw


class Setup(NamedTuple):
    """The case, and the share of the machine, with which a contender runs on one rank."""

    case: Case
    gpu: int | None
    cores: int
    first: int  # the position of this rank's first draw
    is_checked: bool = (
        False  # whether its values are compared with h5py's, so that draws are needed
    )

    @property
    def device(self) -> str:
        return "cpu" if self.gpu is None else f"cuda:{self.gpu}"

    def draws(self, step: int) -> list[Draw]:
        """The draws of one batch of a peer."""
        start = self.first + step * self.case.batch_size
        return [self.case.draw(start + row) for row in range(self.case.batch_size)]


class Delivery(NamedTuple):
    """One batch from a contender."""

    fields: Any
    # For checking the fields. None for a hardware limit, or if the draws are unknown.
    draws: Callable[[], list[Draw]] | None


Batches = Iterator[Delivery]
Contender = Callable[[Setup, Any], Batches]  # its second argument is a setting, such as workers


def to_numpy(tensor: Any) -> np.ndarray:
    """A tensor of any framework, on the host."""
    if hasattr(tensor, "detach"):  # PyTorch's
        tensor = tensor.cpu()
    return np.asarray(tensor)


def has_jax_for_gpus() -> bool:
    """Whether JAX has a CUDA plugin. Importing JAX to ask would take the GPU's memory."""
    return bool(importlib.util.find_spec("jax") and importlib.util.find_spec("jax_plugins"))
