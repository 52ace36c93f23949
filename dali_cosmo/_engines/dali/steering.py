"""The small arrays that tell the operators what was drawn for each sample."""

from collections.abc import Callable, Mapping

from dali_cosmo._arrays import Array, Slot
from dali_cosmo._plan.plan import Draws

Column = Callable[[Draws], Array]


class Steering:
    def __init__(self, owner: str) -> None:
        self._owner = owner
        self._columns: dict[str, Column] = {}
        self.slots: list[Slot] = []

    def add(self, key: str, example: Array, column: Column) -> None:
        """`column` gives a row like `example` for each sample."""
        self.slots.append(Slot(self[key], example.shape, example.dtype))
        self._columns[self[key]] = column

    def add_by_symmetry(self, key: str, table: Array) -> None:
        self.add(key, table[0], _BySymmetry(table))

    def __getitem__(self, key: str) -> str:
        """The name of its slot. The NUL keeps that apart from the names in the spec."""
        return f"{self._owner}\0{key}"

    def __contains__(self, key: str) -> bool:
        return self[key] in self._columns

    def write(self, arrays: Mapping[str, Array], draws: Draws) -> None:
        for name, column in self._columns.items():
            arrays[name][...] = column(draws)


class _BySymmetry:
    def __init__(self, table: Array) -> None:
        self._table = table

    def __call__(self, draws: Draws) -> Array:
        return self._table.take(draws.symmetry, 0)
