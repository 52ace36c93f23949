"""Reading from a real S3 server, SeaweedFS, which these tests start and stop."""

import json
import threading

import numpy as np
import pytest
import yaml
from support import TORCHRUN, noise, numbered_shards, one_epoch, run, save_spec, write

from benchmarks import servers
from dali_cosmo import DataError, Samples, Spec
from dali_cosmo.torch import Loader

pytest.importorskip("obstore")
pytest.importorskip("s3fs")
zarr = pytest.importorskip("zarr")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not servers.weed(), reason=servers.NOT_INSTALLED),
]

VALUES = noise((12, 16, 16), "f4")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    seaweed = servers.Seaweed(tmp_path_factory.mktemp("seaweed"))
    yield seaweed
    seaweed.stop()


@pytest.fixture
def upload(server, tmp_path, monkeypatch):
    """A function that uploads `tmp_path`, and returns a spec whose field x is in some files."""
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", servers.KEY)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", servers.SECRET)

    def upload(pattern, **field_keys):
        folder_url = server.upload(tmp_path, tmp_path.name)
        return {
            "files": f"{folder_url}/{pattern}",
            "storage": {"endpoint": server.endpoint},
            "fields": {"x": {"axes": "nxy", **field_keys}},
        }

    return upload


def test_captures_side_files_and_odd_names(upload, tmp_path, framework):
    odd_name = "Tvir[4, 6] é+%41"
    for run_number, values in enumerate(np.split(VALUES, 3)):
        folder = tmp_path / odd_name / f"run{run_number}"
        folder.mkdir(parents=True)
        write(folder / "a.h5", {"v": values}, compression="gzip")
        np.save(folder / "b.npy", -values)
        zarr.create_array(tmp_path / f"c{run_number}", data=2 * values, chunks=(1, 8, 8))
    np.savetxt(tmp_path / "table.txt", [5, 6, 7])
    spec = upload("**/run{n}/*.h5", dataset="v")
    root = spec["files"].partition("/**")[0]
    spec["fields"]["b"] = {"file": "{dir}/b.npy", "axes": "nxy"}
    spec["fields"]["c"] = {"file": root + "/c{n}", "axes": "nxy"}
    spec["labels"] = {"y": {"file": f"{root}/table.txt", "row": "{n}", "columns": 0}}

    epoch = one_epoch(framework, spec, 4, ["x", "b", "c", "y"])
    expected = VALUES[epoch["index"]]
    np.testing.assert_array_equal(epoch["x"], expected)
    np.testing.assert_array_equal(epoch["b"], -expected)
    np.testing.assert_array_equal(epoch["c"], 2 * expected)
    np.testing.assert_array_equal(epoch["y"], 5 + epoch["index"] // 4)
    assert Samples(spec).locate(0).file == f"{root}/{odd_name}/run0/a.h5"


def test_listings_of_over_a_thousand_keys(upload, tmp_path, server):
    values = np.arange(1100 * 4, dtype="f4").reshape(-1, 2, 2) + 1
    for step, frame in enumerate(values):
        np.save(tmp_path / f"snap_{step}.npy", frame)
    zarr.create_array(tmp_path / "a.zarr", data=values, chunks=(1, 2, 2))
    many_files = upload("snap_{step}.npy", axes="xy", frames=0) | {"join": {"t": "step"}}
    many_chunks = {
        "files": many_files["files"].replace("snap_{step}.npy", "*.zarr"),
        "storage": many_files["storage"],
        "fields": {"x": {"axes": "nxy"}},
    }
    for spec in (many_files, many_chunks):
        epoch = one_epoch("torch", spec, 100, ["x"], train=False)
        assert (epoch["x"] == values).all()

    relay = servers.Relay(server.port)
    through_relay = many_files | {"storage": {"endpoint": relay.endpoint}}
    assert len(Samples(through_relay)) == 1100
    relay.requests.clear()
    assert len(Samples(through_relay)) == 1100
    assert len(relay.requests) < 12  # a second start only lists the folder
    relay.close()


@pytest.mark.parametrize("change", ["rewritten", "deleted"])
def test_a_chunk_that_changes_before_its_first_read(upload, tmp_path, server, change):
    zarr.create_array(tmp_path / "a.zarr", data=VALUES, chunks=(1, 16, 16), compressors=None)
    spec = upload("a.zarr")
    loader = Loader(spec, 12)
    chunk_url = f"{spec['files']}/c/7/0/0"
    if change == "rewritten":
        server.files.pipe(chunk_url, VALUES[0].tobytes())
    else:
        server.files.rm(chunk_url)
    with pytest.raises(DataError, match=r"s3://data/.*c/7/0/0 (has changed|was deleted)"):
        list(loader)


def test_wrong_credentials_and_a_wrong_bucket(upload, tmp_path, server, monkeypatch):
    np.save(tmp_path / "a.npy", VALUES)
    spec = upload("a.npy")
    with pytest.raises(DataError, match="is denied.*drop `anonymous`"):
        Samples(spec | {"storage": {"endpoint": server.endpoint, "anonymous": True}})
    with pytest.raises(DataError, match="in no bucket|no such file"):
        Samples(spec | {"files": "s3://other/*.npy"})

    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hunter2")
    with pytest.raises(DataError, match=r"^s3://data/\w+/a.npy: is denied") as caught:
        Samples(spec)
    assert "hunter2" not in str(caught.value)
    assert servers.KEY not in str(caught.value)


def test_credentials_and_the_endpoint_from_a_profile(upload, tmp_path, server, monkeypatch):
    np.save(tmp_path / "a.npy", VALUES)
    spec = upload("a.npy") | {"storage": None}
    (tmp_path / "credentials").write_text(
        "[lab]\n"
        f"aws_access_key_id = {servers.KEY}\n"
        f"aws_secret_access_key = {servers.SECRET}\n"
        f"endpoint_url = {server.endpoint}\n"
    )
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    monkeypatch.setenv("AWS_PROFILE", "lab")
    np.testing.assert_array_equal(Samples(spec)[3]["x"], VALUES[3])


def test_a_presigned_url(upload, tmp_path, server):
    write(tmp_path / "a.h5", {"v": VALUES})
    spec = upload("a.h5", dataset="v")
    signer = pytest.importorskip("s3fs").S3FileSystem(
        key=servers.KEY,
        secret=servers.SECRET,
        endpoint_url=server.endpoint,
        config_kwargs={"signature_version": "s3v4"},
    )
    samples = Samples(spec | {"files": signer.url(spec["files"])})
    np.testing.assert_array_equal(samples[3]["x"], VALUES[3])


def test_every_command(upload, tmp_path, server, cli):
    for split, number in [("train", 0), ("train", 1), ("val", 2)]:
        group = zarr.open_group(tmp_path / f"set/{split}/{number}.zarr", mode="w")
        group.create_array("rho", data=VALUES + number, dimension_names=["sample", "y", "x"])
    folder_url = upload("set")["files"]

    printed = cli("inspect", folder_url, "--endpoint", server.endpoint, "--spec").out
    assert "s3+" not in printed
    keys = yaml.safe_load(printed)
    assert keys["splits"]["train"]["files"] == f"{folder_url}/train/*.zarr"
    assert keys["fields"] == {"rho": {"dataset": "rho", "axes": "nyx"}}

    spec_file = save_spec(tmp_path, **keys)
    assert cli("check", spec_file, "--deep", "--json")["splits"]["val"]["samples"] == 12
    assert cli("stats", spec_file, "--json")["rho"]["min"] == [VALUES.min()]
    assert cli("bench", spec_file, "--seconds=0.01", "--json")["samples_per_second"] > 0
    cli("preview", spec_file, "-o", tmp_path / "a.png")


def test_a_loop_goes_on_while_the_server_restarts(upload, tmp_path, server):
    zarr.create_array(tmp_path / "a.zarr", data=VALUES, chunks=(1, 16, 16))
    iterator = iter(Loader(upload("a.zarr"), 1, prefetch=0, train=False, device="cpu"))
    batches = [next(iterator)]
    server.stop()
    restart = threading.Timer(0.5, server.start)
    restart.start()
    batches.extend(iterator)
    restart.join()
    np.testing.assert_array_equal(np.concatenate([batch["x"] for batch in batches]), VALUES)


# Trains on each format up to a given step, from a checkpoint if there is one, and prints a report.
TRAINING_PROGRAM = """
import json, os, sys, torch
from dali_cosmo.torch import Loader

torch.distributed.init_process_group("gloo")
torch.manual_seed(0)
last_step = int(sys.argv[1])
rank = torch.distributed.get_rank()
report = {}
for name in ("zarr", "hdf5"):
    loader = Loader(f"{name}.yaml", 2, device="cpu", outputs=["x", "y", "index"])
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.3)
    steps = []
    if os.path.exists(f"{name}.pt"):
        weights, loader_state, steps = torch.load(f"{name}.pt")
        model.load_state_dict(weights)
        loader.load_state_dict(loader_state)
    while len(steps) < last_step:
        for x, y, index in loader:
            optimizer.zero_grad()
            prediction = model(x.mean((1, 2, 3))[:, None] / 24)[:, 0]
            loss = (prediction - y / 24).square().mean()
            loss.backward()
            optimizer.step()
            steps.append({"loss": loss.item(), "index": index.tolist()})
            if len(steps) == last_step:
                break
    torch.distributed.barrier()
    if rank == 0:
        torch.save((model.state_dict(), loader.state_dict(), steps), f"{name}.pt")
        parameters = [parameter.item() for parameter in model.parameters()]
        report[name] = {"steps": steps, "parameters": parameters}
if rank == 0:
    print(json.dumps(report))
"""


def test_two_ranks_train_and_resume_exactly_after_a_restart(upload, tmp_path, server):
    local_spec = numbered_shards(tmp_path, [9, 7, 8], compression="gzip")
    samples = list(Samples(local_spec))
    group = zarr.open_group(tmp_path / "all.zarr", mode="w")
    for dataset, output in {"cube": "x", "number": "y"}.items():
        data = np.array([sample[output] for sample in samples])
        shape = data.shape[1:]
        group.create_array(dataset, data=data, chunks=(2, *shape), shards=(8, *shape))
    uploaded = upload("rec*.h5")
    hdf5_spec = local_spec | {
        "files": uploaded["files"],
        "storage": uploaded["storage"],
        "crop": 3,
        "epoch_size": 24,
    }
    zarr_spec = hdf5_spec | {"files": uploaded["files"].replace("rec*.h5", "all.zarr")}

    def train(run_name, last_step):
        folder = tmp_path / run_name
        folder.mkdir(exist_ok=True)
        (folder / "train.py").write_text(TRAINING_PROGRAM)
        Spec(**hdf5_spec).save(folder / "hdf5.yaml")
        Spec(**zarr_spec).save(folder / "zarr.yaml")
        return json.loads(run([*TORCHRUN, "train.py", last_step], cwd=folder).stdout)

    uninterrupted = train("uninterrupted", 40)
    train("interrupted", 9)
    server.stop()
    server.start()
    assert train("interrupted", 40) == uninterrupted

    first_zarr_step = uninterrupted["zarr"]["steps"][0]
    first_hdf5_step = uninterrupted["hdf5"]["steps"][0]
    assert first_zarr_step["index"] == first_hdf5_step["index"]
    for report in uninterrupted.values():
        losses = [step["loss"] for step in report["steps"]]
        assert sum(losses[-6:]) < 0.2 * sum(losses[:6])
