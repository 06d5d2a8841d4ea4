"""`torch._check` and its kin, on a condition that only the running program knows."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tritongrad import torch_internals
from tritongrad.frontend import checks
from tritongrad.frontend.containers import cell_contents
from tritongrad.frontend.staging.numbers import Number, class_of
from tritongrad.frontend.tracer import active

_PLAIN = str, int, float, bool, type(None)


def _check(original: Any, error: type[Exception], cond: Any, message: Any = None) -> None:
    tracer = active()
    if class_of(cond) is not bool or (not isinstance(cond, Number) and tracer.sizes.is_known(cond)):
        original(cond, message)
        return
    with tracer.at_user_line():
        holds = Number.held(cond)
        checks.require(holds.value, error, _text(message), holds.sites)
    if not isinstance(cond, Number):
        original(cond, message)  # torch may now assume it of the size


def _check_all(cond: Any, message: Any = None) -> None:
    if not isinstance(cond, Tensor) or cond.dtype != torch.bool:
        torch_internals.check_tensor_all(cond, message)  # it raises TypeError
    with active().at_user_line():
        checks.require(active().read(cond), RuntimeError, _text(message), frozenset())


def _assert(condition: Any, message: Any) -> None:
    if isinstance(condition, Number) or (isinstance(condition, Tensor) and condition.numel() == 1):
        condition = Number.of(condition, bool)
    _check(torch_internals.assert_true, AssertionError, condition, message)


def _text(message: Any) -> str:
    """Eager code calls a message only after the check has failed. So that is done here only for one
    that reads nothing but plain strings and numbers."""
    if isinstance(message, types.FunctionType) and not message.__code__.co_names:
        cells = message.__closure__ or ()
        if all(type(cell_contents(cell)) in _PLAIN for cell in cells):
            return str(message())
    return message if isinstance(message, str) else "Expected cond to be True, but got False."


TWINS: dict[Any, Callable[..., None]] = {
    **{x: functools.partial(_check, x, error) for x, error in torch_internals.CHECKS.items()},
    torch_internals.check_tensor_all: _check_all,
    torch_internals.assert_true: _assert,
}
