"""Randomness in a user's `transform`: DALI's operators get ours, and any other is refused.

Each batch carries a random state that depends only on its position. So the noise is new in each
training step, the same in each pass of an evaluation, and goes on exactly after a resume.
"""

import hashlib
import inspect
import itertools
import random
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from nvidia.dali import types

from dali_cosmo._arrays import Array, ArraySpec
from dali_cosmo._errors import SpecError

# The NUL avoids clashes with the spec's names. DALI's Philox generator has seven words.
NOISE = ArraySpec("\0noise", (7,), np.dtype(np.uint32))
_CALLS_TO_CATCH_A_COIN = 16
_MOST_SECONDS = 1
_WRAPPERS_SEARCHED = 3
_ARGUMENTS_THAT_ONLY_NAME = ("function_id", "run_fn", "setup_fn", "name", "preserve_name")


def random_state(*purpose: int | str) -> Array:
    digest = hashlib.blake2b(ascii(purpose).encode(), digest_size=NOISE.nbytes).digest()
    return np.frombuffer(digest, NOISE.dtype)


def operators_behind(nodes: Iterable[Any]) -> list[Any]:
    """In an order that depends only on the graph."""
    found, pending = {}, list(nodes)
    while pending:
        if id(operator := pending.pop().source) not in found:
            found[id(operator)] = operator
            pending += operator.inputs
    return list(found.values())


def random_operators(nodes: Iterable[Any]) -> list[Any]:
    return [each for each in operators_behind(nodes) if each._op.schema.HasRandomStateArg()]


def seed_from(state: Any, operators: Sequence[Any]) -> None:
    """Each gets a stream of its own, unless the user has given several one `seed`."""
    for number, operator in enumerate(operators):
        seed = operator._op._init_args.get("seed", -1)
        purpose = ("operator", number) if seed in (None, -1) else ("seed", int(seed))
        own = state ^ types.Constant(random_state(*purpose), device="cpu")
        operator.spec.AddArgumentInput("_random_state", own.name, None, None, None)
        operator.inputs.append(own)


def require_made_in(pipeline: Any, nodes: Iterable[Any]) -> None:
    """`seed_from` changes the operators, so no two pipelines can share one."""
    if any(operator.pipeline is not pipeline for operator in random_operators(nodes)):
        raise SpecError("transform: uses a random node that was made outside it. Make it inside.")


def require_same_graph(trace: Callable[[], Sequence[Any]]) -> None:
    """`trace` calls the user's function, and gives the nodes that it returns."""
    deadline = time.monotonic() + _MOST_SECONDS
    states = _global_states()
    first = _described(trace())
    # A drawn number may only choose between two graphs, and one of them seldom.
    has_drawn = _global_states() != states
    for _ in itertools.count() if has_drawn else range(_CALLS_TO_CATCH_A_COIN):
        if _described(trace()) != first:
            raise SpecError(
                "transform: two calls gave different constants or operators, as np.random's "
                "numbers would. The function only builds DALI's graph, so one draw would serve "
                "every sample of every epoch. Use DALI's own, as in `x + fn.random.normal(x)`; or "
                "for a fixed pattern, make it once, outside the function."
            )
        if time.monotonic() > deadline:
            return


def _global_states() -> tuple[object, ...]:
    _, words, *others = np.random.get_state()
    return random.getstate(), np.asarray(words).tobytes(), others


def _described(nodes: Sequence[Any]) -> list[object]:
    operators = operators_behind(nodes)
    numbers = {id(operator): number for number, operator in enumerate(operators)}

    def place_of(node: Any) -> tuple[int, int]:
        outputs = [output.name for output in node.source.outputs]
        return numbers[id(node.source)], outputs.index(node.name) if node.name in outputs else 0

    each_operator = (
        (type(each._op).__name__, _arguments(each), list(map(place_of, each.inputs)))
        for each in operators
    )
    return [*each_operator, *map(place_of, nodes)]


def _arguments(operator: Any) -> dict[str, str]:
    given = dict(getattr(operator._op, "_init_args", {}))
    given["arrays of a Python operator"] = list(_arrays_in(getattr(operator._op, "function", None)))
    return {
        name: repr(value.tolist() if isinstance(value, np.ndarray) else value)
        for name, value in given.items()
        if not name.startswith("_") and name not in _ARGUMENTS_THAT_ONLY_NAME
        if not callable(value)
    }


def _arrays_in(held: object, depth: int = 0) -> Iterator[bytes]:
    """A hash of each that a function has closed over. DALI wraps the user's in one of its own."""
    if isinstance(held, np.ndarray):
        yield hashlib.sha256(held.tobytes()).digest()
    elif inspect.isfunction(held) and depth < _WRAPPERS_SEARCHED:
        for inner in (*inspect.getclosurevars(held).nonlocals.values(), *(held.__defaults__ or ())):
            yield from _arrays_in(inner, depth + 1)
