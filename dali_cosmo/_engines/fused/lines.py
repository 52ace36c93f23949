"""The innermost kernel: it loads 16 values, transforms them in registers, and stores them.

    load or look up -> unpack -> normalise -> check the range -> convert -> store, or add to a sum

It is compiled for each `Variant`, with just the parts that this needs. Whole, aligned vectors are
stored around the CPU's caches. The few values at a line's two ends take a slower way.

The steps' parameters, such as a mean for each channel, are rows of the working type: three rows
for each step, and then two for the safe range. A row repeats the channels' numbers just as a line
does, so that one load gives each lane the number of its channel. For the channels a, b and c:

    interleaved     a b c a b c a b ...         3 + 16 numbers; a load may begin at a, b or c
    planar          a a ... b b ... c c ...     16 for each; `LinesJob` points at its channel's

The operands that unpack a sample are such rows too, in float64: one for each operation.
"""

from typing import Any, NamedTuple

import numpy as np

from dali_cosmo._arrays import CACHE_LINE
from dali_cosmo._engines.fused import floats
from dali_cosmo._engines.fused.prefetch import prefetch_next_span
from dali_cosmo._engines.fused.records import LANES, WORD_BYTES, LinesJob, round_down
from dali_cosmo._engines.fused.steps import STEP_FUNCTIONS
from dali_cosmo._engines.packed import SCALINGS, VALIDITY_TESTS
from dali_cosmo._jit.compiler import Kernel
from dali_cosmo._jit.memory import Numbers, load, memcpy, on_stack, store, stream_store
from dali_cosmo._jit.translate import helper
from dali_cosmo._jit.values import FLOAT, as_value, vector, where
from dali_cosmo._spec.steps import DivideByMean, Step

ROWS_PER_STEP = 3

_FORWARDS = 1
_BACKWARDS = -1
_LANE_NUMBERS = range(LANES)
_VALUES_PER_PREFETCH = 4 * LANES


class Variant(NamedTuple):
    """All that is fixed when `transform_lines` is compiled."""

    stored_dtype: np.dtype[Any]
    work_dtype: np.dtype[Any]
    delivered_dtype: np.dtype[Any] | None  # None delivers the stored bits as they are
    has_lookup_table: bool = False  # which does the first steps; `steps` are those after it
    steps: tuple[type[Step], ...] = ()
    checks_range: bool = False  # whether results are compared with the safe range
    only_sums: bool = False  # whether results are added up for a mean, and not stored
    is_planar: bool = False  # whether a line is all of one channel
    unpacking: tuple[str, ...] = ()  # the `operations` of a `PackingTable`
    unpacked_dtype: np.dtype[Any] | None = None
    is_swapped: bool = False  # whether loaded values have their bytes in the opposite order

    @property
    def output_itemsize(self) -> int:
        if self.delivered_dtype is None:
            return self.stored_dtype.itemsize
        return self.delivered_dtype.itemsize

    @property
    def alignment(self) -> int:
        """What a vector's address must be a multiple of, to be stored around the caches."""
        return min(CACHE_LINE, LANES * self.output_itemsize)


class _Settings(NamedTuple):
    """The fields of a `LinesJob` that each vector needs.

    They are read once, since for all the compiler knows, any store could change the record.
    """

    lookup_table: Numbers
    is_backwards: Any
    parameters: Any
    packing_operands: Any
    parameters_per_row: Any
    mean_factors: list[tuple[Any, Any]]
    sum_scale: Any


@Kernel
def transform_lines(job: LinesJob, *, variant: Variant) -> None:
    """Transform the job's lines into its target, or add their results to its total."""
    settings = _read_settings(job, variant)
    if not settings.is_backwards:
        _transform_aligned_vectors(job, _FORWARDS, settings, variant)
    else:
        _transform_aligned_vectors(job, _BACKWARDS, settings, variant)
    misalignment = (job.target | job.target_stride) & (variant.alignment - 1)
    if misalignment != 0 or job.values_per_line % LANES != 0:
        _transform_line_ends(job, settings, variant)


def _read_settings(job: LinesJob, variant: Variant) -> _Settings:
    factors = Numbers(job.mean_factors, np.float64)
    mean_factors = []
    for mean_number in range(variant.steps.count(DivideByMean)):
        first = factors[2 * mean_number].astype(variant.work_dtype)
        second = factors[2 * mean_number + 1].astype(variant.work_dtype)
        mean_factors.append((first, second))
    return _Settings(
        lookup_table=Numbers(job.lookup_table, np.float32),
        is_backwards=job.is_backwards != 0,
        parameters=job.parameters,
        packing_operands=job.packing_operands,
        parameters_per_row=job.parameters_per_row,
        mean_factors=mean_factors,
        sum_scale=job.sum_scale,
    )


def _channels_per_cell(job: LinesJob, variant: Variant) -> Any:
    """A constant if the variant is planar, which compiles all tracking of channels away."""
    if variant.is_planar:
        return 1
    return job.channels_per_cell


