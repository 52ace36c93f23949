"""Builds a split's catalog: scans its files, checks them against the spec, and lists the samples.

`build_catalog` has the steps in order. The folders beside this file do the work. The class
`Catalog` explains the words group, trajectory and sample.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from dali_cosmo._arrays import Array, int64_array
from dali_cosmo._catalog.catalog import Catalog
from dali_cosmo._catalog.checks import declarations
from dali_cosmo._catalog.checks.alignment import iterate_aligned_datasets
from dali_cosmo._catalog.checks.dated_region import find_dated_frames
from dali_cosmo._catalog.checks.grids import require_fitting_grids
from dali_cosmo._catalog.checks.shapes import fit_shapes, require_fitting_axes
from dali_cosmo._catalog.fields.fitting import fit_field
from dali_cosmo._catalog.fields.geometry import fit_geometry
from dali_cosmo._catalog.fields.timeline import Timeline, check_windows, fit_timeline
from dali_cosmo._catalog.labels.tables import Labels, LabelTable, make_label_tables
from dali_cosmo._catalog.scan.groups import Group, find_groups
from dali_cosmo._catalog.scan.joins import join_groups
from dali_cosmo._catalog.scan.sample_axes import merge_sample_axes, require_same_sample_axes
from dali_cosmo._catalog.splits import subsets
from dali_cosmo._catalog.splits.units import gather_units
from dali_cosmo._errors import DataError, SpecError, format_bytes
from dali_cosmo._formats.stored_array import StoredArray
from dali_cosmo._os.machine import available_memory
from dali_cosmo._spec.schema import Schema
from dali_cosmo._storage.listing import FileMatch, find_files
from dali_cosmo._storage.stores.path import StorePath
from dali_cosmo._storage.versions import FileVersion

_PEAK_BYTES_PER_SAMPLE = 40  # of memory, while a catalog is built


def list_split_files(schema: Schema, split: str) -> dict[StorePath, FileMatch]:
    """List the files that a split's own `files` names, or else the top-level `files`."""
    patterns = schema.split(split).files or schema.files or []
    return find_files(patterns, schema.storage, schema.joined_captures)


def build_catalog(
    schema: Schema, split: str, files: Mapping[StorePath, FileMatch]
) -> tuple[Catalog, list[FileVersion]]:
    """Build the catalog of a split. Also returns the versions of all files that it depends on.

    A version is a file's size and times, by which a later change to the file is noticed.
    """
    # Find the groups. A join may give datasets a time axis, so it changes the schema too.
    unjoined_schema = schema.for_split(split)
    unjoined_groups, file_versions = find_groups(unjoined_schema, split, files)
    unjoined_groups = merge_sample_axes(unjoined_schema, unjoined_groups)
    for group in unjoined_groups:
        if not group.absent:  # the first that has all datasets; the rest are compared later
            require_fitting_axes(unjoined_schema, group)
            break
    schema = unjoined_schema.as_joined()
    groups = join_groups(unjoined_schema, unjoined_groups)
    if schema.join:
        require_same_sample_axes(groups)
    groups = find_dated_frames(schema, groups)

    # Check that the files agree in their shapes, and in the units and coordinates they declare.
    shapes = fit_shapes(schema, groups)
    _require_listable_samples(groups, shapes.rows)
    reference_groups: list[Group] = []
    if declarations.declares_anything(unjoined_groups[0]):
        reference_groups, reference_versions = _scan_reference_file(unjoined_schema, split)
        file_versions += reference_versions
    coordinate_signs = declarations.compare_declarations(
        unjoined_schema, reference_groups + unjoined_groups
    )

    # Work out which cells and frames make a sample, and how each field is read.
    geometry = fit_geometry(schema, split, shapes, coordinate_signs)
    # Each group's datasets with their coordinates, or nothing if no file declares anything. Listing
    # them is also a check: it raises if the datasets of one sample disagree in their coordinates.
    coordinates_by_group = []
    if any(map(declarations.declares_anything, unjoined_groups)):
        coordinates_by_group = list(iterate_aligned_datasets(schema, groups))
    timeline = fit_timeline(schema, split, groups, shapes.frames, coordinates_by_group)
    arrays, array_numbers = _number_arrays(schema, groups)
    fields = {
        name: fit_field(schema, name, geometry, timeline, arrays, array_numbers[name])
        for name in schema.fields
    }
    require_fitting_grids(schema, fields, coordinates_by_group)

    # Choose the split's trajectories, which may depend on their labels.
    labels = make_label_tables(schema, groups, shapes.rows, timeline)
    chosen = _choose_trajectories(schema, split, groups, shapes.rows, labels, timeline)

    catalog = Catalog(
        schema=schema,
        split=split,
        trajectory_group=chosen.group.astype(np.int32),
        trajectory_row=chosen.row,
        trajectory_numbers=chosen.numbers,
        file_of_group=_number_files(groups),
        arrays=arrays,
        geometry=geometry,
        timeline=timeline,
        fields=fields,
        labels=chosen.labels,
        split_ranks=chosen.split_ranks,
        windows_across_gaps=chosen.windows_across_gaps,
    )
    _require_crop_fits_every_sample(catalog)
    return catalog, file_versions


