"""Runs a blueprint. It owns the threads, files and buffers, until it is closed or collected."""

import functools
from collections.abc import Iterator

from dali_cosmo._arrays import Array
from dali_cosmo._errors import log
from dali_cosmo._graph.graph import GPU_DEPTH, Graph, SomePipeline, depth_on_a_gpu
from dali_cosmo._graph.pinned import pinned_bytes
from dali_cosmo._graph.records import RECORDS, Records
from dali_cosmo._loader.api.config import LoaderConfig
from dali_cosmo._loader.lifecycle.footprint import batch_bytes, require_host_memory
from dali_cosmo._loader.lifecycle.lifetime import Lifetime
from dali_cosmo._loader.prefetch.batch import Batch, BatchTools
from dali_cosmo._loader.prefetch.buffers import Buffers
from dali_cosmo._loader.prefetch.contents import BatchContents
from dali_cosmo._loader.prefetch.planner import BatchPlanner
from dali_cosmo._loader.prefetch.prefetcher import Prefetcher, batches_ahead
from dali_cosmo._os.machine import without_collecting
from dali_cosmo._read.reader import Reader
from dali_cosmo._sampling.plan import Cursor

_DALI_THREADS_ON_GPU = 2  # on a GPU, DALI's threads only prepare operators' arguments
_DELIVERED_BATCHES = 3  # one that DALI writes, one that is handed over, one that the user holds
_SPARE_BATCHES = 8  # beyond `prefetch`: two more read ahead, and what DALI and a framework hold


class Runner:
    def __init__(self, config: LoaderConfig) -> None:
        self.config, self._lifetime = config, Lifetime(self)
        self.close, self.on_close = self._lifetime.close, self._lifetime.on_close
        try:
            self._start()
        except BaseException:
            self.close()
            raise
        placement, rank = config.placement, config.placement.rank
        log.info(
            "%s: shard %d of %d, from %s; device %s, engine %s, %d threads",
            *(config.options.split, rank.shard_id, rank.num_shards, rank.told_by),
            *(placement.device, config.engine.name, placement.threads),
        )

    def take_gpu(self) -> None:
        """Pin all the memory before the first batch. Later, that would break a graph's capture."""
        gpu = self.config.placement.gpu
        if gpu is not None:
            self._buffers.reserve(self._in_use)
            self._lifetime.gpu = gpu

    def batches(self) -> Iterator[Batch]:
        """All batches from the start, as the host has written them."""
        self.take_gpu()
        return map(self.prefetcher.batch_at, self.config.plan.cursors(Cursor(0, 0)))

    def pipeline(self, start: Cursor, kind: type[SomePipeline]) -> SomePipeline:
        """A DALI pipeline that is fed the batches from `start` on."""
        self.take_gpu()
        self.config = self.config.tried_out()
        return self.graph.with_callback(self.prefetcher.arrays_from(start), kind)

    @without_collecting()
    def _start(self) -> None:
        own = self.config
        options, (_, gpu, threads) = own.options, own.placement
        how = options.cache, options.mmap, options.prefetch, options.cache_size
        reader = Reader(own.catalog.arrays, threads, *how, since=own.catalog.since)
        workers = self._lifetime.start_workers(reader)
        contents = BatchContents(own.catalog, own.inputs, own.engine, reader, own.noise_at)
        as_records = own.takes_records and own.needs_dali
        records = Records(
            contents.array_specs if as_records else contents.small_specs * own.needs_dali
        )
        size = batch_bytes(contents.array_specs, options.batch_size)
        if gpu is None:
            depth = 1
        elif own.takes_records:  # TensorFlow has a queue of its own
            depth = GPU_DEPTH
        else:
            depth = depth_on_a_gpu(size)
        self.graph = Graph(
            *(contents.array_specs, records, own.engine.add_operators, own.transform),
            *([array_spec.name for array_spec in own.outputs], options.batch_size, gpu),
            threads if gpu is None else _DALI_THREADS_ON_GPU,
            depth,
        )
        # Batches that DALI holds beyond the delivered one. TensorFlow has one more in transfer.
        self.lead = self.graph.depth + (as_records and gpu is not None)
        # On a GPU one more, which a thread may still hold for a moment after it has been sent.
        self._in_use = (
            batches_ahead(options.prefetch, size, reader.concurrency.is_waiting) + self.lead
        )
        self._in_use += gpu is not None
        self.host_bytes = self._host_bytes(contents)
        require_host_memory(self.host_bytes, own.outputs, options)
        pin = None if gpu is None else functools.partial(pinned_bytes, gpu)
        spare = options.prefetch + _SPARE_BATCHES
        self._buffers = buffers = Buffers(self.graph.inputs, options.batch_size, spare, pin)
        self.on_close(buffers.close)
        take = (
            functools.partial(_in_records, buffers, records)
            if records.array_specs
            else buffers.take
        )
        tools = BatchTools(
            plan=own.plan,
            planner=BatchPlanner(own.plan, contents.writers),
            contents=contents,
            reader=reader,
            workers=workers,
            new_arrays=take,
            skip_errors=options.skip_errors,
        )
        self.reader = reader
        self.contents = contents
        self.prefetcher = Prefetcher(tools, options.prefetch)
        self._lifetime.prefetcher = self.prefetcher
        self.on_close(self.prefetcher.close)
        own.plan.draw(Cursor(0, 0))  # compile the plan's kernels here, where Ctrl-C can reach

    def _host_bytes(self, contents: BatchContents) -> int:
        own = self.config
        batch_size = own.options.batch_size
        needed = self._in_use * batch_bytes(contents.array_specs, batch_size)
        if own.placement.gpu is None:
            delivered = _DELIVERED_BATCHES if own.needs_dali else 1
            needed += delivered * batch_bytes(own.outputs, batch_size)
        threads = min(own.placement.threads, self._in_use * batch_size)
        return needed + threads * sum(writer.working_bytes for writer in contents.writers)


def _in_records(buffers: Buffers, records: Records, rows: int) -> dict[str, Array]:
    arrays = buffers.take(rows)
    return arrays | records.views(arrays[RECORDS])
