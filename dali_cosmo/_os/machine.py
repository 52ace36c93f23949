"""What this Linux machine offers: paths, a private cache folder, free memory and file systems.

This module imports nothing else of ours, so that every layer may use it.
"""

import contextlib
import functools
import gc
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

# The beginnings of their names, so that "nfs4" and "fuse.sshfs" count too.
_REMOTE_FILE_SYSTEMS = (
    "9p", "beegfs", "ceph", "cifs", "dvs", "fuse", "gpfs", "lustre", "nfs", "panfs", "smb", "weka",
)  # fmt: skip
_MEMORY_FILE_SYSTEMS = ("tmpfs", "ramfs", "devtmpfs")
RESERVED_BYTES = 2 * 2**30  # of memory, which caches leave free for the job itself


def absolute_path(path: str | os.PathLike[str]) -> str:
    """Make a path absolute, keeping its symbolic links where that does not change its meaning.

    For the system, "link/.." is the parent of the link's target, while `os.path.abspath` would drop
    both parts. So links are resolved up to the last "..".
    """
    path = os.fspath(path)
    if not path.startswith("/"):
        path = f"{os.getcwd()}/{path}"
    before, dots, after = path.rpartition("/../")
    if dots:
        resolved = os.path.realpath(before + dots).rstrip("/")
        path = f"{resolved}/{after}"
    return os.path.normpath(path)


def make_private_folder(path: Path) -> Path:
    """Make `path` a folder that only this user can enter. Raises OSError if it is another's."""
    path.mkdir(mode=stat.S_IRWXU, parents=True, exist_ok=True)
    status = path.lstat()
    if status.st_uid != os.geteuid() or not stat.S_ISDIR(status.st_mode):
        raise PermissionError(f"{path} is not a folder that belongs to this user")
    if status.st_mode & (stat.S_IRWXG | stat.S_IRWXO):
        path.chmod(stat.S_IRWXU)
    return path


def user_cache(name: str) -> Path | None:
    """The user's cache folder for one kind of thing, or None where it cannot be made."""
    try:
        all_caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        our_caches = make_private_folder(all_caches / "dali_cosmo")
        return make_private_folder(our_caches / name)
    except (OSError, RuntimeError):  # the latter if the user has no home folder
        return None


class _MemoryController(NamedTuple):
    """Where one version of Linux's control groups (cgroups) reports a group's memory."""

    root: Path
    limit_file: str
    usage_file: str
    page_cache_counters: tuple[str, str]  # in the file memory.stat


_CGROUP_V1 = _MemoryController(
    root=Path("/sys/fs/cgroup/memory"),
    limit_file="memory.limit_in_bytes",
    usage_file="memory.usage_in_bytes",
    page_cache_counters=("total_active_file", "total_inactive_file"),
)
_CGROUP_V2 = _MemoryController(
    root=Path("/sys/fs/cgroup"),
    limit_file="memory.max",
    usage_file="memory.current",
    page_cache_counters=("active_file", "inactive_file"),
)


def available_memory() -> int:
    """Bytes that this process can still take, within its batch job's or container's limit."""
    available = _read_counters(Path("/proc/meminfo"))["MemAvailable"] * 1024
    for controller, folder in _control_groups():
        with contextlib.suppress(OSError, ValueError):  # this group has no limit
            available = min(available, _available_in_group(controller, folder))
    return available


def memory_for_caches() -> int:
    """Bytes that caches may still take. Negative if the job itself is short of memory."""
    return available_memory() - RESERVED_BYTES


def memory_domain() -> str:
    """A name that is equal for the processes that share this one's tightest limit on memory."""
    domain = ""
    lowest_limit = _read_counters(Path("/proc/meminfo"))["MemTotal"] * 1024
    for controller, folder in _control_groups():
        with contextlib.suppress(OSError, ValueError):  # this group has no limit
            limit = int((folder / controller.limit_file).read_text())
            if limit <= lowest_limit:  # of equal ones the outermost, which holds the whole job
                domain = str(folder)
                lowest_limit = limit
    return domain


def _control_groups() -> Iterator[tuple[_MemoryController, Path]]:
    """The folders of the groups that may limit this process's memory: its own, and all above."""
    membership = Path("/proc/self/cgroup")
    if not membership.exists():
        return
    for line in membership.read_text().splitlines():
        _, controller_names, group_path = line.split(":", 2)
        if not controller_names:
            controller = _CGROUP_V2
        elif "memory" in controller_names.split(","):
            controller = _CGROUP_V1
        else:
            continue
        innermost = Path(group_path.lstrip("/"))
        for group in (innermost, *innermost.parents):
            yield controller, controller.root / group


def _available_in_group(controller: _MemoryController, folder: Path) -> int:
    limit = int((folder / controller.limit_file).read_text())
    usage = int((folder / controller.usage_file).read_text())
    # The page cache counts as used, but Linux gives it back on demand.
    counters = _read_counters(folder / "memory.stat")
    page_cache = sum(counters.get(name, 0) for name in controller.page_cache_counters)
    return limit - usage + page_cache


def _read_counters(path: Path) -> dict[str, int]:
    """Parse lines such as "MemAvailable: 1024 kB" or "active_file 4096"."""
    counters = {}
    for line in path.read_text().splitlines():
        name, number, *_unit = line.split()
        counters[name.rstrip(":")] = int(number)
    return counters


def is_network_file_system(device: int) -> bool:
    """Whether this `st_dev` is a network or FUSE file system, on which page faults are slow."""
    return _file_system_type(device).startswith(_REMOTE_FILE_SYSTEMS)


def is_memory_file_system(device: int) -> bool:
    """Whether this `st_dev` keeps its files in RAM, where they count against the job's memory."""
    return _file_system_type(device) in _MEMORY_FILE_SYSTEMS


@functools.cache
def _file_system_type(device: int) -> str:
    """Such as "ext4", or "" if no mount has this `st_dev`."""
    device_number = f"{os.major(device)}:{os.minor(device)}"
    # A line is "<id> <parent's id> <major>:<minor> ... - <type> <source> <options>".
    for line in Path("/proc/self/mountinfo").read_text(errors="replace").splitlines():
        mount, _, file_system = line.partition(" - ")
        if mount.split()[2] == device_number:
            return file_system.split()[0]
    return ""


@contextlib.contextmanager
def pause_garbage_collector() -> Iterator[None]:
    """Pause Python's garbage collector.

    A loader's start makes many objects, which would set it walking all the others in vain.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
