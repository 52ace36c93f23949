"""The PyTorch loader."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

from dali_cosmo._loader.blueprint import Framework
from dali_cosmo._loader.devices import Gpus
from dali_cosmo._loader.iterator import Batches, NewOutlet, Outlet
from dali_cosmo._loader.runner import Runner
from dali_cosmo._loader.through_dali import OutletThroughDali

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
from dali_cosmo._loader.options import nested
from dali_cosmo._plan.plan import Cursor
from dali_cosmo._spec.spec import Spec

__all__ = ["Loader"]

_STREAMS_PER_PRIORITY = 64  # twice as many as PyTorch has


class _OutletOnGpu(OutletThroughDali):
    def __init__(self, runner: Runner, start: Cursor, gpu: int) -> None:
        self._device = device = torch.device("cuda", gpu)
        self._handover = handover = Handover(gpu, _side_streams(gpu), self._models_streams())
        super().__init__(runner, start, lambda x: torch.as_tensor(handover.lend(x), device=device))

    def close(self) -> None:
        self._handover.close()
        super().close()

    def _before_going_on(self) -> None:
        self._handover.take_back(self._models_streams())

    def _models_streams(self) -> set[int]:
        return {0, torch.cuda.current_stream(self._device).cuda_stream}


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

    def _connect(self, runner: Runner) -> NewOutlet:
        if (gpu := runner.graph.gpu) is not None:
            return functools.partial(_OutletOnGpu, gpu=gpu)
        if runner.blueprint.needs_dali:
            return functools.partial(OutletThroughDali, wrap=from_dlpack)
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
