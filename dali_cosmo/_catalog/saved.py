"""Gives a split's catalogue. One of many groups is saved whole, for as long as no file changes."""

import dataclasses
import time
from collections.abc import Mapping
from pathlib import Path

from dali_cosmo import _sharing
from dali_cosmo._catalog.build import build_catalog, files_of, model_file
from dali_cosmo._catalog.catalog import Catalog
from dali_cosmo._catalog.scan.saved_scans import surroundings
from dali_cosmo._errors import noted_warnings, warn
from dali_cosmo._notice import slow_work
from dali_cosmo._os.machine import without_collecting
from dali_cosmo._spec.paths import expanded
from dali_cosmo._spec.schema import Schema
from dali_cosmo._storage.listing import FileMatch, SideFile
from dali_cosmo._storage.stores.registry import ask_ahead, looking_for_files
from dali_cosmo._storage.stores.urls import located

_MANY_GROUPS = 512
_MANY_WITH_COORDINATES = 64  # datasets, which take longer to check


@without_collecting()
def catalog_of(schema: Schema, split: str) -> Catalog:
    since = time.time_ns()
    with looking_for_files():
        catalog = _loaded_or_built((schema := with_urls_located(schema)).without_drawing(), split)
    return dataclasses.replace(catalog, schema=schema.for_split(split).as_joined(), since=since)


def with_urls_located(schema: Schema) -> Schema:
    return schema.with_files(lambda entry: located(entry, schema.storage))


def _loaded_or_built(schema: Schema, split: str) -> Catalog:
    with slow_work("Listing the samples"):
        path = _saved_at(schema, split, files := files_of(schema, split))
        catalog, file_versions, warnings = _sharing.load(path) or (None, (), ())
        ask_ahead(file_version.path for file_version in file_versions if "://" in file_version.path)
        is_current = all(file_version.is_current() for file_version in file_versions)
    if isinstance(catalog, Catalog) and is_current:
        for message in warnings:
            warn(message)
        return catalog
    with noted_warnings() as warnings:
        catalog, file_versions = build_catalog(schema, split, files)
    segments = max(len(array.sources) * (array.joined_on is not None) for array in catalog.arrays)
    has_many_groups = len(catalog.file_of_group) * max(1, segments) >= _MANY_GROUPS
    declaring = sum(bool(array.declared) for array in catalog.arrays)
    if has_many_groups or declaring >= _MANY_WITH_COORDINATES:
        with _sharing.claim(path) as is_ours:
            if is_ours:
                _sharing.save(path, (catalog, file_versions, warnings))
    return catalog


def _saved_at(schema: Schema, split: str, files: Mapping[str, FileMatch]) -> Path | None:
    """Named by all that decides a catalogue, beside what the files hold."""
    every_keys = (*schema.fields.values(), *schema.labels.values())
    side_files = [SideFile.of(entry.file) for keys in every_keys for entry in keys.entries]
    keys = schema.model_dump(exclude={"files"})
    patterns = list(map(expanded, schema.split(split).files or schema.files or []))
    found = (
        patterns,
        list(files),
        model_file(schema, split),
        [each and each[:2] for each in side_files],
    )
    return _sharing.cache_path("catalogues", keys, schema.files, split, found, surroundings())
