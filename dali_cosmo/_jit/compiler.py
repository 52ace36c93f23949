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
from llvmlite import binding

from dali_cosmo import _sharing
from dali_cosmo._jit.builder import FUNCTION_NAME, Builder, is_switched_on, is_translating
from dali_cosmo._jit.memory import Pointer
from dali_cosmo._jit.translate import KernelError, helper
from dali_cosmo._jit.values import INT, Value, as_value
from dali_cosmo._notice import slow_work


class Kernel:
    """A function that is compiled to machine code at its first use. Use it as a decorator.

    Each parameter is annotated as `int`, `Numbers` or a `Record`, and passed as a 64-bit integer:
    the number or the address. The result is an integer too, and 0 for None. Keyword-only parameters
    are constants: each set of their values is compiled on its own, as a *variant*.

    `address(**constants)` compiles a variant and returns its address, for other kernels to `call`.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self._translate_body = helper(function)
        self._parameter_types = [
            parameter.annotation
            for parameter in inspect.signature(function).parameters.values()
            if parameter.kind != parameter.KEYWORD_ONLY
        ]
        self.address = functools.cache(self._compile)

    def __call__(self, *arguments: int) -> int:
        """Run the kernel, releasing the GIL."""
        if is_translating():
            raise TypeError("A kernel runs another through `call`, with its address.")
        if len(arguments) != len(self._parameter_types):  # ctypes would ignore extra ones
            name = self.function.__name__
            expected = len(self._parameter_types)
            raise TypeError(f"{name} takes {expected} arguments, but got {len(arguments)}.")
        return self._call_without_gil(*arguments)

    @functools.cached_property
    def call_keeping_gil(self) -> Callable[..., int]:
        """Run the kernel and keep the GIL, since regaining it can take longer than the work."""
        return self._as_c_function(ctypes.PYFUNCTYPE)

    @functools.cached_property
    def _call_without_gil(self) -> Callable[..., int]:
        return self._as_c_function(ctypes.CFUNCTYPE)

    def _as_c_function(self, make_prototype: Callable[..., Any]) -> Callable[..., int]:
        argument_types = [ctypes.c_int64] * len(self._parameter_types)
        prototype = make_prototype(ctypes.c_int64, *argument_types)
        function: Callable[..., int] = prototype(self.address())
        return function

    def _compile(self, **constants: Hashable) -> int:
        with slow_work("Compiling code for this data"):
            return _linker().address_of(self.function.__name__, self.llvm_code(**constants))

    def llvm_code(self, **constants: Hashable) -> str:
        """Translate a variant to LLVM's assembly language, not yet optimised."""
        builder = Builder(len(self._parameter_types))
        with builder.as_current():
            arguments = []
            for kind, raw in zip(self._parameter_types, builder.function.args, strict=True):
                arguments.append(self._as_argument(kind, Value(raw, INT)))
            result = self._translate_body(*arguments, **constants)
            builder.ret(self._as_result(result).raw)
        return str(builder.module)

    def _as_argument(self, kind: Any, value: Value) -> Value | Pointer:
        if kind is int:
            return value
        if isinstance(kind, type) and issubclass(kind, Pointer):
            return kind(value)
        raise self._refusal(f"A kernel's parameter is an int, Numbers or a Record, not {kind}.")

    def _as_result(self, result: Any) -> Any:
        try:
            return as_value(0 if result is None else result, INT)
        except TypeError as error:
            raise self._refusal(f"A kernel returns an integer: {error}") from None

    def _refusal(self, problem: str) -> KernelError:
        code = self.function.__code__
        return KernelError(f"{code.co_filename}:{code.co_firstlineno}: {problem}")

    def assembly(self, **constants: Hashable) -> str:
        """A variant's optimised machine code for this CPU, as text to read."""
        return Target.host().assembly(self.function.__name__, self.llvm_code(**constants))


