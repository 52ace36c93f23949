"""The examples in the README and the docs run, and their links lead somewhere.

Each example is a test. One that cannot run is reported as skipped, with the reason. A page gives
its own reason on the line before the example: `<!-- not run: it needs a real bucket -->`.
"""

import importlib
import re
import runpy
import shlex
import sys
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np
import pytest
from support import ROOT, TORCHRUN, horovodrun, noise, run, run_jax_processes, write

from dali_cosmo import Samples, Spec
from dali_cosmo._spec.spec import schema_of
from dali_cosmo.torch import Loader

README = ROOT / "README.md"
PAGES = [README, *sorted(ROOT.glob("docs/*.md"))]
TUTORIAL = ROOT / "docs/tutorial.md"
CONTRIBUTING = ROOT / "CONTRIBUTING.md"
CODE_BLOCK = re.compile(r"(?:<!-- not run: ([^\n]+) -->\n)?```(\w+)\n(.*?)```", re.S)


class Example(NamedTuple):
    """A block of code in a page."""

    name: str  # the page and the line, as in "api.md:12"
    language: str
    code: str
    skip_reason: str | None


def read_examples(page):
    text = page.read_text()
    examples = []
    for match in CODE_BLOCK.finditer(text):
        skip_reason, language, code = match.groups()
        if language == "sh" and not skip_reason:
            skip_reason = "shell commands install packages or launch jobs"
        line = text.count("\n", 0, match.start(3))
        examples.append(Example(f"{page.name}:{line}", language, code, skip_reason))
    return examples


def code_in(page, language):
    return [example.code for example in read_examples(page) if example.language == language]


def for_each_example(language):
    """Parametrize a test by the examples in a language. The tutorial has a test of its own."""
    parameters = []
    for page in PAGES:
        for example in read_examples(page):
            if page == TUTORIAL and not example.skip_reason:
                continue
            if example.language != language:
                continue
            marks = []
            if example.skip_reason:
                marks.append(pytest.mark.skip(reason=f"{example.name}: {example.skip_reason}"))
            parameters.append(pytest.param(example.code, id=example.name, marks=marks))
    return pytest.mark.parametrize("code", parameters)


def programs_for_ranks(heading):
    """The Python examples of one section of the page on distributed training."""
    from_heading = (ROOT / "docs/distributed.md").read_text().partition(f"## {heading}\n")[2]
    section = from_heading.partition("\n## ")[0]
    return re.findall("```python\n(.*?)```", section, re.S)


def maker(name):
    return importlib.import_module(f"pipelines.{name}.make_data")


def training_rows(dataset):
    for path in sorted(Path("train").iterdir()):
        with h5py.File(path) as file:
            yield from file[dataset][()]


