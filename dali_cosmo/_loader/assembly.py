"""Builds and owns everything that runs behind a loader."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from nvidia.dali import Pipeline

from dali_cosmo._arrays import Array
from dali_cosmo._catalog.catalog import Catalog, build_catalog
from dali_cosmo._catalog.field import Field
from dali_cosmo._errors import SpecError, log, suggest, warn
from dali_cosmo._graph import cuda
from dali_cosmo._graph.graph import Graph
from dali_cosmo._graph.operators import OperatorField
from dali_cosmo._graph.records import RECORDS, Records
from dali_cosmo._graph.source import NextArrays
from dali_cosmo._graph.users_transform import Chooser, UsersTransform
from dali_cosmo._host.fused import FusedFields
from dali_cosmo._loader import devices, node, ranks
from dali_cosmo._loader.buffers import Buffers
from dali_cosmo._loader.contents import Contents, output_slots, windows_for
from dali_cosmo._loader.feed import Feed, Stream
from dali_cosmo._loader.footprint import batch_bytes, require_host_memory
from dali_cosmo._loader.lifetime import Lifetime
from dali_cosmo._loader.options import Names, Options, flattened
from dali_cosmo._plan import streams
from dali_cosmo._plan.plan import Cursor, EvaluationPlan, Plan, Span, TrainingPlan
from dali_cosmo._read.open_files import forget_changed_files
from dali_cosmo._read.reader import Reader
from dali_cosmo._spec.conflicts import RESERVED
from dali_cosmo._spec.spec import SpecLike, schema_of
from dali_cosmo._spec.validation import validate

_DALI_THREADS_ON_GPU = 2  # on a GPU, DALI's threads only prepare operators' arguments
_DELIVERED_BATCHES = 3  # one that DALI writes, one that is handed over, one that the user holds
_SPARE_BATCHES = 6  # beside those read ahead: the most that DALI and a framework hold at once


def make_plan(catalog: Catalog, options: Options, shard_id: int, num_shards: int) -> Plan:
    schema, geometry = catalog.schema, catalog.geometry
    own_size = schema.split(catalog.split).epoch_size
    is_covered = schema.tiles == "cover" and not options.is_training
    spans = tuple(Span(len(a.cells), a.crop, a.is_shifted, is_covered) for a in geometry.axes)
    shards = options.batch_size, shard_id, num_shards
    if not options.is_training:
        return EvaluationPlan(len(catalog), spans, own_size, *shards)
    return TrainingPlan(
        len(catalog),
        spans,
        own_size or schema.epoch_size,
        *shards,
        seed=options.seed,
        num_symmetries=len(geometry.symmetries),
        dropout={name: label.dropout for name, label in schema.labels.items() if label.dropout},
        shuffle=options.shuffle,
        runs=catalog.samples_per_file(),
    )


def in_a_dict(spec: SpecLike) -> Chooser:
    """The default outputs of a dict batch: all names, `index`, `valid` and perhaps `origin`."""
    draws = ["index", "valid", *["origin"] * (schema_of(spec).tiles == "cover")]
    return lambda names: [*names, *draws]


def operators_for(
    fields: Sequence[Field], options: Options, is_on_gpu: bool
) -> dict[str, OperatorField]:
    """DALI's operators for each field that they can handle. The fused engine takes the others."""
    operators = {}
    for field in fields:
        each = OperatorField(field if options.is_training else field.unturned())
        if obstacle := each.obstacle(options.batch_size, is_on_gpu):
            log.warning("The fused engine takes %s, since DALI's %s.", field.name, obstacle)
        else:
            operators[field.name] = each
    return operators


