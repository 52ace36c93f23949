"""Builds and owns everything that runs behind a loader."""

import atexit
import contextlib
import functools
import os
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from dali_cosmo import _machine
from dali_cosmo._arrays import Array, Slot
from dali_cosmo._catalog.catalog import Catalog, build_catalog
from dali_cosmo._errors import SpecError, in_units, log, suggest, warn
from dali_cosmo._formats import libhdf5
from dali_cosmo._graph import cuda, gpu_limits
from dali_cosmo._graph.graph import Graph
from dali_cosmo._graph.operators import OperatorField
from dali_cosmo._graph.records import RECORDS, Records
from dali_cosmo._host.fused import FusedField
from dali_cosmo._loader import ranks
from dali_cosmo._loader.buffers import Buffers
from dali_cosmo._loader.contents import Contents, output_slots
from dali_cosmo._loader.feed import Feed, Stream
from dali_cosmo._loader.options import Options, choose_gpu
from dali_cosmo._loader.workers import Workers
from dali_cosmo._plan.plan import Cursor, EvaluationPlan, Plan, Span, TrainingPlan
from dali_cosmo._read.open_files import forget_changed_files
from dali_cosmo._read.reader import Reader
from dali_cosmo._read.windows import Windows
from dali_cosmo._spec.spec import SpecLike, schema_of
from dali_cosmo._spec.validation import validate

_DALI_THREADS_ON_GPU = 2  # they only work out arguments there
_DELIVERED_BATCHES = 3  # one that DALI writes, one that is handed over, one that the user holds
_SPARE_BATCHES = 6  # beside those read ahead: the most that DALI and a framework hold at once


def make_plan(catalog: Catalog, options: Options, shard_id: int, num_shards: int) -> Plan:
    schema, geometry = catalog.schema, catalog.geometry
    own_size = schema.split(catalog.split).epoch_size
    spans = tuple(Span(len(axis.cells), axis.crop, axis.is_periodic) for axis in geometry.axes)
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


def choose_engine(catalog: Catalog, options: Options, gpu: int | None) -> str:
    if gpu is None or options.engine == "fused":
        return options.engine or "fused"
    for field in catalog.fields.values():
        if obstacle := gpu_limits.obstacle(field, options.batch_size):
            if options.engine:
                raise SpecError(f"engine: on a GPU, DALI's {obstacle}. Use 'fused'.")
            log.warning("Transforming on the CPU, since on a GPU DALI's %s.", obstacle)
            return "fused"
    return "dali"


