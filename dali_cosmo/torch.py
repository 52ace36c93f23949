"""The PyTorch loader."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

from dali_cosmo._loader.blueprint import Framework
from dali_cosmo._loader.devices import Gpus
from dali_cosmo._loader.iterator import Batches, Outlet
from dali_cosmo._loader.runner import Runner

try:
    import torch
    from torch.utils.dlpack import from_dlpack
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "dali_cosmo.torch needs PyTorch. Install it with: pip install torch", name=error.name
    ) from error

from dali_cosmo._arrays import Array
from dali_cosmo._graph.handover import Handover
from dali_cosmo._loader.base import BaseLoader
from dali_cosmo._loader.blueprint import in_a_dict
from dali_cosmo._loader.feed import Stream
from dali_cosmo._loader.options import nested
from dali_cosmo._plan.plan import Cursor
from dali_cosmo._spec.spec import Spec

__all__ = ["Loader"]

_STREAMS_PER_PRIORITY = 64  # twice as many as PyTorch has


class _HeldError:
    """Holds an error back until the batches before it are out. DALI itself would lose it."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self.error: Exception | None = None

    def next_arrays(self) -> dict[str, Array]:
        try:
            return self._stream.next_arrays()
        except Exception as error:
            self.error = error
            raise StopIteration from None


class _OutletThroughDali(Outlet):
    """Runs the pipeline as `DALIGenericIterator` does, but hands its outputs over in our way."""

    def __init__(self, runner: Runner, start: Cursor) -> None:
        super().__init__(runner, start)
        self._held, self._names = _HeldError(self._stream), runner.graph.outputs
        self._tensors_of = _on_cpu if runner.graph.gpu is None else _OnGpu(runner.graph.gpu)
        self._pipeline = runner.pipeline(self._held.next_arrays, start)
        self._has_begun = False

    def next(self) -> dict[str, torch.Tensor]:
        if not self._has_begun:
            self._has_begun = True
            self._pipeline.schedule_run()
        try:
            outputs = self._pipeline.share_outputs()
        except StopIteration:
            raise self._held.error or RuntimeError("DALI stopped early.") from None
        tensors = self._tensors_of([output.as_tensor() for output in outputs])
        self._pipeline.release_outputs()
        self._pipeline.schedule_run()
        return dict(zip(self._names, tensors, strict=True))

    def close(self) -> None:
        self._pipeline._shutdown()  # its threads would otherwise wait for the garbage collector
        super().close()


def _on_cpu(outputs: Sequence[Any]) -> list[torch.Tensor]:
    return list(map(from_dlpack, outputs))


class _OnGpu:
    def __init__(self, gpu: int) -> None:
        self._device, self._handover = torch.device("cuda", gpu), Handover(gpu, _side_streams(gpu))

    def __call__(self, outputs: Sequence[Any]) -> list[torch.Tensor]:
        self._handover.take_back({0, torch.cuda.current_stream(self._device).cuda_stream})
        loans = map(self._handover.lend, outputs)
        return [torch.as_tensor(loan, device=self._device) for loan in loans]


@functools.cache
def _side_streams(gpu: int) -> set[int]:
    """Every stream that PyTorch can give out: it takes them in turn from a small, fixed pool."""
    stream: Any = torch.cuda.Stream  # PyTorch's annotations of it are wrong
    with torch.cuda.device(gpu):
        lowest, highest = stream.priority_range()
        priorities = [*range(highest, lowest + 1)] * _STREAMS_PER_PRIORITY
        return {stream(priority=each).cuda_stream for each in priorities}


def _as_tensors(names: Sequence[str], arrays: dict[str, Array]) -> dict[str, torch.Tensor]:
    return {name: torch.from_numpy(arrays[name]) for name in names}


class Loader(BaseLoader):
    """Yields this rank's batches as dicts of tensors, or as tuples if `outputs` is given.

    Each `for` loop over it is the next epoch. It takes the place of a DataLoader.
    """

    batch_sampler = None  # Lightning reads this from any loader that has a `sampler`

    def _framework(self, spec: Spec) -> Framework:
        # PyTorch counts GPUs through NVML, which leaves CUDA unstarted, so the program may fork.
        gpus = torch.cuda.device_count() if torch.version.cuda else 0
        return Framework(in_a_dict(spec), Gpus(gpus))

    def _connect(self, runner: Runner) -> type[Outlet]:
        if runner.blueprint.needs_dali:
            return _OutletThroughDali
        runner.feed.convert = functools.partial(_as_tensors, runner.graph.outputs)
        return Outlet

    def __iter__(self) -> Iterator[Any]:
        # A generator, so the epoch is settled at the first batch: Lightning sets it after iter().
        batches = Batches(self._dispenser, self._begin_pass(), epochs=1)
        outputs = self._blueprint.options.outputs
        yield from map(functools.partial(nested, outputs), batches) if outputs else batches

    def state_dict(self) -> dict[str, Any]:
        """The position just after the last delivered batch, for `load_state_dict`."""
        return self._state_at(self._progress.checkpoint)

    @property
    def sampler(self) -> "Loader":
        """For trainers that call `loader.sampler.set_epoch`, as Lightning does."""
        return self
