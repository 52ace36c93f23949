"""The keys of a spec, and every check that needs no file."""

import re
from collections.abc import Iterator
from typing import Annotated, Literal

import pydantic

from dali_cosmo._errors import SpecError, suggest
from dali_cosmo._spec import values
from dali_cosmo._spec.steps import Step, parse_step
from dali_cosmo._spec.validation import Keys, Model
from dali_cosmo._spec.values import SPACE, listed

RESERVED = ("index", "valid", "origin", "symmetry")
PLACEHOLDER = re.compile(r"\{(\w+)\}")

# Those that DALI hands to both PyTorch and TensorFlow.
Dtype = Literal["float32", "float16", "uint8", "int8", "int16", "int32", "int64"]
Problems = Iterator[tuple[Keys, str]]


class Normalized(Model):
    normalize: values.Steps = pydantic.Field(default_factory=list)

    @property
    def steps(self) -> list[Step]:
        return [parse_step(entry) for entry in self.normalize]

    def _integer_problems(self, dtype: str | None) -> Problems:
        if dtype and "int" in dtype and self.normalize:
            yield ("dtype",), f"{dtype} cannot hold normalised values. Drop `normalize` or `dtype`."


class FieldKeys(Normalized):
    dataset: values.InnerPaths
    axes: values.StoredAxes
    layout: values.DeliveredAxes | None = None
    channels: values.Indices | None = None
    vectors: values.Vectors = pydantic.Field(default_factory=list)
    pseudovectors: values.Vectors = pydantic.Field(default_factory=list)
    dtype: Dtype = "float32"

    @property
    def space(self) -> str:
        return "".join(axis for axis in SPACE if axis in self.axes)

    @property
    def paths(self) -> list[str]:
        return list(listed(self.dataset))

    def problems(self) -> Problems:
        yield from self._integer_problems(self.dtype)
        if not self.space:
            yield ("axes",), f"{self.axes!r} has no x, y or z. Small values belong under `labels`."
        components = [channel for vector in self.vectors + self.pseudovectors for channel in vector]
        key = "vectors" if self.vectors else "pseudovectors"
        if len(set(components)) < len(components):
            yield (key,), f"a channel stands twice in {components}. Each has one direction."
        if components and "int" in self.dtype:
            yield (key,), f"an {self.dtype} mask is never negated. Use a float `dtype`."


class Bin(Model):
    width: Annotated[pydantic.StrictFloat, pydantic.Field(gt=0, allow_inf_nan=False)]
    origin: values.BinOrigin = 0.0


class LabelKeys(Normalized):
    dataset: values.InnerPaths | None = None
    attribute: values.InnerPaths | None = None
    capture: values.InnerPaths | None = None
    keep: list[values.Number] | None = None
    bin: Bin | None = None
    classes: (
        Annotated[list[values.Number], values.NotEmpty, values.Listed, values.Distinct] | None
    ) = None
    dtype: Dtype | None = None
    dropout: Annotated[pydantic.StrictFloat, pydantic.Field(ge=0, le=1)] = 0.0

    @property
    def kinds(self) -> list[str]:
        return [kind for kind in ("dataset", "attribute", "capture") if getattr(self, kind)]

    @property
    def source(self) -> str | list[str]:
        return self.dataset or self.attribute or self.capture or []

    def problems(self) -> Problems:
        yield from self._integer_problems(self.dtype)
        if len(self.kinds) != 1:
            found = " and ".join(self.kinds) or "none"
            yield (), f"needs one of `dataset`, `attribute` and `capture`, but has {found}."
        if self.keep is not None and (len(self.keep) != 2 or self.keep[0] > self.keep[1]):
            yield ("keep",), f"{self.keep} is not a range. Write [lo, hi], the lower first."
        if self.bin and self.classes:
            yield ("bin",), "`bin` and `classes` both make class numbers. Keep one."


class SymmetryKeys(Model):
    flip: values.AxisSet = ""
    permute: values.AxisSet = ""
    proper: bool = False

    def problems(self) -> Problems:
        if len(self.permute) == 1:
            yield (
                ("permute",),
                f"{self.permute!r} has nothing to swap with. Name two or three axes.",
            )


class Select(Model):
    first: values.Count | None = None
    random: values.Count | None = None
    rows: values.Indices | None = None

    def problems(self) -> Problems:
        if len(self.model_fields_set) != 1:
            yield (), "needs exactly one of `first`, `random` and `rows`."


class Split(Model):
    files: values.Files | None = None
    match: values.Regex | None = None
    select: Select | None = None
    epoch_size: values.Count | None = None
    fraction: Annotated[pydantic.StrictFloat, pydantic.Field(gt=0, lt=1)] | None = None
    by: Literal["sample", "group", "file"] = "sample"

    def problems(self) -> Problems:
        if self.select:
            yield from _under(("select",), self.select)
        if self.fraction and (self.files or self.match):
            yield ("fraction",), "is carved from the top-level files. Drop `files` and `match`."
        if not self.fraction and self.by != "sample":
            yield ("by",), f"{self.by!r} means nothing without `fraction`. Add one."


