"""What a batch holds: each field as its engine writes it, then the labels and the draws."""

import functools
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from dali_cosmo._arrays import Array, Slot, integers
from dali_cosmo._catalog.catalog import Catalog
from dali_cosmo._catalog.field import Field
from dali_cosmo._graph.operators import OperatorField
from dali_cosmo._host.fused import FusedField, SortedWindows
from dali_cosmo._plan.plan import Draws
from dali_cosmo._read.reader import Reader
from dali_cosmo._read.windows import Windows

Column = Callable[[Draws], Array]


def output_slots(catalog: Catalog) -> dict[str, Slot]:
    """Everything that a batch can hold, as it is delivered."""
    rank, whole = len(catalog.geometry.axes), np.dtype(np.int64)
    slots = [
        *(Slot(name, field.shape, field.dtype) for name, field in catalog.fields.items()),
        *(Slot(name, t.values.shape[1:], t.values.dtype) for name, t in catalog.labels.items()),
        Slot("index", (), whole),
        Slot("valid", (), np.dtype(bool)),
        Slot("origin", (rank,), whole),
        Slot("symmetry", (rank, rank), whole),
    ]
    return {slot.name: slot for slot in slots}


def windows_for(
    field: Field, operators: OperatorField | None, catalog: Catalog, reader: Reader, batch_size: int
) -> Windows:
    """What writes the field: finished samples, or stored windows for these operators."""
    if operators is None:
        return FusedField(field, catalog, reader, batch_size)
    if operators.read.sorts_interleaved_channels:
        return SortedWindows(operators.read, catalog, reader, batch_size)
    return Windows(operators.copied, catalog, reader, batch_size)


class Contents:
    def __init__(
        self,
        catalog: Catalog,
        names: Sequence[str],
        fields: Sequence[Windows],
        operators: Mapping[str, OperatorField],
    ) -> None:
        self.catalog, self.fields, self._operators = catalog, fields, operators.values()
        self.bytes_per_row = sum(each.field.window_bytes for each in fields)
        known = output_slots(catalog)
        small = [known[name] for name in names if name not in catalog.fields]
        self.slots = [Slot(each.field.name, each.shape, each.dtype) for each in fields]
        self.slots += [*small, *(slot for each in self._operators for slot in each.slots)]
        starts, steps = integers([(a.cells.start, a.cells.step) for a in catalog.geometry.axes]).T
        matrices = integers([symmetry.matrix for symmetry in catalog.geometry.symmetries])
        columns: dict[str, Column] = {
            "index": lambda draws: draws.index,
            "valid": lambda draws: draws.valid,
            "origin": lambda draws: starts + draws.corner * steps,
            "symmetry": lambda draws: matrices[draws.symmetry],
            **{name: functools.partial(_label, catalog, name) for name in catalog.labels},
        }
        self._columns = {slot.name: columns[slot.name] for slot in small}

    def write_small(self, arrays: Mapping[str, Array], draws: Draws) -> None:
        """All but the fields."""
        for name, column in self._columns.items():
            arrays[name][...] = column(draws)
        for operators in self._operators:
            operators.steer(arrays, draws)


def _label(catalog: Catalog, name: str, draws: Draws) -> Array:
    values = catalog.labels[name].values[draws.index]
    if name in draws.dropped:
        values[draws.dropped[name]] = 0
    return values
