"""Fills the user's cache folder with all that a job's first start would otherwise make."""

import contextlib

from dali_cosmo._catalog.catalog import Catalog
from dali_cosmo._catalog.checks.overflow import can_be_guarded
from dali_cosmo._cli.terminal import track
from dali_cosmo._engines.engine import EngineOptions
from dali_cosmo._engines.engines import ENGINES
from dali_cosmo._engines.fused.engine import FusedEngine
from dali_cosmo._formats.chunk_table import chunk_table
from dali_cosmo._read.reader import Reader
from dali_cosmo._read.routes import obstacle_of
from dali_cosmo._storage.failures import LIBRARY_ERRORS, Unreadable


def warm_up(catalog: Catalog) -> None:
    """Compile the engines' kernels and list long chunk tables. The catalogue is already saved."""
    reader, fields = Reader(catalog.arrays), list(catalog.fields.values())
    for engine in ENGINES:
        engine(catalog, list(filter(can_be_guarded, fields)), EngineOptions(1)).writers(reader)
    FusedEngine(catalog, fields, EngineOptions(1)).writers(reader)
    reader.close()
    unlisted = [
        a
        for a in catalog.arrays
        if a.chunks and a.chunk_table is None and not (a.chunk_files or obstacle_of(a))
    ]
    for array in track(unlisted, "Listing chunks", len(unlisted)):
        with contextlib.suppress(Unreadable, *LIBRARY_ERRORS):  # a later read reports the error
            chunk_table(array)
