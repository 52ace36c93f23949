"""Files on a web server: what is fetched, what is cached, and what happens when requests fail."""

import base64
import hashlib
import itertools
import sys

import h5py
import numpy as np
import pytest
from storage.served import VALUES, assert_batches_hold, cpu_loader, serve_file
from storage.web import Delay
from support import noise, one_epoch, overwrite, write

from dali_cosmo import DataError, Samples, SpecError

pytestmark = pytest.mark.slow

pytest.importorskip("obstore")
zarr = pytest.importorskip("zarr")

EVERY_FORMAT = ["plain.h5", "gzip.h5", "scaleoffset.h5", "a.npy", "a.bin", "a.zarr", "shards.zarr"]


@pytest.mark.parametrize("name", EVERY_FORMAT)
def test_crops_and_a_label_table_from_every_format(web, name, engine):
    spec = serve_file(web, name) | {"crop": 40, "periodic": "xy", "epoch_size": 8}
    (web.folder / "table of [8].csv").write_text("y\n0\n1\n2\n3\n4\n5\n6\n7")
    spec["labels"] = {"y": {"file": f"{web.url}/table%20of%20[8].csv", "columns": "y"}}
    epoch = one_epoch("torch", spec, 4, ["x", "y"], **engine)
    for crop, row, origin in zip(epoch["x"], epoch["y"], epoch["origin"], strict=True):
        expected = np.roll(VALUES[row], -origin, (0, 1))[:40, :40]
        np.testing.assert_allclose(crop, expected, rtol=1e-7)


@pytest.mark.parametrize("name", ["plain.h5", "gzip.h5", "a.npy", "shards.zarr"])
def test_only_what_is_needed_is_fetched_with_neighbours_together(web, name):
    rows = [0, 1, 2, 6]
    spec = serve_file(web, name) | {"select": {"rows": rows}}
    with cpu_loader(spec, train=False, prefetch=0, threads=1) as loader:
        list(loader)  # which also fetches any index of chunks
        web.requests.clear()
        web.bytes_sent = 0
        assert_batches_hold(loader, VALUES[rows])
    assert len(web.data_requests()) == 2
    assert web.bytes_sent < 5 * VALUES[0].nbytes


def test_many_requests_are_in_flight(web):
    values = noise((64, 300, 128), "f4")
    spec = serve_file(web, "a.npy", values) | {"region": {"x": [0, 8]}}
    with cpu_loader(spec, 64, threads=1, prefetch=0) as loader:
        web.fault = lambda request: Delay(0.3)
        assert_batches_hold(loader, values[:, :8])
    assert web.most_delayed_at_once > 32


def test_of_a_large_blosc_chunk_only_some_blocks_are_fetched(web):
    values = noise((16, 512, 512), "f4")
    blosc = pytest.importorskip("numcodecs").Blosc()
    zarr.create_array(
        web.folder / "a.zarr", data=values, chunks=values.shape, compressors=blosc, zarr_format=2
    )
    samples = Samples({"files": f"{web.url}/a.zarr", "fields": {"x": {"axes": "nxy"}}})
    np.testing.assert_array_equal(samples[9]["x"], values[9])
    assert web.bytes_sent < values.nbytes // 8


def test_hdf5_metadata_is_read_in_few_requests_and_only_once(web):
    with h5py.File(web.folder / "a.h5", "w") as file:
        for number in range(200):
            file[f"run{number}/v"] = VALUES[0, :2, :2]
    fields = {"x": {"dataset": "run{n}/v", "axes": "xy"}}
    spec = {"files": f"{web.url}/a.h5", "match": r"run(?P<n>\d+)", "fields": fields}
    assert len(Samples(spec)) == 200
    assert len(web.data_requests()) <= 2

    web.requests.clear()
    assert len(Samples(spec)) == 200
    assert not web.data_requests()


