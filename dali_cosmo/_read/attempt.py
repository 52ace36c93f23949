"""One try at reading a slice: where each box comes from, and what went wrong."""

from collections.abc import Callable, Sequence

import numpy as np

from dali_cosmo._arrays import Array, address_of
from dali_cosmo._formats.stored_array import StoredArray
from dali_cosmo._read import faults
from dali_cosmo._read.faults import Faults
from dali_cosmo._read.holders import HeldArray
from dali_cosmo._read.kernel.records import Supply
from dali_cosmo._read.planning.hyperslabs import Hyperslabs
from dali_cosmo._storage.failures import Unreadable
from dali_cosmo._storage.open_files import OpenFile
from dali_cosmo._storage.versions import FileVersion


class Attempt:
    """Its methods take `which` boxes as an array of their indices."""

    def __init__(self, hyperslabs: Hyperslabs) -> None:
        self.hyperslabs = self.given = hyperslabs
        self.supplies = np.zeros(len(hyperslabs), Supply.dtype)
        self.has_waited_elsewhere = False  # as in filling a cache, so not in the kernel
        self.faults: Faults = {}
        self.copied: dict[
            int, FileVersion
        ] = {}  # by array: the original file, if a local copy was read
        self.files: dict[OpenFile, list[Array]] = {}  # with the boxes that are read from each
        self.after_reading: Callable[[Attempt], None] | None = None  # may add to `files`
        self._kept: list[object] = []

    def take_from(self, held: HeldArray, which: Array) -> None:
        self.supplies["holder"][which] = held.address
        self._kept.append(held)

    def convert(self, conversion: Array, which: Array) -> None:
        self.supplies["conversion"][which] = address_of(conversion)
        self._kept.append(conversion)

    def replace(self, which: Array, hyperslabs: Hyperslabs) -> None:
        if self.hyperslabs is self.given:  # the next attempt needs them as they are
            self.hyperslabs = self.hyperslabs.copy()
        self.hyperslabs[which], self.supplies["conversion"][which] = hyperslabs, 0

    def fail(self, which: Array, error: BaseException) -> None:
        self.faults |= dict.fromkeys(which.tolist(), error.with_traceback(None))

    def note_statuses(self, arrays: Sequence[StoredArray]) -> None:
        for hyperslab in self.supplies["status"].nonzero()[0].tolist():
            _, _, status, chunk = self.supplies[hyperslab].tolist()
            self.faults[hyperslab] = faults.of_kernel(
                status, chunk, arrays[self.hyperslabs["holder"][hyperslab]]
            )

    def check_files(self) -> None:
        """Fail every box whose file has changed, whatever the kernel made of it."""
        for file, which in self.files.items():
            try:
                file.check()
            except (Unreadable, OSError) as error:
                self.fail(np.concatenate(which), error)
