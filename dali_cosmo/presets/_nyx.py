"""Makes a spec from the YAML configuration of the loader for Nyx's N-body and hydro cubes."""

import os
from collections.abc import Sequence

from dali_cosmo._errors import SpecError, short_repr
from dali_cosmo._formats.format import Format
from dali_cosmo._formats.packing import UnpackOptions
from dali_cosmo._formats.registry import use_file
from dali_cosmo._spec.spec import Spec
from dali_cosmo._spec.values import as_list
from dali_cosmo._spec.yaml_file import YamlFile
from dali_cosmo._storage.stores.local import LOCAL
from dali_cosmo._storage.stores.path import StorePath

_AXIS_BY_NAME = {"x": 0, "y": 1, "z": 2, "0": 0, "1": 1, "2": 2}
_FIRST_VELOCITY_CHANNEL = 1


def nyx(
    yaml_file: str | os.PathLike[str],
    config: str = "base",
    velocity_axes: str | Sequence[int] | None = None,
) -> Spec:
    """Make the spec for the section `config` of a Nyx configuration.

    It has the fields `inp` and `tar` under all 48 symmetries, in the splits `train` and `val`.

    `velocity_axes` names the array axis along which each of the channels 1, 2 and 3 points, as
    "xyz" or (0, 1, 2). Given that, a symmetry swaps and negates the velocities with the axes.

    The old modes are loader options: `lowmem` is the default, `inmem` and `synthetic` are
    `cache="ram"`, and `use_cache` is `cache=folder`.
    """
    file = YamlFile(yaml_file, last_key_wins=True)
    vectors = [] if velocity_axes is None else [_velocity_channels(velocity_axes)]
    train_path = file.require(config, "train_path")
    val_path = file.require(config, "val_path")
    return Spec(
        splits={
            "train": {"files": train_path, "epoch_size": file.require(config, "Nsamples")},
            "val": {"files": val_path, "epoch_size": file.require(config, "Nsamples_val")},
        },
        fields={
            "inp": {"dataset": "Nbody", "axes": "cxyz", "vectors": vectors},
            "tar": {"dataset": "Hydro", "axes": "cxyz", "vectors": vectors},
        },
        region=_region_from_box_size(file, config, [train_path, val_path]),
        crop=file.require(config, "data_size"),
        symmetry={"flip": "xyz", "permute": "xyz"},
    )


def _velocity_channels(velocity_axes: str | Sequence[int]) -> list[int]:
    """The channels that point along x, y and z, in that order."""
    axes = [_AXIS_BY_NAME.get(str(name).lower()) for name in velocity_axes]
    if len(axes) != 3 or set(axes) != {0, 1, 2}:
        raise SpecError(
            f"velocity_axes: {short_repr(velocity_axes)} does not name three axes. Write 'xyz' or "
            "'zyx'."
        )
    return [_FIRST_VELOCITY_CHANNEL + axes.index(axis) for axis in range(3)]


def _region_from_box_size(
    file: YamlFile, config: str, paths: list[str]
) -> dict[str, list[int]] | None:
    """Make the region in which the old loader crops: the first `box_size` cells of each axis.

    `box_size` may give a size for each of the two files. Splits share one region, so sizes that
    differ are accepted only as those of the whole cubes, which need no region.
    """
    sizes = as_list(file.content[config].get("box_size"))
    if sizes[0] == sizes[-1]:
        if not sizes[0]:
            return None
        return {axis: [0, sizes[0]] for axis in "xyz"}
    for path, size in zip(paths, sizes, strict=False):
        if not os.path.exists(path):
            continue
        shape = use_file(StorePath(LOCAL, path), _nbody_shape, must_have_paths=True)
        if set(shape[1:]) != {size}:
            raise SpecError(
                f"{file.locate([config, 'box_size'])}: box_size is {sizes}, but Nbody in {path} "
                f"has shape {shape}. Splits share one region: give each file's size, or one."
            )
    return None


def _nbody_shape(file: Format) -> tuple[int, ...]:
    return file.array("Nbody", UnpackOptions(is_on=False)).shape
