"""The keys of a field and of a label."""

from collections.abc import Iterator
from typing import Annotated, Literal

import pydantic

from dali_cosmo._spec import values
from dali_cosmo._spec.entries import Entry, entries_of, joined_axes
from dali_cosmo._spec.steps import Step, parse_step
from dali_cosmo._spec.validation import Keys, Model

Dtype = Literal["float32", "float16", "float64", "uint8", "int8", "int16", "int32", "int64"]
Problems = Iterator[tuple[Keys, str]]

RESERVED = ("index", "valid", "origin", "symmetry")
FRAME_STEP = "frame_step"  # reserved only in a spec that has `frame_steps`
UNITS = ("sample", "group", "file")  # what `by` may be, beside a label or a capture
# The keys that mark channels which turn with the cube, each with its tensor rank.
# A `spin2` pair is the first row of a symmetric tensor that has no trace.
RANKS = {"vectors": 1, "pseudovectors": 1, "tensors": 2, "pseudoscalars": 0, "spin2": 2}


class CommonKeys(Model):
    """What fields and labels have in common."""

    normalize: values.Steps = pydantic.Field(default_factory=list)
    frames: values.Frames | None = None
    file: values.File | None = None
    unpack: pydantic.StrictBool | None = None  # true, unless the file leaves it in doubt
    align: values.Alignment | None = None

    @property
    def entries(self) -> list[Entry]:
        raise NotImplementedError

    @property
    def is_unpacked(self) -> bool:
        return self.unpack is not False

    @property
    def paths(self) -> list[str]:
        return [entry.path for entry in self.entries]

    @property
    def is_timed(self) -> bool:
        return self.stores_time or self.frames is not None  # which a join in time gives it

    @property
    def stores_time(self) -> bool:
        return any("t" in (entry.axes or "") for entry in self.entries)

    @property
    def steps(self) -> list[Step]:
        return [parse_step(entry) for entry in self.normalize]

    def _common_problems(self, dtype: str | None) -> Problems:
        if dtype and "int" in dtype and self.normalize:
            yield ("dtype",), f"{dtype} cannot hold normalised values. Drop `normalize` or `dtype`."


class FieldKeys(CommonKeys):
    dataset: values.FieldDatasets | None = None
    raw: values.Raw = None
    axes: values.StoredAxes | None = None
    layout: values.DeliveredAxes | None = None
    channels: values.Indices | None = None
    vectors: values.ChannelLists = pydantic.Field(default_factory=list)
    pseudovectors: values.ChannelLists = pydantic.Field(default_factory=list)
    tensors: values.ChannelLists = pydantic.Field(default_factory=list)
    spin2: values.ChannelLists = pydantic.Field(default_factory=list)
    pseudoscalars: Annotated[list[values.Index], values.Listed] = pydantic.Field(
        default_factory=list
    )
    dtype: Dtype = "float32"
    resolution: values.Count = 1
    pad: values.Pad = 0

    @property
    def entries(self) -> list[Entry]:
        return entries_of(self.dataset, self.axes, self.file, self.align, self.raw)

    @property
    def dataset_axes(self) -> list[str]:
        return [entry.axes or "" for entry in self.entries]

    @property
    def joined_axes(self) -> str:
        return joined_axes(self.dataset_axes, self.layout or "")

    @property
    def space(self) -> str:
        return "".join(sorted(values.spatial(self.joined_axes)))

    @property
    def marked(self) -> list[tuple[str, list[int]]]:
        """Each vector, tensor, spin-2 pair and pseudoscalar: its key and its channels."""
        return [(key, values.listed(each)) for key in RANKS for each in getattr(self, key)]

    def problems(self) -> Problems:
        if any(entry.axes is None for entry in self.entries):
            yield ("axes",), "this key is required. Add it."
        for entry in (entry for entry in self.entries if entry.raw and entry.path):
            yield ("raw",), f"a file of bare numbers has no dataset {entry.path!r}. Keep one key."
        yield from self._common_problems(self.dtype)
        if not self.space:
            cause = f"{self.joined_axes!r} has no x, y or z."
            yield ("axes",), f"{cause} Small values belong under `labels`."
        seen: set[int] = set()
        for key, channels in self.marked:
            if len(set(channels) - seen) < len(channels):
                yield (key,), f"a channel stands twice, as in {channels}. Each has one direction."
            seen.update(channels)
            if "int" in self.dtype:
                yield (key,), f"an {self.dtype} mask is never negated. Use a float `dtype`."


class Bin(Model):
    width: Annotated[pydantic.StrictFloat, pydantic.Field(gt=0, allow_inf_nan=False)]
    origin: values.BinOrigin = 0.0


class LabelKeys(CommonKeys):
    dataset: values.LabelDatasets | None = None
    attribute: values.InnerPaths | None = None
    capture: values.InnerPaths | None = None
    axes: values.LabelAxes | None = None
    keep: list[values.Number] | None = None
    bin: Bin | None = None
    classes: values.Classes | None = None
    columns: values.Columns | None = None
    row: values.Row | None = None
    key: values.Column | None = None
    repeat: values.Count = 1
    dtype: Dtype | None = None
    dropout: values.Chance = 0.0

    @property
    def kinds(self) -> list[str]:
        named = [kind for kind in ("dataset", "attribute", "capture") if getattr(self, kind)]
        return named or ["file"] * bool(self.file)

    @property
    def has_words(self) -> bool:
        return any(isinstance(each, str) for each in self.classes or ())

    @property
    def is_joined(self) -> bool:
        named = self.dataset or self.attribute or self.capture
        return isinstance(named, list) or isinstance(self.columns, list)

    @property
    def entries(self) -> list[Entry]:
        named = self.dataset or self.attribute or self.capture
        return entries_of(named, self.axes, self.file, self.align)

    def problems(self) -> Problems:
        if len(self.kinds) != 1:
            found = " and ".join(self.kinds) or "none"
            yield (
                (),
                f"needs one of `dataset`, `attribute` and `capture`, or a `file`, but has {found}.",
            )
        yield from self._common_problems(self.dtype)
        if self.keep is not None and (len(self.keep) != 2 or self.keep[0] > self.keep[1]):
            yield ("keep",), f"{self.keep} is not a range. Write [lo, hi], the lower first."
        if self.bin and self.classes:
            yield ("bin",), "`bin` and `classes` both make class numbers. Keep one."
        for key in self.model_fields_set & {"file", "axes", "columns", "row", "key", "repeat"}:
            if self.capture:
                yield (key,), "means nothing for a `capture`, which is one value. Drop it."
        if self.row is not None and self.repeat > 1:
            yield ("repeat",), "with `row`, all of a file's samples share that row. Keep one key."
        if self.key is not None and self.row is None:
            yield ("key",), 'needs a value to look up. Add one, as in `row: "{sim}"`.'
        if self.keep and self.has_words:
            yield ("keep",), "needs numbers, but the `classes` are words. Narrow `files` instead."
        if self.is_timed and "divide_by_mean" in str(self.normalize):
            yield ("normalize",), "divide_by_mean cannot take a label in time. Use `standardize`."
