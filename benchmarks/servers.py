"""Servers on 127.0.0.1 for the benchmarks and the tests: SeaweedFS's S3 and mount, and a relay."""

import contextlib
import fcntl
import json
import os
import shutil
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.measure import read_io_counts

HOST = "127.0.0.1"
BUCKET = "data"
KEY = "local-key"
SECRET = "local-secret-7f3a"
NOT_INSTALLED = "needs SeaweedFS: micromamba create -p .venv/seaweedfs -c conda-forge seaweedfs"
CANNOT_MOUNT = f"{NOT_INSTALLED}; and FUSE: /dev/fuse, and fusermount3 from the package fuse3"
_SERVICES = "master", "volume", "filer", "s3"
_FILES_PER_UPLOAD = 32
_SECONDS_TO_START = 90


def weed() -> str | None:
    """The path of SeaweedFS's program, if it is installed."""
    in_project = Path(__file__).parents[1] / ".venv/seaweedfs/bin"
    return shutil.which("weed", path=str(in_project)) or shutil.which("weed")


def can_mount() -> bool:
    """Whether this machine has what `mount_seaweed` needs."""
    has_device = os.access("/dev/fuse", os.R_OK | os.W_OK)
    return bool(weed() and shutil.which("fusermount3") and has_device)


def without_clouds() -> dict[str, str]:
    """Variables under which no client looks for the user's credentials, or a metadata service."""
    return {
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_METADATA_ENDPOINT": f"http://{HOST}:9",
        "AWS_EC2_METADATA_DISABLED": "true",
        "NO_PROXY": HOST,
        "no_proxy": HOST,
    }


def find_free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server((HOST, 0))) for _ in range(count)]
        return [server.getsockname()[1] for server in sockets]


class Seaweed:
    """An S3 server with one bucket. Only those with the key may read it."""

    def __init__(self, folder: Path) -> None:
        ports = find_free_ports(2 * len(_SERVICES))
        http_ports = dict(zip(_SERVICES, ports[::2], strict=True))
        grpc_ports = dict(zip(_SERVICES, ports[1::2], strict=True))
        self.port = http_ports["s3"]
        self.endpoint = f"http://{HOST}:{self.port}"
        self.filer = f"{HOST}:{http_ports['filer']}.{grpc_ports['filer']}"
        credentials = [{"accessKey": KEY, "secretKey": SECRET}]
        user = {"name": "user", "credentials": credentials, "actions": ["Admin"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [user]}))
        self._folder = folder
        self._command = [
            str(weed()),
            "server",
            "-s3",
            f"-dir={folder}",
            f"-ip={HOST}",
            "-master.telemetry=false",
            "-s3.port.iceberg=0",
            f"-s3.config={folder}/s3.json",
            "-volume.max=64",
            "-volume.preStopSeconds=0",
            "-master.volumeSizeLimitMB=1024",
            "-master.electionTimeout=1s",
        ]
        for service in _SERVICES:
            self._command.append(f"-{service}.port={http_ports[service]}")
            self._command.append(f"-{service}.port.grpc={grpc_ports[service]}")
        self.start()

    def start(self) -> None:
        import s3fs

        with open(self._folder / "log", "ab") as log:
            self._process = subprocess.Popen(
                self._command, stdout=log, stderr=log, cwd=self._folder
            )
        self.files: Any = s3fs.S3FileSystem(key=KEY, secret=SECRET, endpoint_url=self.endpoint)
        deadline = time.monotonic() + _SECONDS_TO_START
        while not self._serves():
            if time.monotonic() > deadline or self._process.poll() is not None:
                self.stop()
                raise RuntimeError((self._folder / "log").read_text()[-2000:])
            time.sleep(0.2)

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()

    def upload(self, path: Path, key: str) -> str:
        """Copy a file or a folder into the bucket, and give its URL."""
        files = [entry for entry in (path, *path.rglob("*")) if entry.is_file()]
        for start in range(0, len(files), _FILES_PER_UPLOAD):
            contents = {}
            for file in files[start : start + _FILES_PER_UPLOAD]:
                name = os.path.normpath(f"{BUCKET}/{key}/{file.relative_to(path)}")
                contents[name] = file.read_bytes()
            self.files.pipe(contents)
        return f"s3://{BUCKET}/{key}"

    def _serves(self) -> bool:
        """Whether an object can be written and read back. Makes the bucket if need be."""
        with contextlib.suppress(Exception):
            socket.create_connection((HOST, self.port)).close()
            self.files.invalidate_cache()
            if not self.files.exists(BUCKET):
                self.files.mkdir(BUCKET)
            self.files.pipe(f"{BUCKET}/ready", b"yes")
            return bool(self.files.cat(f"{BUCKET}/ready") == b"yes")
        return False


