"""Drops a strategy's iterator while it reads ahead. Run it with MALLOC_PERTURB_ set.

With a spec as its argument it reads from a loader. Without one it uses nothing but TensorFlow and
the two options that DALI's plugin sets, and TensorFlow 2.22 ends in a segmentation fault.
"""

import json
import sys
import time

import tensorflow as tf


def slowly(value):
    time.sleep(0.05)
    return value


def dataset():
    if sys.argv[1:]:
        from dali_cosmo.tensorflow import Loader

        return Loader(json.loads(sys.argv[1]), 2, engine="dali", device="cpu").dataset()
    options = tf.data.Options()
    options.experimental_optimization.apply_default_optimizations = False
    options.autotune.enabled = False
    return tf.data.Dataset.from_tensors(([1.0], [1.0])).repeat().with_options(options)


strategy = tf.distribute.MirroredStrategy(["/cpu:0"])
for _ in range(5):
    slow = dataset().map(lambda x, y: tf.numpy_function(slowly, [y], y.dtype) + tf.zeros_like(y))
    iterator = iter(strategy.experimental_distribute_dataset(slow))
    next(iterator)
    del slow, iterator
