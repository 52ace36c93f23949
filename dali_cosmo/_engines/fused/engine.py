"""The "fused" engine."""

from collections.abc import Sequence

from dali_cosmo._catalog.catalog import Catalog
from dali_cosmo._catalog.fields.field import Field
from dali_cosmo._catalog.fields.overlap import overlapping
from dali_cosmo._engines.copying import CopyingWriter
from dali_cosmo._engines.engine import Engine, EngineOptions, Writer
from dali_cosmo._engines.fused.cutting import cut_if_needed
from dali_cosmo._engines.fused.recipes import to_finish
from dali_cosmo._engines.fused.writer import TransformingWriter
from dali_cosmo._engines.packed import packed_of
from dali_cosmo._read.cutouts import CutoutReader
from dali_cosmo._read.reader import Reader


class FusedEngine(Engine):
    name = "fused"

    def __init__(self, catalog: Catalog, fields: Sequence[Field], task: EngineOptions) -> None:
        super().__init__(catalog, fields, task)
        self._packed = {field.name: packed_of(field, catalog) for field in fields}

    def writers(self, reader: Reader) -> list[Writer]:
        read = [own.as_stored(f) if (own := self._packed[f.name]) else f for f in self.fields]
        return [self._writer(fields, reader) for fields in overlapping(read, self.catalog)]

    def _writer(self, fields: Sequence[Field], reader: Reader) -> Writer:
        (first, *others), place = fields, (self.catalog, reader, self.task.batch_size)
        if not others and _is_as_stored(first):
            return CopyingWriter(first.array_spec, CutoutReader(first.cutout, *place))
        recipes = [to_finish(field.before_cut(), self._packed[field.name]) for field in fields]
        return cut_if_needed(TransformingWriter(recipes, *place), first)


def _is_as_stored(field: Field) -> bool:
    def long_axes(axes: str) -> list[str]:
        return [axis for axis, size in zip(axes, field.sizes(axes), strict=True) if size > 1]

    cutout = field.cutout
    return (
        not (field.steps or field.geometry.symmetries[1:])
        and field.dtype == cutout.dtype
        and field.picks == tuple(range(len(cutout.channels)))
        and long_axes(field.layout) == long_axes(cutout.order)
    )
