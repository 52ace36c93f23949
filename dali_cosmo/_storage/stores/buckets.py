"""The store of objects in buckets."""

import fnmatch
import glob
import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._os.threads import map_concurrently, or_raise
from dali_cosmo._storage.stores import s3_listing
from dali_cosmo._storage.stores.bucket_clients import forget_clients
from dali_cosmo._storage.stores.bucket_requests import StrayKey, request
from dali_cosmo._storage.stores.remote import RemoteStore, number_for, status_from
from dali_cosmo._storage.stores.store import Status
from dali_cosmo._storage.stores.urls import Url

_Children = dict[str, Status | None]  # None for a folder


class BucketStore(RemoteStore):
    def __init__(self) -> None:
        super().__init__()
        self._folders: dict[str, _Children] = {}

    def is_folder(self, path: str) -> bool:
        if not Url.of(path).key:
            return True
        return not isinstance(self._statuses.get(path), Status) and bool(self._children(path))

    def can_list(self, path: str) -> bool:
        return True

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
            return Status(0, number_for(sorted(self._children(path))), 0)
        return super().status(path)

    def fetch(self, path: str, start: int, stop: int) -> tuple[Array, Status]:
        def ask(store: Any, key: str) -> tuple[Array, Status]:
            answer = store.get(key, options={"range": (start, stop)})
            status = _status_of(answer.meta)
            return np.frombuffer(answer.buffer(), np.uint8), status

        return request(path, ask)

    def _asked_for(self, path: str) -> Status:
        return request(path, lambda store, key: _status_of(store.head(key)))

    def _start_afresh(self) -> None:
        forget_clients()

    def _forget(self) -> None:
        super()._forget()
        self._folders = {}

    def _children(self, folder: str) -> _Children:
        folder = folder.rstrip("/")
        if self._remembering and folder in self._folders:
            return self._folders[folder]
        try:
            listed = request(folder, lambda store, key: store.list_with_delimiter(key or None))
        except StrayKey:
            if (listed := s3_listing.listed(folder)) is None:
                raise
        children: _Children = dict.fromkeys(map(os.path.basename, listed["common_prefixes"]))
        for meta in listed["objects"]:
            if meta["path"] != Url.of(folder).key:  # some tools mark a folder with an empty object
                children.setdefault(os.path.basename(meta["path"]), _status_of(meta))
        if self._remembering:
            self._folders[folder] = children
            self._statuses |= {f"{folder}/{name}": own for name, own in children.items()}
        return children

    def _children_of_each(self, folder: str, inner: list[str]) -> Iterator[tuple[str, _Children]]:
        found = map_concurrently(self._children, [os.path.join(folder, each) for each in inner])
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
    return status_from(meta["size"], meta["e_tag"], meta["last_modified"].timestamp())
