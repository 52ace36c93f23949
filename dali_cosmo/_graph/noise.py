"""Makes the randomness in a user's `transform` reproducible, and refuses any that cannot be.

Each batch carries a random state that depends only on its position, and DALI's random operators
are seeded from that. So the noise is new in each training step, the same in each pass of an
evaluation, and goes on exactly after a resume.

A number that the function draws in Python, as from `np.random`, would be a constant of the graph.
That mistake is caught by calling the function several times, and comparing the graphs.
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

# The array that holds a batch's random state: the seven words of DALI's Philox generator. The NUL
# avoids clashes with the spec's names.
NOISE = ArraySpec("\0noise", (7,), np.dtype(np.uint32))

_NO_SEED = (None, -1)  # what an operator has if the user gave it no `seed`
_CALLS_TO_CATCH_A_COIN_TOSS = 16
_MOST_SECONDS_COMPARING = 1
_CLOSURE_DEPTH_SEARCHED = 3
# These arguments of an operator only name it, and so may differ between two equal graphs.
_NAMING_ARGUMENTS = ("function_id", "run_fn", "setup_fn", "name", "preserve_name")


# Walking the graph


def find_operators(nodes: Iterable[Any]) -> list[Any]:
    """All the operators that these nodes depend on, in an order that depends only on the graph."""
    operators_by_id = {}
    unvisited_nodes = list(nodes)
    while unvisited_nodes:
        operator = unvisited_nodes.pop().source
        if id(operator) not in operators_by_id:
            operators_by_id[id(operator)] = operator
            unvisited_nodes += operator.inputs
    return list(operators_by_id.values())


def find_random_operators(nodes: Iterable[Any]) -> list[Any]:
    """The operators that these nodes depend on, and that draw random numbers."""
    operators = find_operators(nodes)
    return [operator for operator in operators if operator._op.schema.HasRandomStateArg()]


# Seeding DALI's operators


def random_state(*purpose: int | str) -> Array:
    """Derive a state for DALI's generator by hashing the arguments."""
    digest = hashlib.blake2b(ascii(purpose).encode(), digest_size=NOISE.nbytes).digest()
    return np.frombuffer(digest, NOISE.dtype)


def seed_operators(batch_state: Any, operators: Sequence[Any]) -> None:
    """Make random operators draw from the node `batch_state`, by changing them in place.

    Each gets numbers of its own, unless the user has given several the same `seed`.
    """
    for number, operator in enumerate(operators):
        seed = operator._op._init_args.get("seed")
        if seed in _NO_SEED:
            salt = random_state("operator", number)
        else:
            salt = random_state("seed", int(seed))
        state = batch_state ^ types.Constant(salt, device="cpu")
        operator.spec.AddArgumentInput("_random_state", state.name, None, None, None)
        operator.inputs.append(state)


def require_made_in(pipeline: Any, nodes: Iterable[Any]) -> None:
    """Refuse a random operator from outside `pipeline`. Seeding changes it, so it is unsharable."""
    for operator in find_random_operators(nodes):
        if operator.pipeline is not pipeline:
            raise SpecError(
                "transform: uses a random node that was made outside it. Make it inside."
            )


# Catching numbers that were drawn in Python


def require_same_graph(trace: Callable[[], Sequence[Any]]) -> None:
    """Refuse a function whose graph differs from call to call.

    `trace` calls the user's function, and gives the nodes that it returns.
    """
    deadline = time.monotonic() + _MOST_SECONDS_COMPARING
    states_before = _read_global_random_states()
    first_graph = _describe_graph(trace())
    has_drawn = _read_global_random_states() != states_before

    # A drawn number may only choose between two graphs, and one of them seldom. So if we know that
    # the function draws, we keep calling it until the deadline.
    for calls in itertools.count(1):
        if _describe_graph(trace()) != first_graph:
            raise SpecError(
                "transform: two calls gave different constants or operators, as np.random's "
                "numbers would. The function only builds DALI's graph, so one draw would serve "
                "every sample of every epoch. Use DALI's own, as in `x + fn.random.normal(x)`; or "
                "for a fixed pattern, make it once, outside the function."
            )
        if time.monotonic() > deadline:
            return
        if not has_drawn and calls == _CALLS_TO_CATCH_A_COIN_TOSS:
            return


def _read_global_random_states() -> tuple[object, ...]:
    """The states of `random` and `np.random`, in a form that `==` can compare."""
    _, numpy_words, *numpy_counters = np.random.get_state()
    return random.getstate(), np.asarray(numpy_words).tobytes(), numpy_counters


def _describe_graph(outputs: Sequence[Any]) -> list[object]:
    """Describe a graph's operators, constants and edges, so that equal graphs compare equal."""
    operators = find_operators(outputs)
    operator_numbers = {id(operator): number for number, operator in enumerate(operators)}

    def describe_node(node: Any) -> tuple[int, int]:
        """Which operator gives the node, and as which of its outputs."""
        names = [output.name for output in node.source.outputs]
        output_number = names.index(node.name) if node.name in names else 0
        return operator_numbers[id(node.source)], output_number

    description: list[object] = []
    for operator in operators:
        kind = type(operator._op).__name__
        inputs = [describe_node(node) for node in operator.inputs]
        description.append((kind, _describe_arguments(operator), inputs))
    description += [describe_node(node) for node in outputs]
    return description


def _describe_arguments(operator: Any) -> dict[str, str]:
    """The operator's constant arguments, as text."""
    arguments = {}
    for name, value in getattr(operator._op, "_init_args", {}).items():
        if name.startswith("_") or name in _NAMING_ARGUMENTS or callable(value):
            continue
        if isinstance(value, np.ndarray):
            value = value.tolist()  # an array's repr leaves values out
        arguments[name] = repr(value)
    python_function = getattr(operator._op, "function", None)
    arguments["arrays of a Python operator"] = repr(list(_hash_closed_arrays(python_function)))
    return arguments


def _hash_closed_arrays(value: object, depth: int = 0) -> Iterator[bytes]:
    """Yield a hash of each array in a function's closure or defaults.

    It looks into the functions that it finds there, since DALI wraps the user's in one of its own.
    """
    if isinstance(value, np.ndarray):
        yield hashlib.sha256(value.tobytes()).digest()
    elif inspect.isfunction(value) and depth < _CLOSURE_DEPTH_SEARCHED:
        closure = inspect.getclosurevars(value).nonlocals.values()
        defaults = value.__defaults__ or ()
        for inner_value in (*closure, *defaults):
            yield from _hash_closed_arrays(inner_value, depth + 1)
