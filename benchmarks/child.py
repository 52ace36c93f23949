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
    def __init__(self, checkout: Path | None = None) -> None:
        """With another `checkout` of this project, it runs that one's package and benchmarks."""
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=measure.serve, args=(theirs,))
        with mock.patch("sys.path", [str(checkout), *sys.path] if checkout else sys.path):
            self._process.start()
        theirs.close()

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        self._connection.send((function, arguments))
        return self._connection.recv()

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._connection.send(None)
        self._process.join()


def figure_from(program: str, checkout: Path, given: object, **variables: str) -> float:
    """What a program prints in a new process, in that checkout, with `given` as JSON on stdin."""
    command, text = [sys.executable, "-c", program], json.dumps(given, default=str)
    return float(
        subprocess.check_output(
            command, input=text, text=True, cwd=checkout, env=os.environ | variables
        )
    )
