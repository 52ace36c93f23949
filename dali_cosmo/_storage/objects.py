"""The store of objects in buckets and on web servers."""

import contextlib
import errno
import fnmatch
import glob
import hashlib
import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._storage.at_once import at_once, or_raise
from dali_cosmo._storage.clients import forget_clients
from dali_cosmo._storage.failures import RequestFailed
from dali_cosmo._storage.requests import request
from dali_cosmo._storage.store import Status
from dali_cosmo._storage.urls import WEB, Url

_Children = dict[str, Status | None]  # None for a folder


class ObjectStore:
    def __init__(self) -> None:
        self._remembering: list[object] = []
        self._statuses: dict[str, Status | None] = {}
        self._folders: dict[str, _Children] = {}

    @contextlib.contextmanager
    def remembering(self) -> Iterator[None]:
        """While a catalogue is made, ask only once about each object and folder."""
        self._statuses, self._folders = {}, {}
        forget_clients()
        self._remembering.append(self)
        try:
            yield
        finally:
            self._remembering.pop()
            self._statuses, self._folders = {}, {}

    def absolute(self, path: str) -> str:
        return path

    def exists(self, path: str) -> bool:
        url = Url.of(path)
        if not url.key or path.endswith("/") or (url.scheme in WEB and set("*{") & set(url.key)):
            return False
        with contextlib.suppress(FileNotFoundError):
            return bool(self.status(path))
        return False

    def is_folder(self, path: str) -> bool:
        if not Url.of(path).key:
            return True
        return self.can_list(path) and not self._statuses.get(path) and bool(self._children(path))

    def can_list(self, path: str) -> bool:
        return Url.of(path).scheme not in WEB

    def glob(self, folder: str, pattern: str) -> list[str]:
        found, parts = [""], pattern.rstrip("/").split("/")
        for place, part in enumerate(parts, 1):
            if part == "**":
                found = self._with_all_folders_below(folder, found)
            elif glob.has_magic(part) or place == len(parts):
                found = [
                    os.path.join(inner, name)
                    for inner, children in self._children_of_each(folder, found)
                    for name in fnmatch.filter(children, part)
                    if (part[0] == "." or name[0] != ".")
                    and (place == len(parts) or children[name] is None)
                ]
            else:
                found = [os.path.join(inner, part) for inner in found]
        return found

    def below(self, folder: str) -> Mapping[str, Status]:
        root = folder.removesuffix(Url.of(folder).key).rstrip("/")
        listed = request(folder.rstrip("/"), lambda store, key: store.list(key or None).collect())
        return {f"{root}/{meta['path']}": _status_of(meta) for meta in listed}

    def status(self, path: str) -> Status:
        if path.endswith("/"):
            return Status(0, _number_for(sorted(self._children(path))), 0)
        found = self._statuses.get(path, False) if self._remembering else False
        if found is False:
            found = self._asked_for(path)
            if self._remembering:
                self._statuses[path] = found
        if not isinstance(found, Status):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
        return found

    def is_slow(self, path: str) -> bool:
        return True

    def fetch(self, path: str, start: int, stop: int) -> tuple[Array, Status]:
        def ask(store: Any, key: str) -> tuple[Array, Status]:
            answer = store.get(key, options={"range": (start, stop)})
            status = _status_of(answer.meta)
            return np.frombuffer(answer.buffer(), np.uint8), status

        return request(path, ask)

    def _asked_for(self, path: str) -> Status | None:
        with contextlib.suppress(FileNotFoundError):
            if Url.of(path).query:  # a signature is for one method alone
                return self.fetch(path, 0, 1)[1]
            return request(path, lambda store, key: _status_of(store.head(key)))
        return None

    def _children(self, folder: str) -> _Children:
        folder = folder.rstrip("/")
        if self._remembering and folder in self._folders:
            return self._folders[folder]
        listed = request(folder, lambda store, key: store.list_with_delimiter(key or None))
        children: _Children = dict.fromkeys(map(os.path.basename, listed["common_prefixes"]))
        for meta in listed["objects"]:
            if meta["path"] != Url.of(folder).key:  # some tools mark a folder with an empty object
                children.setdefault(os.path.basename(meta["path"]), _status_of(meta))
        if self._remembering:
            self._folders[folder] = children
            self._statuses |= {f"{folder}/{name}": own for name, own in children.items()}
        return children

    def _children_of_each(self, folder: str, inner: list[str]) -> Iterator[tuple[str, _Children]]:
        found = at_once(self._children, [os.path.join(folder, each) for each in inner])
        return zip(inner, map(or_raise, found), strict=True)

    def _with_all_folders_below(self, folder: str, level: list[str]) -> list[str]:
        found = []
        while level:
            found += level
            level = [
                os.path.join(inner, name)
                for inner, children in self._children_of_each(folder, level)
                for name, status in children.items()
                if status is None and name[0] != "." and not name.endswith(".zarr")
            ]
        return found


def _status_of(meta: Mapping[str, Any]) -> Status:
    """Listings and answers quote an ETag in different ways."""
    tag = (meta["e_tag"] or "").removeprefix("W/").strip('"')
    if not (version := tag or int(meta["last_modified"].timestamp())):
        raise RequestFailed(
            "is on a server that gives neither an ETag nor a time, so a change to it could not be "
            "seen. Download it."
        )
    return Status(meta["size"], _number_for(version), 0)


def _number_for(value: object) -> int:
    return int.from_bytes(hashlib.sha256(ascii(value).encode()).digest()[:7], "big")
