"""A real S3 server, SeaweedFS, which these tests start and stop."""

import json
import threading

import numpy as np
import pytest
import yaml
from support import TORCHRUN, noise, numbered_shards, one_epoch, run, saved, write

from benchmarks import servers
from dali_cosmo import DataError, Samples, Spec
from dali_cosmo.torch import Loader

pytest.importorskip("obstore"), pytest.importorskip("s3fs")
zarr = pytest.importorskip("zarr")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not servers.weed(), reason=servers.NOT_INSTALLED),
]

VALUES = noise((12, 16, 16), "f4")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    yield (seaweed := servers.Seaweed(tmp_path_factory.mktemp("seaweed")))
    seaweed.stop()


@pytest.fixture
def put(server, tmp_path, monkeypatch):
    """Uploads the test's folder, and gives a spec for some files of it."""
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", servers.KEY)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", servers.SECRET)

    def put(files, **field):
        folder = server.upload(tmp_path, tmp_path.name)
        keys = {"files": f"{folder}/{files}", "storage": {"endpoint": server.endpoint}}
        return keys | {"fields": {"x": {"axes": "nxy", **field}}}

    return put


def test_captures_side_files_and_odd_names(put, tmp_path, framework):
    for run_number, values in enumerate(np.split(VALUES, 3)):
        (folder := tmp_path / f"Tvir[4, 6] é+%41/run{run_number}").mkdir(parents=True)
        write(folder / "a.h5", {"v": values}, compression="gzip")
        np.save(folder / "b.npy", -values)
        zarr.create_array(tmp_path / f"c{run_number}", data=2 * values, chunks=(1, 8, 8))
    np.savetxt(tmp_path / "table.txt", [5, 6, 7])
    spec = put("**/run{n}/*.h5", dataset="v")
    root = spec["files"].partition("/**")[0]
    spec["fields"] |= {
        "b": {"file": "{dir}/b.npy", "axes": "nxy"},
        "c": {"file": root + "/c{n}", "axes": "nxy"},
    }
    spec["labels"] = {"y": {"file": f"{root}/table.txt", "row": "{n}", "columns": 0}}
    epoch = one_epoch(framework, spec, 4, ["x", "b", "c", "y"])
    wanted = VALUES[epoch["index"]]
    assert (
        (epoch["x"] == wanted).all()
        and (epoch["b"] == -wanted).all()
        and (epoch["c"] == 2 * wanted).all()
    )
    assert (epoch["y"] == 5 + epoch["index"] // 4).all()
    assert Samples(spec).locate(0).file == f"{root}/Tvir[4, 6] é+%41/run0/a.h5"


def test_listings_of_over_a_thousand_keys(put, tmp_path, server):
    values = np.arange(1100 * 4, dtype="f4").reshape(-1, 2, 2) + 1
    for step, frame in enumerate(values):
        np.save(tmp_path / f"snap_{step}.npy", frame)
    zarr.create_array(tmp_path / "a.zarr", data=values, chunks=(1, 2, 2))
    spec = put("snap_{step}.npy", axes="xy", frames=0) | {"join": {"t": "step"}}
    chunked = spec | {"files": spec["files"].replace("snap_{step}.npy", "*.zarr"), "join": None}
    for own in (spec, chunked | {"fields": {"x": {"axes": "nxy"}}}):
        assert (one_epoch("torch", own, 100, ["x"], train=False)["x"] == values).all()
    relay = servers.Relay(server.port)
    for _ in range(2):
        relay.requests.clear()
        assert len(Samples(spec | {"storage": {"endpoint": relay.endpoint}})) == 1100
    assert len(relay.requests) < 12
    relay.close()


@pytest.mark.parametrize("change", ["rewritten", "deleted"])
def test_a_chunk_that_changes_before_its_first_read(put, tmp_path, server, change):
    zarr.create_array(tmp_path / "a.zarr", data=VALUES, chunks=(1, 16, 16), compressors=None)
    loader = Loader(spec := put("a.zarr"), 12)
    key = f"{spec['files']}/c/7/0/0"
    server.files.pipe(key, VALUES[0].tobytes()) if change == "rewritten" else server.files.rm(key)
    with pytest.raises(DataError, match=r"s3://data/.*c/7/0/0 (has changed|was deleted)"):
        list(loader)


def test_credentials_from_a_file_and_wrong_ones(put, tmp_path, server, monkeypatch):
    np.save(tmp_path / "a.npy", VALUES)
    spec = put("a.npy")
    with pytest.raises(DataError, match="is denied.*drop `anonymous`"):
        Samples(spec | {"storage": {"endpoint": server.endpoint, "anonymous": True}})
    with pytest.raises(DataError, match="in no bucket|no such file"):
        Samples(spec | {"files": "s3://other/*.npy"})
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hunter2")
    with pytest.raises(DataError, match=r"^s3://data/\w+/a.npy: is denied") as caught:
        Samples(spec)
    assert "hunter2" not in str(caught.value) and servers.KEY not in str(caught.value)
    keys = f"aws_access_key_id = {servers.KEY}\naws_secret_access_key = {servers.SECRET}"
    (tmp_path / "credentials").write_text(f"[lab]\n{keys}\nendpoint_url = {server.endpoint}\n")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID"), monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    monkeypatch.setenv("AWS_PROFILE", "lab")
    assert (Samples(spec | {"storage": None})[3]["x"] == VALUES[3]).all()


def test_a_presigned_url(put, tmp_path, server):
    write(tmp_path / "a.h5", {"v": VALUES})
    spec = put("a.h5", dataset="v")
    signer = type(server.files)(
        key=servers.KEY,
        secret=servers.SECRET,
        endpoint_url=server.endpoint,
        config_kwargs={"signature_version": "s3v4"},
    )
    assert (Samples(spec | {"files": signer.url(spec["files"])})[3]["x"] == VALUES[3]).all()


def test_every_command(put, tmp_path, server, cli):
    for split, number in [("train", 0), ("train", 1), ("val", 2)]:
        group = zarr.open_group(tmp_path / f"set/{split}/{number}.zarr", mode="w")
        group.create_array("rho", data=VALUES + number, dimension_names=["sample", "y", "x"])
    folder = put("set")["files"]
    printed = cli("inspect", folder, "--endpoint", server.endpoint, "--spec").out
    keys = yaml.safe_load(printed)
    assert keys["splits"]["train"]["files"] == f"{folder}/train/*.zarr" and "s3+" not in printed
    assert keys["fields"] == {"rho": {"dataset": "rho", "axes": "nyx"}}
    spec = saved(tmp_path, **keys)
    assert cli("check", spec, "--deep", "--json")["splits"]["val"]["samples"] == 12
    assert cli("stats", spec, "--json")["rho"]["min"] == [VALUES.min()]
    assert cli("bench", spec, "--seconds=0.01", "--json")["samples_per_second"] > 0
    cli("preview", spec, "-o", tmp_path / "a.png")


def test_a_loop_goes_on_while_the_server_restarts(put, tmp_path, server):
    zarr.create_array(tmp_path / "a.zarr", data=VALUES, chunks=(1, 16, 16))
    batches = iter(Loader(put("a.zarr"), 1, prefetch=0, train=False, device="cpu"))
    found = [next(batches)]
    server.stop()
    (starter := threading.Timer(0.5, server.start)).start()
    found += batches
    starter.join()
    assert (np.concatenate([batch["x"] for batch in found]) == VALUES).all()


TRAIN = """
import json, os, sys, torch
from dali_cosmo.torch import Loader
torch.distributed.init_process_group("gloo")
torch.manual_seed(0)
last, rank, report = int(sys.argv[1]), torch.distributed.get_rank(), {}
for kind in ("zarr", "hdf5"):
    loader = Loader(f"{kind}.yaml", 2, device="cpu", outputs=["x", "y", "index"])
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    optimizer, log = torch.optim.SGD(model.parameters(), 0.3), []
    if os.path.exists(f"{kind}.pt"):
        weights, state, log = torch.load(f"{kind}.pt")
        model.load_state_dict(weights), loader.load_state_dict(state)
    while len(log) < last:
        for x, y, index in loader:
            optimizer.zero_grad()
            loss = (model(x.mean((1, 2, 3))[:, None] / 24)[:, 0] - y / 24).square().mean()
            loss.backward(), optimizer.step(), log.append([loss.item(), index.tolist()])
            if len(log) == last:
                break
    torch.distributed.barrier()
    if rank == 0:
        torch.save((model.state_dict(), loader.state_dict(), log), f"{kind}.pt")
        report[kind] = log, [each.item() for each in model.parameters()]
if rank == 0:
    print(json.dumps(report))
"""


def test_two_ranks_train_and_resume_exactly_after_a_restart(put, tmp_path, server):
    hdf5 = numbered_shards(tmp_path, [9, 7, 8], compression="gzip")
    group, samples = zarr.open_group(tmp_path / "all.zarr", mode="w"), list(Samples(hdf5))
    for name, key in {"cube": "x", "number": "y"}.items():
        data = np.array([sample[key] for sample in samples])
        group.create_array(
            name, data=data, chunks=(2, *data.shape[1:]), shards=(8, *data.shape[1:])
        )
    place = put("rec*.h5")
    keys = hdf5 | {
        "files": place["files"],
        "storage": place["storage"],
        "crop": 3,
        "epoch_size": 24,
    }
    for folder in (tmp_path / "whole", tmp_path / "broken"):
        folder.mkdir(), (folder / "train.py").write_text(TRAIN)
        Spec(**keys).save(folder / "hdf5.yaml")
        Spec(**keys | {"files": keys["files"].replace("rec*.h5", "all.zarr")}).save(
            folder / "zarr.yaml"
        )

    def train(folder, steps):
        return json.loads(run([*TORCHRUN, "train.py", steps], cwd=tmp_path / folder).stdout)

    whole, _ = train("whole", 40), train("broken", 9)
    server.stop(), server.start()
    assert train("broken", 40) == whole and whole["zarr"][0][0][1] == whole["hdf5"][0][0][1]
    for log, _ in whole.values():
        losses = [loss for loss, _ in log]
        assert sum(losses[-6:]) < 0.2 * sum(losses[:6])
