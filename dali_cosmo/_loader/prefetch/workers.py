"""The feed's threads. They are daemons, so that a read that never returns cannot block exit."""

import queue
import threading
import time
from collections.abc import Callable

from dali_cosmo._errors import SpecError

SECONDS_TO_STOP = 2


class Workers:
    def __init__(self, count: int) -> None:
        self._tasks: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        try:
            for number in range(count):
                thread = threading.Thread(
                    target=self._work, name=f"dali_cosmo-{number}", daemon=True
                )
                thread.start()
                self._threads.append(thread)
        except (RuntimeError, MemoryError):
            self.close()
            raise SpecError(
                f"threads: only {len(self._threads)} of {count} could be started. Lower `threads`, "
                "or raise the limits on memory and processes (ulimit -v and -u)."
            ) from None

    def submit(self, task: Callable[[], None]) -> None:
        """Queue a task for any thread. It must not raise, which would end that thread."""
        self._tasks.put(task)

    def close(self) -> bool:
        """Stop after the tasks that are queued. False if a thread is stuck."""
        for _ in self._threads:
            self._tasks.put(None)
        deadline = time.monotonic() + SECONDS_TO_STOP
        others = [thread for thread in self._threads if thread is not threading.current_thread()]
        for thread in others:
            thread.join(max(0, deadline - time.monotonic()))
        return not any(thread.is_alive() for thread in others)

    def _work(self) -> None:
        while task := self._tasks.get():
            task()
            del task
