"""Web servers as they really are: nginx, proxies, links to signed URLs and rate limits."""

import logging
import time

import numpy as np
import pytest
from storage.served import VALUES, assert_batches_hold, cpu_loader, serve_file, write_with_xarray
from storage.web import Reply, redirect_to
from support import one_epoch

from dali_cosmo import DataError, Samples
from dali_cosmo._storage.stores import backoff

pytest.importorskip("obstore")
pytestmark = pytest.mark.filterwarnings("ignore:.*(Zarr format 3|not currently part)")


@pytest.mark.parametrize("has_index_pages", [False, True])
@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("name", ["a.zarr", "a.zarr/", "store"])
def test_zarr_on_nginx(nginx, cli, engine, name, zarr_format, has_index_pages):
    write_with_xarray(nginx.folder / name, zarr_format)
    server_url = nginx.listing_url if has_index_pages else nginx.url
    url = f"{server_url}/{name}"
    spec = {
        "files": url,
        "fields": {"x": {"dataset": "v", "axes": "nxy"}},
        "labels": {"y": {"dataset": "number", "file": url}},
    }
    epoch = one_epoch("torch", spec, 4, ["x", "y"], **engine)
    np.testing.assert_array_equal(epoch["x"], VALUES[epoch["y"] - 1])
    assert "v" in cli("inspect", url, "--spec", "--json")["fields"]
    requested_folders = [path for path in nginx.requested_paths() if path.endswith(("/", ".zarr"))]
    assert not requested_folders


@pytest.mark.parametrize("name", ["plain.h5", "gzip.h5", "scaleoffset.h5", "a.npy", "shards.zarr"])
def test_every_format_on_nginx(nginx, name):
    assert_batches_hold(cpu_loader(serve_file(nginx, name)))


@pytest.mark.parametrize(
    ("name", "message"), [("empty.npy", "is empty"), ("absent.npy", "no such file")]
)
def test_an_empty_or_absent_file_on_nginx(nginx, name, message):
    (nginx.folder / "empty.npy").touch()
    with pytest.raises(DataError, match=message):
        Samples({"files": f"{nginx.url}/{name}", "fields": {"x": {"axes": "nxy"}}})


@pytest.mark.parametrize(
    ("scheme", "variable"), [("https", "SSL_CERT_FILE"), ("s3", "AWS_CA_BUNDLE")]
)
def test_a_private_certificate_authority(nginx, monkeypatch, scheme, variable):
    (nginx.folder / "bucket").mkdir()
    spec = serve_file(nginx, "bucket/a.npy")
    if scheme == "s3":
        spec |= {"files": "s3://bucket/a.npy", "storage": {"endpoint": nginx.tls_url}}
    else:
        spec |= {"files": f"{nginx.tls_url}/bucket/a.npy"}
    with pytest.raises(DataError, match="certificate is not trusted"):
        Samples(spec)
    monkeypatch.setenv(variable, str(nginx.certificate))
    assert_batches_hold(cpu_loader(spec))


def test_a_404_counts_only_if_it_is_repeated(web):
    seen_requests = set()

    def refuse_each_request_once(request):
        if request.command == "HEAD":
            return 405
        path_and_range = (request.path, request.headers["Range"])
        if path_and_range in seen_requests:
            return None
        seen_requests.add(path_and_range)
        return 404

    spec = serve_file(web, "a.zarr")
    web.fault = refuse_each_request_once
    assert_batches_hold(cpu_loader(spec, prefetch=0, threads=1))


def test_a_link_to_a_signed_url_is_followed_once_until_that_expires(web, other_web):
    signature = "first"

    def require_signature(request):
        is_signed = request.command == "GET" and request.path.endswith(signature)
        return None if is_signed else 403

    spec = serve_file(web, "a.npy")
    web.fault = lambda request: redirect_to(f"{other_web.url}/a.npy?sig={signature}")
    other_web.fault = require_signature
    with cpu_loader(spec, 1, prefetch=0) as loader:
        assert_batches_hold(loader)
        assert len(web.requests) == 1
        assert len(other_web.requests) > 1
        signature = "second"
        assert_batches_hold(loader)
    assert len(web.requests) == 2


