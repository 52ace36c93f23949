"""The records of the fused engine's kernels.

Axes are named for their roles. c is the channels. r is the output's fastest other axis, and a
*line* is the cells along it. p is the cutout's fastest, or the output's next if that is r. q and
the outer axis are the rest.
"""

from typing import Annotated, Any

from dali_cosmo._arrays import CACHE_LINE
from dali_cosmo._engines.fused.prefetch import Ahead
from dali_cosmo._jit.memory import Numbers, Record

C, OUTER, Q, P, R = range(5)
PerRole = Annotated[Numbers, 5]

LANES = 16  # values in a vector
SQUARE = 8  # values on each side of what is transposed at once
MOST_AT_ONCE = 8  # channels that are moved together; more would compete for registers
STRIP_LINES, MOST_STRIP_LINES = 16, 64
STRIP_BYTES = 2**16


def strip_bytes(channels: int, itemsize: int) -> int:
    """The room for any strip, with the padding of its lines and planes."""
    return STRIP_BYTES + channels * (
        STRIP_LINES * LANES * itemsize + MOST_STRIP_LINES * 2 * CACHE_LINE + CACHE_LINE
    )


class Recipe(Record):
    """How one field is finished under one symmetry."""

    passes: Numbers  # kernels of `lines.py`: one that sums for each mean, then one that writes
    num_passes: int
    table: int  # from stored bits to values
    numbers: int  # the steps' parameters; see `lines.py`
    number_size: int
    numbers_per_channel: int  # where channels are not interleaved
    numbers_per_row: int
    picks: Numbers  # the cutout's channel for each delivered one
    are_picks_in_order: int
    width: int  # the channels that are interleaved in a line
    groups: Annotated[Numbers, MOST_AT_ONCE + 1]  # of so many channels, how many to move at once
    move_channels: Annotated[Numbers, MOST_AT_ONCE + 1]  # these are kernels of `arrange.py`
    move_cells: int
    transpose: int
    along: PerRole  # the cutout's axis
    lengths: PerRole  # in the output
    strides: PerRole
    is_mirrored: PerRole
    places: PerRole  # 0, or the address of each cell's place in the output; -1 if it has none


class Output(Record):
    """One field of a batch."""

    recipes: Recipe  # for each symmetry
    address: int
    stride: int  # from one sample to the next
    suspects: Numbers  # set for each sample in which a value may have overflowed
    packings: int  # for each sample, rows of float64 like those of the steps' parameters
    packing_stride: int


class OutputView(Record):
    """Consecutive delivered channels that come from one layer of a patch, or from its buffer."""

    first: int
    channels: int
    start: int  # where the cutout's channel 0 would begin
    strides: PerRole
    is_along_r: int  # whether its bytes run along r, and not along p
    is_far: int  # whether it lies in a file's mapping, and so in none of the CPU's caches
    lowest: int  # the first of the cutout's channels that the layer has
    held: int  # how many of them each cell holds


class Stage(Record):
    """A block of a patch that fits the CPU's cache."""

    recipe: Recipe
    transform_lines: int  # one of its passes; 0 if there is no stage
    suspect: Numbers
    packing: int
    sheets: OutputView
    num_sheets: int
    first_channel: int
    channels: int
    at_outer: int
    at_q: int
    at_p: int
    at_r: int
    count_q: int  # over 1 only where its lines adjoin in the output, and so are run as one
    count_p: int
    count_r: int
    to: int


def offset_of(stage: Stage, strides: Numbers) -> Any:
    slower = stage.at_outer * strides[OUTER] + stage.at_q * strides[Q]
    return slower + stage.at_p * strides[P] + stage.at_r * strides[R]


class Move(Record):
    """The cells that `arrange.py` moves: rows of `count`, `by` bytes apart, and so on."""

    start: int
    by: int
    row_by: int
    to: int
    to_by: int
    row_to_by: int
    count: int
    rows: int
    picks: Numbers
    by_c: int
    to_by_c: int
    ahead: Ahead


class Lines(Record):
    """What a kernel of `lines.py` works on."""

    start: int
    pitch: int
    is_backwards: int
    to: int
    to_pitch: int
    lines: int
    count: int  # the values in each
    width: int
    table: int
    numbers: int
    packing: int
    numbers_per_row: int
    factors: int  # two float64 for each division by the mean
    scale: float  # in a pass that sums, each value times this is added to the total
    total: float
    has_strays: int
    ahead: Ahead


class Job(Record):
    outputs: Output
    symmetries: Numbers  # for each sample
    num_outputs: int
    itemsize: int
    run_stage: int  # the kernel in `strips.py`
    stage: Stage  # the one that waits to be run
    lines: Lines
    strip: int
    has_suspects: int
    sheets: OutputView
    other_sheets: OutputView
