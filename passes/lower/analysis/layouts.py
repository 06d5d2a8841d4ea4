"""Expresses views of a buffer as strides and an offset, so that they need no copy.

x : [4, 6]          strides (6, 1)
x.T[1:]             becomes   shape [5, 4], strides (1, 6), offset 1
"""

from __future__ import annotations

from tritongrad.ir import Dim, Op, Shape, Value, dims
from tritongrad.ir.host import Layout


def _row_major(shape: Shape, innermost: Dim = 1) -> Shape:
    return tuple(dims.product(shape[axis + 1 :]) * innermost for axis in range(len(shape)))


def dense(value: Value) -> Layout:
    return Layout(value, value.shape, _row_major(value.shape))


def is_dense(layout: Layout) -> bool:
    triples = zip(layout.shape, layout.strides, _row_major(layout.shape), strict=True)
    return all(size == 1 or stride == expected for size, stride, expected in triples)


def row(layout: Layout, position: Dim) -> Layout:
    """The layout of `x[position]`."""
    offset = layout.offset + position * layout.strides[0]
    return Layout(layout.buffer, layout.shape[1:], layout.strides[1:], offset)


def view(op: Op, source: Layout) -> Layout | None:
    """The layout of a view op's result, or None if a torch tensor could not have it."""
    shape, attrs, offset = op.result.shape, op.attrs, source.offset
    strides: list[Dim] = [0] * len(shape)
    match op.name:
        case "transpose":
            strides = [source.strides[axis] for axis in attrs["order"]]
        case "broadcast":
            for axis, stride in zip(attrs["axes"], source.strides, strict=True):
                strides[axis] = stride
        case "slice":
            strides = list(source.strides)
            offset += attrs["start"] * strides[attrs["axis"]]
            strides[attrs["axis"]] *= attrs["step"]
        case "reshape":
            for olds, news in dims.reshape_groups(source.shape, shape):
                innermost = source.strides[olds[-1]]
                packed = _row_major(tuple(source.shape[axis] for axis in olds), innermost)
                if packed != tuple(source.strides[axis] for axis in olds):
                    return None
                for axis, stride in zip(
                    news, _row_major(tuple(shape[a] for a in news), innermost), strict=True
                ):
                    strides[axis] = stride
        case _:
            return None
    return Layout(source.buffer, shape, tuple(strides), offset)


def unview(op: Op, result: Layout) -> Layout:
    """Where the operand of a `transpose` or a `flip` must be, for its result to be at `result`."""
    shape, strides, offset = op.operands[0].shape, list(result.strides), result.offset
    if op.name == "transpose":
        strides = [strides[op.attrs["order"].index(axis)] for axis in range(len(shape))]
    else:
        axis = op.attrs["axis"]
        offset += (shape[axis] - 1) * strides[axis]
        strides[axis] *= -1
    return Layout(result.buffer, shape, tuple(strides), offset)
