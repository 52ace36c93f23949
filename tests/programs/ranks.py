"""Takes an epoch and a validation pass as one rank, and notes what it saw.

usage: ranks.py SPEC OUT_FOLDER LAUNCHER
"""

import json
import os
import sys
from pathlib import Path

spec = sys.argv[1]
out = Path(sys.argv[2])
launcher = sys.argv[3]
OUTPUTS = {"outputs": ["x", "index", "valid"], "device": "cpu"}


def with_torch():
    import torch
    import torch.distributed as dist

    from dali_cosmo.torch import Loader

    if launcher == "torchrun":
        dist.init_process_group("gloo")
    steps = [index.tolist() for _, index, _ in Loader(spec, 2, **OUTPUTS)]
    val = Loader(spec, 2, train=False, **OUTPUTS)
    sums = sum(torch.stack([x.mean((1, 2, 3))[valid].sum(), valid.sum()]) for x, _, valid in val)
    if launcher == "torchrun":
        dist.all_reduce(sums)
        dist.destroy_process_group()
    return steps, sums.tolist()


def with_tensorflow():
    import tensorflow as tf

    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    from dali_cosmo.tensorflow import Loader

    def masked_sums(x, _, valid):
        weights = tf.cast(valid, tf.float32)
        return tf.reduce_sum([tf.reduce_mean(x, (1, 2, 3)) * weights, weights], 1)

    train = Loader(spec, 2, **OUTPUTS)
    val = Loader(spec, 2, train=False, **OUTPUTS)
    batches = iter(strategy.distribute_datasets_from_function(lambda _: train.dataset()))
    steps = [
        strategy.experimental_local_results(next(batches)[1])[0].numpy().tolist()
        for _ in range(len(train))
    ]
    sums = sum(
        strategy.reduce("SUM", strategy.run(masked_sums, batch), axis=None)
        for batch in strategy.distribute_datasets_from_function(lambda _: val.dataset())
    )
    return steps, sums.numpy().tolist()


def with_jax():
    import jax
    from jax.experimental.multihost_utils import process_allgather

    from dali_cosmo.jax import Loader

    jax.distributed.initialize(os.environ["COORDINATOR"], 2, int(os.environ["PROCESS"]))
    steps = [index.tolist() for _, index, _ in Loader(spec, 2, **OUTPUTS)]
    sums = sum(
        jax.numpy.stack([x.mean((1, 2, 3)).sum(where=valid), valid.sum()])
        for x, _, valid in Loader(spec, 2, train=False, **OUTPUTS)
    )
    return steps, process_allgather(sums).sum(0).tolist()


if launcher == "tensorflow":
    result = with_tensorflow()
elif launcher == "jax":
    result = with_jax()
else:
    result = with_torch()
(out / f"{os.getpid()}.json").write_text(json.dumps(result))
