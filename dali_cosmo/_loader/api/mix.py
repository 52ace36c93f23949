"""`Mix`: several training loaders as one.

A `MixingPlan` says which loader gives the batch at each step, and which of its batches that is.
`Mix` moves the loader there if need be, and takes the batch. So its state is only its own cursor.
That cursor's position counts batches, whereas a loader's counts samples over all ranks.

As with a loader, a loop that is left after one batch uses up no epoch, and one that is left later
does: see `_sampling/progress.py`.
"""

import numbers
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from dali_cosmo._errors import SpecError, short_repr, suggest
from dali_cosmo._loader.api.base_loader import BaseLoader, require_whole_number
from dali_cosmo._loader.lifecycle import lightning
from dali_cosmo._sampling import state as states
from dali_cosmo._sampling.mixing import MixingPlan
from dali_cosmo._sampling.plan import Cursor
from dali_cosmo._sampling.progress import Pass, Progress

Weights = Mapping[str, float] | Sequence[float]

_LOWEST_SEED = -(2**63)
_DEALS_OF_LOADERS = "earlier_deals_of_loaders"  # in a state; absent if none has any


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
        self._weights: list[float] | None = None
        if weights is not None:
            self._weights = _parse_weights(weights, list(loaders))
        self._seed = require_whole_number("seed", seed, least=_LOWEST_SEED)
        # Where each loader stood in a loaded state. The rest of that epoch may be dealt anew.
        self._resumed: dict[str, Cursor] = {}
        self._loaded_cursor = Cursor(0, 0)
        self._make_plan()

    def __len__(self) -> int:
        """The batches in a whole epoch."""
        return sum(self._loader_lengths())

    def __repr__(self) -> str:
        names = ", ".join(repr(name) for name in self.loaders)
        return f"<dali_cosmo.Mix of {names}>"

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        """Iterate over one epoch."""
        # A generator, so the epoch is settled at the first batch: Lightning sets it after iter().
        self._update_plan()
        this_pass = Pass(self._progress)
        self._share_cores()
        named_loaders = list(self.loaders.items())
        iterators: dict[str, Iterator[Any]] = {}
        next_batch_numbers: dict[str, int] = {}  # of the batch that each iterator would give

        for cursor in this_pass.cursors(epochs=1):
            # A loader's batches are numbered through all of its epochs.
            loader_number, batch_number = self._plan.draw(cursor)
            name, loader = named_loaders[loader_number]
            step = batch_number % self._plan.lengths[loader_number]
            # An iterator ends with its loader's epoch, and cannot jump.
            if step == 0 or batch_number != next_batch_numbers.get(name):
                loader._go_to(self._cursor_of(name, batch_number))
                iterators[name] = iter(loader)
            batch = next(iterators[name])
            next_batch_numbers[name] = batch_number + 1
            this_pass.record_delivery()
            yield name, batch
        this_pass.use_up_epochs()  # a pass that reaches its end counts, even with only one batch

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass this epoch. A loaded position inside it is kept."""
        lightning.load_pending_states()  # Lightning may have restored a state, but not loaded it
        self._update_plan()
        self._progress.set_epoch(require_whole_number("epoch", epoch))
        if self._progress.next_start < self._loaded_cursor:  # this run then takes all of each epoch
            self._resumed = {}

    def state_dict(self) -> dict[str, Any]:
        """The position just after the last delivered batch, for `load_state_dict`."""
        self._update_plan()
        checkpoint = self._progress.checkpoint
        state = states.dump_state(checkpoint, self._make_identity())
        cursors = self._cursors_of_loaders(checkpoint)
        if any(cursor.earlier_deals for cursor in cursors):
            all_deals = [cursor.earlier_deals for cursor in cursors]
            state[_DEALS_OF_LOADERS] = [[list(deal) for deal in deals] for deals in all_deals]
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from a saved state."""
        self._update_plan()
        cursor = states.load_state(state, self._make_identity(), self._plan)
        saved_deals = state.get(_DEALS_OF_LOADERS, [[]] * len(self.loaders))
        if not isinstance(saved_deals, list) or len(saved_deals) != len(self.loaders):
            raise SpecError(
                f"The state is damaged: {short_repr(state)}. Pass what state_dict() gave."
            )
        resumed = {}
        cursors = self._cursors_of_loaders(cursor)
        for name, loader_cursor, deals in zip(self.loaders, cursors, saved_deals, strict=True):
            num_shards = state["stream"].get(_key_prefix(name) + states.NUM_SHARDS)
            resumed[name] = states.resume(
                self.loaders[name]._get_plan(), loader_cursor, num_shards, deals
            )
        self._resumed = resumed
        self._loaded_cursor = cursor
        self._progress.load(cursor)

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

    def _loader_lengths(self) -> list[int]:
        return [len(loader) for loader in self.loaders.values()]

    def _cursor_of(self, name: str, batch_number: int) -> Cursor:
        """The cursor of one of a loader's batches, which are numbered through all its epochs."""
        loader = self.loaders[name]
        epoch, step = divmod(batch_number, len(loader))
        cursor = Cursor(epoch, step * loader._get_plan().global_batch)
        resumed = self._resumed.get(name)
        if resumed and resumed.epoch == epoch and resumed.position <= cursor.position:
            return cursor._replace(earlier_deals=resumed.earlier_deals)
        return cursor

    def _cursors_of_loaders(self, cursor: Cursor) -> list[Cursor]:
        """Where each loader stands when the mixture is at a cursor."""
        counts = self._plan.count_batches_before(cursor).tolist()
        return [
            self._cursor_of(name, count) for name, count in zip(self.loaders, counts, strict=True)
        ]

    def _make_plan(self) -> None:
        """Plan for the loaders' present lengths, and go to the start of the first epoch."""
        self._plan = MixingPlan(self._loader_lengths(), self._weights, self._seed)
        self._progress = Progress(self._plan)
        self._resumed = {}

    def _update_plan(self) -> None:
        """Plan again if the loaders' lengths have changed. Call this before using the progress.

        They change when the mixture is copied to a process in which the loaders find more ranks.
        """
        if self._loader_lengths() == self._plan.lengths:
            return
        start = self._progress.next_start
        if start.position != 0:
            raise SpecError(
                "This Mix was given a state, and then copied to a process in which its loaders "
                "have other lengths. Call load_state_dict in that process."
            )
        self._make_plan()
        self._progress.load(start)

    def _share_cores(self) -> None:
        """Let the loaders together keep only as many cores busy as the one with most threads."""
        readers = [loader._get_reader() for loader in self.loaders.values()]
        reader_with_most_threads = max(readers, key=lambda reader: reader.concurrency.threads)
        for reader in readers:
            reader.share_cores_with(reader_with_most_threads)

    def _make_identity(self) -> states.Identity:
        """Gather the settings that a saved state must share: the mixture's, and each loader's."""
        facts = {
            "loaders": repr(list(self.loaders)),
            "weights": repr(self._weights),
            "seed": repr(self._seed),
        }
        irrelevant_keys = set()
        for name, loader in self.loaders.items():
            prefix = _key_prefix(name)
            identity = loader._identity
            for key, fact in identity.facts.items():
                facts[prefix + key] = fact
            # A loader alone can resume with another batch size, but a mixture counts in batches.
            facts[prefix + "batch size over all ranks"] = str(loader._get_plan().global_batch)
            for key in identity.irrelevant_facts:
                irrelevant_keys.add(prefix + key)
        # It has no remedies of its own. The loaders' come from `_migrate_facts`.
        return states.Identity(facts, irrelevant_keys, {}, self._migrate_facts)

    def _migrate_facts(self, saved_facts: states.Facts) -> tuple[states.Facts, states.Remedies]:
        """Have each loader update its part of an earlier release's state.

        Also returns the loaders' remedies: what to write in whose spec, to match a saved fact.
        """
        remedies: states.Remedies = {}
        for name, loader in self.loaders.items():
            prefix = _key_prefix(name)
            identity = loader._identity
            loader_facts = {}
            for key in list(saved_facts):
                if key.startswith(prefix):
                    loader_facts[key.removeprefix(prefix)] = saved_facts.pop(key)
            loader_facts, migration_remedies = identity.migrate(loader_facts)
            for key, fact in loader_facts.items():
                saved_facts[prefix + key] = fact
            loader_remedies = identity.remedies | migration_remedies
            for (key, saved_fact), remedy in loader_remedies.items():
                remedies[prefix + key, saved_fact] = f"{remedy} of {name!r}"
        return saved_facts, remedies


