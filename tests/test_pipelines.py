"""The example pipelines, and the benchmarks, run as their users would run them."""

import itertools
import json
import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from on_gpu import INTERFACES, IS_SIMULATED, endless
from support import ROOT, TORCHRUN, horovodrun, run, run_jax_processes, run_tensorflow_workers

from dali_cosmo import Samples


def prepared(name, folder, *sizes):
    """Write an example's data and spec into a folder, and give its scripts' arguments."""
    source = ROOT / "pipelines" / name
    run([sys.executable, source / "make_data.py", folder / "data", *sizes])
    return ["--spec", shutil.copy(source / "spec.yaml", folder)]


def losses(result):
    """The loss that a script printed for each epoch."""
    matches = re.findall(r"Epoch (\d+): (?:validation )?loss ([0-9.]+)", result.stdout)
    return {int(epoch): float(loss) for epoch, loss in matches}


@pytest.fixture(scope="module")
def cosmoflow(tmp_path_factory):
    return prepared("cosmoflow", tmp_path_factory.mktemp("shards"), "--side=12", "--samples=41")


@pytest.mark.parametrize(
    "name, sizes",
    {
        "camels": ["--simulations=20"],
        "cosmoflow": ["--side=16", "--samples=41"],
        "deepgalaxy": ["--side=16"],
        "lensing": ["--cosmologies=10", "--realisations=2", "--side=32"],
        "lightcones": ["--samples=32", "--side=8"],
        "nyx": ["--side=64"],
        "snapshots": ["--side=16", "--runs=4", "--snapshots=6"],
        "superresolution": ["--side=20"],
    }.items(),
)
def test_check_has_nothing_to_say_of_the_examples(cli, tmp_path, name, sizes):
    _, spec = prepared(name, tmp_path, *sizes)
    assert cli("check", spec, "--json")["warnings"] == []


@pytest.mark.slow
def test_cosmoflow_learns_under_torchrun_and_resumes_alone(cosmoflow, tmp_path):
    script = [
        ROOT / "pipelines/cosmoflow/train_torch.py",
        *cosmoflow,
        "--checkpoint",
        tmp_path / "c",
    ]
    first = run([*TORCHRUN, *script, "--epochs=3", "--batch-size=4"])
    second = run([sys.executable, *script, "--epochs=9"])
    assert [*losses(first), *losses(second)] == list(range(9))
    loss, guessing = re.search(
        r"loss (\S+); guessing the mean gives (\S+)\.", second.stdout
    ).groups()
    assert float(loss) < 0.7 * float(guessing)


@pytest.mark.slow
@pytest.mark.parametrize("visible", ["", pytest.param("0", marks=pytest.mark.gpu)])
def test_cosmoflow_resumed_through_dalis_iterator_learns_as_through_the_loader(
    cosmoflow, tmp_path, visible
):
    if visible and IS_SIMULATED:
        pytest.skip("the simulator runs no model")

    def trained(name, *arguments):
        script = [sys.executable, ROOT / "pipelines/cosmoflow" / name, *cosmoflow, *arguments]
        return losses(run(script, CUDA_VISIBLE_DEVICES=visible))

    saving = ["--checkpoint", tmp_path / "c"]
    with ThreadPoolExecutor() as pool:
        through_the_loader = pool.submit(trained, "train_torch.py", "--epochs=6")
        first = trained("train_iterator.py", *saving, "--epochs=2")
        second = trained("train_iterator.py", *saving, "--epochs=6")
    expected = through_the_loader.result()
    assert [*first, *second] == list(range(6))
    assert first | second == pytest.approx(expected, abs=5e-3)
    assert second[5] < 0.8 * first[0]


@pytest.mark.slow
def test_cosmoflow_through_dalis_iterator_on_two_ranks_equals_one_with_twice_the_batch(cosmoflow):
    script = [ROOT / "pipelines/cosmoflow/train_iterator.py", *cosmoflow, "--epochs=2"]
    two = losses(run([*TORCHRUN, *script, "--batch-size=4"], CUDA_VISIBLE_DEVICES=""))
    alone = losses(run([sys.executable, *script], CUDA_VISIBLE_DEVICES=""))
    assert len(two) == 2
    assert two == pytest.approx(alone, abs=1e-3)


