"""Each rank's own GPU, among four simulated ones; and what a loader must leave alone."""

import json

import pytest
from support import loader_class, python_command, run

pytestmark = pytest.mark.gpu

# Prints the number of the GPU that holds a batch, and a bit mask of the GPUs with a CUDA context.
PROGRAM = """
import json, sys, gpu_sim
{setup}
from dali_cosmo.{framework} import Loader
with Loader(json.loads(sys.argv[1]), 2, outputs=["x", "y"], {options}) as loader:
    for batch in loader:
        x, y = (tensor.cpu() if hasattr(tensor, "detach") else tensor for tensor in batch)
        assert (x.numpy().T == y.numpy()).all()
print(str(batch[0].device)[-1], gpu_sim.counts()["contexts"])
"""
# What a program may do before it builds a loader. In this group, no other rank runs.
BE_RANK_2_OF_4 = """
import torch, torch.testing._internal.distributed.fake_pg as fake
torch.distributed.init_process_group("fake", store=fake.FakeStore(), rank=2, world_size=4)
"""
SET_DEVICE = "import torch; torch.cuda.set_device({})"
USE_ONLY_GPU_2 = (
    "import tensorflow as tf; "
    "tf.config.set_visible_devices(tf.config.list_physical_devices('GPU')[2], 'GPU')"
)

# Environment variables
TORCHRUN = "RANK=2 WORLD_SIZE=4 LOCAL_RANK=2 LOCAL_WORLD_SIZE=4"
PALS = "PMI_RANK=3 PMI_SIZE=6 PMI_LOCAL_RANK=2 PMI_LOCAL_SIZE=3"


def run_with_four_gpus(program, spec, variables=""):
    """Run a `PROGRAM` under variables given as "A=1 B=2". Return the numbers that it prints."""
    environment = dict(assignment.split("=") for assignment in variables.split())
    result = run(python_command(program, json.dumps(spec)), GPU_SIM_DEVICES="4", **environment)
    return [int(word) for word in result.stdout.split()]


@pytest.mark.parametrize(
    "setup, options, variables, gpu",
    [
        pytest.param(BE_RANK_2_OF_4, "", "LOCAL_RANK=2 WORLD_SIZE=4", 2, id="Lightning"),
        pytest.param(BE_RANK_2_OF_4, "", "", 2, id="spawn"),
        pytest.param(SET_DEVICE.format(2), "", "", 2, id="set_device"),
        pytest.param(SET_DEVICE.format(2), "device='cuda'", "", 2, id="cuda"),
        pytest.param(SET_DEVICE.format(0), "", TORCHRUN, 0, id="GPU 0 on purpose"),
        pytest.param("import torch; torch.cuda.init()", "", TORCHRUN, 2, id="torchrun"),
        pytest.param("", "transform=dict", PALS, 2, id="PALS"),
        pytest.param("", "device='gpu:3', engine='fused'", TORCHRUN, 3, id="named"),
    ],
)
def test_no_context_is_made_on_another_gpu(simulator, shards, setup, options, variables, gpu):
    program = PROGRAM.format(framework="torch", setup=setup, options=options)
    batch_gpu, context_mask = run_with_four_gpus(program, shards, variables)
    assert batch_gpu == gpu
    assert context_mask == 1 << gpu


def test_tensorflow_gets_the_gpu_that_it_was_set_to_use(simulator, shards):
    program = PROGRAM.format(framework="tensorflow", setup=USE_ONLY_GPU_2, options="")
    batch_gpu, context_mask = run_with_four_gpus(program, shards)
    assert batch_gpu == 0  # TensorFlow numbers only those in use
    assert context_mask == 1 << 2


def test_no_advice_on_memory_growth_where_it_is_set(shards, recwarn):
    tf = pytest.importorskip("tensorflow")
    tf.constant(0)  # after this, only TF_FORCE_GPU_ALLOW_GROWTH can turn it on
    loader_class("tensorflow")(shards, 2).dataset()
    assert not any("ALLOW_GROWTH" in str(warning.message) for warning in recwarn)
