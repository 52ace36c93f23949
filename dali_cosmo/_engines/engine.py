"""The seam for engines. A new engine is one subclass, and a line in `engines.py`."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol

from dali_cosmo._arrays import Array, Slot
from dali_cosmo._catalog.catalog import Catalog
from dali_cosmo._catalog.field import Field
from dali_cosmo._plan.plan import Draws
from dali_cosmo._read.cutouts import CutoutReader, Errors
from dali_cosmo._read.reader import Reader
from dali_cosmo._read.slices import Slice

Arrays = Mapping[str, Array]  # a batch's, by the names of their slots


class Task(NamedTuple):
    batch_size: int
    is_training: bool = True
    is_on_gpu: bool = False


class Writer(Protocol):
    """Fills some of a batch's arrays from one cutout. Any thread may use it."""

    cutouts: CutoutReader
    slots: list[Slot]
    working_bytes: int  # the most that it takes on one thread

    def write(self, own: Slice, draws: Draws, arrays: Arrays) -> Errors:
        """Write the share of one of `cutouts.slices(draws)`."""


class Engine(ABC):
    """A description, which holds no thread, file or device."""

    name: ClassVar[str]
    needs_dali: ClassVar[bool] = False

    def __init__(self, catalog: Catalog, fields: Sequence[Field], task: Task) -> None:
        self.catalog, self.fields, self.task = catalog, fields, task
        self.slots: list[Slot] = []  # for `steer`

    @abstractmethod
    def writers(self, reader: Reader) -> list[Writer]:
        """The host's work. Between them they have a slot for each field."""

    def steer(self, arrays: Arrays, draws: Draws) -> None:  # noqa: B027
        """Write the small arrays that `finish` needs."""

    def finish(self, inputs: Mapping[str, Any], on_host: Mapping[str, Any]) -> dict[str, Any]:
        """DALI's work: a node for each field that the writers leave unfinished."""
        return {}
