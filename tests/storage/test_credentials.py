"""Logins, signatures and keys are used, never shown, and go to no other server."""

import base64
import json
import traceback

import numpy as np
import pytest
from storage.served import VALUES, assert_right, loader_of, served
from storage.web import Web
from support import python_command, run, saved

from dali_cosmo import DataError, Samples, Spec, SpecError

pytest.importorskip("obstore")
pytest.importorskip("zarr")

LOGIN, QUERY = "me:hunter2", "sig=0PENSESAME&v=1"


def guarded(web, kind):
    spec, basic = served(web, kind), f"Basic {base64.b64encode(LOGIN.encode()).decode()}"
    web.fault = lambda r: (
        None if (r.headers["Authorization"], r.path[-len(QUERY) :]) == (basic, QUERY) else 403
    )
    return spec | {"files": spec["files"].replace("//", f"//{LOGIN}@") + f"?{QUERY}"}


@pytest.mark.parametrize("kind", ["gzip.h5", "a.zarr"])
def test_passwords_and_signatures_are_used_and_never_shown(
    web, tmp_path, kind, cli, caplog, monkeypatch
):
    monkeypatch.setattr("dali_cosmo._catalog.saved._MANY_GROUPS", 1)
    spec = guarded(web, kind)
    spec["fields"]["side"] = spec["fields"]["x"] | {"file": spec["files"]}
    with loader_of(spec, cache=tmp_path / "cache") as loader:
        assert_right(loader)
        texts = [json.dumps(loader.state_dict()), repr(loader), repr(loader.spec)]
    texts += [
        str(Samples(spec).locate(0)),
        *cli("inspect", spec["files"]),
        *cli("inspect", spec["files"], "--spec"),
    ]
    loader, web.fault = loader_of(spec, skip_errors=1), lambda _: 400
    for mistake in (
        lambda: list(loader),
        lambda: Samples(spec),
        lambda: Spec(**spec | {"crop": spec["files"] * 3}),
    ):
        with pytest.raises((DataError, SpecError)) as caught:
            mistake()
        texts += traceback.format_exception(caught.value)
    folders = tmp_path / "cache", tmp_path.parent / "caches"
    texts += (
        p.read_bytes().decode("latin-1") for f in folders for p in f.rglob("*") if p.is_file()
    )
    assert not [text for text in (*texts, caplog.text) if "hunter2" in text or "SESAME" in text]


@pytest.mark.parametrize(
    "url",
    [
        "HTTP://me:hunter2@{}/a.npy?SESAME",
        " http://me:hunter2@{}/a.npy?sig='SESAME",
        "http://me:a/hunter2@{}/a.npy",
        "http://me:hunter2?b@{}/a.npy",
    ],
)
def test_a_mistyped_url_shows_no_secret_either(web, url, cli):
    spec = Spec(files=(url := url.format(web.url[7:])), fields={"x": {"axes": "nxy"}})
    with pytest.raises((DataError, SpecError)) as caught:
        Samples(spec)
    text = f"{caught.value} {spec!r} {cli('check', url, code=1)}"
    assert "hunter2" not in text and "SESAME" not in text and not web.requests


def test_a_query_may_choose_the_file_but_a_new_signature_keeps_the_cache(web, tmp_path):
    spec = served(web, "a.npy")
    np.save(other := web.folder / "b.npy", -VALUES)
    web.fault = lambda request: other if "id=2" in request.path else None
    queries = "?id=1&sig=a", "?id=2&sig=a", "", "?id=2&sig=b"
    loaders = [loader_of(spec | {"files": spec["files"] + q}, cache=tmp_path) for q in queries]
    for loader, sign in zip(loaders, (1, -1, 1, -1), strict=True):
        web.requests.clear()
        assert_right(loader, sign * VALUES)
    assert web.sent and not web.gets()


