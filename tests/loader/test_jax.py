"""What is particular to JAX. The tests that take `framework` hold it to the shared guarantees."""

import gc
import json
import pickle

import numpy as np
import pytest
from nvidia.dali import fn, types
from support import ALL_48, DRAWS, indices, numbered_shards, one_epoch, python_command, run, write

from dali_cosmo import SpecError
from dali_cosmo._arrays import address_of
from dali_cosmo._graph.handover import Loan
from dali_cosmo._loader.api.options import Options
from dali_cosmo._loader.prefetch.buffers import Buffers


@pytest.fixture
def Loader(jax):
    from dali_cosmo.jax import Loader

    return Loader


@pytest.fixture
def cubes(tmp_path):
    return {**numbered_shards(tmp_path, [40, 40], side=24), "symmetry": ALL_48}


def write_labelled_spec(tmp_path, values, **label_keys):
    """Write a file whose label y has these values, and return its spec."""
    return {
        "files": write(tmp_path / "a.h5", {"x": np.ones((len(values), 4)), "y": values}),
        "fields": {"x": {"dataset": "x", "axes": "nx"}},
        "labels": {"y": {"dataset": "y", **label_keys}},
    }


def test_a_default_batch_is_a_pytree_on_the_device(jax, Loader, shards, engine):
    with Loader(shards, 4, **engine) as loader:
        batch = next(iter(loader))
    assert jax.tree.map(lambda array: (str(array.dtype), array.shape), batch) == {
        "x": ("float32", (4, 4, 4, 4)),
        "y": ("float32", (4,)),
        "index": ("int32", (4,)),
        "valid": ("bool", (4,)),
    }
    expected_device = jax.local_devices(backend=engine["device"])[0]
    for array in batch.values():
        assert isinstance(array, jax.Array)
        assert array.device == expected_device


def test_32_bit_batches_equal_pytorchs(Loader, shards, engine):
    spec = {**shards, "crop": 3, "symmetry": ALL_48}
    actual = one_epoch("jax", spec, 4, ["x", "y"], **engine)
    expected = one_epoch("torch", spec, 4, ["x", "y"], **engine)
    np.testing.assert_equal(actual, expected)
    assert [actual[name].dtype for name in DRAWS] == ["int32", "bool", "int32", "int32"]


def test_integer_labels_are_int32_up_to_its_limits(Loader, tmp_path, engine):
    limits = [-(2**31), 2**31 - 1]
    spec = write_labelled_spec(tmp_path, np.array(limits))
    for transform in (None, dict):
        [[y]] = Loader(spec, 2, train=False, outputs=["y"], transform=transform, **engine)
        assert y.dtype == "int32"
        assert y.tolist() == limits


@pytest.mark.parametrize(
    "value, keys", [(2**31, {}), (-(2**31) - 1, {}), (0.1, {"dtype": "float64"})]
)
def test_64_bits_are_kept_or_refused_but_never_cut(jax, Loader, tmp_path, engine, value, keys):
    spec = write_labelled_spec(tmp_path, np.array([value]), **keys)
    with pytest.raises(SpecError, match="'y' is (int|float)64, which JAX .*'jax_enable_x64'"):
        Loader(spec, 1, **engine)
    assert len(list(Loader(spec, 1, outputs=["x"], **engine))) == 1
    with jax.enable_x64(True):
        assert [batch["y"].tolist() for batch in Loader(spec, 1, **engine)] == [[value]]


def test_a_transform_that_gives_64_bits_is_refused(Loader, shards, device):
    def widen(sample):
        return {"wide": fn.cast(sample["x"], dtype=types.INT64)}

    with pytest.raises(SpecError, match="'wide' is int64"):
        list(Loader(shards, 2, transform=widen, device=device))


def test_the_fused_engine_writes_into_the_memory_that_jax_gets(Loader, cubes, monkeypatch):
    written_addresses = set()
    take = Buffers.take

    def take_and_note_address(self, rows):
        arrays = take(self, rows)
        written_addresses.add(address_of(arrays["x"]))
        return arrays

    monkeypatch.setattr(Buffers, "take", take_and_note_address)
    addresses = {batch["x"].unsafe_buffer_pointer() for batch in Loader(cubes, 2, device="cpu")}
    assert addresses <= written_addresses
    assert len(addresses) <= 12  # for 40 batches, so the memory is used again


@pytest.mark.parametrize("engine_name", ["fused", "dali"])
@pytest.mark.parametrize("donated", [(), 0])
def test_steps_that_run_behind_the_loop_read_their_own_batches(
    jax, Loader, cubes, engine_name, donated
):
    def slow_identity(x, matrix):
        matrix = jax.lax.fori_loop(0, 20, lambda _, power: power @ power, matrix)
        return x * matrix[0, 0], matrix

    step = jax.jit(slow_identity, donate_argnums=donated)
    matrix = jax.numpy.eye(200)
    results = []
    for x, index in Loader(cubes, 2, outputs=["x", "index"], device="cpu", engine=engine_name):
        result, matrix = step(x, matrix)
        del x  # the step may not have read it yet
        results.append((result, index))
    for result, index in results:
        assert (np.asarray(index) == np.asarray(result).T).all()


def test_stitch_and_invert_take_bfloat16(Loader, shards):
    out = np.zeros((13, 4, 4, 4), "f4")
    with Loader({**shards, "crop": 3, "tiles": "cover"}, 5, train=False, device="cpu") as loader:
        for batch in loader:
            halved = batch["x"].astype("bfloat16") / 2
            loader.stitch(out, halved, batch, "x")
        with pytest.raises(SpecError, match="would cut off the fractions"):
            loader.stitch(out.astype(int), halved, batch, "x")
    assert (np.arange(13) / 2 == out.T).all()
    assert (loader.spec.invert("x", halved) == 6).all()  # the last batch has only sample 12


