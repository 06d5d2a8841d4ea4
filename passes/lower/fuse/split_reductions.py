"""Reductions in two stages: a `partial` result for each program, and then a reduction of those.

    y = reduce(x)    becomes    n = parts;  p = partial(x) : [n, ...];  y = reduce(p)

The kernel that computes `p` decides what `n` is, from its grid. There are no atomics, so the result
is the same on every run.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Sequence

from tritongrad.ir import Loop, Op, Size, Value, build
from tritongrad.ir.analysis import dataflow
from tritongrad.ir.rewrite import Rewriter
from tritongrad.ir.types import INDEX, compute_dtype
from tritongrad.passes.loops import fission


def kind_of(op: Op) -> Hashable:
    """Reductions of the same shape and axes are of one kind, and are split together."""
    return op.operands[0].shape, op.attrs["axes"]


def sums_rows(op: Op) -> bool:
    """Whether `op` reduces the outermost axis, which is the one that programs divide first."""
    rows = (axis for axis, size in enumerate(op.operands[0].shape) if size != 1)
    return next(rows, None) in op.attrs["axes"]


def in_two_stages(op: Op, x: Value, parts: Value) -> Value:
    """Emit the reduction `op` of `x` in two stages. Half types give a float32 result."""
    x = build.cast(x, compute_dtype(x.dtype))
    kept = [size for axis, size in enumerate(x.shape) if axis not in op.attrs["axes"]]
    partial = build.one("partial", [x], x.type.with_shape([Size.of(parts), *kept]), **op.attrs)
    return build.reduce(op.attrs["kind"], partial, [0])


def new_parts() -> Value:
    parts = build.one("parts", [], INDEX)
    parts.name = "parts"
    return parts


def split_outputs(
    loop: Loop, wanted: Callable[[Op], bool], *, nested: bool = True
) -> Sequence[Value] | None:
    """Split the `wanted` reductions that are no part of the recurrence of `loop`, and emit the loop
    with their second stages after it. Returns its results, or None if nothing was split.

    If `nested` is set, the reductions of inner loops are split too.
    """
    splitter = _Splitter(wanted, nested)
    with build.block() as ops:
        results = splitter.loop(loop)
    if results is None or not splitter.declarations:
        return None
    build.insert(*splitter.declarations, *ops)
    return results


class _Splitter:
    def __init__(self, wanted: Callable[[Op], bool], nested: bool) -> None:
        self.wanted, self.nested = wanted, nested
        self.declarations: list[Op] = []  # the `parts` ops, which go in front of the outermost loop

    def loop(self, old: Loop, pinned: Collection[Value] = ()) -> Sequence[Value] | None:
        """Returns None if a second stage could not leave the loop.

        pinned: the values that another inner loop needs, as backward needs what it has recomputed.
        """
        copy, later = Rewriter(), set[Op]()
        read = [x for op in old.body.ops if isinstance(op, Loop) for x in op.operands]
        pinned = dataflow.sources(old.body.ops, [*pinned, *read], dataflow.data_edges)
        with build.block() as made:
            new = copy.open_loop(old)
            with build.block(new.ops):
                for op in old.body.ops:
                    results: Sequence[Value] | None = None
                    if op.name == "reduce" and op not in later and self.wanted(op):
                        if op.result not in pinned and (after := fission.movable_after(old, [op])):
                            later |= after
                            results = [self.split(op, copy[op.operands[0]])]
                    elif isinstance(op, Loop) and self.nested:
                        inner, _ = copy.draft(op)
                        if (results := self.loop(inner, copy.values(pinned))) is None:
                            return None
                    if results is None:
                        copy.run([op])
                    else:
                        copy.bind(op.results, results)
            results = copy.close_loop(old, new)
        (loop,) = made
        assert isinstance(loop, Loop)
        symbols = {op.result for op in self.declarations}
        second_stages = [
            op for op in loop.body.ops if op.name == "reduce" and _has_parts(op, symbols)
        ]
        if fission.movable_after(loop, second_stages) is None:
            return None
        moved = dict(zip(loop.results, fission.move_after(loop, second_stages), strict=True))
        return [moved[x] for x in results]

    def split(self, op: Op, x: Value) -> Value:
        with build.block(self.declarations):
            parts = new_parts()
        with build.at(op.location):
            return build.cast(in_two_stages(op, x, parts), op.result.dtype)


def _has_parts(op: Op, symbols: set[Value]) -> bool:
    """Whether `op` reduces an axis whose size is one of these `parts`."""
    sizes = [op.operands[0].shape[axis] for axis in op.attrs["axes"]]
    return any(Size.of(parts) in sizes for parts in symbols)