class Mount(NamedTuple):
    """A mounted network file system, and the process that serves the kernel's requests."""

    path: Path
    process: int

    def count_bytes(self) -> int:
        """About the bytes that have come from the server. Reads of cached pages add nothing."""
        return read_io_counts(self.process)["wchar"]


@contextlib.contextmanager
def mount_seaweed(folder: Path) -> Iterator[Mount]:
    """Start SeaweedFS in an empty folder, and mount it there through FUSE.

    The client keeps no chunks, but the kernel has its page cache: see `drop_from_page_cache`.
    """
    folder = folder.resolve()
    path = folder / "mount"
    path.mkdir()
    with contextlib.ExitStack() as stack:
        server = Seaweed(folder)
        stack.callback(server.stop)
        command = [
            str(weed()),
            "mount",
            f"-filer={server.filer}",
            f"-dir={path}",
            f"-cacheDir={folder}",
            "-cacheCapacityMB=0",
            "-allowOthers=false",
            "-localSocket=mount.sock",  # relative, since a socket's path must be short
        ]
        log = stack.enter_context(open(folder / "mount.log", "wb"))
        client = subprocess.Popen(command, stdout=log, stderr=log, cwd=folder)
        stack.callback(_unmount, path, client)
        deadline = time.monotonic() + _SECONDS_TO_START
        while not (_is_mounted(path) and _takes_writes(path)):
            if time.monotonic() > deadline or client.poll() is not None:
                raise RuntimeError((folder / "mount.log").read_text()[-2000:])
            time.sleep(0.1)
        yield Mount(path, client.pid)


def _is_mounted(path: Path) -> bool:
    """Unlike `os.path.ismount`, this also counts a mount whose client has ended."""
    try:
        return path.stat().st_dev != path.parent.stat().st_dev
    except OSError:
        return True


def _takes_writes(path: Path) -> bool:
    """A new server makes its volumes only after 15 s, and until then large writes fail."""
    trial = path / "ready"
    with contextlib.suppress(OSError):
        trial.write_bytes(b"yes")
        trial.unlink()
        return True
    return False


def _unmount(path: Path, client: subprocess.Popen[bytes]) -> None:
    """End the client, and detach the mount, even if some of its files are still open."""
    client.kill()
    client.wait()
    if _is_mounted(path):
        subprocess.run(["fusermount3", "-u", "-z", path], check=True)


class Relay:
    """Passes connections on to a port, after a delay for each request. It records the requests."""

    def __init__(self, port: int, seconds: float = 0) -> None:
        self._port = port
        self._seconds = seconds
        self.requests: list[str] = []
        self._server = socket.create_server((HOST, 0), backlog=512)
        self.endpoint = f"http://{HOST}:{self._server.getsockname()[1]}"
        _in_a_thread(self._accept)

    def close(self) -> None:
        self._server.shutdown(socket.SHUT_RDWR)
        self._server.close()

    def _accept(self) -> None:
        while True:
            client, _ = self._server.accept()
            _in_a_thread(self._forward_requests, client)

    def _forward_requests(self, client: socket.socket) -> None:
        with client, socket.create_connection((HOST, self._port)) as server:
            for connection in (client, server):
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            answering = _in_a_thread(self._forward_answers, server, client)
            with contextlib.suppress(OSError):
                while request := client.recv(2**16):
                    self.requests.append(request.decode("latin-1"))
                    time.sleep(self._seconds)
                    server.sendall(request)
            with contextlib.suppress(OSError):
                server.shutdown(socket.SHUT_RDWR)
            answering.join()

    def _forward_answers(self, server: socket.socket, client: socket.socket) -> None:
        """Splice through a pipe, which copies nothing, since these cores are being timed."""
        read_end, write_end = os.pipe()
        try:
            fcntl.fcntl(write_end, fcntl.F_SETPIPE_SZ, 2**18)
            while size := os.splice(server.fileno(), write_end, 2**18):
                while size:
                    size -= os.splice(read_end, client.fileno(), size)
        finally:
            os.close(read_end)
            os.close(write_end)
            client.shutdown(socket.SHUT_RDWR)


def _in_a_thread(function: Callable[..., None], *arguments: object) -> threading.Thread:
    def run() -> None:
        with contextlib.suppress(OSError):  # the other end has hung up
            function(*arguments)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    return thread
