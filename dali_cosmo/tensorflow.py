"""The TensorFlow loader.

Its dataset begins with a generator of the batches that the host has written. If DALI has a part in
them, each is a single array of records (see `_graph/records.py`), which DALI's plugin transforms:

    without DALI   from_generator -> nested like `outputs`
    with DALI      from_generator -> copy to the GPU, if any -> the plugin -> nested like `outputs`

TensorFlow pulls from the generator on threads of its own, and ahead of the training loop. So what
has been pulled is not what has been used, and a state in mid-dataset needs the number of steps.
"""

import functools
import operator
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import nvidia.dali

from dali_cosmo._errors import SpecError, warn
from dali_cosmo._graph.graph import RECORDS_INPUT, Graph
from dali_cosmo._graph.records import RECORDS
from dali_cosmo._loader.api.base_loader import BaseLoader, require_whole_number
from dali_cosmo._loader.api.config import Framework
from dali_cosmo._loader.api.options import nest_values
from dali_cosmo._loader.distributed.devices import Gpus
from dali_cosmo._loader.lifecycle import interrupts
from dali_cosmo._loader.lifecycle.runner import Runner
from dali_cosmo._loader.prefetch.iterator import BatchAt, BatchIterator
from dali_cosmo._sampling.plan import Cursor
from dali_cosmo._sampling.progress import Pass
from dali_cosmo._spec.spec import Spec

__all__ = ["Loader"]

_CUDA_MAJOR_VERSION = str(nvidia.dali.__cuda_version__)[:2]
_INSTALL_PLUGIN = (
    "pip install setuptools wheel && pip install --no-build-isolation --no-cache-dir "
    f"nvidia-dali-tf-plugin-cuda{_CUDA_MAJOR_VERSION}0=={nvidia.dali.__version__}"
)

try:
    import tensorflow as tf
    from tensorflow.python.data.experimental.ops.prefetching_ops import map_on_gpu
    from tensorflow.python.data.ops.dataset_ops import _RestructuredDataset
    from tensorflow.python.data.ops.iterator_ops import OwnedIterator
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "dali_cosmo.tensorflow needs TensorFlow and DALI's plugin for it. Install them with: "
        f"pip install tensorflow && {_INSTALL_PLUGIN}",
        name=error.name,
    ) from error
try:
    import nvidia.dali.plugin.tf as plugin
except (ImportError, tf.errors.OpError) as error:
    raise ImportError(
        "dali_cosmo.tensorflow needs DALI's plugin, compiled for this TensorFlow. Install it "
        f"with: {_INSTALL_PLUGIN} --force-reinstall --no-deps"
    ) from error

_CPU = "/cpu:0"

_StartBatches = Callable[[], BatchIterator]  # TensorFlow calls it for each iterator of a dataset


