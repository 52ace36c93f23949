"""Makes a catalogue's plan: which samples are drawn how often, and where their crops lie."""

import contextlib
import dataclasses

import numpy as np

from dali_cosmo._catalog.catalog import Catalog
from dali_cosmo._catalog.labels.weights import weights_of
from dali_cosmo._loader.api.options import Options
from dali_cosmo._loader.distributed.devices import Placement
from dali_cosmo._read.focus.search import find_targets
from dali_cosmo._read.reader import Reader
from dali_cosmo._sampling.focus import Focus
from dali_cosmo._sampling.grids import Grids, Span
from dali_cosmo._sampling.plan import EvaluationPlan, Plan, TrainingPlan


def plan_for(catalog: Catalog, options: Options, placement: Placement) -> Plan:
    schema, own_size = catalog.schema, catalog.schema.split(catalog.split).epoch_size
    grids = grids_of(catalog, is_covered=schema.tiles == "cover" and not options.is_training)
    shards = options.batch_size, placement.rank.shard_id, placement.rank.num_shards
    if not options.is_training:
        return EvaluationPlan(grids, own_size, *shards)
    plan = TrainingPlan(
        grids,
        own_size or schema.epoch_size,
        *shards,
        seed=options.seed,
        num_symmetries=len(catalog.geometry.symmetries),
        dropout={name: label.dropout for name, label in schema.labels.items() if label.dropout},
        shuffle=options.shuffle,
        runs=catalog.samples_per_file(),
        by_file=catalog.samples_by_file() if options.shuffle == "shard" else None,
        weights=weights_of(catalog),
    )
    if not (schema.focus and schema.focus.chance and grids.can_move):
        return plan
    # Last, so that no other mistake shows only after all the data has been read.
    reader = Reader(catalog.arrays, placement.threads, mmap=options.mmap, since=catalog.since)
    with contextlib.closing(reader):
        targets = find_targets(catalog, schema.focus, reader, bool(options.skip_errors))
    return dataclasses.replace(plan, focus=Focus(schema.focus.chance, targets))


def grids_of(catalog: Catalog, is_covered: bool) -> Grids:
    axes = catalog.geometry.space
    used, counts = catalog.runs_of_groups()
    spans = tuple(Span(a.bounds(used)[1], a.crop, a.is_shifted, is_covered) for a in axes)
    if len(used) > 1 and any(axis.unequal for axis in axes):
        return Grids(counts, spans)
    return Grids.alike(len(catalog), [s._replace(extent=int(np.max(s.extent))) for s in spans])
