"""`check`: what a run would get from a spec, and what looks wrong."""

import warnings as python_warnings
from pathlib import Path
from typing import Any

from dali_cosmo._catalog.catalog import Catalog
from dali_cosmo._cli import standardizing
from dali_cosmo._cli.check import hazards, idle, seams, splits, unmarked, unwritten
from dali_cosmo._cli.check.health import examine
from dali_cosmo._cli.check.warm_up import warm_up
from dali_cosmo._cli.terminal import complain, counted, say, show_json, show_table
from dali_cosmo._errors import DataError, in_units
from dali_cosmo._loader.api.config import Framework, LoaderConfig, in_a_dict, make_config
from dali_cosmo._loader.lifecycle.footprint import gpu_bytes
from dali_cosmo._loader.lifecycle.runner import Runner
from dali_cosmo._read.routes import route_of
from dali_cosmo._spec.spec import Spec, schema_of

_MOST_LISTED = 20


def run(path: Path, batch_size: int, shards: int, is_deep: bool, as_json: bool) -> bool:
    """Print the report, and return whether it lists no bad sample."""
    spec = Spec.load(path)
    summaries, catalogs, warnings, bad = {}, [], [], []
    for split in schema_of(spec).split_names:
        options = {"split": split, "shard_id": 0, "num_shards": shards}
        with python_warnings.catch_warnings(record=True) as raised:
            python_warnings.simplefilter("always", UserWarning)
            runner = Runner(_config(spec, batch_size, options))
        warnings += [str(each.message) for each in raised if each.category is UserWarning]
        runner.close()
        summaries[split] = _summary(runner)
        catalogs.append(catalog := runner.config.catalog)
        warm_up(catalog)
        health = examine(catalog, is_deep)
        warnings += [*hazards.in_storage(catalog), *health.warnings]
        warnings += idle.keys(schema_of(spec), catalog, runner.config.plan)
        faults = health.unreadable
        if is_deep:
            faults = health.not_finite | unwritten.samples(catalog) | faults
            warnings += unwritten.chunk_files(catalog)
        bad += [{"split": split, "index": i, "cause": faults[i]} for i in sorted(faults)]
    train = next((each for each in catalogs if each.split == "train"), catalogs[0])
    physics = [*unmarked.components(train), *seams.that_do_not_join(train)]
    physics += standardizing.that_breaks_symmetry(train)
    warnings = list(dict.fromkeys([*physics, *splits.hazards(catalogs), *warnings]))
    if as_json:
        show_json({"splits": summaries, "warnings": warnings, "bad_samples": bad})
        return not bad
    _show(summaries, batch_size, shards)
    for warning in warnings:
        complain("Warning", warning)
    for sample in bad[:_MOST_LISTED]:
        complain("Error", "{split} sample {index}: {cause}".format(**sample))
    if more := len(bad[_MOST_LISTED:]):
        complain("Error", f"and {more:,} more, which --json lists.")
    extent = "Read every sample" if is_deep else "Read a few samples (--deep reads all)"
    failed = counted(len(bad), "bad sample" if is_deep else "unreadable sample")
    say(f"{extent}: {failed}, {counted(len(warnings), 'warning')}.")
    return not bad


def _config(spec: Spec, batch_size: int, options: dict[str, Any]) -> LoaderConfig:
    framework = Framework(in_a_dict(spec))
    try:
        return make_config(spec, batch_size, options, framework)
    except DataError:
        if not schema_of(spec).focus:
            raise
    # Its search has met an unreadable sample, which the report lists among the others.
    return make_config(spec, batch_size, {**options, "skip_errors": 1}, framework)


def _summary(runner: Runner) -> dict[str, Any]:
    catalog, plan = runner.config.catalog, runner.config.plan
    return {
        "samples": len(catalog),
        "runs": len(catalog.row) if catalog.schema.is_timed else None,
        "files": _count_files(catalog),
        "epoch_size": plan.size,
        "steps": plan.steps_from(0),
        "host_bytes": runner.host_bytes,
        "gpu_bytes": gpu_bytes(catalog, runner.config.outputs, plan.batch_size),
        "read_paths": sorted({": ".join(route_of(array)) for array in catalog.arrays}),
        "batch": {
            array_spec.name: {
                "shape": [plan.batch_size, *array_spec.shape],
                "dtype": array_spec.dtype.name,
            }
            for array_spec in runner.config.outputs
        },
    }


def _count_files(catalog: Catalog) -> int:
    if not catalog.schema.join:
        return int((catalog.samples_per_file() > 0).sum())
    stored, dataset = catalog.main_dataset
    used = stored.arrays[catalog.samples_per_group() > 0, dataset]
    return len({each.path for number in used for each in catalog.arrays[number].segments()})


def _show(summaries: dict[str, dict[str, Any]], batch_size: int, shards: int) -> None:
    say(f"Batch size {batch_size}, on {counted(shards, 'shard')}. Memory is for each shard.")
    counts = {
        "files": "Files",
        "runs": "Runs",
        "samples": "Samples",
        "epoch_size": "Per epoch",
        "steps": "Steps",
    }
    if not any(found["runs"] for found in summaries.values()):
        del counts["runs"]
    show_table(
        ("Split", *counts.values(), "Host memory", "GPU memory", "Read path"),
        (
            [
                name,
                *(f"{found[key]:,}" for key in counts),
                *(in_units(found[key]) for key in ("host_bytes", "gpu_bytes")),
                "; ".join(found["read_paths"]),
            ]
            for name, found in summaries.items()
        ),
    )
    say()
    leaf_sources: dict[tuple[str, tuple[int, ...], str], list[str]] = {}
    for split, found in summaries.items():
        for name, array in found["batch"].items():
            leaf_sources.setdefault((name, tuple(array["shape"]), array["dtype"]), []).append(split)
    rows = ([*array, ", ".join(names)] for array, names in leaf_sources.items())
    show_table(("Output", "Batch shape", "Type", "In"), rows)
    say()
