"""Shares results of slow work among ranks and later runs, through the user's cache folder.

A result is saved as a pickle behind a checksum. Pickles are safe here, since only this user can
enter the folder.

So that only one rank does the work, there is a lock between processes. The first to create a
*claim* file holds it, and keeps touching the file to show that it is alive. This needs no `flock`,
which many cluster file systems lack. At worst, work is done twice.

A path of None means that the user has no cache folder. Nothing is then saved or locked.
"""

import contextlib
import enum
import functools
import hashlib
import json
import operator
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

_DIGEST_CHARACTERS = 32
_CHECKSUM_BYTES = 4
_SECONDS_PER_DAY = 86_400
_DAYS_KEPT_UNUSED = 30

_SECONDS_UNTIL_DEAD = 10  # a claim that has not been touched for so long is abandoned
_SECONDS_BETWEEN_TOUCHES = 1
_FIRST_POLL_SECONDS = 0.005
_LONGEST_POLL_SECONDS = 0.5
_ONLY_FOR_THE_OWNER = 0o600


# Naming what is saved


def digest(*parts: object) -> str:
    """A hash of any values that JSON can hold, and of `StorePath`s, fit for a file's name."""
    # A path is a tuple, so JSON takes it apart, and asks here what stands for its store.
    text = json.dumps(parts, default=operator.attrgetter("identity"))
    return hashlib.sha256(text.encode()).hexdigest()[:_DIGEST_CHARACTERS]


def cache_path(kind: str, *key: object) -> Path | None:
    """The file for the result that `key` identifies, in the cache's subfolder `kind`."""
    folder = user_cache(kind)
    if folder is None:
        return None
    return folder / digest(*key)


@functools.cache
def code_version() -> str:
    """A hash of the package's source.

    It belongs in the key of any result that holds our own classes, which any change may outdate.
    """
    source_hash = hashlib.sha256()
    for source in sorted(Path(__file__).parent.rglob("*.py")):
        source_hash.update(source.read_bytes())
    return source_hash.hexdigest()


# Saving and loading


def load(path: Path | None) -> Any:
    """Read what was saved at `path`. None if that is missing or damaged."""
    if path is None:
        return None
    try:
        content = memoryview(path.read_bytes())
        if _seconds_since_touched(path) > _SECONDS_PER_DAY:
            _touch(path)  # it is still in use, so `_remove_unused` must keep it
        pickled = content[_CHECKSUM_BYTES:]
        if content[:_CHECKSUM_BYTES] != _checksum(pickled):
            return None
        return pickle.loads(pickled)
    except Exception:  # another version of NumPy, say, may have written it
        return None


def save(path: Path | None, value: object) -> None:
    """Write `value` to `path`, so that a reader sees all of it or none."""
    if path is None:
        return
    with contextlib.suppress(OSError):  # a full disk, or a quota: losing the file only costs time
        descriptor, partial_path = tempfile.mkstemp(dir=path.parent, suffix=".part")
        try:
            with open(descriptor, "wb") as file:
                pickled = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
                file.write(_checksum(pickled))
                file.write(pickled)
            os.replace(partial_path, path)
        finally:
            Path(partial_path).unlink(missing_ok=True)
        _remove_unused(path.parent)


def _checksum(content: bytes | memoryview) -> bytes:
    return zlib.crc32(content).to_bytes(_CHECKSUM_BYTES, "little")


@functools.cache
def _remove_unused(folder: Path) -> None:
    """Delete the files that nobody has loaded for a month. Each process does this once."""
    for path in folder.iterdir():
        with contextlib.suppress(OSError):  # another rank is removing them too
            if _seconds_since_touched(path) > _DAYS_KEPT_UNUSED * _SECONDS_PER_DAY:
                path.unlink()


def _seconds_since_touched(path: Path) -> float:
    return time.time() - path.stat().st_mtime


def _touch(path: Path) -> None:
    """Set the file's time to now, if it still exists and that is allowed."""
    with contextlib.suppress(OSError):
        os.utime(path)


# Doing work once for all ranks


def load_or_make(
    path: Path | None,
    make: Callable[[], Result],
    is_lasting: Callable[[Result], bool] = lambda _: True,
) -> Result:
    """Load the result at `path`. If there is none, one rank makes it while the others wait.

    A result is saved only if `is_lasting` accepts it. A rank that has waited in vain makes its own.
    """
    saved: Result | None = load(path)
    if saved is not None:
        return saved
    with claim(path) as is_ours:
        if not is_ours:
            wait_until_unclaimed(path)
        return _load_or_make(path, make, is_lasting)


