"""The read kernel: fetches, decodes and copies hyperslabs, without the GIL.

`launch.py` calls it from Python. Read `records.py` first, then `read.py`, which lists the steps.
"""
