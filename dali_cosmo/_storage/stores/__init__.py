"""The places that hold files: local file systems, buckets and web servers."""
