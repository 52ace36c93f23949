"""Keeps compiled kernels on disk.

Numba's own cache has one index file per function, which concurrent ranks overwrite, and it runs
whatever a damaged file holds. Here each version is one file, with a checksum.
"""

import contextlib
import functools
import hashlib
import os
import pickle
import re
import shutil
import sys
import time
from pathlib import Path
from typing import Any

import llvmlite
import numba
from numba.core import serialize

from dali_cosmo import _sharing
from dali_cosmo._machine import user_cache

_OTHER_VERSIONS_KEPT = 2  # other environments may use them
_DAYS_KEPT = 30
_OWN_IMPORT = re.compile(rb"^from dali_cosmo.*", re.M)


@functools.cache
def folder() -> Path | None:
    digest = hashlib.sha256(
        f"{numba.__version__} {llvmlite.__version__} {sys.version_info[:2]}".encode()
    )
    for source in _sources_of_kernels().values():
        digest.update(source)
    if found := user_cache(f"kernels-{digest.hexdigest()[:16]}"):
        with contextlib.suppress(OSError):
            os.utime(found)  # mark it as recently used, for `_prune`
    return found


def _sources_of_kernels() -> dict[Path, bytes]:
    """The files with compiled code, and those that they import, whose constants are compiled in."""
    sources = {path: path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py"))}
    compiled = {path for path, source in sources.items() if b"_native.jit" in source}
    imports = (line for path in compiled for line in _OWN_IMPORT.findall(sources[path]))
    names = set(re.findall(r"\w+", b" ".join(imports).decode()))
    return {path: sources[path] for path in sources if path in compiled or path.stem in names}


def keep_on_disk(dispatcher: Any) -> None:
    if (home := folder()) is None:
        return
    users_folder, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(home)
    try:
        dispatcher.enable_caching()
    except RuntimeError:  # nowhere to write: compile in every process
        return
    finally:
        numba.config.CACHE_DIR = users_folder
    store = dispatcher._cache._cache_file = _Store(home, dispatcher.py_func.__qualname__)
    compile_alone = dispatcher.compile

    def compile_once(signature: Any) -> Any:
        with store.claims:  # releases the claims that `load` took, even if compiling fails
            return compile_alone(signature)

    dispatcher.compile = compile_once


class _Store:
    """Numba calls `load`, and if that gives None, compiles and calls `save`."""

    def __init__(self, home: Path, name: str) -> None:
        self._home, self._name = home, name
        self.claims = contextlib.ExitStack()

    def load(self, key: Any) -> Any:
        path = self._path(key)
        if (found := _read(path)) is not None:
            return found
        if not self.claims.enter_context(_sharing.claim(path)):
            _sharing.wait_for(path)
        return _read(path)

    def save(self, key: Any, compiled: Any) -> None:
        content = serialize.dumps(compiled)
        checked = hashlib.sha256(content).digest() + content
        _sharing.save_atomically(self._path(key), lambda file: file.write(checked))
        _prune(self._home)

    def _path(self, key: Any) -> Path:
        return self._home / f"{self._name}-{_sharing.digest(repr(key))}.kernel"


def _read(path: Path) -> Any:
    try:
        checked = path.read_bytes()
    except OSError:
        return None
    is_whole = hashlib.sha256(content := checked[32:]).digest() == checked[:32]
    return pickle.loads(content) if is_whole else None


def _prune(own: Path) -> None:
    with contextlib.suppress(OSError):  # another rank is pruning too
        others = [
            (each.stat().st_mtime, each) for each in own.parent.glob("kernels-*") if each != own
        ]
        for place, (used, other) in enumerate(sorted(others, reverse=True)):
            if place >= _OTHER_VERSIONS_KEPT or time.time() - used > _DAYS_KEPT * 86_400:
                shutil.rmtree(other, ignore_errors=True)
