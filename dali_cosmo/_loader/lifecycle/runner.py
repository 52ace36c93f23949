"""`Runner`: starts and connects the parts that make a loader's batches."""

import functools
from collections.abc import Callable, Iterator

from dali_cosmo._arrays import Array
from dali_cosmo._errors import log
from dali_cosmo._graph.graph import GPU_DEPTH, Graph, SomePipeline, gpu_prefetch_depth
from dali_cosmo._graph.pinned import allocate_pinned
from dali_cosmo._graph.records import RECORDS, Records
from dali_cosmo._loader.api.config import LoaderConfig
from dali_cosmo._loader.lifecycle.caching import count_buffer_bytes, set_up_ram
from dali_cosmo._loader.lifecycle.footprint import (
    batch_bytes,
    estimate_host_bytes,
    require_host_memory,
)
from dali_cosmo._loader.lifecycle.lifetime import Lifetime
from dali_cosmo._loader.prefetch.batch import Batch, BatchTools
from dali_cosmo._loader.prefetch.buffers import Buffers
from dali_cosmo._loader.prefetch.contents import BatchContents
from dali_cosmo._loader.prefetch.planner import BatchPlanner
from dali_cosmo._loader.prefetch.prefetcher import Prefetcher, batches_ahead
from dali_cosmo._loader.prefetch.stager import Stager
from dali_cosmo._os.machine import pause_garbage_collector
from dali_cosmo._read.cache.policy import ReadCost
from dali_cosmo._read.reader import Reader
from dali_cosmo._sampling.plan import Cursor

_CPU_DEPTH = 1  # how many batches DALI prefetches on the CPU
_DALI_THREADS_ON_GPU = 2  # on a GPU, DALI's threads only prepare operators' arguments
# The pool keeps unused memory for `prefetch` batches and this many more: the two that
# `batches_ahead` may add, and those that DALI and a framework hold.
_SPARE_BATCHES = 8


class Runner:
    """The running half of a loader, which its `LoaderConfig` only describes.

    It owns the threads, files and buffers until it is closed or collected. Nothing that it starts
    may refer back to it, or it would never be collected. Building one does not call CUDA, so the
    program may still fork until the first batch.
    """

    reader: Reader
    read_cost: ReadCost
    contents: BatchContents  # which arrays the host writes for a batch
    graph: Graph  # describes the DALI pipeline, whether or not this loader needs one
    prefetcher: Prefetcher
    batches_in_transit: int  # how many batches DALI has taken beyond the one that the loop has got
    host_bytes: int  # an estimate of the most host memory that the batches and a buffer take

    def __init__(self, config: LoaderConfig) -> None:
        self.config = config
        self._lifetime = Lifetime(self)
        try:
            self._start()
        except BaseException:
            self.close()
            raise
        placement = config.placement
        log.info(
            "%s: shard %d of %d, from %s; device %s, engine %s, %d threads",
            config.options.split,
            placement.rank.shard_id,
            placement.rank.num_shards,
            placement.rank.source,
            placement.device,
            config.engine.name,
            placement.threads,
        )

    def begin_using_gpu(self) -> None:
        """Begin to use the GPU, if there is one. Call it before asking for a batch.

        The first call pins all the buffers. Pinning one later could break a CUDA graph's capture.
        """
        gpu = self.config.placement.gpu
        if gpu is not None:
            self._buffers.reserve(self._batches_in_use)
            self._lifetime.gpu = gpu  # so that closing releases this GPU's memory too

    def batches(self) -> Iterator[Batch]:
        """Iterate over all batches from the start, as the host has written them: without DALI."""
        self.begin_using_gpu()
        cursors = self.config.plan.cursors(Cursor(0, 0))
        return map(self.prefetcher.batch_at, cursors)

    def pipeline(self, start: Cursor, pipeline_class: type[SomePipeline]) -> SomePipeline:
        """Make a DALI pipeline that is fed the batches from `start` on."""
        self.begin_using_gpu()
        # On a GPU, `make_config` has put off trying the user's `transform`, which starts CUDA.
        self.config = self.config.with_transform_outputs()
        return self.graph.define_with_callback(self.prefetcher.arrays_from(start), pipeline_class)

    def on_close(self, clean_up: Callable[..., object], *arguments: object) -> None:
        """Have a function called when the runner is closed, before any that was added earlier.

        Neither it nor its arguments may refer to the runner.
        """
        self._lifetime.on_close(clean_up, *arguments)

    def close(self) -> None:
        """Stop the threads, and release the files and memory. A second call does nothing."""
        self._lifetime.close()

    @pause_garbage_collector()
    def _start(self) -> None:
        config = self.config
        options = config.options
        self.reader = _make_reader(config)
        workers = self._lifetime.start_workers(self.reader)
        self.read_cost = set_up_ram(config, self.reader)
        self.contents = BatchContents(
            config.catalog,
            config.inputs,
            config.engine,
            self.reader,
            config.random_state_at,
            config.mapper,
        )
        self.graph = _make_graph(config, self.contents)

        self.batches_in_transit = self.graph.prefetch_depth
        if config.takes_records and config.placement.gpu is not None:
            self.batches_in_transit += 1  # TensorFlow has one more on its way to the GPU
        self._batches_in_use = self._count_batches_in_use()
        self.host_bytes = estimate_host_bytes(config, self.contents, self._batches_in_use)
        require_host_memory(self.host_bytes, config.outputs, options)
        self.host_bytes += count_buffer_bytes(
            self.reader, self.host_bytes, config.placement.ranks_on_node
        )

        self._buffers = _make_buffers(config, self.graph)
        self.on_close(self._buffers.close)
        map_inputs = Buffers(
            self.contents.map_input_specs, options.batch_size, self._batches_in_use + 1
        )
        self.on_close(map_inputs.close)
        tools = BatchTools(
            plan=config.plan,
            planner=BatchPlanner(config.plan, self.contents.writers),
            contents=self.contents,
            reader=self.reader,
            workers=workers,
            new_arrays=functools.partial(_take_arrays, self._buffers, self.graph.records),
            new_map_inputs=map_inputs.take,
            skip_errors=options.skip_errors,
        )
        stager = None
        if self.reader.sources.disk_cache:
            stager = Stager(config.plan, self.contents, self.reader)
            self.on_close(stager.close)
        self.prefetcher = Prefetcher(tools, options.prefetch, stager)
        self._lifetime.prefetcher = self.prefetcher
        self.on_close(self.prefetcher.close)

        config.plan.draw(Cursor(0, 0))  # compile the plan's kernels here, where Ctrl-C can reach
        if stager:
            stager.follow(Cursor(0, 0))

    def _count_batches_in_use(self) -> int:
        """Count the batches whose host memory is in use at once: read ahead, or inside DALI."""
        options = self.config.options
        nbytes = batch_bytes(self.contents.array_specs, options.batch_size)
        waits_for_storage = self.reader.concurrency.is_waiting
        read_ahead = batches_ahead(options.prefetch, nbytes, waits_for_storage)
        count = read_ahead + self.batches_in_transit
        if self.config.placement.gpu is not None:
            count += 1  # a thread may still hold one for a moment after it has been sent
        return count


