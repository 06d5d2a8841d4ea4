"""Tells from its source whether a class or a generator hands the items of an iterable through.

    class Bar:                                  def progress(items):
        def __init__(self, items):                  for i, x in enumerate(items):
            self.items = items                          yield x
                                                        print(i)
        def __iter__(self):
            for x in self.items:
                yield x
                print(".")

The iterable must be the first parameter. A *carrier* is a variable or an attribute that holds it,
or an iterator over it. Every path must go through a carrier once, and yield each item as it is.
"""

from __future__ import annotations

import ast
import functools
import inspect
import textwrap
import types
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from tritongrad import source
from tritongrad.compat.cpython.python_bytecode import names_in, stored_by
from tritongrad.frontend.state import value_kinds as kinds
from tritongrad.frontend.state.value_kinds import is_a
from tritongrad.frontend.syntax.trees import walk

_INHERITED = "super().__iter__()"
_PROTOCOL = "__iter__", "__aiter__", "__next__", "__anext__", "__len__"
_OUTPUT = "print", "write", "flush", "info", "debug", "log"


class Wrapper(NamedTuple):
    parameter: str  # that takes the iterable
    attribute: str | None  # of an instance, that holds it, unless the instance is an iterator
    carriers: frozenset[str]  # the names of all attributes that hold it or an iterator over it
    looks_at_items: bool  # or at anything of the iterable but its length
    functions: Sequence[types.FunctionType]  # that make it and run it
    shows: bool  # whether any of its code prints, writes or logs


def wrapper_of(maker: Any) -> Wrapper | None:
    """What is known of `maker`, if it makes objects that hand items through."""
    if is_a(maker, type):
        return _of_class(maker) if hasattr(maker, "__iter__") else None
    if not is_a(maker, types.FunctionType) or not inspect.isgeneratorfunction(maker):
        return None
    tree = _tree(maker)
    if not tree or not (parameter := _parameter(tree, 0)):
        return None
    analysis = _Analysis({parameter})
    if not analysis.follow([tree]) or not analysis.passes(tree.body):
        return None
    return Wrapper(parameter, None, frozenset(), analysis.looks_at_items, [maker], _shows([maker]))


@kinds.memoize_by_class
def _of_class(cls: type) -> Wrapper | None:
    found = {name: [*_chain(cls, name)] for name in ("__init__", "__iter__", "__next__")}
    trees = {name: [x for f in fs if (x := _tree(f))] for name, fs in found.items()}
    if not trees["__iter__"] or any(len(trees[name]) < len(found[name]) for name in found):
        return None
    inits = trees["__init__"]
    parameters = [_parameter(tree, 1) for tree in inits]
    if not inits or not all(map(_forwards, inits[:-1], parameters)) or not parameters[-1]:
        return None
    analysis = _Analysis({_INHERITED, *filter(None, parameters)})
    if not analysis.follow([*inits, *trees["__iter__"], *trees["__next__"]]):
        return None
    for tree in trees["__iter__"]:
        results = _results(tree)
        if results and all(_text(x) == "self" for x in results):
            if len(trees["__next__"]) != 1 or not analysis.steps(trees["__next__"][0]):
                return None
        elif not (results and all(map(analysis.carries, results))) and not analysis.passes(
            tree.body
        ):
            return None
    held = {_text(x) for x in walk(trees["__iter__"][-1].body) if isinstance(x, ast.Attribute)}
    names = [x.removeprefix("self.") for x in held & analysis.carriers]
    attribute = names[0] if len(names) == 1 and not trees["__next__"] else None
    functions = [x for chain in found.values() for x in chain]
    parameter = next(filter(None, parameters))
    carriers = frozenset(x[5:] for x in analysis.carriers if x.startswith("self."))
    shows = _shows(x for base in cls.__mro__ for x in vars(base).values())
    return Wrapper(parameter, attribute, carriers, analysis.looks_at_items, functions, shows)


def _shows(members: Iterable[Any]) -> bool:
    functions = (x.__func__ if is_a(x, staticmethod) else x for x in members)
    codes = (x.__code__ for x in functions if is_a(x, types.FunctionType))
    return any(not names_in(code).isdisjoint(_OUTPUT) for code in codes)


