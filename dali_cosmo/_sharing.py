"""What is saved in the user's cache folder, and the one lock between processes.

The first to create a *claim* file holds the lock, and keeps touching it to show that it is alive.
This needs no file locks, which many cluster file systems lack. At worst, work is done twice.

Things are saved as pickles, since only this user can enter the folder. Each has a checksum.
"""

import contextlib
import functools
import hashlib
import json
import os
import pickle
import tempfile
import threading
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from pathlib import Path
from typing import Any, TypeVar

from dali_cosmo._os.machine import user_cache

Result = TypeVar("Result")

_SECONDS_UNTIL_DEAD = 10
_SECONDS_BETWEEN_TOUCHES = 1
_LONGEST_PAUSE = 0.5
_DAY, _DAYS_KEPT = 86_400, 30


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


def cache_path(kind: str, *key: object) -> Path | None:
    """Where to save something. None if the user has no cache folder."""
    folder = user_cache(kind)
    return folder and folder / digest(*key)


@functools.cache
def code_version() -> str:
    """A part of the key for whatever holds our own classes, which any change may outdate."""
    code = hashlib.sha256()
    for source in sorted(Path(__file__).parent.rglob("*.py")):
        code.update(source.read_bytes())
    return code.hexdigest()


def load(path: Path | None) -> Any:
    """What was saved, or None if that is missing or damaged."""
    if path is None:
        return None
    try:
        content, age = memoryview(path.read_bytes()), time.time() - path.stat().st_mtime
        if age > _DAY:
            with contextlib.suppress(OSError):
                os.utime(path)  # it is still in use, so keep it
        return pickle.loads(content[4:]) if content[:4] == _checksum(content[4:]) else None
    except Exception:  # another version of NumPy, say, may have written it
        return None


def save(path: Path | None, value: object) -> None:
    if path is None:
        return
    with contextlib.suppress(OSError):  # a full disk, or a quota: losing the file only costs time
        descriptor, partial = tempfile.mkstemp(dir=path.parent, suffix=".part")
        try:
            with open(descriptor, "wb") as file:
                content = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
                file.writelines([_checksum(content), content])
            os.replace(partial, path)
        finally:
            Path(partial).unlink(missing_ok=True)
        _remove_unused(path.parent)


def _always(_: object) -> bool:
    return True


def made_once(
    path: Path | None, make: Callable[[], Result], is_lasting: Callable[[Result], bool] = _always
) -> Result:
    """What is saved at `path`. One rank makes it if need be, and the others wait."""
    if (found := load(path)) is None:
        with claim(path) as is_ours:
            if not is_ours:
                wait_for(path)
            if (found := load(path)) is None:
                found = make()
                save(path if is_lasting(found) else None, found)
    result: Result = found
    return result


def made_in_lots(
    paths: Sequence[Path | None],
    make: Callable[[int], Result],
    is_lasting: Callable[[Result], bool],
    pool: Executor,
) -> Iterator[tuple[int, Result]]:
    """What is saved at each path, with its number. Ranks make different ones, and then all wait."""

    def unless_claimed(number: int) -> Result | None:
        if (found := load(path := paths[number])) is None:
            with claim(path) as is_ours:
                if is_ours and (found := load(path)) is None:
                    found = make(number)
                    save(path if is_lasting(found) else None, found)
        result: Result | None = found
        return result

    def in_any_case(number: int) -> Result:
        return made_once(paths[number], functools.partial(make, number), is_lasting)

    left = []
    for number, found in enumerate(pool.map(unless_claimed, range(len(paths)))):
        if found is None:
            left.append(number)
        else:
            yield number, found
    yield from zip(left, pool.map(in_any_case, left), strict=True)


def _checksum(content: bytes | memoryview) -> bytes:
    return zlib.crc32(content).to_bytes(4, "little")


@functools.cache
def _remove_unused(folder: Path) -> None:
    for path in folder.iterdir():
        with contextlib.suppress(OSError):  # another rank is removing them too
            if time.time() - path.stat().st_mtime > _DAYS_KEPT * _DAY:
                path.unlink()


@contextlib.contextmanager
def claim(path: Path | None) -> Iterator[bool]:
    """Yield True if the caller has `path` to itself; False while another process or thread has."""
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


@contextlib.contextmanager
def in_turn(path: Path | None) -> Iterator[None]:
    """Claim `path`, once whoever has it has finished, failed or died."""
    while True:
        with claim(path) as is_ours:
            if is_ours:
                yield
                return
        wait_for(path)


def wait_for(path: Path | None) -> None:
    pause = 0.005
    while path and _is_held(path.with_suffix(".claim")):
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE)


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
