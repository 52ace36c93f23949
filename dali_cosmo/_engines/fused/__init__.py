"""The "fused" engine: the threads turn and normalise each patch as it is read."""