@pytest.fixture(autouse=True)
def files_that_the_pages_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number, split in enumerate(["train", "train", "val"]):
        Path(split).mkdir(exist_ok=True)
        maker("cosmoflow").write_shard(Path(f"{split}/rec{number}.h5"), 8, 12, number)
    for name, dataset in {"x": "3Dmap", "y": "unitPar"}.items():
        Path("npy", name).mkdir(parents=True)
        for row, sample in enumerate(training_rows(dataset)):
            np.save(f"npy/{name}/{row:02}.npy", sample)
    Path("spec.yaml").write_text(code_in(README, "yaml")[0])
    Path("cosmoflow_old.yaml").write_text(
        "{sourceDir: {prj: .}, subDir: train, fnameTmpl: rec*.h5, splitIdx: {train: [0], val: [1]}}"
    )
    maker("nyx").write_box(Path("nyx.h5"), 8, 0)
    Path("nyx_old.yaml").write_text(
        "base: {train_path: nyx.h5, val_path: nyx.h5, data_size: 4, Nsamples: 8, Nsamples_val: 4}"
    )
    maker("lightcones").write_lightcones(Path("LEN16-DIM8-Tvir[4, 6]-zeta[10, 250].h5"), 4, 8, 132)
    maker("deepgalaxy").write_films(Path("galaxies.h5"), [1, 1.5], 2, 4, 8)
    names = ["density", "velocity_x", "velocity_y", "velocity_z"]
    write("box.h5", dict.fromkeys(names, noise((20, 20, 20), "f4")))
    for number in range(4):
        path = write(f"lightcone_{number}.h5", {"lightcones/brightness_temp": np.ones((4, 4, 108))})
        with h5py.File(path, "r+") as file:
            group = file.create_group("InputParameters/astro_params")
            group.attrs.update(ION_Tvir_MIN=5.0, HII_EFF_FACTOR=30.0)
    maker("well").write_data_set(Path("MHD_64"), {"train": 1}, 6, 4)
    maker("camels").write_suite(Path(), 4, 8)
    maker("superresolution").write_pairs(Path(), 4, 18)
    maker("snapshots").write_runs(Path("snapshots"), 1, 4, 5)
    np.savetxt("params.txt", noise((4, 6), "f8"))
    np.ones(16**3 + 2, "f4").tofile("delta_0.bin")
    Path("pairs.yaml").write_text(code_in(ROOT / "docs/boxes.md", "yaml")[0])
    Path("maps.yaml").write_text(code_in(ROOT / "docs/experiments.md", "yaml")[0])
    Path("runs").mkdir()
    shapes = {"velocity": (4, 6, 4, 4, 4, 3), "D": (4, 6, 4, 4, 4, 3, 3), "mask": (4, 4, 4)}
    fields = {name: np.ones(shape) for name, shape in shapes.items()}
    write("runs/a.h5", {"time": np.arange(6), **fields})
    datasets = {}
    for mass in (0.5, 1, 1.5):
        datasets[f"mass_{mass}/images"] = noise((3, 8, 8, 3), "u1")
        datasets[f"mass_{mass}/masks"] = noise((3, 8, 8), "u1")
    write("runs.h5", datasets)


def test_no_example_is_passed_over():
    for page in PAGES:
        examples = read_examples(page)
        text = page.read_text()
        assert len(examples) == len(re.findall(r"``` *\w", text)), page.name
        for example in examples:
            assert example.language in ("python", "yaml", "console", "sh"), example.name
        assert not re.search(r"<!-- not run(?!: \w)", text), f"{page.name} must say why"


@for_each_example("sh")
def test_shell_commands(code):
    pytest.fail("Shell commands are only listed, as skipped.")


@for_each_example("python")
def test_python(code):
    if "tensorflow" in code:
        pytest.importorskip("tensorflow")
    if "import jax" in code:
        pytest.importorskip("jax")
    # From a file, since a kernel is compiled from its source.
    script = Path("example.py").resolve()
    script.write_text(code)
    runpy.run_path(str(script))


def test_a_script_gives_the_same_samples_before_and_after_leaving_dalis_numpy_reader():
    cube_of_label = {}
    for label, cube in zip(training_rows("unitPar"), training_rows("3Dmap"), strict=True):
        cube_of_label[bytes(label)] = np.log1p(cube)
    for script in code_in(ROOT / "docs/migrating.md", "python")[:2]:
        variables = {}
        exec(script, variables)
        num_samples = 0
        for [batch] in variables["iterator"]:
            for x, y in zip(batch["x"].cpu().numpy(), batch["y"].cpu().numpy(), strict=True):
                cube = cube_of_label[bytes(y)]
                assert np.allclose(x, cube, atol=1e-5) or np.allclose(x, cube[::-1], atol=1e-5)
                num_samples += 1
        assert num_samples == len(cube_of_label)


