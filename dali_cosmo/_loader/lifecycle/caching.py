"""Sets up what a loader's reader keeps in RAM, and warns if it must still read much in vain."""

from dali_cosmo._errors import SpecError, format_bytes, log, warn
from dali_cosmo._loader.api.config import LoaderConfig, speaks_for_all
from dali_cosmo._os import machine
from dali_cosmo._read.cache.blocks import Blocks
from dali_cosmo._read.cache.policy import SETUP_ERRORS, Policy, ReadCost, Reading
from dali_cosmo._read.reader import Reader
from dali_cosmo._sampling.buffered import BufferedPlan
from dali_cosmo._sampling.plan import Plan

_AMPLIFICATION_TO_WARN = 4


def set_up_ram(config: LoaderConfig, reader: Reader) -> ReadCost:
    """Give the reader its cache and buffer, if it gains from them. Returns what reading costs."""
    options = config.options
    catalog = config.catalog
    fields = [catalog.fields[field.name] for field in config.engine.fields]
    reading = _describe_reading(config, reader)
    try:
        policy = Policy(catalog, fields, reading)
        plan = policy.plan()
        reader.sources.keep_in_ram(plan)
    except SETUP_ERRORS as error:
        was_asked_for = options.cache == "ram" or options.shuffle_buffer is not None
        report = log.warning if was_asked_for else log.info
        report("No chunks can be kept in RAM: %s. All is read from the files.", error)
        uncached = reading._replace(cache=None, buffer_bytes=None, blocks=None)
        cost = Policy(catalog, fields, uncached).cost()._replace(cure="Store smaller chunks.")
    else:
        cost = policy.cost()
        if plan.cache or plan.buffer:
            reader.concurrency.is_mapped = True

    keeps_nothing = options.cache is None and options.shuffle_buffer is None  # and knows it
    if (
        cost.amplification >= _AMPLIFICATION_TO_WARN
        and speaks_for_all(options, config.placement)
        and not keeps_nothing
    ):
        warn(cost.describe())
    return cost


def blocks_of(plan: Plan) -> Blocks | None:
    if isinstance(plan, BufferedPlan) and isinstance(plan.blocks, Blocks):
        return plan.blocks
    return None


def count_buffer_bytes(reader: Reader, bytes_for_batches: int, ranks_on_node: int) -> int:
    """The memory that a `shuffle_buffer` is going to take. Raises if there is not so much."""
    ram = reader.sources.ram
    if not ram or not ram.buffer or not ram.plan.buffer or ram.plan.buffer.is_automatic:
        return 0
    needed = min(ram.plan.buffer.capacity, int(ram.buffer.table.first_bytes[-1]))
    available = machine.available_memory() // ranks_on_node - bytes_for_batches
    if needed > available:
        raise SpecError(
            f"shuffle_buffer: it takes {format_bytes(needed)} for each rank, but beside the "
            f"batches only {format_bytes(max(0, available))} is available to each. Lower it."
        )
    return needed


def _describe_reading(config: LoaderConfig, reader: Reader) -> Reading:
    options = config.options
    plan = config.plan
    cache = options.cache
    cache_bytes = options.cache_size
    if options.cache_folder:
        cache = "auto"
        cache_bytes = None
    return Reading(
        visits=plan.num_positions,
        batch_size=plan.batch_size,
        threads=reader.concurrency.threads,
        num_shards=plan.num_shards,
        ranks_on_node=config.placement.ranks_on_node,
        is_training=options.is_training,
        applies_symmetries=options.applies_symmetries,
        is_shuffled=options.is_training and bool(options.shuffle),
        is_sharded=options.shuffle == "shard",
        is_tiled=not options.is_training and not plan.epoch_size,
        is_mapped=reader.concurrency.is_mapped,
        cache=cache,
        cache_bytes=cache_bytes,
        buffer_bytes=options.shuffle_buffer,
        blocks=blocks_of(plan),
    )
