"""The TensorFlow loader."""

import functools
import operator
import os
from collections.abc import Callable, Iterator
from typing import Any

import nvidia.dali

from dali_cosmo._errors import SpecError, warn
from dali_cosmo._graph.graph import RECORDS_INPUT
from dali_cosmo._graph.records import RECORDS
from dali_cosmo._loader.api.base import BaseLoader, whole_number
from dali_cosmo._loader.api.config import Framework
from dali_cosmo._loader.api.options import nested
from dali_cosmo._loader.distributed.devices import Gpus
from dali_cosmo._loader.lifecycle import interrupts
from dali_cosmo._loader.lifecycle.runner import Runner
from dali_cosmo._loader.prefetch.iterator import BatchAt, BatchIterator
from dali_cosmo._sampling.plan import Cursor
from dali_cosmo._sampling.progress import Pass
from dali_cosmo._spec.spec import Spec

__all__ = ["Loader"]

_CUDA = str(nvidia.dali.__cuda_version__)[:2] + "0"  # as in the names of DALI's packages
_INSTALL_PLUGIN = (
    "pip install setuptools wheel && pip install --no-build-isolation --no-cache-dir "
    f"nvidia-dali-tf-plugin-cuda{_CUDA}=={nvidia.dali.__version__}"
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


def _at_most_two(names: list[str]) -> list[str]:
    if names[2:]:
        warn(
            f"Only {names[0]!r} and {names[1]!r} are delivered, not {', '.join(names[2:])}, since "
            "Keras would take a third as weights. Choose with `outputs`."
        )
    return names[:2]


class Loader(BaseLoader):
    """Gives this rank's batches as a `tf.data.Dataset` of tuples: see `dataset`."""

    def _framework(self, spec: Spec) -> Framework:
        gpus, in_use = tf.config.list_physical_devices("GPU"), tf.config.get_visible_devices("GPU")
        seen = Gpus(len(gpus), [gpus.index(gpu) for gpu in in_use])
        return Framework(_at_most_two, seen, takes_records=True, allows_unequal_steps=True)

    def _connect(self, runner: Runner) -> BatchAt:
        self._latest: Pass | None = None  # that of the latest iterator
        self._is_mid_pass = False
        runner.on_close(interrupts.listen())
        runner.prefetcher.while_waiting = interrupts.raise_if_interrupted
        names = runner.graph.outputs
        if runner.config.needs_dali:
            runner.prefetcher.tools.convert = operator.itemgetter(RECORDS)
        else:
            runner.prefetcher.tools.convert = lambda arrays: tuple(arrays[name] for name in names)
        return runner.prefetcher.converted_at

    def dataset(self, epochs: int | None = None) -> "tf.data.Dataset":
        """Batches for so many epochs: by default, endless for training and one pass otherwise."""
        return self._dataset(epochs, lambda count: _Batches(self, count))

    def _dataset(
        self, epochs: int | None, begin: Callable[[int | None], BatchIterator]
    ) -> "tf.data.Dataset":
        config = self._config
        self._runner.prefetcher.require_open()
        if epochs is None:
            epochs = None if config.options.is_training else 1
        else:
            epochs = whole_number("epochs", epochs, least=1)
        rows = config.options.batch_size if config.options.is_training else None
        specs = {
            array_spec.name: tf.TensorSpec((rows, *array_spec.shape), array_spec.dtype)
            for array_spec in config.outputs
        }
        types, shapes = zip(*((spec.dtype, spec.shape) for spec in specs.values()), strict=True)
        self._latest, source = None, functools.partial(begin, epochs)
        with tf.device(device := self._device()):
            if config.needs_dali:
                flat = self._from_plugin(source, types, shapes, device)
            else:
                flat = _pulled(source, types, shapes)
            # Unlike `map`, this runs on any device.
            return _RestructuredDataset(flat, nested(config.nesting, specs))

    def _from_plugin(
        self, source: Callable[[], BatchIterator], types: Any, shapes: Any, device: str
    ) -> "tf.data.Dataset":
        graph, records = self._runner.graph, _pulled(source, tf.int64, (None, None))
        if graph.gpu is not None:
            with tf.device("/cpu:0"):
                records = records.apply(tf.data.experimental.copy_to_device(device))
            records = records.prefetch(1)
        as_bits = [
            name for name, own in zip(graph.outputs, types, strict=True) if own == tf.float64
        ]
        batches = plugin.experimental.DALIDatasetWithInputs(
            graph.with_records(as_bits),
            input_datasets={RECORDS_INPUT: plugin.experimental.Input(records, batch=True)},
            output_dtypes=tuple(tf.int64 if own == tf.float64 else own for own in types),
            output_shapes=shapes,
            batch_size=graph.batch_size,
            num_threads=graph.threads,
            device_id=graph.gpu,
            prefetch_queue_depth=graph.depth,
        )

        if graph.gpu is None:
            batches = batches.with_options(_owned_by_its_iterator())

        def as_declared(*batch: Any) -> tuple[Any, ...]:
            pairs = zip(batch, types, strict=True)
            return tuple(
                tf.bitcast(each, own) if each.dtype != own else each for each, own in pairs
            )

        if not as_bits:
            return batches
        return batches.map(as_declared) if graph.gpu is None else map_on_gpu(as_declared)(batches)

    def __iter__(self) -> Iterator[Any]:
        """Iterate over one epoch."""
        return _CountingIterator(self)

    def set_epoch(self, epoch: int) -> None:
        super().set_epoch(epoch)
        self._latest, self._is_mid_pass = None, False

    def _go_to(self, cursor: Cursor) -> None:
        super()._go_to(cursor)
        self._latest, self._is_mid_pass = None, False

    def state_dict(self, steps: int | None = None) -> dict[str, Any]:
        """The position `steps` batches after the start of the latest dataset.

        TensorFlow reads ahead, so in the middle of a dataset you must say how many were used.
        """
        if steps is not None:
            start = self._latest.start if self._latest else self._progress.next_start
            return self._state_at(self._config.plan.after(start, whole_number("steps", steps)))
        if self._is_mid_pass:
            raise SpecError(
                "TensorFlow reads ahead, so the loader cannot tell how many batches were used. "
                "Pass that number, counted from the dataset's start, as state_dict(steps=n)."
            )
        return super().state_dict()

    def _device(self) -> str:
        """TensorFlow's name for the device. It numbers only the GPUs that it uses; DALI, all."""
        if self._config.placement.gpu is None:
            return "/cpu:0"
        gpu = tf.config.list_physical_devices("GPU")[self._config.placement.gpu]
        in_use = tf.config.get_visible_devices("GPU")
        if gpu not in in_use:
            raise SpecError(
                f"device: TensorFlow is not set to use GPU {self._config.placement.gpu}. Pass the "
                "device that tf.config.set_visible_devices was given, as 'gpu:N'."
            )
        is_forced = os.environ.get("TF_FORCE_GPU_ALLOW_GROWTH") == "true"
        if not is_forced and not tf.config.experimental.get_memory_growth(gpu):
            try:  # TensorFlow would take all the GPU's memory, and leave DALI none
                for each in in_use:
                    tf.config.experimental.set_memory_growth(each, True)
            except (RuntimeError, ValueError):
                warn("DALI may run out of GPU memory. Set TF_FORCE_GPU_ALLOW_GROWTH=true.")
        return f"/gpu:{in_use.index(gpu)}"


def _owned_by_its_iterator() -> "tf.data.Options":
    """Options under which a strategy's iterator can be dropped while it reads ahead.

    That iterator frees its dataset before it stops its thread, and so crashes, unless it reads
    from a rewritten copy. DALI's plugin turns all rewriting off, so turn a harmless kind on.
    """
    options = tf.data.Options()
    options.experimental_optimization.noop_elimination = True
    return options


def _pulled(source: Callable[[], BatchIterator], types: Any, shapes: Any) -> "tf.data.Dataset":
    """A dataset of the feed's arrays, used in place. `output_signature` would copy them."""
    options = tf.data.Options()  # the loader reads ahead itself, by a counted amount
    options.experimental_optimization.inject_prefetch = False
    with tf.device("/cpu:0"):
        return tf.data.Dataset.from_generator(source, types, shapes).with_options(options)


class _CountingIterator(OwnedIterator):  # type: ignore[misc]
    """Counts what the loop takes. On a GPU, what TensorFlow has pulled by then varies by one."""

    def __init__(self, loader: Loader) -> None:
        begun: list[BatchIterator] = []

        def begin(epochs: int | None) -> BatchIterator:
            begun.append(_Batches(loader, epochs))
            return begun[-1]

        self._begun, self._taken = begun, 0
        super().__init__(loader._dataset(1, begin))

    def __next__(self) -> Any:
        batch = super().__next__()
        if tf.executing_eagerly():
            self._taken += 1
            self._begun[-1].count_delivered(self._taken)
        return batch


def _note_keras_builds() -> list[object]:
    """Gives a list of the models that Keras is building, from now on.

    Under a strategy Keras draws a batch before `fit`, and TensorFlow reads several ahead. That
    happens on TensorFlow's threads, which must not look at the others' frames to tell: up to
    Python 3.11, a garbage collection inside `sys._current_frames` can hang the process.
    """
    models: list[object] = []
    build = getattr(tf.keras.Model, "_maybe_symbolic_build", None)
    if build is None:  # Keras 2, or Keras 3 on another framework, draws no such batch
        return models

    @functools.wraps(build)
    def noted_build(model: object, *arguments: Any, **keywords: Any) -> Any:
        models.append(model)
        try:
            return build(model, *arguments, **keywords)
        finally:
            models.pop()

    tf.keras.Model._maybe_symbolic_build = noted_build
    return models


_built_by_keras = _note_keras_builds()


class _Batches(BatchIterator):
    """Those of one iterator of a dataset."""

    def __init__(self, loader: Loader, epochs: int | None) -> None:
        self._loader, own = loader, loader._begin_pass()
        if _built_by_keras:
            own.disown()
        else:
            loader._latest, loader._is_mid_pass = own, True
        lead = loader._runner.lead if loader._config.needs_dali else 0
        super().__init__(loader._runner, loader._batch_at, loader._counts, own, epochs, lead)

    def __next__(self) -> Any:
        interrupts.was_interrupted()  # forget any Ctrl-C from before this batch
        if self._cursor is None:
            self._loader._is_mid_pass &= self._loader._latest is not self._pass
        return super().__next__()
