"""Turns the statements of a Python function into LLVM's code.

Expressions are simply evaluated. What involves only Python objects is thus settled while compiling,
an `if` included, and what involves a `Value` adds instructions. A `for` over a `range` is a loop;
one over anything else is unrolled. A name that is assigned more than once holds one type of number.
"""

import ast
import builtins
import collections
import functools
import inspect
import linecache
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar, cast

from dali_cosmo._jit.memory import stack_slot
from dali_cosmo._jit.values import BOOL, BUILDER, INT, Value, as_value, common_type, where

Function = TypeVar("Function", bound=Callable[..., Any])
_Ends = list[tuple[Any, Any]]  # blocks that are still open, each with the result that it gives

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Pow: operator.pow,
    ast.Div: operator.truediv, ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod,
    ast.BitAnd: operator.and_, ast.BitOr: operator.or_, ast.BitXor: operator.xor,
    ast.LShift: operator.lshift, ast.RShift: operator.rshift,
    ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge,
    ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Is: operator.is_, ast.IsNot: operator.is_not,
    ast.USub: operator.neg, ast.Invert: operator.invert,
    ast.Not: lambda x: ~x.astype(BOOL) if isinstance(x, Value) else not x,
}  # fmt: skip


class _Range(NamedTuple):
    start: Any
    stop: Any
    step: Any = 1  # if it is a `Value`, it must be positive


class _Variable(NamedTuple):
    slot: Any
    first: Value


_BUILTINS = vars(builtins) | {
    "range": lambda *bounds: _Range(*[0] * (len(bounds) == 1), *bounds),
    "min": lambda *given: functools.reduce(lambda a, b: where(b < a, b, a), given),
    "max": lambda *given: functools.reduce(lambda a, b: where(b > a, b, a), given),
}


def helper(function: Function) -> Function:
    """A function for kernels that has loops or branches. Each call is compiled in place."""
    code, signature = function.__code__, inspect.signature(function)
    lines = linecache.getlines(code.co_filename, function.__globals__)  # as it was imported

    @functools.cache
    def parsed() -> tuple[ast.FunctionDef, set[str]]:
        tree = _functions("".join(lines))[code.co_firstlineno]
        names = (n for n in ast.walk(tree) if isinstance(n, ast.Name) and type(n.ctx) is ast.Store)
        counts = collections.Counter([*signature.parameters, *(name.id for name in names)])
        return tree, {name for name, count in counts.items() if count > 1}

    @functools.wraps(function)
    def inlined(*arguments: Any, **keywords: Any) -> Any:
        (tree, reassigned), given = parsed(), signature.bind(*arguments, **keywords)
        given.apply_defaults()
        body = _Body(function.__globals__, reassigned)
        for name, value in given.arguments.items():
            body.bind(name, value)
        if body.run(tree.body):
            body.returns.append((BUILDER.get().block, None))
        return _joined(body.returns)

    return cast(Function, inlined)


@functools.cache
def _functions(source: str) -> dict[int, ast.FunctionDef]:
    found = (node for node in ast.parse(source).body if isinstance(node, ast.FunctionDef))
    return {
        min([node.lineno, *(each.lineno for each in node.decorator_list)]): node for node in found
    }


def _joined(ends: _Ends) -> Any:
    """Go on after these blocks, with the result of whichever was run."""
    builder = BUILDER.get()
    if len(ends) == 1:
        builder.position_at_end(ends[0][0])
        return ends[0][1]
    after = builder.append_basic_block()

    def merged(results: Sequence[Any]) -> Any:
        if results[0] is None:
            return None
        if isinstance(results[0], tuple):
            return tuple(map(merged, zip(*results, strict=True)))
        kind, raws = (common_type(results), max(getattr(r, "lanes", 1) for r in results)), []
        for (block, _), result in zip(ends, results, strict=True):
            builder.position_at_end(block)
            raws.append(as_value(result, *kind).raw)
        builder.position_at_end(after)
        phi = builder.phi(raws[0].type)
        for (block, _), raw in zip(ends, raws, strict=True):
            phi.add_incoming(raw, block)
        return Value(phi, *kind)

    result = merged([result for _, result in ends])
    for block, _ in ends:
        builder.position_at_end(block)
        builder.branch(after)
    builder.position_at_end(after)
    return result


def _branches(test: Any, then: Callable[[], Any], otherwise: Callable[[], Any]) -> _Ends:
    builder, ends = BUILDER.get(), []
    if not isinstance(test, Value):
        result = then() if test else otherwise()
        return [(builder.block, result)]
    blocks = builder.append_basic_block(), builder.append_basic_block()
    builder.cbranch(test.astype(BOOL).raw, *blocks)
    for block, arm in zip(blocks, (then, otherwise), strict=True):
        builder.position_at_end(block)
        result = arm()
        ends.append((builder.block, result))
    return ends


