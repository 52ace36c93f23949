"""`pipeline()`: a DALI pipeline for the user's own iterator."""

from typing import TYPE_CHECKING

from nvidia.dali import Pipeline

from dali_cosmo._arrays import Array
from dali_cosmo._loader.assembly import Assembly
from dali_cosmo._loader.options import Keywords
from dali_cosmo._plan.plan import Cursor
from dali_cosmo._spec.spec import SpecLike

if TYPE_CHECKING:
    from typing_extensions import Unpack


class _Epochs:
    """Ends a pass after each epoch, while the feed reads on into the next."""

    def __init__(self, assembly: Assembly) -> None:
        self._assembly = assembly  # so it lives as long as the pipeline
        self._stream = assembly.stream(assembly.plan.cursors(Cursor(0, 0)))
        self._steps_left = assembly.plan.steps_from(0)

    def next_arrays(self) -> dict[str, Array]:
        if not self._steps_left:
            self._steps_left = self._assembly.plan.steps_from(0)
            raise StopIteration
        arrays = self._stream.next_arrays()
        self._steps_left -= 1
        return arrays


def pipeline(spec: SpecLike, batch_size: int, **options: "Unpack[Keywords]") -> Pipeline:
    """A pipeline whose outputs are `outputs`, or else the fields and then the labels.

    Each full pass is one epoch. Use it as `DALIGenericIterator(pipe, names, auto_reset=True)`.
    """
    assembly = Assembly(spec, batch_size, options)
    return assembly.pipeline(_Epochs(assembly).next_arrays, Cursor(0, 0))
