"""Questions about a function's bytecode, which changes with every version of CPython."""

from __future__ import annotations

import bisect
import dis
import functools
import itertools
from collections.abc import Iterator
from types import CodeType, FrameType, TracebackType
from typing import Literal, NamedTuple

_COMPARISONS = "IS_OP", "COMPARE_OP", "CONTAINS_OP"


class Stores(NamedTuple):
    variables: frozenset[str]  # only those that closures share
    globals: frozenset[str]


def _nested(code: CodeType) -> Iterator[CodeType]:
    return (x for x in code.co_consts if isinstance(x, CodeType))


@functools.lru_cache(maxsize=4096)
def stored_by(code: CodeType) -> Stores:
    """The names that `code`, or a function that it defines, assigns or deletes."""
    stores = [x for x in dis.get_instructions(code) if x.opname.startswith(("STORE", "DELETE"))]
    inner = [*map(stored_by, _nested(code))]
    variables = frozenset(x.argval for x in stores if x.opname.endswith("DEREF"))
    names = frozenset(x.argval for x in stores if x.opname.endswith("GLOBAL"))
    return Stores(
        variables.union(*(x.variables for x in inner)), names.union(*(x.globals for x in inner))
    )


@functools.lru_cache(maxsize=4096)
def names_in(code: CodeType) -> set[str]:
    """The globals and attributes that `code` names, and its strings that could be such names."""
    strings = (x for x in (*code.co_names, *code.co_consts) if isinstance(x, str))
    names = set(filter(str.isidentifier, strings))  # tools such as pytest inject other names
    return names.union(*map(names_in, _nested(code)))


@functools.lru_cache(maxsize=4096)
def imports_in(code: CodeType, package: str) -> set[str]:
    """The full names of the modules that `code` imports, and of the packages around them.

    Relative imports start from `package`.
    """
    modules: set[str] = set()
    instructions = [x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG"]
    for i, instruction in enumerate(instructions):
        if instruction.opname == "IMPORT_NAME":
            dots = instructions[i - 2].argval  # it takes two operands: the level, and the members
            start = package.rsplit(".", dots - 1)[0] if dots else ""
            parts = f"{start}.{instruction.argval}".strip(".").split(".")
            modules.update(itertools.accumulate(parts, "{}.{}".format))
    return modules.union(*(imports_in(x, package) for x in _nested(code)))


class TypeTests(NamedTuple):
    calls_type: bool  # whether the code uses the builtin `type`
    # For each comparison with `type(...)` or `.__class__`: its line, and the names in it.
    comparisons: list[tuple[int, set[str]]]


@functools.lru_cache(maxsize=4096)
def type_tests(code: CodeType) -> TypeTests:
    """Where `code` asks for an object's exact class, as in `type(x) is int`."""
    if {"type", "__class__"}.isdisjoint(code.co_names):
        return TypeTests(False, [])
    instructions = list(dis.get_instructions(code))
    loads = [x for x in instructions if x.opname in ("LOAD_GLOBAL", "LOAD_ATTR")]
    types = [x for x in loads if x.argval == ("type" if "GLOBAL" in x.opname else "__class__")]
    comparisons = [
        (_span(test)[0][0], {x.argval for x in loads if _is_inside(x, test)})
        for test in instructions
        if test.opname in _COMPARISONS and any(_is_inside(x, test) for x in types)
    ]
    return TypeTests(any(x.argval == "type" for x in types), comparisons)


def _span(instruction: dis.Instruction) -> tuple[tuple[int, int], tuple[int, int]]:
    """The line and column at which the instruction's expression starts, and those of its end."""
    first, last, left, right = (x or 0 for x in instruction.positions or dis.Positions())
    return (first, left), (last, right)


def _is_inside(part: dis.Instruction, whole: dis.Instruction) -> bool:
    return _span(whole)[0] <= _span(part)[0] and _span(part)[1] <= _span(whole)[1]


def has_handlers(code: CodeType) -> bool:
    """False if `code` certainly has no `try` and no `with`. It is cheap to ask."""
    return bool(code.co_exceptiontable)


def may_catch(frame: FrameType) -> bool:
    """Whether an `except` or a `with` of `frame` may see an error from its current instruction."""
    entries = dis.Bytecode(frame.f_code).exception_entries  # type: ignore[attr-defined]
    is_guarded = any(entry.start <= frame.f_lasti < entry.end for entry in entries)
    return is_guarded and any(x.opname == "POP_EXCEPT" for x in dis.get_instructions(frame.f_code))


def next_operation(frame: FrameType) -> str:
    """The name of the instruction that gets the result of the call that `frame` is making."""
    offsets, names = _operations(frame.f_code)
    position = bisect.bisect_right(offsets, frame.f_lasti)
    # Python 3.11 may make a call from the `PRECALL` that comes before the `CALL`.
    return names[position + (names[position - 1] == "PRECALL")]


@functools.lru_cache(maxsize=256)
def _operations(code: CodeType) -> tuple[list[int], list[str]]:
    found = [x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG"]
    return [x.offset for x in found], [x.opname for x in found]


def failed_operation(entry: TracebackType) -> Literal["raise", "lookup", "call", "other"]:
    """What the frame of a traceback's entry was doing when the exception passed through it.

    A "lookup" reads a variable, reads or assigns an attribute, or unpacks a sequence.
    """
    name = dis.opname[entry.tb_frame.f_code.co_code[entry.tb_lasti]]
    if name == "RAISE_VARARGS":
        return "raise"
    if name.startswith(("LOAD_", "STORE_ATTR", "UNPACK_")):
        return "lookup"
    return "call" if "CALL" in name else "other"