def leaves_items_alone(method: Any, wrapper: Wrapper) -> bool:
    """Whether a method of such an object can have no effect on a tensor, or on the items."""
    if not is_a(method, types.FunctionType):
        return False
    return names_in(inspect.unwrap(method).__code__).isdisjoint(("torch", *wrapper.carriers))


def _chain(cls: type, name: str) -> Iterator[Any]:
    """The method `name`, and those of the base classes that it calls through `super`."""
    for base in cls.__mro__[:-1]:
        if name in vars(base):
            yield (method := _undecorated(vars(base)[name]))
            if not is_a(method, types.FunctionType) or name not in names_in(method.__code__):
                return


def _undecorated(method: Any) -> Any:
    """A constructor may have a decorator that gives it defaults."""
    if is_a(method, functools.partialmethod) and not method.args:
        method = method.func
    return inspect.unwrap(method) if is_a(method, types.FunctionType) else method


def _tree(function: Any) -> ast.FunctionDef | None:
    """The source of a function of the user's, unless it uses torch or assigns an outer variable."""
    if not is_a(function, types.FunctionType) or source.is_library(kinds.module_of(function)):
        return None
    return _parsed(function.__code__)


@functools.lru_cache(maxsize=1024)
def _parsed(code: types.CodeType) -> ast.FunctionDef | None:
    stores = stored_by(code)
    if "torch" in names_in(code) or stores.globals or stores.variables & {*code.co_freevars}:
        return None
    try:
        text = inspect.getsource(code)
        # A string's lines may start further left than the `def`, so the text cannot be dedented.
        tree: Any = ast.parse(f"if 1:\n{textwrap.indent(text, ' ')}").body[0]
    except (OSError, SyntaxError):
        return None
    return tree.body[0] if isinstance(tree.body[0], ast.FunctionDef) else None


def _parameter(tree: ast.FunctionDef, position: int) -> str | None:
    given = [*tree.args.posonlyargs, *tree.args.args]
    return given[position].arg if len(given) > position else None


def _forwards(init: ast.FunctionDef, parameter: str | None) -> bool:
    """Whether a constructor passes its first argument on to that of its base class."""
    calls = [x for x in walk(init.body) if isinstance(x, ast.Call)]
    calls = [x for x in calls if _text(x.func).startswith("super(") and "__init__" in _text(x.func)]
    expected = parameter or (init.args.vararg and f"*{init.args.vararg.arg}")
    return bool(calls) and all(x.args and _text(x.args[0]) == expected for x in calls)


def _text(node: ast.AST | None) -> str:
    return ast.unparse(node) if node else "None"


def _results(tree: ast.FunctionDef) -> list[ast.expr | None]:
    """What a function returns. A generator gives an empty list."""
    returns = [x.value for x in walk(tree.body) if isinstance(x, ast.Return)]
    return [] if _yields(tree.body) else returns


def _yields(block: Sequence[ast.AST]) -> int:
    return sum(isinstance(x, ast.Yield | ast.YieldFrom) for x in walk(block))


def _jumps(block: Sequence[ast.AST]) -> bool:
    """Whether `block` may end early. A bare `raise` only passes an error on."""
    return any(
        isinstance(x, ast.Return | ast.Break | ast.Continue) or (isinstance(x, ast.Raise) and x.exc)
        for x in walk(block)
    )


def _assignments(block: Sequence[ast.AST]) -> Iterator[tuple[str, ast.expr | None]]:
    """Each target that `block` stores to, with its value if that is a plain expression."""
    values: dict[ast.AST, ast.expr | None] = {}
    for node in walk(block):
        if isinstance(node, ast.Assign | ast.AnnAssign):
            values |= dict.fromkeys(getattr(node, "targets", None) or [node.target], node.value)  # type: ignore[union-attr]
        elif isinstance(node, ast.Tuple) and isinstance(whole := values.get(node), ast.Tuple):
            values |= zip(node.elts, whole.elts, strict=False)
        elif isinstance(getattr(node, "ctx", None), ast.Store | ast.Del):
            yield _text(node), values.get(node)


