"""Opens HDF5 files read-only, finds things in them, and notices when they change."""

import errno
import math
import os
import re
import shlex
import stat
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import h5py

from dali_cosmo._errors import DataError, SpecError, suggest
from dali_cosmo._machine import absolute

Result = TypeVar("Result")

# What h5py raises for a damaged file depends on where the damage lies.
H5PY_ERRORS = (OSError, RuntimeError, KeyError, ValueError, TypeError, OverflowError)
_PASSING_ERRORS = (errno.EIO, errno.ESTALE)
RETRY_PAUSES = (0.1, 0.3, 0.9)
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, 524)
_SETTINGS_DIFFER = re.compile("flag values don't match|flag not the same")
_NETCDF_3 = (b"CDF\x01", b"CDF\x02", b"CDF\x05")
_SIGNATURES = {
    b"version https://git-lfs": "is a Git LFS pointer, not the data. Run `git lfs pull`.",
    b"\x1f\x8b\x08": "is compressed with gzip, so it cannot be read in place. Run `gunzip` on it.",
    b"<!DOCTYPE": "is a web page, as a failed download leaves. Download it again.",
}
_STILL_WRITTEN = "is still open for writing"


class Unreadable(Exception):
    """Why something cannot be read. The catcher adds which file, dataset and row it was."""


class Stamp(NamedTuple):
    """A file's size and times when it was catalogued, by which a later change is noticed."""

    path: str
    size: int
    modified_ns: int
    changed_ns: int

    @classmethod
    def of(cls, path: str) -> "Stamp":
        found = os.stat(path)
        return cls(path, found.st_size, found.st_mtime_ns, found.st_ctime_ns)

    def is_current(self) -> bool:
        """Whether caches of the file may be trusted. Unlike `check`, this fails after a chmod."""
        try:
            return Stamp.of(self.path) == self
        except OSError:
            return False

    def check(self, descriptor: int | None = None) -> os.stat_result:
        """Raise if the file has changed: the one at `descriptor` if given, else at the path."""
        try:
            found = os.stat(self.path if descriptor is None else descriptor)
        except FileNotFoundError:
            raise Unreadable(f"{self.path} was deleted or moved. Put it back.") from None
        if (found.st_size, found.st_mtime_ns) != (self.size, self.modified_ns):
            sizes = f" (it had {self.size:,} bytes, now {found.st_size:,})"
            raise Unreadable(
                f"{self.path} has changed since it was catalogued"
                f"{sizes * (found.st_size != self.size)}. Leave files alone while they are read, "
                "or build a new loader."
            )
        return found


