"""The targets of `focus`: a fair few of the cells of a field that are above a threshold."""

import dataclasses
import hashlib
import math
from collections.abc import Iterator

import numpy as np

from dali_cosmo import _sharing
from dali_cosmo._arrays import Array, int64_array
from dali_cosmo._catalog.catalog import Catalog
from dali_cosmo._catalog.fields.field import Field
from dali_cosmo._errors import SpecError
from dali_cosmo._formats.zarr.chunks import contents_of
from dali_cosmo._read.focus.kernel import EMPTY
from dali_cosmo._read.focus.search import TargetSearch, largest_grid_of
from dali_cosmo._read.reader import Reader
from dali_cosmo._spec.schema import FocusKeys
from dali_cosmo._spec.values import as_list
from dali_cosmo._storage.stores.registry import identify_entry

_MAX_CELLS_SEARCHED = 2**44
_SAMPLES_COUNTED_AT_ONCE = 2**16
_KEYS_THAT_DECIDE_VALUES = {"dataset", "axes", "channels", "unpack", "dtype", "resolution", "raw"}


@dataclasses.dataclass(frozen=True, eq=False)
class FoundTargets:
    """Each frame's targets. A field without time has one frame in each trajectory."""

    catalog: Catalog
    field: Field
    first_frames: Array  # of each trajectory; frames are numbered right through
    first_targets: Array  # where each frame's targets begin in `cells`, and then their end
    cells: Array  # numbered in C order, in the field's own grid

    def counts(self, index: Array) -> tuple[Array, Array]:
        """The field's frames in each of these samples, and how many targets each frame has."""
        windows = self.catalog.windows_of(index)
        time_axis = self.field.geometry.time
        frames = self.first_frames[windows.trajectory, None]
        if time_axis:
            frames = frames + windows.frames(int64_array(time_axis.offsets))
        return frames, self.first_targets[frames + 1] - self.first_targets[frames]

    def pick(self, index: Array, chances: Array) -> tuple[Array, Array]:
        """Choose a target in each sample, by its random integer in `chances`.

        Returns whether the sample has any, and the target's cell in the crop's units.
        """
        frames, counts = self.counts(index)
        counts_so_far = counts.cumsum(axis=1)
        totals = counts_so_far[:, -1]
        has_target = totals > 0
        chosen = chances % totals.clip(min=1)  # among all of the sample's targets

        rows = np.arange(len(index))
        column = (counts_so_far > chosen[:, None]).argmax(axis=1)  # of the frame that has it
        end_of_frame = self.first_targets[frames[rows, column] + 1]
        places = end_of_frame - (counts_so_far[rows, column] - chosen)
        cell_numbers = np.where(has_target, self.cells.take(places, mode="clip"), 0)
        cells = np.transpose(np.unravel_index(cell_numbers, largest_grid_of(self.field)))
        return has_target, cells // self.field.geometry.space[0].resolution

    def count_samples_with_target(self) -> Iterator[int]:
        """How many samples have a target: a count for each portion, since there may be millions."""
        num_samples = len(self.catalog)
        for start in range(0, num_samples, _SAMPLES_COUNTED_AT_ONCE):
            index = np.arange(start, min(start + _SAMPLES_COUNTED_AT_ONCE, num_samples))
            _, counts = self.counts(index)
            yield int(counts.any(axis=1).sum())


def find_targets(
    catalog: Catalog, keys: FocusKeys, reader: Reader, skips_errors: bool
) -> FoundTargets:
    """Search the field, or load what an earlier search saved.

    With `skips_errors`, a frame that cannot be read has no target. Without, it raises.
    """
    field = dataclasses.replace(catalog.fields[keys.field], steps=())
    _require_searchable(catalog, field)
    search = TargetSearch(catalog, field, reader, keys.above, skips_errors)
    table = search.run(cache_key=_sharing.digest(_identity(catalog, field), keys.above))

    is_filled = table != EMPTY
    targets = FoundTargets(
        catalog=catalog,
        field=field,
        first_frames=search.first_frames,
        first_targets=np.append(0, np.count_nonzero(is_filled, axis=1).cumsum()),
        cells=table[is_filled] & ((1 << search.cell_bits) - 1),
    )
    if not any(targets.count_samples_with_target()):
        raise SpecError(
            f"focus.above: no sample of {catalog.split} has a cell of {keys.field} above "
            f"{keys.above:g}. Lower it. It counts in stored values, before `normalize`."
        )
    return targets


def _require_searchable(catalog: Catalog, field: Field) -> None:
    """A small file may declare an immense dataset that was never written."""
    frames_per_group = catalog.trajectories_per_group().astype(float)  # which cannot overflow
    if field.geometry.time:
        frames_per_group = frames_per_group * catalog.timeline.lengths
    lengths = [axis.region_start_and_length(slice(None))[1] for axis in field.geometry.space]
    cells = math.prod(lengths, start=frames_per_group).sum()
    if cells > _MAX_CELLS_SEARCHED:
        raise SpecError(
            f"focus: {field.name} has {cells:.3g} cells in {catalog.split}, but at most "
            f"{_MAX_CELLS_SEARCHED:.3g} can be searched. Give a `region`, or drop `focus`."
        )


def _identity(catalog: Catalog, field: Field) -> list[object]:
    """Everything but the threshold that the search's result depends on."""
    contents = []
    for array in catalog.datasets_read_by(field.cutout):
        contents += [contents_of(source) for source in array.list_with_sources()]
    columns = [
        catalog.trajectory_group,
        catalog.trajectory_row,
        catalog.timeline.starts,
        catalog.timeline.lengths,
    ]
    for axis in field.geometry.space:
        columns += axis.region_start_and_length(slice(None))
    schema = catalog.schema
    field_keys = schema.fields[field.name].model_dump(include=_KEYS_THAT_DECIDE_VALUES)
    for entry in as_list(field_keys["dataset"]):
        if isinstance(entry, dict) and entry.get("file"):  # its signature may be renewed
            entry["file"] = identify_entry(entry["file"], schema.storage)
    return [
        _sharing.code_version(),
        contents,
        field_keys,
        [schema.region, schema.join, [axis.name for axis in field.geometry.axes]],
        [hashlib.sha256(np.asarray(column).tobytes()).hexdigest() for column in columns],
    ]
