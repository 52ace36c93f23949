"""Prints a table of datasets for each kind of file, or the same as JSON."""

from typing import Any

from dali_cosmo._cli.inspect.attributes import attributes_varying_by_file
from dali_cosmo._cli.inspect.coordinates import describe_coordinates
from dali_cosmo._cli.inspect.families import DatasetFamily, FileKind
from dali_cosmo._cli.terminal import format_count, say, show_json, show_table


def show_listing(kinds: list[FileKind], as_json: bool) -> None:
    if as_json:
        show_json([_kind_as_json(kind) for kind in kinds])
        return
    for kind in kinds:
        _show_kind(kind)


def _show_kind(kind: FileKind) -> None:
    heading = str(kind.files[0])
    if len(kind.files) > 1:
        heading += f" and {format_count(len(kind.files) - 1, 'file')} like it"
    say(heading)
    _show_families(kind.families)
    for line in describe_coordinates(kind):
        say(line)
    attributes = attributes_varying_by_file(kind)
    if attributes:
        say(f"Attributes that differ between files: {', '.join(attributes)}")
    say()


def _show_families(families: list[DatasetFamily]) -> None:
    """Print a row for each family, without the columns that are empty in all."""
    columns: dict[str, list[str]] = {}
    for family in families:
        for header, cell in _table_row(family).items():
            columns.setdefault(header, []).append(cell)
    used_columns = {header: cells for header, cells in columns.items() if any(cells)}
    show_table(list(used_columns), zip(*used_columns.values(), strict=True))


def _table_row(family: DatasetFamily) -> dict[str, str]:
    traits = family.traits
    name = family.name
    if len(family.paths) > 1:
        name += f" ({len(family.paths)} alike)"
    return {
        "Dataset": name,
        "Shape": _format_shape(family),
        "Dimensions": ", ".join(traits.clues.dimensions),
        "Type": traits.dtype,
        "Chunks": str(traits.chunks) if traits.chunks else "",
        "Filters": ", ".join(traits.filters),
        "Read path": f"{traits.read_path}: {traits.reason}",
    }


def _format_shape(family: DatasetFamily) -> str:
    """Write the shape as a tuple, with a range if the first axis varies: `(3..4, 64)`."""
    sizes = [str(size) for size in family.shape]
    if len(family.lengths) > 1:
        sizes[0] = f"{min(family.lengths)}..{max(family.lengths)}"
    if len(sizes) == 1:
        return f"({sizes[0]},)"
    return f"({', '.join(sizes)})"


def _kind_as_json(kind: FileKind) -> dict[str, Any]:
    return {
        "files": [str(path) for path in kind.files],
        "datasets": [_family_as_json(family) for family in kind.families],
        "varying_attributes": attributes_varying_by_file(kind),
    }


def _family_as_json(family: DatasetFamily) -> dict[str, Any]:
    traits = family.traits
    return {
        "name": family.name,
        "paths": family.paths,
        "shape": family.shape,
        "dimensions": traits.clues.dimensions,
        "shortest": min(family.lengths),
        "dtype": traits.dtype,
        "chunks": traits.chunks,
        "filters": traits.filters,
        "read_path": traits.read_path,
        "reason": traits.reason,
    }
