"""*Kernels*: Python functions that LLVM compiles for this CPU, and that run without the GIL.

`values.py` and `memory.py` are what a kernel works with, `translate.py` turns its statements into
LLVM's code, and `compiler.py` makes that callable. docs/architecture.md says why this is not Numba.
"""
