"""From a file to a `StoredArray`: where a dataset's bytes are, and how they are encoded."""
