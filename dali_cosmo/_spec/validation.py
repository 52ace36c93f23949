"""Checks what a user wrote against a pydantic model, and words the first fault as a SpecError.

A spec and a loader's options both go through `validate`. It first checks each key by itself, with
the key's type, and only then looks for conflicts between keys.
"""

import itertools
import os
import typing
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, TypeVar

import numpy as np
import pydantic

from dali_cosmo._errors import SpecError, short_repr, suggest
from dali_cosmo._spec.yaml_file import MAX_DEPTH

KeyPath = tuple[Any, ...]  # the way to a value, such as ("fields", "x", "axes")
Problem = tuple[KeyPath, str]  # the value at fault, and what is wrong with it
Problems = Iterator[Problem]
Locator = Callable[[Sequence[Any]], str]  # gives the file and line of some keys

_MOST_VALUES_IN_A_LIST = 2**25
_UNKNOWN_KEY = "extra_forbidden"  # pydantic's name for that error


class Model(pydantic.BaseModel):
    """An immutable set of keys. An unknown key is an error, and a value of None is the default."""

    model_config = pydantic.ConfigDict(extra="forbid", frozen=True)
    misplaced: ClassVar[Mapping[str, str]] = {}  # keys that users may try, and what to do instead
    keys_that_take_none: ClassVar[Collection[str]] = ()  # for these it is a value like any other

    @pydantic.model_validator(mode="before")
    @classmethod
    def _drop_none_values(cls, given: Any) -> Any:
        if given is None:
            return {}
        if not isinstance(given, dict):
            return given
        keys_with_default = cls.model_fields.keys() - cls.keys_that_take_none
        return {
            key: value
            for key, value in given.items()
            if value is not None or key not in keys_with_default  # an unknown key is still refused
        }

    def problems(self) -> Problems:
        """Yield conflicts between well-formed keys.

        Only the first is ever taken, so a check may assume that the earlier ones passed.
        """
        return iter(())


SomeModel = TypeVar("SomeModel", bound=Model)


def validate(
    model: type[SomeModel],
    given: Any,
    locate: Locator | None = None,
    folder: str = "",
    conflicts: Callable[[SomeModel], Iterable[Problem]] = lambda _: (),
) -> SomeModel:
    """Make a `model` of what the user has given, or raise a SpecError for its first problem.

    `conflicts` finds further problems, after the model's own. Files that hold a step's numbers are
    looked for in `folder`.
    """
    try:
        checked = model.model_validate(to_plain_types(given), context={"folder": folder})
    except pydantic.ValidationError as failure:
        problem = _describe_error(model, _pick_error(failure))
    else:
        conflict = next(itertools.chain(checked.problems(), conflicts(checked)), None)
        if conflict is None:
            return checked
        problem = conflict

    keys, cause = problem
    place = locate(keys) if locate else ""
    dotted_keys = ".".join(str(key) for key in keys)
    raise SpecError(": ".join(part for part in (place, dotted_keys, cause) if part))


def require_known_keys(mapping: Mapping[Any, Any], known_keys: Collection[str]) -> None:
    """Refuse an unknown key, in a validator for a mapping that has no model of its own."""
    for key in mapping:
        if key not in known_keys:
            raise ValueError(
                f"{short_repr(mapping)} has the unknown key {key!r}. {suggest(key, known_keys)}"
            )


def to_plain_types(value: Any, depth: int = 0) -> Any:
    """Copy `value` into the types that YAML has: paths become text, and tuples and arrays lists.

    An array of weights is left alone, since it may hold millions of numbers.
    """
    if depth > MAX_DEPTH:
        raise SpecError(f"The spec is nested beyond the limit of {MAX_DEPTH} levels.")
    if _is_too_long_for_a_list(value):
        raise SpecError(
            f"{short_repr(value)} has over {_MOST_VALUES_IN_A_LIST:,} values, too many for a spec."
        )
    if isinstance(value, np.ndarray | np.generic):
        if value.dtype.kind == "M":  # `tolist` makes integers of dates in nanoseconds
            value = np.datetime_as_string(np.asarray(value, "M8[s]"))
        return value.tolist()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, list | tuple | range):
        return [to_plain_types(item, depth + 1) for item in value]
    if isinstance(value, Mapping):
        mapping = {}
        for key, item in value.items():
            if key == "weights" and hasattr(item, "shape"):
                mapping[key] = item
            else:
                mapping[key] = to_plain_types(item, depth + 1)
        return mapping
    return value


def _is_too_long_for_a_list(value: Any) -> bool:
    """Whether it is a huge range or array, which may cost no memory until it is made a list."""
    if isinstance(value, range):
        return bool(value[_MOST_VALUES_IN_A_LIST:])  # `len` overflows for the longest
    return isinstance(value, np.ndarray) and value.size > _MOST_VALUES_IN_A_LIST


def _pick_error(failure: pydantic.ValidationError) -> Any:
    """Choose the error to report: an unknown key first, since a misspelt one is missing too."""
    errors = failure.errors()
    for error in errors:
        if error["type"] == _UNKNOWN_KEY:
            return error
    return errors[0]


def _describe_error(model: type[Model], error: Any) -> Problem:
    """Put one of pydantic's errors in our words."""
    keys = tuple(key for key in error["loc"] if key != "[key]")  # which marks a faulty dict key
    kind = error["type"]
    if kind == _UNKNOWN_KEY:
        if len(keys) == 1 and keys[0] in model.misplaced:
            return keys, model.misplaced[keys[0]]
        return keys, f"unknown key. {suggest(keys[-1], _list_keys_at(model, keys[:-1]))}"
    if kind == "missing":
        return keys, "this key is required. Add it."
    if kind == "value_error":  # from one of our validators
        return keys, str(error["ctx"]["error"])

    if kind in ("model_type", "dict_type"):
        expectation = "should be a mapping, {key: value}"
    else:
        expectation = error["msg"].removeprefix("Input ")
        expectation = expectation[0].lower() + expectation[1:]
    return keys, f"{expectation}, but is {short_repr(error['input'])}."


def _list_keys_at(model: type[Model], keys: KeyPath) -> list[str]:
    """The keys that are allowed in the nested model that `keys` lead to."""
    annotation: Any = model
    for key in keys:
        if typing.get_origin(annotation) is dict:  # then `key` is a name that the user chose
            _, annotation = typing.get_args(annotation)
            continue
        annotation = annotation.model_fields[key].annotation
        alternatives = typing.get_args(annotation)
        if type(None) in alternatives:  # it is `SomeModel | None`
            annotation = alternatives[0]
    return list(annotation.model_fields)
