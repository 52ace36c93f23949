"""Gathers trajectories into the units that a `fraction` keeps together, and hashes their names.

The spec's `by` says what a unit is: a sample, a group, a file, the value of a capture in the files'
names, or that of a label. Units are ranked by the hashes of their names, and not by their order, so
that adding or moving files shifts few samples to another split.

Users' splits rest on these hashes, so they must be the same in every release.
"""

import os
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._catalog.labels.classes import classify
from dali_cosmo._catalog.labels.exact import concatenate_groups
from dali_cosmo._catalog.labels.pairing import normalize_key
from dali_cosmo._catalog.labels.tables import Labels
from dali_cosmo._catalog.scan.groups import Group
from dali_cosmo._catalog.splits.subsets import Units, number_by_first_occurrence
from dali_cosmo._sampling import randomness
from dali_cosmo._spec.paths import PLACEHOLDER, disambiguate_names, fill_placeholders
from dali_cosmo._spec.schema import Schema

TABLE_ROW = "table row"  # the unit of samples that share a row of a label's table
FIRST_SAMPLE_AXIS = "the first n of nn"  # of samples that differ only on the second axis of `nn`


def gather_units(
    schema: Schema,
    groups: Sequence[Group],
    labels: Labels,
    candidates: Array,
    groups_and_rows: Sequence[Array],
) -> Units:
    """Gather the candidates for the splits into units.

    `candidates` has their numbers, counted through the stored rows of all groups. `groups_and_rows`
    has two arrays: each candidate's group, and its row in that group.
    """
    group_numbers, rows = groups_and_rows
    [by] = schema.fraction_settings("by") or [None]
    if by is None:
        # Samples that share a label's row are often one simulation, which must not be divided.
        choices = [
            _gather_by_first_axis(groups, group_numbers, rows),
            _gather_by_table_row(schema, groups, group_numbers, rows),
        ]
        shared_units = [units for units in choices if units is not None]
        if shared_units:
            units = min(shared_units, key=lambda units: len(np.unique(units.ids)))
        else:
            units = _gather_by_sample(groups, candidates, group_numbers, rows)
    elif by == "sample":
        units = _gather_by_sample(groups, candidates, group_numbers, rows)
    elif by == "group":
        units = Units(by, ids=group_numbers, hashes=_hash_groups(groups)[group_numbers])
    elif by == "file":
        units = _gather_by_text(by, _name_files(groups), group_numbers)
    elif by in labels.tables:
        units = _gather_by_label(schema, by, groups, labels, candidates)
    else:
        units = _gather_by_text(by, [group.captures[by] for group in groups], group_numbers)

    if "order" in schema.fraction_settings("identity"):
        return units._replace(hashes=None)
    return units


def _gather_by_sample(
    groups: Sequence[Group], candidates: Array, group_numbers: Array, rows: Array
) -> Units:
    hashes = randomness.hash_counters(_hash_groups(groups)[group_numbers], rows)
    return Units("sample", ids=candidates, hashes=hashes)


def _gather_by_first_axis(
    groups: Sequence[Group], group_numbers: Array, rows: Array
) -> Units | None:
    """Make a unit of each index on the first of two sample axes. None if there is just one."""
    if groups[0].sample_shape is None:
        return None
    inner_lengths = np.array([(group.sample_shape or (1, 1))[1] for group in groups])
    outer_rows = rows // inner_lengths[group_numbers]
    hashes = randomness.hash_counters(_hash_groups(groups)[group_numbers], outer_rows)
    return Units(FIRST_SAMPLE_AXIS, number_by_first_occurrence(hashes), hashes)


def _gather_by_text(by: str, text_of_group: Sequence[str], group_numbers: Array) -> Units:
    """Make a unit of the groups that have the same text, such as their file's name."""
    group_hashes = _hash_names([text] for text in text_of_group)
    group_ids = number_by_first_occurrence(group_hashes)
    return Units(by, ids=group_ids[group_numbers], hashes=group_hashes[group_numbers])


def _gather_by_label(
    schema: Schema, name: str, groups: Sequence[Group], labels: Labels, candidates: Array
) -> Units:
    """Make a unit of the trajectories that have the same value of a label."""
    table_rows = labels.kept.searchsorted(candidates)
    ids = number_by_first_occurrence(labels.tables[name].values[table_rows])
    # The hash is of the stored values or their bins, which no `normalize` or order of `classes`
    # changes.
    label = schema.labels[name]
    parts_by_group = labels.stored[name]
    if label.bin:
        parts_by_group = classify(name, label, groups, parts_by_group)
    return Units(name, ids, hashes=_hash_rows(concatenate_groups(parts_by_group)[table_rows]))


