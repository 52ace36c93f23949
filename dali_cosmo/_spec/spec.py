"""The public `Spec`."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NoReturn, TypeAlias

import numpy as np
from numpy.typing import NDArray

from dali_cosmo._arrays import as_numpy
from dali_cosmo._errors import SpecError, brief, suggest
from dali_cosmo._machine import absolute
from dali_cosmo._spec.parts import FieldKeys, LabelKeys
from dali_cosmo._spec.paths import anchored
from dali_cosmo._spec.schema import Schema
from dali_cosmo._spec.validation import Locator, validate
from dali_cosmo._spec.values import listed
from dali_cosmo._spec.yaml_file import YamlFile, to_yaml


class Spec:
    """An immutable description of samples: where they are stored and how they are delivered."""

    __module__ = "dali_cosmo"
    _schema: Schema

    def __init__(self, /, **keys: Any) -> None:
        self._adopt(keys, os.getcwd())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Spec":
        """Read a YAML file. Its `files` are relative to the folder that holds it."""
        file = YamlFile(os.path.expanduser(path))
        spec = cls.__new__(cls)
        spec._adopt(file.content, os.path.dirname(absolute(file.path)), file.place)
        return spec

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a YAML file. Files beside or below it are named relative to it."""
        target = Path(absolute(os.path.expanduser(path)))

        def shortened(entry: str) -> str:
            short = entry.removeprefix(f"{target.parent}/")
            return short if anchored(short, str(target.parent)) == entry else entry

        target.write_text(to_yaml(_with_files(self._keys(), shortened)), encoding="utf-8")

    def replace(self, /, **keys: Any) -> "Spec":
        """A copy with these top-level keys replaced. None removes a key."""
        return Spec(**{**self._keys(), **keys})

    def invert(self, name: str, array: Any) -> NDArray[np.float64]:
        """Undo the normalisation of a field or label, for one sample or a batch."""
        parts: dict[str, FieldKeys | LabelKeys] = {**self._schema.fields, **self._schema.labels}
        if name not in parts:
            raise SpecError(f"invert: {name!r} is no field or label. {suggest(name, parts)}")
        part = parts[name]
        values = as_numpy(array).astype(np.float64)
        layout = self._schema.layout(part) if isinstance(part, FieldKeys) else "c"
        axis = layout.index("c") - len(layout) if "c" in layout else -1
        channels = max((step.channels for step in part.steps), default=1)
        if channels > 1:
            if values.ndim < -axis or values.shape[axis] != channels:
                raise SpecError(
                    f"invert: {name!r} has {channels} channels on axis {axis}, but the array has "
                    f"shape {values.shape}. Pass it in the layout in which it was delivered."
                )
            values = np.moveaxis(values, axis, -1)
        for step in reversed(part.steps):
            try:
                values = np.asarray(step.invert(values))
            except ValueError as error:
                raise SpecError(f"invert: {name!r}: {error}. Use `standardize`.") from None
        return np.moveaxis(values, -1, axis) if channels > 1 else values

    def _adopt(self, keys: Any, folder: str, locate: Locator | None = None) -> None:
        checked = validate(Schema, keys, locate).model_dump(exclude_defaults=True)
        schema = Schema.model_validate(_with_files(checked, lambda entry: anchored(entry, folder)))
        object.__setattr__(self, "_schema", schema)

    def _keys(self) -> dict[str, Any]:
        return self._schema.model_dump(exclude_defaults=True)

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError(f"A Spec is immutable. Use spec.replace({name}=...).")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Spec) and self._schema == other._schema

    def __hash__(self) -> int:
        return hash(frozenset(self._schema.fields))

    def __repr__(self) -> str:
        return f"Spec({', '.join(f'{key}={value!r}' for key, value in self._keys().items())})"


SpecLike: TypeAlias = Spec | str | os.PathLike[str] | Mapping[str, Any]


def as_spec(spec: SpecLike) -> Spec:
    if isinstance(spec, str | os.PathLike):
        return Spec.load(spec)
    if isinstance(spec, Mapping):
        return Spec(**{str(key): value for key, value in spec.items()})
    if not isinstance(spec, Spec):
        raise SpecError(f"Expected a Spec, a YAML file's path or a mapping, not {brief(spec)}.")
    return spec


def schema_of(spec: SpecLike) -> Schema:
    return as_spec(spec)._schema


def _with_files(keys: dict[str, Any], change: Callable[[str], str]) -> dict[str, Any]:
    for part in (keys, *keys.get("splits", {}).values()):
        if "files" in part:
            part["files"] = [change(entry) for entry in part["files"]]
    for part in (*keys["fields"].values(), *keys.get("labels", {}).values()):
        for holder in (part, *listed(part.get("dataset"))):
            if isinstance(holder, dict) and "file" in holder:
                holder["file"] = change(holder["file"])
    return keys