class ReferenceFile(NamedTuple):
    """The first file of the main split, whose units and coordinates other splits must match."""

    split: str  # `train`, or else the spec's first split
    path: StorePath
    file_match: FileMatch


def find_reference_file(schema: Schema, split: str) -> ReferenceFile | None:
    """Find the file to compare a split with. None if it shares the main split's files anyway."""
    main_split = "train" if "train" in schema.split_names else schema.split_names[0]
    main_keys = schema.split(main_split)
    split_keys = schema.split(split)
    if main_keys.files == split_keys.files and main_keys.match == split_keys.match:
        return None
    try:
        main_files = list_split_files(schema, main_split)
    except (DataError, SpecError):
        return None  # the main split's files need not be on this machine
    first_path = next(iter(main_files))
    return ReferenceFile(main_split, first_path, main_files[first_path])


def _scan_reference_file(schema: Schema, split: str) -> tuple[list[Group], list[FileVersion]]:
    """Return the reference file's first group and its file versions, or two empty lists."""
    reference = find_reference_file(schema, split)
    if reference is None:
        return [], []
    files = {reference.path: reference.file_match}
    try:
        groups, file_versions = find_groups(schema, reference.split, files)
        groups = merge_sample_axes(schema, groups[:1])
    except (DataError, SpecError):
        return [], []  # a fault in another split's file must not stop this split
    return groups, file_versions


def _number_files(groups: Sequence[Group]) -> Array:
    """Return the number of each group's file. The files of one join count as one."""
    numbers: dict[StorePath, int] = {}
    return int64_array([numbers.setdefault(group.path_template, len(numbers)) for group in groups])


def _number_arrays(
    schema: Schema, groups: Sequence[Group]
) -> tuple[list[StoredArray], dict[str, Array]]:
    """Put the datasets of all fields into one list, each virtual one followed by its sources.

    Also returns a table of indices into that list for each field, with a row for each group and a
    column for each of the field's datasets. A dataset that is used twice is listed once.
    """
    arrays: list[StoredArray] = []
    index_of: dict[StoredArray, int] = {}
    tables = {}
    for name in schema.fields:
        indices = []
        for group in groups:
            for array in group.fields[name]:
                if array not in index_of:
                    index_of[array] = len(arrays)
                    arrays += array.list_with_sources()
                indices.append(index_of[array])
        tables[name] = int64_array(indices).reshape(len(groups), -1)
    return arrays, tables


class _ChosenTrajectories(NamedTuple):
    """The trajectories that belong to a split. `Catalog` explains the attributes."""

    group: Array
    row: Array
    numbers: Array | None
    labels: dict[str, LabelTable]
    split_ranks: subsets.SplitRanks | None
    windows_across_gaps: int  # how many are left out, because time jumps within them


