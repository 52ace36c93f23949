"""What the loaders of all frameworks share."""

import contextlib
import functools
import operator
import os
import threading
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from dali_cosmo._errors import SpecError, warn
from dali_cosmo._graph import lending
from dali_cosmo._loader.api.config import UNTRIED, Framework, make_config
from dali_cosmo._loader.api.options import Keywords, nested
from dali_cosmo._loader.api.stitch import stitch
from dali_cosmo._loader.distributed import ranks
from dali_cosmo._loader.lifecycle import lightning
from dali_cosmo._loader.lifecycle.identity import identity
from dali_cosmo._loader.lifecycle.runner import Runner
from dali_cosmo._loader.prefetch.iterator import BatchAt, BatchIterator, LoopCounts
from dali_cosmo._sampling import state as states
from dali_cosmo._sampling.plan import Cursor
from dali_cosmo._sampling.progress import Pass, Progress
from dali_cosmo._spec.spec import Spec, SpecLike, as_spec

if TYPE_CHECKING:
    from typing_extensions import Unpack

SomeLoader = TypeVar("SomeLoader", bound="BaseLoader")

_BUILDING = threading.RLock()
_built_loaders: "weakref.WeakValueDictionary[int, BaseLoader]" = weakref.WeakValueDictionary()
# Never released, since their threads and GPU are not this process's.
_of_the_parent: list[object] = []


