"""The store of objects in a bucket of S3, Google Cloud Storage or Azure."""

import base64
import dataclasses
import fnmatch
import functools
import glob
import json
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._errors import SpecError
from dali_cosmo._os.threads import map_concurrently, or_raise
from dali_cosmo._spec.schema import StorageKeys
from dali_cosmo._storage.stores import s3_listing
from dali_cosmo._storage.stores.bucket_credentials import Bucket
from dali_cosmo._storage.stores.bucket_requests import StrayKey, request
from dali_cosmo._storage.stores.path import StorePath
from dali_cosmo._storage.stores.remote import (
    ANSWER_CACHE,
    FolderListing,
    RemoteStore,
    make_status,
    stable_hash,
)
from dali_cosmo._storage.stores.store import Status


@dataclasses.dataclass(frozen=True)
class BucketStore(RemoteStore):
    """One bucket. It has no real folders: a folder exists if some key begins with its name."""

    bucket: Bucket

    @property
    def prefix(self) -> str:
        return self.bucket.url

    @property
    def identity(self) -> str:
        return _identify_bucket(self.bucket)

    def is_folder(self, key: str) -> bool:
        if key in ("", "/"):
            return True
        is_known_file = isinstance(ANSWER_CACHE.statuses.get(StorePath(self, key)), Status)
        return not is_known_file and bool(self._list_folder(key))

    def can_list(self, key: str) -> bool:
        return True

    def glob(self, folder: str, pattern: str) -> list[str]:
        """Match the pattern one level at a time, listing all the folders of a level at once."""
        matches = [""]  # of the parts so far, relative to `folder`
        parts = pattern.rstrip("/").split("/")
        for depth, part in enumerate(parts, 1):
            is_last_part = depth == len(parts)
            if part == "**":
                matches = self._add_subfolders(folder, matches)
            elif is_last_part or glob.has_magic(part):
                matches = self._match_children(folder, matches, part, only_folders=not is_last_part)
            else:  # a plain name needs no request: if it is absent, the next listing is empty
                matches = [os.path.join(match, part) for match in matches]
        return matches

    def list_recursively(self, folder: str) -> Mapping[str, Status]:
        def list_recursively(store: Any, object_key: str) -> Any:
            return store.list(object_key or None).collect()

        objects = request(self.bucket, folder.rstrip("/"), list_recursively)
        return {f"/{metadata['path']}": _status_of(metadata) for metadata in objects}

    def status(self, key: str) -> Status:
        if key.endswith("/"):
            names = sorted(self._list_folder(key))
            return Status(size=0, modified=stable_hash(names), changed=0)
        return super().status(key)

    def fetch(self, key: str, start: int, stop: int) -> tuple[Array, Status]:
        def get_range(store: Any, object_key: str) -> tuple[Array, Status]:
            response = store.get(object_key, options={"range": (start, stop)})
            status = _status_of(response.meta)
            return np.frombuffer(response.buffer(), np.uint8), status

        return request(self.bucket, key, get_range)

    def _request_status(self, key: str) -> Status:
        def head(store: Any, object_key: str) -> Status:
            return _status_of(store.head(object_key))

        return request(self.bucket, key, head)

    def _match_children(
        self, root: str, parents: list[str], pattern: str, only_folders: bool
    ) -> list[str]:
        """Return what matches a pattern for one name in each parent. All are relative to `root`."""
        matches = []
        for parent, listing in self._list_folders(root, parents):
            for name in fnmatch.filter(listing, pattern):
                if name.startswith(".") and not pattern.startswith("."):
                    continue  # it is hidden, as for `glob`
                is_folder = listing[name] is None
                if is_folder or not only_folders:
                    matches.append(os.path.join(parent, name))
        return matches

    def _add_subfolders(self, root: str, folders: list[str]) -> list[str]:
        """Return these folders and all below them, except hidden ones and Zarr stores."""
        all_folders = []
        level = folders
        while level:
            all_folders += level
            next_level = []
            for parent, listing in self._list_folders(root, level):
                for name, status in listing.items():
                    if status is None and not name.startswith(".") and not name.endswith(".zarr"):
                        next_level.append(os.path.join(parent, name))
            level = next_level
        return all_folders

    def _list_folders(self, root: str, folders: list[str]) -> list[tuple[str, FolderListing]]:
        """List several folders below `root` at once, and pair each with its listing."""
        keys = [f"{root.rstrip('/')}/{folder}" for folder in folders]
        listings = [or_raise(result) for result in map_concurrently(self._list_folder, keys)]
        return list(zip(folders, listings, strict=True))

    def _list_folder(self, folder: str) -> FolderListing:
        """List one folder. Its files' statuses are cached too, which saves a request for each."""
        folder = folder.rstrip("/")
        if not ANSWER_CACHE.is_active:
            return self._request_listing(folder)
        listing = ANSWER_CACHE.listings.get(StorePath(self, folder))
        if listing is None:
            listing = self._request_listing(folder)
            ANSWER_CACHE.listings[StorePath(self, folder)] = listing
            for name, status in listing.items():
                ANSWER_CACHE.statuses[StorePath(self, f"{folder}/{name}")] = status
        return listing

    def _request_listing(self, folder: str) -> FolderListing:
        def list_one_level(store: Any, object_key: str) -> Any:
            return store.list_with_delimiter(object_key or None)

        try:
            response = request(self.bucket, folder, list_one_level)
        except StrayKey:
            response = s3_listing.list_folder(self.bucket, folder)
            if response is None:
                raise
        listing: FolderListing = {}
        for subfolder in response["common_prefixes"]:
            listing[os.path.basename(subfolder)] = None
        folder_marker = folder.removeprefix("/")  # some tools mark a folder with an empty object
        for metadata in response["objects"]:
            if metadata["path"] != folder_marker:
                listing.setdefault(os.path.basename(metadata["path"]), _status_of(metadata))
        return listing


