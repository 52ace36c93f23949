"""Reads what CF's attributes declare about a variable: its units, dimensions and coordinates.

*Variable* is CF's word for an HDF5 dataset or a Zarr array. A *coordinate variable* holds the
coordinates of one dimension. The attribute `coordinates` names further, *auxiliary* ones, each of
which lies along a dimension or is a single value.

The formats differ in how they tie a variable to its dimensions. So each subclasses `Variable` and
`DeclarationReader` to find things, and what those things mean is decided here.
"""

import abc
from collections.abc import Iterable, Sequence
from typing import Generic, NamedTuple, TypeVar

from dali_cosmo._arrays import Array
from dali_cosmo._formats.cf.attributes import Attributes
from dali_cosmo._formats.cf.coordinates import (
    bare_dimension,
    is_level,
    is_time_series,
    make_dimension,
)
from dali_cosmo._formats.declaration import (
    UNKNOWN,
    Declaration,
    Dimension,
    is_date_units,
    letter_by_name,
)


class Variable(abc.ABC):
    """A dataset in an open file, with its attributes."""

    @property
    @abc.abstractmethod
    def attributes(self) -> Attributes: ...

    @property
    @abc.abstractmethod
    def shape(self) -> tuple[int, ...]: ...

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @abc.abstractmethod
    def read_coordinates(self) -> Array | None:
        """Read its values, with at least one axis. None if they cannot be coordinates."""

    def read_dimension(self, name: str, letter: str) -> Dimension | None:
        """Make the dimension whose coordinates it holds. None if they cannot be coordinates."""
        values = self.read_coordinates()
        if values is None:
            return None
        return make_dimension(name, letter, values, self.attributes)

    def as_dimension(self, name: str, letter: str) -> Dimension:
        """Make the dimension of which it is the coordinate variable, if need be a bare one."""
        return self.read_dimension(name, letter) or bare_dimension(name, letter)


def axis_letter(name: str, coordinate: Variable | None) -> str:
    """Tell what a dimension is by its name, or else by its coordinate variable's attributes.

    CF's axis Z is left out, since models take levels as channels.
    """
    letter = letter_by_name(name)
    if letter != UNKNOWN or coordinate is None:
        return letter
    axis = coordinate.attributes.text(b"axis")
    if axis in ("X", "Y", "T"):
        return axis.lower()
    if is_date_units(coordinate.attributes.text(b"units")):
        return "t"
    return UNKNOWN


class _Auxiliary(NamedTuple):
    """An auxiliary coordinate."""

    along: str | None  # the name of the dimension that it lies along; None for a single value
    dimension: Dimension  # its name and values


AnyVariable = TypeVar("AnyVariable", bound=Variable)


