"""A loader inside someone else's program: threads, copies, forks, signals and the exit."""

import copy
import gc
import itertools
import json
import os
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import as_numpy, indices, loader_class, numbered_shards, python_command, run, write

from dali_cosmo import SpecError
from dali_cosmo.torch import Loader


def list_samples(batches):
    """The samples of batches whose only output is `index`, in any framework."""
    samples = []
    for [index] in batches:
        samples += as_numpy(index).tolist()
    return samples


def copy_by_pickle(value):
    return pickle.loads(pickle.dumps(value))


def count_open_files():
    return len(os.listdir("/proc/self/fd"))


def test_threads_that_share_a_loader_each_get_a_whole_pass(tmp_path, framework, engine):
    spec = numbered_shards(tmp_path, [64], side=16)
    barrier = threading.Barrier(3)

    def read_one_pass(loader):
        barrier.wait()
        return [(as_numpy(x).mean(), int(as_numpy(index)[0])) for x, index in loader]

    options = {"outputs": ["x", "index"], "train": False, **engine}
    with loader_class(framework)(spec, 1, **options) as loader, ThreadPoolExecutor(3) as pool:
        passes = list(pool.map(read_one_pass, [loader] * 3))
    whole_pass = [(sample, sample) for sample in range(64)]
    assert passes == [whole_pass] * 3


@pytest.mark.parametrize("make_copy", [copy.copy, copy.deepcopy, copy_by_pickle])
def test_a_copy_has_the_same_position_and_leaves_the_original(
    shards, framework, make_copy, tmp_path
):
    options = {"outputs": ["index"], "seed": 3, "device": "cpu", "cache": "ram"}
    with Loader(shards, 2, **options) as reference:
        epochs = [list_samples(reference) for _ in range(3)]
    with loader_class(framework)(shards, 2, **options) as loader:
        loader.note = "mine"
        assert list_samples(loader) == epochs[0]
        batches = iter(loader)
        first_samples = list_samples(itertools.islice(batches, 2))

        with make_copy(make_copy(loader)) as twin:
            assert type(twin) is type(loader)
            assert twin.note == "mine"
            assert len(twin) == 6
            state = twin.state_dict()
            assert list_samples(twin) == epochs[2]  # each pass starts an epoch, as after a `break`
            twin.load_state_dict(state)
        with make_copy(twin) as resumed:
            assert first_samples + list_samples(resumed) == epochs[1]

        # This file may get a descriptor that a copy has had, which must not be closed again.
        with open(tmp_path / "users", "w") as file:
            del twin, resumed
            gc.collect()
            os.fstat(file.fileno())
        assert first_samples + list_samples(batches) == epochs[1]


def test_a_copy_holds_nothing_until_it_is_used_and_finds_its_own_rank(shards, monkeypatch):
    with Loader(shards, 2, shuffle="shard", device="cpu") as loader:
        loader.set_epoch(4)
        pickled = pickle.dumps(loader)
    threads_before = threading.active_count()
    files_before = count_open_files()
    twin = pickle.loads(pickled)
    assert not hasattr(twin, "_repr_html_")  # a notebook asks this, which is no use of it
    assert threading.active_count() <= threads_before
    assert count_open_files() <= files_before

    with Loader(shards, 2, shuffle="shard", shard_id=1, num_shards=2, device="cpu") as second_rank:
        second_rank.set_epoch(4)
        monkeypatch.setenv("RANK", "1")
        monkeypatch.setenv("WORLD_SIZE", "2")
        assert indices(twin) == indices(second_rank)


