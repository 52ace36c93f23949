"""Describes a catalog and a loader's options to `_sampling`, which chooses the plan.

`_sampling` knows nothing of files, so whatever needs the catalog or a reader is done here.
"""

import contextlib
import dataclasses

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._catalog.catalog import Catalog
from dali_cosmo._catalog.labels.weights import compute_weights
from dali_cosmo._loader.api.options import Options
from dali_cosmo._loader.distributed.devices import Placement
from dali_cosmo._read.cache.blocks import Blocks, cut_into_blocks
from dali_cosmo._read.focus.targets import find_targets
from dali_cosmo._read.reader import Reader
from dali_cosmo._sampling.choice import PlanOptions, choose_plan
from dali_cosmo._sampling.focus import Targets
from dali_cosmo._sampling.grids import Grids, Span
from dali_cosmo._sampling.plan import Plan


def make_plan(catalog: Catalog, options: Options, placement: Placement) -> Plan:
    """Make the plan by which this rank draws from the catalog's samples."""
    plan_options = PlanOptions(
        split=catalog.split,
        is_training=options.is_training,
        batch_size=options.batch_size,
        shard_id=placement.rank.shard_id,
        num_shards=placement.rank.num_shards,
        seed=options.seed,
        shuffle=options.shuffle,
        views=options.views,
    )
    samples = _CatalogSamples(catalog, options, placement.threads)
    return choose_plan(catalog.schema, plan_options, samples)


@dataclasses.dataclass(frozen=True)
class _CatalogSamples:
    """Answers the questions of `SplitSamples`, in `_sampling/choice.py`, from a catalog."""

    catalog: Catalog
    options: Options
    threads: int

    def grids(self, is_covered: bool) -> Grids:
        axes = self.catalog.geometry.space
        # A run is consecutive samples of one group, which all have the same extents.
        group_of_run, samples_per_run = self.catalog.runs_of_groups()
        extents_differ = len(group_of_run) > 1 and any(axis.group_regions for axis in axes)
        spans = []
        for axis in axes:
            _, extent = axis.region_start_and_length(group_of_run)
            if not extents_differ:
                extent = int(np.max(extent))
            spans.append(Span(extent, axis.sample_length, axis.crop_may_wrap, is_covered))
        if extents_differ:
            return Grids(samples_per_run, tuple(spans))
        return Grids.alike(len(self.catalog), spans)

    def num_symmetries(self) -> int:
        return len(self.catalog.geometry.symmetries)

    def samples_per_file(self) -> Array:
        return self.catalog.samples_per_file()

    def samples_by_file(self) -> Array | None:
        return self.catalog.samples_by_file()

    def weights(self) -> Array | None:
        return compute_weights(self.catalog)

    def blocks(self) -> Blocks | None:
        if self.options.shuffle_buffer is None:
            return None
        keeps_samples_whole = self.options.views != 1  # since their crops may lie anywhere
        return cut_into_blocks(self.catalog, self.options.shuffle_buffer, keeps_samples_whole)

    def find_targets(self) -> Targets:
        catalog = self.catalog
        assert catalog.schema.focus
        skips_errors = bool(self.options.skip_errors)
        reader = Reader(
            catalog.arrays, self.threads, mmap=self.options.mmap, since=catalog.start_time_ns
        )
        with contextlib.closing(reader):
            return find_targets(catalog, catalog.schema.focus, reader, skips_errors)
