"""The catalogue of one split."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._catalog import labels, subsets
from dali_cosmo._catalog.field import Field, fit_field
from dali_cosmo._catalog.geometry import Geometry, fit_geometry
from dali_cosmo._catalog.labels import LabelTable
from dali_cosmo._catalog.saved_scans import scan_files
from dali_cosmo._catalog.scan import Group, Request
from dali_cosmo._catalog.shapes import count_rows, sizes_of
from dali_cosmo._errors import DataError, SpecError, in_units
from dali_cosmo._formats.stored_array import StoredArray
from dali_cosmo._machine import available_memory
from dali_cosmo._spec.paths import find_files
from dali_cosmo._spec.schema import Schema

_BYTES_PER_SAMPLE = 40  # at the peak, while the columns are made


class Location(NamedTuple):
    """Where a sample is stored. `row` is None where the dataset is one sample."""

    file: str
    dataset: str
    row: int | None

    def __str__(self) -> str:
        return f"{self.file}: {self.dataset}" + ("" if self.row is None else f", row {self.row}")


@dataclasses.dataclass(frozen=True)
class Catalog:
    schema: Schema
    split: str
    group: Array  # for each sample: its file or match, in rising order
    row: Array  # for each sample: its row there
    file_of_group: Array
    arrays: list[StoredArray]  # a virtual dataset is followed by its sources
    geometry: Geometry
    fields: dict[str, Field]
    labels: dict[str, LabelTable]

    def __len__(self) -> int:
        return len(self.row)

    def locate(self, index: int, array: int | None = None) -> Location:
        """Where a sample is in one of `arrays`; by default, in the first field's first."""
        field = next(iter(self.fields.values()))
        found = self.arrays[field.arrays[self.group[index], 0] if array is None else array]
        row = int(self.row[index]) if "n" in field.stored_axes else None
        return Location(found.path, found.name, row)

    def arrays_of(self, field: Field) -> list[StoredArray]:
        """Those that the field reads from, without virtual datasets' sources."""
        used = field.arrays[:, sorted({run.dataset for run in field.runs})]
        return [self.arrays[number] for number in used.ravel().tolist()]

    def samples_per_group(self) -> Array:
        return np.bincount(self.group, minlength=len(self.file_of_group))

    def samples_per_file(self) -> Array:
        return np.bincount(self.file_of_group, self.samples_per_group()).astype(np.int64)


def build_catalog(schema: Schema, split: str, show_progress: bool = True) -> Catalog:
    own = schema.split(split)
    paths = find_files(own.files or schema.files or [])
    by_file = scan_files(paths, Request.of(schema, own.match or schema.match), show_progress)
    groups = [group for file_groups in by_file for group in file_groups]
    file_of_group = np.repeat(np.arange(len(paths)), [len(each) for each in by_file])
    rows = count_rows(schema, groups)
    name, field = next(iter(schema.fields.items()))
    first = groups[0].fields[name][0]
    if not any(rows):
        raise DataError(f"{first.path}: {first.name} has no samples, nor has any other file.")
    _require_room(schema, groups, rows)
    geometry = fit_geometry(schema, sizes_of(first, field.axes), first.name)
    arrays: list[StoredArray] = []
    fields = {}
    for name in schema.fields:
        numbers = [[_enter(array, arrays) for array in group.fields[name]] for group in groups]
        fields[name] = fit_field(schema, name, geometry, arrays, np.array(numbers))
    kept, tables = _read_labels(schema, groups, rows, has_rows="n" in field.axes)
    group_starts = np.cumsum([0, *rows])
    members, own_key = kept, f"splits.{split}.select"
    if schema.is_carved(split) or not own.select:
        members = subsets.selected(members, schema.select, "select")
    if schema.is_carved(split):
        by = schema.splits[next(iter(schema.fractions))].by
        in_group = group_starts.searchsorted(members, "right") - 1
        units = {"sample": members, "group": in_group, "file": file_of_group[in_group]}[by]
        members = subsets.carved(members, units, by, schema.fractions, split)
    members = subsets.selected(members, own.select, own_key)
    if len(members) < len(kept):
        places = kept.searchsorted(members)
        tables = {name: LabelTable(t.values[places], t.num_classes) for name, t in tables.items()}
    in_group = group_starts.searchsorted(members, "right") - 1
    columns = in_group.astype(np.int32), members - group_starts[in_group]
    return Catalog(schema, split, *columns, file_of_group, arrays, geometry, fields, tables)


def _require_room(schema: Schema, groups: Sequence[Group], rows: Sequence[int]) -> None:
    needed = sum(rows) * _BYTES_PER_SAMPLE
    if needed > (available := available_memory()):
        largest = groups[rows.index(max(rows))].fields[next(iter(schema.fields))][0]
        raise DataError(
            f"{largest.path}: {largest.name} has shape {largest.shape}. Listing all {sum(rows):,} "
            f"samples would take {in_units(needed)}, but {in_units(available)} is available. Check "
            "that `axes` has n in the right place, or name fewer files."
        )


def _enter(array: StoredArray, arrays: list[StoredArray]) -> int:
    arrays += [array, *array.sources]
    return len(arrays) - 1 - len(array.sources)


def _read_labels(
    schema: Schema, groups: Sequence[Group], rows: Sequence[int], has_rows: bool
) -> tuple[Array, dict[str, LabelTable]]:
    """The stored samples that every `keep` allows, and their labels."""
    raw = {
        name: labels.raw_rows(name, label, groups, rows, has_rows)
        for name, label in schema.labels.items()
    }
    masks = [np.ones(count, bool) for count in rows]
    for name, label in schema.labels.items():
        if label.keep is not None:
            for mask, parts in zip(masks, raw[name], strict=True):
                mask &= labels.is_kept(label.keep, parts)
            if not any(mask.any() for mask in masks):
                found = np.concatenate([part.ravel() for parts in raw[name] for part in parts])
                raise SpecError(
                    f"labels.{name}.keep: {label.keep} keeps no sample; the values run from "
                    f"{found.min()} to {found.max()}. Widen it."
                )
    if any(label.keep is not None for label in schema.labels.values()):
        for name, own in raw.items():
            raw[name] = [
                [part[mask] for part in parts] for parts, mask in zip(own, masks, strict=True)
            ]
    tables = {
        name: labels.finish(name, label, groups, raw[name]) for name, label in schema.labels.items()
    }
    return np.flatnonzero(np.concatenate(masks)), tables
