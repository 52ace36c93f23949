"""`pipeline()` through `DALIGenericIterator` and `run`: epochs, resuming, errors and pauses."""

import gc
import itertools
import json
import threading

import numpy as np
import pytest
from nvidia.dali import Pipeline
from nvidia.dali.plugin.pytorch import DALIGenericIterator
from support import ALL_48, as_numpy, damage_chunk, noise, numbered_shards, wait_until, write

from dali_cosmo import DataError, SpecError, pipeline
from dali_cosmo.torch import Loader

NAMES = ["x", "index"]


@pytest.fixture
def spec(tmp_path):
    """13 samples, so an epoch has 4 batches of 3 in training and 5 in evaluation."""
    return {
        "files": write(tmp_path / "a.h5", {"v": noise((13, 6, 6, 6), "f4")}),
        "fields": {"x": {"dataset": "v", "axes": "nxyz"}},
        "crop": 4,
        "symmetry": ALL_48,
    }


def make_iterator(pipe, auto_reset=True, **options):
    return DALIGenericIterator(pipe, NAMES, auto_reset=auto_reset, **options)


def to_arrays(batches):
    """List each batch's arrays. A loader's batch is a dict; the iterator's, a list of one dict."""
    arrays = []
    for batch in batches:
        if isinstance(batch, list):
            [batch] = batch
        arrays.append([as_numpy(batch[name]) for name in NAMES])
    return arrays


def copy_outputs(outputs):
    """Copy DALI's own outputs, from any device, into NumPy arrays."""
    return [np.array(output.as_cpu().as_array()) for output in outputs]


def read_epochs(spec, batch_size, num_epochs, **options):
    """What the PyTorch loader gives with the fused engine, which does not use DALI at all."""
    with Loader(spec, batch_size, device="cpu", **options) as loader:
        return [to_arrays(loader) for _ in range(num_epochs)]


@pytest.mark.parametrize("train, num_steps", [(True, 4), (False, 5)])
@pytest.mark.parametrize("auto_reset, prepares", [(True, True), (False, True), (True, False)])
def test_each_pass_is_the_loaders_epoch(spec, engine, train, num_steps, auto_reset, prepares):
    pipe = pipeline(spec, 3, outputs=NAMES, train=train, **engine)
    iterator = make_iterator(pipe, auto_reset=auto_reset, prepare_first_batch=prepares)
    epochs = [to_arrays(iterator) for _ in range(3)]
    np.testing.assert_equal(epochs, read_epochs(spec, 3, num_epochs=3, train=train))
    assert len(epochs[0]) == num_steps
    assert pipe.steps_per_epoch == num_steps


@pytest.mark.parametrize("train, steps_per_epoch", [(True, 4), (False, 5)])
@pytest.mark.parametrize("steps", [0, 1, 3, 4, 5, 7])
def test_it_resumes_with_the_next_batch(spec, device, train, steps_per_epoch, steps):
    options = {"outputs": NAMES, "train": train, "device": device}
    pipe = pipeline(spec, 3, **options)
    iterator = make_iterator(pipe)
    two_epochs = itertools.chain(iterator, iterator)
    to_arrays(itertools.islice(two_epochs, steps))
    state = json.loads(json.dumps(pipe.state_dict(steps=steps)))
    epoch, step = divmod(steps, steps_per_epoch)
    assert state["epoch"] == epoch

    resumed = pipeline(spec, 3, state=state, **options)
    iterator = make_iterator(resumed)
    expected = read_epochs(spec, 3, num_epochs=epoch + 2, train=train)
    np.testing.assert_equal(to_arrays(iterator), expected[epoch][step:])
    np.testing.assert_equal(to_arrays(iterator), expected[epoch + 1])
    assert resumed.state_dict(steps=2) == pipe.state_dict(steps=steps + 2)


def test_its_states_are_the_loaders_and_suit_other_ranks(spec):
    [epoch] = read_epochs(spec, 4, num_epochs=1)
    with Loader(spec, 4) as loader:
        next(iter(loader))
        state = loader.state_dict()
    assert pipeline(spec, 4).state_dict(steps=1) == state
    for rank in range(2):
        pipe = pipeline(spec, 2, outputs=NAMES, state=state, shard_id=rank, num_shards=2)
        rows = slice(2 * rank, 2 * rank + 2)
        halves = [[x[rows], index[rows]] for x, index in epoch[1:]]
        np.testing.assert_equal(to_arrays(make_iterator(pipe)), halves)


def test_a_state_with_less_than_a_batch_to_go_begins_the_next_epoch(spec):
    state = pipeline(spec, 3).state_dict(steps=3)  # 4 samples are left
    pipe = pipeline(spec, 6, outputs=NAMES, state=state)
    assert pipe.state_dict(steps=0)["epoch"] == 1
    _, second_epoch = read_epochs(spec, 6, num_epochs=2)
    np.testing.assert_equal(to_arrays(make_iterator(pipe)), second_epoch)


