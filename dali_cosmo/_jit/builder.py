"""The LLVM function that is being built for a kernel, and the checked mode's traps."""

import contextlib
import contextvars
import inspect
import os
from collections.abc import Iterator
from typing import Any

from llvmlite import ir

# LLVM's types. Its integers have a width but no sign.
BIT = ir.IntType(1)
BYTE = ir.IntType(8)
C_INT = ir.IntType(32)
WORD = ir.IntType(64)

FUNCTION_NAME = "kernel"

_STDERR = 2
_current: contextvars.ContextVar["Builder"] = contextvars.ContextVar("builder")


class Builder(ir.IRBuilder):  # type: ignore[misc]
    """Appends instructions to a new function that takes and returns 64-bit integers.

    The function's entry block holds only stack slots, since LLVM moves only those to registers.
    """

    def __init__(self, num_parameters: int) -> None:
        function_type = ir.FunctionType(WORD, [WORD] * num_parameters)
        function = ir.Function(ir.Module(), function_type, FUNCTION_NAME)
        super().__init__(function.append_basic_block())
        first_block = self.append_basic_block()
        self.branch(first_block)
        self.position_at_end(first_block)

        self.is_checked = is_switched_on("DALI_COSMO_CHECK_KERNELS")
        self.location = ("", 0)  # the file and line of the statement that is being translated

    @contextlib.contextmanager
    def as_current(self) -> Iterator[None]:
        """Make this the builder to which this thread's kernel operations add instructions."""
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def stack_slot(self, llvm_type: Any) -> Any:
        """Reserve room for one value until the function returns, and return a pointer to it."""
        with self.goto_entry_block():
            return self.alloca(llvm_type)

    def call_by_name(self, name: str, result_type: Any, *arguments: Any) -> Any:
        """Call an LLVM intrinsic or a function of the C library, declaring it at its first use."""
        function = self.module.globals.get(name)
        if function is None:
            function_type = ir.FunctionType(result_type, [argument.type for argument in arguments])
            function = ir.Function(self.module, function_type, name)
        return self.call(function, arguments)

    def trap_if(self, condition: Any, problem: str) -> None:
        """Add code that, if the condition holds, prints the kernel's file and line and aborts."""
        file, line = self._innermost_location()
        message = bytearray(os.fsencode(f"{file}:{line}: kernel check failed: {problem}\n"))
        message_type = ir.ArrayType(BYTE, len(message))
        text = ir.GlobalVariable(self.module, message_type, self.module.get_unique_name("message"))
        text.initializer = message_type(message)
        text.global_constant = True
        text.linkage = "private"

        failed = self.append_basic_block()
        passed = self.append_basic_block()
        self.cbranch(condition, failed, passed)
        self.position_at_end(failed)
        text_address = self.ptrtoint(text, WORD)
        self.call_by_name("write", WORD, WORD(_STDERR), text_address, WORD(len(message)))
        self.call_by_name("abort", WORD)
        self.unreachable()
        self.position_at_end(passed)

    def _innermost_location(self) -> tuple[str, int]:
        """The line being translated, or the current line of a plain function that it has called."""
        frame = inspect.currentframe()
        while frame is not None:
            module = frame.f_globals.get("__name__", "")
            if module == f"{__package__}.translate":
                break
            if not module.startswith(f"{__package__}."):
                return frame.f_code.co_filename, frame.f_lineno
            frame = frame.f_back
        return self.location


def current_builder() -> Builder:
    try:
        return _current.get()
    except LookupError:
        raise RuntimeError("This can only be called from a kernel.") from None


def is_translating() -> bool:
    """Whether this thread is translating a kernel."""
    return _current.get(None) is not None


def is_switched_on(environment_variable: str) -> bool:
    return os.environ.get(environment_variable, "") not in ("", "0")
