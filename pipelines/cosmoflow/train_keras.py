"""Trains a small 3-D CNN on CosmoFlow shards with Keras: alone, under TF_CONFIG or under srun.

A cluster needs one process per GPU.
"""

import argparse
import json
import os
from collections.abc import Callable
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from dali_cosmo.tensorflow import Loader


def build_model() -> keras.Model:
    model = keras.Sequential(
        [
            keras.Input((None, None, None, 12)),
            keras.layers.Conv3D(16, 2, strides=2, activation="gelu"),
            keras.layers.Conv3D(32, 3, strides=2, activation="gelu"),
            keras.layers.GlobalAveragePooling3D(),
            keras.layers.Dense(64, activation="gelu"),
            keras.layers.Dense(4),
        ]
    )
    model.compile(keras.optimizers.Adam(0.003), "mse")
    model.optimizer.build(model.trainable_variables)
    return model


def join_cluster() -> tf.distribute.Strategy | None:
    tasks = int(os.environ.get("SLURM_STEP_NUM_TASKS", 1))
    if tasks > 1 and "TF_CONFIG" not in os.environ:
        # The resolver also hides all GPUs but this task's own.
        slurm = tf.distribute.cluster_resolver.SlurmClusterResolver(
            gpus_per_node=tasks // int(os.environ["SLURM_STEP_NUM_NODES"]), gpus_per_task=1
        )
        cluster, task = slurm.cluster_spec().as_dict(), {"type": "worker", "index": slurm.task_id}
        os.environ["TF_CONFIG"] = json.dumps({"cluster": cluster, "task": task})
    return tf.distribute.MultiWorkerMirroredStrategy() if "TF_CONFIG" in os.environ else None


def fit_on_cluster(
    strategy: tf.distribute.Strategy,
    model: keras.Model,
    loaders: tuple[Loader, Loader],
    epochs: range,
    end_epoch: Callable[[int, dict[str, float]], None],
) -> None:
    """A plain training loop, as Keras 3's `fit` fails under MultiWorkerMirroredStrategy."""

    def step(x: tf.Tensor, y: tf.Tensor) -> None:
        with tf.GradientTape() as tape:
            loss = tf.nn.compute_average_loss(keras.losses.mean_squared_error(y, model(x)))
        model.optimizer.apply(tape.gradient(loss, model.trainable_variables))

    def masked_sums(x: tf.Tensor, y: tf.Tensor, valid: tf.Tensor) -> tf.Tensor:
        weights = tf.cast(valid, tf.float32)
        return tf.reduce_sum([keras.losses.mean_squared_error(y, model(x)) * weights, weights], 1)

    train, val = loaders
    run = tf.function(strategy.run)
    batches = iter(train.dataset())
    for epoch in epochs:
        for _ in range(len(train)):
            run(step, next(batches))
        sums = tf.add_n([masked_sums(*batch) for batch in val.dataset()])
        total, count = strategy.reduce("SUM", strategy.run(tf.identity, (sums,)), axis=None)
        end_epoch(epoch, {"val_loss": float(total / count)})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--spec", default=Path(__file__).parent / "spec.yaml")
    parser.add_argument("--epochs", type=int, default=12)
    parser.add_argument("--batch-size", type=int, default=8, help="per rank")
    parser.add_argument("--checkpoint", type=Path, help="resumed from, if it exists")
    args = parser.parse_args()

    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")  # leave DALI some memory
    cluster = join_cluster()
    is_first = cluster is None or cluster.extended.should_checkpoint
    train = Loader(args.spec, args.batch_size, engine="dali")
    val = Loader(
        args.spec, args.batch_size, engine="dali", split="val", outputs=["x", "y", "valid"]
    )
    with (cluster or tf.distribute.get_strategy()).scope():
        model = build_model()
    variables = model.weights + model.optimizer.variables
    if args.checkpoint and args.checkpoint.exists():
        with np.load(args.checkpoint) as saved:
            train.load_state_dict(json.loads(str(saved["loader"])))
            for number, variable in enumerate(variables):
                variable.assign(saved[f"arr_{number}"])
    epochs = range(train.state_dict()["epoch"], args.epochs)

    def end_epoch(epoch: int, logs: dict[str, float]) -> None:
        if is_first:
            print(f"Epoch {epoch}: validation loss {logs['val_loss']:.4f}")
        if is_first and args.checkpoint:
            state = train.state_dict(steps=(epoch + 1 - epochs.start) * len(train))
            partial = args.checkpoint.with_suffix(".part.npz")
            np.savez(partial, *(each.numpy() for each in variables), loader=json.dumps(state))
            partial.replace(args.checkpoint)

    if cluster:
        fit_on_cluster(cluster, model, (train, val), epochs, end_epoch)
        return
    model.fit(
        train.dataset(),
        steps_per_epoch=len(train),
        initial_epoch=epochs.start,
        epochs=epochs.stop,
        shuffle=False,
        validation_data=val.dataset(),  # `valid` serves as the sample weights
        callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=end_epoch)],
        verbose=2,
    )


if __name__ == "__main__":
    main()
