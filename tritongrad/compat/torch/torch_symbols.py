"""Torch's symbolic numbers: `SymInt`, `SymFloat` and `SymBool`, and the `ShapeEnv` behind them.

Each number wraps a sympy expression. A symbol is either an input's size, which has an example value
(torch's "hint"), or is data-dependent and has none (torch's "unbacked"). When Python branches on a
number, torch decides by the example values and adds a guard to the environment.
"""

from __future__ import annotations

import contextlib
from typing import Any, TypeVar

import sympy
import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch.fx.experimental import symbolic_shapes
from torch.fx.experimental.sym_node import SymNode
from torch.utils._sympy.printers import PythonPrinter

_T = TypeVar("_T")

# What torch raises when Python branches on a data-dependent number.
UNDECIDABLE = symbolic_shapes.GuardOnDataDependentSymNode
# The globals that the text from `size_to_python` needs.
SIZE_FUNCTIONS: dict[str, Any] = symbolic_shapes.SYMPY_INTERP
# Prefixes of the modules that compute with symbolic numbers, and must see their true classes.
SYMBOLIC_MODULES = "torch.fx.", "torch._", "torch.utils._", "sympy."

# By the name of sympy's class, or of torch's.
_OPERATIONS = {
    **{"Add": "add", "Mul": "mul", "Max": "max", "Min": "min", "And": "and", "Or": "or"},
    **{"IntTrueDiv": "div", "FloatTrueDiv": "div", "FloorDiv": "floordiv"},
    **{"Mod": "mod", "PythonMod": "mod", "Pow": "int_pow", "PowByNatural": "int_pow"},
    **{"FloatPow": "float_pow", "OpaqueUnaryFn_sqrt": "sqrt", "ToFloat": "to_float"},
    **{"Equality": "eq", "Unequality": "ne", "StrictLessThan": "lt", "LessThan": "le"},
    **{"StrictGreaterThan": "gt", "GreaterThan": "ge"},
}

# Whether a comparison is true for all sizes. It adds no guard.
is_known_true = symbolic_shapes.statically_known_true


def expression_of(number: Any) -> Any:
    """The sympy expression of a symbolic number."""
    return number.node.expr


def example_of(number: Any) -> Any:
    """The value of a symbolic number in the call being captured, or None if the data decides it."""
    return number.node.hint


def with_class(number: Any, cls: type[_T]) -> _T:
    """The same symbolic number as an instance of `cls`, which is torch's class or a subclass."""
    return cls(number.node)  # type: ignore[call-arg]


def operation_of(expression: Any) -> str | None:
    """The outermost operation of `expression`, such as "floordiv", or None if we do not know it."""
    return _OPERATIONS.get(type(expression).__name__)


def data_dependent_symbols(expression: Any) -> Any:
    return symbolic_shapes.free_unbacked_symbols(expression)


def size_to_python(size: Any) -> str:
    """A size or a guard as a Python expression, which may call the `SIZE_FUNCTIONS`."""
    expression = size.node.expr if hasattr(size, "node") else size
    return str(PythonPrinter().doprint(sympy.sympify(expression)))


def symbolic_kernels(enabled: bool) -> contextlib.AbstractContextManager[Any]:
    """Use torch's Python rules for shapes, since the native ones make each size a constant."""
    return enable_python_dispatcher() if enabled else contextlib.nullcontext()


# The environment


def shape_environment() -> Any:
    """A new record of symbols and guards. Two inputs of equal size get different symbols in it."""
    return symbolic_shapes.ShapeEnv(
        allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False, duck_shape=False
    )


def input_size(env: Any, value: int, name: str) -> Any:
    """A new SymInt for a size of an input, with the example `value`."""
    symbol = env.create_symbol(value, ConstantSource(name), symbolic_shapes.DimDynamic.DYNAMIC)
    return env.create_symintnode(symbol, hint=value)


def data_dependent_int(env: Any, least: int) -> torch.SymInt:
    """A new SymInt with no example value, which torch may assume to be at least `least`."""
    with env.ignore_fresh_unbacked_symbols():
        size: torch.SymInt = env.create_unbacked_symint()
    symbolic_shapes.constrain_range(size, min=least)
    return size


def symbolic_int(env: Any, expression: Any) -> Any:
    """The SymInt for a sympy expression."""
    hint = None if data_dependent_symbols(expression) else int(expression.xreplace(_hints(env)))
    return torch.SymInt(SymNode(expression, env, int, hint))


def size_hint(env: Any, name: str) -> int:
    """The example value of the symbol that prints as `name`."""
    return next(int(value) for symbol, value in _hints(env).items() if str(symbol) == name)


def replaced_symbols(env: Any) -> Any:
    """The symbols that torch has found equal to a constant, or to an expression in the others."""
    return env.replacements.keys()


def assumed_equalities(env: Any) -> list[Any]:
    """The equations in data-dependent sizes that torch relies on, and leaves to be checked."""
    assumed = (x.expr for group in env.deferred_runtime_asserts.values() for x in group)
    return [x for x in assumed if isinstance(x, sympy.Eq)]


def promise(condition: Any) -> None:
    """Let torch rely on a `condition` on data-dependent sizes."""
    torch._check(condition)


def size_guards(env: Any) -> list[Any]:
    """All that torch has assumed of the inputs' sizes, as sympy expressions."""
    guards = [sympy.Eq(*pair, evaluate=False) for pair in env.replacements.items()]
    for symbol in _hints(env):
        bounds = env.var_to_range[symbol]
        if bounds.lower.is_Integer:  # and not infinite
            guards.append(sympy.Ge(symbol, bounds.lower, evaluate=False))
        if bounds.upper.is_Integer:
            guards.append(sympy.Le(symbol, bounds.upper, evaluate=False))
    guards += (guard.expr for guard in env.guards)
    return [guard for guard in guards if not data_dependent_symbols(guard)]


def _hints(env: Any) -> Any:
    """The example value of each symbol. Torch has renamed this table."""
    return env.backed_var_to_val if hasattr(env, "backed_var_to_val") else env.var_to_val
