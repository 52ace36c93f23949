"""Chooses the endpoint and credentials for a bucket, from the spec and the user's environment.

A spec may come from anyone, and may name any endpoint. So an endpoint in a spec gets only the
credentials that may be meant for it. Otherwise its requests are sent unsigned.
"""

import configparser
import os
from typing import Any, NamedTuple

_AWS_KEY_NAMES = ("access_key_id", "secret_access_key", "session_token")
_PREFIXES_OF_KEYS_ISSUED_BY_AWS = ("AKIA", "ASIA")
_UNSIGNED = {"skip_signature": True}
_CHECK_CREDENTIALS = (
    "Check your credentials; for a public bucket, write `storage: {anonymous: true}`."
)


class Bucket(NamedTuple):
    """A bucket, and the keys of the spec's `storage` with which it is reached."""

    scheme: str  # "s3", "gs" or "az"
    name: str
    endpoint: str | None = None
    region: str | None = None
    anonymous: bool = False

    @property
    def url(self) -> str:
        return f"{self.scheme}://{self.name}"


class Access(NamedTuple):
    """How requests to a bucket are made, and what the user might do if they are denied.

    `settings` has obstore's names, and `ca_bundle`. It holds secrets, so it is never shown.
    """

    settings: dict[str, Any]
    advice_if_denied: str


def choose_access(bucket: Bucket) -> Access:
    """Read the environment and AWS's files, and decide how the bucket is reached."""
    if bucket.scheme == "s3":
        access = _choose_s3_access(bucket)
    elif bucket.scheme == "gs":
        access = _choose_token_access(bucket, "Google", "base_url", "GOOGLE_BASE_URL")
    else:
        access = _choose_token_access(bucket, "Azure", "endpoint", "AZURE_STORAGE_ENDPOINT")
    given_settings = {name: value for name, value in access.settings.items() if value}
    return Access(given_settings, access.advice_if_denied)


def _choose_s3_access(bucket: Bucket) -> Access:
    profile = _read_aws_profile()
    users_endpoint = (
        os.environ.get("AWS_ENDPOINT_URL_S3")
        or os.environ.get("AWS_ENDPOINT_URL")
        or os.environ.get("AWS_ENDPOINT")
        or profile.get("endpoint_url", "")
    )
    region = (
        bucket.region
        or os.environ.get("AWS_REGION")
        or os.environ.get("AWS_DEFAULT_REGION")
        or profile.get("region")
    )
    ca_bundle = os.environ.get("AWS_CA_BUNDLE") or profile.get("ca_bundle", "")
    endpoint = bucket.endpoint or users_endpoint
    settings: dict[str, Any] = {
        "endpoint": endpoint,
        "region": region,
        "ca_bundle": os.path.expanduser(ca_bundle),
    }
    if bucket.anonymous:
        return Access(settings | _UNSIGNED, "If it is not public, drop `anonymous` from `storage`.")

    keys = {name: os.environ.get(f"AWS_{name.upper()}", "") for name in _AWS_KEY_NAMES}
    if not keys["access_key_id"]:
        keys = {name: profile.get(f"aws_{name}", "") for name in _AWS_KEY_NAMES}

    if bucket.endpoint and bucket.endpoint != users_endpoint.rstrip("/"):
        has_aws_key_id = keys["access_key_id"].startswith(_PREFIXES_OF_KEYS_ISSUED_BY_AWS)
        are_keys_for_another_server = users_endpoint or has_aws_key_id or keys["session_token"]
        if are_keys_for_another_server:
            advice = _explain_withholding(users_endpoint or "AWS", endpoint, "AWS_ENDPOINT_URL")
            return Access(settings | _UNSIGNED, advice)
    if endpoint and not keys["access_key_id"]:
        # obstore would sign with the machine's own role, which is for AWS alone.
        return Access(settings | _UNSIGNED, "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.")
    return Access(settings | keys, _CHECK_CREDENTIALS)


def _read_aws_profile() -> dict[str, str]:
    """Read the current profile from AWS's two files. obstore reads only AWS's variables."""
    name = os.environ.get("AWS_PROFILE", "default")
    config = _read_aws_file("AWS_CONFIG_FILE", "config", [name, f"profile {name}"])
    credentials = _read_aws_file("AWS_SHARED_CREDENTIALS_FILE", "credentials", [name])
    return config | credentials


def _read_aws_file(path_variable: str, file_name: str, sections: list[str]) -> dict[str, str]:
    """Merge these sections of one of AWS's files, the later ones winning. It may be absent."""
    path = os.environ.get(path_variable, f"~/.aws/{file_name}")
    parser = configparser.RawConfigParser(strict=False)
    try:
        parser.read(os.path.expanduser(path))
    except configparser.Error:  # its message would quote a line, which may hold a secret
        raise OSError(f"AWS's {file_name} file cannot be parsed") from None
    values: dict[str, str] = {}
    for section in sections:
        if parser.has_section(section):
            values.update(parser[section])
    return values


def _choose_token_access(
    bucket: Bucket, provider: str, endpoint_setting: str, endpoint_variable: str
) -> Access:
    """Choose the access to a bucket of Google's or Azure's, whose token obstore finds itself.

    Whoever receives such a token can use it, so a spec alone never decides where it is sent.
    """
    users_endpoint = os.environ.get(endpoint_variable, "").rstrip("/")
    settings: dict[str, Any] = {endpoint_setting: bucket.endpoint or users_endpoint}
    if bucket.endpoint and bucket.endpoint != users_endpoint:
        advice = _explain_withholding(
            users_endpoint or provider, bucket.endpoint, endpoint_variable
        )
        return Access(settings | _UNSIGNED, advice)
    if bucket.anonymous:
        settings |= _UNSIGNED
    return Access(settings, _CHECK_CREDENTIALS)


def _explain_withholding(users_server: str, specs_endpoint: str, endpoint_variable: str) -> str:
    return (
        f"No credentials were sent, since yours are for {users_server}. If they are for "
        f"{specs_endpoint}, set {endpoint_variable} to that."
    )
