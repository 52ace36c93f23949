import os
import re

import pytest

from benchmarks import servers


@pytest.fixture(autouse=True, scope="module")
def no_cloud_is_reached():
    with pytest.MonkeyPatch.context() as patched:
        for name in [name for name in os.environ if re.match("AWS_|GOOGLE_|AZURE_", name)]:
            patched.delenv(name)
        for name, value in servers.without_clouds().items():
            patched.setenv(name, value)
        yield
