"""Makes obstore's client for a bucket, with only the credentials that are meant for that server."""

import configparser
import contextlib
import functools
import os
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

from dali_cosmo._errors import SpecError, needs_extra
from dali_cosmo._spec.schema import StorageKeys
from dali_cosmo._storage.stores.urls import Url

_KEYS_OF_AWS = ("AKIA", "ASIA")
_NEVER = timedelta(days=1)
_AWS_KEYS = "access_key_id", "secret_access_key", "session_token"
_UNSIGNED = {"skip_signature": True}
_CHECK = "Check your credentials; for a public bucket, write `storage: {anonymous: true}`."
_users: set[int] = set()  # obstore's threads start once, and do not survive a fork


class Client(NamedTuple):
    store: Any
    if_denied: str  # what the user might do
    settings: dict[str, Any]


def client_for(url: Url, patience: float) -> Client:
    """`patience` is the seconds for which a server may be silent."""
    if _users - {os.getpid()}:
        raise SpecError(
            "This process was forked after its parent had read from a bucket, and obstore would "
            'hang in it. Spawn it instead, as with `multiprocessing_context="spawn"` for a '
            "DataLoader."
        )
    _users.add(os.getpid())
    return _client(url._replace(key=""), patience)


def renewed(url: Url, client: Client) -> bool:
    """Whether the credentials have changed since it was made, as a session's keys do."""
    with contextlib.suppress(OSError):
        if _settings(url)[0] != client.settings:
            forget_clients()
            return True
    return False


def forget_clients() -> None:
    """So that the next ones read the environment again."""
    _client.cache_clear()


@functools.lru_cache(256)
def _client(url: Url, patience: float) -> Client:
    try:
        from obstore import store as stores
    except ImportError as error:
        raise needs_extra(f"Reading from {url.scheme}://", "obstore", error) from None
    wait = timedelta(seconds=patience)
    options: Any = {"connect_timeout": wait, "read_timeout": wait, "timeout": _NEVER}
    common: Any = {"client_options": options, "retry_config": {"max_retries": 0}}
    settings, hint = _settings(url)
    config = dict(settings)
    address = config.get("endpoint") or config.get("base_url") or ""
    options["allow_http"] = address.startswith("http:")
    if ca_bundle := config.pop("ca_bundle", None):
        options["root_certificate"] = Path(ca_bundle).read_bytes()
    if url.scheme == "s3" and address:  # or obstore would prefer AWS_ENDPOINT_URL_S3
        config["aws_endpoint_url_s3"] = address
    if url.scheme == "gs" and config.get("skip_signature"):
        # It is never sent, but keeps obstore from reading credentials of a kind that it refuses.
        config["bearer_token"] = "unused"
    kind = {"s3": stores.S3Store, "gs": stores.GCSStore, "az": stores.AzureStore}[url.scheme]
    return Client(kind(url.host, **config, **common), hint, settings)


def _settings(url: Url) -> tuple[dict[str, Any], str]:
    """obstore's settings, and what the user might do if they are denied."""
    of_provider = {"s3": _for_s3, "gs": _for_google, "az": _for_azure}[url.scheme]
    config, hint = of_provider(url.storage)
    return {key: value for key, value in config.items() if value}, hint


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
    config["ca_bundle"] = os.path.expanduser(
        variables.get("AWS_CA_BUNDLE") or profile.get("ca_bundle", "")
    )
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
