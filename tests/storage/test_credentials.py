"""Logins, signatures and keys are used, never shown, and go to no other server."""

import base64
import json
import traceback

import numpy as np
import pytest
from storage.served import VALUES, assert_batches_hold, cpu_loader, serve_file
from storage.web import redirect_to
from support import python_command, run, save_spec

from dali_cosmo import DataError, Samples, Spec, SpecError

pytest.importorskip("obstore")
pytest.importorskip("zarr")

LOGIN = "me:hunter2"
QUERY = "sig=0PENSESAME&v=1"


def serve_protected_file(web, name):
    """Serve a file only to requests with LOGIN and QUERY, and return a spec whose URL has both."""
    authorization = f"Basic {base64.b64encode(LOGIN.encode()).decode()}"

    def require_secrets(request):
        has_login = request.headers["Authorization"] == authorization
        return None if has_login and request.path.endswith(QUERY) else 403

    web.fault = require_secrets
    return serve_file(web, name) | {"files": f"http://{LOGIN}@{web.host}/{name}?{QUERY}"}


def assert_no_secret_in(text):
    assert "hunter2" not in text
    assert "SESAME" not in text


@pytest.mark.parametrize("name", ["gzip.h5", "a.zarr"])
def test_passwords_and_signatures_are_used_and_never_shown(
    web, tmp_path, name, cli, caplog, monkeypatch
):
    monkeypatch.setattr("dali_cosmo._catalog.saved._MANY_GROUPS", 1)  # so that it is saved
    spec = serve_protected_file(web, name)
    url = spec["files"]
    spec["fields"]["side"] = spec["fields"]["x"] | {"file": url}

    with cpu_loader(spec, cache=tmp_path / "cache") as loader:
        assert_batches_hold(loader)
        texts = [json.dumps(loader.state_dict()), repr(loader), repr(loader.spec)]
    texts.append(str(Samples(spec).locate(0)))
    texts.extend(cli("inspect", url))
    texts.extend(cli("inspect", url, "--spec"))

    loader = cpu_loader(spec, skip_errors=1)
    web.fault = lambda request: 400
    failing_calls = [
        lambda: list(loader),
        lambda: Samples(spec),
        lambda: Spec(**spec | {"crop": url * 3}),
    ]
    for failing_call in failing_calls:
        with pytest.raises((DataError, SpecError)) as caught:
            failing_call()
        texts.extend(traceback.format_exception(caught.value))
    texts.append(caplog.text)

    for cache_folder in (tmp_path / "cache", tmp_path.parent / "caches"):
        for path in cache_folder.rglob("*"):
            if path.is_file():
                texts.append(path.read_bytes().decode("latin-1"))
    for text in texts:
        assert_no_secret_in(text)


@pytest.mark.parametrize(
    "url_template",
    [
        "HTTP://me:hunter2@{host}/a.npy?SESAME",
        " http://me:hunter2@{host}/a.npy?sig='SESAME",
        "http://me:a/hunter2@{host}/a.npy",
        "http://me:hunter2?b@{host}/a.npy",
    ],
)
def test_a_mistyped_url_shows_no_secret_either(web, url_template, cli):
    url = url_template.format(host=web.host)
    spec = Spec(files=url, fields={"x": {"axes": "nxy"}})
    with pytest.raises((DataError, SpecError)) as caught:
        Samples(spec)
    assert_no_secret_in(str(caught.value))
    assert_no_secret_in(repr(spec))
    assert_no_secret_in(str(cli("check", url, code=1)))
    assert not web.requests


def test_a_query_may_choose_the_file_but_a_new_signature_keeps_the_cache(web, tmp_path):
    spec = serve_file(web, "a.npy")
    negated_file = web.folder / "b.npy"
    np.save(negated_file, -VALUES)
    web.fault = lambda request: negated_file if "id=2" in request.path else None
    values_by_query = {
        "?id=1&sig=a": VALUES,
        "?id=2&sig=a": -VALUES,
        "": VALUES,
        "?id=2&sig=b": -VALUES,
    }
    loaders = {
        query: cpu_loader(spec | {"files": spec["files"] + query}, cache=tmp_path)
        for query in values_by_query
    }
    for query, values in values_by_query.items():
        web.requests.clear()
        assert_batches_hold(loaders[query], values)
    assert web.bytes_sent > 0
    assert not web.data_requests()  # the last loader was served from the cache


def test_credentials_go_to_no_other_server(web, other_web):
    spec = serve_protected_file(web, "a.npy")
    np.savetxt(web.folder / "y.txt", np.arange(8))
    spec["labels"] = {"y": {"file": f"{other_web.url}/y.txt"}}
    web.fault = lambda request: redirect_to(f"{other_web.url}/a.npy")
    assert_batches_hold(cpu_loader(spec))
    assert other_web.requests
    for request in other_web.requests:
        path = request.split()[1]
        assert "?" not in path
        assert "authorization" not in request.lower()


