"""Compiles kernels with Numba, and keeps them on disk safely."""

import contextlib
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import filelock
import numba

from dali_cosmo._machine import user_cache

Function = TypeVar("Function", bound=Callable[..., Any])

_OPTIONS = {"nogil": True, "error_model": "numpy"}


def _cache_folder() -> Path | None:
    # Numba notices a change to a kernel's own file, but not to the files of what it calls.
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        source = path.read_bytes()
        if b"_native.jit" in source:
            digest.update(source)
    return user_cache(f"kernels-{digest.hexdigest()[:16]}")


_CACHE_FOLDER = _cache_folder()
_CALLABLE: list[Any] = []  # their code must outlive every address given out


def helper(function: Function) -> Function:
    """Compile a function that only kernels call."""
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "forceinline": True}
    # It may not allocate: without Numba's runtime, passing an array counts no references.
    return cast(Function, numba.njit(function, _nrt=False, **options, **_OPTIONS))


def kernel(function: Function) -> Function:
    """Compile, on first use, a function that Python calls and that runs without the GIL."""
    return cast(Function, _kept_on_disk(numba.njit(function, no_cfunc_wrapper=True, **_OPTIONS)))


def compile_for_call(function: Callable[..., int]) -> int:
    """Compile a function of integers now, and give the address at which kernels can `call` it.

    A kernel is compiled again with all that it calls by name, so this keeps large parts apart.
    If the function raises, the caller gets 0.
    """
    arguments = (numba.int64,) * function.__code__.co_argcount
    compiled = _kept_on_disk(numba.njit(function, **_OPTIONS))
    compiled.compile(numba.int64(*arguments))
    _CALLABLE.append(compiled)
    return int(numba.types.CompileResultWAP(compiled.overloads[arguments]).address)


def _kept_on_disk(compiled: Any) -> Any:
    if (folder := _CACHE_FOLDER) is None:
        return compiled
    users_folder, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(folder)
    try:
        compiled.enable_caching()
    except RuntimeError:  # nowhere to write: compile in every process
        return compiled
    finally:
        numba.config.CACHE_DIR = users_folder
    save = compiled._cache.save_overload

    # Two ranks that save different signatures at once would pick the same file name.
    def save_in_turn(*overload: Any) -> None:
        lock = filelock.FileLock(folder / "lock", timeout=2)
        with contextlib.suppress(OSError, NotImplementedError), lock:
            save(*overload)

    compiled._cache.save_overload = save_in_turn
    return compiled
