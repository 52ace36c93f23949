"""`pipeline()`: a loader's batches as a DALI pipeline, for DALI's own iterators or for `run`."""

import contextlib
import functools
import sys
from collections.abc import Mapping
from types import FrameType
from typing import TYPE_CHECKING, Any

from dali_cosmo._errors import SpecError
from dali_cosmo._graph import captures, lending
from dali_cosmo._graph.dlpack import AsDlpack
from dali_cosmo._graph.handover import Borrower, Handover, Loan, release_gpu_memory
from dali_cosmo._loader.api.base_loader import require_whole_number
from dali_cosmo._loader.api.config import make_config
from dali_cosmo._loader.api.options import Keywords
from dali_cosmo._loader.lifecycle.identity import make_identity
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
        start = states.load_state(state, make_identity(config), plan)
        config.require_equal_steps(start.position)
    if plan.steps_from(start.position) == 0:  # DALI's iterators refuse an empty first pass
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
        """Complete the object, which `Graph` has made with DALI's arguments alone."""
        plan = runner.config.plan
        self.steps_per_epoch = plan.steps_from(0)
        self._runner = runner
        self._start = start
        self._steps_left = plan.steps_from(start.position)  # in the current epoch
        self._handover: Handover | None = None  # made with the first batch that is lent to PyTorch
        torch = sys.modules.get("torch")
        if self.device_id is not None and torch and torch.version.cuda:
            # Making it also lets us notice when PyTorch captures a CUDA graph.
            _get_torch_borrower(self.device_id)

    def state_dict(self, steps: int) -> dict[str, Any]:
        """The position so many batches after this pipeline's start, counted over all epochs.

        DALI's iterators read ahead, so you must say how many batches were used.
        """
        cursor = self._runner.config.plan.advance(self._start, require_whole_number("steps", steps))
        return states.dump_state(cursor, self._identity)

    def paused(self) -> contextlib.AbstractContextManager[None]:
        """Inside `with pipe.paused():` no loader calls CUDA, so that a graph can be captured."""
        return lending.paused()

    def close(self) -> None:
        """Stop the threads, and release the files and memory. Delivered batches stay valid."""
        self._runner.prefetcher.close()  # first, to wake any thread that waits for a batch
        self._shutdown()
        self._runner.close()

    def schedule_run(self) -> None:
        self._require_usable()
        super().schedule_run()

    def share_outputs(self, cuda_stream: object = None) -> Any:
        """Return the next batch, or raise StopIteration at the end of an epoch."""
        self._require_usable()
        if self._steps_left == 0:
            raise StopIteration
        # The `__next__` of DALI's iterators calls this through one method of theirs.
        callers_caller = sys._getframe(1).f_back
        torch_iterator = _find_torch_iterator(callers_caller)
        if torch_iterator is not None:
            self._require_countable(torch_iterator)
        if torch_iterator is None or self.device_id is None:
            return self._take_batch(cuda_stream)

        borrower = _get_torch_borrower(self.device_id)
        if self._handover is None:
            self._handover = Handover(borrower)
        self._handover.take_back()  # the memory of earlier batches that PyTorch is done with
        return [_LentOutput(output, borrower) for output in self._take_batch(cuda_stream)]

    def reset(self) -> None:
        """Go on to the next epoch. As in DALI, this does nothing before the end of one."""
        if self._steps_left == 0:
            self._steps_left = self.steps_per_epoch

    def reader_meta(self, name: str | None = None) -> Any:
        """Describe DALI's readers, of which there are none. Its iterators ask for `reader_name`."""
        if name is not None:
            raise SpecError(
                f"reader_name: this pipeline has no reader {name!r}, and ends each epoch itself. "
                "Leave it out. `steps_per_epoch` of the pipeline is the number of batches."
            )
        return {}

    @functools.cached_property
    def _identity(self) -> states.Identity:
        return make_identity(self._runner.config)

    def _require_usable(self) -> None:
        self._runner.prefetcher.require_open()
        captures.require_unpaused()

    def _require_countable(self, torch_iterator: Any) -> None:
        """Refuse an iterator that ends its epochs by `size`, if the first epoch is only a part."""
        has_size = torch_iterator.size > 0
        if has_size and self._start.position > 0:
            raise SpecError(
                "size: DALI's iterator cannot count a resumed epoch, which is shorter than the "
                "others. Leave `size` out, and give each pipeline an iterator of its own."
            )

    def _take_batch(self, cuda_stream: object) -> Any:
        outputs = super().share_outputs(cuda_stream)
        self._steps_left -= 1
        return outputs

    def _stop(self) -> None:
        """End DALI's threads, and give back the GPU memory that the pipeline held."""
        was_running_on_gpu = bool(self._pipe) and self.device_id is not None
        super()._stop()
        # The runner does this too, but the garbage collector may have closed that before this.
        if was_running_on_gpu:
            release_gpu_memory(self.device_id)


class _LentOutput:
    """Stands in for a GPU output and for its tensor, as far as `DALIGenericIterator` uses them.

    It gives PyTorch the memory through our own DLPack. To free a tensor that came through DALI's
    DLPack, DALI waits for the whole device.
    """

    def __init__(self, output: Any, borrower: Borrower) -> None:
        tensor = output.as_tensor()
        self.dtype = tensor.dtype
        self._num_samples = len(output)
        self._shape = tensor.shape()
        exporter = AsDlpack(Loan(tensor, borrower), borrower.gpu)
        self.__dlpack__ = exporter.__dlpack__
        self.__dlpack_device__ = exporter.__dlpack_device__

    def __len__(self) -> int:
        return self._num_samples

    def as_tensor(self) -> "_LentOutput":
        return self

    def shape(self) -> Any:
        return self._shape


def _find_torch_iterator(frame: FrameType | None) -> Any:
    """Return PyTorch's `DALIGenericIterator` if this frame is its `__next__`, and otherwise None.

    A subclass's own `__next__` does not count, since it may need more than a `_LentOutput` has.
    """
    plugin = sys.modules.get("nvidia.dali.plugin.pytorch")
    if plugin is None or frame is None:
        return None
    if frame.f_code is not plugin.DALIGenericIterator.__next__.__code__:
        return None
    return frame.f_locals["self"]


def _get_torch_borrower(gpu: int) -> Borrower:
    """The one `Borrower` for a GPU, which keeps dropped batches until PyTorch is done with them."""
    from dali_cosmo._torch_streams import get_borrower  # only for programs that use PyTorch

    return get_borrower(gpu)
