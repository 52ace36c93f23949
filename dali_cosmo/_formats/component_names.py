"""Recognises vectors and their components by their names: `velocity_x`, `E/y`, `vx3`, `u10`.

A symmetry must change the signs and the order of components, so a spec has to mark them. These
guesses let `inspect --spec` write such marks, and `check` point out those that are missing.
"""

import enum
import re
from collections.abc import Iterable
from typing import NamedTuple

# The names of quantities, as they end a dataset's path.
_PSEUDOVECTOR_NAMES = r"b|bx|bcc|b_?field|mag|magnetic(_?field)?|vort|vorticity|curl\w*"
_VECTOR_NAMES = (
    r"u|v|vx|vel|velocity|velocities|mom|momentum|e|e_?field|electric(_?field)?|j|current|dis|disp"
    r"|displacement|force|accel|acceleration|wind|" + _PSEUDOVECTOR_NAMES
)
_PSEUDOSCALAR_NAMES = r"vort|vorticity|curl\w*|zeta|psi|stream_?function|helicity"
_SPIN2_NAMES = r"gamma|shear|reduced_?shear|g|e|eps|epsilon|ell|ellip|ellipticity"
_STOKES_PAIR_NAMES = r"q_?u|stokes_?q_?u"

# The path of one part of a spin-2 pair, such as `maps/gamma1_smooth` or `stokesQ`.
_NUMBERED_SPIN2_PART = re.compile(
    rf"(?P<before>(?:.*[/_. -])?(?:{_SPIN2_NAMES})[_./-]?)"
    r"(?P<part>[0-3]|plus|cross|re|im|real|imag)"
    r"(?P<after>(?:[_./-].*)?)",
    re.IGNORECASE,
)
_STOKES_PART = re.compile(
    r"(?P<before>(?:.*[/_. -])?(?:stokes)?)(?P<part>[qu])(?P<after>(?:[_./-].*)?)", re.IGNORECASE
)
_SPIN2_PART_NUMBERS = {
    "plus": "1",
    "re": "1",
    "real": "1",
    "q": "1",
    "cross": "2",
    "im": "2",
    "imag": "2",
    "u": "2",
}

# The ways of naming a vector's component: `u10`, `x_velocity`, `velocity_x` and `vel1`.
_WIND = re.compile(r"(?P<letter>[uvw])(?P<height>[0-9]{2,}\w*)?", re.IGNORECASE)
_LETTER_FIRST = re.compile(r"(?P<letter>[xyz])[_-]?(?P<name>.+)", re.IGNORECASE)
_LETTER_LAST = re.compile(r"(?P<name>.+?)[_./-]?(?P<letter>[xyz])", re.IGNORECASE)
_DIGIT_LAST = re.compile(r"(?P<name>.+?)[_./-]?(?P<digit>[0-9])")
_WIND_DIRECTIONS = {"u": "x", "v": "y", "w": "z"}
_TENSOR_COMPONENT = re.compile(r"(^|/)(.*[_.-]|[a-z])?[xyz]{2}$", re.IGNORECASE)


class NamedVector(NamedTuple):
    """Datasets whose names say that they are the components of one vector or spin-2 pair."""

    name: str  # their path without the direction
    paths: dict[str, str]  # by direction, for each that is there, in x, y, z order
    is_spin2: bool = False  # then the keys of `paths` are "1" and "2"

    @property
    def key(self) -> str:
        """The spec's key that marks it."""
        if self.is_spin2:
            return "spin2"
        return marking_key(self.name)

    @property
    def noun(self) -> str:
        """What a message calls it."""
        if self.is_spin2:
            return "spin-2 pair"
        return self.key.removesuffix("s")


class _Notation(enum.Enum):
    """How a component's name gives its direction."""

    WIND = enum.auto()  # u, v, w
    LETTER = enum.auto()  # x, y, z
    DIGIT = enum.auto()  # counted from 0 or from 1


class _Component(NamedTuple):
    """A dataset's path, taken as that of a vector's component."""

    vector: str
    direction: str  # x, y or z; or in the notation DIGIT, the digit
    notation: _Notation


def is_vector(path: str) -> bool:
    """Whether a dataset of this name holds a vector or a pseudovector."""
    return _ends_in_word(path, _VECTOR_NAMES)


def marking_key(path: str) -> str:
    """Give the spec's key for a vector of this name."""
    if _ends_in_word(path, _PSEUDOVECTOR_NAMES):
        return "pseudovectors"
    return "vectors"


def is_spin2(path: str) -> bool:
    """Whether a dataset of two channels by this name holds a spin-2 pair, such as a shear."""
    if _ends_in_word(path, "e|g"):  # without a number, these are more often vectors
        return False
    return _ends_in_word(path, f"{_SPIN2_NAMES}|{_STOKES_PAIR_NAMES}")


