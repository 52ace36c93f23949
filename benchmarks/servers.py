"""Servers on 127.0.0.1 for the benchmarks and the tests: SeaweedFS's S3, and a relay before it."""

import contextlib
import fcntl
import json
import os
import shutil
import socket
import subprocess
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

HOST, BUCKET = "127.0.0.1", "data"
KEY, SECRET = "local-key", "local-secret-7f3a"
NOT_INSTALLED = "needs SeaweedFS: micromamba create -p .venv/seaweedfs -c conda-forge seaweedfs"
_SERVICES = "master", "volume", "filer", "s3"


def weed() -> str | None:
    return shutil.which(
        "weed", path=str(Path(__file__).parents[1] / ".venv/seaweedfs/bin")
    ) or shutil.which("weed")


def without_clouds() -> dict[str, str]:
    """Variables under which no client looks for the user's credentials, or a metadata service."""
    return {
        **dict.fromkeys(["AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"], os.devnull),
        **{"AWS_METADATA_ENDPOINT": f"http://{HOST}:9", "AWS_EC2_METADATA_DISABLED": "true"},
        **dict.fromkeys(["NO_PROXY", "no_proxy"], HOST),
    }


class Seaweed:
    """An S3 server with one bucket. Only those with the key may read it."""

    def __init__(self, folder: Path) -> None:
        with contextlib.ExitStack() as held:
            sockets = [held.enter_context(socket.create_server((HOST, 0))) for _ in range(8)]
            ports = [each.getsockname()[1] for each in sockets]
        self.port, self.endpoint = ports[3], f"http://{HOST}:{ports[3]}"
        credentials = [{"accessKey": KEY, "secretKey": SECRET}]
        user = {"name": "user", "credentials": credentials, "actions": ["Admin"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [user]}))
        self._folder, self._command = folder, [str(weed()), "server", "-s3", f"-dir={folder}"]
        self._command += [f"-ip={HOST}", "-master.telemetry=false", "-s3.port.iceberg=0"]
        self._command += [
            f"-s3.config={folder}/s3.json",
            "-volume.max=64",
            "-volume.preStopSeconds=0",
        ]
        self._command += ["-master.volumeSizeLimitMB=1024", "-master.electionTimeout=1s"]
        for name, port, other in zip(_SERVICES, ports, ports[4:], strict=False):
            self._command += [f"-{name}.port={port}", f"-{name}.port.grpc={other}"]
        self.start()

    def start(self) -> None:
        import s3fs

        with open(self._folder / "log", "ab") as log:
            self._process = subprocess.Popen(
                self._command, stdout=log, stderr=log, cwd=self._folder
            )
        self.files: Any = s3fs.S3FileSystem(key=KEY, secret=SECRET, endpoint_url=self.endpoint)
        deadline = time.monotonic() + 90
        while not self._serves():
            if time.monotonic() > deadline or self._process.poll() is not None:
                self.stop()
                raise RuntimeError((self._folder / "log").read_text()[-2000:])
            time.sleep(0.2)

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()

    def upload(self, path: Path, key: str) -> str:
        """A file or a folder. Gives its URL."""
        files = [each for each in (path, *path.rglob("*")) if each.is_file()]
        keys = [os.path.normpath(f"{BUCKET}/{key}/{each.relative_to(path)}") for each in files]
        for start in range(0, len(files), 32):
            self.files.pipe(
                {keys[n]: files[n].read_bytes() for n in range(len(files))[start:][:32]}
            )
        return f"s3://{BUCKET}/{key}"

    def _serves(self) -> bool:
        with contextlib.suppress(Exception):
            socket.create_connection((HOST, self.port)).close()
            self.files.invalidate_cache()
            if not self.files.exists(BUCKET):
                self.files.mkdir(BUCKET)
            self.files.pipe(f"{BUCKET}/ready", b"yes")
            return bool(self.files.cat(f"{BUCKET}/ready") == b"yes")
        return False


class Relay:
    """Passes connections on to a port, after a delay for each request. It keeps their heads."""

    def __init__(self, port: int, seconds: float = 0) -> None:
        self._port, self._seconds, self.requests = port, seconds, list[str]()
        self._server = socket.create_server((HOST, 0), backlog=512)
        self.endpoint = f"http://{HOST}:{self._server.getsockname()[1]}"
        _in_a_thread(self._accept)

    def close(self) -> None:
        self._server.shutdown(socket.SHUT_RDWR)
        self._server.close()

    def _accept(self) -> None:
        while True:
            client, _ = self._server.accept()
            _in_a_thread(self._ask, client)

    def _ask(self, client: socket.socket) -> None:
        with client, socket.create_connection((HOST, self._port)) as server:
            for each in (client, server):
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            answering = _in_a_thread(self._answer, server, client)
            with contextlib.suppress(OSError):
                while request := client.recv(2**16):
                    self.requests.append(request.decode("latin-1"))
                    time.sleep(self._seconds)
                    server.sendall(request)
            with contextlib.suppress(OSError):
                server.shutdown(socket.SHUT_RDWR)
            answering.join()

    def _answer(self, server: socket.socket, client: socket.socket) -> None:
        """Through a pipe, which copies nothing, since the cores are those that are timed."""
        out, into = os.pipe()
        try:
            fcntl.fcntl(into, fcntl.F_SETPIPE_SZ, 2**18)
            while size := os.splice(server.fileno(), into, 2**18):
                while size:
                    size -= os.splice(out, client.fileno(), size)
        finally:
            os.close(out), os.close(into)
            client.shutdown(socket.SHUT_RDWR)


def _in_a_thread(function: Callable[..., None], *arguments: object) -> threading.Thread:
    def run() -> None:
        with contextlib.suppress(OSError):  # the other end has hung up
            function(*arguments)

    (thread := threading.Thread(target=run, daemon=True)).start()
    return thread
