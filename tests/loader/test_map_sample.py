"""`map_sample`: its results, its random numbers, and its errors."""

import functools
import pickle
import sys
import threading
import traceback

import numpy as np
import pytest
from nvidia.dali import fn
from support import DRAWS, damage_chunk, error_of, loader_class, numbered_shards, one_epoch

from dali_cosmo import DataError, Mix, SpecError, pipeline
from dali_cosmo.torch import Loader


def add_noise(sample, rng):
    return {"x": sample["x"] + rng.random(sample["x"].shape, np.float32), "y": sample["y"]}


def noise_of(spec, batch_size, **options):
    epoch = one_epoch(
        "torch", spec, batch_size, ["x"], map_sample=add_noise, device="cpu", **options
    )
    return epoch["x"] - epoch["index"].reshape(-1, 1, 1, 1).astype("f4")


def count_distinct(rows):
    return len(np.unique(rows.reshape(len(rows), -1).round(4), axis=0))


def test_results_of_any_name_shape_and_type_after_normalising(shards, framework, device):
    shards["fields"]["x"]["normalize"] = [{"scale": 2}]
    threads = set()

    def describe(sample, rng):
        threads.add(threading.current_thread())
        assert sample.keys() == {"x", "y"}
        sample["x"][0] += 1
        return {
            "x": sample["x"][:2, 0].T,
            "large": np.tile(sample["x"][1], (9, 9)),
            "is_even": sample["y"] % 2 == 0,
            "pair": [int(sample["y"]), 7],
            "unused": 0.5,
        }

    names = ["x", "large", "is_even", "pair"]
    epoch = one_epoch(framework, shards, 4, names, map_sample=describe, train=False, device=device)
    numbers = np.arange(13)
    np.testing.assert_array_equal(
        epoch["x"], 2 * numbers.reshape(13, 1, 1) + np.array([[1, 0]] * 4)
    )
    np.testing.assert_array_equal(epoch["large"], 2 * numbers.reshape(13, 1, 1) * np.ones((36, 36)))
    assert epoch["is_even"].tolist() == (numbers % 2 == 0).tolist()
    assert epoch["pair"].tolist() == [[number, 7] for number in numbers]
    assert [epoch[name].dtype for name in names] == ["f4", "f4", bool, "i8"]
    assert threads - {threading.main_thread()}


def test_the_noise_is_the_same_in_every_framework_and_with_any_threads(shards, framework, device):
    options = {"map_sample": add_noise, "seed": 3, "views": 2}
    epoch = one_epoch(framework, shards, 4, ["x"], threads=3, device=device, **options)
    alone = one_epoch("torch", shards, 4, ["x"], threads=1, prefetch=0, device="cpu", **options)
    np.testing.assert_array_equal(epoch["x"], alone["x"])


def test_training_has_new_noise_for_each_position_view_epoch_and_seed(shards):
    shards["epoch_size"] = 24
    with Loader(shards, 48, map_sample=add_noise, views=2, device="cpu") as loader:
        rows = [batch["x"] % 1 for _ in range(2) for batch in loader]
    rows.append(noise_of(shards, 48, views=2, seed=1))
    assert count_distinct(np.concatenate(rows)) == 3 * 48


def test_evaluation_has_the_same_noise_for_each_sample_tile_and_view(shards):
    shards |= {"crop": {"x": 2}, "symmetry": {"flip": "y"}}
    options = {"train": False, "views": "all"}
    noise = noise_of(shards, 4, **options)
    assert count_distinct(noise) == 13 * 2 * 2
    np.testing.assert_array_equal(noise_of(shards, 7, seed=5, **options), noise)
    np.testing.assert_array_equal(noise_of(shards, 3, train=False), noise[::2])
    second_half = noise_of(shards, 2, shuffle="shard", shard_id=1, num_shards=2, **options)
    np.testing.assert_array_equal(second_half, noise[26:])
    with Loader(shards, 52, map_sample=add_noise, device="cpu", **options) as loader:
        [first], [second] = list(loader), list(loader)
    np.testing.assert_array_equal(first["x"], second["x"])


def test_ranks_a_resume_and_a_copy_go_on_with_the_same_noise(shards):
    shards["epoch_size"] = 24
    options = {"map_sample": add_noise, "device": "cpu", "outputs": ["x"]}
    whole = Loader(shards, 4, **options)
    whole.set_epoch(2)
    batches = iter(whole)
    next(batches)
    next(batches)
    ranks = [Loader(shards, 2, shard_id=n, num_shards=2, **options) for n in range(2)]
    for loader in ranks:
        loader.load_state_dict(whole.state_dict())
    ranks[1] = pickle.loads(pickle.dumps(ranks[1]))
    for [x], [first], [second] in zip(batches, *ranks, strict=True):
        np.testing.assert_array_equal(x, np.concatenate([first, second]))


def test_a_transform_takes_its_results(shards, framework, device):
    def rename(sample, rng):
        return {"x": sample["x"][0].T, "twice": 2 * sample["y"]}

    def transform(sample):
        return {"sum": sample["x"] + sample["twice"], "flat": fn.reshape(sample["x"], shape=[-1])}

    options = {"map_sample": rename, "transform": transform, "device": device}
    epoch = one_epoch(framework, shards, 4, ["sum", "flat"], **options)
    np.testing.assert_array_equal(
        epoch["sum"], 3 * epoch["index"].reshape(-1, 1, 1) * np.ones((4, 4))
    )
    assert epoch["flat"].shape == (12, 16)


