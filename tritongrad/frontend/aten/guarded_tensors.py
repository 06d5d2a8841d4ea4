"""Gives torch the value of a tensor of one element, where a guard can check that value.

width = torch.tensor(8)         from before the call
torch.zeros(4, 2 * width)       f32[4, 16], under a guard that `width` still holds 8
"""

from __future__ import annotations

from typing import Any

from torch import Tensor

from tritongrad import source
from tritongrad.compat.torch import torch_fakes, torch_modes
from tritongrad.frontend.trace.tracer import active
from tritongrad.ir import Function, Op, Size, Value, build
from tritongrad.ir.interpreter.tensors import interpret
from tritongrad.ir.ops import Trait, names_with
from tritongrad.ir.rewrite import Rewriter

_Source = tuple[Tensor, int | None]  # a tensor of one element, or a vector and a position in it
_PURE = names_with(Trait.ELEMENTWISE, Trait.VIEW) | {"constant", "stop_gradient", "identity"}


def is_guardable(value: Value) -> bool:
    """Whether `value` follows from single elements of tensors that existed before the call."""
    return _ancestry(value) is not None


def guarded_value(value: Value) -> Any:
    """The Python number that `value` holds, under a guard, or None if no guard could tell it."""
    if (found := _ancestry(value)) is None:
        return None
    host, (inputs, ops) = active().host, found
    with torch_modes.without_modes(), torch_modes.without_overrides():
        given = []
        for real, position in inputs.values():
            path = host.reads.constant(real, "a tensor")
            contents = host.computed(_contents, path, position)
            host.note_constant(contents, source.caller())
            host.reads.specialize(contents)
            given.append(_element(real, position).detach().cpu())
        params = [Value(x.type) for x in inputs]
        with build.block() as copied:
            (copier := Rewriter(dict(zip(inputs, params, strict=True)))).run(ops)
        return interpret(Function(params, copied, [copier[value]], "number"), given)[0].item()


def _element(x: Tensor, position: int | None) -> Tensor:
    return x if position is None or x.ndim != 1 else x[position : position + 1]


def _contents(x: Tensor, position: int | None) -> Any:
    if x.is_meta or isinstance(x, torch_fakes.FakeTensor):
        return None
    x = _element(x, position)
    return x.item() if x.numel() == 1 else None


def _ancestry(value: Value) -> tuple[dict[Value, _Source], list[Op]] | None:
    """The inputs that `value` is computed from, and the ops that compute it, in order."""
    tracer = active()
    params = {x.param: x for x in tracer.inputs.values()}
    inputs: dict[Value, _Source] = {}
    ops: dict[Op, None] = {}

    def visit(x: Value, depth: int) -> bool:
        if x.type.numel != 1 or x.dtype.is_complex or depth > _MOST_OPS:
            return False
        whole, position = x, None
        if (op := x.made_by("slice")) and x.rank == 1 and op.operands[0] in params:
            whole, position = op.operands[0], op.attrs["start"]
        if whole in params and not isinstance(position, Size):
            real, fake, _ = params[whole]
            inputs[x] = real, position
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
    return inputs, [*ops]


_MOST_OPS = 64  # in a row; a longer computation is no mere conversion of a setting