@pytest.mark.parametrize("taken", [1, 2, 3, 4])
def test_a_break_loses_no_batch_and_joins_no_epochs(spec, device, taken):
    iterator = make_iterator(pipeline(spec, 3, outputs=NAMES, device=device))
    first, second, third = read_epochs(spec, 3, num_epochs=3)
    np.testing.assert_equal(to_arrays(itertools.islice(iterator, taken)), first[:taken])
    if taken < len(first):
        next_passes = [first[taken:], second]
    else:
        next_passes = [second, third]
    for expected in next_passes:
        np.testing.assert_equal(to_arrays(iterator), expected)


def test_run_ends_each_epoch_until_it_is_reset(spec, device):
    pipe = pipeline(spec, 3, outputs=NAMES, device=device)
    for epoch in read_epochs(spec, 3, num_epochs=3):
        for expected in epoch:
            np.testing.assert_equal(copy_outputs(pipe.run()), expected)
        for _ in range(2):
            with pytest.raises(StopIteration):
                pipe.run()
        pipe.reset()


def test_an_error_comes_in_its_turn_and_never_looks_like_an_epochs_end(tmp_path, device):
    spec = numbered_shards(tmp_path, [12], chunks=(1, 4, 4, 4), fletcher32=True)
    damage_chunk(tmp_path / "rec0.h5", "cube", 7)
    iterator = make_iterator(pipeline(spec, 2, outputs=NAMES, shuffle=False, device=device))
    seen = []
    for _ in range(3):
        with pytest.raises(DataError, match="cube, row 7"):
            for [batch] in iterator:
                seen += as_numpy(batch["index"]).tolist()
    assert seen == list(range(6))


def test_after_ctrl_c_inside_dali_it_asks_to_be_resumed(spec, device, monkeypatch):
    options = {"outputs": NAMES, "device": device}
    pipe = pipeline(spec, 3, **options)
    iterator = make_iterator(pipe)
    used = to_arrays([next(iterator)])
    share_outputs = Pipeline.share_outputs

    def lose_a_batch_to_ctrl_c(*arguments):
        share_outputs(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Pipeline, "share_outputs", lose_a_batch_to_ctrl_c)
        next(iterator)
    with pytest.raises(RuntimeError, match="may have lost a batch"):
        next(iterator)

    resumed = pipeline(spec, 3, state=pipe.state_dict(steps=1), **options)
    used += to_arrays(make_iterator(resumed))
    [epoch] = read_epochs(spec, 3, num_epochs=1)
    np.testing.assert_equal(used, epoch)


def test_a_subclass_that_takes_the_outputs_itself_gets_dalis_own(spec, device):
    class CopyingIterator(DALIGenericIterator):
        def __next__(self):
            [outputs] = self._get_outputs()
            arrays = copy_outputs(outputs)
            self._schedule_runs()
            return dict(zip(NAMES, arrays, strict=True))

    pipe = pipeline(spec, 3, outputs=NAMES, device=device)
    iterator = CopyingIterator(pipe, NAMES, prepare_first_batch=False)
    [epoch] = read_epochs(spec, 3, num_epochs=1)
    np.testing.assert_equal(to_arrays(iterator), epoch)


@pytest.mark.filterwarnings("ignore:Please set `reader_name`")
def test_what_cannot_work_is_refused(spec):
    state = pipeline(spec, 3).state_dict(steps=1)
    with pytest.raises(SpecError, match="seed was 0 and is now 1"):
        pipeline(spec, 3, state=state, seed=1)
    with pytest.raises(SpecError, match="steps: -1 is not a whole number"):
        pipeline(spec, 3).state_dict(steps=-1)
    with pytest.raises(SpecError, match="no reader 'Reader'.* Leave it out"):
        make_iterator(pipeline(spec, 3, outputs=NAMES), reader_name="Reader")
    with pytest.raises(SpecError, match="Leave `size` out"):
        make_iterator(pipeline(spec, 3, outputs=NAMES, state=state), size=12)


def test_pauses_change_no_batch(spec, device):
    pipe = pipeline(spec, 3, outputs=NAMES, device=device)
    iterator = make_iterator(pipe)
    loader = Loader(spec, 3, device=device, engine="dali")
    for pausable, batches in [(pipe, iterator), (loader, loader)]:
        for expected in read_epochs(spec, 3, num_epochs=2):
            epoch = []
            for batch in batches:
                with pausable.paused(), pausable.paused():  # pauses may nest
                    epoch += to_arrays([batch])
            np.testing.assert_equal(epoch, expected)
        with pausable.paused(), pytest.raises(RuntimeError, match="inside `paused"):
            next(iter(batches))


@pytest.mark.parametrize("ending", ["close", "collect"])
def test_its_threads_end_and_a_kept_batch_stays_valid(spec, device, ending):
    gc.collect()
    threads_before = set(threading.enumerate())
    pipe = pipeline(spec, 3, outputs=NAMES, device=device)
    iterator = make_iterator(pipe)
    kept = next(iterator)
    if ending == "close":
        pipe.close()
        with pytest.raises(RuntimeError, match="is closed"):
            next(iterator)
    else:
        del pipe, iterator
        gc.collect()
    wait_until(lambda: set(threading.enumerate()) <= threads_before)
    [epoch] = read_epochs(spec, 3, num_epochs=1)
    np.testing.assert_equal(to_arrays([kept]), epoch[:1])
