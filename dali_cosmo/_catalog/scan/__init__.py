"""Looks into the files, and finds their groups of samples."""
