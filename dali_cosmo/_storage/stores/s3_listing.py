"""Lists a folder of an S3 bucket without obstore, which refuses one with a key that is no path."""

import datetime
import functools
import hashlib
import hmac
import urllib.parse
from collections.abc import Iterator, Mapping
from http import HTTPStatus
from typing import Any
from xml.etree import ElementTree

from dali_cosmo._storage.failures import RequestFailed
from dali_cosmo._storage.stores import http
from dali_cosmo._storage.stores.backoff import request_with_backoff
from dali_cosmo._storage.stores.bucket_credentials import Bucket, choose_access

_DEFAULT_REGION = "us-east-1"
_SIGNING_ALGORITHM = "AWS4-HMAC-SHA256"
_HASH_OF_EMPTY_BODY = hashlib.sha256(b"").hexdigest()


def list_folder(bucket: Bucket, folder: str) -> dict[str, Any] | None:
    """List a folder as obstore's `list_with_delimiter` does, leaving out keys that are no paths.

    Returns None if the bucket is not S3's, or if only obstore has its credentials.
    """
    if bucket.scheme != "s3":
        return None
    settings = choose_access(bucket).settings
    has_keys = "access_key_id" in settings and "secret_access_key" in settings
    if not has_keys and not settings.get("skip_signature"):
        return None

    prefix = f"{folder}/".lstrip("/")
    subfolders = []
    objects = []
    for page in _request_pages(bucket, folder, prefix, settings):
        for element in page.iterfind("{*}CommonPrefixes/{*}Prefix"):  # {*} is any XML namespace
            subfolder = (element.text or "").removesuffix("/")
            if _is_valid_name(subfolder.removeprefix(prefix)):
                subfolders.append(subfolder)
        for element in page.iterfind("{*}Contents"):
            metadata = _parse_object(element)
            if _is_valid_name(metadata["path"].removeprefix(prefix)):
                objects.append(metadata)
    return {"common_prefixes": subfolders, "objects": objects}


def _is_valid_name(name: str) -> bool:
    return name not in ("", ".", "..") and name.isprintable()


def _parse_object(element: ElementTree.Element) -> dict[str, Any]:
    """Turn a listing's entry for an object into the metadata that obstore would give."""
    timestamp = element.findtext("{*}LastModified", "")
    whole_seconds = timestamp[: len("2000-01-01T00:00:00")]
    return {
        "path": element.findtext("{*}Key", ""),
        "size": int(element.findtext("{*}Size", "0")),
        "e_tag": element.findtext("{*}ETag"),
        "last_modified": datetime.datetime.fromisoformat(f"{whole_seconds}+00:00"),
    }


def _request_pages(
    bucket: Bucket, folder: str, prefix: str, settings: Mapping[str, Any]
) -> Iterator[ElementTree.Element]:
    """Yield each page of S3's ListObjectsV2 for the keys that begin with `prefix`."""
    query = {"list-type": "2", "delimiter": "/", "prefix": prefix}
    while True:
        attempt = functools.partial(_request_page, bucket.name, settings, query)
        page = request_with_backoff(bucket.name, bucket.url + folder, attempt)
        yield page
        token = page.findtext("{*}NextContinuationToken")
        if not token:
            return
        query["continuation-token"] = token


def _request_page(
    bucket_name: str, settings: Mapping[str, Any], query: Mapping[str, str], timeout: float
) -> ElementTree.Element:
    region = settings.get("region", _DEFAULT_REGION)
    endpoint = settings.get("endpoint", f"https://s3.{region}.amazonaws.com").rstrip("/")
    sorted_query = urllib.parse.urlencode(sorted(query.items()), quote_via=urllib.parse.quote)
    url = f"{endpoint}/{bucket_name}?{sorted_query}"
    headers = {}
    if not settings.get("skip_signature"):
        now = datetime.datetime.now(datetime.timezone.utc)
        headers = sign_request(url, region, settings, now)
    with http.get(url, headers, timeout, settings.get("ca_bundle")) as response:
        if response.status != HTTPStatus.OK:
            raise http.error_for_response(response, "Check your credentials.")
        content = response.read()
    try:
        return ElementTree.fromstring(content)
    except ElementTree.ParseError:
        raise RequestFailed("gets a listing that cannot be read. Name each file.") from None


def sign_request(
    url: str, region: str, keys: Mapping[str, Any], now: datetime.datetime
) -> dict[str, str]:
    """Return the headers of AWS's Signature Version 4, for a GET whose query is sorted.

    The variables have the names that AWS's description of the algorithm gives them.
    """
    parts = urllib.parse.urlsplit(url)
    timestamp = now.strftime("%Y%m%dT%H%M%SZ")
    headers = {  # in alphabetical order, as the signature needs them
        "host": parts.netloc,
        "x-amz-content-sha256": _HASH_OF_EMPTY_BODY,
        "x-amz-date": timestamp,
    }
    if keys.get("session_token"):
        headers["x-amz-security-token"] = keys["session_token"]

    signed_headers = ";".join(headers)
    canonical_headers = "".join(f"{name}:{value}\n" for name, value in headers.items())
    canonical_request = "\n".join(
        ["GET", parts.path, parts.query, canonical_headers, signed_headers, _HASH_OF_EMPTY_BODY]
    )
    scope_parts = [now.strftime("%Y%m%d"), region, "s3", "aws4_request"]
    scope = "/".join(scope_parts)
    request_hash = hashlib.sha256(canonical_request.encode()).hexdigest()
    string_to_sign = "\n".join([_SIGNING_ALGORITHM, timestamp, scope, request_hash])

    signing_key = f"AWS4{keys['secret_access_key']}".encode()
    for scope_part in scope_parts:
        signing_key = hmac.digest(signing_key, scope_part.encode(), "sha256")
    signature = hmac.digest(signing_key, string_to_sign.encode(), "sha256").hex()

    headers["Authorization"] = (
        f"{_SIGNING_ALGORITHM} Credential={keys['access_key_id']}/{scope}, "
        f"SignedHeaders={signed_headers}, Signature={signature}"
    )
    return headers
