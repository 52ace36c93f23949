"""`BaseLoader`: the part of a loader that is the same for PyTorch, JAX and TensorFlow.

A loader is *built* from its arguments: it finds its rank, lists the samples and starts threads.
None of that would suit another process. So pickling or forking leaves an *unbuilt copy*, which has
only the arguments and the position. It builds itself when a missing attribute is first read.
"""

import contextlib
import functools
import operator
import os
import threading
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from dali_cosmo._errors import SpecError, warn
from dali_cosmo._graph import lending
from dali_cosmo._loader.api.config import UNKNOWN_DTYPE, Framework, make_config
from dali_cosmo._loader.api.options import Keywords, nest_values
from dali_cosmo._loader.api.stitch import stitch
from dali_cosmo._loader.api.undo_symmetry import undo_symmetry
from dali_cosmo._loader.distributed import ranks
from dali_cosmo._loader.lifecycle import lightning
from dali_cosmo._loader.lifecycle.identity import make_identity
from dali_cosmo._loader.lifecycle.runner import Runner
from dali_cosmo._loader.prefetch.iterator import BatchAt, BatchIterator, LoopCounts
from dali_cosmo._read.reader import Reader
from dali_cosmo._sampling import state as states
from dali_cosmo._sampling.plan import Cursor, Plan
from dali_cosmo._sampling.progress import Pass, Progress
from dali_cosmo._spec.spec import Spec, SpecLike, as_spec

if TYPE_CHECKING:
    from typing_extensions import Unpack

SomeLoader = TypeVar("SomeLoader", bound="BaseLoader")

_copy_build_lock = threading.RLock()
# The built loaders, by their `id`. After a fork, the child makes each of them an unbuilt copy.
_built_loaders: "weakref.WeakValueDictionary[int, BaseLoader]" = weakref.WeakValueDictionary()
# The attributes that they had before the fork. They are never released, since their threads and
# GPU belong to the parent process.
_attributes_from_parent: list[object] = []


def require_whole_number(name: str, value: Any, least: int = 0) -> int:
    """Return the argument called `name` as an int. Raise a SpecError if it is none, or too low."""
    with contextlib.suppress(TypeError):
        number = operator.index(value)
        if number >= least:
            return number
    raise SpecError(f"{name}: {value!r} is not a whole number from {least} up.")


class _Arguments(NamedTuple):
    """What a loader was called with, which is all that is needed to build it again."""

    spec: Spec
    batch_size: int
    options: Keywords


class _SavedPosition(NamedTuple):
    """Where an unbuilt copy is to go on. Only such a copy has a `_saved_position`."""

    # Where the next pass starts: a `state_dict`. Or just the number of an epoch that is to be read
    # from its start, which unlike a state suits any files and any number of shards.
    next_start: dict[str, Any] | int
    checkpoint: Cursor  # the position that its own `state_dict()` gives
    num_shards: int  # for which that position was counted