def _gather_by_table_row(
    schema: Schema, groups: Sequence[Group], group_numbers: Array, rows: Array
) -> Units | None:
    """Make a unit of the trajectories that share a row of a label's table.

    Gives None if there is no label of which some share a row, but not all.
    """
    for hashes in _hash_table_rows(schema, groups, group_numbers, rows):
        ids = number_by_first_occurrence(hashes)
        if 1 < len(np.unique(ids)) < len(ids):
            return Units(TABLE_ROW, ids, hashes)
    return None


def _hash_table_rows(
    schema: Schema, groups: Sequence[Group], group_numbers: Array, rows: Array
) -> Iterator[Array]:
    """For each label whose rows are used repeatedly, yield the hash of each trajectory's row.

    The label with the greatest `repeat` comes first.
    """
    repeats_by_label = {name: _count_repeats(schema, name, groups) for name in schema.labels}
    for name in sorted(schema.labels, key=lambda name: -repeats_by_label[name].max()):
        label = schema.labels[name]
        repeats = repeats_by_label[name]
        if repeats.max() == 1 and label.row is None:
            continue
        row_pattern = str(label.row)
        if set(PLACEHOLDER.findall(row_pattern)) & set(schema.joined_captures):
            continue  # its rows belong to the files of a join, and not to whole trajectories

        parts = [group.labels[name][0] for group in groups]
        tables = {part.path: part.path.identity for part in parts}
        table_names = disambiguate_names(
            {table: os.path.basename(table) for table in tables.values()}
        )
        names = []
        for part, group in zip(parts, groups, strict=True):
            row_key = normalize_key(fill_placeholders(row_pattern, group.captures))
            names.append((table_names[tables[part.path]], part.name, str(row_key)))
        # With `row`, the name says which row it is. With `repeat`, a counter does.
        counters = rows // repeats[group_numbers] if label.row is None else np.zeros_like(rows)
        yield randomness.hash_counters(_hash_names(names)[group_numbers], counters)


def _count_repeats(schema: Schema, name: str, groups: Sequence[Group]) -> Array:
    """For each group, count the trajectories that get one row of a label's table.

    Under `nn`, a table that is a group's own tells no more than the first axis does.
    """
    repeats = np.full(len(groups), schema.labels[name].repeat)
    if groups[0].sample_shape:
        parts = [group.labels[name][0] for group in groups]
        tables = {(part.path, part.name) for part in parts}
        if len(tables) < len(groups):
            repeats *= [part.repeat for part in parts]
    return repeats


def _name_files(groups: Sequence[Group]) -> list[str]:
    """Name each group's file, with only as many of its folders as set it apart from the others."""
    # URLs that differ only in their query print alike, so it is their identities that are used.
    identities = [group.path_template.identity for group in groups]
    names = [group.name for group in groups]
    name_by_identity = disambiguate_names(dict(zip(identities, names, strict=True)))
    return [name_by_identity[identity] for identity in identities]


def _hash_groups(groups: Sequence[Group]) -> Array:
    """Hash each group's name, which is its file's name and its match in that file."""
    matches = [group.match for group in groups]
    return _hash_names(zip(_name_files(groups), matches, strict=True))


def _hash_names(names: Iterable[Sequence[str]]) -> Array:
    """Give a uint64 for each name, which consists of one or more texts."""

    def hash_name(texts: Sequence[str]) -> int:
        quoted = [ascii(text) for text in texts]
        return randomness.make_key("name", *quoted)

    return np.fromiter(map(hash_name, names), np.uint64)


def _hash_rows(values: Array) -> Array:
    """Give a uint64 for each row of a label's values, whatever number type they are stored in."""
    rows = values.reshape(len(values), -1)
    if rows.dtype.kind == "U":
        distinct_rows, inverse = np.unique(rows, return_inverse=True, axis=0)
        return np.asarray(_hash_names(distinct_rows.tolist())[inverse.ravel()])
    hashes = np.zeros(len(rows), np.uint64)
    for column in rows.T:
        numbers = column.astype(np.float64) + 0.0  # -0.0 becomes 0.0
        hashes = randomness.hash_counters(hashes, numbers.view(np.int64))
    return hashes
