"""Refuses a `symmetry` or a `periodic` that the files' coordinates contradict.

- A longitude whose last cell repeats its first cannot wrap around: a crop would hold it twice.
- On a staggered grid, some datasets lie on the cells' faces and others on their centres. Mirroring
  all their arrays alike would move the faces to the other side of the centres.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._catalog.checks.alignment import SampleDataset
from dali_cosmo._catalog.checks.coordinates import (
    AxisCoordinate,
    convert_values,
    describe_cell,
    find_reference,
    is_index,
    measure_offsets,
    wrap_angles,
)
from dali_cosmo._catalog.fields.field import Field
from dali_cosmo._errors import SpecError
from dali_cosmo._formats.declaration import Dimension
from dali_cosmo._sampling.symmetry import Symmetry
from dali_cosmo._spec.schema import Schema
from dali_cosmo._spec.values import SPACE

_NEGLIGIBLE = 0.05  # of a cell
_FIELD_PREFIX = "fields."

# By a dataset's key and number: how many cells it lies further along each spatial axis.
_ShiftsByDataset = dict[tuple[str, int], Array]


def require_fitting_grids(
    schema: Schema,
    fields: Mapping[str, Field],
    datasets_by_group: Sequence[Sequence[SampleDataset]],
) -> None:
    """Raise a `SpecError` if any group's coordinates forbid the spec's wrapping or symmetries."""
    for datasets in _list_distinct_grids(datasets_by_group):
        for dataset in datasets:
            field = fields[dataset.key.removeprefix(_FIELD_PREFIX)]
            _require_no_repeated_end(schema, field, dataset)
        # Whether a finer grid's coordinates name its cells' centres or their edges cannot be told,
        # so only datasets of one resolution are compared.
        compared = [dataset for dataset in datasets if dataset.is_compared]
        for resolution in {dataset.resolution for dataset in datasets}:
            same_resolution = [dataset for dataset in compared if dataset.resolution == resolution]
            _require_unstaggered(fields, same_resolution)


def _list_distinct_grids(
    datasets_by_group: Sequence[Sequence[SampleDataset]],
) -> list[list[SampleDataset]]:
    """List the fields' datasets of one group for each distinct set of spatial coordinates."""
    datasets_by_grid: dict[object, list[SampleDataset]] = {}
    for datasets in datasets_by_group:
        field_datasets = [dataset for dataset in datasets if dataset.key.startswith(_FIELD_PREFIX)]
        dimensions: list[Dimension] = []
        for dataset in field_datasets:
            for axis in SPACE:
                for part in dataset.coordinates.get(axis, ()):
                    dimensions.append(part.dimension)
        datasets_by_grid.setdefault(tuple(dimensions), field_datasets)
    return list(datasets_by_grid.values())


def _require_no_repeated_end(schema: Schema, field: Field, dataset: SampleDataset) -> None:
    """Refuse to wrap around an angle that has come full circle before its axis ends."""
    for axis in field.geometry.space:
        wraps_around = axis.is_periodic and (axis.crop_may_wrap or axis.pad)
        if not wraps_around or axis.name in schema.periods:
            continue
        coordinate = dataset.coordinates.get(axis.name, ())
        period = _count_cells_in_circle(coordinate)
        if period is None:
            continue
        periods = {name: schema.periods.get(name, "null") for name in schema.periodic_axes}
        periods[axis.name] = period // dataset.resolution
        suggestion = ", ".join(f"{name}: {length}" for name, length in periods.items())
        raise SpecError(
            f"periodic: at cell {period} of {axis.name}, {describe_cell(coordinate, period)}. That "
            "is a full turn from cell 0, so a crop that wraps around would hold it twice. "
            f"Write `periodic: {{{suggestion}}}`."
        )


def _count_cells_in_circle(coordinate: AxisCoordinate) -> int | None:
    """Count the cells before an angle is back at its start. None if it never is, or is no angle."""
    reference = find_reference(coordinate)
    if reference is None or not reference.full_circle:
        return None
    steps = abs(wrap_angles(np.diff(convert_values(coordinate, reference)), reference))
    has_come_round = steps.cumsum() > reference.full_circle - _NEGLIGIBLE * steps
    if not has_come_round.any():
        return None
    return int(has_come_round.argmax()) + 1


