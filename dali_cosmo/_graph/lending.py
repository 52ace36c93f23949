"""The external source, which lends the batches' arrays to DALI."""

import collections
import ctypes
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from nvidia.dali import Pipeline
from nvidia.dali.tensors import TensorListCPU

from dali_cosmo._arrays import Array
from dali_cosmo._graph import cuda

NextArrays = Callable[[], Mapping[str, Array]]  # raises StopIteration at the end of a pass


class Lender:
    """Holds each batch's arrays until its outputs appear, since DALI reads them without a copy."""

    def __init__(self, next_arrays: NextArrays, names: Sequence[str], gpu: int | None) -> None:
        self._next_arrays, self._names, self._gpu = next_arrays, names, gpu
        self._lent: collections.deque[Sequence[Array]] = collections.deque()

    def __call__(self) -> Sequence[Any]:
        batch = self._next_arrays()
        self._lent.append(arrays := [batch[name] for name in self._names])
        if self._gpu is None:
            return arrays
        with cuda.current(self._gpu):
            return [TensorListCPU(array, "", is_pinned=True) for array in arrays]

    def take_back(self, cuda_stream: object) -> None:
        if self._gpu is not None and cuda_stream is not None:
            cuda.synchronize(self._gpu)  # DALI has returned without waiting for the transfer
        self._lent.popleft()


class LendingPipeline(Pipeline):  # type: ignore[misc]
    """Tells the lender when a batch comes out. Missing one would only hold arrays for longer."""

    lender: Lender

    def outputs(self, cuda_stream: object = None) -> Any:
        outputs = super().outputs(cuda_stream)
        self.lender.take_back(cuda_stream)
        return outputs

    def share_outputs(self, cuda_stream: object = None) -> Any:
        outputs = super().share_outputs(cuda_stream)
        self.lender.take_back(cuda_stream)
        return outputs


def _forget_pipelines() -> None:
    """A forked child has none of a pipeline's threads, and would hang or crash ending them."""
    for reference in list(Pipeline._pipes):
        if isinstance(pipeline := reference(), LendingPipeline) and pipeline._pipe:
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(pipeline._pipe))
            pipeline._pipe = None
    if cuda.was_used():
        # At exit, a C++ destructor would try to end a DALI thread that the child lacks. Exit
        # handlers run last in, first out, so these flush C's files and quit before that happens.
        libc = ctypes.CDLL(None)
        libc.on_exit(libc._exit, None)
        libc["__cxa_atexit"](libc.fflush, None, None)


os.register_at_fork(after_in_child=_forget_pipelines)
