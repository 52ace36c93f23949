"""Reads a field's values into NumPy arrays, for the commands that look at the data itself."""

import collections
import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, TypeVar

import numpy as np

from dali_cosmo._arrays import Array, int64_array
from dali_cosmo._catalog.catalog import Catalog, Location
from dali_cosmo._catalog.fields.field import Field
from dali_cosmo._errors import DataError
from dali_cosmo._loader.distributed import node, ranks
from dali_cosmo._read.cache.policy import keep_for_one_pass
from dali_cosmo._read.cutouts import CutoutReader
from dali_cosmo._read.planning.regions import Cells, RegionSplitter
from dali_cosmo._read.reader import Reader
from dali_cosmo._sampling.plan import Draws
from dali_cosmo._spec.steps import apply_all

Summary = TypeVar("Summary")

_VALUES_PER_SUBVOLUME = 2**22


def read_stored(field: Field, cutout_reader: CutoutReader, draws: Draws) -> Array:
    """Read one sample of a field with no symmetry and no normalisation.

    The result has the field's delivered channels, and the axes (c, t, x, y, z).
    """
    cutout = to_ctxyz(cutout_reader.read_sample(draws), field.cutout.axis_order, field)
    return cutout[list(field.cutout_channels)]


def to_ctxyz(values: Array, axes: str, field: Field) -> Array:
    """Transpose from `axes` to (c, t, x, y, z), adding a channel or time axis if it is missing."""
    added_axes = "".join(axis for axis in "ct" if axis not in axes)
    expanded = values.reshape((1,) * len(added_axes) + values.shape)
    expanded_axes = added_axes + axes
    return expanded.transpose(
        [expanded_axes.index(axis) for axis in "ct" + field.geometry.space_names]
    )


def dataset_by_channel(field: Field) -> list[int]:
    """For each delivered channel: the number, among the field's datasets, of the one it is in."""
    cutout_datasets = [dataset for dataset, _ in field.cutout.channels]
    return [cutout_datasets[pick] for pick in field.cutout_channels]


class Subvolume(NamedTuple):
    """Some frames of a rectangular part of one trajectory, small enough to hold in memory.

    The frames and the corner count from the start of the spec's region.
    """

    trajectory: int
    frames: range
    corner: Cells
    shape: Cells


Outcome = tuple[Subvolume, Summary | DataError]