class Loader(BaseLoader):
    """Gives this rank's batches as a `tf.data.Dataset` of tuples: see `dataset`."""

    def dataset(self, epochs: int | None = None) -> "tf.data.Dataset":
        """Batches for so many epochs: by default, endless for training and one pass otherwise."""
        self._runner.prefetcher.require_open()
        if epochs is not None:
            epochs = require_whole_number("epochs", epochs, least=1)
        elif not self._config.options.is_training:
            epochs = 1
        return self._make_dataset(functools.partial(_PulledBatches, self, epochs))

    def __iter__(self) -> Iterator[Any]:
        """Iterate over one epoch."""
        self._runner.prefetcher.require_open()
        return _CountingIterator(self)

    def set_epoch(self, epoch: int) -> None:
        super().set_epoch(epoch)
        self._forget_latest_pass()

    def state_dict(self, steps: int | None = None) -> dict[str, Any]:
        """The position `steps` batches after the start of the latest dataset.

        TensorFlow reads ahead, so in the middle of a dataset you must say how many were used.
        """
        if steps is not None:
            start = self._progress.next_start
            if self._latest_pass:
                start = self._latest_pass.start
            cursor = self._config.plan.advance(start, require_whole_number("steps", steps))
            return self._state_at(cursor)
        if self._is_mid_pass:
            raise SpecError(
                "TensorFlow reads ahead, so the loader cannot tell how many batches were used. "
                "Pass that number, counted from the dataset's start, as state_dict(steps=n)."
            )
        return super().state_dict()

    def _describe_framework(self, spec: Spec) -> Framework:
        all_gpus = tf.config.list_physical_devices("GPU")
        usable = [all_gpus.index(gpu) for gpu in tf.config.get_visible_devices("GPU")]
        return Framework(
            default_outputs=_choose_first_two,
            gpus=Gpus(visible=len(all_gpus), usable=usable),
            takes_records=True,
            allows_unequal_steps=True,
        )

    def _connect(self, runner: Runner) -> BatchAt:
        """Have the prefetcher give what the generator yields: records, or a tuple of arrays."""
        self._latest_pass: Pass | None = None  # that of the latest iterator of a dataset
        self._is_mid_pass = False  # whether an iterator has begun, and not reached its end

        stop_listening = interrupts.listen()
        runner.on_close(stop_listening)
        prefetcher = runner.prefetcher
        prefetcher.while_waiting = interrupts.raise_if_interrupted

        if runner.config.needs_dali:
            prefetcher.tools.convert = operator.itemgetter(RECORDS)
        else:
            names = runner.graph.outputs
            prefetcher.tools.convert = lambda arrays: tuple(arrays[name] for name in names)
        return prefetcher.converted_at

    def _go_to(self, cursor: Cursor) -> None:
        super()._go_to(cursor)
        self._forget_latest_pass()

    def _forget_latest_pass(self) -> None:
        self._latest_pass = None
        self._is_mid_pass = False

    def _make_dataset(self, start_batches: _StartBatches) -> "tf.data.Dataset":
        """Make a dataset on the loader's device, whose elements are nested like `outputs`."""
        config = self._config
        rows = None  # the last batch of an evaluation may be shorter
        if config.options.is_training:
            rows = config.options.batch_size
        tensor_specs = {}
        for output in config.outputs:
            tensor_specs[output.name] = tf.TensorSpec((rows, *output.shape), output.dtype)
        dtypes = tuple(spec.dtype for spec in tensor_specs.values())
        shapes = tuple(spec.shape for spec in tensor_specs.values())

        self._latest_pass = None  # `state_dict(steps)` counts from the start of this dataset
        device = _prepare_device(config.placement.gpu)
        with tf.device(device):
            if config.needs_dali:
                batches = _pull_through_dali(
                    start_batches, self._runner.graph, dtypes, shapes, device
                )
            else:
                batches = _pull(start_batches, dtypes, shapes)
            # Unlike `map`, this runs on any device.
            return _RestructuredDataset(
                batches, nest_values(config.nested_output_names, tensor_specs)
            )


def _choose_first_two(names: list[str]) -> list[str]:
    """Choose the default outputs among the fields and labels: Keras's inputs and targets."""
    left_out = names[2:]
    if left_out:
        warn(
            f"Only {names[0]!r} and {names[1]!r} are delivered, not {', '.join(left_out)}, since "
            "Keras would take a third as weights. Choose with `outputs`."
        )
    return names[:2]


def _prepare_device(gpu: int | None) -> str:
    """Have TensorFlow leave memory for DALI on a GPU, and return its name for the device.

    `gpu` counts all GPUs, as DALI does. TensorFlow numbers only those that it is set to use.
    """
    if gpu is None:
        return _CPU
    device = tf.config.list_physical_devices("GPU")[gpu]
    devices_in_use = tf.config.get_visible_devices("GPU")
    if device not in devices_in_use:
        raise SpecError(
            f"device: TensorFlow is not set to use GPU {gpu}. Pass the "
            "device that tf.config.set_visible_devices was given, as 'gpu:N'."
        )
    # Without memory growth, TensorFlow would take all the GPU's memory, and leave DALI none.
    is_growth_forced = os.environ.get("TF_FORCE_GPU_ALLOW_GROWTH") == "true"
    if not is_growth_forced and not tf.config.experimental.get_memory_growth(device):
        try:
            for device_in_use in devices_in_use:
                tf.config.experimental.set_memory_growth(device_in_use, True)
        except (RuntimeError, ValueError):
            warn("DALI may run out of GPU memory. Set TF_FORCE_GPU_ALLOW_GROWTH=true.")
    return f"/gpu:{devices_in_use.index(device)}"


def _pull(start_batches: _StartBatches, dtypes: Any, shapes: Any) -> "tf.data.Dataset":
    """Make a dataset of the prefetcher's arrays, which TensorFlow uses in place."""
    options = tf.data.Options()
    # The loader reads ahead itself, by a counted amount.
    options.experimental_optimization.inject_prefetch = False
    with tf.device(_CPU):
        # With the newer argument `output_signature`, the arrays would be copied.
        return tf.data.Dataset.from_generator(start_batches, dtypes, shapes).with_options(options)


