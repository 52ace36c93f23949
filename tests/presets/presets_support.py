"""Runs an epoch as the several ranks of one job would."""

import numpy as np
from support import one_epoch


def epochs_on_ranks(rank_count, spec, batch_size, names, **options):
    """The outputs of one epoch, for each rank."""
    return [
        one_epoch("torch", spec, batch_size, names, shard_id=rank, num_shards=rank_count, **options)
        for rank in range(rank_count)
    ]


def gather(epochs, name):
    """Join one output over the ranks, without the rows that only pad a batch."""
    return np.concatenate([epoch[name][epoch["valid"]] for epoch in epochs])
