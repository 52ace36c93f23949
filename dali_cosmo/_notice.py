"""Tells the user what a slow start is doing: on stderr, after 2 s, and on one rank only."""

import collections
import contextlib
import sys
import threading
import time
from collections.abc import Iterator, Sequence

_PATIENCE_SECONDS = 2.0
_SECONDS_BETWEEN_UPDATES = 0.1


class _Start:
    def __init__(self, speaks: bool) -> None:
        self.speaks = speaks
        self.spent: dict[str, float] = collections.defaultdict(float)  # on each kind of work
        self.told: set[str] = set()


_latest = _Start(speaks=False)


def begin_start(speaks: bool) -> None:
    global _latest
    _latest = _Start(speaks)


class Tally:
    done = 0
    parts: Sequence["Tally"] = ()  # one for each piece of work that a thread may take

    @property
    def total(self) -> int:
        return self.done + sum(part.done for part in self.parts)


@contextlib.contextmanager
def slow_work(what: str, total: int | None = None) -> Iterator[Tally]:
    """Work that a start may do several times, whose seconds add up. It counts itself `done`."""
    start, tally, began, has_ended = _latest, Tally(), time.monotonic(), threading.Event()

    def watch() -> None:
        if has_ended.wait(_PATIENCE_SECONDS - start.spent[what]):
            return
        if sys.stderr.isatty():
            _show(what, total, tally, has_ended)
        elif what not in start.told:
            start.told.add(what)
            print(f"dali_cosmo: {what}. Later starts reuse the result.", file=sys.stderr)

    watcher = threading.Thread(target=watch, name="dali_cosmo-notice", daemon=True)
    if start.speaks and sys.stderr:
        watcher.start()
    try:
        yield tally
    finally:
        has_ended.set()
        start.spent[what] += time.monotonic() - began
        if watcher.is_alive():
            watcher.join()


def _show(what: str, total: int | None, tally: Tally, has_ended: threading.Event) -> None:
    import rich.console
    import rich.progress

    with rich.progress.Progress(
        console=rich.console.Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    ) as bar:
        task = bar.add_task(f"dali_cosmo: {what}", total=total)
        while not has_ended.wait(_SECONDS_BETWEEN_UPDATES):
            bar.update(task, completed=tally.total)
