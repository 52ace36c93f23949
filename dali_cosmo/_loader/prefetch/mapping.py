"""Calls the option `map_sample`, the user's function of one sample, and checks its results."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from dali_cosmo._arrays import Array, ArraySpec, address_of, as_numpy
from dali_cosmo._catalog.catalog import Catalog
from dali_cosmo._errors import SpecError, log, short_repr
from dali_cosmo._jit.compiler import Kernel
from dali_cosmo._jit.memory import fence_streams
from dali_cosmo._read.kernel.copy import stream_bytes
from dali_cosmo._spec.keys import DELIVERABLE_DTYPES, RESERVED_NAMES

Sample = dict[str, Any]
MapFunction = Callable[[Sample, np.random.Generator], Mapping[str, Any]]

_LEAST_BYTES_TO_STREAM = 2**15
_LEAST_BYTES_TO_RELEASE_GIL = 2**20  # a shorter copy takes less time than getting it back


class SampleMapper:
    """The user's function, with the names, shapes and types that it must always give.

    Attributes:
        inputs: The fields and labels that it is given.
        examples: Its results for one sample, by name.
    """

    def __init__(
        self,
        function: MapFunction,
        catalog: Catalog,
        inputs: Sequence[ArraySpec],
        example: Sample,
        index: int,
    ) -> None:
        """Call the function once, on the `example`, which is the sample with this `index`."""
        self.inputs = inputs
        self._function = function
        self._catalog = catalog
        self._example_index = index
        self.examples = self._call(example, np.random.default_rng(0), index)
        for name, result in self.examples.items():
            _require_deliverable(name, result)
        _stream.address()  # compile here, rather than on a reading thread

    @property
    def results(self) -> dict[str, ArraySpec]:
        examples = self.examples.items()
        return {name: ArraySpec(name, result.shape, result.dtype) for name, result in examples}

    def map_row(
        self,
        inputs: Mapping[str, Array],
        outputs: Mapping[str, Array],
        row: int,
        rng: np.random.Generator,
        index: int,
    ) -> None:
        """Fill a row of those results that are among a batch's `outputs`. Thread-safe."""
        results = self._call({name: array[row] for name, array in inputs.items()}, rng, index)
        if results.keys() != self.examples.keys():
            raise self._make_change_error(index, f"the keys {list(results)}", list(self.examples))
        for name, result in results.items():
            example = self.examples[name]
            if result.shape != example.shape:
                raise self._make_change_error(
                    index, f"{name!r} of shape {result.shape}", example.shape
                )
            if result.dtype != example.dtype:
                raise self._make_change_error(index, f"{name!r} as {result.dtype}", example.dtype)
            if name in outputs:
                _write_row(outputs[name], row, result)

    def _call(self, sample: Sample, rng: np.random.Generator, index: int) -> dict[str, Array]:
        try:
            results = self._function(sample, rng)
            if isinstance(results, Mapping) and results:
                return {name: as_numpy(result) for name, result in results.items()}
        except StopIteration as error:  # which would end the loop as if the epoch were over
            raise RuntimeError(f"map_sample raised StopIteration {self._place(index)}.") from error
        except Exception as error:
            _add_note(error, f"Raised by map_sample {self._place(index)}.")
            raise
        raise SpecError(
            f"map_sample: returned {short_repr(results)} {self._place(index)}. Return a dict of "
            "arrays."
        )

    def _place(self, index: int) -> str:
        return f"for sample {index} ({self._catalog.locate(index)})"

    def _make_change_error(self, index: int, result: str, expected: object) -> SpecError:
        return SpecError(
            f"map_sample: returned {result} {self._place(index)}, but {expected} when it was first "
            f"tried, on sample {self._example_index}. Its results need the same keys, shapes and "
            "types every time: crop or pad them, and end with `astype`."
        )


def _write_row(output: Array, row: int, result: Array) -> None:
    """Write a large result past the CPU's caches, which spares reading what it overwrites."""
    if result.nbytes < _LEAST_BYTES_TO_STREAM or not result.flags.c_contiguous:
        output[row] = result
        return
    arguments = (address_of(output) + row * output.strides[0], address_of(result), result.nbytes)
    if result.nbytes < _LEAST_BYTES_TO_RELEASE_GIL:
        _stream.call_keeping_gil(*arguments)
    else:
        _stream(*arguments)


@Kernel
def _stream(target: int, source: int, size: int) -> None:
    stream_bytes(target, source, size, bytes_ahead=0)
    fence_streams()


def _require_deliverable(name: object, result: Array) -> None:
    if not isinstance(name, str) or name in RESERVED_NAMES:
        raise SpecError(
            f"map_sample: returned the key {name!r}. Use names other than "
            f"{', '.join(RESERVED_NAMES)}."
        )
    if result.dtype.name not in DELIVERABLE_DTYPES or not result.dtype.isnative:
        raise SpecError(
            f"map_sample: {name!r} is {result.dtype}, which cannot be delivered. Use `astype` to "
            f"make it one of {', '.join(DELIVERABLE_DTYPES)}."
        )


def _add_note(error: Exception, note: str) -> None:
    """Have a text shown below the error's own traceback, which Python can do from 3.11 on."""
    if sys.version_info >= (3, 11):
        error.add_note(note)
    else:
        log.error(note)
