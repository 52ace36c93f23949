"""Tries a guessed spec on the files, and keeps the largest part of it that loads."""

import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from dali_cosmo._catalog.saved import get_catalog
from dali_cosmo._cli.inspect.families import FileKind, list_files
from dali_cosmo._cli.inspect.guess.draft import LeftOut, Proposal
from dali_cosmo._cli.inspect.guess.files import DataFolder, FilePairing, make_file_keys
from dali_cosmo._errors import DataError, SpecError
from dali_cosmo._spec.schema import Schema, StorageKeys
from dali_cosmo._spec.spec import schema_of
from dali_cosmo._storage.stores.path import StorePath

_CAPTURE = re.compile(r"\{(\w+)\}")
# Parts of the catalog's errors, each of which one more key would mend.
_AMBIGUOUS_SCALE_FACTOR = "may be the universe's"
_NEEDS_FLOAT64 = "`dtype: float64`"


@dataclasses.dataclass(frozen=True)
class SpecTrial:
    """Makes specs of some proposals and files, and builds their catalogs to see if they load."""

    folder: DataFolder
    pairing: FilePairing
    match: str | None  # the spec's `match`, if the main dataset's paths are numbered
    left_out: LeftOut
    storage: StorageKeys
    typed_urls: Mapping[StorePath, str]  # as in `Survey`

    def make_spec(
        self,
        proposals: Sequence[Proposal],
        files: Sequence[StorePath],
        write_path: Callable[[StorePath], str] = str,
    ) -> dict[str, Any]:
        """Make the keys of a spec that reads these fields and labels from these files."""
        used_captures = _CAPTURE.findall(str([proposal.keys for proposal in proposals]))
        needs_file_captures = any(name in self.pairing.captures for name in used_captures)
        pairing = self.pairing if needs_file_captures else None
        spec = make_file_keys(files, self.folder, pairing, self.storage, write_path)
        if self.match:
            spec["match"] = self.match
        for proposal in proposals:
            spec.setdefault(proposal.section, {})[proposal.name] = proposal.keys
        return spec

    def keep_what_loads(
        self, proposals: list[Proposal], main_kind: FileKind, similar_kinds: Sequence[FileKind]
    ) -> tuple[list[Proposal], list[StorePath]]:
        """Return the proposals and files that load together, and add the rest to `left_out`.

        If not all do, it keeps the files with which the first proposal, the main field, loads. Then
        it keeps the other proposals that load with those files.
        """
        all_files = list_files([main_kind, *similar_kinds])
        if not self._find_error(proposals, all_files):
            return proposals, all_files

        main_field, *others = [
            self._mend(proposal, proposals[0], main_kind.files) for proposal in proposals
        ]
        error = self._find_error([main_field], main_kind.files)
        if error:
            raise error
        files = self._files_that_load(main_field, main_kind, similar_kinds)
        kept = [main_field]
        for proposal in others:
            error = self._find_error([main_field, proposal], files)
            if error:
                self.left_out.add(proposal.description, str(error))
            else:
                kept.append(proposal)
        return kept, files

    def _files_that_load(
        self, main_field: Proposal, main_kind: FileKind, similar_kinds: Sequence[FileKind]
    ) -> list[StorePath]:
        """The main kind's files, and those of each other kind whose first file loads with them."""
        files = list(main_kind.files)
        for kind in similar_kinds:
            files_by_split = self.folder.group_by_split(files)
            first_files = [split_files[0] for split_files in files_by_split.values()]
            error = self._find_error([main_field], [*first_files, kind.files[0]])
            if error:
                self.left_out.add(", ".join(self.folder.short_names(kind.files)), str(error))
            else:
                files += kind.files
        return files

    def _mend(
        self, proposal: Proposal, main_field: Proposal, files: Sequence[StorePath]
    ) -> Proposal:
        """Add a key that the proposal's error asks for, where the choice is safe."""
        if proposal is main_field:
            error = self._find_error([proposal], files)
        else:
            # Without unpacking, the main field cannot raise the error that is looked for here.
            plain_main_field = main_field._replace(keys=main_field.keys | {"unpack": False})
            error = self._find_error([plain_main_field, proposal], files)

        if _AMBIGUOUS_SCALE_FACTOR in str(error):
            comment = f"{proposal.comment}; guess: its scale_factor is the universe's, not packing"
            return proposal._replace(keys=proposal.keys | {"unpack": False}, comment=comment)
        if _NEEDS_FLOAT64 in str(error):
            return proposal._replace(keys=proposal.keys | {"dtype": "float64"})
        return proposal

    def _find_error(
        self, proposals: Sequence[Proposal], files: Sequence[StorePath]
    ) -> Exception | None:
        """The error, if any, that building every split's catalog raises."""
        try:
            schema = self._make_schema(proposals, files)
            for split in schema.split_names:
                get_catalog(schema, split)
        except (DataError, SpecError) as error:
            return error
        return None

    def _make_schema(self, proposals: Sequence[Proposal], files: Sequence[StorePath]) -> Schema:
        """Make the spec, with what it takes to reach the files: `storage` and any queries."""
        spec = self.make_spec(proposals, files, lambda path: self.typed_urls.get(path, str(path)))
        schema = schema_of({"storage": self.storage.model_dump(exclude_defaults=True), **spec})
        # A proposal names its `file` as that is printed.
        sample_files = set(files)
        side_urls = {
            str(path): url for path, url in self.typed_urls.items() if path not in sample_files
        }
        if not side_urls:
            return schema
        return schema.with_paths_changed(lambda entry: side_urls.get(entry, entry))
