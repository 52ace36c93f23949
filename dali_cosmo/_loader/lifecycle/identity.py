"""Lists what a saved state must agree on with the loader that takes it.

A state's cursor means nothing to a loader with other batches. So a state also holds *facts*: the
settings that decide the batches, by name. They are most of the spec's keys, a few of the loader's
options, and the counts and shapes of the data. If one differs the state is refused, and the error
may give a *remedy*: what to write in the spec to get the old value back.

The facts are stored in users' checkpoints, so a spec must give the same ones in every later
release, or `migration.py` must convert them. Keys at their defaults are left out, so that new keys
can be added. So an absent fact must mean what loaders did before its key existed. For three keys
that is not the default: `unpack: false`, `gaps: ignore` and `identity: order`. There it is the
default that is recorded, if it has any effect.
"""

import functools
from typing import Any

from dali_cosmo._catalog.catalog import Catalog
from dali_cosmo._loader.api.config import LoaderConfig
from dali_cosmo._loader.lifecycle.facts import (
    CHOSEN_BY_NAME,
    PART_OF_RANKING,
    SPLIT_BY,
    as_bounds,
    as_fact,
    row_order_name,
    short_hash,
)
from dali_cosmo._loader.lifecycle.migration import migrate_facts
from dali_cosmo._sampling.buffered import BufferedPlan
from dali_cosmo._sampling.plan import EvaluationPlan
from dali_cosmo._sampling.state import NUM_SHARDS, Identity, Remedies
from dali_cosmo._spec.keys import TENSOR_RANKS
from dali_cosmo._spec.weights import Rates

# Keys of the spec that are not copied as they are. `files` and `storage` only say where the data
# lie, and `_FactList` records the effect of the others.
_KEYS_NOT_COPIED = {"files", "storage", "splits", "epoch_size", "gaps", "weights", "focus"}
# Keys of a field, a label or an entry of a `dataset` list that change no batch.
_KEYS_WITHOUT_EFFECT = ("file", "align")


def make_identity(config: LoaderConfig) -> Identity:
    """List everything that decides the batches, except the batch size, shards and file paths."""
    catalog = config.catalog
    spec_keys = catalog.schema.model_dump(exclude_defaults=True, exclude=_KEYS_NOT_COPIED)
    if config.options.is_training:
        spec_keys.pop("tiles", None)  # only evaluation is tiled
    if catalog.schema.periods:
        spec_keys["periodic"] = _describe_periodic(catalog)
    selected_rows = _list_selected_rows(catalog)

    fact_list = _FactList(config)
    fact_list.add_samples()
    if config.options.is_training:
        fact_list.add_training()
    fact_list.add_num_shards()
    fact_list.add_unequal_extents()
    for select_key in selected_rows:  # old releases sorted the rows, and their states lack this
        fact_list.values[row_order_name(select_key)] = "as given"
    fact_list.add_fraction()
    fact_list.add_gaps()
    for section in ("fields", "labels"):
        for name, keys in spec_keys.pop(section, {}).items():
            fact_list.add_field_or_label(section, name, keys)
    fact_list.add_shapes()
    fact_list.values.update(spec_keys)

    facts = {name: as_fact(value) for name, value in fact_list.values.items()}
    migrate = functools.partial(migrate_facts, catalog, selected_rows, facts)
    return Identity(facts, fact_list.irrelevant, fact_list.remedies, migrate)


