"""Compiled code: how kernels are built, and the primitives that they share."""
