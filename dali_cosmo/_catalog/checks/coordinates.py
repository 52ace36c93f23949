"""A *ruler* is a dataset's coordinates along one axis. Here two are held against each other."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._formats.cf.units import conversion
from dali_cosmo._formats.declaration import Coordinates, Dimension

_SAME_WITHIN = 0.01  # of the smallest step
_FLOAT32_NOISE = 2.0**-22


class Stretch(NamedTuple):
    """The part of a ruler that one file holds."""

    dimension: Dimension
    cells: int
    path: str
    dataset: str

    @property
    def coordinates(self) -> Coordinates | None:
        own = self.dimension.coordinates
        return own if own and own.cells == self.cells else None


Ruler = Sequence[Stretch]  # of a join along its axis, several


def model_of(ruler: Ruler) -> Coordinates | None:
    """The first coordinates that it has, in whose units all are counted."""
    return next((stretch.coordinates for stretch in ruler if stretch.coordinates), None)


def is_index(ruler: Ruler) -> bool:
    """Whether its numbers only count the cells of each file."""
    return all(not own.coordinates or own.coordinates.is_index for own in ruler)


def values_of(ruler: Ruler, model: Coordinates) -> Array:
    """In the model's units. NaN where a file has none, or its dates cannot be related."""
    parts = []
    for stretch in ruler:
        own = stretch.coordinates
        how = own and conversion(own, model)
        if own is None or how is None:
            parts.append(np.full(stretch.cells, np.nan))
        else:
            parts.append(own.values if how == (1, 0) else own.values * how[0] + how[1])
    return np.concatenate(parts)


def wrapped(differences: Array, model: Coordinates) -> Array:
    """Between angles, the shorter way round."""
    if not model.circle:
        return differences
    return np.asarray(differences - model.circle * np.round(differences / model.circle))


def are_alike(one: Ruler, other: Ruler) -> bool:
    """Whether they declare the very same, as most do. That needs no arithmetic."""
    return len(one) == len(other) and all(
        own[:2] == theirs[:2] for own, theirs in zip(one, other, strict=True)
    )


def first_difference(one: Ruler, other: Ruler, cells: slice = slice(None)) -> int | None:
    """The first of these cells at which their coordinates or names differ."""
    if are_alike(one, other):
        return None
    count = min(sum(stretch.cells for stretch in ruler) for ruler in (one, other))
    words, their_words = _words_of(one), _words_of(other)
    if min(len(words), len(their_words)) >= count:
        return next((at for at in range(count)[cells] if words[at] != their_words[at]), None)
    if not (pair := _comparable(one, other)):
        return None
    model, theirs = pair
    if conversion(theirs, model) is None:
        return next(iter(range(count)[cells]), None)
    values = values_of(one, model)[:count]
    their_values = values_of(other, model)[:count]
    steps = abs(wrapped(np.diff(values), model))
    step = steps[steps > 0].min(initial=np.inf)
    noise = np.maximum(_noise(values), _noise(their_values))
    allowed = noise if step == np.inf else noise.clip(_SAME_WITHIN * step, step / 4)
    differs = (abs(wrapped(their_values - values, model)) > allowed)[cells]
    return range(count)[cells][differs.argmax()] if differs.any() else None


def offsets(one: Ruler, other: Ruler, resolutions: tuple[int, int]) -> Array | None:
    """In space: by how many cells of the base grid the other's centres lie further along."""
    if not (pair := _comparable(one, other)):
        return None
    model, theirs = pair
    if model.is_index and theirs.is_index:
        return None
    centres, their_centres = (
        _centres(values_of(ruler, model), resolution, model)
        for ruler, resolution in zip((one, other), resolutions, strict=True)
    )
    if (count := min(len(centres), len(their_centres))) < 2:
        return None
    steps = wrapped(np.diff(centres[:count]), model)
    before, after = np.append(steps[0], steps), np.append(steps, steps[-1])
    widths = np.where(abs(before) > abs(after), before, after)
    apart = wrapped(their_centres[:count] - centres[:count], model)
    apart[abs(apart) <= np.minimum(_noise(centres[:count]), abs(widths) / 4)] = 0
    with np.errstate(all="ignore"):
        return np.asarray(apart / widths)


def described(ruler: Ruler, cell: int) -> str:
    """As in "lat is 40 degrees_north for v in b.h5"."""
    for stretch in ruler:
        if cell < stretch.cells:
            break
        cell -= stretch.cells
    if own := stretch.coordinates:
        calendar = f" ({own.calendar})" * bool(own.calendar)
        value = f"{own.values[cell]:.12g} {own.units}".strip() + calendar
    else:
        value = repr((*stretch.dimension.words[cell:], "unknown")[0])
    name = stretch.dimension.name or "the coordinate"
    return f"{name} is {value:.120} for {stretch.dataset} in {stretch.path}"


def _comparable(one: Ruler, other: Ruler) -> tuple[Coordinates, Coordinates] | None:
    """The model of each. A count of cells says nothing beside coordinates that have units."""
    model, theirs = model_of(one), model_of(other)
    if not (model and theirs):
        return None
    for ruler, opposite in ((one, theirs), (other, model)):
        if is_index(ruler) and (opposite.units or ruler[1:]):
            return None
    return model, theirs


def _words_of(ruler: Ruler) -> list[str]:
    return [word for stretch in ruler for word in stretch.dimension.words]


def _centres(values: Array, resolution: int, model: Coordinates) -> Array:
    blocks = values[: len(values) // resolution * resolution].reshape(-1, resolution)
    return np.asarray(blocks[:, 0] + wrapped(blocks - blocks[:, :1], model).mean(1))


def _noise(values: Array) -> Array:
    """By how much each may have been rounded. Only float32's own values can have been in one."""
    with np.errstate(over="ignore"):
        was_float32 = np.array_equal(values.astype(np.float32), values, equal_nan=True)
    return np.asarray(abs(values) * (_FLOAT32_NOISE if was_float32 else 1e-12))
