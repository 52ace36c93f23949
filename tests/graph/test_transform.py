"""The options `transform` and `outputs`: the user's own DALI operators, and their randomness."""

import itertools
import random
import traceback

import numpy as np
import pytest
import reference
from nvidia.dali import fn, types
from nvidia.dali.plugin.pytorch import DALIGenericIterator
from support import (
    ALL_48,
    as_numpy,
    damage_chunk,
    error_of,
    indices,
    loader_class,
    noise,
    one_epoch,
    write,
)

from dali_cosmo import Spec, SpecError, pipeline
from dali_cosmo.torch import Loader

PRIVATE_RNG = random.Random(0)  # unlike the global ones, the loader cannot see it being drawn from


def unchanged(sample):
    return sample


def with_noise(sample):
    return {**sample, "noise": fn.random.normal(sample["x"])}


def noise_of(batches):
    """The first output of each batch, as bytes that can be compared and put in a set."""
    return [as_numpy(batch[0]).tobytes() for batch in batches]


def make_adder(constant):
    """A function that has `constant` in its closure."""
    return lambda values: values + constant


def holds_its_index(batch_of_fields, batch_of_indices):
    """Whether every value of each sample is its index, as in the fixture `shards`."""
    return (as_numpy(batch_of_indices) == as_numpy(batch_of_fields).T).all()


def test_it_may_add_drop_and_reshape(tmp_path, framework, engine, recwarn):
    cubes = noise((5, 3, 6, 6, 6), "u2")
    masses = np.arange(5, dtype="f4")
    field = {"dataset": "v", "axes": "ncxyz", "normalize": "log"}
    spec = Spec(
        files=write(tmp_path / "a.h5", {"v": cubes, "m": masses}),
        fields={"x": field, "dropped": field},
        labels={"mass": {"dataset": "m"}},
        symmetry=ALL_48,
    )

    def transform(sample):
        return {
            "projected": fn.reductions.sum(sample["x"], axis_names="W") + sample["mass"],
            "flat": fn.reshape(sample["x"], shape=[-1]),
            "is_heavy": sample["mass"] > 2,
        }

    names = ["flat", "projected", "is_heavy"]
    for train, sample_count in [(True, 4), (False, 5)]:
        out = one_epoch(framework, spec, 2, names, transform=transform, train=train, **engine)
        assert len(out["index"]) == sample_count
        for row, (index, matrix) in enumerate(zip(out["index"], out["symmetry"], strict=True)):
            cube = np.log(reference.apply_symmetry(cubes[index], matrix).astype("f8"))
            np.testing.assert_allclose(out["flat"][row], cube.ravel(), 1e-6)
            np.testing.assert_allclose(out["projected"][row], cube.sum(-1) + masses[index], 1e-6)
        assert out["is_heavy"].tolist() == (out["index"] > 2).tolist()
    assert not [warning for warning in recwarn if "external source" in str(warning.message)]


def test_a_field_that_no_output_needs_is_not_read(tmp_path, framework):
    cubes = noise((3, 4, 4, 4), "f4")
    path = write(tmp_path / "a.h5", {"sound": cubes, "damaged": cubes}, compression="gzip")
    damage_chunk(path, "damaged", 0)
    fields = {name: {"dataset": name, "axes": "nxyz"} for name in ("sound", "damaged")}
    spec = {"files": path, "fields": fields}

    def read(names):
        options = {"transform": unchanged, "train": False, "device": "cpu"}
        return one_epoch(framework, spec, 3, names, **options)

    assert read([])["index"].tolist() == [0, 1, 2]
    np.testing.assert_array_equal(read(["sound"])["sound"], cubes)
    with pytest.raises(error_of(framework), match="damaged"):
        read(["sound", "damaged"])


def test_it_may_have_a_source_of_its_own(shards):
    def transform(sample):
        return {"y": sample["y"] + fn.external_source(lambda: np.array(100, "f4"), batch=False)}

    out = one_epoch("torch", shards, 3, ["y"], transform=transform, device="cpu")
    assert (out["y"] == out["index"] + 100).all()


