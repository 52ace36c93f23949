"""Printing. Names come from users' files, so nothing is ever read as markup or an escape code."""

import json
import math
import sys
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from rich import box, progress
from rich.console import Console
from rich.table import Table
from rich.text import Text

from dali_cosmo._errors import shown

Item = TypeVar("Item")

_WIDTH_IN_A_PIPE = 1000


def printable(value: object) -> str:
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in shown(str(value)))


def say(value: object = "") -> None:
    print(printable(value))


def complain(kind: str, cause: object) -> None:
    sys.stdout.flush()
    print(f"{kind}: {printable(cause)}", file=sys.stderr)


def show_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for header in headers:
        table.add_column(Text(header), overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    Console(width=None if sys.stdout.isatty() else _WIDTH_IN_A_PIPE).print(table)


def show_json(content: Any) -> None:
    print(shown(json.dumps(_finite(content), indent=2)))


def _finite(value: Any) -> Any:
    """Replace NaN and infinity with None, since JSON has neither."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def track(items: Iterable[Item], title: str, total: int) -> Iterable[Item]:
    console = Console(stderr=True)
    if not console.is_terminal:
        return items
    return progress.track(items, title, total, console=console, transient=True)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
