"""The places that hold files: local file systems, buckets and web servers.

`store.py` is their interface, `path.py` names a file in one, and `registry.py` lists them.
"""