class _Analysis:
    def __init__(self, carriers: set[str]) -> None:
        self.carriers = carriers
        self.looks_at_items = False

    def carries(self, node: ast.expr | None) -> bool:
        match node:
            case ast.Call(ast.Name("iter"), [inner], []):
                return self.carries(inner)
            case ast.Call(ast.Attribute(inner, "__iter__" | "__aiter__")) if self.carries(inner):
                return True
        return _text(node) in self.carriers

    def follow(self, functions: Sequence[ast.FunctionDef]) -> bool:
        """Find the carriers. Returns whether they never hold anything else, and are not changed."""
        body = [statement for function in functions for statement in function.body]
        assigned = [*_assignments(body)]
        for _ in functions:  # a base class's constructor comes later, but runs earlier
            for target, value in assigned:
                if self.carries(value):
                    self.carriers.add(target)
        is_stable = all(
            self.carries(value) or (value and _text(value) == "None")
            for target, value in assigned
            if target in self.carriers
        )
        return is_stable and self.only_reads(body, self.carriers)

    def only_reads(self, block: Sequence[ast.AST], names: set[str]) -> bool:
        """Whether `block` calls no method of `names`, and stores to no part of them."""
        for node in walk(block):
            if getattr(getattr(node, "func", node), "attr", None) in _PROTOCOL:
                continue
            if isinstance(node, ast.Attribute | ast.Subscript) and _text(node.value) in names:
                self.looks_at_items = True
                if not isinstance(node.ctx, ast.Load):
                    return False
            match node:
                case ast.Call(ast.Attribute(owner)) if _text(owner) in names:
                    return False
        return True

    def passes(self, block: Sequence[ast.stmt]) -> bool:
        """Whether every path through a generator's `block` yields all the items once."""
        start = next((i for i, x in enumerate(block) if _yields([x])), None)
        if start is None or _jumps(block[:start]):
            return False
        rest = block[start + 1 :]
        match block[start]:
            case ast.If(_, [*body, ast.Return()], orelse):
                return self.passes(body) and self.passes([*orelse, *rest])
            case _ if _yields(rest):
                return False
            case ast.If(_, body, orelse):
                return self.passes(body) and self.passes(orelse)
            case ast.Try(body) | ast.With(_, body) if _yields(body) == _yields([block[start]]):
                return self.passes(body)
            case ast.Expr(ast.YieldFrom(items)):
                return self.carries(items)
            case ast.For(
                ast.Tuple([_, ast.Name(item)]), ast.Call(ast.Name("enumerate"), [items, *_]), body
            ) | ast.For(ast.Name(item), items, body):
                is_once = _yields([block[start]]) == 1 and not _jumps(body)
                return is_once and self.carries(items) and self.hands_on(body, item)
        return False

    def hands_on(self, body: Sequence[ast.stmt], item: str) -> bool:
        """Whether a loop's `body` always comes to `yield item`, and leaves the item as it is."""
        if any(target == item for target, _ in _assignments(body)):
            return False
        self.note_uses(body, item)
        for statement in body:
            match statement:
                case ast.Expr(ast.Yield(ast.Name(name))) if name == item:
                    return self.only_reads(body, {item})
                case ast.Try(inner) | ast.With(_, inner) if _yields(inner):
                    return self.hands_on(inner, item) and self.only_reads(body, {item})
        return False

    def note_uses(self, block: Sequence[ast.AST], item: str) -> None:
        reads = (x for x in walk(block) if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Load))
        self.looks_at_items |= sum(x.id == item for x in reads) > 1

    def steps(self, tree: ast.FunctionDef) -> bool:
        """Whether a `__next__` takes one item from a carrier, and returns it."""
        takes = [x for x in walk(tree.body) if isinstance(x, ast.Call) and _text(x.func) == "next"]
        if len(takes) != 1 or len(takes[0].args) != 1 or not self.carries(takes[0].args[0]):
            return False
        assigned = [*_assignments(tree.body)]
        names = [target for target, value in assigned if value is takes[0]]
        handlers = [x for x in walk(tree.body) if isinstance(x, ast.ExceptHandler)]
        raises = {x for x in walk(tree.body) if isinstance(x, ast.Raise)} - {*walk(handlers)}
        loops = [x for x in walk(tree.body) if isinstance(x, ast.For | ast.While)]
        if raises or loops or sum(target in names for target, _ in assigned) > 1:
            return False
        for name in names:
            self.note_uses(tree.body, name)
        results = _results(tree)
        is_returned = len(results) == 1 and (results[0] is takes[0] or _text(results[0]) in names)
        return is_returned and self.only_reads(tree.body, {*names})
