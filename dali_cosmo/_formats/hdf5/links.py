"""Follows the links of an open HDF5 file: finds an object by its path, and lists all paths."""

import math
import posixpath
from collections.abc import Iterator
from typing import Any

import h5py

from dali_cosmo._errors import suggest
from dali_cosmo._storage.failures import LIBRARY_ERRORS, Unreadable
from dali_cosmo._storage.retry import is_transient

ONLY_LOCAL = "Only a local file can refer to others. Name those in `files`, perhaps with `join`."
_MAX_SOFT_LINKS = 16  # in a row, which is as many as HDF5 follows


def follow_link(file: h5py.File, path: str) -> Any:
    """Open the object at a path. None if there is none, or if a link on the way dangles."""
    try:
        return file[path]
    except (KeyError, RuntimeError):
        return None


def find_object(file: h5py.File, path: str) -> Any:
    """Open the group or dataset at a path, or raise why there is none."""
    target = follow_link(file, path)
    if target is not None:
        return target
    for ancestor in _paths_leading_to(path.split("/")):
        if not file.id.links.exists(ancestor.encode()):
            break
        target = follow_link(file, ancestor)
        if target is None:
            raise Unreadable(f"{ancestor} {_explain_broken_link(file, ancestor)}")
        if not isinstance(target, h5py.Group):
            break
    raise Unreadable(f"has no {path!r}. {suggest(path, list_paths(file))}")


def find_dataset(file: h5py.File, path: str) -> h5py.Dataset:
    """Open the dataset at a path, or raise why there is none."""
    target = find_object(file, path)
    if isinstance(target, h5py.Dataset):
        return target
    members = []
    if isinstance(target, h5py.Group):
        members = [f"{path}/{name}" for name in target]
    raise Unreadable(f"{path} is not a dataset. {suggest(path, members)}")


def find_dataset_id(file: h5py.File, path: str) -> h5py.h5d.DatasetID:
    """Like `find_dataset`, but give h5py's low-level handle, in a third of the time."""
    try:
        return h5py.h5d.open(file.id, path.encode())
    except LIBRARY_ERRORS:
        return find_dataset(file, path).id


def refuse_external_links(file: h5py.File, path: str, depth: int = 0) -> None:
    """Raise if the way to a path leads into another file. `depth` counts the soft links so far.

    This is for a file on a server. There HDF5 would silently take the file itself for any other
    that a link names.
    """
    names = [name for name in path.split("/") if name]
    for ancestor in _paths_leading_to(names):
        link = file.get(ancestor, getlink=True)
        if isinstance(link, h5py.ExternalLink):
            raise Unreadable(f"{ancestor} is a link to {link.filename}. {ONLY_LOCAL}")
        if isinstance(link, h5py.SoftLink) and depth < _MAX_SOFT_LINKS:
            target = posixpath.join(posixpath.dirname(ancestor), link.path)
            refuse_external_links(file, target, depth + 1)


def list_paths(file: h5py.File, most_slashes: float = math.inf) -> Iterator[str]:
    """List the paths in the file, following links and including broken ones. Opens no dataset."""
    root = h5py.h5g.open(file.id, b"/")
    return _list_paths_below([root], "", most_slashes)


def _list_paths_below(
    groups: list[h5py.h5g.GroupID], prefix: str, most_slashes: float
) -> Iterator[str]:
    """List the paths below the last of `groups`, which lead from the root down to it."""
    group = groups[-1]
    may_descend = len(groups) <= most_slashes
    names: list[bytes] = []
    group.links.iterate(names.append)
    for name in names:
        subgroup = None
        try:
            path = prefix + name.decode()
            yield path
            if may_descend and h5py.h5g.get_objinfo(group, name).type == h5py.h5g.GROUP:
                subgroup = h5py.h5g.open(group, name)
        except LIBRARY_ERRORS as error:  # a broken link, or a name that is not UTF-8
            if is_transient(error):
                raise
        if subgroup is not None and subgroup not in groups:  # links may form a loop
            yield from _list_paths_below([*groups, subgroup], f"{path}/", most_slashes)


def _paths_leading_to(names: list[str]) -> list[str]:
    """Give a, a/b and a/b/c for the names a, b and c."""
    return ["/".join(names[: last + 1]) for last in range(len(names))]


def _explain_broken_link(file: h5py.File, path: str) -> str:
    try:
        link = file.get(path, getlink=True)
    except TypeError:
        return "is a user-defined link, which h5py cannot follow. Name its target."
    if isinstance(link, h5py.HardLink):
        return "is damaged. Copy the file again."
    target = link.path
    if isinstance(link, h5py.ExternalLink):
        target = f"{link.filename} {target}"
    return f"is a dangling link to {target}. Restore its target."