def test_credentials_go_to_no_other_server(web, tmp_path):
    spec, other = guarded(web, "a.npy"), Web(web.folder)
    np.savetxt(web.folder / "y.txt", np.arange(8))
    web.fault = lambda _: (other.url,)
    assert_right(loader_of(spec | {"labels": {"y": {"file": f"{other.url}/y.txt"}}}))
    other.close()
    assert other.requests and not [
        r for r in other.requests if "uthorization" in r or "?" in r.split()[1]
    ]


@pytest.mark.parametrize(
    ("scheme", "variables", "is_signed"),
    [
        ("s3", {"AWS_ACCESS_KEY_ID": "minio"}, True),
        ("s3", {"AWS_ACCESS_KEY_ID": "AKIAX", "AWS_ENDPOINT_URL": "{url}"}, True),
        ("s3", {"AWS_ACCESS_KEY_ID": "AKIAX"}, False),
        ("s3", {"AWS_ACCESS_KEY_ID": "x", "AWS_SESSION_TOKEN": "t"}, False),
        ("s3", {"AWS_ACCESS_KEY_ID": "minio", "AWS_ENDPOINT_URL": "http://127.0.0.1:9"}, False),
        ("s3", {}, False),
        ("gs", {"GOOGLE_BEARER_TOKEN": "t"}, False),
        ("az", {"AZURE_STORAGE_ACCOUNT_NAME": "a", "AZURE_STORAGE_TOKEN": "t"}, False),
        ("az", {"AZURE_STORAGE_ACCOUNT_NAME": "a", "AZURE_STORAGE_SAS_KEY": "sig=t"}, False),
    ],
)
def test_an_endpoint_in_a_spec_gets_only_credentials_that_may_be_its_own(
    web, monkeypatch, scheme, variables, is_signed
):
    (web.folder / "bucket").mkdir()
    spec = served(web, "bucket/a.npy") | {"files": f"{scheme}://bucket/a.npy"}
    monkeypatch.setenv(
        "AWS_SECRET_ACCESS_KEY", "hunter2"
    ) if "AWS_ACCESS_KEY_ID" in variables else None
    for name, value in variables.items():
        monkeypatch.setenv(name, value.format(url=web.url))
    assert_right(loader_of(spec | {"storage": {"endpoint": web.url}}))
    assert {"uthorization" in each or "sig=" in each for each in web.requests} == {is_signed}
    assert not [each for each in web.requests if "hunter2" in each]


@pytest.mark.slow
def test_a_spawned_worker_reads_and_a_forked_one_says_why_it_cannot(web, tmp_path):
    (web.folder / "bucket").mkdir()
    in_a_bucket = {"files": "s3://bucket/a.npy", "storage": {"endpoint": web.url}}
    saved(tmp_path, **served(web, "bucket/a.npy") | in_a_bucket)
    code = """
        import pytest, torch
        from torch.utils.data import DataLoader
        from dali_cosmo import Samples
        samples = Samples("spec.yaml")
        here = torch.stack([torch.as_tensor(each["x"]) for each in samples])
        def batches(how):
            return DataLoader(samples, 8, num_workers=1, multiprocessing_context=how)
        assert (next(iter(batches("spawn")))["x"] == here).all()
        with pytest.raises(Exception, match='multiprocessing_context="spawn"'):
            list(batches("fork"))
    """
    run(python_command(code), cwd=tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["spawn", "fork"])
def test_any_worker_reads_from_the_web(web, tmp_path, how):
    saved(tmp_path, **guarded(web, "shards.zarr"))
    code = f"""
        import torch
        from dali_cosmo import Samples
        samples = Samples("spec.yaml")
        here = torch.stack([torch.as_tensor(each["x"]) for each in samples])
        batches = torch.utils.data.DataLoader(
            samples, 8, num_workers=1, multiprocessing_context={how!r}, timeout=60
        )
        assert (next(iter(batches))["x"] == here).all()
    """
    run(python_command(code), cwd=tmp_path)
