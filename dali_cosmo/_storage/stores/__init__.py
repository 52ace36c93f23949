"""The places that hold files: local file systems, buckets and web servers.

`store.py` is their interface, `path.py` names a file in one, and `registry.py` lists them:
`LocalStore` in `local.py`, `BucketStore` in `buckets.py` and `WebStore` in `web.py`. A request to
a server is retried in `backoff.py`, and nowhere else.
"""
