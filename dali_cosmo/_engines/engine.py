"""The interface of an engine. A new engine is a subclass of `Engine`, and a line in `registry.py`.

An engine divides the work on a batch between the host and DALI:

    files --> its writers, on the reading threads --> the batch's arrays --> its DALI operators
                              `write_arguments` --> small arrays ----------^
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol

from dali_cosmo._arrays import Array, ArraySpec
from dali_cosmo._catalog.catalog import Catalog
from dali_cosmo._catalog.fields.cutout import Cutout
from dali_cosmo._catalog.fields.field import Field
from dali_cosmo._errors import DataError
from dali_cosmo._read.cutouts import CutoutReader, RowErrors, RowViews
from dali_cosmo._read.planning.tasks import ReadTask
from dali_cosmo._read.reader import Reader
from dali_cosmo._sampling.plan import Draws

Arrays = Mapping[str, Array]  # a batch's arrays on the host, by the names in their `ArraySpec`s
Node = Any  # a `DataNode` in DALI's graph
Nodes = Mapping[str, Node]  # a batch's arrays in the graph, by the same names


class EngineOptions(NamedTuple):
    """What an engine needs to know of the loader that it works for."""

    batch_size: int
    applies_symmetries: bool = True
    is_on_gpu: bool = False
    views: RowViews = RowViews()

    @property
    def reads_every_row(self) -> bool:
        """If not, a plain copy will not do: the fused engine's kernels make a cutout's views."""
        return self.views.rows_per_read == 1


class Writer(Protocol):
    """Fills some of a batch's arrays from one cutout for each sample. Thread-safe.

    A field that the host transforms has a `TransformingWriter` (`fused/writer.py`). One that it
    only copies has a `CopyingWriter`.
    """

    cutout_reader: CutoutReader  # reads those cutouts, and splits a batch into read tasks
    array_specs: list[ArraySpec]  # of the arrays that it fills
    working_bytes: int  # the most memory that it takes on one thread

    def write(self, task: ReadTask, draws: Draws, arrays: Arrays, /) -> RowErrors:
        """Do one of `cutout_reader.make_tasks(draws)`. Returns the failed rows' errors."""


def write_alone(writers: Sequence[Writer], draws: Draws, arrays: Arrays) -> DataError | None:
    """Write a few rows on the calling thread. Stops at the first error, and returns it."""
    for writer in writers:
        for task in writer.cutout_reader.make_tasks(draws):
            row_errors = writer.write(task, draws, arrays)
            if row_errors:
                return next(iter(row_errors.values()))
    return None


class Engine(ABC):
    """Describes how a batch's fields are made. It holds no thread, file or device, and pickles."""

    name: ClassVar[str]  # as the loader's option `engine` takes it
    needs_dali: ClassVar[bool] = False  # whether it has operators, even on a CPU

    def __init__(self, catalog: Catalog, fields: Sequence[Field], options: EngineOptions) -> None:
        self.catalog = catalog
        self.fields = fields
        self.options = options
        self.argument_specs: list[ArraySpec] = []  # of the arrays that `write_arguments` fills

    @abstractmethod
    def make_writers(self, reader: Reader) -> list[Writer]:
        """Make the writers that do the host's share of the work on all fields."""

    def make_cutout_reader(self, cutout: Cutout, reader: Reader) -> CutoutReader:
        """Make what reads a cutout for a writer that only copies."""
        options = self.options
        return CutoutReader(cutout, self.catalog, reader, options.batch_size, views=options.views)

    def write_arguments(self, arrays: Arrays, draws: Draws) -> None:  # noqa: B027
        """Fill the small arrays that tell the operators what was drawn for each sample."""

    def add_operators(self, inputs: Nodes, on_host: Nodes) -> dict[str, Node]:
        """Add DALI's share to its graph, and return a node for each field that it transforms.

        `inputs` has the batch's arrays on the pipeline's device. `on_host` has the small ones on
        the CPU, where DALI wants an operator's named arguments.
        """
        return {}
