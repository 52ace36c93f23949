"""What this Linux machine offers: memory, file systems and a private place for caches."""

import contextlib
import functools
import gc
import os
import stat
from collections.abc import Iterator
from pathlib import Path

_REMOTE_FILE_SYSTEMS = (
    "9p", "beegfs", "ceph", "cifs", "dvs", "fuse", "gpfs", "lustre", "nfs", "panfs", "smb", "weka",
)  # fmt: skip
_RESERVE = 2 * 2**30  # left free for the job itself


def absolute(path: str | os.PathLike[str]) -> str:
    """Like `os.path.abspath`, but "link/.." is the parent of the link's target, as for the OS."""
    path = os.fspath(path)
    before, up, after = (path if path[:1] == "/" else f"{os.getcwd()}/{path}").rpartition("/../")
    return os.path.normpath(f"{os.path.realpath(before + up).rstrip('/')}/{after}" if up else after)


def private_folder(path: Path) -> Path:
    """Make `path` a folder that only this user can enter; raise OSError if it is another's."""
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    found = path.lstat()
    if found.st_uid != os.geteuid() or not stat.S_ISDIR(found.st_mode):
        raise PermissionError(f"{path} is not a folder that belongs to this user")
    if found.st_mode & 0o077:
        path.chmod(0o700)
    return path


def user_cache(name: str) -> Path | None:
    """The user's cache folder for one kind of thing, or None where it cannot be made."""
    try:
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        return private_folder(private_folder(home / "dali_cosmo") / name)
    except (OSError, RuntimeError):
        return None


def available_memory() -> int:
    """Bytes that this process can still take, within its batch job's or container's limit."""
    system = _counters(Path("/proc/meminfo"))["MemAvailable"] * 1024
    return min([system, *_room_in_control_groups()])


def memory_for_caches() -> int:
    return available_memory() - _RESERVE


def _room_in_control_groups() -> Iterator[int]:
    root = Path("/sys/fs/cgroup")
    membership = Path("/proc/self/cgroup")
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, group = line.split(":", 2)
        if not controllers:
            top, limit, usage, prefix = root, "memory.max", "memory.current", ""
        elif "memory" in controllers.split(","):
            top, prefix = root / "memory", "total_"
            limit, usage = "memory.limit_in_bytes", "memory.usage_in_bytes"
        else:
            continue
        inner = Path(group.lstrip("/"))
        for folder in (top / level for level in (inner, *inner.parents)):
            try:
                room = int((folder / limit).read_text()) - int((folder / usage).read_text())
                counters = _counters(folder / "memory.stat")
            except (OSError, ValueError):  # no limit at this level
                continue
            page_cache = (f"{prefix}active_file", f"{prefix}inactive_file")
            yield room + sum(counters.get(name, 0) for name in page_cache)


def _counters(path: Path) -> dict[str, int]:
    rows = (line.split() for line in path.read_text().splitlines())
    return {row[0].rstrip(":"): int(row[1]) for row in rows}


def is_remote(device: int) -> bool:
    """Whether this `st_dev` is a network or FUSE file system, on which page faults are slow."""
    return _file_system(device).startswith(_REMOTE_FILE_SYSTEMS)


def is_in_memory(device: int) -> bool:
    """Whether this `st_dev` keeps its files in RAM, where they count against the job's memory."""
    return _file_system(device) in ("tmpfs", "ramfs", "devtmpfs")


@functools.cache
def _file_system(device: int) -> str:
    number = f"{os.major(device)}:{os.minor(device)}"
    for line in Path("/proc/self/mountinfo").read_text(errors="replace").splitlines():
        if line.split()[2] == number:
            return line.split(" - ", 1)[1].split()[0]
    return ""


@contextlib.contextmanager
def without_collecting() -> Iterator[None]:
    """For a start, whose many new objects would make Python's collector walk all others in vain."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
