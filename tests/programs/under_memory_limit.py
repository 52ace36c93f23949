"""One rank of a job that trains and validates, and then takes most of its memory for itself.

usage: under_memory_limit.py SPEC SHARD NUM_SHARDS. It reads the bytes to take from its input.
"""

import itertools
import json
import sys
import warnings

import numpy as np

from dali_cosmo._loader.api.config import make_config
from dali_cosmo._loader.lifecycle.runner import Runner

PIECE_BYTES = 2**23

warnings.simplefilter("ignore")
spec = json.loads(sys.argv[1])
rank = {"shard_id": int(sys.argv[2]), "num_shards": int(sys.argv[3]), "device": "cpu"}
runners = [
    Runner(make_config(spec, 8, {"split": split, "outputs": ["x", "index"], **rank}))
    for split in ("train", "val")
]


def read_some():
    for runner in runners:
        for batch in itertools.islice(runner.batches(), 30):
            assert (batch.arrays["x"][:, -1, -1] == batch.arrays["index"]).all()


input("built\n")
read_some()
bytes_to_take = int(input("filled\n"))
model = [np.ones(PIECE_BYTES, np.uint8) for _ in range(bytes_to_take // PIECE_BYTES)]
read_some()
input("done\n")
