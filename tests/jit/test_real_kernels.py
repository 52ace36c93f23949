"""The package's own kernels: in the checked mode, and compiled for another CPU."""

import ctypes
import struct
import sys

import pytest
from llvmlite import ir
from support import ROOT, python_command, run

from dali_cosmo._jit.compiler import Kernel
from dali_cosmo._jit.values import call_by_name

pytestmark = pytest.mark.slow

WORKLOAD = [sys.executable, ROOT / "tests/jit/workload.py"]
# In a process of its own, since LLVM aborts at an instruction that the CPU lacks.
COMPILE_FOR_AARCH64 = """
    import pathlib, sys
    from llvmlite import binding
    from dali_cosmo._jit.compiler import Target

    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    # Grace is a Neoverse V2, which the LLVM of the oldest llvmlite does not know.
    cpu = "neoverse-v2" if binding.llvm_version_info >= (16,) else "neoverse-n1"
    grace = Target("aarch64-unknown-linux-gnu", cpu)
    for path in pathlib.Path(sys.argv[1]).glob("*.ll"):
        print(path.name, flush=True)
        path.with_suffix(".o").write_bytes(grace.object_code("kernel", path.read_text()))
"""
ELF_AARCH64 = 183
ELF_SYMBOL_TABLE = 2


@pytest.fixture(scope="module")
def unchecked_run(tmp_path_factory):
    """The hash of the workload's batches, and a folder with the LLVM code of every kernel."""
    pytest.importorskip("torch")
    pytest.importorskip("hdf5plugin")
    data_folder = tmp_path_factory.mktemp("data")
    code_folder = tmp_path_factory.mktemp("code")
    result = run([*WORKLOAD, data_folder, code_folder], DALI_COSMO_CHECK_KERNELS="0")
    return result.stdout, code_folder


def test_checked_kernels_give_the_same_batches(unchecked_run, tmp_path):
    expected_hash, unchecked_code = unchecked_run
    result = run([*WORKLOAD, tmp_path, tmp_path], DALI_COSMO_CHECK_KERNELS="1")
    assert result.stdout == expected_hash
    assert any("kernel check failed" in path.read_text() for path in tmp_path.glob("*.ll"))
    assert not any("kernel check failed" in path.read_text() for path in unchecked_code.iterdir())


def test_the_chunk_fuzzer_runs():
    pytest.importorskip("hdf5plugin")
    assert "refused" in run([sys.executable, ROOT / "tests/fuzz/chunks.py", 2]).stdout


def undefined_symbols(elf):
    """The names that an ELF object file needs from elsewhere."""
    (headers_offset,) = struct.unpack_from("<Q", elf, 40)
    (num_sections,) = struct.unpack_from("<H", elf, 60)
    headers = elf[headers_offset : headers_offset + 64 * num_sections]
    sections = list(struct.iter_unpack("<4x I 16x Q Q I 20x", headers))
    names = set()
    for kind, offset, size, linked_section in sections:
        if kind != ELF_SYMBOL_TABLE:
            continue
        _, strings_offset, _, _ = sections[linked_section]
        for name_offset, section in struct.iter_unpack("<I 2x H 16x", elf[offset : offset + size]):
            if name_offset and not section:
                names.add(elf[strings_offset + name_offset :].partition(b"\0")[0].decode())
    return names


def test_every_kernel_compiles_for_aarch64(unchecked_run):
    _, code_folder = unchecked_run
    run(python_command(COMPILE_FOR_AARCH64, code_folder))

    sources = "".join(path.read_text() for path in ROOT.glob("dali_cosmo/**/*.py"))
    assert len(list(code_folder.glob("*-0.o"))) == sources.count("\n@Kernel\n")
    needed = set()
    for path in code_folder.glob("*.ll"):
        elf = path.with_suffix(".o").read_bytes()
        assert struct.unpack_from("<H", elf, 18) == (ELF_AARCH64,)
        needed |= undefined_symbols(elf)

    # Not a compiler's helper, such as __truncsfhf2, which a Python process may lack.
    libraries = ctypes.CDLL("libm.so.6")  # and libc, on which it depends
    assert "pread" in needed
    assert "syscall" not in needed  # its numbers differ between CPUs
    for name in needed:
        assert name.startswith("dali_cosmo_") or hasattr(libraries, name), name


@Kernel
def pause_as_x86_does():
    call_by_name("llvm.x86.sse2.pause", ir.VoidType())


def test_an_x86_intrinsic_does_not_compile_for_aarch64(tmp_path):
    (tmp_path / "pause.ll").write_text(pause_as_x86_does.llvm_code())
    result = run(python_command(COMPILE_FOR_AARCH64, tmp_path), check=False)
    assert result.returncode != 0
    assert "llvm.x86.sse2.pause" in result.stderr
