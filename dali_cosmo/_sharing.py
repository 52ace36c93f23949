"""Files in the user's cache folder, and how ranks agree which of them makes each file.

The first to create a *claim* file does the work, and keeps touching the claim to show it is alive.
This needs no file locks, which many cluster file systems lack. At worst, work is done twice.
"""

import contextlib
import hashlib
import json
import os
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, TypeVar

from dali_cosmo._machine import user_cache

Result = TypeVar("Result")

_SECONDS_UNTIL_DEAD = 10
_SECONDS_BETWEEN_TOUCHES = 1
_LONGEST_PAUSE = 0.5


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


def cache_path(kind: str, *key: object) -> Path | None:
    folder = user_cache(kind)
    return folder and folder / digest(*key)


def save_atomically(path: Path, write: Callable[[IO[bytes]], object]) -> None:
    with contextlib.suppress(OSError):  # a full disk, or a quota: losing the file only costs time
        descriptor, partial = tempfile.mkstemp(dir=path.parent, suffix=".part")
        try:
            with open(descriptor, "wb") as file:
                write(file)
            os.replace(partial, path)
        finally:
            Path(partial).unlink(missing_ok=True)


@contextlib.contextmanager
def claim(path: Path | None) -> Iterator[bool]:
    """Yield True if the caller should make `path`; False while another process or thread does."""
    mark = path and path.with_suffix(".claim")
    try:
        if mark and _is_held(mark) is False:
            mark.unlink(missing_ok=True)
        if mark:
            mark.touch(0o600, exist_ok=False)
    except FileExistsError:
        yield False
        return
    except OSError:
        mark = None
    with _kept_fresh(mark) if mark else contextlib.nullcontext():
        yield True


def wait_for(path: Path | None) -> None:
    """Wait until whoever has claimed `path` has finished, failed or died."""
    pause = 0.01
    while path and _is_held(path.with_suffix(".claim")):
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE)


def made_once(
    path: Path | None, load: Callable[[], Result | None], make: Callable[[], Result]
) -> Result:
    """Give what `load` finds, waiting for any rank that is making it; otherwise call `make`."""
    if (found := load()) is not None:
        return found
    with claim(path) as is_ours:
        if not is_ours:
            wait_for(path)
        found = load()
        return make() if found is None else found


def _is_held(mark: Path) -> bool | None:
    """True for a live claim, False for an abandoned one, and None if there is no claim."""
    try:
        return abs(time.time() - mark.stat().st_mtime) < _SECONDS_UNTIL_DEAD
    except OSError:
        return None


@contextlib.contextmanager
def _kept_fresh(mark: Path) -> Iterator[None]:
    is_done = threading.Event()

    def touch() -> None:
        while not is_done.wait(_SECONDS_BETWEEN_TOUCHES):
            with contextlib.suppress(OSError):
                os.utime(mark)

    toucher = threading.Thread(target=touch, name="dali_cosmo-claim", daemon=True)
    try:
        toucher.start()
        yield
    finally:
        is_done.set()
        with contextlib.suppress(OSError):
            mark.unlink()
        if toucher.is_alive():
            toucher.join()
