"""A step's results, each written as it is found: a line of JSON, which names its table."""

import json
import os
from pathlib import Path
from typing import Any

VARIABLE = "DALI_COSMO_FINDINGS"
FILE = "findings.jsonl"


def record(table: str, row: dict[str, Any]) -> None:
    """Add a row to a table of the summary. Outside `make gpu`, print it."""
    line = json.dumps({"table": table, "row": row})
    if path := os.environ.get(VARIABLE):
        with open(path, "a") as file:
            print(line, file=file)
    else:
        print(line, flush=True)


def read(folder: Path) -> dict[str, list[dict[str, Any]]]:
    """The rows of each table."""
    tables: dict[str, list[dict[str, Any]]] = {}
    if (folder / FILE).exists():
        *lines, _unfinished = (folder / FILE).read_text().split("\n")
        for finding in map(json.loads, lines):
            tables.setdefault(finding["table"], []).append(finding["row"])
    return tables
