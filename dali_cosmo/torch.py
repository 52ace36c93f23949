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
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "dali_cosmo.torch needs PyTorch. Install it with: pip install torch", name=error.name
    ) from error

from nvidia.dali.plugin.pytorch import DALIGenericIterator

from dali_cosmo._arrays import Array
from dali_cosmo._loader.base import BaseLoader
from dali_cosmo._loader.blueprint import in_a_dict
from dali_cosmo._loader.feed import Stream
from dali_cosmo._loader.options import nested
from dali_cosmo._plan.plan import Cursor
from dali_cosmo._spec.spec import Spec

__all__ = ["Loader"]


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
    def __init__(self, runner: Runner, start: Cursor) -> None:
        super().__init__(runner, start)
        self._held = _HeldError(self._stream)
        self._pipeline = runner.pipeline(self._held.next_arrays, start)
        self._iterator = DALIGenericIterator(
            self._pipeline, list(runner.graph.outputs), prepare_first_batch=False
        )

    def next(self) -> dict[str, torch.Tensor]:
        try:
            [batch] = next(self._iterator)
        except StopIteration:
            raise self._held.error or RuntimeError("DALI stopped early.") from None
        return dict(batch)

    def close(self) -> None:
        self._pipeline._shutdown()  # its threads would otherwise wait for the garbage collector
        super().close()


def _as_tensors(names: Sequence[str], arrays: dict[str, Array]) -> dict[str, torch.Tensor]:
    return {name: torch.from_numpy(arrays[name]) for name in names}


class Loader(BaseLoader):
    """Yields this rank's batches as dicts of tensors, or as tuples if `outputs` is given.

    Each `for` loop over it is the next epoch. It takes the place of a DataLoader.
    """

    batch_sampler = None  # Lightning reads this from any loader that has a `sampler`

    def _framework(self, spec: Spec) -> Framework:
        return Framework(in_a_dict(spec), Gpus(visible=None if torch.version.cuda else 0))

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
