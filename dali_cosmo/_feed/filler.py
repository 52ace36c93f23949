"""Writes the rows of a batch: each field through its engine, then the labels and the draws."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from dali_cosmo import _random
from dali_cosmo._catalog.catalog import Catalog
from dali_cosmo._errors import DataError
from dali_cosmo._feed.buffers import Slot
from dali_cosmo._feed.windows import Place
from dali_cosmo._native.memory import Array
from dali_cosmo._plan.plan import Draws

_STAND_INS_TO_TRY = 64


class FieldWriter(Protocol):
    """The host's share of an engine's work on one field."""

    slots: list[Slot]
    bytes_read: int

    def write(self, arrays: dict[str, Array], row: int, place: Place, symmetry: int) -> None: ...


def small_slots(catalog: Catalog) -> dict[str, Slot]:
    """Every output that is not a field."""
    rank, whole = len(catalog.geometry.axes), np.dtype(np.int64)
    slots = [
        *(Slot(name, t.values.shape[1:], t.values.dtype) for name, t in catalog.labels.items()),
        Slot("index", (), whole),
        Slot("valid", (), np.dtype(bool)),
        Slot("origin", (rank,), whole),
        Slot("symmetry", (rank, rank), whole),
    ]
    return {slot.name: slot for slot in slots}


class Filler:
    def __init__(
        self, catalog: Catalog, writers: Sequence[FieldWriter], outputs: Sequence[str]
    ) -> None:
        self.catalog, self._writers = catalog, writers
        small = small_slots(catalog)
        self._small_names = [name for name in outputs if name in small]
        self.slots = [slot for writer in writers for slot in writer.slots]
        self.slots += [small[name] for name in self._small_names]
        self.bytes_per_row = sum(writer.bytes_read for writer in writers)
        axes = catalog.geometry.axes
        self._starts, self._steps = np.array([(a.cells.start, a.cells.step) for a in axes]).T
        self._matrices = np.array([symmetry.matrix for symmetry in catalog.geometry.group])

    def write_fields(self, arrays: dict[str, Array], draws: Draws, row: int) -> None:
        place = Place(*self.catalog.find(draws.index[row]), draws.corner[row].tolist())
        for writer in self._writers:
            writer.write(arrays, row, place, int(draws.symmetry[row]))

    def write_stand_in(self, arrays: dict[str, Array], draws: Draws, row: int) -> bool:
        """Put a readable sample in the place of one that is not, and note that in `draws`."""
        unreadable, count = int(draws.index[row]), len(self.catalog)
        tries = np.arange(min(count, _STAND_INS_TO_TRY))
        draws.valid[row] = False
        for index in _random.shuffled(_random.key("stand-in", unreadable), tries, count):
            if index != unreadable:
                draws.index[row] = index
                try:
                    self.write_fields(arrays, draws, row)
                except DataError:
                    continue
                return True
        return False

    def write_small(self, arrays: dict[str, Array], draws: Draws) -> None:
        for name in self._small_names:
            arrays[name][...] = self._small_values(name, draws)
            if name in draws.dropped:
                arrays[name][draws.dropped[name]] = 0

    def _small_values(self, name: str, draws: Draws) -> Array:
        if name == "origin":
            return np.asarray(self._starts + draws.corner * self._steps)
        if name == "symmetry":
            return self._matrices[draws.symmetry]
        if name in ("index", "valid"):
            return draws.index if name == "index" else draws.valid
        return self.catalog.labels[name].values[draws.index]
