"""Zarr on a disk, and data in a bucket with 20 ms of latency, beside the best DataLoaders."""

import argparse
import contextlib
import os
import re
import statistics
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from benchmarks import servers
from benchmarks.child import Child
from benchmarks.in_place import contenders, works
from benchmarks.in_place.works import Work

LATENCY = 0.02
_OURS = None, 0
_ON_A_DISK = [
    (library, workers)
    for library in (contenders.tensorstore, contenders.zarrs, contenders.xarray)
    for workers in (0, len(os.sched_getaffinity(0)))
]


def _in_a_child(function: Callable[..., float], *arguments: Any) -> float:
    with contextlib.closing(Child()) as child:
        return child.call(function, *arguments)


def compare(name: str, work: Work, local: Sequence[str], peers: Sequence[Any], given: Any) -> None:
    """Every peer runs once. The best two then take turns with us."""

    def speed(contender: Any) -> float:
        for path in (own for file in local for own in (Path(file), *Path(file).rglob("*"))):
            if path.is_file():
                path.read_bytes()  # into the page cache
        return _in_a_child(contenders.samples_per_second, work, local, *contender, given.seconds)

    speeds = {each: [speed(each)] for each in (_OURS, *peers)}
    best = sorted(peers, key=speeds.__getitem__)[-2:]
    for each in (_OURS, *best) * (given.rounds - 1):
        speeds[each].append(speed(each))
    ours = statistics.median(speeds.pop(_OURS))
    print(f"{name}: {ours:,.0f} samples/s, {ours * work.sample_bytes / 1e6:,.0f} MB/s delivered")
    for (library, workers), found in speeds.items():
        theirs = statistics.median(found)
        print(f"  {ours / theirs:5.2f} times {library.__name__}, {workers} workers: {theirs:,.0f}")
    if work.endpoint:
        limit = _in_a_child(contenders.bare_requests, work, given.seconds)
        print(f"  the server gives {limit / 1e6:,.0f} MB/s to bare requests")


def on_a_disk(folder: Path) -> Iterator[tuple[str, Work]]:
    weather, boxes = works.weatherbench(folder), works.sharded_zstd(folder)
    yield "weatherbench, windows", weather
    yield "weatherbench, 4 of 13 levels", weather._replace(levels=(2, 5, 7, 10))
    yield "weatherbench, crops", weather._replace(crop=64)
    yield "sharded zstd, windows", boxes
    yield "sharded zstd, crops", boxes._replace(crop=32)


def in_a_bucket(folder: Path) -> Iterator[tuple[str, Work, list[Any]]]:
    h5py, tensorstore = (
        [(contenders.h5py_and_s3fs, 8)],
        [(contenders.tensorstore, n) for n in (0, 2, 8)],
    )
    yield "bucket, HDF5 maps", works.maps_in_hdf5(folder), h5py
    yield "bucket, HDF5 crops", works.boxes_in_hdf5(folder)._replace(crop=32), h5py
    yield "bucket, Zarr maps", works.maps_in_zarr(folder), tensorstore
    yield "bucket, Zarr crops", works.sharded_zstd(folder)._replace(crop=32), tensorstore
    yield "bucket, weatherbench", works.weatherbench(folder), tensorstore


@contextlib.contextmanager
def _slow_server(folder: Path) -> Iterator[tuple[servers.Seaweed, str]]:
    with tempfile.TemporaryDirectory(dir=folder) as own, contextlib.ExitStack() as stack:
        stack.callback((server := servers.Seaweed(Path(own))).stop)
        relay = stack.enter_context(contextlib.closing(servers.Relay(server.port, LATENCY)))
        os.environ["AWS_ENDPOINT_URL"] = relay.endpoint
        yield server, relay.endpoint


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("data"))
    parser.add_argument("--cases", type=re.compile, default="", help="a regular expression")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=3)
    given = parser.parse_args()
    (folder := given.data.resolve() / "in_place").mkdir(parents=True, exist_ok=True)
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ |= servers.without_clouds()
    os.environ |= {"AWS_ACCESS_KEY_ID": servers.KEY, "AWS_SECRET_ACCESS_KEY": servers.SECRET}
    for name, work in on_a_disk(folder):
        if given.cases.search(name):
            compare(name, work, work.files, _ON_A_DISK, given)
    if remote := [case for case in in_a_bucket(folder) if given.cases.search(case[0])]:
        with _slow_server(folder) as (server, endpoint):
            for name, work, peers in remote:
                urls = tuple(server.upload(Path(file), Path(file).name) for file in work.files)
                compare(
                    name, work._replace(files=urls, endpoint=endpoint), work.files, peers, given
                )


if __name__ == "__main__":
    main()
