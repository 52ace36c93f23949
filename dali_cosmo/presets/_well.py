"""Makes the spec for a data set of The Well, from its files' own attributes."""

import math
import numbers
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np

from dali_cosmo._errors import DataError, SpecError, brief
from dali_cosmo._formats.component_names import marking_key
from dali_cosmo._formats.hdf5.files import with_file
from dali_cosmo._formats.hdf5.the_well import FIELD_GROUPS, Quantity, WellFile, well_file
from dali_cosmo._spec.paths import anchored, expanded
from dali_cosmo._spec.spec import Spec
from dali_cosmo._spec.yaml_file import YamlFile

_SPLITS = ("train", "valid", "test")
_LEAST_DIVISOR = 1e-4


def the_well(
    path: str | os.PathLike[str],
    n_steps_input: int = 1,
    n_steps_output: int = 1,
    dt_stride: int = 1,
    normalization: Literal["zscore", "rms"] | None = None,
) -> Spec:
    """The fields and scalars of The Well's loader, under its names, and its splits.

    `path` is the folder of one data set, such as `MHD_64`, which holds `data` and `stats.yaml`.
    """
    counts = {
        "n_steps_input": n_steps_input,
        "n_steps_output": n_steps_output,
        "dt_stride": dt_stride,
    }
    for key, count in counts.items():
        if not isinstance(count, numbers.Integral) or count < 1:
            raise SpecError(f"{key}: {brief(count)} is not a whole number from 1 up.")
    if normalization not in ("zscore", "rms", None):
        raise SpecError(f"normalization: {brief(normalization)} is not 'zscore', 'rms' or None.")
    folder = Path(expanded(anchored(os.fspath(path), os.getcwd())))
    splits = _files_by_split(folder)
    well = _common_file([file for files in splits.values() for file in files])
    stats = YamlFile(folder / "stats.yaml") if normalization else None
    middle, end = n_steps_input * dt_stride, (n_steps_input + n_steps_output) * dt_stride
    windows = {
        "input": [0, middle, dt_stride],
        "output": [middle, end, dt_stride],
        "constant": None,
    }
    fields, labels = {}, {}
    for role, frames in windows.items():
        own = [each for each in well.quantities if ("t" in each.axes) == bool(frames)]
        if in_space := [each for each in own if each.group in FIELD_GROUPS]:
            fields[f"{role}_fields"] = {
                **_joined(in_space),
                "frames": frames,
                "layout": "t" * bool(frames) + well.space + "c",
                "normalize": stats and _normalizing(stats, in_space, normalization == "zscore"),
            }
        if scalars := [_entry(each) for each in own if each.group == "scalars"]:
            labels[f"{role}_scalars"] = {"dataset": scalars, "frames": frames, "dtype": "float32"}
    return Spec(
        splits={name: {"files": files} for name, files in splits.items()},
        fields=fields,
        labels=labels,
        periodic=sorted(well.periodic),
    )


def _files_by_split(folder: Path) -> dict[str, list[str]]:
    """Each split's files, in The Well's order, in which `10.hdf5` comes before `2.hdf5`."""
    found = {
        split: sorted(
            str(file)
            for pattern in ("[!.]*.h5", "[!.]*.hdf5")
            for file in (folder / "data" / split).glob(pattern)
        )
        for split in _SPLITS
    }
    if not any(found.values()):
        raise DataError(
            f"{folder} has no .h5 or .hdf5 file in data/train, data/valid or data/test. Name the "
            "folder of one data set, such as datasets/MHD_64."
        )
    return {split: files for split, files in found.items() if files}


def _common_file(files: Sequence[str]) -> WellFile:
    first, *others = (with_file(file, well_file) for file in files)
    for file, other in zip(files[1:], others, strict=True):
        for quantity in sorted(set(first.quantities) ^ set(other.quantities)):
            has, lacks = (file, files[0]) if quantity in other.quantities else (files[0], file)
            raise DataError(
                f"{has} lists {quantity.path} with the axes {quantity.axes!r}, "
                f"but {lacks} does not. Keep only one data set's files in the folder."
            )
    stored = "".join(quantity.axes for quantity in first.quantities)
    space = "".join(axis for axis in first.space if axis in stored)
    periodic = first.periodic.intersection(space, *(other.periodic for other in others))
    return first._replace(space=space, periodic=periodic)


def _entry(quantity: Quantity) -> dict[str, str]:
    return {"dataset": quantity.path, "axes": quantity.axes}


def _joined(quantities: Sequence[Quantity]) -> dict[str, Any]:
    marked: dict[str, list[range]] = {}
    first = 0
    for quantity in quantities:
        count = math.prod(quantity.components)
        if quantity.components:
            key = "tensors" if quantity.components[1:] else marking_key(quantity.name)
            marked.setdefault(key, []).append(range(first, first + count))
        first += count
    return {"dataset": list(map(_entry, quantities)), **marked}


def _normalizing(stats: YamlFile, quantities: Sequence[Quantity], is_zscore: bool) -> Any:
    def per_channel(key: str) -> Any:
        return np.concatenate([_statistic(stats, key, each) for each in quantities])

    divisor = per_channel("std" if is_zscore else "rms").clip(min=_LEAST_DIVISOR)
    return {"standardize": {"mean": per_channel("mean") if is_zscore else 0, "std": divisor}}


def _statistic(stats: YamlFile, key: str, quantity: Quantity) -> Any:
    given = stats.entry(key, quantity.name)
    try:
        values = np.broadcast_to(np.array(given, float), quantity.components).ravel()
        if np.isfinite(values).all():
            return values
    except (TypeError, ValueError):
        pass
    raise SpecError(
        f"{stats.place([key, quantity.name])}: {key}.{quantity.name} is {brief(given)}. Give a "
        f"finite number for each of its {math.prod(quantity.components)} components."
    )
