"""Makes a spec from the arguments of the loader for 21 cm lightcones."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from dali_cosmo._errors import SpecError, short_repr, suggest
from dali_cosmo._spec.spec import Spec
from dali_cosmo._spec.validation import to_plain_types

_RANGE_KEYS = ["images", "params"]


def lightcones(
    dir_name: str | os.PathLike[str],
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
    """Make the spec for a file of lightcones, from the old loader's arguments under their names.

    It has the field `image` and the label `params`, both from the one file `dir_name`. The axes x
    and y lie in the sky, and z is the redshift. With `dim=2`, an image is the plane x = 0.
    """
    if dim not in (2, 3):
        raise SpecError(f"dim: {dim!r} is not a number of dimensions. Use 2 or 3.")
    select = _select_rows(idx, num_image)
    ranges = to_plain_types(ranges_dict) if rescale and ranges_dict else {}
    for key in ranges:
        if key not in _RANGE_KEYS:
            raise SpecError(f"ranges_dict: unknown key {key!r}. {suggest(key, _RANGE_KEYS)}")

    if dim == 3:
        x_region: int | list[int] = [0, HII_DIM]
        layout = "cxyz"
        sky_symmetry = {"flip": "xy", "permute": "xy"}
    else:
        x_region = 0
        layout = "cyz"
        sky_symmetry = {"flip": "y"}
    return Spec(
        files=dir_name,
        fields={
            "image": {
                "dataset": field,
                "axes": "nxyz",
                "layout": layout,
                "normalize": _rescale_steps(ranges, "images", target_range=[-1, 1]),
            }
        },
        labels={
            "params": {
                "dataset": "params/values",
                "normalize": _rescale_steps(ranges, "params", target_range=[0, 1]),
                "dropout": drop_prob,
            }
        },
        region={"x": x_region, "y": [0, HII_DIM], "z": [startat, startat + num_redshift]},
        symmetry=sky_symmetry if transform else None,
        select=select,
    )


def _select_rows(idx: str | Sequence[int], num_image: int | None) -> dict[str, Any] | None:
    """Make the spec's `select`. None takes every row."""
    if not isinstance(idx, str):
        return {"rows": idx}
    if idx not in ("range", "random"):
        raise SpecError(f"idx: {idx!r} is no way to choose. Use 'range', 'random' or a list.")
    if num_image is None:
        return None
    if idx == "range":
        return {"first": num_image}
    return {"random": num_image}


def _rescale_steps(ranges: dict[str, Any], key: str, target_range: list[int]) -> list[Any]:
    """Make the `normalize` steps that map each column's range in `ranges[key]` to the target."""
    range_by_column = ranges.get(key)
    if not range_by_column:
        return []
    try:
        in_column_order = [range_by_column[column] for column in range(len(range_by_column))]
        lows, highs = zip(*in_column_order, strict=True)
    except (LookupError, TypeError, ValueError):
        raise SpecError(
            f"ranges_dict: {key} is {short_repr(range_by_column)}. Write "
            "{0: [lo, hi], 1: [lo, hi], ...}."
        ) from None
    return [{"rescale": {"src": [lows, highs], "dst": target_range}}]
