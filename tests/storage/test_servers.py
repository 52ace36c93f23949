"""Servers as they really are: nginx, links to signed URLs, rate limits and strict buckets."""

import datetime
import json
import logging
import time
import urllib.parse

import numpy as np
import pytest
from storage.served import VALUES, assert_right, loader_of, served
from storage.web import Web
from support import one_epoch

from dali_cosmo import DataError, Samples
from dali_cosmo._storage.stores import backoff, s3_listing

pytest.importorskip("obstore")
xr = pytest.importorskip("xarray")
pytestmark = pytest.mark.filterwarnings("ignore:.*(Zarr format 3|not currently part)")

ROWS = {"x": {"dataset": "v", "axes": "nxy"}}


def written_by_xarray(path, version):
    data = xr.Dataset({"v": (("n", "x", "y"), VALUES), "y_": ("n", np.arange(8) + 1)})
    data.to_zarr(path, zarr_format=version, encoding={"v": {"chunks": (1, 32, 512)}})


@pytest.mark.parametrize("lists", [False, True])
@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("name", ["a.zarr", "a.zarr/", "store"])
def test_zarr_on_nginx(nginx, cli, engine, name, version, lists):
    written_by_xarray(nginx.folder / name, version)
    url = f"{nginx.listing_url if lists else nginx.url}/{name}"
    spec = {"files": url, "fields": ROWS, "labels": {"y": {"dataset": "y_", "file": url}}}
    out = one_epoch("torch", spec, 4, ["x", "y"], **engine)
    assert np.array_equal(out["x"], VALUES[out["y"] - 1])
    assert "v" in cli("inspect", url, "--spec", "--json")["fields"]
    assert not [path for path in nginx.paths_asked() if path.endswith(("/", ".zarr"))]


@pytest.mark.parametrize("kind", ["plain.h5", "gzip.h5", "odd.h5", "a.npy", "shards.zarr"])
def test_every_format_on_nginx(nginx, kind):
    assert_right(loader_of(served(nginx, kind)))
    (nginx.folder / "empty.npy").touch()
    for name, message in (("empty.npy", "is empty"), ("absent.npy", "no such file")):
        with pytest.raises(DataError, match=message):
            Samples({"files": f"{nginx.url}/{name}", "fields": {"x": {"axes": "nxy"}}})


@pytest.mark.parametrize("scheme, variable", [("https", "SSL_CERT_FILE"), ("s3", "AWS_CA_BUNDLE")])
def test_a_certificate_of_ones_own(nginx, monkeypatch, scheme, variable):
    (nginx.folder / "bucket").mkdir()
    spec = served(nginx, "bucket/a.npy") | {"files": f"{nginx.tls_url}/bucket/a.npy"}
    if scheme == "s3":
        spec |= {"files": "s3://bucket/a.npy", "storage": {"endpoint": nginx.tls_url}}
    with pytest.raises(DataError, match="certificate is not trusted"):
        Samples(spec)
    monkeypatch.setenv(variable, str(nginx.certificate))
    assert_right(loader_of(spec))


def test_a_404_counts_only_if_it_is_repeated(web):
    spec, seen = served(web, "a.zarr"), set()

    def at_first(request):
        key = request.path, request.headers["Range"]
        return 405 if request.command == "HEAD" else None if key in seen else seen.add(key) or 404

    web.fault = at_first
    assert_right(loader_of(spec, prefetch=0, threads=1))


def test_a_link_to_a_signed_url_is_followed_once_until_that_expires(web):
    spec, other, signature = served(web, "a.npy"), Web(web.folder), ["one"]
    web.fault = lambda _: {
        "status": 302,
        "headers": {"Location": f"{other.url}/a.npy?sig={signature[0]}"},
    }
    other.fault = lambda r: None if r.command == "GET" and r.path.endswith(signature[0]) else 403
    with loader_of(spec, 1, prefetch=0) as loader:
        assert_right(loader)
        assert len(web.requests) == 1 < len(other.requests)
        signature[0] = "two"
        assert_right(loader)
    other.close()
    assert len(web.requests) == 2


