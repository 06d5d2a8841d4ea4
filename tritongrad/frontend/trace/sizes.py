"""Translates between torch's symbolic integers and the IR's sizes.

Torch tracks a size that may vary as a sympy expression. In the IR a size is a polynomial in integer
values, so any other part of the expression becomes a value of its own:

    torch                       IR
    2 * s0 + 1                  2 * %n + 1      %n is a parameter, which the host computes
    s0 // 2                     %m              also a parameter
    u0, a `while`'s length      %count          a value inside the function

A size is *known* if it follows from the inputs' shapes. Otherwise it is *data-dependent*. To
*specialize* a known size is to guard on its value, and start capture over with a constant.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from tritongrad import source
from tritongrad.compat.torch import torch_symbols
from tritongrad.compat.torch.torch_symbols import expression_of
from tritongrad.errors import CaptureError
from tritongrad.frontend.trace.aliasing import Scope
from tritongrad.frontend.trace.decisions import StartOver
from tritongrad.frontend.trace.input_shapes import InputShapes
from tritongrad.ir import Dim, Location, Loop, Op, Size, TensorType, Value, build, dims
from tritongrad.ir.nodes import Operand, walk
from tritongrad.ir.types import INDEX

SYMBOLIC = torch.SymInt, torch.SymFloat, torch.SymBool


def same_size(a: Any, b: Any) -> bool:
    """Whether `a` and `b` are the same symbolic size. Unlike `==`, this adds no guard."""
    is_symbolic = isinstance(a, torch.SymInt) and isinstance(b, torch.SymInt)
    return is_symbolic and bool(expression_of(a) == expression_of(b))


class _DependsOnData(CaptureError):
    """The program needs the value of a data-dependent size."""


def is_about_a_size(error: Exception) -> bool:
    """Whether `depends_on_data` made `error`."""
    return isinstance(error, _DependsOnData)


def depends_on_data(what: str, location: Location | None = None) -> CaptureError:
    """The refusal for `what`, which needs the value of a data-dependent size."""
    return _DependsOnData(
        f"{what} depends on the length of a list, a loop or a selection, which the data decides",
        "Reduce over that axis, or return the tensor and do this after the call.",
        location,
    )


class Sizes:
    def __init__(self, shapes: InputShapes, scope: Callable[[], Scope]) -> None:
        """`scope` returns the region that is being traced."""
        self.env, self.allow_division, self.scope = shapes.env, shapes.allow_division, scope
        self._downgrades = shapes.downgrades
        self.params: dict[Any, Value] = {}  # the known sizes, by sympy expression
        self._locals: dict[Any, Value] = {}  # the data-dependent ones
        self._homes: dict[Value, Scope] = {}  # the region that defines each of those
        self._symbolic: dict[Value, torch.SymInt] = {}  # the inverse of both
        self.min_data_dependent = 0  # the lower bound that torch may assume for those
        self._learned = len(torch_symbols.replaced_symbols(self.env))

    @property
    def has_symbols(self) -> bool:
        return bool(self._symbolic)

    def is_known(self, x: Any) -> bool:
        """Whether the number `x` is a constant, or follows from the inputs' shapes."""
        return not isinstance(x, SYMBOLIC) or self._is_known(expression_of(x))

    def _is_known(self, expression: Any) -> bool:
        return not torch_symbols.data_dependent_symbols(expression)

    def example(self, size: Any) -> int:
        """The value of `size` in this call, or 0 if it is data-dependent. This adds no guard."""
        if not isinstance(size, torch.SymInt):
            return int(size)
        return int(torch_symbols.example_of(size)) if self.is_known(size) else 0

    def are_visible(self, shape: Iterable[Dim], scope: Scope | None) -> bool:
        """Whether every size in `shape` is defined in `scope` or in a region around it."""
        around = set()
        while scope:
            around.add(scope)
            scope = scope.parent
        return all(self._homes[x] in around for x in dims.symbols(*shape) if x in self._homes)

    def check(self) -> None:
        """Start over if torch has replaced a symbol, such as by another that it must equal.

        The IR emitted so far still has the old symbol, so equal sizes would have different types.
        Call this after anything that may compare sizes.
        """
        for equation in torch_symbols.assumed_equalities(self.env) if self._locals else ():
            if all(map(self._is_in_use, torch_symbols.data_dependent_symbols(equation))):
                raise depends_on_data("whether these shapes fit")
        if len(replaced := torch_symbols.replaced_symbols(self.env)) == self._learned:
            return
        new = [*replaced][self._learned :]
        if any(map(self._is_in_use, new)):
            raise depends_on_data("whether these shapes fit")
        if any(map(self._is_known, new)):
            raise StartOver
        self._learned = len(replaced)  # they belong to a trace that has failed, and is left out

    def _is_in_use(self, symbol: Any) -> bool:
        """Whether `symbol` is a data-dependent size of a region that is still being traced."""
        return symbol in self._locals and self._homes[self._locals[symbol]].is_open

    def has_ended(self, shape: Iterable[Any]) -> bool:
        """Whether a size in torch's `shape` belongs to a region that is not being traced."""
        sizes = (expression_of(size) for size in shape if isinstance(size, torch.SymInt))
        symbols = (x for size in sizes for x in torch_symbols.data_dependent_symbols(size))
        return any(x in self._locals and not self._is_in_use(x) for x in symbols)

    def note_constant(self, cause: str = "Python needs its value") -> None:
        """Note for `explain` that the user's current line makes a size constant."""
        self._downgrades[source.caller(), f"a size is constant, as {cause}"] = None

    def concretize(self, x: Any) -> Any:
        """The Python value of the symbolic number `x`. This specializes the sizes in it."""
        if not self.is_known(x):
            raise depends_on_data("a number that Python needs here")
        self.note_constant()
        self._specialize(expression_of(x))
        return {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}[type(x)](x)

    def dim(self, size: int | torch.SymInt) -> Dim:
        """One of torch's sizes as a size of the IR."""
        if not isinstance(size, torch.SymInt):
            return size
        self.check()
        return self._polynomial(expression_of(size))

    def _polynomial(self, expression: Any) -> Dim:
        if expression.is_Integer:
            return int(expression)
        if expression.is_Add:
            return sum(map(self._polynomial, expression.args))
        if expression.is_Mul:
            return dims.product(map(self._polynomial, expression.args))
        if expression.is_Pow and expression.exp.is_Integer and expression.exp > 0:
            return dims.product([self._polynomial(expression.base)] * int(expression.exp))
        value = self.params.get(expression) or self._locals.get(expression)
        if value is None or not self.are_visible([Size.of(value)], self.scope()):
            if self._is_known(expression):
                if not (expression.is_Symbol or self.allow_division):
                    self._specialize(expression)
                example = self.example(torch_symbols.symbolic_int(self.env, expression))
                value = self.params[expression] = Value(INDEX, "n", max(example, dims.TYPICAL_SIZE))
            else:
                value = self._locals[expression] = self._emit(expression)
                self._homes[value] = self.scope()
            self._symbolic[value] = torch_symbols.symbolic_int(self.env, expression)
        return Size.of(value)

    def size(self, dim: Dim) -> Any:
        """The inverse of `dim`: an int or a SymInt."""
        for value in dims.symbols(dim):
            if value not in self._symbolic:
                self._symbolic[value] = size = torch_symbols.data_dependent_int(
                    self.env, self.min_data_dependent
                )
                self._locals[expression_of(size)], self._homes[value] = value, self.scope()
        return dims.evaluate(dim, self._symbolic.__getitem__)  # type: ignore[arg-type]

    def specialize(self, sizes: Iterable[Dim], cause: str = "") -> None:
        """Start over with constants for the known symbols in `sizes`. Returns if there are none.

        `explain` shows the `cause`, if one is given.
        """
        for value in dims.symbols(*sizes):
            if self.is_known(size := self.size(Size.of(value))):
                if cause:
                    self.note_constant(cause)
                self._specialize(expression_of(size))

    def _specialize(self, expression: Any) -> None:
        for symbol in expression.free_symbols:
            int(torch_symbols.symbolic_int(self.env, symbol))  # guards on its value
        self.check()

    def specialize_cell_widths(self, ops: Sequence[Op]) -> None:
        """Specialize each size that a loop's carry shares with a weight matrix in its body.

        A recurrent cell fits in one kernel only at a constant width. That is worth compiling again
        for each width.
        """
        for loop in (op for op in walk(ops) if isinstance(op, Loop)):
            state = {size for carry in loop.carries for size in carry.current.shape}
            dots = (op.operands[1] for op in walk([loop]) if op.name == "dot")
            self.specialize(
                size for weight in dots if weight.rank == 2 for size in state & {*weight.shape}
            )

    def constant(self, size: Dim) -> int:
        """`size` as an int. A known size is specialized, and a data-dependent one is refused."""
        self.specialize([size], "an operator here needs its value")
        if isinstance(size, Size):
            raise depends_on_data("a size that must be constant here")
        return size

    def argument(self, x: Any) -> Any:
        """A symbolic argument of an ATen operator, as a size or a scalar value for its rule."""
        return self.dim(x) if isinstance(x, torch.SymInt) else self.scalar(x)

    def shape(self, shape: Iterable[Dim]) -> list[Any]:
        return [self.size(dim) for dim in shape]

    def scalar(self, x: Any) -> Operand:
        """A number as an operand of the IR. A plain Python number stays as it is."""
        if not isinstance(x, SYMBOLIC):
            return x  # type: ignore[no-any-return]
        try:
            return self._value(expression_of(x))
        except CaptureError:
            if not self.is_known(x):
                raise
        return bool(x) if isinstance(x, torch.SymBool) else float(x)  # guards on the value

    def _value(self, expression: Any) -> Value:
        if expression.is_integer:
            return build.size(self._polynomial(expression))
        if expression.is_number:
            return build.constant(float(expression), TensorType(torch.float64))
        return self._emit(expression)

    def _emit(self, expression: Any) -> Value:
        """Emit the ops that compute a sympy expression."""
        name = torch_symbols.operation_of(expression)
        if name is None or name not in _FUNCTIONS:
            raise depends_on_data("a size here")
        operands = [self._value(x) for x in expression.args]
        dtype = functools.reduce(torch.promote_types, (x.dtype for x in operands))
        return _FUNCTIONS[name](*(build.cast(x, dtype) for x in operands))


def _folded(op: str) -> Callable[..., Value]:
    """The binary `op`, extended to any number of operands."""
    return lambda *xs: functools.reduce(functools.partial(build.apply, op), xs)


def _real(op: str) -> Callable[..., Value]:
    """`op`, computed in float64."""
    return lambda *xs: build.apply(op, *(build.cast(x, torch.float64) for x in xs))


def _modulo(x: Value, y: Value) -> Value:
    """Python's `%`, whose result has the sign of `y`."""
    return build.apply("rem", build.apply("rem", x, y) + y, y)


# How to emit each symbolic function, by the name that `torch_symbols.operation_of` gives it.
_FUNCTIONS: dict[str, Callable[..., Value]] = {
    **{name: _folded(name) for name in ("add", "mul", "max", "min", "and", "or")},
    **{name: _folded(name) for name in ("eq", "ne", "lt", "le")},
    **{"gt": Value.__gt__, "ge": Value.__ge__},
    **{"div": _real("div"), "float_pow": _real("pow"), "sqrt": _real("sqrt")},
    "mod": _modulo,
    "to_float": lambda x: build.cast(x, torch.float64),
    "floordiv": lambda x, y: build.apply("quot", x - _modulo(x, y), y),
}