def _key_prefix(loader_name: str) -> str:
    """How the keys of one loader's facts begin, in the mixture's state."""
    return f"{loader_name}: "


def _require_training_loaders(loaders: Any) -> None:
    """Refuse anything but a mapping from names to distinct loaders that train."""
    if not isinstance(loaders, Mapping) or not loaders:
        raise SpecError(
            f"loaders: {short_repr(loaders)} does not name any. Pass {{name: loader, ...}}."
        )
    names_by_id: dict[int, str] = {}
    for name, loader in loaders.items():
        if not isinstance(loader, BaseLoader):
            raise SpecError(f"loaders: {name!r} is {short_repr(loader)}. Pass a dali_cosmo Loader.")
        if not loader._trains():
            raise SpecError(
                f"loaders: {name!r} evaluates, and a mixture could repeat or miss its samples. "
                "Loop over it alone, or build it with train=True."
            )
        if id(loader) in names_by_id:
            earlier_name = names_by_id[id(loader)]
            raise SpecError(
                f"loaders: {earlier_name!r} and {name!r} are one loader. Raise its weight."
            )
        names_by_id[id(loader)] = name


def _parse_weights(weights: Any, names: Sequence[str]) -> list[float]:
    """Check the argument `weights`, and return it as a list in the order of the loaders' names."""
    if isinstance(weights, Mapping):
        for name in weights:
            if name not in names:
                raise SpecError(f"weights: {name!r} is no loader. {suggest(name, map(str, names))}")
        for name in names:
            if name not in weights:
                raise SpecError(f"weights: {name!r} has none. Give each loader one.")
        weights = [weights[name] for name in names]
    elif hasattr(weights, "tolist"):  # an array or a tensor
        weights = weights.tolist()

    if not isinstance(weights, Sequence) or len(weights) != len(names):
        raise SpecError(
            f"weights: {short_repr(weights)} is not one for each of {len(names)} loaders."
        )
    for name, weight in zip(names, weights, strict=True):
        if not _is_valid_weight(weight):
            raise SpecError(
                f"weights: {name!r} has {short_repr(weight)}. Give a finite number from 0 up."
            )
    if not any(weights):
        raise SpecError("weights: all are 0, so no batch could be drawn. Raise some.")
    return [float(weight) for weight in weights]


def _is_valid_weight(value: Any) -> bool:
    """Whether it is a number from 0 up that a float can hold. NaN is not."""
    is_number = isinstance(value, numbers.Real)
    return bool(is_number and 0 <= value <= sys.float_info.max)