def whole_number(name: str, value: Any, least: int = 0) -> int:
    try:
        if operator.index(value) >= least:
            return operator.index(value)
    except TypeError:
        pass
    raise SpecError(f"{name}: {value!r} is not a whole number from {least} up.")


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
            shuffle="global"  Or "shard", where each rank keeps to its own files; or False.
            cache=None        "ram", or a folder on a local disk that keeps what was read.
            cache_size=None   The most for that folder to hold: bytes, or a text such as "50 GB".
            mmap=None         Whether to map files. By default, only those on local disks.
            skip_errors=0     How many unreadable samples may be replaced by others.
        """
        self._arguments = as_spec(spec), batch_size, options
        self._build()
        options["device"] = self._config.options.device  # its name, as JAX's own does not pickle

    @abstractmethod
    def _framework(self, spec: Spec) -> Framework: ...

    @abstractmethod
    def _connect(self, runner: Runner) -> BatchAt:
        """Set the runner and this loader up for the framework, and say how batches reach it."""

    def _build(self) -> None:
        before, (spec, batch_size, options) = set(vars(self)), self._arguments
        self._config = make_config(spec, batch_size, options, self._framework(spec))
        self._runner = Runner(self._config)
        self._batch_at = self._connect(self._runner)
        self._counts = LoopCounts()
        self._progress = Progress(self._config.plan)
        self._started: float | None = None
        self._has_warned_of_repeats = False
        self._built = set(vars(self)) - before | {"_identity"}
        _built_loaders[id(self)] = self

    def __getstate__(self) -> dict[str, Any]:
        if "_saved_place" in vars(self):
            return vars(self).copy()
        start, checkpoint = self._progress.next_start, self._progress.checkpoint
        kept = {name: value for name, value in vars(self).items() if name not in self._built}
        # At an epoch's start keep just its number, which suits any files and number of shards.
        place = self._state_at(start) if start.position else start.epoch
        return {**kept, "_saved_place": (place, tuple(checkpoint))}

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            with _BUILDING:
                if "_saved_place" in vars(self) and name in self._built:
                    self._build_copy()
            return object.__getattribute__(self, name)

    def _build_copy(self) -> None:
        copy = object.__new__(type(self))  # so that a failure leaves this one as it was
        copy._arguments, (place, checkpoint) = self._arguments, vars(self)["_saved_place"]
        copy._build()
        if isinstance(place, int):
            copy._progress.load(Cursor(place, 0))
        else:
            BaseLoader.load_state_dict(copy, place)
        copy._progress.checkpoint = Cursor(*checkpoint)
        vars(self).update(vars(copy))
        del vars(self)["_saved_place"]
        _built_loaders[id(self)] = self

    # Not properties, which would break subclasses that set attributes of these names.
    @functools.cached_property
    def spec(self) -> Spec:
        """The spec that this loader reads."""
        return self._arguments[0]

    @functools.cached_property
    def batch_size(self) -> int:
        """The samples in a batch on this rank. To change it, build a new loader."""
        return int(self._arguments[1])

    def __repr__(self) -> str:
        name = f"{type(self).__module__}.{type(self).__qualname__}"
        if "_runner" not in vars(self):
            return f"<{name}, built at its first use>"
        own, rank = self._config, self._config.placement.rank
        outputs = (
            array_spec.name
            + f" {array_spec.dtype}{list(array_spec.shape)}" * (array_spec.dtype != UNTRIED)
            for array_spec in own.outputs
        )
        return (
            f"<{name} of {own.options.split!r}: {len(own.catalog):,} samples, "
            f"{len(self):,} batches of {own.options.batch_size}, shard {rank.shard_id} of "
            f"{rank.num_shards}, on {own.placement.device}; {', '.join(outputs)}>"
        )

    def __iter__(self) -> Iterator[Any]:
        """One epoch."""
        # A generator, so the epoch is settled at the first batch: Lightning sets it after iter().
        batches = BatchIterator(
            self._runner, self._batch_at, self._counts, self._begin_pass(), epochs=1
        )
        outputs = self._config.options.outputs
        yield from map(functools.partial(nested, outputs), batches) if outputs else batches

    def __len__(self) -> int:
        """The batches in a whole epoch."""
        return self._config.plan.steps_from(0)

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass this epoch. A loaded position inside it is kept."""
        epoch = whole_number("epoch", epoch)
        lightning.load_pending_states()
        is_repeat = self._config.options.is_training and self._progress.would_repeat(epoch)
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
        cursor = states.load(state, self._identity, self._config.plan)
        self._config.require_equal_steps(cursor.position)
        self._go_to(cursor)

    def stitch(self, out: Any, values: Any, batch: Any, like: str) -> None:
        """Write a batch's valid tiles into `out[index]`, which spans the whole region.

        `values` is shaped like the field `like` without its `pad`, with any number of channels.
        `out` is a NumPy array, a memmap or an h5py dataset; or a list of those, one for each
        sample. Over an evaluation pass of all shards, each cell is written exactly once.
        """
        stitch(self._config, out, values, batch, like)

    def stats(self) -> dict[str, float]:
        """Counts and times since the first batch was asked for."""
        prefetcher = self._runner.prefetcher
        return {
            "batches": self._counts.batches,
            "bytes_read": prefetcher.bytes_read,
            "read_seconds": prefetcher.read_seconds,
            "wait_seconds": self._counts.wait_seconds,
            "elapsed_seconds": time.perf_counter() - self._started if self._started else 0.0,
            "skipped": len(prefetcher.skipped),
        }

    def paused(self) -> contextlib.AbstractContextManager[None]:
        """Inside `with loader.paused():` no loader calls CUDA, so that a graph can be captured."""
        return lending.paused()

    def close(self) -> None:
        """Stop the threads, and release the files and memory. Delivered batches stay valid."""
        if "_saved_place" not in vars(self):  # an unused copy holds nothing
            self._runner.close()

    def __enter__(self: SomeLoader) -> SomeLoader:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @functools.cached_property
    def _identity(self) -> states.Identity:
        return identity(self._config)

    def _go_to(self, cursor: Cursor) -> None:
        self._progress.load(cursor)

    def _state_at(self, cursor: Cursor) -> dict[str, Any]:
        return states.dump(cursor, self._identity)

    def _begin_pass(self) -> Pass:
        self._runner.prefetcher.require_open()
        self._runner.reader.make_checks_due()
        self._started = self._started or time.perf_counter()
        rank, group = self._config.placement.rank, ranks.running_group()
        if group and rank.told_by != ranks.GIVEN and group.num_shards != rank.num_shards:
            effect = (
                "all read the same samples" if rank.num_shards == 1 else "repeat or miss samples"
            )
            raise SpecError(
                f"This loader was built before {group.told_by} started, and is shard "
                f"{rank.shard_id} of {rank.num_shards}, from {rank.told_by}. But there are "
                f"{group.num_shards} ranks, which would {effect}. Build it afterwards, or pass "
                "shard_id and num_shards."
            )
        return Pass(self._progress)


def _become_copies() -> None:
    """In a forked child, which has no loader's threads and may be another rank."""
    global _BUILDING
    _BUILDING = threading.RLock()
    for loader in list(_built_loaders.values()):
        if not loader._runner.prefetcher.is_closed:
            _of_the_parent.append(vars(loader))
            loader.__dict__ = BaseLoader.__getstate__(loader)
    _built_loaders.clear()


os.register_at_fork(after_in_child=_become_copies)
