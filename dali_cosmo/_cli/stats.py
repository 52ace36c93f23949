"""`stats`: what each channel holds, and the step that would standardise it."""

from pathlib import Path
from typing import Any

import numpy as np

from dali_cosmo._catalog.catalog import Catalog, build_catalog
from dali_cosmo._catalog.field import Field
from dali_cosmo._cli.moments import Moments
from dali_cosmo._cli.terminal import complain, counted, say, show_json, show_table, track
from dali_cosmo._cli.values import Blocks, measure
from dali_cosmo._errors import DataError
from dali_cosmo._spec.spec import schema_of
from dali_cosmo._spec.yaml_file import to_yaml

_COLUMNS = ("mean", "std", "min", "max")
_WHY_ALIKE = {
    1: "# A vector's components get mean 0 and one std, so that it stays a vector.",
    2: "# A tensor gets one std, one mean on its diagonal and 0 beside it, to stay a tensor.",
}


def run(spec: Path, as_json: bool) -> None:
    keys = schema_of(spec).model_dump(exclude_defaults=True)
    for own in keys["fields"].values():
        steps = own.setdefault("normalize", [])
        if steps and isinstance(steps[-1], dict) and "standardize" in steps[-1]:
            steps.pop()  # the new step takes its place
    catalog = build_catalog(schema_of(keys), "train")
    report = {
        name: _field_report(catalog, field, keys["fields"][name]["normalize"])
        for name, field in catalog.fields.items()
    }
    if as_json:
        show_json(report)
        return
    for name, found in report.items():
        after = f", after {_flow(steps)}" if (steps := found["normalize"][:-1]) else ""
        say(f"{name}, over {_extent(catalog, catalog.fields[name])}{after}:")
        columns = ([f"{value:.6g}" for value in found[key]] for key in _COLUMNS)
        show_table(("Channel", *_COLUMNS), zip(range(len(found["mean"])), *columns, strict=True))
        for rank in sorted({each.rank for each in catalog.fields[name].components}):
            say(_WHY_ALIKE[rank])
        if catalog.fields[name].dtype.kind == "f":
            say(f"normalize: {_flow(found['normalize'])}")
        say()


def _extent(catalog: Catalog, field: Field) -> str:
    if field.is_timed and not field.divides_by_mean:
        return counted(int(catalog.timeline.lengths[catalog.group].sum()), "training frame")
    return counted(len(catalog), "training sample")


def _flow(steps: list[Any]) -> str:
    return to_yaml(steps, on_one_line=True).strip()


def _field_report(catalog: Catalog, field: Field, steps: list[Any]) -> dict[str, Any]:
    blocks = Blocks(catalog, field)
    total: Moments | None = None
    results = measure(blocks, blocks.spread(len(blocks)), Moments.of)
    for _, result in track(results, "Measuring", len(blocks)):
        if isinstance(result, DataError):
            raise result
        total = result.merged(total)
    assert total is not None
    if total.others.any():
        complain(
            "Warning", f"{field.name}: {total.others.sum():,} NaN or infinite values left out."
        )
    if flat := np.flatnonzero(total.std == 0).tolist():
        complain("Warning", f"{field.name}: channels {flat} do not vary, so the step has std 1.")
    found = total.mean, total.std, total.low, total.high
    return {
        **{key: values.tolist() for key, values in zip(_COLUMNS, found, strict=True)},
        "not_finite": total.others.tolist(),
        "normalize": [*steps, {"standardize": _standardizing(field, total)}],
    }


def _standardizing(field: Field, total: Moments) -> dict[str, Any]:
    mean, std = total.mean.copy(), total.std
    for components in field.components:
        channels, diagonal = list(components.channels), list(components.diagonal)
        mean[channels] = 0
        mean[diagonal] = total.mean[diagonal].sum() / max(1, len(diagonal))
        std[channels] = np.sqrt(np.mean(std[channels] ** 2 + (total.mean - mean)[channels] ** 2))
    std[std == 0] = 1
    # Enough digits to place the mean within a millionth of the spread.
    digits = 6 + np.log10(np.maximum(abs(mean) / std, 1)).astype(int)
    rounded = {
        key: [float(f"{value:.{count}g}") for value, count in zip(values, digits, strict=True)]
        for key, values in (("mean", mean), ("std", std))
    }
    return {key: values if values[1:] else values[0] for key, values in rounded.items()}
