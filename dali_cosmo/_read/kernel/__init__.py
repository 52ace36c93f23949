"""The read kernel: fetches, decodes and copies hyperslabs, without the GIL."""
