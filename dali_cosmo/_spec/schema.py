"""The top-level keys of a spec, and what follows from them."""

from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal

import pydantic

from dali_cosmo._errors import SpecError, suggest
from dali_cosmo._spec import values
from dali_cosmo._spec.entries import Entry, with_time
from dali_cosmo._spec.fractions import Fraction
from dali_cosmo._spec.keys import UNITS, CommonKeys, FieldKeys, LabelKeys, Problems
from dali_cosmo._spec.paths import PLACEHOLDER
from dali_cosmo._spec.validation import Keys, Model
from dali_cosmo._spec.values import SPACE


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
    last: values.Count | None = None
    range: values.Bounds | None = None
    random: values.Count | None = None
    rows: values.Indices | None = None

    def problems(self) -> Problems:
        if len(self.model_fields_set) != 1:
            yield (), "needs exactly one of `first`, `last`, `range`, `random` and `rows`."


class FocusKeys(Model):
    field: str
    above: values.Number
    chance: values.Chance = 1.0


class StorageKeys(Model):
    endpoint: values.Endpoint | None = None
    region: Annotated[str, pydantic.Field(pattern=r"^[\w-]{1,64}$")] | None = None
    anonymous: pydantic.StrictBool = False


class Split(Model):
    files: values.Files | None = None
    match: values.Regex | None = None
    select: Select | None = None
    epoch_size: values.Count | None = None
    weights: values.Weights = None
    fraction: values.Fraction = None
    by: str | None = None
    identity: Literal["name", "order"] | None = None
    region: values.Region = pydantic.Field(default_factory=dict)

    def problems(self) -> Problems:
        if self.select:
            yield from _under(("select",), self.select)
        if self.fraction and (self.files or self.match):
            yield ("fraction",), "is carved from the top-level files. Drop `files` and `match`."
        if not self.fraction and self.by not in (None, "sample"):
            yield ("by",), f"{self.by!r} means nothing without `fraction`. Add one."
        if not self.fraction and self.identity:
            yield ("identity",), f"{self.identity!r} means nothing without `fraction`. Add one."


