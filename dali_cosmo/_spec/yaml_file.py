"""Reads YAML safely and within limits, finds the line of a key, and writes YAML.

PyYAML parses, through libyaml. We add YAML 1.2's numbers and booleans, a check for repeated keys,
and limits on size. ruamel.yaml has the first two, but its Python parser is ten times as slow and
refuses a tab between words, and its C parser refuses `[s3://bucket/a.h5]`.
"""

import codecs
import os
import re
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import yaml

from dali_cosmo._errors import SpecError, suggest

MAX_DEPTH = 32
_MAX_MIB = 8
_MAX_BYTES = _MAX_MIB * 2**20
_MAX_VALUES = 1_000_000

_HDF5_SIGNATURE = b"\x89HDF"
_MERGE_KEY = "<<"
_TOO_DEEP = f"nested beyond the limit of {MAX_DEPTH} levels."

_TAG_PREFIX = "tag:yaml.org,2002:"
# What unquoted text means, as in YAML 1.2. Anything else is text, dates included. PyYAML's own
# rules are those of 1.1, in which 1e-3 is text, 010 is 8 and `no` is false.
_SCALAR_PATTERNS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?[0-9][0-9_]*",
    "float": r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[-+]?\.(inf|Inf|INF)",
    "merge": _MERGE_KEY,
}
# Mistakes that the parser words obscurely: a pattern for the line, and what we say instead.
_COMMON_MISTAKES = {
    r"^ *\t": "the line is indented with a tab. Use spaces.",
    r"\xa0": "the line holds a no-break space, as text from a web page may. Use a plain space.",
    r"^```": "``` belongs to Markdown. Delete the line.",
}

_SafeLoader: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)  # libyaml may be missing


class _Loader(_SafeLoader):  # type: ignore[misc]
    """A safe loader that knows only `_SCALAR_PATTERNS`, and merges alike in every release."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}

    def flatten_mapping(self, node: Any) -> None:
        """Replace each `<<: *anchor` in a mapping by that anchor's keys.

        PyYAML's own method differs between releases: 6.0.5 silently drops all but the last `<<`.
        Of equal keys the last one wins, so the mapping's own come last.
        """
        merged_items = []
        explicit_items = []
        for key_node, value_node in node.value:
            if key_node.tag != _TAG_PREFIX + "merge":
                explicit_items.append((key_node, value_node))
                continue
            for source in reversed(_list_merge_sources(node, value_node)):  # the first one wins
                self.flatten_mapping(source)
                merged_items += source.value
        node.value = merged_items + explicit_items


def _list_merge_sources(mapping_node: Any, value_node: Any) -> list[Any]:
    """The mappings that one `<<` names: either one, or a list of them."""
    if isinstance(value_node, yaml.SequenceNode):
        sources = list(value_node.value)
        expected = "a mapping"
    else:
        sources = [value_node]
        expected = "a mapping or list of mappings"
    for source in sources:
        if not isinstance(source, yaml.MappingNode):
            raise yaml.constructor.ConstructorError(
                context="while constructing a mapping",
                context_mark=mapping_node.start_mark,
                problem=f"expected {expected} for merging, but found {source.id}",
                problem_mark=source.start_mark,
            )
    return sources


class _Dumper(yaml.SafeDumper):
    """Knows 1.1's patterns and ours, and so quotes any text that either would misread."""

    def ignore_aliases(self, data: Any) -> bool:
        return True  # a list that stands twice is written twice


def _register_scalar_patterns() -> None:
    for name, pattern in _SCALAR_PATTERNS.items():
        whole_text = re.compile(f"^(?:{pattern})$")
        for yaml_class in (_Loader, _Dumper):
            yaml_class.add_implicit_resolver(_TAG_PREFIX + name, whole_text, first=None)
    # PyYAML's own would take a leading 0 for octal.
    _Loader.add_constructor(_TAG_PREFIX + "int", lambda _loader, node: int(node.value))


_register_scalar_patterns()


def to_yaml(content: Any, on_one_line: bool = False) -> str:
    """Write plain data as YAML, with the keys in their order."""
    if on_one_line:
        style: dict[str, Any] = {"default_flow_style": True, "width": _MAX_BYTES}
    else:
        style = {"default_flow_style": None}  # only the innermost lists and mappings get brackets
    text: str = yaml.dump(content, Dumper=_Dumper, sort_keys=False, allow_unicode=True, **style)
    return text


