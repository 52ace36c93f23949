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


def iterator_of(pipe, **options):
    return DALIGenericIterator(pipe, NAMES, **{"auto_reset": True, **options})


def values(batches):
    """Of a loader's dicts, or of the iterator's lists of one dict."""
    dicts = (batch[0] if isinstance(batch, list) else batch for batch in batches)
    return [[as_numpy(batch[name]) for name in NAMES] for batch in dicts]


def epochs_of_a_loader(spec, batch_size, count, **options):
    with Loader(spec, batch_size, device="cpu", **options) as loader:
        return [values(loader) for _ in range(count)]


@pytest.mark.parametrize("train", [True, False])
@pytest.mark.parametrize("auto_reset, prepares", [(True, True), (False, True), (True, False)])
def test_each_pass_is_the_loaders_epoch(spec, engine, train, auto_reset, prepares):
    pipe = pipeline(spec, 3, outputs=NAMES, train=train, **engine)
    iterator = iterator_of(pipe, auto_reset=auto_reset, prepare_first_batch=prepares)
    found = [values(iterator) for _ in range(3)]
    np.testing.assert_equal(found, epochs_of_a_loader(spec, 3, 3, train=train))
    assert len(found[0]) == pipe.steps_per_epoch == (4 if train else 5)


@pytest.mark.parametrize("train", [True, False])
@pytest.mark.parametrize("steps", [0, 1, 3, 4, 5, 7])
def test_it_resumes_with_the_next_batch(spec, device, train, steps):
    options = {"outputs": NAMES, "train": train, "device": device}
    pipe = pipeline(spec, 3, **options)
    iterator = iterator_of(pipe)
    values(itertools.islice(itertools.chain(iterator, iterator), steps))
    state = json.loads(json.dumps(pipe.state_dict(steps=steps)))

    resumed = pipeline(spec, 3, state=state, **options)
    iterator = iterator_of(resumed)
    epoch, step = divmod(steps, 4 if train else 5)
    first, second = epochs_of_a_loader(spec, 3, epoch + 2, train=train)[epoch:]
    assert state["epoch"] == epoch
    np.testing.assert_equal([values(iterator), values(iterator)], [first[step:], second])
    assert resumed.state_dict(steps=2) == pipe.state_dict(steps=steps + 2)


def test_its_states_are_the_loaders_and_suit_other_ranks(spec):
    [epoch] = epochs_of_a_loader(spec, 4, 1)
    with Loader(spec, 4) as loader:
        next(iter(loader))
        state = loader.state_dict()
    assert pipeline(spec, 4).state_dict(steps=1) == state
    for rank in range(2):
        pipe = pipeline(spec, 2, outputs=NAMES, state=state, shard_id=rank, num_shards=2)
        halves = [[array[2 * rank : 2 * rank + 2] for array in batch] for batch in epoch[1:]]
        np.testing.assert_equal(values(iterator_of(pipe)), halves)


def test_a_state_with_less_than_a_batch_to_go_begins_the_next_epoch(spec):
    state = pipeline(spec, 3).state_dict(steps=3)
    pipe = pipeline(spec, 6, outputs=NAMES, state=state)
    assert pipe.state_dict(steps=0)["epoch"] == 1
    np.testing.assert_equal(values(iterator_of(pipe)), epochs_of_a_loader(spec, 6, 2)[1])


@pytest.mark.parametrize("taken", [1, 2, 3, 4])
def test_a_break_loses_no_batch_and_joins_no_epochs(spec, device, taken):
    iterator = iterator_of(pipeline(spec, 3, outputs=NAMES, device=device))
    first, second, third = epochs_of_a_loader(spec, 3, 3)
    np.testing.assert_equal(values(itertools.islice(iterator, taken)), first[:taken])
    expected = [first[taken:], second] if first[taken:] else [second, third]
    np.testing.assert_equal([values(iterator), values(iterator)], expected)


def test_run_ends_each_epoch_until_it_is_reset(spec, device):
    pipe = pipeline(spec, 3, outputs=NAMES, device=device)
    for epoch in epochs_of_a_loader(spec, 3, 3):
        found = [[np.array(each.as_cpu().as_array()) for each in pipe.run()] for _ in epoch]
        np.testing.assert_equal(found, epoch)
        for _ in range(2):
            with pytest.raises(StopIteration):
                pipe.run()
        pipe.reset()


