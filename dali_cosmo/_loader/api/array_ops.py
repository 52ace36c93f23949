"""A few operations on any framework's arrays, which keep their device and their gradients."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from dali_cosmo._arrays import Array


class ArrayOps:
    """The operations, through a module that has NumPy's functions."""

    def __init__(self, numpy: Any) -> None:
        self._numpy = numpy

    def take(self, values: Any, indices: Array, axis: int) -> Any:
        return self._numpy.take(values, indices, axis=axis)

    def flip(self, values: Any, axes: Sequence[int]) -> Any:
        for axis in axes:  # TensorFlow takes one at a time
            values = self._numpy.flip(values, axis)
        return values

    def transpose(self, values: Any, order: Sequence[int]) -> Any:
        return self._numpy.transpose(values, order)

    def concatenate(self, parts: Sequence[Any]) -> Any:
        return self._numpy.concatenate(parts, 0)

    def constant(self, numbers: Array, like: Any) -> Any:
        """The numbers, in the type and on the device of another array."""
        return self._numpy.asarray(numbers, dtype=like.dtype)


class _TorchOps(ArrayOps):
    """PyTorch has other names for most."""

    def take(self, values: Any, indices: Array, axis: int) -> Any:
        return values.index_select(axis, self._numpy.as_tensor(indices, device=values.device))

    def flip(self, values: Any, axes: Sequence[int]) -> Any:
        return values.flip(axes) if axes else values

    def transpose(self, values: Any, order: Sequence[int]) -> Any:
        return values.permute(order)

    def concatenate(self, parts: Sequence[Any]) -> Any:
        return self._numpy.cat(parts)

    def constant(self, numbers: Array, like: Any) -> Any:
        return like.new_tensor(numbers)


def ops_for(values: Any) -> ArrayOps:
    """Choose by the array's type. Its framework has been imported, or it could not exist."""
    torch = sys.modules.get("torch")
    if torch and isinstance(values, torch.Tensor):
        return _TorchOps(torch)
    jax = sys.modules.get("jax")
    if jax and isinstance(values, jax.Array):
        return ArrayOps(jax.numpy)
    tensorflow = sys.modules.get("tensorflow")
    if tensorflow and tensorflow.is_tensor(values):
        return ArrayOps(tensorflow.experimental.numpy)
    return ArrayOps(np)
