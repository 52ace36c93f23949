"""The feed's threads. They are daemons, so that a read that never returns cannot block exit."""

import collections
import threading
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

Item = TypeVar("Item")

_SECONDS_TO_STOP = 2


class Workers:
    def __init__(self, count: int) -> None:
        self._tasks: collections.deque[Callable[[], None]] = collections.deque()
        self._wake = threading.Condition()
        self._is_closed = False
        self._threads = [
            threading.Thread(target=self._work, name=f"dali_cosmo-{number}", daemon=True)
            for number in range(count)
        ]
        for thread in self._threads:
            thread.start()

    def __len__(self) -> int:
        return len(self._threads)

    def submit(self, tasks: Sequence[Callable[[], None]], urgent: bool = False) -> None:
        """Queue tasks, which must not raise."""
        with self._wake:
            (self._tasks.extendleft if urgent else self._tasks.extend)(tasks)
            self._wake.notify(len(tasks))

    def map(self, function: Callable[[Item], object], items: Sequence[Item]) -> None:
        """Call `function` on each item, with the help of any idle threads, and wait for all."""
        if len(items) == 1 or len(self) <= 1:
            for item in items:
                function(item)
            return
        untaken, finished = collections.deque(items), threading.Semaphore(0)
        errors: list[BaseException] = []

        def take_items() -> None:
            while True:
                try:
                    item = untaken.popleft()
                except IndexError:
                    return
                try:
                    function(item)
                except BaseException as error:
                    errors.append(error)
                finished.release()

        self.submit([take_items] * (min(len(items), len(self)) - 1), urgent=True)
        take_items()
        for _ in items:
            finished.acquire()
        if errors:
            raise errors[0]

    def close(self) -> bool:
        """Drop queued tasks and stop. False if a thread is stuck."""
        with self._wake:
            self._is_closed = True
            self._tasks.clear()
            self._wake.notify_all()
        deadline = time.monotonic() + _SECONDS_TO_STOP
        others = [thread for thread in self._threads if thread is not threading.current_thread()]
        for thread in others:
            thread.join(max(0, deadline - time.monotonic()))
        return not any(thread.is_alive() for thread in others)

    def _work(self) -> None:
        while True:
            with self._wake:
                self._wake.wait_for(lambda: self._tasks or self._is_closed)
                if self._is_closed:
                    return
                task = self._tasks.popleft()
            task()
            del task
