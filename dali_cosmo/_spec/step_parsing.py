"""Parses the entries of `normalize`, such as `log` or `{scale: 2}`, into the steps of `steps.py`.

A step's numbers may be given as the path of a .npy file. They are copied into the spec as it is
checked, so that it cannot change later.
"""

import math
import os
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

import numpy as np
from pydantic import AfterValidator, ValidationInfo

from dali_cosmo._arrays import Array
from dali_cosmo._errors import short_repr, suggest
from dali_cosmo._spec import steps
from dali_cosmo._spec.paths import anchor_path, expand_path
from dali_cosmo._spec.steps import Step
from dali_cosmo._spec.values import Listed, as_list, is_index, is_number

_LARGEST_NPY_BYTES = 2**20


def parse_step(entry: object) -> Step:
    """Make the step that one entry of `normalize` names. Raises ValueError."""
    if isinstance(entry, dict) and "only" in entry:
        return _parse_only(entry)
    name = entry
    argument = None
    if isinstance(entry, dict) and len(entry) == 1:
        [(name, argument)] = entry.items()
    if not isinstance(name, str):
        raise ValueError(f"{short_repr(entry)} is not one step. Give each step its own list entry.")

    if name in _STEPS_WITHOUT_NUMBERS:
        if argument is not None:
            raise ValueError(
                f"{name} takes no numbers, but has {short_repr(argument)}. Write {name}."
            )
        return _STEPS_WITHOUT_NUMBERS[name]()
    if name not in _STEPS_WITH_NUMBERS:
        raise ValueError(f"{name!r} is not a step. {suggest(name, STEP_NAMES)}")
    syntax = _STEPS_WITH_NUMBERS[name]
    try:
        return syntax.parse(argument)
    except ValueError as error:
        raise ValueError(f"{name} {error}. Write {{{name}: {syntax.example}}}.") from None


def _parse_only(entry: dict[str, Any]) -> Step:
    example = "Write {only: [2], steps: [log10]}."
    if set(entry) != {"only", "steps"} or not entry["steps"]:
        raise ValueError(f"{short_repr(entry)} needs the keys only and steps. {example}")
    columns = as_list(entry["only"])
    if not columns or not all(map(is_index, columns)) or len(set(columns)) < len(columns):
        raise ValueError(
            f"only needs the numbers of delivered columns, from 0 and each once, but has "
            f"{short_repr(entry['only'])}. {example}"
        )
    inner_steps = []
    for inner_entry in as_list(entry["steps"]):
        step = parse_step(inner_entry)
        if isinstance(step, steps.Only | steps.DivideByMean):
            raise ValueError(f"{short_repr(inner_entry)} cannot stand inside only. Move it out.")
        if step.channels not in (1, len(columns)):
            raise ValueError(
                f"{short_repr(inner_entry)} has numbers for {step.channels} columns, but only "
                f"names {len(columns)}. Give one number, or one for each of those."
            )
        inner_steps.append(step)
    return steps.Only(columns, inner_steps)


# The steps that take numbers. Their errors go on from the step's name.


def _parse_scale(argument: Any) -> Step:
    [factor] = _parse_numbers(argument)
    if not factor.all():
        raise ValueError("by 0 would erase the data")
    return steps.Affine(gain=factor)


def _parse_shift(argument: Any) -> Step:
    [offset] = _parse_numbers(argument)
    return steps.Affine(offset=offset)


def _parse_standardize(argument: Any) -> Step:
    _require_keys(argument, "mean", "std")
    mean, std = _parse_numbers(argument["mean"], argument["std"])
    if (std <= 0).any():
        raise ValueError(f"needs a positive std, but has {short_repr(std.tolist())}")
    return steps.Affine(centre=mean, gain=1 / std)


def _parse_rescale(argument: Any) -> Step:
    _require_keys(argument, "src", "dst")
    if not _is_pair(argument["src"]) or not _is_pair(argument["dst"]):
        raise ValueError(f"needs two ends in each range, but has {short_repr(argument)}")
    low, high, new_low, new_high = _parse_numbers(*argument["src"], *argument["dst"])
    if (low >= high).any() or (new_low == new_high).any():
        raise ValueError(f"has an empty range in {short_repr(argument)}")
    return steps.Affine(centre=low, gain=(new_high - new_low) / (high - low), offset=new_low)


def _parse_clip(argument: Any) -> Step:
    if not _is_pair(argument):
        raise ValueError(f"needs two ends, but has {short_repr(argument)}")
    low, high = _parse_numbers(*argument, is_allowed=lambda number: not math.isnan(number))
    if (low > high).any():
        raise ValueError(f"has an empty range in {short_repr(argument)}")
    return steps.Clip(low, high)


