"""A web server for a folder, on 127.0.0.1, that can be made to misbehave."""

import contextlib
import email.utils
import http.server
import re
import threading
import time
import urllib.parse
from pathlib import Path


class Web(http.server.ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder, self.url = Path(folder), f"http://127.0.0.1:{self.server_port}"
        self.requests, self.sent, self.waiting, self.most_waiting = [], 0, set(), 0
        self.fault = lambda request: None  # a status, a number of seconds, a file, or a word below
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def handle_error(self, *_):
        """Clients hang up."""

    def close(self):
        self.shutdown(), self.server_close()

    def gets(self):
        """Those for data. One for a first byte only asks for the file's size and version."""
        return [each for each in self.requests if each.startswith("GET") and "=0-0" not in each]


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def log_message(self, *_):
        pass

    def do_GET(self):
        web, fault = self.server, self.server.fault(self)
        web.requests.append(f"{self.command} {self.path}\n{self.headers}")
        if isinstance(fault, float):
            web.waiting.add(self)
            web.most_waiting = max(web.most_waiting, len(web.waiting))
            time.sleep(fault), web.waiting.discard(self)
        path = web.folder / urllib.parse.unquote(self.path.partition("?")[0]).lstrip("/")
        path = fault if isinstance(fault, Path) else path
        if fault == "reset":
            self.close_connection = True
        elif isinstance(fault, dict):  # a whole answer
            self.answer(fault["status"], fault.get("body", b""), **fault.get("headers", {}))
        elif isinstance(fault, tuple):
            self.answer(302, b"", Location=fault[0] + self.path.partition("?")[0])
        elif isinstance(fault, int) or not path.is_file():
            echo = f"{self.path} {self.headers['Authorization']}"
            self.answer(fault if isinstance(fault, int) else 404, echo.encode())
        else:
            self.serve(path, fault)

    do_HEAD = do_GET

    def serve(self, path, fault):
        content, changed = path.read_bytes(), path.stat().st_mtime_ns
        headers = {"ETag": f'"{changed}"', "Last-Modified": email.utils.formatdate(0, usegmt=True)}
        headers = {} if fault == "no versions" else headers
        status, asked = 200, re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
        if asked and int(asked[1]) >= len(content):
            return self.answer(416, b"")
        if asked and fault != "no ranges":
            start, last = int(asked[1]), min(int(asked[2]), len(content) - 1)
            headers["Content-Range"] = f"bytes {start}-{last}/{len(content)}"
            status, content = 200 if fault == "wrong status" else 206, content[start : last + 1]
        self.close_connection = fault == "cut"
        return self.answer(status, content, len(content) // (1 + self.close_connection), **headers)

    def answer(self, status, content, count=None, **headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.server.sent += len(content)
            with contextlib.suppress(OSError):
                self.wfile.write(content[:count])
