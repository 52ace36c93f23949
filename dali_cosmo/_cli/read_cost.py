"""What `check` and `bench` both report of a loader's reading."""

import math
from typing import Any

from dali_cosmo._loader.lifecycle.caching import blocks_of
from dali_cosmo._loader.lifecycle.runner import Runner


def summarize_read_cost(runner: Runner) -> dict[str, Any]:
    """Give the estimated amplification, and from how many blocks a training batch is drawn.

    Without a `shuffle_buffer`, each row of a shuffled batch may come from another block.
    """
    options = runner.config.options
    blocks = blocks_of(runner.config.plan)
    blocks_that_mix = None
    blocks_in_batch = None
    if blocks:
        blocks_of_shard = math.ceil(blocks.count / runner.config.plan.num_shards)
        blocks_that_mix = min(blocks.num_mixed, blocks_of_shard)
        blocks_in_batch = min(blocks_that_mix, options.batch_size)
    elif options.is_training and options.shuffle:
        blocks_in_batch = options.batch_size
    return {
        "read_amplification": round(runner.read_cost.amplification, 2),
        "blocks_in_batch": blocks_in_batch,
        "blocks_that_mix": blocks_that_mix,
    }


def describe_read_cost(summary: dict[str, Any]) -> str:
    """Put that summary into a sentence, without its subject."""
    text = f"reads about {summary['read_amplification']:.1f} times the bytes that its samples need"
    if summary["blocks_that_mix"]:
        text += (
            f". It draws from {summary['blocks_that_mix']:,} blocks at a time, and a batch from up "
            f"to {summary['blocks_in_batch']:,}"
        )
    return f"{text}."
