"""Makes a `LoaderConfig`: all that decides a loader's batches, and nothing that runs.

`make_config` checks the options, finds the rank and the device, lists the samples, and chooses the
outputs, the plan and the engine. A `Runner` then starts the threads that make the batches.

A batch can hold fields, labels and *draws*. The draws say what the plan chose for each row. They
are `index`, `valid`, `origin` and `symmetry`, which are the `RESERVED_NAMES`.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from dali_cosmo._arrays import Array, ArraySpec
from dali_cosmo._catalog.catalog import Catalog
from dali_cosmo._catalog.saved import get_catalog
from dali_cosmo._engines.engine import Engine, EngineOptions
from dali_cosmo._engines.registry import find_engine
from dali_cosmo._errors import SpecError, suggest, warn
from dali_cosmo._graph.noise import NOISE, random_state
from dali_cosmo._graph.user_transform import ChooseOutputs, UserTransform
from dali_cosmo._loader.api.map_trial import make_mapper
from dali_cosmo._loader.api.options import NestedNames, Options, flatten_names
from dali_cosmo._loader.api.plan_inputs import make_plan
from dali_cosmo._loader.api.without_64_bits import require_no_64_bits, use_int32_where_it_fits
from dali_cosmo._loader.distributed.devices import Gpus, Placement, choose_placement
from dali_cosmo._loader.lifecycle.footprint import batch_bytes, require_host_memory
from dali_cosmo._loader.prefetch.contents import describe_possible_outputs
from dali_cosmo._loader.prefetch.mapping import SampleMapper
from dali_cosmo._notice import reset_notices
from dali_cosmo._read.cutouts import RowViews
from dali_cosmo._sampling.plan import Cursor, EvaluationPlan, Plan
from dali_cosmo._spec.keys import RESERVED_NAMES
from dali_cosmo._spec.spec import SpecLike, schema_of
from dali_cosmo._spec.validation import validate
from dali_cosmo._storage.open_files import forget_changed_files

# Stands for the type of an output of the user's `transform`, until that has run once.
UNKNOWN_DTYPE = np.dtype("V0")

# For a GPU, threads only copy. If many threads divide only a few batches among them, their tasks
# are so short that they mostly wait for the GIL. So they read further ahead by default.
_MANY_THREADS = 8
_PREFETCH_FOR_MANY_THREADS = 4


class Framework(NamedTuple):
    """What the configuration depends on in the framework that takes the batches."""

    # Chooses among the names of the fields and labels, or of the `transform`'s results, if the user
    # gives no `outputs`. `list` chooses them all.
    default_outputs: ChooseOutputs = list
    gpus: Gpus = Gpus()
    # Whether a batch goes to DALI packed in one array, as for TensorFlow. See `_graph/records.py`.
    takes_records: bool = False
    allows_unequal_steps: bool = False  # whether a rank may take fewer batches than the others
    has_64_bits: bool = True  # whether its tensors can hold int64 and float64


@dataclasses.dataclass(frozen=True)
class LoaderConfig:
    """A complete description of one rank's loader.

    It pickles if the user's functions do, and holds nothing of a GPU but its number.
    """

    options: Options
    placement: Placement  # the rank, the device and the number of threads
    catalog: Catalog  # the samples; if `slab` splits them in space, this rank's part of each
    plan: Plan  # which samples, crops and symmetries each batch has
    engine: Engine  # turns the cells that are read into the batch's fields
    mapper: SampleMapper | None  # calls the user's `map_sample`
    transform: UserTransform | None
    # What the threads must write: the draws, and the fields and labels or the `mapper`'s results,
    # that the outputs are made of.
    inputs: Sequence[ArraySpec]
    nested_output_names: NestedNames  # the outputs' names, nested as the user asked
    outputs: Sequence[ArraySpec]  # what is delivered, in the same order but flat
    # These are the `Framework`'s.
    takes_records: bool
    allows_unequal_steps: bool
    has_64_bits: bool

    def __post_init__(self) -> None:
        if not self.has_64_bits:
            require_no_64_bits(self.outputs)

    @property
    def needs_dali(self) -> bool:
        """Whether batches go through a DALI pipeline, and not straight from the threads."""
        return self.engine.needs_dali or self.placement.gpu is not None or bool(self.transform)

    def with_transform_outputs(self) -> "LoaderConfig":
        """Return the config with the shapes and types of the `transform`'s outputs filled in.

        If those are not yet known, it is run on one made-up batch, which also shows its errors.
        """
        unknown_names = [output.name for output in self.outputs if output.dtype == UNKNOWN_DTYPE]
        if not self.transform or not unknown_names:
            return self
        possible_inputs = list(describe_possible_outputs(self.catalog).values())
        samples_per_epoch = self.plan.num_positions
        rows = min(self.options.batch_size, samples_per_epoch)
        trial_bytes = 2 * batch_bytes(possible_inputs, rows)  # going in, and coming out
        require_host_memory(trial_bytes, possible_inputs, self.options)
        results = self.transform.try_out(unknown_names, rows, self.takes_records)
        results_by_name = {result.name: result for result in results}
        outputs = [results_by_name.get(output.name, output) for output in self.outputs]
        return dataclasses.replace(self, outputs=outputs)

    def random_state_at(self, cursor: Cursor) -> Array:
        """Return the random state of the `transform`'s operators, for this shard's batch."""
        options = self.options
        stage = "evaluation"  # the same in every pass
        if options.is_training:
            stage = f"training epoch {cursor.epoch}"
        return random_state(options.seed, options.split, self.plan.shard_id, stage, cursor.position)

    def require_equal_steps(self, position: int) -> None:
        """Refuse a pass from this position if some ranks would take one batch less than others."""
        num_idle_shards = self.plan.count_idle_shards(position)
        if num_idle_shards and not self.allows_unequal_steps:
            raise SpecError(
                f"outputs: {num_idle_shards} of the {self.plan.num_shards} shards have no sample "
                "left for the last step, so they need padding. Add 'valid' to `outputs`, and mask "
                "with it."
            )


class _OutputChoice(NamedTuple):
    """The fields of `LoaderConfig` that follow from the option `outputs`."""

    inputs: list[ArraySpec]
    nested_output_names: NestedNames
    outputs: list[ArraySpec]


def make_config(
    spec: SpecLike, batch_size: int, keywords: Mapping[str, Any], framework: Framework | None = None
) -> LoaderConfig:
    """Check a loader's arguments, and work out all that follows from them. This scans the files."""
    options = validate(Options, {"batch_size": batch_size, **keywords})
    framework = framework or Framework()
    placement = choose_placement(options, framework.gpus)
    is_on_gpu = placement.gpu is not None
    if "prefetch" not in keywords and is_on_gpu and placement.threads >= _MANY_THREADS:
        options = options.model_copy(update={"prefetch": _PREFETCH_FOR_MANY_THREADS})

    reset_notices(speaks=speaks_for_all(options, placement))
    forget_changed_files()
    whole_catalog = get_catalog(schema_of(spec), options.split)
    catalog = whole_catalog
    if options.slab:
        catalog = whole_catalog.in_slab(options.slab)

    array_specs = describe_possible_outputs(catalog)
    if not framework.has_64_bits:
        array_specs = use_int32_where_it_fits(array_specs, catalog)
    plan = None
    mapper = None
    if options.map_sample:  # only its results tell which outputs there are
        plan = make_plan(whole_catalog, options, placement)
        mapper = make_mapper(catalog, plan, array_specs, options)
        array_specs = mapper.results | {name: array_specs[name] for name in RESERVED_NAMES}
    transform = None
    if options.transform:
        mapped = mapper.examples if mapper else None
        transform = UserTransform(options.transform, catalog, array_specs, placement.gpu, mapped)
    choice = _choose_outputs(array_specs, options, transform, framework)

    # It is the same for all slabs of a shard. It may take long, so the outputs are checked first.
    plan = plan or make_plan(whole_catalog, options, placement)
    if "valid" not in flatten_names(choice.nested_output_names):
        plan = _adapt_to_missing_valid(plan, options)

    config = LoaderConfig(
        options=options,
        placement=placement,
        catalog=catalog,
        plan=plan,
        engine=_make_engine(
            catalog, mapper.inputs if mapper else choice.inputs, plan, options, is_on_gpu
        ),
        mapper=mapper,
        transform=transform,
        inputs=choice.inputs,
        nested_output_names=choice.nested_output_names,
        outputs=choice.outputs,
        takes_records=framework.takes_records,
        allows_unequal_steps=framework.allows_unequal_steps,
        has_64_bits=framework.has_64_bits,
    )
    config.require_equal_steps(position=0)
    if is_on_gpu and not framework.takes_records:
        # Trying the transform would start CUDA, so that waits for the first pipeline. Only
        # TensorFlow, which takes records, must know the outputs' shapes before then.
        return config
    return config.with_transform_outputs()


