"""`cache=folder`: blocks of stored bytes, kept on a node's own disk."""