@pytest.mark.parametrize(
    ("scheme", "variables", "should_be_signed"),
    [
        ("s3", {"AWS_ACCESS_KEY_ID": "minio"}, True),
        ("s3", {"AWS_ACCESS_KEY_ID": "AKIAX", "AWS_ENDPOINT_URL": "{same_server}"}, True),
        ("s3", {"AWS_ACCESS_KEY_ID": "AKIAX"}, False),
        ("s3", {"AWS_ACCESS_KEY_ID": "x", "AWS_SESSION_TOKEN": "t"}, False),
        ("s3", {"AWS_ACCESS_KEY_ID": "minio", "AWS_ENDPOINT_URL": "{other_server}"}, False),
        ("s3", {}, False),
        ("gs", {"GOOGLE_BEARER_TOKEN": "t"}, False),
        ("az", {"AZURE_STORAGE_ACCOUNT_NAME": "a", "AZURE_STORAGE_TOKEN": "t"}, False),
        ("az", {"AZURE_STORAGE_ACCOUNT_NAME": "a", "AZURE_STORAGE_SAS_KEY": "sig=t"}, False),
    ],
)
def test_an_endpoint_in_a_spec_gets_only_credentials_that_may_be_its_own(
    web, other_web, bucket_spec, monkeypatch, scheme, variables, should_be_signed
):
    if "AWS_ACCESS_KEY_ID" in variables:
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hunter2")
    for name, value in variables.items():
        monkeypatch.setenv(name, value.format(same_server=web.url, other_server=other_web.url))
    assert_batches_hold(cpu_loader(bucket_spec | {"files": f"{scheme}://bucket/a.npy"}))
    assert web.requests
    for request in web.requests:
        is_signed = "authorization" in request.lower() or "sig=" in request
        assert is_signed == should_be_signed
        assert_no_secret_in(request)


@pytest.mark.slow
def test_a_spawned_worker_reads_and_a_forked_one_says_why_it_cannot(bucket_spec, tmp_path):
    save_spec(tmp_path, **bucket_spec)
    code = """
        import pytest, torch
        from torch.utils.data import DataLoader
        from dali_cosmo import Samples

        def make_loader(start_method):
            return DataLoader(samples, 8, num_workers=1, multiprocessing_context=start_method)

        samples = Samples("spec.yaml")
        read_by_parent = torch.stack([torch.as_tensor(sample["x"]) for sample in samples])
        assert (next(iter(make_loader("spawn")))["x"] == read_by_parent).all()
        with pytest.raises(Exception, match='multiprocessing_context="spawn"'):
            list(make_loader("fork"))
    """
    run(python_command(code), cwd=tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("start_method", ["spawn", "fork"])
def test_any_worker_reads_from_the_web(web, tmp_path, start_method):
    save_spec(tmp_path, **serve_protected_file(web, "shards.zarr"))
    code = f"""
        import torch
        from dali_cosmo import Samples

        samples = Samples("spec.yaml")
        read_by_parent = torch.stack([torch.as_tensor(sample["x"]) for sample in samples])
        loader = torch.utils.data.DataLoader(
            samples, 8, num_workers=1, multiprocessing_context={start_method!r}, timeout=60
        )
        assert (next(iter(loader))["x"] == read_by_parent).all()
    """
    run(python_command(code), cwd=tmp_path)


def test_a_saved_catalog_holds_no_secret_and_outlasts_a_signature(web, tmp_path, monkeypatch):
    monkeypatch.setattr("dali_cosmo._catalog.saved._MANY_GROUPS", 1)  # so that it is saved
    serve_file(web, "plain.h5")
    np.save(web.folder / "labels.npy", np.arange(len(VALUES)))
    field = serve_file(web, "gzip.h5")["fields"]["x"]

    def spec_signed_with(signature):
        def url_of(name):
            return f"http://{LOGIN}@{web.host}/{name}?sig={signature}"

        entry = {"dataset": field["dataset"], "file": url_of("plain.h5")}
        return {
            "splits": {"train": {"files": url_of("gzip.h5")}, "val": {"files": url_of("plain.h5")}},
            "fields": {"x": field, "side": field | {"dataset": [entry]}},
            "labels": {"y": {"file": url_of("labels.npy")}},
        }

    def saved_catalogs():
        return set((tmp_path.parent / "caches").rglob("catalogues/*"))

    earlier_catalogs = saved_catalogs()
    for signature in ("0PENSESAME", "SESAME2"):
        assert Samples(spec_signed_with(signature), split="val")[3]["y"] == 3
    [catalog_file] = saved_catalogs() - earlier_catalogs
    assert_no_secret_in(catalog_file.read_bytes().decode("latin-1"))


def test_inspect_tries_its_spec_with_each_files_query_and_prints_none(web, cli):
    urls = []
    for number in (1, 2):
        np.save(web.folder / f"{number}.npy", VALUES)
        urls.append(f"http://{LOGIN}@{web.host}/get.npy?sig=0PENSESAME&id={number}")
    web.fault = lambda request: web.folder / f"{request.path.partition('id=')[2]}.npy"
    spec = cli("inspect", *urls, "--spec", "--json")
    assert spec["files"] == [f"{web.url}/get.npy"] * 2
    assert_no_secret_in(str(cli("inspect", *urls, "--spec")))
