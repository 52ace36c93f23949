"""Applies the spec's `join`: concatenates groups whose paths differ only in a capture.

With `files: run*/snap_{step}.h5` and `join: {t: step}`, the snapshots of each run become one group,
in the order of their steps. The groups that are concatenated are the *segments* of the join.

No values are copied. Each joined dataset is a virtual one, as in HDF5, whose sources are the
segments' datasets.
"""

import itertools
from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple

from dali_cosmo._arrays import int64_array
from dali_cosmo._catalog.checks.missing_segments import (
    JoinedBox,
    require_no_missing_segment,
    require_same_segments,
)
from dali_cosmo._catalog.scan.groups import Group, parse_number
from dali_cosmo._errors import DataError
from dali_cosmo._formats import virtual
from dali_cosmo._formats.stored_array import StoredArray
from dali_cosmo._spec.dates import is_packed_date, parse_date_as_seconds
from dali_cosmo._spec.schema import Schema


def join_groups(schema: Schema, groups: Sequence[Group]) -> Sequence[Group]:
    """Return one group for each join. Without `join` in the spec, the groups stay as they are."""
    # The order is z, y, x, t. Space comes first, so each snapshot may be divided in its own way.
    axes = sorted(schema.join, reverse=True)
    captures_by_axis = schema.joined_by
    boxes_by_axis: dict[str, list[JoinedBox]] = {}
    for number, axis in enumerate(axes):
        later_captures = [captures_by_axis[later_axis] for later_axis in axes[number + 1 :]]
        joins = sort_into_joins(groups, captures_by_axis[axis], later_captures)
        groups = [_join_segments(schema, axis, segments) for segments in joins]
        if axis != "t" and schema.gaps != "ignore":
            boxes_by_axis[axis] = _describe_boxes(schema, axis, joins, groups)
    for group in groups:
        if group.absent:  # a segment may lack a field or label, but a finished group may not
            first_reason = next(iter(group.absent.values()))
            raise DataError(first_reason)
    for axis, boxes in boxes_by_axis.items():
        require_same_segments(axis, boxes)
    return groups


# Which groups make up a join, and in which order.


def sort_into_joins(
    groups: Sequence[Group], captures: Sequence[str], later_captures: Sequence[Sequence[str]]
) -> list[list[Group]]:
    """Sort the groups into joins along one axis, and return the segments of each, in order.

    `captures` give the order on this axis. `later_captures` are those of each axis that is still
    to be joined, on which the segments of one join must lie at the same position.
    """
    later_positions = [positions_in_join(groups, axis_captures) for axis_captures in later_captures]
    segments_by_join: dict[object, list[Group]] = {}
    for group, *positions in zip(groups, *later_positions, strict=True):
        join_key = (group.path_template, group.match, *positions)
        segments_by_join.setdefault(join_key, []).append(group)
    return [_sort_segments(segments, captures) for segments in segments_by_join.values()]


def _sort_segments(segments: Sequence[Group], captures: Sequence[str]) -> list[Group]:
    """Sort the segments of one join by their positions, which must all differ."""
    segment_at: dict[float, Group] = {}
    for position, segment in zip(positions_in_join(segments, captures), segments, strict=True):
        if position in segment_at:
            raise DataError(
                f"{segment_at[position].describe()} and {segment.describe()} both have "
                f"{'-'.join(captures)} = {_captured_text(segment, captures)}, so `join` cannot put "
                "them in order. Leave one out."
            )
        segment_at[position] = segment
    return [segment_at[position] for position in sorted(segment_at)]


def positions_in_join(segments: Sequence[Group], captures: Sequence[str]) -> list[float]:
    """Return each segment's position in its join: its captured number, or its date in seconds.

    Either all are read as dates or none is. Otherwise 1980 would come before 1979-07.
    """
    texts = [_captured_text(segment, captures) for segment in segments]
    positions = [parse_number(text) for text in texts]
    if _are_dates(texts, positions):
        positions = [parse_date_as_seconds(text) for text in texts]
    valid_positions = [position for position in positions if position is not None]
    if len(valid_positions) == len(segments):
        return valid_positions

    # A plain number fails only because another text made all count as dates, so blame it last.
    failed = [index for index, position in enumerate(positions) if position is None]
    not_numbers = [index for index in failed if parse_number(texts[index]) is None]
    if not_numbers:
        culprit = not_numbers[0]
        expected = "a number or a date"
    else:
        culprit = failed[0]
        expected = "a date like the others,"
    raise DataError(
        f"{segments[culprit].describe()}: capture {'-'.join(captures)} is {texts[culprit]!r:.60}, "
        f"not {expected} such as 2019-10-01, so `join` cannot put it in order. Capture only that "
        "part, or each part of a date, as in `join: {t: [year, month]}`."
    )


def has_dates(segments: Sequence[Group], captures: Sequence[str]) -> bool:
    """Whether the segments' positions are dates, rather than plain numbers."""
    texts = [_captured_text(segment, captures) for segment in segments]
    return _are_dates(texts, map(parse_number, texts))


