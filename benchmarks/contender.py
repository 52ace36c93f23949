"""What a *contender* is given and gives back. It is our loader, a peer, or a hardware limit."""

import importlib.util
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from benchmarks.case import Case, Draw


class Setup(NamedTuple):
    case: Case
    gpu: int | None
    cores: int
    first: int  # the position of this rank's first draw
    is_checked: bool = False

    @property
    def device(self) -> str:
        return "cpu" if self.gpu is None else f"cuda:{self.gpu}"

    def draws(self, step: int) -> list[Draw]:
        start = self.first + step * self.case.batch_size
        return [self.case.draw(start + row) for row in range(self.case.batch_size)]


class Delivery(NamedTuple):
    fields: Any
    draws: (
        Callable[[], list[Draw]] | None
    )  # for checking the fields; None for a hardware limit, or if the draws are unknown


Batches = Iterator[Delivery]


def has_jax_for_gpus() -> bool:
    """Without importing JAX, which would take the GPU's memory. Its CUDA builds are plugins."""
    return bool(importlib.util.find_spec("jax") and importlib.util.find_spec("jax_plugins"))