class FieldReader:
    """Reads one field of a split as subvolumes, which together cover every cell once.

    Crops and symmetries are ignored, and a frame is read once however many windows it is in. The
    exception is a field that is divided by its mean. Its values depend on the crop and the window,
    so its subvolumes are crops, and their `frames` number windows.
    """

    def __init__(self, catalog: Catalog, field: Field) -> None:
        self._field = field
        self._catalog = catalog
        self._threads = _default_threads()
        reader = Reader(catalog.arrays, self._threads)
        keep_for_one_pass(reader, catalog, field)
        self._splitter = RegionSplitter(catalog, field, reader, _VALUES_PER_SUBVOLUME)
        # In this catalog, each frame is a sample.
        self._frame_catalog = self._splitter.catalog
        self._frame_counts = self._frame_catalog.timeline.window_counts[catalog.trajectory_group]
        # The number of each trajectory's first subvolume, and then the total.
        self._first_numbers = np.append(0, np.cumsum(self._count_subvolumes_by_trajectory()))

    def _count_subvolumes_by_trajectory(self) -> Array:
        grid_splits = self._splitter.splits
        grid_of_trajectory = self._splitter.grid_of_trajectory
        frames_per_read = int64_array([split.frames_per_read for split in grid_splits])[
            grid_of_trajectory
        ]
        parts_in_space = int64_array([len(split.subvolumes) for split in grid_splits])[
            grid_of_trajectory
        ]
        parts_in_time = -(-self._frame_counts // frames_per_read)  # rounded up
        return np.asarray(parts_in_time * parts_in_space)

    def count_subvolumes(self, limit: int | None = None) -> int:
        """The number of subvolumes that `subvolumes(limit)` yields."""
        total = int(self._first_numbers[-1])
        if limit is None:
            return total
        return min(total, limit)

    def subvolumes(self, limit: int | None = None) -> Iterator[Subvolume]:
        """Yield all subvolumes in order, or at most `limit` that are evenly spaced among them."""
        total = self.count_subvolumes()
        count = self.count_subvolumes(limit)
        for position in range(count):
            yield self._subvolume(position * total // count)

    def _subvolume(self, number: int) -> Subvolume:
        trajectory = int(self._first_numbers.searchsorted(number, "right")) - 1
        split = self._splitter.splits[self._splitter.grid_of_trajectory[trajectory]]
        number_in_trajectory = number - self._first_numbers[trajectory]
        part_in_time, part_in_space = divmod(number_in_trajectory, len(split.subvolumes))
        first_frame = part_in_time * split.frames_per_read
        stop_frame = min(first_frame + split.frames_per_read, self._frame_counts[trajectory])
        corner, shape = split.subvolumes[part_in_space]
        return Subvolume(trajectory, range(first_frame, stop_frame), corner, shape)

    def samples_overlapping(self, subvolume: Subvolume) -> list[int]:
        """The indices of the split's samples that hold some of the subvolume's frames."""
        samples = int64_array(self._catalog.samples_of(subvolume.trajectory))
        time_axis = self._field.geometry.time
        if self._splitter.reads_whole_windows:
            samples = samples[subvolume.frames]
        elif time_axis:
            frames_by_sample = self._catalog.windows_of(samples).frames(
                int64_array(time_axis.offsets)
            )
            samples = samples[np.isin(frames_by_sample, subvolume.frames).any(axis=1)]
        return list(samples.tolist())

    def locate(self, subvolume: Subvolume) -> Location:
        """The file, row and frame at which the subvolume begins."""
        index = self._index_of_frame(subvolume.trajectory, subvolume.frames.start)
        return self._frame_catalog.locate(index)

    def summarize(
        self, subvolumes: Iterable[Subvolume], summarize_values: Callable[[Array], Summary]
    ) -> Iterator[Outcome[Summary]]:
        """Read subvolumes on several threads, and yield each in order with its summary.

        `summarize_values` gets the normalised values in float64, with a row per channel. The error
        of a subvolume that cannot be read takes the place of its summary.
        """

        def read_and_summarize(subvolume: Subvolume) -> Outcome[Summary]:
            try:
                return subvolume, summarize_values(self.read_normalized(subvolume))
            except DataError as error:
                return subvolume, error

        with ThreadPoolExecutor(self._threads) as pool:
            # Unlike `pool.map`, this does not queue up all the subvolumes at once.
            pending: collections.deque[Future[Outcome[Summary]]] = collections.deque()
            for subvolume in subvolumes:
                pending.append(pool.submit(read_and_summarize, subvolume))
                if len(pending) > self._threads:
                    yield pending.popleft().result()
            for future in pending:
                yield future.result()

    def read_excerpts(self, limit: int, max_shape: Sequence[int]) -> Iterator[Array]:
        """Yield up to `limit` small arrays from places that are spread over the split.

        Each is a part of one frame as stored, with the axes (c, x, y, z).
        """
        places = [self._place_excerpt(subvolume, max_shape) for subvolume in self.subvolumes(limit)]
        for place in dict.fromkeys(places):
            with contextlib.suppress(DataError):  # `check` lists unreadable samples elsewhere
                yield self._read_stored(place)[:, 0]

    def _place_excerpt(self, subvolume: Subvolume, max_shape: Sequence[int]) -> Subvolume:
        """One frame of at most `max_shape` cells, as near the subvolume's corner as it fits."""
        grid_shape = self._splitter.grid_shapes[
            self._splitter.grid_of_trajectory[subvolume.trajectory]
        ]
        shape = np.minimum(max_shape, grid_shape)
        corner = np.minimum(subvolume.corner, grid_shape - shape)
        middle_frame = subvolume.frames[len(subvolume.frames) // 2]  # the first is often blank
        return Subvolume(
            trajectory=subvolume.trajectory,
            frames=range(middle_frame, middle_frame + 1),
            corner=tuple(corner.tolist()),
            shape=tuple(shape.tolist()),
        )

    def read_normalized(self, subvolume: Subvolume) -> Array:
        """Read the values and apply the field's `normalize` steps. Each row is a channel."""
        stored = self._read_stored(subvolume)
        by_channel = np.ascontiguousarray(stored).reshape(len(stored), -1)
        # The steps take the axes (sample, cell, channel).
        normalized = apply_all(self._field.steps, by_channel.T[None])
        return np.asarray(normalized[0].T)

    def _read_stored(self, subvolume: Subvolume) -> Array:
        cutout_reader = self._splitter.cutout_reader(len(subvolume.frames), subvolume.shape)
        index = self._index_of_frame(subvolume.trajectory, subvolume.frames.start)
        return read_stored(self._field, cutout_reader, Draws.single(index, subvolume.corner))

    def _index_of_frame(self, trajectory: int, frame: int) -> int:
        return self._frame_catalog.samples_of(trajectory)[frame]


def _default_threads() -> int:
    """As many threads as a loader would use if it were alone on this machine."""
    only_rank = ranks.Rank(0, 1, ranks.NO_LAUNCHER)
    return node.default_threads(node.find_place(only_rank, gpus=0))
