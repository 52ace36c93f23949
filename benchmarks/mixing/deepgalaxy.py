"""DeepGalaxy's classifier, on the ratio of the galaxies' sizes, by which the file is sorted."""

import math
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from benchmarks.mixing.task import BATCH_SIZE, LOADER_OPTIONS, Order, Score, Task
from dali_cosmo.tensorflow import Loader
from pipelines.deepgalaxy.make_data import RATIOS, write_films
from pipelines.deepgalaxy.train import make_model

SIDE = 16
SAMPLE_BYTES = SIDE**2 * np.dtype(np.float16).itemsize
CAMERAS = 14
FRAMES = 64
FRAMES_PER_CHUNK = 32
EPOCHS = 2
LEARNING_RATE = 0.001  # at the start; as in the pipeline

_STEPS_PER_CALL = 64  # a step of so small a model takes less time than a call into TensorFlow


def write(folder: Path) -> None:
    write_films(folder / "galaxies.h5", RATIOS, CAMERAS, FRAMES, SIDE, FRAMES_PER_CHUNK)


def train(spec: Path, order: Order, seed: int) -> Score:
    tf.config.threading.set_intra_op_parallelism_threads(1)
    tf.config.threading.set_inter_op_parallelism_threads(1)
    keras.utils.set_random_seed(seed)
    model = make_model(len(RATIOS))
    options = LOADER_OPTIONS | {"outputs": ["image", "size"]}
    with Loader(spec, BATCH_SIZE, seed=seed, **order, **options) as loader:
        schedule = keras.optimizers.schedules.CosineDecay(LEARNING_RATE, EPOCHS * len(loader))
        model.compile(
            keras.optimizers.Adam(schedule),
            "sparse_categorical_crossentropy",
            metrics=["accuracy"],
            steps_per_execution=_STEPS_PER_CALL,
        )
        model.fit(loader.dataset(EPOCHS), shuffle=False, verbose=0)
    with Loader(spec, BATCH_SIZE, split="val", **options) as held_out:
        loss, accuracy = model.evaluate(held_out.dataset(), verbose=0)
    return Score(loss, math.log(len(RATIOS)), accuracy)


SORTED = Task(
    "DeepGalaxy, sorted by class", "deepgalaxy", SAMPLE_BYTES, FRAMES_PER_CHUNK, write, train
)
