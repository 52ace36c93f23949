"""Fixtures that start servers on this machine, and keep the tests away from any real cloud."""

import os
import shutil

import pytest
from storage.nginx import NGINX_PROGRAM, Nginx
from storage.served import serve_file
from storage.web import WebServer

from benchmarks import servers
from dali_cosmo._storage.stores import backoff


@pytest.fixture(autouse=True, scope="module")
def no_cloud_is_reached():
    with pytest.MonkeyPatch.context() as monkeypatch:
        for name in list(os.environ):
            if name.startswith(("AWS_", "GOOGLE_", "AZURE_")):
                monkeypatch.delenv(name)
        for name, value in servers.without_clouds().items():
            monkeypatch.setenv(name, value)
        yield


@pytest.fixture
def web(tmp_path, monkeypatch):
    """A web server for an empty folder. Failed requests are repeated with hardly a pause."""
    monkeypatch.setattr(backoff, "_FIRST_PAUSE_SECONDS", 0.002)
    monkeypatch.setenv("DALI_COSMO_RETRY_SECONDS", "20")
    folder = tmp_path / "web"
    folder.mkdir()
    server = WebServer(folder)
    yield server
    server.close()


@pytest.fixture
def other_web(web):
    """A second web server for the same folder."""
    server = WebServer(web.folder)
    yield server
    server.close()


@pytest.fixture
def bucket_spec(web):
    """A spec for s3://bucket/a.npy, with `web` as its endpoint. That cannot list the bucket."""
    (web.folder / "bucket").mkdir()
    spec = serve_file(web, "bucket/a.npy")
    return spec | {"files": "s3://bucket/a.npy", "storage": {"endpoint": web.url}}


@pytest.fixture
def nginx(tmp_path_factory):
    if not (NGINX_PROGRAM and shutil.which("openssl")):
        pytest.skip("needs nginx and openssl; on Debian, install nginx-light and openssl")
    server = Nginx(tmp_path_factory.mktemp("nginx"))
    yield server
    server.close()
