"""Finds where this process stands in a distributed job.

ranks.py    which shard it reads, of how many
node.py     which of its node's ranks it is, and its share of the node's cores
devices.py  chooses its GPU, and gathers all of this in a `Placement`
"""
