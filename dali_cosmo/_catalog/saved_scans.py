"""Scans many files, reusing what an earlier start or another rank found in unchanged ones.

The files are divided into parts, each saved on its own, so that ranks can scan different parts.
"""

import base64
import contextlib
import functools
import gzip
import json
import os
import time
import zlib
from collections.abc import Callable, Generator, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console
from rich.progress import track

from dali_cosmo._arrays import Array
from dali_cosmo._catalog.scan import Match, Request, Scan, scan_file
from dali_cosmo._formats.dimensions import Declaration, Dimension
from dali_cosmo._formats.files import Stamp
from dali_cosmo._formats.filters import Filter
from dali_cosmo._formats.stored_array import Packing, StoredArray
from dali_cosmo._formats.tables import Table
from dali_cosmo._sharing import cache_path, claim, digest, save_atomically, wait_for

_VERSION = 5
_MANY_FILES = 50
_FILES_PER_PART = 128
_SLOW_SECONDS = 1
_SEARCH_PATHS = ("HDF5_VDS_PREFIX", "HDF5_EXTFILE_PREFIX", "HDF5_EXT_PREFIX")


def scan_files(requests: Mapping[str, Request], show_progress: bool) -> dict[str, list[Match]]:
    paths = list(requests)
    # A file stays in its part when others are added, until their number doubles.
    count = 1 << ((len(paths) - 1) // _FILES_PER_PART).bit_length()
    members: dict[int, dict[str, Request]] = {}
    for path in paths:
        members.setdefault(zlib.crc32(os.fsencode(path)) % count, {})[path] = requests[path]
    key = paths[0], requests[paths[0]], count, [os.environ.get(name) for name in _SEARCH_PATHS]
    parts = [_Part(cache_path("catalogues", *key, number), own) for number, own in members.items()]
    missing = [part for part in parts if part.load()]
    steps = _complete(missing, is_always_saved=len(paths) >= _MANY_FILES)
    console, total = Console(stderr=True), sum(len(part.pending) for part in missing)
    is_quiet = not (show_progress and console.is_terminal) or total < _MANY_FILES
    with contextlib.closing(steps):
        for _ in steps if is_quiet else track(steps, "Cataloguing", total, console=console):
            pass
    scans = {path: scan for part in parts for path, scan in part.scans.items()}
    return {path: scans[path].matches for path in paths}


class _Part:
    def __init__(self, store: Path | None, requests: Mapping[str, Request]) -> None:
        self.store, self.pending, self._requests = store, list(requests), requests
        self.scans: dict[str, Scan] = {}

    def load(self) -> list[str]:
        """Take the saved scans of unchanged files, and return the files still to be scanned."""
        saved = _load(self.store) if self.store else {}
        for path in self.pending if saved else ():
            scan = saved.get(self._key(path))
            if scan and all(stamp.is_current() for stamp in scan.stamps):
                self.scans[path] = scan
        self.pending = [path for path in self.pending if path not in self.scans]
        return self.pending

    def complete(self, is_always_saved: bool) -> Iterator[None]:
        """Scan the pending files, yielding once for each to advance the progress bar."""
        yield from [None] * (len(self.pending) - len(self.load()))
        started = time.monotonic()
        try:
            for path in self.pending:
                self.scans[path] = scan_file(path, self._requests[path])
                yield
        finally:  # so that mending one bad file among thousands does not mean starting over
            is_worth_it = is_always_saved or time.monotonic() - started > _SLOW_SECONDS
            if self.store and self.pending and is_worth_it:
                _save(self.store, {self._key(path): scan for path, scan in self.scans.items()})

    def _key(self, path: str) -> str:
        return digest(path, self._requests[path])


def _complete(parts: list[_Part], is_always_saved: bool) -> Generator[None, None, None]:
    taken = []
    for part in parts:
        with claim(part.store) as is_ours:
            if is_ours:
                yield from part.complete(is_always_saved)
            else:
                taken.append(part)
    for part in taken:
        wait_for(part.store)
        yield from part.complete(is_always_saved)


def _save(store: Path, scans: dict[str, Scan]) -> None:
    def encode(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return [value.dtype.str, value.shape, base64.b64encode(value.tobytes()).decode()]
        own = ((name, getattr(value, name), f) for name, f in value.__dataclass_fields__.items())
        return {name: item for name, item, field in own if item is not field.default}

    text = json.dumps({"version": _VERSION, "scans": scans}, default=encode)
    save_atomically(store, lambda file: file.write(gzip.compress(text.encode(), 1)))


def _load(store: Path) -> dict[str, Scan]:
    with contextlib.suppress(OSError, EOFError, zlib.error, ValueError, LookupError, TypeError):
        content = json.loads(gzip.decompress(store.read_bytes()))
        if content["version"] == _VERSION:
            return {
                key: Scan([Stamp(*stamp) for stamp in stamps], [_match(*each) for each in matches])
                for key, (stamps, matches) in content["scans"].items()
            }
    return {}


def _match(path: str, captures: dict[str, str], found: list[Any]) -> Match:
    rebuilt = [_stored_array(each) if isinstance(each, dict) else _table(*each) for each in found]
    return Match(path, captures, rebuilt)


def _table(parts: list[Any], axes: str | None, keys: Any, declared: Any, *rest: bool) -> Table:
    columns = [_array(*part) for part in parts]
    return Table(columns, axes, keys and _array(*keys), declared and _declared(declared), *rest)


def _stored_array(saved: dict[str, Any]) -> StoredArray:
    return StoredArray(
        **saved | {k: _REBUILD[k](item) for k, item in saved.items() if k in _REBUILD}
    )


def _stamps(saved: list[Any]) -> tuple[Stamp, ...]:
    return tuple(Stamp(*stamp) for stamp in saved)


def _packing(saved: list[Any]) -> Packing:
    scale, offset, missing, *rest = saved
    return Packing(scale, offset, tuple(missing), *rest)


def _declared(saved: list[Any]) -> Declaration:
    units, calendar, dimensions = saved
    rebuilt = [_dimension(*each[:-1], *each[-1]) for each in dimensions]
    return Declaration(units, calendar, tuple(rebuilt))


@functools.lru_cache(256)  # most files declare the same
def _dimension(
    name: str, letter: str, sense: int, seam: float | None, words: str, *gaps: int
) -> Dimension:
    return Dimension(name, letter, sense, seam, words, gaps)


def _array(typestr: str, shape: list[int], text: str) -> Array:
    return np.frombuffer(base64.b64decode(text), typestr).reshape(shape)


# JSON has only lists.
_REBUILD: dict[str, Callable[[Any], Any]] = {
    "shape": tuple,
    "chunks": tuple,
    "stamps": _stamps,
    "other_stamps": _stamps,
    "filters": lambda saved: tuple(Filter(code, name, tuple(rest)) for code, name, rest in saved),
    "sources": lambda saved: tuple(map(_stored_array, saved)),
    "chunk_table": lambda saved: _array(*saved),
    "mappings": lambda saved: _array(*saved),
    "packing": _packing,
    "declared": _declared,
}
