"""A recurrent layer as a call to cuDNN, with its derivatives.

    the layer                 extern cudnn_layer
    its gradient              extern cudnn_layer_backward
    the gradient of that      the layer written as a scan, and differentiated twice

cuDNN has no higher derivatives, and forward mode needs one: it differentiates the gradient.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from tritongrad.frontend.aten.cudnn_operators import BACKWARD, FORWARD, reserve_room
from tritongrad.frontend.aten.rules import cells
from tritongrad.ir import Dim, Function, Op, Value, build, extern
from tritongrad.ir.analysis.derivatives import Request
from tritongrad.ir.extern import Pullback
from tritongrad.ir.types import TensorType

TARGETS = FORWARD, BACKWARD

# Emits the ops of a cell, which is written for tensors, on values of the IR.
EmitCell = Callable[[cells.Cell, Value, Value, Sequence[Value]], list[Value]]


class _Layer(NamedTuple):
    """The arguments that both operators start with."""

    kind: str
    xs: Value
    state: Sequence[Value]
    weights: Sequence[Value]  # of the input and of the state, and then any biases

    @classmethod
    def of(cls, kind: str, inputs: Sequence[Value]) -> _Layer:
        end = 3 if kind == "lstm" else 2
        return cls(kind, inputs[0], inputs[1:end], inputs[end:])

    def differentiated(self, of_weights: bool) -> list[Value]:
        return [self.xs, *self.state, *(self.weights if of_weights else ())]


def emit_layer(
    kind: str, inputs: Sequence[Value], trains: bool, reverse: bool
) -> tuple[list[Value], Value]:
    """The last state and every output. `inputs` are the sequence, the state and the weights."""
    layer = _Layer.of(kind, [build.flip(inputs[0], 0) if reverse else inputs[0], *inputs[1:]])
    (steps, batch, _), (rows, width), dtype = layer.xs.shape, layer.weights[1].shape, layer.xs.dtype
    assert isinstance(rows, int) and isinstance(width, int)
    room = reserve_room(rows, steps, batch, width, dtype.itemsize) if trains else 0
    types = [
        TensorType(dtype, (steps + len(layer.state) - 1, batch, width)),
        TensorType(torch.uint8, (room,)),
    ]
    states, _ = extern.emit(FORWARD, [*layer, trains], {}, types)
    final = [build.narrow(states, 0, steps - 1 + i, 1) for i in range(len(layer.state))]
    ys = build.narrow(states, 0, 0, steps)
    return [build.reshape(x, (batch, width)) for x in final], build.flip(ys, 0) if reverse else ys


def pullback(op: Op, active: Sequence[int], emit_cell: EmitCell) -> Pullback:
    """For the first result of either operator, by those of its `active` operands that matter."""
    params = [Value(x.type) for x in (*op.operands, *op.results, op.results[0])]
    (kind, xs, state, weights, *others), _ = extern.arguments(op, params, None)
    layer, cotangent = _Layer(kind, xs, state, weights), params[-1]
    with build.block() as ops, build.at(op.location):
        if op.attrs["target"] == FORWARD:
            of_weights = any(params[i] in weights for i in active)
            states, room = params[-3:-1]
            inputs = layer.differentiated(of_weights)
            flat = TensorType(xs.dtype, (_offsets(inputs)[-1],))
            arguments = [*layer, states, room, cotangent, of_weights]
            (packed,) = extern.emit(BACKWARD, arguments, {}, [flat])
            gradients = dict(zip(inputs, _unpacked(packed, inputs), strict=True))
        else:
            # The scan computes the states anew, so the saved ones get no gradient.
            *_, d_states, of_weights = others
            inputs = layer.differentiated(of_weights)
            first = Request([_as_scan(layer, emit_cell)], [d_states], inputs).emit()
            wrt = [params[i] for i in active if params[i] in (xs, *state, *weights, d_states)]
            second = Request(first, _unpacked(cotangent, inputs), wrt).emit()
            gradients = dict(zip(wrt, second, strict=True))
    reached = [i for i in active if params[i] in gradients]
    return Pullback(Function(params, ops, [gradients[params[i]] for i in reached]), reached, 0)


def _offsets(values: Sequence[Value]) -> list[Dim]:
    return [*itertools.accumulate((x.type.numel for x in values), initial=0)]


def _unpacked(packed: Value, like: Sequence[Value]) -> list[Value]:
    pairs = zip(_offsets(like), like, strict=False)
    return [build.reshape(build.narrow(packed, 0, at, x.type.numel), x.shape) for at, x in pairs]


def _as_scan(layer: _Layer, emit_cell: EmitCell) -> Value:
    """What the forward operator returns first, computed by the compiler's own loop."""

    def linear(x: Value, number: int) -> Value:
        weight, *bias = layer.weights[number::2]
        product = build.dot(x, build.transpose(weight, [1, 0]))
        return build.total([product, *(build.expand(b, product.shape) for b in bias)])

    steps, batch, features = layer.xs.shape
    inputs = linear(build.reshape(layer.xs, (steps * batch, features)), 0)
    loop = build.LoopBuilder(steps)
    x = loop.scan(build.reshape(inputs, (steps, batch, inputs.shape[1])))
    state = [*map(loop.carry, layer.state)]
    with build.block(loop.ops):
        new = emit_cell(cells.BY_LAYER[layer.kind], x, linear(state[0], 1), state)
    _, *last_c = map(loop.advance, state, new)
    ys = loop.stack(new[0])
    loop.finish()
    return build.concat([ys, *(build.reshape(c, (1, *c.shape)) for c in last_c)], 0)
