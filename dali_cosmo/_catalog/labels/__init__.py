"""Makes the labels' delivered values from their stored ones. All are held in memory.

`tables.py` leads the way: `pairing.py` finds each trajectory's stored values, `keep` drops some
trajectories, and `values.py` converts the rest. `weights.py` can make a label the samples' weights.
"""
