"""Calls of `math`, NumPy and the builtins on numbers that are known only at run time.

    math.cos(step / 100)        `step` varies between calls, so the guard makes this call
    np.clip(x.item(), 0, 1)     the program computes `x`, so this becomes IR

`builtins.py` has the overrides that turn `math`'s functions into IR.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from tritongrad.frontend.scalars import symbolic_scalars
from tritongrad.frontend.scalars.numpy_arithmetic import dtype_of
from tritongrad.frontend.scalars.symbolic_scalars import SymbolicScalar, from_host, is_on_host
from tritongrad.frontend.state.host_values import (
    MAY_VARY,
    NUMBERS,
    common_class,
    plain_class,
    with_keywords,
)
from tritongrad.frontend.state.value_kinds import is_a, is_value
from tritongrad.frontend.trace.tracer import active
from tritongrad.ir import build

_BUILTINS = abs, float, int, max, min, pow, round
_EXTREMES = {min: min, max: max, torch.sym_min: min, torch.sym_max: max}
_CONVERSIONS = {torch.sym_float: float, torch.sym_int: int}


def call(function: Any, args: Any, kwargs: Any) -> Any:
    """The result of the call, or NotImplemented if it has no rule here."""
    if any(function is x for x in _EXTREMES):
        function = _EXTREMES[function]
        args = args[0] if len(args) == 1 and type(args[0]) in (list, tuple) else args
    given = [*args, *kwargs.values()]
    if not any(type(x) is SymbolicScalar for x in given):
        return NotImplemented
    function = next((plain for x, plain in _CONVERSIONS.items() if function is x), function)
    operands = [tuple(x) if type(x) is list else x for x in given]
    if _is_numerical(function) and all(is_on_host(x) or is_value(x) for x in operands):
        return _on_host(function, operands, tuple(kwargs))
    if kwargs or not all(type(x) in NUMBERS or symbolic_scalars.class_of(x) for x in args):
        return NotImplemented
    if is_a(function, np.ufunc):
        return symbolic_scalars.apply_ufunc(function, *args)
    if function is np.clip and len(args) == 3:
        raised = symbolic_scalars.apply_ufunc(np.maximum, *args[:2])
        return symbolic_scalars.apply_ufunc(np.minimum, raised, args[2])
    if is_a(function, type) and function in MAY_VARY - {int, float} and len(args) == 1:
        with active().at_user_line():
            number = SymbolicScalar.of(args[0], plain_class(function))
            rounded = build.cast(number.value, dtype_of(function))
            return SymbolicScalar(build.cast(rounded, number.value.dtype), number.sites, function)
    return NotImplemented


def _is_numerical(function: Any) -> bool:
    module = str(getattr(function, "__module__", None) or type(function).__module__)
    is_numpy = module.partition(".")[0] == "numpy" and not module.startswith("numpy.random")
    return is_numpy or module == "math" or any(function is x for x in _BUILTINS)


def _on_host(function: Any, operands: list[Any], keywords: tuple[str, ...]) -> Any:
    if keywords:
        return from_host(with_keywords, function, keywords, *operands)
    result = from_host(function, *operands)
    if function in (min, max) and is_on_host(result):
        # As after a branch, `max(0, x)` is a float whichever is larger. Its class then stays.
        classes = set(map(symbolic_scalars.known_class, operands))
        if len(classes) > 1 and (cls := common_class(classes)):
            active().host.forget_class(result.path)
            return from_host(cls, result)
    return result
