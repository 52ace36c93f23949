"""Chooses a loader's plan from the spec, the loader's options and a description of its samples."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Literal, NamedTuple, Protocol

from dali_cosmo._arrays import Array
from dali_cosmo._sampling.buffered import Blocks, BufferedPlan
from dali_cosmo._sampling.focus import Focus, Targets
from dali_cosmo._sampling.grids import Grids
from dali_cosmo._sampling.plan import EvaluationPlan, Plan, Shuffle, TrainingPlan
from dali_cosmo._spec.schema import Schema

Views = int | Literal["all"]


class PlanOptions(NamedTuple):
    """The options of a loader that decide which samples it draws."""

    split: str
    is_training: bool
    batch_size: int  # in rows
    shard_id: int
    num_shards: int
    seed: int
    shuffle: Shuffle
    views: Views = 1  # a number in training, which divides the batch size; "all" in evaluation


class SplitSamples(Protocol):
    """What a plan can ask about a split's samples. The answers are numbers, never files.

    Some answers are costly, so only the plans that need them ask.
    """

    def grids(self, is_covered: bool) -> Grids:
        """Where crops can lie in each sample. See `Span` for `is_covered`."""

    def num_symmetries(self) -> int:
        """The number of symmetries that training draws from, the identity included."""

    def samples_per_file(self) -> Array:
        """The number of samples that each file holds."""

    def samples_by_file(self) -> Array | None:
        """The samples' indices, one file after another. None if that is 0, 1, 2 and so on."""

    def weights(self) -> Array | None:
        """Each sample's weight. None if the spec has no `weights`."""

    def blocks(self) -> Blocks | None:
        """Which draws share chunks. None if the loader has no `shuffle_buffer`."""

    def find_targets(self) -> Targets:
        """Find the cells that the spec's `focus` may aim a crop at. This may read all the data."""


def choose_plan(schema: Schema, options: PlanOptions, samples: SplitSamples) -> Plan:
    """Make the plan for training or for evaluation, whichever the options ask for."""
    if options.is_training:
        return _make_training_plan(schema, options, samples)
    num_symmetries = samples.num_symmetries() if options.views == "all" else 1
    views = math.gcd(num_symmetries, options.batch_size)
    return EvaluationPlan(
        grids=samples.grids(is_covered=schema.tiles == "cover"),
        epoch_size=schema.split(options.split).epoch_size,
        batch_size=options.batch_size // views,
        views=views,
        shard_id=options.shard_id,
        num_shards=options.num_shards,
        shuffle=options.shuffle,
        num_symmetries=num_symmetries,
    )


def _make_training_plan(schema: Schema, options: PlanOptions, samples: SplitSamples) -> Plan:
    views = int(options.views)
    samples_by_file = None
    if options.shuffle == "shard":
        samples_by_file = samples.samples_by_file()
    make_plan: Callable[..., TrainingPlan] = TrainingPlan
    if options.shuffle:
        blocks = samples.blocks()
        if blocks:
            make_plan = functools.partial(BufferedPlan, blocks=blocks)
    plan = make_plan(
        grids=samples.grids(is_covered=False),
        epoch_size=schema.split(options.split).epoch_size or schema.epoch_size,
        batch_size=options.batch_size // views,
        views=views,
        shard_id=options.shard_id,
        num_shards=options.num_shards,
        seed=options.seed,
        num_symmetries=samples.num_symmetries(),
        dropout={name: label.dropout for name, label in schema.labels.items() if label.dropout},
        shuffle=options.shuffle,
        samples_per_file=samples.samples_per_file(),
        samples_by_file=samples_by_file,
        weights=samples.weights(),
    )
    if schema.focus and schema.focus.chance and plan.grids.can_move:
        # This comes last, so that no other mistake shows only after all the data has been read.
        focus = Focus(schema.focus.chance, samples.find_targets())
        return dataclasses.replace(plan, focus=focus)
    return plan
