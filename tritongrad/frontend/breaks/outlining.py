"""Makes a loop into a function of its own, which capture can trace as it would any other.

    def f(xs):                          def f(xs, h):
        print("start")                      for x in xs:
        h = xs[0]                               gate = x.sigmoid()
        for x in xs:                            h = gate * h
            gate = x.sigmoid()              return False, False, None, h
            h = gate * h
        return h

The function takes the variables that the loop may read. It returns how the loop ended, and the
variables that are read later, which the caller assigns. A `return` in the loop sets a flag and
breaks. A global or a closure's variable is assigned as usual, so that callees see it, but gets its
old value back at the end, since capture refuses a call that leaves it changed.
"""

from __future__ import annotations

import ast
import copy
import types
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tritongrad.frontend.breaks.liveness import Names
from tritongrad.frontend.breaks.progress import Progress
from tritongrad.frontend.python import hooks
from tritongrad.frontend.state.contents import EMPTY, cell_contents, refill_cell
from tritongrad.frontend.syntax.conversion import Source
from tritongrad.frontend.syntax.trees import SCOPES, define, load, method_call, parameters, walk
from tritongrad.ir import Location
from tritongrad.source import HOOKS

_PROGRESS, _BROKE, _RETURNS, _VALUE = "@progress", "@broke", "@returns", "@value"
_UNASSIGNED = "@unassigned"  # what is returned for a variable that has no value


class Exit(NamedTuple):
    """How a compiled loop ended."""

    broke: bool
    returns: bool
    value: Any  # what it returns, a comprehension's result, or the results of `Outline.joins`


@dataclass(eq=False)
class Outline:
    """A loop, a comprehension or another statement, and the variables that lead in and out."""

    body: Sequence[ast.stmt]
    location: Location
    source: Source  # of the function that it is in, as are `code` and `globals`
    code: types.CodeType
    globals: Names  # those that it assigns
    shared: Names  # the variables that must stay in their cells, because closures use them
    inputs: Names
    results: Sequence[str]
    appended: Names = frozenset()  # lists for which it returns only the new items
    joins: Mapping[str, ast.expr] = field(default_factory=dict)  # see `list_uses.last_joins`
    iterables: Sequence[Sequence[str]] = ()  # the dotted names that it runs over
    passed_on: Sequence[Sequence[str]] = ()  # see `second_names.passed_on`
    follows: Outline | None = None  # the same loop with its whole header: see headers.py
    bounds: Names = frozenset()  # the names that it passes to `range`
    is_statement: bool = False  # whether it is a `for` or a `while`
    may_alias: bool = False  # whether even a single result may be, or view, an older tensor
    _codes: dict[tuple[Any, ...], types.CodeType] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._cells = {
            HOOKS: types.CellType(hooks),
            _PROGRESS: types.CellType(Progress(self.location)),
        }

    @property
    def is_header_refused(self) -> bool:
        """Whether the latest capture ended before the loop began."""
        return bool(self._cells[_PROGRESS].cell_contents.is_in_header)

    def arguments(self, variables: Variables) -> dict[str, Any]:
        """The keyword arguments of the outlined function."""
        values = (
            (name, cell_contents(x)) for name, x in variables.cells.items() if name in self.inputs
        )
        return {name: x for name, x in values if x is not EMPTY}

    def function(
        self,
        variables: Variables,
        given: Sequence[str],
        sizes: Sequence[str],
        is_captured: bool = True,
    ) -> Any:
        """The outlined function, rewritten if it `is_captured`. It takes the arguments `given`.

        Each integer in `sizes` is passed as a tensor of that length, so that it can be symbolic.
        """
        outer = (*self.shared, *self.globals)
        unassigned = tuple(x for x in outer if variables.get(x) is EMPTY)
        if not (
            code := self._codes.get(key := (tuple(given), tuple(sizes), unassigned, is_captured))
        ):
            code = self._codes[key] = self._compile(variables, *key)
        closure = [self._cells.get(x) or variables.cells[x] for x in code.co_freevars]
        return types.FunctionType(code, variables.globals, None, None, tuple(closure))

    def assign_results(self, variables: Variables, returned: Sequence[Any]) -> Exit:
        """Give the variables the values that the outlined function has `returned`."""
        for name, value in zip(self.results, returned[3:], strict=True):
            if name in self.appended:
                variables.get(name).extend(value)
            else:
                variables.put(name, EMPTY if type(value) is str and value == _UNASSIGNED else value)
        return Exit(*returned[:3])

    def run_in_python(self, variables: Variables) -> Exit:
        arguments = self.arguments(variables)
        function = self.function(variables, [*arguments], (), is_captured=False)
        return self.assign_results(variables, function(**arguments))

    def _compile(
        self,
        variables: Variables,
        given: Sequence[str],
        sizes: Sequence[str],
        unassigned: Sequence[str],
        is_captured: bool,
    ) -> types.CodeType:
        free = sorted(self.shared & variables.cells.keys())
        restored = [x for x in self.results if x in self.shared | self.globals]
        start: list[ast.stmt] = [ast.Nonlocal(free)] if free else []
        start += [ast.Global(sorted(self.globals))] if self.globals else []
        start += _parsed(
            "_0, _1, _2 = True, False, _3.no_result()", _BROKE, _RETURNS, _VALUE, _PROGRESS
        )
        for name in sorted(variables.cells.keys() - {*given, *free}):
            start += _parsed("_0 = []" if name in self.appended else "_0 = None; del _0", name)
        for name in sizes:
            start += _parsed("_0 = _0.shape[0]", name)
        for name in self.joins:
            start += _parsed("_0 = [*_0]", name)
        undo: list[ast.stmt] = []
        for name in restored:
            if name in unassigned:
                undo += _parsed("_0 = None; del _0", name)
            else:
                start += _parsed("_1 = _0", name, f"@old_{name}")
                undo += _parsed("_0 = _1", name, f"@old_{name}")

        end = _parsed("_0 = _1.result(_0)", _VALUE, _PROGRESS)
        if self.joins:
            end.append(assign(_VALUE, ast.Tuple(copy.deepcopy([*self.joins.values()]), ast.Load())))
        deletes = any(isinstance(x, ast.Del | ast.ExceptHandler) for x in walk(self.body))
        known = () if deletes else {*given, *self.appended, *restored}.difference(unassigned)
        for name in (x for x in self.results if x not in known):
            end += _parsed(f"try: _0 is None\nexcept NameError: _0 = {_UNASSIGNED!r}", name)
        names = _BROKE, _RETURNS, _VALUE, *self.results
        end.append(ast.Return(ast.Tuple([*map(load, names)], ast.Load())))
        end = [ast.Try(end, [], [], undo)] if undo else end

        node = define(
            self.code.co_name, parameters(*given), [*start, *copy.deepcopy(self.body), *end]
        )
        node.lineno = node.end_lineno = self.location.line
        node.col_offset = node.end_col_offset = 0
        source = self.source._replace(node=ast.fix_missing_locations(node))
        like = self.code.replace(co_qualname=f"{self.code.co_qualname}.<loop>")
        code = source.compiled(like, [_PROGRESS, *free])
        return source.rewritten(code, calls_only=False) if is_captured else code


