"""Symmetries of the cube, and the groups that `flip`, `permute` and `proper` generate."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple


class Symmetry(NamedTuple):
    """Delivered axis `a` is stored axis `order[a]`, mirrored where `signs[a]` is -1."""

    order: tuple[int, ...]
    signs: tuple[int, ...]

    @classmethod
    def identity(cls, rank: int) -> "Symmetry":
        return cls(tuple(range(rank)), (1,) * rank)

    def after(self, other: "Symmetry") -> "Symmetry":
        return Symmetry(
            tuple(other.order[axis] for axis in self.order),
            tuple(other.signs[a] * sign for a, sign in zip(self.order, self.signs, strict=True)),
        )

    @property
    def determinant(self) -> int:
        swaps = sum(a > b for a, b in itertools.combinations(self.order, 2))
        return math.prod(self.signs) * (-1 if swaps % 2 else 1)

    @property
    def matrix(self) -> list[list[int]]:
        return [
            [sign if column == stored_axis else 0 for column in range(len(self.order))]
            for stored_axis, sign in zip(self.order, self.signs, strict=True)
        ]


def generate_symmetries(
    axes: Sequence[str], flip: str, permute: str, proper: bool
) -> tuple[Symmetry, ...]:
    """The group, identity first. Draws index it, so a new order would change a seed's batches."""
    identity = Symmetry.identity(len(axes))
    generators = [
        identity._replace(signs=tuple(-1 if axis == mirrored else 1 for axis in axes))
        for mirrored in flip
    ]
    for a, b in itertools.combinations(permute, 2):
        swap = {a: b, b: a}
        order = tuple(axes.index(swap.get(axis, axis)) for axis in axes)
        generators.append(identity._replace(order=order))
    group = {identity}
    while new := {g.after(member) for g in generators for member in group} - group:
        group |= new
    members = (member for member in group if member.determinant > 0 or not proper)
    return tuple(sorted(members, key=lambda m: (m.order, [-sign for sign in m.signs])))
