"""What a batch holds: each field as its engine writes it, then the labels and the draws."""

import functools
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from dali_cosmo._arrays import Array, Slot, integers
from dali_cosmo._catalog.catalog import Catalog
from dali_cosmo._catalog.field import Field
from dali_cosmo._catalog.overflow import safe_range
from dali_cosmo._catalog.overlap import overlapping
from dali_cosmo._graph.operators import OperatorField
from dali_cosmo._host.fused import FusedFields
from dali_cosmo._plan.plan import Draws
from dali_cosmo._read.reader import Reader
from dali_cosmo._read.windows import Windows

Column = Callable[[Draws], Array]


def output_slots(catalog: Catalog) -> dict[str, Slot]:
    """Everything that a batch can hold, as it is delivered."""
    rank, whole = len(catalog.geometry.axes), np.dtype(np.int64)
    slots = [
        *(Slot(name, field.shape, field.dtype) for name, field in catalog.fields.items()),
        *(table.slot(name) for name, table in catalog.labels.items()),
        Slot("index", (), whole),
        Slot("valid", (), np.dtype(bool)),
        Slot("origin", (rank,), whole),
        Slot("symmetry", (rank, rank), whole),
    ]
    return {slot.name: slot for slot in slots}


def windows_for(
    fields: Sequence[Field],
    operators: Mapping[str, OperatorField],
    catalog: Catalog,
    reader: Reader,
    batch_size: int,
) -> list[Windows]:
    """The fields' writers: of stored windows for DALI's operators, or else of finished samples."""
    windows: list[Windows] = []
    read = [operators[field.name].read if field.name in operators else field for field in fields]
    for together in overlapping(read, catalog):
        first, *others = together
        is_alone_for_dali = first.name in operators and not others
        if is_alone_for_dali and first.is_copied_in_runs and not safe_range(first):
            windows.append(Windows(operators[first.name].copied, catalog, reader, batch_size))
        else:
            windows.append(FusedFields(together, catalog, reader, batch_size, operators.keys()))
    return windows


class Contents:
    def __init__(
        self,
        catalog: Catalog,
        names: Sequence[str],
        fields: Sequence[Windows],
        operators: Mapping[str, OperatorField],
    ) -> None:
        self.catalog, self.fields, self._operators = catalog, fields, operators.values()
        self.bytes_per_row = sum(each.field.bytes_read for each in fields)
        known = output_slots(catalog)
        small = [known[name] for name in names if name not in catalog.fields]
        self.slots = [slot for each in fields for slot in each.slots]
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
        """Write all but the fields: the labels, the draws and the arguments of DALI's operators."""
        for name, column in self._columns.items():
            arrays[name][...] = column(draws)
        for operators in self._operators:
            operators.steer(arrays, draws)


def _label(catalog: Catalog, name: str, draws: Draws) -> Array:
    values = catalog.label(name, draws.index)
    if name in draws.dropped:
        values[draws.dropped[name]] = 0
    return values
