"""Warns of a `resolution` or `axes` that disagrees with the shapes and dimensions in the files."""

from collections.abc import Iterator

from dali_cosmo._catalog.catalog import Catalog
from dali_cosmo._formats.stored_array import StoredArray
from dali_cosmo._spec.values import SPACE

_MIN_SUSPICIOUS_RATIO = 1.5  # between two fields' extents at resolution 1


def check_resolutions(catalog: Catalog) -> Iterator[str]:
    """Warn of fields whose extents differ by more than their `resolution` explains.

    The catalog refuses those itself, except on an axis with a `region`, which allows unequal
    extents and so hides a wrong `resolution`.
    """
    for axis in catalog.schema.region:
        if axis == "t":
            continue
        fields_by_extent = _fields_by_extent(catalog, axis)
        if not fields_by_extent:
            continue
        smallest = min(fields_by_extent)
        largest = max(fields_by_extent)
        if largest >= _MIN_SUSPICIOUS_RATIO * smallest:
            coarse_field, coarse_cells = fields_by_extent[smallest]
            fine_field, fine_cells = fields_by_extent[largest]
            yield (
                f"{fine_field} has {fine_cells} cells on {axis} and {coarse_field} has "
                f"{coarse_cells}, which their `resolution` does not explain. If they span the same "
                "box, the region takes different places from them."
            )
            return


def _fields_by_extent(catalog: Catalog, axis: str) -> dict[float, tuple[str, int]]:
    """For each extent at resolution 1 in the first group: a field with it, and its stored cells."""
    fields_by_extent = {}
    for field in catalog.fields.values():
        resolution = catalog.schema.fields[field.name].resolution
        datasets = field.cutout.field_datasets
        for layout, array_number in zip(datasets.layouts, datasets.array_numbers[0], strict=True):
            if axis not in layout.axes:
                continue
            cell_count = catalog.arrays[array_number].shape[layout.axes.index(axis)]
            if cell_count > 1:  # a single cell is broadcast
                fields_by_extent[cell_count / resolution] = (field.name, cell_count)
    return fields_by_extent


def check_axis_letters(catalog: Catalog) -> Iterator[str]:
    """Warn of the first letter that a file gives to one dimension, and the spec to another."""
    for field in catalog.fields.values():
        axes_by_dataset = catalog.schema.fields[field.name].dataset_axes
        for axes, array_number in zip(
            axes_by_dataset, field.cutout.field_datasets.array_numbers[0], strict=True
        ):
            array = catalog.arrays[array_number].segments()[0]
            mistake = _describe_misplaced_letter(array, axes)
            if mistake:
                yield f"{field.name}: {mistake}. Write the letters in the stored order."
                return


def _describe_misplaced_letter(array: StoredArray, spec_axes: str) -> str | None:
    if not array.declaration:
        return None
    names = [dimension.name for dimension in array.declaration.dimensions]
    file_axes = "".join(dimension.letter for dimension in array.declaration.dimensions)
    for file_letter, spec_letter in zip(file_axes, spec_axes, strict=False):
        # Any dimension may be n: a forecast's start is `time` but n, and its lead time is t.
        if spec_letter in (file_letter, "n"):
            continue
        is_unambiguous = file_letter in "t" + SPACE and file_axes.count(file_letter) == 1
        if is_unambiguous and file_letter in spec_axes:
            return (
                f"{array.name} has the dimensions ({', '.join(names)}), so `axes: {spec_axes}` "
                f"makes {names[spec_axes.index(file_letter)]} the axis {file_letter}, and not "
                f"{names[file_axes.index(file_letter)]}"
            )
    return None
