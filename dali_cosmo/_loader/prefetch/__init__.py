"""Reads batches ahead of the training loop, and hands them over in order."""
