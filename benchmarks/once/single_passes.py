"""What reads all the data once: evaluation, `stats`, `check --deep`, and the search for `focus`."""

import contextlib
import functools
import importlib
import io
import json
import math
import shutil
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.measure import read_into_page_cache
from benchmarks.once import ours
from benchmarks.once.data import ARRAY, DEFAULT, IDEAL, IN_DEFAULT_CHUNKS, Data
from benchmarks.once.epochs import Cost, time_epoch
from benchmarks.once.turns import Bench, kept_by_loader, median, ratio, spread, table
from benchmarks.timing import print_row
from dali_cosmo import Spec

_CROPS_IN_A_SIDE = 4  # for `focus`

# A pass gives its cost and, if it has a loader's `stats`, the bytes that it decoded.
_Outcome = tuple[Cost, int | None]


def _evaluate(data: Data, copy: str) -> _Outcome:
    with ours.build_loader(data.spec(copy), data.batch_size, {"train": False}) as loader:
        epoch = time_epoch(ours.next_epoch(loader))
        decoded_bytes = loader.stats()["bytes_decoded"]
    data.check([epoch], may_drop=False)
    return epoch.cost, decoded_bytes


def _count_examined(data: Data) -> int:
    """The commands compute much on each cell, so they get only the first quarter of the samples."""
    return data.num_samples // 4


def _run_command(data: Data, copy: str, command: str, *flags: str) -> tuple[Cost, Any]:
    """Run `dali-cosmo`, and give its cost without the imports, and its report."""
    from dali_cosmo._cli.app import app

    importlib.import_module("dali_cosmo._cli.check.command")
    importlib.import_module("dali_cosmo._cli.stats")
    with tempfile.TemporaryDirectory() as folder:
        spec_path = Path(folder, "spec.yaml")
        Spec(**data.spec(copy), select={"first": _count_examined(data)}).save(spec_path)
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            start = Cost.so_far()
            app([command, str(spec_path), *flags, "--json"], standalone_mode=False)
            cost = start.since()
    return cost, json.loads(printed.getvalue())


def _stats(data: Data, copy: str) -> _Outcome:
    cost, report = _run_command(data, copy, "stats")
    mean = np.mean(report[ARRAY]["mean"])
    largest = max(report[ARRAY]["max"])
    examined = slice(_count_examined(data))
    is_mean_right = math.isclose(mean, data.fact("means")[examined].mean(), rel_tol=1e-6)
    if not is_mean_right or largest != data.fact("maxima")[examined].max():
        raise AssertionError(f"{data.name}: `stats` is wrong: {report}")
    return cost, None


def _check_deep(data: Data, copy: str) -> _Outcome:
    cost, report = _run_command(data, copy, "check", "--deep")
    if report["bad_samples"]:
        raise AssertionError(f"{data.name}: `check` finds bad samples: {report['bad_samples']}")
    return cost, None


def _search_for_focus(data: Data, copy: str) -> _Outcome:
    """Time the building of a loader, which searches. Half of the samples have a cell to aim at."""
    maxima = data.fact("maxima")
    threshold = float(np.median(maxima))
    focus = {"field": ARRAY, "above": threshold}
    spec = data.spec(copy) | {"crop": data.sample_shape[0] // _CROPS_IN_A_SIDE, "focus": focus}
    shutil.rmtree(kept_by_loader("targets"), ignore_errors=True)
    start = Cost.so_far()
    with ours.build_loader(spec, data.batch_size, {}) as loader:
        cost = start.since()
        crops, indices = next(iter(ours.next_epoch(loader)))
    is_aimed = crops.reshape(len(crops), -1).max(1) > threshold
    np.testing.assert_array_equal(is_aimed, maxima[indices] > threshold, f"{data.name}: focus")
    return cost, None


_PASSES = {
    "evaluation": _evaluate,
    "stats": _stats,
    "check --deep": _check_deep,
    "focus": _search_for_focus,
}


def _compare(bench: Bench, data: Data, name: str) -> None:
    def run(copy: str) -> _Outcome:
        read_into_page_cache(data.files(copy))
        return bench.launcher.call(_PASSES[name], data, copy)

    outcomes = bench.take_turns({copy: functools.partial(run, copy) for copy in (DEFAULT, IDEAL)})
    costs, decoded = zip(*outcomes[DEFAULT], strict=True)
    ideal_costs, _ = zip(*outcomes[IDEAL], strict=True)
    factor = ""
    if None not in decoded:
        factor = spread(count / data.decoded_bytes for count in decoded)
    print_row(
        f"{data.name}, {name}",
        factor,
        median((cost.seconds for cost in costs), ".2f"),
        ratio([cost.seconds for cost in costs], [cost.seconds for cost in ideal_costs]),
        ratio([cost.cpu_seconds for cost in costs], [cost.cpu_seconds for cost in ideal_costs]),
    )


def compare(bench: Bench) -> None:
    """Each pass over default chunks with default options, beside the same over ideal chunks."""
    cases = []
    for data in IN_DEFAULT_CHUNKS:
        for name in _PASSES:
            if bench.wants(f"{data.name}, {name}"):
                cases.append((bench.prepare(data), name))
    with table(
        "One pass over default chunks, with default options",
        "Data and pass",
        "Bytes decoded over the data's (target: about 1)",
        "Seconds",
        "Over those on ideal chunks",
        "CPU time over that on ideal chunks",
    ):
        for data, name in cases:
            _compare(bench, data, name)