@pytest.mark.slow
def test_keras_learns_from_a_target_with_missing_values():
    keras = pytest.importorskip("keras")
    variables = {}
    exec(code_in(ROOT / "docs/data.md", "python")[0], variables)
    x = np.linspace(-1, 1, 64, dtype="f4").reshape(4, 16, 1)
    model = keras.Sequential([keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.5), variables["loss"])
    model.fit(x, np.where(abs(x) < 0.2, np.nan, 3 * x + 1), epochs=40, verbose=0)
    assert [weight.item() for weight in model.get_weights()] == pytest.approx([3, 1], 1e-3)


@for_each_example("yaml")
def test_specs(code):
    if "era5.zarr" in code:
        store = pytest.importorskip("zarr").open_group("era5.zarr")
        store["temperature"] = noise((12, 6, 16, 32), "f4")
        store["t2m"] = noise((12, 16, 32), "f4")
    if "suite.zarr" in code:
        store = pytest.importorskip("zarr").open_group("suite.zarr")
        for name in ["rho", "vel_x", "vel_y", "vel_z"]:
            store[name] = noise((4, 3, 4, 4, 4), "f4")
        for name in ["Omega_m", "sigma_8"]:
            store[name] = noise((4,), "f4")
    if "shear_" in code:
        pytest.importorskip("astropy")
        maker("lensing").write_suite(Path(), 4, 2, 8)
    if "kappa.npz" in code:
        np.savez("kappa.npz", kappa=noise((4, 3, 8, 8), "f2"), parameters=noise((4, 2), "f4"))
    if "ic_deltab" in code:
        Path("ic_deltab").write_bytes(bytes(52 + 16 * (4 * 16**2 + 8)))
    Path("example.yaml").write_text(code)
    schema = schema_of(Spec.load("example.yaml"))
    for split in schema.split_names:
        with Loader("example.yaml", 1, split=split) as loader:
            assert next(iter(loader)).keys() >= {*schema.fields, *schema.labels}


AFTER_THE_SLABS = """
loader.set_epoch(0)
alone = torch.nn.Conv3d(1, 3, 3)
alone.load_state_dict(model.module.state_dict())
wholes = Loader(spec, 4, num_shards=1)
for batch, whole in zip(loader, wholes, strict=True):
    model.zero_grad(), alone.zero_grad()
    predicted, expected = model(batch["x"]), alone(whole["x"])
    own = expected[2 * shard : 2 * shard + 2, :, 8 * part : 8 * part + 8]
    torch.testing.assert_close(predicted, own)
    torch.nn.functional.mse_loss(predicted, batch["y"]).backward()
    torch.nn.functional.mse_loss(expected, whole["y"]).backward()
    torch.testing.assert_close(model.module.weight.grad, alone.weight.grad, rtol=1e-4, atol=1e-2)
    open(f"rank{dist.get_rank()}", "a").write(".")
dist.destroy_process_group()
"""


@pytest.mark.slow
def test_four_ranks_convolve_slabs_as_one_does_the_whole_samples():
    Path("slabs.py").write_text(
        programs_for_ranks("Split each sample among GPUs")[0] + AFTER_THE_SLABS
    )
    run([*TORCHRUN, "--nproc-per-node=4", "slabs.py"], CUDA_VISIBLE_DEVICES="")
    assert [Path(f"rank{rank}").read_text() for rank in range(4)] == ["...."] * 4


def descend_one_epoch(batch_size, weights, bias=None):
    """The weights after an epoch of the recipes' gradient descent, on one rank and in NumPy."""
    learning_rate = 0.01
    for batch in Loader("spec.yaml", batch_size, device="cpu"):
        means = batch["x"].numpy().mean((2, 3, 4), "f8")
        y = batch["y"].numpy()
        predicted = means @ weights
        if bias is not None:
            predicted += bias
        slopes = 2 * (predicted - y) / y.size
        weights = weights - learning_rate * means.T @ slopes
        if bias is not None:
            bias = bias - learning_rate * slopes.sum(0)
    return weights


