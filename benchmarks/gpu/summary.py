"""The short page that `make gpu` leaves: how each step ended, what went wrong, and the figures."""

import collections
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import report
from benchmarks.gpu import findings, pytest_log

LOG = "log.txt"
PASSED = "passed"
_MOST_TESTS_NAMED = 8
_LAST_LINES = 6
_LONGEST_LINE = 200

Row = dict[str, Any]


class Outcome(NamedTuple):
    """How a step ended."""

    status: str
    seconds: float


def text(
    folder: Path, outcomes: Mapping[str, Outcome], machine: dict[str, Any], is_simulated: bool
) -> str:
    """The summary, in Markdown. `folder` has a folder for each step that has begun."""
    steps = []
    problems = []
    figures: dict[str, list[Row]] = {}
    for name, (status, seconds) in outcomes.items():
        tables = findings.read(folder / name)
        tests = {row["test"]: row for row in tables.pop(pytest_log.TABLE, [])}
        counts = collections.Counter(row["outcome"] for row in tests.values())
        counted = ", ".join(f"{count} {outcome}" for outcome, count in sorted(counts.items()))
        steps.append({"Step": name, "Result": status, "Seconds": round(seconds), "Tests": counted})
        if status != PASSED and seconds:
            lines = list(_bad_tests(tests)) or _last_lines(folder / name / LOG)
            problems.append(f"## {name}: {status}\n\n{_verbatim(lines)}")
        for title, rows in {"Speed": _speeds(folder / name), **tables}.items():
            figures.setdefault(title, []).extend(rows)

    parts = ["# A run on a GPU", report.format_facts(machine)]
    if is_simulated:
        parts.append("**This was a simulation, so its speeds mean nothing.**")
    parts += [_table(steps), *problems]
    parts += [f"## {title}\n\n{_table(rows)}" for title, rows in figures.items() if rows]
    return "\n\n".join(parts) + "\n"


def _bad_tests(tests: Mapping[str, Row]) -> Iterator[str]:
    bad = [row for row in tests.values() if row["outcome"] in ("failed", "unfinished")]
    for row in bad[:_MOST_TESTS_NAMED]:
        yield f"{row['outcome']}: {row['test']}"
        yield from re.findall(r"^E( .*)", row["traceback"], re.M)[:1]


def _last_lines(log: Path) -> list[str]:
    """The end of a log; or the start of a crash's traceback, which has the latest call first."""
    whole = log.read_text(errors="replace")
    _, _, crash = whole.partition("(most recent call first):")
    if crash:
        return crash.strip("\n").splitlines()[:_LAST_LINES]
    return whole.splitlines()[-_LAST_LINES:]


def _verbatim(lines: list[str]) -> str:
    return "\n".join(f"    {line[:_LONGEST_LINE]}" for line in lines)


def _speeds(folder: Path) -> list[Row]:
    if not (folder / "results.json").exists():
        return []
    results = json.loads((folder / "results.json").read_text())["results"]
    rates = {row["contender"]: row["samples_per_second"] for row in results}
    copy = rates.get("limit: host to device")
    return [
        {
            "Case": row["case"],
            "Contender": row["contender"],
            "Samples/s": f"{row['samples_per_second']:,.0f}",
            "Range": f"{min(row['rounds']):,.0f}-{max(row['rounds']):,.0f}",
            "Rounds": len(row["rounds"]),
            "Over a DataLoader": f"{row['ratio']:.1f}" if row["ratio"] else "",
            "Share of a copy": f"{row['samples_per_second'] / copy:.0%}" if copy else "",
        }
        for row in results
    ]


def _table(rows: list[Row]) -> str:
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(row.values() for row in rows)]
    return "\n".join(f"| {' | '.join(map(str, cells))} |" for cells in lines)
