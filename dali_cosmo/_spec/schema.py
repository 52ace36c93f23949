"""The top-level keys of a spec, and the checks between keys, which need no file."""

import re
from typing import Annotated, Literal

import pydantic

from dali_cosmo._errors import SpecError, suggest
from dali_cosmo._spec import values
from dali_cosmo._spec.parts import RANKS, FieldKeys, LabelKeys, Part, Problems
from dali_cosmo._spec.validation import Keys, Model
from dali_cosmo._spec.values import SPACE

RESERVED = ("index", "valid", "origin", "symmetry")
PLACEHOLDER = re.compile(r"\{(\w+)\}")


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
    region: Annotated[dict[values.RegionAxis, values.Cells], values.PerAxis] = pydantic.Field(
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
    def directions(self) -> dict[int, str]:
        """The axes along which a vector's components point, by how many components it has."""
        return {len(axes): axes for axes in (self.space, self.stored_space, SPACE)}

    @property
    def timed_parts(self) -> dict[Keys, Part]:
        return {
            (section, name): part
            for section in ("fields", "labels")
            for name, part in getattr(self, section).items()
            if part.is_timed
        }

    @property
    def is_timed(self) -> bool:
        return any(field.is_timed for field in self.fields.values())

    @property
    def has_windows(self) -> bool:
        return any(field.frames is not None for field in self.fields.values())

    def delivers_time(self, part: Part) -> bool:
        """An index, as `frames` or as the region, drops the axis."""
        cells = self.region.get("t") if part.frames is None else part.frames
        return part.is_timed and not isinstance(cells, int)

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
        is_joined = isinstance(field.dataset, list) and "c" not in field.joined_axes
        kept = "c" + "t" * self.delivers_time(field) + self.space
        return "c" * is_joined + "".join(axis for axis in field.joined_axes if axis in kept)

    def problems(self) -> Problems:
        for key in ("fields", "labels", "splits"):
            for name, part in getattr(self, key).items():
                yield from _under((key, name), part)
        yield from _under(("symmetry",), self.symmetry)
        if self.select:
            yield from _under(("select",), self.select)
        yield from self._name_problems()
        yield from self._axis_problems()
        yield from self._time_problems()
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
        stored = "t" * self.is_timed + self.stored_space
        for axis in self.region.keys() - set(stored):
            yield ("region", axis), f"the fields have only the axes {stored}. Drop it."
        if not self.space:
            yield ("region",), "drops every spatial axis. Give one a [start, stop]."
        for keys, axes in named.items():
            for axis in sorted(set(axes) - set(self.space)):
                yield keys, f"{axis} is not among the delivered axes, {self.space}. Drop it."

    def _time_problems(self) -> Problems:
        timed = self.timed_parts
        cut = {keys: part.frames for keys, part in timed.items() if part.frames is not None}
        for keys in timed if not self.is_timed else ():
            yield (*keys, "axes"), "has t, but no field has. Give a field a time axis, or write c."
        for first, frames in list(cut.items())[:1]:
            other = f"{'.'.join(first)} has `frames: {frames}`"
            for keys in (keys for keys in timed if keys not in cut):
                cause = f"is missing, but {other}, so samples are windows in time."
                yield (*keys, "frames"), f"{cause} Give `frames` to all that have t, or to none."
            if isinstance(index := self.region.get("t"), int):
                yield ("region", "t"), f"{index} drops time, but {other}. Write [start, stop]."

    def _field_problems(self) -> Problems:
        first_name, first = next(iter(self.fields.items()))
        for name, field in self.fields.items():
            if field.space != first.space:
                cause = (
                    f"{field.joined_axes!r} differs from {first.joined_axes!r} of {first_name!r}."
                )
                yield ("fields", name, "axes"), f"{cause} Give all fields the same spatial axes."
            delivered = "t" * self.delivers_time(field) + self.space
            if set(self.layout(field)) - {"c"} != set(delivered):
                cause = f"{field.layout!r} must hold the delivered axes {delivered}"
                yield ("fields", name, "layout"), f"{cause}, and may hold c."
            for key, channels in field.marked:
                counts = sorted(count ** RANKS[key] for count in self.directions)
                if len(channels) not in counts:
                    needs = (
                        "is not D x D channels, row by row, for"
                        if key == "tensors"
                        else "needs one channel for each of"
                    )
                    cause = f"{channels} {needs} the axes {' or '.join(self.directions.values())}."
                    yield ("fields", name, key), f"{cause} List {' or '.join(map(str, counts))}."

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
            captures = label.paths if label.capture else PLACEHOLDER.findall(" ".join(label.paths))
            used[("labels", name, *label.kinds)] = captures
        for keys, names in used.items():
            for name in sorted(set(names) - set(known)):
                yield keys, f"`match` has no capture (?P<{name}>...). {suggest(name, known)}"
        if match and not any(used[("fields", name, "dataset")] for name in self.fields):
            cause = "no field's `dataset` uses a capture, so every match would be the same data."
            yield ("match",), f"{cause} Write (?P<name>...) here and {{name}} there."


def _under(keys: Keys, part: Model) -> Problems:
    return (((*keys, *inner), cause) for inner, cause in part.problems())
