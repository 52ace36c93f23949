"""The writer that has each patch transformed as it is read, and reports values that overflow."""

import collections
import math
from collections.abc import Sequence

from dali_cosmo._catalog.catalog import Catalog, choose_main_dataset
from dali_cosmo._catalog.checks.overflow import describe_overflow
from dali_cosmo._catalog.fields.field import Field
from dali_cosmo._engines.engine import Arrays, EngineOptions
from dali_cosmo._engines.fused.kernel import transform_patch
from dali_cosmo._engines.fused.recipes import FieldRecipes
from dali_cosmo._engines.fused.records import LANES
from dali_cosmo._engines.fused.strips import run_waiting_subpatch
from dali_cosmo._engines.fused.workspace import Workspace
from dali_cosmo._errors import DataError
from dali_cosmo._read.cutouts import CutoutReader, RowErrors
from dali_cosmo._read.planning.patches import PatchRule
from dali_cosmo._read.planning.tasks import ReadTask
from dali_cosmo._read.reader import Destination, Reader
from dali_cosmo._sampling.plan import Draws

_MIN_OUTPUT_RUN_BYTES = 512  # scattered writes that are shorter than this are slow


class TransformingWriter:
    """Writes the fields that share one cutout, by following their recipes. Thread-safe.

    It gives the read kernel the address of `transform_patch`, to call with each patch that it has
    read. So a task is read and transformed in one call, without the GIL.
    """

    def __init__(
        self,
        field_recipes: Sequence[FieldRecipes],
        catalog: Catalog,
        reader: Reader,
        options: EngineOptions,
    ) -> None:
        self._field_recipes = field_recipes
        self._catalog = catalog
        self._reader = reader
        self._options = options

        fields = [recipes.field for recipes in field_recipes]
        cutout = fields[0].cutout
        self.cutout_reader = CutoutReader(
            cutout, catalog, reader, options.batch_size, _make_patch_rule(fields), options.views
        )
        self.array_specs = [field.array_spec for field in fields]
        self.working_bytes = cutout.nbytes
        self._itemsize = cutout.dtype.itemsize
        self._channel_axis = cutout.field_datasets.hyperslab_dimension["c"]

        # Compile both kernels at the start, and not on the thread that reads the first batch.
        self._transform_patch = transform_patch.address()
        run_waiting_subpatch.address()
        self._idle_workspaces: collections.deque[Workspace] = collections.deque()

    def write(self, task: ReadTask, draws: Draws, arrays: Arrays) -> RowErrors:
        """Read and transform one task's patches, and return the errors of the rows that failed."""
        try:
            workspace = self._idle_workspaces.pop()
        except IndexError:
            options = self._options
            workspace = Workspace(
                self._field_recipes, options.batch_size, options.views.rows_per_read
            )
        workspace.set_batch(draws, [arrays[array_spec.name] for array_spec in self.array_specs])
        destination = Destination(
            should_stream=False,
            transform=self._transform_patch,
            job=workspace.job_address,
            buffer=workspace.reserve_patch_buffer(task.largest_group_bytes),
            itemsize=self._itemsize,
            channel_axis=self._channel_axis,
        )
        errors = self.cutout_reader.read(task, draws, destination)
        out_of_range = workspace.take_out_of_range()
        self._idle_workspaces.append(workspace)

        for field_number, row in out_of_range:
            for field in self._field_recipes[field_number].checked_fields:
                if row in errors:
                    break
                error = self._find_overflow(field, draws, row)
                if error:
                    errors[row] = error
        return errors

    def _find_overflow(self, checked: Field, draws: Draws, row: int) -> DataError | None:
        """Read a sample again, and compute it exactly, after a value lay outside the safe range.

        That need not be an overflow: the value may be infinite in the file, for example.
        """
        catalog = self._catalog
        # `checked` may share its cutout with other fields, whereas the catalog's has its own.
        field = catalog.fields[checked.name].with_axes(checked.geometry.axes)
        cutout_reader = CutoutReader(field.cutout, catalog, self._reader)
        index = draws.index[row]
        symmetry_number = draws.symmetry[row]
        sample_draws = Draws.single(index, draws.corner[row], symmetry_number)
        try:
            values = cutout_reader.read_sample(sample_draws)
        except DataError as error:
            return error
        cause = describe_overflow(values, field, field.geometry.symmetries[symmetry_number])
        if not cause:
            return None
        location = catalog.locate(index, choose_main_dataset([field]))
        return DataError(f"{location}: {cause}")


def _make_patch_rule(fields: Sequence[Field]) -> PatchRule:
    """What the kernels need of the patches that these fields' cutout is cut into."""
    min_lengths = {}
    for axis in fields[0].cutout.axes:
        min_lengths[axis] = max(_min_patch_length(field, axis) for field in fields)
    # A mean is taken over one patch, so that must be the whole cutout.
    return PatchRule(is_transformed=True, thinnest=min_lengths, is_whole=fields[0].divides_by_mean)


def _min_patch_length(field: Field, cutout_axis: str) -> int:
    """The fewest cells of a patch on this axis. A thinner one would scatter the output's writes."""
    if cutout_axis not in _sources_of_fastest_axis(field):
        return 1
    cell_bytes = field.dtype.itemsize
    if field.layout.endswith("c"):
        cell_bytes *= len(field.cutout_channels)
    return LANES * math.ceil(_MIN_OUTPUT_RUN_BYTES / (LANES * cell_bytes))


def _sources_of_fastest_axis(field: Field) -> set[str]:
    """The cutout's axes that become the output's fastest, under one symmetry or another."""
    space = field.geometry.space_names
    fastest_axis = field.layout.replace("c", "")[-1]
    if fastest_axis not in space:
        return {fastest_axis}
    position = space.index(fastest_axis)
    return {space[symmetry.order[position]] for symmetry in field.geometry.symmetries}
