"""`Mix`: several training loaders as one."""

import numbers
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from dali_cosmo._errors import SpecError, brief, suggest
from dali_cosmo._loader.api.base import BaseLoader, whole_number
from dali_cosmo._loader.lifecycle import lightning
from dali_cosmo._sampling import state as states
from dali_cosmo._sampling.mixing import MixingPlan
from dali_cosmo._sampling.plan import Cursor
from dali_cosmo._sampling.progress import Pass, Progress

Weights = Mapping[str, float] | Sequence[float]


class Mix:
    """Yields `(name, batch)` from several training loaders, with the same name on every rank.

    Each `for` loop over it is the next epoch. It decides where its loaders are, so save, load and
    set the epoch of the mixture alone.
    """

    __module__ = "dali_cosmo"
    batch_sampler = None  # Lightning reads this from any loader that has a `sampler`

    def __init__(
        self, loaders: Mapping[str, BaseLoader], weights: Weights | None = None, seed: int = 0
    ) -> None:
        """An epoch has as many batches as the loaders together.

        `weights` has each loader's share of those, by name or in order; by default, its length.
        A loader that runs out goes on into its next epoch. `seed` decides the order of the names.
        """
        _require_training_loaders(loaders)
        self.loaders = dict(loaders)
        self._weights = None if weights is None else _in_order(weights, list(loaders))
        self._seed = whole_number("seed", seed, least=-(2**63))
        self._plan = self._new_plan()
        self._latest_progress = Progress(self._plan)

    def __len__(self) -> int:
        """The batches in a whole epoch."""
        return sum(map(len, self.loaders.values()))

    def __repr__(self) -> str:
        return f"<dali_cosmo.Mix of {', '.join(map(repr, self.loaders))}>"

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        # A generator, so the epoch is settled at the first batch: Lightning sets it after iter().
        own, named = Pass(self._progress), list(self.loaders.items())
        self._share_cores()
        loops: dict[int, tuple[int, Iterator[Any]]] = {}  # each with the batch that it gives next
        for cursor in own.cursors(epochs=1):
            number, given = self._plan.draw(cursor)
            name, loader = named[number]
            epoch, step = divmod(given, self._plan.lengths[number])
            expected, batches = loops.pop(number, (None, iter(())))
            if expected != given or not step:
                loader._go_to(Cursor(epoch, step * loader._config.plan.global_batch))
                batches = iter(loader)
            batch = next(batches)
            loops[number] = given + 1, batches
            own.delivered()
            yield name, batch
        own.use_up()

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass this epoch. A loaded position inside it is kept."""
        lightning.load_pending_states()
        self._progress.set_epoch(whole_number("epoch", epoch))

    def state_dict(self) -> dict[str, Any]:
        """The position just after the last delivered batch, for `load_state_dict`."""
        return states.dump(self._progress.checkpoint, self._identity())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from a saved state."""
        progress = self._progress
        progress.load(states.load(state, self._identity(), self._plan))

    def close(self) -> None:
        """Close all its loaders."""
        for loader in self.loaders.values():
            loader.close()

    def __enter__(self) -> "Mix":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def sampler(self) -> "Mix":
        """For trainers that call `loader.sampler.set_epoch`, as Lightning does."""
        return self

    def _new_plan(self) -> MixingPlan:
        return MixingPlan(list(map(len, self.loaders.values())), self._weights, self._seed)

    @property
    def _progress(self) -> Progress:
        """In another process the loaders may find more ranks, and so have other lengths."""
        if list(map(len, self.loaders.values())) != self._plan.lengths:
            if (start := self._latest_progress.next_start).position:
                raise SpecError(
                    "This Mix was given a state, and then copied to a process in which its loaders "
                    "have other lengths. Call load_state_dict in that process."
                )
            self._plan = self._new_plan()
            self._latest_progress = Progress(self._plan)
            self._latest_progress.load(start)
        return self._latest_progress

    def _share_cores(self) -> None:
        readers = [loader._runner.reader for loader in self.loaders.values()]
        widest = max(readers, key=lambda reader: reader.concurrency.threads)
        for reader in readers:
            reader.share_cores_with(widest)

    def _identity(self) -> states.Identity:
        own = {"loaders": list(self.loaders), "weights": self._weights, "seed": self._seed}
        facts = {key: repr(value) for key, value in own.items()}
        whole = states.Identity(facts, set(), {}, self._migrated)
        for name, loader in self.loaders.items():
            facts, idle, _, _ = loader._identity
            facts = {**facts, "batch size over all ranks": str(loader._config.plan.global_batch)}
            whole.facts.update({f"{name}: {key}": value for key, value in facts.items()})
            whole.idle.update(f"{name}: {key}" for key in idle)
        return whole

    def _migrated(self, saved: states.Facts) -> tuple[states.Facts, states.Remedies]:
        """Each loader converts its own facts, and gives the remedies for its own spec."""
        remedies: states.Remedies = {}
        for name, loader in self.loaders.items():
            prefix = f"{name}: "
            keys = [key for key in saved if key.startswith(prefix)]
            facts = {key.removeprefix(prefix): saved.pop(key) for key in keys}
            facts, further = loader._identity.migrated(facts)
            saved |= {prefix + key: fact for key, fact in facts.items()}
            for (key, was), text in (loader._identity.remedies | further).items():
                remedies[prefix + key, was] = f"{text} of {name!r}"
        return saved, remedies


def _require_training_loaders(loaders: Any) -> None:
    if not isinstance(loaders, Mapping) or not loaders:
        raise SpecError(f"loaders: {brief(loaders)} does not name any. Pass {{name: loader, ...}}.")
    names: dict[int, str] = {}
    for name, loader in loaders.items():
        if not isinstance(loader, BaseLoader):
            raise SpecError(f"loaders: {name!r} is {brief(loader)}. Pass a dali_cosmo Loader.")
        if not loader._config.options.is_training:
            raise SpecError(
                f"loaders: {name!r} evaluates, and a mixture could repeat or miss its samples. "
                "Loop over it alone, or build it with train=True."
            )
        if (other := names.setdefault(id(loader), name)) != name:
            raise SpecError(f"loaders: {other!r} and {name!r} are one loader. Raise its weight.")


def _is_weight(value: Any) -> bool:
    is_number = isinstance(value, numbers.Real)
    return bool(is_number and 0 <= value <= sys.float_info.max)


def _in_order(weights: Any, names: Sequence[str]) -> list[float]:
    if isinstance(weights, Mapping):
        for name in (name for name in weights if name not in names):
            raise SpecError(f"weights: {name!r} is no loader. {suggest(name, map(str, names))}")
        for name in (name for name in names if name not in weights):
            raise SpecError(f"weights: {name!r} has none. Give each loader one.")
        weights = [weights[name] for name in names]
    weights = weights.tolist() if hasattr(weights, "tolist") else weights
    if not isinstance(weights, Sequence) or len(weights) != len(names):
        raise SpecError(f"weights: {brief(weights)} is not one for each of {len(names)} loaders.")
    for name, weight in zip(names, weights, strict=True):
        if not _is_weight(weight):
            raise SpecError(
                f"weights: {name!r} has {brief(weight)}. Give a finite number from 0 up."
            )
    if not any(weights):
        raise SpecError("weights: all are 0, so no batch could be drawn. Raise some.")
    return list(map(float, weights))
