"""Zarr on a disk, and data in a bucket with 20 ms of latency, beside the best DataLoaders."""

import argparse
import contextlib
import itertools
import os
import re
import statistics
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks import servers
from benchmarks.child import call_in_new_process
from benchmarks.in_place import contenders, works
from benchmarks.in_place.works import Work

Contender = tuple[contenders.Library | None, int]  # a library, and its DataLoader's workers

LATENCY = 0.02
_OURS: Contender = (None, 0)
_DISK_LIBRARIES = [contenders.tensorstore, contenders.zarrs, contenders.xarray]
_DISK_PEERS = list(itertools.product(_DISK_LIBRARIES, [0, len(os.sched_getaffinity(0))]))


def _fill_page_cache(files: Sequence[str]) -> None:
    for root in map(Path, files):
        for path in (root, *root.rglob("*")):
            if path.is_file():
                path.read_bytes()


def compare(
    name: str,
    work: Work,
    local_files: Sequence[str],
    peers: Sequence[Contender],
    args: argparse.Namespace,
) -> None:
    """Time a work and print the results. Every peer runs once; the best two alternate with us."""

    def measure_rate(contender: Contender) -> float:
        _fill_page_cache(local_files)
        library, workers = contender
        return call_in_new_process(
            contenders.samples_per_second, work, local_files, library, workers, args.seconds
        )

    rates = {contender: [measure_rate(contender)] for contender in (_OURS, *peers)}
    best_peers = sorted(peers, key=lambda peer: rates[peer])[-2:]
    for _ in range(args.rounds - 1):
        for contender in (_OURS, *best_peers):
            rates[contender].append(measure_rate(contender))
    ours = statistics.median(rates.pop(_OURS))
    print(f"{name}: {ours:,.0f} samples/s, {ours * work.sample_bytes / 1e6:,.0f} MB/s delivered")
    for (library, workers), peer_rates in rates.items():
        theirs = statistics.median(peer_rates)
        print(f"  {ours / theirs:5.2f} times {library.__name__}, {workers} workers: {theirs:,.0f}")
    if work.endpoint:
        limit = call_in_new_process(contenders.bare_requests, work, args.seconds)
        print(f"  the server gives {limit / 1e6:,.0f} MB/s to bare requests")


def on_a_disk(folder: Path) -> Iterator[tuple[str, Work]]:
    weather = works.weatherbench(folder)
    boxes = works.sharded_zstd(folder)
    yield "weatherbench, windows", weather
    yield "weatherbench, 4 of 13 levels", weather._replace(levels=(2, 5, 7, 10))
    yield "weatherbench, crops", weather._replace(crop=64)
    yield "sharded zstd, windows", boxes
    yield "sharded zstd, crops", boxes._replace(crop=32)


def in_a_bucket(folder: Path) -> Iterator[tuple[str, Work, list[Contender]]]:
    h5py = [(contenders.h5py_and_s3fs, 8)]
    tensorstore = [(contenders.tensorstore, workers) for workers in (0, 2, 8)]
    yield "bucket, HDF5 maps", works.maps_in_hdf5(folder), h5py
    yield "bucket, HDF5 crops", works.boxes_in_hdf5(folder)._replace(crop=32), h5py
    yield "bucket, Zarr maps", works.maps_in_zarr(folder), tensorstore
    yield "bucket, Zarr crops", works.sharded_zstd(folder)._replace(crop=32), tensorstore
    yield "bucket, weatherbench", works.weatherbench(folder), tensorstore


@contextlib.contextmanager
def _slow_server(folder: Path) -> Iterator[tuple[servers.Seaweed, str]]:
    """A local S3 server, and the endpoint of a relay that delays each request to it."""
    with tempfile.TemporaryDirectory(dir=folder) as server_folder, contextlib.ExitStack() as stack:
        server = servers.Seaweed(Path(server_folder))
        stack.callback(server.stop)
        relay = stack.enter_context(contextlib.closing(servers.Relay(server.port, LATENCY)))
        os.environ["AWS_ENDPOINT_URL"] = relay.endpoint
        yield server, relay.endpoint


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("data"))
    parser.add_argument("--cases", type=re.compile, default="", help="a regular expression")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=3)
    args = parser.parse_args()
    folder = args.data.resolve() / "in_place"
    folder.mkdir(parents=True, exist_ok=True)
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ |= servers.without_clouds()
    os.environ |= {"AWS_ACCESS_KEY_ID": servers.KEY, "AWS_SECRET_ACCESS_KEY": servers.SECRET}
    for name, work in on_a_disk(folder):
        if args.cases.search(name):
            compare(name, work, work.files, _DISK_PEERS, args)
    bucket_cases = []
    for name, work, peers in in_a_bucket(folder):
        if args.cases.search(name):
            bucket_cases.append((name, work, peers))
    if not bucket_cases:
        return
    with _slow_server(folder) as (server, endpoint):
        for name, work, peers in bucket_cases:
            urls = tuple(server.upload(Path(file), Path(file).name) for file in work.files)
            compare(name, work._replace(files=urls, endpoint=endpoint), work.files, peers, args)


if __name__ == "__main__":
    main()