def test_an_error_comes_in_its_turn_and_never_looks_like_an_epochs_end(tmp_path, device):
    spec = numbered_shards(tmp_path, [12], chunks=(1, 4, 4, 4), fletcher32=True)
    damage_chunk(tmp_path / "rec0.h5", "cube", 7)
    iterator = iterator_of(pipeline(spec, 2, outputs=NAMES, shuffle=False, device=device))
    seen = []
    for _ in range(3):
        with pytest.raises(DataError, match="cube, row 7"):
            for [batch] in iterator:
                seen += as_numpy(batch["index"]).tolist()
    assert seen == list(range(6))


def test_after_ctrl_c_inside_dali_it_asks_to_be_resumed(spec, device, monkeypatch):
    options = {"outputs": NAMES, "device": device}
    pipe, share = pipeline(spec, 3, **options), Pipeline.share_outputs
    iterator = iterator_of(pipe)
    used = values([next(iterator)])

    def interrupted(*arguments):
        share(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as during, pytest.raises(KeyboardInterrupt):
        during.setattr(Pipeline, "share_outputs", interrupted)
        next(iterator)
    with pytest.raises(RuntimeError, match="may have lost a batch"):
        next(iterator)
    used += values(iterator_of(pipeline(spec, 3, state=pipe.state_dict(steps=1), **options)))
    np.testing.assert_equal([used], epochs_of_a_loader(spec, 3, 1))


def test_a_subclass_that_takes_the_outputs_itself_gets_dalis_own(spec, device):
    class Copying(DALIGenericIterator):
        def __next__(self):
            [outputs] = self._get_outputs()
            arrays = [np.array(output.as_cpu().as_array()) for output in outputs]
            self._schedule_runs()
            return dict(zip(NAMES, arrays, strict=True))

    pipe = pipeline(spec, 3, outputs=NAMES, device=device)
    found = values(Copying(pipe, NAMES, prepare_first_batch=False))
    np.testing.assert_equal([found], epochs_of_a_loader(spec, 3, 1))


@pytest.mark.filterwarnings("ignore:Please set `reader_name`")
def test_what_cannot_work_is_refused(spec):
    state = pipeline(spec, 3).state_dict(steps=1)
    with pytest.raises(SpecError, match="seed was 0 and is now 1"):
        pipeline(spec, 3, state=state, seed=1)
    with pytest.raises(SpecError, match="steps: -1 is not a whole number"):
        pipeline(spec, 3).state_dict(steps=-1)
    with pytest.raises(SpecError, match="no reader 'Reader'.* Leave it out"):
        iterator_of(pipeline(spec, 3, outputs=NAMES), reader_name="Reader")
    with pytest.raises(SpecError, match="Leave `size` out"):
        iterator_of(pipeline(spec, 3, outputs=NAMES, state=state), size=12)


def test_pauses_change_no_batch(spec, device):
    pipe = pipeline(spec, 3, outputs=NAMES, device=device)
    iterator, loader = iterator_of(pipe), Loader(spec, 3, device=device, engine="dali")
    for source, batches in [(pipe, iterator), (loader, loader)]:
        for epoch in epochs_of_a_loader(spec, 3, 2):
            found = []
            for batch in batches:
                with source.paused(), source.paused():
                    found += values([batch])
            np.testing.assert_equal(found, epoch)
        with source.paused(), pytest.raises(RuntimeError, match="inside `paused"):
            next(iter(batches))


@pytest.mark.parametrize("ending", ["close", "collect"])
def test_its_threads_end(spec, device, ending):
    gc.collect()
    before = set(threading.enumerate())
    pipe = pipeline(spec, 3, outputs=NAMES, device=device)
    iterator = iterator_of(pipe)
    kept = next(iterator)
    if ending == "close":
        pipe.close()
        with pytest.raises(RuntimeError, match="is closed"):
            next(iterator)
    else:
        del pipe, iterator
        gc.collect()
    wait_until(lambda: set(threading.enumerate()) <= before)
    np.testing.assert_equal(values([kept]), epochs_of_a_loader(spec, 3, 1)[0][:1])
