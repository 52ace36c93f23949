"""Chunk sources: where the read kernel gets each array's bytes. `choice.py` shows them all."""