def _aligned_range(target: Any, num_values: Any, variant: Variant) -> tuple[Any, Any]:
    """The indices at which a line's whole, aligned vectors start and stop.

        0       start                         stop    num_values
        | head  | vector  | vector  | vector  | tail  |

    In a line that ends within its head, `stop` is less than `start`.
    """
    if variant.only_sums:
        start = as_value(0)  # or a sum's rounding would depend on where the batch lies
    else:
        head_bytes = -target & (variant.alignment - 1)
        start = head_bytes // variant.output_itemsize
    return start, start + round_down(num_values - start, LANES)


@helper
def _transform_aligned_vectors(
    job: LinesJob, direction: int, settings: _Settings, variant: Variant
) -> None:
    """Transform the aligned vectors of each line. Nearly all of the engine's time is spent here."""
    source = job.source
    source_stride = job.source_stride
    target = job.target
    target_stride = job.target_stride
    values_per_line = job.values_per_line
    channels_per_cell = _channels_per_cell(job, variant)
    queue_head = job.prefetch_queue.head
    queue_tail = job.prefetch_queue.tail
    channel_advance = LANES % channels_per_cell
    totals = as_value(0.0, FLOAT, LANES)
    is_any_outside = as_value(False, bool, LANES)
    for _line in range(job.num_lines):
        start, stop = _aligned_range(target, values_per_line, variant)
        channel = 0  # that of the vector's first lane
        if start != 0:  # an aligned line is spared the division
            channel = start % channels_per_cell
        for index in range(start, stop, LANES):
            if (index - start) & (_VALUES_PER_PREFETCH - 1) == 0:
                queue_head = prefetch_next_span(queue_head, queue_tail)
            address = source + index * direction * variant.stored_dtype.itemsize
            loaded = _load_vector(address, direction, settings, variant)
            result = _normalize(loaded, channel, settings, variant)
            delivered = _convert(loaded, result, variant)
            is_any_outside |= _is_outside_range(result, channel, settings, variant)
            channel += channel_advance
            if channel >= channels_per_cell:
                channel -= channels_per_cell
            if variant.only_sums:
                totals += result.astype(FLOAT) * settings.sum_scale
            else:
                stream_store(target + index * variant.output_itemsize, delivered)
        source += source_stride
        target += target_stride
    job.prefetch_queue.head = queue_head
    _report(job, totals, is_any_outside, variant)


@helper
def _transform_line_ends(job: LinesJob, settings: _Settings, variant: Variant) -> None:
    """Transform the head and the tail of each line: the values outside its aligned vectors."""
    values_per_line = job.values_per_line
    for line in range(job.num_lines):
        source = job.source + line * job.source_stride
        target = job.target + line * job.target_stride
        aligned_start, aligned_stop = _aligned_range(target, values_per_line, variant)
        for end in range(2):  # a loop, so that the steps are compiled once for both ends
            if end == 0:
                start = 0
                stop = min(aligned_start, values_per_line)
            else:
                start = max(aligned_start, aligned_stop)
                stop = values_per_line
            if start < stop:
                _transform_part_of_vector(job, source, target, start, stop, settings, variant)


@helper
def _transform_part_of_vector(
    job: LinesJob,
    source: int,
    target: int,
    start: int,
    stop: int,
    settings: _Settings,
    variant: Variant,
) -> None:
    """Transform the values `start:stop` of one line, which are fewer than a vector has.

    A whole vector around them is transformed, and the wanted lanes are copied out of it.
    """
    index = max(0, min(start, job.values_per_line - LANES))  # of the vector's first lane
    channel = index % _channels_per_cell(job, variant)
    loaded = _load_within_line(source, index, job.values_per_line, settings, variant)
    result = _normalize(loaded, channel, settings, variant)
    is_outside = _is_outside_range(result, channel, settings, variant)
    indices = vector(_LANE_NUMBERS) + index
    is_wanted = (start <= indices) & (indices < stop)
    totals = where(is_wanted, result.astype(FLOAT) * settings.sum_scale, 0.0)
    _report(job, totals, is_wanted & is_outside, variant)
    if not variant.only_sums:
        itemsize = variant.output_itemsize
        buffer = on_stack(LANES * itemsize)
        store(buffer, _convert(loaded, result, variant))
        wanted = buffer + (start - index) * itemsize
        memcpy(target + start * itemsize, wanted, (stop - start) * itemsize)


def _report(job: LinesJob, totals: Any, is_outside: Any, variant: Variant) -> None:
    """Add what the lanes have found to the job's results."""
    if variant.checks_range:
        job.is_out_of_range |= is_outside.any()
    if variant.only_sums:
        job.total += sum(totals[lane] for lane in range(LANES))