def _are_dates(texts: Sequence[str], numbers: Iterable[float | None]) -> bool:
    """Whether some text is no number, or all are dates without separators, such as 20191231."""
    return None in numbers or all(map(is_packed_date, texts))


def _captured_text(segment: Group, captures: Sequence[str]) -> str:
    """Return what a segment captured. Several captures are the parts of a date: 2019-10."""
    return "-".join([segment.captures[name] for name in captures])


# Concatenating the segments of one join.


class _SegmentedDataset(NamedTuple):
    """One dataset of a field, as the segments of a join store it."""

    field: str
    number: int  # among the field's datasets
    arrays: list[StoredArray]  # one for each segment
    axes: str  # once it is joined
    is_stacked: bool  # whether the segments lack the join's axis, as in `np.stack`
    resolution: int  # its cells for each cell of the base grid, on the join's axis


def _join_segments(schema: Schema, axis: str, segments: Sequence[Group]) -> Group:
    """Concatenate the segments' datasets along `axis`. All else comes from the first segment."""
    first = segments[0]
    absent = _find_absent(schema, axis, segments)
    datasets = _list_datasets_to_join(schema, axis, segments, absent)
    fields = {name: list(arrays) for name, arrays in first.fields.items()}
    joined_arrays: dict[object, StoredArray] = {}
    segment_lengths: list[float] | None = None
    # Stacked datasets come last, since they need the segments' lengths from the others.
    for dataset in sorted(datasets, key=lambda dataset: dataset.is_stacked):
        # Fields that name the same dataset share one joined array.
        key = (id(dataset.arrays[0]), id(dataset.arrays[-1]), dataset.axes, dataset.is_stacked)
        if key not in joined_arrays:
            sources = _list_sources(dataset, segment_lengths)
            joined_arrays[key] = _concatenate(sources, dataset.axes, axis, dataset.is_stacked)
        joined_array = joined_arrays[key]
        fields[dataset.field][dataset.number] = joined_array
        if not dataset.is_stacked and len(joined_array.sources) == len(segments):
            segment_lengths = _measure_segments(dataset, axis, segment_lengths)
    group = first._replace(fields=fields, absent=absent)
    _require_same_total_length(group, axis, datasets)

    if axis == "t":
        frames = [1] * len(segments)
        if segment_lengths:
            frames = [int(length) for length in segment_lengths]
        return group._replace(segments=segments, segment_lengths=frames)
    if schema.gaps != "ignore" and datasets:
        _require_no_missing_segment(schema, axis, segments, datasets)
    return group


def _find_absent(schema: Schema, axis: str, segments: Sequence[Group]) -> dict[str, str]:
    """Return the fields and labels that the joined group lacks, each with the reason.

    Those are all that the first segment lacks, and those that a later one lacks but is needed for.
    """
    absent = dict(segments[0].absent)
    for segment in segments:
        for name, reason in segment.absent.items():
            if axis == "t":
                keys = schema.fields.get(name) or schema.labels[name]
                needs_every_segment = keys.has_time
            else:
                needs_every_segment = name in schema.fields
            if needs_every_segment:
                absent.setdefault(name, reason)
    return absent


def _list_datasets_to_join(
    schema: Schema, axis: str, segments: Sequence[Group], absent: Container[str]
) -> list[_SegmentedDataset]:
    """Return the datasets that have the join's axis, or that gain it from the join."""
    datasets = []
    for name, field in schema.fields.items():
        if name in absent:
            continue
        resolution = 1 if axis == "t" else field.resolution
        for number, entry in enumerate(field.entries):
            is_stacked = axis == "t" and schema.gives_one_frame(field, entry)
            axes = entry.axes or ""
            if is_stacked:
                axes = schema.joined_axes_of(field, entry)
            if axis in axes:
                arrays = [segment.fields[name][number] for segment in segments]
                datasets.append(
                    _SegmentedDataset(name, number, arrays, axes, is_stacked, resolution)
                )
    return datasets


def _list_sources(
    dataset: _SegmentedDataset, segment_lengths: Sequence[float] | None
) -> list[StoredArray]:
    """Return the arrays that follow each other in the joined dataset."""
    if not dataset.is_stacked:
        # Neighbouring segments may share one side file, which holds the cells of them all.
        repeats = itertools.groupby(dataset.arrays, lambda array: array.key)
        return [next(same_arrays) for _, same_arrays in repeats]
    if not segment_lengths or not any(segment_lengths):
        return dataset.arrays
    # Other datasets have several frames in a file, and this one stands for each of them.
    sources = []
    for array, length in zip(dataset.arrays, segment_lengths, strict=True):
        sources += [array] * int(length)
    return sources


