"""A rough count of the instructions that one thread runs for some statements."""

from __future__ import annotations

from collections.abc import Sequence

from tritongrad.ir import kernel
from tritongrad.ir.dims import cdiv
from tritongrad.ir.kernel import Let, Load, Statement, Store
from tritongrad.ir.ops import Trait, names_with
from tritongrad.tuning import Tuning

_FUNCTIONS = names_with(Trait.FLOAT_FUNCTION) | {"div", "quot", "rem", "pow", "atan2", "hash"}
_ACROSS_LANES = "reduce", "dot", "take"


def instructions(body: Sequence[Statement], threads: int, tuning: Tuning) -> int:
    total = 0
    for s in kernel.walk(body):
        if isinstance(s, Let | Load):
            is_function = isinstance(s, Let) and s.op in _FUNCTIONS
            each = tuning.gpu_function_instructions if is_function else 1
            total += each * cdiv(s.result.size, threads)
        elif isinstance(s, Store):
            total += cdiv(s.value.size, threads)
    return total


def is_elementwise(statement: Statement) -> bool:
    """Whether it needs no other thread, and no jump."""
    if isinstance(statement, Let):
        return statement.op not in _ACROSS_LANES
    return isinstance(statement, Load | Store)
