"""A Python number whose value is known only at run time, such as a loop's index or a flag.

    for t in range(n):      t is a SymbolicScalar that holds the loop's index, %t
        a = 0.5 ** t        emits a `pow`, and gives another SymbolicScalar
        y = a * x[t]        torch gets both as 0-d tensors
        z = layers[t]       Python needs the value: this is refused, and the loop is unrolled

A 0-d tensor would not do, because the placeholder must act as Python's numbers do: it is immutable,
computes in 64 bits, and never widens the dtype of a tensor that it is combined with.

A number that varies between calls is *on the host*: it has an access path in the place of an IR
value (state/host_values.py). So has whatever is computed from such numbers and constants alone. It
becomes an input only when it meets a tensor, and if Python needs its value, a guard provides that.
"""

from __future__ import annotations

import functools
import numbers
import operator as python
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from tritongrad import source
from tritongrad.compat.cpython.python_frames import frame_at
from tritongrad.compat.torch import torch_modes
from tritongrad.errors import CaptureError
from tritongrad.frontend.aten.guarded_tensors import guarded_value
from tritongrad.frontend.checks import size_arithmetic
from tritongrad.frontend.checks.emit import refuse
from tritongrad.frontend.scalars import disguise, numpy_arithmetic, sizes_as_ints
from tritongrad.frontend.scalars.arithmetic import (
    PYTHON_OPERATORS,
    Arithmetic,
    is_too_wide,
    operand_class,
)
from tritongrad.frontend.state.host_values import BOOLS, NUMBERS, plain_class, scalar_tensor
from tritongrad.frontend.state.paths import AccessPath
from tritongrad.frontend.state.value_kinds import is_value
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
        return plain_class(type(x.path.value)) if x.path else _CLASSES[dtype_kind(x.value.dtype)]
    return SYMBOLIC.get(type(x)) or next((c for c in DTYPES if isinstance(x, c)), None)


def widest_class(*numbers: Any) -> type:
    """The class that arithmetic on `numbers` promotes to."""
    return max((class_of(x) or bool for x in numbers), key=list(DTYPES).index)


def known_class(x: Any) -> type:
    """The class of a plain or symbolic number, which is NumPy's if it is known to be."""
    if isinstance(x, SymbolicScalar):
        return x.numpy_class or widest_class(x)
    return SYMBOLIC.get(type(x), type(x))


def is_on_host(x: Any) -> bool:
    return type(x) is SymbolicScalar and x.path is not None


def from_host(function: Callable[..., Any], *operands: Any) -> Any:
    """Apply the pure `function` to constants, paths and numbers that are on the host."""
    host, numbers = active().host, [*filter(is_on_host, operands)]
    if not numbers and not any(isinstance(x, AccessPath) for x in operands):
        return function(*operands)
    try:
        path = host.computed(function, *(x.path if is_on_host(x) else x for x in operands))
    except (ArithmeticError, ValueError, TypeError, LookupError, Warning):
        specialize_and_retry(numbers)  # the program then raises it by itself, and may catch it
    if type(path.value) in NUMBERS:
        return SymbolicScalar.on_host(path)
    if not is_value(path.value):  # such as an array, which the program may change
        host.discard(path)
        specialize_and_retry(numbers)
    host.reads.specialize(path)
    return path.value


def host_constant(x: Any) -> Any:
    """`x`, or if that is on the host, its value under a guard."""
    if not is_on_host(x):
        return x
    host = active().host
    host.end_any_trial()
    if type(x.path.value) not in BOOLS:
        host.note_constant(x.path, source.caller())
    host.reads.specialize(x.path)
    return x.path.value


def specialize_and_retry(numbers: Iterable[Any]) -> NoReturn:
    """Start capture over, with constants for these numbers of the host's."""
    for number in numbers:
        host_constant(number)
    decisions = active().decisions
    active().reconsider(replace(decisions, constant_numbers=decisions.constant_numbers + 1))


def _are_on_host(operands: Iterable[Any]) -> bool:
    kinds = {is_on_host(x) for x in operands if type(x) not in NUMBERS}
    return kinds == {True}


def apply_ufunc(ufunc: np.ufunc, *operands: Any) -> Any:
    """Apply one of NumPy's ufuncs to numbers."""
    symbolic = [x for x in operands if isinstance(x, SymbolicScalar)]
    if not symbolic:
        return ufunc(*operands)
    if _are_on_host(operands):
        return from_host(ufunc, *operands)
    plain = [x.item() if isinstance(x, np.generic) else x for x in operands]
    examples = [x if type(x) in NUMBERS else known_class(x)(1) for x in operands]
    with active().at_user_line():
        found = numpy_arithmetic.compute(ufunc, examples, lambda t: [value_of(x, t) for x in plain])
        value, cls = found or max(symbolic, key=lambda x: x.path is None).concretize()
        sites = frozenset(site for x in symbolic for site in x.sites)
        return SymbolicScalar(build.cast(value, DTYPES[plain_class(cls)]), sites, cls)


def value_of(x: Any, type: TensorType) -> Value:
    """An IR value of `type` that is filled with `x`, a plain or symbolic number."""
    if x.__class__ in SYMBOLIC:
        size_arithmetic.check(x)
    elif is_too_wide(x) and dtype_kind(type.dtype) == "i":
        refuse("a Python integer does not fit in 64 bits", "Make it a float.", ())
    value = x.value if isinstance(x, SymbolicScalar) else active().sizes.scalar(x)
    active().scalars.has_numpy_floats |= issubclass(known_class(x), np.floating)
    if isinstance(value, Value):
        return build.broadcast(build.cast(value, type.dtype), type.shape, ())
    return build.constant(value, type)


