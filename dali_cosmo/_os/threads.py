"""The package's thread pool, and a way to have many requests wait at the same time."""

import contextlib
import functools
import os
import queue
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future
from typing import Any, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

MAX_REQUESTS = 128
SECONDS_TO_STOP = 2
_IDLE_SECONDS_AFTER_REQUESTS = 1


class ThreadPool(Executor):
    """Runs tasks in order on up to `max_threads`, which start when they are needed. Thread-safe.

    Unlike those of the standard library's pool they are daemons, so that a read that never returns
    cannot block the exit.
    """

    def __init__(self, name: str, max_threads: int, idle_seconds: float | None = None) -> None:
        """With `idle_seconds`, a thread ends by itself after so long without a task."""
        self._name = name
        self._max_threads = max_threads
        self._idle_seconds = idle_seconds
        self._tasks: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._unfinished = 0
        self._is_closed = False
        self._is_fixed = False  # whether all threads run, and stay; then tasks need no counting
        self._lock = threading.Lock()

    @property
    def num_threads(self) -> int:
        return len(self._threads)

    def start_all(self) -> None:
        """Start every thread now, so that a limit of the system's shows now."""
        with self._lock:
            while len(self._threads) < self._max_threads:
                self._start_thread()
            self._is_fixed = self._idle_seconds is None

    def post(self, task: Callable[[], None]) -> None:
        """Queue a task whose end nobody waits for. It must not raise."""
        if self._is_fixed:
            self._tasks.put(task)
            return
        with self._lock:
            are_all_busy = self._unfinished >= len(self._threads)
            if are_all_busy and len(self._threads) < self._max_threads and not self._is_closed:
                self._start_thread()
            self._unfinished += 1
            self._tasks.put(task)

    def submit(  # type: ignore[override]
        self, function: Callable[..., Result], /, *arguments: Any
    ) -> "Future[Result]":
        future: Future[Result] = Future()
        self.post(functools.partial(_run_into, future, function, arguments))
        return future

    def close(self) -> bool:
        """Drop the tasks that have not begun, and wait a little for the others.

        Returns False if a thread is stuck. It takes no lock, since the garbage collector may call
        it on any thread.
        """
        self._is_closed = True
        with contextlib.suppress(queue.Empty):
            while True:
                self._tasks.get_nowait()
        threads = list(self._threads)
        for _ in threads:
            self._tasks.put(None)
        others = [thread for thread in threads if thread is not threading.current_thread()]
        deadline = time.monotonic() + SECONDS_TO_STOP
        for thread in others:
            thread.join(max(0, deadline - time.monotonic()))
        return not any(thread.is_alive() for thread in others)

    def _start_thread(self) -> None:
        name = f"dali_cosmo-{self._name}-{len(self._threads)}"
        thread = threading.Thread(target=self._work, name=name, daemon=True)
        thread.start()
        self._threads.append(thread)

    def _work(self) -> None:
        while True:
            try:
                task = self._tasks.get(timeout=self._idle_seconds)
            except queue.Empty:
                if self._retire():
                    return
                continue
            if task is None:
                return
            task()
            del task  # or an idle thread would keep its batch alive
            if not self._is_fixed:
                with self._lock:
                    self._unfinished -= 1

    def _retire(self) -> bool:
        """Take the calling thread out of the pool, unless a task has just come for it."""
        with self._lock:
            if len(self._threads) <= self._unfinished:
                return False
            self._threads.remove(threading.current_thread())
            return True


def _run_into(future: "Future[Any]", function: Callable[..., Any], arguments: Any) -> None:
    if not future.set_running_or_notify_cancel():
        return
    try:
        future.set_result(function(*arguments))
    except BaseException as error:
        future.set_exception(error)


# Requests have a pool of their own, since they are what a loader's threads wait for.
_request_pool: ThreadPool


def _make_request_pool() -> None:
    global _request_pool
    _request_pool = ThreadPool("request", MAX_REQUESTS, _IDLE_SECONDS_AFTER_REQUESTS)


_make_request_pool()
os.register_at_fork(after_in_child=_make_request_pool)


def map_concurrently(
    function: Callable[[Item], Result], items: Sequence[Item], is_slow: bool = True
) -> list[Result | BaseException]:
    """The result or the error for each item. `function` must not call this itself.

    Calls that are not slow are made on the calling thread.
    """
    if not is_slow or len(items) < 2:
        return [_result_or_error(function, item) for item in items]
    futures = [_request_pool.submit(_result_or_error, function, item) for item in items]
    return [future.result() for future in futures]


def or_raise(result: Result | BaseException) -> Result:
    """Unwrap one of `map_concurrently`'s results."""
    if isinstance(result, BaseException):
        raise result
    return result


def _result_or_error(function: Callable[[Item], Result], item: Item) -> Result | BaseException:
    try:
        return function(item)
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # a panic in Rust is no Exception
        return error.with_traceback(None)
