"""The speed of `map_sample`, `views="all"`, and `.npz` and FITS files."""

from benchmarks.experiments import formats, mapping, views
from benchmarks.once.turns import make_parser, run_works

WORKS = {"map_sample": mapping.compare, "views": views.compare, "formats": formats.compare}


def main() -> None:
    parser = make_parser(WORKS, __doc__, gigabytes=5, rounds=5)
    parser.add_argument("--seconds", type=float, default=1.5, help="for each timing")
    args = parser.parse_args()
    run_works(WORKS, args, "experiments")


if __name__ == "__main__":
    main()
