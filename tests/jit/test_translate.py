"""A kernel gives what Python and NumPy give for the same source."""

import itertools
from typing import Annotated

import numpy as np
import pytest
from support import noise

from dali_cosmo._arrays import address_of
from dali_cosmo._engines.fused import floats
from dali_cosmo._jit.compiler import Kernel
from dali_cosmo._jit.memory import Numbers, Record, call, load, store
from dali_cosmo._jit.translate import helper

NUMBERS = [-(2**30), -9, -2, -1, 0, 1, 2, 3, 7, 64, 2**30 + 5]


def arithmetic(a: int, b: int):
    divisor = abs(b) % 11 + 1
    quotient, rest = divmod(a, divisor)
    mixed = (a ^ b) & ~7 | (a >> 3) + (rest << 2)
    return quotient * 3 - rest + mixed + a // divisor + 100 % divisor - min(a, b, 2) * max(-a, 1)


def truths(a: int, b: int):
    total = (a < b) + (a <= b) * 2 + (0 <= a < b) * 4 + (not a) * 8 + (a != b) * 16
    total += 32 * (a and b) + 64 * (a or b or 5) + 128 * (a > 0 and b > 0 and a == b)
    return total - (a > b) if total else -1


def loops(a: int, b: int):
    total, left = 0, abs(a) % 23
    for i in range(b % 5, left, abs(b) % 3 + 1):
        if i == 4:
            continue
        for j in range(i, -1, -2):
            if j == 3:
                break
            total += i * j
        i += 100  # as in Python, the next turn ignores this
    while left:
        left -= 1
        if total % 7 == 6:
            return -total
        total += left
    return total


def unrolled(a: int, b: int):
    one, other = a, b
    for shift, addend in ((1, 3), (2, 5), (0, 7)):
        one, other = other, (one << shift) + addend
        if one == 7:
            return 0
    return one - other


@pytest.mark.parametrize("function", [arithmetic, truths, loops, unrolled])
def test_statements_mean_what_they_do_in_python(function):
    pairs, kernel = list(itertools.product(NUMBERS, repeat=2)), Kernel(function)
    assert [kernel(*pair) for pair in pairs] == [function(*pair) for pair in pairs]


class Node(Record):
    weight: float
    counts: Annotated[Numbers, 3]
    others: Numbers


class Tree(Record):
    size: int
    nodes: Node


@helper
def _ordered(one: int, other: int):
    if one < other:
        return one, other
    return other, one


@Kernel
def _visit(tree: Tree):
    for number in range(tree.size):
        node = tree.nodes[number]
        node.counts[0], node.counts[2] = _ordered(node.counts[1], node.others[number])
        node.weight *= 0.5
    return tree.size


@Kernel
def _call(function: int, argument: int):
    return call(function, argument) + call("labs", -1000)


def test_records_are_laid_out_as_numpy_has_them():
    nodes, others = np.zeros(3, Node.dtype), np.array([5, -5, 9])
    nodes["weight"], nodes["counts"], nodes["others"] = [1, 2, 3], 7, address_of(others)
    tree = Tree.holding(size=3, nodes=address_of(nodes))
    assert _call(_visit.address(), address_of(tree)) == 1003
    assert nodes["counts"].tolist() == [[5, 7, 7], [-5, 7, 7], [7, 7, 9]]
    assert nodes["weight"].tolist() == [0.5, 1, 1.5]


def test_a_new_record_is_filled_by_name():
    node = Node.new(others=True, counts=range(3))
    assert (node.shape, node.dtype) == ((1,), Node.dtype)
    assert node.view("i8").tolist() == [0, 0, 1, 2, 1]
    with pytest.raises(TypeError, match="Node has no field named height"):
        Node.new(weight=1.5, height=2)


@Kernel
def _apply(to: int, start: int, count: int, *, old: str, new: str, work):
    for at in range(0, count, 16):
        result = work(load(start + at * np.dtype(old).itemsize, old, 16))
        store(to + at * np.dtype(new).itemsize, result.astype(new))


def applied(values, new, work=lambda x: x):
    out, kernel = (
        np.empty(len(values), new),
        _apply.address(old=values.dtype.str, new=new, work=work),
    )
    _call_with_three(kernel, address_of(out), address_of(values), len(values))
    return out


@Kernel
def _call_with_three(function: int, a: int, b: int, c: int):
    call(function, a, b, c)


@pytest.mark.parametrize("old", ["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f4", "f8"])
def test_casts_equal_numpys(old):
    values = noise(64, old)
    values[::2] = -values[::2]  # unsigned ones get their top bit
    for new in ["f4", "f8", "i2", "i8"]:
        np.testing.assert_array_equal(applied(values, new), values.astype(new))


@pytest.mark.parametrize("has_instructions", [True, False])
def test_float16_both_ways_on_any_cpu(has_instructions, monkeypatch):
    if has_instructions and not floats.converts_float16():
        pytest.skip("this CPU has none")
    monkeypatch.setattr(floats, "converts_float16", lambda: has_instructions)
    halves = np.arange(2**16, dtype="u2")
    exact = halves.view("f2").astype("f4")
    np.testing.assert_array_equal(
        applied(halves, "f4", lambda x: floats.from_float16_bits(x)), exact
    )
    with np.errstate(all="ignore"):
        ties = (exact + np.roll(exact, -1)) / 2
        near = [np.nextafter(ties, np.float32(end)) for end in (-np.inf, np.inf)]
        singles = np.concatenate([exact, ties, *near, np.linspace(65000, 66000, 64, dtype="f4")])
        rounded = applied(singles, "u2", lambda x: floats.float16_bits(x)).view("f2")
        np.testing.assert_array_equal(rounded, singles.astype("f2"))


def _mixes_types(a: int):
    return a * 0.5


def _changes_type(a: int):
    total = 0
    total = a.astype(np.float64)
    return total


def _holds_a_list(a: int):
    return sum([a, a])


def _branches(a):
    return 1 if a else 2


def _branches_outside_a_helper(a: int):
    return _branches(a)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (_mixes_types, "0.5 is no int64"),
        (_changes_type, "float64 is not 1 x int64"),
        (_holds_a_list, r"cannot hold: \[a, a\]"),
        (_branches_outside_a_helper, "can branch"),
    ],
)
def test_what_cannot_be_translated_exactly_is_refused(function, cause):
    with pytest.raises(TypeError, match=cause):
        Kernel(function).address()
