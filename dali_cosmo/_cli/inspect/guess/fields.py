"""Fields from the datasets that lie on the main one's grid."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from dali_cosmo._cli.inspect.guess.axes import Grid, declared_axes, is_coordinate, on_grid
from dali_cosmo._cli.inspect.guess.draft import Candidate, Proposal
from dali_cosmo._formats import component_names
from dali_cosmo._formats.declaration import UNKNOWN
from dali_cosmo._spec.values import SPACE, spatial


def find_fields(
    candidates: Sequence[Candidate], grid: Grid
) -> tuple[list[Proposal], list[Candidate]]:
    """The fields, that of the main dataset first, and the candidates that are left."""
    fitted = {
        candidate.shown: fit
        for candidate in candidates
        if (
            fit := (grid.axes, Fraction(1))
            if candidate.family is grid.family
            else _fit(candidate, grid)
        )
    }
    coarsest = min(finer for _, finer in fitted.values())
    resolutions = {name: finer / coarsest for name, (_, finer) in fitted.items()}
    on_it = [s for s in candidates if s.shown in fitted and resolutions[s.shown].denominator == 1]
    fields = list(_fields(on_it, {name: axes for name, (axes, _) in fitted.items()}, resolutions))
    return fields, [candidate for candidate in candidates if candidate not in on_it]


def _fit(candidate: Candidate, grid: Grid) -> tuple[str, Fraction] | None:
    return None if is_coordinate(candidate) else on_grid(candidate.family, grid)


def _fields(
    candidates: Sequence[Candidate], axes: Mapping[str, str], resolutions: Mapping[str, Fraction]
) -> Iterator[Proposal]:
    scalars = {
        candidate.name: candidate
        for candidate in candidates
        if ("c" not in axes[candidate.shown] or _has_levels(candidate))
        # In a reaction, u and v are concentrations.
        and not (candidate.family.traits.clues.has_direction is False and len(candidate.name) == 1)
    }
    vector_of = {
        name: vector
        for vector in component_names.vectors_among(scalars)
        for name in vector.paths.values()
    }
    done: set[str] = set()
    keys: dict[str, Any]
    for candidate in (each for each in candidates if each.shown not in done):
        own, members, vector = axes[candidate.shown], [candidate], vector_of.get(candidate.name)
        parts = [scalars[name] for name in vector.paths.values()] if vector else []
        levels = {_channel_count(each, axes[each.shown]) for each in parts}
        directions = "".join(sorted(spatial(own))), SPACE
        if vector and vector.is_spin2:
            is_whole = len(spatial(own)) > 1
        else:
            is_whole = bool(vector and "".join(vector.paths) in directions)
        if vector and is_whole and len(levels) == 1:
            members, [count] = parts, levels
            keys = {"dataset": list(map(_as_entry, members)), "axes": own}
            keys[vector.key] = [list(range(at, count * len(members), count)) for at in range(count)]
            name, meaning, is_known = vector.name, f"a {vector.noun}, by the names", True
        else:
            marks, meaning, is_known = _meaning(candidate, own, is_component=vector is not None)
            name, keys = candidate.name, {**candidate.place, "axes": own, **marks}
        done |= {each.shown for each in members}
        keys |= {"frames": 0} if "t" in own else {}
        keys |= {"resolution": int(finer)} if (finer := resolutions[candidate.shown]) > 1 else {}
        yield _with_comment(
            Proposal("fields", name, keys, meaning, candidate.shown, is_known), members
        )


def _has_levels(candidate: Candidate) -> bool:
    """Whether its c axis has a name, such as `level`, and so is not that of a vector."""
    clues = candidate.family.traits.clues
    return bool(clues.origin) and not clues.has_components


def _channel_count(candidate: Candidate, axes: str) -> int:
    return math.prod(n for axis, n in zip(axes, candidate.family.shape, strict=True) if axis == "c")


def _as_entry(candidate: Candidate) -> str | dict[str, str]:
    return candidate.place["dataset"] if list(candidate.place) == ["dataset"] else candidate.place


def _meaning(
    candidate: Candidate, axes: str, is_component: bool
) -> tuple[dict[str, Any], str, bool]:
    """The keys that say what its channels are, the same in words, and whether that is known."""
    family, clues = candidate.family, candidate.family.traits.clues
    sizes = [size for axis, size in zip(axes, family.shape, strict=True) if axis == "c"]
    channels = [list(range(_channel_count(candidate, axes)))]
    has_directions = len(set(sizes)) == 1 and sizes[0] in (len(spatial(axes)), len(SPACE))
    if is_component or component_names.is_tensor_component(candidate.name):
        return {}, "by its name a component, which a symmetry would not turn", False
    directions = [own for axis, own in zip(axes, clues.directions, strict=False) if axis == "c"]
    if len(named := list(filter(None, directions))) == 1 and len(named[0]) >= len(spatial(axes)):
        numbers = np.moveaxis(np.reshape(channels, sizes), directions.index(named[0]), -1)
        vectors = numbers.reshape(-1, len(named[0]))[:, np.argsort(list(named[0]))].tolist()
        key = component_names.marking_key(candidate.name)
        return {key: vectors}, f"a {key[:-1]}, by its components' names", True
    if sizes == [2] and component_names.is_spin2(candidate.name) and len(spatial(axes)) > 1:
        return {"spin2": channels}, "a spin-2 pair, by its name", True
    if has_directions and clues.has_components and sizes[1:]:
        return {"tensors": channels}, "a tensor", True
    if has_directions and not sizes[1:] and not _has_levels(candidate):
        key = component_names.marking_key(candidate.name)
        if clues.has_components and key == "vectors":
            return {key: channels}, "a vector", True
        if component_names.is_vector(candidate.name):
            return {key: channels}, f"a {key[:-1]}, by its name", True
    if channels[0][1:]:
        return {}, "unknown whether any channels form a vector", False
    if component_names.is_pseudoscalar(candidate.name):
        return {"pseudoscalars": [0]}, "by its name it changes sign in a mirror", False
    if clues.has_direction or (
        clues.has_direction is None
        and not clues.has_components
        and component_names.is_vector(candidate.name)
    ):
        return {}, "unknown whether it is a vector's component", False
    if family.is_integer and re.search("mask|label", candidate.name, re.I):
        return {"dtype": "int64"}, "a mask, by its name", True
    return {}, "", True


def _with_comment(field: Proposal, members: Sequence[Candidate]) -> Proposal:
    family = members[0].family
    clues, stated = family.traits.clues, declared_axes(family)
    if UNKNOWN not in stated:
        notes = [f"axes from {clues.origin}"]
    elif stated.strip(UNKNOWN):
        names = dict(enumerate(clues.dimensions))
        guessed = [
            f"{names.get(at) or f'axis {at}'} is {field.keys['axes'][at]}"
            for at, own in enumerate(stated)
            if own == UNKNOWN
        ]
        notes = [f"guess: {', '.join(guessed)}; other axes from {clues.origin}"]
    else:
        notes = [f"guess: axes unknown, taken from the shape {family.shape}"]
    notes.append(field.comment)
    if "file" in members[0].place:
        notes.append("guess: the same samples as the first field's, as the files' names pair")
    if not spatial(stated) and field.keys.keys() & {"vectors", "pseudovectors"}:
        axes = field.keys["axes"]
        reversed_axes = axes.replace(spatial(axes), spatial(axes)[::-1])
        notes.append(f"if x is stored last, as by Fortran codes, every field needs {reversed_axes}")
    if is_staggered := any(each.family.traits.clues.is_staggered for each in members):
        notes.append("staggered, so a mirror would shift it")
    if any(each.family.is_packed for each in members) and "dtype" not in field.keys:
        notes.append("packed, and fill values become NaN")
    is_known = field.is_known and clues.is_cartesian and not is_staggered
    return field._replace(comment="; ".join(filter(None, notes)), is_known=is_known)


def suggested_symmetry(fields: Sequence[Proposal], grid: Grid) -> dict[str, str] | None:
    """Where the files declare periodic axes, only those: walls often come with gravity."""
    if not all(field.is_known for field in fields):
        return None
    clues = grid.family.traits.clues
    cell = dict(zip(grid.extents, clues.cell_sizes, strict=False))
    free = "".join(a for a in clues.periodic or sorted(grid.extents) if cell.get(a) is not None)
    if any("spin2" in field.keys for field in fields):  # a third axis is the line of sight
        free = "".join(axis for axis in free if axis in sorted(grid.extents)[:2])
    # A swap of a rising with a falling coordinate would give vectors the wrong sign.
    alike = (
        "".join(b for b in free if (grid.size(b), cell[b]) == (grid.size(a), cell[a])) for a in free
    )
    swapped = max(alike, key=len, default="")
    if not free:
        return None
    return {"flip": free, "permute": swapped} if swapped[1:] else {"flip": free}