class YamlFile:
    """A YAML file of `key: value` lines, whose `content` is a dict. Any fault is a SpecError.

    A repeated key is a fault too, unless `last_key_wins`, which is for other programs' files.
    """

    def __init__(self, path: str | os.PathLike[str], last_key_wins: bool = False) -> None:
        self.path = os.fspath(path)
        self._last_key_wins = last_key_wins
        text = self._read_text()
        try:
            self._check_limits(text)
            loader = _Loader(text)
            self._root = loader.get_single_node()  # a tree of nodes, which know their lines
            self._check_keys(self._root, depth=0)
            content = None if self._root is None else loader.construct_document(self._root)
        except SpecError:  # which is a ValueError too
            raise
        except yaml.MarkedYAMLError as error:
            raise self._explain_syntax_error(error, text) from None
        except (yaml.YAMLError, ValueError, LookupError, AttributeError, TypeError) as error:
            # PyYAML lets Python's own errors escape when a value does not fit its explicit tag.
            raise SpecError(f"{self.path}: not valid YAML: {error}") from None
        if not isinstance(content, dict):
            raise SpecError(f"{self.path}: expected lines of the form `key: value`.")
        self.content: dict[Any, Any] = content

    def require(self, *keys: str) -> Any:
        """The value under these nested keys. Raises a SpecError if it is missing or empty."""
        value: Any = self.content
        for depth, key in enumerate(keys, start=1):
            dotted_keys = ".".join(keys[:depth])
            mapping = value if isinstance(value, dict) else {}
            if key not in mapping:
                suggestion = suggest(key, [str(other_key) for other_key in mapping])
                raise SpecError(f"{self.locate(keys)}: {dotted_keys} is missing. {suggestion}")
            value = mapping[key]
            if value is None:
                raise SpecError(f"{self.locate(keys)}: {dotted_keys} is empty. Give it a value.")
        return value

    def locate(self, keys: Sequence[Any]) -> str:
        """The file and line of a nested key, or of the nearest key above it that the file has."""
        place = self.path
        node = self._root
        for key in keys:
            children = _list_children(node)
            if str(key) not in children:
                break
            line, node = children[str(key)]
            place = f"{self.path}, line {line}"
        return place

    def _error_at(self, line: int, cause: str) -> SpecError:
        return SpecError(f"{self.path}, line {line}: {cause}")

    def _read_text(self) -> str:
        try:
            with open(self.path, "rb") as file:
                content = file.read(_MAX_BYTES + 1)
        except OSError as error:
            raise SpecError(f"{self.path}: {error.strerror}. Expected a YAML file.") from None
        if content.startswith(_HDF5_SIGNATURE):
            raise SpecError(
                f"{self.path} is an HDF5 file, not a spec. "
                "`dali-cosmo inspect --spec` prints a spec for it."
            )
        if len(content) > _MAX_BYTES:
            raise SpecError(f"{self.path} is over {_MAX_MIB} MiB, the limit for a spec.")

        is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        try:
            return content.decode("utf-16" if is_utf16 else "utf-8-sig")
        except UnicodeDecodeError as error:
            line = content.count(b"\n", 0, error.start) + 1
            raise self._error_at(line, "not UTF-8 text. Save the file as UTF-8.") from None

    def _explain_syntax_error(self, error: yaml.MarkedYAMLError, text: str) -> SpecError:
        """Word the parser's error, or name the common mistake that lies behind it."""
        error_line = _line_of(error.problem_mark)
        lines = text.split("\n")[:error_line]
        for line, content in enumerate(lines, start=1):
            if line < error_line - 1:  # the parser may notice a mistake only on the next line
                continue
            for pattern, explanation in _COMMON_MISTAKES.items():
                if re.search(pattern, content):
                    return self._error_at(line, explanation)

        cause = str(error.problem)
        if "nesting depth" in cause:  # libyaml looks ahead, and may meet its own limit first
            return self._error_at(error_line, _TOO_DEEP)
        if error.context and error.context_mark:
            cause += f", {error.context} that starts on line {_line_of(error.context_mark)}"
        return self._error_at(
            error_line, f"{cause}. Text with any of {{ }} [ ] * : , needs quotes."
        )

    def _check_limits(self, text: str) -> None:
        """Refuse text that is too deep or too large, before anything is built from it.

        A few lines of aliases can stand for billions of values. So this counts values and
        characters as if the aliases were expanded, without expanding them.
        """
        values = 0
        characters = 0
        anchor_sizes: dict[str | None, _Size] = {}
        # The lists and mappings that have begun but not ended: the anchor, and the size before it.
        open_collections: list[tuple[str | None, _Size]] = []

        for event in yaml.parse(text, _Loader):
            if isinstance(event, yaml.ScalarEvent):
                if event.anchor is not None:
                    anchor_sizes[event.anchor] = _Size(1, len(event.value))
                values += 1
                characters += len(event.value)
            elif isinstance(event, yaml.AliasEvent):
                size = anchor_sizes.get(event.anchor, _SIZE_OF_AN_UNKNOWN_ALIAS)
                values += size.values
                characters += size.characters
            elif isinstance(event, yaml.CollectionStartEvent):
                open_collections.append((event.anchor, _Size(values, characters)))
                anchor_sizes[event.anchor] = _SIZE_OF_AN_ENDLESS_ALIAS  # until the collection ends
                values += 1
            elif isinstance(event, yaml.CollectionEndEvent):
                anchor, before = open_collections.pop()
                anchor_sizes[anchor] = _Size(values - before.values, characters - before.characters)
            else:  # the start or end of the stream or of a document
                values += 1

            if len(open_collections) > MAX_DEPTH:
                raise self._error_at(_line_of(event.start_mark), _TOO_DEEP)
            if values > _MAX_VALUES:
                raise self._too_large(event, f"{_MAX_VALUES:,} values")
            if characters > _MAX_BYTES:
                raise self._too_large(event, f"{_MAX_MIB} MiB")

    def _too_large(self, event: Any, limit: str) -> SpecError:
        cause = f"over the limit of {limit}, with aliases expanded."
        return self._error_at(_line_of(event.start_mark), cause)

    def _check_keys(self, node: Any, depth: int) -> None:
        """Refuse a key that is repeated, or that is a list or a mapping, anywhere below `node`."""
        if depth > MAX_DEPTH:  # aliases can nest deeper than the text does
            raise self._error_at(_line_of(node.start_mark), _TOO_DEEP)
        if isinstance(node, yaml.SequenceNode):
            for item in node.value:
                self._check_keys(item, depth + 1)
        elif isinstance(node, yaml.MappingNode):
            line_of_key: dict[str, int] = {}
            for key_node, value_node in node.value:
                line = _line_of(key_node.start_mark)
                if not isinstance(key_node, yaml.ScalarNode):
                    raise self._error_at(line, "a key must be plain text.")
                key = key_node.value
                if key in line_of_key and key != _MERGE_KEY and not self._last_key_wins:
                    cause = f"duplicate key {key!r}, first given on line {line_of_key[key]}."
                    raise self._error_at(line, f"{cause} Keep one.")
                line_of_key[key] = line
                self._check_keys(value_node, depth + 1)


class _Size(NamedTuple):
    """The size of a part of a document, with its aliases expanded."""

    values: int
    characters: int


_SIZE_OF_AN_UNKNOWN_ALIAS = _Size(1, 0)  # PyYAML refuses it later
_SIZE_OF_AN_ENDLESS_ALIAS = _Size(_MAX_VALUES, 0)  # one that stands inside its own anchor


def _line_of(mark: Any) -> int:
    """The line of one of PyYAML's positions, counted from 1."""
    if mark is None:
        return 1
    return int(mark.line) + 1


def _list_children(node: Any) -> dict[str, tuple[int, Any]]:
    """The line and the node of each value in a mapping or a list, by its key or index as text."""
    children = {}
    if isinstance(node, yaml.MappingNode):
        for key_node, value_node in node.value:
            children[key_node.value] = (_line_of(key_node.start_mark), value_node)
    elif isinstance(node, yaml.SequenceNode):
        for index, item in enumerate(node.value):
            children[str(index)] = (_line_of(item.start_mark), item)
    return children