def _pull_through_dali(
    start_batches: _StartBatches,
    graph: Graph,
    dtypes: Sequence[Any],
    shapes: Sequence[Any],
    device: str,
) -> "tf.data.Dataset":
    """Make a dataset of the graph's outputs, which DALI's plugin makes of each batch's records."""
    records = _pull(start_batches, tf.int64, (None, None))
    if graph.gpu is not None:
        with tf.device(_CPU):
            records = records.apply(tf.data.experimental.copy_to_device(device))
        records = records.prefetch(1)

    # The plugin refuses float64. Such outputs pass through it as int64, with the same bits.
    float64_names = []
    plugin_dtypes = []
    for name, dtype in zip(graph.outputs, dtypes, strict=True):
        if dtype == tf.float64:
            float64_names.append(name)
            plugin_dtypes.append(tf.int64)
        else:
            plugin_dtypes.append(dtype)

    batches = plugin.experimental.DALIDatasetWithInputs(
        graph.define_for_tensorflow(float64_names),
        input_datasets={RECORDS_INPUT: plugin.experimental.Input(records, batch=True)},
        output_dtypes=tuple(plugin_dtypes),
        output_shapes=shapes,
        batch_size=graph.batch_size,
        num_threads=graph.threads,
        device_id=graph.gpu,
        prefetch_queue_depth=graph.prefetch_depth,
    )
    if graph.gpu is None:
        batches = _make_safe_to_drop(batches)
    if not float64_names:
        return batches

    def restore_float64(*batch: Any) -> tuple[Any, ...]:
        pairs = zip(batch, dtypes, strict=True)
        return tuple(
            tensor if tensor.dtype == dtype else tf.bitcast(tensor, dtype)
            for tensor, dtype in pairs
        )

    if graph.gpu is None:
        return batches.map(restore_float64)
    return map_on_gpu(restore_float64)(batches)


def _make_safe_to_drop(batches: "tf.data.Dataset") -> "tf.data.Dataset":
    """Set options under which a strategy's iterator can be dropped while it reads ahead.

    That iterator frees its dataset before it stops its thread, and so crashes, unless it reads
    from a rewritten copy. DALI's plugin turns all rewriting off, so turn a harmless kind on.
    """
    options = tf.data.Options()
    options.experimental_optimization.noop_elimination = True
    return batches.with_options(options)


class _PulledBatches(BatchIterator):
    """The batches that one iterator of a dataset pulls. The loader notes their start and end."""

    def __init__(self, loader: Loader, epochs: int | None) -> None:
        self._loader = loader
        this_pass = loader._begin_pass()
        if _models_being_built:
            this_pass.disown()  # Keras only wants an example, and will not train on these
        else:
            loader._latest_pass = this_pass
            loader._is_mid_pass = True
        in_transit = 0
        if loader._config.needs_dali:
            in_transit = loader._runner.batches_in_transit
        super().__init__(
            loader._runner, loader._batch_at, loader._counts, this_pass, epochs, in_transit
        )

    def __next__(self) -> Any:
        interrupts.was_interrupted()  # forget any Ctrl-C from before this batch
        is_at_end = self._cursor is None
        if is_at_end and self._loader._latest_pass is self._pass:
            self._loader._is_mid_pass = False
        return super().__next__()


class _CountingIterator(OwnedIterator):  # type: ignore[misc]
    """TensorFlow's iterator over one epoch, which also counts the batches that the loop takes.

    The generator cannot count them exactly: on a GPU, how many have been pulled varies by one.
    """

    def __init__(self, loader: Loader) -> None:
        # The function shares a list with `self` instead of referring to it. TensorFlow holds the
        # function, and would keep this iterator and its loader alive.
        started: list[BatchIterator] = []

        def start_batches() -> BatchIterator:
            batches = _PulledBatches(loader, epochs=1)
            started.append(batches)
            return batches

        self._started_batches = started
        self._num_taken = 0
        super().__init__(loader._make_dataset(start_batches))

    def __next__(self) -> Any:
        batch = super().__next__()
        if tf.executing_eagerly():  # while a function is traced, no batch is really taken
            self._num_taken += 1
            self._started_batches[-1].count_delivered(self._num_taken)
        return batch


_models_being_built: list[object] = []


def _track_keras_builds() -> None:
    """Wrap the method in which Keras builds a model, to keep `_models_being_built` up to date.

    Under a strategy Keras draws a batch there before `fit`, and TensorFlow reads several ahead.
    That happens on TensorFlow's threads, which must not look at the others' frames to tell: up to
    Python 3.11, a garbage collection inside `sys._current_frames` can hang the process.
    """
    build = getattr(tf.keras.Model, "_maybe_symbolic_build", None)
    if build is None:  # Keras 2, or Keras 3 on another framework, draws no such batch
        return

    @functools.wraps(build)
    def tracked_build(model: object, *arguments: Any, **keywords: Any) -> Any:
        _models_being_built.append(model)
        try:
            return build(model, *arguments, **keywords)
        finally:
            _models_being_built.pop()

    tf.keras.Model._maybe_symbolic_build = tracked_build


_track_keras_builds()
