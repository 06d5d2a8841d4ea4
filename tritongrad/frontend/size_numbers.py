"""Symbolic sizes as the program sees them.

Torch's `SymInt` is no `int`, prints as "s41" and has no hash. So each size that a torch call
returns is given a subclass, which computes as torch's does and otherwise passes for a number:

    isinstance(n, int)      True, and n stays symbolic
    n * 2, n / 3, n > 4     symbolic, and of these classes again
    str(n), table[n]        Python's own result. The size becomes a constant, under a guard.
"""

from __future__ import annotations

import numbers
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from tritongrad import source
from tritongrad.frontend import disguise, handlers
from tritongrad.frontend.sizes import SYMBOLIC
from tritongrad.frontend.tracer import active, current

_ARITHMETIC = "add", "sub", "mul", "truediv", "floordiv", "mod", "pow"
_COMPARISONS = "eq", "ne", "lt", "le", "gt", "ge"
_BITWISE = "invert", *(r + x for x in ("and", "or", "xor", "lshift", "rshift") for r in ("", "r"))
_DECIDING = *_COMPARISONS, "bool", "int", "float", "trunc", "floor", "ceil"
_OPERATORS: dict[str, Callable[..., Any]] = {
    **{word: getattr(operator, word) for word in (*_ARITHMETIC, *_COMPARISONS)},
    **{f"r{word}": lambda a, b, word=word: _OPERATORS[word](b, a) for word in _ARITHMETIC},
}
_OPERANDS = *SYMBOLIC, int, float


class _Size:
    """What the three classes have in common."""

    node: Any
    _python: type
    _is_rounded = False  # whether its last bits may differ from Python's; see `_regroups`

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return (
            self._python if disguise.is_program(sys._getframe(1), or_deputy=False) else type(self)
        )

    def __getattr__(self, name: str) -> Any:
        if not hasattr(self._python, name):
            raise AttributeError(f"{self._python.__name__!r} object has no attribute {name!r}")
        return getattr(constant(self), name)

    def __repr__(self) -> str:
        is_program = disguise.is_program(sys._getframe(1), or_deputy=True)
        return repr(constant(self)) if is_program else super().__repr__()

    def __format__(self, spec: str) -> str:
        is_program = disguise.is_program(sys._getframe(1), or_deputy=True)
        return format(constant(self), spec) if is_program else super().__repr__()

    def __hash__(self) -> int:
        is_needed = disguise.is_program(sys._getframe(1), or_deputy=True) and not _can_do_without()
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


class Int(_Size, torch.SymInt):
    _python = int


class Float(_Size, torch.SymFloat):
    _python = float


class Bool(_Size, torch.SymBool):
    _python = bool


_DISGUISES: dict[type, Any] = {torch.SymInt: Int, torch.SymFloat: Float, torch.SymBool: Bool}
_PLAIN = {disguise: base for base, disguise in _DISGUISES.items()}


def disguised(x: Any) -> Any:
    """`x`, which torch has returned, as the program should see it."""
    if type(x) in (tuple, torch.Size) and any(type(item) in _DISGUISES for item in x):
        return type(x)([*map(disguised, x)])
    return _DISGUISES[type(x)](x.node) if type(x) in _DISGUISES else x


def plain(x: Any) -> Any:
    return _PLAIN[type(x)](x.node) if type(x) in _PLAIN else x


def constant(x: Any) -> Any:
    """The value of `x`. Capture starts over with constants for the sizes that it comes from."""
    if not isinstance(x, SYMBOLIC):
        return x
    tracer = active()
    with tracer.at_user_line():
        return tracer.sizes.needed(plain(x))


def _can_do_without() -> bool:
    """Whether a package is trying a size as the key of a cache, ready to find that it has no hash.

    Packages that are written for torch's tracers do so. A hash would cost them a compile per size.
    """
    frame = next(source.user_frames(), None)
    is_package = frame and source.is_installed(frame.f_globals.get("__name__"))
    return bool(frame and is_package and handlers.names_in_handler(frame, TypeError))


def _regroups(word: str, operands: Sequence[Any]) -> bool:
    """Sympy makes `n * 0.1 * 3` into `n * 0.3`, whose ceiling is another."""
    floats = [x for x in operands if isinstance(x, torch.SymFloat)]
    is_nested = any(x.node.expr.is_Add or x.node.expr.is_Mul for x in floats)
    is_inherited = any(isinstance(x, Float) and x._is_rounded for x in floats)
    return is_inherited or (is_nested and word in ("add", "radd", "sub", "rsub", "mul", "rmul"))


def _needs_python(word: str, operands: Sequence[Any]) -> bool:
    """Whether torch's symbolic result could differ from Python's, or torch would have none."""
    if any(isinstance(x, numbers.Number) and not isinstance(x, _OPERANDS) for x in operands):
        return True
    if word in _DECIDING:
        return any(isinstance(x, Float) and x._is_rounded for x in operands)
    if not any(isinstance(x, float | torch.SymFloat) for x in operands):
        return False
    if word in ("pow", "rpow"):
        base: Any = operands[word == "rpow"]
        return bool(((base.node.hint or 0) if hasattr(base, "node") else base) < 0)
    return word in ("floordiv", "rfloordiv", "mod", "rmod")  # torch divides, and then rounds


def _decided(x: Any) -> Any:
    return bool(x) if isinstance(x, torch.SymBool) and active().sizes.is_known(x) else x


def _method(name: str, inherited: Callable[..., Any] | None) -> Callable[..., Any]:
    word = name.strip("_")
    python = _OPERATORS.get(word) or (lambda x, *rest: getattr(x, name)(*rest))

    def method(*operands: Any) -> Any:
        if inherited and not current():
            return inherited(*operands)
        if word in _OPERATORS and any(_decided(x) is not x for x in operands):
            return python(*map(_decided, operands))  # sympy has no arithmetic on truths
        # A run-time number would tell `isinstance` that it is one, but has methods of its own.
        is_numeric = all(issubclass(type(x), (*_OPERANDS, numbers.Number)) for x in operands)
        if not inherited and not is_numeric:
            return NotImplemented
        if not inherited or (is_numeric and _needs_python(word, operands)):
            return python(*map(constant, operands))
        result = disguised(inherited(*map(plain, operands)))
        if isinstance(result, Float):
            result._is_rounded = _regroups(word, operands)
        if word in ("int", "index", "float"):  # torch has added a guard on the value
            active().sizes.note_constant()
        return result

    return method


def _define_operators(base: type, cls: type[_Size]) -> None:
    """Those that torch's class has, and those that only Python's has."""
    missing = (f"__{word}__" for word in (*_OPERATORS, *_BITWISE, "neg", "pos", "abs", "rdivmod"))
    methods = dict.fromkeys(name for name in missing if hasattr(cls._python, name))
    methods |= {name: x for name, x in vars(base).items() if name[:2] == "__" and callable(x)}
    for name, inherited in methods.items():
        if name != "__init__" and name not in vars(_Size):
            setattr(cls, name, _method(name, inherited))


for _pair in _DISGUISES.items():
    _define_operators(*_pair)
