"""What would not mean the same as in Python is refused, or else trapped by the checked mode."""

import os
import re
import runpy
import signal
import textwrap
from pathlib import Path

import pytest
from support import python_command, run

from dali_cosmo._jit.translate import KernelError

MODULE = """
from typing import Annotated
import numpy as np
from dali_cosmo._jit.compiler import Kernel
from dali_cosmo._jit.memory import Numbers, Record, call, load, memcpy, on_stack, stream_store
from dali_cosmo._jit.translate import helper

LIST = [1, 2]
shadowed = 5

class Cell(Record):
    size: int
    corner: Annotated[Numbers, 3]

def plain_branch(a):
    return 1 if a else 2

def plain_quotient(a, b):
    return a // b  # in plain_quotient

@helper
def halve(a):
    return a / 2  # in halve

@Kernel
def other_kernel(a: int):
    return a

@Kernel
def kernel(a: int, b: int):
    cell = Cell(on_stack(64))
    numbers = Numbers(cell.at)
"""


def write_kernel(folder, body):
    """Write a module whose `kernel` ends with these lines."""
    path = folder / "example.py"
    path.write_text(MODULE + textwrap.indent(body, "    ") + "\n")
    return path


def location(path, marker="# here"):
    """The file and line of the marker, or else of the last line."""
    lines = path.read_text().splitlines()
    numbers = [number for number, line in enumerate(lines, start=1) if marker in line]
    return f"{path}:{numbers[0] if numbers else len(lines)}"


def refusal(path):
    with pytest.raises(KernelError) as error:
        runpy.run_path(str(path))["kernel"].llvm_code()
    return str(error.value)


REFUSED = [
    # Names
    ("if a:\n  x = 1\nreturn x", "`x` may be unassigned"),
    ("if a:\n  x = 1\nelif b:\n  x = 2\nreturn x", "`x` may be unassigned"),
    ("for i in range(a):\n  pass\nreturn i", "`i` may be unassigned"),
    ("while a:\n  x = a\n  a -= 1\nreturn x", "`x` may be unassigned"),
    ("while True:\n  if a:\n    break\n  x = b\n  break\nreturn x", "`x` may be unassigned"),
    ("for i in range(a):\n  if i:\n    b = x  # here\n  x = i", "`x` may be unassigned"),
    ("a = shadowed  # here\nshadowed = 1", "`shadowed` may be unassigned"),
    ("for k in (0, 1):\n  if k == 0 or a:\n    x = k\nreturn x", "`x` may be unassigned"),
    ("x = (1, 2)\nif a:\n  x = (3, 4)\nreturn x[0]", "different Python objects"),
    ("x = (1, 2)\nwhile a:  # here\n  x = (x[1], a)", "`x` changes in this loop"),
    ("x = 0\nx = a.astype(np.float64)", "`x` cannot change its type"),
    ("x = False\nx = 5", "`x` cannot change its type"),
    ("x = cell\nx = numbers", "`x` cannot change its type"),
    ("return missing", "`missing` is not defined"),
    # Arithmetic
    ("return a // 0", "a divisor must be positive"),
    ("return a % -2", "a divisor must be positive"),
    ("return a / b", "`/` is not supported for int64"),
    ("x = a.astype(np.float64) // 2", "not supported for float64"),
    ("return a ** 2", "unsupported operand"),
    ("return a * 0.5", "0.5 is no int64"),
    ("return a * 2.0", "2.0 is no int64"),
    ("return a + 2**63", "9223372036854775808 is no int64"),
    ("return a.astype(np.uint8) == 300", "300 is no uint8"),
    ("return a.view(np.uint64) > -1", "-1 is no uint64"),
    ("return a + b.astype(np.int32)", "int32 is not 1 x int64"),
    ("return a << 64", "a shift count must be from 0 to 63"),
    ("return a >> -1", "a shift count must be from 0 to 63"),
    ("return ~(a < b)", "Use `not`"),
    ("return a is b", "Use `==`"),
    ("return a in (1, 2)", "can branch"),
    ("return plain_branch(a)", "can branch"),
    # Loops
    ("for i in range(a, b, 0):  # here\n  pass", "a step cannot be 0"),
    ("for i in range(2.5):  # here\n  pass", "2.5 is no int64"),
    ("for i in reversed(range(a)):  # here\n  pass", "cannot be interpreted as an integer"),
    ("for x in numbers:  # here\n  pass", "not iterable"),
    ("while a:  # here\n  a -= 1\nelse:\n  a = 1", "cannot have an `else`"),
    # Vectors and memory
    ("if load(a, np.int32, 4):  # here\n  pass", "A vector has no truth value"),
    ("x = load(a, np.int32, 4)[4]", "has no lane 4"),
    ("x = load(a, '>i4')", "do not support the type >i4"),
    ("return a[0]", "A scalar cannot be indexed"),
    ("return numbers[-1]", "an index cannot be negative"),
    ("return cell[-1].size", "an index cannot be negative"),
    ("return cell.corner[3]", "must be less than 3"),
    ("x = numbers[1:]", "cannot hold: 1:"),
    ("Numbers(a, np.uint8)[0] = 256", "256 is no uint8"),
    ("return Numbers(a, np.uint64)[0]", "does not fit"),
    ("cell.corner = 0", "Assign to its elements"),
    ("cell.sise = 0", "Cell has no field named sise"),
    ("return 1 if cell else 0", "Test its address"),
    ("return cell == Cell(a)", "Compare addresses"),
    # What would happen once, while compiling
    ("print(a)", "cannot use `print`"),
    ("return isinstance(a, int)", "cannot use `isinstance`"),
    ("LIST.append(a)", "changed once"),
    ("LIST[0] = a", "changed once"),
    ("x = LIST\nx += (a,)", "changed once"),
    ("return other_kernel(3)", "through `call`"),
    # Syntax
    ("return sum([a, a])", "cannot hold: [a, a]"),
    ("return (x := a)", "cannot hold: (x := a)"),
    ("raise ValueError", "cannot hold: raise ValueError"),
    ("global shadowed", "cannot hold: global shadowed"),
]


