"""What a batch holds: each field as its engine writes it, then the labels and the draws."""

import functools
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from dali_cosmo._arrays import Array, Slot, integers
from dali_cosmo._catalog.catalog import Catalog
from dali_cosmo._engines.engine import Engine
from dali_cosmo._graph.noise import NOISE
from dali_cosmo._plan.plan import Cursor, Draws
from dali_cosmo._read.reader import Reader

Column = Callable[[Draws], Array]


def output_slots(catalog: Catalog) -> dict[str, Slot]:
    """Everything that a batch can hold, as it is delivered."""
    rank, whole = len(catalog.geometry.space), np.dtype(np.int64)
    slots = [
        *(field.slot for field in catalog.fields.values()),
        *(table.slot(name) for name, table in catalog.labels.items()),
        Slot("index", (), whole),
        Slot("valid", (), np.dtype(bool)),
        Slot("origin", (rank,), whole),
        Slot("symmetry", (rank, rank), whole),
    ]
    return {slot.name: slot for slot in slots}


class Contents:
    def __init__(
        self,
        catalog: Catalog,
        inputs: Sequence[Slot],
        engine: Engine,
        reader: Reader,
        noise_at: Callable[[Cursor], Array],
    ) -> None:
        self._noise_at = noise_at if NOISE in inputs else None
        self.catalog, self.writers, self._engine = catalog, engine.writers(reader), engine
        self.bytes_per_row = sum(each.cutouts.cutout.bytes_read for each in self.writers)
        small = [slot for slot in inputs if slot.name not in catalog.fields]
        self.small_slots = [*small, *engine.slots]
        self.slots = [*(slot for each in self.writers for slot in each.slots), *self.small_slots]
        matrices = integers([symmetry.matrix for symmetry in catalog.geometry.symmetries])
        columns: dict[str, Column] = {
            "index": lambda draws: draws.index,
            "valid": lambda draws: draws.valid,
            "origin": functools.partial(_origin, catalog),
            "symmetry": lambda draws: matrices[draws.symmetry],
            **{name: functools.partial(_label, catalog, name) for name in catalog.labels},
        }
        self._columns = {slot.name: columns[slot.name] for slot in small if slot != NOISE}

    def write_small(self, arrays: Mapping[str, Array], draws: Draws, cursor: Cursor) -> None:
        """Write all but the fields: the labels, the draws and what steers the engine."""
        for name, column in self._columns.items():
            arrays[name][...] = column(draws)
        if self._noise_at:
            arrays[NOISE.name][...] = self._noise_at(cursor)
        self._engine.steer(arrays, draws)


def _origin(catalog: Catalog, draws: Draws) -> Array:
    cells = catalog.corners_of(draws.index, draws.corner).cells
    return np.transpose([cells[name] for name in catalog.geometry.names])


def _label(catalog: Catalog, name: str, draws: Draws) -> Array:
    values = catalog.label(name, draws.index)
    if name in draws.dropped:
        values[draws.dropped[name]] = 0
    return values
