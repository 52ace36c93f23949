"""Files on a web server: what is fetched, the cache, failures and secrets."""

import base64
import itertools
import json
import sys
import traceback

import h5py
import numpy as np
import pytest
from storage.web import Web
from support import noise, one_epoch, overwrite, python_command, run, saved, write

from dali_cosmo import DataError, Samples, Spec, SpecError
from dali_cosmo._storage import requests
from dali_cosmo.torch import Loader

pytest.importorskip("obstore")
zarr = pytest.importorskip("zarr")

VALUES = noise((8, 64, 512), "f4")  # 128 KiB a sample
KINDS = ["plain.h5", "gzip.h5", "odd.h5", "a.npy", "a.bin", "a.zarr", "shards.zarr"]


@pytest.fixture
def web(tmp_path, monkeypatch):
    monkeypatch.setattr(requests, "_FIRST_PAUSE", 0.002)
    monkeypatch.setenv("DALI_COSMO_RETRY_SECONDS", "20")
    (tmp_path / "web").mkdir()
    yield (server := Web(tmp_path / "web"))
    server.close()


def served(web, kind, values=VALUES):
    path, field = web.folder / kind, {"axes": "nxy"}
    if kind.endswith(".h5"):
        own = {"gzip.h5": {"compression": 1}, "odd.h5": {"scaleoffset": 9}}.get(kind)
        values = values.astype("f8") if kind == "odd.h5" else values
        write(path, {"v": values}, **(own | {"chunks": (1, 32, 512)} if own else {}))
        field["dataset"] = "v"
    elif kind.endswith(".zarr"):
        stored = {"shards": (4, 64, 512)} if kind == "shards.zarr" else {"zarr_format": 2}
        zarr.create_array(path, data=values, chunks=(1, 32, 512), overwrite=True, **stored)
    elif kind.endswith(".npy"):
        np.save(path, values)
    else:
        values.tofile(path)
        field["raw"] = {"dtype": "f4", "shape": [-1, *values.shape[1:]]}
    return {"files": f"{web.url}/{kind}", "fields": {"x": field}}


def assert_right(batches, values=VALUES):
    rows = 0
    for batch in batches:
        np.testing.assert_allclose(batch["x"], values[batch["index"].numpy()], rtol=1e-7)
        rows += len(batch["x"])
    assert rows


def loader_of(spec, batch_size=4, **options):
    return Loader(spec, batch_size, device="cpu", **options)


@pytest.mark.parametrize("kind", KINDS)
def test_crops_and_a_label_table_from_every_format(web, kind, engine):
    spec = served(web, kind) | {"crop": 40, "periodic": "xy", "epoch_size": 8}
    (web.folder / "table of [8].csv").write_text("y\n" + "\n".join(map(str, range(8))))
    spec["labels"] = {"y": {"file": f"{web.url}/table%20of%20[8].csv", "columns": "y"}}
    epoch = one_epoch("torch", spec, 4, ["x", "y"], **engine)
    for x, y, origin in zip(epoch["x"], epoch["y"], epoch["origin"], strict=True):
        np.testing.assert_allclose(x, np.roll(VALUES[y], -origin, (0, 1))[:40, :40], rtol=1e-7)


@pytest.mark.parametrize("kind", ["plain.h5", "gzip.h5", "a.npy", "shards.zarr"])
def test_only_what_is_needed_is_fetched_with_neighbours_together(web, kind):
    spec = served(web, kind) | {"select": {"rows": [0, 1, 2, 6]}}
    with loader_of(spec, train=False, prefetch=0, threads=1) as loader:
        list(loader), web.requests.clear()
        web.sent = 0
        assert_right(loader, VALUES[[0, 1, 2, 6]])
    assert len(web.gets()) == 2 and web.sent < VALUES.nbytes * 5 // 8


def test_many_requests_are_in_flight(web):
    spec = served(web, "a.npy", values := noise((64, 300, 128), "f4")) | {"region": {"x": [0, 8]}}
    with loader_of(spec, 64, threads=1, prefetch=0) as loader:
        web.fault = lambda _: 0.3
        assert_right(loader, values[:, :8])
    assert web.most_waiting > 32


def test_of_a_large_blosc_chunk_only_some_blocks_are_fetched(web):
    values, blosc = noise((16, 512, 512), "f4"), pytest.importorskip("numcodecs").Blosc()
    stored = {"chunks": values.shape, "compressors": blosc, "zarr_format": 2}
    zarr.create_array(web.folder / "a.zarr", data=values, **stored)
    samples = Samples({"files": f"{web.url}/a.zarr", "fields": {"x": {"axes": "nxy"}}})
    assert (samples[9]["x"] == values[9]).all() and web.sent < values.nbytes // 8


