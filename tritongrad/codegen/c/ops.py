"""Types, literals and elementwise ops in C.

An elementwise op that has no operator here is a call of the function with its name in `include/`,
such as `F(tanh)`. So a new op needs only that function.
"""

from __future__ import annotations

import math

import numpy as np
import torch

from tritongrad.ir.nodes import Scalar
from tritongrad.ir.types import DTYPE_NAMES, compute_dtype

_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^"}
_OPERATORS = {
    **{name: f"{{}} {symbol} {{}}" for name, symbol in _INFIX.items()},
    **{"neg": "-{}", "not": "~{}"},
}
_ELEMENTS = DTYPE_NAMES | {torch.bool: "i32", torch.float16: "u16", torch.bfloat16: "u16"}


def element(dtype: torch.dtype) -> str:
    """The type of one lane. See include/types.h for bool and the half types."""
    return _ELEMENTS[dtype]


def vector_type(dtype: torch.dtype, lanes: int) -> str:
    return f"{element(dtype)}x{lanes}" if lanes > 1 else element(dtype)


def in_memory(dtype: torch.dtype) -> torch.dtype:
    """What a tensor of `dtype` holds."""
    return torch.uint8 if dtype == torch.bool else dtype


def literal(value: Scalar, dtype: torch.dtype) -> str:
    if dtype == torch.bool:
        text = "-1" if value else "0"
    elif dtype.is_floating_point:
        text = _float_literal(value, dtype)
    else:
        text = _integer_literal(value, dtype)
    return f"({text})" if text[0] == "-" else text


def _integer_literal(value: Scalar, dtype: torch.dtype) -> str:
    """A value that is out of range wraps around."""
    bits = 8 * dtype.itemsize
    number = int(value) % 2**bits
    if dtype.is_signed and number >= 2 ** (bits - 1):
        number -= 2**bits
    return "-1 - 0x7FFFFFFFFFFFFFFF" if number == -(2**63) else str(number)


def _float_literal(value: Scalar, dtype: torch.dtype) -> str:
    with np.errstate(over="ignore"):
        real = np.float32(value) if dtype == torch.float32 else float(value)
    if math.isfinite(real):
        return f"{real!s}f" if dtype == torch.float32 else str(real)
    sign = "-" if real < 0 else ""
    return f"{sign}({element(dtype)}){'NAN' if math.isnan(real) else 'INFINITY'}"


def string(text: str) -> str:
    plain = {byte for byte in range(32, 127) if chr(byte) not in '"\\?'}
    encoded = text.encode(errors="replace")
    return '"' + "".join(chr(b) if b in plain else f"\\{b:03o}" for b in encoded) + '"'


class VectorLibrary:
    """Prints calls of the functions in include/vector.h, and notes which instances of that
    template they need: one for each element type and number of lanes."""

    def __init__(self) -> None:
        self._instances: set[tuple[str, int]] = set()

    def function(self, name: str, dtype: torch.dtype, lanes: int) -> str:
        self._instances.add((element(dtype), lanes))
        return f"{name}_{vector_type(dtype, lanes)}"

    def call(self, name: str, dtype: torch.dtype, lanes: int, *arguments: object) -> str:
        return f"{self.function(name, dtype, lanes)}({', '.join(map(str, arguments))})"

    def apply(self, op: str, dtype: torch.dtype, lanes: int, *operands: str) -> str:
        """An elementwise op, whose last operand has `dtype`."""
        if op in _OPERATORS:
            return _OPERATORS[op].format(*operands)
        return self.call(op, dtype, lanes, *operands)

    def cast(self, x: str, source: torch.dtype, dtype: torch.dtype, lanes: int) -> str:
        """A half type converts only from and to float32, and nothing converts to bool."""
        if compute_dtype(source) != source:
            return self.call(f"from_{DTYPE_NAMES[source]}", dtype, lanes, x)
        if compute_dtype(dtype) != dtype:
            return self.call(f"to_{DTYPE_NAMES[dtype]}", source, lanes, x)
        if source == torch.bool:
            x = f"-{x}"
        elif source.is_floating_point and dtype.itemsize < 4:  # wraps around, as in torch
            x = self.cast(x, source, torch.int32, lanes)
        if lanes == 1:
            return f"({element(dtype)}){x}"
        return f"__builtin_convertvector({x}, {vector_type(dtype, lanes)})"

    def includes(self) -> str:
        """The text that defines every function that has been called so far."""
        return "".join(
            f'#define T {name}\n#define N {lanes}\n#include "vector.h"\n'
            for name, lanes in sorted(self._instances)
        )
