"""Pairs a label's stored values with the trajectories of each group, and with their frames.

A label's dataset or table may have

- a row for each trajectory, or with `repeat`, one for each so many of them;
- a row for each group, which `row` picks by its number or by a `key` column;
- no rows at all, so that all trajectories of the group share its values.

A label has a *part* for each of its datasets or columns. Each part is paired on its own.
"""

import itertools
import math
import re
from collections.abc import Sequence

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._catalog.checks.shapes import frames_in_region
from dali_cosmo._catalog.fields.timeline import Timeline
from dali_cosmo._catalog.labels.ambiguity import require_clear_axes, require_clear_row_numbers
from dali_cosmo._catalog.labels.exact import Parts, concatenate_exactly
from dali_cosmo._catalog.scan.groups import Group, LabelPart, parse_number, remedy_for_misfit
from dali_cosmo._errors import DataError, SpecError, short_repr
from dali_cosmo._spec.paths import fill_placeholders
from dali_cosmo._spec.schema import Schema

_RowsByKey = dict[object, list[int]]  # the rows that hold each value of a table's `key` column


def pair_label(
    schema: Schema,
    name: str,
    groups: Sequence[Group],
    rows_per_group: Sequence[int],
    timeline: Timeline,
) -> list[Parts]:
    """Give each group's stored values of a label, with a row for each of its trajectories.

    Each array has the axes: trajectories, frames (if the label has time), and then its columns.
    """
    label = schema.labels[name]
    require_clear_axes(schema, name, groups)
    if label.row is not None and label.key is None:
        require_clear_row_numbers(name, label, groups)

    pairer = _Pairer(schema, name, groups[0])
    is_timed = label.has_time
    is_list_in_spec = label.is_joined  # even a list of one; this is not the spec's `join`
    parts_by_group = []
    first_shape = None
    regions = zip(timeline.starts.tolist(), timeline.lengths.tolist(), strict=True)
    for group, num_rows, region in zip(groups, rows_per_group, regions, strict=True):
        first_frame, num_frames = region
        leading_shape = (num_rows, num_frames) if is_timed else (num_rows,)
        parts = [
            pairer.pair(group, part_number, leading_shape, first_frame)
            for part_number in range(len(group.labels[name]))
        ]
        if is_list_in_spec or len(parts) > 1:  # the parts will be put side by side, as columns
            parts = [_flatten_columns(part, leading_shape) for part in parts]
            shape: tuple[int, ...] = (sum(part.shape[-1] for part in parts),)
        else:
            shape = parts[0].shape[len(leading_shape) :]
        if first_shape is None:
            first_shape = shape
        if shape != first_shape:
            raise DataError(
                f"{group.path}: {name} gives labels of shape {shape}, but {groups[0].path} gives "
                f"{first_shape}. Labels must have one shape; {remedy_for_misfit(group, groups)}."
            )
        parts_by_group.append(parts)
    return parts_by_group


def normalize_key(text: str) -> object:
    """Give a value that is the same for the keys 7, 007 and 7.0. Other texts stay as they are."""
    number = parse_number(text)
    if number is None:
        return text
    if number % 1 == 0:
        return int(number)
    return number


def _flatten_columns(values: Array, leading_shape: tuple[int, ...]) -> Array:
    num_columns = math.prod(values.shape[len(leading_shape) :])
    return values.reshape(*leading_shape, num_columns)