def _load_vector(address: Any, direction: int, settings: _Settings, variant: Variant) -> Any:
    """Load 16 stored values, or their entries in the lookup table. Float16 is loaded as its bits.

    `address` is that of the first lane, so going backwards it is the highest.
    """
    lowest_address = address
    if direction == _BACKWARDS:
        lowest_address = address - (LANES - 1) * variant.stored_dtype.itemsize
    if variant.has_lookup_table:
        keys = _load_keys(lowest_address, variant.stored_dtype.itemsize)
        return vector([settings.lookup_table[key] for key in keys[::direction]])
    if variant.stored_dtype == np.float16:
        loaded = load(lowest_address, np.uint16, LANES)
    else:
        loaded = load(lowest_address, variant.stored_dtype, LANES)
    if variant.is_swapped:
        loaded = loaded.byteswap()
    if direction == _BACKWARDS:
        return loaded.shuffle(_LANE_NUMBERS[::-1])
    return loaded


def _load_keys(address: Any, itemsize: int) -> list[Any]:
    """Load 16 unsigned integers, each as a number of its own.

    They are taken a 64-bit word at a time, since the lookup table's own loads keep the CPU busy.
    """
    bits_per_key = 8 * itemsize
    mask = 2**bits_per_key - 1
    num_words = LANES * itemsize // WORD_BYTES
    words = [Numbers(address)[number] for number in range(num_words)]
    keys = []
    for word in words:
        for shift in range(0, 8 * WORD_BYTES, bits_per_key):
            keys.append((word >> shift) & mask)
    return keys


@helper
def _load_within_line(
    source: int, index: int, values_per_line: int, settings: _Settings, variant: Variant
) -> Any:
    """Load the vector at `index` from a line of any length and direction, and nothing outside it.

    Lanes beyond the end of a short line are loaded as if zeros were stored there.
    """
    itemsize = variant.stored_dtype.itemsize
    if values_per_line >= LANES and not settings.is_backwards:
        address = source + index * itemsize
    else:
        address = on_stack(LANES * itemsize)
        store(address, as_value(0, np.uint8, LANES * itemsize))
        stride = where(settings.is_backwards, -itemsize, itemsize)
        for lane in range(min(values_per_line, LANES)):
            memcpy(address + lane * itemsize, source + (index + lane) * stride, itemsize)
    return _load_vector(address, _FORWARDS, settings, variant)


def _normalize(loaded: Any, channel: Any, settings: _Settings, variant: Variant) -> Any:
    """Bring loaded values to the working type, and apply the steps. `channel` is lane 0's."""
    if variant.stored_dtype == np.float16 and not variant.has_lookup_table:
        values = floats.from_float16_bits(loaded)
    elif variant.unpacking:
        values = _unpack(loaded, channel, settings, variant)
    else:
        values = loaded
    values = values.astype(variant.work_dtype)
    mean_factors = iter(settings.mean_factors)
    for step_number, step in enumerate(variant.steps):
        if step is DivideByMean:
            parameters = list(next(mean_factors))
        else:
            rows = range(ROWS_PER_STEP * step_number, ROWS_PER_STEP * (step_number + 1))
            parameters = [_load_parameters(row, channel, settings, variant) for row in rows]
        values = STEP_FUNCTIONS[step](values, *parameters)
    return values


def _unpack(loaded: Any, channel: Any, settings: _Settings, variant: Variant) -> Any:
    """Scale packed integers in float64, and make NaN of those that stand for no value."""
    stored = loaded.astype(FLOAT)
    values = stored
    for row, operation in enumerate(variant.unpacking):
        index = row * settings.parameters_per_row + channel
        operands = load(settings.packing_operands + index * WORD_BYTES, FLOAT, LANES)
        if operation in SCALINGS:
            values = SCALINGS[operation](values, operands)
        else:
            is_valid = VALIDITY_TESTS[operation](stored, operands)
            values = where(is_valid, values, np.nan)
    return values.astype(variant.unpacked_dtype)


def _is_outside_range(result: Any, channel: Any, settings: _Settings, variant: Variant) -> Any:
    """For each lane, whether its result lies outside the safe range. NaN does not."""
    if not variant.checks_range:
        return False
    first_row = ROWS_PER_STEP * len(variant.steps)
    is_too_low = result < _load_parameters(first_row, channel, settings, variant)
    is_too_high = result > _load_parameters(first_row + 1, channel, settings, variant)
    return is_too_low | is_too_high


def _load_parameters(row: int, channel: Any, settings: _Settings, variant: Variant) -> Any:
    """Each lane's number in one row of parameters."""
    index = row * settings.parameters_per_row + channel
    address = settings.parameters + index * variant.work_dtype.itemsize
    return load(address, variant.work_dtype, LANES)


def _convert(loaded: Any, result: Any, variant: Variant) -> Any:
    """The vector to store: the result in the delivered type, or in a mere copy what was loaded."""
    if variant.delivered_dtype is None:
        return loaded
    if variant.delivered_dtype == np.float16:
        return floats.to_float16_bits(result)
    return result.astype(variant.delivered_dtype)