@pytest.mark.slow
@pytest.mark.parametrize("engine_name", ["fused", "dali"])
def test_in_a_forked_child_a_loader_is_a_copy_that_finds_its_own_rank(shards, engine_name):
    program = """
        import json, multiprocessing, os, sys
        from dali_cosmo.torch import Loader

        def read_epoch():
            return [batch["index"].tolist() for batch in loader]

        def read_epoch_as_rank(rank):
            os.environ.update(RANK=str(rank), WORLD_SIZE="2")
            try:
                next(parents_loop)
            except RuntimeError as error:
                assert "before a fork" in str(error)
                return read_epoch()
            raise AssertionError("the parent's loop went on in a child")

        loader = Loader(json.loads(sys.argv[1]), 2, device="cpu", engine=sys.argv[2])
        parents_loop = iter(loader)
        next(parents_loop)
        loader.set_epoch(4)
        with multiprocessing.get_context("fork").Pool(2, maxtasksperchild=1) as pool:
            ranks = pool.map(read_epoch_as_rank, [0, 1], chunksize=1)
        print(json.dumps([ranks, read_epoch()]))
    """
    result = run(python_command(program, json.dumps(shards), engine_name))
    ranks, parent = json.loads(result.stdout)
    with Loader(shards, 2, device="cpu") as loader:
        loader.set_epoch(4)
        assert parent == [batch["index"].tolist() for batch in loader]
    assert ranks == [parent[0::2], parent[1::2]]


def test_a_copy_refuses_a_position_in_files_that_have_changed(shards, tmp_path):
    with Loader(shards, 2) as loader:
        next(iter(loader))
        loader.load_state_dict(loader.state_dict())
        twin = copy.deepcopy(loader)
    (tmp_path / "rec1.h5").unlink()
    for _ in range(2):
        with pytest.raises(SpecError, match="samples was 13 and is now 11"):
            len(twin)
    twin.close()


@pytest.mark.slow
@pytest.mark.parametrize("seconds", [0.7, 5])
def test_a_healthy_script_ends_well_amid_slow_reads(tmp_path, seconds):
    program = """
        import atexit, json, sys, threading, time
        # Registered before the package's exit handler, so it runs after that.
        atexit.register(lambda: print(len(reads) - reads_before_exit, "more reads"))
        from dali_cosmo._formats.hdf5 import through_h5py
        from dali_cosmo.torch import Loader

        data_path, seconds, log_path = sys.argv[1:]
        spec = {"files": data_path, "fields": {"x": {"dataset": "v", "axes": "nx"}}}
        loader = Loader(spec, 1, threads=16, prefetch=16)
        reads = []
        read = through_h5py.read

        def read_slowly(*arguments):
            reads.append(1)
            time.sleep(float(seconds))
            return read(*arguments)

        through_h5py.read = read_slowly
        threading.Thread(target=list, args=[loader], daemon=True).start()
        while not reads:
            time.sleep(0.1)
        reads_before_exit = len(reads)
        unflushed = open(log_path, "w")
        unflushed.write("results")
    """
    path = write(tmp_path / "a.h5", {"v": np.ones((64, 4))}, scaleoffset=2)  # only h5py reads that
    result = run(python_command(program, path, seconds, tmp_path / "log"))
    assert result.stdout in ("0 more reads\n", "1 more reads\n")
    assert (tmp_path / "log").read_text() == "results"
    assert "exiting now" not in result.stderr


@pytest.mark.slow
def test_the_users_finalizers_do_not_run_before_their_exit_handlers(shards, framework):
    program = """
        import atexit, importlib, json, os, sys, tempfile
        folder = tempfile.TemporaryDirectory()
        atexit.register(lambda: print(os.path.isdir(folder.name)))
        Loader = importlib.import_module("dali_cosmo." + sys.argv[2]).Loader
        loader = Loader(json.loads(sys.argv[1]), 2)
        next(iter(loader))
    """
    loader_class(framework)  # skips the test if the framework is missing
    assert run(python_command(program, json.dumps(shards), framework)).stdout == "True\n"


