"""Checks that need only the files' metadata, and refuse what would give a silently wrong batch.

- `shapes.py`: the datasets' shapes fit the spec and each other.
- `declarations.py`: all files agree on units, on the order and direction of axes, and on channels.
- `alignment.py`: the datasets of one sample have the same coordinates.
- `grids.py`: the coordinates allow the spec's `symmetry` and `periodic`.
- `gaps.py`: where time jumps, so that no window spans that.
- `missing_segments.py`: no file is missing from a join in space.
- `overflow.py`: which stored values the delivered number type cannot hold.

`coordinates.py` and `dataset_coordinates.py` have what the checks of coordinates share.
"""
