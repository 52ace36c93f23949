"""Opens HDF5 files read-only, and finds things in them."""

import errno
import math
import os
import posixpath
import re
import shlex
import urllib.parse
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import h5py

from dali_cosmo._errors import suggest
from dali_cosmo._formats.format import known_by_its_start
from dali_cosmo._spec.paths import scheme_of
from dali_cosmo._storage.as_file import RemoteFile, as_file
from dali_cosmo._storage.failures import LIBRARY_ERRORS, Unreadable
from dali_cosmo._storage.retry import is_transient, reading_with_retries
from dali_cosmo._storage.stores.local import require_regular_file
from dali_cosmo._storage.stores.registry import store_of

Result = TypeVar("Result")

_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, 524)
_SETTINGS_DIFFER = re.compile("flag values don't match|flag not the same")
_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_NETCDF_3 = (b"CDF\x01", b"CDF\x02", b"CDF\x05")
_MOST_LINKS = 16
ONLY_LOCAL = "Only a local file can refer to others. Name those in `files`, perhaps with `join`."
_STILL_WRITTEN = "is still open for writing"


class InAStore(RemoteFile):
    """A file that HDF5 cannot open by its name. h5py names it by its `repr`."""

    def __repr__(self) -> str:
        return urllib.parse.quote(self.file_version.path, ":/+")


def is_hdf5(path: str) -> bool:
    if not scheme_of(path):
        return bool(h5py.is_hdf5(path))
    with as_file(path) as file:
        return file.read(len(_SIGNATURE)) == _SIGNATURE


def open_file(path: str, far: InAStore | None = None) -> h5py.File:
    try:
        file = _open_with_any_locking(path) if far is None else h5py.File(far)
    except OSError as error:
        if far and far.failure:
            raise far.failure from None
        if is_transient(error) or isinstance(error, FileNotFoundError):
            raise
        raise Unreadable(_why_not_open(path, error)) from None
    if file.mode != "r":  # HDF5 has shared the user's handle, whose writes may not be on disk
        raise Unreadable(f"{_STILL_WRITTEN} in this process. Close it, or open it with mode 'r'.")
    return file


def _open_with_any_locking(path: str) -> h5py.File:
    require_regular_file(path)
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
        return f"is cut short, at {store_of(path).status(path).size:,} bytes. Copy it again."
    if "signature not found" in text:
        with as_file(path) as file:
            start = file.read(64)
        if start[:4] in _NETCDF_3:
            return (
                "is netCDF-3, which is not HDF5. Convert it to netCDF-4 with: "
                f"nccopy -k nc4 {shlex.quote(path)} converted.nc"
            )
        if start.startswith(b"\x93NUMPY"):
            return "is a NumPy file, not HDF5. Give it a name that ends in .npy."
        return known_by_its_start(start) or (
            "is not HDF5. Use HDF5, netCDF-4, Zarr or .npy, or `raw` for bare numbers; for labels, "
            "also .txt, .dat or .csv."
        )
    return f"cannot be opened: {text}. Copy it again."


def with_file(path: str, use: Callable[[h5py.File], Result]) -> Result:
    def attempt() -> Result:
        with open_file(path) as file:
            return use(file)

    return reading_with_retries(path, attempt)


def require_in_own_file(file: h5py.File, name: str, depth: int = 0) -> None:
    """In a store, HDF5 would take the file itself for any other that a link names."""
    parts = [part for part in name.split("/") if part]
    for path in ("/".join(parts[:count]) for count in range(1, len(parts) + 1)):
        link = file.get(path, getlink=True)
        if isinstance(link, h5py.ExternalLink):
            raise Unreadable(f"{path} is a link to {link.filename}. {ONLY_LOCAL}")
        if isinstance(link, h5py.SoftLink) and depth < _MOST_LINKS:
            target = posixpath.join(posixpath.dirname(path), link.path)
            require_in_own_file(file, target, depth + 1)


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
    except LIBRARY_ERRORS:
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
            except LIBRARY_ERRORS as error:  # also a name that is not UTF-8
                if is_transient(error):
                    raise
                continue
            if inner and inner not in above:
                yield from below(inner, f"{path}/", (*above, inner))

    root = h5py.h5g.open(file.id, b"/")
    return below(root, "", (root,))


def file_name_of(item: h5py.h5f.FileID | h5py.h5d.DatasetID | h5py.h5g.GroupID) -> str:
    name = os.fsdecode(h5py.h5f.get_name(item))
    return store_of(name).absolute(urllib.parse.unquote(name) if scheme_of(name) else name)


def walk(file: h5py.File) -> Iterator[tuple[str, Any]]:
    """Every path and what it leads to; None for a link that dangles."""
    return ((path, _follow(file, path)) for path in paths_in(file))
