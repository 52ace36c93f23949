"""Keeps decoded chunks in RAM, so that samples that share them do not each read them.

When a loader is built:

usage.py          which cells of each dataset a sample needs, and where samples can lie
amplification.py  how many times those bytes a sample would read by itself
entry_shapes.py   the parts of each array that are kept, its *entries*
cover.py          how many entries lie under a range of samples or crops
datasets.py       those figures for a whole split
blocks.py         which samples and crops share entries, for the order of a `shuffle_buffer`
policy.py         from all of that and the options: what is kept, and where

While it runs, `sources/ram.py` fills and reads:

entries.py        the numbers of all entries, and which lie under a hyperslab
interleave.py     fills entries whose channels come from a chunk each
store.py          how an entry gets room and is filled, in either of these two:
shared.py         the cache, which a node's ranks share, and which keeps what it has
buffer.py         one rank's buffer, through which entries pass while the order needs them
quota.py          how much memory those may take
"""
