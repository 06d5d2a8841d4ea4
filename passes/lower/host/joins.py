"""Gives the two loops of a `join` one buffer to write their stacks in, so that it copies nothing.

    chunks = scan ... : [62, 16, n]                allocate ys : [1000, n]
    rest = scan ... : [%r, n]          becomes     chunks[j, i] is ys[62 * i + j]
    ys = join chunks, rest : [1000, n]             rest[j] is ys[1000 - %r + j]

The second loop may overwrite rows of the first. Only the device needs to know how many.
"""

from __future__ import annotations

from collections.abc import Mapping

from tritongrad.ir import Loop, Op, Value, build
from tritongrad.ir.host import Layout
from tritongrad.passes.lower.scheduling.search import choice_of


def is_in_place(join: Op, uses: Mapping[Value, int]) -> bool:
    """Whether each operand is the stack of a loop's kernel, and nothing else reads it."""

    def is_own_stack(x: Value) -> bool:
        loop = x.op
        is_stack = isinstance(loop, Loop) and any(x is y.whole for y in loop.ys)
        return bool(loop and is_stack and choice_of(loop).plan.tiles) and uses[x] == 1

    return all(map(is_own_stack, join.operands))


def operand_layouts(join: Op, whole: Layout) -> tuple[Layout, Layout]:
    """Where the operands must be written, for the result to be at `whole`."""
    (chunks, rest), (stride, *others) = join.operands, whole.strides
    (length, count), total, is_reverse = chunks.shape[:2], whole.shape[0], join.attrs["reverse"]
    first_chunk = whole.offset + stride * (total - length * count if is_reverse else 0)
    first_of_rest = whole.offset + stride * (0 if is_reverse else total - rest.shape[0])
    return (
        Layout(whole.buffer, chunks.shape, (stride, stride * length, *others), first_chunk),
        Layout(whole.buffer, rest.shape, whole.strides, first_of_rest),
    )


def as_concat(join: Op) -> list[Op]:
    """Ops that copy the operands, and take over the result. `join` is then spent."""
    (chunks, rest), is_reverse = join.operands, join.attrs["reverse"]
    covered, kept = chunks.shape[0] * chunks.shape[1], join.result.shape[0] - rest.shape[0]
    with build.block() as ops:
        rows = build.reshape(build.move_axis(chunks, 0, 1), (covered, *rest.shape[1:]))
        rows = build.narrow(rows, 0, covered - kept if is_reverse else 0, kept)
    parts = [rest, rows] if is_reverse else [rows, rest]
    return [*ops, join.replace(name="concat", operands=parts, attrs={"axis": 0})]