def is_pseudoscalar(path: str) -> bool:
    """Whether a lone number of this name changes sign in a mirror, as a 2-D vorticity does."""
    return _ends_in_word(path, _PSEUDOSCALAR_NAMES)


def is_tensor_component(path: str) -> bool:
    """Whether the name ends in two directions: `Pxx`, `stress_xy` and `T/zz`, but not `galaxy`."""
    return bool(_TENSOR_COMPONENT.search(path))


def find_vectors(paths: Iterable[str]) -> list[NamedVector]:
    """Find the spin-2 pairs, and then the vectors, whose components are among these datasets."""
    candidates = [path for path in paths if not is_tensor_component(path)]
    vectors = _find_spin2_pairs(candidates)
    paired: set[str] = set()
    for pair in vectors:
        paired.update(pair.paths.values())

    components: dict[tuple[str, _Notation], dict[str, str]] = {}
    for path in candidates:
        if path in paired:
            continue
        component = _parse_component(path)
        if component is not None:
            by_direction = components.setdefault((component.vector, component.notation), {})
            by_direction[component.direction] = path

    for (name, notation), by_direction in components.items():
        if notation is _Notation.DIGIT:
            by_direction = _digits_to_letters(by_direction)
        # A component with no others beside it counts only if its name is that of a vector.
        counts_alone = notation is _Notation.LETTER and is_vector(name)
        if len(by_direction) > 1 or counts_alone:
            vectors.append(NamedVector(name, dict(sorted(by_direction.items()))))
    return vectors


def _find_spin2_pairs(paths: list[str]) -> list[NamedVector]:
    """Find pairs such as `gamma1` and `gamma2`, `e1` and `e2`, or `Q` and `U`."""
    parts: dict[str, dict[str, str]] = {}  # for each name: the paths by their part's number
    for path in paths:
        if match := _NUMBERED_SPIN2_PART.fullmatch(path):
            name = (match["before"] + match["after"]).rstrip("_./-")
        elif (match := _STOKES_PART.fullmatch(path)) and not _is_humidity_or_wind(match, paths):
            name = f"{match['before']}polarization{match['after']}"
        else:
            continue
        number = _SPIN2_PART_NUMBERS.get(match["part"].lower(), match["part"])
        parts.setdefault(name, {})[number] = path
    # With a part 0 or 3 as well, they are the components of a vector.
    return [
        NamedVector(name, dict(sorted(by_number.items())), is_spin2=True)
        for name, by_number in parts.items()
        if by_number.keys() == {"1", "2"}
    ]


def _is_humidity_or_wind(stokes_part: re.Match[str], paths: list[str]) -> bool:
    """Whether a q or u is the weather's, which comes with a v. Stokes's V comes with an I."""
    lowered_paths = {path.lower() for path in paths}
    before = stokes_part["before"].lower()
    after = stokes_part["after"].lower()
    return f"{before}v{after}" in lowered_paths and f"{before}i{after}" not in lowered_paths


def _parse_component(path: str) -> _Component | None:
    """Split a path into a vector's name and a direction, if it ends like a component's."""
    group, slash, base_name = path.rpartition("/")
    prefix = group + slash

    match = _WIND.fullmatch(base_name)
    if match:
        vector = f"{prefix}velocity{match['height'] or ''}"
        return _Component(vector, _WIND_DIRECTIONS[match["letter"].lower()], _Notation.WIND)

    match = _LETTER_FIRST.fullmatch(base_name)
    if match and is_vector(match["name"]):
        return _Component(prefix + match["name"], match["letter"].lower(), _Notation.LETTER)

    match = _LETTER_LAST.fullmatch(path)
    if match:
        return _Component(match["name"], match["letter"].lower(), _Notation.LETTER)

    match = _DIGIT_LAST.fullmatch(path)
    if match and is_vector(match["name"]):
        vector = re.sub(r"\b([vVbB])x$", r"\1", match["name"])  # vx1 is v along x1
        return _Component(vector, match["digit"], _Notation.DIGIT)
    return None


def _digits_to_letters(by_digit: dict[str, str]) -> dict[str, str]:
    """Key numbered components by x, y and z. Empty unless two or three count up from 0 or 1."""
    digits = "".join(sorted(by_digit))
    if digits not in ("01", "012", "12", "123"):
        return {}
    return {letter: by_digit[digit] for letter, digit in zip("xyz", digits, strict=False)}


def _ends_in_word(path: str, words: str) -> bool:
    """Whether the path's last word is one of these, which are a regular expression."""
    return bool(re.search(rf"(^|[/_. -])({words})$", path, re.IGNORECASE))
