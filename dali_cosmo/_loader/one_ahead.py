"""A thread that always has the next result ready."""

import queue
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

Result = TypeVar("Result")

_SECONDS_TO_STOP = 2


class OneAhead(Generic[Result]):
    """Calls `produce` once ahead of each `take`, and `finish` after `close`, all on its thread."""

    def __init__(self, produce: Callable[[], Result], finish: Callable[[], None]) -> None:
        self._wanted: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._ready: queue.SimpleQueue[Result | BaseException] = queue.SimpleQueue()
        self._wanted.put(True)
        self._thread = threading.Thread(
            target=self._work, args=(produce, finish), name="dali_cosmo-driver", daemon=True
        )
        self._thread.start()

    def take(self) -> Result:
        result = self._ready.get()
        if isinstance(result, BaseException):
            raise result
        self._wanted.put(True)
        return result

    def close(self) -> None:
        self._wanted.put(False)
        if self._thread is not threading.current_thread():
            self._thread.join(_SECONDS_TO_STOP)

    def _work(self, produce: Callable[[], Result], finish: Callable[[], None]) -> None:
        while self._wanted.get():
            try:
                self._ready.put(produce())
            except BaseException as error:
                self._ready.put(error)
        finish()
        self._ready.put(RuntimeError("This loader is closed. Build a new one."))
