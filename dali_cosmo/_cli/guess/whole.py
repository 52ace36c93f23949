"""Puts the guesses together, and keeps those with which the files load."""

import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from dali_cosmo._catalog.catalog import build_catalog
from dali_cosmo._cli.contents import Entry, Kind, Survey, joined
from dali_cosmo._cli.guess import labels, sources
from dali_cosmo._cli.guess.axes import Grid, is_coordinate, main_grid
from dali_cosmo._cli.guess.draft import LeftOut, Part, Source, with_short_names
from dali_cosmo._cli.guess.fields import find_fields
from dali_cosmo._cli.guess.files import Folder, Pairing, by_quantity, file_keys
from dali_cosmo._cli.numbered import without_numbers
from dali_cosmo._cli.terminal import counted
from dali_cosmo._errors import DataError, SpecError
from dali_cosmo._formats.text_table import is_text
from dali_cosmo._spec.spec import schema_of

_CROP_FROM_CELLS = 2**26


class Guess(NamedTuple):
    keys: dict[str, Any]
    parts: list[Part]
    grid: Grid
    left_out: LeftOut


def guess(survey: Survey) -> Guess:
    left_out = LeftOut()
    folder = Folder([path for kind in survey.kinds for path in kind.files])
    kinds = [each for kind in survey.kinds for each in by_quantity(kind, folder)]
    kind, main = _main(kinds)
    like_it = [each for each in kinds if each is not kind and _is_like(each, kind, main, folder)]
    unlike = [each for each in kinds if each is not kind and each not in like_it]
    entries = _over_all_files(kind, like_it, left_out)
    kind, main = Kind(kind.files, entries), entries[kind.entries.index(main)]
    files = [path for each in (kind, *like_it) for path in each.files]
    pairing = Pairing(files, folder)
    matching = sources.Matching(main, pairing.captures)
    found = list(matching.sources(kind, None, folder.shown(kind.files)[0], left_out))
    for other in unlike:
        shown = ", ".join(folder.shown(other.files))
        if template := pairing.template(other.files):
            found += matching.sources(other, template, shown, left_out)
        else:
            counts = f"{counted(len(other.files), 'file')} for {len(files):,} with samples"
            left_out.add(shown, f"other contents, which no `file` pairs one to one ({counts})")
    found.sort(key=lambda source: source.entry is not main)
    grid = main_grid(found[0], found[1:])
    parts = [
        *_from_datasets(found, grid, left_out),
        *labels.from_attributes(found[0], kind, left_out),
        *labels.from_captures(matching.captures),
        *_from_other_files(survey, folder, grid if len(files) == 1 else None, left_out),
    ]
    common = {"match": matching.regex(kind, main)} if matching.captures else {}
    trial = _Trial(common, folder, pairing, left_out)
    parts, files = trial.what_loads(with_short_names(parts), kind, like_it)
    return Guess(trial.keys(parts, files) | _grid_keys(grid, parts), parts, grid, left_out)


def _main(kinds: Sequence[Kind]) -> tuple[Kind, Entry]:
    choices = [(*choice, kind) for kind in kinds if (choice := sources.main_of(kind))]
    if not choices:
        reasons = sorted({sources.why_unusable(each) or "" for each in kinds[0].entries} - {""})
        raise DataError(
            f"{kinds[0].files[0]} has no grid of numbers to make a field of"
            + (f": {'; '.join(reasons)}." if reasons else ".")
        )
    _, main, kind = max(choices, key=lambda choice: choice[0])
    return kind, main


def _is_like(other: Kind, kind: Kind, main: Entry, folder: Folder) -> bool:
    """Whether its files hold more samples of the main dataset, and not another quantity."""
    if kind.is_npy or other.is_npy:
        return len(folder.series([kind.files[0], other.files[0]])) == 1
    return any(
        _is_same_dataset(entry, main) and entry.form.declared.axes == main.form.declared.axes
        for entry in other.entries
    )


def _over_all_files(kind: Kind, like_it: Sequence[Kind], left_out: LeftOut) -> list[Entry]:
    """The kind's entries, with the paths and the packing that they have in the other files."""
    same = [[entry] for entry in kind.entries]
    for theirs in (entry for each in like_it for entry in each.entries):
        known = [own for own in same if _is_same_dataset(own[0], theirs)]
        for own in known:
            own += [theirs] if own[0].form == theirs.form else []
            own[0].is_packed |= theirs.is_packed
        if not known:
            left_out.add(theirs.name, "only in some of the files", sources.is_large(theirs))
    return list(map(joined, same))


def _is_same_dataset(one: Entry, other: Entry) -> bool:
    """`Timestep_3/vx1` is the same as `Timestep_4/vx1`, but not as `Timestep_3/vx2`."""
    names = [{path.rpartition("/")[2] for path in each.paths} for each in (one, other)]
    is_series = max(map(len, names)) > 1
    is_alike = without_numbers(one.paths[0]) == without_numbers(other.paths[0])
    return is_alike and (is_series or names[0] == names[1])


