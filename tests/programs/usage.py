"""Prints what a fresh process holds after warming up, and after much more of the same work.

usage: usage.py SPEC FRAMEWORK loaders|batches CACHE_FOLDER
"""

import gc
import importlib
import json
import os
import sys
import time
from pathlib import Path

spec = json.loads(sys.argv[1])
framework, work, folder = sys.argv[2:]
Loader = importlib.import_module(f"dali_cosmo.{framework}").Loader


def usage():
    gc.collect()
    time.sleep(1.5)  # the threads that all loaders share for requests end after an idle second
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return {
        "threads": int(status["Threads"]),
        "descriptors": len(os.listdir("/proc/self/fd")),
        "mappings": Path("/proc/self/maps").read_text().count(".h5"),
        "megabytes": sum(int(status[key].split()[0]) for key in ("RssAnon", "RssShmem")) / 1024,
    }


def loaders(count):
    for number in range(count):
        cache = (None, "ram", folder)[number % 3]
        engine = ("fused", "dali")[number % 2]
        with Loader(spec, 2, cache=cache, engine=engine) as loader:
            next(iter(loader))
    del loader
    return usage()


def batches(loader, epochs):
    for _ in range(epochs):
        assert sum(1 for _ in loader) == len(loader)
    return usage()


if work == "loaders":
    print(json.dumps([loaders(12), loaders(100)]))
else:
    running = Loader({**spec, "epoch_size": 5000}, 1, outputs=["x"], threads=1)
    print(json.dumps([batches(running, 1), batches(running, 20)]))