class _Body:
    """One call of a helper."""

    def __init__(self, outside: dict[str, Any], reassigned: set[str]) -> None:
        self._names: Any = collections.ChainMap({}, outside, _BUILTINS)
        self._reassigned = reassigned
        self._loops: list[tuple[Any, Any]] = []  # where `continue` and `break` go
        self.returns: _Ends = []

    def bind(self, name: str, value: Any) -> None:
        if name not in self._reassigned:
            self._names[name] = value
            return
        if name not in self._names.maps[0]:
            first = as_value(value, lanes=getattr(value, "lanes", 1))
            self._names[name] = _Variable(stack_slot(first.raw.type), first)
        slot, first = self._names[name]
        BUILDER.get().store(as_value(value, first.dtype, first.lanes).raw, slot)

    def run(self, statements: Sequence[ast.stmt]) -> bool:
        """False if every way through them ends in `return`, `break` or `continue`."""
        return all(map(self._statement, statements))

    def _statement(self, node: ast.stmt) -> bool:
        builder, value = BUILDER.get(), self._value
        match node:
            case ast.Expr():
                value(node.value)
            case ast.Assign():
                result = value(node.value)
                for target in node.targets:
                    self._assign(target, result)
            case ast.AugAssign():
                result = _OPERATORS[type(node.op)](value(node.target), value(node.value))
                self._assign(node.target, result)
            case ast.If():
                arms = (functools.partial(self.run, each) for each in (node.body, node.orelse))
                ends = [(block, None) for block, on in _branches(value(node.test), *arms) if on]
                return bool(ends) and _joined(ends) is None
            case ast.While(orelse=[]):
                self._loop(lambda: value(node.test), node.body, lambda: None)
            case ast.For(orelse=[]):
                return self._for(node, value(node.iter))
            case ast.Return():
                result = node.value and value(node.value)
                self.returns.append((builder.block, result))
                return False
            case ast.Continue() | ast.Break():
                builder.branch(self._loops[-1][isinstance(node, ast.Break)])
                return False
            case _:
                raise TypeError(f"A kernel cannot hold: {ast.unparse(node)}")
        return True

    def _for(self, node: ast.For, items: Any) -> bool:
        if not isinstance(items, _Range):
            outer, self._loops, goes_past = (
                self._loops,
                [],
                True,
            )  # there is no loop to break out of
            for item in items:
                self._assign(node.target, item)
                if not (goes_past := self.run(node.body)):
                    break
            self._loops = outer
            return goes_past
        builder, first = BUILDER.get(), as_value(items.start, INT)
        builder.store(first.raw, counter := stack_slot(first.raw.type))
        is_falling = not isinstance(items.step, Value) and items.step < 0

        def goes_on() -> Any:
            at = first.like(builder.load(counter))
            return at > items.stop if is_falling else at < items.stop

        def begin() -> None:
            self._assign(node.target, at := first.like(builder.load(counter)))
            builder.store(
                builder.add(at.raw, as_value(items.step, INT).raw, flags=["nsw"]), counter
            )

        self._loop(goes_on, node.body, begin)
        return True

    def _loop(
        self, goes_on: Callable[[], Any], body: Sequence[ast.stmt], begin: Callable[[], None]
    ) -> None:
        builder = BUILDER.get()
        head, inside, after = (builder.append_basic_block() for _ in range(3))
        builder.branch(head)
        builder.position_at_end(head)
        builder.cbranch(as_value(goes_on()).astype(BOOL).raw, inside, after)
        builder.position_at_end(inside)
        begin()
        self._loops.append((head, after))
        if self.run(body):
            builder.branch(head)
        self._loops.pop()
        builder.position_at_end(after)

    def _assign(self, target: ast.expr, value: Any) -> None:
        match target:
            case ast.Name():
                self.bind(target.id, value)
            case ast.Attribute():
                setattr(self._value(target.value), target.attr, value)
            case ast.Subscript():
                self._value(target.value)[self._value(target.slice)] = value
            case ast.Tuple():
                for inner, item in zip(target.elts, value, strict=True):
                    self._assign(inner, item)
            case _:
                raise TypeError(f"A kernel cannot assign to: {ast.unparse(target)}")

    def _value(self, node: ast.expr) -> Any:
        value = self._value
        match node:
            case ast.Constant():
                return node.value
            case ast.Name():
                found = self._names[node.id]
                is_stored = isinstance(found, _Variable)
                return found.first.like(BUILDER.get().load(found.slot)) if is_stored else found
            case ast.Attribute():
                return getattr(value(node.value), node.attr)
            case ast.Subscript():
                return value(node.value)[value(node.slice)]
            case ast.Tuple():
                return tuple(self._values(node.elts))
            case ast.Call(keywords=[]):
                return value(node.func)(*self._values(node.args))
            case ast.UnaryOp():
                return _OPERATORS[type(node.op)](value(node.operand))
            case ast.BinOp():
                return _OPERATORS[type(node.op)](value(node.left), value(node.right))
            case ast.Compare():
                sides = self._values([node.left, *node.comparators])
                pairs = zip(node.ops, sides, sides[1:], strict=False)
                return functools.reduce(operator.and_, (_OPERATORS[type(o)](*s) for o, *s in pairs))
            case ast.IfExp():
                arms = (functools.partial(value, each) for each in (node.body, node.orelse))
                return _joined(_branches(value(node.test), *arms))
            case ast.BoolOp(values=[head, *tail]):
                first, rest = value(head), ast.BoolOp(node.op, tail) if tail[1:] else tail[0]
                ways = (lambda: first), (lambda: value(rest))
                return _joined(_branches(first, *ways[:: 1 if type(node.op) is ast.Or else -1]))
        raise TypeError(f"A kernel cannot hold: {ast.unparse(node)}")

    def _values(self, nodes: Sequence[ast.expr]) -> list[Any]:
        return [
            item
            for node in nodes
            for item in (
                self._value(node.value) if isinstance(node, ast.Starred) else [self._value(node)]
            )
        ]
