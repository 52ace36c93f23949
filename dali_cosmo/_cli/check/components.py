"""Warns of channels that look like components, but that a symmetry would not treat rightly.

A symmetry swaps and negates only the channels that the spec *marks*, with `vectors`, `tensors`,
`spin2` and the like. The evidence for a missing or wrong mark is the datasets' names, or else
their values (see `texture.py`).
"""

import itertools
import math
import os
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from dali_cosmo._catalog.catalog import Catalog
from dali_cosmo._catalog.fields.field import Field
from dali_cosmo._cli.check.texture import (
    Texture,
    find_flow_vectors,
    find_isotropic_vectors,
    infer_directions,
    measure_texture,
)
from dali_cosmo._cli.field_reader import dataset_by_channel
from dali_cosmo._formats import component_names
from dali_cosmo._formats.component_names import NamedVector
from dali_cosmo._storage.stores.registry import parse_path

_Z_Y_X = [2, 1, 0]


class _FieldChannel(NamedTuple):
    """Where a dataset is delivered: its field's name, and its first unmarked channel there."""

    field: str
    channel: int


def check_components(catalog: Catalog) -> Iterator[str]:
    """Warn of missing and wrong marks in the float fields, if the spec has a symmetry."""
    if len(catalog.geometry.symmetries) == 1:
        return
    fields = [field for field in catalog.fields.values() if field.dtype.kind == "f"]
    names_by_field = {field.name: _dataset_names(catalog, field) for field in fields}
    named_vectors = component_names.find_vectors(itertools.chain(*names_by_field.values()))
    component_datasets: set[str] = set()
    for vector in named_vectors:
        component_datasets.update(vector.paths.values())

    # Datasets that can be at most one component. They are judged together, across the fields.
    unmarked_scalars: dict[str, _FieldChannel] = {}
    for field in fields:
        names = names_by_field[field.name]
        name_by_channel = [names[dataset] for dataset in dataset_by_channel(field)]
        yield from _check_levels_as_vector(field, name_by_channel, component_datasets)
        yield from _check_spin2_as_vector(field, name_by_channel, named_vectors)

        texture = measure_texture(catalog, field) if len(field.cutout_channels) > 1 else None
        for dataset, name in enumerate(names):
            channels = _unmarked_channels(field, dataset)
            if not channels:
                continue
            if (
                field.cutout.field_datasets.layouts[dataset].channels == 1
                or name in component_datasets
            ):
                unmarked_scalars[name] = _FieldChannel(field.name, channels[0])
            elif texture:
                yield from _check_unmarked_channels(catalog, field, dataset, name, texture)
        if texture:
            yield from _check_reversed_vectors(field, texture)
    yield from _check_unmarked_scalars(catalog, unmarked_scalars)


def _dataset_names(catalog: Catalog, field: Field) -> list[str]:
    """A telling name for each dataset of a field: its path, or else its file's stem."""
    names = []
    for entry in catalog.schema.fields[field.name].entries:
        path = re.sub("/(data|values?)$", "", entry.path)
        file_name = field.name
        if entry.file:
            file_name = parse_path(entry.file, catalog.schema.storage).name  # without any query
        stem, _ = os.path.splitext(file_name)
        names.append(path or stem)
    return names


def _marked_vectors(field: Field) -> list[list[int]]:
    """The channels of each vector and pseudovector that the spec marks in the field."""
    return [list(components.channels) for components in field.components if components.rank == 1]


def _unmarked_channels(field: Field, dataset: int) -> list[int]:
    """The delivered channels that come from one dataset, and that the spec does not mark."""
    marked: set[int] = set()
    for components in field.components:
        marked.update(components.channels)
    return [
        channel
        for channel, source in enumerate(dataset_by_channel(field))
        if source == dataset and channel not in marked
    ]


def _unmarked_warning(evidence: str, remedy: str) -> str:
    return f"{evidence}, so `symmetry` turns the grid but not the directions. {remedy}"


def _check_levels_as_vector(
    field: Field, name_by_channel: list[str], component_datasets: set[str]
) -> Iterator[str]:
    """Warn of a marked vector that is really several levels of one component.

    Datasets with several levels each are joined one after another, not level by level.
    """
    for channels in _marked_vectors(field):
        names = [name_by_channel[channel] for channel in channels]
        for name in names:
            if name in component_datasets and names.count(name) > 1:
                yield (
                    f"{field.name}: channels {channels} are marked as a vector, but several come "
                    f"from {name}, which by its name is one component. All of a dataset's channels "
                    "come before the next one's: with 3 levels, the first vector is [0, 3, 6]."
                )
                return


