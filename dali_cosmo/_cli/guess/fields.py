"""Fields from the datasets that lie on the main one's grid."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any

from dali_cosmo._cli.guess.axes import Grid, declared_axes, is_coordinate, on_grid
from dali_cosmo._cli.guess.draft import Part, Source
from dali_cosmo._formats import component_names
from dali_cosmo._formats.dimensions import UNKNOWN
from dali_cosmo._spec.values import SPACE, spatial


def find_fields(sources: Sequence[Source], grid: Grid) -> tuple[list[Part], list[Source]]:
    """The fields, that of the main dataset first, and the sources that are left."""
    fitted = {
        source.shown: fit
        for source in sources
        if (fit := (grid.axes, Fraction(1)) if source.entry is grid.entry else _fit(source, grid))
    }
    coarsest = min(finer for _, finer in fitted.values())
    resolutions = {name: finer / coarsest for name, (_, finer) in fitted.items()}
    on_it = [s for s in sources if s.shown in fitted and resolutions[s.shown].denominator == 1]
    fields = list(_fields(on_it, {name: axes for name, (axes, _) in fitted.items()}, resolutions))
    return fields, [source for source in sources if source not in on_it]


def _fit(source: Source, grid: Grid) -> tuple[str, Fraction] | None:
    return None if is_coordinate(source) else on_grid(source.entry, grid)


def _fields(
    sources: Sequence[Source], axes: Mapping[str, str], resolutions: Mapping[str, Fraction]
) -> Iterator[Part]:
    scalars = {
        source.name: source
        for source in sources
        if "c" not in axes[source.shown]
        # In a reaction, u and v are concentrations.
        and not (source.entry.form.declared.has_direction is False and len(source.name) == 1)
    }
    vector_of = {
        name: vector
        for vector in component_names.vectors_among(scalars)
        for name in vector.paths.values()
    }
    done: set[str] = set()
    keys: dict[str, Any]
    for source in (each for each in sources if each.shown not in done):
        own, members, vector = axes[source.shown], [source], vector_of.get(source.name)
        if vector and "".join(vector.paths) in ("".join(sorted(spatial(own))), SPACE):
            members = [scalars[name] for name in vector.paths.values()]
            keys = {"dataset": list(map(_as_entry, members)), "axes": own}
            keys[vector.key] = [list(range(len(members)))]
            name, meaning, is_known = vector.name, f"a {vector.key[:-1]}, by the names", True
        else:
            marks, meaning, is_known = _meaning(source, own, is_component=vector is not None)
            name, keys = source.name, {**source.place, "axes": own, **marks}
        done |= {each.shown for each in members}
        keys |= {"frames": 0} if "t" in own else {}
        keys |= {"resolution": int(finer)} if (finer := resolutions[source.shown]) > 1 else {}
        yield _with_comment(Part("fields", name, keys, meaning, source.shown, is_known), members)


def _as_entry(source: Source) -> str | dict[str, str]:
    return source.place["dataset"] if list(source.place) == ["dataset"] else source.place


def _meaning(source: Source, axes: str, is_component: bool) -> tuple[dict[str, Any], str, bool]:
    """The keys that say what its channels are, the same in words, and whether that is known."""
    entry, declared = source.entry, source.entry.form.declared
    sizes = [size for axis, size in zip(axes, entry.shape, strict=True) if axis == "c"]
    channels = [list(range(math.prod(sizes)))]
    has_directions = len(set(sizes)) == 1 and sizes[0] in (len(spatial(axes)), len(SPACE))
    if is_component or component_names.is_tensor_component(source.name):
        return {}, "by its name a component, which a symmetry would not turn", False
    if has_directions and declared.has_components and sizes[1:]:
        return {"tensors": channels}, "a tensor", True
    is_named = bool(declared.source) and not declared.has_components  # such as `level`
    if has_directions and not sizes[1:] and not is_named:
        key = component_names.marking_key(source.name)
        if declared.has_components and key == "vectors":
            return {key: channels}, "a vector", True
        if component_names.is_vector(source.name):
            return {key: channels}, f"a {key[:-1]}, by its name", True
    if channels[0][1:]:
        return {}, "unknown whether any channels form a vector", False
    if component_names.is_pseudoscalar(source.name):
        return {"pseudoscalars": [0]}, "by its name it changes sign in a mirror", False
    if declared.has_direction or (
        declared.has_direction is None
        and not declared.has_components
        and component_names.is_vector(source.name)
    ):
        return {}, "unknown whether it is a vector's component", False
    if entry.is_integer and re.search("mask|label", source.name, re.I):
        return {"dtype": "int64"}, "a mask, by its name", True
    return {}, "", True


def _with_comment(field: Part, members: Sequence[Source]) -> Part:
    entry = members[0].entry
    declared, stated = entry.form.declared, declared_axes(entry)
    if UNKNOWN not in stated:
        notes = [f"axes from {declared.source}"]
    elif stated.strip(UNKNOWN):
        guessed = [a for a, own in zip(field.keys["axes"], stated, strict=True) if own == UNKNOWN]
        notes = [f"guess: {', '.join(guessed)} unknown; other axes from {declared.source}"]
    else:
        notes = [f"guess: axes unknown, taken from the shape {entry.shape}"]
    notes.append(field.comment)
    if "file" in members[0].place:
        notes.append("guess: the same samples as the first field's, as the files' names pair")
    if not spatial(stated) and field.keys.keys() & {"vectors", "pseudovectors"}:
        axes = field.keys["axes"]
        reversed_axes = axes.replace(spatial(axes), spatial(axes)[::-1])
        notes.append(f"if x is stored last, as by Fortran codes, every field needs {reversed_axes}")
    if is_staggered := any(each.entry.form.declared.is_staggered for each in members):
        notes.append("staggered, so a mirror would shift it")
    if any(each.entry.is_packed for each in members) and "dtype" not in field.keys:
        notes.append("packed, and fill values become NaN")
    is_known = field.is_known and declared.is_cartesian and not is_staggered
    return field._replace(comment="; ".join(filter(None, notes)), is_known=is_known)


def suggested_symmetry(fields: Sequence[Part], grid: Grid) -> dict[str, str] | None:
    """Where the files declare periodic axes, only those: walls often come with gravity."""
    if not all(field.is_known for field in fields):
        return None
    declared = grid.entry.form.declared
    cell = dict(zip(grid.extents, declared.cell_sizes, strict=False))
    free = "".join(a for a in declared.periodic or sorted(grid.extents) if cell.get(a) is not None)
    # A swap of a rising with a falling coordinate would give vectors the wrong sign.
    alike = (
        "".join(b for b in free if (grid.size(b), cell[b]) == (grid.size(a), cell[a])) for a in free
    )
    swapped = max(alike, key=len, default="")
    if not free:
        return None
    return {"flip": free, "permute": swapped} if swapped[1:] else {"flip": free}
