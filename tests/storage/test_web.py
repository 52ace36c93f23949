"""Files on a web server: what is fetched, the cache, and failures."""

import itertools
import sys

import h5py
import numpy as np
import pytest
from storage.served import VALUES, assert_right, loader_of, served
from support import noise, one_epoch, overwrite, write

from dali_cosmo import DataError, Samples, SpecError

pytestmark = pytest.mark.slow

pytest.importorskip("obstore")
zarr = pytest.importorskip("zarr")

KINDS = ["plain.h5", "gzip.h5", "odd.h5", "a.npy", "a.bin", "a.zarr", "shards.zarr"]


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
        Samples(spec | {"files": "s3://bucket/a.npy", "storage": {"endpoint": web.url}})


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