@pytest.mark.slow
def test_tensorflow_gives_the_wakeup_descriptor_back(shards):
    program = """
        import json, os, signal, sys
        from dali_cosmo.tensorflow import Loader

        UNSET = -1

        def get_wakeup_descriptor():
            descriptor = signal.set_wakeup_fd(UNSET)
            signal.set_wakeup_fd(descriptor)
            return descriptor

        spec = json.loads(sys.argv[1])
        with Loader(spec, 2):
            Loader(spec, 2).close()
            assert get_wakeup_descriptor() != UNSET
        assert get_wakeup_descriptor() == UNSET

        with Loader(spec, 2):
            _, users_descriptor = os.pipe2(os.O_NONBLOCK)
            signal.set_wakeup_fd(users_descriptor)
        Loader(spec, 2).close()
        print(get_wakeup_descriptor() == users_descriptor)
    """
    loader_class("tensorflow")  # skips the test if that is missing
    assert run(python_command(program, json.dumps(shards))).stdout == "True\n"


@pytest.mark.slow
def test_a_forked_child_exits_cleanly_in_the_middle_of_an_epoch(shards, engine):
    program = """
        import json, os, signal, sys
        from dali_cosmo import pipeline
        from dali_cosmo.torch import Loader

        spec = json.loads(sys.argv[1])
        options = json.loads(sys.argv[2])
        loader = Loader(spec, 1, cache="ram", **options)
        pipe = pipeline(spec, 1, **options)
        seen = []
        for step, batch in enumerate(loader):
            pipe.run()
            seen += batch["x"].cpu()[:, 0, 0, 0].tolist()
            if step % 4 == 1:
                exit_code = step - 1  # success at first, and then failures
                child = os.fork()
                if child == 0:
                    signal.alarm(60)  # in case it hangs
                    sys.exit(exit_code)
                _, status = os.waitpid(child, 0)
                assert os.waitstatus_to_exitcode(status) == exit_code
        print(sorted(seen) == list(range(13)))
    """
    assert run(python_command(program, json.dumps(shards), json.dumps(engine))).stdout == "True\n"


@pytest.mark.slow
def test_a_loader_may_be_collected_inside_its_own_operator(shards):
    program = """
        import gc, json, sys, threading, time
        from nvidia.dali import fn
        from dali_cosmo.torch import Loader

        def collect_garbage(x):
            time.sleep(0.1)
            gc.collect()
            return x

        def transform(sample):
            return {"x": fn.python_function(sample["x"], function=collect_garbage)}

        cycle = [Loader(json.loads(sys.argv[1]), 2, device="cpu", transform=transform)]
        cycle.append(cycle)
        next(iter(cycle[0]))
        del cycle
        for _ in range(300):
            time.sleep(0.1)
            if not any(thread.name.startswith("dali_cosmo") for thread in threading.enumerate()):
                print("ended")
                break
    """
    assert run(python_command(program, json.dumps(shards))).stdout == "ended\n"


@pytest.mark.slow
def test_more_threads_than_can_start(shards, tmp_path):
    program = """
        import json, re, resource, sys, threading
        from dali_cosmo import SpecError
        from dali_cosmo.torch import Loader

        spec = json.loads(sys.argv[1])
        Loader(spec, 2).close()  # so that all libraries are loaded before the limit is set
        status = open("/proc/self/status").read()
        used_bytes = int(re.search(r"VmSize:\\s*(\\d+)", status)[1]) * 1024
        resource.setrlimit(resource.RLIMIT_AS, (used_bytes + 2**31, resource.RLIM_INFINITY))
        try:
            Loader(spec, 2, threads=1024, cache=sys.argv[2])
        except SpecError as error:
            print(error)
            print(threading.active_count())
        print(len(list(Loader(spec, 2))))
    """
    result = run(python_command(program, json.dumps(shards), tmp_path / "cache"))
    error, threads_left, batches_afterwards = result.stdout.splitlines()
    assert error.startswith("threads: only ")
    assert "of 1024 could be started" in error
    assert threads_left == "1"
    assert batches_afterwards == "6"
