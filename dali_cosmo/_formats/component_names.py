"""Tells vectors and their components by their names: `velocity_x`, `E/y`, `vx3`, `u10`."""

import re
from collections.abc import Iterable
from typing import NamedTuple

_PSEUDOVECTOR = r"b|bx|bcc|b_?field|mag|magnetic(_?field)?|vort|vorticity|curl\w*"
_VECTOR = (
    r"u|v|vx|vel|velocity|velocities|mom|momentum|e|e_?field|electric(_?field)?|j|current|dis|disp"
    r"|displacement|force|accel|acceleration|wind|" + _PSEUDOVECTOR
)
_WINDS = {"u": "x", "v": "y", "w": "z"}


class NamedVector(NamedTuple):
    name: str  # the path without its direction
    paths: dict[str, str]  # for each direction that is there, in x, y, z order

    @property
    def key(self) -> str:
        return marking_key(self.name)


def is_vector(path: str) -> bool:
    return _ends_in(_VECTOR, path)


def marking_key(path: str) -> str:
    """The spec's key for a vector of this name."""
    return "pseudovectors" if _ends_in(_PSEUDOVECTOR, path) else "vectors"


def is_pseudoscalar(path: str) -> bool:
    """Whether a lone number of this name changes sign in a mirror, as a 2-D vorticity does."""
    return _ends_in(r"vort|vorticity|curl\w*|zeta|psi|stream_?function|helicity", path)


def is_tensor_component(path: str) -> bool:
    """As `Pxx`, `stress_xy` and `T/zz` are, but not `galaxy`."""
    return bool(re.search(r"(^|/)(.*[_.-]|[a-z])?[xyz]{2}$", path, re.I))


def vectors_among(paths: Iterable[str]) -> list[NamedVector]:
    """A component with no others beside it counts only if its name is that of a vector."""
    paths = [path for path in paths if not is_tensor_component(path)]
    found: dict[tuple[str, str], dict[str, str]] = {}
    for path in paths:
        if reading := _read(path):
            name, direction, style = reading
            found.setdefault((name, style), {})[direction] = path
    vectors = []
    for (name, style), own in found.items():
        if style == "digit":
            first = min(own)
            if first > "1" or len(own) not in (2, 3) or int(max(own)) - int(first) >= len(own):
                continue
            own = {"xyz"[int(digit) - int(first)]: path for digit, path in own.items()}
        if len(own) > 1 or (style == "letter" and is_vector(name)):
            vectors.append(NamedVector(name, dict(sorted(own.items()))))
    return vectors


def _read(path: str) -> tuple[str, str, str] | None:
    """The vector's name, the direction, and how that is written."""
    folder, slash, leaf = path.rpartition("/")
    if found := re.fullmatch(r"([uvw])([0-9]{2,}\w*)?", leaf, re.I):
        return f"{folder}{slash}velocity{found[2] or ''}", _WINDS[found[1].lower()], "wind"
    if (found := re.fullmatch(r"([xyz])[_-]?(.+)", leaf, re.I)) and is_vector(found[2]):
        return folder + slash + found[2], found[1].lower(), "letter"
    if found := re.fullmatch(r"(.+?)[_./-]?([xyz])", path, re.I):
        return found[1], found[2].lower(), "letter"
    if (found := re.fullmatch(r"(.+?)[_./-]?([0-9])", path)) and is_vector(found[1]):
        return re.sub(r"\b([vVbB])x$", r"\1", found[1]), found[2], "digit"  # vx1 is v along x1
    return None


def _ends_in(names: str, path: str) -> bool:
    return bool(re.search(rf"(^|[/_. -])({names})$", path, re.I))
