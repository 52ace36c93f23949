"""`pipeline()`: a DALI pipeline for the user's own iterator."""

from typing import TYPE_CHECKING

from nvidia.dali import Pipeline

from dali_cosmo._feed.feed import Batch
from dali_cosmo._loading.assembly import Assembly
from dali_cosmo._loading.options import Keywords
from dali_cosmo._loading.source import Source
from dali_cosmo._plan.plan import Cursor
from dali_cosmo._spec.spec import SpecLike

if TYPE_CHECKING:
    from typing_extensions import Unpack


class EpochSource(Source):
    """Ends a pass after each epoch, while the feed reads on into the next."""

    def __init__(self, assembly: Assembly) -> None:
        super().__init__(assembly.graph, assembly.stream(assembly.plan.cursors(Cursor(0, 0))))
        self._assembly = assembly  # so it lives as long as the pipeline
        self._steps_left = assembly.plan.steps_from(0)

    def next_batch(self) -> Batch:
        if not self._steps_left:
            self._steps_left = self._assembly.plan.steps_from(0)
            raise StopIteration
        batch = super().next_batch()
        self._steps_left -= 1
        return batch


def pipeline(spec: SpecLike, batch_size: int, **options: "Unpack[Keywords]") -> Pipeline:
    """A pipeline whose outputs are `outputs`, or else the fields and then the labels.

    Each full pass is one epoch. Use it as `DALIGenericIterator(pipe, names, auto_reset=True)`.
    """
    return EpochSource(Assembly(spec, batch_size, options)).build_pipeline()
