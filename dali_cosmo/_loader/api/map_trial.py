"""Tries `map_sample` on one real sample, to learn the shapes and types of its results."""

import contextlib
from collections.abc import Iterator, Mapping

import numpy as np

from dali_cosmo._arrays import ArraySpec
from dali_cosmo._catalog.catalog import Catalog
from dali_cosmo._engines.engine import EngineOptions, write_alone
from dali_cosmo._engines.fused.engine import FusedEngine
from dali_cosmo._errors import DataError
from dali_cosmo._loader.api.options import Options
from dali_cosmo._loader.prefetch.mapping import SampleMapper
from dali_cosmo._read.reader import Reader
from dali_cosmo._sampling.plan import Cursor, Draws, Plan


def make_mapper(
    catalog: Catalog, plan: Plan, array_specs: Mapping[str, ArraySpec], options: Options
) -> SampleMapper:
    """Give the function this shard's first sample, or a stand-in if that cannot be read."""
    assert options.map_sample
    inputs = [array_specs[name] for name in (*catalog.fields, *catalog.labels)]
    arrays = {name: np.empty((1, *shape), dtype) for name, shape, dtype in inputs}
    engine = FusedEngine(catalog, list(catalog.fields.values()), EngineOptions(batch_size=1))
    reader = Reader(catalog.arrays, mmap=options.mmap, since=catalog.start_time_ns)
    errors: list[DataError] = []
    with contextlib.closing(reader):
        writers = engine.make_writers(reader)
        for draws in _list_candidates(plan):
            error = write_alone(writers, draws, arrays)
            if error is None:
                break
            errors.append(error)
        else:
            raise errors[0]

    for name in catalog.labels:
        arrays[name][...] = catalog.label(name, draws.index)
    sample = {name: array[0] for name, array in arrays.items()}
    return SampleMapper(options.map_sample, catalog, inputs, sample, int(draws.index[0]))


def _list_candidates(plan: Plan) -> Iterator[Draws]:
    first = plan.draw(Cursor(0, 0)).take(slice(1))
    yield first
    yield from plan.stand_ins_for(first)