def test_a_server_that_asks_for_a_pause_gets_it(web, monkeypatch, caplog):
    loader, times = loader_of(served(web, "a.npy"), 1, prefetch=0), []
    monkeypatch.setenv("DALI_COSMO_RETRY_SECONDS", "0.4")
    busy = {"status": 429, "headers": {"Retry-After": 1}}
    web.fault = lambda _: times.append(time.monotonic()) or (None if times[1:] else busy)
    assert_right(loader)
    assert times[1] - times[0] >= 1 and "asks for a pause, so its files wait for 1 s" in caplog.text
    web.fault = lambda _: {"status": 429, "headers": {"Retry-After": 7200}}
    with pytest.raises(DataError, match="429 Too Many Requests.* a pause of 7200 s"):
        list(loader)


def test_a_server_that_asks_for_pauses_for_ever(web, monkeypatch):
    monkeypatch.setattr(backoff, "_LONGEST_REQUESTED_WAIT_SECONDS", 0)
    monkeypatch.setenv("DALI_COSMO_RETRY_SECONDS", "1.5")
    spec = served(web, "a.npy")
    web.fault = lambda _: {"status": 503, "headers": {"Retry-After": 1}}
    with pytest.raises(DataError, match="asks for a pause of 2 s in all"):
        Samples(spec)


def test_a_signature_is_sent_as_it_is_written_and_never_logged(web, caplog):
    spec, query = served(web, "a.npy"), "?sig=SESAME%2f%3d&k=1|2"
    web.fault = lambda request: None if request.path.endswith(query) else 403
    with caplog.at_level(logging.DEBUG):
        assert_right(loader_of(spec | {"files": spec["files"] + query}))
    assert "SESAME" not in caplog.text


def test_a_proxy_from_the_environment(web, monkeypatch):
    spec, path = served(web, "a.npy"), web.folder / "a.npy"
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("http_proxy", web.url.replace("//", "//me:secret@"))
    web.fault = lambda r: path if r.headers["Proxy-Authorization"] == "Basic bWU6c2VjcmV0" else 407
    assert_right(loader_of(spec | {"files": "http://127.0.0.1:9/a.npy"}))
    assert web.requests[0].startswith("GET http://127.0.0.1:9/a.npy")


def test_attributes_that_are_denied_are_not_taken_for_absent(web):
    spec = served(web, "a.zarr")
    web.fault = lambda request: 403 if request.path.endswith(".zattrs") else None
    with pytest.raises(DataError, match="is denied"):
        Samples(spec)


def test_a_store_without_a_suffix_whose_folder_is_a_page(web):
    spec = served(web, "a.zarr") | {"files": f"{web.url}/store"}
    (web.folder / "a.zarr").rename(web.folder / "store")
    web.fault = lambda r: {"status": 200, "body": b"<html>"} if r.path == "/store" else None
    assert_right(loader_of(spec))


def test_an_escaped_slash_is_sent_as_it_is_written(web):
    (web.folder / "refs/pr/1").mkdir(parents=True)
    spec = served(web, "refs/pr/1/a.zarr") | {"files": f"{web.url}/refs%2Fpr%2F1/a.zarr"}
    web.fault = lambda request: None if request.path.startswith("/refs%2Fpr%2F1/") else 404
    assert_right(loader_of(spec))


@pytest.fixture
def bucket(web):
    """The web server as a bucket's, for what needs no listing."""
    (web.folder / "bucket").mkdir()
    spec = served(web, "bucket/a.npy")
    return spec | {"files": "s3://bucket/a.npy", "storage": {"endpoint": web.url}}


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("url", ["s3://bucket/a.zarr", "s3://bucket/store", "{}/bucket/a.zarr"])
def test_a_bucket_that_denies_what_it_lacks(web, bucket, cli, url, version):
    written_by_xarray(folder := web.folder / "bucket" / url.rpartition("/")[2], version)
    spec = bucket | {"files": url.format(web.url), "fields": ROWS}
    web.fault = lambda request: None if (web.folder / request.path[1:]).is_file() else 403
    for _ in range(2):  # the second time from what was saved
        assert_right(loader_of(spec))
    (folder / "v" / ("3.1.0" if version == 2 else "c/3/1/0")).unlink()
    with pytest.raises(DataError, match="is denied"):
        list(loader_of(spec))
    web.fault = lambda _: 403
    with pytest.raises(DataError, match="is denied"):
        Samples(spec)


