"""Keeps arithmetic on symbolic sizes like Python's, which never wraps and raises on division by 0.

n ** 20           stays symbolic while it fits in 64 bits; beyond that, n is made constant
1 / (n - 3)       is guarded on n != 3, so a call with n == 3 is captured again, and raises
1 / len(kept)     is checked when the program runs, since that size is data-dependent
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from tritongrad.compat.torch import torch_symbols
from tritongrad.compat.torch.torch_symbols import expression_of
from tritongrad.errors import CaptureError
from tritongrad.frontend.checks import emit
from tritongrad.frontend.trace.tracer import active
from tritongrad.ir import Size, build, dims
from tritongrad.ir.errors import NumberLimitError

_DIVISIONS = "div", "floordiv", "mod"
_LARGE_FACTOR = 2**15  # a size times any smaller constant always fits


def check(number: Any) -> None:
    """Add the guards or checks that the symbolic `number` needs, before the program uses it."""
    for part in _parts(expression_of(number)):
        if torch_symbols.operation_of(part) in _DIVISIONS and not part.args[1].is_number:
            _check_divisor(part.args[1])
    for part in _integers(expression_of(number)):
        if any(map(_is_large, _parts(part))):
            _check_width(part, number)


def _parts(expression: Any) -> Iterator[Any]:
    """Each subexpression, innermost first."""
    for part in expression.args:
        yield from _parts(part)
    yield expression


def _integers(expression: Any) -> Iterator[Any]:
    """The integer subexpressions that must fit in 64 bits.

    A sum or a product inside one need not, since wrapping there does not change a result that fits.
    """
    if expression.is_integer:
        yield expression
        yield from (x for x in _factors(expression) if x is not expression)
    else:
        for part in expression.args:
            yield from _integers(part)


def _factors(polynomial: Any) -> Iterator[Any]:
    """The parts of `polynomial` that are not polynomials themselves, such as `n // 2`."""
    if polynomial.is_Add or polynomial.is_Mul or polynomial.is_Pow:
        for part in polynomial.args:
            yield from _factors(part)
    elif polynomial.args:  # the host works it out, and passes it as a parameter
        yield polynomial


def _is_large(part: Any) -> bool:
    return torch_symbols.operation_of(part) == "int_pow" or bool(
        part.is_Integer and abs(part) >= _LARGE_FACTOR
    )


def _check_divisor(divisor: Any) -> None:
    sizes = active().sizes
    divisor = divisor.args[0] if torch_symbols.operation_of(divisor) == "to_float" else divisor
    if divisor.is_integer:
        size = torch_symbols.symbolic_int(sizes.env, divisor)
        if sizes.is_known(size):
            bool(size != 0)  # torch guards every comparison that it is asked to decide
        else:
            is_valid = build.apply("ne", build.size(sizes.dim(size)), 0)
            emit.require(is_valid, ZeroDivisionError, "division by zero", frozenset())


def _check_width(integer: Any, whole: Any) -> None:
    """Make sure that `integer`, a subexpression of the number `whole`, fits in 64 bits."""
    sizes = active().sizes
    size = torch_symbols.symbolic_int(sizes.env, integer)
    if sizes.is_known(size):
        if abs(sizes.example(size)) >= 2**63:
            cause = "a Python integer outgrows 64 bits here"
            symbols = (
                torch_symbols.symbolic_int(sizes.env, x) for x in expression_of(whole).free_symbols
            )
            sizes.specialize(map(sizes.dim, symbols), cause)
            raise CaptureError(cause, "Make it a float.")
        bool(size < 2**63 and size > -(2**63))
    elif isinstance(dim := sizes.dim(size), Size):
        approximate: Any = dims.evaluate(dim, lambda x: build.cast(x, torch.float64))  # type: ignore[arg-type, return-value]
        fits = build.apply("abs", approximate) < 2.0**63
        emit.require(fits, NumberLimitError, "a Python integer does not fit in 64 bits")
