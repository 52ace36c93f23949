"""What every loader promises: its options, its epochs, and batches that never change.

In `shards` and `numbered_shards`, every cell of `x` and the label `y` hold the sample's index.
"""

import gc
import itertools

import numpy as np
import pytest
from support import (
    ALL_48,
    DRAWS,
    as_numpy,
    indices,
    loader_class,
    noise,
    numbered_shards,
    one_epoch,
    write,
)

from dali_cosmo import Spec, SpecError, pipeline
from dali_cosmo.torch import Loader

# For each `shuffle`, the samples of two epochs as `summarize_samples` gives them.
GOLDEN = {
    "global": [
        (5, 1, 0, 5, -3, -2, 1, 0), (7, 0, 0, 0, -3, 2, -1, 1), (1, 2, 0, 5, 1, -3, -2, 1),
        (9, 1, 1, 4, -1, -3, 2, 0), (10, 2, 0, 4, -3, -2, 1, 0), (2, 1, 0, 4, 1, 2, 3, 0),
        (8, 0, 1, 1, 2, 3, 1, 0), (12, 2, 1, 5, 3, -1, 2, 0), (9, 2, 0, 4, -2, 3, 1, 0),
        (3, 2, 2, 2, -3, 1, 2, 1), (4, 0, 0, 0, 3, -1, 2, 1), (10, 0, 2, 1, 1, 3, -2, 0),
    ],
    "shard": [
        (5, 1, 2, 2, 3, 1, 2, 0), (0, 1, 0, 5, -3, -2, 1, 0), (1, 2, 0, 5, 1, -3, -2, 1),
        (6, 1, 2, 1, 2, -1, 3, 1), (2, 1, 1, 4, -1, -3, 2, 0), (4, 1, 0, 4, 1, 2, 3, 0),
        (4, 1, 1, 4, -3, 2, -1, 1), (3, 0, 1, 1, 2, 3, 1, 0), (0, 2, 0, 4, -2, 3, 1, 0),
        (5, 2, 0, 5, -2, -3, -1, 1), (6, 2, 2, 2, -3, 1, 2, 1), (1, 0, 2, 1, 1, 3, -2, 0),
    ],
}  # fmt: skip

# The samples and the storage of each file. Each is read in another way.
FILES = [
    (5, {}),
    (2, {"compression": "gzip"}),
    (6, {"compression": "szip", "compression_opts": ("nn", 2)}),
]


@pytest.fixture
def augmented(tmp_path):
    """A spec with every random choice: crops that may wrap, symmetries, and a label's dropout."""
    for number, (length, storage) in enumerate(FILES):
        datasets = {"v": noise((length, 6, 6, 6), "u2", number), "y": np.ones(length)}
        write(tmp_path / f"{number}.h5", datasets, **storage)
    return Spec(
        files=tmp_path / "*.h5",
        fields={"x": {"dataset": "v", "axes": "nxyz"}},
        labels={"y": {"dataset": "y", "dropout": 0.5}},
        crop=4,
        periodic="z",
        symmetry=ALL_48,
    )


def spec_with_pooled_buffers(folder, epoch_size):
    """A spec whose samples are so large that the loader reuses its batches' memory."""
    return {**numbered_shards(folder, [13], side=24), "epoch_size": epoch_size}


def summarize_samples(loader):
    """List each sample's index, origin, symmetry (as a signed permutation) and label."""
    summaries = []
    for batch in loader:
        arrays = [as_numpy(tensor) for tensor in batch]
        for index, _, origin, matrix, label in zip(*arrays, strict=True):
            signed_axes = matrix @ [1, 2, 3]
            summaries.append((int(index), *origin.tolist(), *signed_axes.tolist(), int(label)))
    return summaries


def assert_cells_hold_index(x, index):
    assert (as_numpy(index) == as_numpy(x).T).all()


@pytest.mark.parametrize("shuffle", ["global", "shard"])
def test_the_stream_for_a_seed_never_changes(augmented, shuffle):
    """Released streams are a promise. If this fails, mend the code, not the numbers."""
    options = {"seed": 2026, "shuffle": shuffle, "shard_id": 1, "num_shards": 2}
    with Loader(augmented, 3, outputs=[*DRAWS, "y"], **options) as loader:
        two_epochs = summarize_samples(loader) + summarize_samples(loader)
    assert two_epochs == GOLDEN[shuffle]


def test_batches_depend_on_no_option_that_is_about_speed(augmented, framework, engine, tmp_path):
    expected = one_epoch("torch", augmented, 4, ["x", "y"], device="cpu")
    for options in (
        {"threads": 1, "prefetch": 0, "mmap": False},
        {"threads": 7, "prefetch": 5, "cache": "ram"},
        {"cache": tmp_path / "cache"},
    ):
        actual = one_epoch(framework, augmented, 4, ["x", "y"], **engine, **options)
        np.testing.assert_equal(actual, expected)

    with_other_seed = one_epoch("torch", augmented, 4, [], seed=1)
    assert not np.array_equal(with_other_seed["index"], expected["index"])


def test_a_default_batch_is_a_dict_of_fields_labels_index_and_valid(shards, engine):
    with Loader(shards, 4, **engine) as loader:
        batch = next(iter(loader))
    assert {name: (str(tensor.dtype), *tensor.shape) for name, tensor in batch.items()} == {
        "x": ("torch.float32", 4, 4, 4, 4),
        "y": ("torch.float32", 4),
        "index": ("torch.int64", 4),
        "valid": ("torch.bool", 4),
    }
    device_type = engine["device"].replace("gpu", "cuda")
    assert {tensor.device.type for tensor in batch.values()} == {device_type}


