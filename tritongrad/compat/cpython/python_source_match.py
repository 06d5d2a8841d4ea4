"""Whether a function's source is the source of the code that is running.

Capture rewrites a function from its source, but the file may have been edited since it was
imported, and a line may hold two lambdas. So capture compiles the source by itself, and this module
compares the result with the running code. They may differ in ways that do not matter, because how
CPython compiles a function depends a little on the rest of its file.
"""

from __future__ import annotations

import ast
import bisect
import dis
import functools
import inspect
import re
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

# How a call is compiled depends on what the rest of the file imports.
_INCIDENTAL = ("PUSH_NULL", "EXTENDED_ARG", "NOP")


class _Instruction(NamedTuple):
    line: int | None
    name: str
    argument: Any


def is_same_code(compiled: CodeType, running: CodeType, source: ast.AST) -> bool:
    """Whether `running` does what `compiled`, which was just compiled from `source`, does."""
    expected, found = list(_instructions(compiled)), list(_instructions(running))
    if not any(x.argument == "'@pytest_ar'" for x in found):
        return expected == found
    # pytest rewrites asserts, and that moves jumps and exits.
    asserts = (x for x in ast.walk(source) if isinstance(x, ast.Assert))
    ignored = {None, *(line for x in asserts for line in range(x.lineno, (x.end_lineno or 0) + 1))}

    def outline(instructions: list[_Instruction]) -> set[Any]:
        return {x for x in instructions if x.line not in ignored and x.argument != "None"}

    return outline(expected) == outline(found)


def _instructions(code: CodeType) -> Iterator[_Instruction]:
    """The instructions of `code` and of the code in it, as they would be in any file.

    The parameters and the extent of each `try` are no instructions, but are given as such.
    """
    kept = [x for x in dis.get_instructions(code) if x.opname not in _INCIDENTAL]
    position = functools.partial(bisect.bisect_left, [x.offset for x in kept])
    if code.co_flags & inspect.CO_OPTIMIZED:  # a function, and not the body of a class
        counts = code.co_posonlyargcount, code.co_argcount, code.co_kwonlyargcount
        yield _Instruction(0, "parameters", repr((counts, inspect.getargs(code))))
    for entry in dis.Bytecode(code).exception_entries:  # type: ignore[attr-defined]
        start, end, handler = map(position, (entry.start, entry.end, entry.target))
        yield from (_Instruction(None, "try", (i, handler)) for i in range(start, end))
    for instruction in kept:
        value = instruction.argval
        if isinstance(value, CodeType):
            yield from _instructions(value)
        elif "<locals>" not in str(value):  # the qualified name of a class
            if instruction.opcode in dis.hasjrel:
                value = position(value)
            name = instruction.opname.replace("METHOD", "ATTR")
            name = name.replace("_CHECK", "").replace("_BORROW", "")  # they follow from the rest
            has_line = name.startswith(("LOAD", "STORE", "BINARY", "COMPARE", "BUILD"))
            has_line &= value is not None  # an implicit `return None` may be on a decorator's line
            line = instruction.positions.lineno if instruction.positions and has_line else None
            if fused := re.fullmatch(r"(\w+_FAST)_(\w+_FAST)", name):
                # Two such are fused only if both variables are among the function's first 16.
                for part, variable in zip(fused.groups(), value, strict=True):
                    yield _Instruction(line, part, repr(variable))
                continue
            yield _Instruction(line, name, value if isinstance(value, frozenset) else repr(value))
