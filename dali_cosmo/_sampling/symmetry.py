"""Symmetries of the cube, and the groups that the spec's `flip`, `permute` and `proper` make."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple


class Symmetry(NamedTuple):
    """A reordering and mirroring of the spatial axes.

    Delivered axis `a` is stored axis `order[a]`, mirrored where `signs[a]` is -1.
    """

    order: tuple[int, ...]
    signs: tuple[int, ...]

    @classmethod
    def identity(cls, rank: int) -> "Symmetry":
        """Make the symmetry that leaves all of `rank` axes as they are."""
        return cls(order=tuple(range(rank)), signs=(1,) * rank)

    @classmethod
    def from_matrix(cls, matrix: Sequence[Sequence[int]]) -> "Symmetry":
        """Make the symmetry that has this `matrix`."""
        signs = tuple(sum(row) for row in matrix)
        order = tuple(row.index(sign) for row, sign in zip(matrix, signs, strict=True))
        return cls(order, signs)

    def after(self, first: "Symmetry") -> "Symmetry":
        """Compose two symmetries: the result applies `first`, and then this one."""
        order = []
        signs = []
        for axis, sign in zip(self.order, self.signs, strict=True):
            order.append(first.order[axis])
            signs.append(first.signs[axis] * sign)
        return Symmetry(tuple(order), tuple(signs))

    @property
    def determinant(self) -> int:
        """1 for a rotation, and -1 for a symmetry that changes handedness."""
        determinant = math.prod(self.signs)
        for earlier, later in itertools.combinations(self.order, 2):
            if earlier > later:
                determinant = -determinant
        return determinant

    @property
    def matrix(self) -> list[list[int]]:
        """The matrix that takes a stored vector to the delivered one."""
        rows = []
        for stored_axis, sign in zip(self.order, self.signs, strict=True):
            row = [0] * len(self.order)
            row[stored_axis] = sign
            rows.append(row)
        return rows


def generate_symmetries(
    axes: Sequence[str], flip: str, permute: str, proper: bool
) -> tuple[Symmetry, ...]:
    """List all that mirroring the axes in `flip` and swapping those in `permute` can give.

    With `proper`, only the rotations are kept. The identity comes first. Draws are indices in this
    list, so another order would change a seed's batches.
    """
    generators = _make_generators(axes, flip, permute)
    group = {Symmetry.identity(len(axes))}
    while True:
        pairs = itertools.product(generators, group)
        products = {generator.after(symmetry) for generator, symmetry in pairs}
        if products <= group:
            break
        group |= products
    if proper:
        group = {symmetry for symmetry in group if symmetry.determinant > 0}
    return tuple(sorted(group, key=_sort_key))


def _make_generators(axes: Sequence[str], flip: str, permute: str) -> list[Symmetry]:
    """Make a symmetry for each single mirroring, and for each swap of two axes."""
    identity = Symmetry.identity(len(axes))
    generators = []
    for mirrored in flip:
        signs = tuple(-1 if axis == mirrored else 1 for axis in axes)
        generators.append(Symmetry(identity.order, signs))
    for first, second in itertools.combinations(permute, 2):
        swapped = {first: second, second: first}
        order = tuple(axes.index(swapped.get(axis, axis)) for axis in axes)
        generators.append(Symmetry(order, identity.signs))
    return generators


def _sort_key(symmetry: Symmetry) -> tuple[tuple[int, ...], list[int]]:
    """Sort by the order of the axes, and then put unmirrored axes before mirrored ones."""
    return symmetry.order, [-sign for sign in symmetry.signs]
