"""Counts each split's files, samples, steps and memory, and prints them as tables."""

from typing import Any

import numpy as np

from dali_cosmo._catalog.catalog import Catalog
from dali_cosmo._cli.read_cost import describe_read_cost, summarize_read_cost
from dali_cosmo._cli.terminal import format_count, say, show_table
from dali_cosmo._errors import format_bytes
from dali_cosmo._loader.lifecycle.footprint import estimate_gpu_bytes
from dali_cosmo._loader.lifecycle.runner import Runner
from dali_cosmo._read.routes import route_of
from dali_cosmo._storage.stores.path import StorePath

Summary = dict[str, Any]  # a split's entry in the JSON report

_COUNT_HEADERS = {
    "files": "Files",
    "runs": "Runs",
    "samples": "Samples",
    "epoch_size": "Per epoch",
    "steps": "Steps",
}


def summarize_split(runner: Runner) -> Summary:
    """Describe what one shard of the runner's split would deliver, and the memory it would take."""
    config = runner.config
    catalog = config.catalog
    plan = config.plan
    batch = {}
    for array_spec in config.outputs:
        shape = [plan.batch_size, *array_spec.shape]
        batch[array_spec.name] = {"shape": shape, "dtype": array_spec.dtype.name}
    return {
        "samples": len(catalog),
        "runs": len(catalog.trajectory_row) if catalog.schema.is_timed else None,
        "files": _count_files(catalog),
        "epoch_size": plan.num_positions,
        "steps": plan.steps_from(0),
        "host_bytes": runner.host_bytes,
        "gpu_bytes": estimate_gpu_bytes(catalog, config.outputs, plan.batch_size),
        "read_paths": sorted({": ".join(route_of(array)) for array in catalog.arrays}),
        **summarize_read_cost(runner),
        "batch": batch,
    }


def _count_files(catalog: Catalog) -> int:
    """Count the files that hold the split's samples, including every file of a `join`."""
    if not catalog.schema.join:
        return int(np.count_nonzero(catalog.samples_per_file()))
    datasets, dataset = catalog.main_dataset
    has_samples = catalog.samples_per_group() > 0
    paths: set[StorePath] = set()
    for array_number in datasets.array_numbers[has_samples, dataset]:
        paths.update(segment.path for segment in catalog.arrays[array_number].segments())
    return len(paths)


def show_summaries(summaries: dict[str, Summary], batch_size: int, shards: int) -> None:
    """Print a table of the splits, and one of the arrays in their batches."""
    say(f"Batch size {batch_size}, on {format_count(shards, 'shard')}. Memory is for each shard.")
    _show_splits(summaries)
    for split, summary in summaries.items():
        if summary["read_amplification"] > 1 or summary["blocks_that_mix"]:
            say(f"{split} {describe_read_cost(summary)}")
    say()
    _show_outputs(summaries)
    say()


def _show_splits(summaries: dict[str, Summary]) -> None:
    count_headers = dict(_COUNT_HEADERS)
    if not any(summary["runs"] for summary in summaries.values()):
        del count_headers["runs"]
    rows = []
    for split, summary in summaries.items():
        counts = [f"{summary[key]:,}" for key in count_headers]
        host_memory = format_bytes(summary["host_bytes"])
        gpu_memory = format_bytes(summary["gpu_bytes"])
        rows.append([split, *counts, host_memory, gpu_memory, "; ".join(summary["read_paths"])])
    show_table(("Split", *count_headers.values(), "Host memory", "GPU memory", "Read path"), rows)


def _show_outputs(summaries: dict[str, Summary]) -> None:
    """Print a row for each distinct array, with the splits whose batches have it."""
    splits_by_output: dict[tuple[str, tuple[int, ...], str], list[str]] = {}
    for split, summary in summaries.items():
        for name, array in summary["batch"].items():
            output = (name, tuple(array["shape"]), array["dtype"])
            splits_by_output.setdefault(output, []).append(split)
    rows = [[*output, ", ".join(splits)] for output, splits in splits_by_output.items()]
    show_table(("Output", "Batch shape", "Type", "In"), rows)
