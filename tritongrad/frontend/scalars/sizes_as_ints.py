"""Symbolic sizes as the user's program sees them.

Torch's `SymInt` is not an `int`, prints as "s41" and has no hash. So each size that a torch call
returns is wrapped in a subclass, which computes as `SymInt` does and otherwise passes for a number:

    isinstance(n, int)      True, and n stays symbolic
    n * 2, n / 3, n > 4     symbolic, and wrapped again
    str(n), table[n]        Python's own result; the size is made constant, under a guard
"""

from __future__ import annotations

import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from tritongrad import source
from tritongrad.compat.cpython.python_frames import frame_at
from tritongrad.compat.torch import torch_symbols
from tritongrad.compat.torch.torch_symbols import expression_of
from tritongrad.frontend.checks import handlers
from tritongrad.frontend.scalars import disguise
from tritongrad.frontend.trace.sizes import SYMBOLIC
from tritongrad.frontend.trace.tracer import active, current

_ARITHMETIC = "add", "sub", "mul", "truediv", "floordiv", "mod", "pow"
_COMPARISONS = "eq", "ne", "lt", "le", "gt", "ge"
_BITWISE = "invert", *(r + x for x in ("and", "or", "xor", "lshift", "rshift") for r in ("", "r"))
_SENSITIVE_TO_ROUNDING = *_COMPARISONS, "bool", "int", "float", "trunc", "floor", "ceil"
_OPERATORS: dict[str, Callable[..., Any]] = {
    **{operation: getattr(operator, operation) for operation in (*_ARITHMETIC, *_COMPARISONS)},
    **{
        f"r{operation}": lambda a, b, operation=operation: _OPERATORS[operation](b, a)
        for operation in _ARITHMETIC
    },
}
_OPERANDS = *SYMBOLIC, int, float


class _SizeMixin:
    """What `Int`, `Float` and `Bool` have in common."""

    node: Any
    _python: type  # the class that it passes for
    _is_rounded = False  # whether its last bits may differ from Python's; see `_regroups`

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return (
            self._python if disguise.is_program(frame_at(1), include_proxies=False) else type(self)
        )

    def __getattr__(self, name: str) -> Any:
        if not hasattr(self._python, name):
            raise AttributeError(f"{self._python.__name__!r} object has no attribute {name!r}")
        return getattr(constant(self), name)

    def __repr__(self) -> str:
        is_program = disguise.is_program(frame_at(1), include_proxies=True)
        return repr(constant(self)) if is_program else super().__repr__()

    def __format__(self, spec: str) -> str:
        is_program = disguise.is_program(frame_at(1), include_proxies=True)
        return format(constant(self), spec) if is_program else super().__repr__()

    def __hash__(self) -> int:
        is_needed = (
            disguise.is_program(frame_at(1), include_proxies=True) and not _expects_unhashable()
        )
        return hash(constant(self)) if is_needed else super().__hash__()

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.array(constant(self), dtype)

    def __reduce_ex__(self, _: Any) -> Any:
        return self._python, (constant(self),)

    def __copy__(self) -> Any:
        return self

    def __deepcopy__(self, _: Any) -> Any:
        return self

    def __round__(self, digits: Any = None) -> Any:
        if digits is None and self._python is float and not self._is_rounded:
            return disguised(round(plain(self)))
        return self if digits is None and self._python is int else round(constant(self), digits)

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other


class Int(_SizeMixin, torch.SymInt):
    _python = int


class Float(_SizeMixin, torch.SymFloat):
    _python = float


class Bool(_SizeMixin, torch.SymBool):
    _python = bool


_DISGUISES: dict[type, Any] = {torch.SymInt: Int, torch.SymFloat: Float, torch.SymBool: Bool}
_PLAIN = {disguise: base for base, disguise in _DISGUISES.items()}


def disguised(x: Any) -> Any:
    """Wrap a symbolic number that torch has returned, or each one in a shape or a tuple."""
    if type(x) in (tuple, torch.Size) and any(type(item) in _DISGUISES for item in x):
        return type(x)([*map(disguised, x)])
    return torch_symbols.with_class(x, _DISGUISES[type(x)]) if type(x) in _DISGUISES else x


def plain(x: Any) -> Any:
    """The inverse of `disguised`, for one number."""
    return torch_symbols.with_class(x, _PLAIN[type(x)]) if type(x) in _PLAIN else x


