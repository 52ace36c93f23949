"""Lets fields that need the same stored values share one cutout, so that these are read once.

For example, an input with frames 0 to 3 and a target with frames 1 to 4 of one dataset get one
cutout of frames 0 to 4. A cutout is the array that is read for one sample.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._catalog.catalog import Catalog
from dali_cosmo._catalog.fields.cutout import (
    CellRun,
    Channel,
    Cutout,
    cutout_axis_order,
    make_channel_runs,
)
from dali_cosmo._catalog.fields.datasets import DatasetLayout, FieldDatasets
from dali_cosmo._catalog.fields.field import Field
from dali_cosmo._spec.entries import joined_axes


def share_cutouts(fields: Sequence[Field], catalog: Catalog) -> list[list[Field]]:
    """Sort the fields into sets that are read together. Those of one set have the same cutout."""
    field_sets: list[list[Field]] = []
    # Only fields with a dataset in common are compared, since a spec may have hundreds.
    # A layout includes its dataset's `identity`, so equal layouts mean the same dataset.
    fields_by_dataset: dict[DatasetLayout, set[Field]] = {}
    for field in fields:
        candidates: set[Field] = set()
        for layout in field.cutout.field_datasets.layouts:
            candidates.update(fields_by_dataset.setdefault(layout, set()))
        partners = {other for other in candidates if _should_share_cutout(field, other, catalog)}

        # The field unites all the sets that hold one of its partners.
        united: list[Field] = []
        if partners:
            other_sets = []
            for field_set in field_sets:
                if partners.isdisjoint(field_set):
                    other_sets.append(field_set)
                else:
                    united += field_set
            field_sets = other_sets
        field_sets.append([*united, field])
        for layout in field.cutout.field_datasets.layouts:
            fields_by_dataset[layout].add(field)
    return [_merge_cutouts(field_set) for field_set in field_sets]


def _should_share_cutout(first: Field, second: Field, catalog: Catalog) -> bool:
    """Whether two fields can be read together, and that would save reading or decoding."""
    if _how_it_is_read(first) != _how_it_is_read(second):
        return False
    # `divide_by_mean` averages over the whole cutout, so that must hold one field alone.
    if first.divides_by_mean or second.divides_by_mean:
        return False
    first_channels = _stored_channels(first)
    second_channels = _stored_channels(second)
    if first_channels.isdisjoint(second_channels):
        return False
    # An integer field's values are range-checked as they are read, so read no extra channels.
    are_both_float = first.dtype.kind == "f" and second.dtype.kind == "f"
    if not are_both_float and first_channels != second_channels:
        return False
    if _have_cells_in_common(first, second):
        return True
    # Different cells may still lie in one compressed chunk. `filters` are the chunks' codecs.
    return any(array.filters for array in catalog.storage_examples_of(first.cutout))


def _how_it_is_read(field: Field) -> tuple[object, ...]:
    """Return what must be equal between fields that share a cutout."""
    cutout = field.cutout
    return (
        cutout.dtype,  # of the array that reading fills
        cutout.value_dtype,  # differs from that only if an engine unpacks packed integers later
        cutout.slab_cells,  # set if just one process's part of each sample is read
        field.geometry.space,
        cutout.axes.keys(),
    )


def _stored_channels(field: Field) -> set[tuple[DatasetLayout, int]]:
    """Return the channels that are read for a field, named in a way that holds across fields."""
    layouts = field.cutout.field_datasets.layouts
    return {(layouts[dataset], channel) for dataset, channel in field.cutout.channels}


def _have_cells_in_common(first: Field, second: Field) -> bool:
    """Whether they share a frame, or have no time. Their spatial axes are known to be equal."""
    for first_axis, second_axis in zip(first.geometry.axes, second.geometry.axes, strict=True):
        if first_axis != second_axis and set(first_axis.offsets).isdisjoint(second_axis.offsets):
            return False
    return True


def _merge_cutouts(fields: list[Field]) -> list[Field]:
    """Return the same fields, with one cutout that holds the channels and frames of them all.

    Each field keeps its own geometry, which says which of the cutout's frames it delivers.
    """
    if len(fields) == 1:
        return fields
    datasets = _merge_datasets(fields)

    # Name each field's channels by the numbers that their datasets have in the merged list.
    dataset_numbers = {layout: number for number, layout in enumerate(datasets.layouts)}
    channels_by_field: list[list[Channel]] = []
    all_channels: set[Channel] = set()
    for field in fields:
        new_numbers = [dataset_numbers[layout] for layout in field.cutout.field_datasets.layouts]
        channels = [(new_numbers[dataset], channel) for dataset, channel in field.cutout.channels]
        channels_by_field.append(channels)
        all_channels.update(channels)

    first_cutout = fields[0].cutout
    shared = dataclasses.replace(
        first_cutout,
        field_datasets=datasets,
        axis_order=cutout_axis_order(datasets.axes, first_cutout.axes),
        channel_runs=make_channel_runs(all_channels, datasets.layouts),
    )
    for name, axis in first_cutout.axes.items():  # only time can differ
        if any(field.cutout.axes[name] != axis for field in fields):
            shared = _merge_cells(shared, name, fields, channels_by_field)

    index_in_shared = {channel: index for index, channel in enumerate(shared.channels)}
    sharing_fields = []
    for field, channels in zip(fields, channels_by_field, strict=True):
        # Each delivered channel's index in the field's own cutout becomes one in the shared cutout.
        indices = tuple(index_in_shared[channels[index]] for index in field.cutout_channels)
        sharing_fields.append(dataclasses.replace(field, cutout=shared, cutout_channels=indices))
    return sharing_fields


def _merge_datasets(fields: Sequence[Field]) -> FieldDatasets:
    """List the datasets of all the fields, each once."""
    array_numbers: dict[DatasetLayout, Array] = {}  # for each group: an index in `Catalog.arrays`
    for field in fields:
        datasets = field.cutout.field_datasets
        for number, layout in enumerate(datasets.layouts):
            array_numbers[layout] = datasets.array_numbers[:, number]
    table = np.stack(list(array_numbers.values()), axis=1)
    # Every axis that some dataset has. This is not about the spec's `join`.
    axes = joined_axes([field.cutout.field_datasets.axes for field in fields])
    return FieldDatasets(table, tuple(array_numbers), axes)


def _merge_cells(
    cutout: Cutout,
    axis_name: str,
    fields: Sequence[Field],
    channels_by_field: Sequence[list[Channel]],
) -> Cutout:
    """Give the cutout every cell that some field takes on one axis.

    The cells are divided into evenly spaced runs, of which each field needs all or nothing.
    In each run, only the channels of the fields that need it are read.
    """
    fields_by_cell: dict[int, list[int]] = {}
    for field_number, field in enumerate(fields):
        for cell in field.cutout.axes[axis_name].offsets:
            fields_by_cell.setdefault(cell, []).append(field_number)
    cells = tuple(sorted(fields_by_cell))

    cell_runs: list[CellRun] = []
    for index, cell in enumerate(cells):
        if cell_runs:
            previous = cell_runs[-1].offsets
            step = cell - previous[-1]
            keeps_spacing = len(previous) == 1 or step == previous.step
            if keeps_spacing and fields_by_cell[previous[0]] == fields_by_cell[cell]:
                extended = range(previous.start, cell + 1, step)
                cell_runs[-1] = cell_runs[-1]._replace(offsets=extended)
                continue
        needed_channels: set[Channel] = set()
        for field_number in fields_by_cell[cell]:
            needed_channels.update(channels_by_field[field_number])
        unused_runs = _find_unused_channel_runs(cutout, needed_channels)
        cell_runs.append(CellRun(axis_name, range(cell, cell + 1), index, unused_runs))

    axes = dict(cutout.axes)
    axes[axis_name] = axes[axis_name]._replace(offsets=cells)
    return dataclasses.replace(cutout, axes=axes, cell_runs=tuple(cell_runs))


def _find_unused_channel_runs(cutout: Cutout, needed_channels: set[Channel]) -> frozenset[int]:
    """Return the numbers of the cutout's channel runs that hold none of the needed channels."""
    unused = set()
    for number, run in enumerate(cutout.channel_runs):
        if not any((run.dataset, channel) in needed_channels for channel in run.channels):
            unused.add(number)
    return frozenset(unused)