def _from_datasets(found: Sequence[Source], grid: Grid, left_out: LeftOut) -> Iterator[Part]:
    fields, rest = find_fields(found, grid)
    yield from fields
    for source in rest:
        entry, is_large = source.entry, sources.is_large(source.entry)
        if label := labels.from_dataset(source, found[0], grid):
            yield label
        elif is_coordinate(source):
            left_out.add(source.shown, "coordinates", is_weighty=False)
        elif sources.on_faces(entry.shape, grid.entry.shape):
            reason = "a cell more than the fields, as on cells' faces; a `region` can cut that off"
            left_out.add(source.shown, reason)
        else:
            own, main = ("x".join(map(str, each.shape)) or "1" for each in (entry, grid.entry))
            reason = f"neither on the grid of {found[0].shown} ({main}), nor a label of it"
            own += f", with {entry.form.declared.source}" if entry.form.declared.source else ""
            left_out.add(f"{source.shown} ({own})", reason, is_large)


def _from_other_files(
    survey: Survey, folder: Folder, lone_grid: Grid | None, left_out: LeftOut
) -> Iterator[Part]:
    for failure in survey.failures:
        path, _, cause = str(failure).partition(": ")
        left_out.add(path, cause, is_weighty=False)  # it gets an error of its own
    for name in folder.shown(path for path in survey.other_files if not is_text(path)):
        left_out.add(name, "not HDF5 or .npy, or hidden, or a link to a folder", is_weighty=False)
    has_rows = lone_grid and "n" in lone_grid.axes and not lone_grid.entry.paths[1:]
    samples = lone_grid.size("n") if lone_grid and has_rows else None
    tables, file = (
        list(filter(is_text, survey.other_files)),
        lone_grid.entry.examples[0][0] if lone_grid else "",
    )
    yield from labels.from_tables(tables, file, samples, left_out)


def _grid_keys(grid: Grid, parts: Sequence[Part]) -> dict[str, Any]:
    keys: dict[str, Any] = {}
    if periodic := grid.entry.form.declared.periodic:
        keys["periodic"] = periodic
    if math.prod(grid.extents.values()) >= _CROP_FROM_CELLS:
        keys["crop"] = max(
            1, min(128, *grid.extents.values()) // parts[0].keys.get("resolution", 1)
        )
    return keys


class _Trial(NamedTuple):
    """Tries specs on the files."""

    common: dict[str, str]
    folder: Folder
    pairing: Pairing
    left_out: LeftOut

    def keys(self, parts: Sequence[Part], files: Sequence[str]) -> dict[str, Any]:
        holes = set(re.findall(r"\{(\w+)\}", str([part.keys for part in parts])))
        pairing = self.pairing if holes & set(self.pairing.captures) else None
        keys: dict[str, Any] = file_keys(files, self.folder, pairing) | self.common
        for part in parts:
            keys.setdefault(part.section, {})[part.name] = part.keys
        return keys

    def what_loads(
        self, parts: list[Part], kind: Kind, like_it: Sequence[Kind]
    ) -> tuple[list[Part], list[str]]:
        """All of them if it can; or else as many files as fit the main field, and then parts."""
        files = [path for each in (kind, *like_it) for path in each.files]
        if not self._problem(parts, files):
            return parts, files
        parts, files = (
            [self._mended(part, parts[0], kind.files) for part in parts],
            list(kind.files),
        )
        kept = parts[:1]
        if problem := self._problem(kept, files):
            raise problem
        for other in like_it:
            few = [own[0] for own in self.folder.splits(files).values()] + other.files[:1]
            if problem := self._problem(kept, few):
                self.left_out.add(", ".join(self.folder.shown(other.files)), str(problem))
            else:
                files += other.files
        for part in parts[1:]:
            if problem := self._problem([parts[0], part], files):
                self.left_out.add(part.shown, str(problem))
            else:
                kept.append(part)
        return kept, files

    def _mended(self, part: Part, main: Part, files: Sequence[str]) -> Part:
        """The part with a key that its error asks for, where the choice is safe."""
        stored = main._replace(keys=main.keys | {"unpack": False})
        problem = str(self._problem([part] if part is main else [stored, part], files))
        if "may be the universe's" in problem:
            comment = f"{part.comment}; guess: its scale_factor is the universe's, not packing"
            return part._replace(keys=part.keys | {"unpack": False}, comment=comment)
        is_blurred = "`dtype: float64`" in problem
        return part._replace(keys=part.keys | {"dtype": "float64"}) if is_blurred else part

    def _problem(self, parts: Sequence[Part], files: Sequence[str]) -> Exception | None:
        try:
            schema = schema_of(self.keys(parts, files))
            for split in schema.split_names:
                build_catalog(schema, split)
        except (DataError, SpecError) as error:
            return error
        return None