def test_the_default_outputs_are_what_it_returns(shards, framework):
    def transform(sample):
        return {"twice": sample["y"] * 2, "x": sample["x"]}

    with loader_class(framework)(shards, 4, train=False, transform=transform) as loader:
        batch = next(iter(loader))
    if framework == "tensorflow":
        twice, x = batch
    else:
        assert list(batch) == ["twice", "x", "index", "valid"]
        twice = batch["twice"]
        x = batch["x"]
    assert as_numpy(twice).tolist() == [0, 2, 4, 6]
    assert x.shape == (4, 4, 4, 4)

    pipe = pipeline(shards, 4, train=False, transform=transform)
    [batch] = next(DALIGenericIterator(pipe, ["first", "second"]))
    assert batch["first"].tolist() == [0, 2, 4, 6]


@pytest.mark.parametrize(
    ("layout", "region", "expected"),
    [
        ("czyx", {}, "CDHW"),
        ("yxzc", {}, "DHWC"),
        ("zx", {"y": 0}, "HW"),
        ("xcz", {"y": 0}, "HCW"),
        ("yc", {"x": 0, "z": 1}, "WC"),
    ],
)
def test_nodes_carry_layouts(shards, engine, layout, region, expected):
    field = {**shards["fields"]["x"], "layout": layout}
    spec = {**shards, "fields": {"x": field}, "region": region}
    x, y = pipeline(spec, 2, transform=unchanged, **engine).run()
    assert x.layout() == expected
    assert y.layout() == ""


def test_time_is_the_frame_axis(tmp_path, engine):
    fields = {"x": {"dataset": "v", "axes": "txyc", "frames": [0, 2]}}
    spec = Spec(files=write(tmp_path / "a.h5", {"v": noise((3, 4, 4, 2), "f4")}), fields=fields)
    [x] = pipeline(spec, 2, transform=unchanged, **engine).run()
    assert x.layout() == "FHWC"


def test_a_gaussian_beam(tmp_path, framework, device):
    sigma = 1.5
    point_source = np.zeros((1, 15, 15), "f4")
    point_source[0, 7, 7] = 1
    path = write(tmp_path / "a.h5", {"v": point_source})
    spec = Spec(files=path, fields={"x": {"dataset": "v", "axes": "nxy"}})

    def transform(sample):
        return {"x": fn.gaussian_blur(sample["x"], sigma=sigma)}

    [image] = one_epoch(framework, spec, 1, ["x"], transform=transform, device=device)["x"]
    gaussian = np.exp(-0.5 * (np.arange(-7, 8) / sigma) ** 2) / (sigma * np.sqrt(2 * np.pi))
    np.testing.assert_allclose(image, np.outer(gaussian, gaussian), atol=1e-4)


def test_noise_differs_by_shard_epoch_and_starting_place(shards, framework, device):
    options = {"outputs": ["noise"], "transform": with_noise, "device": device, "num_shards": 2}
    drawn = []
    for shard in (0, 1):
        with loader_class(framework)(shards, 2, shard_id=shard, **options) as loader:
            drawn += noise_of(loader)  # a whole epoch
            drawn += noise_of(itertools.islice(loader, 1))  # the next one's first batch
            if framework == "tensorflow":
                loader.load_state_dict(loader.state_dict(1))  # it must be told the batches used
            else:
                loader.load_state_dict(loader.state_dict())
            drawn += noise_of(loader)  # the rest of that epoch
            if framework == "tensorflow":
                dataset = loader.dataset(epochs=1)
                drawn += noise_of(dataset)
                drawn += noise_of(dataset)
    assert len(drawn) >= 12
    assert len(set(drawn)) == len(drawn)


