"""The two public errors, the package's warnings and log, and helpers for wording messages.

Every message passes through `shown`, so that no URL's password or signature is ever printed.
"""

import contextlib
import contextvars
import difflib
import logging
import re
import reprlib
import sys
import warnings
from collections.abc import Iterable, Iterator
from types import FrameType

log = logging.getLogger("dali_cosmo")

_LONGEST_MESSAGE = 2000
_LONGEST_QUOTED_TEXT = 100
_MOST_CHOICES_LISTED = 12
# A warning points past the frames of these packages. contextlib's stand between our own.
_INTERNAL_PACKAGES = ("dali_cosmo", "contextlib")
_noted_messages: contextvars.ContextVar[list[str]] = contextvars.ContextVar("noted_messages")

# These also match URLs as people mistype them: in capitals, taken for a path, or with a slash in
# the password. Group 1 is the part that is kept.
_PASSWORD = re.compile(
    r"""
    ( :// | \b(?:https?|s3|gs|az):/(?!/) )  # the scheme's end, which in a path has one slash
    (?: [^/\s:\[]* : (?!\d*[/\s]) \S*       # user:password, but not host:port/
      | [^/\s]*                             # or anything else before the first slash
    ) @
    """,
    re.IGNORECASE | re.VERBOSE,
)
_QUERY = re.compile(
    r"""
    ( https?:/[^\s?]* )
    \? \S*?
    (?= ['"]? [,:.)\]}]* (?:\s|$) )  # up to the punctuation of the sentence around the URL
    """,
    re.IGNORECASE | re.VERBOSE,
)


def without_secrets(text: str) -> str:
    """The text without any password or query in its URLs, which are as a user typed them."""
    if ":/" not in text:
        return text
    text = _PASSWORD.sub(r"\1", text)
    return _QUERY.sub(r"\1", text)


def _redact_log_record(record: logging.LogRecord) -> bool:
    """A logging filter that lets every record through, with its URLs redacted."""
    record.msg = without_secrets(record.getMessage())
    record.args = ()
    return True


log.addFilter(_redact_log_record)


class SpecError(ValueError):
    """The spec, an option or a saved state cannot work."""

    __module__ = "dali_cosmo"

    def __init__(self, message: str = "") -> None:
        message = without_secrets(message)
        # A message may quote what the user wrote, however long. Its end has the remedy.
        if len(message) > _LONGEST_MESSAGE:
            half = _LONGEST_MESSAGE // 2
            message = f"{message[:half]} ... {message[-half:]}"
        super().__init__(message)


class DataError(RuntimeError):
    """A file cannot be read."""

    __module__ = "dali_cosmo"

    def __init__(self, message: str = "") -> None:
        super().__init__(without_secrets(message))


def missing_extra_error(what: str, extra: str, error: ImportError) -> SpecError:
    """Make the error for an optional dependency that is not installed."""
    missing_module = error.name or extra
    package = missing_module.partition(".")[0]
    return SpecError(
        f"{what} needs the package {package}. "
        f"Install the extra `{extra}`: pip install 'dali-cosmo[{extra}]'"
    )


def suggest(name: object, choices: Iterable[str]) -> str:
    """A sentence that names the choice nearest to a misspelt `name`, or else lists a few."""
    choices = list(choices)
    if not choices:
        return "There are none to choose from."
    by_lowercase = {choice.lower(): choice for choice in choices}
    misspelt = str(name)[:_LONGEST_MESSAGE].lower()
    nearest = difflib.get_close_matches(misspelt, by_lowercase, n=1)
    if nearest:
        return f"Did you mean {by_lowercase[nearest[0]]!r}?"
    listing = ", ".join(choices[:_MOST_CHOICES_LISTED])
    if len(choices) > _MOST_CHOICES_LISTED:
        return f"Choose from: {listing}, ..."
    return f"Choose from: {listing}."


class _RedactingRepr(reprlib.Repr):
    """Redacts URLs before it shortens them, since a shortened one would not be recognised."""

    def repr_str(self, text: str, level: int) -> str:
        return super().repr_str(without_secrets(text), level)


def short_repr(value: object) -> str:
    """The value's `repr`, cut short enough to quote in a message."""
    shortener = _RedactingRepr()
    shortener.maxstring = _LONGEST_QUOTED_TEXT
    return shortener.repr(value)


def format_bytes(nbytes: float) -> str:
    """A number of bytes as text, such as "1.5 GiB"."""
    amount = nbytes
    for unit in ("B", "KiB", "MiB", "GiB"):
        if amount < 1024:
            return f"{amount:.4g} {unit}"
        amount /= 1024
    return f"{amount:,.1f} TiB"


def warn(message: str) -> None:
    """Warn at the line of the user's code that called into the package."""
    message = without_secrets(message)
    noted = _noted_messages.get(None)
    if noted is not None:
        noted.append(message)

    frame: FrameType | None = sys._getframe()
    stacklevel = 1
    while frame and _package_of(frame) in _INTERNAL_PACKAGES:
        frame = frame.f_back
        stacklevel += 1
    warnings.warn(message, stacklevel=stacklevel)


def _package_of(frame: FrameType) -> str:
    module: str = frame.f_globals.get("__name__", "")
    return module.partition(".")[0]


@contextlib.contextmanager
def record_warnings() -> Iterator[list[str]]:
    """Collect the messages that `warn` gives on this thread, whatever the user's filters do."""
    messages: list[str] = []
    token = _noted_messages.set(messages)
    try:
        yield messages
    finally:
        _noted_messages.reset(token)
