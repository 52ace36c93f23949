"""`inspect`: a table of datasets for each kind of file."""

from typing import Any

from dali_cosmo._cli.inspect.survey import Family, Kind
from dali_cosmo._cli.terminal import counted, say, show_json, show_table


def show(kinds: list[Kind], as_json: bool) -> None:
    if as_json:
        show_json(list(map(_as_data, kinds)))
        return
    for kind in kinds:
        others = len(kind.files) - 1
        say(kind.files[0] + (f" and {counted(others, 'file')} like it" if others else ""))
        headers = "Dataset", "Shape", "Type", "Chunks", "Filters", "Read path"
        show_table(headers, map(_row, kind.families))
        if attributes := kind.varying_attributes():
            say(f"Attributes that differ between files: {', '.join(attributes)}")
        say()


def _row(family: Family) -> list[str]:
    traits, sizes = family.traits, list(map(str, family.shape))
    if len(family.lengths) > 1:
        sizes[0] = f"{min(family.lengths)}..{max(family.lengths)}"
    return [
        family.name + (f" ({len(family.paths)} alike)" if family.paths[1:] else ""),
        f"({', '.join(sizes)}{',' * (len(sizes) == 1)})",
        traits.dtype,
        str(traits.chunks or ""),
        ", ".join(traits.filters),
        f"{traits.read_path}: {traits.reason}",
    ]


def _as_data(kind: Kind) -> dict[str, Any]:
    datasets = [
        {
            "name": family.name,
            "paths": family.paths,
            "shape": family.shape,
            "shortest": min(family.lengths),
            **{
                key: getattr(family.traits, key)
                for key in ("dtype", "chunks", "filters", "read_path", "reason")
            },
        }
        for family in kind.families
    ]
    return {
        "files": kind.files,
        "datasets": datasets,
        "varying_attributes": kind.varying_attributes(),
    }
