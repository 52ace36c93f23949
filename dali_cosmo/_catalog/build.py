"""Makes a catalogue: lists the samples, and fits the spec to what the files hold."""

import contextlib
import functools
import itertools
from collections.abc import Mapping, Sequence

import numpy as np

from dali_cosmo._arrays import Array, integers
from dali_cosmo._catalog.catalog import Catalog
from dali_cosmo._catalog.checks import declarations
from dali_cosmo._catalog.checks.alignment import members_of
from dali_cosmo._catalog.checks.grids import require_fitting_grids
from dali_cosmo._catalog.checks.shapes import fit_shapes, require_fitting_axes
from dali_cosmo._catalog.fields.fitting import fit_field
from dali_cosmo._catalog.fields.geometry import fit_geometry
from dali_cosmo._catalog.fields.timeline import fit_timeline, long_enough
from dali_cosmo._catalog.labels.tables import read_labels
from dali_cosmo._catalog.scan import joins
from dali_cosmo._catalog.scan.groups import Group, find_groups
from dali_cosmo._catalog.splits import subsets
from dali_cosmo._catalog.splits.units import units_of
from dali_cosmo._errors import DataError, SpecError, in_units
from dali_cosmo._formats.stored_array import StoredArray
from dali_cosmo._os.machine import available_memory
from dali_cosmo._spec.schema import Schema
from dali_cosmo._storage.listing import FileMatch, find_files
from dali_cosmo._storage.versions import FileVersion

_BYTES_PER_SAMPLE = 40  # the peak memory, while the catalogue is built


def build_catalog(
    schema: Schema, split: str, files: Mapping[str, FileMatch]
) -> tuple[Catalog, list[FileVersion]]:
    """Also gives the stamps of all the files that it rests on."""
    stored = schema.for_split(split)
    segments, file_versions = find_groups(stored, split, files)
    for first_whole in itertools.islice((each for each in segments if not each.absent), 1):
        require_fitting_axes(stored, first_whole)
    schema, groups = stored.as_joined(), joins.joined(stored, segments)
    numbers_of_files: dict[str, int] = {}
    file_of_group = integers(
        [numbers_of_files.setdefault(group.family, len(numbers_of_files)) for group in groups]
    )
    shapes = fit_shapes(schema, groups)
    first = next(iter(groups[0].fields.values()))[0]
    if not any(shapes.rows):
        raise DataError(f"{first.path}: {first.name} has no samples, nor has any other file.")
    _require_room(schema, groups, shapes.rows)
    senses = declarations.compare(
        stored, [*_model_for(stored, split, segments, file_versions), *segments]
    )
    geometry = fit_geometry(schema, split, shapes, senses)
    is_declared = any(map(declarations.declares_anything, segments))
    datasets = list(members_of(schema, groups)) if is_declared else [[]] * len(groups)
    timeline = fit_timeline(schema, split, groups, shapes.frames, datasets)
    arrays: list[StoredArray] = []
    fields, entered = {}, functools.cache(functools.partial(_enter, arrays))
    for name in schema.fields:
        numbers = [list(map(entered, group.fields[name])) for group in groups]
        fields[name] = fit_field(schema, name, geometry, timeline, arrays, np.array(numbers))
    require_fitting_grids(schema, fields, datasets if is_declared else [])
    labels = read_labels(schema, groups, shapes.rows, timeline)
    group_starts = np.cumsum([0, *shapes.rows])

    def places_of(members: Array) -> tuple[Array, Array]:
        in_group = group_starts.searchsorted(members, "right") - 1
        return in_group, members - group_starts[in_group]

    members = labels.kept
    tables = labels.tables
    carving = None
    broken = 0
    own, what = schema.split(split), "trajectories" if schema.is_timed else "samples"
    if schema.is_carved(split) or not own.select:
        members = subsets.selected(members, schema.select, "select", what)
    if schema.is_carved(split):
        # The order of `rows` must not decide which split a sample is in.
        as_stored = np.sort(members) if schema.select and schema.select.rows else members
        units = units_of(schema, groups, labels, as_stored, places_of(as_stored))
        is_in, carving = subsets.carved(units, schema.fractions, split)
        members = members[is_in if as_stored is members else is_in[as_stored.searchsorted(members)]]
    members = subsets.selected(members, own.select, f"splits.{split}.select", what)
    if schema.has_windows:  # last, so that `frames` moves no trajectory to another split
        fits, broken = long_enough(schema, split, timeline, groups, places_of(members)[0])
        members = members if fits.all() else members[fits]
    if members is not labels.kept:
        places = labels.kept.searchsorted(members)
        tables = {name: table.of_some(places) for name, table in tables.items()}
    in_group, row = places_of(members)
    samples = in_group.astype(np.int32), row, file_of_group, arrays
    catalog = Catalog(schema, split, *samples, geometry, timeline, fields, tables, carving, broken)
    _require_room_for_crop(catalog)
    return catalog, file_versions


def model_file(schema: Schema, split: str) -> tuple[str, dict[str, FileMatch]]:
    """The first split, and its first file if this split has others. All must declare the same."""
    first = "train" if "train" in schema.split_names else schema.split_names[0]
    if len({(str(own.files), own.match) for own in map(schema.split, (first, split))}) > 1:
        with contextlib.suppress(DataError, SpecError):  # its files need not be on this machine
            return first, dict([next(iter(files_of(schema, first).items()))])
    return first, {}


def files_of(schema: Schema, split: str) -> dict[str, FileMatch]:
    return find_files(schema.split(split).files or schema.files or [], schema.joined_captures)


def _model_for(
    schema: Schema, split: str, groups: Sequence[Group], file_versions: list[FileVersion]
) -> list[Group]:
    first, file = (
        model_file(schema, split) if declarations.declares_anything(groups[0]) else ("", {})
    )
    with contextlib.suppress(DataError, SpecError):
        if file:
            [model, *_], own = find_groups(schema, first, file)
            file_versions += own
            return [model]
    return []


def _require_room(schema: Schema, groups: Sequence[Group], rows: Sequence[int]) -> None:
    needed = sum(rows) * _BYTES_PER_SAMPLE
    if needed > (available := available_memory()):
        largest = groups[rows.index(max(rows))].fields[next(iter(schema.fields))][0]
        raise DataError(
            f"{largest.path}: {largest.name} has shape {largest.shape}. Listing all {sum(rows):,} "
            f"samples would take {in_units(needed)}, but {in_units(available)} is available. Check "
            "that `axes` has n in the right place, or name fewer files."
        )


def _require_room_for_crop(catalog: Catalog) -> None:
    for axis in (axis for axis in catalog.geometry.space if axis.unequal):
        lengths = axis.bounds(catalog.group)[1]
        if len(small := np.flatnonzero(lengths < axis.crop)):
            others = f", as do {len(small) - 1:,} more" * (len(small) > 1)
            raise DataError(
                f"{catalog.locate(catalog.samples_of(small[0])[0])} has {lengths[small[0]]} cells "
                f"on {axis.name}{' in the region' * (axis.name in catalog.schema.region)}, fewer "
                f"than the crop of {axis.crop}{others}. Crop to {lengths.min()} or fewer, or leave "
                "such samples out."
            )


def _enter(arrays: list[StoredArray], array: StoredArray) -> int:
    number = len(arrays)
    arrays += array.with_sources()
    return number