@pytest.mark.parametrize(("body", "cause"), REFUSED, ids=[body for body, _ in REFUSED])
def test_a_refusal_names_the_file_and_line(tmp_path, body, cause):
    path = write_kernel(tmp_path, body)
    message = refusal(path)
    assert message.startswith(f"{location(path)}: ")
    assert cause in message


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("if a:\n  return 1", "another gives None"),
        ("if a:\n  return\nreturn 1", "another gives None"),
        ("while True:\n  pass", "never returns"),
        ("return a.astype(np.float64)", "A kernel returns an integer"),
    ],
)
def test_a_bad_result_is_refused(tmp_path, body, cause):
    path = write_kernel(tmp_path, body)
    assert re.match(rf"{re.escape(str(path))}:\d+: .*{cause}", refusal(path))


def test_a_parameter_that_is_no_integer_is_refused(tmp_path):
    path = write_kernel(tmp_path, "pass")
    path.write_text(path.read_text().replace("b: int", "b: float"))
    assert re.match(rf"{re.escape(str(path))}:\d+: A kernel's parameter is an int", refusal(path))


def test_a_refusal_in_a_helper_names_its_callers(tmp_path):
    path = write_kernel(tmp_path, "return halve(a)")
    cause, caller = refusal(path).splitlines()
    assert cause.startswith(f"{location(path, '# in halve')}: `/`")
    assert caller == f"  called from {location(path)}"


# Each of these is sound for b = 1, and is then run with a bad b.
TRAPPED = [
    ("assert b > 0, 'b is a size'", 0, "assert b > 0, 'b is a size'"),
    ("return a // b", 0, "a divisor must be positive"),
    ("return a % b", -2, "a divisor must be positive"),
    ("for i in range(5, 0, b):  # here\n  pass", -1, "must be positive"),
    ("for i in range(0, 5, b):  # here\n  pass", 0, "must be positive"),
    ("return a << b", 64, "a shift count must be from 0 to 63"),
    ("return numbers[b]", -1, "an index cannot be negative"),
    ("return cell.corner[b]", 3, "must be less than 3"),
    ("return b.lowest_bit()", 0, "0 has no lowest bit"),
    ("memcpy(cell.at, cell.at + 8, b)", -1, "cannot be negative"),
    ("stream_store(cell.at + b - 1, load(cell.at, np.int64, 2))", 9, "must be aligned"),
    ("call(other_kernel.address() * b, a)", 0, "the address of a function cannot be 0"),
]


def run_checked(path, bad_b):
    program = """
        import resource, runpy, sys
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        kernel = runpy.run_path(sys.argv[1])["kernel"]
        kernel(7, 1)
        print("passed", flush=True)
        kernel(7, int(sys.argv[2]))
    """
    command = python_command(program, path, bad_b)
    cache = str(path.parent)  # each kernel has its own path in it, so none would be used again
    result = run(command, check=False, DALI_COSMO_CHECK_KERNELS="1", XDG_CACHE_HOME=cache)
    assert (result.stdout, result.returncode) == ("passed\n", -signal.SIGABRT), result.stderr
    return result.stderr


@pytest.mark.slow
@pytest.mark.parametrize(("body", "bad_b", "cause"), TRAPPED, ids=[case[0] for case in TRAPPED])
def test_a_trap_names_the_file_and_line(tmp_path, body, bad_b, cause):
    path = write_kernel(tmp_path, body)
    message = run_checked(path, bad_b)
    assert f"{location(path)}: kernel check failed: " in message
    assert cause in message


@pytest.mark.slow
def test_a_trap_in_a_plain_function_names_its_line(tmp_path):
    path = write_kernel(tmp_path, "return plain_quotient(a, b)")
    assert f"{location(path, '# in plain_quotient')}: kernel check" in run_checked(path, 0)


def test_an_unchecked_kernel_has_no_code_for_an_assert(tmp_path, monkeypatch):
    monkeypatch.delenv("DALI_COSMO_CHECK_KERNELS", raising=False)
    codes = []
    for name, body in [("with", "assert a // b > numbers[a]"), ("without", "pass")]:
        (tmp_path / name).mkdir()
        path = write_kernel(tmp_path / name, body)
        codes.append(runpy.run_path(str(path))["kernel"].llvm_code())
    assert codes[0] == codes[1]


def test_an_unchecked_kernel_survives_a_divisor_of_zero(tmp_path, monkeypatch):
    """A damaged file must not end the process."""
    monkeypatch.delenv("DALI_COSMO_CHECK_KERNELS", raising=False)
    kernel = runpy.run_path(str(write_kernel(tmp_path, "return a // b")))["kernel"]
    assert kernel(7, 0) == 7
    assert kernel(-(2**63), -1) == -(2**63)


def test_a_kernel_can_be_read_and_profiled(tmp_path, monkeypatch):
    monkeypatch.setenv("DALI_COSMO_PERF_MAP", "1")
    kernel = runpy.run_path(str(write_kernel(tmp_path, "return a * 12345")))["kernel"]
    assert "12345" in kernel.assembly()

    address = kernel.address()
    perf_map = Path(f"/tmp/perf-{os.getpid()}.map")
    lines = perf_map.read_text().splitlines()
    perf_map.unlink()
    assert re.fullmatch(rf"{address:x} [1-9a-f][0-9a-f]* kernel_\w+", lines[-1])
