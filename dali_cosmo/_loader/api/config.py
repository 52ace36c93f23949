"""A loader as a description: all that decides its batches, and nothing that runs."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from dali_cosmo._arrays import Array, ArraySpec
from dali_cosmo._catalog.catalog import Catalog
from dali_cosmo._catalog.saved import catalog_of
from dali_cosmo._engines.engine import Engine, EngineOptions
from dali_cosmo._engines.engines import engine_called
from dali_cosmo._errors import SpecError, suggest, warn
from dali_cosmo._graph.noise import NOISE, random_state
from dali_cosmo._graph.users_transform import Chooser, UsersTransform
from dali_cosmo._loader.api.narrow import narrowed, require_narrow
from dali_cosmo._loader.api.options import Names, Options, flattened
from dali_cosmo._loader.api.plan_inputs import plan_for
from dali_cosmo._loader.distributed.devices import Gpus, Placement, placement_for
from dali_cosmo._loader.lifecycle.footprint import batch_bytes, require_host_memory
from dali_cosmo._loader.prefetch.contents import output_specs
from dali_cosmo._notice import begin_start
from dali_cosmo._sampling.plan import Cursor, EvaluationPlan, Plan
from dali_cosmo._spec.keys import RESERVED
from dali_cosmo._spec.spec import SpecLike, schema_of
from dali_cosmo._spec.validation import validate
from dali_cosmo._storage.open_files import forget_changed_files

UNTRIED = np.dtype("V0")  # stands for the type of an output of `transform`, until that has run
# For a GPU, threads only copy. With few batches to share, many threads get such short tasks that
# they mostly wait for the GIL.
_MANY_THREADS = 8
_PREFETCH_FOR_MANY_THREADS = 4


class Framework(NamedTuple):
    """What a blueprint must know of whoever takes the batches."""

    default_outputs: Chooser = list
    gpus: Gpus = Gpus()
    takes_records: bool = False  # a batch as one array; see `_graph/records.py`
    allows_unequal_steps: bool = False  # among the ranks
    has_64_bits: bool = True


@dataclasses.dataclass(frozen=True)
class LoaderConfig:
    """It pickles if the user's `transform` does, and holds nothing of a GPU but its number."""

    options: Options
    placement: Placement
    catalog: Catalog
    plan: Plan
    engine: Engine
    transform: UsersTransform | None
    inputs: Sequence[ArraySpec]  # the fields, labels and draws that the threads must write
    nesting: Names  # of the outputs
    outputs: Sequence[ArraySpec]
    takes_records: bool
    allows_unequal_steps: bool
    has_64_bits: bool

    def __post_init__(self) -> None:
        if not self.has_64_bits:
            require_narrow(self.outputs)

    @property
    def needs_dali(self) -> bool:
        return self.engine.needs_dali or self.placement.gpu is not None or bool(self.transform)

    def tried_out(self) -> "LoaderConfig":
        """Run the user's `transform` once, for its errors and the shapes of its outputs."""
        names = [array_spec.name for array_spec in self.outputs if array_spec.dtype == UNTRIED]
        if not (self.transform and names):
            return self
        given = list(output_specs(self.catalog).values())
        rows = min(self.options.batch_size, self.plan.size)
        require_host_memory(2 * batch_bytes(given, rows), given, self.options)
        found = {
            each.name: each for each in self.transform.try_out(names, rows, self.takes_records)
        }
        return dataclasses.replace(self, outputs=[found.get(s.name, s) for s in self.outputs])

    def noise_at(self, cursor: Cursor) -> Array:
        """The random state of the `transform`'s operators, for this shard's batch."""
        options = self.options
        when = f"training epoch {cursor.epoch}" if options.is_training else "evaluation"
        return random_state(options.seed, options.split, self.plan.shard_id, when, cursor.position)

    def require_equal_steps(self, position: int) -> None:
        if (idle := self.plan.idle_shards(position)) and not self.allows_unequal_steps:
            raise SpecError(
                f"outputs: {idle} of the {self.plan.num_shards} shards have no sample left for the "
                "last step, so they need padding. Add 'valid' to `outputs`, and mask with it."
            )


