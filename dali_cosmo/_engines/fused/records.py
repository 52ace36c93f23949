"""The records (C structs) that the fused engine's kernels share, and the five axes that they use.

The kernels know nothing of t, x, y and z. They see every sample as five axes, each named for what
one step along it reaches. So `strides[LINE]` is the distance from one line to the next.

                    CELL ->
                  +---+---+---+---+
           LINE   | a | b | c | d |-+           a b c d is a line.
             |    +---+---+---+---+ |-+         Lines make a plane,
             v    | e | f | g | h | | |         and planes make a volume.
                  +---+---+---+---+ | |
                    +---------------+ |  PLANE
                      +---------------+

CELL is the output's fastest axis, not counting the channels. LINE is the fastest axis of the
cutout (what is read), or the output's second fastest if CELL is that already. So a symmetry needs
at most a transposition of LINE and CELL. PLANE and VOLUME are the remaining axes, or have length 1.

A *patch* is the part of a sample that the read kernel hands over in one go. It and its
`ChannelView`s are defined in `_read/kernel/records.py`. `kernel.py` cuts it into `Subpatch`es.
If a subpatch's lines have their values side by side, they are transformed from where they lie.
Otherwise `strips.py` first copies them to the strip buffer, a *strip* (up to 64 lines) at a time.

Addresses and strides are in bytes. The types of the records' fields mean:

    int                         an int64: a number, a flag, or the address of data or of a kernel
    float                       a float64
    `Numbers`, or a record      a pointer to one or several; `.at` is its address
    PerAxis, PerChannelCount    an array of int64 that lies in the record itself
"""

from typing import Annotated, Any

from dali_cosmo._arrays import CACHE_LINE
from dali_cosmo._engines.fused.prefetch import PrefetchQueue
from dali_cosmo._jit.memory import Numbers, Record

CHANNEL = 0
VOLUME = 1
PLANE = 2
LINE = 3
CELL = 4
NUM_AXES = 5
PerAxis = Annotated[Numbers, NUM_AXES]

NULL = 0
WORD_BYTES = 8  # of an int64 or a float64

LANES = 16  # the values in a vector
SQUARE_SIDE = 8  # values are transposed in squares of this side
MAX_CHANNELS_PER_COPY = 8  # more would compete for registers
PerChannelCount = Annotated[Numbers, MAX_CHANNELS_PER_COPY + 1]

# A strip has a multiple of `MIN_STRIP_LINES` lines, unless its subpatch has fewer left.
MIN_STRIP_LINES = 16
MAX_STRIP_LINES = 64
MAX_STRIP_BYTES = 2**16  # exceeded only if lines of `LANES` cells are too much for it


def round_down(number: Any, power_of_two: int) -> Any:
    """The largest multiple of `power_of_two` that is at most `number`, which may be negative."""
    return number & -power_of_two


def strip_buffer_bytes(channels: int, itemsize: int) -> int:
    """The size of a buffer that holds any strip, with the padding of its lines and channels."""
    shortest_lines = MIN_STRIP_LINES * LANES * itemsize
    line_padding = MAX_STRIP_LINES * 2 * CACHE_LINE
    channel_padding = CACHE_LINE
    return MAX_STRIP_BYTES + channels * (shortest_lines + line_padding + channel_padding)


class Recipe(Record):
    """How to transform one field under one symmetry. `recipes.py` fills it, and it never changes.

    "The cutout's channels" are those that are read, and "delivered channels" those of the output.
    """

    # The values. `lines.py` describes the rows of parameters.
    passes: Numbers  # `transform_lines` kernels: one that sums for each mean, then one that writes
    num_passes: int
    lookup_table: int  # float32 values, indexed by the stored bits; or NULL
    parameters: int  # the address of the first row
    parameter_itemsize: int
    # In a row, from one channel's first number to the next's; 0 if the output's are interleaved.
    parameters_per_channel: int
    parameters_per_row: int

    # The channels.
    cutout_channels: Numbers  # for each delivered channel, the cutout's channel that it comes from
    are_channels_consecutive: int  # whether those count up by one
    channels_per_cell: int  # 1, unless the output's channels are interleaved

    # The addresses of `arrange.py`'s kernels. Only a few numbers of channels have one compiled.
    channels_per_copy: PerChannelCount  # [n]: the largest such number up to n
    copy_channels: PerChannelCount  # [n]: the kernel that copies n channels, or NULL
    copy_whole_cells: int  # the kernel that copies a cell's adjacent channels as one value
    transpose: int  # NULL if the output's channels are interleaved

    # The geometry.
    patch_axes: PerAxis  # the axis of a `Patch` that feeds each axis
    output_shape: PerAxis
    output_strides: PerAxis
    is_mirrored: PerAxis
    # NULL, or where the cutout holds more of an axis than this field (frames of other fields):
    # the address of each cutout index's output index, which is -1 if it is not delivered.
    index_maps: PerAxis