class Schema(Model):
    misplaced: ClassVar = {"batch_size": "is no key of a spec. Pass it to the loader."}

    files: values.Files | None = None
    storage: StorageKeys = StorageKeys()
    match: values.Regex | None = None
    join: values.Join = pydantic.Field(default_factory=dict)
    splits: dict[str, Split] = pydantic.Field(default_factory=dict)
    fields: Annotated[dict[str, FieldKeys], values.NotEmpty]
    labels: dict[str, LabelKeys] = pydantic.Field(default_factory=dict)
    region: values.Region = pydantic.Field(default_factory=dict)
    crop: values.Crop | None = None
    focus: FocusKeys | None = None
    frame_steps: values.FrameSteps | None = None
    tiles: Literal["centred", "cover"] = "centred"
    gaps: Literal["avoid", "ignore"] = "avoid"
    periodic: values.Periodic = ""
    symmetry: SymmetryKeys = SymmetryKeys()
    select: Select | None = None
    epoch_size: values.Count | None = None
    weights: values.Weights = None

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
    def sky_plane(self) -> str:
        """The axes in which `spin2` pairs turn. A third is the line of sight."""
        return self.space[:2]

    @property
    def timed_outputs(self) -> dict[Keys, CommonKeys]:
        return {
            (section, name): output
            for section in ("fields", "labels")
            for name, output in getattr(self, section).items()
            if output.is_timed
        }

    @property
    def is_timed(self) -> bool:
        return any(field.is_timed for field in self.fields.values())

    @property
    def has_windows(self) -> bool:
        return any(field.frames is not None for field in self.fields.values())

    @property
    def periodic_axes(self) -> str:
        return "".join(self.periodic)

    @property
    def periods(self) -> dict[str, int]:
        """The number of cells after which an axis repeats, where `periodic` gives it."""
        given = self.periodic if isinstance(self.periodic, dict) else {}
        return {axis: length for axis, length in given.items() if length}

    def crop_on(self, axis: str) -> int | None:
        crops = self.crop if isinstance(self.crop, dict) else dict.fromkeys(self.space, self.crop)
        return crops.get(axis)

    def delivers_time(self, output: CommonKeys) -> bool:
        """Whether it keeps its time axis. An index as `frames` or `region.t` drops it."""
        cells = self.region.get("t") if output.frames is None else output.frames
        return output.is_timed and not isinstance(cells, int)

    @property
    def fractions(self) -> dict[str, Fraction]:
        return {name: split.fraction for name, split in self.splits.items() if split.fraction}

    def of_fractions(self, key: Literal["by", "identity"]) -> set[str]:
        """The values that fractions give this key. What one gives holds for all."""
        return {getattr(self.splits[name], key) for name in self.fractions} - {None}

    @property
    def split_names(self) -> list[str]:
        implied = ["train"] if self.fractions or not self.splits else []
        return list(dict.fromkeys([*implied, *self.splits]))

    def split(self, name: str) -> Split:
        if name not in self.split_names:
            raise SpecError(f"split: the spec has no {name!r}. {suggest(name, self.split_names)}")
        return self.splits.get(name, Split())

    def for_split(self, name: str) -> "Schema":
        """The schema with the split's own region in place, on the axes that this names."""
        return self.model_copy(update={"region": self.region | self.split(name).region})

    def with_files(self, change: Callable[[str], str]) -> "Schema":
        return Schema.model_validate(with_files(self.model_dump(exclude_defaults=True), change))

    def as_joined(self) -> "Schema":
        """With each field's axes as its joined arrays have them."""
        fields = {name: self._as_joined(field) for name, field in self.fields.items()}
        return self.model_copy(update={"fields": fields})

    def _as_joined(self, field: FieldKeys) -> FieldKeys:
        axes = [self.joined_axes_of(field, entry) for entry in field.entries]
        if axes == field.dataset_axes:
            return field
        entries = [
            {"dataset": entry.path, "axes": own, "file": entry.file, "align": entry.align}
            | {"raw": entry.raw and entry.raw._asdict()}
            for entry, own in zip(field.entries, axes, strict=True)
        ]
        return field.model_copy(update={"dataset": entries, "layout": self.layout(field)})

    def joined_axes_of(self, output: CommonKeys, entry: Entry) -> str:
        axes = entry.axes or ""
        return with_time(axes) if self.gives_one_frame(output, entry) else axes

    def gives_one_frame(self, output: CommonKeys, entry: Entry) -> bool:
        """Whether a join in time takes a frame from each file, of a dataset that has no t."""
        if "t" not in self.join or output.frames is None or "t" in (entry.axes or ""):
            return False
        return isinstance(output, LabelKeys) or any(map(entry.varies_with, self.joined_by["t"]))

    def weights_of(self, split: str) -> tuple[str, Any]:
        """The key that gives a split its weights, and its value."""
        own = self.split(split).weights
        return ("weights", self.weights) if own is None else (f"splits.{split}.weights", own)

    def without_drawing(self) -> "Schema":
        """Without the keys that only steer training's draws, and so change no catalogue."""
        splits = {n: own.model_copy(update={"weights": None}) for n, own in self.splits.items()}
        return self.model_copy(update={"weights": None, "focus": None, "splits": splits})

    @property
    def joined_by(self) -> dict[str, list[str]]:
        """The captures of each axis in `join`. Several are the parts of a date."""
        return {axis: list(values.listed(own)) for axis, own in self.join.items()}

    @property
    def joined_captures(self) -> list[str]:
        return [capture for own in self.joined_by.values() for capture in own]

    @property
    def captures_used(self) -> dict[Keys, list[str]]:
        """The captures that each key uses. `file` is left out, as its braces may be literal."""
        used: dict[Keys, list[str]] = {
            ("fields", name, "dataset"): PLACEHOLDER.findall(" ".join(field.paths))
            for name, field in self.fields.items()
        }
        used |= {("join", axis): captures for axis, captures in self.joined_by.items()}
        for name, label in self.labels.items():
            captures = label.paths if label.capture else PLACEHOLDER.findall(" ".join(label.paths))
            used[("labels", name, *label.kinds)] = captures
            used["labels", name, "row"] = PLACEHOLDER.findall(str(label.row))
        for name, split in self.splits.items():
            if split.by and split.by not in (*UNITS, *self.labels):
                used["splits", name, "by"] = [split.by]
        return used

    def pad_of(self, field: FieldKeys) -> dict[str, int]:
        if isinstance(field.pad, dict):
            return dict.fromkeys(self.space, 0) | field.pad
        pads = field.pad if isinstance(field.pad, list) else [field.pad] * len(self.space)
        return dict(zip(self.space, pads, strict=False))

    def is_carved(self, name: str) -> bool:
        """Whether this split is a fraction of the top-level files, or what fractions leave."""
        return name in self.fractions or (name == "train" and bool(self.fractions))

    def layout(self, field: FieldKeys) -> str:
        if field.layout is not None:
            return field.layout
        is_joined = isinstance(field.dataset, list) and "c" not in field.joined_axes
        kept = "c" + "t" * self.delivers_time(field) + self.space
        first = "t" * ("t" in kept and not field.stores_time) + "c" * is_joined
        return first + "".join(axis for axis in field.joined_axes if axis in kept)

    def problems(self) -> Problems:
        for key in ("fields", "labels", "splits"):
            for name, output in getattr(self, key).items():
                yield from _under((key, name), output)
        yield from _under(("symmetry",), self.symmetry)
        if self.select:
            yield from _under(("select",), self.select)


def _under(keys: Keys, output: Model) -> Problems:
    return (((*keys, *inner), cause) for inner, cause in output.problems())


def with_files(keys: dict[str, Any], change: Callable[[str], str]) -> dict[str, Any]:
    """Change each entry of `files` and each `file`, in place."""
    for part in (keys, *keys.get("splits", {}).values()):
        if "files" in part:
            part["files"] = [change(entry) for entry in part["files"]]
    for part in (*keys["fields"].values(), *keys.get("labels", {}).values()):
        for holder in (part, *values.listed(part.get("dataset"))):
            if isinstance(holder, dict) and "file" in holder:
                holder["file"] = change(holder["file"])
    return keys
