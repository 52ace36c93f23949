"""The seam for engines. A new engine is one subclass, and a line in `engines.py`."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol

from dali_cosmo._arrays import Array, ArraySpec
from dali_cosmo._catalog.catalog import Catalog
from dali_cosmo._catalog.fields.field import Field
from dali_cosmo._read.cutouts import CutoutReader, RowErrors
from dali_cosmo._read.planning.tasks import ReadTask
from dali_cosmo._read.reader import Reader
from dali_cosmo._sampling.plan import Draws

Arrays = Mapping[str, Array]  # a batch's, by the names of their slots


class EngineOptions(NamedTuple):
    batch_size: int
    is_training: bool = True
    is_on_gpu: bool = False


class Writer(Protocol):
    """Fills some of a batch's arrays from one cutout. Any thread may use it."""

    cutouts: CutoutReader
    array_specs: list[ArraySpec]
    working_bytes: int  # the most that it takes on one thread

    def write(self, own: ReadTask, draws: Draws, arrays: Arrays) -> RowErrors:
        """Write the share of one of `cutouts.slices(draws)`."""


class Engine(ABC):
    """A description, which holds no thread, file or device."""

    name: ClassVar[str]
    needs_dali: ClassVar[bool] = False

    def __init__(self, catalog: Catalog, fields: Sequence[Field], task: EngineOptions) -> None:
        self.catalog, self.fields, self.task = catalog, fields, task
        self.array_specs: list[ArraySpec] = []  # for `steer`

    @abstractmethod
    def writers(self, reader: Reader) -> list[Writer]:
        """The host's work. Between them they have a slot for each field."""

    def write_arguments(self, arrays: Arrays, draws: Draws) -> None:  # noqa: B027
        """Write the small arrays that `finish` needs."""

    def add_operators(
        self, inputs: Mapping[str, Any], on_host: Mapping[str, Any]
    ) -> dict[str, Any]:
        """DALI's work: a node for each field that the writers leave unfinished."""
        return {}
