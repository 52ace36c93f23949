"""Lists a folder of an S3 bucket in which obstore stumbles over a stray key."""

import datetime
import functools
import hashlib
import hmac
import urllib.parse
from collections.abc import Mapping
from typing import Any
from xml.etree import ElementTree

from dali_cosmo._storage.failures import RequestFailed
from dali_cosmo._storage.stores import http, requests
from dali_cosmo._storage.stores.bucket_clients import client_for
from dali_cosmo._storage.stores.urls import Url

_NO_BODY = hashlib.sha256(b"").hexdigest()


def listed(folder: str) -> dict[str, Any] | None:
    """As obstore's `list_with_delimiter`. None if only obstore has the credentials."""
    url = Url.of(folder)
    settings = client_for(url, patience=1).settings
    has_keys = settings.get("access_key_id") and settings.get("secret_access_key")
    if url.scheme != "s3" or not (has_keys or settings.get("skip_signature")):
        return None
    prefix = f"{url.key}/".lstrip("/")
    query = {"list-type": "2", "delimiter": "/", "prefix": prefix}
    folders: list[str] = []
    objects: list[dict[str, Any]] = []
    while True:
        page = requests.repeated(folder, functools.partial(_page, url, settings, query))
        folders += ((each.text or "")[:-1] for each in page.iterfind("{*}CommonPrefixes/{*}Prefix"))
        objects += map(_described, page.iterfind("{*}Contents"))
        if not (token := page.findtext("{*}NextContinuationToken")):
            break
        query["continuation-token"] = token

    def is_path(key: str) -> bool:
        name = key.removeprefix(prefix)
        return name not in ("", ".", "..") and name.isprintable()

    return {
        "common_prefixes": list(filter(is_path, folders)),
        "objects": [each for each in objects if is_path(each["path"])],
    }


def _described(entry: ElementTree.Element) -> dict[str, Any]:
    changed = entry.findtext("{*}LastModified", "")[:19]
    return {
        "path": entry.findtext("{*}Key", ""),
        "size": int(entry.findtext("{*}Size", "0")),
        "e_tag": entry.findtext("{*}ETag"),
        "last_modified": datetime.datetime.fromisoformat(f"{changed}+00:00"),
    }


def _page(
    url: Url, settings: Mapping[str, Any], query: Mapping[str, str], patience: float
) -> ElementTree.Element:
    region = settings.get("region", "us-east-1")
    endpoint = settings.get("endpoint", f"https://s3.{region}.amazonaws.com").rstrip("/")
    ordered = urllib.parse.urlencode(sorted(query.items()), quote_via=urllib.parse.quote)
    address = f"{endpoint}/{url.host}?{ordered}"
    now = datetime.datetime.now(datetime.timezone.utc)
    headers = {} if settings.get("skip_signature") else signed(address, region, settings, now)
    with http.get(address, headers, patience, settings.get("ca_bundle")) as answer:
        if answer.status != 200:
            raise http.failure_of(answer, "Check your credentials.")
        content = answer.read()
    try:
        return ElementTree.fromstring(content)
    except ElementTree.ParseError:
        raise RequestFailed("gets a listing that cannot be read. Name each file.") from None


def signed(
    address: str, region: str, keys: Mapping[str, Any], now: datetime.datetime
) -> dict[str, str]:
    """The headers of AWS's Signature Version 4, for a GET whose query is sorted."""
    parts = urllib.parse.urlsplit(address)
    moment = now.strftime("%Y%m%dT%H%M%SZ")
    headers = {"host": parts.netloc, "x-amz-content-sha256": _NO_BODY, "x-amz-date": moment}
    if token := keys.get("session_token"):
        headers["x-amz-security-token"] = token
    names = ";".join(headers)
    lines = [f"{name}:{value}" for name, value in headers.items()]
    canonical = "\n".join(["GET", parts.path, parts.query, *lines, "", names, _NO_BODY])
    scope = [moment[:8], region, "s3", "aws4_request"]
    digest = hashlib.sha256(canonical.encode()).hexdigest()
    signature = f"AWS4{keys['secret_access_key']}".encode()
    for text in (*scope, "\n".join(["AWS4-HMAC-SHA256", moment, "/".join(scope), digest])):
        signature = hmac.digest(signature, text.encode(), "sha256")
    credential = "/".join([keys["access_key_id"], *scope])
    headers["Authorization"] = (
        f"AWS4-HMAC-SHA256 Credential={credential}, SignedHeaders={names}, "
        f"Signature={signature.hex()}"
    )
    return headers
