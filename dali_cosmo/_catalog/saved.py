"""Gets a split's catalog: loads it from the user's cache folder, or else builds it.

Only a catalog that is slow to build is saved. It is used until the spec, the list of files or any
one of those files changes.
"""

import dataclasses
import itertools
import operator
import time
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from dali_cosmo import _sharing
from dali_cosmo._catalog.build import build_catalog, find_reference_file, list_split_files
from dali_cosmo._catalog.catalog import Catalog
from dali_cosmo._catalog.scan.saved_scans import environment_key
from dali_cosmo._errors import record_warnings, warn
from dali_cosmo._notice import slow_work
from dali_cosmo._os.machine import pause_garbage_collector
from dali_cosmo._spec.paths import expand_path
from dali_cosmo._spec.schema import Schema
from dali_cosmo._storage.listing import FileMatch, SideFile
from dali_cosmo._storage.stores.path import StorePath
from dali_cosmo._storage.stores.registry import (
    finding_files,
    prefetch_statuses,
    with_entries_identified,
)
from dali_cosmo._storage.versions import FileVersion

# A catalog is saved if it reaches either of these numbers.
_MANY_GROUPS = 512  # counted before any join
_MANY_DATASETS_WITH_COORDINATES = 64  # they take longer to check


class _SavedCatalog(NamedTuple):
    """What a cache file holds."""

    catalog: Catalog
    file_versions: list[FileVersion]  # of all the files that it was built from
    warnings: list[str]  # those that building it gave, which each later start repeats


@pause_garbage_collector()
def get_catalog(schema: Schema, split: str) -> Catalog:
    """Return the catalog of a split, as its files are at this moment."""
    start_time = time.time_ns()
    with finding_files():
        # `weights` and `focus` change no catalog, so specs that differ only in them share one.
        catalog = _load_or_build(schema.without_sampling_keys(), split)
    full_schema = schema.for_split(split).as_joined()
    return dataclasses.replace(catalog, schema=full_schema, start_time_ns=start_time)


def _load_or_build(schema: Schema, split: str) -> Catalog:
    """Return a catalog, whose `schema` the caller must replace."""
    saved_schema = with_entries_identified(schema)  # the URLs in `schema` may hold secrets
    with slow_work("Listing the samples"):
        files = list_split_files(schema, split)
        cache_file = _cache_file_for(schema, saved_schema, split, files)
        saved = _load_if_current(cache_file)
    if saved is not None:
        for message in saved.warnings:
            warn(message)
        return saved.catalog

    with record_warnings() as warnings:
        catalog, file_versions = build_catalog(schema, split, files)
    if _is_worth_saving(catalog):
        catalog = dataclasses.replace(catalog, schema=saved_schema)
        with _sharing.claim(cache_file) as is_ours:
            if is_ours:  # otherwise another rank is saving the same catalog
                _sharing.save(cache_file, _SavedCatalog(catalog, file_versions, warnings))
    return catalog


def _load_if_current(cache_file: Path | None) -> _SavedCatalog | None:
    """Load a saved catalog. Returns None if there is none, or if one of its files has changed."""
    saved = _sharing.load(cache_file)
    if not isinstance(saved, _SavedCatalog):
        return None
    file_versions = saved.file_versions
    prefetch_statuses(file_version.path for file_version in file_versions)
    if all(file_version.is_current() for file_version in file_versions):
        return saved
    return None


def _is_worth_saving(catalog: Catalog) -> bool:
    """Whether the catalog has enough groups or coordinates to be slow to build."""
    segments_per_group = max(
        (len(array.sources) for array in catalog.arrays if array.join_axis is not None), default=1
    )
    if len(catalog.file_of_group) * segments_per_group >= _MANY_GROUPS:
        return True
    with_coordinates = [array for array in catalog.arrays if array.declaration]
    return len(with_coordinates) >= _MANY_DATASETS_WITH_COORDINATES


def _cache_file_for(
    schema: Schema, saved_schema: Schema, split: str, files: Mapping[StorePath, FileMatch]
) -> Path | None:
    """Name a cache file by a hash of all that decides a catalog, except the files' contents.

    Entries are taken from `saved_schema`, so that a renewed signature leads to the same file.
    """
    # Paths may hold `~` and environment variables, so the key has what they stand for as well.
    entries = saved_schema.split(split).files or saved_schema.files or []
    patterns = [expand_path(entry) for entry in entries]
    side_file_patterns: list[tuple[StorePath, str] | None] = []
    for keys in (*schema.fields.values(), *schema.labels.values()):
        for entry in keys.entries:
            side_file = SideFile.parse(entry.file, schema.storage)
            if side_file is None:
                side_file_patterns.append(None)
            else:
                side_file_patterns.append((side_file.folder, side_file.pattern))

    keys_by_store = []  # which is much quicker to hash than each path with its own store
    for store, paths in itertools.groupby(files, operator.attrgetter("store")):
        keys_by_store.append((store, [path.key for path in paths]))
    return _sharing.cache_path(
        "catalogues",
        saved_schema.model_dump(exclude={"files"}),
        saved_schema.files,
        split,
        patterns,
        keys_by_store,
        find_reference_file(schema, split),
        side_file_patterns,
        environment_key(),
    )
