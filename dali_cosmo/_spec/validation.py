"""Runs a pydantic model over what a user wrote, and words its complaints."""

import itertools
import os
import typing
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, TypeVar

import numpy as np
import pydantic

from dali_cosmo._errors import SpecError, brief, suggest
from dali_cosmo._spec.yaml_file import MAX_DEPTH

Keys = tuple[Any, ...]
_MOST_LISTED = 2**25
Locator = Callable[[Sequence[Any]], str]


class Model(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid", frozen=True)
    misplaced: ClassVar[Mapping[str, str]] = {}  # keys that users may try, and what to do instead

    @pydantic.model_validator(mode="before")
    @classmethod
    def _none_means_default(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return {} if given is None else given
        return {k: v for k, v in given.items() if v is not None or k not in cls.model_fields}

    def problems(self) -> Iterator[tuple[Keys, str]]:
        """Yield conflicts between well-formed keys. A check may assume that earlier ones passed."""
        return iter(())


SomeModel = TypeVar("SomeModel", bound=Model)


def _is_immense(value: Any) -> bool:
    if isinstance(value, range):
        return bool(value[_MOST_LISTED:])
    return isinstance(value, np.ndarray) and value.size > _MOST_LISTED


def plain(value: Any, depth: int = 0) -> Any:
    """`value` in the types that YAML has: paths as text, tuples and arrays as lists.

    An array of weights is left alone, since it may hold millions of numbers.
    """
    if depth > MAX_DEPTH:
        raise SpecError(f"The spec is nested beyond the limit of {MAX_DEPTH} levels.")
    if _is_immense(value):  # a range or a broadcast array costs nothing until it is a list
        raise SpecError(f"{brief(value)} has over {_MOST_LISTED:,} values, too many for a spec.")
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return {
            key: item if key == "weights" and hasattr(item, "shape") else plain(item, depth + 1)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple | range):
        return [plain(item, depth + 1) for item in value]
    return value


def validate(
    model: type[SomeModel],
    given: Any,
    locate: Locator | None = None,
    folder: str = "",
    conflicts: Callable[[SomeModel], Iterable[tuple[Keys, str]]] = lambda _: (),
) -> SomeModel:
    """Files that hold a step's numbers are looked for in `folder`."""
    try:
        result = model.model_validate(plain(given), context={"folder": folder})
    except pydantic.ValidationError as failure:
        errors = sorted(failure.errors(), key=lambda error: error["type"] != "extra_forbidden")
        # A misspelt key also shows as a missing one; the misspelling comes first, and is enough.
        problems = [_describe(model, errors[0])]
    else:
        problems = list(itertools.islice(itertools.chain(result.problems(), conflicts(result)), 1))
    if problems:
        keys, cause = problems[0]
        place = [locate(keys)] if locate else []
        raise SpecError(": ".join(filter(None, [*place, ".".join(map(str, keys)), cause])))
    return result


def _describe(model: type[Model], error: Any) -> tuple[Keys, str]:
    keys = tuple(key for key in error["loc"] if key != "[key]")
    if error["type"] == "extra_forbidden" and len(keys) == 1 and keys[0] in model.misplaced:
        return keys, model.misplaced[keys[0]]
    if error["type"] == "extra_forbidden":
        return keys, f"unknown key. {suggest(keys[-1], _keys_beside(model, keys))}"
    if error["type"] == "missing":
        return keys, "this key is required. Add it."
    if error["type"] == "value_error":
        return keys, str(error["ctx"]["error"])
    expected = error["msg"].removeprefix("Input ")
    if error["type"] in ("model_type", "dict_type"):
        expected = "should be a mapping, {key: value}"
    return keys, f"{expected[0].lower()}{expected[1:]}, but is {brief(error['input'])}."


def _keys_beside(model: type[Model], keys: Keys) -> list[str]:
    annotation: Any = model
    for key in keys[:-1]:
        if typing.get_origin(annotation) is dict:
            annotation = typing.get_args(annotation)[1]
            continue
        annotation = annotation.model_fields[key].annotation
        if type(None) in typing.get_args(annotation):
            annotation = typing.get_args(annotation)[0]
    return list(annotation.model_fields)