def apply(operator: str, *operands: Any, least: type = int, result: type | None = None) -> Any:
    """Apply the ATen `operator` to numbers, as one of Python's special methods would.

    It computes in the widest of `least` and the operands' classes. The result has that class too,
    unless `result` names another.
    """
    if operator in PYTHON_OPERATORS and _are_on_host(operands):
        return from_host(PYTHON_OPERATORS[operator], *operands)
    is_numeric = all(class_of(x) or type(x) in NUMBERS for x in operands)
    is_numpy = is_numeric and any(issubclass(known_class(x), np.generic) for x in operands)
    if is_numpy and operator in PYTHON_OPERATORS and operator in numpy_arithmetic.UFUNCS:
        return apply_ufunc(numpy_arithmetic.UFUNCS[operator], *operands)
    if operator == "pow" and is_on_host(operands[1]) and class_of(operands[0]) is int:
        bool(operands[1] >= 0) or operands[1].concretize()  # a negative power is a float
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


def _of_constant(function: Any) -> Callable[..., Any]:
    return lambda x, *rest: function(x.constant(), *rest)


def _pair(operator: str, **options: Any) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """A special method and its reflected form, such as `__add__` and `__radd__`."""
    return _method(operator, **options), _method(operator, reflected=True, **options)


class SymbolicScalar:
    """The placeholder for a Python number that the compiled program computes."""

    __slots__ = ("_value", "numpy_class", "path", "sites")

    def __init__(
        self,
        value: Value | AccessPath,
        sites: frozenset[LoopSite] = frozenset(),
        numpy_class: type | None = None,
    ) -> None:
        """`sites` are the loops whose unrolling would make the number known to Python."""
        self._value, self.sites, self.numpy_class = value, sites, numpy_class
        self.path = value if isinstance(value, AccessPath) else None

    @staticmethod
    def on_host(path: AccessPath) -> Any:
        """The one placeholder for the number at `path`, or the number itself if it is constant."""
        tracer, cls = active(), type(path.value)
        if path in tracer.host.reads.specialized:
            return path.value
        made = SymbolicScalar(path, numpy_class=None if cls in DTYPES else cls)
        return tracer.scalars.placeholders.setdefault(path, made)

    @property
    def value(self) -> Value:
        """Its IR value. A number on the host becomes an input of the function when this is read."""
        if isinstance(self._value, AccessPath):
            tracer, path = active(), self._value
            if is_too_wide(path.value):
                self.concretize()
            real = tracer.host.tensor(scalar_tensor, path, DTYPES[widest_class(self)])
            with torch_modes.without_overrides():
                tracer.fake(real)
            self._value = tracer.inputs[id(real)].param
        return self._value

    @staticmethod
    def of(x: Any, cls: type | None = None) -> Any:
        """Convert `x`, a number or a tensor of one element, to the class `cls`.

        The result is a plain Python number if it is a constant, and otherwise a `SymbolicScalar`.
        """
        if is_on_host(x):
            return from_host(cls or widest_class(x), x)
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
        """Python needs the actual value. That is refused, which unrolls the loops at `sites`.

        A number on the host is specialized instead, and capture starts over.
        """
        if self.path:
            specialize_and_retry([self])
        refuse(
            "Python needs a number here that is known only at run time, because it comes from a "
            "tensor or a loop counter",
            "Such a number works in arithmetic, in conditions and as a tensor's index. Put what "
            "it picks in a tensor, as in torch.stack(items)[i], or work that out before the loop.",
            self.sites,
        )

    def eager_class(self) -> type:
        """The class that this number has in eager mode.

        Refuses if it could be a NumPy float, which computes like Python's but makes float64
        tensors.
        """
        cls = known_class(self)
        may_be_numpy = cls is float and not self.path and active().scalars.has_numpy_floats
        return self.concretize() if may_be_numpy else cls

    def constant(self) -> Any:
        """The actual value, if a guard can provide it. Otherwise this is `concretize`."""
        return host_constant(self) if self.path else self.concretize()

    def as_index(self) -> int:
        """Like `constant`, but an integer may also come from a tensor that a guard can read."""
        if not self.path and not self.sites and widest_class(self) is int:
            with active().at_user_line():
                if (known := guarded_value(self.value)) is not None:
                    return int(known)
        return python.index(self.constant())

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Makes torch's argument parser accept this class, and call the mode that replaces it."""
        return NotImplemented

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *given: Any, **options: Any) -> Any:
        operands = [x[()] if type(x) is np.ndarray and not x.ndim else x for x in given]
        is_numeric = all(class_of(x) or type(x) in NUMBERS for x in operands)
        if is_numeric and method == "__call__" and not options:
            return apply_ufunc(ufunc, *operands)
        operands = [x.constant() if type(x) is SymbolicScalar else x for x in given]
        return getattr(ufunc, method)(*operands, **options)

    def __bool__(self) -> bool:
        return bool(host_constant(from_host(bool, self))) if self.path else self.concretize()

    __int__, __float__, __complex__, __hash__, __str__, __format__ = map(
        _of_constant, (int, float, complex, hash, str, format)
    )
    __index__ = as_index
    __array__ = __reduce_ex__ = concretize

    def __getattribute__(self, name: str) -> Any:
        """The user's code sees only the attributes of a Python number. See disguise.py."""
        frame = frame_at(1)
        if name == "__class__":
            return (
                known_class(self)
                if disguise.is_program(frame, include_proxies=False)
                else SymbolicScalar
            )
        if not disguise.sees_attribute(frame, name):
            if not hasattr(cls := known_class(self), name):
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

    def item(self) -> Any:
        """A NumPy scalar as Python's own number."""
        return SymbolicScalar.of(self)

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
    if is_on_host(x):
        return from_host(python.not_, x)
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
