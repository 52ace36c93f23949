"""What a fraction keeps together, and the names by whose hashes it ranks those units.

Users' splits rest on these hashes, so they must be the same in every release.
"""

import os
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._catalog.labels.rows import as_key
from dali_cosmo._catalog.labels.tables import Labels
from dali_cosmo._catalog.labels.values import identifying
from dali_cosmo._catalog.scan.groups import Group
from dali_cosmo._catalog.splits.subsets import Units, numbered_as_they_come
from dali_cosmo._sampling import streams
from dali_cosmo._spec.paths import PLACEHOLDER, filled, told_apart
from dali_cosmo._spec.schema import Schema

TABLE_ROW = "table row"


def units_of(
    schema: Schema, groups: Sequence[Group], labels: Labels, members: Array, places: Sequence[Array]
) -> Units:
    """`members` count the stored rows of all groups; `places` has the group and row of each."""
    in_group, row = places
    [by] = schema.of_fractions("by") or [None]
    is_named = "order" not in schema.of_fractions("identity")
    for names in () if by else _table_rows(schema, groups, in_group, row):
        numbers = numbered_as_they_come(names)
        if 1 < len(np.unique(numbers)) < len(numbers):
            return Units(TABLE_ROW, numbers, names if is_named else None)
    files = told_apart({group.family: group.name for group in groups})
    if by in (None, "sample", "group"):
        numbers = in_group if by == "group" else members
        keys = _keys((files[group.family], group.match) for group in groups)[in_group]
        names = keys if by == "group" or not is_named else streams.hashed(keys, row)
    elif by in labels.tables and by != "file":
        kept = labels.kept.searchsorted(members)
        numbers = numbered_as_they_come(labels.tables[by].values[kept])
        names = _of_values(identifying(by, schema.labels[by], groups, labels.stored[by])[kept])
    else:
        words = (files[group.family] if by == "file" else group.captures[by] for group in groups)
        keys = _keys((word,) for word in words)
        numbers, names = numbered_as_they_come(keys)[in_group], keys[in_group]
    return Units(by or "sample", numbers, names if is_named else None)


def _table_rows(
    schema: Schema, groups: Sequence[Group], in_group: Array, row: Array
) -> Iterator[Array]:
    """For each label whose rows samples may share: the name of each member's row."""
    for name, label in sorted(schema.labels.items(), key=lambda each: -each[1].repeat):
        is_by_segment = set(PLACEHOLDER.findall(str(label.row))) & set(schema.joined_captures)
        if (label.repeat == 1 and label.row is None) or is_by_segment:
            continue
        parts = [group.labels[name][0] for group in groups]
        files = told_apart({part.path: os.path.basename(part.path) for part in parts})
        keys = _keys(
            (files[part.path], part.name, str(as_key(filled(str(label.row), group.captures))))
            for part, group in zip(parts, groups, strict=True)
        )
        yield streams.hashed(keys[in_group], row // label.repeat * (label.row is None))


def _keys(names: Iterable[Sequence[str]]) -> Array:
    return np.fromiter((streams.key("name", *map(ascii, name)) for name in names), np.uint64)


def _of_values(values: Array) -> Array:
    rows = values.reshape(len(values), -1)
    if rows.dtype.kind == "U":
        distinct, which = np.unique(rows, return_inverse=True, axis=0)
        return np.asarray(_keys(distinct.tolist())[which.ravel()])
    names = np.zeros(len(rows), np.uint64)
    for column in rows.T:
        names = streams.hashed(names, (column.astype(np.float64) + 0.0).view(np.int64))
    return names
