"""Reconciles sizes that torch takes to be equal, but that are different polynomials in the IR.

Where torch can solve an equation for one symbol, it replaces that symbol, and capture starts over.
Otherwise it only adds a guard: `x.flatten() + y.flatten()` guards that `a*b == c*d`, and
`x.view(-1, 3)` that 3 divides `a*b`. Some operators, such as `index_add`, do not compare their
sizes at all. The IR's verifier rejects each of these, so symbols that are equal in this call are
merged:

    before: add f32[a*b], f32[c*d]
    after:  add f32[a*b], f32[a*b]    under the guards a == c and b == d

If that does not help, some sizes are made constant, and `explain` says so. A verifier error that
has another cause comes back with constant sizes, and is then reported as a bug.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from tritongrad.frontend.trace.sizes import Sizes
from tritongrad.ir import Dim, Function, Size, verify
from tritongrad.ir.errors import VerifyError


class NeedsConstantSizes(Exception):
    """The function's types agree for the sizes of this call, but not for all."""


def equate(sizes: Sizes, first: Sequence[Dim], second: Sequence[Dim]) -> None:
    """Guard that two shapes are equal, and start over, if both are known and equal in this call."""
    if len(first) != len(second) or not any(isinstance(x, Size) for x in (*first, *second)):
        return
    pairs = list(zip(sizes.shape(first), sizes.shape(second), strict=True))
    if all(sizes.is_known(a - b) and sizes.example(a) == sizes.example(b) for a, b in pairs):
        for a, b in pairs:
            bool(a == b)  # guards on it
        sizes.check()


def reconcile(sizes: Sizes, function: Function) -> None:
    """Return if `function` verifies. Otherwise merge equal symbols and start over, or, if there are
    none, raise `NeedsConstantSizes`.
    """
    sizes.check()
    try:
        verify(function)
    except VerifyError as error:
        symbols = [Size.of(value) for size, value in sizes.params.items() if size.is_Symbol]
        for a, b in itertools.combinations(symbols, 2):
            equate(sizes, [a], [b])
        raise NeedsConstantSizes("the shapes agree only for some values of the sizes") from error
