"""The "fused" engine, which reads and transforms in one go. Here it chooses each field's writer."""

from collections.abc import Sequence

from dali_cosmo._catalog.catalog import Catalog
from dali_cosmo._catalog.fields.field import Field
from dali_cosmo._catalog.fields.overlap import share_cutouts
from dali_cosmo._engines.copying import CopyingWriter
from dali_cosmo._engines.engine import Engine, EngineOptions, Writer
from dali_cosmo._engines.fused.recipes import make_transform_recipes
from dali_cosmo._engines.fused.writer import TransformingWriter
from dali_cosmo._engines.packed import make_packing_table
from dali_cosmo._engines.slabs import cut_slab_if_needed
from dali_cosmo._engines.swapped import read_swapped_if_possible
from dali_cosmo._read.reader import Reader


class FusedEngine(Engine):
    """Does all the work on the reading threads, so that DALI has none. The default on a CPU."""

    name = "fused"

    def __init__(self, catalog: Catalog, fields: Sequence[Field], options: EngineOptions) -> None:
        super().__init__(catalog, fields, options)
        self._packing_tables = {field.name: make_packing_table(field, catalog) for field in fields}

    def make_writers(self, reader: Reader) -> list[Writer]:
        """Make a writer for each set of fields that need the same stored cells."""
        fields_as_read = []
        for field in self.fields:
            packing_table = self._packing_tables[field.name]
            if packing_table:
                fields_as_read.append(packing_table.read_as_stored(field))
            else:
                fields_as_read.append(field)
        field_sets = share_cutouts(fields_as_read, self.catalog)
        return [self._make_writer(fields, reader) for fields in field_sets]

    def _make_writer(self, fields: Sequence[Field], reader: Reader) -> Writer:
        """Make the writer for fields that share one cutout: what is read for a sample."""
        fields = [read_swapped_if_possible(field, self.catalog) for field in fields]
        first = fields[0]
        if len(fields) == 1 and _is_delivered_as_read(first) and self.options.reads_every_row:
            return CopyingWriter(first.array_spec, self.make_cutout_reader(first.cutout, reader))
        field_recipes = []
        for field in fields:
            packing_table = self._packing_tables[field.name]
            field_recipes.append(make_transform_recipes(field.before_slab_cut(), packing_table))
        writer = TransformingWriter(field_recipes, self.catalog, reader, self.options)
        return cut_slab_if_needed(writer, first)


def _is_delivered_as_read(field: Field) -> bool:
    """Whether each of a field's samples has the very bytes of its cutout."""
    cutout = field.cutout
    return (
        not field.steps
        and len(field.geometry.symmetries) == 1  # only the identity
        and field.dtype == cutout.dtype
        and not cutout.is_swapped
        and field.cutout_channels == tuple(range(len(cutout.channels)))
        and _squeeze(field.layout, field) == _squeeze(cutout.axis_order, field)
    )


def _squeeze(axes: str, field: Field) -> list[str]:
    """These axes without those of length 1, whose position makes no difference to the bytes."""
    lengths = field.sizes(axes)
    return [axis for axis, length in zip(axes, lengths, strict=True) if length > 1]