class Assembly:
    """The working parts of one loader, released by `close`, by garbage collection or at exit."""

    def __init__(
        self,
        spec: SpecLike,
        batch_size: int,
        keywords: Mapping[str, Any],
        default_outputs: Chooser = list,
        as_records: bool = False,
        visible_gpus: int | None = None,
        usable_gpus: Sequence[int] | None = None,
    ) -> None:
        self.options = options = validate(Options, {"batch_size": batch_size, **keywords})
        self.rank = rank = ranks.detect(options.shard_id, options.num_shards)
        if options.device == "cpu" or visible_gpus is None:
            visible_gpus = 0 if options.device == "cpu" else cuda.gpu_count()
        place = node.place_of(rank, visible_gpus)
        if usable_gpus is None:
            usable_gpus = devices.left_by_torch(place.local_id, visible_gpus)
        self.gpu = gpu = devices.choose_gpu(
            options.device, place.local_id, visible_gpus, usable_gpus
        )
        self.threads = options.threads or node.default_threads(place)
        forget_changed_files()
        self.catalog = catalog = build_catalog(schema_of(spec), options.split, rank.shard_id == 0)
        self.engine = options.engine or ("fused" if gpu is None else "dali")
        self.needs_dali = self.engine == "dali" or gpu is not None or bool(options.transform)
        self.plan = make_plan(catalog, options, rank.shard_id, rank.num_shards)
        self._transform = options.transform and UsersTransform(options.transform, catalog, gpu)
        inputs = self._choose_outputs(default_outputs, as_records)
        if "valid" not in flattened(self.nesting):
            self._do_without_valid()
        self._may_end_early = as_records  # TensorFlow's strategies allow for that
        self.require_equal_steps(position=0)
        self._lifetime = Lifetime(self)
        self.close, self.on_close = self._lifetime.close, self._lifetime.on_close
        try:
            self._start(inputs, as_records)
        except BaseException:
            self.close()
            raise
        log.info(
            "%s: shard %d of %d, from %s; device %s, engine %s, %d threads",
            *(options.split, rank.shard_id, rank.num_shards, rank.source),
            *("cpu" if gpu is None else f"gpu:{gpu}", self.engine, self.threads),
        )

    def stream(self, cursors: Iterator[Cursor]) -> Stream:
        return Stream(self.feed, cursors, self.options.prefetch)

    def pipeline(self, next_arrays: NextArrays, start: Cursor) -> Pipeline:
        """A DALI pipeline fed by `next_arrays`. Only the user's `transform` uses its seed."""
        options = self.options
        seed = streams.key("transform", options.seed, options.split, self.rank.shard_id, *start)
        return self.graph.with_callback(next_arrays, int(seed) >> 1)

    def require_equal_steps(self, position: int) -> None:
        if (idle := self.plan.idle_shards(position)) and not self._may_end_early:
            raise SpecError(
                f"outputs: {idle} of the {self.plan.num_shards} shards have no sample left for the "
                "last step, so they need padding. Add 'valid' to `outputs`, and mask with it."
            )

    def _do_without_valid(self) -> None:
        if isinstance(self.plan, EvaluationPlan):
            self.plan = dataclasses.replace(self.plan, is_padded=False)
        if self.options.skip_errors:
            warn(
                "skip_errors may replace samples, but 'valid' is not among the outputs. Add it to "
                "`outputs`, and mask with it."
            )

    def _choose_outputs(self, default: Chooser, as_records: bool) -> list[str]:
        """Sets `nesting` and `outputs`, and gives the names that the feed must supply."""

        def choose(offered: list[str]) -> list[str]:
            self.nesting: Names = self.options.outputs or default(offered)
            for name in (names := flattened(self.nesting)):
                if name not in (known := [*offered, *RESERVED]):
                    raise SpecError(f"outputs: there is no {name!r}. {suggest(name, known)}")
            return names

        slots = output_slots(self.catalog)
        if self._transform:
            rows, given = min(self.options.batch_size, self.plan.size), list(slots.values())
            require_host_memory(2 * batch_bytes(given, rows), given, self.options)
            inputs, results = self._transform.try_out(rows, choose, as_records)
            inputs += [name for name in flattened(self.nesting) if name in RESERVED]
            slots |= results
        else:
            inputs = choose([*self.catalog.fields, *self.catalog.labels])
        self.outputs = [slots[name] for name in flattened(self.nesting)]
        return inputs

    def _start(self, inputs: list[str], as_records: bool) -> None:
        options, catalog, gpu = self.options, self.catalog, self.gpu
        reader = Reader(catalog.arrays, self.threads, options.cache, options.mmap)
        workers = self._lifetime.start_workers(reader)
        names = [slot.name for slot in self.outputs]
        fields = [catalog.fields[name] for name in inputs if name in catalog.fields]
        operators = operators_for(fields, options, gpu is not None) if self.engine == "dali" else {}
        windows = windows_for(fields, operators, catalog, reader, options.batch_size)
        contents = Contents(catalog, inputs, windows, operators)
        dali_threads = self.threads if gpu is None else _DALI_THREADS_ON_GPU
        self.graph = Graph(
            contents.slots, operators, self._transform, names, options.batch_size, gpu, dali_threads
        )
        as_records &= self.needs_dali
        # Batches that DALI holds beyond the delivered one. TensorFlow has one more in transfer.
        self.lead = self.graph.depth + (as_records and gpu is not None)
        self.host_bytes = self._host_bytes(contents, reader)
        require_host_memory(self.host_bytes, self.outputs, options)
        self.records = Records(contents.slots)
        pin = None if gpu is None else functools.partial(cuda.pinned_bytes, gpu)
        slots = [self.records.slot] if as_records else contents.slots
        buffers = Buffers(slots, options.batch_size, options.prefetch + _SPARE_BATCHES, pin)
        self.on_close(buffers.close)
        take = functools.partial(_in_records, buffers, self.records) if as_records else buffers.take
        self.feed = Feed(self.plan, contents, take, reader, workers, options.skip_errors)
        self._lifetime.feed = self.feed
        self.on_close(self.feed.close)
        self.feed.compile()

    def _host_bytes(self, contents: Contents, reader: Reader) -> int:
        batch_size, prefetch = self.options.batch_size, self.options.prefetch
        prefetch += bool(prefetch and reader.is_waiting)
        needed = (prefetch + self.lead) * batch_bytes(contents.slots, batch_size)
        if self.gpu is None:
            delivered = _DELIVERED_BATCHES if self.needs_dali else 1
            needed += delivered * batch_bytes(self.outputs, batch_size)
        fused = (each.field for each in contents.fields if isinstance(each, FusedFields))
        threads = min(self.threads, (prefetch + 1) * batch_size)
        return needed + threads * sum(field.window_bytes for field in fused)


def _in_records(buffers: Buffers, records: Records, rows: int) -> dict[str, Array]:
    arrays = buffers.take(rows)
    return arrays | records.views(arrays[RECORDS])
