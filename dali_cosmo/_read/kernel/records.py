"""The records that Python fills in for the read kernel."""

from typing import Annotated

from dali_cosmo._arrays import RANK
from dali_cosmo._jit.memory import Numbers, Record
from dali_cosmo._read.codecs.blosc import Window
from dali_cosmo._read.codecs.chain import Decoder

PerAxis = Annotated[Numbers, RANK]

MAX_FETCH = 2**22  # bytes in one system call, unless one chunk is larger
MAX_PIECES = 4096


class Hyperslab(Record):
    """A rectangular part of one stored array, and its place in one sample's cutout."""

    row: int  # which sample of the batch
    dataset: int  # which of the field's datasets
    array: int  # that dataset in this sample's group: an index in `Catalog.arrays`
    holder: int  # the array with the bytes: `array`, or its source if it is virtual
    patch: int
    start: PerAxis  # on each axis of the holder
    step: PerAxis
    count: PerAxis
    fills: PerAxis  # the cutout's axis for each axis of the holder
    corner: PerAxis  # where the box starts in the cutout
    repeats: PerAxis  # copies along each of the cutout's axes, to broadcast or pad


class ChannelView(Record):
    """Some of a patch's channels, which are finished where they lie. A patch has a chain."""

    first: int
    channels: int
    address: int
    following: int
    strides: PerAxis


class Patch(Record):
    """A part of one sample's cutout (see `patches.py`), and its place in memory."""

    row: int
    begins_chunk_group: int
    bytes: int
    address: int
    channel_views: ChannelView
    is_transformed: int
    corner: PerAxis
    shape: PerAxis
    strides: PerAxis


class ArrayDescriptor(Record):
    """A stored array, in an open file or in memory."""

    number: int
    memory: int  # where the whole file lies, or 0
    descriptor: int  # or -1
    size: int  # of the file
    is_mapped: int  # whether `memory` is a file's, and so may have to be read in
    shift: int  # that its offsets have, since 0 would mean unwritten
    itemsize: int
    first_axis: int
    fill: int
    table: Numbers  # see `_formats/chunk_table.py`
    table_width: int
    listed: Numbers  # if not 0, the table has rows only for these chunks, in rising order
    num_listed: int
    chunk_bytes: int
    decoders: Decoder
    num_decoders: int
    is_in_blocks: int  # if parts of a chunk are decoded alone: the kernel that does so
    shape: PerAxis
    chunk: PerAxis
    strides: PerAxis  # within a chunk
    grid: PerAxis  # the strides of the chunk table


class Conversion(Record):
    """How a box's values are unpacked or cast while they are copied."""

    function: int
    itemsize: int
    scale: float
    offset: float
    low: float
    high: float
    fill: float
    missing: float


class Supply(Record):
    """Where one box comes from, and what became of it."""

    holder: ArrayDescriptor  # the box is skipped if this is 0
    conversion: Conversion  # or 0, to copy its bytes
    status: int  # stays 0, or becomes an errno or one of our negative codes
    chunk: int  # the one at fault


class ChunkSelection(Record):
    """The cells of one box that lie in one chunk, and are near enough to be fetched at once."""

    hyperslab: int
    chunk: int
    offset: int  # the file's `size` bytes from here hold them
    size: int
    skipped: int  # the filters that were not applied to the chunk
    first: int  # where they begin in the decoded chunk
    span: int  # and how many of its bytes they reach over
    bytes: int
    target: int
    count: PerAxis


class Scratch(Record):
    """One thread's working memory."""

    pieces: ChunkSelection
    order: Numbers  # for each piece: its sort key (file and offset), and its index
    channel_views: ChannelView
    num_layers: int
    fetched: int
    fetched_bytes: int
    decoded: int  # chunk buffers: two spares, one for chunks used whole, the rest kept for reuse
    capacity: int  # of each
    kept: Numbers  # what each buffer after the spares holds: an array's number, and a chunk's + 1
    num_kept: int
    window: Window
    permits: int  # the semaphore that limits how many threads decode or finish at once, or 0
    copy_strided: int  # the kernel in `_native/copies.py`
    fetches: int  # these three count up
    waits: int  # fetches that waited for storage
    decodes: int


class Work(Record):
    """A slice, for one run of the read kernel."""

    hyperslabs: Hyperslab
    supplies: Supply
    count: int
    patches: Patch
    scratch: Scratch
    asks_ahead: int
    # The fields of a `Destination`:
    should_stream: int
    finish: int
    job: int
    buffer: int
    itemsize: int
    channel_axis: int