@pytest.mark.slow
def test_a_network_learns_the_real_lightcones_alike_through_every_path(real_data, device):
    import torch

    names = ["ION_Tvir_MIN", "HII_EFF_FACTOR"]
    field = {"dataset": "lightcones/brightness_temp", "axes": "xyz", "layout": "cxyz"}
    label = {"attribute": [f"InputParameters/astro_params/{name}" for name in names]}
    spec = {
        "files": real_data / "21cmfast/lightcone_*.h5",
        "fields": {"x": {**field, "normalize": {"scale": 0.05}}},
        "labels": {"y": {**label, "normalize": {"standardize": {"mean": [5, 50], "std": [1, 50]}}}},
        "crop": {"x": 8, "y": 8},
        "symmetry": {"flip": "xy", "permute": "xy"},
        "epoch_size": 32,
    }
    place = "cuda" if device == "gpu" and not IS_SIMULATED else "cpu"

    def learn(interface, engine):
        torch.manual_seed(0)
        layers = torch.nn.AvgPool3d((8, 8, 4)), torch.nn.Flatten(), torch.nn.Linear(27, 2)
        model = torch.nn.Sequential(*layers).to(place)
        optimizer = torch.optim.Adam(model.parameters(), 0.02)
        history = []
        _, batches = endless(interface, spec, 8, device=device, engine=engine)
        for batch in itertools.islice(batches, 100):
            optimizer.zero_grad()
            loss = torch.nn.functional.mse_loss(model(batch["x"].to(place)), batch["y"].to(place))
            loss.backward()
            optimizer.step()
            history.append(loss.item())
        return history

    first, *others = itertools.starmap(learn, itertools.product(INTERFACES, ["fused", "dali"]))
    assert np.mean(first[-20:]) < 0.5 * np.mean(first[:5])
    for history in others:
        np.testing.assert_allclose(history, first, rtol=1e-3)


@pytest.mark.slow
def test_cosmoflow_learns_on_two_keras_workers_and_resumes_in_fit(cosmoflow, tmp_path):
    script = [sys.executable, ROOT / "pipelines/cosmoflow/train_keras.py", *cosmoflow]
    script += ["--checkpoint", tmp_path / "c.npz"]
    first = losses(run_tensorflow_workers([*script, "--epochs=2", "--batch-size=4"]))
    second = losses(run([*script, "--epochs=8"]))
    assert [*first, *second] == list(range(8))
    assert second[7] < 0.8 * first[0]


@pytest.mark.slow
def test_cosmoflow_on_two_jax_processes_and_resumed_alone_equals_one_run(cosmoflow, tmp_path):
    script = [sys.executable, ROOT / "pipelines/cosmoflow/train_jax.py", *cosmoflow]
    saving = ["--checkpoint", tmp_path / "c.npz"]
    first = losses(run_jax_processes([*script, *saving, "--epochs=2", "--batch-size=4"]))
    second = losses(run([*script, *saving, "--epochs=8"]))
    alone = losses(run([*script, "--epochs=8"]))
    assert first | second == pytest.approx(alone, abs=1e-3)
    assert alone[7] < 0.8 * alone[0]


@pytest.mark.slow
def test_cosmoflow_on_two_horovod_ranks_equals_one_with_twice_the_batch(cosmoflow):
    script = [ROOT / "pipelines/cosmoflow/train_horovod.py", *cosmoflow, "--epochs=6"]
    two = horovodrun(*script, "--batch-size=4")
    alone = losses(run([sys.executable, *script]))
    assert losses(two) == pytest.approx(alone, abs=1e-3)
    assert alone[5] < 0.8 * alone[0]
    assert two.stdout.count(f"of {len(Samples(cosmoflow[1], 'val'))} samples") == 6


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, sizes", [("nyx", ["--side=64"]), ("lightcones", ["--samples=32", "--side=8"])]
)
def test_the_torch_examples_learn(tmp_path, name, sizes):
    arguments = prepared(name, tmp_path, *sizes)
    spec = tmp_path / "spec.yaml"
    spec.write_text(spec.read_text().replace("crop: 32", "crop: 8"))
    history = losses(run([sys.executable, ROOT / f"pipelines/{name}/train.py", *arguments]))
    assert history[max(history)] < history[0]


@pytest.mark.slow
def test_the_emulator_beats_repeating_the_last_frame(tmp_path):
    source = ROOT / "pipelines/well"
    run([sys.executable, source / "make_data.py", tmp_path, "--side=8", "--frames=24"])
    report = run([sys.executable, source / "train.py", tmp_path, "--epochs=2", "--rollout=4"])
    steps = re.findall(
        r"Rollout step \d: test loss (\S+); the last frame gives (\S+)\.", report.stdout
    )
    assert len(steps) == 4
    assert all(float(loss) < 0.5 * float(last) for loss, last in steps)


