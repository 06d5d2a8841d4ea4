"""What a piece of bytecode can refer to."""

from __future__ import annotations

import dis
import functools
import itertools
import types
from typing import NamedTuple

from tritongrad.source import HOOKS as HOOKS
from tritongrad.source import is_rewritten as is_rewritten


class Stores(NamedTuple):
    variables: frozenset[str]  # those that closures share
    globals: frozenset[str]


@functools.lru_cache(maxsize=4096)
def stored_by(code: types.CodeType) -> Stores:
    """What `code`, or a function that it defines, assigns or deletes."""
    steps = [x for x in dis.get_instructions(code) if x.opname.startswith(("STORE", "DELETE"))]
    inner = [stored_by(x) for x in code.co_consts if isinstance(x, types.CodeType)]
    variables = frozenset(x.argval for x in steps if x.opname.endswith("DEREF"))
    names = frozenset(x.argval for x in steps if x.opname.endswith("GLOBAL"))
    return Stores(
        variables.union(*(x.variables for x in inner)), names.union(*(x.globals for x in inner))
    )


@functools.lru_cache(maxsize=4096)
def names_in(code: types.CodeType) -> set[str]:
    """The globals and attributes that `code` names, and its strings that could be such names."""
    names = set(filter(str.isidentifier, code.co_names))  # not those that tools inject
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            names |= names_in(constant)
        elif isinstance(constant, str) and constant.isidentifier():
            names.add(constant)
    return names


@functools.lru_cache(maxsize=4096)
def imports_in(code: types.CodeType, package: str) -> set[str]:
    """The full names of the modules that `code` imports, and of the packages around them."""
    modules: set[str] = set()
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for i, step in enumerate(steps):
        if step.opname == "IMPORT_NAME":
            dots = steps[i - 2].argval
            start = package.rsplit(".", dots - 1)[0] if dots else ""
            parts = f"{start}.{step.argval}".strip(".").split(".")
            modules.update(itertools.accumulate(parts, "{}.{}".format))
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            modules |= imports_in(constant, package)
    return modules
