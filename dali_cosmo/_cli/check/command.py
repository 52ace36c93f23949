"""Runs every check on every split of a spec, and prints the report."""

import warnings
from pathlib import Path
from typing import Any, TypedDict

from dali_cosmo._catalog.catalog import Catalog
from dali_cosmo._cli.check.axes import check_axis_letters, check_resolutions
from dali_cosmo._cli.check.components import check_components
from dali_cosmo._cli.check.idle_keys import check_idle_keys
from dali_cosmo._cli.check.periodic import check_periodic_axes
from dali_cosmo._cli.check.splits import check_splits
from dali_cosmo._cli.check.summary import show_summaries, summarize_split
from dali_cosmo._cli.check.unwritten import check_chunk_files, find_unwritten_samples
from dali_cosmo._cli.check.values import examine_values
from dali_cosmo._cli.check.warm_up import warm_up
from dali_cosmo._cli.standardizing import check_standardize_steps
from dali_cosmo._cli.terminal import format_count, say, show_error, show_json, show_warning
from dali_cosmo._errors import DataError
from dali_cosmo._loader.api.config import (
    Framework,
    LoaderConfig,
    default_outputs_of_dict,
    make_config,
)
from dali_cosmo._loader.lifecycle.runner import Runner
from dali_cosmo._spec.schema import Schema
from dali_cosmo._spec.spec import Spec, schema_of

_MAX_LISTED_SAMPLES = 20


class _BadSample(TypedDict):
    """An entry of the report's `bad_samples`."""

    split: str
    index: int
    cause: str


def run(
    spec_path: Path,
    batch_size: int,
    shards: int,
    loader_options: dict[str, Any],
    is_deep: bool,
    as_json: bool,
) -> bool:
    """Print the report, and return whether it lists no bad sample."""
    spec = Spec.load(spec_path)
    schema = schema_of(spec)
    summaries = {}
    catalogs = []
    split_warnings: list[str] = []
    bad_samples: list[_BadSample] = []
    for split in schema.split_names:
        options = {**loader_options, "split": split, "shard_id": 0, "num_shards": shards}
        runner, loader_warnings = _try_loader(spec, batch_size, options)
        summaries[split] = summarize_split(runner)
        catalogs.append(runner.config.catalog)
        warm_up(runner.config.catalog)
        check_warnings, causes = _check_split(schema, runner.config, is_deep)
        split_warnings += loader_warnings + check_warnings
        for index in sorted(causes):
            bad_samples.append(_BadSample(split=split, index=index, cause=causes[index]))

    all_warnings = [*_check_physics(catalogs), *check_splits(catalogs), *split_warnings]
    distinct_warnings = list(dict.fromkeys(all_warnings))
    if as_json:
        show_json({"splits": summaries, "warnings": distinct_warnings, "bad_samples": bad_samples})
    else:
        show_summaries(summaries, batch_size, shards)
        _show_problems(distinct_warnings, bad_samples, is_deep)
        _show_how_to_exclude(catalogs, bad_samples)
    return not bad_samples


def _try_loader(spec: Spec, batch_size: int, options: dict[str, Any]) -> tuple[Runner, list[str]]:
    """Start the first shard's loader and close it. Return its runner, and what it warned of."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        runner = Runner(_make_config(spec, batch_size, options))
    runner.close()
    return runner, [str(warning.message) for warning in caught if warning.category is UserWarning]


def _make_config(spec: Spec, batch_size: int, options: dict[str, Any]) -> LoaderConfig:
    framework = Framework(default_outputs_of_dict(spec, options))
    try:
        return make_config(spec, batch_size, options, framework)
    except DataError:
        if not schema_of(spec).focus:
            raise
    # The search for `focus` has met an unreadable sample, which the report lists among the others.
    return make_config(spec, batch_size, {**options, "skip_errors": 1}, framework)


def _check_split(
    schema: Schema, config: LoaderConfig, is_deep: bool
) -> tuple[list[str], dict[int, str]]:
    """Return one split's warnings, and the cause for each bad sample, by its index."""
    catalog = config.catalog
    findings = examine_values(catalog, is_deep)
    split_warnings = [
        *check_resolutions(catalog),
        *check_axis_letters(catalog),
        *findings.warnings,
        *check_idle_keys(schema, catalog, config.plan),
    ]
    if not is_deep:
        return split_warnings, findings.unreadable
    # Of a sample's several causes, the rightmost wins.
    causes = findings.not_finite | find_unwritten_samples(catalog) | findings.unreadable
    split_warnings += check_chunk_files(catalog)
    return split_warnings, causes


def _check_physics(catalogs: list[Catalog]) -> list[str]:
    """Check that augmentation suits the data, on the training split or else on the first."""
    by_split = {catalog.split: catalog for catalog in catalogs}
    catalog = by_split.get("train", catalogs[0])
    return [
        *check_components(catalog),
        *check_periodic_axes(catalog),
        *check_standardize_steps(catalog),
    ]


def _show_problems(all_warnings: list[str], bad_samples: list[_BadSample], is_deep: bool) -> None:
    for warning in all_warnings:
        show_warning(warning)
    for sample in bad_samples[:_MAX_LISTED_SAMPLES]:
        show_error(f"{sample['split']} sample {sample['index']}: {sample['cause']}")
    if len(bad_samples) > _MAX_LISTED_SAMPLES:
        show_error(f"and {len(bad_samples) - _MAX_LISTED_SAMPLES:,} more, which --json lists.")

    if is_deep:
        extent = "Read every sample"
        sample_count = format_count(len(bad_samples), "bad sample")
    else:
        extent = "Read a few samples (--deep reads all)"
        sample_count = format_count(len(bad_samples), "unreadable sample")
    say(f"{extent}: {sample_count}, {format_count(len(all_warnings), 'warning')}.")


def _show_how_to_exclude(catalogs: list[Catalog], bad_samples: list[_BadSample]) -> None:
    """Give the numbers for `exclude`, which counts through all splits, as `index` does not."""
    schema = catalogs[0].schema
    if schema.has_windows or (schema.select and schema.select.exclude is None):
        return  # `exclude` would drop whole trajectories, or cannot stand beside that `select`
    numbers = set()
    for catalog in catalogs:
        if schema.split(catalog.split).has_own_samples:
            continue
        indices = [sample["index"] for sample in bad_samples if sample["split"] == catalog.split]
        if catalog.trajectory_numbers is not None:
            indices = catalog.trajectory_numbers[indices].tolist()
        numbers.update(indices)
    if 0 < len(numbers) <= _MAX_LISTED_SAMPLES:
        if schema.select and schema.select.exclude:
            numbers.update(schema.select.exclude)
        say(f"To leave them out, write `select: {{exclude: {sorted(numbers)}}}`.")
