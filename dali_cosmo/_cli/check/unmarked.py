"""Finds channels that look like a vector's components, but that a symmetry would not turn rightly.

Names tell some. Others show in the values: in a flow, each component changes along its own axis at
another rate than along the others.
"""

import itertools
import os
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._catalog.catalog import Catalog
from dali_cosmo._catalog.fields.field import Field
from dali_cosmo._cli.field_reader import FieldReader
from dali_cosmo._formats import component_names

_CELLS_IN_A_GLIMPSE = 2**15
_GLIMPSES = 4
_CLEAR = 0.3  # the logarithm of a ratio between mean squared steps


class _Texture(NamedTuple):
    """Of a field's channels, as stored."""

    values: Array  # a row for each channel
    steps: Array  # mean squares, for each channel and axis


def components(catalog: Catalog) -> Iterator[str]:
    if len(catalog.geometry.symmetries) == 1:
        return
    named: dict[str, tuple[str, int]] = {}
    fields = [each for each in catalog.fields.values() if each.dtype.kind == "f"]
    names = {field.name: list(_dataset_names(catalog, field)) for field in fields}
    vectors = component_names.vectors_among(itertools.chain(*names.values()))
    directions = {path: axis for vector in vectors for axis, path in vector.paths.items()}
    for field in fields:
        yield from _along_one_axis(field, names[field.name], directions)
        yield from _spin2_as_vector(field, names[field.name], vectors)
        marked = {channel for each in field.components for channel in each.channels}
        texture = _texture(catalog, field) if field.picks[1:] else None
        for dataset, name in enumerate(names[field.name]):
            picked = (field.cutout.channels[pick][0] for pick in field.picks)
            own = [c for c, held_in in enumerate(picked) if held_in == dataset and c not in marked]
            if own and (field.cutout.stored.forms[dataset].channels == 1 or name in directions):
                named[name] = field.name, own[0]
            elif own and texture:
                yield from _in_one_dataset(catalog, field, dataset, name, own, texture)
        if texture:
            yield from _reversed(field, texture)
    yield from _by_names(catalog, named)


def _dataset_names(catalog: Catalog, field: Field) -> Iterator[str]:
    for entry in catalog.schema.fields[field.name].entries:
        stem = os.path.splitext(os.path.basename(entry.file or field.name))[0]
        yield re.sub("/(data|values?)$", "", entry.path) or stem


def _warning(what: str, remedy: str) -> str:
    return f"{what}, so `symmetry` turns the grid but not the directions. {remedy}"


def _along_one_axis(field: Field, names: list[str], directions: dict[str, str]) -> Iterator[str]:
    """Datasets with several levels each are joined one after another, not level by level."""
    for vector in (each for each in field.components if each.rank == 1):
        own = [names[field.cutout.channels[field.picks[at]][0]] for at in vector.channels]
        if twice := [name for name in own if name in directions and own.count(name) > 1]:
            yield (
                f"{field.name}: channels {list(vector.channels)} are marked as a vector, but "
                f"several come from {twice[0]}, which by its name is one component. All of a "
                "dataset's channels come before the next one's: with 3 levels, the first vector is "
                "[0, 3, 6]."
            )
            return


def _spin2_as_vector(
    field: Field, names: list[str], named: Sequence[component_names.NamedVector]
) -> Iterator[str]:
    pairs = [sorted(each.paths.values()) for each in named if each.is_spin2]
    for vector in (each for each in field.components if each.rank == 1):
        own = sorted(names[field.cutout.channels[field.picks[at]][0]] for at in vector.channels)
        if own in pairs or (len(own) == 2 and all(map(component_names.is_spin2, own))):
            yield (
                f"{', '.join(dict.fromkeys(own))}: named like a spin-2 pair, such as a shear, but "
                f"marked as a vector, which turns in another way. If it is one, write "
                f"`spin2: [{list(vector.channels)}]` in {field.name} instead."
            )


def _by_names(catalog: Catalog, named: dict[str, tuple[str, int]]) -> Iterator[str]:
    moved = catalog.schema.symmetry.flip + catalog.schema.symmetry.permute
    for vector in component_names.vectors_among(named):
        if vector.key == "vectors" and not set(vector.paths) & set(moved):
            continue
        fields, channels = zip(*map(named.__getitem__, vector.paths.values()), strict=True)
        has_all = vector.is_spin2 or len(channels) in catalog.schema.directions
        is_whole = len(set(fields)) == 1 and has_all
        like = "a spin-2 pair" if vector.is_spin2 else "a vector's components"
        yield _warning(
            f"{', '.join(vector.paths.values())}: named like {like}, but not marked",
            f"In {fields[0]}, add `{vector.key}: [{list(channels)}]`."
            if is_whole
            else f"List all its components in one field's `dataset`, and add `{vector.key}`.",
        )
    if any(symmetry.determinant < 0 for symmetry in catalog.geometry.symmetries):
        for name in filter(component_names.is_pseudoscalar, named):
            yield (
                f"{name}: by its name it changes sign in a mirror image, but `symmetry` keeps its "
                f"sign. In {named[name][0]}, add `pseudoscalars: [{named[name][1]}]`."
            )
    if parts := list(filter(component_names.is_tensor_component, named)):
        what = f"{', '.join(parts)}: named like a tensor's components, but not marked"
        yield _warning(what, "List them row by row in one field's `dataset`, and add `tensors`.")