class _Pairer:
    """Pairs one label's values with one group after another.

    Where values do not fit, its methods raise a `ValueError` with only the end of a message.
    `_make_error` puts the label's key and file in front of that.
    """

    def __init__(self, schema: Schema, name: str, first_group: Group) -> None:
        self._schema = schema
        self._name = name
        self._label = schema.labels[name]
        self._first_group = first_group
        self._asks_for_rows = self._label.row is not None or self._label.repeat > 1
        # A field's `joined_axes` are those of all its datasets together.
        fields_have_rows = any("n" in field.joined_axes for field in schema.fields.values())
        # Whether a dataset without `axes` has its rows first.
        self._has_rows_by_default = self._asks_for_rows or (
            fields_have_rows and not self._label.attribute
        )
        # By the `id` of a key column, since many groups may share a table.
        self._key_indexes: dict[int, _RowsByKey] = {}

    def pair(
        self, group: Group, part_number: int, leading_shape: tuple[int, ...], first_frame: int
    ) -> Array:
        """Give the values of one of the label's parts, for a group.

        `leading_shape` has the group's number of trajectories, and for a label with time, of frames
        in the region. The region begins at the stored frame `first_frame`.
        """
        part = group.labels[self._name][part_number]
        num_rows = leading_shape[0]
        is_timed = len(leading_shape) > 1
        if group.segments and is_timed:
            values = self._join_segments(group, part_number, num_rows)
            has_frames = True
        else:
            values, has_frames = self._pair_rows(group, part, num_rows)
        try:
            if has_frames:
                values = self._cut_to_region(group, values, first_frame, leading_shape[1])
            elif is_timed:  # the label has time but this part has none, so all frames share it
                values = values[:, None]
            shape = leading_shape + values.shape[len(leading_shape) :]
            # What trajectories or frames share is not copied.
            return values if values.shape == shape else np.broadcast_to(values, shape)
        except ValueError as cause:
            if group.segments:  # so that the message shows one trajectory's joined shape
                part = part._replace(name=f"{part.name}, joined,", values=values[0])
            raise self._make_error(group, part, cause) from None

    def _pair_rows(self, group: Group, part: LabelPart, num_rows: int) -> tuple[Array, bool]:
        """Give a part's values for each trajectory, and whether their second axis is frames.

        If the trajectories all share the values, there is a single row.
        """
        try:
            values, axes = self._put_rows_first(part)
            if "n" not in axes:
                if self._asks_for_rows:
                    raise ValueError("`row` and `repeat` need rows. Put n in `axes`.")
                values = values[None]
            elif self._label.row is not None:
                row = self._find_row(group, part, values)
                values = values[row : row + 1]
            else:
                values = self._repeat_rows(group, values, num_rows)
        except ValueError as cause:
            raise self._make_error(group, part, cause) from None
        return values, "t" in axes

    def _put_rows_first(self, part: LabelPart) -> tuple[Array, str]:
        """Transpose a part's values to the order n, t, c. Also gives the axes that it has."""
        axes = part.axes
        if axes is None:
            has_rows = self._has_rows_by_default or part.is_shared_table
            return part.values, "n" if has_rows else ""
        if len(axes) != part.values.ndim:
            raise ValueError(f"{axes!r} names {len(axes)} axes. Give one letter for each.")
        order = sorted(range(len(axes)), key=lambda number: "ntc".index(axes[number]))
        return part.values.transpose(order), axes

    def _find_row(self, group: Group, part: LabelPart, values: Array) -> int:
        """Find the row that the label's `row` picks, once the group's captures are filled in."""
        wanted = fill_placeholders(str(self._label.row), group.captures)
        if part.table.keys is not None:
            rows = self._index_keys(part.table.keys).get(normalize_key(wanted), [])
            if len(rows) != 1:
                where = f"in the rows {short_repr(rows)}" if rows else "nowhere"
                raise ValueError(
                    f"{group.path} asks for {wanted!r:.60}, which the column {self._label.key!r} "
                    f"holds {where}. It must stand once."
                )
            return rows[0]
        num_stored = len(values) if values.ndim else 0
        if not re.fullmatch("[0-9]+", wanted) or int(wanted) >= num_stored:
            raise ValueError(
                f"{group.path} asks for row {wanted!r}. Rows count from 0, so use 0 to "
                f"{num_stored - 1}."
            )
        return int(wanted)

    def _index_keys(self, key_column: Array) -> _RowsByKey:
        if id(key_column) not in self._key_indexes:
            rows_by_key: _RowsByKey = {}
            for row, text in enumerate(key_column.ravel().tolist()):
                rows_by_key.setdefault(normalize_key(text), []).append(row)
            self._key_indexes[id(key_column)] = rows_by_key
        return self._key_indexes[id(key_column)]

    def _repeat_rows(self, group: Group, values: Array, num_rows: int) -> Array:
        """Give each stored row to `repeat` trajectories, which must then all have one."""
        repeat = self._label.repeat
        if values.ndim and len(values) * repeat == num_rows:
            return values.repeat(repeat, axis=0) if repeat > 1 else values
        noun = "trajectories" if self._schema.is_timed else "samples"
        need = "A label needs one row for each"
        if repeat > 1:
            need += f" {repeat}"
        if group.sample_shape and repeat == 1:  # where `repeat` could only pair them wrongly
            hint = (
                f" They lie on two axes, {group.sample_shape}, of which a label may have both or "
                "the first alone."
            )
        else:
            hint = self._guess_remedy(values.shape, num_rows)
        raise ValueError(f"the fields have {num_rows} {noun} in {group.path}. {need}.{hint}")

    def _guess_remedy(self, shape: tuple[int, ...], num_rows: int) -> str:
        """Word a hint for values of this shape that should have had `num_rows` rows."""
        label = self._label
        if label.axes is None and not shape:
            return ' If they all share this one value, write `axes: ""`.'
        if label.axes is None and shape[1:] == (num_rows,):
            return " If its samples come last, write `axes: cn`."
        if label.axes is None and self._schema.is_timed:
            return " If it runs along time, write `axes: t`."
        num_stored = shape[0] if shape else 0
        if 0 < num_stored < num_rows and num_rows % num_stored == 0:
            repeat = num_rows // num_stored
            return (
                f" Is this the whole table? `repeat: {repeat}` would give samples 0 to "
                f"{repeat - 1} its first row, the next {repeat} its second, and so on. Write that "
                "only if it is so."
            )
        if label.file and num_stored > num_rows:
            return (
                ' To pick a row by the file\'s name, write `row: "{capture}"`; for all, `axes: c`.'
            )
        return ""

    def _cut_to_region(
        self, group: Group, values: Array, first_frame: int, num_frames: int
    ) -> Array:
        """Take the region's frames, which must be those that it takes from the fields."""
        frames = frames_in_region(self._schema, group, values.shape[1])
        if len(frames) != num_frames or (frames and frames.start != first_frame):
            raise ValueError(
                f"the fields have {num_frames} frames there. Check `axes`, or give a `region` on t "
                "that both hold."
            )
        return values[:, frames.start : frames.stop : frames.step]

    def _join_segments(self, group: Group, part_number: int, num_rows: int) -> Array:
        """Put a part's values from all files of a join in time end to end, along their frames."""
        first_parts = group.labels[self._name]
        has_frames = "t" in (first_parts[part_number].axes or "")
        segments = group.segments
        if has_frames:  # a label's own `file` may serve several segments, and then counts once
            runs = itertools.groupby(segments, key=self._identify_source)
            segments = [next(run) for _, run in runs]

        by_segment: list[Array] = []
        for segment in segments:
            parts = segment.labels[self._name]
            if len(parts) != len(first_parts):
                raise self._make_segment_shape_error(group, segment)
            values, has_frames = self._pair_rows(segment, parts[part_number], num_rows)
            by_segment.append(values if has_frames else values[:, None])
            if by_segment[-1].shape[2:] != by_segment[0].shape[2:]:
                raise self._make_segment_shape_error(group, segment)

        if not has_frames:  # a file's values stand for each of its frames
            return concatenate_exactly(by_segment, axis=1).repeat(group.segment_lengths, axis=1)
        frame_counts = [values.shape[1] for values in by_segment]
        if len(segments) == len(group.segment_lengths):
            for segment, count, needed in zip(
                segments, frame_counts, group.segment_lengths, strict=True
            ):
                self._require_frames(segment, part_number, count, needed, "in that file")
        else:
            count = sum(frame_counts)
            needed = sum(group.segment_lengths)
            self._require_frames(segments[0], part_number, count, needed, "in the join")
        return concatenate_exactly(by_segment, axis=1)

    def _identify_source(self, segment: Group) -> object:
        """Give a key that is equal for segments that take the same rows of the same datasets."""
        datasets = [(part.path, part.name) for part in segment.labels[self._name]]
        return datasets, fill_placeholders(str(self._label.row), segment.captures)

    def _require_frames(
        self, segment: Group, part_number: int, count: int, needed: int, where: str
    ) -> None:
        if count != needed:
            part = segment.labels[self._name][part_number]
            raise DataError(
                f"labels.{self._name}: {part.path}: {part.name} has {count} frames, but the fields "
                f"have {needed} {where}. Check `axes`; to look a snapshot up in a table, write "
                '`row: "{capture}"`.'
            )

    def _make_segment_shape_error(self, group: Group, segment: Group) -> DataError:
        shape = segment.labels[self._name][0].values.shape
        first_shape = group.labels[self._name][0].values.shape
        return DataError(
            f"{segment.path}: {self._name} has shape {shape}, but in {group.path} it has "
            f"{first_shape}. Labels must have one shape; leave it out."
        )

    def _make_error(self, group: Group, part: LabelPart, cause: ValueError) -> Exception:
        """Complete a `ValueError`'s text: "<key>: <file>: <dataset> has <size>, but <cause>"."""
        label = self._label
        key = "axes" if label.axes is not None else label.source_keys[0]  # such as "dataset"
        size = f"shape {part.values.shape}"
        names_no_dataset = not label.paths[0]
        is_table = label.columns is not None or names_no_dataset
        if is_table and part.values.ndim == 1:
            size = f"{len(part.values)} rows"
        if part.table.omitted:  # a text table's lines that stand where a row could, but give none
            omitted = part.table.omitted[0]
            state = "commented out" if omitted.is_comment else "empty"
            size += f" (line {omitted.line} is {state})"
        message = f"labels.{self._name}.{key}: {part.path}: {part.name} has {size}, but {cause}"
        # If the first file does not fit, the spec is more likely at fault than the file.
        # A join has the very same `captures` as its first segment.
        if group.captures is self._first_group.captures:
            return SpecError(message)
        return DataError(message)
