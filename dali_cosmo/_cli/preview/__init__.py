"""`preview`: pictures of a few samples."""
