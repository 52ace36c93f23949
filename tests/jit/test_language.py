"""A kernel gives what Python and NumPy give for the same source."""

import itertools
from typing import Annotated, NamedTuple

import numpy as np
import pytest
from support import noise

from dali_cosmo._arrays import address_of
from dali_cosmo._engines.fused import floats
from dali_cosmo._jit.compiler import Kernel
from dali_cosmo._jit.memory import Numbers, Record, call, load, store
from dali_cosmo._jit.translate import helper
from dali_cosmo._jit.values import vector, where

NUMBERS = [-(2**30), -9, -2, -1, 0, 1, 2, 3, 7, 64, 2**30 + 5]
LANES = 16


@pytest.fixture(autouse=True, params=["unchecked", "checked"])
def mode(request, monkeypatch):
    """Kernels that a test makes are compiled in this mode."""
    monkeypatch.setenv("DALI_COSMO_CHECK_KERNELS", "1" if request.param == "checked" else "0")


# Each of these runs both as Python and as a kernel.


def arithmetic(a: int, b: int):
    divisor = abs(b) % 11 + 1
    quotient, remainder = divmod(a, divisor)
    bits = (a ^ b) & ~7 | (a >> 3) + (remainder << 2)
    extremes = min(a, b, 2) * max(-a, 1)
    return quotient * 3 - remainder + bits + a // divisor + 100 % divisor - extremes


def constant_divisors(a: int, b: int):
    quotient, remainder = divmod(-100, abs(b) + 1)
    return a // 8 + 3 * (a % 8) + 5 * (a // 7) + 7 * (a % 7) + a // 1 + a % 1 + quotient * remainder


def truth_values(a: int, b: int):
    total = (a < b) + (a <= b) * 2 + (0 <= a < b) * 4 + (not a) * 8 + (a != b) * 16
    total += 32 * (a and b) + 64 * (a or b or 5) + 128 * (a > 0 and b > 0 and a == b)
    return total - (a > b) if total else -1


def loops(a: int, b: int):
    total = 0
    remaining = abs(a) % 23
    for i in range(b % 5, remaining, abs(b) % 3 + 1):
        if i == 4:
            continue
        for j in range(i, -1, -2):
            if j == 3:
                break
            total += i * j
        i += 100  # as in Python, the next iteration ignores this
    while remaining:
        remaining -= 1
        if total % 7 == 6:
            return -total
        total += remaining
    return total


def unrolled_loops(a: int, b: int):
    first = a
    second = b
    for shift, addend in ((1, 3), (2, 5), (0, 7), (3, 1)):
        if first == 2:
            continue
        first, second = second, (first << shift) + addend
        if first == 7:
            return 0
        if second == 5:
            break
    return first - second


def names_assigned_on_every_path(a: int, b: int):
    if a > b:
        larger = a
    elif a == b:
        return 0
    else:
        larger = b
    while True:
        last_digit = larger % 10
        larger //= 10
        if -1 <= larger <= 0:
            break
    index: int = -5
    for index in range(a % 3):  # noqa: B007
        pass
    return last_digit + 10 * index


def ranges_outside_a_for(a: int, b: int):
    total = len(range(5)) + sum(range(2, 9)) + range(4, 9)[1]
    for index, factor in enumerate(reversed(range(3, 7))):
        total += index * factor * a
    for factor, number in zip(range(2), (a, b), strict=True):
        total += factor * number
    return total


def extremes_of_a_tuple(a: int, b: int):
    numbers = (a, b, 3)
    return min(numbers) * 5 + max(numbers)


def keywords_and_constants(a: int, b: int):
    if 3 in (1, 2) or a is None:
        return 0
    return scaled(factor=a % 5, number=b)


def scaled(number, factor):
    return number * factor + factor


@pytest.mark.parametrize(
    "function",
    [
        arithmetic,
        constant_divisors,
        truth_values,
        loops,
        unrolled_loops,
        names_assigned_on_every_path,
        ranges_outside_a_for,
        extremes_of_a_tuple,
        keywords_and_constants,
    ],
)
def test_statements_mean_what_they_do_in_python(function):
    kernel = Kernel(function)
    for a, b in itertools.product(NUMBERS, repeat=2):
        assert kernel(a, b) == function(a, b), (a, b)


def count_call(counts):
    counts[0] += 1
    return counts[0]


def side_effects(counts: Numbers, a: int):
    counts[count_call(counts)] += 10
    if 0 < a < count_call(counts) < count_call(counts):
        counts[5] = 1
    return a > 1 or count_call(counts) > 0


@pytest.mark.parametrize("a", [0, 1, 7])
def test_each_operand_is_evaluated_as_often_as_in_python(a):
    expected = [0] * 6
    side_effects(expected, a)
    counts = np.zeros(6, np.int64)
    Kernel(side_effects)(address_of(counts), a)
    assert counts.tolist() == expected


def test_a_call_with_too_many_arguments_is_an_error():
    with pytest.raises(TypeError, match="arithmetic takes 2 arguments, but got 3"):
        Kernel(arithmetic)(1, 2, 3)


# Records


class Node(Record):
    weight: float
    counts: Annotated[Numbers, 3]
    others: Numbers


class Tree(Record):
    size: int
    nodes: Node


