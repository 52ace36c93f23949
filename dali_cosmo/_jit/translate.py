"""Translates the statements of a Python function into LLVM instructions.

The translator walks the function's syntax tree, and evaluates each expression as Python would.
What involves only Python objects is thus settled while compiling, an `if` included, and what
involves a `Value` adds instructions. Whatever would not mean the same as in Python is refused.

A *block* here is LLVM's basic block: a run of instructions that ends in one jump.
"""

import ast
import builtins
import collections
import dataclasses
import functools
import inspect
import linecache
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar, cast

from dali_cosmo._jit.builder import WORD, current_builder
from dali_cosmo._jit.memory import Pointer, address_if_like, pointer_like
from dali_cosmo._jit.values import (
    BOOL,
    CONSTANTS,
    INT,
    Value,
    as_value,
    common_lanes,
    common_type,
    require,
    where,
)

Function = TypeVar("Function", bound=Callable[..., Any])


class KernelError(TypeError):
    """A kernel's source was refused. The message begins with the file and line."""


def helper(function: Function) -> Function:
    """Let a function that kernels call loop and branch on values. Each call is compiled in place.

    A function that does neither needs no decorator: Python runs it, and its operators do the rest.
    """
    source = _Source(function)

    @functools.wraps(function)
    def translate_call(*arguments: Any, **keywords: Any) -> Any:
        bound = source.signature.bind(*arguments, **keywords)
        bound.apply_defaults()
        return _CallTranslator(source).translate(bound.arguments)

    return cast(Function, translate_call)


class _Source:
    """The source of a helper or kernel, which is parsed at its first use."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.globals = function.__globals__
        self.signature = inspect.signature(function)
        self.file = function.__code__.co_filename
        self.first_line = function.__code__.co_firstlineno
        # Read now, since the file may be replaced while the program runs.
        self._file_lines = linecache.getlines(self.file, self.globals)

    @functools.cached_property
    def tree(self) -> ast.FunctionDef:
        functions = _parse_functions("".join(self._file_lines))
        if self.first_line not in functions:
            raise TypeError("A kernel or helper must be a `def` at the top level of a source file.")
        return functions[self.first_line]

    @functools.cached_property
    def assignment_counts(self) -> collections.Counter[str]:
        """For each local name, in how many places it is assigned. A parameter counts as one."""
        counts = collections.Counter(list(self.signature.parameters))
        for node in ast.walk(self.tree):
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                counts[node.id] += 1
        return counts


@functools.cache
def _parse_functions(file_text: str) -> dict[int, ast.FunctionDef]:
    """A file's top-level functions, by the line on which each begins, with its decorators."""
    functions = {}
    for node in ast.parse(file_text).body:
        if isinstance(node, ast.FunctionDef):
            first_part = node.decorator_list[0] if node.decorator_list else node
            functions[first_part.lineno] = node
    return functions


# Operators and built-in functions


def _truth(value: Value) -> Value:
    if value.lanes > 1:
        raise TypeError("A vector has no truth value. Use `.any()` or `where`.")
    return value.astype(BOOL)


def _not(operand: Any) -> Any:
    if isinstance(operand, Value):
        return _truth(operand) ^ True
    return not operand


def _is(left: Any, right: Any) -> bool:
    is_known_only_later = isinstance(left, Value | Pointer) or isinstance(right, Value | Pointer)
    if is_known_only_later and left is not None and right is not None:
        raise TypeError("`is` cannot compare what is known only when the kernel runs. Use `==`.")
    return left is right


def _choose(is_better: Callable[[Any, Any], Any], *arguments: Any) -> Any:
    """Python's `min` or `max`, with no branch."""
    candidates = arguments[0] if len(arguments) == 1 else arguments
    best, *others = candidates
    for candidate in others:
        best = where(is_better(candidate, best), candidate, best)
    return best


_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.MatMult: operator.matmul,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.LShift: operator.lshift,
    ast.RShift: operator.rshift,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Is: _is,
    ast.IsNot: lambda left, right: not _is(left, right),
    ast.In: lambda item, container: item in container,
    ast.NotIn: lambda item, container: item not in container,
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
    ast.Invert: operator.invert,
    ast.Not: _not,
}