class DeclarationReader(abc.ABC, Generic[AnyVariable]):
    """Reads the declarations of the variables in one open file. Each coordinate is read once."""

    def __init__(self) -> None:
        self._auxiliaries: dict[str, _Auxiliary | None] = {}  # by path

    @abc.abstractmethod
    def find_variable(self, path: str) -> AnyVariable | None:
        """Open the variable at a path, if there is one."""

    @abc.abstractmethod
    def find_first_coordinate(self, path: str, variable: AnyVariable) -> AnyVariable | None:
        """Open the coordinate variable of a variable's first dimension, if it has one."""

    @abc.abstractmethod
    def read_dimensions(self, path: str, variable: AnyVariable) -> tuple[Dimension, ...]:
        """Read a dimension for each axis of the variable, or none if it declares none."""

    @abc.abstractmethod
    def resolve_auxiliary(self, path: str, name: str) -> str | None:
        """Give the path for a name in the `coordinates` of the variable at `path`, or None."""

    @abc.abstractmethod
    def read_auxiliary(self, path: str, name: str, auxiliary: AnyVariable) -> Dimension | None:
        """Read the auxiliary coordinate at `path`, or give None to pass over it."""

    def read_as_times(self, variable: AnyVariable) -> Dimension:
        """Take a variable of one axis, which holds times, as the coordinates of that axis."""
        return variable.as_dimension("", "t")

    def read_as_coordinate(self, path: str, variable: AnyVariable) -> Dimension | None:
        """Give the dimension of a coordinate variable that does not list it as its own."""
        return None

    def read_declaration(self, path: str, variable: AnyVariable) -> Declaration | None:
        """Read the units and dimensions of the variable at `path`. None if it has neither."""
        units, calendar = self._find_units_holder(path, variable).attributes.units_and_calendar()
        dimensions = self.read_dimensions(path, variable)
        if variable.ndim == 1 and all(map(_lacks_coordinates, dimensions)):
            # Its own values may be the coordinates of its axis.
            if is_time_series(path, units):
                dimensions = (self.read_as_times(variable),)
            elif dimension := self.read_as_coordinate(path, variable):
                dimensions = (dimension,)
        auxiliaries = self._list_auxiliaries(path, variable)
        if not units and not dimensions:
            return None
        if not auxiliaries:
            return Declaration(units, calendar, dimensions)

        scalars = [auxiliary.dimension for auxiliary in auxiliaries if auxiliary.along is None]
        return Declaration(
            units,
            calendar,
            dimensions=tuple(_attach_auxiliaries(axis, auxiliaries) for axis in dimensions),
            instant=_pick_time(scalars),
            levels=tuple(scalar for scalar in scalars if is_level(scalar.name)),
        )

    def _find_units_holder(self, path: str, variable: AnyVariable) -> AnyVariable:
        """Find the variable whose units apply: itself, or the coordinate whose `bounds` it is."""
        if b"units" in variable.attributes.names or variable.shape[1:] != (2,):
            return variable
        coordinate = self.find_first_coordinate(path, variable)
        name = path.rpartition("/")[2]
        if coordinate is not None and coordinate.attributes.text(b"bounds") == name:
            return coordinate
        return variable

    def _list_auxiliaries(self, path: str, variable: AnyVariable) -> list[_Auxiliary]:
        """List the usable ones of the coordinates that the attribute `coordinates` names."""
        auxiliaries = []
        for name in variable.attributes.text(b"coordinates").split():
            auxiliary_path = self.resolve_auxiliary(path, name)
            if auxiliary_path is None:
                continue
            if auxiliary_path not in self._auxiliaries:
                self._auxiliaries[auxiliary_path] = self._load_auxiliary(auxiliary_path, name)
            auxiliary = self._auxiliaries[auxiliary_path]
            if auxiliary is not None:
                auxiliaries.append(auxiliary)
        return auxiliaries

    def _load_auxiliary(self, path: str, name: str) -> _Auxiliary | None:
        variable = self.find_variable(path)
        if variable is None:  # a variable is often copied without its coordinates
            return None
        dimension = self.read_auxiliary(path, name, variable)
        if dimension is None:
            return None
        if variable.ndim == 0:
            return _Auxiliary(None, dimension)
        its_dimensions = self.read_dimensions(path, variable)
        if not its_dimensions:
            return None
        return _Auxiliary(its_dimensions[0].name, dimension)


def _attach_auxiliaries(dimension: Dimension, auxiliaries: Sequence[_Auxiliary]) -> Dimension:
    """Add to a dimension the auxiliary coordinates that lie along it."""
    along_it = tuple(
        auxiliary.dimension for auxiliary in auxiliaries if auxiliary.along == dimension.name
    )
    best = _pick_best_coordinates(dimension, along_it)
    return dimension._replace(coordinates=best.coordinates, auxiliaries=along_it)


def _pick_best_coordinates(dimension: Dimension, auxiliaries: Sequence[Dimension]) -> Dimension:
    """Pick an auxiliary that gives a dimension's places or times more fully, or else itself."""
    if dimension.letter in "xyz":
        if _lacks_coordinates(dimension):
            for auxiliary in auxiliaries:
                if auxiliary.letter == dimension.letter:
                    return auxiliary
        return dimension
    time = _pick_time(auxiliaries)
    if time is None or _has_dates(dimension):
        return dimension
    if _lacks_coordinates(dimension) or _has_dates(time):
        return time
    return dimension


def _pick_time(candidates: Iterable[Dimension]) -> Dimension | None:
    """Pick the coordinate that gives the data's time, if any does.

    A forecast has both its start and the time for which it is valid, and the latter is preferred.
    """
    times = []
    for candidate in candidates:
        if candidate.coordinates and (candidate.letter == "t" or _has_dates(candidate)):
            times.append(candidate)
    return min(
        times, key=lambda time: (time.name != "valid_time", time.letter != "t"), default=None
    )


def _has_dates(dimension: Dimension) -> bool:
    return dimension.coordinates is not None and is_date_units(dimension.coordinates.units)


def _lacks_coordinates(dimension: Dimension) -> bool:
    """Whether it has no coordinates, or only a count of its cells."""
    if dimension.names:
        return False
    return dimension.coordinates is None or dimension.coordinates.is_index