def test_the_specs_endpoint_wins_over_the_variable_for_s3(web, bucket, monkeypatch):
    other = Web(web.folder)
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", other.url)
    assert_right(loader_of(bucket))
    other.close()
    assert not other.requests


def test_session_keys_that_are_renewed_during_a_run(web, bucket, tmp_path, monkeypatch):
    def log_in(token):
        keys = {"access_key_id": "ASIAX", "secret_access_key": "s", "session_token": token}
        lines = ["[default]", *(f"aws_{key} = {value}" for key, value in keys.items())]
        (tmp_path / "credentials").write_text("\n".join(lines))
        web.fault = lambda r: None if r.headers["x-amz-security-token"] == token else 400

    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    monkeypatch.setenv("AWS_ENDPOINT_URL", web.url)
    log_in("first")
    with loader_of(bucket, prefetch=0) as loader:
        assert_right(loader)
        log_in("second")
        assert_right(loader)


def test_an_anonymous_google_bucket_beside_federated_credentials(
    web, bucket, tmp_path, monkeypatch
):
    (tmp_path / "federated.json").write_text(json.dumps({"type": "external_account"}))
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "federated.json"))
    storage = {"endpoint": web.url, "anonymous": True}
    assert_right(loader_of(bucket | {"files": "gs://bucket/a.npy", "storage": storage}))
    assert not [each for each in web.requests if "uthorization" in each]


def test_a_stray_key_is_passed_over(web, bucket):
    (folder := web.folder / "bucket/runs").mkdir()
    for name, values in {"-1.npy": VALUES[:3], "0.npy": VALUES[3:]}.items():
        np.save(folder / name, values)

    def entry(name):
        status = (folder / name).stat()
        return (
            f"<Contents><Key>runs/{name}</Key><Size>{status.st_size}</Size>"
            f"<ETag>{status.st_mtime_ns}</ETag><LastModified>1970-01-01T00:00:00.000Z"
            "</LastModified></Contents>"
        )

    def listing(request):
        query = dict(urllib.parse.parse_qsl(request.path.partition("?")[2]))
        if "list-type" not in query:
            return None
        body = "<CommonPrefixes><Prefix>runs//</Prefix></CommonPrefixes>" + entry("-1.npy")
        body += "<NextContinuationToken>a+b=</NextContinuationToken>"
        body = entry("0.npy") if query.get("continuation-token") == "a+b=" else body
        body = body if query["prefix"] == "runs/" else ""
        space = "http://s3.amazonaws.com/doc/2006-03-01/"
        text = f'<ListBucketResult xmlns="{space}">{body}</ListBucketResult>'
        return {"status": 200, "body": text.encode()}

    web.fault = listing
    assert_right(loader_of(bucket | {"files": "s3://bucket/runs/*.npy"}), np.roll(VALUES, -3, 0))


@pytest.mark.parametrize("token", [None, "a/b+c="])
def test_a_listing_is_signed_as_botocore_signs_it(token):
    auth = pytest.importorskip("botocore.auth")
    from botocore.awsrequest import AWSRequest
    from botocore.credentials import Credentials

    address = "http://127.0.0.1:9/bucket?delimiter=%2F&list-type=2&prefix=my%20runs%2F"
    request = AWSRequest("GET", address)
    auth.S3SigV4Auth(Credentials("id", "secret", token), "s3", "eu-west-1").add_auth(request)
    now = datetime.datetime.strptime(request.headers["X-Amz-Date"], "%Y%m%dT%H%M%SZ")
    keys = {"access_key_id": "id", "secret_access_key": "secret", "session_token": token}
    ours = s3_listing.sign_request(address, "eu-west-1", keys, now)
    assert ours["Authorization"] == request.headers["Authorization"]
