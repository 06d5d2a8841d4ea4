"""How C spells each type, constant and elementwise op. The functions are in `include/`."""

from __future__ import annotations

import math

import numpy as np
import torch

from tritongrad.ir.nodes import Scalar
from tritongrad.ir.types import DTYPE_NAMES, compute_dtype

_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^"}
_OPERATORS = {
    **{name: f"{{}} {symbol} {{}}" for name, symbol in _INFIX.items()},
    **{"neg": "-{}", "not": "~{}", "expand": "{}", "copy": "{}"},
}
_ELEMENTS = DTYPE_NAMES | {torch.bool: "i32", torch.float16: "u16", torch.bfloat16: "u16"}


def element(dtype: torch.dtype) -> str:
    return _ELEMENTS[dtype]


def in_memory(dtype: torch.dtype) -> torch.dtype:
    """What a tensor of `dtype` holds."""
    return torch.uint8 if dtype == torch.bool else dtype


def literal(value: Scalar, dtype: torch.dtype) -> str:
    if dtype == torch.bool:
        return "(-1)" if value else "0"
    if not dtype.is_floating_point:
        bits = 8 * dtype.itemsize
        number = int(value) % 2**bits
        number -= 2**bits * (dtype.is_signed and number >= 2 ** (bits - 1))
        text = "-1 - 0x7FFFFFFFFFFFFFFF" if number == -(2**63) else str(number)
    else:
        with np.errstate(over="ignore"):
            real = np.float32(value) if dtype == torch.float32 else float(value)
        text = f"{real!s}{'f' * (dtype == torch.float32)}"
        if not math.isfinite(real):
            text = (
                f"{'-' * bool(real < 0)}({element(dtype)}){'NAN' if real != real else 'INFINITY'}"
            )
    return f"({text})" if text[0] == "-" else text


def string(text: str) -> str:
    plain = {byte for byte in range(32, 127) if chr(byte) not in '"\\?'}
    encoded = text.encode(errors="replace")
    return '"' + "".join(chr(b) if b in plain else f"\\{b:03o}" for b in encoded) + '"'


class Vocabulary:
    """Spells types and calls, and notes which instances of vector.h they need."""

    def __init__(self) -> None:
        self.instances: set[tuple[str, int]] = set()

    @staticmethod
    def type(dtype: torch.dtype, lanes: int = 1) -> str:
        return element(dtype) + f"x{lanes}" * (lanes > 1)

    def function(self, name: str, dtype: torch.dtype, lanes: int) -> str:
        self.instances.add((element(dtype), lanes))
        return f"{name}_{self.type(dtype, lanes)}"

    def call(self, name: str, dtype: torch.dtype, lanes: int, *arguments: object) -> str:
        return f"{self.function(name, dtype, lanes)}({', '.join(map(str, arguments))})"

    def apply(self, op: str, dtype: torch.dtype, lanes: int, *operands: str) -> str:
        """`dtype` is that of the last operand."""
        if op in _OPERATORS:
            return _OPERATORS[op].format(*operands)
        return self.call(op, dtype, lanes, *operands)

    def cast(self, x: str, source: torch.dtype, dtype: torch.dtype, lanes: int) -> str:
        """A half type goes only from and to float32, and nothing goes to bool."""
        if compute_dtype(source) != source:
            return self.call(f"from_{DTYPE_NAMES[source]}", dtype, lanes, x)
        if compute_dtype(dtype) != dtype:
            return self.call(f"to_{DTYPE_NAMES[dtype]}", source, lanes, x)
        if source == torch.bool:
            x = f"-{x}"
        elif source.is_floating_point and dtype.itemsize < 4:  # wraps around, as in torch
            x = self.cast(x, source, torch.int32, lanes)
        if lanes == 1:
            return f"({self.type(dtype)}){x}"
        return f"__builtin_convertvector({x}, {self.type(dtype, lanes)})"

    def includes(self) -> str:
        return "".join(
            f'#define T {name}\n#define N {lanes}\n#include "vector.h"\n'
            for name, lanes in sorted(self.instances)
        )