def test_evaluation_has_the_same_noise_in_each_pass_and_never_trainings(shards, framework, engine):
    options = {"outputs": ["noise"], "transform": with_noise, **engine}
    with loader_class(framework)(shards, 2, train=False, **options) as loader:
        first_pass = noise_of(loader)
        assert noise_of(loader) == first_pass
    assert len(set(first_pass)) == len(first_pass) == 7
    with loader_class(framework)(shards, 2, **options) as loader:
        assert set(noise_of(loader)).isdisjoint(first_pass)

    pipe = pipeline(shards, 2, train=False, **options)
    iterator = DALIGenericIterator(pipe, ["noise"], auto_reset=True)
    for _ in range(2):
        assert noise_of([batch["noise"]] for [batch] in iterator) == first_pass


def test_noise_goes_on_exactly_after_a_resume(shards, framework, engine):
    options = {"outputs": ["noise"], "transform": with_noise, **engine}
    with Loader(shards, 2, **options) as loader:
        batches = iter(loader)
        next(batches)
        next(batches)
        state = loader.state_dict()
        rest = noise_of(batches)
    with loader_class(framework)(shards, 2, **options) as loader:
        loader.load_state_dict(state)
        assert noise_of(loader) == rest


def test_each_operator_and_sample_has_noise_of_its_own(tmp_path, engine):
    path = write(tmp_path / "a.h5", {"v": np.zeros((8, 4096))})
    spec = Spec(files=path, fields={"x": {"axes": "nx"}})

    def transform(sample):
        return {
            "a": fn.random.normal(sample["x"]),
            "b": fn.random.normal(sample["x"]),
            "c": fn.random.normal(sample["x"], seed=5),
            "d": fn.random.normal(sample["x"], seed=5),
        }

    out = one_epoch("torch", spec, 4, ["a", "b", "c", "d"], transform=transform, **engine)
    rows = np.concatenate([out["a"], out["b"], out["c"]])
    assert abs(np.corrcoef(rows) - np.eye(24)).max() < 0.08
    assert abs(rows.std() - 1) < 0.01
    assert np.array_equal(out["c"], out["d"])


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x + np.random.randn(4, 4, 4).astype("f4"),
        lambda x: x * np.random.default_rng().random(),
        lambda x: fn.gaussian_blur(x, sigma=random.uniform(1, 2)),
        lambda x: -x if np.random.rand() < 0.2 else x,
        lambda x: -x if PRIVATE_RNG.random() < 0.5 else x,
        lambda x: fn.python_function(x, function=make_adder(np.random.randn(4))),
    ],
)
def test_numbers_drawn_in_python_are_refused(shards, framework, change):
    with pytest.raises(SpecError, match="one draw would serve every sample of every epoch"):
        loader_class(framework)(shards, 2, transform=lambda sample: {"x": change(sample["x"])})


def test_a_python_operator_may_draw_numbers_and_keep_what_it_likes(shards):
    kept = np.zeros(4)
    pattern = np.ones(4, "f4")

    def noisy(values):
        kept[:] = np.random.randn(4)
        return values + pattern + kept.astype("f4")

    def transform(sample):
        return {"x": fn.python_function(sample["x"], function=noisy)}

    out = one_epoch("torch", shards, 2, ["x"], transform=transform, device="cpu")
    added = out["x"][:, 0, 0, 0] - out["index"]
    assert len(np.unique(added)) == 12


def test_a_random_node_from_outside_is_refused(shards):
    node = fn.random.normal(shape=[4, 4, 4])
    with pytest.raises(SpecError, match="made outside it"):
        Loader(shards, 2, transform=lambda sample: {"x": sample["x"] + node})


def test_a_constant_that_is_the_same_at_each_call_is_fine(shards, engine):
    def pattern():
        return np.random.default_rng(1).random((4, 4, 4), "f4")

    def transform(sample):
        return {"x": sample["x"] + pattern()}

    out = one_epoch("torch", shards, 2, ["x"], transform=transform, **engine)
    np.testing.assert_allclose(out["x"], out["index"].reshape(-1, 1, 1, 1) + pattern(), 1e-6)


