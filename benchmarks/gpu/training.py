"""Times a CNN's training step beside the loader, against the same on a batch that is there already.

The network is MLPerf's CosmoFlow, in bfloat16: 3³ convolutions of 32 to 512 filters, each with a
leaky ReLU and a pooling, and three dense layers.
"""

import contextlib
import itertools
import math
import os
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from benchmarks.case import Case
from benchmarks.gpu.data import case_called, parser_with_files
from benchmarks.gpu.findings import record
from benchmarks.timing import endless
from dali_cosmo import pipeline

ROUNDS = 3
WARM_STEPS = 8
LAST_SIDE = 4
DENSE = [128, 64, 4]
LEARNING_RATE = 1e-4

Batch = dict[str, Any]


class Trainer(NamedTuple):
    """A network and its optimiser, in one framework."""

    name: str
    step: Callable[[Batch], None]
    finish: Callable[[], object]  # waits for the steps that are queued


def widths(case: Case) -> tuple[list[int], list[int]]:
    """The channels before and after each convolution, and the same for the dense layers."""
    side, *_, channels = case.fresh().read(case.draw(0))[0].shape
    filters = [32 << layer for layer in range(int(math.log2(side // LAST_SIDE)))]
    return [channels, *filters], [filters[-1] * LAST_SIDE**3, *DENSE]


def torch_trainer(case: Case, device: str, is_compiled: bool) -> Trainer:
    import torch
    from torch import nn

    convolutions, dense = widths(case)
    layers: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise(convolutions):
        layers += [nn.Conv3d(inputs, outputs, 3, padding=1), nn.LeakyReLU(), nn.MaxPool3d(2)]
    layers.append(nn.Flatten())
    for inputs, outputs in itertools.pairwise(dense):
        layers += [nn.Linear(inputs, outputs), nn.LeakyReLU()]
    network = nn.Sequential(*layers[:-1]).to(device, memory_format=torch.channels_last_3d)
    optimizer = torch.optim.SGD(network.parameters(), LEARNING_RATE)

    def loss(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            return nn.functional.mse_loss(network(x.movedim(-1, 1)).float(), y)

    if is_compiled:
        torch.compiler.reset()
        loss = torch.compile(loss, mode="reduce-overhead")

    def step(batch: Batch) -> None:
        optimizer.zero_grad()
        loss(batch["x"], batch["y"]).backward()
        optimizer.step()

    name = "PyTorch, compiled" if is_compiled else "PyTorch"
    return Trainer(name, step, torch.get_device_module(device).synchronize)


def jax_trainer(case: Case) -> Trainer:
    import jax
    import jax.numpy as jnp

    convolutions, dense = widths(case)
    shapes = [(3, 3, 3, *pair) for pair in itertools.pairwise(convolutions)]
    shapes += itertools.pairwise(dense)
    draw = jax.nn.initializers.lecun_normal()
    weights = [draw(jax.random.key(0), shape) for shape in shapes]

    def loss(weights: list[Any], x: Any, y: Any) -> Any:
        weights = [array.astype(jnp.bfloat16) for array in weights]
        x = x.astype(jnp.bfloat16)
        axes = "NDHWC", "DHWIO", "NDHWC"
        for kernel in weights[: -len(DENSE)]:
            x = jax.lax.conv_general_dilated(x, kernel, (1, 1, 1), "SAME", dimension_numbers=axes)
            rows, side, _, _, channels = x.shape
            x = jax.nn.leaky_relu(x).reshape(rows, *[side // 2, 2] * 3, channels).max((2, 4, 6))
        x = x.reshape(len(x), -1)
        for matrix in weights[-len(DENSE) : -1]:
            x = jax.nn.leaky_relu(x @ matrix)
        return jnp.mean((x @ weights[-1] - y) ** 2)

    @jax.jit
    def updated(weights: list[Any], x: Any, y: Any) -> list[Any]:
        slopes = jax.grad(loss)(weights, x, y)
        return jax.tree.map(lambda array, slope: array - LEARNING_RATE * slope, weights, slopes)

    def step(batch: Batch) -> None:
        weights[:] = updated(weights, batch["x"], batch["y"])

    return Trainer("JAX", step, lambda: jax.block_until_ready(weights))


def ms_per_step(trainer: Trainer, batches: Iterator[Batch], steps: int) -> float:
    for batch in itertools.islice(batches, WARM_STEPS):
        trainer.step(batch)
    trainer.finish()
    started = time.perf_counter()
    for batch in itertools.islice(batches, steps):
        trainer.step(batch)
    trainer.finish()
    return 1e3 * (time.perf_counter() - started) / steps


def compare(
    case: Case, trainer: Trainer, interface: str, batches: Iterator[Batch], seconds: float
) -> None:
    """Time steps on a loader's batches and on one resident batch, and record the difference."""
    resident = itertools.repeat(next(batches))
    steps = math.ceil(1e3 * seconds / ms_per_step(trainer, resident, 2))
    alone = []
    loaded = []
    for _ in range(ROUNDS):
        alone.append(ms_per_step(trainer, resident, steps))
        loaded.append(ms_per_step(trainer, batches, steps))
    excesses = sorted(slower / faster - 1 for slower, faster in zip(loaded, alone, strict=True))
    row = {
        "Case": case.name,
        "Model": trainer.name,
        "Through": interface,
        "ms alone": round(statistics.median(alone), 2),
        "ms with the loader": round(statistics.median(loaded), 2),
        "Slower by": f"{statistics.median(excesses):.1%}",
        "Range": f"{excesses[0]:.1%} to {excesses[-1]:.1%}",
    }
    record("A training step", row)


def train_in_torch(case: Case, device: str, is_compiled: bool, seconds: float) -> None:
    from nvidia.dali.plugin.pytorch import DALIGenericIterator

    from dali_cosmo.torch import Loader

    trainer = torch_trainer(case, device, is_compiled)
    with Loader(case.spec(), case.batch_size, device=device) as loader:
        compare(case, trainer, "Loader", endless(loader), seconds)
    with contextlib.closing(pipeline(case.spec(), case.batch_size, device=device)) as pipe:
        iterator = DALIGenericIterator(pipe, ["x", "y"], auto_reset=True)
        batches = (batch for [batch] in endless(iterator))
        compare(case, trainer, "DALI's iterator", batches, seconds)
    with Loader(case.spec(), case.batch_size, device=device, engine="fused") as loader:
        compare(case, trainer, 'Loader, engine="fused"', endless(loader), seconds)


def train_in_jax(case: Case, device: str, seconds: float) -> None:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    from dali_cosmo.jax import Loader

    with Loader(case.spec(), case.batch_size, device=device) as loader:
        compare(case, jax_trainer(case), "Loader", endless(loader), seconds)


def main() -> None:
    parser = parser_with_files(__doc__)
    parser.add_argument("framework", choices=["torch", "jax"])
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--seconds", type=float, default=0.3, help="of each timing")
    args = parser.parse_args()
    mlperf = case_called("mlperf", args)
    cosmoflow = case_called("cosmoflow", args)
    if args.framework == "jax":
        train_in_jax(mlperf, args.device, args.seconds)
        return
    compile_choices = [False]
    if args.device == "cuda":
        compile_choices.append(True)
    for is_compiled in compile_choices:
        for case in (mlperf, cosmoflow):
            train_in_torch(case, args.device, is_compiled, args.seconds)


if __name__ == "__main__":
    main()
