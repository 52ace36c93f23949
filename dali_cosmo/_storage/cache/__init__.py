"""`cache=folder`: blocks of stored bytes, kept on a node's own disk.

disk_cache.py   the blocks, in one sparse copy of each file
quota.py        the folder's size, and what makes way when it is full
fetcher.py      fills it with the blocks that ranges of Zarr's chunks and of URLs touch
stager.py       fills it with whole local files in the background, which can then be mapped
"""
