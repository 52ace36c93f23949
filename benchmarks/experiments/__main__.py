"""The speed of `map_sample`, `views="all"`, and `.npz` and FITS files."""

import argparse
import re
from pathlib import Path

from benchmarks.experiments import formats, mapping, views
from benchmarks.once.turns import run_works

WORKS = {"map_sample": mapping.compare, "views": views.compare, "formats": formats.compare}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--works", nargs="+", choices=WORKS, default=list(WORKS))
    parser.add_argument(
        "--cases", type=re.compile, default="", help="a regular expression for the rows' names"
    )
    parser.add_argument("--data", type=Path, default=Path("data"), help="for 5 GB of files")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=1.5, help="for each timing")
    parser.add_argument("--small", action="store_true", help="tiny data, to see that it runs")
    args = parser.parse_args()
    run_works(WORKS, args, "experiments")


if __name__ == "__main__":
    main()
