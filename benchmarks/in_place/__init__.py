"""Benchmarks of data that is read where it lies: Zarr stores, and buckets."""
