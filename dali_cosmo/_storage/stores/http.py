"""Makes one HTTP GET request, on a connection that is kept for the next.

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
from dali_cosmo._storage.stores import request_errors

Response = http.client.HTTPResponse

# Reading up to this many unwanted bytes of a response costs less than a new connection.
_MOST_BYTES_DRAINED = 2**16
_MOST_POOLS = 64
_PRINTABLE_ASCII = "".join(chr(code) for code in range(ord("!"), ord("~") + 1))


@contextlib.contextmanager
def get(
    url: str, headers: Mapping[str, str], timeout: float, ca_file: str | None = None
) -> Iterator[Response]:
    """Send a GET, and yield the response with its body still unread. Redirects are not followed.

    `timeout` is the seconds for which the server may be silent. A failure of the connection is
    raised as a RequestFailed, also if it happens while the caller reads the body.
    """
    connection = None
    try:
        parts = urllib.parse.urlsplit(url)
        host_without_login = parts.netloc.rpartition("@")[2]
        pool = _get_pool(parts.scheme, host_without_login, ca_file)
        connection, response = pool.send(_request_target(parts), headers, timeout)
        with response:
            yield response
            if response.length is not None and response.length <= _MOST_BYTES_DRAINED:
                response.read()
                pool.put_back(connection)
                connection = None
        return
    except (RequestFailed, FileNotFoundError):
        raise
    except (OSError, http.client.HTTPException, ValueError) as error:
        failure = _translate_error(error)
    finally:
        if connection:
            connection.close()
    # Outside the handler, so as not to chain the original error, which may quote the URL's query.
    raise failure


def error_for_response(response: Response, advice_if_denied: str) -> OSError:
    """Make the error for a response whose status is not the one that was wanted."""
    reason = http.client.responses.get(response.status, "")
    status = f"{response.status} {reason}".strip()
    retry_after = response.headers.get("Retry-After", "").strip()  # either seconds or a date
    if retry_after.isdecimal():
        pause = float(retry_after)
    else:
        pause = max(0, parse_date(retry_after) - time.time())
    return request_errors.for_http_status(status, advice_if_denied, pause)


def parse_date(header: str) -> float:
    """Return the Unix time of a header's date, or 0 if it is not a date."""
    parsed = email.utils.parsedate_tz(header)
    if parsed is None:
        return 0
    return email.utils.mktime_tz(parsed)


def basic_authorization(login: str) -> str:
    """Return the value of an Authorization header for the `user:password` of a URL."""
    encoded = base64.b64encode(urllib.parse.unquote_to_bytes(login))
    return f"Basic {encoded.decode()}"


class _ConnectionPool:
    """The connections to one server, through the environment's proxy if it has one. Thread-safe."""

    def __init__(self, scheme: str, host: str, ca_file: str | None) -> None:
        self._idle: collections.deque[http.client.HTTPConnection] = collections.deque()
        self._host = host
        self._tls: ssl.SSLContext | None = None
        if scheme == "https":
            self._tls = ssl.create_default_context()
            if ca_file:
                self._tls.load_verify_locations(ca_file)
        proxy_login, self._proxy_host = _find_proxy(scheme, host)
        self._proxy_headers = {}
        if proxy_login:
            self._proxy_headers["Proxy-Authorization"] = basic_authorization(proxy_login)

    def send(
        self, target: str, headers: Mapping[str, str], timeout: float
    ) -> tuple[http.client.HTTPConnection, Response]:
        """Send a GET. The caller must close the connection, or `put_back` it."""
        headers = {"User-Agent": "dali_cosmo", **headers}
        if self._proxy_host and not self._tls:  # with TLS, the proxy only provides a tunnel
            target = f"http://{self._host}{target}"
            headers |= self._proxy_headers
        while True:
            try:
                connection = self._idle.pop()
                is_reused = True
            except IndexError:
                connection = self._new_connection()
                is_reused = False
            try:
                connection.timeout = timeout
                if connection.sock:
                    connection.sock.settimeout(timeout)
                connection.request("GET", target, headers=headers)
                return connection, connection.getresponse()
            except BaseException as error:
                connection.close()
                has_hung_up = isinstance(error, ConnectionError | ssl.SSLEOFError)
                was_closed_while_idle = is_reused and has_hung_up
                if not was_closed_while_idle:
                    raise

    def put_back(self, connection: http.client.HTTPConnection) -> None:
        """Keep a connection for the next request. Its response must have been read to the end."""
        self._idle.append(connection)

    def _new_connection(self) -> http.client.HTTPConnection:
        peer = self._proxy_host or self._host
        if not self._tls:
            return http.client.HTTPConnection(peer)
        connection = http.client.HTTPSConnection(peer, context=self._tls)
        if self._proxy_host:
            connection.set_tunnel(self._host, headers=self._proxy_headers)
        return connection

    def __del__(self) -> None:
        for connection in self._idle:
            connection.close()


_get_pool = functools.lru_cache(_MOST_POOLS)(_ConnectionPool)


def forget_connections() -> None:
    """Drop all connections, so that the next request reads proxies and certificates again."""
    _get_pool.cache_clear()


os.register_at_fork(after_in_child=forget_connections)  # a child must not share these sockets


def _find_proxy(scheme: str, host: str) -> tuple[str, str]:
    """Return the login and the host of the environment's proxy for a server. Each may be empty."""
    if urllib.request.proxy_bypass(host):
        return "", ""
    proxies = urllib.request.getproxies()
    proxy_url = proxies.get(scheme) or proxies.get("all") or ""
    login_and_host = proxy_url.rpartition("://")[2].rstrip("/")
    login, _, proxy_host = login_and_host.rpartition("@")
    return login, proxy_host


def _request_target(url: urllib.parse.SplitResult) -> str:
    """Return a URL's path and query, with only those characters escaped that HTTP cannot carry."""
    target = url.path or "/"
    if url.query:
        target += f"?{url.query}"
    return urllib.parse.quote(target, safe=_PRINTABLE_ASCII)


def _translate_error(error: Exception) -> OSError:
    if isinstance(error, ssl.SSLCertVerificationError):
        return request_errors.untrusted_certificate()
    if isinstance(error, ValueError | http.client.InvalidURL):
        return RequestFailed("has an address that cannot be asked for. Check its URL.")
    if isinstance(error, TimeoutError):
        return request_errors.timed_out()
    return request_errors.connection_failed()
