"""Describes each field in three stages: what is stored, what is read, and what is delivered.

Those are `datasets`, `cutout` and `field`, and `fitting` makes all three from the spec. `geometry`
says which cells make a sample, and `timeline` which frames.

Axes are named by letters: n for samples, t for time, x, y and z for space, and c for channels.
"""
