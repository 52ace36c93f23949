import os
import re
import shutil

import pytest
from storage import nginx as real
from storage.web import Web

from benchmarks import servers
from dali_cosmo._storage.stores import backoff


@pytest.fixture(autouse=True, scope="module")
def no_cloud_is_reached():
    with pytest.MonkeyPatch.context() as patched:
        for name in [name for name in os.environ if re.match("AWS_|GOOGLE_|AZURE_", name)]:
            patched.delenv(name)
        for name, value in servers.without_clouds().items():
            patched.setenv(name, value)
        yield


@pytest.fixture
def web(tmp_path, monkeypatch):
    monkeypatch.setattr(backoff, "_FIRST_PAUSE_SECONDS", 0.002)
    monkeypatch.setenv("DALI_COSMO_RETRY_SECONDS", "20")
    (tmp_path / "web").mkdir()
    yield (server := Web(tmp_path / "web"))
    server.close()


@pytest.fixture
def nginx(tmp_path_factory):
    if not (real.PROGRAM and shutil.which("openssl")):
        pytest.skip("needs nginx and openssl; on Debian, install nginx-light and openssl")
    yield (server := real.Nginx(tmp_path_factory.mktemp("nginx")))
    server.close()
