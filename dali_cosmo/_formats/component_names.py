"""Tells vectors and their components by their names: `velocity_x`, `E/y`, `vx3`, `u10`."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

_PSEUDOVECTOR = r"b|bx|bcc|b_?field|mag|magnetic(_?field)?|vort|vorticity|curl\w*"
_VECTOR = (
    r"u|v|vx|vel|velocity|velocities|mom|momentum|e|e_?field|electric(_?field)?|j|current|dis|disp"
    r"|displacement|force|accel|acceleration|wind|" + _PSEUDOVECTOR
)
_SPIN2 = r"gamma|shear|reduced_?shear|g|e|eps|epsilon|ell|ellip|ellipticity"
_NUMBERED_SPIN2 = re.compile(
    rf"((?:.*[/_. -])?(?:{_SPIN2})[_./-]?)([0-3]|plus|cross|re|im|real|imag)((?:[_./-].*)?)", re.I
)
_STOKES = re.compile(r"((?:.*[/_. -])?(?:stokes)?)([qu])((?:[_./-].*)?)", re.I)
_SPIN2_PARTS = {
    **dict.fromkeys(["plus", "re", "real", "q"], "1"),
    **dict.fromkeys(["cross", "im", "imag", "u"], "2"),
}
_WINDS = {"u": "x", "v": "y", "w": "z"}


class NamedVector(NamedTuple):
    name: str  # the path without its direction
    paths: dict[str, str]  # for each direction that is there, in x, y, z order
    is_spin2: bool = False  # then its two parts are "1" and "2"

    @property
    def key(self) -> str:
        return "spin2" if self.is_spin2 else marking_key(self.name)

    @property
    def noun(self) -> str:
        return "spin-2 pair" if self.is_spin2 else self.key[:-1]


def is_vector(path: str) -> bool:
    return _ends_in(_VECTOR, path)


def marking_key(path: str) -> str:
    """The spec's key for a vector of this name."""
    return "pseudovectors" if _ends_in(_PSEUDOVECTOR, path) else "vectors"


def is_spin2(path: str) -> bool:
    """Whether a dataset of two channels by this name holds such a pair."""
    return _ends_in(_SPIN2 + r"|q_?u|stokes_?q_?u", path) and not _ends_in("e|g", path)


def spin2_among(paths: Iterable[str]) -> list[NamedVector]:
    """Pairs such as `gamma1` and `gamma2`, `e1` and `e2`, or `Q` and `U`."""
    found: dict[str, dict[str, str]] = {}
    paths = list(paths)
    for path in paths:
        if named := _NUMBERED_SPIN2.fullmatch(path):
            name = (named[1] + named[3]).rstrip("_./-")
            found.setdefault(name, {})[_SPIN2_PARTS.get(named[2].lower(), named[2])] = path
        elif (named := _STOKES.fullmatch(path)) and not _is_humidity_or_wind(named, paths):
            name = f"{named[1]}polarization{named[3]}"
            found.setdefault(name, {})[_SPIN2_PARTS[named[2].lower()]] = path
    pairs = {name: own for name, own in found.items() if own.keys() == {"1", "2"}}
    return [NamedVector(name, dict(sorted(own.items())), True) for name, own in pairs.items()]


def is_pseudoscalar(path: str) -> bool:
    """Whether a lone number of this name changes sign in a mirror, as a 2-D vorticity does."""
    return _ends_in(r"vort|vorticity|curl\w*|zeta|psi|stream_?function|helicity", path)


def is_tensor_component(path: str) -> bool:
    """As `Pxx`, `stress_xy` and `T/zz` are, but not `galaxy`."""
    return bool(re.search(r"(^|/)(.*[_.-]|[a-z])?[xyz]{2}$", path, re.I))


def vectors_among(paths: Iterable[str]) -> list[NamedVector]:
    """A component with no others beside it counts only if its name is that of a vector."""
    paths = [path for path in paths if not is_tensor_component(path)]
    vectors = spin2_among(paths)
    paths = [path for path in paths if not any(path in own.paths.values() for own in vectors)]
    found: dict[tuple[str, str], dict[str, str]] = {}
    for path in paths:
        if reading := _read(path):
            name, direction, style = reading
            found.setdefault((name, style), {})[direction] = path
    for (name, style), own in found.items():
        if style == "digit":
            first = min(own)
            if first > "1" or len(own) not in (2, 3) or int(max(own)) - int(first) >= len(own):
                continue
            own = {"xyz"[int(digit) - int(first)]: path for digit, path in own.items()}
        if len(own) > 1 or (style == "letter" and is_vector(name)):
            vectors.append(NamedVector(name, dict(sorted(own.items()))))
    return vectors


def _is_humidity_or_wind(named: re.Match[str], paths: Sequence[str]) -> bool:
    """Weather has q and u too, but with a v. Stokes's V comes with an I."""
    beside = {path.lower() for path in paths}
    has_v, has_i = (f"{named[1]}{letter}{named[3]}".lower() in beside for letter in "vi")
    return has_v and not has_i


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
