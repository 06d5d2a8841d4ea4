"""What a piece of bytecode can refer to."""

from __future__ import annotations

import dis
import functools
import itertools
import types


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
