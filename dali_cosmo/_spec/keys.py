"""The keys of a field and of a label, as pydantic models. `Spec`'s docstring explains each key."""

from collections.abc import Callable
from typing import Annotated, Any, Literal, get_args

import pydantic

from dali_cosmo._errors import short_repr
from dali_cosmo._spec import axis_types, source_types, values
from dali_cosmo._spec.entries import Entry, joined_axes, list_entries
from dali_cosmo._spec.raw import RawKeys
from dali_cosmo._spec.step_parsing import Steps, parse_step
from dali_cosmo._spec.steps import DivideByMean, Only, Step
from dali_cosmo._spec.validation import Model, Problems

Dtype = Literal["float32", "float16", "float64", "uint8", "int8", "int16", "int32", "int64"]
DELIVERABLE_DTYPES = (*get_args(Dtype), "bool")  # of what a user's own function returns

RESERVED_NAMES = ("index", "valid", "origin", "symmetry")  # the outputs that every loader can add
FRAME_STEP = "frame_step"  # one more, which is reserved only in a spec that has `frame_steps`
SPLIT_UNITS = ("sample", "group", "file")  # what a split's `by` may be, beside a label or a capture
# The keys that list channels whose values a symmetry changes, each with its tensor rank.
# A `spin2` pair is the first row of a symmetric tensor that has no trace.
TENSOR_RANKS = {"vectors": 1, "pseudovectors": 1, "tensors": 2, "pseudoscalars": 0, "spin2": 2}

_LABEL_SOURCES = ("dataset", "attribute", "capture")
_MEANINGLESS_FOR_A_CAPTURE = ("file", "axes", "columns", "row", "key", "repeat")


def _to_list_of_lists(value: Any) -> Any:
    """Accept one vector's channels, [0, 1, 2], in place of [[0, 1, 2]]."""
    items = values.as_list(value)
    if all(isinstance(item, list) for item in items):
        return items
    return [items]


def _parse_classes(value: Any, parse_as_numbers: Callable[[Any], Any]) -> Any:
    """Parse a list of words, or else leave it to the validator for numbers."""
    items = values.as_list(value)
    words = [item for item in items if isinstance(item, str)]
    if not words:
        return parse_as_numbers(value)
    if len(words) < len(items):
        raise ValueError(
            f"{short_repr(value)} mixes words with other values. Put each word in quotes."
        )
    return values.require_distinct(words)


def _parse_bin_origin(value: Any) -> float | str:
    if value == "group_min":
        return "group_min"
    if values.is_number(value) and abs(value) < values.INTEGER_LIMIT:
        return values.float_if_exact(value, float)
    raise ValueError(f"{short_repr(value)} is not an origin. Write a number, or group_min.")


_Channels = Annotated[list[values.Index], values.Listed]
_ChannelLists = Annotated[list[list[values.Index]], pydantic.BeforeValidator(_to_list_of_lists)]
_Classes = Annotated[
    list[values.Number],
    values.NotEmpty,
    values.Listed,
    values.Distinct,
    pydantic.WrapValidator(_parse_classes),
    pydantic.PlainSerializer(list),  # as they are, since they may be words
]


class OutputKeys(Model):
    """The keys that fields and labels have in common. Either is called an *output*."""

    normalize: Steps = pydantic.Field(default_factory=list)
    frames: axis_types.Frames | None = None
    file: source_types.File | None = None
    unpack: pydantic.StrictBool | None = None  # None is true, unless the file leaves it in doubt
    align: source_types.Alignment | None = None

    @property
    def entries(self) -> list[Entry]:
        """The datasets that are joined as its channels. Most outputs have one."""
        raise NotImplementedError

    @property
    def paths(self) -> list[str]:
        """Each entry's path inside its file."""
        return [entry.path for entry in self.entries]

    @property
    def steps(self) -> list[Step]:
        return [parse_step(entry) for entry in self.normalize]

    @property
    def is_unpacked(self) -> bool:
        return self.unpack is not False

    @property
    def stores_time(self) -> bool:
        return any(entry.stores_time for entry in self.entries)

    @property
    def has_time(self) -> bool:
        """Whether it has a time axis: a stored one, or one that `frames` takes from a join."""
        return self.stores_time or self.frames is not None

    def _dtype_problems(self, dtype: Dtype | None) -> Problems:
        if _is_integer(dtype) and self.normalize:
            yield ("dtype",), f"{dtype} cannot hold normalised values. Drop `normalize` or `dtype`."