def _parse_fill_nan(argument: Any) -> Step:
    [value] = _parse_numbers(argument)
    return steps.FillNan(value)


def _parse_yeo_johnson(argument: Any) -> Step:
    [power] = _parse_numbers(argument)
    return steps.YeoJohnson(power)


def _parse_numbers(
    *parameters: Any, is_allowed: Callable[[float], bool] = math.isfinite
) -> list[Array]:
    """Make an array of each parameter, which is one number or one for each channel."""
    arrays = []
    for parameter in parameters:
        numbers = _flatten(parameter)
        if not all(is_number(number) and is_allowed(number) for number in numbers):
            raise ValueError(f"needs finite numbers, but has {short_repr(parameter)}")
        if len(numbers) == 1:
            arrays.append(np.array(numbers[0], np.float64))
        else:
            arrays.append(np.array(numbers, np.float64))
    channel_counts = {array.size for array in arrays if array.size > 1}
    if len(channel_counts) > 1:
        raise ValueError(f"has lists of different lengths, {sorted(channel_counts)}")
    return arrays


def _flatten(value: Any) -> list[Any]:
    """Flatten nested lists, since statistics often come with shape (1, channels, 1, 1).

    An empty list counts as an item, so that it is refused as no number.
    """
    if not isinstance(value, list) or not value:
        return [value]
    items = []
    for inner_value in value:
        items += _flatten(inner_value)
    return items


def _require_keys(argument: Any, *keys: str) -> None:
    if not isinstance(argument, dict) or set(argument) != set(keys):
        raise ValueError(f"needs the keys {' and '.join(keys)}, but has {short_repr(argument)}")


def _is_pair(value: Any) -> bool:
    return isinstance(value, list) and len(value) == 2


class _Syntax(NamedTuple):
    """How to read a step's argument, and how a message shows it."""

    parse: Callable[[Any], Step]
    example: str


_STEPS_WITHOUT_NUMBERS: dict[str, Callable[[], Step]] = {
    "log": steps.Log,
    "log10": steps.Log10,
    "log1p": steps.Log1p,
    "asinh": steps.Asinh,
    "symlog": steps.Symlog,
    "divide_by_mean": steps.DivideByMean,
}
_STEPS_WITH_NUMBERS = {
    "scale": _Syntax(_parse_scale, "k"),
    "shift": _Syntax(_parse_shift, "a"),
    "standardize": _Syntax(_parse_standardize, "{mean: m, std: s}"),
    "rescale": _Syntax(
        _parse_rescale, "{src: [lo, hi], dst: [lo, hi]}, where lo and hi may be lists"
    ),
    "clip": _Syntax(_parse_clip, "[lo, hi], where either may be .inf or -.inf"),
    "fill_nan": _Syntax(_parse_fill_nan, "value"),
    "yeo_johnson": _Syntax(_parse_yeo_johnson, "lambda"),
}
STEP_NAMES = (*_STEPS_WITHOUT_NUMBERS, *_STEPS_WITH_NUMBERS)


# Numbers from .npy files


def _inline_npy_files(value: Any, folder: str) -> Any:
    """Copy an entry, with each .npy path in it replaced by that file's numbers."""
    if isinstance(value, dict):
        return {key: _inline_npy_files(item, folder) for key, item in value.items()}
    if isinstance(value, list):
        return [_inline_npy_files(item, folder) for item in value]
    if isinstance(value, str) and value.lower().endswith(".npy"):
        return _read_npy(expand_path(anchor_path(value, folder)))
    return value


def _read_npy(path: str) -> Any:
    """Read a small array, as a number or as nested lists."""
    if not os.path.isfile(path):
        raise ValueError(f"{path}: no such file.")
    if os.path.getsize(path) > _LARGEST_NPY_BYTES:
        raise ValueError(f"{path} is over 1 MiB, but a step takes one number for each channel.")
    try:
        with open(path, "rb") as file:
            numbers = np.lib.format.read_array(file)
            has_more = bool(file.read(1))
    except Exception as error:  # NumPy's parser raises many kinds
        raise ValueError(f"{path} cannot be read as a .npy file: {error}") from None
    if has_more:
        raise ValueError(f"{path} holds more than one array. Save each in a file of its own.")
    return numbers.squeeze().tolist()


# The type of the key


def _check_entry(entry: Any, info: ValidationInfo) -> Any:
    """Check that an entry parses. The spec keeps it as plain data, with its files inlined."""
    context = info.context or {}
    entry = _inline_npy_files(entry, context.get("folder", ""))
    try:
        parse_step(entry)
    except OverflowError:
        raise ValueError(f"{short_repr(entry)} holds a number too large for a float.") from None
    return entry


_StepEntry = Annotated[Any, AfterValidator(_check_entry)]
Steps = Annotated[list[_StepEntry], Listed]