class Assembly:
    """Its threads and files are released by `close`, or when it is collected, or at exit."""

    def __init__(
        self,
        spec: SpecLike,
        batch_size: int,
        keywords: Mapping[str, Any],
        default_outputs: Callable[[list[str]], list[str]] = list,
        as_records: bool = False,
        visible_gpus: int | None = None,
    ) -> None:
        self.options = options = validate(Options, {"batch_size": batch_size, **keywords})
        self.rank = rank = ranks.detect(options.shard_id, options.num_shards)
        self.gpu = gpu = choose_gpu(options.device, rank, visible_gpus)
        self.threads = options.threads or ranks.default_threads(rank)
        forget_changed_files()
        self.catalog = catalog = build_catalog(schema_of(spec), options.split, rank.shard_id == 0)
        self.engine = choose_engine(catalog, options, gpu)
        self.needs_dali = self.engine == "dali" or gpu is not None
        self.plan = make_plan(catalog, options, rank.shard_id, rank.num_shards)
        self.outputs = self._check_outputs(
            options.outputs or default_outputs([*catalog.fields, *catalog.labels])
        )
        self.warn_of_unmarked_rows(position=0)
        cleanup = contextlib.ExitStack()
        self.close = weakref.finalize(self, _clean_up, cleanup, os.getpid())
        self.on_close = cleanup.callback
        try:
            self._start(as_records)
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

    def warn_of_unmarked_rows(self, position: int) -> None:
        padding, names = self.plan.padding_from(position), [slot.name for slot in self.outputs]
        if "valid" not in names and (padding or self.options.skip_errors):
            cause = f"{padding} rows of the last step are padding"
            warn(
                f"{cause if padding else 'skip_errors may replace samples'}, but 'valid' is not "
                "among the outputs. Add it to `outputs`, and mask with it."
            )

    def _start(self, as_records: bool) -> None:
        options, catalog, gpu = self.options, self.catalog, self.gpu
        reader = Reader(catalog.arrays, self.threads, options.cache, options.mmap)
        workers = Workers(reader.workers)
        self.on_close(_stop, workers, reader)
        names = [slot.name for slot in self.outputs]
        fields = [catalog.fields[name] for name in names if name in catalog.fields]
        operators = {f.name: OperatorField(f) for f in fields if self.engine == "dali"}
        windows = [
            Windows(operators[field.name].copied, catalog, reader, options.batch_size)
            if operators
            else FusedField(field, catalog, reader, options.batch_size)
            for field in fields
        ]
        contents = Contents(catalog, self.outputs, windows, operators)
        dali_threads = self.threads if gpu is None else _DALI_THREADS_ON_GPU
        self.graph = Graph(contents.slots, operators, names, options.batch_size, gpu, dali_threads)
        self.host_bytes = self._require_memory(contents)
        self.records = Records(contents.slots)
        as_records &= self.needs_dali
        # TensorFlow copies to the GPU itself, through pinned memory of its own.
        pin = None if gpu is None or as_records else functools.partial(cuda.pinned_bytes, gpu)
        slots = [self.records.slot] if as_records else contents.slots
        buffers = Buffers(slots, options.batch_size, options.prefetch + _SPARE_BATCHES, pin)
        self.on_close(buffers.close)
        take = functools.partial(_in_records, buffers, self.records) if as_records else buffers.take
        self.feed = Feed(self.plan, contents, take, reader, workers, options.skip_errors)
        self.on_close(self.feed.close)
        self.feed.compile()

    def _check_outputs(self, names: list[str]) -> list[Slot]:
        known = output_slots(self.catalog)
        for name in names:
            if name not in known:
                raise SpecError(f"outputs: there is no {name!r}. {suggest(name, known)}")
        return [known[name] for name in names]

    def _require_memory(self, contents: Contents) -> int:
        options = self.options
        delivered = options.batch_size * sum(slot.nbytes for slot in self.outputs)
        filled = options.batch_size * sum(slot.nbytes for slot in contents.slots)
        needed = (options.prefetch + self.graph.depth) * filled
        if self.gpu is None:
            needed += (_DELIVERED_BATCHES if self.needs_dali else 1) * delivered
        if self.engine == "fused":
            rows = (options.prefetch + 1) * options.batch_size
            needed += min(self.threads, rows) * contents.bytes_per_row
        if needed > (available := _machine.available_memory()):
            raise SpecError(
                f"batch_size: {options.batch_size} samples take {in_units(delivered)}, and with "
                f"prefetch={options.prefetch} the loader needs {in_units(needed)} of memory, but "
                f"{in_units(available)} is available. Lower `batch_size` or `prefetch`, or `crop`."
            )
        return needed


def _in_records(buffers: Buffers, records: Records, rows: int) -> dict[str, Array]:
    arrays = buffers.take(rows)
    return arrays | records.views(arrays[RECORDS])


def _clean_up(cleanup: contextlib.ExitStack, process: int) -> None:
    if os.getpid() == process:  # a forked child has none of the threads
        cleanup.close()


def _stop(workers: Workers, reader: Reader) -> None:
    if workers.close() or libhdf5.is_free():
        reader.close()
    else:
        _stuck.append(reader)  # closing its datasets would wait for h5py's lock


_stuck: list[Reader] = []


@atexit.register
def _exit_despite_stuck_reads() -> None:
    """A thread that is stuck inside h5py holds a lock that Python's own exit would wait for."""
    weakref.finalize._exitfunc()  # type: ignore[attr-defined]
    if _stuck and not libhdf5.is_free():
        print("dali_cosmo: a read through h5py has not returned; exiting now.", file=sys.stderr)
        sys.stdout.flush()
        os._exit(1)
