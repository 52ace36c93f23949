"""Gives the fields and labels short, distinct names, made from their paths."""

import os
import re
from collections.abc import Sequence

from dali_cosmo._cli.inspect.guess.draft import Proposal
from dali_cosmo._spec.keys import RESERVED_NAMES

_VARYING_PART = re.compile(r"\{\w+\}|\*")  # a capture or a wildcard
_GENERIC_WORDS = ("data", "value", "values", "array", "arr", "dataset", "field")


def shorten_names(proposals: Sequence[Proposal]) -> list[Proposal]:
    """Name each proposal after the end of its path: `state/density/data` becomes `density`.

    Where two would share a name, both take more of their paths.
    """
    proposals = _shorten_file_names(proposals)
    all_words = [_telling_words(proposal.name) for proposal in proposals]
    used_names = set(RESERVED_NAMES)
    renamed = []
    for proposal, words in zip(proposals, all_words, strict=True):
        count = 2 if words[-1] in ("x", "y", "z") else 1  # E/x becomes E_x
        while count < len(words) and _is_shared_ending(words[-count:], all_words):
            count += 1
        name = "_".join(words[-count:])
        while name in used_names:
            name += "_"
        used_names.add(name)
        renamed.append(proposal._replace(name=name))
    return renamed


def _is_shared_ending(ending: list[str], all_words: list[list[str]]) -> bool:
    """Whether more than one path ends in these words."""
    endings = [words[-len(ending) :] for words in all_words]
    return endings.count(ending) > 1


def _telling_words(path: str) -> list[str]:
    """The parts of a path that say what it holds, each made into an identifier. Never empty."""
    *groups, last_part = path.split("/")
    parts = [group for group in groups if not _VARYING_PART.search(group)]
    parts.append(_VARYING_PART.sub("", last_part))
    identifiers = [re.sub(r"[\W_]+", "_", part).strip("_") for part in parts]
    words = [word for word in identifiers if word]
    specific_words = [word for word in words if word.lower() not in _GENERIC_WORDS]
    return specific_words or words or ["data"]


def _shorten_file_names(proposals: Sequence[Proposal]) -> list[Proposal]:
    """Drop the words that all fields from .npy files have in their names.

    `Maps_Mgas_LH.npy` beside `Maps_T_LH.npy` is called Mgas. A lone .npy file is called x.
    """
    fields = [proposal for proposal in proposals if proposal.section == "fields"]
    words_by_file = {}
    for field in fields:
        if "dataset" not in field.keys:
            words_by_file[field.description] = os.path.basename(field.name).split("_")
    if not words_by_file:
        return list(proposals)
    word_sets = [set(words) for words in words_by_file.values()]
    shared_words = set.intersection(*word_sets)

    renamed = []
    for proposal in proposals:
        if proposal.description in words_by_file:
            words = words_by_file[proposal.description]
            stem = "_".join(word for word in words if word not in shared_words)
            if stem:
                proposal = proposal._replace(
                    name=os.path.join(os.path.dirname(proposal.name), stem)
                )
            elif len(fields) == 1:
                proposal = proposal._replace(name="x")
        renamed.append(proposal)
    return renamed
