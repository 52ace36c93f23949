"""What goes wrong in the threads reaches the training loop."""

import gc
import threading
import weakref

import pytest
from support import as_numpy, damage_chunk, error_of, loader_class, numbered_shards, one_epoch

from dali_cosmo import DataError, pipeline
from dali_cosmo._read.reader import Reader
from dali_cosmo.torch import Loader


@pytest.fixture
def damaged(tmp_path):
    """A spec of 12 samples, of which 7 and 9 cannot be read: rows 1 and 3 of the second file."""
    spec = numbered_shards(tmp_path, [6, 6], fletcher32=True, chunks=(1, 4, 4, 4))
    for row in (1, 3):
        damage_chunk(tmp_path / "rec1.h5", "cube", row)
    return spec


def batches_lost_to_an_error(framework, engine):
    """TensorFlow's plugin reports an error as soon as it pulls it, and drops the batches it has."""
    if framework != "tensorflow":
        return 0
    if engine["device"] == "gpu":
        return 2
    return {"dali": 1, "fused": 0}[engine["engine"]]


def test_the_error_arrives_at_its_batch_and_again_in_the_next_epoch(damaged, framework, engine):
    good_batches = 3 - batches_lost_to_an_error(framework, engine)
    with loader_class(framework)(damaged, 2, outputs=["y", "x"], shuffle=False, **engine) as loader:
        for _ in range(2):
            seen = []
            with pytest.raises(error_of(framework), match="rec1.h5: cube, row 1: .*checksum"):
                for y, _ in loader:
                    seen += as_numpy(y).tolist()
            assert seen == list(range(2 * good_batches))


def test_a_plain_pipeline_raises_too(damaged):
    pipe = pipeline(damaged, 2, shuffle=False)
    with pytest.raises(DataError, match="cube, row 1"):
        for _ in range(6):
            pipe.run()


def test_any_exception_in_a_thread_reaches_the_loop(shards, framework, monkeypatch):
    error_class = error_of(framework, ZeroDivisionError)
    with loader_class(framework)(shards, 2) as loader:
        monkeypatch.setattr(Reader, "read", lambda *_, **__: 1 / 0)
        with pytest.raises(error_class, match="division by"):
            list(loader)


@pytest.mark.parametrize("options", [{}, {"mmap": False}, {"cache": "ram"}], ids=str)
def test_a_file_is_cut_short_between_epochs(shards, tmp_path, framework, options):
    with loader_class(framework)(shards, 1, **options) as loader:
        assert len(list(loader)) == 13
        loader.set_epoch(5)  # past what has been read ahead
        original = tmp_path / "rec2.h5"
        shorter = tmp_path / "new"
        shorter.write_bytes(original.read_bytes()[:2500])
        shorter.replace(original)
        with pytest.raises(error_of(framework), match=r"rec2.h5: cube, row \d: .*now 2,500"):
            list(loader)


def test_skipped_samples_are_replaced_marked_and_keep_shards_in_step(damaged, framework, engine):
    options = {"skip_errors": 2, "num_shards": 2, "shuffle": False, **engine}
    even = one_epoch(framework, damaged, 1, ["x", "y"], shard_id=0, **options)
    odd = one_epoch(framework, damaged, 1, ["x", "y"], shard_id=1, **options)
    assert even["valid"].all()
    assert odd["valid"].tolist() == [True, True, True, False, False, True]
    assert set(odd["index"]).isdisjoint({7, 9})
    # The label, the cells and the index are all those of the replacement.
    assert (odd["y"] == odd["x"].T).all()
    assert (odd["y"] == odd["index"]).all()


def test_each_skipped_sample_is_counted_and_logged_once(damaged, caplog):
    with Loader(damaged, 3, skip_errors=2) as loader:
        for _ in range(3):
            assert sum(batch["valid"].sum() for batch in loader) == 10
        assert loader.stats()["skipped"] == 2
    message_starts = sorted(message.partition(":")[0] for message in caplog.messages)
    assert message_starts == ["Skipping sample 7", "Skipping sample 9"]


def test_one_more_unreadable_sample_than_skip_errors_raises(damaged):
    with (
        Loader(damaged, 3, skip_errors=1, shuffle=False) as loader,
        pytest.raises(DataError, match="row 3: .*skip_errors=1 is used up"),
    ):
        list(loader)


def test_skip_errors_warns_if_valid_is_not_delivered(damaged):
    with pytest.warns(UserWarning, match="'valid' is not among the outputs"):
        Loader(damaged, 3, skip_errors=1, outputs=["x"]).close()


def test_a_read_that_never_returns_ends_in_an_error(shards, framework, monkeypatch):
    released = threading.Event()
    monkeypatch.setenv("DALI_COSMO_READ_TIMEOUT", "0.2")
    with loader_class(framework)(shards, 2, shuffle=False) as loader:
        monkeypatch.setattr(Reader, "read", lambda *_, **__: released.wait())
        with pytest.raises(error_of(framework), match="cube, row 0: .* not returned in 0.2 s"):
            list(loader)
        released.set()


def test_a_closed_loader_says_so(shards, framework):
    with loader_class(framework)(shards, 2) as loader:
        batches = iter(loader)
        next(batches)
    with pytest.raises((RuntimeError, error_of(framework)), match="closed"):
        list(batches)


def test_a_failed_loader_keeps_its_place_and_is_collected(shards, tmp_path):
    loader = Loader(shards, 2)
    next(iter(loader))
    state = loader.state_dict()
    for path in tmp_path.glob("*.h5"):
        path.unlink()
    with pytest.raises(DataError):
        list(loader)
    assert loader.state_dict() == state

    reference_to_loader = weakref.ref(loader)
    del loader
    gc.collect()
    assert reference_to_loader() is None