@pytest.mark.parametrize("prefetch", [0, 2])
def test_kept_batches_are_never_overwritten(tmp_path, framework, engine, prefetch):
    spec = spec_with_pooled_buffers(tmp_path, epoch_size=60)
    options = {"outputs": ["x", "index"], "prefetch": prefetch, **engine}
    with loader_class(framework)(spec, 2, **options) as loader:
        kept = [*loader, *itertools.islice(loader, 3), *loader]
    del loader
    gc.collect()
    assert len(kept) == 30 + 3 + 30
    for x, index in kept:
        assert_cells_hold_index(x, index)


def test_a_view_keeps_its_batch_while_the_others_memory_is_reused(tmp_path):
    spec = spec_with_pooled_buffers(tmp_path, epoch_size=400)
    addresses = set()
    kept = []
    with Loader(spec, 2, outputs=["x", "index"], device="cpu") as loader:
        for step, (x, index) in enumerate(loader):
            addresses.add(x.data_ptr())
            if step % 50 == 0:
                kept.append((x[1, 3:5].numpy(), int(index[1])))
    for view, index in kept:
        assert (view == index).all()
    assert len(addresses) <= len(kept) + 12


@pytest.mark.parametrize("call", ["run", "share_outputs"])
def test_dali_never_reads_a_buffer_that_was_reused(tmp_path, engine, call):
    spec = spec_with_pooled_buffers(tmp_path, epoch_size=80)
    pipe = pipeline(spec, 2, outputs=["x", "index"], prefetch=0, **engine)
    for _ in range(30):
        if call == "run":
            outputs = pipe.run()
        else:
            pipe.schedule_run()
            outputs = pipe.share_outputs()
        x, index = (np.array(output.as_cpu().as_array()) for output in outputs)
        del outputs  # so that DALI may let go of the buffer
        assert_cells_hold_index(x, index)
        if call == "share_outputs":
            pipe.release_outputs()


def test_each_iter_starts_the_epoch_after_the_last_that_delivered(shards, framework):
    def sample_order(batches):
        order = []
        for [index] in batches:
            order += as_numpy(index).tolist()
        return order

    with loader_class(framework)(shards, 3, outputs=["index"]) as loader:
        epochs = [sample_order(loader) for _ in range(4)]
        assert len({tuple(epoch) for epoch in epochs}) == 4

        loader.set_epoch(1)
        assert sample_order(itertools.islice(loader, 2)) == epochs[1][:6]
        if framework != "tensorflow":
            iter(loader)  # it delivers nothing, so it uses up no epoch
        assert sample_order(loader) == epochs[2]

        with pytest.warns(UserWarning, match=r"set_epoch\(2\) repeats batches"):
            loader.set_epoch(2)
        assert sample_order(loader) == epochs[2]


def test_evaluation_pads_only_to_keep_shards_equal(shards, framework, engine):
    options = {"train": False, "num_shards": 3, **engine}
    valid_samples_of_shards = [[0, 1, 2, 9, 10], [3, 4, 5, 11, 12], [6, 7, 8]]
    for shard_id, valid_samples in enumerate(valid_samples_of_shards):
        epoch = one_epoch(framework, shards, 3, ["x"], shard_id=shard_id, **options)
        assert epoch["index"][epoch["valid"]].tolist() == valid_samples
        assert len(epoch["x"]) == 5
        assert_cells_hold_index(epoch["x"], epoch["index"])


def test_training_and_validation_interleave(shards, engine):
    with Loader(shards, 2, **engine) as train, Loader(shards, 5, train=False, **engine) as val:
        expected = indices(train)
        train.set_epoch(0)
        seen = []
        for batch in train:
            assert indices(val) == list(range(13))
            seen += batch["y"].tolist()
        assert seen == expected


def test_stats_count_from_the_first_batch(shards, framework):
    with loader_class(framework)(shards, 4, train=False) as loader:
        assert set(loader.stats().values()) == {0}
        assert len(list(loader)) == 4
        stats = loader.stats()
    assert stats["batches"] == 4
    assert stats["skipped"] == 0
    sample_bytes = 256
    # DALI may have taken two batches ahead.
    assert 13 * sample_bytes <= stats["bytes_read"] <= (13 + 8) * sample_bytes
    assert 0 < stats["wait_seconds"] <= stats["elapsed_seconds"]
    assert stats["read_seconds"] > 0


@pytest.mark.parametrize(
    "options, message",
    [
        ({"batch_size": 14}, "13 samples, fewer than one global batch of 14"),
        ({"batch_size": 0}, "batch_size: should be greater"),
        ({"shufle": False}, "shufle: unknown key. Did you mean 'shuffle'"),
        ({"outputs": ["x", "indx"]}, "Did you mean 'index'"),
        ({"device": "gpu:99"}, "asks for GPU 99"),
        ({"cache": "RAM"}, "Write 'ram'"),
        ({"split": "val"}, "the spec has no 'val'"),
        ({"prefetch": 10**12}, "needs .* TiB of memory, but .* is available"),
    ],
)
def test_options_that_cannot_work(shards, options, message):
    with pytest.raises(SpecError, match=message):
        Loader(shards, **{"batch_size": 2, **options})
