"""`stats`: what each channel and label holds, and the step that would standardise it."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._catalog.catalog import Catalog
from dali_cosmo._catalog.fields.components import Components
from dali_cosmo._catalog.fields.field import Field
from dali_cosmo._catalog.labels.tables import TimedTable
from dali_cosmo._catalog.saved import catalog_of
from dali_cosmo._cli.field_reader import FieldReader
from dali_cosmo._cli.moments import Moments
from dali_cosmo._cli.standardizing import shared
from dali_cosmo._cli.terminal import complain, counted, say, show_json, show_table, track
from dali_cosmo._errors import DataError
from dali_cosmo._spec.keys import CommonKeys
from dali_cosmo._spec.schema import Schema
from dali_cosmo._spec.spec import schema_of
from dali_cosmo._spec.yaml_file import to_yaml

_COLUMNS = ("mean", "std", "min", "max")
_MOST_CLASSES = 256  # to count; beyond it, whole numbers are more likely identifiers
_WHY_ALIKE = {
    0: "# A pseudoscalar gets mean 0, since a mirror image negates it.",
    1: "# A vector's components get mean 0 and one std, so that it stays a vector.",
    2: "# A tensor gets one std, one mean on its diagonal and 0 beside it, to stay a tensor.",
}


def run(spec: Path, as_json: bool) -> None:
    schema = schema_of(spec)
    outputs: dict[str, CommonKeys] = {**schema.fields, **schema.labels}
    steps = {name: _around_standardize(keys.normalize) for name, keys in outputs.items()}
    catalog = _with_steps(schema, {name: before for name, (before, _) in steps.items()})
    report = {}
    for name, field in catalog.fields.items():
        own = catalog if schema.fields[name].is_unpacked else _only_missing(catalog)
        report[name] = _report(name, _measured(own, field), field.components, *steps[name])
    for name in schema.labels:
        values = _label_values(catalog, name)
        report[name] = _report(name, Moments.of(values.T.astype(np.float64)), (), *steps[name])
        if (count := catalog.labels[name].num_classes) and count <= _MOST_CLASSES:
            report[name]["class_counts"] = np.bincount(values.ravel(), minlength=count).tolist()
        if values.dtype.kind != "f" and not outputs[name].normalize:
            del report[name]["normalize"]
    if as_json:
        show_json(report)
        return
    for name, found in report.items():
        _show(catalog, name, found, steps[name][0])


def _show(catalog: Catalog, name: str, found: dict[str, Any], before: list[Any]) -> None:
    field, after = catalog.fields.get(name), f", after {_flow(before)}" if before else ""
    say(f"{name}, over {_extent(catalog, name)}{after}:")
    columns = ([f"{value:.6g}" for value in found[key]] for key in _COLUMNS)
    rows = zip(range(len(found["mean"])), *columns, strict=True)
    show_table(("Channel" if field else "Column", *_COLUMNS), rows)
    for why in dict.fromkeys(map(_why_alike, field.components if field else ())):
        say(why)
    if max(found.get("class_counts", [0])) > 1:  # otherwise they are times or serial numbers
        say(f"In each class: {found['class_counts']}")
    if "normalize" in found and not (field and field.dtype.kind != "f"):
        say(f"normalize: {_flow(found['normalize'])}")
    say()


def _why_alike(components: Components) -> str:
    if components.is_spin2:
        return "# A spin-2 pair gets mean 0 and one std, so that it stays one."
    return _WHY_ALIKE[components.rank]


def _is_step(entry: Any, name: str) -> bool:
    return isinstance(entry, dict) and name in entry


def _around_standardize(steps: list[Any]) -> tuple[list[Any], list[Any]]:
    """The steps before and after the new `standardize`, which replaces one that ends the list.

    It goes before a last `fill_nan`, or a fill of 0 would arrive as an outlier.
    """
    for at in reversed(range(len(steps))):
        if _is_step(steps[at], "standardize"):
            return steps[:at], steps[at + 1 :]
        if not (_is_step(steps[at], "fill_nan") or _is_step(steps[at], "clip")):
            break
    at = len(steps) - (bool(steps) and _is_step(steps[-1], "fill_nan"))
    return steps[:at], steps[at:]


def _with_steps(schema: Schema, steps: dict[str, list[Any]]) -> Catalog:
    """The training split with these steps, and NaN for what is missing even without `unpack`."""
    keys = schema.without_drawing().model_dump(exclude_defaults=True)
    for name, own in (keys["fields"] | keys.get("labels", {})).items():
        own["normalize"] = [step for step in steps[name] if not _is_step(step, "fill_nan")]
    for name, own in keys["fields"].items():
        if not schema.fields[name].is_unpacked and "float" in schema.fields[name].dtype:
            own["unpack"] = True
    for name, own in keys.get("labels", {}).items():
        if schema.labels[name].normalize:  # its stored values may need more than float32
            own["dtype"] = "float64"
    return catalog_of(schema_of(keys), "train")


def _only_missing(catalog: Catalog) -> Catalog:
    """The catalogue for a field with `unpack: false`, whose fill values are still left out."""
    arrays = [
        array.but(packing=array.packing._replace(scale=1, offset=0)) if array.packing else array
        for array in catalog.arrays
    ]
    return dataclasses.replace(catalog, arrays=arrays)


def _extent(catalog: Catalog, name: str) -> str:
    field = catalog.fields.get(name)
    is_timed = bool(field.geometry.time) if field else catalog.schema.labels[name].is_timed
    if is_timed and not (field and field.divides_by_mean):
        return counted(int(catalog.timeline.lengths[catalog.group].sum()), "training frame")
    if catalog.schema.is_timed and not is_timed:
        return counted(len(catalog.row), "training run")
    return counted(len(catalog), "training sample")


def _flow(steps: list[Any]) -> str:
    return to_yaml(steps, on_one_line=True).strip()


def _label_values(catalog: Catalog, name: str) -> Array:
    """A row for each training trajectory or, for a label in time, for each of their frames."""
    table = catalog.labels[name]
    values = table.values
    if isinstance(table, TimedTable):
        lengths = catalog.timeline.lengths[catalog.group]
        shifts = np.repeat(table.starts - (lengths.cumsum() - lengths), lengths)
        values = values[np.arange(len(shifts)) + shifts]
    return values.reshape(len(values), -1)


def _measured(catalog: Catalog, field: Field) -> Moments:
    blocks = FieldReader(catalog, field)
    total: Moments | None = None
    results = blocks.summarize(blocks.subvolumes(blocks.count_subvolumes()), Moments.of)
    for _, result in track(results, "Measuring", blocks.count_subvolumes()):
        if isinstance(result, DataError):
            raise result
        total = result.merged(total)
    assert total is not None
    return total


def _report(
    name: str, total: Moments, turning: Sequence[Components], before: list[Any], after: list[Any]
) -> dict[str, Any]:
    if total.others.any():
        complain(
            "Warning",
            f"{name}: {total.others.sum():,} NaN, infinite or fill values left out.",
        )
    steps = [{"standardize": shared(turning, total.mean, total.std)}]
    flat = np.flatnonzero((total.std == 0) & (total.finite > 0)).tolist()
    if len(flat) == len(total.mean) and not turning:  # a mask would become 0 everywhere
        complain("Warning", f"{name} does not vary, so it gets no `standardize`.")
        steps = []
    elif flat:
        complain("Warning", f"{name}: channels {flat} do not vary, so the step has std 1.")
    found = np.where(total.finite, [total.mean, total.std, total.low, total.high], np.nan)
    return {
        **{key: values.tolist() for key, values in zip(_COLUMNS, found, strict=True)},
        "not_finite": total.others.tolist(),
        "normalize": [*before, *steps, *after],
    }
