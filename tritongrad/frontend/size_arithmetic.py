"""Python's arithmetic on sizes is exact, and raises. This keeps symbolic sizes to that.

n ** 20           is symbolic only while it fits in 64 bits, and else n is a constant
1 / (n - 3)       is guarded on n != 3, so that call is captured anew, and raises
1 / len(kept)     is checked when the program runs, since the data decides that size
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from tritongrad import torch_internals
from tritongrad.errors import CaptureError
from tritongrad.frontend import checks
from tritongrad.frontend.tracer import active
from tritongrad.ir import Size, build, dims
from tritongrad.ir.errors import NumberLimitError

# By the name of sympy's class, or of torch's.
_DIVISIONS = "IntTrueDiv", "FloatTrueDiv", "FloorDiv", "Mod", "PythonMod"
_POWERS = "Pow", "PowByNatural"
_LARGE_FACTOR = 2**15  # a size times a smaller one always fits


def check(number: Any) -> None:
    """Call it on a symbolic number before the program computes with it."""
    for part in _parts(number.node.expr):
        if type(part).__name__ in _DIVISIONS and not part.args[1].is_number:
            _check_divisor(part.args[1])
    for part in _integers(number.node.expr):
        if any(map(_is_large, _parts(part))):
            _check_width(part, number)


def _parts(expression: Any) -> Iterator[Any]:
    """Each subexpression, innermost first."""
    for part in expression.args:
        yield from _parts(part)
    yield expression


def _integers(expression: Any) -> Iterator[Any]:
    """The subexpressions that must fit. Sums and products may wrap on the way to one."""
    if expression.is_integer:
        yield expression
        yield from (x for x in _factors(expression) if x is not expression)
    else:
        for part in expression.args:
            yield from _integers(part)


def _factors(polynomial: Any) -> Iterator[Any]:
    if polynomial.is_Add or polynomial.is_Mul or polynomial.is_Pow:
        for part in polynomial.args:
            yield from _factors(part)
    elif polynomial.args:  # the host works it out, and passes it as a parameter
        yield polynomial


def _is_large(part: Any) -> bool:
    return type(part).__name__ in _POWERS or bool(part.is_Integer and abs(part) >= _LARGE_FACTOR)


def _check_divisor(divisor: Any) -> None:
    sizes = active().sizes
    divisor = divisor.args[0] if type(divisor).__name__ == "ToFloat" else divisor
    if divisor.is_integer:
        size = torch_internals.symbolic_int(sizes.env, divisor)
        if sizes.is_known(size):
            bool(size != 0)  # torch guards every comparison that it is asked to decide
        else:
            is_valid = build.apply("ne", build.size(sizes.dim(size)), 0)
            checks.require(is_valid, ZeroDivisionError, "division by zero", frozenset())


def _check_width(integer: Any, whole: Any) -> None:
    sizes = active().sizes
    size = torch_internals.symbolic_int(sizes.env, integer)
    if sizes.is_known(size):
        if abs(sizes.example(size)) >= 2**63:
            cause = "a Python integer outgrows 64 bits here"
            symbols = (
                torch_internals.symbolic_int(sizes.env, x) for x in whole.node.expr.free_symbols
            )
            sizes.specialize(map(sizes.dim, symbols), cause)
            raise CaptureError(cause, "Make it a float.")
        bool(size < 2**63 and size > -(2**63))
    elif isinstance(dim := sizes.dim(size), Size):
        rough: Any = dims.evaluate(dim, lambda x: build.cast(x, torch.float64))  # type: ignore[arg-type, return-value]
        fits = build.apply("abs", rough) < 2.0**63
        checks.require(fits, NumberLimitError, "a Python integer does not fit in 64 bits")
