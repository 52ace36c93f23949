"""The operators' arguments that depend on a sample's symmetry. They are sent with each batch."""

from dali_cosmo._arrays import Array, ArraySpec
from dali_cosmo._engines.engine import Arrays
from dali_cosmo._sampling.plan import Draws


def internal_name(field_name: str, key: str) -> str:
    """The name of a batch's array that serves a field. No name in a spec has a NUL in it."""
    return f"{field_name}\0{key}"


class SymmetryArguments:
    """Tables with an entry for each symmetry. A batch gets an array of its rows' entries.

    A key names the argument, such as the warp's "matrix" or the "signs" of a vector's components.
    `operators.py` and `transfer_buffers.py` add the tables when they plan a field.
    """

    def __init__(self, field_name: str) -> None:
        self._field_name = field_name
        self._tables: dict[str, Array] = {}  # by the name of the batch's array

    def add(self, key: str, table: Array) -> None:
        self._tables[self.array_name(key)] = table

    def __contains__(self, key: str) -> bool:
        return self.array_name(key) in self._tables

    def array_name(self, key: str) -> str:
        """The name under which a batch, and DALI's graph, have the argument `key`."""
        return internal_name(self._field_name, key)

    @property
    def array_specs(self) -> list[ArraySpec]:
        """For each table, the shape and type of one sample's entry."""
        return [
            ArraySpec(name, table.shape[1:], table.dtype) for name, table in self._tables.items()
        ]

    def write(self, arrays: Arrays, draws: Draws) -> None:
        """Give each row of a batch the entries of the symmetry that was drawn for it."""
        for name, table in self._tables.items():
            arrays[name][...] = table.take(draws.symmetry, axis=0)
