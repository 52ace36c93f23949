"""Where bytes are, and whether they are still those that were catalogued.

stores/          local file systems, buckets and web servers
listing.py       the files that a spec names
versions.py      a file's version, and its check
open_files.py    local files that stay open or mapped
fetch.py         ranges of bytes, many at once; `file_objects.py` has a file object for metadata
cache/           `cache=folder`
traffic.py       counts of the bytes that a reader moves
failures.py      why a file cannot be read; `retry.py` says which errors are transient
"""
