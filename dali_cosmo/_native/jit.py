"""Compiles kernels with Numba."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

from dali_cosmo._native.kernel_cache import keep_on_disk

Function = TypeVar("Function", bound=Callable[..., Any])

_OPTIONS = {"nogil": True, "error_model": "numpy"}
_CALLABLE: list[Any] = []  # keeps compiled functions alive, as kernels hold their addresses


def helper(function: Function) -> Function:
    """Compile a function that only kernels call."""
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "forceinline": True}
    # With Numba's runtime off, passing arrays costs no reference counts, but nothing can allocate.
    return cast(Function, numba.njit(function, _nrt=False, **options, **_OPTIONS))


def kernel(function: Function) -> Function:
    """Compile, on first use, a function that Python calls and that runs without the GIL."""
    keep_on_disk(compiled := numba.njit(function, no_cfunc_wrapper=True, **_OPTIONS))
    return cast(Function, compiled)


def compile_for_call(function: Callable[..., int]) -> int:
    """Compile a function of integers now, and give the address at which kernels can `call` it.

    Whatever a kernel calls by name is compiled into it; a call by address saves that compile time.
    If the function raises, the caller gets 0.
    """
    arguments = (numba.int64,) * function.__code__.co_argcount
    keep_on_disk(compiled := numba.njit(function, **_OPTIONS))
    compiled.compile(numba.int64(*arguments))
    _CALLABLE.append(compiled)
    return int(numba.types.CompileResultWAP(compiled.overloads[arguments]).address)
