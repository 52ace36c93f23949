"""`inspect`: a table of datasets for each kind of file."""

from typing import Any

from dali_cosmo._cli.contents import Entry, Kind
from dali_cosmo._cli.terminal import counted, say, show_json, show_table


def show(kinds: list[Kind], as_json: bool) -> None:
    if as_json:
        show_json(list(map(_as_data, kinds)))
        return
    for kind in kinds:
        others = len(kind.files) - 1
        say(kind.files[0] + (f" and {counted(others, 'file')} like it" if others else ""))
        headers = "Dataset", "Shape", "Type", "Chunks", "Filters", "Read path"
        show_table(headers, map(_row, kind.entries))
        if attributes := kind.varying_attributes():
            say(f"Attributes that differ between files: {', '.join(attributes)}")
        say()


def _row(entry: Entry) -> list[str]:
    form, sizes = entry.form, list(map(str, entry.shape))
    if len(entry.lengths) > 1:
        sizes[0] = f"{min(entry.lengths)}..{max(entry.lengths)}"
    return [
        entry.name + (f" ({len(entry.paths)} alike)" if entry.paths[1:] else ""),
        f"({', '.join(sizes)}{',' * (len(sizes) == 1)})",
        form.dtype,
        str(form.chunks or ""),
        ", ".join(form.filters),
        f"{form.read_path}: {form.reason}",
    ]


def _as_data(kind: Kind) -> dict[str, Any]:
    datasets = [
        {
            "name": entry.name,
            "paths": entry.paths,
            "shape": entry.shape,
            "shortest": min(entry.lengths),
            **{
                key: getattr(entry.form, key)
                for key in ("dtype", "chunks", "filters", "read_path", "reason")
            },
        }
        for entry in kind.entries
    ]
    return {
        "files": kind.files,
        "datasets": datasets,
        "varying_attributes": kind.varying_attributes(),
    }
