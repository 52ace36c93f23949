"""How near the loader comes to reading and decoding each byte once, beside its targets."""

import argparse
import os
from pathlib import Path

from benchmarks import servers
from benchmarks.once import crops, default_chunks, large_chunks, mlperf, single_passes, staging
from benchmarks.once.turns import make_parser, run_works

WORKS = {
    "ram": default_chunks.in_ram,
    "buffer": default_chunks.through_a_buffer,
    "zarr": large_chunks.compare,
    "crops": crops.compare,
    "staging": staging.compare,
    "passes": single_passes.compare,
    "mlperf": mlperf.compare,
}


def parse_arguments() -> argparse.Namespace:
    parser = make_parser(WORKS, __doc__, gigabytes=8, rounds=3)
    parser.add_argument(
        "--insitubatch",
        type=Path,
        metavar="PYTHON",
        help="for zarr: an interpreter that has insitubatch 0.2.0 and h5py",
    )
    parser.add_argument(
        "--link-library",
        type=Path,
        metavar="FILE.so",
        help="for staging: a library to preload, which limits and counts reads as staging.py says",
    )
    parser.add_argument("--link-speed", type=int, default=150, metavar="MB/S")
    parser.add_argument(
        "--mount",
        metavar="FOLDER",
        help="for staging, in place of the link: a folder on a network file system, "
        f"or {staging.SEAWEEDFS} to mount one on {servers.HOST}",
    )
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error(f"--rounds is {args.rounds}, but must be at least 1")
    for path in (args.insitubatch, args.link_library):
        if path and not path.is_file():
            parser.error(f"no such file: {path}")
    if args.mount == staging.SEAWEEDFS and not servers.can_mount():
        parser.error(f"--mount {servers.CANNOT_MOUNT}")
    return args


def main() -> None:
    args = parse_arguments()
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    os.environ |= servers.without_clouds()
    run_works(WORKS, args, "once")


if __name__ == "__main__":
    main()
