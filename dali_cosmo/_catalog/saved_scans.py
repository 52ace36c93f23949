"""Scans many files, reusing what an earlier start found in those that have not changed."""

import base64
import contextlib
import dataclasses
import gzip
import json
import time
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console
from rich.progress import track

from dali_cosmo._arrays import Array
from dali_cosmo._catalog.scan import Group, Request, Scan, scan_file
from dali_cosmo._formats.files import Stamp
from dali_cosmo._formats.filters import Filter
from dali_cosmo._formats.saved import cache_path, save_atomically
from dali_cosmo._formats.stored_array import StoredArray

_VERSION = 2
_MANY_FILES = 50
_SLOW_SECONDS = 5


def scan_files(paths: list[str], request: Request, show_progress: bool) -> list[list[Group]]:
    """The groups of each file."""
    store = cache_path("catalogues", paths[0], request)
    saved = _load(store) if store else {}
    scans = {path: saved[path] for path in paths if path in saved and _is_current(saved[path])}
    pending = [path for path in paths if path not in scans]
    started = time.monotonic()
    console = Console(stderr=True)
    is_quiet = not (show_progress and console.is_terminal) or len(pending) < _MANY_FILES
    try:
        for path in pending if is_quiet else track(pending, "Cataloguing", console=console):
            scans[path] = scan_file(path, request)
    finally:  # so that mending one bad file among thousands does not mean starting over
        is_worth_it = len(paths) >= _MANY_FILES or time.monotonic() - started > _SLOW_SECONDS
        if store and pending and is_worth_it:
            _save(store, scans)
    return [scans[path].groups for path in paths]


def _is_current(scan: Scan) -> bool:
    return all(stamp.is_current() for stamp in scan.stamps)


def _save(store: Path, scans: dict[str, Scan]) -> None:
    def encode(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return [value.dtype.str, value.shape, base64.b64encode(value.tobytes()).decode()]
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}

    text = json.dumps({"version": _VERSION, "scans": scans}, default=encode)
    save_atomically(store, lambda file: file.write(gzip.compress(text.encode(), 1)))


def _load(store: Path) -> dict[str, Scan]:
    with contextlib.suppress(OSError, EOFError, zlib.error, ValueError, LookupError, TypeError):
        content = json.loads(gzip.decompress(store.read_bytes()))
        if content["version"] == _VERSION:
            return {
                path: Scan([Stamp(*stamp) for stamp in stamps], [_group(each) for each in groups])
                for path, (stamps, groups) in content["scans"].items()
            }
    return {}


def _group(saved: dict[str, Any]) -> Group:
    return Group(
        saved["path"],
        {name: list(map(_stored_array, parts)) for name, parts in saved["fields"].items()},
        {
            name: [(source, _array(*values)) for source, values in parts]
            for name, parts in saved["labels"].items()
        },
    )


def _stored_array(saved: dict[str, Any]) -> StoredArray:
    rebuilt: dict[str, Any] = {
        "shape": tuple(saved["shape"]),
        "chunks": tuple(saved["chunks"]),
        "filters": tuple(Filter(code, name, tuple(rest)) for code, name, rest in saved["filters"]),
        "sources": tuple(map(_stored_array, saved["sources"])),
    }
    for key in ("stamps", "other_stamps"):
        rebuilt[key] = tuple(Stamp(*stamp) for stamp in saved[key])
    for key in ("chunk_table", "mappings"):
        rebuilt[key] = saved[key] and _array(*saved[key])
    return StoredArray(**{**saved, **rebuilt})


def _array(typestr: str, shape: list[int], text: str) -> Array:
    return np.frombuffer(base64.b64decode(text), typestr).reshape(shape)
