"""Benchmarks of reading each byte once: default chunks, crops, and data larger than memory."""
