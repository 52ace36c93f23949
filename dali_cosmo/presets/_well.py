"""Makes the spec for a data set of The Well, from its files' own attributes.

A file lists its *quantities*: fields on the grid, and scalars. The Well's loader joins all the
fields into one array of channels, and all the scalars into another.
"""

import contextlib
import itertools
import math
import numbers
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._errors import DataError, SpecError, short_repr
from dali_cosmo._formats.component_names import marking_key
from dali_cosmo._formats.hdf5.files import with_file
from dali_cosmo._formats.hdf5.the_well import FIELD_GROUPS, Quantity, WellFile, read_well_file
from dali_cosmo._spec.paths import anchor_path, expand_path
from dali_cosmo._spec.spec import Spec
from dali_cosmo._spec.yaml_file import YamlFile

_SPLITS = ("train", "valid", "test")
_FILE_PATTERNS = ("[!.]*.h5", "[!.]*.hdf5")
_MIN_DIVISOR = 1e-4  # so that a constant channel is not divided by 0


def the_well(
    path: str | os.PathLike[str],
    n_steps_input: int = 1,
    n_steps_output: int = 1,
    dt_stride: int = 1,
    normalization: Literal["zscore", "rms"] | None = None,
) -> Spec:
    """Make a spec with the fields, scalars and splits of The Well's loader, under its names.

    `path` is the folder of one data set, such as `MHD_64`, which holds `data` and `stats.yaml`.
    """
    _check_count("n_steps_input", n_steps_input)
    _check_count("n_steps_output", n_steps_output)
    _check_count("dt_stride", dt_stride)
    if normalization not in ("zscore", "rms", None):
        raise SpecError(
            f"normalization: {short_repr(normalization)} is not 'zscore', 'rms' or None."
        )
    folder = Path(expand_path(anchor_path(os.fspath(path), os.getcwd())))
    files_by_split = _find_files_by_split(folder)
    contents = _read_common_contents(list(itertools.chain(*files_by_split.values())))
    stats = YamlFile(folder / "stats.yaml") if normalization else None

    timed = [quantity for quantity in contents.quantities if "t" in quantity.axes]
    constant = [quantity for quantity in contents.quantities if "t" not in quantity.axes]
    input_stop = n_steps_input * dt_stride
    output_stop = input_stop + n_steps_output * dt_stride
    roles = [
        ("input", timed, [0, input_stop, dt_stride]),
        ("output", timed, [input_stop, output_stop, dt_stride]),
        ("constant", constant, None),
    ]
    fields = {}
    labels = {}
    for role, quantities, frames in roles:
        gridded = [quantity for quantity in quantities if quantity.group in FIELD_GROUPS]
        if gridded:
            time_axis = "t" if frames else ""
            fields[f"{role}_fields"] = {
                "dataset": _dataset_entries(gridded),
                **_mark_components(gridded),
                "frames": frames,
                "layout": f"{time_axis}{contents.space}c",
                "normalize": _standardize_step(stats, normalization, gridded) if stats else None,
            }
        scalars = [quantity for quantity in quantities if quantity.group == "scalars"]
        if scalars:
            labels[f"{role}_scalars"] = {
                "dataset": _dataset_entries(scalars),
                "frames": frames,
                "dtype": "float32",
            }
    return Spec(
        splits={split: {"files": files} for split, files in files_by_split.items()},
        fields=fields,
        labels=labels,
        periodic=sorted(contents.periodic),
    )


def _check_count(name: str, count: int) -> None:
    if not isinstance(count, numbers.Integral) or count < 1:
        raise SpecError(f"{name}: {short_repr(count)} is not a whole number from 1 up.")


def _find_files_by_split(folder: Path) -> dict[str, list[str]]:
    """List each split's files in The Well's order, in which `10.hdf5` comes before `2.hdf5`."""
    files_by_split = {}
    for split in _SPLITS:
        files = []
        for pattern in _FILE_PATTERNS:
            files += [str(file) for file in (folder / "data" / split).glob(pattern)]
        if files:
            files_by_split[split] = sorted(files)
    if not files_by_split:
        raise DataError(
            f"{folder} has no .h5 or .hdf5 file in data/train, data/valid or data/test. Name the "
            "folder of one data set, such as datasets/MHD_64."
        )
    return files_by_split


def _read_common_contents(paths: Sequence[str]) -> WellFile:
    """Read what the files hold, and check that all list the same quantities.

    The result has only the axes that some quantity stores, and calls one periodic only if all
    the files do.
    """
    first, *others = [with_file(path, read_well_file) for path in paths]
    for path, other in zip(paths[1:], others, strict=True):
        _check_same_quantities(paths[0], first, path, other)

    stored_axes = "".join(quantity.axes for quantity in first.quantities)
    space = "".join(axis for axis in first.space if axis in stored_axes)
    periodic = first.periodic & set(space)
    for other in others:
        periodic &= other.periodic
    return first._replace(space=space, periodic=periodic)


def _check_same_quantities(
    first_path: str, first: WellFile, other_path: str, other: WellFile
) -> None:
    unshared = set(first.quantities) ^ set(other.quantities)
    if not unshared:
        return
    quantity = min(unshared)
    path_with = other_path if quantity in other.quantities else first_path
    path_without = first_path if quantity in other.quantities else other_path
    raise DataError(
        f"{path_with} lists {quantity.path} with the axes {quantity.axes!r}, "
        f"but {path_without} does not. Keep only one data set's files in the folder."
    )


def _dataset_entries(quantities: Sequence[Quantity]) -> list[dict[str, str]]:
    return [{"dataset": quantity.path, "axes": quantity.axes} for quantity in quantities]


def _mark_components(quantities: Sequence[Quantity]) -> dict[str, list[range]]:
    """Make the `vectors`, `pseudovectors` and `tensors` of a field that joins these quantities."""
    channels_by_key: dict[str, list[range]] = {}
    first_channel = 0
    for quantity in quantities:
        channels = range(first_channel, first_channel + math.prod(quantity.components))
        first_channel = channels.stop
        rank = len(quantity.components)
        if rank == 1:
            channels_by_key.setdefault(marking_key(quantity.name), []).append(channels)
        elif rank > 1:
            channels_by_key.setdefault("tensors", []).append(channels)
    return channels_by_key


def _standardize_step(
    stats: YamlFile, normalization: str | None, quantities: Sequence[Quantity]
) -> dict[str, Any]:
    """Make the step for "zscore", which is (x - mean) / std, or for "rms", which is x / rms."""

    def by_channel(statistic: str) -> Array:
        parts = [_read_statistic(stats, statistic, quantity) for quantity in quantities]
        return np.concatenate(parts)

    if normalization == "rms":
        return {"standardize": {"mean": 0, "std": by_channel("rms").clip(min=_MIN_DIVISOR)}}
    std = by_channel("std").clip(min=_MIN_DIVISOR)
    return {"standardize": {"mean": by_channel("mean"), "std": std}}


def _read_statistic(stats: YamlFile, statistic: str, quantity: Quantity) -> Array:
    """Read a number for each of a quantity's components. One number may serve them all."""
    entry = stats.require(statistic, quantity.name)
    with contextlib.suppress(TypeError, ValueError):
        values = np.broadcast_to(np.array(entry, float), quantity.components).ravel()
        if np.isfinite(values).all():
            return values
    raise SpecError(
        f"{stats.locate([statistic, quantity.name])}: {statistic}.{quantity.name} is "
        f"{short_repr(entry)}. Give a finite number for each of its "
        f"{math.prod(quantity.components)} components."
    )
