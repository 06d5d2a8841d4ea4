"""A Python number whose value is known only at run time: a loop's index, or a flag in a branch.

It is not a 0-d tensor, because it must act as Python's numbers do. It is immutable, computes in
64 bits, and never widens the dtype of a tensor that it meets.
"""

from __future__ import annotations

import functools
import numbers
import sys
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from tritongrad import torch_internals
from tritongrad.errors import CaptureError
from tritongrad.frontend import disguise, size_arithmetic, size_numbers
from tritongrad.frontend.checks import refuse as refuse
from tritongrad.frontend.staging.arithmetic import Arithmetic, is_too_wide, operand_class
from tritongrad.frontend.tracer import Site, active
from tritongrad.ir import TensorType, Value, build
from tritongrad.ir.ops import kind

DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}
SYMBOLIC = {torch.SymBool: bool, torch.SymInt: int, torch.SymFloat: float}
SYMBOLIC |= {size_numbers.Bool: bool, size_numbers.Int: int, size_numbers.Float: float}
_CLASSES = {"b": bool, "i": int, "f": float}


def class_of(x: Any) -> type | None:
    """bool, int or float, if `x` is a number of any sort."""
    if isinstance(x, Number):
        return _CLASSES[kind(x.value.dtype)]
    return SYMBOLIC.get(type(x)) or next((c for c in DTYPES if isinstance(x, c)), None)


def widest(*numbers: Any) -> type:
    return max((class_of(x) or bool for x in numbers), key=list(DTYPES).index)


def value_of(x: Any, type: TensorType) -> Value:
    """Any sort of number, in every element."""
    if x.__class__ in SYMBOLIC:
        size_arithmetic.check(x)
    elif is_too_wide(x) and kind(type.dtype) == "i":
        refuse("a Python integer does not fit in 64 bits", "Make it a float.", ())
    value = x.value if isinstance(x, Number) else active().sizes.scalar(x)
    active().staging.has_numpy_floats |= isinstance(x, np.float64)
    if isinstance(value, Value):
        return build.broadcast(build.cast(value, type.dtype), type.shape, ())
    return build.constant(value, type)


def apply(operator: str, *operands: Any, least: type = int, result: type | None = None) -> Any:
    """An ATen operator on numbers, computed in their widest class, or else in `least`."""
    if not all(map(class_of, operands)):
        if any(not class_of(x) and isinstance(x, numbers.Number) for x in operands):  # a complex
            next(x for x in operands if isinstance(x, Number)).needed()
        return NotImplemented
    if widest(*operands) is float and operator.startswith(("bitwise", "__")):
        return NotImplemented if operands[1:] else operands[0].needed()
    sites = frozenset(site for x in operands if isinstance(x, Number) for site in x.sites)
    with active().at_user_line():
        given = [x.value if isinstance(x, Number) else x for x in operands]
        wide = operand_class(operator, widest(least(), *operands), given)
        values = [value_of(x, TensorType(DTYPES[wide])) for x in operands]
        value = Arithmetic(sites).compute(operator, TensorType(DTYPES[result or wide]), values)
    if value is NotImplemented:
        Number(values[0], sites).needed()
    return Number(value, sites)


def _method(operator: str, reflected: bool = False, **options: Any) -> Callable[..., Any]:
    return lambda *xs: apply(operator, *(xs[::-1] if reflected else xs), **options)


def _pair(operator: str, **options: Any) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return _method(operator, **options), _method(operator, reflected=True, **options)


