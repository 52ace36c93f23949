"""A web server for a folder, on 127.0.0.1, that can be made to misbehave.

A test sets `server.fault` to a function of the request, which returns one of these:

    None             Serve the file properly.
    an int           Answer with that status, and echo the request's secrets as real servers do.
    Reply            Send that answer.
    Delay            Wait, then serve the file.
    a Path           Serve that file instead.
    "reset"          Hang up without an answer.
    "cut"            Hang up after half of the body.
    "no ranges"      Send the whole file, whatever range was asked for.
    "wrong status"   Send the range, but with the status 200.
    "no versions"    Send neither an ETag nor a time.
"""

import contextlib
import dataclasses
import email.utils
import http.server
import re
import threading
import time
import urllib.parse
from pathlib import Path


@dataclasses.dataclass
class Reply:
    status: int
    body: bytes = b""
    headers: dict = dataclasses.field(default_factory=dict)


@dataclasses.dataclass
class Delay:
    seconds: float


def redirect_to(url):
    return Reply(302, headers={"Location": url})


class WebServer(http.server.ThreadingHTTPServer):
    """Serves a folder from a thread, and records what it is asked.

    Attributes:
        requests: The text of each request: its method and path, then its headers.
        bytes_sent: The total size of all the bodies.
        most_delayed_at_once: The most requests that were in a `Delay` at the same time.
    """

    request_queue_size = 256

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder = Path(folder)
        self.host = f"127.0.0.1:{self.server_port}"
        self.url = f"http://{self.host}"
        self.fault = lambda request: None
        self.requests = []
        self.bytes_sent = 0
        self.delayed_requests = set()
        self.most_delayed_at_once = 0
        options = {"poll_interval": 0.01}
        threading.Thread(target=self.serve_forever, kwargs=options, daemon=True).start()

    def handle_error(self, request, client_address):
        """Stay quiet, since clients hang up."""

    def close(self):
        self.shutdown()
        self.server_close()

    def data_requests(self):
        """Return the requests for data. One for byte 0 alone only asks for the file's version."""
        return [text for text in self.requests if text.startswith("GET") and "=0-0" not in text]


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def do_GET(self):
        fault = self.server.fault(self)
        self.server.requests.append(f"{self.command} {self.path}\n{self.headers}")
        if isinstance(fault, Delay):
            self._wait(fault.seconds)
        file = fault if isinstance(fault, Path) else self._requested_file()
        echo = f"{self.path} {self.headers['Authorization']}".encode()
        if fault == "reset":
            self.close_connection = True
        elif isinstance(fault, Reply):
            self._send(fault)
        elif isinstance(fault, int):
            self._send(Reply(fault, echo))
        elif not file.is_file():
            self._send(Reply(404, echo))
        else:
            self._send(self._reply_from_file(file, fault), is_cut=fault == "cut")

    do_HEAD = do_GET

    def _requested_file(self):
        path_without_query = self.path.partition("?")[0]
        return self.server.folder / urllib.parse.unquote(path_without_query).lstrip("/")

    def _wait(self, seconds):
        server = self.server
        server.delayed_requests.add(self)
        server.most_delayed_at_once = max(server.most_delayed_at_once, len(server.delayed_requests))
        time.sleep(seconds)
        server.delayed_requests.discard(self)

    def _reply_from_file(self, file, fault):
        content = file.read_bytes()
        headers = {}
        if fault != "no versions":
            headers["ETag"] = f'"{file.stat().st_mtime_ns}"'
            headers["Last-Modified"] = email.utils.formatdate(0, usegmt=True)
        byte_range = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
        if byte_range is None:
            return Reply(200, content, headers)
        first = int(byte_range[1])
        last = min(int(byte_range[2]), len(content) - 1)
        if first >= len(content):
            return Reply(416)
        if fault == "no ranges":
            return Reply(200, content, headers)
        headers["Content-Range"] = f"bytes {first}-{last}/{len(content)}"
        status = 200 if fault == "wrong status" else 206
        return Reply(status, content[first : last + 1], headers)

    def _send(self, reply, is_cut=False):
        self.send_response(reply.status)
        self.send_header("Content-Length", str(len(reply.body)))
        for name, value in reply.headers.items():
            self.send_header(name, str(value))
        self.end_headers()
        body = reply.body
        if is_cut:
            body = body[: len(body) // 2]
            self.close_connection = True
        if self.command == "GET":
            self.server.bytes_sent += len(reply.body)
            with contextlib.suppress(OSError):
                self.wfile.write(body)
