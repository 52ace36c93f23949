"""Compiles kernels for this CPU, and keeps their machine code in the user's cache folder.

A saved kernel is named by a hash of its LLVM code, so no change to the source can leave it stale.
"""

import ctypes
import functools
import inspect
import os
import threading
from collections.abc import Callable, Hashable
from typing import Any

import llvmlite
from llvmlite import binding, ir

from dali_cosmo import _sharing
from dali_cosmo._jit.translate import helper
from dali_cosmo._jit.values import BUILDER, INT, Value, as_value
from dali_cosmo._notice import slow_work

_WORD = ir.IntType(64)


class Kernel:
    """A function of integers and records that gives an integer, compiled at its first use.

    Its keyword-only parameters are constants: each set of their values is a *variant*.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        parameters = inspect.signature(function).parameters.values()
        self._kinds = [each.annotation for each in parameters if each.kind != each.KEYWORD_ONLY]
        self._name, self._body = function.__name__, helper(function)
        self.address = functools.cache(self._compiled)

    def __call__(self, *arguments: int) -> int:
        return self._callable(*arguments)

    @functools.cached_property
    def briefly(self) -> Callable[..., int]:
        """Call it and keep the GIL, since getting that back can take longer than the work."""
        return ctypes.PYFUNCTYPE(*[ctypes.c_int64] * (1 + len(self._kinds)))(self.address())

    @functools.cached_property
    def _callable(self) -> Callable[..., int]:
        return ctypes.CFUNCTYPE(*[ctypes.c_int64] * (1 + len(self._kinds)))(self.address())

    def _compiled(self, **constants: Hashable) -> int:
        with slow_work("Compiling code for this data"):
            return _linker().address_of(self._name, self._code(constants))

    def _code(self, constants: dict[str, Hashable]) -> str:
        module = ir.Module()
        function = ir.Function(module, ir.FunctionType(_WORD, [_WORD] * len(self._kinds)), "kernel")
        builder = ir.IRBuilder(function.append_basic_block())  # for the stack's slots
        builder.branch(first := function.append_basic_block())
        builder.position_at_end(first)
        outer = BUILDER.set(builder)
        try:
            given = zip(self._kinds, (Value(raw, INT) for raw in function.args), strict=True)
            result = self._body(*(v if kind is int else kind(v) for kind, v in given), **constants)
            builder.ret(as_value(0 if result is None else result, INT).raw)
        finally:
            BUILDER.reset(outer)
        return str(module)


@functools.cache
def converts_float16() -> bool:
    """Whether this CPU has instructions for that. Some virtual x86 machines hide them."""
    return bool(binding.get_host_cpu_features().get("f16c", True))


class _Linker:
    """Holds the machine code of all kernels, until the process ends."""

    def __init__(self) -> None:
        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
        features = binding.get_host_cpu_features().flatten()
        self._cpu = {"cpu": binding.get_host_cpu_name(), "features": features}
        self._machine = binding.Target.from_triple(binding.get_process_triple())
        self._machine = self._machine.create_target_machine(**self._cpu, jit=True)
        self._context = binding.create_context()  # Numba may be using the global one
        nothing = binding.parse_assembly("", self._context)
        self._engine = binding.create_mcjit_compiler(nothing, self._machine)
        self._addresses: dict[str, int] = {}
        self.unlock()
        os.register_at_fork(after_in_child=self.unlock)

    def unlock(self) -> None:
        self._lock = threading.Lock()

    def address_of(self, name: str, code: str) -> int:
        name = f"{name}_{_sharing.digest(code, self._cpu, llvmlite.__version__)}"
        with self._lock:
            if name not in self._addresses:
                path = _sharing.cache_path("kernels", name)
                compiled = _sharing.made_once(path, lambda: self._compiled(name, code))
                self._engine.add_object_file(binding.ObjectFileRef.from_data(compiled))
                self._engine.finalize_object()
                self._addresses[name] = self._engine.get_function_address(name)
            return self._addresses[name]

    def _compiled(self, name: str, code: str) -> bytes:
        module = binding.parse_assembly(code, self._context)
        module.triple, module.data_layout = self._machine.triple, str(self._machine.target_data)
        module.get_function("kernel").name = name
        module.verify()
        tuning = binding.create_pipeline_tuning_options(speed_level=2)
        tuning.loop_unrolling = False  # it takes time, and our loops are no faster for it
        passes = binding.create_pass_builder(self._machine, tuning)
        passes.getModulePassManager().run(module, passes)
        return bytes(self._machine.emit_object(module))


_linker = functools.cache(_Linker)
