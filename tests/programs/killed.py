"""Trains under DDP or alone, with a checkpoint at every step, and may be killed after one.

usage: killed.py SPEC FOLDER BATCH_SIZE LAST_STEP
"""

import json
import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from dali_cosmo.torch import Loader

spec = sys.argv[1]
folder = Path(sys.argv[2])
batch_size = int(sys.argv[3])
last_step = int(sys.argv[4])

model = torch.nn.Linear(1, 1)
if "RANK" in os.environ:
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(model)
loader = Loader(spec, batch_size, outputs=["x", "index", "origin", "symmetry"], device="cpu")
checkpoint = folder / "state.json"
log = folder / f"rank{os.environ.get('RANK', '')}.log"
if checkpoint.exists():
    loader.load_state_dict(json.loads(checkpoint.read_text()))
steps = 0
for epoch in range(loader.state_dict()["epoch"], 3):
    loader.set_epoch(epoch)
    for x, *draws in loader:
        model(x.reshape(-1, 1)).sum().backward()
        with log.open("a") as file:
            print(json.dumps([tensor.tolist() for tensor in draws]), file=file)
        if os.environ.get("RANK") == "0":
            checkpoint.write_text(json.dumps(loader.state_dict()))
        steps += 1
        if steps == last_step:
            dist.barrier()
            os.kill(os.getpid(), signal.SIGKILL)
