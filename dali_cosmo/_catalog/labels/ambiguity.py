"""Refuses a label that could be paired with the samples in two ways, and asks the spec to choose.

In each of these cases the shapes fit either way, so a wrong guess would give wrong labels silently.
"""

from collections.abc import Sequence

from dali_cosmo._catalog.checks.shapes import DatasetWithAxes, iterate_field_datasets
from dali_cosmo._catalog.scan.groups import Group, LabelPart
from dali_cosmo._errors import SpecError
from dali_cosmo._spec.keys import LabelKeys
from dali_cosmo._spec.paths import fill_placeholders
from dali_cosmo._spec.schema import Schema
from dali_cosmo._storage.stores.path import StorePath


def require_clear_axes(schema: Schema, name: str, groups: Sequence[Group]) -> None:
    """Ask for `axes` if a label's samples could be on its last axis, or an axis could be time."""
    # A program that stores the fields' samples last, such as MATLAB, does so for labels too.
    samples_may_be_last = not schema.labels[name].attribute and _stores_samples_last(schema)
    has_given_axes = all(part.has_given_axes for part in groups[0].labels[name])
    if has_given_axes or not (samples_may_be_last or schema.is_timed):
        return

    frame_counts_by_group = [
        _count_frames(datasets) for datasets in iterate_field_datasets(schema, groups)
    ]
    parts_by_group = [group.labels[name] for group in groups]
    for parts in zip(*parts_by_group, strict=False):  # one dataset's part in each group
        first = parts[0]
        if first.has_given_axes:
            continue
        shapes = [part.values.shape for part in parts]
        finding = f"labels.{name}.axes: {first.name} in {first.path} has shape {shapes[0]}"
        if samples_may_be_last and all(map(_has_equal_ends, shapes)):
            columns = "c" * (len(shapes[0]) - 1)
            raise SpecError(
                f"{finding}, and the fields have their samples last, so either end could count the "
                f"samples. Write `axes: {columns}n` if they come last here too, or else "
                f"`axes: n{columns}`."
            )
        if all(map(_may_run_along_time, shapes, frame_counts_by_group)):
            raise SpecError(
                f"{finding}, and a trajectory has {min(frame_counts_by_group[0])} frames, so it "
                "may run along time. Name its axes, of n, t and c, as in `axes: t` or `axes: nc`."
            )


def require_clear_row_numbers(name: str, label: LabelKeys, groups: Sequence[Group]) -> None:
    """Refuse to count the rows of a text table past a line that is empty or commented out.

    Such a line gives no row. If it stood for a sample, all later rows would move up.
    """
    for last_row, part in _find_last_rows_asked(name, label, groups):
        # An empty line stood for no sample if the other rows are just as many as the samples.
        has_row_per_sample = last_row == len(part.values) - 1
        for omitted in part.table.omitted:
            if omitted.row <= last_row and (omitted.is_comment or not has_row_per_sample):
                kind = "a row that is commented out" if omitted.is_comment else "an empty row"
                raise SpecError(
                    f"labels.{name}.row: {part.path}: line {omitted.line} is {kind}, but `row` "
                    "counts rows, so later samples could get a neighbour's labels. Look rows up "
                    "by a `key` column; or delete the line, if no sample has its number."
                )


def _stores_samples_last(schema: Schema) -> bool:
    """Whether n is the last axis of any field's dataset."""
    for field in schema.fields.values():
        if any(axes.endswith("n") for axes in field.dataset_axes):
            return True
    return False


def _has_equal_ends(shape: tuple[int, ...]) -> bool:
    return len(shape) > 1 and shape[0] == shape[-1] and shape[0] > 1


def _may_run_along_time(shape: tuple[int, ...], frame_counts: set[int]) -> bool:
    return any(size != 1 and size in frame_counts for size in shape)


def _count_frames(datasets: Sequence[DatasetWithAxes]) -> set[int]:
    """Collect the numbers of frames that these datasets have. Of a join, its first file counts."""
    counts = set()
    for dataset in datasets:
        shape = dataset.array.segments()[0].shape
        is_snapshot = len(shape) != len(dataset.axes)  # which gets its t only from the join
        if "t" in dataset.axes and not is_snapshot:
            counts.add(shape[dataset.axes.index("t")])
    return counts - {0}


def _find_last_rows_asked(
    name: str, label: LabelKeys, groups: Sequence[Group]
) -> list[tuple[int, LabelPart]]:
    """For each table that has lines without a row, find the highest row that a file asks for."""
    last_by_path: dict[StorePath, tuple[int, LabelPart]] = {}
    for group in groups:
        for segment in group.segments or [group]:
            for part in segment.labels.get(name, ()):
                if not part.table.omitted:
                    continue
                row = fill_placeholders(str(label.row), segment.captures)
                if row.isdecimal():
                    last_row, _ = last_by_path.get(part.path, (-1, part))
                    last_by_path[part.path] = (max(last_row, int(row)), part)
    return list(last_by_path.values())
