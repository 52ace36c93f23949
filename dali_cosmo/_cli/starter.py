"""`inspect --spec`: fits the guessed keys to the files, and prints a spec that loads."""

import contextlib
import os
import re
from collections.abc import Iterable
from typing import Any

from dali_cosmo._catalog.catalog import build_catalog
from dali_cosmo._cli.contents import Kind
from dali_cosmo._cli.guesses import guess_keys, weight
from dali_cosmo._cli.terminal import complain, counted, printable, show_json
from dali_cosmo._errors import DataError, SpecError
from dali_cosmo._spec.paths import find_files, natural_order
from dali_cosmo._spec.spec import schema_of
from dali_cosmo._spec.yaml_file import to_yaml

_SPLIT_NAME = re.compile(r"(?<![a-z])(train|val|test)(?:ing|id|idation)?(?![a-z])")


def show(kinds: list[Kind], as_json: bool) -> None:
    kind = max(kinds, key=weight)
    keys, notes = guess_keys(kind)
    keys = _without_bad_labels(keys, kind)
    keys = {**_files_or_splits(_fitting_files(keys, kinds, kind)), **keys}
    notes["splits",] = "guess: by the names"
    notes["files",] = "guess: all are for training"
    schema = schema_of(keys)
    for split in schema.split_names:
        build_catalog(schema, split)
    if as_json:
        show_json(keys)
        return
    for key, value in keys.items():
        if key in ("fields", "labels"):
            print(f"{key}:")
            for name, part in value.items():
                print(f"  {_line(name, part, notes[key, name])}")
        else:
            print(_line(key, value, notes.get((key,))))
    axes = next(iter(keys["fields"].values()))["axes"]
    space = re.sub("[nc]", "", axes)
    print("# Next: `dali-cosmo check`, `stats` and `preview` on this file. Keys that you may want:")
    print(f"# in a field, layout: c{space}  # channels first, as PyTorch's convolutions want")
    print(f"# symmetry: {{flip: {space[:2]}}}  # only axes whose direction has no meaning")
    if "splits" not in keys:
        print(
            f"# splits: {{val: {{fraction: 0.2, by: {'group' if 'match' in keys else 'sample'}}}}}"
        )


def _problem(keys: dict[str, Any], files: list[str]) -> Exception | None:
    try:
        build_catalog(schema_of({**keys, "files": files}), "train")
    except (DataError, SpecError) as error:
        return error
    return None


def _without_bad_labels(keys: dict[str, Any], kind: Kind) -> dict[str, Any]:
    labels = {}
    for name, label in keys.get("labels", {}).items():
        if problem := _problem({**keys, "labels": {name: label}}, kind.files[:1]):
            complain("Warning", f"Left out a label: {problem}")
        else:
            labels[name] = label
    return {key: value for key, value in {**keys, "labels": labels}.items() if value}


def _fitting_files(keys: dict[str, Any], kinds: list[Kind], chosen: Kind) -> list[str]:
    files = list(chosen.files)
    for kind in (each for each in kinds if each is not chosen):
        if problem := _problem(keys, [chosen.files[0], kind.files[0]]):
            complain("Warning", f"Left out {counted(len(kind.files), 'file')}: {problem}")
        else:
            files += kind.files
    return sorted(files, key=natural_order)


def _files_or_splits(files: list[str]) -> dict[str, Any]:
    splits: dict[str, list[str]] = {}
    root = os.path.commonpath(files)
    for path in files:
        word = _SPLIT_NAME.search(os.path.relpath(path, root).lower())
        splits.setdefault(word[1] if word else "", []).append(path)
    if "" in splits or "train" not in splits:
        return {"files": _shortest_form(files)}
    return {"splits": {name: {"files": _shortest_form(some)} for name, some in splits.items()}}


def _line(key: str, value: Any, note: str | None) -> str:
    text = to_yaml({key: value}, on_one_line=True).strip()[1:-1]
    return text + (f"  # {printable(note)}" if note else "")


def _shortest_form(files: list[str]) -> str | list[str]:
    if len(files) == 1:
        return files[0]
    for pattern in _patterns(files):
        with contextlib.suppress(DataError, SpecError):
            if list(find_files([pattern])) == files:
                return pattern
    return files


def _patterns(files: list[str]) -> Iterable[str]:
    stem, suffix = os.path.splitext(os.path.basename(files[0]))
    return (
        os.path.join(os.path.commonpath(files), below, f"{start}*{suffix}")
        for below in ("", "**")
        for start in (re.sub("[0-9]+$", "", stem), "")
    )