class Variables:
    """The variables of a running function, from a lambda in it that names them."""

    def __init__(self, closure: Any) -> None:
        self.globals: dict[str, Any] = closure.__globals__
        names = closure.__code__.co_freevars
        self.cells = dict(zip(names, closure.__closure__ or (), strict=True))

    def get(self, name: str) -> Any:
        cell = self.cells.get(name)
        return self.globals.get(name, EMPTY) if cell is None else cell_contents(cell)

    def put(self, name: str, value: Any) -> None:
        if name in self.cells:
            refill_cell(self.cells[name], {0: value})
        elif value is EMPTY:
            self.globals.pop(name, None)
        else:
            self.globals[name] = value


def caller_named(name: str) -> Callable[..., Any]:
    """What is compiled in the place of an outlined function, which is a new object on each call."""

    def call(function: Callable[..., Any], /, **variables: Any) -> Any:
        return function(**variables)

    call.__name__ = name
    return call


def of_loop(loop: ast.For | ast.While) -> list[ast.stmt]:
    """The `body` of the outline of `loop`. Its `else` block is left to the caller."""
    loop = copy.deepcopy(loop)
    loop.body = [ast.Expr(_report("iteration")), *_WithoutReturns().block(loop.body)]
    loop.orelse = loop.orelse and [assign(_BROKE, ast.Constant(False))]
    return _reported(loop)


def of_comprehension(expression: ast.expr) -> list[ast.stmt]:
    """The same for a comprehension, or for a call whose first argument is one."""
    copied: Any = copy.deepcopy(expression)
    loop: Any = copied.args[0] if isinstance(copied, ast.Call) else copied
    loop.generators[0].ifs.insert(0, _report("iteration"))
    return _reported(ast.copy_location(assign(_VALUE, copied), copied))


def of_statement(statement: ast.stmt) -> list[ast.stmt]:
    """The same for any statement. It is put in a loop of one iteration, for its jumps to leave."""
    body = _WithoutReturns(keeps_value=False).block([copy.deepcopy(statement)])
    once = ast.For(ast.Name("@once", ast.Store()), ast.Constant("_"), body, [])
    return [ast.copy_location(once, statement)]


def _reported(statement: ast.stmt) -> list[ast.stmt]:
    return [ast.Expr(_report("start")), statement, ast.Expr(_report("finish"))]


def _report(event: str) -> ast.expr:
    return method_call(_PROGRESS, event)


def assign(name: str, value: ast.expr) -> ast.stmt:
    return ast.Assign([ast.Name(name, ast.Store())], value)


def _parsed(text: str, *names: str) -> list[ast.stmt]:
    """The statements `text`, without positions, and with `names` in the place of `_0`, `_1`..."""
    module = ast.parse(text)
    for node in ast.walk(module):
        if isinstance(node, ast.Name) and node.id.startswith("_"):
            node.id = names[int(node.id[1:])]
        for attribute in ("lineno", "end_lineno", "col_offset", "end_col_offset"):
            vars(node).pop(attribute, None)
    return module.body


class _WithoutReturns(ast.NodeTransformer):
    """Turns each `return` in a loop's body into a `break` out of all the loops around it."""

    def __init__(self, keeps_value: bool = True) -> None:
        self.keeps_value = keeps_value

    def block(self, block: Sequence[ast.stmt]) -> list[ast.stmt]:
        return self.generic_visit(ast.Module([*block], [])).body  # type: ignore[attr-defined, no-any-return]

    def visit(self, node: Any) -> Any:
        match node:
            case ast.Return(value):
                value = value or ast.Constant(None)
                new = [assign(_VALUE, value) if self.keeps_value else ast.Expr(value)]
                new += assign(_RETURNS, ast.Constant(True)), ast.Break()
                return [ast.copy_location(x, node) for x in new]
            case ast.Global() | ast.Nonlocal():  # the outlined function has its own
                return ast.Pass()
            case ast.For() | ast.While() if any(isinstance(x, ast.Return) for x in walk(node.body)):
                leave = ast.If(load(_RETURNS), [ast.Break()], [])
                return [self.generic_visit(node), ast.copy_location(leave, node)]
        return node if isinstance(node, SCOPES) else self.generic_visit(node)