class Output(Record):
    """One field's array in the batch that is being written. Each of its rows is a sample."""

    recipes: Recipe  # one for each symmetry
    address: int
    row_stride: int  # from one sample to the next
    out_of_range: Numbers  # a flag for each row, set if one of its values may have overflowed
    # The address of the float64 operands that unpack the samples, such as CF's `scale_factor` (see
    # `packed.py`). A sample's are laid out as the steps' parameters are.
    packing_operands: int
    packing_stride: int  # from one sample's operands to the next's


class OutputView(Record):
    """A strided view of some of a patch's values, with the output's axes and directions.

    It has consecutive delivered channels that all lie in one `ChannelView`, or all in the patch's
    own buffer. The symmetry is in its strides, which are permuted, and negative where mirrored.
    """

    first_channel: int  # counted in delivered channels
    num_channels: int
    start: int  # the address that the first cell of the cutout's channel 0 would have
    strides: PerAxis  # `strides[CHANNEL]` steps through the cutout's channels
    is_transposed: int  # whether it runs through memory from line to line, not from cell to cell
    needs_prefetch: int  # whether it lies in a mapped file, and so in none of the CPU's caches
    first_stored_channel: int  # the first of the cutout's channels that this memory has
    stored_channels_per_cell: int  # 1, unless channels are interleaved in this memory


class Subpatch(Record):
    """A part of a patch that fits the CPU's cache, and all that is needed to transform it."""

    recipe: Recipe
    transform_lines: int  # one of the recipe's passes; NULL means that there is no subpatch
    out_of_range: Numbers  # its sample's flag in the `Output`
    packing_operands: int  # the address of its sample's in the `Output`
    views: OutputView  # where its channels are read from
    num_views: int
    first_channel: int
    num_channels: int
    # Its corner in the patch, counted in the output's directions, and its shape.
    volume: int  # an index on VOLUME, on which a subpatch has length 1
    first_plane: int
    first_line: int
    first_cell: int
    num_planes: int  # over 1 only where the planes' lines adjoin in the output, and are run as one
    num_lines: int
    num_cells: int
    target: int  # the address of its corner in the output, for channel 0


def corner_offset(subpatch: Subpatch, strides: Numbers) -> Any:
    """The bytes from a patch's corner to a subpatch's, in memory that has these strides."""
    offset = subpatch.volume * strides[VOLUME]
    offset += subpatch.first_plane * strides[PLANE]
    offset += subpatch.first_line * strides[LINE]
    offset += subpatch.first_cell * strides[CELL]
    return offset


class CopyJob(Record):
    """The arguments of a kernel of `arrange.py`: a 2-D grid of cells to copy to the strip buffer.

    From column to column, it steps along LINE or CELL: whichever has the smaller source stride.
    """

    source: int  # of the cutout's channel 0
    source_column_stride: int
    source_row_stride: int
    target: int
    target_column_stride: int
    target_row_stride: int
    num_columns: int
    num_rows: int
    cutout_channels: Numbers  # those to copy
    source_channel_stride: int
    target_channel_stride: int
    prefetch_queue: PrefetchQueue


class LinesJob(Record):
    """The arguments and results of `transform_lines`: equally long lines of adjacent values."""

    source: int
    source_stride: int  # from one line to the next
    is_backwards: int  # whether the source's lines run towards lower addresses
    target: int
    target_stride: int
    num_lines: int
    values_per_line: int
    channels_per_cell: int
    lookup_table: int
    parameters: int  # the address of the steps' parameters for the lines' first channel
    packing_operands: int  # likewise, of the operands that unpack the values
    parameters_per_row: int
    mean_factors: int  # address of two float64 for each `divide_by_mean`; their product is 1 / mean
    # A pass that sums adds each value, times this, to `total`. It is 1, unless the sum is being
    # repeated because it was not finite.
    sum_scale: float
    total: float
    is_out_of_range: int  # set if a result lay outside the safe range
    prefetch_queue: PrefetchQueue


class TransformJob(Record):
    """One thread's state, which the read kernel passes to `transform_patch` with each patch."""

    outputs: Output  # one for each field that is made from these patches
    symmetries: Numbers  # for each row of the batch, the number of its symmetry
    num_outputs: int
    rows_per_patch: int  # the views that are made of each patch, from its own row on
    itemsize: int  # of the stored values
    run_waiting_subpatch: int  # the kernel of that name in `strips.py`
    waiting: Subpatch  # it is transformed once the next is known, and can be prefetched meanwhile
    lines: LinesJob
    strip_buffer: int
    is_any_out_of_range: int  # whether a flag is set in any of the outputs
    # Two arrays that are used in turn, since the waiting subpatch still points into the last one.
    free_views: OutputView
    used_views: OutputView