def parse_bucket_url(url: str, storage: StorageKeys) -> StorePath:
    """Split a user's URL into a key and a store, which has the settings in `storage`."""
    refuse_login(url)
    scheme, name, key = _split_url(url)
    bucket = Bucket(scheme, name, storage.endpoint, storage.region, storage.anonymous)
    return StorePath(_shared_store(bucket), key)


def refuse_login(url: str) -> None:
    """Raise if a URL holds a user's name or password, as only a web server's may."""
    _, host, _ = _split_url(url)
    if "@" in host:
        raise SpecError(f"files: {url} has a login. Put credentials in the provider's variables.")


def _split_url(url: str) -> tuple[str, str, str]:
    """Return a URL's scheme, its host, and the rest with its leading slash."""
    scheme, _, address = url.partition("://")
    host, slash, rest = address.partition("/")
    return scheme, host, slash + rest


@functools.cache
def _shared_store(bucket: Bucket) -> BucketStore:
    """Return one store for each bucket, since a spec may list 100,000 URLs in it."""
    return BucketStore(bucket)


@functools.cache
def _identify_bucket(bucket: Bucket) -> str:
    """Return the bucket's URL, with any settings as JSON in base 32 after its scheme."""
    settings = {"endpoint": bucket.endpoint, "region": bucket.region, "anonymous": bucket.anonymous}
    given_settings = {name: value for name, value in settings.items() if value}
    if not given_settings:
        return bucket.url
    encoded = base64.b32encode(json.dumps(given_settings).encode())
    tag = encoded.decode().rstrip("=").lower()
    return f"{bucket.scheme}+{tag}://{bucket.name}"


def _status_of(metadata: Mapping[str, Any]) -> Status:
    """Make a status of obstore's metadata for an object."""
    return make_status(metadata["size"], metadata["e_tag"], metadata["last_modified"].timestamp())