class Extremes(NamedTuple):
    low: int
    high: int


@helper
def extremes_of(a: int, b: int):
    if a < b:
        return Extremes(a, b)
    return Extremes(b, a)


def visit_nodes(tree: Tree):
    for index in range(tree.size):
        node = tree.nodes[index]
        extremes = extremes_of(node.counts[1], node.others[index])
        node.counts[0] = extremes.low
        node.counts[2] = extremes.high
        node.weight *= 0.5
    return tree.size


def call_by_address_and_name(function: int, argument: int):
    return call(function, argument) + call("labs", -1000)


def test_records_are_laid_out_as_numpy_has_them():
    others = np.array([5, -5, 9])
    nodes = np.zeros(3, Node.dtype)
    nodes["weight"] = [1, 2, 3]
    nodes["counts"] = 7
    nodes["others"] = address_of(others)
    tree = Tree.new(size=3, nodes=address_of(nodes))

    assert Kernel(call_by_address_and_name)(Kernel(visit_nodes).address(), address_of(tree)) == 1003
    assert nodes["counts"].tolist() == [[5, 7, 7], [-5, 7, 7], [7, 7, 9]]
    assert nodes["weight"].tolist() == [0.5, 1, 1.5]


def mark_heaviest(nodes: Node, count: int):
    heaviest = nodes[0]
    for index in range(1, count):
        heaviest = nodes[index] if nodes[index].weight > heaviest.weight else heaviest
    heaviest.counts[0] = 1


def test_a_name_can_hold_different_records():
    nodes = np.zeros(4, Node.dtype)
    nodes["weight"] = [1, 2, 9, 3]
    Kernel(mark_heaviest)(address_of(nodes), len(nodes))
    assert nodes["counts"][:, 0].tolist() == [0, 0, 1, 0]


def test_a_new_record_is_filled_by_name():
    node = Node.new(others=True, counts=range(3))
    assert node.shape == (1,)
    assert node.dtype == Node.dtype
    assert node.view("i8").tolist() == [0, 0, 1, 2, 1]
    with pytest.raises(TypeError, match="Node has no field named height"):
        Node.new(weight=1.5, height=2)


@pytest.mark.parametrize("name", ["at", "dtype", "new"])
def test_a_field_cannot_hide_behind_an_attribute(name):
    with pytest.raises(TypeError, match=f"Odd.{name} is taken"):
        type("Odd", (Record,), {"__annotations__": {name: int}})


# Vectors


def map_vectors(target: int, source: int, count: int, *, old, new, function):
    for index in range(0, count, LANES):
        result = function(load(source + index * old.itemsize, old, LANES))
        store(target + index * new.itemsize, result.astype(new))


def call_with_three(function: int, a: int, b: int, c: int):
    call(function, a, b, c)


def map_in_a_kernel(values, dtype, function=lambda x: x):
    out = np.empty(len(values), dtype)
    address = Kernel(map_vectors).address(old=values.dtype, new=out.dtype, function=function)
    Kernel(call_with_three)(address, address_of(out), address_of(values), len(values))
    return out


@pytest.mark.parametrize("old", ["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f4", "f8"])
def test_casts_equal_numpys(old):
    values = noise(64, old)
    values[::2] = -values[::2]  # unsigned ones get their top bit
    for new in ["f4", "f8", "i2", "i8"]:
        np.testing.assert_array_equal(map_in_a_kernel(values, new), values.astype(new))


@pytest.mark.parametrize("new", ["u1", "u4", "u8"])
def test_floats_reach_the_top_of_an_unsigned_type(new):
    values = np.linspace(0, 0.99 * np.iinfo(new).max, LANES)
    np.testing.assert_array_equal(map_in_a_kernel(values, new), values.astype(new))


def test_lanes_are_indexed_and_chosen_as_in_numpy():
    def mix(x):
        return where(x % 3, x[-1], -x) + vector(range(LANES)).astype(np.uint16)

    x = np.arange(LANES, dtype="u2") * 7
    expected = np.where(x % 3, x[-1], -x) + np.arange(LANES, dtype="u2")
    np.testing.assert_array_equal(map_in_a_kernel(x, "u2", mix), expected)


@pytest.mark.parametrize("has_instructions", [True, False])
def test_float16_both_ways_on_any_cpu(has_instructions, monkeypatch):
    if has_instructions and not floats.converts_float16():
        pytest.skip("this CPU has none")
    monkeypatch.setattr(floats, "converts_float16", lambda: has_instructions)

    every_half = np.arange(2**16, dtype="u2")
    exact = every_half.view("f2").astype("f4")
    widened = map_in_a_kernel(every_half, "f4", floats.from_float16_bits)
    np.testing.assert_array_equal(widened, exact)

    with np.errstate(all="ignore"):
        ties = (exact + np.roll(exact, -1)) / 2
        below_ties = np.nextafter(ties, np.float32(-np.inf))
        above_ties = np.nextafter(ties, np.float32(np.inf))
        around_overflow = np.linspace(65000, 66000, 64, dtype="f4")
        singles = np.concatenate([exact, ties, below_ties, above_ties, around_overflow])
        rounded = map_in_a_kernel(singles, "u2", floats.to_float16_bits).view("f2")
        np.testing.assert_array_equal(rounded, singles.astype("f2"))