def constant(x: Any) -> Any:
    """The Python value of `x`. If it is symbolic, its sizes are specialized."""
    if not isinstance(x, SYMBOLIC):
        return x
    tracer = active()
    with tracer.at_user_line():
        return tracer.sizes.concretize(plain(x))


def _expects_unhashable() -> bool:
    """Whether an installed package is hashing a size inside a `try` that catches TypeError.

    Packages that are written for torch's tracers try a size as the key of a cache in this way, and
    do without if it is symbolic. Giving them a hash would cost a compilation for each size.
    """
    frame = next(source.user_frames(), None)
    is_package = frame and source.is_installed(frame.f_globals.get("__name__"))
    return bool(frame and is_package and handlers.names_in_handler(frame, TypeError))


def _regroups(operation: str, operands: Sequence[Any]) -> bool:
    """Whether sympy may regroup this float operation, and so round differently from Python.

    It turns `n * 0.1 * 3` into `n * 0.3`, which can have a different ceiling.
    """
    floats = [x for x in operands if isinstance(x, torch.SymFloat)]
    is_nested = any(expression_of(x).is_Add or expression_of(x).is_Mul for x in floats)
    is_inherited = any(isinstance(x, Float) and x._is_rounded for x in floats)
    return is_inherited or (
        is_nested and operation in ("add", "radd", "sub", "rsub", "mul", "rmul")
    )


def _needs_python(operation: str, operands: Sequence[Any]) -> bool:
    """Whether torch's symbolic result could differ from Python's, or torch would have none."""
    if any(isinstance(x, numbers.Number) and not isinstance(x, _OPERANDS) for x in operands):
        return True
    if operation in _SENSITIVE_TO_ROUNDING:
        return any(isinstance(x, Float) and x._is_rounded for x in operands)
    if not any(isinstance(x, float | torch.SymFloat) for x in operands):
        return False
    if operation in ("pow", "rpow"):
        base: Any = operands[1 if operation == "rpow" else 0]
        return bool(
            ((torch_symbols.example_of(base) or 0) if issubclass(type(base), SYMBOLIC) else base)
            < 0
        )
    return operation in ("floordiv", "rfloordiv", "mod", "rmod")  # torch divides, and then rounds


def _decided(x: Any) -> Any:
    """A known symbolic bool as a Python bool, under a guard. Anything else is unchanged."""
    return bool(x) if isinstance(x, torch.SymBool) and active().sizes.is_known(x) else x


def _method(name: str, inherited: Callable[..., Any] | None) -> Callable[..., Any]:
    """The special method `name` for a wrapper class. `inherited` is torch's, if it has one."""
    operation = name.strip("_")
    python = _OPERATORS.get(operation) or (lambda x, *rest: getattr(x, name)(*rest))

    def method(*operands: Any) -> Any:
        if inherited and not current():
            return inherited(*operands)
        if operation in _OPERATORS and any(_decided(x) is not x for x in operands):
            return python(*map(_decided, operands))  # sympy has no arithmetic on bools
        # `isinstance` would accept a `SymbolicScalar`, whose own reflected method must run instead.
        is_numeric = all(issubclass(type(x), (*_OPERANDS, numbers.Number)) for x in operands)
        if not inherited and not is_numeric:
            return NotImplemented
        if not inherited or (is_numeric and _needs_python(operation, operands)):
            return python(*map(constant, operands))
        result = disguised(inherited(*map(plain, operands)))
        if isinstance(result, Float):
            result._is_rounded = _regroups(operation, operands)
        if operation in ("int", "index", "float"):  # torch has added a guard on the value
            active().sizes.note_constant()
        return result

    return method


def _define_operators(base: type, cls: type[_SizeMixin]) -> None:
    """Give `cls` the operators of torch's class `base`, and those that only Python's class has."""
    missing = (
        f"__{operation}__" for operation in (*_OPERATORS, *_BITWISE, "neg", "pos", "abs", "rdivmod")
    )
    methods = dict.fromkeys(name for name in missing if hasattr(cls._python, name))
    methods |= {name: x for name, x in vars(base).items() if name[:2] == "__" and callable(x)}
    for name, inherited in methods.items():
        if name != "__init__" and name not in vars(_SizeMixin):
            setattr(cls, name, _method(name, inherited))


for _pair in _DISGUISES.items():
    _define_operators(*_pair)
