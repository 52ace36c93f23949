"""MLPerf's CosmoFlow from a cold page cache: a gzip file for each sample, beside tf.data.

Both shuffle the files, decompress them, and deliver batches of log1p in float32, on the CPU.
"""

import functools
import os
from pathlib import Path
from typing import Any
from unittest import mock

import h5py
import numpy as np

from benchmarks.child import call_in_new_process
from benchmarks.measure import drop_from_page_cache
from benchmarks.once import ours
from benchmarks.once.data import ARRAY, DEFAULT, IDEAL, RECORDS, Data, particle_counts
from benchmarks.once.epochs import Batches, Epoch, samples_per_second, time_epoch
from benchmarks.once.turns import CORES, Bench, median, ratio, spread, table
from benchmarks.timing import print_row

_A100_SAMPLES_PER_SECOND = 130
_GZIP_LEVEL = 4  # h5py's default
_WARM_UP_BATCHES = 4
# Otherwise glibc gives tf.data new pages for every tensor, which can double its CPU time.
_KEEP_FREED_MEMORY = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**32),
    "MALLOC_ARENA_MAX": "1",
}


def _write_hdf5(path: Path, values: np.ndarray, is_one_chunk: bool) -> None:
    [sample] = values
    chunks = sample.shape if is_one_chunk else None
    with h5py.File(path, "w") as file:
        file.create_dataset(ARRAY, data=sample, compression="gzip", chunks=chunks)


def _write_record(path: Path, values: np.ndarray) -> None:
    """A record as in MLPerf, with the file's number where that has the four parameters."""
    import tensorflow as tf

    example = tf.train.Example()
    example.features.feature[ARRAY].bytes_list.value.append(values.tobytes())
    example.features.feature["index"].int64_list.value.append(int(path.stem))
    options = tf.io.TFRecordOptions("GZIP", compression_level=_GZIP_LEVEL)
    with tf.io.TFRecordWriter(str(path), options) as writer:
        writer.write(example.SerializeToString())


_COPIES = {
    DEFAULT: functools.partial(_write_hdf5, is_one_chunk=False),
    IDEAL: functools.partial(_write_hdf5, is_one_chunk=True),
    RECORDS: _write_record,
}
_SAMPLES = Data(
    "mlperf", (1, 128, 128, 128, 4), 96, "xyzc", "i2", 4, particle_counts, _COPIES, has_log1p=True
)


def _run_ours(data: Data, copy: str) -> Epoch:
    """A first loader loads the kernels. It is closed, since mapped pages cannot be dropped."""
    build = functools.partial(ours.build_loader, data.spec(copy), data.batch_size, {"cache": None})
    with build() as loader:
        next(iter(loader))
    with build() as loader:
        drop_from_page_cache(data.files(copy))
        return time_epoch(ours.next_epoch(loader))


def _run_tf_data(data: Data) -> Epoch:
    import tensorflow as tf

    features = {
        ARRAY: tf.io.FixedLenFeature([], tf.string),
        "index": tf.io.FixedLenFeature([], tf.int64),
    }

    def decode(records: Any) -> tuple[Any, Any]:
        examples = tf.io.parse_example(records, features)
        counts = tf.reshape(tf.io.decode_raw(examples[ARRAY], tf.int16), (-1, *data.sample_shape))
        return tf.math.log(tf.cast(counts, tf.float32) + 1), examples["index"]

    names = [str(path) for path in data.paths(RECORDS)]
    files = tf.data.Dataset.from_tensor_slices(names).shuffle(len(names))
    records = tf.data.TFRecordDataset(files, "GZIP", num_parallel_reads=CORES)
    # Batching the records first spares a copy of the float32 values.
    dataset = records.batch(data.batch_size).map(decode, CORES).prefetch(2)

    def next_epoch(batches: Any) -> Batches:
        for samples, indices in batches:
            yield np.from_dlpack(samples), indices.numpy()  # `numpy()` would copy

    time_epoch(next_epoch(dataset.take(_WARM_UP_BATCHES)))
    drop_from_page_cache(data.files(RECORDS))
    return time_epoch(next_epoch(dataset))


def _samples_per_cpu_second(epochs: list[Epoch]) -> list[float]:
    return [len(epoch.indices) / epoch.cost.cpu_seconds for epoch in epochs]


def compare(bench: Bench) -> None:
    """One epoch, and the cores that an A100 would need at its cost for each sample."""
    data = bench.prepare(_SAMPLES)
    titles = {
        DEFAULT: "dali_cosmo, h5py's chunks",
        IDEAL: "dali_cosmo, one chunk",
        RECORDS: "tf.data, gzip TFRecords",
    }

    def run(copy: str) -> Epoch:
        if copy == RECORDS:
            with mock.patch.dict(os.environ, _KEEP_FREED_MEMORY):
                epoch = call_in_new_process(_run_tf_data, data)
        else:
            epoch = bench.launcher.call(_run_ours, data, copy)
        data.check([epoch])
        return epoch

    results = bench.take_turns({copy: functools.partial(run, copy) for copy in titles})
    their_rates = _samples_per_cpu_second(results[RECORDS])
    with table(
        "MLPerf's CosmoFlow: a gzip file for each sample, from a cold page cache",
        "Contender",
        "MB in a file",
        "Share that came from the disk",
        "Samples/s",
        "Samples per CPU-second",
        "Over tf.data's",
        f"Cores for {_A100_SAMPLES_PER_SECOND} samples/s",
    ):
        for copy, epochs in results.items():
            stored_bytes = data.stored_bytes(copy)
            rates = _samples_per_cpu_second(epochs)
            print_row(
                titles[copy],
                f"{stored_bytes / data.num_files / 1e6:.1f}",
                median((epoch.cost.bytes_from_disk / stored_bytes for epoch in epochs), ".0%"),
                median((samples_per_second([epoch]) for epoch in epochs), ".1f"),
                median(rates, ".1f"),
                ratio(rates, their_rates),
                spread((_A100_SAMPLES_PER_SECOND / rate for rate in rates), ".1f"),
            )