def _choose_trajectories(
    schema: Schema,
    split: str,
    groups: Sequence[Group],
    rows_per_group: Sequence[int],
    labels: Labels,
    timeline: Timeline,
) -> _ChosenTrajectories:
    """Narrow all the stored trajectories down to those of one split.

    The filters apply in this order: the labels' `keep`, the top-level `select`, the fractions, the
    split's own `where` and `select`, what the top-level `exclude` and other splits' `where` take
    away, and whether a trajectory is long enough for a window.
    """
    group_starts = np.cumsum([0, *rows_per_group])

    def to_group_and_row(numbers: Array) -> tuple[Array, Array]:
        group = group_starts.searchsorted(numbers, "right") - 1
        return group, numbers - group_starts[group]

    keys = schema.split(split)
    is_divided = schema.is_part_of_division(split)
    noun = "trajectories" if schema.is_timed else "samples"

    # Trajectories are numbered through all groups. A filter that drops none returns the same
    # array, which spares copies.
    chosen = labels.kept
    is_exclusion = bool(schema.select and schema.select.exclude is not None)
    is_replaced = bool(keys.select) and not is_divided  # by the split's own `select`
    if not is_exclusion and not is_replaced:
        chosen = subsets.apply_select(chosen, schema.select, "select", noun)

    split_ranks = None
    if is_divided and schema.fractions and split not in schema.held_out_ranges:
        # The order of `select.rows` must not decide which split a sample is in.
        is_reordered = bool(schema.select and schema.select.rows)
        in_stored_order = np.sort(chosen) if is_reordered else chosen
        groups_and_rows = to_group_and_row(in_stored_order)
        units = gather_units(schema, groups, labels, in_stored_order, groups_and_rows)
        is_in_split, split_ranks = subsets.take_fraction(units, schema.fractions, split)
        if is_reordered:
            is_in_split = is_in_split[in_stored_order.searchsorted(chosen)]
        chosen = chosen[is_in_split]

    chosen = subsets.apply_where(chosen, schema, split, labels)
    chosen = subsets.apply_select(chosen, keys.select, f"splits.{split}.select", noun)

    # What is taken away comes after all that counts places, so that no other sample moves.
    chosen = subsets.drop_held_out_ranges(chosen, schema, split, labels)
    if is_exclusion and not keys.has_own_samples:
        remaining = subsets.apply_select(labels.kept, schema.select, "select", noun)
        chosen = chosen[np.isin(chosen, remaining)]
        if len(chosen) == 0:
            raise SpecError(f"select.exclude: leaves nothing for {split}. Exclude fewer.")

    windows_across_gaps = 0
    if schema.has_windows:  # last, so that changing `frames` moves no trajectory to another split
        group, _ = to_group_and_row(chosen)
        has_window, windows_across_gaps = check_windows(schema, split, timeline, groups, group)
        if not has_window.all():
            chosen = chosen[has_window]

    tables = labels.tables  # they have a row for each of `labels.kept`
    numbers = None
    if chosen is not labels.kept:
        numbers = labels.kept.searchsorted(chosen).astype(np.min_scalar_type(len(labels.kept)))
        tables = {name: table.take(numbers) for name, table in tables.items()}
    group, row = to_group_and_row(chosen)
    return _ChosenTrajectories(group, row, numbers, tables, split_ranks, windows_across_gaps)


def _require_listable_samples(groups: Sequence[Group], rows_per_group: Sequence[int]) -> None:
    """Raise if the files hold no samples, or so many that their list would not fit in memory.

    It counts trajectories. Their windows of frames are not listed one by one.
    """
    sample_count = sum(rows_per_group)
    if sample_count == 0:
        array = _first_dataset(groups[0])
        raise DataError(f"{array.path}: {array.name} has no samples, nor has any other file.")
    needed = sample_count * _PEAK_BYTES_PER_SAMPLE
    available = available_memory()
    if needed > available:
        largest_group = groups[rows_per_group.index(max(rows_per_group))]
        array = _first_dataset(largest_group)
        raise DataError(
            f"{array.path}: {array.name} has shape {array.shape}. Listing all {sample_count:,} "
            f"samples would take {format_bytes(needed)}, but {format_bytes(available)} is "
            "available. Check that `axes` has n in the right place, or name fewer files."
        )


def _first_dataset(group: Group) -> StoredArray:
    first_field_arrays = next(iter(group.fields.values()))
    return first_field_arrays[0]


def _require_crop_fits_every_sample(catalog: Catalog) -> None:
    """Where groups have grids of different sizes, raise if one is smaller than the crop.

    This comes last, since a small sample that the split leaves out does no harm.
    """
    for axis in catalog.geometry.space:
        if not axis.group_regions:
            continue
        _, lengths = axis.region_start_and_length(catalog.trajectory_group)
        too_small = np.flatnonzero(lengths < axis.sample_length)
        if len(too_small) == 0:
            continue
        trajectory = too_small[0]
        location = catalog.locate(catalog.samples_of(trajectory)[0])
        in_region = " in the region" if axis.name in catalog.schema.region else ""
        others = f", as do {len(too_small) - 1:,} more" if len(too_small) > 1 else ""
        raise DataError(
            f"{location} has {lengths[trajectory]} cells on {axis.name}{in_region}, fewer than "
            f"the crop of {axis.sample_length}{others}. Crop to {lengths.min()} or fewer, or leave "
            "such samples out."
        )
