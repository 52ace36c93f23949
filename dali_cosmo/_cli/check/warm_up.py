"""Fills the user's cache folder with all that a job's first start would otherwise make."""

import contextlib

from dali_cosmo._catalog.catalog import Catalog
from dali_cosmo._catalog.checks.overflow import shows_overflow_as_stored
from dali_cosmo._cli.terminal import track
from dali_cosmo._engines.engine import EngineOptions
from dali_cosmo._engines.fused.engine import FusedEngine
from dali_cosmo._engines.registry import ENGINES
from dali_cosmo._formats.chunk_table import chunk_table
from dali_cosmo._formats.stored_array import StoredArray
from dali_cosmo._read.reader import Reader
from dali_cosmo._read.routes import obstacle_of
from dali_cosmo._storage.failures import LIBRARY_ERRORS, Unreadable


def warm_up(catalog: Catalog) -> None:
    """Compile the engines' kernels, and list long chunk tables. The catalog is already saved."""
    _compile_kernels(catalog)
    arrays = [array for array in catalog.arrays if _lacks_chunk_table(array)]
    for array in track(arrays, "Listing chunks", len(arrays)):
        with contextlib.suppress(Unreadable, *LIBRARY_ERRORS):  # a later read reports the error
            chunk_table(array)


def _compile_kernels(catalog: Catalog) -> None:
    """Make every engine's writers, which compiles and saves their kernels.

    The job may run on another device than this command, and so use another engine.
    """
    fields = list(catalog.fields.values())
    # Only the fused engine takes a field that cannot be guarded against overflow.
    fields_for_any_engine = [field for field in fields if shows_overflow_as_stored(field)]
    options = EngineOptions(1)
    with contextlib.closing(Reader(catalog.arrays)) as reader:
        for engine_class in ENGINES:
            engine_class(catalog, fields_for_any_engine, options).make_writers(reader)
        FusedEngine(catalog, fields, options).make_writers(reader)
        reader.sources.compile_kernels_for_ram()


def _lacks_chunk_table(array: StoredArray) -> bool:
    """Whether the first read of the array would have to list its chunks' offsets."""
    if not array.chunks or array.chunk_table is not None:
        return False
    return not array.chunk_files and not obstacle_of(array)
