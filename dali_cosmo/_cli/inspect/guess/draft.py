"""The parts of a spec while it is being guessed: candidates, proposals, and what is left out."""

from typing import Any, Literal, NamedTuple

from dali_cosmo._cli.inspect.families import DatasetFamily
from dali_cosmo._spec.keys import SPLIT_UNITS
from dali_cosmo._spec.values import as_list

RESERVED_CAPTURES = (*SPLIT_UNITS, "dir")  # names that already mean something in `by` or in a path


class Candidate(NamedTuple):
    """A dataset that every sample can use, and that may become a field or a label."""

    family: DatasetFamily
    source_keys: dict[str, str]  # the `dataset` and `file` that find it, with {captures}
    name: str  # a path, to name the field or label after, and to tell a vector by
    description: str  # what comments and warnings call it


class Proposal(NamedTuple):
    """A field or a label of the guessed spec."""

    section: Literal["fields", "labels"]
    name: str
    keys: dict[str, Any]  # as the spec writes them
    comment: str  # to print beside it
    description: str  # what warnings call its source
    is_understood: bool = False  # whether it is known how a symmetry would act on it

    @property
    def is_paired(self) -> bool:
        """Whether it comes from other files than the samples' own."""
        if "file" in self.keys:
            return True
        entries = as_list(self.keys.get("dataset", []))
        return any(isinstance(entry, dict) and "file" in entry for entry in entries)


class LeftOut:
    """The datasets, attributes and files that the spec does not use, by the reason."""

    def __init__(self) -> None:
        self._names_by_reason: dict[str, list[str]] = {}
        self.reasons_to_warn_of: set[str] = set()  # the others get only a comment

    def add(self, name: str, reason: str, warn: bool = True) -> None:
        self._names_by_reason.setdefault(reason, []).append(name)
        if warn:
            self.reasons_to_warn_of.add(reason)

    def lines_by_reason(self) -> dict[str, str]:
        """For each reason, a line such as "a, b: the reason"."""
        lines = {}
        for reason, names in self._names_by_reason.items():
            distinct_names = dict.fromkeys(names)
            lines[reason] = f"{', '.join(distinct_names)}: {reason}"
        return lines
