"""The records that Python fills in for the read kernel, and those that the kernel works with.

A record is a C struct (see `_jit/memory.py`). A field whose type is another record, or `Numbers`,
is a pointer to one or to several, and may be 0. A `PerAxis` field lies in the record itself.
Strides are in bytes. A *cutout* is what is read for one sample.
"""

from typing import Annotated

from dali_cosmo._arrays import MAX_NDIM
from dali_cosmo._jit.memory import Numbers, Record
from dali_cosmo._read.codecs.blosc import DecodedRange
from dali_cosmo._read.codecs.chain import Decoder

PerAxis = Annotated[Numbers, MAX_NDIM]

MAX_FETCH = 2**22  # bytes in one system call, unless one chunk is larger
MAX_SELECTIONS = 4096  # that are sorted and read at a time
NO_CHANNEL_VIEWS = -1  # as the `channel_axis` of a transform that reads only from its buffer


class Hyperslab(Record):
    """A rectangular part of one stored array, and its place in one sample's cutout."""

    row: int  # which sample of the batch
    dataset: int  # which of the field's datasets
    array: int  # the array that has the bytes, as an index in `Catalog.arrays`
    patch: int  # an index in the table of patches
    start: PerAxis  # these three are on the array's axes
    step: PerAxis
    count: PerAxis
    cutout_axis: PerAxis  # for each of the array's axes
    corner: PerAxis  # where the hyperslab starts in the cutout
    repeats: PerAxis  # copies along each of the cutout's axes, to broadcast or pad


class ChannelView(Record):
    """Some of a patch's channels, which were not copied and are transformed where they lie."""

    first: int  # channel
    channels: int
    address: int
    following: int  # the address of the patch's next view, or 0
    strides: PerAxis


class Patch(Record):
    """A part of one sample's cutout (see `planning/patches.py`), and its place in memory."""

    row: int
    begins_chunk_group: int  # whether it is the first of some patches that are read together
    bytes: int  # of its values
    address: int
    channel_views: ChannelView  # the first of a linked list; other channels lie at `address`
    is_transformed: int  # whether `Work.transform` has been called on it yet
    corner: PerAxis  # where it starts in the cutout
    shape: PerAxis
    strides: PerAxis


class ArrayDescriptor(Record):
    """How a stored array is chunked and encoded, and where the kernel finds its bytes."""

    number: int  # its index in `Catalog.arrays`
    identity: int  # new whenever its file is opened, so that nothing decoded before is trusted
    itemsize: int
    first_axis: int  # the axes before this one only pad the shape to MAX_NDIM
    fill_value: int  # its address
    shape: PerAxis
    chunk_shape: PerAxis  # a contiguous array is one chunk
    strides: PerAxis  # within a decoded chunk
    grid_strides: PerAxis  # the steps in a chunk's number

    chunk_table: Numbers  # a row for each chunk; see `_formats/chunk_table.py`
    table_width: int  # 1 for just an offset; a second column packs the size and the filter mask
    zero_is_unwritten: int  # whether an offset of 0 in that table means that there are no bytes

    chunk_bytes: int  # when decoded
    decoders: Decoder
    num_decoders: int
    decode_part: int  # the kernel that decodes a part of a chunk alone, or 0

    is_in_storage: int  # whether to count its bytes as fetched: they are not a cache's or Python's
    is_in_memory: int  # if so, offsets count from `base_address`; if not, `pread` fetches them
    is_mapped: int  # whether that memory is a file's, and so may have to be paged in
    base_address: int
    file_descriptor: int  # or -1
    file_size: int  # or the memory's size; no offset may reach past this


class Conversion(Record):
    """How values are unpacked or cast while they are copied."""

    function: int  # the kernel that does it
    itemsize: int  # of the result
    scale: float
    offset: float
    low: float  # these two bound the valid range
    high: float
    first_missing: float  # these two are stored values that mean "missing"; NaN if unused
    second_missing: float


class ChunkSelection(Record):
    """The cells of one hyperslab that lie in one chunk, near enough to be fetched at once."""

    # Which cells they are
    hyperslab: int
    chunk: int
    position: PerAxis  # of the first one, in the hyperslab
    count: PerAxis
    bytes: int  # of the cells themselves
    first_byte: int  # where they begin in the decoded chunk
    span: int  # and how many of its bytes they reach over

    # Which stored bytes hold them: all of an encoded chunk, and otherwise just that span
    is_written: int  # if not, the cells have the fill value
    offset: int
    size: int
    skipped_filters: int  # a bit for each filter that was not applied to this chunk

    target: int  # the address of the first cell in its patch


class Supply(Record):
    """What a chunk source says of one hyperslab, and the kernel's answer."""

    descriptor: ArrayDescriptor  # the hyperslab is skipped if this is 0
    conversion: Conversion  # or 0, to copy its bytes
    selections: ChunkSelection  # if its source has listed and located them; otherwise 0
    num_selections: int
    status: int  # stays 0, or becomes an errno or one of our negative codes
    failed_chunk: int


class Scratch(Record):
    """One thread's working memory."""

    selections: ChunkSelection  # room for MAX_SELECTIONS
    order: Numbers  # a pair for each selection: its sort key, and its index
    channel_views: ChannelView
    num_channel_views: int

    fetch_buffer: int  # for `pread`
    fetch_buffer_size: int

    spare_buffers: int  # two chunk buffers, for the steps between codecs
    decode_buffers: int  # chunk buffers, for the results
    num_decode_buffers: int
    chunk_buffer_size: int
    decoded_chunks: Numbers  # a pair for each decode buffer: a descriptor's identity, and a chunk
    decoded_range: DecodedRange  # for large Blosc chunks, of which only some blocks are decoded

    core_permits: int  # the semaphore that limits how many threads compute at once, or 0
    copy_strided: int  # the address of that kernel

    preads: int  # from here on, they only count up
    waits: int  # the `preads` that waited for storage
    decodes: int
    bytes_fetched: int
    bytes_decoded: int


class Work(Record):
    """The argument of one run of the read kernel."""

    hyperslabs: Hyperslab
    supplies: Supply  # one for each hyperslab
    count: int
    patches: Patch
    scratch: Scratch
    should_read_ahead: int  # whether first to ask the system to page in all mapped bytes

    # These are described in `launch.Destination`.
    should_stream: int
    is_cache: int
    transform: int
    job: int
    buffer: int
    itemsize: int
    channel_axis: int
