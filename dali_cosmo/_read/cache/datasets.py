"""What a loader's datasets cost to read, by themselves and through a buffer."""

import dataclasses
import functools
import math
from collections.abc import Sequence

import numpy as np

from dali_cosmo._read.cache.amplification import SampleBytes, estimate_sample_bytes
from dali_cosmo._read.cache.cover import Cover, OrderedPass, plan_ordered_pass
from dali_cosmo._read.cache.entry_shapes import EntryShapes
from dali_cosmo._read.cache.usage import DatasetUse, Usage

_ROWS_MEASURED = 2**16  # of a pass; the later ones are like them


@dataclasses.dataclass(eq=False)
class Dataset:
    """A dataset, with what it takes to read it. All but `sample` is worked out when asked for."""

    use: DatasetUse
    sample: SampleBytes
    usage: Usage
    shapes: EntryShapes
    has_one_slab: bool  # whether this rank's slab, if any, is always the same cells

    @property
    def whole_bytes(self) -> int:
        """About the bytes of all its values, whether or not the split needs them."""
        numbers = np.unique(self.use.array_numbers)
        return len(numbers) * self.usage.catalog.arrays[int(numbers[0])].nbytes

    @functools.cached_property
    def nbytes(self) -> float:
        """The bytes of all the entries that the split needs."""
        catalog = self.usage.catalog
        num_groups = len(catalog.file_of_group)
        rows_per_entry = np.ones(num_groups, np.int64)
        bytes_per_row_of_entries = np.zeros(num_groups)
        for groups in self.usage.groups_by_layout:
            cover = _cover_of([self], int(groups[0]), is_tiled=False)
            cuts = cover.possible_cuts("n")
            rows_per_entry[groups] = cuts[0] if len(cuts) else len(cover.corners["n"])
            _, firsts = np.unique(self.use.array_numbers[groups], return_index=True)
            bytes_per_row_of_entries[groups[firsts]] = cover.all_bytes() / (len(cuts) + 1)

        group = catalog.trajectory_group
        row_of_entries = catalog.trajectory_row // rows_per_entry[group]
        needed = np.unique(row_of_entries * num_groups + group)
        return float(bytes_per_row_of_entries[needed % num_groups].sum())


def list_datasets(
    usage: Usage, shapes: EntryShapes, *, is_mapped: bool, is_tiled: bool, has_one_slab: bool
) -> list[Dataset]:
    """List the datasets that have stored bytes."""
    datasets = []
    for use in usage.datasets:
        sample = estimate_sample_bytes(usage, use, is_mapped=is_mapped, is_tiled=is_tiled)
        if sample:
            datasets.append(Dataset(use, sample, usage, shapes, has_one_slab))
    return datasets


def plan_pass(
    datasets: Sequence[Dataset],
    *,
    is_tiled: bool,
    most_bytes: float = math.inf,
    batch_size: int = 1,
) -> OrderedPass | None:
    """Plan a pass through the stored order, for the layout that is worst off. See `cover.py`."""
    usage = datasets[0].usage
    ordered_axes = "n"
    if len(usage.catalog.timeline.steps) == 1:  # or else a trajectory is gone through for each
        ordered_axes += "txyz" if is_tiled else "t"
    passes = []
    for groups in usage.groups_by_layout:
        cover = _cover_of(datasets, int(groups[0]), is_tiled)
        cover.corners["n"] = cover.corners["n"][:_ROWS_MEASURED]
        ordered_pass = plan_ordered_pass(cover, ordered_axes, most_bytes, batch_size)
        if ordered_pass is None:
            return None
        passes.append(ordered_pass)
    return OrderedPass(
        working_bytes=max(ordered_pass.working_bytes for ordered_pass in passes),
        rereading=max(ordered_pass.rereading for ordered_pass in passes),
    )


def _cover_of(datasets: Sequence[Dataset], group: int, is_tiled: bool) -> Cover:
    pairs = []
    for dataset in datasets:
        use = dataset.use.in_slab() if dataset.has_one_slab else dataset.use
        pairs.append((use, dataset.shapes.grid_of(dataset.use, group)))
    return Cover(datasets[0].usage.corners(group, is_tiled), pairs)
