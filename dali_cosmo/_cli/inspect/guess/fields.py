"""Proposes a field for each candidate that lies on the main dataset's grid."""

import re
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from dali_cosmo._cli.inspect.guess.axes import (
    Grid,
    GridFit,
    channel_shape,
    count_channels,
    declared_axes,
    fit_to_grid,
    is_coordinate,
)
from dali_cosmo._cli.inspect.guess.draft import Candidate, Proposal
from dali_cosmo._formats import component_names
from dali_cosmo._formats.component_names import NamedVector
from dali_cosmo._formats.declaration import UNKNOWN
from dali_cosmo._spec.values import SPACE, keep_spatial_axes


class _GriddedDataset(NamedTuple):
    """A candidate that lies on the grid, with the `axes` and `resolution` that put it there."""

    candidate: Candidate
    axes: str
    resolution: int


class _Meaning(NamedTuple):
    """What a field's channels are taken to be."""

    keys: dict[str, Any]  # that say so in the spec, such as `vectors`
    comment: str
    is_certain: bool  # enough to suggest a symmetry


def propose_fields(
    candidates: Sequence[Candidate], grid: Grid
) -> tuple[list[Proposal], list[Candidate]]:
    """Return the fields, that of the main dataset first, and the candidates that are no field."""
    datasets, remaining = _place_on_grid(candidates, grid)
    possible_components = {
        dataset.candidate.name: dataset for dataset in datasets if _may_be_component(dataset)
    }
    vector_by_component: dict[str, NamedVector] = {}
    for named_vector in component_names.find_vectors(possible_components):
        vector_by_component |= dict.fromkeys(named_vector.paths.values(), named_vector)

    fields = []
    used: set[str] = set()
    for dataset in datasets:
        candidate = dataset.candidate
        if candidate.description in used:
            continue
        vector = vector_by_component.get(candidate.name)
        members = [possible_components[name] for name in vector.paths.values()] if vector else []
        if vector and _can_join(vector, members, dataset.axes):
            name = vector.name
            source_keys: dict[str, Any] = {"dataset": [_as_entry(member) for member in members]}
            meaning = _meaning_of_joined_components(vector, members)
        else:
            members = [dataset]
            name = candidate.name
            source_keys = candidate.source_keys
            meaning = _guess_meaning(candidate, dataset.axes, is_component=vector is not None)
        used.update(member.candidate.description for member in members)
        fields.append(_make_proposal(name, source_keys, meaning, dataset, members))
    return fields, remaining


