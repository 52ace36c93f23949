"""Makes a spec from the arguments of DeepGalaxy's loader.

Its file has an HDF5 group for each simulated merger, named after the two galaxies' ratios of size
and mass. A group has a film and its times for each camera:

    s_0.5_m_1.25/images_camera_03
    s_0.5_m_1.25/t_myr_camera_03
"""

import os
import re
from collections.abc import Sequence

import numpy as np

from dali_cosmo._errors import SpecError, short_repr, suggest
from dali_cosmo._formats.format import Format
from dali_cosmo._formats.packing import UnpackOptions
from dali_cosmo._formats.registry import use_file
from dali_cosmo._spec.paths import anchor_path, natural_sort_key
from dali_cosmo._spec.schema import StorageKeys
from dali_cosmo._spec.spec import Spec
from dali_cosmo._spec.validation import to_plain_types
from dali_cosmo._spec.values import as_list
from dali_cosmo._storage.listing import find_files

_RATIO_CLASSES = [0.25, 0.5, 0.75, 1, 1.25, 1.5]
_TIME_BIN_MYR = 5
_MERGER_NAME = re.compile(r"s_[^_]+_m_[^_]+")


def deepgalaxy(
    h5fn: str | os.PathLike[str],
    dset_name_pattern: str,
    camera_pos: int | str | Sequence[int] = "*",
    t_lim: Sequence[float] | None = None,
) -> Spec:
    """Make the spec for a DeepGalaxy file, from the old loader's arguments under their names.

    It has the field `image`, and the labels `time`, `size`, `mass` and `camera`. The file is opened
    to find the groups whose names begin with a match of `dset_name_pattern`.
    """
    cameras = _parse_cameras(camera_pos)

    def read_contents(file: Format) -> tuple[list[str], bool]:
        groups = _find_groups(file, dset_name_pattern)
        return groups, _are_images_uint8(file, groups, cameras, dset_name_pattern)

    entry = anchor_path(os.fspath(h5fn), os.getcwd())
    path = next(iter(find_files([entry], StorageKeys())))
    groups, is_uint8 = use_file(path, read_contents, must_have_paths=True)
    # The lookahead keeps to the chosen groups, and the rest captures the numbers in the path.
    match = (
        rf"(?=(?:{_any_of(groups)})/)"
        rf"s_(?P<size>[^_/]+)_m_(?P<mass>[^_/]+)/images_camera_(?P<camera>{_camera_regex(cameras)})"
    )
    return Spec(
        files=h5fn,
        match=match,
        fields={
            "image": {
                "dataset": "s_{size}_m_{mass}/images_camera_{camera}",
                "axes": "nxyc",
                "normalize": [{"scale": 1 / 255}] if is_uint8 else [],
            }
        },
        labels={
            "time": {
                "dataset": "s_{size}_m_{mass}/t_myr_camera_{camera}",
                "keep": None if t_lim is None else sorted(t_lim),
                "bin": {"width": _TIME_BIN_MYR, "origin": "group_min"},
            },
            "size": {"capture": "size", "classes": _RATIO_CLASSES},
            "mass": {"capture": "mass", "classes": _RATIO_CLASSES},
            "camera": {"capture": "camera"},
        },
    )


def _parse_cameras(camera_pos: int | str | Sequence[int]) -> list[str] | None:
    """The cameras' numbers as the file writes them, such as "03". None stands for all."""
    cameras = as_list(to_plain_types(camera_pos))
    if cameras == ["*"]:
        return None
    if not cameras or not all(str(camera).isdecimal() for camera in cameras):
        raise SpecError(
            f"camera_pos: {short_repr(camera_pos)} is not a number, a list of them or '*'."
        )
    return [f"{int(camera):02d}" for camera in cameras]


def _camera_regex(cameras: list[str] | None) -> str:
    return r"\d+" if cameras is None else _any_of(cameras)


def _any_of(texts: list[str]) -> str:
    """A regular expression that matches each of the texts."""
    return "|".join(re.escape(text) for text in texts)


def _find_groups(file: Format, pattern: str) -> list[str]:
    """The mergers' groups whose names begin with a match of `pattern`."""
    names = [name for name in file.list_paths(0) if _MERGER_NAME.fullmatch(name)]
    try:
        regex = re.compile(pattern)
    except re.error as error:
        raise SpecError(
            f"dset_name_pattern: {pattern!r} is no regular expression: {error}."
        ) from None
    groups = [name for name in names if regex.match(name)]
    if not groups:
        raise SpecError(
            f"dset_name_pattern: {pattern!r} matches no group. {suggest(pattern, names)}"
        )
    return sorted(groups, key=natural_sort_key)


def _are_images_uint8(
    file: Format, groups: list[str], cameras: list[str] | None, pattern: str
) -> bool:
    """Whether the chosen images are uint8. Raises if only some are, or if a camera has none."""
    image_path = re.compile(
        f"(?:{_any_of(groups)})/images_camera_(?P<camera>{_camera_regex(cameras)})"
    )
    cameras_with_images = set()
    is_uint8_by_dataset = []
    for path in file.list_paths(1):
        match = image_path.fullmatch(path)
        if match:
            cameras_with_images.add(match["camera"])
            is_uint8_by_dataset.append(
                file.array(path, UnpackOptions(is_on=False)).dtype == np.uint8
            )

    missing_cameras = sorted(set(cameras or ()) - cameras_with_images)
    if missing_cameras or not cameras_with_images:
        raise SpecError(f"camera_pos: {file.path} has no images for camera {missing_cameras}.")
    if any(is_uint8_by_dataset) and not all(is_uint8_by_dataset):
        raise SpecError(
            f"dset_name_pattern: {pattern!r} takes both uint8 and float images from "
            f"{file.path}, and only uint8 is divided by 255. Load each kind on its own."
        )
    return all(is_uint8_by_dataset)
