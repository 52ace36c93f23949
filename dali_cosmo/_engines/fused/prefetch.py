"""A queue of memory to prefetch, for kernels that read in an order that the CPU cannot foresee.

`kernel.py` queues the bytes of the next subpatch. While the current one is transformed, the inner
loops each prefetch a span from the queue now and then, so that memory is busy all the while that
they compute:

    spans         head                 tail
      |  done      |  to be prefetched  |  free      |

A span's cache lines are prefetched in one go: for the scattered rows of a crop, that is a sixth
faster than prefetching them one by one.
"""

from typing import Any

from dali_cosmo._arrays import CACHE_LINE
from dali_cosmo._jit.memory import Record, prefetch
from dali_cosmo._jit.translate import helper

MAX_SPANS = 1024
_CACHE_LINES_PER_SPAN = 4
_MAX_SPAN_BYTES = _CACHE_LINES_PER_SPAN * CACHE_LINE
_QUARTERS = (1, 2, 3, 4)  # a kernel unrolls a loop over a tuple


class Span(Record):
    """Up to 256 adjacent bytes."""

    start: int
    quarter_bytes: int  # a quarter of its length, and so at most a cache line


class PrefetchQueue(Record):
    """The spans that the next subpatch will read. It is emptied after each subpatch."""

    spans: Span  # an array of `MAX_SPANS`
    head: int  # the address of the next span to prefetch
    tail: int  # the address after the last span


@helper
def queue_runs(
    queue: PrefetchQueue, start: int, run_bytes: int, num_runs: int, stride: int
) -> None:
    """Queue evenly spaced runs of adjacent bytes. What the queue has no room for is left out."""
    tail = queue.tail
    end = queue.spans[MAX_SPANS].at
    for run in range(num_runs):
        for offset in range(0, run_bytes, _MAX_SPAN_BYTES):
            if tail < end:
                span = Span(tail)
                span.start = start + run * stride + offset
                span.quarter_bytes = min(_MAX_SPAN_BYTES, run_bytes - offset) >> 2
                tail += Span.dtype.itemsize
    queue.tail = tail


@helper
def prefetch_next_span(head: int, tail: int) -> Any:
    """Prefetch the span at the queue's head, if there is one, and return the new head.

    It takes no `PrefetchQueue`, so that an inner loop can keep both ends in registers.
    """
    if head >= tail:
        return head
    start = Span(head).start
    quarter_bytes = Span(head).quarter_bytes
    # Its first byte and the last byte of each quarter touch all of its cache lines.
    prefetch(start)
    for quarter in _QUARTERS:
        prefetch(start + quarter * quarter_bytes - 1)
    return head + Span.dtype.itemsize


@helper
def prefetch_remaining_spans(queue: PrefetchQueue) -> None:
    """Prefetch the spans that the inner loops did not get to, and empty the queue."""
    for head in range(queue.head, queue.tail, Span.dtype.itemsize):
        prefetch_next_span(head, queue.tail)
    queue.head = queue.spans.at
    queue.tail = queue.spans.at
