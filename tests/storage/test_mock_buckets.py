"""Buckets that are strict or untidy, played by the tests' web server."""

import datetime
import json
import urllib.parse

import numpy as np
import pytest
from storage.served import VALUES, assert_batches_hold, cpu_loader, write_with_xarray
from storage.web import Reply

from dali_cosmo import DataError, Samples
from dali_cosmo._storage.stores import s3_listing

pytest.importorskip("obstore")
pytestmark = pytest.mark.filterwarnings("ignore:.*(Zarr format 3|not currently part)")


@pytest.mark.parametrize(("zarr_format", "chunk_key"), [(2, "3.1.0"), (3, "c/3/1/0")])
@pytest.mark.parametrize("url", ["s3://bucket/a.zarr", "s3://bucket/store", "{web}/bucket/a.zarr"])
def test_a_bucket_that_denies_what_it_lacks(web, bucket_spec, url, zarr_format, chunk_key):
    store = web.folder / "bucket" / url.rpartition("/")[2]
    write_with_xarray(store, zarr_format)
    fields = {"x": {"dataset": "v", "axes": "nxy"}}
    spec = bucket_spec | {"files": url.format(web=web.url), "fields": fields}
    web.fault = lambda request: None if (web.folder / request.path[1:]).is_file() else 403
    assert_batches_hold(cpu_loader(spec))
    assert_batches_hold(cpu_loader(spec))  # this time from the saved scan

    (store / "v" / chunk_key).unlink()
    with pytest.raises(DataError, match="is denied"):
        list(cpu_loader(spec))

    web.fault = lambda request: 403
    with pytest.raises(DataError, match="is denied"):
        Samples(spec)


def test_the_specs_endpoint_wins_over_the_variable_for_s3(other_web, bucket_spec, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", other_web.url)
    assert_batches_hold(cpu_loader(bucket_spec))
    assert not other_web.requests


def test_two_endpoints_with_the_same_url_are_kept_apart(web, other_web, bucket_spec, tmp_path):
    np.save(web.folder / "negated.npy", -VALUES)
    other_web.fault = lambda request: web.folder / "negated.npy"
    other_spec = bucket_spec | {"storage": {"endpoint": other_web.url}}
    loader = cpu_loader(bucket_spec, cache=tmp_path / "cache")
    other_loader = cpu_loader(other_spec, cache=tmp_path / "cache")
    assert_batches_hold(loader, VALUES)
    assert_batches_hold(other_loader, -VALUES)


def test_session_keys_that_are_renewed_during_a_run(web, bucket_spec, tmp_path, monkeypatch):
    def log_in(token):
        (tmp_path / "credentials").write_text(
            "[default]\n"
            "aws_access_key_id = ASIAX\n"
            "aws_secret_access_key = s\n"
            f"aws_session_token = {token}\n"
        )
        header = "x-amz-security-token"
        web.fault = lambda request: None if request.headers[header] == token else 400

    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    monkeypatch.setenv("AWS_ENDPOINT_URL", web.url)
    log_in("first")
    with cpu_loader(bucket_spec, prefetch=0) as loader:
        assert_batches_hold(loader)
        log_in("second")
        assert_batches_hold(loader)


def test_an_anonymous_google_bucket_beside_federated_credentials(
    web, bucket_spec, tmp_path, monkeypatch
):
    (tmp_path / "federated.json").write_text(json.dumps({"type": "external_account"}))
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "federated.json"))
    storage = {"endpoint": web.url, "anonymous": True}
    spec = bucket_spec | {"files": "gs://bucket/a.npy", "storage": storage}
    assert_batches_hold(cpu_loader(spec))
    assert "authorization" not in "".join(web.requests).lower()


def test_a_stray_key_is_passed_over(web, bucket_spec):
    folder = web.folder / "bucket/runs"
    folder.mkdir()
    np.save(folder / "-1.npy", VALUES[:3])
    np.save(folder / "0.npy", VALUES[3:])

    def describe_object(name):
        status = (folder / name).stat()
        return (
            f"<Contents><Key>runs/{name}</Key><Size>{status.st_size}</Size>"
            f"<ETag>{status.st_mtime_ns}</ETag><LastModified>1970-01-01T00:00:00.000Z"
            "</LastModified></Contents>"
        )

    stray_folder = "<CommonPrefixes><Prefix>runs//</Prefix></CommonPrefixes>"
    link_to_second_page = "<NextContinuationToken>a+b=</NextContinuationToken>"

    def list_in_two_pages(request):
        query = dict(urllib.parse.parse_qsl(request.path.partition("?")[2]))
        if "list-type" not in query:
            return None
        if query["prefix"] != "runs/":
            page = ""
        elif query.get("continuation-token") == "a+b=":
            page = describe_object("0.npy")
        else:
            page = stray_folder + describe_object("-1.npy") + link_to_second_page
        namespace = "http://s3.amazonaws.com/doc/2006-03-01/"
        document = f'<ListBucketResult xmlns="{namespace}">{page}</ListBucketResult>'
        return Reply(200, document.encode())

    web.fault = list_in_two_pages
    in_natural_order = np.concatenate([VALUES[3:], VALUES[:3]])  # 0.npy comes before -1.npy
    loader = cpu_loader(bucket_spec | {"files": "s3://bucket/runs/*.npy"})
    assert_batches_hold(loader, in_natural_order)


@pytest.mark.parametrize("token", [None, "a/b+c="])
def test_a_listing_is_signed_as_botocore_signs_it(token):
    auth = pytest.importorskip("botocore.auth")
    from botocore.awsrequest import AWSRequest
    from botocore.credentials import Credentials

    url = "http://s3.invalid:9000/bucket?delimiter=%2F&list-type=2&prefix=my%20runs%2F"
    request = AWSRequest("GET", url)  # which is signed, but never sent
    auth.S3SigV4Auth(Credentials("id", "secret", token), "s3", "eu-west-1").add_auth(request)
    now = datetime.datetime.strptime(request.headers["X-Amz-Date"], "%Y%m%dT%H%M%SZ")
    keys = {"access_key_id": "id", "secret_access_key": "secret", "session_token": token}
    headers = s3_listing.sign_request(url, "eu-west-1", keys, now)
    assert headers["Authorization"] == request.headers["Authorization"]