def test_pytorch_repeats_the_noise_for_a_seed(shards):
    def draw(seed):
        return noise_of(Loader(shards, 2, seed=seed, outputs=["noise"], transform=with_noise))

    assert draw(seed=1) == draw(seed=1)
    assert draw(seed=1) != draw(seed=2)


def test_resume_gives_the_right_samples(shards, engine):
    with Loader(shards, 2, **engine) as without_transform:
        expected = indices(without_transform)
    with Loader(shards, 2, transform=with_noise, **engine) as interrupted:
        seen = indices(itertools.islice(interrupted, 2))
        state = interrupted.state_dict()
    with Loader(shards, 2, transform=with_noise, **engine) as resumed:
        resumed.load_state_dict(state)
        batches = list(resumed)
    assert seen + indices(batches) == expected
    for batch in batches:
        assert holds_its_index(batch["x"], batch["index"])


def test_the_users_error_comes_early_with_their_own_line(shards, framework, engine):
    def misspelt(sample):
        return {"x": sample["ex"]}

    def impossible(sample):
        return {"x": fn.reshape(sample["x"], shape=[7])}

    with pytest.raises(KeyError, match="ex") as caught:
        loader_class(framework)(shards, 2, transform=misspelt, **engine)
    assert traceback.extract_tb(caught.tb)[-1].name == "misspelt"
    with pytest.raises(RuntimeError, match=r"(?s)in impossible.*shape=\[7\]"):
        loader = loader_class(framework)(shards, 2, transform=impossible, **engine)
        # Only a loader that puts off starting CUDA gets this far. It fails at its first batch.
        assert framework != "tensorflow"
        assert engine["device"] == "gpu"
        next(iter(loader))


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (3, "transform: should be callable"),
        (lambda sample: None, "returned None. Return a dict"),
        (lambda sample: {"x": np.ones(3)}, "'x' is array.*not a DALI node"),
        (lambda sample: {"x": fn.random.normal()}, "use no field or label"),
        (lambda sample: {"index": sample["y"]}, "returned the key 'index'"),
        (lambda sample: {"x": fn.cast(sample["x"], dtype=types.UINT16)}, "'x' is uint16"),
        (lambda sample: {"x": sample["x"][: fn.cast(sample["y"] + 1, dtype=types.INT32)]}, "shape"),
    ],
)
def test_what_cannot_be_delivered(shards, transform, message):
    with pytest.raises(SpecError, match=message):
        Loader(shards, 2, transform=transform, device="cpu")


def test_a_python_operator_runs_only_in_pytorch(shards):
    def transform(sample):
        return {"y": fn.python_function(sample["y"], function=lambda y: np.array(-y))}

    options = {"transform": transform, "train": False, "device": "cpu"}
    out = one_epoch("torch", shards, 4, ["y"], **options)
    np.testing.assert_array_equal(out["y"], -np.arange(13))
    with pytest.raises(SpecError, match="cannot run an operator that calls Python"):
        loader_class("tensorflow")(shards, 4, **options)


def test_nested_outputs(shards, framework, engine):
    outputs = [["x", ("index", ["valid"])], "y"]
    with loader_class(framework)(shards, 5, outputs=outputs, train=False, **engine) as loader:
        batches = list(loader)
    assert len(batches) == 3
    for (x, draws), y in batches:
        assert type(draws) is tuple
        index, (valid,) = draws
        assert holds_its_index(x, index)
        assert as_numpy(valid).all()
        assert as_numpy(y).tolist() == as_numpy(index).tolist()


@pytest.mark.parametrize(
    ("outputs", "message"),
    [
        ([["x", "y"], "x"], "'x' stands twice"),
        ([[], "x"], r"\[\] is neither"),
        ([["x", 3]], "3 is neither"),
        ([["x", "why"]], "there is no 'why'"),
    ],
)
def test_outputs_that_cannot_work(shards, outputs, message):
    with pytest.raises(SpecError, match=f"outputs: {message}"):
        Loader(shards, 2, outputs=outputs)
