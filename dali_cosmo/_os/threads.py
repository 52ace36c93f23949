"""Has many requests wait at the same time, on threads that end soon after the last one.

They are daemons, unlike those of the standard library's pool, so none can block the exit.
"""

import os
import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

MOST_REQUESTS = 128
_IDLE_SECONDS = 1


class _Pool:
    def __init__(self) -> None:
        self._tasks: queue.SimpleQueue[tuple[Future[Any], Callable[[Any], Any], Any]] = (
            queue.SimpleQueue()
        )
        self._lock = threading.Lock()
        self._threads = self._unfinished = 0

    def submit(self, function: Callable[[Item], Result], item: Item) -> "Future[Result]":
        future: Future[Result] = Future()
        with self._lock:
            if self._threads <= min(self._unfinished, MOST_REQUESTS - 1):
                threading.Thread(target=self._work, name="dali_cosmo-request", daemon=True).start()
                self._threads += 1
            self._unfinished += 1
            self._tasks.put((future, function, item))
        return future

    def _work(self) -> None:
        while True:
            try:
                _run(*self._tasks.get(timeout=_IDLE_SECONDS))
            except queue.Empty:
                with self._lock:
                    if self._threads > self._unfinished:
                        self._threads -= 1
                        return
                continue
            with self._lock:
                self._unfinished -= 1


def _run(future: "Future[Any]", function: Callable[[Any], Any], item: Any) -> None:
    future.set_result(_or_error(function, item))


def _or_error(function: Callable[[Item], Result], item: Item) -> Result | BaseException:
    try:
        return function(item)
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # a panic in Rust is no Exception
        return error.with_traceback(None)


_pool = _Pool()
os.register_at_fork(after_in_child=_pool.__init__)  # type: ignore[misc]


def map_concurrently(
    function: Callable[[Item], Result], items: Sequence[Item], is_slow: bool = True
) -> list[Result | BaseException]:
    """The result or the error for each item. `function` must not call this itself."""
    if not is_slow or len(items) < 2:
        return [_or_error(function, item) for item in items]
    futures = [_pool.submit(function, item) for item in items]
    return [future.result() for future in futures]


def or_raise(result: Result | BaseException) -> Result:
    if isinstance(result, BaseException):
        raise result
    return result
