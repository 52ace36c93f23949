"""Loops beside a stalled stream, from which some steps copy their batch. Prints what it saw.

usage: stalled_stream.py SPEC INTERFACE WAY SECONDS READING_STEP ...
"""

import contextlib
import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import torch
from on_gpu import Stall, endless, external_stream

from dali_cosmo._torch_streams import get_borrower

STEPS = 50
FIRST_STALLED = 6

spec, interface, way, seconds, *reading_steps = sys.argv[1:]
stack = contextlib.ExitStack()
if way == "external":
    stream = stack.enter_context(external_stream())
else:
    stream = torch.cuda.Stream()
copies = {int(step): torch.empty(4, 64, 64, 64).pin_memory() for step in reading_steps}


def copy_on_the_stream(host, x):
    if way == "accelerator":
        torch.accelerator.set_stream(stream)
        host.copy_(x, non_blocking=True)
        torch.accelerator.set_stream(torch.cuda.default_stream())
    elif way == "thread":  # which ends without leaving the stream
        torch.cuda.set_stream(stream)
        host.copy_(x, non_blocking=True)
    elif way == "worker":
        worker.submit(host.copy_, x, non_blocking=True).result()
    elif way == "with":
        with torch.Stream(stream.stream_id, stream.device_index, stream.device_type):
            host.copy_(x, non_blocking=True)
    else:
        with torch.cuda.stream(stream):
            host.copy_(x, non_blocking=True)


worker = ThreadPoolExecutor(1)
if way == "worker":  # which enters the stream before there is a loader, and stays in it
    worker.submit(torch.cuda.set_stream, stream).result()
stall = Stall()
_, batches = endless(interface, json.loads(spec), 4)
indices = {}
addresses = {}
most_held = 0
for step, batch in zip(range(STEPS), batches, strict=False):
    if step == FIRST_STALLED:
        stall.begin(stream, float(seconds))
    if step in copies:
        indices[step] = batch["index"].cpu().numpy()
        addresses[step] = batch["x"].data_ptr()
        if way == "thread":
            thread = threading.Thread(target=copy_on_the_stream, args=(copies[step], batch["x"]))
            thread.start()
            thread.join()
        else:
            copy_on_the_stream(copies[step], batch["x"])
    most_held = max(most_held, len(get_borrower(0).held) // len(batch))

was_stalled_to_the_end = not stall.has_ended and not stream.query()
held = {loan.tensor.data_ptr() for loan in get_borrower(0).held}
stall.end()
stream.synchronize()
seen = {
    "stalled": was_stalled_to_the_end,
    "held": most_held,
    "freed": [step for step, address in addresses.items() if address not in held],
    "wrong": [step for step, host in copies.items() if (indices[step] != host.numpy().T).any()],
}
print(json.dumps(seen))