def load_or_make_many(
    paths: Sequence[Path | None],
    make: Callable[[int], Result],
    is_lasting: Callable[[Result], bool],
    pool: Executor,
) -> Iterator[tuple[int, Result]]:
    """Load or make many results, and yield each with its index in `paths`.

    `make(index)` makes one. The ranks share the work: each first skips the results that another
    has claimed, and waits for those only at the end.
    """

    def get_unless_claimed(index: int) -> Result | None:
        path = paths[index]
        saved: Result | None = load(path)
        if saved is not None:
            return saved
        with claim(path) as is_ours:
            if not is_ours:
                return None
            return _load_or_make(path, functools.partial(make, index), is_lasting)

    def get_or_wait(index: int) -> Result:
        return load_or_make(paths[index], functools.partial(make, index), is_lasting)

    skipped = []
    for index, result in enumerate(pool.map(get_unless_claimed, range(len(paths)))):
        if result is None:
            skipped.append(index)
        else:
            yield index, result
    yield from zip(skipped, pool.map(get_or_wait, skipped), strict=True)


def _load_or_make(
    path: Path | None, make: Callable[[], Result], is_lasting: Callable[[Result], bool]
) -> Result:
    """Make and save a result, unless another rank has saved it since the caller last looked."""
    saved: Result | None = load(path)
    if saved is not None:
        return saved
    result = make()
    if is_lasting(result):
        save(path, result)
    return result


# The lock


class _ClaimState(enum.Enum):
    """What a claim file says about its owner."""

    UNCLAIMED = enum.auto()
    ALIVE = enum.auto()
    ABANDONED = enum.auto()


@contextlib.contextmanager
def claim(path: Path | None) -> Iterator[bool]:
    """Try to lock `path`, without waiting. Yields False if another process or thread has it.

    Where no claim file can be made, it yields True, so that the work is done anyway.
    """
    if path is None:
        yield True
        return
    claim_file = _claim_file_for(path)
    try:
        is_ours = _create_claim_file(claim_file)
        has_claim_file = is_ours
    except OSError:
        is_ours = True
        has_claim_file = False
    if has_claim_file:
        with _keep_alive(claim_file):
            yield True
    else:
        yield is_ours


@contextlib.contextmanager
def wait_and_claim(path: Path | None) -> Iterator[None]:
    """Lock `path`, after waiting until whoever has it has finished, failed or died."""
    while True:
        with claim(path) as is_ours:
            if is_ours:
                yield
                return
        wait_until_unclaimed(path)


def wait_until_unclaimed(path: Path | None) -> None:
    """Wait until no living process has a claim on `path`."""
    if path is None:
        return
    claim_file = _claim_file_for(path)
    seconds = _FIRST_POLL_SECONDS
    while _state_of(claim_file) is _ClaimState.ALIVE:
        time.sleep(seconds)
        seconds = min(2 * seconds, _LONGEST_POLL_SECONDS)


def _claim_file_for(path: Path) -> Path:
    return path.with_suffix(".claim")


def _create_claim_file(claim_file: Path) -> bool:
    """Create the file, in place of an abandoned one if need be. False if another has it."""
    if _state_of(claim_file) is _ClaimState.ABANDONED:
        claim_file.unlink(missing_ok=True)
    try:
        claim_file.touch(_ONLY_FOR_THE_OWNER, exist_ok=False)
    except FileExistsError:
        return False
    return True


def _state_of(claim_file: Path) -> _ClaimState:
    try:
        age = _seconds_since_touched(claim_file)
    except OSError:
        return _ClaimState.UNCLAIMED
    if abs(age) < _SECONDS_UNTIL_DEAD:  # another node's clock may be ahead of ours
        return _ClaimState.ALIVE
    return _ClaimState.ABANDONED


@contextlib.contextmanager
def _keep_alive(claim_file: Path) -> Iterator[None]:
    """Touch the claim file from a thread while the `with` lasts, and then delete it."""
    is_done = threading.Event()

    def keep_touching() -> None:
        while not is_done.wait(_SECONDS_BETWEEN_TOUCHES):
            _touch(claim_file)

    toucher = threading.Thread(target=keep_touching, name="dali_cosmo-claim", daemon=True)
    try:
        toucher.start()
        yield
    finally:
        is_done.set()
        with contextlib.suppress(OSError):
            claim_file.unlink()
        if toucher.is_alive():
            toucher.join()
