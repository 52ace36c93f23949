"""Tells the user what a slow start is doing: on stderr, after 2 s, and on one rank only.

A terminal gets a progress bar. Anything else, such as a job's log, gets one line for each kind of
work.
"""

import collections
import contextlib
import sys
import threading
import time
from collections.abc import Iterator, Sequence

_PATIENCE_SECONDS = 2.0  # work of one kind that takes less than this is not mentioned
_SECONDS_BETWEEN_UPDATES = 0.1


class _Start:
    """What the building of one loader has spent and said so far, by the work's description."""

    def __init__(self, speaks: bool) -> None:
        self.speaks = speaks
        self.seconds_spent: dict[str, float] = collections.defaultdict(float)
        self.announced: set[str] = set()


_current_start = _Start(speaks=False)


def reset_notices(speaks: bool) -> None:
    """Reset the clocks, as a loader begins to be built. Only one rank should pass True."""
    global _current_start
    _current_start = _Start(speaks)


class ProgressCounter:
    """A count of finished items, which the work raises and the progress bar reads.

    Work that is spread over threads gives each of its pieces a tally, and lists those in `parts`.
    """

    done = 0
    parts: Sequence["ProgressCounter"] = ()

    @property
    def total_done(self) -> int:
        return self.done + sum(part.done for part in self.parts)


@contextlib.contextmanager
def slow_work(description: str, total: int | None = None) -> Iterator[ProgressCounter]:
    """Tell the user about the work inside the `with`, if it turns out to be slow.

    A start may do one kind of work several times, such as compiling. Its seconds then add up. If
    the work knows its `total` of items, it counts them in the tally that this yields.
    """
    start = _current_start
    tally = ProgressCounter()
    has_ended = threading.Event()
    began_at = time.monotonic()

    def announce_if_slow() -> None:
        if has_ended.wait(_PATIENCE_SECONDS - start.seconds_spent[description]):
            return
        if sys.stderr.isatty():
            _show_progress_bar(description, total, tally, has_ended)
        elif description not in start.announced:
            start.announced.add(description)
            print(f"dali_cosmo: {description}. Later starts reuse the result.", file=sys.stderr)

    announcer = threading.Thread(target=announce_if_slow, name="dali_cosmo-notice", daemon=True)
    if start.speaks and sys.stderr:
        announcer.start()
    try:
        yield tally
    finally:
        has_ended.set()
        start.seconds_spent[description] += time.monotonic() - began_at
        if announcer.is_alive():
            announcer.join()


def _show_progress_bar(
    description: str, total: int | None, tally: ProgressCounter, has_ended: threading.Event
) -> None:
    """Draw a bar until the work has ended, and then erase it."""
    import rich.console  # only here, so that a quick start does not pay for it
    import rich.progress

    with rich.progress.Progress(
        console=rich.console.Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    ) as bar:
        task = bar.add_task(f"dali_cosmo: {description}", total=total)
        while not has_ended.wait(_SECONDS_BETWEEN_UPDATES):
            bar.update(task, completed=tally.total_done)
