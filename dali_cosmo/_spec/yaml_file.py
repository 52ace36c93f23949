"""Reads YAML safely, within limits, and finds the line of a key."""

import os
import re
from collections.abc import Sequence
from typing import Any

import yaml

from dali_cosmo._errors import SpecError, suggest

MAX_BYTES = 8 * 2**20
MAX_DEPTH = 32
MAX_VALUES = 1_000_000

_TOO_DEEP = f"nested beyond the limit of {MAX_DEPTH} levels."
_TAG = "tag:yaml.org,2002:"
# YAML 1.2's scalars. PyYAML's own are 1.1's, in which 1e-3 is text, 010 is 8 and `no` is false.
_SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?[0-9][0-9_]*",
    "float": r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[-+]?\.(inf|Inf|INF)",
    "merge": r"<<",
}
_SLIPS = {
    r"^ *\t": "the line is indented with a tab. Use spaces.",
    r"\xa0": "the line holds a no-break space, as text from a web page may. Use a plain space.",
    r"^```": "``` belongs to Markdown. Delete the line.",
}
_SafeLoader: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


class _Loader(_SafeLoader):  # type: ignore[misc]
    yaml_implicit_resolvers: dict[Any, Any] = {}  # noqa: RUF012


class _Dumper(yaml.SafeDumper):
    """Quotes any text that either version of YAML would take for something else."""

    def ignore_aliases(self, data: Any) -> bool:
        return True


for _name, _pattern in _SCALARS.items():
    for _class in (_Loader, _Dumper):
        _class.add_implicit_resolver(_TAG + _name, re.compile(f"^(?:{_pattern})$"), None)
_Loader.add_constructor(_TAG + "int", lambda _, node: int(node.value))