def _in_one_dataset(
    catalog: Catalog, field: Field, dataset: int, name: str, own: list[int], texture: _Texture
) -> Iterator[str]:
    counts, key = catalog.schema.directions, component_names.marking_key(name)
    if len(own) == 2 and component_names.is_spin2(name):
        what = f"{field.name}: channels {own} are named like a spin-2 pair, but not marked"
        yield _warning(what, f"If they are one, add `spin2: [{own}]`.")
        return
    is_square = "cc" in field.cutout.stored.forms[dataset].axes and len(own) ** 0.5 in counts
    if is_square and not component_names.is_vector(name):  # which may be on three levels
        key, found = "tensors", [own]
    elif component_names.is_vector(name) and len(own) in counts:
        found = [own]
    else:
        found = _with_own_axes(own, texture) or _alike(own, texture, [n for n in counts if n > 1])
    if found:
        yield _warning(
            f"{field.name}: channels {' and '.join(map(str, found))} look like the components of "
            f"a {key[:-1]}, but are not marked",
            f"If they are, add `{key}: {found}`"
            + (", or `pseudovectors` for a magnetic field or a curl." if key == "vectors" else "."),
        )


def _reversed(field: Field, texture: _Texture) -> Iterator[str]:
    """On two axes this cannot be told: a swap turns a flow with no curl into one with no source."""
    for vector in (each for each in field.components if each.rank == 1):
        if _own_axes(vector.channels, texture) == [2, 1, 0]:
            yield (
                f"{field.name}: by how they vary, channels {list(vector.channels)} point along z, "
                "y and x, not x, y and z, so `symmetry` would turn them wrongly. If x is stored "
                "last, as by Fortran codes, reverse x, y and z in every field's `axes`. If those "
                "are right, reverse the channels in `vectors`."
            )


def _texture(catalog: Catalog, field: Field) -> _Texture | None:
    rank = len(field.geometry.space)
    sizes = [
        min(round(_CELLS_IN_A_GLIMPSE ** (1 / rank)), a.fewest_cells) for a in field.geometry.space
    ]
    glimpses = list(FieldReader(catalog, field).read_excerpts(_GLIMPSES, sizes))
    if not glimpses or min(glimpses[0].shape[1:]) < 2:
        return None
    values = np.nan_to_num(np.stack(glimpses, 1).astype(np.float64), posinf=0, neginf=0)
    values /= abs(values).max() or 1
    steps = [np.square(np.diff(values, axis=2 + a)).reshape(len(values), -1) for a in range(rank)]
    return _Texture(values.reshape(len(values), -1), np.stack([s.mean(1) for s in steps], 1))


def _own_axes(channels: Sequence[int], texture: _Texture) -> list[int] | None:
    """For each channel, the one axis that stands out, if that is a different one for each."""
    steps = texture.steps[list(channels)]
    if steps.shape[0] != steps.shape[1] or len(steps) < 2 or not steps.any(1).all():
        return None
    logs = np.log(steps + 1e-3 * steps.max(1, keepdims=True))
    usual = np.median(logs, 1) if len(logs) > 2 else logs.min(1)
    apart = abs(logs - usual[:, None])
    *_, second, first = np.sort(apart, 1).T
    axes: list[int] = apart.argmax(1).tolist()
    is_clear = ((first > _CLEAR) & (first > 2 * second)).all()
    has_enough = texture.values.shape[1] >= 500  # fewer cells differ as much by chance
    return axes if is_clear and has_enough and len(set(axes)) == len(axes) else None


def _with_own_axes(channels: list[int], texture: _Texture) -> list[list[int]]:
    found: list[list[int]] = []
    count = texture.steps.shape[1]
    for first in range(len(channels) - count + 1):
        some = channels[first : first + count]
        if not (found and some[0] <= found[-1][-1]) and _own_axes(some, texture):
            found.append(some)
    return found


def _alike(channels: list[int], texture: _Texture, counts: Sequence[int]) -> list[list[int]]:
    """Runs of just so many channels with a mean near 0, a like spread and little correlation."""
    mean, std = texture.values.mean(1), texture.values.std(1)
    runs: list[list[int]] = [[]]
    for before, channel in itertools.pairwise([-1, *channels]):
        if abs(mean[channel]) >= 0.5 * std[channel]:
            runs.append([])
        elif (
            runs[-1]
            and 0.6 < std[channel] / std[before] < 1 / 0.6
            and abs(np.corrcoef(texture.values[[before, channel]])[0, 1]) < 0.5
        ):
            runs[-1].append(channel)
        else:
            runs.append([channel])
    return [run for run in runs if len(run) in counts]
