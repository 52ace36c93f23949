"""The "fused" engine."""

from collections.abc import Sequence

from dali_cosmo._catalog.catalog import Catalog
from dali_cosmo._catalog.field import Field
from dali_cosmo._catalog.overlap import overlapping
from dali_cosmo._engines.copying import CopyingWriter
from dali_cosmo._engines.engine import Engine, Writer
from dali_cosmo._engines.fused.recipes import to_finish
from dali_cosmo._engines.fused.writer import FinishingWriter
from dali_cosmo._read.cutouts import CutoutReader
from dali_cosmo._read.reader import Reader


class FusedEngine(Engine):
    name = "fused"

    def writers(self, catalog: Catalog, reader: Reader) -> list[Writer]:
        sets = overlapping(self.fields, catalog)
        return [self._writer(fields, catalog, reader) for fields in sets]

    def _writer(self, fields: Sequence[Field], catalog: Catalog, reader: Reader) -> Writer:
        (first, *others), rows = fields, self.task.batch_size
        if not others and _is_as_stored(first):
            return CopyingWriter(first.slot, CutoutReader(first.cutout, catalog, reader, rows))
        return FinishingWriter(list(map(to_finish, fields)), catalog, reader, rows)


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
