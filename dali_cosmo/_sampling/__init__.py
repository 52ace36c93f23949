"""Picks each batch's samples, crops and symmetries, as a pure function of the batch's position.

Nothing here does I/O, or knows of files or the catalog. Start with `plan.py`.
"""
