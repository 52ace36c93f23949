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


def with_label(tmp_path, values, **keys):
    files = write(tmp_path / "a.h5", {"x": np.ones((len(values), 4)), "y": values})
    fields = {"x": {"dataset": "x", "axes": "nx"}}
    return {"files": files, "fields": fields, "labels": {"y": {"dataset": "y", **keys}}}


def test_a_default_batch_is_a_pytree_on_the_device(jax, Loader, shards, engine):
    with Loader(shards, 4, **engine) as loader:
        batch = next(iter(loader))
    assert jax.tree.map(lambda each: (str(each.dtype), *each.shape), batch) == {
        "x": ("float32", 4, 4, 4, 4),
        "y": ("float32", 4),
        "index": ("int32", 4),
        "valid": ("bool", 4),
    }
    own = jax.local_devices(backend=engine["device"])[0]
    assert all(isinstance(each, jax.Array) and each.device == own for each in batch.values())


def test_32_bit_batches_equal_pytorchs(Loader, shards, engine):
    spec = {**shards, "crop": 3, "symmetry": ALL_48}
    found, expected = (one_epoch(own, spec, 4, ["x", "y"], **engine) for own in ("jax", "torch"))
    np.testing.assert_equal(found, expected)
    assert [found[name].dtype for name in DRAWS] == ["int32", "bool", "int32", "int32"]


def test_whole_labels_are_int32_up_to_its_ends(Loader, tmp_path, engine):
    spec = with_label(tmp_path, np.array([-(2**31), 2**31 - 1]))
    for transform in (None, dict):
        [[y]] = Loader(spec, 2, train=False, outputs=["y"], transform=transform, **engine)
        assert (y.dtype, y.tolist()) == ("int32", [-(2**31), 2**31 - 1])


@pytest.mark.parametrize(
    "value, keys", [(2**31, {}), (-(2**31) - 1, {}), (0.1, {"dtype": "float64"})]
)
def test_64_bits_are_kept_or_refused_but_never_cut(jax, Loader, tmp_path, engine, value, keys):
    spec = with_label(tmp_path, np.array([value]), **keys)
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
    written, take = set(), Buffers.take

    def noting(self, rows):
        written.add(address_of((arrays := take(self, rows))["x"]))
        return arrays

    monkeypatch.setattr(Buffers, "take", noting)
    given = {batch["x"].unsafe_buffer_pointer() for batch in Loader(cubes, 2, device="cpu")}
    assert given <= written and len(given) <= 12


@pytest.mark.parametrize("own", ["fused", "dali"])
@pytest.mark.parametrize("donated", [(), 0])
def test_steps_that_run_behind_the_loop_read_their_own_batches(jax, Loader, cubes, own, donated):
    def step(x, carried):
        carried = jax.lax.fori_loop(0, 20, lambda _, each: each @ each, carried)
        return x * carried[0, 0], carried

    step, carried, results = jax.jit(step, donate_argnums=donated), jax.numpy.eye(200), []
    for x, index in Loader(cubes, 2, outputs=["x", "index"], device="cpu", engine=own):
        x, carried = step(x, carried)
        results.append((x, index))
    assert all((np.asarray(index) == np.asarray(x).T).all() for x, index in results)


def test_stitch_and_invert_take_bfloat16(Loader, shards):
    out = np.zeros((13, 4, 4, 4), "f4")
    with Loader({**shards, "crop": 3, "tiles": "cover"}, 5, train=False, device="cpu") as loader:
        for batch in loader:
            loader.stitch(out, halved := batch["x"].astype("bfloat16") / 2, batch, "x")
        with pytest.raises(SpecError, match="would cut off the fractions"):
            loader.stitch(out.astype(int), halved, batch, "x")
    assert (np.arange(13) / 2 == out.T).all() and (loader.spec.invert("x", halved) == 6).all()