def test_hdf5_metadata_is_read_in_few_requests_and_only_once(web):
    with h5py.File(web.folder / "a.h5", "w") as file:
        for number in range(200):
            file[f"run{number}/v"] = VALUES[0, :2, :2]
    fields = {"x": {"dataset": "run{n}/v", "axes": "xy"}}
    spec = {"files": f"{web.url}/a.h5", "match": r"run(?P<n>\d+)", "fields": fields}
    assert len(Samples(spec)) == 200 and len(web.gets()) <= 2
    web.requests.clear()
    assert len(Samples(spec)) == 200 and not web.gets()


@pytest.mark.parametrize("cache", ["ram", "folder"])
@pytest.mark.parametrize("kind", ["plain.h5", "gzip.h5", "a.zarr", "shards.zarr"])
def test_a_second_epoch_asks_for_no_data(web, tmp_path, kind, cache):
    spec, cache = served(web, kind), cache if cache == "ram" else tmp_path / cache
    with loader_of(spec, cache=cache) as loader:
        assert_right(loader), web.requests.clear()
        assert_right(loader)
        if cache != "ram" or kind.endswith(
            ".h5"
        ):  # Zarr on the web cannot show that it is the same
            with loader_of(spec, cache=cache, seed=1) as another_rank:
                assert_right(another_rank)
        assert not web.gets()
        served(web, kind, VALUES + 1)
        assert_right(loader_of(spec, cache=cache), VALUES + 1)


def test_the_cache_keeps_its_size_drops_what_is_old_and_survives_damage(web, tmp_path, caplog):
    def held():
        return sorted((tmp_path / "cache").rglob("*.block"))

    values, options = (
        noise((40, 64, 512), "f4"),
        {"cache": tmp_path / "cache", "cache_size": "3.2 MB"},
    )
    with loader_of(served(web, "a.npy", values), **options) as loader:
        assert_right(loader, values), assert_right(loader, values)
    assert (
        3e6 < sum(path.stat().st_size for path in held()) <= 3.2e6 and "cache_size" in caplog.text
    )
    spec = served(web, "a.bin", values[:20])
    assert_right(loader_of(spec, **options), values), web.requests.clear()
    assert_right(loader_of(spec, **options), values)
    assert not web.gets() and sum(path.stat().st_size for path in held()) <= 3.2e6
    for path in held():
        overwrite(path, 0, b"damage")
    assert_right(loader_of(spec, **options), values)
    with pytest.raises(SpecError, match="bounds a cache folder"):
        loader_of(spec, cache_size=5)


@pytest.mark.parametrize("kind", ["plain.h5", "shards.zarr"])
@pytest.mark.parametrize("fault", [429, 500, 503, "reset", "cut"])
def test_passing_failures_are_tried_again(web, kind, fault):
    spec, turns = served(web, kind), itertools.count()
    web.fault = lambda _: fault if next(turns) % 3 else None
    assert_right(loader_of(spec))


def test_a_server_that_falls_silent_is_asked_again(web, monkeypatch):
    loader, faults = loader_of(served(web, "a.npy")), [30.0]
    monkeypatch.setenv("DALI_COSMO_RETRY_SECONDS", "2")
    web.fault = lambda _: faults.pop() if faults else None
    assert_right(loader)


@pytest.mark.parametrize("when", ["listing", "reading"])
@pytest.mark.parametrize("kind", ["gzip.h5", "odd.h5", "a.zarr"])
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (503, "503 Service Unavailable, for 0.1 s"),
        ("reset", "hangs up"),
        (403, "is denied"),
        (401, "is denied"),
        (400, "400 Bad Request"),
        ("no ranges", "ignores requests for a range"),
        ("wrong status", "ignores requests for a range"),
    ],
)
def test_lasting_failures_are_errors_and_never_the_fill_value(
    web, monkeypatch, when, kind, fault, message
):
    spec = served(web, kind)
    loader = loader_of(spec, 8, prefetch=0) if when == "reading" else None
    monkeypatch.setenv("DALI_COSMO_RETRY_SECONDS", "0.1" if fault in (503, "reset") else "20")
    web.fault = lambda request: fault if when == "listing" or request.path[-1].isdigit() else None
    with pytest.raises(DataError, match=f"{web.url}/{kind}.*({message}|not answered)"):
        list(loader or loader_of(spec))


