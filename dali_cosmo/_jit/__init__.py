"""A small compiler for kernels: Python functions that run as machine code, without the GIL.

docs/kernels.md describes the language. From the bottom up:

    builder.py     the LLVM function under construction, and the checked mode's traps
    values.py      numbers and vectors, whose operators add instructions to that function
    memory.py      loads, stores, records and calls
    translate.py   statements: names, branches and loops
    compiler.py    `Kernel`, which compiles the function, saves its machine code and calls it
"""