@pytest.mark.parametrize("cache_kind", ["ram", "folder"])
@pytest.mark.parametrize("name", ["plain.h5", "gzip.h5", "a.zarr", "shards.zarr"])
def test_a_second_epoch_asks_for_no_data(web, tmp_path, name, cache_kind):
    spec = serve_file(web, name)
    cache = {"ram": "ram", "folder": tmp_path / "cache"}[cache_kind]
    # A web server cannot list a Zarr store, so nothing shows that it is still the one in RAM.
    is_cache_shared = cache_kind == "folder" or name.endswith(".h5")
    with cpu_loader(spec, cache=cache) as loader:
        assert_batches_hold(loader)
        web.requests.clear()
        assert_batches_hold(loader)
        if is_cache_shared:
            with cpu_loader(spec, cache=cache, seed=1) as another_rank:
                assert_batches_hold(another_rank)
        assert not web.data_requests()

        serve_file(web, name, VALUES + 1)
        assert_batches_hold(cpu_loader(spec, cache=cache), VALUES + 1)


def test_the_cache_keeps_its_size_drops_what_is_old_and_survives_damage(web, tmp_path, caplog):
    def cached_copies():
        return sorted((tmp_path / "cache").rglob("*.copy"))

    def cached_bytes():
        return sum(path.stat().st_blocks * 512 for path in cached_copies())

    values = noise((40, 64, 512), "f4")  # 5.2 MB
    options = {"cache": tmp_path / "cache", "cache_size": "3.2 MB"}
    with cpu_loader(serve_file(web, "a.npy", values), **options) as loader:
        assert_batches_hold(loader, values)
        assert_batches_hold(loader, values)
    assert 3e6 < cached_bytes() <= 3.2e6
    assert "cache_size" in caplog.text

    smaller_spec = serve_file(web, "a.bin", values[:20])
    assert_batches_hold(cpu_loader(smaller_spec, **options), values)
    web.requests.clear()
    assert_batches_hold(cpu_loader(smaller_spec, **options), values)
    assert not web.data_requests()
    assert cached_bytes() <= 3.2e6

    for path in cached_copies():
        overwrite(path, 0, b"damage")
    assert_batches_hold(cpu_loader(smaller_spec, **options), values)

    with pytest.raises(SpecError, match="bounds a cache"):
        cpu_loader(smaller_spec, cache=None, cache_size=5)


def test_the_ram_cache_of_a_store_that_cannot_be_listed_is_not_reused(web):
    spec = serve_file(web, "a.zarr")
    with cpu_loader(spec | {"files": spec["files"] + "/"}, cache="ram") as first_loader:
        assert_batches_hold(first_loader)
        zarr.open_array(web.folder / "a.zarr")[...] = -VALUES
        assert_batches_hold(cpu_loader(spec, cache="ram"), -VALUES)


@pytest.mark.parametrize("name", ["plain.h5", "shards.zarr"])
@pytest.mark.parametrize("fault", [429, 500, 503, "reset", "cut"])
def test_transient_errors_are_tried_again(web, name, fault):
    spec = serve_file(web, name)
    faults = itertools.cycle([None, fault, fault])
    web.fault = lambda request: next(faults)
    assert_batches_hold(cpu_loader(spec))


def test_a_server_that_falls_silent_is_asked_again(web, monkeypatch):
    loader = cpu_loader(serve_file(web, "a.npy"))
    monkeypatch.setenv("DALI_COSMO_RETRY_SECONDS", "2")
    faults = iter([Delay(30)])
    web.fault = lambda request: next(faults, None)
    assert_batches_hold(loader)


@pytest.mark.parametrize("name", ["redirects.npy", "certificate.zarr"])
def test_a_files_name_does_not_decide_whether_to_retry(web, name):
    faults = iter(["reset"] * 3)
    web.fault = lambda request: next(faults, None)
    assert_batches_hold(cpu_loader(serve_file(web, name)))


