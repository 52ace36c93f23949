"""The public `Spec`: an immutable wrapper around a checked `Schema`."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn, TypeAlias

import numpy as np
from numpy.typing import NDArray

from dali_cosmo._arrays import as_numpy
from dali_cosmo._errors import SpecError, short_repr, suggest, without_secrets
from dali_cosmo._os.machine import absolute_path
from dali_cosmo._spec.conflicts import find_conflicts
from dali_cosmo._spec.keys import FieldKeys, OutputKeys
from dali_cosmo._spec.paths import anchor_path
from dali_cosmo._spec.schema import Schema, change_paths, top_level_and_splits
from dali_cosmo._spec.steps import Only
from dali_cosmo._spec.validation import Locator, validate
from dali_cosmo._spec.weights import Rates
from dali_cosmo._spec.yaml_file import YamlFile, to_yaml

_MOST_FILES_IN_A_REPR = 8


class Spec:
    """An immutable description of samples: where they are stored and how they are delivered.

        Spec(files="train/*.h5", fields={"x": {"dataset": "3Dmap", "axes": "nxyzc"}}, crop=64)

    Keys:
        files       A path, a glob or a list of them. {name} matches like *, and is a capture.
                    They may be Zarr stores, and URLs: s3://, gs://, az://, http:// or https://.
        storage     For buckets: {"endpoint": url, "region": name, "anonymous": True}.
        match       A regular expression for paths inside a file. Each match holds samples.
        join        {"t": "step"}: files or matches that differ only in this capture are one
                    trajectory. It is a number or a date; ["year", "month"] makes one of
                    several. With {"x": "part"} they are the parts of one box.
        fields      The large arrays, as {name: {key: value}}. They share one crop and symmetry.
        labels      The small values, as {name: {key: value}}.
        region      A fixed part of some axes, as {"z": [0, 128]}. A bound may be None, or
                    negative, as in a slice. An index drops the axis. On t, the bounds may be
                    dates, as ["2019-01-01", "2020-01-01"].
        crop        64, or {"x": 64, "y": 32}: random in training, and tiled in evaluation.
                    On a cropped axis, samples may differ in size.
        focus       {"field": name, "above": v, "chance": p}: this share of training's crops
                    holds a cell above v.
        frame_steps [1, 2, 4]: each window in time exists once for each step between its frames.
        tiles       "centred": as many whole tiles as fit. "cover": every cell is in a tile.
        periodic    The axes around which a crop may wrap, as "xyz"; or {"x": 360}, if the box
                    repeats after so many cells and the rest is to be ignored.
        symmetry    {"flip": "xyz", "permute": "xyz"}; with "proper": True, rotations only.
        select      {"first": k}, {"last": k}, {"range": [start, stop]}, {"random": k},
                    {"exclude": [...]}, or {"rows": [...]}, which come in the order given.
        epoch_size  Training samples in an epoch, over all ranks.
        weights     How often training visits each sample: a label's name, {"balance": label},
                    or an array with a number for each.
        gaps        "ignore" lets a window span a gap in the time coordinate, or in a join.
        splits      {name: {key: value}}. Without it there is one split, "train".

    Keys of a field:
        dataset     Its path in the file, or a list of paths that are joined as channels. In an
                    .npz it is an array's name, and in FITS an HDU's name or number.
        file        Another file than the sample's own, which may use captures and {dir}.
        raw         For a file of bare numbers: {"dtype": "<f4", "shape": [-1, 64, 64]}, and perhaps
                    "order" ("C" or "F"), and the bytes before, between the planes and after:
                    "offset", "gap" and "trailer".
        axes        The stored axes: n samples, t time, c channels, x y z space. nn is two axes of
                    samples, such as cosmology and realisation.
        layout      The delivered axes, after the batch axis, as "cxyz".
        channels    A list of the stored channels to deliver.
        vectors, pseudovectors, tensors
                    Lists of delivered channels that rotate with the cube, as [[1, 2, 3]].
        spin2       Pairs of channels on a 2-D grid, such as a shear's, as [[0, 1]].
        pseudoscalars
                    Delivered channels that change sign in a mirror image, as [2].
        frames      The frames of a window in time: [start, stop], [start, stop, step] or an index.
        resolution  How many of its cells there are to each cell that `crop` counts.
        align       "position" pairs it with the others although its coordinates differ.
        pad         Extra cells on each side of the crop.
        unpack      False gives the stored numbers. By default netCDF's scale_factor and
                    add_offset are applied, and missing values become NaN.
        normalize   A list of steps: "log", "log10", "log1p", "asinh", "symlog",
                    "divide_by_mean", {"scale": k}, {"shift": a},
                    {"standardize": {"mean": m, "std": s}}, {"yeo_johnson": power},
                    {"rescale": {"src": [lo, hi], "dst": [lo, hi]}}, {"clip": [lo, hi]},
                    {"fill_nan": value}. A number may be a list, or the path of a .npy file.
        dtype       "float32", "float16" or "float64"; for a mask, an integer type.

    Keys of a label:
        dataset, attribute, capture, file
                    Where its values are. A file may be a .txt, .dat, .csv or .npy table.
        columns     The table's columns, by number or name.
        repeat      How many neighbouring samples share each row of the table.
        row         The table's row for all samples of a file, as "{sim}".
        key         The column in which to look `row` up, in place of counting rows.
        axes        The stored axes, of n, t and c.
        keep        [lo, hi]: only samples whose value is in this range are used.
        bin         {"width": 5, "origin": 100} turns values into class numbers.
        classes     A list of numbers or words. The label is the value's position in it.
        dropout     The chance that the label is zeroed in training.
        frames, unpack, align, normalize, dtype
                    As for a field. The step {"only": [2], "steps": ["log10"]} is for some columns.

    Keys of a split:
        files, match, select, region, epoch_size, weights
                    Its own, in place of those above.
        fraction    Its share of the top-level files: 0.1 is the end of their ranking for "test",
                    and the start for one other; [0.2, 0.4] is that part. The rest is "train".
        where       {"om": [0.3, 0.35]}: the samples whose labels lie in these ranges. They leave
                    the other splits of the top-level files, but for those with a `where`.
        by          What a fraction keeps together: "sample", "group", "file", a label or a capture.
                    By default, the samples that share a row of a label table, or the first of nn.
        identity    "name": a split stays as it is when files are added. "order": when renamed.
    """

    __module__ = "dali_cosmo"
    _schema: Schema

    def __init__(self, /, **keys: Any) -> None:
        self._set_keys(keys, folder=os.getcwd())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Spec":
        """Read a YAML file. Its `files` are relative to the folder that holds it."""
        file = YamlFile(os.path.expanduser(path))
        folder = os.path.dirname(absolute_path(file.path))
        spec = cls.__new__(cls)
        spec._set_keys(file.content, folder, locate=file.locate)
        return spec

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a YAML file. Files beside or below it are named relative to it."""
        target = Path(absolute_path(os.path.expanduser(path)))
        folder = str(target.parent)

        def make_relative(full_path: str) -> str:
            relative_path = full_path.removeprefix(f"{folder}/")
            if anchor_path(relative_path, folder) == full_path:
                return relative_path
            return full_path  # the short one would load as something else, as "~/a.h5" would

        keys = self.to_dict()
        change_paths(keys, make_relative)
        target.write_text(to_yaml(keys), encoding="utf-8")

    def to_dict(self) -> dict[str, Any]:
        """The keys that differ from their defaults, as a copy in plain lists and dicts.

        `Spec(**spec.to_dict())` equals `spec`. Paths are absolute, or begin with ~, $ or {dir}.
        """
        keys = self._dump_keys()
        for section in top_level_and_splits(keys):
            weights = section.get("weights")
            if isinstance(weights, Rates):
                section["weights"] = weights.numbers.tolist()
        return keys

    def replace(self, /, **keys: Any) -> "Spec":
        """A copy with these top-level keys replaced. None removes a key."""
        return Spec(**(self._dump_keys() | keys))

    def invert(self, name: str, array: Any) -> NDArray[np.float64]:
        """Undo the normalisation of a field or label, for one sample or a batch."""
        outputs: dict[str, OutputKeys] = {**self._schema.fields, **self._schema.labels}
        if name not in outputs:
            raise SpecError(f"invert: {name!r} is no field or label. {suggest(name, outputs)}")
        steps = outputs[name].steps
        values = as_numpy(array).astype(np.float64)

        # Steps that have a number for each channel need the channels last.
        channels = max((step.channels for step in steps), default=1)
        channel_axis = self._channel_axis(outputs[name])
        if channels > 1:
            if values.ndim < -channel_axis or values.shape[channel_axis] != channels:
                raise SpecError(
                    f"invert: {name!r} has {channels} channels on axis {channel_axis}, but the "
                    f"array has shape {values.shape}. Pass it in the layout in which it was "
                    "delivered."
                )
            values = np.moveaxis(values, channel_axis, -1)
        for step in reversed(steps):
            if isinstance(step, Only) and not step.fits(values.shape):
                raise SpecError(
                    f"invert: {name!r} has steps for the columns {step.columns}, but the array has "
                    f"shape {values.shape}. Pass all its columns, on the last axis."
                )
            try:
                values = np.asarray(step.invert(values))
            except ValueError as error:
                raise SpecError(f"invert: {name!r}: {error}. Use `standardize`.") from None
        if channels > 1:
            values = np.moveaxis(values, -1, channel_axis)
        return values

    def _channel_axis(self, output: OutputKeys) -> int:
        """The delivered channel axis, counted from the end so that it suits a batch too."""
        if isinstance(output, FieldKeys):
            layout = self._schema.layout(output)
            if "c" in layout:
                return layout.index("c") - len(layout)
        return -1

    def _set_keys(self, keys: Any, folder: str, locate: Locator | None = None) -> None:
        """Check the keys and keep them, with relative paths taken to begin in `folder`."""
        checked = validate(Schema, keys, locate=locate, folder=folder, conflicts=find_conflicts)
        schema = checked.with_paths_changed(lambda path: anchor_path(path, folder))
        object.__setattr__(self, "_schema", schema)

    def _dump_keys(self) -> dict[str, Any]:
        """Like `to_dict`, but an array of weights stays an array."""
        return self._schema.model_dump(exclude_defaults=True)

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError(f"A Spec is immutable. Use spec.replace({name}=...).")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Spec) and self._schema == other._schema

    def __hash__(self) -> int:
        return hash(frozenset(self._schema.fields))

    def __repr__(self) -> str:
        keys = self._dump_keys()
        for section in top_level_and_splits(keys):
            files = section.get("files", ())
            if len(files) > _MOST_FILES_IN_A_REPR:
                first, *middle, last = files
                section["files"] = [first, f"... {len(middle):,} more ...", last]
        arguments = ", ".join(f"{key}={value!r}" for key, value in keys.items())
        return without_secrets(f"Spec({arguments})")


SpecLike: TypeAlias = Spec | str | os.PathLike[str] | Mapping[str, Any]


def as_spec(spec: SpecLike) -> Spec:
    """Make a Spec of anything that a loader takes as one."""
    if isinstance(spec, str | os.PathLike):
        return Spec.load(spec)
    if isinstance(spec, Mapping):
        return Spec(**{str(key): value for key, value in spec.items()})
    if not isinstance(spec, Spec):
        raise SpecError(
            f"Expected a Spec, a YAML file's path or a mapping, not {short_repr(spec)}."
        )
    return spec


def schema_of(spec: SpecLike) -> Schema:
    """The checked keys of anything that a loader takes as a spec."""
    return as_spec(spec)._schema
