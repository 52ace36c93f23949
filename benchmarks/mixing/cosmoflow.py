"""CosmoFlow's regression, on cubes that are independent, or cut from larger universes."""

import functools
from pathlib import Path

import h5py
import numpy as np
import torch

from benchmarks.mixing.task import BATCH_SIZE, LOADER_OPTIONS, Order, Score, Task
from dali_cosmo.torch import Loader
from pipelines.cosmoflow.make_data import EPOCHS as REDSHIFTS
from pipelines.cosmoflow.make_data import universe
from pipelines.cosmoflow.train_torch import Network, validate

SIDE = 8
SAMPLE_BYTES = SIDE**3 * REDSHIFTS * np.dtype(np.uint16).itemsize
NUM_PARAMETERS = 4
SAMPLES_PER_CHUNK = 16
NUM_SAMPLES = {"train": 16_384, "val": 2048}
EPOCHS = 2
LEARNING_RATE = 0.01  # at the start; as in the pipeline


def cut_into_cubes(cells: np.ndarray) -> list[np.ndarray]:
    cubes = [cells]
    for axis in range(3):
        num_parts = cells.shape[axis] // SIDE
        cubes = [part for cube in cubes for part in np.split(cube, num_parts, axis)]
    return cubes


def write(folder: Path, cubes_per_side: int) -> None:
    """Write a file for each split, in which a universe's cubes follow each other."""
    random = np.random.default_rng(0)
    cubes_per_universe = cubes_per_side**3
    for split, num_samples in NUM_SAMPLES.items():
        num_universes = num_samples // cubes_per_universe
        all_parameters = random.uniform(-1, 1, (num_universes, NUM_PARAMETERS)).astype(np.float32)
        cubes = []
        for parameters in all_parameters:
            cubes += cut_into_cubes(universe(SIDE * cubes_per_side, parameters, random))
        (folder / split).mkdir()
        with h5py.File(folder / split / "cubes.h5", "w") as file:
            file["unitPar"] = all_parameters.repeat(cubes_per_universe, axis=0)
            chunk_shape = (SAMPLES_PER_CHUNK, SIDE, SIDE, SIDE, REDSHIFTS)
            file.create_dataset("3Dmap", data=cubes, chunks=chunk_shape)


def train(spec: Path, order: Order, seed: int) -> Score:
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    network = Network()
    optimizer = torch.optim.Adam(network.parameters(), LEARNING_RATE, fused=True)
    with Loader(spec, BATCH_SIZE, seed=seed, **order, **LOADER_OPTIONS) as loader:
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS * len(loader))
        for _ in range(EPOCHS):
            for batch in loader:
                optimizer.zero_grad()
                torch.nn.functional.mse_loss(network(batch["x"]), batch["y"]).backward()
                optimizer.step()
                schedule.step()
    with Loader(spec, BATCH_SIZE, split="val", **LOADER_OPTIONS) as held_out:
        return Score(*validate(network, held_out, torch.device("cpu")))


def make_task(title: str, cubes_per_side: int) -> Task:
    write_cubes = functools.partial(write, cubes_per_side=cubes_per_side)
    return Task(title, "cosmoflow", SAMPLE_BYTES, SAMPLES_PER_CHUNK, write_cubes, train)


INDEPENDENT = make_task("CosmoFlow, a universe for each cube", cubes_per_side=1)
CUT = make_task("CosmoFlow, 64 cubes of each universe in a row", cubes_per_side=4)
