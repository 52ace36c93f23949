"""A spec while it is being guessed: its proposals, a comment on each, and what it leaves out."""

import dataclasses
import os
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from dali_cosmo._cli.inspect.survey import Family
from dali_cosmo._spec.keys import RESERVED
from dali_cosmo._spec.values import listed

_NUMBERS = re.compile(r"\{\w+\}|\*")
_SAYS_NOTHING = ("data", "value", "values", "array", "arr", "dataset", "field")


class Candidate(NamedTuple):
    """A dataset that every sample can use."""

    family: Family
    place: dict[str, str]  # its `dataset` and `file`, with {captures}
    name: str  # to take a field's or label's name from, and to tell a vector by
    shown: str  # in comments


class Proposal(NamedTuple):
    """A field or a label."""

    section: str
    name: str
    keys: dict[str, Any]
    comment: str
    shown: str
    is_known: bool = False  # whether its axes and the meaning of its channels are

    @property
    def is_paired(self) -> bool:
        """Whether it comes from other files than the samples' own."""
        entries = listed(self.keys.get("dataset", []))
        return any("file" in each for each in (self.keys, *entries) if isinstance(each, dict))


@dataclasses.dataclass
class LeftOut:
    """What the spec does not use, by the reason."""

    names: dict[str, dict[str, None]] = dataclasses.field(default_factory=dict)
    weighty: set[str] = dataclasses.field(default_factory=set)  # reasons that get a warning too

    def add(self, name: str, reason: str, is_weighty: bool = True) -> None:
        self.names.setdefault(reason, {})[name] = None
        self.weighty |= {reason} if is_weighty else set()


def with_short_names(proposals: Sequence[Proposal]) -> list[Proposal]:
    """`state/density/data` becomes `density`. Where two would share a name, both get longer."""
    proposals, taken = _without_shared_words(proposals), set(RESERVED)
    words = [_words(proposal.name) for proposal in proposals]
    named = []
    for proposal, own in zip(proposals, words, strict=True):
        count = 1 + (own[-1] in ("x", "y", "z"))  # E/x becomes E_x
        while count < len(own) and sum(other[-count:] == own[-count:] for other in words) > 1:
            count += 1
        name = "_".join(own[-count:])
        while name in taken:
            name += "_"
        taken.add(name)
        named.append(proposal._replace(name=name))
    return named


def _words(path: str) -> list[str]:
    *folders, last = path.split("/")
    kept = [*(each for each in folders if not _NUMBERS.search(each)), _NUMBERS.sub("", last)]
    words = [word for each in kept if (word := re.sub(r"[\W_]+", "_", each).strip("_"))]
    return [word for word in words if word.lower() not in _SAYS_NOTHING] or words or ["data"]


def _without_shared_words(proposals: Sequence[Proposal]) -> list[Proposal]:
    """`Maps_Mgas_LH.npy` beside `Maps_T_LH.npy` is called Mgas. A lone .npy file is called x."""
    words = {
        proposal.shown: os.path.basename(proposal.name).split("_")
        for proposal in proposals
        if proposal.section == "fields" and "dataset" not in proposal.keys
    }
    shared = set.intersection(*map(set, words.values())) if words else set()

    def renamed(proposal: Proposal) -> Proposal:
        if own := "_".join(word for word in words.get(proposal.shown, ()) if word not in shared):
            return proposal._replace(name=os.path.join(os.path.dirname(proposal.name), own))
        is_alone = sum(each.section == "fields" for each in proposals) == 1
        return proposal._replace(name="x") if is_alone and proposal.shown in words else proposal

    return list(map(renamed, proposals))
