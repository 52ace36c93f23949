"""Prints the core dependencies, each pinned to the lowest version that pyproject.toml allows."""

import importlib.metadata
import re

for requirement in importlib.metadata.requires("dali-cosmo"):
    name = re.match(r"[\w-]+", requirement)[0]
    lowest = re.search(r">=([\d.]+)", requirement)
    # DALI is 400 MB, and constraints.txt holds it at its lower bound already.
    if "extra" not in requirement and not name.startswith("nvidia-dali"):
        print(f"{name}=={lowest[1]}")
