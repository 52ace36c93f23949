"""The attributes of a dataset, as the code for CF's conventions sees them in any format."""

import abc

from dali_cosmo._arrays import Array
from dali_cosmo._formats.declaration import is_date_units

# Each of these lists other datasets, which only describe this one's grid.
_NAMING_GRID_VARIABLES = (b"coordinates", b"bounds", b"climatology")


class Attributes(abc.ABC):
    """The attributes of one dataset or group.

    Names are bytes, as HDF5 gives them: a first start lists those of every dataset, and would
    otherwise spend time on decoding them.
    """

    names: set[bytes]

    @abc.abstractmethod
    def values(self, name: bytes) -> Array:
        """Read an attribute as a flat array, which is empty if there is no such attribute."""

    def text(self, name: bytes) -> str:
        """Read an attribute as text, which is empty if there is no such attribute."""
        if name not in self.names:
            return ""
        return "".join(map(as_text, self.values(name).tolist()))

    def units_and_calendar(self) -> tuple[str, str]:
        """Read the `units`, and the `calendar` if they are units of dates."""
        units = self.text(b"units").strip()
        if is_date_units(units):
            return units, self.text(b"calendar")
        return units, ""

    def grid_variables(self) -> list[str]:
        """List the names of the datasets that describe this one's grid, such as its bounds."""
        names = []
        for attribute in _NAMING_GRID_VARIABLES:
            names += self.text(attribute).split()
        return names


def as_text(value: object) -> str:
    """Convert a stored value to text. Bytes that are not UTF-8 do not make it fail."""
    if type(value) is bytes:
        return value.decode(errors="replace")
    return str(value)
