"""Sizes that are not constants: torch's symbolic integers on one side, and the IR's on the other.

A size that follows from the inputs' shapes is an integer parameter of the function, which the host
computes. One that the data decides, such as a `while`'s trip count, is a value inside it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from tritongrad import source, torch_internals
from tritongrad.errors import CaptureError
from tritongrad.frontend.input_shapes import InputShapes
from tritongrad.frontend.memory import Scope
from tritongrad.ir import Dim, Location, Loop, Op, Size, TensorType, Value, build, dims
from tritongrad.ir.nodes import Operand, walk
from tritongrad.ir.types import INDEX

SYMBOLIC = torch.SymInt, torch.SymFloat, torch.SymBool


class StartOver(BaseException):
    """Capture has learned what it needed from the start: that a symbol equals another size, say.

    It is no Exception, so that the user's code lets it through.
    """


def same_size(a: Any, b: Any) -> bool:
    is_symbolic = isinstance(a, torch.SymInt) and isinstance(b, torch.SymInt)
    return is_symbolic and bool(a.node.expr == b.node.expr)


def depends_on_data(what: str, location: Location | None = None) -> CaptureError:
    return CaptureError(
        f"{what} depends on the length of a list or loop, which the data decides",
        "Reduce over that axis, or return the tensor and do this outside.",
        location,
    )


class Sizes:
    def __init__(self, shapes: InputShapes, scope: Callable[[], Scope]) -> None:
        """`scope` gives the region being traced."""
        self.env, self.divides, self.scope = shapes.env, shapes.divides, scope
        self._downgrades = shapes.downgrades
        self.params: dict[Any, Value] = {}  # by sympy expression
        self._locals: dict[Any, Value] = {}
        self._homes: dict[Value, Scope] = {}
        self._symbolic: dict[Value, torch.SymInt] = {}
        self.least = 0  # what torch may assume of a size that the data decides
        self._learned = len(self.env.replacements)

    @property
    def has_symbols(self) -> bool:
        return bool(self._symbolic)

    def is_known(self, x: Any) -> bool:
        """Whether a number is known before the function runs."""
        return not isinstance(x, SYMBOLIC) or self._is_known(x.node.expr)

    def _is_known(self, expression: Any) -> bool:
        return not torch_internals.data_dependent_symbols(expression)

    def example(self, size: Any) -> int:
        """Its value in the call being captured, or 0 if the data decides it. It adds no guard."""
        if not isinstance(size, torch.SymInt):
            return int(size)
        node: Any = size.node
        return int(node.hint) if self.is_known(size) else 0

    def are_visible(self, shape: Iterable[Dim], scope: Scope | None) -> bool:
        around = set()
        while scope:
            around.add(scope)
            scope = scope.parent
        return all(self._homes[x] in around for x in dims.symbols(*shape) if x in self._homes)

    def check(self) -> None:
        """Call it after torch may have compared sizes."""
        if len(self.env.replacements) != self._learned:
            if not all(map(self._is_known, self.env.replacements)):
                raise depends_on_data("whether these shapes fit")
            raise StartOver

    def note_constant(self, cause: str = "Python needs its value") -> None:
        """For `explain`: the user's line is why a size becomes a constant."""
        self._downgrades[source.caller(), f"a size is constant, as {cause}"] = None

    def needed(self, x: Any) -> Any:
        """A symbolic number's value. If that depends on a symbol, start over with a constant."""
        if not self.is_known(x):
            raise depends_on_data("a number that Python needs here")
        self.note_constant()
        self._specialize(x.node.expr)
        return {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}[type(x)](x)

    def dim(self, size: int | torch.SymInt) -> Dim:
        if not isinstance(size, torch.SymInt):
            return size
        self.check()
        return self._polynomial(size.node.expr)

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
                if not (expression.is_Symbol or self.divides):
                    self._specialize(expression)
                example = self.example(torch_internals.symbolic_int(self.env, expression))
                value = self.params[expression] = Value(INDEX, "n", max(example, dims.TYPICAL_SIZE))
            else:
                value = self._locals[expression] = self._emit(expression)
                self._homes[value] = self.scope()
            self._symbolic[value] = torch_internals.symbolic_int(self.env, expression)
        return Size.of(value)

    def size(self, dim: Dim) -> Any:
        """The inverse of `dim`: an int or a SymInt."""
        for value in dims.symbols(dim):
            if value not in self._symbolic:
                self._symbolic[value] = size = torch_internals.data_dependent_int(
                    self.env, self.least
                )
                self._locals[size.node.expr], self._homes[value] = value, self.scope()
        return dims.evaluate(dim, self._symbolic.__getitem__)  # type: ignore[arg-type]

    def specialize(self, sizes: Iterable[Dim], cause: str = "") -> None:
        """Start over with constants for the symbols in `sizes`, if any follow from the inputs.

        `explain` shows the `cause`.
        """
        for value in dims.symbols(*sizes):
            if self.is_known(size := self.size(Size.of(value))):
                if cause:
                    self.note_constant(cause)
                self._specialize(size.node.expr)

    def _specialize(self, expression: Any) -> None:
        for symbol in expression.free_symbols:
            int(torch_internals.symbolic_int(self.env, symbol))  # guards on its value
        self.check()

    def keep_widths(self, ops: Sequence[Op]) -> None:
        """A cell is one kernel only at a constant width, which is worth a compile for each."""
        for loop in (op for op in walk(ops) if isinstance(op, Loop)):
            state = {size for carry in loop.carries for size in carry.current.shape}
            dots = (op.operands[1] for op in walk([loop]) if op.name == "dot")
            self.specialize(
                size for weight in dots if weight.rank == 2 for size in state & {*weight.shape}
            )

    def constant(self, size: Dim) -> int:
        self.specialize([size], "an operator here needs its value")
        if isinstance(size, Size):
            raise depends_on_data("a size that must be constant here")
        return size

    def argument(self, x: Any) -> Any:
        """A symbolic argument of an operator, as its rule takes it."""
        return self.dim(x) if isinstance(x, torch.SymInt) else self.scalar(x)

    def shape(self, shape: Iterable[Dim]) -> list[Any]:
        return [self.size(dim) for dim in shape]

    def scalar(self, x: Any) -> Operand:
        """A number as an operand."""
        if not isinstance(x, SYMBOLIC):
            return x  # type: ignore[no-any-return]
        try:
            return self._value(x.node.expr)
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
        name = type(expression).__name__
        if name not in _FUNCTIONS:
            raise depends_on_data("a size here")
        operands = [self._value(x) for x in expression.args]
        dtype = functools.reduce(torch.promote_types, (x.dtype for x in operands))
        return _FUNCTIONS[name](*(build.cast(x, dtype) for x in operands))


def _folded(op: str) -> Callable[..., Value]:
    return lambda *xs: functools.reduce(functools.partial(build.apply, op), xs)


def _real(op: str) -> Callable[..., Value]:
    return lambda *xs: build.apply(op, *(build.cast(x, torch.float64) for x in xs))


def _modulo(x: Value, y: Value) -> Value:
    return build.apply("rem", build.apply("rem", x, y) + y, y)


# By the name of sympy's class, or of torch's.
_FUNCTIONS: dict[str, Callable[..., Value]] = {
    **{name: _folded(name.lower()) for name in ("Add", "Mul", "Max", "Min", "And", "Or")},
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), _real("div")),
    **dict.fromkeys(("Mod", "PythonMod"), _modulo),
    **{"FloatPow": _real("pow"), "OpaqueUnaryFn_sqrt": _real("sqrt")},
    **{"Equality": _folded("eq"), "Unequality": _folded("ne")},
    **{"StrictLessThan": _folded("lt"), "LessThan": _folded("le")},
    **{"StrictGreaterThan": Value.__gt__, "GreaterThan": Value.__ge__},
    "ToFloat": lambda x: build.cast(x, torch.float64),
    "FloorDiv": lambda x, y: build.apply("quot", x - _modulo(x, y), y),
}
