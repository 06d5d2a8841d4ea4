"""NumPy's work on arrays and floats that vary, which the guard does before each call.

    alphas = np.cumprod(1 - betas)          if `betas` varies, so does `alphas`
    ramp = np.linspace(0, rate, 100)        and so does `ramp`, if `rate` does

The program gets a real array, which counts as one from before the call. So a loop can index it, and
any other use guards on its contents.
"""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tritongrad.frontend.python.values import tables
from tritongrad.frontend.scalars.symbolic_scalars import SymbolicScalar, class_of, is_on_host
from tritongrad.frontend.scalars.varying_numbers import host_values
from tritongrad.frontend.state.host_values import NUMBERS, with_keywords
from tritongrad.frontend.state.reads import Reads
from tritongrad.frontend.state.snapshot import read
from tritongrad.frontend.state.value_kinds import is_a, is_value

# With up to this many positional arguments and no `out`, these write to none of them.
_PURE: dict[Any, int] = {
    **dict.fromkeys((np.linspace, np.logspace, np.geomspace, np.interp, np.clip, np.where), 3),
    **dict.fromkeys((np.cumsum, np.cumprod, np.diff, np.append, np.flip, np.full), 2),
    **dict.fromkeys((np.sum, np.mean, np.max, np.min, np.array), 2),
    **dict.fromkeys((operator.add, operator.sub, operator.mul, operator.truediv, operator.pow), 2),
    operator.neg: 1,
}
_KINDS = {*map(type, _PURE)}  # other callables may have no hash


def call(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """The result of the call, or NotImplemented if Python is to make it now."""
    most = _PURE.get(function, 0) if type(function) in _KINDS else 0
    most = function.nin if type(function) is np.ufunc else most
    host = host_values() if 0 < len(args) <= most and "out" not in kwargs else None
    if not host or not host.computes_arrays:
        return NotImplemented
    given = [*args, *kwargs.values()]
    paths = [_varying_path(x) for x in given]
    if not any(paths) or not all(
        path or _is_constant(x) for path, x in zip(paths, given, strict=True)
    ):
        return NotImplemented
    operands = [path or _copied(x) for path, x in zip(paths, given, strict=True)]
    try:
        path = host.computed(with_keywords, function, tuple(kwargs), *operands)
    except (ArithmeticError, ValueError, TypeError, LookupError, Warning):
        return NotImplemented  # the program is about to raise it
    if type(path.value) in NUMBERS:
        return SymbolicScalar.on_host(path)
    if not tables.is_table(path.value) or type(path.value) is not np.ndarray:
        host.discard(path)
        return NotImplemented
    host.reads.make_known(path)
    host.tables.add(path)
    host.arrays.add(path)
    return path.value


def _varying_path(x: Any) -> Any:
    if is_on_host(x):
        return x.path if class_of(x) is float else None  # an int is likely to be a size
    return tables.varying_path(x) if type(x) is np.ndarray else None


def _is_constant(x: Any) -> bool:
    return is_value(x) or is_a(x, type) or (type(x) is np.ndarray and x.dtype != object)


def _copied(x: Any) -> Any:
    if type(x) is not np.ndarray:
        return x
    read(Reads.buffer, x)
    return x.copy()