def test_a_chunk_that_is_missing_is_the_fill_value_unless_all_is_missing(web):
    spec, wanted = served(web, "a.zarr"), VALUES.copy()
    (web.folder / "a.zarr/3.1.0").unlink()
    wanted[3, 32:] = 0
    assert_right(loader_of(spec), wanted)
    loader, web.fault = loader_of(spec), lambda _: 404
    with pytest.raises(DataError, match="was deleted"):
        list(loader)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("new", [VALUES + 1, VALUES[:1]], ids=["as long", "shorter"])
def test_an_object_that_changes_is_an_error(web, kind, new):
    with loader_of(served(web, kind), 8, prefetch=0) as loader:
        assert_right(loader), served(web, kind, new)
        with pytest.raises(DataError, match="has changed|was deleted"):
            list(loader)


def test_what_refers_to_other_files_is_refused(web):
    write(web.folder / "other.h5", {"v": VALUES + 1})
    with h5py.File(web.folder / "a.h5", "w") as file:
        file["v"], file["link"] = VALUES, h5py.ExternalLink("other.h5", "v")
        file["soft"], layout = h5py.SoftLink("link"), h5py.VirtualLayout(VALUES.shape, "f4")
        layout[...] = h5py.VirtualSource("other.h5", "v", VALUES.shape)
        file.create_virtual_dataset("virtual", layout)
        file.create_dataset(
            "external", VALUES.shape, "f4", external=[("other.h5", 0, VALUES.nbytes)]
        )
        layout = h5py.VirtualLayout(VALUES.shape, "f4")
        layout[:5] = h5py.VirtualSource(file["v"])[:5]
        file.create_virtual_dataset("own", layout, fillvalue=7)

    def spec(name):
        return {"files": f"{web.url}/a.h5", "fields": {"x": {"dataset": name, "axes": "nxy"}}}

    for name in ("link", "soft", "virtual", "external"):
        with pytest.raises(DataError, match="Only a local file can refer to others"):
            Samples(spec(name))
    assert_right(loader_of(spec("own")), np.where(np.arange(8)[:, None, None] < 5, VALUES, 7))


def test_mistakes_name_their_cause(web, monkeypatch):
    spec = served(web, "a.npy")
    for files, message in {
        "b.npy": "no such file",
        "*.npy": "cannot list",
        "b.zarr": "no such",
    }.items():
        with pytest.raises(DataError, match=message):
            Samples(spec | {"files": f"{web.url}/{files}"})
    with pytest.raises(SpecError, match="ftp:// cannot be read in place"):
        Samples(spec | {"files": "ftp://127.0.0.1/a.npy"})
    monkeypatch.setitem(sys.modules, "obstore", None)
    with pytest.raises(SpecError, match=r"pip install 'dali-cosmo\[obstore\]'"):
        Samples(spec)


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
    assert web.sent and not [each for each in web.gets() if "bytes=0-0" not in each]


def test_the_ram_cache_of_a_store_that_cannot_be_listed_is_not_reused(web):
    spec = served(web, "a.zarr")
    with loader_of(spec | {"files": spec["files"] + "/"}, cache="ram") as first:
        assert_right(first)
        zarr.open_array(web.folder / "a.zarr")[...] = -VALUES
        assert_right(loader_of(spec, cache="ram"), -VALUES)


def test_a_server_that_shows_no_versions_is_refused(web):
    web.fault = lambda _: "no versions"
    with pytest.raises(DataError, match="a.npy: is on a server that gives neither an ETag"):
        Samples(served(web, "a.npy"))


@pytest.mark.parametrize("name", ["redirects.npy", "certificate.zarr"])
def test_a_files_name_does_not_decide_whether_to_retry(web, name):
    faults = iter(["reset"] * 3)
    web.fault = lambda _: next(faults, None)
    assert_right(loader_of(served(web, name)))


def test_threads_share_an_array_that_zarr_python_reads_also_after_a_denial(web):
    stored = {"chunks": (1, 64, 512), "compressors": pytest.importorskip("numcodecs").BZ2(1)}
    zarr.create_array(web.folder / "a.zarr", name="a", data=VALUES, zarr_format=2, **stored)
    spec = {"files": f"{web.url}/a.zarr", "fields": {"x": {"dataset": "a", "axes": "nxy"}}}
    assert_right(loader_of(spec, 2, threads=4))
    samples, web.fault = Samples(spec), lambda r: 403 if "a/.zarray" in r.path else None
    with pytest.raises(DataError, match="denied"):
        samples[0]
    web.fault = lambda _: None
    assert (samples[0]["x"] == VALUES[0]).all()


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
    saved(tmp_path, **guarded(web, "shards.zarr"))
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