class _FactList:
    """Collects a loader's facts, subject by subject."""

    def __init__(self, config: LoaderConfig) -> None:
        self.values: dict[str, Any] = {}  # by the fact's name, and not yet spelled as text
        self.irrelevant: set[str] = set()  # names that may differ, as they change nothing here
        # By a fact's name and its text in the state. The text is None if the state lacks the fact.
        self.remedies: Remedies = {}
        self._catalog = config.catalog
        self._options = config.options
        self._plan = config.plan

    def add_samples(self) -> None:
        """Add the split, how many samples it has, and the options that every order depends on."""
        catalog = self._catalog
        self.values["train"] = self._options.is_training
        self.values["seed"] = self._options.seed
        self.values["split"] = catalog.split
        self.values["samples"] = len(catalog)
        self.values["samples per file or match"] = catalog.samples_per_group().tolist()
        self.values["epoch_size"] = self._plan.epoch_size
        if self._options.views != 1:
            self.values["views"] = self._options.views
        if isinstance(self._plan, EvaluationPlan) and self._plan.positions_per_tile > 1:
            self.values["the parts that batch_size makes of all views"] = (
                self._plan.positions_per_tile
            )
        split = catalog.schema.split(catalog.split)
        split_keys = split.model_dump(include={"match", "select", "where"}, exclude_defaults=True)
        for key, value in split_keys.items():
            self.values[f"splits.{catalog.split}.{key}"] = value
        for name, ranges in catalog.schema.ranges_left_out_of(catalog.split).items():
            self.values[f"splits.{name}.where"] = ranges

    def add_training(self) -> None:
        """Add what steers the random draws of training."""
        schema = self._catalog.schema
        self.values["shuffle"] = self._options.shuffle
        _, weights = schema.weights_of(self._catalog.split)
        if isinstance(weights, Rates):  # an array, with a weight for each sample
            self.values["weights"] = weights.digest
        elif weights is not None:
            self.values["weights"] = weights
        if schema.focus:
            self.values["focus"] = schema.focus.model_dump()
        if isinstance(self._plan, BufferedPlan):
            self.values["shuffle_buffer"] = self._options.shuffle_buffer
            self.values["the blocks, which follow the chunks"] = self._plan.blocks.describe()

    def add_num_shards(self) -> None:
        """Add the number of shards, if the order depends on it."""
        if self._plan.is_dealt_in_parts:
            self.values[NUM_SHARDS] = self._plan.num_shards
        # In training, the facts `shuffle` and `shuffle_buffer` tell whether it does.
        if self._plan.is_dealt_in_parts or self._options.is_training:
            self.irrelevant.add(NUM_SHARDS)

    def add_unequal_extents(self) -> None:
        """Add every group's number of cells, on the axes where the groups differ."""
        all_groups = slice(None)
        for axis in self._catalog.geometry.space:
            if axis.group_regions:
                _, extents = axis.region_start_and_length(all_groups)
                self.values[f"extents on {axis.name}"] = extents.tolist()

    def add_fraction(self) -> None:
        """Add which samples the split has, if the spec's fractions have chosen them.

        Fractions put all samples in one fixed ranking, and give each split a part of it. The
        `split_ranks` are places in that ranking, and have nothing to do with a job's ranks.
        """
        catalog = self._catalog
        if not catalog.split_ranks:
            return
        self.values[SPLIT_BY] = catalog.split_ranks.by
        self.values[PART_OF_RANKING] = as_bounds(catalog.split_ranks.ranks)
        # `by` and `identity` hold for all fractions, whichever split gives them.
        first_split = next(iter(catalog.schema.fractions))
        self.remedies[SPLIT_BY, as_fact("sample")] = f"`by: sample` in splits.{first_split}"
        if "order" not in catalog.schema.fraction_settings("identity"):
            # The ranking goes by the files' names, so renaming them may choose other samples.
            groups = catalog.trajectory_group.astype("<i8").tobytes()
            rows = catalog.trajectory_row.astype("<i8").tobytes()
            self.values[CHOSEN_BY_NAME] = short_hash(groups + rows)
            self.remedies[CHOSEN_BY_NAME, None] = f"`identity: order` in splits.{first_split}"

    def add_gaps(self) -> None:
        """Add that gaps in time are avoided, if that has left any window out."""
        if self._catalog.windows_across_gaps > 0:
            self.values["gaps"] = "avoid"
            self.remedies["gaps", None] = "`gaps: ignore`"

    def add_field_or_label(self, section: str, name: str, keys: dict[str, Any]) -> None:
        """Add the keys that the spec gives one entry of its section "fields" or "labels"."""
        prefix = f"{section}.{name}"
        if keys.get("unpack", True):  # the default, which changes only data that are packed
            unpack_name = f"{prefix}.unpack"
            if _is_packed(self._catalog, name):
                self.values[unpack_name] = True
                self.remedies[unpack_name, None] = f"`unpack: false` in {prefix}"
            else:
                self.irrelevant.add(unpack_name)

        has_symmetries = len(self._catalog.geometry.symmetries) > 1
        if not (has_symmetries and self._options.applies_symmetries):
            # `vectors`, `tensors` and the like only say how a symmetry is applied.
            self.irrelevant.update(f"{prefix}.{key}" for key in TENSOR_RANKS)

        for key, value in keys.items():
            if key == "unpack" or key in _KEYS_WITHOUT_EFFECT:
                continue
            if key == "dataset" and isinstance(value, list):
                self.values[f"{prefix}.{key}"] = [_describe_dataset_entry(item) for item in value]
            else:
                self.values[f"{prefix}.{key}"] = value

    def add_shapes(self) -> None:
        """Add the shape of one sample of each field's datasets, and of each label."""
        catalog = self._catalog
        for name in catalog.fields:
            self.values[f"stored shape of {name}"] = _list_stored_shapes(catalog, name)
        for name, table in catalog.labels.items():
            self.values[f"shape of {name}"] = table.array_spec(name).shape