def test_a_device_of_jax_counts_by_its_number_on_the_node(jax):
    class OnTheSecondNode:
        id, local_hardware_id, platform = 6, 2, "gpu"

    assert Options(batch_size=1, device=OnTheSecondNode()).device == "gpu:2"
    assert Options(batch_size=1, device=jax.devices("cpu")[0]).device == "cpu"


def test_a_loader_on_a_device_of_jax_pickles(jax, Loader, shards):
    loader = Loader(shards, 4, device=jax.devices("cpu")[0])
    assert indices(pickle.loads(pickle.dumps(loader))) == indices(loader)


@pytest.mark.slow
def test_with_several_devices_and_at_exit(jax, shards):
    program = """
        import atexit, json, sys, tempfile, pytest
        folder = tempfile.TemporaryDirectory()  # has finalizers run after JAX's exit handler
        import dali_cosmo._loader.lifecycle.lifetime, jax
        atexit.register(lambda: print(loader._runner.prefetcher.is_closed))  # just before JAX's
        from dali_cosmo.jax import Loader, _compile_tiny_computation

        spec, devices = json.loads(sys.argv[1]), jax.devices()
        pytest.raises(ValueError, Loader, spec, 2, device=devices[1]).match("'cpu:1' is not a")
        with jax.set_mesh(jax.make_mesh((2,), ("shard",))):
            compute, loader = _compile_tiny_computation(devices[1]), Loader(spec, 2)
            jax.eval_shape(lambda: compute().block_until_ready())
            print(compute().devices() == {devices[1]}, len(list(loader)))
    """
    two = {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"}
    assert run(python_command(program, json.dumps(shards)), **two).stdout == "True 6\nTrue\n"


@pytest.mark.gpu
def test_jax_gets_dalis_own_memory_on_a_gpu(Loader, cubes, monkeypatch):
    lent, lend = set(), Loan.__init__
    monkeypatch.setattr(Loan, "__init__", lambda *own: lent.add(own[1].data_ptr()) or lend(*own))
    given = {batch["x"].unsafe_buffer_pointer() for batch in Loader(cubes, 4)}
    assert given and given <= lent


@pytest.mark.gpu
@pytest.mark.parametrize("is_closed_early", [False, True])
def test_queued_work_reads_a_dropped_batch(jax, Loader, cubes, is_closed_early):
    """A copy is the one computation that the simulator runs."""
    copy, loader = jax.jit(jax.numpy.copy), Loader(cubes, 4, outputs=["x"])
    expected = [index for [index] in Loader(cubes, 4, outputs=["index"], device="cpu")]
    copies = [copy(x) for [x] in loader]
    if is_closed_early:
        loader.close()
    gc.collect()
    list(Loader(cubes, 4, seed=1))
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
    spec, counts = {**numbered_shards(tmp_path, [8], side=64), "epoch_size": 32 * 40}, []
    for step, _ in enumerate(Loader(spec, 32)):
        counts += [simulator.counts()] if step in (7, 39) else []
    used = counts[1] - counts[0]
    assert [used[key] for key in ("device_waits", "device_memory", "pinned_memory")] == [0, 0, 0]


@pytest.mark.gpu
def test_the_choice_among_four_gpus(simulator, jax, shards):
    program = """
        import json, sys, jax, pytest
        from dali_cosmo import SpecError
        from dali_cosmo.jax import Loader

        def chosen(**options):
            batch = next(iter(Loader(json.loads(sys.argv[1]), 2, **options)))
            assert batch["y"].tolist() == batch["index"].tolist()
            return batch["x"].device.local_hardware_id

        jax.config.update("jax_cuda_visible_devices", "1,3")
        with jax.default_device(jax.local_devices()[1]):
            preferred = chosen()
        print(chosen(), chosen(device=jax.local_devices()[1]), preferred)
        pytest.raises(SpecError, chosen, device="gpu:2").match("uses the GPUs .1, 3.")
    """
    printed = run(python_command(program, json.dumps(shards)), GPU_SIM_DEVICES="4").stdout
    assert printed == "1 3 3\n"
