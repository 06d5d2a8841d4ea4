"""Sizes that torch takes to be equal, though the IR sees different polynomials.

Where torch can solve an equation for one symbol, it replaces that symbol, and capture starts over.
Otherwise it only adds a guard. `x.flatten() + y.flatten()` guards `a*b == c*d`, and `x.view(-1, 3)`
guards that 3 divides `a*b`. The IR's types cannot express either, so its verifier would object:

    before: add f32[a*b], f32[c*d]
    after:  add f32[a*b], f32[a*b]    under the guards a == c and b == d, if they hold in this call

If no such pairing helps, some sizes have to be constants.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from tritongrad import torch_internals
from tritongrad.frontend.sizes import Sizes
from tritongrad.ir import Dim, Function, Size, verify
from tritongrad.ir.errors import VerifyError


class NeedsConstantSizes(Exception):
    """The function's types agree only by the guards on its sizes."""


def equate(sizes: Sizes, first: Sequence[Dim], second: Sequence[Dim]) -> None:
    """Start over with two shapes as one, if they follow from the inputs and agree in this call."""
    if len(first) != len(second) or not any(isinstance(x, Size) for x in (*first, *second)):
        return
    pairs = list(zip(sizes.shape(first), sizes.shape(second), strict=True))
    if all(sizes.is_known(a - b) and sizes.example(a) == sizes.example(b) for a, b in pairs):
        for a, b in pairs:
            bool(a == b)  # guards on it
        sizes.check()


def reconcile(sizes: Sizes, function: Function) -> None:
    """Start over, or raise, if `function` relies on an equation that only torch knows."""
    sizes.check()
    env = sizes.env
    equations = list(filter(sizes.is_known, torch_internals.unsolved_equations(env)))
    if not equations and all(size.is_Symbol for size in sizes.params):
        return
    try:
        verify(function)
    except VerifyError as error:
        for equation in equations:
            symbols = sorted(equation.node.expr.free_symbols, key=str)
            inputs = [torch_internals.symbolic_int(env, symbol) for symbol in symbols]
            for a, b in itertools.combinations(inputs, 2):
                equate(sizes, [sizes.dim(a)], [sizes.dim(b)])
        raise NeedsConstantSizes("the shapes fit only for some of their values") from error
