"""Makes requests to a bucket through obstore, and translates obstore's errors into ours."""

import functools
import os
import re
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from dali_cosmo._errors import SpecError, missing_extra_error
from dali_cosmo._storage.failures import Denied, RequestFailed
from dali_cosmo._storage.stores import request_errors
from dali_cosmo._storage.stores.backoff import request_with_backoff
from dali_cosmo._storage.stores.bucket_credentials import Access, Bucket, choose_access
from dali_cosmo._storage.stores.request_errors import Transient

Result = TypeVar("Result")

_MOST_CLIENTS = 256
_NO_TIME_LIMIT = timedelta(days=1)

# obstore tells most causes apart only in the text of its errors.
_HTTP_STATUS = re.compile(r"status code: (\d{3}[A-Za-z ]*)")
_PATH_OR_URL = re.compile(r'path: ".*"|\S*/\S*')
_TIMEOUT = re.compile(r"timed? ?out", re.I)
_NO_RANGES = re.compile(
    r"non-partial response|Content-Range|Requested \d+\.\.\d+, got|ranges? not sup", re.I
)
_NO_CREDENTIALS = re.compile(
    r"/latest/api/token|/metadata/identity|computeMetadata|token request", re.I
)

# obstore's threads start once, and do not survive a fork.
_process_that_started_obstore: int | None = None


class StrayKey(RequestFailed):
    """obstore refuses to list a folder, because a key in it is no path, as runs//log.txt is not."""


class _Client(NamedTuple):
    """obstore's store for a bucket, and the access that it was made with."""

    obstore: Any
    access: Access


def request(bucket: Bucket, key: str, operation: Callable[[Any, str], Result]) -> Result:
    """Run an operation on a key of a bucket, and repeat it after transient errors.

    `operation` is given obstore's store, and the key as obstore spells it: without the first slash.
    For a range of bytes it is `get_range`, in `BucketStore.fetch`.
    """

    def attempt(timeout: float) -> Result:
        client = None
        try:
            client = _get_client(bucket, timeout)
            return operation(client.obstore, key.removeprefix("/"))
        except SpecError:
            raise
        except Exception as error:
            if client is None:
                failure = _translate_setup_error(error)
            else:
                failure = _translate_error(error, client.access.advice_if_denied)
        if client and isinstance(failure, RequestFailed) and _is_outdated(client, bucket):
            forget_clients()
            return attempt(timeout)
        # Outside the handler, so as not to chain obstore's error, which may quote a token.
        raise failure

    return request_with_backoff(bucket.name, bucket.url + key, attempt)


def forget_clients() -> None:
    """Drop all clients, so that the next request reads the environment again."""
    _make_client.cache_clear()


def _get_client(bucket: Bucket, timeout: float) -> _Client:
    """Return the bucket's cached client, unless obstore cannot work in this process."""
    global _process_that_started_obstore
    if _process_that_started_obstore not in (None, os.getpid()):
        raise SpecError(
            "This process was forked after its parent had read from a bucket, and obstore would "
            'hang in it. Spawn it instead, as with `multiprocessing_context="spawn"` for a '
            "DataLoader."
        )
    _process_that_started_obstore = os.getpid()
    return _make_client(bucket, timeout)


@functools.lru_cache(_MOST_CLIENTS)
def _make_client(bucket: Bucket, timeout: float) -> _Client:
    """Make a client that gives up once the server has been silent for `timeout` seconds."""
    try:
        from obstore import store as obstore_stores
    except ImportError as error:
        raise missing_extra_error(f"Reading from {bucket.scheme}://", "obstore", error) from None

    access = choose_access(bucket)
    config = dict(access.settings)
    endpoint = config.get("endpoint") or config.get("base_url") or ""
    client_options: Any = {
        "connect_timeout": timedelta(seconds=timeout),
        "read_timeout": timedelta(seconds=timeout),
        "timeout": _NO_TIME_LIMIT,  # for a whole request, which may be long
        "allow_http": endpoint.startswith("http:"),
    }
    ca_bundle = config.pop("ca_bundle", None)
    if ca_bundle:
        client_options["root_certificate"] = Path(ca_bundle).read_bytes()
    if bucket.scheme == "s3" and endpoint:
        # Otherwise obstore would prefer AWS_ENDPOINT_URL_S3 to the spec's endpoint.
        config["aws_endpoint_url_s3"] = endpoint
    if bucket.scheme == "gs" and config.get("skip_signature"):
        # It is never sent, but keeps obstore from reading credentials of a kind that it refuses.
        config["bearer_token"] = "unused"

    store_classes: dict[str, Any] = {
        "s3": obstore_stores.S3Store,
        "gs": obstore_stores.GCSStore,
        "az": obstore_stores.AzureStore,
    }
    store = store_classes[bucket.scheme](
        bucket.name,
        client_options=client_options,
        retry_config={"max_retries": 0},  # `request_with_backoff` retries
        **config,
    )
    return _Client(store, access)


def _is_outdated(client: _Client, bucket: Bucket) -> bool:
    """Whether the credentials have changed since the client was made, as a session's keys do."""
    try:
        return choose_access(bucket).settings != client.access.settings
    except OSError:
        return False


def _translate_setup_error(error: Exception) -> OSError:
    """Word a failure to make a client, without any value that it quotes."""
    first_line = str(error).partition("\n")[0]
    cause = re.sub(r'".*"', "...", first_line)
    return RequestFailed(f"cannot be asked for: {cause}. Check `storage`, and your credentials.")


def _translate_error(error: Exception, advice_if_denied: str) -> OSError:
    """Put a failed request in our own words, since a server may echo the secrets it was sent."""
    if isinstance(error, RequestFailed):
        return error
    error_class = type(error).__name__
    text = str(error)
    text_without_paths = _PATH_OR_URL.sub("", text)  # a file may be called anything
    status_match = _HTTP_STATUS.search(text)
    status = status_match[1].strip() if status_match else ""

    if error_class == "InvalidPathError":
        quoted_key = re.search(r'".*?"', text)
        stray_key = quoted_key[0] if quoted_key else "a key"
        return StrayKey(
            f"cannot be listed, since {stray_key:.200} is no path. Delete it, or name each file."
        )
    if _NO_CREDENTIALS.search(text):
        return RequestFailed(f"needs credentials, and none were found. {advice_if_denied}")
    if "NoSuchBucket" in text:
        return RequestFailed("is in no bucket that the server knows. Check its name.")
    if isinstance(error, FileNotFoundError):
        return request_errors.not_found()
    if error_class in ("PermissionDeniedError", "UnauthenticatedError"):
        return request_errors.denied(status or "not allowed", advice_if_denied)
    if error_class == "NotSupportedError" or _NO_RANGES.search(text_without_paths):
        return request_errors.no_ranges()

    status_error = None
    if status:
        status_error = request_errors.for_http_status(status, advice_if_denied)
    is_redirected = "redirect" in text_without_paths.lower()
    if is_redirected and not isinstance(status_error, Transient | Denied):
        return RequestFailed("is in another region. Name it in `storage`, as its `region`.")
    if status_error:
        return status_error

    if "Content-Length" in text:
        return RequestFailed("is on a server that gives no size. Check its URL.")
    if error_class != "GenericError":
        return RequestFailed(f"is on a server that cannot be asked ({error_class}). Check its URL.")
    if "certificate" in text_without_paths.lower():
        return request_errors.untrusted_certificate()
    if _TIMEOUT.search(text_without_paths):
        return request_errors.timed_out()
    return request_errors.connection_failed()