class FieldKeys(OutputKeys):
    """The keys of a field: a large array that is cropped, and to which symmetries apply."""

    dataset: source_types.FieldDatasets | None = None
    raw: RawKeys = None
    axes: axis_types.FieldAxes | None = None
    layout: axis_types.Layout | None = None
    channels: values.Indices | None = None
    vectors: _ChannelLists = pydantic.Field(default_factory=list)
    pseudovectors: _ChannelLists = pydantic.Field(default_factory=list)
    tensors: _ChannelLists = pydantic.Field(default_factory=list)
    spin2: _ChannelLists = pydantic.Field(default_factory=list)
    pseudoscalars: _Channels = pydantic.Field(default_factory=list)
    dtype: Dtype = "float32"
    resolution: values.Count = 1
    pad: axis_types.Pad = 0

    @property
    def entries(self) -> list[Entry]:
        return list_entries(self.dataset, self.axes, self.file, self.align, self.raw)

    @property
    def dataset_axes(self) -> list[str]:
        """Each entry's stored axes."""
        return [entry.axes or "" for entry in self.entries]

    @property
    def joined_axes(self) -> str:
        """The axes of the array that joining its entries gives."""
        return joined_axes(self.dataset_axes, self.layout or "")

    @property
    def space(self) -> str:
        """Its spatial axes, in x, y, z order."""
        return "".join(sorted(values.keep_spatial_axes(self.joined_axes)))

    @property
    def directed_channels(self) -> list[tuple[str, list[int]]]:
        """Each vector, tensor, spin-2 pair and pseudoscalar, as its key and its channels."""
        quantities = []
        for key in TENSOR_RANKS:
            for channels in getattr(self, key):
                quantities.append((key, values.as_list(channels)))
        return quantities

    def problems(self) -> Problems:
        entries = self.entries
        if any(entry.axes is None for entry in entries):
            yield ("axes",), "this key is required. Add it."
        for entry in entries:
            if entry.raw and entry.path:
                cause = f"a file of bare numbers has no dataset {entry.path!r}."
                yield ("raw",), f"{cause} Keep one key."
        yield from self._dtype_problems(self.dtype)
        if any(isinstance(step, Only) for step in self.steps):
            cause = "`only` is for the columns of a label."
            yield ("normalize",), f"{cause} Make a field of those `channels`, with its own steps."
        if not self.space:
            cause = f"{self.joined_axes!r} has no x, y or z."
            yield ("axes",), f"{cause} Small values belong under `labels`."

        channels_seen: set[int] = set()
        for key, channels in self.directed_channels:
            new_channels = set(channels) - channels_seen
            if len(new_channels) < len(channels):
                yield (key,), f"a channel stands twice, as in {channels}. Each has one direction."
            channels_seen |= new_channels
            if _is_integer(self.dtype):
                yield (key,), f"an {self.dtype} mask is never negated. Use a float `dtype`."


class Bin(Model):
    """A label's key `bin`, which makes class numbers of intervals of equal width."""

    width: Annotated[pydantic.StrictFloat, pydantic.Field(gt=0, allow_inf_nan=False)]
    origin: Annotated[Any, pydantic.BeforeValidator(_parse_bin_origin)] = 0.0


class LabelKeys(OutputKeys):
    """The keys of a label: a few values for each sample, which are all read at the start."""

    dataset: source_types.LabelDatasets | None = None
    attribute: source_types.InnerPaths | None = None
    capture: source_types.InnerPaths | None = None
    axes: axis_types.LabelAxes | None = None
    keep: values.Bounds | None = None
    bin: Bin | None = None
    classes: _Classes | None = None
    columns: source_types.Columns | None = None
    row: source_types.Row | None = None
    key: source_types.Column | None = None
    repeat: values.Count = 1
    dtype: Dtype | None = None
    dropout: values.Chance = 0.0

    @property
    def entries(self) -> list[Entry]:
        return list_entries(self._source, self.axes, self.file, self.align)

    @property
    def source_keys(self) -> list[str]:
        """The keys that say where its values are. A valid label has exactly one.

        `file` counts only if it stands alone, as it does for a table.
        """
        keys = [key for key in _LABEL_SOURCES if getattr(self, key)]
        if not keys and self.file:
            return ["file"]
        return keys

    @property
    def has_word_classes(self) -> bool:
        """Whether its `classes` are words, rather than numbers."""
        return any(isinstance(name, str) for name in self.classes or ())

    @property
    def is_joined(self) -> bool:
        """Whether its sources or columns are given as a list, even a list of one."""
        return isinstance(self._source, list) or isinstance(self.columns, list)

    @property
    def _source(self) -> Any:
        return self.dataset or self.attribute or self.capture

    def problems(self) -> Problems:
        if len(self.source_keys) != 1:
            given = " and ".join(self.source_keys) or "none"
            cause = "needs one of `dataset`, `attribute` and `capture`, or a `file`"
            yield (), f"{cause}, but has {given}."
        yield from self._dtype_problems(self.dtype)
        if self.bin and self.classes:
            yield ("bin",), "`bin` and `classes` both make class numbers. Keep one."
        if self.capture:
            for key in _MEANINGLESS_FOR_A_CAPTURE:
                if key in self.model_fields_set:
                    yield (key,), "means nothing for a `capture`, which is one value. Drop it."
        if self.row is not None and self.repeat > 1:
            yield ("repeat",), "with `row`, all of a file's samples share that row. Keep one key."
        if self.key is not None and self.row is None:
            yield ("key",), 'needs a value to look up. Add one, as in `row: "{sim}"`.'
        if self.keep and self.has_word_classes:
            yield ("keep",), "needs numbers, but the `classes` are words. Narrow `files` instead."
        if self.has_time and any(isinstance(step, DivideByMean) for step in self.steps):
            yield ("normalize",), "divide_by_mean cannot take a label in time. Use `standardize`."


def _is_integer(dtype: Dtype | None) -> bool:
    return dtype is not None and "int" in dtype