def _place_on_grid(
    candidates: Sequence[Candidate], grid: Grid
) -> tuple[list[_GriddedDataset], list[Candidate]]:
    """Separate the candidates that lie on the grid from the others.

    Resolutions count from the coarsest dataset, and must be whole numbers.
    """
    fits = [_fit(candidate, grid) for candidate in candidates]
    coarsest = min(fit.refinement for fit in fits if fit)
    datasets = []
    remaining = []
    for candidate, fit in zip(candidates, fits, strict=True):
        if fit and fit.refinement % coarsest == 0:
            datasets.append(_GriddedDataset(candidate, fit.axes, fit.refinement // coarsest))
        else:
            remaining.append(candidate)
    return datasets, remaining


def _fit(candidate: Candidate, grid: Grid) -> GridFit | None:
    if candidate.family is grid.family:
        return GridFit(grid.axes, Fraction(1))
    if is_coordinate(candidate):
        return None
    return fit_to_grid(candidate.family, grid)


def _may_be_component(dataset: _GriddedDataset) -> bool:
    """Whether the dataset could be one component of a vector, if others are named to match."""
    candidate = dataset.candidate
    # In a reaction, u and v are concentrations, which their units show.
    if candidate.family.traits.clues.has_direction is False and len(candidate.name) == 1:
        return False
    return "c" not in dataset.axes or _has_levels(candidate)


def _has_levels(candidate: Candidate) -> bool:
    """Whether its c axis has a name, such as `level`, and so is not that of a vector."""
    clues = candidate.family.traits.clues
    return bool(clues.origin) and not clues.has_components


def _can_join(vector: NamedVector, members: Sequence[_GriddedDataset], axes: str) -> bool:
    """Whether the datasets are all of a vector's components, with equally many levels."""
    level_counts = {count_channels(member.candidate.family, member.axes) for member in members}
    if len(level_counts) != 1:
        return False
    if vector.is_spin2:
        return len(keep_spatial_axes(axes)) > 1
    return list(vector.paths) in (sorted(keep_spatial_axes(axes)), list(SPACE))


def _as_entry(dataset: _GriddedDataset) -> str | dict[str, str]:
    """The dataset as an entry of a field's `dataset` list: just its path, if that is enough."""
    source_keys = dataset.candidate.source_keys
    if list(source_keys) == ["dataset"]:
        return source_keys["dataset"]
    return source_keys


def _meaning_of_joined_components(
    vector: NamedVector, members: Sequence[_GriddedDataset]
) -> _Meaning:
    """Mark one vector on each level. All levels of one component come before the next one's."""
    level_count = count_channels(members[0].candidate.family, members[0].axes)
    channel_count = level_count * len(members)
    vectors = [list(range(level, channel_count, level_count)) for level in range(level_count)]
    return _Meaning({vector.key: vectors}, f"a {vector.noun}, by the names", is_certain=True)


def _guess_meaning(candidate: Candidate, axes: str, is_component: bool) -> _Meaning:
    """Guess what the channels of one dataset are."""
    name = candidate.name
    clues = candidate.family.traits.clues
    if is_component or component_names.is_tensor_component(name):
        comment = "by its name a component, which a symmetry would not turn"
        return _Meaning({}, comment, is_certain=False)
    meaning = _guess_declared_vectors(candidate, axes) or _guess_vector_or_tensor(candidate, axes)
    if meaning:
        return meaning
    if count_channels(candidate.family, axes) > 1:
        comment = "unknown whether any channels form a vector, or a shear (spin2)"
        return _Meaning({}, comment, is_certain=False)

    if component_names.is_pseudoscalar(name):
        comment = "by its name it changes sign in a mirror"
        return _Meaning({"pseudoscalars": [0]}, comment, is_certain=False)
    may_have_direction = clues.has_direction
    if may_have_direction is None:  # the file does not tell
        may_have_direction = not clues.has_components and component_names.is_vector(name)
    if may_have_direction:
        return _Meaning({}, "unknown whether it is a vector's component", is_certain=False)
    if candidate.family.is_integer and re.search("mask|label", name, re.I):
        return _Meaning({"dtype": "int64"}, "a mask, by its name", is_certain=True)
    return _Meaning({}, "", is_certain=True)


def _guess_declared_vectors(candidate: Candidate, axes: str) -> _Meaning | None:
    """Mark vectors along the one c axis whose coordinates name directions, such as "zyx"."""
    family = candidate.family
    directions_by_c_axis = [
        directions
        for axis, directions in zip(axes, family.traits.clues.directions, strict=False)
        if axis == "c"
    ]
    named = [directions for directions in directions_by_c_axis if directions]
    if len(named) != 1 or len(named[0]) < len(keep_spatial_axes(axes)):
        return None
    directions = named[0]
    channels = np.arange(count_channels(family, axes)).reshape(channel_shape(family, axes))
    by_vector = np.moveaxis(channels, directions_by_c_axis.index(directions), -1)
    xyz_order = np.argsort(list(directions))
    vectors = by_vector.reshape(-1, len(directions))[:, xyz_order].tolist()
    key = component_names.marking_key(candidate.name)
    comment = f"a {key.removesuffix('s')}, by its components' names"
    return _Meaning({key: vectors}, comment, is_certain=True)


def _guess_vector_or_tensor(candidate: Candidate, axes: str) -> _Meaning | None:
    """Mark all of a dataset's channels as one spin-2 pair, tensor or vector, if they look so."""
    name = candidate.name
    clues = candidate.family.traits.clues
    space_rank = len(keep_spatial_axes(axes))
    shape = channel_shape(candidate.family, axes)
    all_channels = [list(range(count_channels(candidate.family, axes)))]
    if shape == [2] and space_rank > 1 and component_names.is_spin2(name):
        return _Meaning({"spin2": all_channels}, "a spin-2 pair, by its name", is_certain=True)

    has_channel_per_direction = len(set(shape)) == 1 and shape[0] in (space_rank, len(SPACE))
    if not has_channel_per_direction:
        return None
    if len(shape) > 1:
        if clues.has_components:
            return _Meaning({"tensors": all_channels}, "a tensor", is_certain=True)
        return None
    if _has_levels(candidate):
        return None
    key = component_names.marking_key(name)
    if clues.has_components and key == "vectors":
        return _Meaning({key: all_channels}, "a vector", is_certain=True)
    if component_names.is_vector(name):
        comment = f"a {key.removesuffix('s')}, by its name"
        return _Meaning({key: all_channels}, comment, is_certain=True)
    return None


def _make_proposal(
    name: str,
    source_keys: dict[str, Any],
    meaning: _Meaning,
    dataset: _GriddedDataset,
    members: Sequence[_GriddedDataset],
) -> Proposal:
    """Make a field of `members`, with the axes and resolution of `dataset`, which is among them."""
    axes = dataset.axes
    keys = {**source_keys, "axes": axes, **meaning.keys}
    if "t" in axes:
        keys["frames"] = 0
    if dataset.resolution > 1:
        keys["resolution"] = dataset.resolution

    first = members[0].candidate
    families = [member.candidate.family for member in members]
    notes = [_explain_axes(first, axes)]
    if meaning.comment:
        notes.append(meaning.comment)
    if "file" in first.source_keys:
        notes.append("guess: the same samples as the first field's, as the files' names pair")
    has_vectors = "vectors" in keys or "pseudovectors" in keys
    if has_vectors and not keep_spatial_axes(declared_axes(first.family)):
        reversed_axes = axes.replace(keep_spatial_axes(axes), keep_spatial_axes(axes)[::-1])
        notes.append(f"if x is stored last, as by Fortran codes, every field needs {reversed_axes}")
    is_staggered = any(family.traits.clues.is_staggered for family in families)
    if is_staggered:
        notes.append("staggered, so a mirror would shift it")
    if any(family.is_packed for family in families) and "dtype" not in keys:
        notes.append("packed, and fill values become NaN")

    is_cartesian = first.family.traits.clues.is_cartesian
    return Proposal(
        section="fields",
        name=name,
        keys=keys,
        comment="; ".join(notes),
        description=dataset.candidate.description,
        is_understood=meaning.is_certain and is_cartesian and not is_staggered,
    )


def _explain_axes(candidate: Candidate, axes: str) -> str:
    """Say which of the letters the file declares, and which are guessed."""
    clues = candidate.family.traits.clues
    declared = declared_axes(candidate.family)
    if UNKNOWN not in declared:
        return f"axes from {clues.origin}"
    if set(declared) == {UNKNOWN}:
        return f"guess: axes unknown, taken from the shape {candidate.family.shape}"
    dimension_names = dict(enumerate(clues.dimensions))
    guesses = []
    for position, letter in enumerate(declared):
        if letter == UNKNOWN:
            dimension = dimension_names.get(position) or f"axis {position}"
            guesses.append(f"{dimension} is {axes[position]}")
    return f"guess: {', '.join(guesses)}; other axes from {clues.origin}"