@pytest.mark.parametrize("when", ["listing", "reading"])
@pytest.mark.parametrize("name", ["gzip.h5", "scaleoffset.h5", "a.zarr"])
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
    web, monkeypatch, when, name, fault, message
):
    def fail_for_data(request):
        is_hdf5_file_or_zarr_chunk = request.path[-1].isdigit()
        return fault if is_hdf5_file_or_zarr_chunk else None

    spec = serve_file(web, name)
    loader = None
    if when == "reading":
        loader = cpu_loader(spec, 8, prefetch=0)
        web.fault = fail_for_data
    else:
        web.fault = lambda request: fault
    if fault in (503, "reset"):
        monkeypatch.setenv("DALI_COSMO_RETRY_SECONDS", "0.1")
    with pytest.raises(DataError, match=f"{web.url}/{name}.*({message}|not answered)"):
        list(loader or cpu_loader(spec))


def test_a_chunk_that_is_missing_is_the_fill_value_unless_all_is_missing(web):
    spec = serve_file(web, "a.zarr")
    (web.folder / "a.zarr/3.1.0").unlink()
    expected = VALUES.copy()
    expected[3, 32:] = 0
    assert_batches_hold(cpu_loader(spec), expected)

    loader = cpu_loader(spec)
    web.fault = lambda request: 404
    with pytest.raises(DataError, match="was deleted"):
        list(loader)


@pytest.mark.parametrize("name", EVERY_FORMAT)
@pytest.mark.parametrize("new_values", [VALUES + 1, VALUES[:1]], ids=["as long", "shorter"])
def test_an_object_that_changes_is_an_error(web, name, new_values):
    with cpu_loader(serve_file(web, name), 8, prefetch=0) as loader:
        assert_batches_hold(loader)
        serve_file(web, name, new_values)
        with pytest.raises(DataError, match="has changed|was deleted"):
            list(loader)


def test_a_server_that_shows_no_versions_is_refused(web):
    web.fault = lambda request: "no versions"
    with pytest.raises(DataError, match="a.npy: is on a server that gives neither an ETag"):
        Samples(serve_file(web, "a.npy"))


def test_what_refers_to_other_files_is_refused(web):
    write(web.folder / "other.h5", {"v": VALUES + 1})
    with h5py.File(web.folder / "a.h5", "w") as file:
        file["v"] = VALUES
        file["link"] = h5py.ExternalLink("other.h5", "v")
        file["soft"] = h5py.SoftLink("link")
        external_storage = [("other.h5", 0, VALUES.nbytes)]
        file.create_dataset("external", VALUES.shape, "f4", external=external_storage)

        layout = h5py.VirtualLayout(VALUES.shape, "f4")
        layout[...] = h5py.VirtualSource("other.h5", "v", VALUES.shape)
        file.create_virtual_dataset("virtual", layout)

        layout = h5py.VirtualLayout(VALUES.shape, "f4")
        layout[:5] = h5py.VirtualSource(file["v"])[:5]
        file.create_virtual_dataset("virtual_in_same_file", layout, fillvalue=7)

    def spec_for(dataset):
        return {"files": f"{web.url}/a.h5", "fields": {"x": {"dataset": dataset, "axes": "nxy"}}}

    for dataset in ("link", "soft", "virtual", "external"):
        with pytest.raises(DataError, match="Only a local file can refer to others"):
            Samples(spec_for(dataset))
    expected = VALUES.copy()
    expected[5:] = 7
    assert_batches_hold(cpu_loader(spec_for("virtual_in_same_file")), expected)


