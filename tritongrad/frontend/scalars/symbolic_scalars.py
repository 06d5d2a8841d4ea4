"""A Python number whose value is known only at run time, such as a loop's index or a flag.

    for t in range(n):      t is a SymbolicScalar that holds the loop's index, %t
        a = 0.5 ** t        emits a `pow`, and gives another SymbolicScalar
        y = a * x[t]        torch gets both as 0-d tensors
        z = layers[t]       Python needs the value: this is refused, and the loop is unrolled

A 0-d tensor would not do, because the placeholder must act as Python's numbers do: it is immutable,
computes in 64 bits, and never widens the dtype of a tensor that it is combined with.
"""

from __future__ import annotations

import functools
import numbers
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from tritongrad.compat.cpython.python_frames import frame_at
from tritongrad.compat.torch import torch_modes
from tritongrad.errors import CaptureError
from tritongrad.frontend.checks import size_arithmetic
from tritongrad.frontend.checks.emit import refuse
from tritongrad.frontend.scalars import disguise, sizes_as_ints
from tritongrad.frontend.scalars.arithmetic import Arithmetic, is_too_wide, operand_class
from tritongrad.frontend.trace.decisions import LoopSite
from tritongrad.frontend.trace.tracer import active
from tritongrad.ir import TensorType, Value, build
from tritongrad.ir.types import dtype_kind

DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}
SYMBOLIC = {torch.SymBool: bool, torch.SymInt: int, torch.SymFloat: float}
SYMBOLIC |= {sizes_as_ints.Bool: bool, sizes_as_ints.Int: int, sizes_as_ints.Float: float}
_CLASSES = {"b": bool, "i": int, "f": float}


def class_of(x: Any) -> type | None:
    """`bool`, `int` or `float`, if `x` is a plain or symbolic number. Otherwise None."""
    if isinstance(x, SymbolicScalar):
        return _CLASSES[dtype_kind(x.value.dtype)]
    return SYMBOLIC.get(type(x)) or next((c for c in DTYPES if isinstance(x, c)), None)


def widest_class(*numbers: Any) -> type:
    """The class that arithmetic on `numbers` promotes to."""
    return max((class_of(x) or bool for x in numbers), key=list(DTYPES).index)


def value_of(x: Any, type: TensorType) -> Value:
    """An IR value of `type` that is filled with `x`, a plain or symbolic number."""
    if x.__class__ in SYMBOLIC:
        size_arithmetic.check(x)
    elif is_too_wide(x) and dtype_kind(type.dtype) == "i":
        refuse("a Python integer does not fit in 64 bits", "Make it a float.", ())
    value = x.value if isinstance(x, SymbolicScalar) else active().sizes.scalar(x)
    active().scalars.has_numpy_floats |= isinstance(x, np.float64)
    if isinstance(value, Value):
        return build.broadcast(build.cast(value, type.dtype), type.shape, ())
    return build.constant(value, type)


def apply(operator: str, *operands: Any, least: type = int, result: type | None = None) -> Any:
    """Apply the ATen `operator` to numbers, as one of Python's special methods would.

    It computes in the widest of `least` and the operands' classes. The result has that class too,
    unless `result` names another.
    """
    if not all(map(class_of, operands)):
        if any(not class_of(x) and isinstance(x, numbers.Number) for x in operands):  # a complex
            next(x for x in operands if isinstance(x, SymbolicScalar)).concretize()
        return NotImplemented
    if widest_class(*operands) is float and operator.startswith(("bitwise", "__")):
        return NotImplemented if operands[1:] else operands[0].concretize()
    sites = frozenset(site for x in operands if isinstance(x, SymbolicScalar) for site in x.sites)
    with active().at_user_line():
        given = [x.value if isinstance(x, SymbolicScalar) else x for x in operands]
        wide = operand_class(operator, widest_class(least(), *operands), given)
        values = [value_of(x, TensorType(DTYPES[wide])) for x in operands]
        value = Arithmetic(sites).compute(operator, TensorType(DTYPES[result or wide]), values)
    if value is NotImplemented:
        SymbolicScalar(values[0], sites).concretize()
    return SymbolicScalar(value, sites)


def _method(operator: str, reflected: bool = False, **options: Any) -> Callable[..., Any]:
    return lambda *xs: apply(operator, *(xs[::-1] if reflected else xs), **options)


def _pair(operator: str, **options: Any) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """A special method and its reflected form, such as `__add__` and `__radd__`."""
    return _method(operator, **options), _method(operator, reflected=True, **options)


