"""The small arrays that tell the operators what to do under each sample's symmetry."""

from collections.abc import Mapping

from dali_cosmo._arrays import Array, ArraySpec
from dali_cosmo._sampling.plan import Draws


class SymmetryArguments:
    def __init__(self, owner: str) -> None:
        self._owner = owner
        self._tables: dict[str, Array] = {}

    def add(self, key: str, table: Array) -> None:
        """`table` has a row for each symmetry."""
        self._tables[self[key]] = table

    @property
    def array_specs(self) -> list[ArraySpec]:
        return [
            ArraySpec(name, table.shape[1:], table.dtype) for name, table in self._tables.items()
        ]

    def __getitem__(self, key: str) -> str:
        """The name of its slot. The NUL keeps that apart from the names in the spec."""
        return f"{self._owner}\0{key}"

    def __contains__(self, key: str) -> bool:
        return self[key] in self._tables

    def write(self, arrays: Mapping[str, Array], draws: Draws) -> None:
        for name, table in self._tables.items():
            arrays[name][...] = table.take(draws.symmetry, 0)
