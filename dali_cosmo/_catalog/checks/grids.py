"""Refuses a `symmetry` or a `periodic` that the files' coordinates contradict."""

from collections.abc import Mapping, Sequence

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._catalog.checks import coordinates as rulers
from dali_cosmo._catalog.checks.alignment import Member
from dali_cosmo._catalog.fields.field import Field
from dali_cosmo._errors import SpecError
from dali_cosmo._sampling.symmetry import Symmetry
from dali_cosmo._spec.schema import Schema
from dali_cosmo._spec.values import SPACE

_NEGLIGIBLE = 0.05  # of a cell
Shifts = dict[tuple[str, int], Array]  # for each of the fields' datasets: a number for each axis


def require_fitting_grids(
    schema: Schema, fields: Mapping[str, Field], each_group: Sequence[Sequence[Member]]
) -> None:
    for members in _one_of_each_grid(each_group):
        for member in members:
            _require_no_repeated_end(schema, fields[member.key.removeprefix("fields.")], member)
        # Whether a finer grid's coordinates name its cells' centres or their edges cannot be told.
        for resolution in {member.resolution for member in members}:
            alike = [own for own in members if own.is_compared and own.resolution == resolution]
            _require_unstaggered(fields, alike)


def _one_of_each_grid(each_group: Sequence[Sequence[Member]]) -> list[list[Member]]:
    found: dict[object, list[Member]] = {}
    for members in each_group:
        of_fields = [member for member in members if member.key.startswith("fields.")]
        grid = tuple(
            stretch.dimension
            for member in of_fields
            for axis in SPACE
            for stretch in member.rulers.get(axis, ())
        )
        found.setdefault(grid, of_fields)
    return list(found.values())


def _require_no_repeated_end(schema: Schema, field: Field, member: Member) -> None:
    for axis in field.geometry.space:
        ruler = member.rulers.get(axis.name, ())
        model = rulers.model_of(ruler)
        wraps = axis.is_periodic and (axis.is_shifted or axis.pad)
        if not (wraps and model and model.circle) or axis.name in schema.periods:
            continue
        values = rulers.values_of(ruler, model)
        steps = abs(rulers.wrapped(np.diff(values), model))
        comes_round = np.flatnonzero(steps.cumsum() > model.circle - _NEGLIGIBLE * steps)
        if len(comes_round):
            cells = int(comes_round[0]) + 1
            lengths = {name: schema.periods.get(name, "null") for name in schema.periodic_axes}
            lengths[axis.name] = cells // member.resolution
            keys = ", ".join(f"{name}: {length}" for name, length in lengths.items())
            raise SpecError(
                f"periodic: at cell {cells} of {axis.name}, {rulers.described(ruler, cells)}. That "
                "is a full turn from cell 0, so a crop that wraps around would hold it twice. "
                f"Write `periodic: {{{keys}}}`."
            )


def _require_unstaggered(fields: Mapping[str, Field], members: Sequence[Member]) -> None:
    """A symmetry must leave the datasets lying towards each other as they are stored."""
    geometry = next(iter(fields.values())).geometry
    if not (members[1:] and geometry.symmetries[1:]):
        return
    by_axis = [_shifts_on(axis, members) for axis in geometry.names]
    if not np.nan_to_num(by_axis).any():
        return
    shifts = dict(zip((member[:2] for member in members), np.transpose(by_axis), strict=True))
    for symmetry in geometry.symmetries[1:]:
        moves = _moves(fields, shifts, symmetry)
        spreads = np.fmax.reduce(moves) - np.fmin.reduce(moves)
        for place in np.flatnonzero(spreads > _NEGLIGIBLE).tolist():
            is_staggered = np.nan_to_num(by_axis[place]).any()
            place = place if is_staggered else symmetry.order[place]
            raise _staggered(geometry.names[place], members, by_axis[place])


def _shifts_on(axis: str, members: Sequence[Member]) -> list[float]:
    """How many cells each lies further along than the first. NaN where nothing tells."""
    each_ruler = [member.rulers.get(axis, ()) for member in members]
    declared = [own for own in each_ruler if own and own[0].dimension.name and own[0].cells > 1]
    model = min(declared, key=rulers.is_index, default=())
    shifts = []
    for ruler in each_ruler:
        if not any(ruler is own for own in declared):
            shifts.append(np.nan)
        elif (apart := rulers.offsets(model, ruler, (1, 1))) is not None:
            shifts.append(float(np.sort(apart)[np.isfinite(apart).sum() // 2]))
        else:
            shifts.append(ruler[0].dimension.shift - model[0].dimension.shift)
    return shifts


def _moves(fields: Mapping[str, Field], shifts: Shifts, symmetry: Symmetry) -> Array:
    """For each delivered channel: how far its values lie from where they do without a symmetry."""
    moves = [np.full(len(symmetry.order), np.nan)]
    for name, field in fields.items():
        datasets = [(f"fields.{name}", dataset) for dataset, _ in field.cutout.channels]
        for own, taken in zip(field.picks, field.channels_under(symmetry)[0], strict=True):
            if datasets[own] in shifts and datasets[taken] in shifts:
                turned = shifts[datasets[taken]][list(symmetry.order)] * symmetry.signs
                moves.append(turned - shifts[datasets[own]])
    return np.array(moves)


def _staggered(axis: str, members: Sequence[Member], shifts: Sequence[float]) -> SpecError:
    first, last = members[int(np.nanargmin(shifts))], members[int(np.nanargmax(shifts))]
    one, other = first.rulers[axis][0], last.rulers[axis][0]
    return SpecError(
        f"symmetry: on {axis}, {other.dataset} in {other.path} lies "
        f"{np.nanmax(shifts) - np.nanmin(shifts):.2g} cells further along than {one.dataset} in "
        f"{one.path}, as on a staggered grid. Turning {axis} would shift them against each other. "
        f"Take {axis} out of `symmetry`, or store both on the cells' centres. If the shift does "
        f"not matter, write `align: position` in {last.key}."
    )