def _check_spin2_as_vector(
    field: Field, name_by_channel: list[str], named_vectors: Sequence[NamedVector]
) -> Iterator[str]:
    """Warn of each marked vector whose one or two datasets are named like a spin-2 pair."""
    spin2_pairs = [sorted(vector.paths.values()) for vector in named_vectors if vector.is_spin2]
    for channels in _marked_vectors(field):
        names = sorted(name_by_channel[channel] for channel in channels)
        has_spin2_names = len(names) == 2 and all(component_names.is_spin2(name) for name in names)
        if names in spin2_pairs or has_spin2_names:
            yield (
                f"{', '.join(dict.fromkeys(names))}: named like a spin-2 pair, such as a shear, "
                "but marked as a vector, which turns in another way. If it is one, write "
                f"`spin2: [{channels}]` in {field.name} instead."
            )


def _check_reversed_vectors(field: Field, texture: Texture) -> Iterator[str]:
    """Warn of each marked vector whose components point along z, y and x, in that order.

    On two axes this cannot be told: a swap makes a flow with no curl into one with no source.
    """
    for channels in _marked_vectors(field):
        if infer_directions(texture, channels) == _Z_Y_X:
            yield (
                f"{field.name}: by how they vary, channels {channels} point along z, y and x, not "
                "x, y and z, so `symmetry` would turn them wrongly. If x is stored last, as by "
                "Fortran codes, reverse x, y and z in every field's `axes`. If those are right, "
                "reverse the channels in `vectors`."
            )


def _check_unmarked_channels(
    catalog: Catalog, field: Field, dataset: int, name: str, texture: Texture
) -> Iterator[str]:
    """Warn of a spin-2 pair, a tensor or vectors among the unmarked channels of one dataset."""
    channels = _unmarked_channels(field, dataset)
    if len(channels) == 2 and component_names.is_spin2(name):
        yield _unmarked_warning(
            f"{field.name}: channels {channels} are named like a spin-2 pair, but not marked",
            f"If they are one, add `spin2: [{channels}]`.",
        )
        return

    vector_lengths = catalog.schema.directions.keys()
    has_two_channel_axes = "cc" in field.cutout.field_datasets.layouts[dataset].axes
    is_square = has_two_channel_axes and math.sqrt(len(channels)) in vector_lengths
    has_vector_name = component_names.is_vector(name)
    key = component_names.marking_key(name)
    if is_square and not has_vector_name:  # a vector on three levels is square too
        key = "tensors"
        to_mark = [channels]
    elif has_vector_name and len(channels) in vector_lengths:
        to_mark = [channels]
    else:
        to_mark = find_flow_vectors(texture, channels)
        if not to_mark:
            to_mark = find_isotropic_vectors(texture, channels, vector_lengths - {0, 1})
    if not to_mark:
        return

    listing = " and ".join(str(run) for run in to_mark)
    noun = key.removesuffix("s")
    remedy = f"If they are, add `{key}: {to_mark}`"
    if key == "vectors":
        remedy += ", or `pseudovectors` for a magnetic field or a curl"
        if all(len(run) == 2 for run in to_mark):
            remedy += ", or `spin2` for a shear or for Q and U"
    evidence = f"channels {listing} look like the components of a {noun}, but are not marked"
    yield _unmarked_warning(f"{field.name}: {evidence}", f"{remedy}.")


def _check_unmarked_scalars(catalog: Catalog, scalars: dict[str, _FieldChannel]) -> Iterator[str]:
    """Warn of datasets that are named like components or pseudoscalars, but are not marked."""
    changed_axes = set(catalog.schema.symmetry.flip + catalog.schema.symmetry.permute)
    for vector in component_names.find_vectors(scalars):
        # A true vector's component changes only if its own axis is flipped or swapped.
        if vector.key != "vectors" or changed_axes & vector.paths.keys():
            yield _unmarked_vector_warning(catalog, vector, scalars)

    has_mirror = any(symmetry.determinant < 0 for symmetry in catalog.geometry.symmetries)
    for name, (field_name, channel) in scalars.items():
        if has_mirror and component_names.is_pseudoscalar(name):
            yield (
                f"{name}: by its name it changes sign in a mirror image, but `symmetry` keeps its "
                f"sign. In {field_name}, add `pseudoscalars: [{channel}]`."
            )

    tensor_components = [name for name in scalars if component_names.is_tensor_component(name)]
    if tensor_components:
        yield _unmarked_warning(
            f"{', '.join(tensor_components)}: named like a tensor's components, but not marked",
            "List them row by row in one field's `dataset`, and add `tensors`.",
        )


def _unmarked_vector_warning(
    catalog: Catalog, vector: NamedVector, scalars: dict[str, _FieldChannel]
) -> str:
    names = list(vector.paths.values())
    field_names = [scalars[name].field for name in names]
    channels = [scalars[name].channel for name in names]
    is_complete = vector.is_spin2 or len(channels) in catalog.schema.directions
    if is_complete and len(set(field_names)) == 1:
        remedy = f"In {field_names[0]}, add `{vector.key}: [{channels}]`."
    else:
        remedy = f"List all its components in one field's `dataset`, and add `{vector.key}`."
    likeness = "a spin-2 pair" if vector.is_spin2 else "a vector's components"
    return _unmarked_warning(f"{', '.join(names)}: named like {likeness}, but not marked", remedy)
