"""`pipeline()`: a DALI pipeline for DALI's own iterators, or for `run`."""

import contextlib
import functools
import sys
from collections.abc import Mapping
from types import FrameType
from typing import TYPE_CHECKING, Any

from dali_cosmo._errors import SpecError
from dali_cosmo._graph import captures, lending
from dali_cosmo._graph.dlpack import AsDlpack
from dali_cosmo._graph.handover import Borrower, Handover, Loan, give_memory_back
from dali_cosmo._loader.api.base import whole_number
from dali_cosmo._loader.api.config import make_config
from dali_cosmo._loader.api.options import Keywords
from dali_cosmo._loader.lifecycle.identity import identity
from dali_cosmo._loader.lifecycle.runner import Runner
from dali_cosmo._sampling import state as states
from dali_cosmo._sampling.plan import Cursor
from dali_cosmo._spec.spec import SpecLike

if TYPE_CHECKING:
    from typing_extensions import Unpack


def pipeline(
    spec: SpecLike,
    batch_size: int,
    *,
    state: Mapping[str, Any] | None = None,
    **options: "Unpack[Keywords]",
) -> "EpochPipeline":
    """A pipeline whose outputs are `outputs`, or else the fields and then the labels.

    It takes a loader's options, and begins at `state` if one is given. Each full pass is one
    epoch. Use it as `DALIGenericIterator(pipe, names, auto_reset=True)`.
    """
    config = make_config(spec, batch_size, options)
    plan = config.plan
    start = Cursor(0, 0)
    if state is not None:
        start = states.load(state, identity(config), plan)
        config.require_equal_steps(start.position)
    if not plan.steps_from(start.position):  # DALI's iterators refuse an empty first pass
        start = Cursor(start.epoch + 1, 0)
    runner = Runner(config)
    pipe = runner.pipeline(start, EpochPipeline)
    pipe._begin(runner, start)
    return pipe


class EpochPipeline(lending.LendingPipeline):
    """A DALI pipeline that raises StopIteration after each epoch, until `reset`.

    It reads on into the next epoch meanwhile. `steps_per_epoch` is the length of a whole one.
    """

    def _begin(self, runner: Runner, start: Cursor) -> None:
        self._runner = runner
        self._start = start
        self.steps_per_epoch = runner.config.plan.steps_from(0)
        self._steps_left = runner.config.plan.steps_from(start.position)
        self._handover: Handover | None = None
        torch = sys.modules.get("torch")
        if self.device_id is not None and torch and torch.version.cuda:
            _torch_borrower(self.device_id)  # which also tells us of PyTorch's captures

    def state_dict(self, steps: int) -> dict[str, Any]:
        """The position so many batches after this pipeline's start, counted over all epochs.

        DALI's iterators read ahead, so you must say how many batches were used.
        """
        cursor = self._runner.config.plan.after(self._start, whole_number("steps", steps))
        return states.dump(cursor, self._identity)

    def paused(self) -> contextlib.AbstractContextManager[None]:
        """Inside `with pipe.paused():` no loader calls CUDA, so that a graph can be captured."""
        return lending.paused()

    def close(self) -> None:
        """Stop the threads, and release the files and memory. Delivered batches stay valid."""
        self._runner.prefetcher.close()
        self._shutdown()
        self._runner.close()

    def schedule_run(self) -> None:
        self._runner.prefetcher.require_open()
        captures.require_unpaused()
        super().schedule_run()

    def share_outputs(self, cuda_stream: object = None) -> Any:
        self._runner.prefetcher.require_open()
        captures.require_unpaused()
        if not self._steps_left:
            raise StopIteration
        iterator = _torch_iterator(sys._getframe(1).f_back)
        if iterator is not None and iterator.size > 0 and self._start.position:
            raise SpecError(
                "size: DALI's iterator cannot count a resumed epoch, which is shorter than the "
                "others. Leave `size` out, and give each pipeline an iterator of its own."
            )
        is_lent = iterator is not None and self.device_id is not None
        if is_lent:
            self._handover = self._handover or Handover(_torch_borrower(self.device_id))
            self._handover.take_back()
        outputs = super().share_outputs(cuda_stream)
        self._steps_left -= 1
        if is_lent:
            return [_LentOutput(output, _torch_borrower(self.device_id)) for output in outputs]
        return outputs

    def reset(self) -> None:
        """Go on to the next epoch. As in DALI, this does nothing before the end of one."""
        if not self._steps_left:
            self._steps_left = self.steps_per_epoch

    def reader_meta(self, name: str | None = None) -> Any:
        if name is not None:
            raise SpecError(
                f"reader_name: this pipeline has no reader {name!r}, and ends each epoch itself. "
                "Leave it out. `steps_per_epoch` of the pipeline is the number of batches."
            )
        return {}

    @functools.cached_property
    def _identity(self) -> states.Identity:
        return identity(self._runner.config)

    def _stop(self) -> None:
        was_on_gpu = bool(self._pipe) and self.device_id is not None
        super()._stop()
        if was_on_gpu:  # the garbage collector may have closed the runner before this
            give_memory_back(self.device_id)


class _LentOutput:
    """All that `DALIGenericIterator` uses of an output and of its tensor, with our own DLPack.

    To free a tensor that came through DALI's DLPack, DALI waits for the whole device.
    """

    def __init__(self, output: Any, borrower: Borrower) -> None:
        tensor = output.as_tensor()
        self._samples = len(output)
        self._shape = tensor.shape()
        self.dtype = tensor.dtype
        loan = AsDlpack(Loan(tensor, borrower), borrower.gpu)
        self.__dlpack__ = loan.__dlpack__
        self.__dlpack_device__ = loan.__dlpack_device__

    def __len__(self) -> int:
        return self._samples

    def as_tensor(self) -> "_LentOutput":
        return self

    def shape(self) -> Any:
        return self._shape


def _torch_iterator(frame: FrameType | None) -> Any:
    """PyTorch's `DALIGenericIterator`, if this frame is its `__next__`.

    A subclass with a `__next__` of its own may need more than a `_LentOutput`.
    """
    plugin = sys.modules.get("nvidia.dali.plugin.pytorch")
    if plugin and frame and frame.f_code is plugin.DALIGenericIterator.__next__.__code__:
        return frame.f_locals["self"]
    return None


def _torch_borrower(gpu: int) -> Borrower:
    from dali_cosmo._torch_streams import borrower  # only for programs that use PyTorch

    return borrower(gpu)