class BaseLoader(ABC):
    """The base of every loader. A copy is built at first use, to find its own process's rank."""

    def __init__(self, spec: SpecLike, batch_size: int, **options: "Unpack[Keywords]") -> None:
        """Lists the samples of `spec`: a `Spec`, the path of a YAML file, or a mapping.

        `batch_size` is for this rank alone. Options, with their defaults:
            split="train"     Which of the spec's splits to read.
            train=None        True shuffles and augments; False makes one fixed pass. By default,
                              the split "train" trains.
            seed=0            Decides the order, the crops and the symmetries.
            outputs=None      Names of fields, labels, "index", "valid", "origin" or "symmetry".
                              Batches are then tuples in that order; lists may nest.
            views=1           In training, each visit of a sample fills so many neighbouring rows,
                              with their own crops, symmetries and noise. In evaluation, "all"
                              gives a row for each symmetry. `batch_size` counts rows.
            map_sample=None   f(sample, rng) takes a dict of one sample's NumPy arrays, after
                              normalising, and returns a dict. It runs on several threads at once.
            transform=None    A function from a dict of DALI nodes to another, for your operators.
            shard_id=None, num_shards=None
                              By default from the framework, torchrun, MPI or Slurm.
            slab=None         ("x", i, n) delivers part i of n along x, for a model that is split
                              in space. The n ranks are given the same shard.
            device=None       "cpu", "gpu", "gpu:N", or PyTorch's or JAX's device. By default this
                              rank's GPU, or the CPU if there is none.
            engine=None       "dali" (the default on a GPU) or "fused" (on a CPU).
            threads=None      How many cores to use. By default, this rank's share.
            prefetch=2        How many batches to read ahead. 4 on a GPU with 8 threads or more.
            shuffle="global"  Or "shard", where each rank keeps to its own part; or False.
            shuffle_buffer=None
                              Bytes, or a text such as "4 GB". Training then visits samples that
                              share chunks close together, and reads each about once an epoch.
            cache="auto"      Keeps decoded chunks in RAM where that saves much, in at most a
                              quarter of the free memory. "ram" keeps all that fits, and None
                              nothing. A folder on a local disk also keeps the stored bytes.
            cache_size=None   The most for that folder to hold, or with no folder for the RAM.
            mmap=None         Whether to map files. By default, only those on local disks.
            skip_errors=0     How many unreadable samples may be replaced by others.
        """
        self._arguments = _Arguments(as_spec(spec), batch_size, options)
        self._build()
        # Keep only the device's name in the arguments, as JAX's own object does not pickle.
        options["device"] = self._config.options.device

    @abstractmethod
    def _describe_framework(self, spec: Spec) -> Framework:
        """Describe the framework: the GPUs that it sees, and what its batches may hold."""

    @abstractmethod
    def _connect(self, runner: Runner) -> BatchAt:
        """Set the runner up for the framework. Return the function that fetches a batch for it."""

    def _build(self) -> None:
        """Make the configuration from the arguments, and start the threads."""
        names_before = set(vars(self))
        spec, batch_size, options = self._arguments
        self._config = make_config(spec, batch_size, options, self._describe_framework(spec))
        self._runner = Runner(self._config)
        self._batch_at = self._connect(self._runner)
        self._counts = LoopCounts()
        self._progress = Progress(self._config.plan)
        self._first_pass_time: float | None = None
        self._has_warned_of_repeats = False
        # The attributes that a copy must make for itself, including any that `_connect` has set.
        self._built_attributes = set(vars(self)) - names_before
        self._built_attributes.add("_identity")  # cached later
        _built_loaders[id(self)] = self

    # These two are not properties, which would break subclasses that set attributes of these names.
    @functools.cached_property
    def spec(self) -> Spec:
        """The spec that this loader reads."""
        return self._arguments.spec

    @functools.cached_property
    def batch_size(self) -> int:
        """The rows in a batch on this rank. To change it, build a new loader."""
        return int(self._arguments.batch_size)

    def __repr__(self) -> str:
        class_name = f"{type(self).__module__}.{type(self).__qualname__}"
        if "_runner" not in vars(self):
            return f"<{class_name}, built at its first use>"
        config = self._config
        rank = config.placement.rank
        outputs = []
        for name, shape, dtype in config.outputs:
            if dtype == UNKNOWN_DTYPE:
                outputs.append(name)
            else:
                outputs.append(f"{name} {dtype}{list(shape)}")
        return (
            f"<{class_name} of {config.options.split!r}: {len(config.catalog):,} samples, "
            f"{len(self):,} batches of {config.options.batch_size}, shard {rank.shard_id} of "
            f"{rank.num_shards}, on {config.placement.device}; {', '.join(outputs)}>"
        )

    def __iter__(self) -> Iterator[Any]:
        """Iterate over one epoch."""
        # A generator, so the epoch is settled at the first batch: Lightning sets it after iter().
        this_pass = self._begin_pass()
        batches = BatchIterator(self._runner, self._batch_at, self._counts, this_pass, epochs=1)
        output_names = self._config.options.outputs
        if output_names:
            as_tuple = functools.partial(nest_values, output_names)
            yield from map(as_tuple, batches)  # a loop's variable would keep each batch alive
        else:
            yield from batches

    def __len__(self) -> int:
        """The batches in a whole epoch."""
        return self._config.plan.steps_from(0)

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass this epoch. A loaded position inside it is kept."""
        epoch = require_whole_number("epoch", epoch)
        lightning.load_pending_states()
        is_repeat = self._trains() and self._progress.would_repeat(epoch)
        if is_repeat and not self._has_warned_of_repeats:
            self._has_warned_of_repeats = True
            warn(
                f"set_epoch({epoch}) repeats batches: this loader has been through several passes "
                f"since the last set_epoch, up to epoch {self._progress.next_start.epoch - 1}. If "
                "it is cycled beside a longer one, as in Lightning's CombinedLoader, raise its "
                "`epoch_size` until it has as many batches."
            )
        self._progress.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The position just after the last delivered batch, for `load_state_dict`."""
        return self._state_at(self._progress.checkpoint)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from a saved state."""
        cursor = states.load_state(state, self._identity, self._config.plan)
        self._config.require_equal_steps(cursor.position)
        self._go_to(cursor)

    def stitch(self, out: Any, values: Any, batch: Any, like: str) -> None:
        """Write a batch's valid tiles into `out[index]`, which spans the whole region.

        `values` is shaped like the field `like` without its `pad`, with any number of channels.
        `out` is a NumPy array, a memmap or an h5py dataset; or a list of those, one for each
        sample. Over an evaluation pass of all shards, each cell is written exactly once.
        """
        stitch(self._config, out, values, batch, like)

    def undo_symmetry(self, values: Any, batch: Any, like: str) -> Any:
        """Turn each row of `values` back to the stored orientation, with its vectors and tensors.

        `values` has the axes and the normalisation of the field `like`, as a model's prediction of
        it would. The result is the same kind of array, on the same device. `batch` must hold
        `symmetry`.
        """
        return undo_symmetry(self._config, values, batch, like)

    def stats(self) -> dict[str, float]:
        """Counts and times since the first batch was asked for."""
        prefetcher = self._runner.prefetcher
        elapsed_seconds = 0.0
        if self._first_pass_time is not None:
            elapsed_seconds = time.perf_counter() - self._first_pass_time
        return {
            "batches": self._counts.batches,
            "bytes_read": prefetcher.bytes_read,
            **self._runner.reader.stats(),
            "read_seconds": prefetcher.read_seconds,
            "wait_seconds": self._counts.wait_seconds,
            "elapsed_seconds": elapsed_seconds,
            "skipped": len(prefetcher.skipped),
        }

    def paused(self) -> contextlib.AbstractContextManager[None]:
        """Inside `with loader.paused():` no loader calls CUDA, so that a graph can be captured."""
        return lending.paused()

    def close(self) -> None:
        """Stop the threads, and release the files and memory. Delivered batches stay valid."""
        if not self._is_unbuilt_copy():  # an unbuilt copy has nothing to release
            self._runner.close()

    def __enter__(self: SomeLoader) -> SomeLoader:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    # For the frameworks' subclasses and for `Mix`

    @functools.cached_property
    def _identity(self) -> states.Identity:
        """The settings that a saved state must share with this loader."""
        return make_identity(self._config)

    def _trains(self) -> bool:
        return self._config.options.is_training

    def _get_plan(self) -> Plan:
        return self._config.plan

    def _get_reader(self) -> Reader:
        return self._runner.reader

    def _go_to(self, cursor: Cursor) -> None:
        """Make the next pass start at a cursor."""
        self._progress.load(cursor)

    def _state_at(self, cursor: Cursor) -> dict[str, Any]:
        """Make the state that resumes at a cursor."""
        return states.dump_state(cursor, self._identity)

    def _begin_pass(self) -> Pass:
        """Begin one loop over the loader, after the checks that are made once for each."""
        self._runner.prefetcher.require_open()
        self._runner.reader.make_checks_due()
        if self._first_pass_time is None:
            self._first_pass_time = time.perf_counter()
        ranks.require_size_of_running_group(self._config.placement.rank)
        return Pass(self._progress)

    # Copies

    def __getstate__(self) -> dict[str, Any]:
        """Return the attributes of an unbuilt copy, with any that the user has added."""
        attributes = vars(self).copy()
        if self._is_unbuilt_copy():
            return attributes
        for name in self._built_attributes:
            attributes.pop(name, None)
        start = self._progress.next_start
        checkpoint = self._progress.checkpoint
        next_start = self._state_at(start) if start.position else start.epoch
        num_shards = self._config.plan.num_shards
        attributes["_saved_position"] = _SavedPosition(next_start, checkpoint, num_shards)
        return attributes

    if not TYPE_CHECKING:  # or else type checkers would accept any attribute's name

        def __getattr__(self, name: str) -> Any:
            """Build an unbuilt copy, if that would give it the missing attribute."""
            with _copy_build_lock:
                if self._is_unbuilt_copy() and name in self._built_attributes:
                    self._build_copy()
            return object.__getattribute__(self, name)

    def _is_unbuilt_copy(self) -> bool:
        return "_saved_position" in vars(self)

    def _build_copy(self) -> None:
        """Build this unbuilt copy, and take it to its saved position."""
        saved: _SavedPosition = vars(self)["_saved_position"]
        # Work on a new object, so that a failure leaves this one as it was.
        built = object.__new__(type(self))
        built._arguments = self._arguments
        built._build()
        if isinstance(saved.next_start, int):
            built._progress.load(Cursor(saved.next_start, 0))
        else:
            BaseLoader.load_state_dict(built, saved.next_start)
        built._progress.checkpoint = built._config.plan.resume(saved.checkpoint, saved.num_shards)

        vars(self).update(vars(built))
        del vars(self)["_saved_position"]
        _built_loaders[id(self)] = self


def _unbuild_loaders_after_fork() -> None:
    """Make every open loader an unbuilt copy: a child has no threads, and may be another rank."""
    global _copy_build_lock
    _copy_build_lock = threading.RLock()  # another of the parent's threads may have held it
    for loader in list(_built_loaders.values()):
        if not loader._runner.prefetcher.is_closed:
            _attributes_from_parent.append(vars(loader))
            loader.__dict__ = BaseLoader.__getstate__(loader)
    _built_loaders.clear()


os.register_at_fork(after_in_child=_unbuild_loaders_after_fork)
