"""Tidies a kernel's body once it is built.

Statements are emitted on demand, from the stores backwards. That leaves some that nothing reads,
and the rest in an order that the user would not recognise:

    x = load ...                              x = load ...
    b = exp x        # line 2                 a = tanh x       # line 1
    store b ...                becomes        b = exp x        # line 2
    unused = neg x                            store b ...
    a = tanh x       # line 1                 store a ...
    store a ...
"""

from __future__ import annotations

import math
from collections.abc import Mapping

from tritongrad.ir import kernel
from tritongrad.ir.kernel import Assert, Let, Load, Statement, Store, Variable


def remove_dead_statements(body: list[Statement]) -> list[Statement]:
    """`body` without the `Let`s and loads that nothing reads. Nested bodies change in place."""
    needed: set[Variable] = set()

    def live(statements: list[Statement]) -> list[Statement]:
        kept = []
        for statement in reversed(statements):
            if isinstance(statement, Let | Load) and statement.result.variable not in needed:
                continue
            needed.update(tile.variable for tile in kernel.reads(statement))
            for block in kernel.blocks(statement):
                block[:] = live(block)
            kept.append(statement)
        return kept[::-1]

    return live(body)


def sort_like_source(body: list[Statement], source_orders: Mapping[int, int]) -> list[Statement]:
    """Sort by `source_orders`, which is keyed by the id of a statement, as far as operands allow.

    No statement crosses a loop, a branch or a barrier. Between two of those, the stores come last.
    Nested bodies change in place.
    """
    keys: dict[int, tuple[int, float]] = {}
    ready: dict[Variable, tuple[int, float]] = {}
    section = 0
    for statement in body:
        is_movable = isinstance(statement, Let | Load | Assert)
        order = source_orders[id(statement)] if is_movable else math.inf
        operands = (ready.get(tile.variable, (0, 0)) for tile in kernel.reads(statement))
        keys[id(statement)] = max([(section, order), *operands])
        if isinstance(statement, Let | Load):
            ready[statement.result.variable] = keys[id(statement)]
        if not is_movable and not isinstance(statement, Store):
            section += 1
        for block in kernel.blocks(statement):
            block[:] = sort_like_source(block, source_orders)
    return sorted(body, key=lambda statement: keys[id(statement)])
