"""Trains small models with a global shuffle, through three buffers, and in the stored order."""

import argparse
import math
import os
import statistics
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from benchmarks.mixing import cosmoflow, deepgalaxy
from benchmarks.mixing.task import BATCH_SIZE, LOADER_OPTIONS, Order, Score, Task
from benchmarks.timing import print_row
from dali_cosmo import Samples
from dali_cosmo._errors import format_bytes
from dali_cosmo.torch import Loader

TASKS = {
    "cosmoflow": cosmoflow.INDEPENDENT,
    "cosmoflow-cut": cosmoflow.CUT,
    "deepgalaxy": deepgalaxy.SORTED,
}
BLOCKS_IN_BUFFERS = (64, 16, 4)


def count_mixed_blocks(task: Task, spec: Path, order: Order) -> int:
    """The blocks that are begun and not yet finished, as the median over an epoch's samples."""
    with Loader(spec, BATCH_SIZE, **order, **LOADER_OPTIONS) as loader:
        index = np.concatenate([batch["index"].tolist() for batch in loader])
    blocks = index // task.samples_per_chunk
    is_open = np.zeros(len(blocks), int)
    for block in np.unique(blocks):
        visits = np.flatnonzero(blocks == block)
        is_open[visits[0] : visits[-1] + 1] += 1
    return round(np.median(is_open))


def format_mean(values: Sequence[float], decimals: int) -> str:
    """The mean and its standard error."""
    error = statistics.stdev(values) / math.sqrt(len(values))
    return f"{statistics.mean(values):.{decimals}f} ± {error:.{decimals}f}"


def list_orders(task: Task) -> list[tuple[str, Order]]:
    """The orders and their names, from that which mixes most to that which mixes least."""
    block_bytes = task.samples_per_chunk * task.sample_bytes
    orders: list[tuple[str, Order]] = [("Global shuffle", {})]
    for num_blocks in BLOCKS_IN_BUFFERS:
        orders.append(("`shuffle_buffer`", {"shuffle_buffer": num_blocks * block_bytes}))
    orders.append(("`shuffle=False`", {"shuffle": False}))
    return orders


def describe_buffer(order: Order, data_bytes: int) -> tuple[str, str]:
    """The buffer's size, and its share of the data."""
    if "shuffle_buffer" not in order:
        return "", ""
    buffer_bytes = order["shuffle_buffer"]
    return format_bytes(buffer_bytes), f"{buffer_bytes / data_bytes:.1%}"


def format_scores(scores: Sequence[Score]) -> tuple[str, str]:
    """The loss, and the accuracy if there is one."""
    loss = format_mean([score.loss for score in scores], decimals=4)
    percentages = [100 * score.accuracy for score in scores if score.accuracy is not None]
    if not percentages:
        return loss, ""
    return loss, format_mean(percentages, decimals=1)


def compare_orders(task: Task, spec: Path, num_seeds: int) -> None:
    """Print a table with a row for each order."""
    num_samples = len(Samples(spec))
    data_bytes = num_samples * task.sample_bytes
    print(
        f"\n{task.title}: {num_samples:,} samples, {format_bytes(data_bytes)}, "
        f"in blocks of {task.samples_per_chunk}. Mean ± standard error of {num_seeds} seeds.\n"
    )
    print_row("Order", "Buffer", "Share of data", "Blocks that mix", "Held-out loss", "Accuracy, %")
    print("|---|--:|--:|--:|--:|--:|")
    for name, order in list_orders(task):
        num_mixed = count_mixed_blocks(task, spec, order)
        scores = [task.train(spec, order, seed) for seed in range(num_seeds)]
        print_row(
            name, *describe_buffer(order, data_bytes), f"{num_mixed:,}", *format_scores(scores)
        )
    print(f"\nGuessing gives a loss of {scores[0].loss_of_guessing:.4f}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--data", type=Path, default=Path("data"), help="for 0.5 GB of files")
    parser.add_argument("--seeds", type=int, default=5)
    args = parser.parse_args()
    if args.seeds < 2:
        parser.error(f"--seeds is {args.seeds}, but a standard error needs at least 2")
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # or Keras would take a GPU
    for name in args.tasks:
        task = TASKS[name]
        spec = task.prepare(args.data.resolve() / "mixing" / name)
        compare_orders(task, spec, args.seeds)


if __name__ == "__main__":
    main()
