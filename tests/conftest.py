"""The environment and the fixtures that all tests share."""

import importlib.util
import json
import os
import re
import sys
import warnings
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # or torch spins while other tests run
# The tests may themselves run inside a batch job.
LAUNCHER_VARIABLE = re.compile(
    r"(SLURM|OMPI|PMIX?|PALS|JSM|MV2|FLUX)_|TF_CONFIG$|(HOROVOD_)?(LOCAL_)?(RANK|(WORLD_)?SIZE)$"
)
for name in list(os.environ):
    if LAUNCHER_VARIABLE.match(name):
        del os.environ[name]

gpu_sim = None
if importlib.util.find_spec("gpu_sim"):
    gpu_sim = importlib.import_module("gpu_sim")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    from dali_cosmo._graph.cuda import gpu_count

    if not gpu_count():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="no GPU"))


@pytest.fixture(autouse=True)
def own_cache_folder(tmp_path_factory, monkeypatch):
    """Keep saved catalogs out of the user's cache. Kernels stay in it, to be compiled once."""
    from dali_cosmo import _sharing
    from dali_cosmo._os.machine import make_private_folder, user_cache

    def folder_for(kind):
        if kind == "kernels":
            return user_cache(kind)
        return make_private_folder(tmp_path_factory.getbasetemp() / "caches" / kind)

    monkeypatch.setattr(_sharing, "user_cache", folder_for)


@pytest.fixture(autouse=True)
def no_notices(monkeypatch):
    """Silence the notices of a slow start, since whether it is slow depends on the machine."""
    monkeypatch.setattr("dali_cosmo._notice._PATIENCE_SECONDS", 3600)


@pytest.fixture(autouse=True, scope="session")
def simulator_keeps_subnormals():
    """Start the simulator's thread from PyTorch. From TensorFlow, it would flush to zero."""
    if gpu_sim:
        importlib.import_module("torch").ones(1).cuda()


@pytest.fixture(autouse=True)
def no_refused_launch():
    """Fail if the simulator saw a launch that CUDA would refuse. DALI does not check them all."""
    if not gpu_sim:
        yield
        return
    before = gpu_sim.counts()
    yield
    assert not (gpu_sim.counts() - before)["refused_launches"]


@pytest.fixture
def simulator():
    if not gpu_sim:
        pytest.skip("needs the simulated GPU's counts")
    return gpu_sim


@pytest.fixture
def real_data():
    folder = os.environ.get("DALI_COSMO_TEST_DATA")
    if not folder:
        pytest.skip("DALI_COSMO_TEST_DATA is not set")
    return Path(folder).resolve()


@pytest.fixture(
    params=[
        pytest.param(("fused", "cpu"), id="fused"),
        pytest.param(("dali", "cpu"), id="dali", marks=pytest.mark.slow),
        pytest.param(("fused", "gpu"), id="fused-gpu", marks=pytest.mark.gpu),
        pytest.param(("dali", "gpu"), id="dali-gpu", marks=pytest.mark.gpu),
    ]
)
def engine(request):
    """Loader options for each engine on each device."""
    engine, device = request.param
    return {"engine": engine, "device": device}


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def jax(request):
    jax = pytest.importorskip("jax")
    if request.node.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        pytest.skip("this JAX has no CUDA")
    return jax


@pytest.fixture(
    params=[
        "torch",
        pytest.param("tensorflow", marks=pytest.mark.slow),
        pytest.param("jax", marks=pytest.mark.slow),
    ]
)
def framework(request):
    """The name of each framework. JAX has 64-bit types here.

    The quick tests of TensorFlow and JAX are in their own files.
    """
    if request.param == "jax":
        with request.getfixturevalue("jax").enable_x64(True):
            yield request.param
    else:
        yield request.param


@pytest.fixture
def shards(tmp_path):
    """A spec for 3 files of 5, 2 and 6 samples. Every value of sample i, and its label, is i."""
    from support import numbered_shards

    return numbered_shards(tmp_path, [5, 2, 6])


@pytest.fixture
def cli(monkeypatch, capsys):
    """A function that runs `dali-cosmo` in this process, and gives what it printed, or its JSON."""
    from dali_cosmo._cli import app

    monkeypatch.setattr("warnings.showwarning", warnings.showwarning)

    def call(*arguments, code=0):
        monkeypatch.setattr(sys, "argv", ["dali-cosmo", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            app.main()
        printed = capsys.readouterr()
        assert (ended.value.code or 0) == code, printed.err
        return json.loads(printed.out) if "--json" in arguments else printed

    return call
