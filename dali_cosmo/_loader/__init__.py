"""Puts the stages together, for any framework.

api/          what users call, and the `LoaderConfig` that their options come to
distributed/  this process's rank, device and cores
lifecycle/    the `Runner`, which owns the threads and files; closing, forks and saved states
prefetch/     reads batches ahead, and hands them over in order
"""
