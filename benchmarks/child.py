"""A process for one contender, so that none inherits another's imports or memory."""

import contextlib
import json
import multiprocessing
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks import measure


class Child:
    """A process in which functions are called. It can run another checkout of this project.

    It then imports that checkout's package and that checkout's `benchmarks`. Functions and their
    arguments travel by pickle, so by name. For older releases to be timed, these must keep their
    modules and names: `measure.serve`, `check`, `clock` and `Timing`; `ours.in_torch` and
    `unmapped`; `Setup`; and the classes of the cases, with the fields of `Case`.
    """

    def __init__(self, checkout: Path | None = None) -> None:
        context = multiprocessing.get_context("spawn")
        self._connection, childs_end = context.Pipe()
        self._process = context.Process(target=measure.serve, args=(childs_end,))
        import_path = list(sys.path)
        if checkout:
            import_path.insert(0, str(checkout))
        with mock.patch("sys.path", import_path):  # a spawned process inherits it
            self._process.start()
        childs_end.close()

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        self._connection.send((function, arguments))
        return self._connection.recv()

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._connection.send(None)
        self._process.join()


def call_in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with contextlib.closing(Child()) as child:
        return child.call(function, *arguments)


def run_for_number(program: str, checkout: Path, arguments: object, **variables: str) -> float:
    """Run Python code in a checkout, with `arguments` as JSON on stdin. It prints one number."""
    printed = subprocess.check_output(
        [sys.executable, "-c", program],
        input=json.dumps(arguments, default=str),
        text=True,
        cwd=checkout,
        env=os.environ | variables,
    )
    return float(printed)


def list_checkouts(against: Path | None) -> list[Path]:
    """This checkout, and then the one that it is compared with."""
    checkouts = [Path(__file__).parents[1]]
    if against:
        checkouts.append(against)
    return checkouts