def test_a_device_of_jax_counts_by_its_number_on_the_node(jax):
    class GpuOnSecondNode:
        id = 6
        local_hardware_id = 2
        platform = "gpu"

    assert Options(batch_size=1, device=GpuOnSecondNode()).device == "gpu:2"
    assert Options(batch_size=1, device=jax.devices("cpu")[0]).device == "cpu"


def test_a_loader_on_a_device_of_jax_pickles(jax, Loader, shards):
    loader = Loader(shards, 4, device=jax.devices("cpu")[0])
    assert indices(pickle.loads(pickle.dumps(loader))) == indices(loader)


@pytest.mark.slow
def test_with_several_devices_and_at_exit(jax, shards):
    program = """
        import atexit, json, sys, tempfile, threading, pytest
        folder = tempfile.TemporaryDirectory()  # has finalizers run after JAX's exit handler
        import dali_cosmo._loader.lifecycle.lifetime, jax

        def count_workers():
            names = [thread.name for thread in threading.enumerate()]
            return len([name for name in names if name.startswith("dali_cosmo-worker")])

        atexit.register(lambda: print(count_workers(), "workers"))  # runs just before JAX's
        from dali_cosmo.jax import Loader, _compile_tiny_computation

        spec = json.loads(sys.argv[1])
        second_device = jax.devices()[1]
        with pytest.raises(ValueError, match="'cpu:1' is not a"):
            Loader(spec, 2, device=second_device)
        with jax.set_mesh(jax.make_mesh((2,), ("shard",))):
            compute = _compile_tiny_computation(second_device)
            loader = Loader(spec, 2)
            jax.eval_shape(lambda: compute().block_until_ready())  # it really runs, even in a trace
            assert compute().devices() == {second_device}
            print(len(list(loader)), "batches")
        assert count_workers() > 0
    """
    two_devices = {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"}
    result = run(python_command(program, json.dumps(shards)), **two_devices)
    assert result.stdout == "6 batches\n0 workers\n"


@pytest.mark.gpu
def test_jax_gets_dalis_own_memory_on_a_gpu(Loader, cubes, monkeypatch):
    lent_addresses = set()
    lend = Loan.__init__

    def note_address_and_lend(self, tensor, borrower):
        lent_addresses.add(tensor.data_ptr())
        lend(self, tensor, borrower)

    monkeypatch.setattr(Loan, "__init__", note_address_and_lend)
    addresses = {batch["x"].unsafe_buffer_pointer() for batch in Loader(cubes, 4)}
    assert addresses
    assert addresses <= lent_addresses


@pytest.mark.gpu
@pytest.mark.parametrize("is_closed_early", [False, True])
def test_queued_work_reads_a_dropped_batch(jax, Loader, cubes, is_closed_early):
    """A copy is the one computation that the simulator runs."""
    copy = jax.jit(jax.numpy.copy)
    loader = Loader(cubes, 4, outputs=["x"])
    expected = [index for [index] in Loader(cubes, 4, outputs=["index"], device="cpu")]
    copies = [copy(x) for [x] in loader]
    if is_closed_early:
        loader.close()
    gc.collect()
    list(Loader(cubes, 4, seed=1))  # it overwrites any memory that was freed too early
    for x, index in zip(copies, expected, strict=True):
        assert (np.asarray(index) == np.asarray(x).T).all()


@pytest.mark.gpu
def test_a_loop_under_a_mesh_of_several_gpus(simulator, jax, shards):
    program = """
        import json, sys, jax
        from dali_cosmo.jax import Loader

        with jax.set_mesh(jax.make_mesh((2,), ("shard",))):
            print(sorted(batch["y"].tolist()[0] for batch in Loader(json.loads(sys.argv[1]), 1)))
    """
    printed = run(python_command(program, json.dumps(shards)), GPU_SIM_DEVICES="2").stdout
    assert json.loads(printed) == list(range(13))


@pytest.mark.gpu
def test_no_wait_for_the_device_and_no_new_memory(simulator, Loader, tmp_path):
    spec = {**numbered_shards(tmp_path, [8], side=64), "epoch_size": 32 * 40}
    counts_by_step = [simulator.counts() for _ in Loader(spec, 32)]
    growth = counts_by_step[39] - counts_by_step[7]
    assert growth["device_waits"] == 0
    assert growth["device_memory"] == 0
    assert growth["pinned_memory"] == 0


@pytest.mark.gpu
def test_the_choice_among_four_gpus(simulator, jax, shards):
    program = """
        import json, sys, jax, pytest
        from dali_cosmo import SpecError
        from dali_cosmo.jax import Loader

        def gpu_of_a_batch(**options):
            batch = next(iter(Loader(json.loads(sys.argv[1]), 2, **options)))
            assert batch["y"].tolist() == batch["index"].tolist()
            return batch["x"].device.local_hardware_id

        jax.config.update("jax_cuda_visible_devices", "1,3")
        with jax.default_device(jax.local_devices()[1]):
            preferred = gpu_of_a_batch()
        first = gpu_of_a_batch()
        requested = gpu_of_a_batch(device=jax.local_devices()[1])
        print(first, requested, preferred)
        with pytest.raises(SpecError, match="uses the GPUs .1, 3."):
            gpu_of_a_batch(device="gpu:2")
    """
    printed = run(python_command(program, json.dumps(shards)), GPU_SIM_DEVICES="4").stdout
    assert printed == "1 3 3\n"