def test_a_server_that_asks_for_a_pause_gets_it(web, monkeypatch, caplog):
    request_times = []

    def ask_for_one_pause(request):
        request_times.append(time.monotonic())
        if len(request_times) == 1:
            return Reply(429, headers={"Retry-After": 1})
        return None

    loader = cpu_loader(serve_file(web, "a.npy"), 1, prefetch=0)
    monkeypatch.setenv("DALI_COSMO_RETRY_SECONDS", "0.4")
    web.fault = ask_for_one_pause
    assert_batches_hold(loader)
    assert request_times[1] - request_times[0] >= 1
    assert "asks for a pause, so its files wait for 1 s" in caplog.text

    web.fault = lambda request: Reply(429, headers={"Retry-After": 7200})
    with pytest.raises(DataError, match="429 Too Many Requests.* a pause of 7200 s"):
        list(loader)


def test_a_server_that_asks_for_pauses_for_ever(web, monkeypatch):
    monkeypatch.setattr(backoff, "_LONGEST_REQUESTED_WAIT_SECONDS", 0)
    monkeypatch.setenv("DALI_COSMO_RETRY_SECONDS", "1.5")
    spec = serve_file(web, "a.npy")
    web.fault = lambda request: Reply(503, headers={"Retry-After": 1})
    with pytest.raises(DataError, match="asks for a pause of 2 s in all"):
        Samples(spec)


def test_a_signature_is_sent_as_it_is_written_and_never_logged(web, caplog):
    spec = serve_file(web, "a.npy")
    query = "?sig=SESAME%2f%3d&k=1|2"
    web.fault = lambda request: None if request.path.endswith(query) else 403
    with caplog.at_level(logging.DEBUG):
        assert_batches_hold(cpu_loader(spec | {"files": spec["files"] + query}))
    assert "SESAME" not in caplog.text


def test_a_proxy_from_the_environment(web, other_web, monkeypatch):
    def act_as_proxy(request):
        if request.headers["Proxy-Authorization"] != "Basic bWU6c2VjcmV0":  # me:secret
            return 407
        return web.folder / "a.npy"

    spec = serve_file(other_web, "a.npy")
    monkeypatch.delenv("no_proxy")
    monkeypatch.delenv("NO_PROXY")
    monkeypatch.setenv("http_proxy", f"http://me:secret@{web.host}")
    web.fault = act_as_proxy
    assert_batches_hold(cpu_loader(spec))
    assert web.requests[0].startswith(f"GET {other_web.url}/a.npy")
    assert not other_web.requests


def test_attributes_that_are_denied_are_not_taken_for_absent(web):
    spec = serve_file(web, "a.zarr")
    web.fault = lambda request: 403 if request.path.endswith(".zattrs") else None
    with pytest.raises(DataError, match="is denied"):
        Samples(spec)


def test_a_store_without_a_suffix_whose_folder_is_a_page(web):
    spec = serve_file(web, "a.zarr") | {"files": f"{web.url}/store"}
    (web.folder / "a.zarr").rename(web.folder / "store")
    web.fault = lambda request: Reply(200, b"<html>") if request.path == "/store" else None
    assert_batches_hold(cpu_loader(spec))


def test_an_escaped_slash_is_sent_as_it_is_written(web):
    (web.folder / "refs/pr/1").mkdir(parents=True)
    spec = serve_file(web, "refs/pr/1/a.zarr") | {"files": f"{web.url}/refs%2Fpr%2F1/a.zarr"}
    web.fault = lambda request: None if request.path.startswith("/refs%2Fpr%2F1/") else 404
    assert_batches_hold(cpu_loader(spec))
