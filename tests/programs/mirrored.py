"""One process with two replicas, each of which gets its own shard. Prints their samples."""

import json
import sys

import tensorflow as tf

from dali_cosmo.tensorflow import Loader

[cpu] = tf.config.list_physical_devices("CPU")
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
strategy = tf.distribute.MirroredStrategy(["/cpu:0", "/cpu:1"])


def shard(context):
    place = {"shard_id": context.input_pipeline_id, "num_shards": context.num_input_pipelines}
    return Loader(sys.argv[1], 2, outputs=["index", "y"], device="cpu", **place).dataset(epochs=1)


options = tf.distribute.InputOptions(
    experimental_place_dataset_on_device=True,
    experimental_fetch_to_device=False,
    experimental_replication_mode=tf.distribute.InputReplicationMode.PER_REPLICA,
)
steps = []
for batch in strategy.distribute_datasets_from_function(shard, options):
    numbers = strategy.run(lambda _, y: tf.cast(y, tf.int64), batch)
    steps.append(strategy.gather(numbers, axis=0).numpy().tolist())
print(json.dumps(steps))