def test_in_a_pipeline_and_a_mixture(shards):
    options = {"map_sample": add_noise, "device": "cpu"}
    expected = next(iter(Loader(shards, 4, **options)))
    assert list(expected) == ["x", "y", "index", "valid"]
    pipe = pipeline(shards, 4, **options)
    x, _ = pipe.run()
    np.testing.assert_array_equal(x.as_array(), expected["x"])
    pipe.close()
    with Mix({"a": Loader(shards, 4, **options)}) as mix:
        np.testing.assert_array_equal(next(iter(mix))[1]["x"], expected["x"])


def from_the_sixth_on(result):
    def function(sample, rng):
        return result(sample) if sample["y"] >= 6 else sample

    return function


def divide_by_zero(sample):
    return 1 // 0


@pytest.mark.skipif(sys.version_info < (3, 11), reason="the place is logged instead")
def test_an_exception_reaches_the_loop_with_its_traceback_and_place(shards, framework, device):
    options = {"train": False, "device": device, "skip_errors": 9, "outputs": ["x", *DRAWS]}
    function = from_the_sixth_on(divide_by_zero)
    with (
        loader_class(framework)(shards, 4, map_sample=function, **options) as loader,
        pytest.raises(error_of(framework, ZeroDivisionError)) as raised,
    ):
        list(loader)
    text = "".join(traceback.format_exception(raised.value))
    assert "in divide_by_zero" in text
    assert "map_sample for sample 6 (" in text
    assert "rec1.h5: cube, row 1" in text


def raise_data_error(sample):
    raise DataError("my own")


@pytest.mark.parametrize(
    ("result", "error", "message"),
    [
        (
            lambda s: s | {"x": s["x"][:1]},
            SpecError,
            r"'x' of shape \(1, 4, 4\) for sample 6 .*rec1",
        ),
        (lambda s: s | {"x": s["x"].astype("f8")}, SpecError, "'x' as float64 .* but float32"),
        (lambda s: {"x": s["x"]}, SpecError, "the keys"),
        (lambda s: None, SpecError, "returned None for sample 6"),
        (lambda s: next(iter([])), RuntimeError, "StopIteration for sample 6"),
        (raise_data_error, DataError, "my own"),
    ],
)
def test_skip_errors_hides_no_fault_of_the_function(shards, result, error, message):
    options = {"train": False, "device": "cpu", "skip_errors": 9}
    with Loader(shards, 4, map_sample=from_the_sixth_on(result), **options) as loader:
        batches = iter(loader)
        next(batches)
        with pytest.raises(error, match=message):
            next(batches)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"map_sample": lambda s, rng: s["x"]}, "Return a dict"),
        ({"map_sample": lambda s, rng: {"index": 1}}, "Use names other than"),
        ({"map_sample": lambda s, rng: {"k": np.fft.fftn(s["x"])}}, "cannot be delivered"),
        ({"map_sample": lambda s, rng: {"z": s["x"]}, "outputs": ["x"]}, "there is no 'x'"),
        ({"map_sample": add_noise, "engine": "dali"}, "Leave `engine` out"),
        ({"map_sample": "noise"}, "should be callable"),
    ],
)
def test_functions_that_cannot_work(shards, options, message):
    with pytest.raises(SpecError, match=message):
        Loader(shards, 4, device="cpu", **options)


def test_it_never_sees_an_unreadable_sample(tmp_path):
    spec = numbered_shards(tmp_path, [6], chunks=(1, 4, 4, 4), compression="gzip")
    damage_chunk(tmp_path / "rec0.h5", "cube", 0)
    seen = []

    def note(sample, rng):
        seen.append((sample["y"], np.unique(sample["x"]).tolist()))
        return sample

    read = functools.partial(one_epoch, "torch", spec, 3, ["x"], map_sample=note, train=False)
    with pytest.raises(DataError, match="row 0"):
        read()
    assert read(skip_errors=1)["valid"].tolist() == [False] + [True] * 5
    assert all(y and values == [y] for y, values in seen)


def test_a_function_that_hangs_is_named(shards, monkeypatch):
    monkeypatch.setenv("DALI_COSMO_READ_TIMEOUT", "1")
    released = threading.Event()
    function = from_the_sixth_on(lambda sample: released.wait() and sample)
    with Loader(shards, 13, map_sample=function, train=False, device="cpu") as loader:
        with pytest.raises(DataError, match="rec1.h5: cube, row 1: map_sample has not returned"):
            list(loader)
        released.set()


@pytest.mark.parametrize("length", [10_001, 300_001])
@pytest.mark.parametrize("step", [1, -1])
def test_large_results_of_any_length_and_strides(shards, length, step):
    def ramp(sample, rng):
        return {"x": (np.arange(length, dtype="f4") + sample["y"])[::step]}

    epoch = one_epoch("torch", shards, 3, ["x"], map_sample=ramp, device="cpu")
    np.testing.assert_array_equal(epoch["x"], np.arange(length)[::step] + epoch["index"][:, None])