def speaks_for_all(options: Options, placement: Placement) -> bool:
    """Whether this is the one rank that tells the user what is the same on all."""
    has_first_slab = options.slab is None or options.slab.number == 0
    return placement.rank.shard_id == 0 and has_first_slab


def default_outputs_of_dict(spec: SpecLike, keywords: Mapping[str, Any]) -> ChooseOutputs:
    """Make the `default_outputs` of a framework whose batches are dicts.

    It chooses every field and label, then `index` and `valid`; `origin`, for stitching tiles; and
    `symmetry`, for undoing it.
    """
    draw_names = ["index", "valid"]
    if schema_of(spec).tiles == "cover":
        draw_names.append("origin")
    if keywords.get("views") == "all":
        draw_names.append("symmetry")
    return lambda names: [*names, *draw_names]


def _choose_outputs(
    array_specs: Mapping[str, ArraySpec],
    options: Options,
    transform: UserTransform | None,
    framework: Framework,
) -> _OutputChoice:
    """Settle which arrays are delivered, and which must be written for those.

    `array_specs` has the fields, the labels and the draws. The outputs are chosen among all of
    these; or, with a `transform`, among its results and the draws.
    """
    nested_names: NestedNames = []

    def choose_among(offered_names: list[str]) -> list[str]:
        """Return the outputs' names as a flat list, and leave them nested in `nested_names`."""
        nonlocal nested_names
        nested_names = options.outputs or framework.default_outputs(offered_names)
        chosen_names = flatten_names(nested_names)
        known_names = [*offered_names, *RESERVED_NAMES]
        for name in chosen_names:
            if name not in known_names:
                raise SpecError(f"outputs: there is no {name!r}. {suggest(name, known_names)}")
        return chosen_names

    if not transform:
        names = choose_among([name for name in array_specs if name not in RESERVED_NAMES])
        outputs = [array_specs[name] for name in names]
        return _OutputChoice(list(outputs), nested_names, outputs)

    # This calls `choose_among` with the names of the transform's results.
    input_names, result_names, is_random = transform.trace_wiring(choose_among)
    output_names = flatten_names(nested_names)
    draw_names = [name for name in output_names if name in RESERVED_NAMES]
    inputs = [array_specs[name] for name in input_names + draw_names]
    if is_random:
        inputs.append(NOISE)  # the random state from which the transform's operators draw
    outputs = []
    for name in output_names:
        if name in result_names:
            outputs.append(ArraySpec(name, (), UNKNOWN_DTYPE))
        else:
            outputs.append(array_specs[name])
    return _OutputChoice(inputs, nested_names, outputs)


def _adapt_to_missing_valid(plan: Plan, options: Options) -> Plan:
    """Add no padding and warn of replaced samples, as a loop cannot mask those without `valid`."""
    if options.skip_errors:
        warn(
            "skip_errors may replace samples, but 'valid' is not among the outputs. Add it to "
            "`outputs`, and mask with it."
        )
    if isinstance(plan, EvaluationPlan):
        return dataclasses.replace(plan, is_padded=False)
    return plan


def _make_engine(
    catalog: Catalog, inputs: Sequence[ArraySpec], plan: Plan, options: Options, is_on_gpu: bool
) -> Engine:
    """Make the chosen or the device's default engine, for the fields that are among the inputs."""
    default_name = "dali" if is_on_gpu and not options.map_sample else "fused"
    engine_class = find_engine(options.engine or default_name)
    fields = [catalog.fields[array.name] for array in inputs if array.name in catalog.fields]
    # Under each symmetry, a slab is other cells of the crop.
    views = RowViews(plan.views, share_cutout=plan.views_share_crop and not options.slab)
    engine_options = EngineOptions(options.batch_size, options.applies_symmetries, is_on_gpu, views)
    return engine_class(catalog, fields, engine_options)