# Given a `Value`, each of these does as Python would or raises an error. The others might describe
# the `Value` object instead of its number (`isinstance`), or act once, while compiling (`print`).
_SAFE_BUILTINS = (
    "abs", "all", "any", "bool", "divmod", "enumerate", "float", "getattr", "int", "issubclass",
    "len", "list", "range", "reversed", "round", "sorted", "sum", "tuple", "zip",
)  # fmt: skip
_BUILTINS = {name: getattr(builtins, name) for name in _SAFE_BUILTINS}
_BUILTINS["min"] = functools.partial(_choose, operator.lt)
_BUILTINS["max"] = functools.partial(_choose, operator.gt)

_CONTAINERS = (list, dict, set, bytearray, collections.deque)
_READING_METHODS = ("count", "get", "index", "items", "keys", "values")
_CANNOT_MUTATE = "A Python object would be changed once, while compiling, not when the kernel runs."


# Branches


class _Path(NamedTuple):
    """One way through a branch or a function: its last block, which lacks its jump, and its result.

    The result of statements is the local names that are then assigned.
    """

    block: Any
    result: Any


def _branch(condition: Any, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> list[_Path]:
    """Translate both arms of a branch, or only one if the condition is a constant."""
    builder = current_builder()
    if not isinstance(condition, Value):
        result = if_true() if condition else if_false()
        return [_Path(builder.block, result)]

    true_block = builder.append_basic_block()
    false_block = builder.append_basic_block()
    builder.cbranch(_truth(condition).raw, true_block, false_block)
    paths = []
    for block, translate_arm in ((true_block, if_true), (false_block, if_false)):
        builder.position_at_end(block)
        result = translate_arm()
        paths.append(_Path(builder.block, result))
    return paths


def _join(paths: Sequence[_Path]) -> None:
    """Make the paths meet, and add further instructions where they do."""
    builder = current_builder()
    if len(paths) == 1:
        builder.position_at_end(paths[0].block)
        return
    meeting_block = builder.append_basic_block()
    for path in paths:
        builder.position_at_end(path.block)
        builder.branch(meeting_block)
    builder.position_at_end(meeting_block)


def _join_results(paths: Sequence[_Path]) -> Any:
    """Make the paths meet, and return the result of whichever is taken when the kernel runs."""
    _join(paths)
    return _merge([path.block for path in paths], [path.result for path in paths])


def _merge(blocks: Sequence[Any], results: Sequence[Any]) -> Any:
    """In the block to which these blocks jump, the result that belongs to the one that did."""
    first = results[0]
    if all(result is first for result in results):
        return first
    if any(result is None for result in results):
        raise TypeError("One path gives a result, and another gives None.")

    if isinstance(first, tuple):
        items = [_merge(blocks, column) for column in zip(*results, strict=True)]
        if hasattr(first, "_make"):  # a NamedTuple
            return first._make(items)
        return tuple(items)
    if isinstance(first, Pointer):
        addresses = [address_if_like(first, result) for result in results]
        return pointer_like(first, _merge(blocks, addresses))

    builder = current_builder()
    meeting_block = builder.block
    dtype = common_type(results)
    lanes = common_lanes(results)
    raws = []
    for block, result in zip(blocks, results, strict=True):
        builder.position_before(block.terminator)  # a conversion belongs to its own path
        raws.append(as_value(result, dtype, lanes).raw)
    builder.position_at_end(meeting_block)
    phi = builder.phi(raws[0].type)
    for block, raw in zip(blocks, raws, strict=True):
        phi.add_incoming(raw, block)
    return Value(phi, dtype, lanes)


# Statements and expressions


class _Variable:
    """A stack slot for a name that is assigned in several places. It keeps its first type."""

    def __init__(self, first: Any) -> None:
        self._pointer = first if isinstance(first, Pointer) else None
        number = 0 if isinstance(first, Pointer) else first
        self._prototype = as_value(number, lanes=common_lanes([number]))
        self._slot = current_builder().stack_slot(self._prototype.raw.type)

    def write(self, item: Any) -> None:
        if self._pointer is not None:
            item = address_if_like(self._pointer, item)
        value = as_value(item, self._prototype.dtype, self._prototype.lanes)
        current_builder().store(value.raw, self._slot)

    def read(self) -> Any:
        value = self._prototype.with_raw(current_builder().load(self._slot))
        if self._pointer is not None:
            return pointer_like(self._pointer, value)
        return value


@dataclasses.dataclass
class _Loop:
    """The paths that leave a loop's body."""

    continues: list[_Path] = dataclasses.field(default_factory=list)
    breaks: list[_Path] = dataclasses.field(default_factory=list)


class _CallTranslator:
    """Translates one call of a helper or kernel.

    The methods for statements return whether the next statement can be reached. It cannot if every
    path ends in `return`, `break` or `continue`.
    """

    def __init__(self, source: _Source) -> None:
        self._source = source
        self._builder = current_builder()
        # The local names that are certainly assigned on the current path: each is bound to a
        # `_Variable`, or straight to what was assigned.
        self._names: dict[str, Any] = {}
        self._variables: dict[str, _Variable] = {}  # on any path
        self._loops: list[_Loop] = []
        self._returns: list[_Path] = []

    def translate(self, arguments: dict[str, Any]) -> Any:
        """Add the function's instructions, and return its result. Errors get a file and line."""
        caller_location = self._builder.location
        try:
            self._move_to_line(self._source.first_line)
            statements = self._source.tree.body
            for name, argument in arguments.items():
                self._bind(name, argument)
            if self._statements(statements):
                self._returns.append(_Path(self._builder.block, None))
            self._move_to_line(self._source.tree.lineno)
            if not self._returns:
                raise TypeError("This function never returns.")
            return _join_results(self._returns)
        except KernelError as error:
            file, line = self._builder.location
            error.args = (f"{error}\n  called from {file}:{line}",)
            raise
        except Exception as error:
            file, line = self._builder.location
            raise KernelError(f"{file}:{line}: {error}") from error
        finally:
            self._builder.location = caller_location

    def _move_to_line(self, line: int) -> None:
        self._builder.location = (self._source.file, line)

    def _statements(self, nodes: Sequence[ast.stmt]) -> bool:
        return all(self._statement(node) for node in nodes)

    def _statement(self, node: ast.stmt) -> bool:
        self._move_to_line(node.lineno)
        match node:
            case ast.Assign():
                item = self._evaluate(node.value)
                for target in node.targets:
                    self._assign(target, item)
            case ast.AnnAssign(value=ast.expr() as expression):
                self._assign(node.target, self._evaluate(expression))
            case ast.AugAssign():
                self._augmented_assignment(node)
            case ast.Expr():
                self._evaluate(node.value)
            case ast.Assert():
                self._assert(node)
            case ast.If():
                return self._if(node)
            case ast.While(orelse=[]):
                return self._loop(node, lambda: self._evaluate(node.test))
            case ast.For(orelse=[]):
                return self._for(node)
            case ast.Return():
                result = None if node.value is None else self._evaluate(node.value)
                self._returns.append(_Path(self._builder.block, result))
                return False
            case ast.Continue():
                self._loops[-1].continues.append(self._current_path())
                return False
            case ast.Break():
                self._loops[-1].breaks.append(self._current_path())
                return False
            case ast.Pass():
                pass
            case _:
                raise _unsupported(node)
        return True

    def _assert(self, node: ast.Assert) -> None:
        """Trap in the checked mode. Otherwise skip the statement, as `python -O` does."""
        if self._builder.is_checked:
            has_failed = as_value(_not(self._evaluate(node.test)), BOOL)
            self._builder.trap_if(has_failed.raw, ast.unparse(node))

    # Branches and loops

    def _current_path(self) -> _Path:
        return _Path(self._builder.block, dict(self._names))

    def _continue_after(self, paths: Sequence[_Path]) -> bool:
        """Go on where these paths meet, if there are any, with the names on which all agree."""
        if not paths:
            return False
        _join(paths)
        self._names = dict(paths[0].result)
        for path in paths[1:]:
            for name in _names_that_differ(self._names, path.result):
                del self._names[name]
        return True

    def _if(self, node: ast.If) -> bool:
        condition = self._evaluate(node.test)
        names_before = self._names

        def translate_arm(statements: Sequence[ast.stmt]) -> dict[str, Any] | None:
            self._names = dict(names_before)
            reaches_end = self._statements(statements)
            return self._names if reaches_end else None

        paths = _branch(
            condition, lambda: translate_arm(node.body), lambda: translate_arm(node.orelse)
        )
        return self._continue_after([path for path in paths if path.result is not None])

    def _for(self, node: ast.For) -> bool:
        """Translate `for ... in range(...)` as a loop, and unroll a `for` over anything else."""
        match node.iter:
            case ast.Call(func=ast.Name() as name, keywords=[]) if self._evaluate(name) is range:
                return self._range_loop(node, self._evaluate_all(node.iter.args))
            case _:
                return self._unroll(node, self._evaluate(node.iter))

    def _unroll(self, node: ast.For, items: Iterable[Any]) -> bool:
        breaks = []
        for item in items:
            self._move_to_line(node.lineno)
            self._assign(node.target, item)
            loop = self._loop_body(node)
            breaks += loop.breaks
            if not self._continue_after(loop.continues):
                return self._continue_after(breaks)
        return self._continue_after([*breaks, self._current_path()])

    def _range_loop(self, node: ast.For, arguments: list[Any]) -> bool:
        if len(arguments) == 1:
            arguments = [0, *arguments]
        if len(arguments) == 2:
            arguments = [*arguments, 1]
        start, stop, step = arguments
        if isinstance(step, Value):  # the loop's direction must be known while compiling
            require(lambda: step > 0, "a step that is not a constant must be positive", step)
            is_before_stop = operator.lt
        else:
            require(lambda: step != 0, "a step cannot be 0", step)
            is_before_stop = operator.lt if step > 0 else operator.gt

        # The counter is apart from the loop's name, to which the body may assign.
        builder = self._builder
        counter = builder.stack_slot(WORD)
        builder.store(as_value(start, INT).raw, counter)

        def has_next() -> Any:
            return is_before_stop(Value(builder.load(counter), INT), stop)

        def take_next() -> None:
            current = builder.load(counter)
            self._assign(node.target, Value(current, INT))
            # With "no signed wrap", LLVM can count the iterations, and so vectorise the loop.
            builder.store(builder.add(current, as_value(step, INT).raw, flags=["nsw"]), counter)

        return self._loop(node, has_next, take_next)

    def _loop(
        self,
        node: ast.For | ast.While,
        evaluate_condition: Callable[[], Any],
        begin_iteration: Callable[[], None] = lambda: None,
    ) -> bool:
        """Translate a loop that repeats when the kernel runs."""
        builder = self._builder
        names_before = dict(self._names)
        head_block = builder.append_basic_block()
        builder.branch(head_block)
        builder.position_at_end(head_block)

        exits = []
        condition = evaluate_condition()
        if isinstance(condition, Value):
            body_block = builder.append_basic_block()
            exit_block = builder.append_basic_block()
            builder.cbranch(_truth(condition).raw, body_block, exit_block)
            exits.append(_Path(exit_block, names_before))
            builder.position_at_end(body_block)
        elif not condition:
            return True

        begin_iteration()
        loop = self._loop_body(node)
        self._move_to_line(node.lineno)
        for path in loop.continues:
            # The body was translated once, so each iteration must find the same bindings.
            for name in _names_that_differ(names_before, path.result):
                raise TypeError(f"`{name}` changes in this loop, but is no number or address.")
            builder.position_at_end(path.block)
            builder.branch(head_block)
        return self._continue_after(exits + loop.breaks)

    def _loop_body(self, node: ast.For | ast.While) -> _Loop:
        """Translate the body once. Reaching its end counts as a `continue`."""
        loop = _Loop()
        self._loops.append(loop)
        if self._statements(node.body):
            loop.continues.append(self._current_path())
        self._loops.pop()
        return loop

    # Names and assignments

    def _bind(self, name: str, item: Any) -> None:
        is_reassigned = self._source.assignment_counts[name] > 1
        if not (is_reassigned and isinstance(item, (Value, Pointer, *CONSTANTS))):
            self._names[name] = item
            return
        if name not in self._variables:
            self._variables[name] = _Variable(item)
        variable = self._variables[name]
        try:
            variable.write(item)
        except TypeError as error:
            raise TypeError(f"`{name}` cannot change its type: {error}") from None
        self._names[name] = variable

    def _look_up(self, name: str) -> Any:
        if name in self._names:
            item = self._names[name]
            return item.read() if isinstance(item, _Variable) else item
        if name in self._source.assignment_counts:
            raise NameError(
                f"`{name}` may be unassigned here, or be different Python objects on different "
                "paths. Assign it before the branch or loop."
            )
        if name in self._source.globals:
            return self._source.globals[name]
        if name in _BUILTINS:
            return _BUILTINS[name]
        if hasattr(builtins, name):
            raise NameError(f"A kernel cannot use `{name}`.")
        raise NameError(f"`{name}` is not defined.")

    def _assign(self, target: ast.expr, item: Any) -> None:
        if isinstance(target, ast.Tuple):
            for element, part in zip(target.elts, list(item), strict=True):
                self._assign(element, part)
        else:
            _, write = self._accessors(target)
            write(item)

    def _augmented_assignment(self, node: ast.AugAssign) -> None:
        read, write = self._accessors(node.target)
        old = read()
        if isinstance(old, _CONTAINERS):
            raise TypeError(_CANNOT_MUTATE)
        write(_OPERATORS[type(node.op)](old, self._evaluate(node.value)))

    def _accessors(self, target: ast.expr) -> tuple[Callable[[], Any], Callable[[Any], None]]:
        """Functions that read and write a target. As in Python, its parts are evaluated once."""
        match target:
            case ast.Name(id=name):
                return lambda: self._look_up(name), lambda item: self._bind(name, item)
            case ast.Attribute(attr=name):
                record = self._evaluate_pointer(target.value)
                return lambda: getattr(record, name), lambda item: setattr(record, name, item)
            case ast.Subscript():
                numbers = self._evaluate_pointer(target.value)
                index = self._evaluate(target.slice)
                return lambda: numbers[index], lambda item: operator.setitem(numbers, index, item)
        raise _unsupported(target)

    def _evaluate_pointer(self, node: ast.expr) -> Any:
        pointer = self._evaluate(node)
        if not isinstance(pointer, Pointer):
            raise TypeError(_CANNOT_MUTATE)
        return pointer

    # Expressions

    def _evaluate(self, node: ast.expr) -> Any:
        match node:
            case ast.Name():
                return self._look_up(node.id)
            case ast.Attribute():
                return getattr(self._evaluate(node.value), node.attr)
            case ast.Constant():
                return node.value
            case ast.BinOp():
                left = self._evaluate(node.left)
                right = self._evaluate(node.right)
                return _OPERATORS[type(node.op)](left, right)
            case ast.Subscript():
                return self._evaluate(node.value)[self._evaluate(node.slice)]
            case ast.Call():
                return self._call(node)
            case ast.Compare():
                return self._compare(self._evaluate(node.left), node.ops, node.comparators)
            case ast.UnaryOp():
                return _OPERATORS[type(node.op)](self._evaluate(node.operand))
            case ast.BoolOp():
                return self._short_circuit(node.op, node.values)
            case ast.IfExp():
                paths = _branch(
                    self._evaluate(node.test),
                    lambda: self._evaluate(node.body),
                    lambda: self._evaluate(node.orelse),
                )
                return _join_results(paths)
            case ast.Tuple():
                return tuple(self._evaluate_all(node.elts))
        raise _unsupported(node)

    def _evaluate_all(self, nodes: Sequence[ast.expr]) -> list[Any]:
        items: list[Any] = []
        for node in nodes:
            if isinstance(node, ast.Starred):
                items.extend(self._evaluate(node.value))
            else:
                items.append(self._evaluate(node))
        return items

    def _call(self, node: ast.Call) -> Any:
        function = self._evaluate(node.func)
        is_container_method = isinstance(getattr(function, "__self__", None), _CONTAINERS)
        if is_container_method and function.__name__ not in _READING_METHODS:
            raise TypeError(_CANNOT_MUTATE)
        arguments = self._evaluate_all(node.args)
        keywords = {}
        for keyword in node.keywords:
            if keyword.arg is None:  # **mapping
                raise _unsupported(node)
            keywords[keyword.arg] = self._evaluate(keyword.value)
        return function(*arguments, **keywords)

    def _compare(self, left: Any, operators: list[ast.cmpop], operands: list[ast.expr]) -> Any:
        """Evaluate `a < b < c` as `a < b and b < c`, with `b` evaluated once."""
        right = self._evaluate(operands[0])
        result = _OPERATORS[type(operators[0])](left, right)
        if len(operators) == 1:
            return result
        paths = _branch(
            result, lambda: self._compare(right, operators[1:], operands[1:]), lambda: False
        )
        return _join_results(paths)

    def _short_circuit(self, kind: ast.boolop, operands: list[ast.expr]) -> Any:
        """Evaluate `and` or `or`, which gives the first operand that decides it."""
        first = self._evaluate(operands[0])
        if len(operands) == 1:
            return first

        def evaluate_rest() -> Any:
            return self._short_circuit(kind, operands[1:])

        if isinstance(kind, ast.And):
            return _join_results(_branch(first, evaluate_rest, lambda: first))
        return _join_results(_branch(first, lambda: first, evaluate_rest))


def _names_that_differ(names: dict[str, Any], others: dict[str, Any]) -> list[str]:
    """Those of `names` that `others` lacks, or binds to something else."""
    return [name for name, item in names.items() if name not in others or others[name] is not item]


def _unsupported(node: ast.AST) -> TypeError:
    first_line = ast.unparse(node).partition("\n")[0]
    if isinstance(node, ast.For | ast.While):
        return TypeError(f"A loop in a kernel cannot have an `else`: {first_line}")
    return TypeError(f"A kernel cannot hold: {first_line}")