def _require_unstaggered(fields: Mapping[str, Field], datasets: Sequence[SampleDataset]) -> None:
    """Require each symmetry to leave the datasets lying towards each other as they are stored."""
    geometry = next(iter(fields.values())).geometry
    if len(datasets) < 2 or len(geometry.symmetries) < 2:
        return
    shifts_by_axis = [_measure_shifts(axis, datasets) for axis in geometry.space_names]
    if not np.nan_to_num(shifts_by_axis).any():
        return
    shifts_by_dataset: _ShiftsByDataset = {}
    for dataset, shifts in zip(datasets, np.transpose(shifts_by_axis), strict=True):
        shifts_by_dataset[dataset.key, dataset.number] = shifts

    for symmetry in geometry.symmetries[1:]:  # the first is the identity
        moves = _compute_moves(fields, shifts_by_dataset, symmetry)
        # It does no harm if all channels move alike. `fmax` and `fmin` ignore NaN.
        spreads = np.fmax.reduce(moves) - np.fmin.reduce(moves)
        bad_axes = np.flatnonzero(spreads > _NEGLIGIBLE)
        if len(bad_axes):
            axis = int(bad_axes[0])
            if not np.nan_to_num(shifts_by_axis[axis]).any():
                axis = symmetry.order[axis]  # the staggered one is the axis that took its place
            raise _make_staggered_error(geometry.space_names[axis], datasets, shifts_by_axis[axis])


def _measure_shifts(axis: str, datasets: Sequence[SampleDataset]) -> list[float]:
    """Measure how many cells each dataset lies further along an axis than one of them.

    The shift is NaN where nothing tells.
    """
    coordinates = [dataset.coordinates.get(axis, ()) for dataset in datasets]
    # Measure from the first that has true positions, and is not a mere count of cells.
    origin = min(filter(_can_show_shift, coordinates), key=is_index, default=())
    shifts = []
    for coordinate in coordinates:
        if not _can_show_shift(coordinate):
            shifts.append(np.nan)
            continue
        offsets = measure_offsets(origin, coordinate, resolutions=(1, 1))
        if offsets is None:  # then only a convention, such as WRF's names, can tell
            shifts.append(coordinate[0].dimension.shift - origin[0].dimension.shift)
        else:
            median = np.sort(offsets)[np.isfinite(offsets).sum() // 2]  # NaN is sorted last
            shifts.append(float(median))
    return shifts


def _can_show_shift(coordinate: AxisCoordinate) -> bool:
    """Whether the dataset has a named dimension on the axis, of more than one cell."""
    return bool(coordinate and coordinate[0].dimension.name and coordinate[0].cells > 1)


def _compute_moves(
    fields: Mapping[str, Field], shifts: _ShiftsByDataset, symmetry: Symmetry
) -> Array:
    """Compute how far each delivered channel's values lie from where they do without a symmetry.

    The result has a row for each channel, and a column for each spatial axis.
    """
    moves = [np.full(len(symmetry.order), np.nan)]  # so that there is always a row to reduce
    for name, field in fields.items():
        key = _FIELD_PREFIX + name
        dataset_of_channel = [(key, dataset) for dataset, _ in field.cutout.channels]
        # A symmetry that swaps axes also swaps a vector's components.
        source_channels, _ = field.channels_under(symmetry)
        usual_channels = field.cutout_channels
        for usual_channel, source_channel in zip(usual_channels, source_channels, strict=True):
            usual_shifts = shifts.get(dataset_of_channel[usual_channel])
            source_shifts = shifts.get(dataset_of_channel[source_channel])
            if usual_shifts is not None and source_shifts is not None:
                delivered_shifts = source_shifts[list(symmetry.order)] * symmetry.signs
                moves.append(delivered_shifts - usual_shifts)
    return np.array(moves)


def _make_staggered_error(
    axis: str, datasets: Sequence[SampleDataset], shifts: Sequence[float]
) -> SpecError:
    """Make the error that names the two datasets that lie furthest apart on an axis."""
    lowest = datasets[int(np.nanargmin(shifts))]
    highest = datasets[int(np.nanargmax(shifts))]
    low_part = lowest.coordinates[axis][0]
    high_part = highest.coordinates[axis][0]
    distance = np.nanmax(shifts) - np.nanmin(shifts)
    return SpecError(
        f"symmetry: on {axis}, {high_part.dataset} in {high_part.path} lies {distance:.2g} cells "
        f"further along than {low_part.dataset} in {low_part.path}, as on a staggered grid. A "
        f"symmetry of {axis} would shift them against each other. Take {axis} out of `symmetry`, "
        "or store both on the cells' centres. If the shift does not matter, write "
        f"`align: position` in {highest.key}."
    )
