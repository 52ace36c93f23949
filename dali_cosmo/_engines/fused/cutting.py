"""For a slab of a field that is divided by its mean: finishes the whole crop, and cuts it."""

import numpy as np

from dali_cosmo._catalog.fields.field import Field
from dali_cosmo._engines.engine import Arrays, Writer
from dali_cosmo._read.cutouts import RowErrors
from dali_cosmo._read.planning.tasks import ReadTask
from dali_cosmo._sampling.plan import Draws


def cut_if_needed(writer: Writer, field: Field) -> Writer:
    """`writer` writes `field.before_cut()`."""
    return writer if field.before_cut() is field else _CuttingWriter(writer, field)


class _CuttingWriter:
    def __init__(self, whole: Writer, field: Field) -> None:
        assert field.band
        self._whole, (axis, cells) = whole, field.band
        self._part = (slice(None),) * field.layout.index(axis) + (slice(cells.start, cells.stop),)
        self.cutouts, self.array_specs = whole.cutouts, [field.array_spec]
        self.working_bytes = whole.working_bytes + whole.array_specs[0].nbytes

    def write(self, own: ReadTask, draws: Draws, arrays: Arrays) -> RowErrors:
        [(name, shape, dtype)] = self._whole.array_specs
        crops = np.empty((len(draws.index), *shape), dtype)  # rows never written take no memory
        # After a shared check of the files, one slice may read the rows of others again.
        errors = self._whole.write(own._replace(last_check=None), draws, {name: crops})
        for row in set(own.hyperslabs["row"].tolist()):
            arrays[name][row] = crops[row][self._part]
        return errors
