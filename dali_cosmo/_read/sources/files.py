"""The chunk source for arrays that lie in one local file. The kernel does the reading."""

from collections.abc import Sequence

from dali_cosmo._arrays import Array
from dali_cosmo._formats.absent_chunks import AbsentChunkWarning
from dali_cosmo._formats.chunk_table import chunk_table
from dali_cosmo._formats.stored_array import StoredArray
from dali_cosmo._read.attempt import Descriptor, ReadAttempt
from dali_cosmo._read.single_pass import SinglePass
from dali_cosmo._read.sources.descriptors import describe_as_stored, place_in_file
from dali_cosmo._read.sources.gathered import GatheredValues
from dali_cosmo._read.sources.resting import RestingArrays
from dali_cosmo._storage.failures import LIBRARY_ERRORS, Unreadable
from dali_cosmo._storage.open_files import OpenFiles


class FileSource:
    """Gives the kernel open files, but never more at once than one task may have.

    Tasks are cut to stay within that limit, but one sample of a virtual dataset may lie in more
    files. Those beyond the limit are opened in turn, and their part is copied to memory.
    """

    def __init__(
        self,
        arrays: Sequence[StoredArray],
        files: OpenFiles,
        warning: AbsentChunkWarning,
        single_pass: SinglePass,
        files_per_task: int | None,
    ) -> None:
        self._arrays = arrays
        self._files = files
        self._single_pass = single_pass
        self._opener = _FileOpener(arrays, files, warning)
        self._max_files = len(arrays)
        if files_per_task:
            self._max_files = files_per_task + 1  # a task may begin in the file of the one before
            RestingArrays.compile()

    def fetch(self, attempt: ReadAttempt, indices: Array) -> None:
        resting: RestingArrays | None = self._files.derived.get(RestingArrays)
        if resting:
            indices = resting.supply(attempt, indices)

        paths = set()
        for number, array_indices in attempt.by_array(indices):
            array = self._arrays[number]
            paths.add(array.file_versions[0].path)
            if len(paths) <= self._max_files:
                self._opener.fetch_array(attempt, number, array_indices)
            else:
                gathered = GatheredValues(attempt, array_indices, array)
                gathered.fill_from(self._opener, self._single_pass)
                gathered.supply()


class _FileOpener:
    """Opens the file of each array that it is asked for, and describes the array in it."""

    def __init__(
        self,
        arrays: Sequence[StoredArray],
        files: OpenFiles,
        warning: AbsentChunkWarning,
    ) -> None:
        self._arrays = arrays
        self._files = files
        self._warning = warning
        self._as_stored: dict[int, Descriptor] = {}  # by the array's number, with no open file

    def fetch(self, attempt: ReadAttempt, indices: Array) -> None:
        for number, array_indices in attempt.by_array(indices):
            self.fetch_array(attempt, number, array_indices)

    def fetch_array(self, attempt: ReadAttempt, number: int, indices: Array) -> None:
        array = self._arrays[number]
        try:
            as_stored = self._as_stored.get(number) or self._describe(number)
            file = self._files.open(array.file_versions[0])
        except (Unreadable, *LIBRARY_ERRORS) as error:
            attempt.fail(indices, error)
            return

        descriptor: Descriptor | None = file.derived.get(number)
        paths = array.file_versions
        if descriptor is None:
            descriptor = place_in_file(as_stored, file)
            file.derived[number] = descriptor
            paths = paths[1:]  # to open the file has just looked its own path up
        attempt.supply(indices, descriptor)
        attempt.depend_on(indices, files=(file,), paths=paths)

        # A shortcut would skip the checks of files that link here.
        if file.resting and len(array.file_versions) == 1:
            self._resting_arrays().add(number, file, descriptor)

    def _describe(self, number: int) -> Descriptor:
        array = self._arrays[number]
        descriptor = describe_as_stored(number, array, chunk_table(array, self._warning))
        self._as_stored[number] = descriptor
        return descriptor

    def _resting_arrays(self) -> RestingArrays:
        derived = self._files.derived
        if RestingArrays not in derived:
            derived.setdefault(RestingArrays, RestingArrays(len(self._arrays)))
        resting: RestingArrays = derived[RestingArrays]
        return resting
