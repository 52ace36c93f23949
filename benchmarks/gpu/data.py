"""Writes a case's files, and the copies that stock DALI reads."""

import argparse
from pathlib import Path

from benchmarks.case import Case
from benchmarks.cases import GPU_CASES, prepared
from benchmarks.stock_dali import convert_to_npy


def parser_with_files(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", type=Path, default=Path("data"))
    parser.add_argument("--small", action="store_true", help="tiny samples, to see that it runs")
    return parser


def case_called(name: str, args: argparse.Namespace) -> Case:
    return prepared(name, args.data.resolve(), args.small)


def main() -> None:
    parser = parser_with_files(__doc__)
    parser.add_argument("case", choices=GPU_CASES)
    args = parser.parse_args()
    convert_to_npy(case_called(args.case, args))


if __name__ == "__main__":
    main()