class Schema(Model):
    files: values.Files | None = None
    match: values.Regex | None = None
    splits: dict[str, Split] = pydantic.Field(default_factory=dict)
    fields: Annotated[dict[str, FieldKeys], values.NotEmpty]
    labels: dict[str, LabelKeys] = pydantic.Field(default_factory=dict)
    region: Annotated[dict[values.SpaceAxis, values.RegionCells], values.PerAxis] = pydantic.Field(
        default_factory=dict
    )
    crop: values.Crop | None = None
    periodic: values.AxisSet = ""
    symmetry: SymmetryKeys = SymmetryKeys()
    select: Select | None = None
    epoch_size: values.Count | None = None

    @property
    def stored_space(self) -> str:
        return next(iter(self.fields.values())).space

    @property
    def space(self) -> str:
        """The spatial axes that are delivered, in x, y, z order."""
        return "".join(a for a in self.stored_space if not isinstance(self.region.get(a), int))

    @property
    def fractions(self) -> dict[str, float]:
        return {name: split.fraction for name, split in self.splits.items() if split.fraction}

    @property
    def split_names(self) -> list[str]:
        implied = ["train"] if self.fractions or not self.splits else []
        return list(dict.fromkeys([*implied, *self.splits]))

    def split(self, name: str) -> Split:
        if name not in self.split_names:
            raise SpecError(f"split: the spec has no {name!r}. {suggest(name, self.split_names)}")
        return self.splits.get(name, Split())

    def is_carved(self, name: str) -> bool:
        """Whether this split is a fraction of the top-level files, or what fractions leave."""
        return name in self.fractions or (name == "train" and bool(self.fractions))

    def layout(self, field: FieldKeys) -> str:
        if field.layout is not None:
            return field.layout
        joined = isinstance(field.dataset, list) and "c" not in field.axes
        return "c" * joined + "".join(axis for axis in field.axes if axis in "c" + self.space)

    def problems(self) -> Problems:
        for key in ("fields", "labels", "splits"):
            for name, part in getattr(self, key).items():
                yield from _under((key, name), part)
        yield from _under(("symmetry",), self.symmetry)
        if self.select:
            yield from _under(("select",), self.select)
        yield from self._name_problems()
        yield from self._axis_problems()
        yield from self._field_problems()
        yield from self._split_problems()

    def _name_problems(self) -> Problems:
        for key in ("fields", "labels"):
            for name in getattr(self, key):
                if name in RESERVED:
                    yield (key, name), f"the names {', '.join(RESERVED)} are reserved. Rename it."
        for name in self.labels.keys() & self.fields.keys():
            yield ("labels", name), "a field has the same name. Rename one."

    def _axis_problems(self) -> Problems:
        named: dict[Keys, str] = {
            ("crop",): "".join(self.crop) if isinstance(self.crop, dict) else "",
            ("periodic",): self.periodic,
            ("symmetry", "flip"): self.symmetry.flip,
            ("symmetry", "permute"): self.symmetry.permute,
        }
        for axis in self.region.keys() - set(self.stored_space):
            yield ("region", axis), f"the fields have only the axes {self.stored_space}. Drop it."
        if not self.space:
            yield ("region",), "drops every spatial axis. Give one a [start, stop]."
        for keys, axes in named.items():
            for axis in sorted(set(axes) - set(self.space)):
                yield keys, f"{axis} is not among the delivered axes, {self.space}. Drop it."

    def _field_problems(self) -> Problems:
        first_name, first = next(iter(self.fields.items()))
        for name, field in self.fields.items():
            if set(field.axes) - {"c"} != set(first.axes) - {"c"}:
                cause = f"{field.axes!r} differs from {first.axes!r} of {first_name!r}."
                yield ("fields", name, "axes"), f"{cause} Give all fields the same axes but for c."
            if set(self.layout(field)) - {"c"} != set(self.space):
                cause = f"{field.layout!r} must hold the delivered axes {self.space}"
                yield ("fields", name, "layout"), f"{cause}, and may hold c."
            for key in ("vectors", "pseudovectors"):
                for vector in getattr(field, key):
                    if len(vector) not in (len(self.space), len(self.stored_space)):
                        cause = f"{vector} needs one channel for each of the axes {self.space}."
                        yield ("fields", name, key), cause

    def _split_problems(self) -> Problems:
        if sum(self.fractions.values()) > 1 - 1e-9:
            yield ("splits",), f"the fractions {self.fractions} leave nothing for train. Lower one."
        if "train" in self.fractions:
            yield ("splits", "train", "fraction"), "train is what the others leave. Drop this key."
        if len({self.splits[name].by for name in self.fractions}) > 1:
            yield ("splits",), "fractions differ in `by`, so they could overlap. Use one kind."
        for name in self.split_names:
            split = self.split(name)
            if self.is_carved(name) and (split.files or split.match):
                yield ("splits", name), "is what the fractions leave. Move its files to the top."
            if not (split.files or self.files):
                keys = ("splits", name) if self.splits and not self.is_carved(name) else ()
                yield (*keys, "files"), "this key is required. Name the HDF5 files."
            yield from self._capture_problems(split.match or self.match)

    def _capture_problems(self, match: str | None) -> Problems:
        known = list(re.compile(match or "").groupindex)
        used: dict[Keys, list[str]] = {
            ("fields", name, "dataset"): PLACEHOLDER.findall(" ".join(field.paths))
            for name, field in self.fields.items()
        }
        for name, label in self.labels.items():
            sources = listed(label.source)
            captures = sources if label.capture else PLACEHOLDER.findall(" ".join(sources))
            used[("labels", name, *label.kinds)] = captures
        for keys, names in used.items():
            for name in sorted(set(names) - set(known)):
                yield keys, f"`match` has no capture (?P<{name}>...). {suggest(name, known)}"
        if match and not any(used[("fields", name, "dataset")] for name in self.fields):
            cause = "no field's `dataset` uses a capture, so every match would be the same data."
            yield ("match",), f"{cause} Write (?P<name>...) here and {{name}} there."


def _under(keys: Keys, part: Model) -> Problems:
    return (((*keys, *inner), cause) for inner, cause in part.problems())