def test_mistakes_name_their_cause(web, monkeypatch):
    spec = serve_file(web, "a.npy")
    messages = {"b.npy": "no such file", "*.npy": "cannot list", "b.zarr": "no such"}
    for name, message in messages.items():
        with pytest.raises(DataError, match=message):
            Samples(spec | {"files": f"{web.url}/{name}"})
    with pytest.raises(SpecError, match="ftp:// cannot be read in place"):
        Samples(spec | {"files": f"ftp://{web.host}/a.npy"})
    with pytest.raises(SpecError, match=r"s3\+http:// cannot be read in place"):
        Samples(spec | {"files": f"s3+http://{web.host}/a.npy"})
    monkeypatch.setitem(sys.modules, "obstore", None)
    with pytest.raises(SpecError, match=r"pip install 'dali-cosmo\[obstore\]'"):
        Samples(spec | {"files": "s3://bucket/a.npy", "storage": {"endpoint": web.url}})


def test_threads_share_an_array_that_zarr_python_reads_also_after_a_denial(web):
    bz2 = pytest.importorskip("numcodecs").BZ2(1)  # which our kernels cannot decode
    storage = {"chunks": (1, 64, 512), "compressors": bz2, "zarr_format": 2}
    zarr.create_array(web.folder / "a.zarr", name="a", data=VALUES, **storage)
    spec = {"files": f"{web.url}/a.zarr", "fields": {"x": {"dataset": "a", "axes": "nxy"}}}
    assert_batches_hold(cpu_loader(spec, 2, threads=4))

    samples = Samples(spec)
    web.fault = lambda request: 403 if "a/.zarray" in request.path else None
    with pytest.raises(DataError, match="denied"):
        samples[0]
    web.fault = lambda request: None
    np.testing.assert_array_equal(samples[0]["x"], VALUES[0])


def test_a_fraction_ranks_urls_that_differ_only_in_their_query_by_lasting_names(web, tmp_path):
    """A split by a label ranks words as a split by file ranks names, so it gives the answer."""
    queries = [f"id={number}" for number in range(16)]
    names = []
    for query in queries:
        query_hash = hashlib.sha256(ascii(["/a.npy", query]).encode()).digest()[:10]
        names.append(f"http+{base64.b32encode(query_hash).decode().lower()}://{web.host}/a.npy")
    (tmp_path / "names.csv").write_text("\n".join(["name", *names]))
    np.save(tmp_path / "rows.npy", np.arange(16, dtype="f4").reshape(16, 1, 1))
    by_label = {
        "files": tmp_path / "rows.npy",
        "fields": {"x": {"axes": "nxy"}},
        "labels": {"name": {"file": tmp_path / "names.csv", "columns": "name", "classes": names}},
        "splits": {"val": {"fraction": 0.5, "by": "name"}},
    }
    expected = [sample["x"].item() for sample in Samples(by_label, split="val")]

    for number in range(16):
        np.save(web.folder / f"{number}.npy", np.full((1, 1, 1), number, "f4"))
    web.fault = lambda request: web.folder / f"{request.path.partition('id=')[2]}.npy"
    by_file = {
        "files": [f"{web.url}/a.npy?{query}" for query in queries],
        "fields": {"x": {"axes": "nxy"}},
        "splits": {"val": {"fraction": 0.5, "by": "file"}},
    }
    assert len(expected) == 8
    assert [sample["x"].item() for sample in Samples(by_file, split="val")] == expected


@pytest.mark.parametrize("shards", [None, (2, 64, 512)])
def test_zarr_arrays_with_the_same_keys_on_two_servers_stay_apart(web, other_web, shards):
    other_web.folder = web.folder.parent / "other web"
    for server, values in ((web, VALUES), (other_web, -VALUES)):
        zarr.create_array(server.folder / "a.zarr", data=values, chunks=(1, 64, 512), shards=shards)
    urls = [f"{web.url}/a.zarr", f"{other_web.url}/a.zarr"]
    spec = {"files": urls, "fields": {"x": {"axes": "nxy"}}}
    with cpu_loader(spec, 2 * len(VALUES), threads=1) as loader:
        assert_batches_hold(loader, np.concatenate([VALUES, -VALUES]))
