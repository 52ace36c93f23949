"""Undoes the filters of a chunk, trusting no length that the file gives."""
