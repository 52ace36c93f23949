"""The "fused" engine: compiled kernels transform each patch on the thread that has just read it.

To transform is to apply the sample's symmetry, unpack, normalise and convert to the delivered
type. All of it is done in one pass through main memory, by working on ever smaller parts:

    patch       a part of a sample, as the read kernel hands it over      kernel.py
    subpatch    a part of a patch that fits the CPU's cache               strips.py
    strip       some lines of a subpatch, put in the output's order       arrange.py
    line        neighbouring cells of the output, 16 values at a time     lines.py

Python only prepares. `recipes.py` describes each field under each symmetry, `workspace.py` holds
a thread's memory, and `writer.py` gives both to the read kernel. `records.py` defines the structs
and the five axes that all of them share: read it first.
"""
