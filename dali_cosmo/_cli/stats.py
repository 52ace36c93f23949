"""`dali-cosmo stats`: measures each field and label, and prints the step that standardises it."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._catalog.catalog import Catalog
from dali_cosmo._catalog.fields.components import Components
from dali_cosmo._catalog.fields.field import Field
from dali_cosmo._catalog.labels.tables import TimedTable
from dali_cosmo._catalog.saved import get_catalog
from dali_cosmo._cli.field_reader import FieldReader
from dali_cosmo._cli.moments import Moments
from dali_cosmo._cli.standardizing import make_standardize_step
from dali_cosmo._cli.terminal import format_count, say, show_json, show_table, show_warning, track
from dali_cosmo._errors import DataError
from dali_cosmo._spec.keys import OutputKeys
from dali_cosmo._spec.schema import Schema
from dali_cosmo._spec.spec import schema_of
from dali_cosmo._spec.yaml_file import to_yaml

_STATISTICS = ("mean", "std", "min", "max")
_MAX_COUNTED_CLASSES = 256  # beyond it, whole numbers are more likely identifiers
_COMMENT_BY_RANK = {
    0: "# A pseudoscalar gets mean 0, since a mirror image negates it.",
    1: "# A vector's components get mean 0 and one std, so that it stays a vector.",
    2: "# A tensor gets one std, one mean on its diagonal and 0 beside it, to stay a tensor.",
}
_SPIN2_COMMENT = "# A spin-2 pair gets mean 0 and one std, so that it stays one."


class _KeptSteps(NamedTuple):
    """The `normalize` steps, as the spec writes them, that stay around the new `standardize`."""

    before: list[Any]
    after: list[Any]


def run(spec_path: Path, as_json: bool) -> None:
    """Measure the training split, and print a report for each field and label."""
    schema = schema_of(spec_path)
    outputs: dict[str, OutputKeys] = {**schema.fields, **schema.labels}
    kept_steps = {name: _split_steps(keys.normalize) for name, keys in outputs.items()}
    catalog = _build_catalog_to_measure(schema, kept_steps)

    reports = {}
    for name, field in catalog.fields.items():
        if schema.fields[name].is_unpacked:
            moments = _measure_field(catalog, field)
        else:
            moments = _measure_field(_without_scale_and_offset(catalog), field)
        reports[name] = _make_report(name, moments, field.components, kept_steps[name])
    for name, label_keys in schema.labels.items():
        values = _label_values(catalog, name)
        moments = Moments.measure(values.T.astype(np.float64))
        report = _make_report(name, moments, (), kept_steps[name])
        class_count = catalog.labels[name].num_classes
        if class_count and class_count <= _MAX_COUNTED_CLASSES:
            report["class_counts"] = np.bincount(values.ravel(), minlength=class_count).tolist()
        if values.dtype.kind != "f" and not label_keys.normalize:
            del report["normalize"]
        reports[name] = report

    if as_json:
        show_json(reports)
        return
    for name, report in reports.items():
        _show_report(catalog, name, report, kept_steps[name].before)


def _split_steps(steps: list[Any]) -> _KeptSteps:
    """Find the new `standardize` its place among the steps.

    It replaces an old one that only `fill_nan` and `clip` follow. Otherwise it comes last, but
    before a final `fill_nan`, since a fill of 0 would else arrive as an outlier.
    """
    for position in reversed(range(len(steps))):
        step = steps[position]
        if _is_step(step, "standardize"):
            return _KeptSteps(before=steps[:position], after=steps[position + 1 :])
        if not (_is_step(step, "fill_nan") or _is_step(step, "clip")):
            break
    if steps and _is_step(steps[-1], "fill_nan"):
        return _KeptSteps(before=steps[:-1], after=steps[-1:])
    return _KeptSteps(before=list(steps), after=[])


def _is_step(step: Any, name: str) -> bool:
    return isinstance(step, dict) and name in step


def _build_catalog_to_measure(schema: Schema, kept_steps: dict[str, _KeptSteps]) -> Catalog:
    """Build the training split as the new `standardize` would see it, but with gaps left as NaN.

    Every float field is unpacked, since that is what makes NaN of its fill values.
    """
    spec = schema.without_sampling_keys().model_dump(exclude_defaults=True)
    fields = spec["fields"]
    labels = spec.get("labels", {})
    for name, keys in (fields | labels).items():
        earlier_steps = kept_steps[name].before
        keys["normalize"] = [step for step in earlier_steps if not _is_step(step, "fill_nan")]
    for name, keys in fields.items():
        if not schema.fields[name].is_unpacked and "float" in schema.fields[name].dtype:
            keys["unpack"] = True
    for name, keys in labels.items():
        if schema.labels[name].normalize:  # its stored values may need more than float32
            keys["dtype"] = "float64"
    return get_catalog(schema_of(spec), "train")


def _without_scale_and_offset(catalog: Catalog) -> Catalog:
    """The catalog for a field with `unpack: false`, in which unpacking only finds fill values."""
    arrays = []
    for array in catalog.arrays:
        if array.packing:
            array = array.replace(packing=array.packing._replace(scale=1, offset=0))
        arrays.append(array)
    return dataclasses.replace(catalog, arrays=arrays)


def _measure_field(catalog: Catalog, field: Field) -> Moments:
    """Read every cell of the field once."""
    reader = FieldReader(catalog, field)
    outcomes = reader.summarize(reader.subvolumes(), Moments.measure)
    total: Moments | None = None
    for _, outcome in track(outcomes, "Measuring", reader.count_subvolumes()):
        if isinstance(outcome, DataError):
            raise outcome
        total = outcome.merged_with(total)
    assert total is not None
    return total


def _label_values(catalog: Catalog, name: str) -> Array:
    """A label's values, with a row for each trajectory or, for one in time, for each frame."""
    table = catalog.labels[name]
    values = table.values
    if isinstance(table, TimedTable):
        # Take `frame_counts[i]` rows from `table.starts[i]` on, for every trajectory i at once.
        frame_counts = catalog.timeline.lengths[catalog.trajectory_group]
        starts_in_result = frame_counts.cumsum() - frame_counts
        offsets = np.repeat(table.starts - starts_in_result, frame_counts)
        values = values[np.arange(len(offsets)) + offsets]
    return values.reshape(len(values), -1)