def _concatenate(
    sources: Sequence[StoredArray], axes: str, axis: str, is_stacked: bool
) -> StoredArray:
    """Describe the virtual dataset, with these `axes`, that joins the sources along `axis`."""
    _require_joinable_shapes(sources, axes, axis, is_stacked)
    first = sources[0]
    dimension = axes.index(axis)
    shape = list(first.shape)
    if is_stacked:
        lengths = int64_array([1] * len(sources))
        shape.insert(dimension, len(sources))
    else:
        lengths = int64_array([source.shape[dimension] for source in sources])
        shape[dimension] = int(lengths.sum())
    mappings = virtual.join_mappings(shape, dimension, lengths, is_stacked)
    return first.made_of(sources, mappings, shape).replace(join_axis=dimension)


# Checking that the segments fit together.


def _require_joinable_shapes(
    sources: Sequence[StoredArray], axes: str, axis: str, is_stacked: bool
) -> None:
    """Raise unless the sources have the expected rank, and one shape apart from `axis`."""
    first = sources[0]
    dimension = axes.index(axis)
    rank = len(axes) - 1 if is_stacked else len(axes)

    def shape_without_axis(array: StoredArray) -> tuple[int, ...]:
        if is_stacked:
            return array.shape
        return array.shape[:dimension] + array.shape[dimension + 1 :]

    earliest_by_shape = {source.shape: source for source in reversed(sources)}
    for source in earliest_by_shape.values():
        if len(source.shape) == rank and shape_without_axis(source) == shape_without_axis(first):
            continue
        if source is first:
            expected = f"`axes` names {rank} axes"
        else:
            expected = f"{first.path}: {first.name} has {first.shape}"
        raise DataError(
            f"{source.path}: {source.name} has shape {source.shape}, but {expected}. The files of "
            f"one `join` must have one shape, apart from {axis}. Leave it out."
        )


def _measure_segments(
    dataset: _SegmentedDataset, axis: str, expected_lengths: Sequence[float] | None
) -> list[float]:
    """Return the dataset's length in each segment, in frames or in cells of the base grid.

    Raises if those differ from another dataset's lengths, since the two would drift apart.
    """
    dimension = dataset.axes.index(axis)
    resolution = dataset.resolution
    lengths = [array.shape[dimension] / resolution for array in dataset.arrays]
    if expected_lengths is None:
        return lengths
    for array, length, expected in zip(dataset.arrays, lengths, expected_lengths, strict=True):
        if length != expected:
            raise DataError(
                f"{array.path}: {array.name} has {length * resolution:g} {_unit_of(axis)}, but "
                f"another field has {expected * resolution:g} there. In a `join`, all need the "
                "same number in each file."
            )
    return lengths


def _require_same_total_length(
    group: Group, axis: str, datasets: Sequence[_SegmentedDataset]
) -> None:
    """Raise unless all the joined datasets of a group are equally long on `axis`."""
    array_by_length = {}
    for dataset in datasets:
        array = group.fields[dataset.field][dataset.number]
        length = array.shape[dataset.axes.index(axis)] / dataset.resolution
        array_by_length[length] = array
    if len(array_by_length) > 1:
        (first_length, first), (second_length, second), *_ = array_by_length.items()
        raise DataError(
            f"{second.path}: {second.name} has {second_length:g} {_unit_of(axis)} in all, but "
            f"{first.name} has {first_length:g} in the join from {first.path} on. Is a file "
            "missing?"
        )


def _unit_of(axis: str) -> str:
    return "frames" if axis == "t" else f"cells on {axis}"


def _require_no_missing_segment(
    schema: Schema, axis: str, segments: Sequence[Group], datasets: Sequence[_SegmentedDataset]
) -> None:
    """Raise if a file seems to be missing from the middle of a join in space."""
    positions = positions_in_join(segments, schema.joined_by[axis])
    divided_datasets = [
        (dataset.arrays, dataset.axes.index(axis))
        for dataset in datasets
        if dataset.arrays[0] is not dataset.arrays[-1]  # not one side file for all segments
    ]
    require_no_missing_segment(axis, positions, divided_datasets)


def _describe_boxes(
    schema: Schema, axis: str, joins: Sequence[Sequence[Group]], groups: Sequence[Group]
) -> list[JoinedBox]:
    """Describe the simulation box that each join along a spatial axis has put together.

    A box that lacks its first or last file shows only in comparison with the others.
    """
    datasets_with_axis = []
    for name, field in schema.fields.items():
        for number, axes in enumerate(field.dataset_axes):
            if axis in axes:
                datasets_with_axis.append((name, number, axes.index(axis)))
    boxes = []
    for segments, group in zip(joins, groups, strict=True):
        for name, number, dimension in datasets_with_axis:
            if group.has(name):
                array = group.fields[name][number]
                cells = array.shape[dimension] // schema.fields[name].resolution
                positions = positions_in_join(segments, schema.joined_by[axis])
                run = (group.path_template, group.match)
                boxes.append(JoinedBox(group.path, run, positions, cells))
                break  # the group's other datasets are as long
    return boxes
