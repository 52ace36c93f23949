"""A step's numbers from a `.npy` file. They are copied into the spec, which then cannot change."""

import os
from typing import Any

import numpy as np

from dali_cosmo._spec.paths import anchored, expanded

_MOST_BYTES = 2**20


def with_numbers_read(step: Any, folder: str) -> Any:
    if isinstance(step, dict):
        return {key: with_numbers_read(item, folder) for key, item in step.items()}
    if isinstance(step, list):
        return [with_numbers_read(item, folder) for item in step]
    is_path = isinstance(step, str) and step.lower().endswith(".npy")
    return _read(expanded(anchored(step, folder))) if is_path else step


def _read(path: str) -> Any:
    if not os.path.isfile(path):
        raise ValueError(f"{path}: no such file.")
    if os.path.getsize(path) > _MOST_BYTES:
        raise ValueError(f"{path} is over 1 MiB, but a step takes one number for each channel.")
    try:
        with open(path, "rb") as file:
            numbers, has_more = np.lib.format.read_array(file), bool(file.read(1))
    except Exception as error:  # NumPy's parser raises many kinds
        raise ValueError(f"{path} cannot be read as a .npy file: {error}") from None
    if has_more:
        raise ValueError(f"{path} holds more than one array. Save each in a file of its own.")
    return numbers.squeeze().tolist()
