"""Has the read kernel finish each patch, for the fields that share one cutout."""

import collections
from collections.abc import Sequence

from dali_cosmo._catalog.catalog import Catalog, main_dataset_of
from dali_cosmo._catalog.checks.overflow import overflow_in
from dali_cosmo._catalog.fields.field import Field
from dali_cosmo._engines.engine import Arrays
from dali_cosmo._engines.fused.kernel import transform_patch
from dali_cosmo._engines.fused.recipes import Recipes
from dali_cosmo._engines.fused.strips import run_stage
from dali_cosmo._engines.fused.workspace import Workspace
from dali_cosmo._errors import DataError
from dali_cosmo._read.cutouts import CutoutReader, RowErrors
from dali_cosmo._read.planning.patches import PatchRule
from dali_cosmo._read.planning.tasks import ReadTask
from dali_cosmo._read.reader import Destination, Reader
from dali_cosmo._sampling.plan import Draws

_LEAST_OUTPUT_RUN = 512  # bytes


class TransformingWriter:
    def __init__(
        self, recipes: Sequence[Recipes], catalog: Catalog, reader: Reader, batch_size: int
    ) -> None:
        self._recipes, self._catalog, self._reader = recipes, catalog, reader
        fields, cutout = [each.field for each in recipes], recipes[0].field.cutout
        thinnest = {name: max(_thinnest(field, name) for field in fields) for name in cutout.axes}
        rule = PatchRule(True, thinnest, is_whole=fields[0].divides_by_mean)
        self.cutouts = CutoutReader(cutout, catalog, reader, batch_size, rule)
        self.array_specs, self.working_bytes = [field.array_spec for field in fields], cutout.nbytes
        self._finish, self._run = transform_patch.address(), run_stage.address()
        self._batch_size = batch_size
        self._cell = cutout.dtype.itemsize, cutout.stored.table_axis["c"]
        self._benches: collections.deque[Workspace] = collections.deque()

    def write(self, own: ReadTask, draws: Draws, arrays: Arrays) -> RowErrors:
        try:
            bench = self._benches.pop()
        except IndexError:
            bench = Workspace(self._recipes, self._run, self._batch_size)
        bench.aim(draws, [arrays[array_spec.name] for array_spec in self.array_specs])
        to = Destination(
            False, self._finish, bench.job, bench.buffer(own.largest_group_bytes), *self._cell
        )
        errors = self.cutouts.read(own, draws, to)
        suspects = bench.take_suspects()
        self._benches.append(bench)
        for at, row in suspects:
            for field in self._recipes[at].watched:
                if row not in errors and (error := self._overflow(field, draws, row)):
                    errors[row] = error
        return errors

    def _overflow(self, watched: Field, draws: Draws, row: int) -> DataError | None:
        """Look exactly at a sample in which the kernel met a value outside its safe range."""
        catalog = self._catalog
        field = catalog.fields[watched.name].with_axes(watched.geometry.axes)  # its own cutout
        cutouts = CutoutReader(field.cutout, catalog, self._reader)
        try:
            values = cutouts.one(
                Draws.one(draws.index[row], draws.corner[row], draws.symmetry[row])
            )
        except DataError as error:
            return error
        cause = overflow_in(values, field, field.geometry.symmetries[draws.symmetry[row]])
        where = catalog.locate(draws.index[row], main_dataset_of([field]))
        return DataError(f"{where}: {cause}") if cause else None


def _thinnest(field: Field, name: str) -> int:
    """The fewest cells of a patch on this axis; a thinner one would scatter the output's writes."""
    names, fastest = field.geometry.names, field.layout.replace("c", "")[-1]
    feeding = {fastest}
    if fastest in names:
        feeding = {names[each.order[names.index(fastest)]] for each in field.geometry.symmetries}
    cell = field.dtype.itemsize * (len(field.picks) if field.layout.endswith("c") else 1)
    return 16 * -(-_LEAST_OUTPUT_RUN // (16 * cell)) if name in feeding else 1
