"""Orders a block's statements in stages, with one exchange of vectors before each.

An exchange costs its barriers however many vectors it moves:

    a = mul d, i                              a = mul d, i
    x = mul a, w      # exchanges a           b = mul d, f
    b = mul d, f                  becomes     # exchanges a and b
    y = mul b, u      # exchanges b           x = mul a, w
                                              y = mul b, u
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tritongrad.ir.kernel import Let, Load, Statement, Store, Variable
from tritongrad.passes.lower.threads.forms import Form, Forms, Use


class Step(NamedTuple):
    """A statement, run in one form."""

    statement: Let | Load | Store
    form: Form
    operands: Sequence[Use]


def stages(body: Sequence[Statement], forms: Forms) -> Iterator[list[Step] | Statement]:
    """The stages of `body`, between the statements that nothing may cross."""
    for is_plain, run in itertools.groupby(body, lambda s: isinstance(s, Let | Load | Store)):
        if is_plain:
            yield from _in_stages([step for s in run for step in _steps(s, forms)], forms)
        else:
            yield from run


def _steps(s: Statement, forms: Forms) -> list[Step]:
    assert isinstance(s, Let | Load | Store)
    own = [forms.of_effect(s)] if isinstance(s, Store) else forms.of(s.result)
    return [Step(s, form, forms.operands(s, form)) for form in own]


def _in_stages(steps: Sequence[Step], forms: Forms) -> list[list[Step]]:
    """A vector is computed as early as it can be. A matrix takes many registers, so it is computed
    just before its first use. Stores keep their order, after all else."""
    numbers: list[int] = []
    ready: dict[Use, int] = defaultdict(int)
    computed: dict[Variable, int] = defaultdict(int)
    for s, form, operands in steps:
        waits = (computed[x[0]] + 1 if forms.is_exchanged(x) else ready[x] for x in operands)
        numbers.append(max(waits, default=0))
        if not isinstance(s, Store):
            ready[s.result.variable, form] = computed[s.result.variable] = numbers[-1]
    last = max(numbers, default=0)
    first_use: dict[Use, int] = {}
    for i, (s, form, operands) in reversed([*enumerate(steps)]):
        if isinstance(s, Store):
            numbers[i] = last
        elif len(form) == 2:
            numbers[i] = first_use.get((s.result.variable, form), numbers[i])
        for x in operands:
            first_use[x] = min(first_use.get(x, last), numbers[i])
    found: list[list[Step]] = [[] for _ in range(last + 1)]
    for number, step in zip(numbers, steps, strict=True):
        found[number].append(step)
    return found
