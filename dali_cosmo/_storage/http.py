"""One GET through urllib3, whose failures are put in our own words, since URLs hold secrets."""

import functools
import os
import ssl
import urllib.parse
import urllib.request
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from http import HTTPStatus

import urllib3
from urllib3 import exceptions

from dali_cosmo._storage import requests
from dali_cosmo._storage.at_once import MOST_REQUESTS
from dali_cosmo._storage.failures import RequestFailed

Answer = urllib3.BaseHTTPResponse
_WORTH_DRAINING = 2**16  # bytes, to keep the connection


@contextmanager
def get(
    url: str, headers: Mapping[str, str], patience: float, ca_file: str | None = None
) -> Iterator[Answer]:
    """The answer, whose body is still to be read. Redirects are not followed."""
    try:
        parts = urllib.parse.urlsplit(url)
        answer = _pools(parts.scheme, parts.netloc, ca_file).urlopen(
            "GET",
            url,
            headers={"User-Agent": "dali_cosmo", **headers},
            timeout=patience,
            redirect=False,
            retries=False,
            preload_content=False,
            decode_content=False,
        )
        try:
            yield answer
        finally:
            _let_go(answer)
        return
    except (exceptions.HTTPError, ValueError) as error:
        failure = _understood(error)
    raise failure  # outside the handler, since urllib3's error quotes the URL with its query


def failure_of(answer: Answer, if_denied: str) -> OSError:
    phrases = (each.phrase for each in HTTPStatus if each == answer.status)
    try:
        retry_after = urllib3.Retry().get_retry_after(answer) or 0
    except exceptions.InvalidHeader:
        retry_after = 0
    return requests.of_status(" ".join([str(answer.status), *phrases]), if_denied, retry_after)


def forget_connections() -> None:
    _pools.cache_clear()


os.register_at_fork(after_in_child=forget_connections)


@functools.lru_cache(64)
def _pools(scheme: str, server: str, ca_file: str | None) -> urllib3.PoolManager:
    context = None
    if scheme == "https":  # one for all connections, since loading the certificates takes long
        context = ssl.create_default_context()
        if ca_file:
            context.load_verify_locations(ca_file)
    proxies = urllib.request.getproxies()
    proxy = proxies.get(scheme) or proxies.get("all")
    if not proxy or urllib.request.proxy_bypass(server):
        return urllib3.PoolManager(maxsize=MOST_REQUESTS, ssl_context=context)
    address = urllib3.util.parse_url(proxy if "://" in proxy else f"http://{proxy}")
    login = address.auth and urllib.parse.unquote(address.auth)
    return urllib3.ProxyManager(
        address._replace(auth=None).url,
        proxy_headers=urllib3.make_headers(proxy_basic_auth=login),
        maxsize=MOST_REQUESTS,
        ssl_context=context,
    )


def _let_go(answer: Answer) -> None:
    left = getattr(answer, "length_remaining", None)
    if left is not None and left <= _WORTH_DRAINING:
        answer.drain_conn()
    else:
        answer.close()
    answer.release_conn()


def _understood(error: Exception) -> OSError:
    if isinstance(error, ValueError):
        return RequestFailed("has an address that cannot be asked for. Check its URL.")
    if any(isinstance(cause, ssl.SSLCertVerificationError) for cause in error.args):
        return requests.untrusted()
    is_refused = isinstance(error, exceptions.NewConnectionError)
    return requests.no_answer(isinstance(error, exceptions.TimeoutError) and not is_refused)
