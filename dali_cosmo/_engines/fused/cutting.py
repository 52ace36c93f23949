"""For a slab of a field that is divided by its mean: finishes the whole crop, and cuts it."""

import numpy as np

from dali_cosmo._catalog.field import Field
from dali_cosmo._engines.engine import Arrays, Writer
from dali_cosmo._plan.plan import Draws
from dali_cosmo._read.cutouts import Errors
from dali_cosmo._read.slices import Slice


def cut_if_needed(writer: Writer, field: Field) -> Writer:
    """`writer` writes `field.before_cut()`."""
    return writer if field.before_cut() is field else _CuttingWriter(writer, field)


class _CuttingWriter:
    def __init__(self, whole: Writer, field: Field) -> None:
        assert field.band
        self._whole, (axis, cells) = whole, field.band
        self._part = (slice(None),) * field.layout.index(axis) + (slice(cells.start, cells.stop),)
        self.cutouts, self.slots = whole.cutouts, [field.slot]
        self.working_bytes = whole.working_bytes + whole.slots[0].nbytes

    def write(self, own: Slice, draws: Draws, arrays: Arrays) -> Errors:
        [(name, shape, dtype)] = self._whole.slots
        crops = np.empty((len(draws.index), *shape), dtype)  # rows never written take no memory
        # After a shared check of the files, one slice may read the rows of others again.
        errors = self._whole.write(own._replace(last_check=None), draws, {name: crops})
        for row in set(own.boxes["row"].tolist()):
            arrays[name][row] = crops[row][self._part]
        return errors