class YamlFile:
    def __init__(self, path: str | os.PathLike[str], last_key_wins: bool = False) -> None:
        self.path, self._last_key_wins = os.fspath(path), last_key_wins
        text = self._read()
        try:
            self._check_limits(text)
            loader = _Loader(text)
            self._root = root = loader.get_single_node()
            self._check_keys(root, 0)
            content = loader.construct_document(root) if root else None
        except SpecError:
            raise
        except yaml.MarkedYAMLError as error:
            raise self._syntax_error(error, text) from None
        except (yaml.YAMLError, ValueError, LookupError, AttributeError, TypeError) as error:
            # PyYAML lets these escape when a value does not fit its explicit tag.
            raise SpecError(f"{self.path}: not valid YAML: {error}") from None
        if not isinstance(content, dict):
            raise SpecError(f"{self.path}: expected lines of the form `key: value`.")
        self.content: dict[Any, Any] = content

    def entry(self, *keys: str) -> Any:
        found: Any = self.content
        for depth, key in enumerate(keys):
            name, beside = ".".join(keys[: depth + 1]), found if isinstance(found, dict) else {}
            if key not in beside:
                nearest = suggest(key, map(str, beside))
                raise SpecError(f"{self.place(keys)}: {name} is missing. {nearest}")
            if found[key] is None:
                raise SpecError(f"{self.place(keys)}: {name} is empty. Give it a value.")
            found = found[key]
        return found

    def place(self, keys: Sequence[Any]) -> str:
        """The file and line of a key, or of the nearest key above it."""
        node, place = self._root, self.path
        for key in map(str, keys):
            inside = {}
            if isinstance(node, yaml.MappingNode):
                inside = {name.value: (name, item) for name, item in node.value}
            elif isinstance(node, yaml.SequenceNode):
                inside = {str(n): (item, item) for n, item in enumerate(node.value)}
            if key not in inside:
                break
            marked, node = inside[key]
            place = f"{self.path}, line {marked.start_mark.line + 1}"
        return place

    def _read(self) -> str:
        try:
            with open(self.path, "rb") as file:
                raw = file.read(MAX_BYTES + 1)
        except OSError as error:
            raise SpecError(f"{self.path}: {error.strerror}. Expected a YAML file.") from None
        if raw.startswith(b"\x89HDF"):
            raise SpecError(
                f"{self.path} is an HDF5 file, not a spec. "
                "`dali-cosmo inspect --spec` prints a spec for it."
            )
        if len(raw) > MAX_BYTES:
            raise SpecError(f"{self.path} is over {MAX_BYTES >> 20} MiB, the limit for a spec.")
        try:
            return raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
        except UnicodeDecodeError as error:
            line = raw.count(b"\n", 0, error.start)
            raise self._error(line, "not UTF-8 text. Save the file as UTF-8.") from None

    def _error(self, line_from_0: int, cause: str) -> SpecError:
        return SpecError(f"{self.path}, line {line_from_0 + 1}: {cause}")

    def _syntax_error(self, error: yaml.MarkedYAMLError, text: str) -> SpecError:
        line = error.problem_mark.line if error.problem_mark else 0
        for number, content in enumerate(text.split("\n")[: line + 1]):
            for pattern, slip in _SLIPS.items():
                if number >= line - 1 and re.search(pattern, content):
                    return self._error(number, slip)
        cause = f"{error.problem}"
        if "nesting depth" in cause:  # libyaml looks ahead, and may meet its own limit first
            return self._error(line, _TOO_DEEP)
        if error.context and error.context_mark:
            cause += f", {error.context} that starts on line {error.context_mark.line + 1}"
        return self._error(line, f"{cause}. Text with any of {{ }} [ ] * : , needs quotes.")

    def _check_limits(self, text: str) -> None:
        """Count values and characters with aliases expanded, without expanding them."""
        sizes: dict[str | None, tuple[int, int]] = {}
        unfinished: list[tuple[str | None, int, int]] = []
        values = characters = 0
        for event in yaml.parse(text, _Loader):
            size = 1, 0
            if isinstance(event, yaml.CollectionStartEvent):
                unfinished.append((event.anchor, values, characters))
                sizes[event.anchor] = MAX_VALUES, 0  # an alias inside its own anchor has no end
            elif isinstance(event, yaml.CollectionEndEvent):
                anchor, *before = unfinished.pop()
                sizes[anchor], size = (values - before[0], characters - before[1]), (0, 0)
            elif isinstance(event, yaml.AliasEvent):
                size = sizes.get(event.anchor, size)
            elif isinstance(event, yaml.ScalarEvent):
                size = sizes[event.anchor] = 1, len(event.value)
            values, characters = values + size[0], characters + size[1]
            if len(unfinished) > MAX_DEPTH:
                raise self._too_deep(event)
            if values > MAX_VALUES or characters > MAX_BYTES:
                limit = (
                    f"{MAX_VALUES:,} values" if values > MAX_VALUES else f"{MAX_BYTES >> 20} MiB"
                )
                cause = f"over the limit of {limit}, with aliases expanded."
                raise self._error(event.start_mark.line if event.start_mark else 0, cause)

    def _too_deep(self, where: Any) -> SpecError:
        return self._error(where.start_mark.line, _TOO_DEEP)

    def _check_keys(self, node: Any, depth: int) -> None:
        if depth > MAX_DEPTH:  # aliases can nest deeper than the text does
            raise self._too_deep(node)
        if isinstance(node, yaml.SequenceNode):
            for item in node.value:
                self._check_keys(item, depth + 1)
        elif isinstance(node, yaml.MappingNode):
            seen: dict[str, int] = {}
            for key, value in node.value:
                line = key.start_mark.line
                if not isinstance(key, yaml.ScalarNode):
                    raise self._error(line, "a key must be plain text.")
                if key.value in seen and key.value != "<<" and not self._last_key_wins:
                    cause = f"duplicate key {key.value!r}, first given on line {seen[key.value]}."
                    raise self._error(line, f"{cause} Keep one.")
                seen[key.value] = line + 1
                self._check_keys(value, depth + 1)


def to_yaml(content: Any, on_one_line: bool = False) -> str:
    return yaml.dump(
        content,
        Dumper=_Dumper,
        sort_keys=False,
        allow_unicode=True,
        default_flow_style=on_one_line or None,
        width=MAX_BYTES if on_one_line else None,
    )
