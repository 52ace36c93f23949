"""Finds numeric attributes that differ between files or HDF5 groups: often a run's parameters."""

import functools
from collections.abc import Sequence

from dali_cosmo._cli.inspect.families import MAX_EXAMPLES, DatasetFamily, FileKind
from dali_cosmo._formats.format import Format
from dali_cosmo._formats.registry import format_of, use_file

Attributes = dict[str, bytes]  # each value's bytes, by a path such as `header/omega_m`


def attributes_varying_by_file(kind: FileKind) -> list[str]:
    """The paths of the attributes that differ between the first few files of a kind."""
    if len(kind.files) == 1 or not format_of(kind.files[0]).has_paths:
        return []
    return _find_varying([use_file(path, _read_all) for path in kind.files[:MAX_EXAMPLES]])


def attributes_varying_by_dataset(family: DatasetFamily, template: str) -> list[str]:
    """The attributes that differ between a family's first few datasets, or the groups above them.

    `template` is the family's path with captures, and the attributes' paths are written with it.
    """
    examples = []
    for file_path, dataset_path in family.examples:
        read = functools.partial(_read_along_path, dataset_path, template)
        examples.append(use_file(file_path, read))
    return _find_varying(examples)


def _read_all(file: Format) -> Attributes:
    attributes: Attributes = {}
    for path in ("", *file.list_paths()):
        attributes |= _read_numbers(file, path, listed_as=path)
    return attributes


def _read_along_path(dataset_path: str, template: str, file: Format) -> Attributes:
    """Read the attributes of a dataset, and of each group between it and the root."""
    path_parts = dataset_path.split("/")
    template_parts = template.split("/")
    attributes: Attributes = {}
    for depth in range(1, len(template_parts) + 1):
        path = "/".join(path_parts[:depth])
        attributes |= _read_numbers(file, path, listed_as="/".join(template_parts[:depth]))
    return attributes


def _read_numbers(file: Format, path: str, listed_as: str) -> Attributes:
    """Read those attributes of a group or dataset that are single numbers."""
    numbers = file.numeric_attributes(path)
    return {f"{listed_as}/{name}".lstrip("/"): value for name, value in numbers.items()}


def _find_varying(examples: Sequence[Attributes]) -> list[str]:
    """The attributes that all the examples have, but not with one value."""
    varying = []
    for name in examples[0]:
        values = {example.get(name) for example in examples}
        if None not in values and len(values) > 1:
            varying.append(name)
    return varying
