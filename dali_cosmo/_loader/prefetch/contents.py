"""Says which arrays a batch has on the host, and fills the small ones.

The large arrays hold the fields, and the engine's writers fill them. The *small* ones are the
labels, the draws that a user can ask for (`index`, `valid`, `origin` and `symmetry`), the random
state of a user's `transform`, and the arguments of the engine's DALI operators.

With `map_sample`, the fields and labels go into arrays of their own, and its results take their
place in the batch.
"""

import functools
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from dali_cosmo._arrays import Array, ArraySpec, int64_array
from dali_cosmo._catalog.catalog import Catalog
from dali_cosmo._engines.engine import Engine
from dali_cosmo._graph.noise import NOISE
from dali_cosmo._loader.prefetch.mapping import SampleMapper
from dali_cosmo._read.reader import Reader
from dali_cosmo._sampling.plan import Cursor, Draws

_GetValues = Callable[[Draws], Array]  # gives one small array's values for a batch

_SMALL_RESULT_BYTES = 1024  # of `map_sample`, for one sample


def describe_possible_outputs(catalog: Catalog) -> dict[str, ArraySpec]:
    """Describe everything that a batch can hold, by name, as it is delivered."""
    num_axes = len(catalog.geometry.space)
    int64 = np.dtype(np.int64)
    fields = [field.array_spec for field in catalog.fields.values()]
    labels = [table.array_spec(name) for name, table in catalog.labels.items()]
    draws = [
        ArraySpec("index", (), int64),
        ArraySpec("valid", (), np.dtype(bool)),
        ArraySpec("origin", (num_axes,), int64),
        ArraySpec("symmetry", (num_axes, num_axes), int64),
    ]
    return {array_spec.name: array_spec for array_spec in fields + labels + draws}


class BatchContents:
    """The arrays that the host writes for each of a loader's batches, and what writes them."""

    def __init__(
        self,
        catalog: Catalog,
        inputs: Sequence[ArraySpec],
        engine: Engine,
        reader: Reader,
        random_state_at: Callable[[Cursor], Array],
        mapper: SampleMapper | None,
    ) -> None:
        """`inputs` are the fields, labels, results of `mapper` and draws that the outputs need.

        They include `NOISE` if the user's `transform` has random operators. That array holds their
        random state, which `random_state_at` gives for each batch.
        """
        self.catalog = catalog
        self.writers = engine.make_writers(reader)
        self.cutout_readers = [writer.cutout_reader for writer in self.writers]
        views = engine.options.views
        bytes_per_read = sum(cutouts.cutout.bytes_read for cutouts in self.cutout_readers)
        self.bytes_per_position = bytes_per_read * views.rows // views.rows_per_read
        self.mapper = mapper
        self._engine = engine

        large_specs: list[ArraySpec] = []
        if mapper:
            results = [spec for spec in inputs if spec.name in mapper.examples]
            large_specs += [spec for spec in results if spec.nbytes > _SMALL_RESULT_BYTES]
            small_inputs = [spec for spec in inputs if spec not in large_specs]
        else:
            results = []
            for writer in self.writers:
                large_specs += writer.array_specs
            small_inputs = [spec for spec in inputs if spec.name not in catalog.fields]
        self.small_specs = [*small_inputs, *engine.argument_specs]
        self.array_specs = [*large_specs, *self.small_specs]

        self._all_getters = _make_getters(catalog)
        self._getters: dict[str, _GetValues] = {}
        self._random_state_at = None
        for array_spec in small_inputs:
            if array_spec == NOISE:
                self._random_state_at = random_state_at
            elif array_spec not in results:
                self._getters[array_spec.name] = self._all_getters[array_spec.name]

    @property
    def map_input_specs(self) -> Sequence[ArraySpec]:
        """The arrays that a batch has beside its own, until `map_sample` is done with them."""
        return self.mapper.inputs if self.mapper else []

    def write_labels_to_map(self, arrays: Mapping[str, Array], draws: Draws) -> None:
        """Fill the labels among the arrays of `map_input_specs`."""
        for name in self.catalog.labels:
            arrays[name][...] = self._all_getters[name](draws)

    def write_small_arrays(self, arrays: Mapping[str, Array], draws: Draws, cursor: Cursor) -> None:
        """Fill all of a batch's arrays but the fields."""
        for name, get_values in self._getters.items():
            arrays[name][...] = get_values(draws)
        if self._random_state_at:
            arrays[NOISE.name][...] = self._random_state_at(cursor)
        self._engine.write_arguments(arrays, draws)


def _make_getters(catalog: Catalog) -> dict[str, _GetValues]:
    """Make the function that gives each draw and each label, by its name in a batch."""
    matrices = int64_array([symmetry.matrix for symmetry in catalog.geometry.symmetries])
    getters: dict[str, _GetValues] = {
        "index": lambda draws: draws.index,
        "valid": lambda draws: draws.valid,
        "origin": functools.partial(_get_origins, catalog),
        "symmetry": lambda draws: matrices[draws.symmetry],
    }
    for name in catalog.labels:
        getters[name] = functools.partial(_get_label, catalog, name)
    return getters


def _get_origins(catalog: Catalog, draws: Draws) -> Array:
    """The stored cell at which each crop begins: a row for each sample, a column for each axis."""
    cells_by_axis = catalog.stored_corners_of(draws.index, draws.corner).cells
    return np.transpose([cells_by_axis[axis] for axis in catalog.geometry.space_names])


def _get_label(catalog: Catalog, name: str, draws: Draws) -> Array:
    """A label's value for each sample, with zeros where the draws have dropped it."""
    values = catalog.label(name, draws.index)
    if name in draws.dropped:
        values[draws.dropped[name]] = 0
    return values
