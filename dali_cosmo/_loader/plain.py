"""`pipeline()`: a DALI pipeline for the user's own iterator."""

from typing import TYPE_CHECKING

from nvidia.dali import Pipeline

from dali_cosmo._arrays import Array
from dali_cosmo._loader.blueprint import draw_up
from dali_cosmo._loader.options import Keywords
from dali_cosmo._loader.runner import Runner
from dali_cosmo._plan.plan import Cursor
from dali_cosmo._spec.spec import SpecLike

if TYPE_CHECKING:
    from typing_extensions import Unpack


class _Epochs:
    """Ends a pass after each epoch, while the feed reads on into the next."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner  # so it lives as long as the pipeline
        self._stream, self._steps_left = runner.stream(), runner.blueprint.plan.steps_from(0)

    def next_arrays(self) -> dict[str, Array]:
        if not self._steps_left:
            self._steps_left = self._runner.blueprint.plan.steps_from(0)
            raise StopIteration
        arrays = self._stream.next_arrays()
        self._steps_left -= 1
        return arrays


def pipeline(spec: SpecLike, batch_size: int, **options: "Unpack[Keywords]") -> Pipeline:
    """A pipeline whose outputs are `outputs`, or else the fields and then the labels.

    Each full pass is one epoch. Use it as `DALIGenericIterator(pipe, names, auto_reset=True)`.
    """
    runner = Runner(draw_up(spec, batch_size, options))
    return runner.pipeline(_Epochs(runner).next_arrays, Cursor(0, 0))
