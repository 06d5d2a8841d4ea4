"""Gives torch the value of a tensor of one element, where a guard can check that value.

width = torch.tensor(8)         from before the call
torch.zeros(4, 2 * width)       f32[4, 16], under a guard that `width` still holds 8
"""

from __future__ import annotations

from typing import Any

from torch import Tensor

from tritongrad import source
from tritongrad.compat.torch import torch_fakes, torch_modes
from tritongrad.frontend.trace.tracer import TracedInput, active
from tritongrad.ir import Function, Op, Value
from tritongrad.ir.interpreter.tensors import interpret
from tritongrad.ir.ops import Trait, names_with

_PURE = names_with(Trait.ELEMENTWISE, Trait.VIEW) | {"constant", "stop_gradient", "identity"}


def is_guardable(value: Value) -> bool:
    """Whether `value` follows from tensors of one element that existed before the call."""
    return _ancestry(value) is not None


def guarded_value(value: Value) -> Any:
    """The Python number that `value` holds, under a guard, or None if no guard could tell it."""
    if (found := _ancestry(value)) is None:
        return None
    host, (inputs, ops) = active().host, found
    with torch_modes.without_modes(), torch_modes.without_overrides():
        for x in inputs:
            path = host.reads.constant(x.real, "a tensor")
            host.note_constant(contents := host.computed(_contents, path), source.caller())
            host.reads.specialize(contents)
        function = Function([x.param for x in inputs], ops, [value], "number")
        return interpret(function, [x.real.detach().cpu() for x in inputs])[0].item()


def _contents(x: Tensor) -> Any:
    is_readable = x.numel() == 1 and not x.is_meta and not isinstance(x, torch_fakes.FakeTensor)
    return x.item() if is_readable else None


def _ancestry(value: Value) -> tuple[list[TracedInput], list[Op]] | None:
    """The inputs that `value` is computed from, and the ops that compute it, in order."""
    tracer = active()
    params = {x.param: x for x in tracer.inputs.values()}
    inputs: dict[Value, TracedInput] = {}
    ops: dict[Op, None] = {}

    def visit(x: Value, depth: int) -> bool:
        if x.type.numel != 1 or x.dtype.is_complex or depth > _MOST_OPS:
            return False
        if x in params:
            real, fake, _ = inputs[x] = params[x]
            is_steady = not real.requires_grad and not tracer.storage(fake).is_written
            return is_steady and not real.is_meta and not isinstance(real, torch_fakes.FakeTensor)
        if not x.op or x.op.name not in _PURE:
            return False
        if x.op not in ops and not all(visit(y, depth + 1) for y in x.op.operands):
            return False
        ops[x.op] = None
        return True

    if not tracer.call.snapshot or tracer.tracks_all or not visit(value, 0):
        return None
    return [*inputs.values()], [*ops]


_MOST_OPS = 64  # in a row; a longer computation is no mere conversion of a setting