@pytest.mark.slow
def test_the_emulator_of_snapshot_files_learns_each_lead_time(tmp_path):
    arguments = prepared("snapshots", tmp_path, "--side=16")
    spec = tmp_path / "spec.yaml"
    spec.write_text(spec.read_text().replace("crop: 16", "crop: 6"))
    report = run([sys.executable, ROOT / "pipelines/snapshots/train.py", *arguments]).stdout
    rows = re.findall(r"Lead time (\d): validation loss (\S+); no change gives (\S+)\.", report)
    assert [lead for lead, *_ in rows] == ["1", "2", "4"]
    assert all(float(loss) < 0.25 * float(unchanged) for _, loss, unchanged in rows)


@pytest.mark.slow
def test_the_camels_regressor_beats_guessing(tmp_path):
    arguments = prepared("camels", tmp_path, "--simulations=100", "--side=16")
    report = run([sys.executable, ROOT / "pipelines/camels/train.py", *arguments]).stdout
    errors = re.findall(r"error (\S+); guessing the mean gives (\S+)\.", report)
    assert len(errors) == 2
    assert all(float(error) < 0.85 * float(guess) for error, guess in errors)


@pytest.mark.slow
def test_lensing_holds_each_map_out_once_and_beats_guessing(tmp_path):
    arguments = prepared("lensing", tmp_path, "--cosmologies=90", "--realisations=6", "--side=32")
    script = [ROOT / "pipelines/lensing/train.py", *arguments, "--folds=3", "--epochs=10"]
    report = run([sys.executable, *script]).stdout
    assert re.findall(r"(\d+) maps were held out", report) == ["180"] * 3
    errors = re.findall(
        r"error (\S+), or (\S+) from one view; guessing the mean gives (\S+)\.", report
    )
    assert len(errors) == 2
    for of_mean, of_one_view, of_guess in errors:
        assert float(of_mean) <= float(of_one_view) < 0.8 * float(of_guess)


@pytest.mark.slow
def test_superresolution_beats_interpolating_and_stitches_under_torchrun(tmp_path):
    torch = pytest.importorskip("torch")
    from pipelines.superresolution.train import Network

    source = ROOT / "pipelines/superresolution"
    spec = tmp_path / "spec.yaml"
    arguments = [*prepared("superresolution", tmp_path, "--side=13"), "--model", tmp_path / "m"]
    spec.write_text(spec.read_text().replace("crop: 12", "crop: 5"))
    report = run([sys.executable, source / "train.py", *arguments]).stdout
    loss, plain = re.findall(r"loss (\S+); interpolating gives (\S+)\.", report)[-1]
    assert float(loss) < 0.7 * float(plain)
    run([*TORCHRUN, source / "whole_box.py", *arguments, "--out", tmp_path / "out.npy"])
    model = Network()
    samples = Samples(spec, "val")
    model.load_state_dict(torch.load(tmp_path / "m"))
    low = np.stack([np.load(samples.locate(index).file) for index in range(2)])
    whole = model(torch.from_numpy(np.pad(low, [(0, 0)] * 2 + [(2, 2)] * 3, "wrap"))).detach()
    np.testing.assert_allclose(np.load(tmp_path / "out.npy"), whole.numpy(), atol=1e-4)


@pytest.mark.slow
def test_deepgalaxy_learns(tmp_path):
    pytest.importorskip("tensorflow")
    arguments = prepared("deepgalaxy", tmp_path, "--cameras=2", "--frames=4", "--side=32")
    result = run([sys.executable, ROOT / "pipelines/deepgalaxy/train.py", *arguments])
    history = list(map(float, re.findall(r"val_loss: ([0-9.]+)", result.stdout)))
    assert len(history) == 5
    assert history[-1] < history[0]


@pytest.mark.slow
def test_the_benchmark_checks_its_contenders_and_reports(tmp_path):
    places = ["--data", tmp_path, "--out", tmp_path, "--contenders", "dali_cosmo$|DataLoader$|npy"]
    quick = ["--small", "--cold", "--rounds=1", "--seconds=0.01"]
    run([sys.executable, "-m", "benchmarks", "lightcones", *places, *quick], cwd=ROOT)
    rows = json.loads((tmp_path / "results.json").read_text())["results"]
    assert [row["contender"] for row in rows] == ["dali_cosmo", "DataLoader", "DALI, .npy"]
    assert rows[1]["ratio"] == 1
    assert "| lightcones | dali_cosmo" in (tmp_path / "results.md").read_text()
