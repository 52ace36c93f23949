"""Decides which trajectories belong to a split. That depends on no seed and no rank.

For a `fraction`, `units.py` gathers the trajectories into units that must stay together, and hashes
each unit's name. `subsets.py` ranks the units by those hashes and takes a part of the ranking. It
also applies `select`.
"""
