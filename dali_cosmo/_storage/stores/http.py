"""One GET, on a connection that is kept for the next.

It uses the standard library alone. urllib3 would log each URL with its signature, and respell it.
"""

import base64
import collections
import contextlib
import email.utils
import functools
import http.client
import os
import ssl
import time
import urllib.parse
import urllib.request
from collections.abc import Iterator, Mapping

from dali_cosmo._storage.failures import RequestFailed
from dali_cosmo._storage.stores import requests

Answer = http.client.HTTPResponse
_WORTH_DRAINING = 2**16  # bytes, to keep the connection
_PRINTABLE = "".join(map(chr, range(33, 127)))


@contextlib.contextmanager
def get(
    url: str, headers: Mapping[str, str], patience: float, ca_file: str | None = None
) -> Iterator[Answer]:
    """The answer, whose body is still to be read. Redirects are not followed."""
    connection = None
    try:
        parts = urllib.parse.urlsplit(url)
        server = _server(parts.scheme, parts.netloc.rpartition("@")[2], ca_file)
        target = (parts.path or "/") + f"?{parts.query}" * bool(parts.query)
        connection, answer = server.ask(urllib.parse.quote(target, _PRINTABLE), headers, patience)
        with answer:
            yield answer
            if answer.length is not None and answer.length <= _WORTH_DRAINING:
                answer.read()
                server.idle.append(connection)
                connection = None
        return
    except (RequestFailed, FileNotFoundError):
        raise
    except (OSError, http.client.HTTPException, ValueError) as error:
        failure = _understood(error)
    finally:
        if connection:
            connection.close()
    raise failure  # outside the handler, since an error may quote the URL with its query


def failure_of(answer: Answer, if_denied: str) -> OSError:
    status = f"{answer.status} {http.client.responses.get(answer.status, '')}".strip()
    asked = answer.headers.get("Retry-After", "").strip()
    if asked.isdecimal():
        return requests.of_status(status, if_denied, float(asked))
    return requests.of_status(status, if_denied, max(0, seconds_of(asked) - time.time()))


def seconds_of(date: str) -> float:
    """The time that a header gives, or 0."""
    parsed = email.utils.parsedate_tz(date)
    return email.utils.mktime_tz(parsed) if parsed else 0


def basic(login: str) -> str:
    """The header's value for the `user:password` of a URL."""
    return f"Basic {base64.b64encode(urllib.parse.unquote_to_bytes(login)).decode()}"


class _Server:
    """Its connections, through the environment's proxy if there is one. Thread-safe."""

    def __init__(self, scheme: str, address: str, ca_file: str | None) -> None:
        self.idle: collections.deque[http.client.HTTPConnection] = collections.deque()
        self._address = address
        self._tls = ssl.create_default_context() if scheme == "https" else None
        if self._tls and ca_file:
            self._tls.load_verify_locations(ca_file)
        proxies = urllib.request.getproxies()
        proxy = proxies.get(scheme) or proxies.get("all") or ""
        proxy = "" if urllib.request.proxy_bypass(address) else proxy
        login, _, self._proxy = proxy.rpartition("://")[2].rstrip("/").rpartition("@")
        self._for_proxy = {"Proxy-Authorization": basic(login)} if login else {}

    def ask(
        self, target: str, headers: Mapping[str, str], patience: float
    ) -> tuple[http.client.HTTPConnection, Answer]:
        headers = {"User-Agent": "dali_cosmo", **headers}
        if self._proxy and not self._tls:
            target = f"http://{self._address}{target}"
            headers |= self._for_proxy
        while True:
            try:
                connection, is_new = self.idle.pop(), False
            except IndexError:
                connection, is_new = self._connection(), True
            try:
                connection.timeout = patience
                if connection.sock:
                    connection.sock.settimeout(patience)
                connection.request("GET", target, headers=headers)
                return connection, connection.getresponse()
            except BaseException as error:
                connection.close()
                was_closed_meanwhile = isinstance(error, ConnectionError | ssl.SSLEOFError)
                if is_new or not was_closed_meanwhile:
                    raise

    def _connection(self) -> http.client.HTTPConnection:
        if not self._tls:
            return http.client.HTTPConnection(self._proxy or self._address)
        connection = http.client.HTTPSConnection(self._proxy or self._address, context=self._tls)
        if self._proxy:
            connection.set_tunnel(self._address, headers=self._for_proxy)
        return connection

    def __del__(self) -> None:
        for connection in self.idle:
            connection.close()


_server = functools.lru_cache(64)(_Server)
forget_connections = _server.cache_clear
os.register_at_fork(after_in_child=forget_connections)


def _understood(error: Exception) -> OSError:
    if isinstance(error, ssl.SSLCertVerificationError):
        return requests.untrusted()
    if isinstance(error, ValueError | http.client.InvalidURL):
        return RequestFailed("has an address that cannot be asked for. Check its URL.")
    return requests.no_answer(isinstance(error, TimeoutError))