def is_passing(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in _PASSING_ERRORS


def with_retries(attempt: Callable[[], Result]) -> Result:
    """Try again, a few times, after the errors that network file systems recover from."""
    for pause in RETRY_PAUSES:
        try:
            return attempt()
        except OSError as error:
            if not is_passing(error):
                raise
        time.sleep(pause)
    return attempt()


def require_regular_file(path: str) -> None:
    """Refuse pipes and the like, since opening one could wait for ever."""
    if not stat.S_ISREG(os.stat(path).st_mode):
        raise Unreadable("is not a regular file, so it cannot be read in place.")


def open_file(path: str) -> h5py.File:
    require_regular_file(path)
    try:
        file = _open_with_any_locking(path)
    except OSError as error:
        if is_passing(error):
            raise
        raise Unreadable(_why_not_open(path, error)) from None
    if file.mode != "r":  # HDF5 has shared the user's handle, whose writes may not be on disk
        raise Unreadable(f"{_STILL_WRITTEN} in this process. Close it, or open it with mode 'r'.")
    return file


def _open_with_any_locking(path: str) -> h5py.File:
    # The setting must agree with any handle that the process already has on the file.
    for locking in (None, False, True, "best-effort"):
        try:
            return h5py.File(path, "r", locking=locking)
        except OSError as error:
            if error.errno not in _NO_LOCKS and not _SETTINGS_DIFFER.search(str(error)):
                raise
    return h5py.File(path, "r", swmr=True)


def _why_not_open(path: str, error: OSError) -> str:
    text = str(error)
    if error.errno == errno.EAGAIN or "already open for write" in text:
        return f"{_STILL_WRITTEN}. Wait for its writer; if that crashed, run `h5clear -s` on it."
    if error.errno:
        return f"cannot be opened: {os.strerror(error.errno)}."
    if "truncated file" in text:
        return f"is cut short, at {os.path.getsize(path):,} bytes. Copy it again."
    if "signature not found" in text:
        with open(path, "rb") as file:
            start = file.read(64)
        if start[:4] in _NETCDF_3:
            return (
                "is netCDF-3, which is not HDF5. Convert it to netCDF-4 with: "
                f"nccopy -k nc4 {shlex.quote(path)} converted.nc"
            )
        if start.startswith(b"\x93NUMPY"):
            return "is a NumPy file, not HDF5. Give it a name that ends in .npy."
        return known_by_its_start(start) or (
            "is not HDF5. Use HDF5, netCDF-4 or .npy; for labels, also .txt, .dat or .csv."
        )
    return f"cannot be opened: {text}. Copy it again."


def known_by_its_start(start: bytes) -> str | None:
    """What is wrong with a file that is in none of our formats, if its first bytes tell."""
    causes = (cause for signature, cause in _SIGNATURES.items() if start.startswith(signature))
    return next(causes, None) if start else "is empty. Copy or write it again."


def explained(error: BaseException) -> str:
    if isinstance(error, Unreadable):
        return str(error)
    if isinstance(error, OSError) and error.errno:
        return f"cannot be read: {os.strerror(error.errno)}."
    return f"cannot be read: {error}. The file may be damaged."


def with_file(path: str, use: Callable[[h5py.File], Result]) -> Result:
    def attempt() -> Result:
        with open_file(path) as file:
            return use(file)

    return naming_the_file(path, attempt)


def naming_the_file(path: str, attempt: Callable[[], Result]) -> Result:
    """Call `attempt` with retries, and turn any failure into a DataError that names the file."""
    try:
        return with_retries(attempt)
    except (DataError, SpecError):
        raise
    except (Unreadable, *H5PY_ERRORS) as error:
        raise DataError(f"{path}: {explained(error)}") from None


def find(file: h5py.File, name: str) -> Any:
    """The group or dataset at `name`."""
    try:
        return file[name]
    except (KeyError, RuntimeError):
        pass
    parts = name.split("/")
    for depth in range(1, len(parts) + 1):
        path = "/".join(parts[:depth])
        if not file.id.links.exists(path.encode()):
            break
        if _follow(file, path) is None:
            raise Unreadable(f"{path} {_why_not_followed(file, path)}")
        if not isinstance(file[path], h5py.Group):
            break
    raise Unreadable(f"has no {name!r}. {suggest(name, paths_in(file))}")


def _why_not_followed(file: h5py.File, path: str) -> str:
    try:
        link = file.get(path, getlink=True)
    except TypeError:
        return "is a user-defined link, which h5py cannot follow. Name its target."
    if isinstance(link, h5py.HardLink):
        return "is damaged. Copy the file again."
    target = f"{getattr(link, 'filename', '')} {link.path}".strip()
    return f"is a dangling link to {target}. Restore its target."


def find_dataset_id(file: h5py.File, name: str) -> h5py.h5d.DatasetID:
    """Like `find_dataset`, but gives h5py's low-level handle, in a third of the time."""
    try:
        return h5py.h5d.open(file.id, name.encode())
    except H5PY_ERRORS:
        return find_dataset(file, name).id


def find_dataset(file: h5py.File, name: str) -> h5py.Dataset:
    found = find(file, name)
    if not isinstance(found, h5py.Dataset):
        inside = [f"{name}/{child}" for child in found] if isinstance(found, h5py.Group) else []
        raise Unreadable(f"{name} is not a dataset. {suggest(name, inside)}")
    return found


def _follow(group: h5py.Group, name: str) -> Any:
    try:
        return group[name]
    except (KeyError, RuntimeError):
        return None


def paths_in(file: h5py.File, most_slashes: float = math.inf) -> Iterator[str]:
    """Every path in the file, following links and listing broken ones. No dataset is opened."""

    def below(group: h5py.h5g.GroupID, prefix: str, above: tuple[Any, ...]) -> Iterator[str]:
        names: list[bytes] = []
        group.links.iterate(names.append)
        for name in names:
            try:
                yield (path := prefix + name.decode())
                is_group = (
                    len(above) <= most_slashes
                    and h5py.h5g.get_objinfo(group, name).type == h5py.h5g.GROUP
                )
                inner = h5py.h5g.open(group, name) if is_group else None
            except H5PY_ERRORS as error:  # also a name that is not UTF-8
                if is_passing(error):
                    raise
                continue
            if inner and inner not in above:
                yield from below(inner, f"{path}/", (*above, inner))

    root = h5py.h5g.open(file.id, b"/")
    return below(root, "", (root,))


def file_name_of(item: h5py.h5f.FileID | h5py.h5d.DatasetID | h5py.h5g.GroupID) -> str:
    return absolute(os.fsdecode(h5py.h5f.get_name(item)))


def walk(file: h5py.File) -> Iterator[tuple[str, Any]]:
    """Every path and what it leads to; None for a link that dangles."""
    return ((path, _follow(file, path)) for path in paths_in(file))