class SymbolicScalar:
    """The placeholder for a Python number that the compiled program computes."""

    __slots__ = ("sites", "value")

    def __init__(self, value: Value, sites: frozenset[LoopSite] = frozenset()) -> None:
        """`sites` are the loops whose unrolling would make the number known to Python."""
        self.value, self.sites = value, sites

    @staticmethod
    def of(x: Any, cls: type | None = None) -> Any:
        """Convert `x`, a number or a tensor of one element, to the class `cls`.

        The result is a plain Python number if it is a constant, and otherwise a `SymbolicScalar`.
        """
        tracer = active()
        with tracer.at_user_line():
            value = (
                tracer.alias(x).read() if isinstance(x, Tensor) else SymbolicScalar.lift(x).value
            )
            if value.dtype.is_complex:
                raise CaptureError(
                    "a complex tensor cannot become a Python number in compiled code",
                    "Keep it as a tensor.",
                )
            cls = cls or _CLASSES[dtype_kind(value.dtype)]
            if value.constant is not None:
                with torch_modes.without_modes(), torch_modes.without_overrides():
                    return cls(torch.tensor(value.constant, dtype=value.dtype, device="cpu").item())
            value = build.stop_gradient(build.reshape(value, ()))
            sites = x.sites if isinstance(x, SymbolicScalar) else frozenset()
            if cls is int and value.dtype.is_floating_point:
                value = Arithmetic(sites).to_integer(value)
            return SymbolicScalar(build.cast(value, DTYPES[cls]), sites)

    @staticmethod
    def lift(x: Any) -> SymbolicScalar:
        """Any number as a `SymbolicScalar`, even a constant."""
        return (
            x
            if isinstance(x, SymbolicScalar)
            else SymbolicScalar(value_of(x, TensorType(DTYPES[widest_class(x)])))
        )

    def tensor(self, dtype: torch.dtype | None = None) -> Tensor:
        """This number as a 0-d fake tensor on the CPU."""
        with torch.no_grad():
            value = build.cast(self.value, dtype or self.value.dtype)
            return active().wrap(value, torch.device("cpu"))

    def concretize(self, *_: Any) -> NoReturn:
        """Python needs the actual value. That is refused, which unrolls the loops at `sites`."""
        refuse(
            "Python needs a number here that is known only at run time, because it comes from a "
            "tensor or a loop counter",
            "Such a number works in arithmetic, in conditions and as a tensor's index. To pick "
            "from a list, index a tensor instead, as in torch.stack(items)[i]. Otherwise compute "
            "the number before the call.",
            self.sites,
        )

    def eager_class(self) -> type:
        """The class that this number has in eager mode.

        Refuses if it could be a NumPy float, which computes like Python's but makes float64
        tensors.
        """
        cls = widest_class(self)
        return self.concretize() if cls is float and active().scalars.has_numpy_floats else cls

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Makes torch's argument parser accept this class, and call the mode that replaces it."""
        return NotImplemented

    __bool__ = __int__ = __index__ = __float__ = __complex__ = __hash__ = concretize
    __str__ = __format__ = __array__ = __reduce_ex__ = concretize

    def __getattribute__(self, name: str) -> Any:
        """The user's code sees only the attributes of a Python number. See disguise.py."""
        frame = frame_at(1)
        if name == "__class__":
            return (
                widest_class(self)
                if disguise.is_program(frame, include_proxies=False)
                else SymbolicScalar
            )
        if not disguise.sees_attribute(frame, name):
            if not hasattr(cls := widest_class(self), name):
                raise AttributeError(f"{cls.__name__!r} object has no attribute {name!r}")
            if not hasattr(SymbolicScalar, name):
                self.concretize()
        return object.__getattribute__(self, name)

    def __copy__(self, *_: Any) -> SymbolicScalar:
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
        lambda x, operator=operator: SymbolicScalar.of(apply(operator, x), int)
        for operator in ("floor", "ceil", "trunc")
    )

    def __pos__(self) -> Any:
        return apply("mul", self, 1)

    def __round__(self, digits: int | None = None) -> Any:
        return SymbolicScalar.of(apply("round", self), int) if digits is None else self.concretize()

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __repr__(self) -> str:
        if disguise.is_program(frame_at(1), include_proxies=True):
            self.concretize()
        return f"<{widest_class(self).__name__} known at run time>"


def select(condition: SymbolicScalar, if_true: Any, if_false: Any) -> SymbolicScalar:
    """`if_true if condition else if_false`, for numbers."""
    type = TensorType(DTYPES[widest_class(if_true, if_false)])
    with active().at_user_line():
        value = build.select(condition.value, value_of(if_true, type), value_of(if_false, type))
    return SymbolicScalar(value, condition.sites)


def negate(x: SymbolicScalar | bool) -> Any:
    """`not x`."""
    return apply("bitwise_not", x, least=bool) if isinstance(x, SymbolicScalar) else not x


def as_operand(number: SymbolicScalar, tensors: Iterable[Tensor]) -> Tensor:
    """A 0-d tensor to pass to torch instead of `number`, in a call that also takes `tensors`.

    Its dtype is chosen so that type promotion gives what the number would. It is also recorded, so
    that a rule can use the number at full precision.
    """
    tracer, operand, weak = active(), number.tensor(), widest_class(number)()
    for tensor in tensors:
        if (dtype := torch.result_type(tensor, weak)) != torch.result_type(tensor, operand):
            operand = number.tensor(dtype)
            break
    tracer.scalars.by_operand[tracer.storage(operand).value] = number.value
    return operand
