"""`map_sample`, beside a `DataLoader` that calls the same function, and that function alone."""

import functools
import itertools
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np

from benchmarks.experiments import contenders
from benchmarks.experiments.contenders import Function
from benchmarks.experiments.data import MAPS, Samples
from benchmarks.once.turns import CORES, Bench, median, ratio, table
from benchmarks.timing import print_row


def jitter(sample: dict[str, Any], rng: np.random.Generator) -> dict[str, Any]:
    """Remove the mean, scale at random, clip, and blank a square."""
    x = (sample["x"] - sample["x"].mean()) * np.float32(rng.uniform(0.9, 1.1))
    x = x.clip(-3, 3)
    side = len(x) // 4
    row, column = rng.integers(len(x) - side, size=2)
    x[row : row + side, column : column + side] = 0
    return {"x": x}


def shape_noise(sample: dict[str, Any], rng: np.random.Generator) -> dict[str, Any]:
    """Add Gaussian noise to each cell."""
    return {"x": sample["x"] + 0.3 * rng.standard_normal(sample["x"].shape, np.float32)}


def _time_on_one_core(samples: Samples, function: Function, seconds: float) -> float:
    sample = {"x": samples.values(0)}
    rng = np.random.default_rng(0)
    results = map(function, itertools.repeat(sample), itertools.repeat(rng))
    return contenders.time_batches(results, 1, seconds)


def _time_alone(samples: Samples, function: Function, seconds: float) -> float:
    """Call the function in a process for each core, on a sample that is in the CPU's cache."""
    with ProcessPoolExecutor(CORES, multiprocessing.get_context("fork")) as pool:
        futures = [pool.submit(_time_on_one_core, samples, function, seconds) for _ in range(CORES)]
        return sum(future.result() for future in futures)


def compare(bench: Bench) -> None:
    samples = MAPS.prepared(bench, "npy")
    with table(
        f"`map_sample` on {samples.name}, after log10, standardising and a symmetry",
        "Function",
        "Samples/s",
        "`DataLoader`",
        "Ratio (target: 2)",
        "The function alone",
        "Share of that",
    ):
        for function in (jitter, shape_noise):
            if not bench.wants(function.__name__):
                continue
            alone = (_time_alone, samples, function, bench.args.seconds)
            rates = bench.take_turns(
                {
                    "ours": contenders.turn_of_ours(bench, samples, "npy", map_sample=function),
                    "peer": contenders.turn_of_best_dataloader(bench, samples, "npy", function),
                    "alone": functools.partial(bench.launcher.call, *alone),
                }
            )
            print_row(
                function.__name__,
                median(rates["ours"]),
                median(rates["peer"]),
                ratio(rates["ours"], rates["peer"]),
                median(rates["alone"]),
                ratio(rates["ours"], rates["alone"], ".0%"),
            )