class Number:
    __slots__ = ("sites", "value")

    def __init__(self, value: Value, sites: frozenset[Site] = frozenset()) -> None:
        """`sites` are the loops that it comes from, and that could be unrolled."""
        self.value, self.sites = value, sites

    @staticmethod
    def of(x: Any, cls: type | None = None) -> Any:
        """The number in a tensor of one element, or another number, as a `cls`."""
        tracer = active()
        with tracer.at_user_line():
            value = tracer.alias(x).read() if isinstance(x, Tensor) else Number.held(x).value
            if value.dtype.is_complex:
                raise CaptureError("a complex number's value is not known", "Keep it a tensor.")
            cls = cls or _CLASSES[kind(value.dtype)]
            if value.constant is not None:
                with torch_internals.without_modes(), torch_internals.plain_calls():
                    return cls(torch.tensor(value.constant, dtype=value.dtype, device="cpu").item())
            value = build.stop_gradient(build.reshape(value, ()))
            sites = x.sites if isinstance(x, Number) else frozenset()
            if cls is int and value.dtype.is_floating_point:
                value = Arithmetic(sites).to_integer(value)
            return Number(build.cast(value, DTYPES[cls]), sites)

    @staticmethod
    def held(x: Any) -> Number:
        """Any number as a Number, even a constant."""
        return x if isinstance(x, Number) else Number(value_of(x, TensorType(DTYPES[widest(x)])))

    def tensor(self, dtype: torch.dtype | None = None) -> Tensor:
        with torch.no_grad():
            value = build.cast(self.value, dtype or self.value.dtype)
            return active().wrap(value, torch.device("cpu"))

    def needed(self, *_: Any) -> NoReturn:
        refuse(
            "Python needs a number here that depends on a tensor's values or on a loop's trip",
            "Use it in arithmetic, in conditions and as a tensor's index, or compute it outside.",
            self.sites,
        )

    def eager_class(self) -> type:
        """NumPy's floats compute as Python's do, but make tensors of another dtype."""
        cls = widest(self)
        return self.needed() if cls is float and active().staging.has_numpy_floats else cls

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Having this gets it past torch's argument parser, to the mode that replaces it."""
        return NotImplemented

    __bool__ = __int__ = __index__ = __float__ = __complex__ = __hash__ = needed
    __str__ = __format__ = __array__ = __reduce_ex__ = needed

    def __getattribute__(self, name: str) -> Any:
        """The program finds the attributes of a Python number, and no others. See disguise.py."""
        frame = sys._getframe(1)
        if name == "__class__":
            return widest(self) if disguise.is_program(frame, or_deputy=False) else Number
        if not disguise.sees_attribute(frame, name):
            if not hasattr(cls := widest(self), name):
                raise AttributeError(f"{cls.__name__!r} object has no attribute {name!r}")
            if not hasattr(Number, name):
                self.needed()
        return object.__getattribute__(self, name)

    def __copy__(self, *_: Any) -> Number:
        return self

    __deepcopy__ = __copy__

    @property
    def real(self) -> Any:
        return +self

    def conjugate(self) -> Any:
        return +self

    def is_integer(self) -> Any:
        return self % 1 == 0

    __add__, __radd__ = _pair("add")
    __sub__, __rsub__ = _pair("sub")
    __mul__, __rmul__ = _pair("mul")
    __truediv__, __rtruediv__ = _pair("div", least=float)
    __floordiv__, __rfloordiv__ = _pair("floor_divide")
    __mod__, __rmod__ = _pair("remainder")
    __pow__, __rpow__ = _pair("pow")
    __lshift__, __rlshift__ = _pair("__lshift__")
    __rshift__, __rrshift__ = _pair("__rshift__")
    __and__, __rand__ = _pair("bitwise_and", least=bool)
    __or__, __ror__ = _pair("bitwise_or", least=bool)
    __xor__, __rxor__ = _pair("bitwise_xor", least=bool)
    __neg__, __abs__, __invert__ = map(_method, ("neg", "abs", "bitwise_not"))
    __eq__, __ne__, __lt__, __le__, __gt__, __ge__ = map(
        functools.partial(_method, result=bool), ("eq", "ne", "lt", "le", "gt", "ge")
    )
    __floor__, __ceil__, __trunc__ = (
        lambda x, operator=operator: Number.of(apply(operator, x), int)
        for operator in ("floor", "ceil", "trunc")
    )

    def __pos__(self) -> Any:
        return apply("mul", self, 1)

    def __round__(self, digits: int | None = None) -> Any:
        return Number.of(apply("round", self), int) if digits is None else self.needed()

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __repr__(self) -> str:
        if disguise.is_program(sys._getframe(1), or_deputy=True):
            self.needed()
        return f"<{widest(self).__name__} known at run time>"


def select(condition: Number, if_true: Any, if_false: Any) -> Number:
    type = TensorType(DTYPES[widest(if_true, if_false)])
    with active().at_user_line():
        value = build.select(condition.value, value_of(if_true, type), value_of(if_false, type))
    return Number(value, condition.sites)


def negate(x: Number | bool) -> Any:
    return apply("bitwise_not", x, least=bool) if isinstance(x, Number) else not x


def beside(number: Number, tensors: Iterable[Tensor]) -> Tensor:
    """A tensor that promotes with `tensors` as `number` would. Rules know it for a number."""
    tracer, operand, weak = active(), number.tensor(), widest(number)()
    for tensor in tensors:
        if (dtype := torch.result_type(tensor, weak)) != torch.result_type(tensor, operand):
            operand = number.tensor(dtype)
            break
    tracer.staging.scalars[tracer.storage(operand).value] = number.value
    return operand
