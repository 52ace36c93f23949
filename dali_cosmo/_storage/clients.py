"""Makes obstore's client for a server, with only the credentials that are meant for that server."""

import base64
import configparser
import functools
import os
import urllib.parse
from datetime import timedelta
from typing import Any, NamedTuple

from dali_cosmo._errors import SpecError, needs_extra
from dali_cosmo._spec.schema import StorageKeys
from dali_cosmo._storage.urls import WEB, Url

_KEYS_OF_AWS = ("AKIA", "ASIA")
_NEVER = timedelta(days=1)
_AWS_KEYS = "access_key_id", "secret_access_key", "session_token"
_UNSIGNED = {"skip_signature": True}
_CHECK = "Check your credentials; for a public bucket, write `storage: {anonymous: true}`."
_users: set[int] = set()  # obstore's threads start once, and do not survive a fork


class Client(NamedTuple):
    store: Any
    if_denied: str  # what the user might do


def client_for(url: Url, patience: float) -> Client:
    """`patience` is the seconds for which a server may be silent."""
    if _users - {os.getpid()}:
        raise SpecError(
            "This process was forked after its parent had read from a URL, and obstore would hang "
            'in it. Spawn it instead, as with `multiprocessing_context="spawn"` for a DataLoader.'
        )
    _users.add(os.getpid())
    secrets = (url.login, url.query) if url.scheme in WEB else ("", "")
    return _client(url._replace(key=""), *secrets, patience)


def forget_clients() -> None:
    """So that the next ones read the environment again."""
    _client.cache_clear()


@functools.lru_cache(256)
def _client(url: Url, login: str, query: str, patience: float) -> Client:
    try:
        from obstore import store as stores
    except ImportError as error:
        raise needs_extra(f"Reading from {url.scheme}://", "obstore", error) from None
    wait = timedelta(seconds=patience)
    options: Any = {"connect_timeout": wait, "read_timeout": wait, "timeout": _NEVER}
    common: Any = {"client_options": options, "retry_config": {"max_retries": 0}}
    if url.scheme in WEB:
        options["allow_http"] = url.scheme == "http"
        if login:
            token = base64.b64encode(urllib.parse.unquote_to_bytes(login)).decode()
            options["default_headers"] = {"Authorization": f"Basic {token}"}
        address = f"{url.scheme}://{url.host}/" + f"?{query}" * bool(query)
        hint = "If its URL is signed, that may have expired."
        return Client(stores.HTTPStore.from_url(address, **common), hint)
    kind, settings = {
        "s3": (stores.S3Store, _for_s3),
        "gs": (stores.GCSStore, _for_google),
        "az": (stores.AzureStore, _for_azure),
    }[url.scheme]
    config, hint = settings(url.storage)
    address = config.get("endpoint") or config.get("base_url") or ""
    options["allow_http"] = address.startswith("http:")
    given = {key: value for key, value in config.items() if value}
    return Client(kind(url.host, **given, **common), hint)


def _for_s3(storage: StorageKeys) -> tuple[dict[str, Any], str]:
    variables, profile = os.environ, _aws_profile()
    names = "AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"
    own = next(filter(None, [*map(variables.get, names), profile.get("endpoint_url")]), "")
    keys = {key: variables.get(f"aws_{key}".upper()) for key in _AWS_KEYS}
    if not keys["access_key_id"]:
        keys = {key: profile.get(f"aws_{key}") for key in _AWS_KEYS}
    regions = storage.region, *map(variables.get, ("AWS_REGION", "AWS_DEFAULT_REGION"))
    endpoint = storage.endpoint or own
    config = {"endpoint": endpoint, "region": next(filter(None, regions), profile.get("region"))}
    is_of_aws = (keys["access_key_id"] or "").startswith(_KEYS_OF_AWS) or keys["session_token"]
    if storage.anonymous:
        return config | _UNSIGNED, "If it is not public, drop `anonymous` from `storage`."
    if endpoint != own.rstrip("/") and storage.endpoint and (own or is_of_aws):
        return config | _UNSIGNED, _withheld(own or "AWS", endpoint, "AWS_ENDPOINT_URL")
    if endpoint and not keys["access_key_id"]:  # a machine's own role is for AWS alone
        return config | _UNSIGNED, "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
    return config | keys, _CHECK


def _aws_profile() -> dict[str, str]:
    """obstore reads AWS's variables, but not its files."""
    name, found = os.environ.get("AWS_PROFILE", "default"), dict[str, str]()
    for variable, default, section in (
        ("AWS_CONFIG_FILE", "config", f"profile {name}"),
        ("AWS_SHARED_CREDENTIALS_FILE", "credentials", name),
    ):
        file = configparser.RawConfigParser(strict=False)
        try:
            file.read(os.path.expanduser(os.environ.get(variable, f"~/.aws/{default}")))
        except configparser.Error:  # its message would quote a line
            raise OSError(f"AWS's {default} file cannot be parsed") from None
        for each in filter(file.has_section, (name, section)):
            found |= file[each]
    return found


def _for_google(storage: StorageKeys) -> tuple[dict[str, Any], str]:
    return _with_token(storage, "base_url", "GOOGLE_BASE_URL", "Google")


def _for_azure(storage: StorageKeys) -> tuple[dict[str, Any], str]:
    return _with_token(storage, "endpoint", "AZURE_STORAGE_ENDPOINT", "Azure")


def _with_token(
    storage: StorageKeys, key: str, variable: str, provider: str
) -> tuple[dict[str, Any], str]:
    """Whoever gets such a token can use it, so a spec alone never decides where it goes."""
    own = os.environ.get(variable, "").rstrip("/")
    config = {key: storage.endpoint or own}
    if storage.endpoint and storage.endpoint != own:
        return config | _UNSIGNED, _withheld(own or provider, storage.endpoint, variable)
    return config | {"skip_signature": storage.anonymous}, _CHECK


def _withheld(theirs: str, endpoint: str, variable: str) -> str:
    return (
        f"No credentials were sent, since yours are for {theirs}. If they are for {endpoint}, set "
        f"{variable} to that."
    )
