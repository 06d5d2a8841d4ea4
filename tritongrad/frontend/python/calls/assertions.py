"""Overrides of `torch._check` and its kin, for conditions that are known only at run time."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tritongrad.compat.torch import torch_operators
from tritongrad.frontend.checks import emit
from tritongrad.frontend.scalars.symbolic_scalars import SymbolicScalar, class_of
from tritongrad.frontend.state.contents import cell_contents
from tritongrad.frontend.trace.tracer import active

_PLAIN = str, int, float, bool, type(None)


def _check(original: Any, error: type[Exception], cond: Any, message: Any = None) -> None:
    tracer = active()
    if class_of(cond) is not bool or (
        not isinstance(cond, SymbolicScalar) and tracer.sizes.is_known(cond)
    ):
        original(cond, message)
        return
    with tracer.at_user_line():
        holds = SymbolicScalar.lift(cond)
        emit.require(holds.value, error, _text(message), holds.sites)
    if not isinstance(cond, SymbolicScalar):
        original(cond, message)  # torch may now assume it of the size


def _check_all(cond: Any, message: Any = None) -> None:
    if not isinstance(cond, Tensor) or cond.dtype != torch.bool:
        torch_operators.check_tensor_all(cond, message)  # it raises TypeError
    with active().at_user_line():
        emit.require(active().read(cond), RuntimeError, _text(message), frozenset())


def _assert(condition: Any, message: Any) -> None:
    if isinstance(condition, SymbolicScalar) or (
        isinstance(condition, Tensor) and condition.numel() == 1
    ):
        condition = SymbolicScalar.of(condition, bool)
    _check(torch_operators.assert_true, AssertionError, condition, message)


def _text(message: Any) -> str:
    """The text of a check's message, which may be given as a function.

    Eager code calls that function only after the check has failed. So we call it only if it reads
    nothing but plain strings and numbers, and otherwise use torch's default text.
    """
    if isinstance(message, types.FunctionType) and not message.__code__.co_names:
        cells = message.__closure__ or ()
        if all(type(cell_contents(cell)) in _PLAIN for cell in cells):
            return str(message())
    return message if isinstance(message, str) else "Expected cond to be True, but got False."


OVERRIDES: dict[Any, Callable[..., None]] = {
    **{x: functools.partial(_check, x, error) for x, error in torch_operators.CHECKS.items()},
    torch_operators.check_tensor_all: _check_all,
    torch_operators.assert_true: _assert,
}
