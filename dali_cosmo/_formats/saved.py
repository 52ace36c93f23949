"""Small caches in the user's cache folder. Losing one only costs time."""

import contextlib
import hashlib
import json
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import IO

from dali_cosmo._machine import user_cache


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


def cache_path(kind: str, *key: object) -> Path | None:
    folder = user_cache(kind)
    return folder and folder / digest(*key)


def save_atomically(path: Path, write: Callable[[IO[bytes]], object]) -> None:
    with contextlib.suppress(OSError):  # a full disk, or a quota
        descriptor, partial = tempfile.mkstemp(dir=path.parent, suffix=".part")
        try:
            with open(descriptor, "wb") as file:
                write(file)
            os.replace(partial, path)
        finally:
            Path(partial).unlink(missing_ok=True)