def _make_report(
    name: str, moments: Moments, all_components: Sequence[Components], kept_steps: _KeptSteps
) -> dict[str, Any]:
    """Make one output's entry in the JSON report, and warn of missing or constant values."""
    if moments.non_finite_count.any():
        left_out = moments.non_finite_count.sum()
        show_warning(f"{name}: {left_out:,} NaN, infinite or fill values left out.")

    has_values = moments.finite_count > 0
    is_constant = has_values & (moments.std == 0)
    new_steps = [make_standardize_step(all_components, moments.mean, moments.std)]
    if is_constant.all() and not all_components:  # a mask would become 0 everywhere
        show_warning(f"{name} does not vary, so it gets no `standardize`.")
        new_steps = []
    elif is_constant.any():
        channels = np.flatnonzero(is_constant).tolist()
        show_warning(f"{name}: channels {channels} do not vary, so the step has std 1.")

    def nan_if_empty(statistic: Array) -> Any:
        return np.where(has_values, statistic, np.nan).tolist()

    return {
        "mean": nan_if_empty(moments.mean),
        "std": nan_if_empty(moments.std),
        "min": nan_if_empty(moments.minimum),
        "max": nan_if_empty(moments.maximum),
        "not_finite": moments.non_finite_count.tolist(),
        "normalize": [*kept_steps.before, *new_steps, *kept_steps.after],
    }


def _show_report(
    catalog: Catalog, name: str, report: dict[str, Any], earlier_steps: list[Any]
) -> None:
    """Print one output's table, and its `normalize` line to paste into the spec."""
    field = catalog.fields.get(name)  # None for a label
    heading = f"{name}, over {_describe_extent(catalog, name)}"
    if earlier_steps:
        heading += f", after {_format_steps(earlier_steps)}"
    say(f"{heading}:")

    rows = []
    for channel in range(len(report["mean"])):
        numbers = [f"{report[statistic][channel]:.6g}" for statistic in _STATISTICS]
        rows.append([channel, *numbers])
    show_table(("Channel" if field else "Column", *_STATISTICS), rows)

    if field:
        comments = [_explain_shared_numbers(components) for components in field.components]
        for comment in dict.fromkeys(comments):
            say(comment)
    # Labels that never repeat are times or serial numbers, not classes.
    if "class_counts" in report and max(report["class_counts"]) > 1:
        say(f"In each class: {report['class_counts']}")
    is_integer_field = field is not None and field.dtype.kind != "f"
    if "normalize" in report and not is_integer_field:
        say(f"normalize: {_format_steps(report['normalize'])}")
    say()


def _describe_extent(catalog: Catalog, name: str) -> str:
    """Say how many frames, runs or samples an output's statistics cover."""
    field = catalog.fields.get(name)
    if field:
        is_timed = bool(field.geometry.time)
        is_read_by_frame = is_timed and not field.divides_by_mean
    else:
        is_timed = catalog.schema.labels[name].has_time
        is_read_by_frame = is_timed
    if is_read_by_frame:
        frame_count = int(catalog.timeline.lengths[catalog.trajectory_group].sum())
        return format_count(frame_count, "training frame")
    if catalog.schema.is_timed and not is_timed:
        return format_count(len(catalog.trajectory_row), "training run")
    return format_count(len(catalog), "training sample")


def _explain_shared_numbers(components: Components) -> str:
    if components.is_spin2:
        return _SPIN2_COMMENT
    return _COMMENT_BY_RANK[components.rank]


def _format_steps(steps: list[Any]) -> str:
    return to_yaml(steps, on_one_line=True).strip()