def _make_reader(config: LoaderConfig) -> Reader:
    options = config.options
    return Reader(
        config.catalog.arrays,
        threads=config.placement.threads,
        cache_folder=options.cache_folder,
        mmap=options.mmap,
        prefetch=options.prefetch,
        cache_size=options.cache_size,
        since=config.catalog.start_time_ns,
    )


def _make_graph(config: LoaderConfig, contents: BatchContents) -> Graph:
    """Describe the DALI pipeline. None is built yet."""
    gpu = config.placement.gpu
    batch_size = config.options.batch_size
    if gpu is None:
        threads = config.placement.threads
        depth = _CPU_DEPTH
    elif config.takes_records:  # TensorFlow has a queue of its own
        threads = _DALI_THREADS_ON_GPU
        depth = GPU_DEPTH
    else:
        threads = _DALI_THREADS_ON_GPU
        depth = gpu_prefetch_depth(batch_bytes(contents.array_specs, batch_size))
    return Graph(
        array_specs=contents.array_specs,
        records=_choose_records(config, contents),
        add_engine_operators=config.engine.add_operators,
        transform=config.transform,
        outputs=[array_spec.name for array_spec in config.outputs],
        batch_size=batch_size,
        gpu=gpu,
        threads=threads,
        prefetch_depth=depth,
    )


def _choose_records(config: LoaderConfig, contents: BatchContents) -> Records:
    """Choose which of a batch's arrays are packed together, to enter DALI as a single input."""
    if not config.needs_dali:
        return Records([])
    if config.takes_records:  # all, so that TensorFlow's plugin has just one input to pull
        return Records(contents.array_specs)
    return Records(contents.small_specs)  # all but the fields


def _make_buffers(config: LoaderConfig, graph: Graph) -> Buffers:
    """Make the pool of batch memory. For a GPU it allocates pinned memory, once it is used."""
    allocate = None
    if graph.gpu is not None:
        allocate = functools.partial(allocate_pinned, graph.gpu)
    max_spare = config.options.prefetch + _SPARE_BATCHES
    return Buffers(graph.inputs, graph.batch_size, max_spare, allocate)


def _take_arrays(buffers: Buffers, records: Records, rows: int) -> dict[str, Array]:
    """Take a batch's empty arrays from the pool. Those that are packed are views of the records."""
    arrays = buffers.take(rows)
    if records.array_specs:
        arrays.update(records.views(arrays[RECORDS]))
    return arrays
