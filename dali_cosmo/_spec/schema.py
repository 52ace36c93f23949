"""The top-level keys of a spec, as pydantic models, and the facts that follow from them.

The rest of the package works with a `Schema`. `Spec`'s docstring explains each key.
"""

from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal

import pydantic

from dali_cosmo._errors import SpecError, suggest
from dali_cosmo._spec import axis_types, source_types, values
from dali_cosmo._spec.entries import Entry, insert_time_axis
from dali_cosmo._spec.fractions import Fraction, ShareOrInterval
from dali_cosmo._spec.keys import SPLIT_UNITS, FieldKeys, LabelKeys, OutputKeys
from dali_cosmo._spec.paths import PLACEHOLDER
from dali_cosmo._spec.validation import KeyPath, Model, Problems
from dali_cosmo._spec.values import SPACE
from dali_cosmo._spec.weights import Weights

_FrameSteps = Annotated[list[values.Count], values.NotEmpty, values.Listed, values.Distinct]


class SymmetryKeys(Model):
    """The key `symmetry`: the axes that training may flip and permute."""

    flip: axis_types.AxisSet = ""
    permute: axis_types.AxisSet = ""
    proper: bool = False  # rotations only, and no mirror images

    def problems(self) -> Problems:
        if len(self.permute) == 1:
            cause = f"{self.permute!r} has nothing to swap with."
            yield ("permute",), f"{cause} Name two or three axes."


class Select(Model):
    """The key `select`: a subset of the samples, which is chosen in exactly one of these ways."""

    first: values.Count | None = None
    last: values.Count | None = None
    range: axis_types.Range | None = None
    random: values.Count | None = None
    rows: values.Indices | None = None
    exclude: Annotated[list[values.Index], values.Listed] | None = None

    def problems(self) -> Problems:
        if len(self.model_fields_set) != 1:
            ways = "`first`, `last`, `range`, `random`, `rows` and `exclude`"
            yield (), f"needs exactly one of {ways}."


class FocusKeys(Model):
    """The key `focus`: with this chance, a crop holds a cell of `field` that is above a value."""

    field: str
    above: values.Number
    chance: values.Chance = 1.0


class StorageKeys(Model):
    """The key `storage`: how to reach the buckets that the spec names."""

    endpoint: source_types.Endpoint | None = None
    region: Annotated[str, pydantic.Field(pattern=r"^[\w-]{1,64}$")] | None = None
    anonymous: pydantic.StrictBool = False


class Split(Model):
    """One entry of `splits`: either files of its own, or a part of the top-level ones."""

    files: source_types.Files | None = None
    match: source_types.Match | None = None
    select: Select | None = None
    epoch_size: values.Count | None = None
    weights: Weights = None
    fraction: ShareOrInterval = None
    where: dict[str, values.Bounds] = pydantic.Field(default_factory=dict)
    by: str | None = None
    identity: Literal["name", "order"] | None = None
    region: axis_types.Region = pydantic.Field(default_factory=dict)

    @property
    def has_own_samples(self) -> bool:
        """Whether it finds its samples by other keys than the top-level `files` and `match`."""
        return bool(self.files or self.match)

    def problems(self) -> Problems:
        if self.select:
            yield from _nested_problems(("select",), self.select)
        if self.fraction:
            if self.where:
                cause = "cannot stand beside `fraction`."
                yield ("where",), f"{cause} To take some of those samples, add a `select`."
            if self.has_own_samples:
                yield ("fraction",), "is taken from the top-level files. Drop `files` and `match`."
        else:
            if self.by not in (None, "sample"):
                yield ("by",), f"{self.by!r} means nothing without `fraction`. Add one."
            if self.identity:
                yield ("identity",), f"{self.identity!r} means nothing without `fraction`. Add one."