def _describe_dataset_entry(entry: str | dict[str, Any]) -> object:
    """Give an entry of a `dataset` list without the keys that change no batch."""
    if isinstance(entry, str):
        return entry
    if entry.keys() == {"dataset", "align"}:  # without `align` it would be just its name
        return entry["dataset"]
    return {key: value for key, value in entry.items() if key not in _KEYS_WITHOUT_EFFECT}


def _list_stored_shapes(catalog: Catalog, field_name: str) -> list[list[int]]:
    """List the shapes of a field's datasets in the first group, without the sample axis n."""
    datasets = catalog.fields[field_name].cutout.field_datasets
    shapes = []
    for layout, array_number in zip(datasets.layouts, datasets.array_numbers[0], strict=True):
        sizes = zip(layout.axes, catalog.arrays[array_number].shape, strict=True)
        shapes.append([size for axis, size in sizes if axis != "n"])
    return shapes


def _is_packed(catalog: Catalog, name: str) -> bool:
    """Whether a field's or label's datasets declare a packing, such as CF's `scale_factor`."""
    if name in catalog.labels:
        return catalog.labels[name].is_packed
    for dataset in catalog.datasets_read_by(catalog.fields[name].cutout):
        for array in (dataset, *dataset.leaf_sources()):
            if array.packing and array.packing.is_declared:
                return True
    return False


def _list_selected_rows(catalog: Catalog) -> dict[str, list[int]]:
    """List the `rows` of the split's `select` and of the top-level one, by their key."""
    selects = {
        f"splits.{catalog.split}.select": catalog.schema.split(catalog.split).select,
        "select": catalog.schema.select,
    }
    return {key: select.rows for key, select in selects.items() if select and select.rows}


def _describe_periodic(catalog: Catalog) -> object:
    """Give `periodic` with its periods if one leaves stored cells out, and else just its axes.

    A period that spans the whole axis gives the same batches as none, and so the same fact.
    """
    schema = catalog.schema
    for field in catalog.fields.values():
        resolution = schema.fields[field.name].resolution
        datasets = field.cutout.field_datasets
        array_numbers_by_dataset = datasets.array_numbers.T.tolist()  # each has one for each group
        for layout, array_numbers in zip(datasets.layouts, array_numbers_by_dataset, strict=True):
            for axis in schema.periods.keys() & layout.axes:
                dimension = layout.axes.index(axis)
                longest = max(catalog.arrays[number].shape[dimension] for number in array_numbers)
                if longest > schema.periods[axis] * resolution:
                    return schema.periodic
    return schema.periodic_axes