@functools.cache
def converts_float16() -> bool:
    """Whether this CPU has instructions that convert float16. Some virtual x86 machines hide them.

    Only x86 has the flag; every 64-bit ARM has the instructions.
    """
    return bool(binding.get_host_cpu_features().get("f16c", True))


class Target:
    """Optimises LLVM code and generates machine code for one kind of CPU. Not thread-safe."""

    def __init__(self, triple: str, cpu: str, features: str = "") -> None:
        self.description = {"cpu": cpu, "features": features}
        target = binding.Target.from_triple(triple)
        self.machine = target.create_target_machine(cpu=cpu, features=features, jit=True)
        self.context = binding.create_context()  # Numba may be using the global one

    @classmethod
    def host(cls) -> "Target":
        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
        features = binding.get_host_cpu_features().flatten()
        return cls(binding.get_process_triple(), binding.get_host_cpu_name(), features)

    def object_code(self, symbol: str, llvm_code: str) -> bytes:
        """An ELF object file that defines the kernel under the name `symbol`."""
        return bytes(self.machine.emit_object(self._optimise(symbol, llvm_code)))

    def assembly(self, symbol: str, llvm_code: str) -> str:
        return str(self.machine.emit_assembly(self._optimise(symbol, llvm_code)))

    def _optimise(self, symbol: str, llvm_code: str) -> Any:
        module = binding.parse_assembly(llvm_code, self.context)
        module.triple = self.machine.triple
        module.data_layout = str(self.machine.target_data)
        module.get_function(FUNCTION_NAME).name = symbol
        module.verify()
        tuning = binding.create_pipeline_tuning_options(speed_level=2)
        tuning.loop_unrolling = False  # it takes time, and our loops are no faster for it
        passes = binding.create_pass_builder(self.machine, tuning)
        passes.getModulePassManager().run(module, passes)
        return module


class _Linker:
    """Loads the machine code of kernels into this process, and keeps it until the process ends."""

    def __init__(self) -> None:
        self._target = Target.host()
        empty_module = binding.parse_assembly("", self._target.context)
        self._engine = binding.create_mcjit_compiler(empty_module, self._target.machine)
        self._addresses: dict[str, int] = {}
        self._reset_lock()
        os.register_at_fork(after_in_child=self._reset_lock)  # its holder is not in the child

    def _reset_lock(self) -> None:
        self._lock = threading.Lock()

    def address_of(self, name: str, llvm_code: str) -> int:
        """Load a kernel from the cache folder, compiling it if no process has, for its address."""
        digest = _sharing.digest(llvm_code, self._target.description, llvmlite.__version__)
        symbol = f"{name}_{digest}"
        with self._lock:
            if symbol not in self._addresses:
                path = _sharing.cache_path("kernels", symbol)
                object_code = _sharing.load_or_make(path, lambda: self._compile(symbol, llvm_code))
                self._addresses[symbol] = self._load(symbol, object_code)
            return self._addresses[symbol]

    def _compile(self, symbol: str, llvm_code: str) -> bytes:
        return self._target.object_code(symbol, llvm_code)

    def _load(self, symbol: str, object_code: bytes) -> int:
        self._engine.add_object_file(binding.ObjectFileRef.from_data(object_code))
        self._engine.finalize_object()
        address: int = self._engine.get_function_address(symbol)
        if is_switched_on("DALI_COSMO_PERF_MAP"):
            _add_to_perf_map(symbol, address, object_code)
        return address


def _add_to_perf_map(symbol: str, address: int, object_code: bytes) -> None:
    """Name a kernel in the file where Linux's `perf` looks for code that is not in any library."""
    object_file = binding.ObjectFileRef.from_data(object_code)
    size = sum(section.size() for section in object_file.sections() if section.is_text())
    flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW
    with open(os.open(f"/tmp/perf-{os.getpid()}.map", flags, 0o600), "w") as perf_map:
        perf_map.write(f"{address:x} {size:x} {symbol}\n")


_linker = functools.cache(_Linker)
