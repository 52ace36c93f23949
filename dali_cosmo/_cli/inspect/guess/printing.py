"""Prints a guessed spec as YAML, with the reason for each line, and then what to do next."""

import textwrap
from collections.abc import Iterator
from typing import Any

from dali_cosmo._cli.inspect.guess.assemble import Guess
from dali_cosmo._cli.inspect.guess.suggestions import (
    suggest_join,
    suggest_splits,
    suggest_splits_of_join,
    suggest_symmetry,
)
from dali_cosmo._cli.inspect.numbered import as_placeholders
from dali_cosmo._cli.terminal import printable, show_json, show_warning
from dali_cosmo._errors import without_secrets
from dali_cosmo._spec.schema import StorageKeys
from dali_cosmo._spec.yaml_file import to_yaml

_COMMENT_BY_KEY = {
    "storage": "as given",
    "files": "guess: all are for training",
    "splits": "guess: by the names",
    "match": "guess: each numbered path holds samples",
    "periodic": "as the files declare",
    "crop": "guess: a whole sample is very large",
}
_LIST_ITEM_WRAPPER = textwrap.TextWrapper(
    width=120,
    initial_indent="# - ",
    subsequent_indent="#   ",
    break_long_words=False,
    break_on_hyphens=False,
)


def show_guess(guess: Guess, storage: StorageKeys, as_json: bool) -> None:
    """Print the spec to stdout, and warnings of its riskiest guesses to stderr."""
    storage_keys = storage.model_dump(exclude_defaults=True)
    if storage_keys:
        guess = guess._replace(spec={"storage": storage_keys, **guess.spec})
    if as_json:
        show_json(guess.spec)
    else:
        lines = [*_spec_lines(guess), *_left_out_lines(guess), *_advice_lines(guess)]
        print(without_secrets("\n".join(lines)))

    paired = [proposal.description for proposal in guess.proposals if proposal.is_paired]
    if paired:
        show_warning(
            f"Paired {', '.join(paired)} with {guess.proposals[0].description}. Check that they "
            "belong to the same samples, and are no others or classes."
        )
    for reason, line in guess.left_out.lines_by_reason().items():
        # JSON has no comments, so there a warning is the only place for it.
        if as_json or reason in guess.left_out.reasons_to_warn_of:
            show_warning(f"Left out {line}")


def _spec_lines(guess: Guess) -> Iterator[str]:
    for key, value in guess.spec.items():
        if key not in ("fields", "labels"):
            yield _yaml_line(key, value, _COMMENT_BY_KEY[key])
            continue
        yield f"{key}:"
        for proposal in guess.proposals:
            if proposal.section == key:
                yield "  " + _yaml_line(proposal.name, proposal.keys, proposal.comment)


def _left_out_lines(guess: Guess) -> Iterator[str]:
    lines = guess.left_out.lines_by_reason().values()
    if lines:
        yield "\n# Left out:"
    for line in lines:
        yield from _LIST_ITEM_WRAPPER.wrap(printable(line))


def _advice_lines(guess: Guess) -> Iterator[str]:
    """Comments on what to do next. Some are lines of YAML for the user to uncomment."""
    grid = guess.grid
    yield "\n# Next: correct the guesses, then run `dali-cosmo check`, `stats` and `preview`."
    yield f"# For PyTorch's convolutions, give each field `layout: c{''.join(grid.extents)}`."
    if "t" in grid.axes:
        yield "# Each frame is a sample. To predict the next, add a field with `frames: 1`."
        yield "# To use only the third, drop every `frames` and write `region: {t: 2}`."
    yield from _join_lines(guess)
    if grid.family.traits.clues.has_components:
        yield "# dali_cosmo.presets.the_well gives the same samples as The Well's own loader."

    symmetry = suggest_symmetry(guess)
    if symmetry:
        yield "# " + _yaml_line(
            "symmetry", symmetry, "keep only axes that the physics treats alike"
        )
    else:
        yield "# No symmetry is suggested: the files do not show that one would keep the physics."
    if "splits" not in guess.spec:
        splits, comment = suggest_splits(guess)
        yield "# " + _yaml_line("splits", splits, comment)


def _join_lines(guess: Guess) -> Iterator[str]:
    join = suggest_join(guess)
    if not join:
        return
    advice = "The files differ only by numbers. If they count time, join them"
    if "t" not in guess.grid.axes:
        advice += ", and give each field `frames`"
    yield f"# {advice}:"
    yield "# " + _yaml_line("files", join.files)
    time_captures = join.time_captures if len(join.time_captures) > 1 else join.time_captures[0]
    yield "# " + _yaml_line("join", {"t": time_captures}, "for segments of one box, write x for t")
    if join.run_captures:
        yield f"# Each {' and '.join(as_placeholders(join.run_captures))} is then a run of its own."
    else:
        yield "# They are then one run, so hold out its end, and not a fraction of the files:"
        yield "#   " + _yaml_line("splits", suggest_splits_of_join(guess, join))


def _yaml_line(key: str, value: Any, comment: str = "") -> str:
    """Write `key: value  # comment`, with the value on one line."""
    mapping = to_yaml({key: value}, on_one_line=True).strip()
    line = mapping.removeprefix("{").removesuffix("}")
    if comment:
        line += f"  # {printable(comment)}"
    return line
