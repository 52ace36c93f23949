"""What a batch holds: each field as its engine writes it, then the labels and the draws."""

import functools
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from dali_cosmo._arrays import Array, ArraySpec, integers
from dali_cosmo._catalog.catalog import Catalog
from dali_cosmo._engines.engine import Engine
from dali_cosmo._graph.noise import NOISE
from dali_cosmo._read.reader import Reader
from dali_cosmo._sampling.plan import Cursor, Draws

Column = Callable[[Draws], Array]


def output_specs(catalog: Catalog) -> dict[str, ArraySpec]:
    """Everything that a batch can hold, as it is delivered."""
    rank, whole = len(catalog.geometry.space), np.dtype(np.int64)
    array_specs = [
        *(field.array_spec for field in catalog.fields.values()),
        *(table.array_spec(name) for name, table in catalog.labels.items()),
        ArraySpec("index", (), whole),
        ArraySpec("valid", (), np.dtype(bool)),
        ArraySpec("origin", (rank,), whole),
        ArraySpec("symmetry", (rank, rank), whole),
    ]
    return {array_spec.name: array_spec for array_spec in array_specs}


class BatchContents:
    def __init__(
        self,
        catalog: Catalog,
        inputs: Sequence[ArraySpec],
        engine: Engine,
        reader: Reader,
        noise_at: Callable[[Cursor], Array],
    ) -> None:
        self._noise_at = noise_at if NOISE in inputs else None
        self.catalog, self.writers, self._engine = catalog, engine.writers(reader), engine
        self.bytes_per_row = sum(each.cutouts.cutout.bytes_read for each in self.writers)
        small = [array_spec for array_spec in inputs if array_spec.name not in catalog.fields]
        self.small_specs = [*small, *engine.array_specs]
        self.array_specs = [
            *(array_spec for each in self.writers for array_spec in each.array_specs),
            *self.small_specs,
        ]
        matrices = integers([symmetry.matrix for symmetry in catalog.geometry.symmetries])
        columns: dict[str, Column] = {
            "index": lambda draws: draws.index,
            "valid": lambda draws: draws.valid,
            "origin": functools.partial(_origin, catalog),
            "symmetry": lambda draws: matrices[draws.symmetry],
            **{name: functools.partial(_label, catalog, name) for name in catalog.labels},
        }
        self._columns = {
            array_spec.name: columns[array_spec.name] for array_spec in small if array_spec != NOISE
        }

    def write_small(self, arrays: Mapping[str, Array], draws: Draws, cursor: Cursor) -> None:
        """Write all but the fields: the labels, the draws and what steers the engine."""
        for name, column in self._columns.items():
            arrays[name][...] = column(draws)
        if self._noise_at:
            arrays[NOISE.name][...] = self._noise_at(cursor)
        self._engine.write_arguments(arrays, draws)


def _origin(catalog: Catalog, draws: Draws) -> Array:
    cells = catalog.corners_of(draws.index, draws.corner).cells
    return np.transpose([cells[name] for name in catalog.geometry.names])


def _label(catalog: Catalog, name: str, draws: Draws) -> Array:
    values = catalog.label(name, draws.index)
    if name in draws.dropped:
        values[draws.dropped[name]] = 0
    return values
