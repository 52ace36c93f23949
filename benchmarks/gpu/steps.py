"""Runs steps, each in its own processes, so that one which crashes or hangs loses only itself."""

import contextlib
import os
import resource
import signal
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from benchmarks import report
from benchmarks.gpu import findings, summary
from benchmarks.gpu.summary import PASSED, Outcome
from benchmarks.measure import process_tree

SUMMARY = "gpu.md"
ARCHIVE = "gpu.tar.gz"
_SECONDS_FOR_A_TRACEBACK = 0.1


class Step(NamedTuple):
    """One Python process of a run."""

    name: str
    seconds: float  # its limit
    arguments: Sequence[str]  # of Python; "{folder}" stands for the step's own
    runs_beside_tests: bool = False
    is_timed: bool = False  # if so, nothing else runs meanwhile


class Run:
    """Runs steps in order, and writes the summary and the archive again after each."""

    def __init__(
        self, steps: Sequence[Step], out: Path, seconds: float, is_simulated: bool = False
    ) -> None:
        """No step goes on past so many `seconds` from now."""
        self._steps = steps
        self._deadline = time.monotonic() + seconds
        self._out = out
        self._is_simulated = is_simulated
        self._machine = report.describe_machine()
        self._outcomes = {step.name: Outcome("not run", 0) for step in steps}
        self._running: set[subprocess.Popen[bytes]] = set()

    def run(self) -> bool:
        """Run the steps, and tell whether every one passed."""
        self._out.mkdir(parents=True, exist_ok=True)
        # A step that is out of time is aborted, which must not write a core of some gigabytes.
        _, hard_limit = resource.getrlimit(resource.RLIMIT_CORE)
        resource.setrlimit(resource.RLIMIT_CORE, (0, hard_limit))
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary)
            try:
                self._run_all(folder)
            except KeyboardInterrupt:
                print("Interrupted.")
            print(f"\n{self._save(folder)}\nAll logs and figures are in {self._out / ARCHIVE}.")
        return all(outcome.status == PASSED for outcome in self._outcomes.values())

    def _run_all(self, folder: Path) -> None:
        beside_tests = []
        with ThreadPoolExecutor(len(self._steps)) as pool:
            try:
                for step in self._steps:
                    while step.is_timed and beside_tests:
                        beside_tests.pop().result()
                    running = pool.submit(self._run_step, step, folder / step.name)
                    if step.runs_beside_tests:
                        beside_tests.append(running)
                    else:
                        running.result()
                        self._save(folder)
                for running in beside_tests:
                    running.result()
            finally:
                for process in list(self._running):
                    _abort(process)

    def _run_step(self, step: Step, folder: Path) -> None:
        limit = min(step.seconds, self._deadline - time.monotonic())
        if limit <= 0:
            return
        folder.mkdir()
        arguments = [argument.replace("{folder}", str(folder)) for argument in step.arguments]
        variables = {
            findings.VARIABLE: str(folder / findings.FILE),
            "PYTHONUNBUFFERED": "1",
            "PYTHONFAULTHANDLER": "1",
        }
        started = time.monotonic()
        with open(folder / summary.LOG, "wb") as log:
            process = subprocess.Popen(
                [sys.executable, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=os.environ | variables,
                start_new_session=True,
            )
        self._running.add(process)
        try:
            status = _status_of(process.wait(limit))
        except subprocess.TimeoutExpired:
            status = "out of time"
        _abort(process)
        self._running.discard(process)
        seconds = time.monotonic() - started
        self._outcomes[step.name] = Outcome(status, seconds)
        print(f"{step.name}: {status} after {seconds:.0f} s\n", end="", flush=True)

    def _save(self, folder: Path) -> str:
        text = summary.text(folder, self._outcomes, self._machine, self._is_simulated)
        (folder / SUMMARY).write_text(text)
        (self._out / SUMMARY).write_text(text)
        partial = self._out / f"{ARCHIVE}.partial"
        with tarfile.open(partial, "w:gz") as archive:
            archive.add(folder, "gpu")
        partial.replace(self._out / ARCHIVE)
        return text


def _status_of(code: int) -> str:
    if code < 0:
        return f"ended by {signal.Signals(-code).name}"
    return "failed" if code else PASSED


def _abort(process: "subprocess.Popen[bytes]") -> None:
    """End all that is left of a step. SIGABRT makes each Python print its threads' tracebacks."""
    with contextlib.suppress(ProcessLookupError):
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGSTOP)  # one at a time, or their lines would mix
            for member in [int(path.name) for path in process_tree(process.pid)]:
                os.kill(member, signal.SIGABRT)
                os.kill(member, signal.SIGCONT)
                time.sleep(_SECONDS_FOR_A_TRACEBACK)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
