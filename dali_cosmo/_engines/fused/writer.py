"""Has the read kernel finish each patch, for the fields that share one cutout."""

import collections
from collections.abc import Sequence

import numpy as np

from dali_cosmo._arrays import address_of, aligned_bytes, integers
from dali_cosmo._catalog.catalog import Catalog, main_dataset_of
from dali_cosmo._catalog.field import Field
from dali_cosmo._catalog.overflow import overflow_in
from dali_cosmo._engines.engine import Arrays
from dali_cosmo._engines.fused.kernel import finish_patch, run_stage
from dali_cosmo._engines.fused.recipes import Recipes
from dali_cosmo._engines.fused.records import MOST_RUNS, Job, Lines, Stage, strip_bytes
from dali_cosmo._errors import DataError
from dali_cosmo._plan.plan import Draws
from dali_cosmo._read.cutouts import CutoutReader, Errors
from dali_cosmo._read.reader import Destination, Reader
from dali_cosmo._read.slices import PatchRule, Slice

_LEAST_OUTPUT_RUN = 512  # bytes


class FinishingWriter:
    def __init__(
        self, recipes: Sequence[Recipes], catalog: Catalog, reader: Reader, batch_size: int
    ) -> None:
        self._recipes, self._catalog, self._reader = recipes, catalog, reader
        fields, cutout = [each.field for each in recipes], recipes[0].field.cutout
        thinnest = {name: max(_thinnest(field, name) for field in fields) for name in cutout.axes}
        rule = PatchRule(True, thinnest, is_whole=fields[0].divides_by_mean)
        self.cutouts = CutoutReader(cutout, catalog, reader, batch_size, rule)
        self.slots, self.working_bytes = [field.slot for field in fields], cutout.nbytes
        self._finish, self._run = finish_patch.address(), run_stage.address()
        self._benches: collections.deque[_Bench] = collections.deque()

    def write(self, own: Slice, draws: Draws, arrays: Arrays) -> Errors:
        try:
            bench = self._benches.pop()
        except IndexError:
            bench = _Bench(self._recipes, self._run)
        suspects = np.zeros((len(self.slots), len(draws.index)), np.int64)
        outs = (arrays[slot.name] for slot in self.slots)
        outputs = integers(  # as in `Output`
            [
                (recipes.address, address_of(out), out.strides[0], address_of(flags))
                for recipes, out, flags in zip(self._recipes, outs, suspects, strict=True)
            ]
        )
        bench.words[:2] = address_of(outputs), address_of(draws.symmetry)
        buffer, itemsize = bench.buffer(own.largest_bundle), self.cutouts.cutout.dtype.itemsize
        to = Destination(False, self._finish, bench.job, buffer, itemsize)
        errors = self.cutouts.read(own, draws, to)
        self._benches.append(bench)
        for at, row in np.argwhere(suspects).tolist() if suspects.any() else ():
            if row not in errors and (error := self._overflow(self._recipes[at], draws, row)):
                errors[row] = error
        return errors

    def _overflow(self, recipes: Recipes, draws: Draws, row: int) -> DataError | None:
        """Look exactly at a sample in which the kernel met a value outside its safe range."""
        catalog = self._catalog
        field = catalog.fields[recipes.field.name].with_axes(recipes.delivered_axes)
        cutouts = CutoutReader(field.cutout, catalog, self._reader)
        try:
            values = cutouts.one(Draws.one(draws.index[row], draws.corner[row]))
        except DataError as error:
            return error
        cause = overflow_in(values, field, field.geometry.symmetries[draws.symmetry[row]])
        where = catalog.locate(draws.index[row], main_dataset_of([field]))
        return DataError(f"{where}: {cause}") if cause else None


class _Bench:
    """One thread's working memory."""

    def __init__(self, recipes: Sequence[Recipes], run: int) -> None:
        cutout = recipes[0].field.cutout
        strip = max(strip_bytes(len(r.field.picks), cutout.dtype.itemsize) for r in recipes)
        factors = np.zeros(2 * max(len(each.field.steps) for each in recipes) + 1)
        runs = np.zeros(MOST_RUNS + 1, np.int64)
        lines = Lines.holding(factors=address_of(factors), runs=address_of(runs))
        self._kept = {"lines": lines, "stage": Stage.holding(), "strip": aligned_bytes(strip)}
        job = Job.holding(
            **{name: address_of(array) for name, array in self._kept.items()},
            num_outputs=len(recipes),
            itemsize=cutout.dtype.itemsize,
            run=run,
        )
        self._kept |= {"factors": factors, "runs": runs}
        self.words, self.job = job.view(np.int64), address_of(job)
        self._buffer, self._address = np.empty(0, np.uint8), 0

    def buffer(self, size: int) -> int:
        if len(self._buffer) < size:
            self._buffer = aligned_bytes(size)
            self._address = address_of(self._buffer)
        return self._address


def _thinnest(field: Field, name: str) -> int:
    """The fewest cells of a patch on this axis; a thinner one would scatter the output's writes."""
    names, fastest = field.geometry.names, field.layout.replace("c", "")[-1]
    feeding = {fastest}
    if fastest in names:
        feeding = {names[each.sources[names.index(fastest)]] for each in field.geometry.symmetries}
    cell = field.dtype.itemsize * (len(field.picks) if field.layout.endswith("c") else 1)
    return 16 * -(-_LEAST_OUTPUT_RUN // (16 * cell)) if name in feeding else 1
