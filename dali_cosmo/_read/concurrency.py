"""How many reads are in flight, which depends on whether they wait for storage."""

import contextlib
import os
from collections.abc import Sequence

from dali_cosmo._arrays import integers
from dali_cosmo._formats.stored_array import StoredArray, one_of_each_kind
from dali_cosmo._read.ranges import is_ranged
from dali_cosmo._read.routes import obstacle_of
from dali_cosmo._storage.stores.registry import store_of

READS_IN_FLIGHT = 64
_DECODING_BYTES_IN_FLIGHT = 2**29
_FOLDERS_ASKED = 32


class Concurrency:
    """At most `threads` workers decode or finish at once. The others wait on storage."""

    def __init__(
        self,
        arrays: Sequence[StoredArray],
        threads: int,
        use_mmap: bool | None,
        is_cached: bool,
        most_open: int,
        chunk_bytes: int,
        prefetch: int,
    ) -> None:
        paths: dict[str, int] = {}
        self.file_of = integers(
            [paths.setdefault(a.file_versions[0].path, len(paths)) for a in arrays]
        )
        # While reads wait for storage, batches are cut into more slices, to overlap the waits.
        self.is_waiting = _is_any_slow(list(paths)) if use_mmap is None else not use_mmap
        self.is_mapped = not self.is_waiting or is_cached  # a cache soon acts as if mapped
        kinds = one_of_each_kind(arrays)
        is_far = any("://" in path for path in paths)
        self.is_waiting |= is_far
        self.has_ranges = is_far or any(
            is_ranged(each, self.is_mapped) for each in kinds if not obstacle_of(each)
        )
        # Then a slice makes its own requests all at once, so a batch needs only a few slices.
        self.fetches_ahead = self.is_waiting and (is_far or any(a.chunk_files for a in kinds))
        self.is_cold = True  # whether the page cache lacked some of the latest slice
        room = min(READS_IN_FLIGHT, most_open, _DECODING_BYTES_IN_FLIGHT // (4 * chunk_bytes))
        self.threads, self.workers = threads, max(threads, room * self.is_waiting)
        self.threads_per_batch = -(-threads // max(1, prefetch))
        self.most_slices = threads if self.fetches_ahead else max(threads, self.workers // 2)
        are_many = len(paths) > most_open and not self.fetches_ahead
        self.files_per_slice = max(1, most_open // self.workers) if are_many else None


def _is_any_slow(paths: Sequence[str]) -> bool:
    """Asks of one file in each folder; of very many folders, in some that are evenly spaced."""
    examples = list({path.rpartition(os.sep)[0]: path for path in paths}.values())
    for path in [*examples[:: -(-len(examples) // _FOLDERS_ASKED)], examples[-1]]:
        with contextlib.suppress(OSError):  # the first read will report it
            if store_of(path).is_slow(path):
                return True
    return False