class Schema(Model):
    """All the keys of a spec. Saved states depend on their names and defaults."""

    misplaced: ClassVar = dict.fromkeys(
        ("batch_size", "views", "map_sample"), "is no key of a spec. Pass it to the loader."
    )

    files: source_types.Files | None = None
    storage: StorageKeys = StorageKeys()
    match: source_types.Match | None = None
    join: axis_types.Join = pydantic.Field(default_factory=dict)
    splits: dict[str, Split] = pydantic.Field(default_factory=dict)
    fields: Annotated[dict[str, FieldKeys], values.NotEmpty]
    labels: dict[str, LabelKeys] = pydantic.Field(default_factory=dict)
    region: axis_types.Region = pydantic.Field(default_factory=dict)
    crop: axis_types.Crop | None = None
    focus: FocusKeys | None = None
    frame_steps: _FrameSteps | None = None
    tiles: Literal["centred", "cover"] = "centred"
    gaps: Literal["avoid", "ignore"] = "avoid"
    periodic: axis_types.Periodic = ""
    symmetry: SymmetryKeys = SymmetryKeys()
    select: Select | None = None
    epoch_size: values.Count | None = None
    weights: Weights = None

    def problems(self) -> Problems:
        """Yield the problems inside each nested model. `conflicts.py` finds those between them."""
        for section in ("fields", "labels", "splits"):
            for name, model in getattr(self, section).items():
                yield from _nested_problems((section, name), model)
        yield from _nested_problems(("symmetry",), self.symmetry)
        if self.select:
            yield from _nested_problems(("select",), self.select)

    # Space

    @property
    def stored_space(self) -> str:
        """The fields' spatial axes, in x, y, z order. All fields have the same."""
        first_field = next(iter(self.fields.values()))
        return first_field.space

    @property
    def space(self) -> str:
        """The spatial axes that are delivered, in x, y, z order. An index in `region` drops one."""
        return "".join(axis for axis in self.stored_space if not self.drops_axis(axis))

    def drops_axis(self, axis: str) -> bool:
        """Whether `region` gives an index on this axis, rather than a range."""
        return isinstance(self.region.get(axis), int)

    @property
    def directions(self) -> dict[int, str]:
        """The axes along which a vector's components point, by how many components it has."""
        return {len(axes): axes for axes in (self.space, self.stored_space, SPACE)}

    @property
    def sky_plane(self) -> str:
        """The two axes in which `spin2` pairs rotate. A third is the line of sight."""
        return self.space[:2]

    @property
    def periodic_axes(self) -> str:
        return "".join(self.periodic)  # which is the letters, or a dict that has them as its keys

    @property
    def periods(self) -> dict[str, int]:
        """The number of cells after which an axis repeats, where `periodic` gives it."""
        if not isinstance(self.periodic, dict):
            return {}
        return {axis: period for axis, period in self.periodic.items() if period is not None}

    def crop_on(self, axis: str) -> int | None:
        """The crop's size on this axis, or None if the axis is not cropped."""
        if isinstance(self.crop, dict):
            return self.crop.get(axis)
        if axis in self.space:
            return self.crop
        return None

    def pad_of(self, field: FieldKeys) -> dict[str, int]:
        """The cells that are added on each side of the field's crop, by axis."""
        if isinstance(field.pad, dict):
            return dict.fromkeys(self.space, 0) | field.pad
        if isinstance(field.pad, list):
            # Not strict, since `conflicts.py` calls this to refuse a list of the wrong length.
            return dict(zip(self.space, field.pad, strict=False))
        return dict.fromkeys(self.space, field.pad)

    def layout(self, field: FieldKeys) -> str:
        """The field's delivered axes, after the batch axis.

        By default they keep their stored order, and axes that only joining makes come first.
        """
        if field.layout is not None:
            return field.layout
        joined_axes = field.joined_axes
        delivered_axes = "c" + self.space
        new_axes = ""
        if self.delivers_time(field):
            delivered_axes += "t"
            if not field.stores_time:
                new_axes += "t"
        if isinstance(field.dataset, list) and "c" not in joined_axes:
            new_axes += "c"
        return new_axes + "".join(axis for axis in joined_axes if axis in delivered_axes)

    # Time

    @property
    def is_timed(self) -> bool:
        """Whether any field has a time axis."""
        return any(field.has_time for field in self.fields.values())

    @property
    def has_windows(self) -> bool:
        """Whether a sample is a window in time, rather than a whole trajectory."""
        return any(field.frames is not None for field in self.fields.values())

    @property
    def has_dated_region(self) -> bool:
        """Whether the region on t is given in dates. Each group then has frames of its own."""
        return axis_types.has_dates(self.region.get("t"))

    @property
    def timed_outputs(self) -> dict[KeyPath, OutputKeys]:
        """The fields and labels that have a time axis, by keys such as ("fields", name)."""
        outputs = {}
        for section in ("fields", "labels"):
            for name, output in getattr(self, section).items():
                if output.has_time:
                    keys: KeyPath = (section, name)
                    outputs[keys] = output
        return outputs

    def delivers_time(self, output: OutputKeys) -> bool:
        """Whether it keeps its time axis. An index as `frames` or `region.t` drops it."""
        if not output.has_time:
            return False
        if output.frames is None:
            return not self.drops_axis("t")
        return not isinstance(output.frames, int)

    # Joins of files

    @property
    def joined_by(self) -> dict[str, list[str]]:
        """The captures of each axis in `join`. Several are the parts of a date."""
        return {axis: list(values.as_list(captures)) for axis, captures in self.join.items()}

    @property
    def joined_captures(self) -> list[str]:
        """The captures of all the axes in `join`."""
        all_captures = []
        for captures in self.joined_by.values():
            all_captures += captures
        return all_captures

    def gives_one_frame(self, output: OutputKeys, entry: Entry) -> bool:
        """Whether a join in time takes a frame from each file, of a dataset that has no t."""
        if "t" not in self.join or output.frames is None or entry.stores_time:
            return False
        if isinstance(output, LabelKeys):
            return True
        return any(entry.varies_with(capture) for capture in self.joined_by["t"])

    def joined_axes_of(self, output: OutputKeys, entry: Entry) -> str:
        """The entry's axes once the files are joined, which may give it a time axis."""
        axes = entry.axes or ""
        if self.gives_one_frame(output, entry):
            return insert_time_axis(axes)
        return axes

    def as_joined(self) -> "Schema":
        """A copy in which each field's entries have the axes of their joined arrays."""
        fields = {name: self._add_joined_axes(field) for name, field in self.fields.items()}
        return self.model_copy(update={"fields": fields})

    def _add_joined_axes(self, field: FieldKeys) -> FieldKeys:
        entries = field.entries
        if not any(self.gives_one_frame(field, entry) for entry in entries):
            return field
        datasets = []
        for entry in entries:
            dataset = {
                "dataset": entry.path,
                "axes": self.joined_axes_of(field, entry),
                "file": entry.file,
                "align": entry.align,
                "raw": entry.raw.to_keys() if entry.raw else None,
            }
            datasets.append(dataset)
        # The layout is fixed now, since its default would differ for the new entries.
        return field.model_copy(update={"dataset": datasets, "layout": self.layout(field)})

    # Splits

    @property
    def split_names(self) -> list[str]:
        """The splits that a loader may ask for. Train is one if it is what others leave."""
        if self.splits and not self.held_out_splits:
            return list(self.splits)
        other_names = [name for name in self.splits if name != "train"]
        return ["train", *other_names]

    def split(self, name: str) -> Split:
        """The keys of a split, which are all at their defaults for an implied "train"."""
        if name not in self.split_names:
            raise SpecError(f"split: the spec has no {name!r}. {suggest(name, self.split_names)}")
        return self.splits.get(name, Split())

    @property
    def fractions(self) -> dict[str, Fraction]:
        """The `fraction` of each split that has one."""
        return {name: split.fraction for name, split in self.splits.items() if split.fraction}

    def fraction_settings(self, key: Literal["by", "identity"]) -> set[str]:
        """The values that the splits with a `fraction` give this key. One's holds for all."""
        given = {getattr(self.splits[name], key) for name in self.fractions}
        return given - {None}

    @property
    def held_out_ranges(self) -> dict[str, dict[str, list[float]]]:
        """The `where` of each split that takes those samples away from the other splits."""
        ranges = {}
        for name, split in self.splits.items():
            if split.where and name != "train" and not split.has_own_samples:
                ranges[name] = split.where
        return ranges

    @property
    def held_out_splits(self) -> list[str]:
        """The splits that take a part of the top-level files, by `fraction` or by `where`."""
        return [*self.fractions, *self.held_out_ranges]

    def is_part_of_division(self, name: str) -> bool:
        """Whether this split is held out from the top-level files, or is what those leave."""
        return name in self.held_out_splits or (name == "train" and bool(self.held_out_splits))

    def ranges_left_out_of(self, name: str) -> dict[str, dict[str, list[float]]]:
        """The `where` of the other splits whose samples this one must not have."""
        if self.split(name).has_own_samples or name in self.held_out_ranges:
            return {}
        return self.held_out_ranges

    def weights_of(self, split: str) -> tuple[str, Any]:
        """The key that gives a split its weights, as a message would name it, and its value."""
        weights = self.split(split).weights
        if weights is None:
            return "weights", self.weights
        return f"splits.{split}.weights", weights

    def for_split(self, name: str) -> "Schema":
        """A copy with the split's own `region` in place, on the axes that this names."""
        return self.model_copy(update={"region": self.region | self.split(name).region})

    def without_sampling_keys(self) -> "Schema":
        """A copy without the keys that only steer training's draws, and so change no catalog."""
        splits = {}
        for name, split in self.splits.items():
            splits[name] = split.model_copy(update={"weights": None})
        return self.model_copy(update={"weights": None, "focus": None, "splits": splits})

    # Paths and their captures

    def with_paths_changed(self, change: Callable[[str], str]) -> "Schema":
        """A copy with `change` applied to each entry of `files`, and to each `file`."""
        keys = self.model_dump(exclude_defaults=True)
        change_paths(keys, change)
        return Schema.model_validate(keys)

    @property
    def captures_used(self) -> dict[KeyPath, list[str]]:
        """The captures that each key uses. `file` is left out, as its braces may be literal."""
        used: dict[KeyPath, list[str]] = {}
        for name, field in self.fields.items():
            used["fields", name, "dataset"] = PLACEHOLDER.findall(" ".join(field.paths))
        for axis, captures in self.joined_by.items():
            used["join", axis] = captures
        for name, label in self.labels.items():
            source_keys = ("labels", name, *label.source_keys)
            if label.capture:
                used[source_keys] = label.paths  # which are the captures' names
            else:
                used[source_keys] = PLACEHOLDER.findall(" ".join(label.paths))
            used["labels", name, "row"] = PLACEHOLDER.findall(str(label.row))
        for name, split in self.splits.items():
            if split.by and self.is_capture(split.by):
                used["splits", name, "by"] = [split.by]
        return used

    def is_capture(self, by: str) -> bool:
        """Whether a split's `by` must name a capture, since it names nothing else."""
        return by not in SPLIT_UNITS and by not in self.labels


def _nested_problems(keys: KeyPath, model: Model) -> Problems:
    """Yield the problems of the model at `keys`, with those keys in front of its own."""
    for inner_keys, cause in model.problems():
        yield (*keys, *inner_keys), cause


def top_level_and_splits(keys: dict[str, Any]) -> list[dict[str, Any]]:
    """The parts of a dumped schema that may have `files` and `weights`."""
    return [keys, *keys.get("splits", {}).values()]


def change_paths(keys: dict[str, Any], change: Callable[[str], str]) -> None:
    """Apply `change` to each entry of `files` and to each `file` of a dumped schema, in place."""
    for section in top_level_and_splits(keys):
        if "files" in section:
            section["files"] = [change(path) for path in section["files"]]
    outputs = [*keys["fields"].values(), *keys.get("labels", {}).values()]
    for output in outputs:
        entries = values.as_list(output.get("dataset"))
        for section in (output, *entries):
            if isinstance(section, dict) and "file" in section:
                section["file"] = change(section["file"])
