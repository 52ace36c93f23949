"""`cache=folder`: blocks of stored bytes, kept on a node's own disk.

copy.py         one file's sparse copy, whose blocks the ranks fetch once and check
disk_cache.py   all the copies, and the fetching of many blocks at once
originals.py    reads the files that they are copies of
quota.py        the folder's size, and what makes way when it is full
fetcher.py      gives ranges of bytes from it, as for Zarr's chunks

`_read/sources/staged.py` has the kernel read a copy, and `_loader/prefetch/stager.py` fills the
cache ahead of the batches.
"""
