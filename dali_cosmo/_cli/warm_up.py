"""Fills the user's cache folder with all that a job's first start would otherwise make."""

import contextlib

from dali_cosmo._catalog.catalog import Catalog
from dali_cosmo._catalog.overflow import can_be_guarded
from dali_cosmo._cli.terminal import track
from dali_cosmo._formats.chunk_table import chunk_table
from dali_cosmo._formats.files import H5PY_ERRORS, Unreadable
from dali_cosmo._graph.operators import OperatorField
from dali_cosmo._loader.contents import windows_for
from dali_cosmo._plan.plan import Draws
from dali_cosmo._read.reader import Reader


def warm_up(catalog: Catalog) -> None:
    """Compile both engines' kernels and list long chunk tables. The catalogue is already saved."""
    reader, draws = Reader(catalog.arrays), Draws.one(0, [0] * len(catalog.geometry.axes))
    fields = list(catalog.fields.values())
    for_dali = {field.name: OperatorField(field) for field in fields if can_be_guarded(field)}
    for operators in ({}, for_dali):
        for windows in windows_for(fields, operators, catalog, reader, 1):
            windows.compile(draws)
    reader.close()
    unlisted = [a for a in catalog.arrays if a.route.name == "chunked" and a.chunk_table is None]
    for array in track(unlisted, "Listing chunks", len(unlisted)):
        with contextlib.suppress(Unreadable, *H5PY_ERRORS):  # a later read reports the error
            chunk_table(array)
