"""Benchmarks. `python -m benchmarks --help` runs the main one; see docs/benchmarks.md."""
