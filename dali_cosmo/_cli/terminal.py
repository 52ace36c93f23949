"""Prints the commands' text, tables, JSON and progress bars.

Names come from users' files, so nothing is ever read as markup or as an escape code. All output
also passes through `shown`, which keeps a URL's secrets out of it.
"""

import json
import math
import sys
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from rich import box, progress
from rich.console import Console
from rich.table import Table
from rich.text import Text

from dali_cosmo._errors import without_secrets

Item = TypeVar("Item")

_WIDTH_IN_A_PIPE = 1000  # wide enough that no row of a table is wrapped


def printable(value: object) -> str:
    """The value as text, with each control character written as its Python escape."""
    return "".join(_escape(character) for character in without_secrets(str(value)))


def _escape(character: str) -> str:
    if character.isprintable():
        return character
    return ascii(character).strip("'")


def say(value: object = "") -> None:
    """Print a line to stdout."""
    print(printable(value))


def show_warning(message: object) -> None:
    _print_to_stderr(f"Warning: {printable(message)}")


def show_error(message: object) -> None:
    _print_to_stderr(f"Error: {printable(message)}")


def _print_to_stderr(line: str) -> None:
    sys.stdout.flush()  # so that the two streams stay in order when they go to one file
    print(line, file=sys.stderr)


def show_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a table, wrapping its cells only in a terminal."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for header in headers:
        table.add_column(Text(header), overflow="fold")
    for row in rows:
        cells = [Text(printable(cell)) for cell in row]
        table.add_row(*cells)
    width = None if sys.stdout.isatty() else _WIDTH_IN_A_PIPE
    Console(width=width).print(table)


def show_json(content: Any) -> None:
    """Print strict JSON, in which NaN and infinity become null."""
    print(without_secrets(json.dumps(_replace_non_finite(content), indent=2)))


def _replace_non_finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _replace_non_finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_replace_non_finite(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value


def track(items: Iterable[Item], title: str, total: int) -> Iterable[Item]:
    """Iterate over the items, with a progress bar if stderr is a terminal."""
    console = Console(stderr=True)
    if not console.is_terminal:
        return items
    return progress.track(items, title, total, console=console, transient=True)


def format_count(count: int, noun: str) -> str:
    """A count with its noun, such as "1 file" or "1,200 files"."""
    if count == 1:
        return f"1 {noun}"
    return f"{count:,} {noun}s"
