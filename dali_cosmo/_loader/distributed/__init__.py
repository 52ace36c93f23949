"""This process's rank, its place on its node, and its device."""