AFTER_THE_GLOBAL_ARRAYS = """
from jax.experimental.multihost_utils import process_allgather
assert whole.addressable_data(0).unsafe_buffer_pointer() == x.unsafe_buffer_pointer()
whole = process_allgather(whole, tiled=True)
np.savez(f"rank{jax.process_index()}", weights=weights, whole=whole, loss=exact_mean)
"""


@pytest.mark.slow
@pytest.mark.parametrize("count", [2, 4])
def test_jaxs_global_arrays_of_shards_and_then_slabs_are_the_batches_of_one_process(count):
    maker("cosmoflow").write_shard(Path("val/rec2.h5"), 9, 12, 2)  # so that some rows are filler
    Path("joining.py").write_text("".join(programs_for_ranks("JAX")) + AFTER_THE_GLOBAL_ARRAYS)
    run_jax_processes([sys.executable, "joining.py"], count)
    weights = descend_one_epoch(2 * count, np.zeros((12, 4)))
    val = Samples("spec.yaml", "val")
    errors = [sample["x"].mean((1, 2, 3), "f8") @ weights - sample["y"] for sample in val]
    loss = np.mean(np.square(errors))
    final_weights = descend_one_epoch(count, weights)
    *_, last = Loader("spec.yaml", count, device="cpu")
    for rank in range(count):
        with np.load(f"rank{rank}.npz") as saved:
            assert len(val) == 9
            assert saved["loss"] == pytest.approx(loss, 1e-5)
            np.testing.assert_array_equal(saved["whole"], last["x"])
            np.testing.assert_allclose(saved["weights"], final_weights, atol=1e-6)


@pytest.mark.slow
def test_two_horovod_ranks_train_as_one_with_twice_the_batch():
    keep = (
        "import numpy\nfirst = [each.detach().cpu().numpy().copy() for each in model.parameters()]"
    )
    save = 'numpy.savez(f"rank{hvd.rank()}", *first, model[2].weight.detach().cpu())'
    program = programs_for_ranks("Horovod")[0].replace("for x, y in", f"{keep}\nfor x, y in")
    Path("ranks.py").write_text(program + save)
    horovodrun("ranks.py")
    for rank in range(2):
        with np.load(f"rank{rank}.npz") as saved:
            first, bias, last = saved.values()
        np.testing.assert_allclose(last.T, descend_one_epoch(4, first.T, bias), atol=1e-6)


def type_in(cli, session):
    """Run the commands of a console example."""
    for line in re.findall(r"^\$ (.*)", session, re.M):
        command, _, output_path = line.partition(" > ")
        program, *arguments = shlex.split(command)
        assert program == "dali-cosmo", f"cannot run {line}"
        printed = cli(*arguments)
        assert not printed.err
        if output_path:
            Path(output_path).write_text(printed.out)


@for_each_example("console")
def test_commands(cli, code):
    type_in(cli, code)


@pytest.mark.slow
def test_the_tutorial_in_order(cli, capsys):
    names = {}
    for example in read_examples(TUTORIAL):
        if example.skip_reason:  # the test for its language reports it
            continue
        if example.language == "console":
            type_in(cli, example.code)
        elif example.language == "yaml":
            Path("spec.yaml").write_text(example.code)
        else:
            exec(example.code, names)
    assert names["error"] < 0.6 * names["truth"].std()
    assert capsys.readouterr().out.startswith("The slope is off by 0.")
    keys = names["val"].spec.to_dict()
    for name, measured in cli("stats", "spec.yaml", "--json").items():
        pasted = (keys["fields"] | keys["labels"])[name]["normalize"][-1]["standardize"]
        for key, values in pasted.items():
            np.testing.assert_allclose(measured[key], values, atol=0.01)


def test_links():
    for page in [*PAGES, ROOT / "CHANGELOG.md", CONTRIBUTING]:
        for path, anchor in re.findall(r"\]\(([^)#:]*)#?([\w-]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name} links to {path}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
                assert anchor in [
                    re.sub("[^\\w-]", "", heading.lower().replace(" ", "-")) for heading in headings
                ]
