"""The configurations of the CosmoFlow, Nyx, lightcone and DeepGalaxy loaders."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dali_cosmo._errors import SpecError, brief, suggest, warn
from dali_cosmo._formats.format import Format
from dali_cosmo._formats.formats import look_into
from dali_cosmo._formats.packing import Unpacking
from dali_cosmo._spec.paths import anchored, natural_order
from dali_cosmo._spec.spec import Spec
from dali_cosmo._spec.validation import plain
from dali_cosmo._spec.values import listed
from dali_cosmo._spec.yaml_file import YamlFile
from dali_cosmo._storage.listing import find_files

_Path = str | os.PathLike[str]
_AS_STORED = Unpacking(is_on=False)
_GALAXY_RATIOS = [0.25, 0.5, 0.75, 1, 1.25, 1.5]


def cosmoflow(yaml_file: _Path) -> Spec:
    """Field `x`, label `y`, and the splits of `splitIdx`, with no augmentation."""
    file = YamlFile(yaml_file, last_key_wins=True)
    root, is_empty = file.entry("sourceDir", "prj"), file.content.get("subDir", "") is None
    below = "" if is_empty else file.entry("subDir")
    folder = os.path.join(str(root), str(below).lstrip("/"))
    template = str(file.content.get("fnameTmpl") or "PeterA_2019_05_4parE-rec*.h5")
    file.entry("splitIdx", "train")
    splits: dict[str, list[int]] = {}
    for name, given in file.entry("splitIdx").items():
        numbers = listed(given if given is not None else [])
        if not all(type(number) is int for number in numbers):
            raise SpecError(
                f"{file.place(['splitIdx', name])}: splitIdx.{name} is {brief(given)}. List each "
                "file's number."
            )
        for other, taken in splits.items():
            if shared := sorted(set(numbers) & set(taken)):
                warn(f"{file.path}: the shards {shared} are in both {other} and {name}.")
        splits[name] = numbers
    return Spec(
        splits={
            name: {"files": [os.path.join(folder, template.replace("*", str(n))) for n in numbers]}
            for name, numbers in splits.items()
            if numbers
        },
        fields={"x": {"dataset": "3Dmap", "axes": "nxyzc"}},
        labels={"y": {"dataset": "unitPar"}},
    )


def nyx(
    yaml_file: _Path, config: str = "base", velocity_axes: str | Sequence[int] | None = None
) -> Spec:
    """Fields `inp` and `tar` under all 48 symmetries, in the splits `train` and `val`.

    `velocity_axes` names the array axis along which each of the channels 1, 2 and 3 points, as
    "xyz" or (0, 1, 2). Given that, velocities turn with the cube.

    The old modes are loader options: `lowmem` is the default, `inmem` and `synthetic` are
    `cache="ram"`, and `use_cache` is `cache=folder`.
    """
    file = YamlFile(yaml_file, last_key_wins=True)
    field = {"axes": "cxyz", "vectors": _velocity_channels(velocity_axes)}
    paths = [file.entry(config, key) for key in ("train_path", "val_path")]
    return Spec(
        splits={
            "train": {"files": paths[0], "epoch_size": file.entry(config, "Nsamples")},
            "val": {"files": paths[1], "epoch_size": file.entry(config, "Nsamples_val")},
        },
        fields={"inp": {"dataset": "Nbody", **field}, "tar": {"dataset": "Hydro", **field}},
        region=_nyx_region(file, config, paths),
        crop=file.entry(config, "data_size"),
        symmetry={"flip": "xyz", "permute": "xyz"},
    )


def _velocity_channels(velocity_axes: str | Sequence[int] | None) -> list[list[int]]:
    if velocity_axes is None:
        return []
    names = {"x": 0, "y": 1, "z": 2, "0": 0, "1": 1, "2": 2}
    axes = [names.get(str(axis).lower(), -1) for axis in velocity_axes]
    if sorted(axes) != [0, 1, 2]:
        raise SpecError(
            f"velocity_axes: {brief(velocity_axes)} does not name three axes. Write 'xyz' or 'zyx'."
        )
    return [[1 + axes.index(axis) for axis in range(3)]]


def _nyx_region(file: YamlFile, config: str, paths: list[str]) -> dict[str, list[int]] | None:
    """The old loader crops within the first `box_size` cells of each axis."""
    sizes = listed(file.content[config].get("box_size"))
    if sizes[0] == sizes[-1]:
        return {axis: [0, sizes[0]] for axis in "xyz"} if sizes[0] else None
    for path, size in zip(paths, sizes, strict=False):
        if os.path.exists(path):
            shape = look_into(path, lambda opened: opened.array("Nbody", _AS_STORED).shape, True)
            if set(shape[1:]) != {size}:
                raise SpecError(
                    f"{file.place([config, 'box_size'])}: box_size is {sizes}, but Nbody in {path} "
                    f"has shape {shape}. Splits share one region: give each file's size, or one."
                )
    return None


def lightcones(
    dir_name: _Path,
    num_image: int | None = None,
    field: str = "brightness_temp",
    idx: str | Sequence[int] = "range",
    num_redshift: int = 512,
    HII_DIM: int = 64,
    rescale: bool = True,
    drop_prob: float = 0,
    dim: int = 2,
    transform: bool = True,
    ranges_dict: Mapping[str, Mapping[int, Sequence[float]]] | None = None,
    startat: int = 0,
) -> Spec:
    """Field `image` and label `params`, from the one file `dir_name`."""
    if dim not in (2, 3):
        raise SpecError(f"dim: {dim!r} is not a number of dimensions. Use 2 or 3.")
    if not isinstance(idx, str):
        select: dict[str, Any] | None = {"rows": idx}
    elif idx in ("range", "random"):
        select = None if num_image is None else {"first" if idx == "range" else idx: num_image}
    else:
        raise SpecError(f"idx: {idx!r} is no way to choose. Use 'range', 'random' or a list.")
    ranges = plain(ranges_dict) if rescale and ranges_dict else {}
    for key in ranges.keys() - {"images", "params"}:
        raise SpecError(f"ranges_dict: unknown key {key!r}. {suggest(key, ['images', 'params'])}")
    sky = {"flip": "xy", "permute": "xy"} if dim == 3 else {"flip": "y"}
    return Spec(
        files=dir_name,
        fields={
            "image": {
                "dataset": field,
                "axes": "nxyz",
                "layout": "cxyz" if dim == 3 else "cyz",
                "normalize": _rescaling(ranges, "images", [-1, 1]),
            }
        },
        labels={
            "params": {
                "dataset": "params/values",
                "normalize": _rescaling(ranges, "params", [0, 1]),
                "dropout": drop_prob,
            }
        },
        region={
            "x": [0, HII_DIM] if dim == 3 else 0,
            "y": [0, HII_DIM],
            "z": [startat, startat + num_redshift],
        },
        symmetry=sky if transform else None,
        select=select,
    )


def _rescaling(ranges: dict[str, Any], key: str, to: list[int]) -> list[Any]:
    columns = ranges.get(key)
    if not columns:
        return []
    try:
        lows, highs = zip(*(columns[column] for column in range(len(columns))), strict=True)
    except (LookupError, TypeError, ValueError):
        raise SpecError(
            f"ranges_dict: {key} is {brief(columns)}. Write {{0: [lo, hi], 1: [lo, hi], ...}}."
        ) from None
    return [{"rescale": {"src": [lows, highs], "dst": to}}]


def deepgalaxy(
    h5fn: _Path,
    dset_name_pattern: str,
    camera_pos: int | str | Sequence[int] = "*",
    t_lim: Sequence[float] | None = None,
) -> Spec:
    """Field `image`, and labels `time`, `size`, `mass` and `camera`. It opens the file."""
    cameras = listed(plain(camera_pos))
    if cameras != ["*"] and not (cameras and all(str(each).isdecimal() for each in cameras)):
        raise SpecError(f"camera_pos: {brief(camera_pos)} is not a number, a list of them or '*'.")
    camera = r"\d+" if cameras == ["*"] else "|".join(f"{int(each):02d}" for each in cameras)
    path = next(iter(find_files([anchored(os.fspath(h5fn), os.getcwd())])))
    groups, is_uint8 = look_into(
        path, lambda file: _galaxies(file, dset_name_pattern, camera), True
    )
    group = "s_{size}_m_{mass}"
    return Spec(
        files=h5fn,
        match=rf"(?=(?:{'|'.join(map(re.escape, groups))})/)"
        rf"s_(?P<size>[^_/]+)_m_(?P<mass>[^_/]+)/images_camera_(?P<camera>{camera})",
        fields={
            "image": {
                "dataset": group + "/images_camera_{camera}",
                "axes": "nxyc",
                "normalize": [{"scale": 1 / 255}] if is_uint8 else [],
            }
        },
        labels={
            "time": {
                "dataset": group + "/t_myr_camera_{camera}",
                "keep": None if t_lim is None else sorted(t_lim),
                "bin": {"width": 5, "origin": "group_min"},
            },
            "size": {"capture": "size", "classes": _GALAXY_RATIOS},
            "mass": {"capture": "mass", "classes": _GALAXY_RATIOS},
            "camera": {"capture": "camera"},
        },
    )


def _galaxies(file: Format, pattern: str, camera: str) -> tuple[list[str], bool]:
    """The groups whose names begin with a match of `pattern`, and whether images are uint8."""
    names = [name for name in file.paths(0) if re.fullmatch(r"s_[^_]+_m_[^_]+", name)]
    try:
        groups = sorted(filter(re.compile(pattern).match, names), key=natural_order)
    except re.error as error:
        raise SpecError(
            f"dset_name_pattern: {pattern!r} is no regular expression: {error}."
        ) from None
    if not groups:
        raise SpecError(
            f"dset_name_pattern: {pattern!r} matches no group. {suggest(pattern, names)}"
        )
    images = re.compile(f"({'|'.join(map(re.escape, groups))})/images_camera_({camera})")
    found = {
        (hit[2], file.array(hit[0], _AS_STORED).dtype == np.uint8)
        for hit in filter(None, map(images.fullmatch, file.paths(1)))
    }
    absent = set(camera.split("|")) - {number for number, _ in found} - {r"\d+"}
    if absent or not found:
        raise SpecError(f"camera_pos: {file.path} has no images for camera {sorted(absent)}.")
    if len({is_uint8 for _, is_uint8 in found}) > 1:
        raise SpecError(
            f"dset_name_pattern: {pattern!r} takes both uint8 and float images from "
            f"{file.path}, and only uint8 is divided by 255. Load each kind on its own."
        )
    return groups, found.pop()[1]