def make_config(
    spec: SpecLike, batch_size: int, keywords: Mapping[str, Any], framework: Framework | None = None
) -> LoaderConfig:
    options = validate(Options, {"batch_size": batch_size, **keywords})
    framework = framework or Framework()
    placement = placement_for(options, framework.gpus)
    if (
        "prefetch" not in keywords
        and placement.gpu is not None
        and placement.threads >= _MANY_THREADS
    ):
        options = options.model_copy(update={"prefetch": _PREFETCH_FOR_MANY_THREADS})
    begin_start(speaks=placement.rank.shard_id == 0 and not (options.slab and options.slab.number))
    forget_changed_files()
    whole = catalog_of(schema_of(spec), options.split)
    catalog = whole.in_slab(options.slab) if options.slab else whole
    array_specs = output_specs(catalog)
    array_specs = array_specs if framework.has_64_bits else narrowed(array_specs, catalog)
    transform = options.transform and UsersTransform(
        options.transform, catalog, array_specs, placement.gpu
    )
    inputs, nesting, outputs = _choose_outputs(array_specs, options, transform, framework)
    plan = plan_for(whole, options, placement)
    if "valid" not in flattened(nesting):
        plan = _without_valid(plan, options)
    fields = [catalog.fields[name] for name, *_ in inputs if name in catalog.fields]
    task = EngineOptions(options.batch_size, options.is_training, placement.gpu is not None)
    engine = engine_called(options.engine or ("fused" if placement.gpu is None else "dali"))(
        catalog, fields, task
    )
    config = LoaderConfig(
        *(options, placement, catalog, plan, engine, transform, inputs, nesting, outputs),
        *(framework.takes_records, framework.allows_unequal_steps, framework.has_64_bits),
    )
    config.require_equal_steps(position=0)
    # On a GPU that would start CUDA, so there it waits for the first pipeline, if it can.
    return config.tried_out() if placement.gpu is None or framework.takes_records else config


def in_a_dict(spec: SpecLike) -> Chooser:
    """The default outputs of a dict batch: all names, `index`, `valid` and perhaps `origin`."""
    draws = ["index", "valid", *["origin"] * (schema_of(spec).tiles == "cover")]
    return lambda names: [*names, *draws]


def _choose_outputs(
    array_specs: Mapping[str, ArraySpec],
    options: Options,
    transform: UsersTransform | None,
    framework: Framework,
) -> tuple[list[ArraySpec], Names, list[ArraySpec]]:
    nesting: Names = []

    def choose(offered: list[str]) -> list[str]:
        nonlocal nesting
        nesting = options.outputs or framework.default_outputs(offered)
        for name in (names := flattened(nesting)):
            if name not in (known := [*offered, *RESERVED]):
                raise SpecError(f"outputs: there is no {name!r}. {suggest(name, known)}")
        return names

    results: list[str] = []
    steering: list[ArraySpec] = []
    if transform:
        inputs, results, is_random = transform.wiring(choose)
        steering = [NOISE] if is_random else []
        inputs += [name for name in flattened(nesting) if name in RESERVED]
    else:
        inputs = choose([name for name in array_specs if name not in RESERVED])
    delivered = {**array_specs, **{name: ArraySpec(name, (), UNTRIED) for name in results}}
    written = [*(array_specs[name] for name in inputs), *steering]
    return written, nesting, [delivered[name] for name in flattened(nesting)]


def _without_valid(plan: Plan, options: Options) -> Plan:
    if options.skip_errors:
        warn(
            "skip_errors may replace samples, but 'valid' is not among the outputs. Add it to "
            "`outputs`, and mask with it."
        )
    return dataclasses.replace(plan, is_padded=False) if isinstance(plan, EvaluationPlan) else plan
